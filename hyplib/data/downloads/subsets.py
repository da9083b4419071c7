"""Builds the subsets of public data sets that the presets use.

Each builder takes a staging folder, which holds the publisher's file and gets the result, and the data root.
"""

import csv
import json
import random
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

from PIL import Image, ImageOps
from tqdm import tqdm

from hyplib.data.downloads.transfer import download_image
from hyplib.data.readers import read_records
from hyplib.data.records import Record
from hyplib.data.splits import write_manifest
from hyplib.files import atomic

COCO = "http://images.cocodataset.org"
# The number of images in the two subsets of COCO's training set.
CAPTIONED = 38_896
LABELLED = 4_948
VALIDATION_CAPTIONS = "coco/annotations/captions_val2017.json"

Resize = Callable[[Image.Image], Image.Image]


def _download_images(remote_paths: dict[Path, str], resize: Resize | None = None) -> None:
    """Download each file that does not exist yet. `remote_paths` maps it to its path on COCO's server."""

    def download(path: Path) -> None:
        contents, image = download_image(f"{COCO}/{remote_paths[path]}")
        with atomic(path) as partial:
            if resize:
                resize(image).save(partial, "JPEG", quality=90)
            else:
                partial.write_bytes(contents)

    absent = [path for path in remote_paths if not path.exists()]
    with ThreadPoolExecutor(8) as pool:
        list(tqdm(pool.map(download, absent), "photos", len(absent), disable=None))


def _write_with_images(rows: list[Record], manifest: Path, resize: Resize | None = None) -> None:
    """Download the rows' images from COCO's train2017, and write their manifest."""
    _download_images({Path(row.image): f"train2017/{Path(row.image).name}" for row in rows}, resize)
    write_manifest(rows, manifest)


def hierarcaps(folder: Path, root: Path) -> None:
    """Download HierarCaps' test images. Of each URL in its file, only the path on COCO's server is used."""
    with (folder / "hierarcaps_test.csv").open(encoding="utf-8", newline="") as file:
        urls = " ".join(row["image_url"] for row in csv.DictReader(file))
    remote_paths = re.findall(r"\b(?:val|train)2014/COCO_\w+\.jpg", urls)
    _download_images({folder / "test_imgs" / Path(remote).name: remote for remote in remote_paths})


def coco_training(folder: Path, root: Path) -> None:
    """Two downscaled subsets of train2017: a fixed sample with one caption each, and the first images with objects."""
    records = read_records(folder / "annotations/captions_train2017.json", need_images=False)
    by_name = {Path(record.image).name: record for record in records}

    captioned = random.Random(0).sample(sorted(by_name), min(CAPTIONED, len(by_name)))
    rows = [Record(str(folder / "coco_captioned/data" / name), by_name[name].captions[:1]) for name in captioned]
    _write_with_images(rows, folder / "coco_captioned/train.jsonl", lambda image: ImageOps.contain(image, (320, 320)))

    labelled = [name for name in sorted(by_name) if by_name[name].objects][:LABELLED]
    rows = [Record(str(folder / "coco_labelled/images" / name), objects=by_name[name].objects) for name in labelled]
    _write_with_images(rows, folder / "coco_labelled/train.jsonl", lambda image: image.resize((256, 256)))


def photo_ids() -> dict[str, list[int]]:
    """For each manifest of long captions, the ids of its images in COCO's val2017."""
    return json.loads((files("hyplib.data.downloads") / "long_caption_photos.json").read_bytes())


def _write_long_captions(name: str, long_captions: dict[int, str], folder: Path, root: Path) -> None:
    """Write a training and a test manifest, in which each image has its first COCO caption and a long caption."""
    records = read_records(root / VALIDATION_CAPTIONS, need_images=False)
    captions = {int(Path(record.image).stem): record.captions[:1] for record in records}
    for manifest in (f"{name}_train", f"{name}_test"):
        rows = []
        for image_id in photo_ids()[manifest]:
            image = str(folder / f"val2017/{image_id:012}.jpg")
            rows.append(Record(image, captions[image_id], long_captions=(long_captions[image_id],)))
        write_manifest(rows, folder / f"{manifest}.jsonl")


def narratives(folder: Path, root: Path) -> None:
    """Write manifests of Localized Narratives. Where several people described an image, the longest text is kept."""
    rows = map(json.loads, (folder / "coco_val_captions.jsonl").read_bytes().splitlines())
    shortest_first = sorted(rows, key=lambda row: len(row["caption"].split()))
    long_captions = {int(row["image_id"]): row["caption"] for row in shortest_first}
    _write_long_captions("narratives", long_captions, folder, root)


def comprecap(folder: Path, root: Path) -> None:
    """Write manifests of the captions that GPT-4o wrote for CompreCap."""
    by_file_name = json.loads((folder / "GPT-4o.json").read_bytes())
    long_captions = {int(Path(name).stem): caption for name, caption in by_file_name.items()}
    _write_long_captions("comprecap", long_captions, folder, root)


def did_bench(folder: Path, root: Path) -> None:
    """Download DID-Bench's images, and write a manifest with the first description of each."""
    descriptions_by_id = json.loads((folder / "gt-gpt4v-prefer.json").read_bytes())
    rows = []
    for image_id, descriptions in descriptions_by_id.items():
        image = str(folder / f"did_bench/images/{int(image_id):012}.jpg")
        rows.append(Record(image, long_captions=(descriptions[0],)))
    _write_with_images(rows, folder / "did_bench/long_test.jsonl")
