"""Public data sets, from their publishers into the tree that docs/data.md shows.

All is gathered under ROOT/.downloads and then renamed into place, so whatever stands in the tree is whole.
"""

import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import gdown
from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.file_download import http_get
from torchvision.datasets.utils import check_integrity, extract_archive
from torchvision.datasets.voc import DATASET_YEAR_DICT

from hyplib.data.downloads import subsets
from hyplib.errors import HyplibError

GITHUB, GOOGLE = "https://raw.githubusercontent.com", "https://storage.googleapis.com"
NEGBENCH_DRIVE = "1kSEq0mkV1t1T8GuOAM65iz_iAA7e5gxB"
_NEGBENCH_FILES = (
    "COCO_val_mcq_llama3.1_rephrased.csv",
    "VOC2007_mcq_llama3.1_rephrased.csv",
    "COCO_val_retrieval.csv",
    "COCO_val_negated_retrieval_llama3.1_rephrased_affneg_true.csv",
)
_ARCHIVES = (".zip", ".tar")


@dataclass(frozen=True)
class Download:
    gives: tuple[str, ...]  # paths under the root. Each is found by its last name among what arrives
    url: str | None = None
    md5: str | None = None
    more: Callable[[Path, Path], None] | None = None  # given a folder and the root, gathers what has no single address
    about: str = ""  # the size of that
    needs: tuple[str, ...] = ()  # what other downloads must give first

    def size(self) -> int:
        """The bytes at its address, or 0 if the server does not say."""
        if self.url is None:
            return 0
        answer = get_session().head(
            self.url, headers={"Accept-Encoding": "identity"}, follow_redirects=True, timeout=30
        )
        hf_raise_for_status(answer)
        return int(answer.headers.get("Content-Length", 0))

    def into(self, root: Path, size: int) -> None:
        """After a stop, the same call goes on from the last byte."""
        work = root / ".downloads" / self.gives[0].replace("/", "-")
        (arrived := work / "arrived").mkdir(parents=True, exist_ok=True)
        if self.url:
            file = work / self.url.rpartition("/")[2]
            with file.open("ab") as partial:
                http_get(self.url, partial, resume_size=partial.tell(), expected_size=size or None)
            try:
                if not check_integrity(file, self.md5):
                    raise ValueError("its checksum is not the publisher's")
                unpack: Callable[[Path, Path], object] = extract_archive if file.suffix in _ARCHIVES else shutil.copy
                unpack(file, arrived)
            except OSError:
                raise
            except Exception:  # a damaged file must not be taken up again
                file.unlink()
                raise
        if self.more:
            self.more(arrived, root)
        for path in self.gives:
            found = sorted(arrived.rglob(Path(path).name), key=lambda file: (len(file.parts), file))
            if not (root / path).exists():
                if not found:
                    raise ValueError(f"it holds no {Path(path).name}")
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(found[0], root / path)
        shutil.rmtree(work)


def _negbench(folder: Path, root: Path) -> None:
    """Its Google Drive folder also holds gigabytes of models, so only the listing is taken whole."""
    for file in gdown.download_folder(id=NEGBENCH_DRIVE, skip_download=True, quiet=True, use_cookies=False):
        if (name := Path(file.path).name) in _NEGBENCH_FILES:
            gdown.download(id=file.id, output=str(folder / name), quiet=True, use_cookies=False, resume=True)


