"""Downloads public data sets from their publishers into the folder layout that docs/data.md shows.

Files are assembled under ROOT/.downloads and then moved into place, so anything in the layout is complete.
"""

import io
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import gdown
from huggingface_hub import hf_hub_url
from torchvision.datasets.utils import check_integrity, extract_archive
from torchvision.datasets.voc import DATASET_YEAR_DICT

from hyplib.data.downloads import subsets
from hyplib.data.downloads.transfer import download_file, remote_size, retrying
from hyplib.errors import HyplibError
from hyplib.files import atomic, locked, scratch_folder

GITHUB = "https://raw.githubusercontent.com"
GOOGLE = "https://storage.googleapis.com"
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
    """How to get some files or folders under the data root: from a `url`, with a `build` function, or both."""

    outputs: tuple[str, ...]  # paths under the root. Each is found by its base name among the downloaded files
    url: str | None = None
    md5: str | None = None
    column: str = ""  # one that the table at `url` has, and that a proxy's answer would not
    build: Callable[[Path, Path], None] | None = None  # build(staging folder, root) adds files that have no single URL
    build_size: str = ""  # what `build` downloads, in words
    needs: tuple[str, ...] = ()  # the outputs of other downloads that must come first

    def size(self) -> int:
        """The size in bytes of the file at `url`, or 0 if the server does not say."""
        return remote_size(self.url) if self.url else 0

    def run(self, root: Path, size: int) -> None:
        """Download, unpack and move the outputs under `root`. Another job that wants them waits, and then has them."""
        work = root / ".downloads" / self.outputs[0].replace("/", "-")
        with locked(work.with_name(f"{work.name}.lock")):
            absent = [root / output for output in self.outputs if not (root / output).exists()]
            if not absent:
                return
            staging = work / "arrived"
            staging.mkdir(parents=True, exist_ok=True)
            for leftover in list(staging.rglob(".*.partial")):  # of a job that was killed
                shutil.rmtree(leftover)
            if self.url:
                file = work / self.url.rpartition("/")[2]
                download_file(self.url, file, size, self.column)
                self._unpack(file, staging)
            if self.build:
                self.build(staging, root)
            for target in absent:
                _move_into_place(staging, target)
            shutil.rmtree(work)

    def _unpack(self, file: Path, staging: Path) -> None:
        try:
            if not check_integrity(file, self.md5):
                raise ValueError("its checksum is not the publisher's")
            if file.suffix in _ARCHIVES:
                extract_archive(file, staging)
            else:
                shutil.copy(file, staging)
        except OSError:
            raise
        except Exception:  # the next attempt must not resume a damaged file
            file.unlink()
            raise


def _move_into_place(staging: Path, target: Path) -> None:
    """Move the shallowest file or folder in `staging` that has the name of `target`."""
    matches = list(staging.rglob(target.name))
    if not matches:
        raise ValueError(f"it holds no {target.name}")
    shallowest = min(matches, key=lambda match: (len(match.parts), match))
    target.parent.mkdir(parents=True, exist_ok=True)
    # A move to another disk is a copy, which must not look complete if it is stopped.
    with scratch_folder(target) as scratch:
        Path(shutil.move(shallowest, scratch)).rename(target)


@retrying()
def _negbench(folder: Path, root: Path) -> None:
    """Download NegBench's tables one by one, because its Google Drive folder also holds gigabytes of models."""
    for file in gdown.download_folder(id=NEGBENCH_DRIVE, skip_download=True, quiet=True, use_cookies=False):
        name = Path(file.path).name
        if name in _NEGBENCH_FILES and not (folder / name).exists():
            table = io.BytesIO()
            gdown.download(id=file.id, output=table, quiet=True, use_cookies=False)
            with atomic(folder / name) as partial:
                partial.write_bytes(table.getvalue())


def downloads() -> list[Download]:
    """Every download that hyplib knows, in an order in which each comes after those it needs."""

    def from_hub(path: str, repository: str, file: str) -> Download:
        return Download((path,), hf_hub_url(repository, file, repo_type="dataset"))

    def long_captions(name: str, url: str, build: Callable[[Path, Path], None]) -> Download:
        manifests = f"coco/{name}_train.jsonl", f"coco/{name}_test.jsonl"
        return Download(manifests, url, build=build, needs=("coco/val2017", subsets.VALIDATION_CAPTIONS))

    shard = "test-00000-of-00001.parquet"
    voc = DATASET_YEAR_DICT["2007-test"]
    annotations_url = f"{subsets.COCO}/annotations/annotations_trainval2017.zip"
    coco_photos = subsets.CAPTIONED + subsets.LABELLED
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
        Download(annotations, annotations_url),
        Download(
            ("coco_captioned", "coco_labelled"),
            annotations_url,
            build=subsets.coco_training,
            build_size=f"{coco_photos:,} photos of COCO, about 7 GB before they are made smaller",
        ),
        long_captions(
            "narratives", f"{GOOGLE}/localized-narratives/annotations/coco_val_captions.jsonl", subsets.narratives
        ),
        long_captions("comprecap", f"{GITHUB}/LuFan31/CompreCap/HEAD/longcap_from_MLLM/GPT-4o.json", subsets.comprecap),
        Download(
            ("did_bench",),
            f"{GITHUB}/sterzhang/image-textualization/HEAD/benchmark/DenseCap_Metrics/gt/gt-gpt4v-prefer.json",
            build=subsets.did_bench,
            build_size="101 photos of COCO",
        ),
        Download(
            tuple(f"negbench/{name}" for name in _NEGBENCH_FILES), build=_negbench, build_size="four small tables"
        ),
        Download(
            ("hierarcaps/test_imgs", "hierarcaps/hierarcaps_test.csv"),
            f"{GITHUB}/TAU-VAILab/hierarcaps/HEAD/data/hierarcaps_test.csv",
            column="image_url",
            build=subsets.hierarcaps,
            build_size="1,000 photos of COCO",
        ),
        *(
            Download(
                (f"sugarcrepe/{name}",), f"{GITHUB}/RAIVNLab/sugar-crepe/HEAD/data/{name}", column="negative_caption"
            )
            for name in sugarcrepe
        ),
    ]


def provides(download: Download, root: Path, path: Path) -> bool:
    """Whether a download would create `path`, a parent of it, or something inside it."""
    absent = [root / output for output in download.outputs if not (root / output).exists()]
    return path != root and any(path.is_relative_to(output) or output.is_relative_to(path) for output in absent)


def downloads_for(root: Path, paths: Iterable[Path]) -> list[Download]:
    """The downloads that provide the missing ones among `paths`, and their prerequisites.

    A path that exists is taken as the user's own copy, except SugarCrepe's folder, which several downloads fill.
    """

    def providing(wanted: list[Path]) -> list[Download]:
        return [download for download in downloads() if any(provides(download, root, path) for path in wanted)]

    missing = [path for path in paths if not path.exists() or path.name == "sugarcrepe"]
    prerequisites = [root / path for download in providing(missing) for path in download.needs]
    return providing(missing + prerequisites)


def fetch(root: Path, chosen: list[Download], sizes_only: bool = False) -> None:
    """Print the sizes, and then download. A failure does not stop the others; all are reported at the end."""
    sizes = {}
    failures = []
    # Asked all at once, so that a machine without a network waits through the retries only once.
    with ThreadPoolExecutor(max(len(chosen), 1)) as pool:
        answers = {download: pool.submit(download.size) for download in chosen}
    for download, answer in answers.items():
        try:
            size = answer.result()
        except Exception as error:  # three libraries make the requests, each with errors of its own
            failures.append(_failure(download, error))
            continue
        sizes[download] = size
        parts = [f"{size / 1e6:,.1f} MB" if size else "", download.build_size]
        print(f"{root / download.outputs[0]}: {' and '.join(filter(None, parts)) or 'its server gives no size'}")
    if sizes:
        print(
            f"In all, at least {sum(sizes.values()) / 1e9:,.2f} GB. An archive needs as much again to unpack.",
            flush=True,
        )
    if not sizes_only:
        for download, size in sizes.items():
            try:
                download.run(root, size)
            except Exception as error:
                failures.append(_failure(download, error))
    if failures:
        raise HyplibError(
            "\n".join([*failures, "The same command goes on where it was. docs/data.md has each source."])
        )


def _failure(download: Download, error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"{download.outputs[0]} could not be got from {download.url or 'Google Drive'}: {cause}"