def downloads() -> list[Download]:
    def from_hub(path: str, repository: str, file: str) -> Download:
        return Download((path,), hf_hub_url(repository, file, repo_type="dataset"))

    def long_captions(name: str, url: str, build: Callable[[Path, Path], None]) -> Download:
        manifests = f"coco/{name}_train.jsonl", f"coco/{name}_test.jsonl"
        return Download(manifests, url, more=build, needs=("coco/val2017", subsets.VALIDATION_CAPTIONS))

    shard, voc = "test-00000-of-00001.parquet", DATASET_YEAR_DICT["2007-test"]
    annotations = tuple(f"coco/annotations/{kind}_val2017.json" for kind in ("captions", "instances"))
    sugarcrepe = [f"replace_{kind}.json" for kind in ("att", "obj", "rel")]
    return [
        from_hub(f"cifar10/test/{shard}", "uoft-cs/cifar10", f"plain_text/{shard}"),
        from_hub(f"cifar100/test/{shard}", "uoft-cs/cifar100", f"cifar100/{shard}"),
        from_hub("Urban1k", "BeichenZhang/Urban1k", "Urban1k.zip"),
        from_hub("ccneg/ccneg_preprocessed.pt", "jaisidhsingh/ccneg", "ccneg_preprocessed.pt"),
        from_hub("ccneg/ccneg_images", "jaisidhsingh/ccneg", "ccneg_images.zip"),
        Download(("VOCdevkit/VOC2007/JPEGImages",), voc["url"], voc["md5"]),
        Download(("coco/val2017",), f"{subsets.COCO}/zips/val2017.zip"),
        Download(annotations, annotated := f"{subsets.COCO}/annotations/annotations_trainval2017.zip"),
        Download(
            ("coco_captioned", "coco_labelled"),
            annotated,
            more=subsets.coco_training,
            about=f"{subsets.CAPTIONED + subsets.LABELLED:,} photos of COCO, about 7 GB before they are made smaller",
        ),
        long_captions(
            "narratives", f"{GOOGLE}/localized-narratives/annotations/coco_val_captions.jsonl", subsets.narratives
        ),
        long_captions("comprecap", f"{GITHUB}/LuFan31/CompreCap/HEAD/longcap_from_MLLM/GPT-4o.json", subsets.comprecap),
        Download(
            ("did_bench",),
            f"{GITHUB}/sterzhang/image-textualization/HEAD/benchmark/DenseCap_Metrics/gt/gt-gpt4v-prefer.json",
            more=subsets.did_bench,
            about="101 photos of COCO",
        ),
        Download(tuple(f"negbench/{name}" for name in _NEGBENCH_FILES), more=_negbench, about="four small tables"),
        Download(
            ("hierarcaps/test_imgs", "hierarcaps/hierarcaps_test.csv"),
            f"{GITHUB}/TAU-VAILab/hierarcaps/HEAD/data/hierarcaps_test.csv",
            more=subsets.hierarcaps,
            about="1,000 photos of COCO",
        ),
        *(Download((f"sugarcrepe/{name}",), f"{GITHUB}/RAIVNLab/sugar-crepe/HEAD/data/{name}") for name in sugarcrepe),
    ]


def brings(download: Download, root: Path, path: Path) -> bool:
    absent = [root / give for give in download.gives if not (root / give).exists()]
    return path != root and any(path.is_relative_to(give) or give.is_relative_to(path) for give in absent)


def downloads_for(root: Path, paths: Iterable[Path]) -> list[Download]:
    """A path that is there holds the user's own copy. Only SugarCrepe's folder is filled by several downloads."""
    wanted = [path for path in paths if not path.exists() or path.name == "sugarcrepe"]

    def bringing() -> list[Download]:
        return [download for download in downloads() if any(brings(download, root, path) for path in wanted)]

    wanted += [root / path for download in bringing() for path in download.needs]
    return bringing()


def fetch(root: Path, chosen: list[Download], sizes_only: bool = False) -> None:
    """Print the sizes, and then download. One that fails does not keep the others from arriving."""
    sizes, failures = {}, []
    for download in chosen:
        try:
            sizes[download] = size = download.size()
        except Exception as error:  # three libraries make the requests, each with errors of its own
            failures.append(_failure(download, error))
            continue
        parts = [f"{size / 1e6:,.1f} MB" if size else "", download.about]
        print(f"{root / download.gives[0]}: {' and '.join(filter(None, parts)) or 'its server gives no size'}")
    if sizes:
        print(
            f"In all, at least {sum(sizes.values()) / 1e9:,.2f} GB. An archive needs as much again to unpack.",
            flush=True,
        )
    for download, size in () if sizes_only else sizes.items():
        try:
            download.into(root, size)
        except Exception as error:
            failures.append(_failure(download, error))
    if failures:
        raise HyplibError(
            "\n".join([*failures, "The same command goes on where it was. docs/data.md has each source."])
        )


def _failure(download: Download, error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"{download.gives[0]} could not be got from {download.url or 'Google Drive'}: {cause}"
