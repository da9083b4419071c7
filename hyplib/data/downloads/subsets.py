"""The cuts that our presets use, built from what their publishers serve. Each is made in a folder of its own."""

import csv
import io
import json
import random
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

from huggingface_hub import get_session, hf_raise_for_status
from PIL import Image, ImageOps
from tqdm import tqdm

from hyplib.data.readers import read_records
from hyplib.data.records import Record
from hyplib.data.splits import write_manifest
from hyplib.files import atomic

COCO = "http://images.cocodataset.org"
CAPTIONED, LABELLED = 38_896, 4_948  # the photos in the two cuts of COCO's training set
VALIDATION_CAPTIONS = "coco/annotations/captions_val2017.json"


def _get_photos(places: dict[Path, str], resize: Callable[[Image.Image], Image.Image] | None = None) -> None:
    """Get each file that is not there yet from its place on COCO's server."""

    def get(photo: Path) -> None:
        answer = get_session().get(f"{COCO}/{places[photo]}", follow_redirects=True, timeout=60)
        hf_raise_for_status(answer)
        with atomic(photo) as partial:
            if resize:
                resize(Image.open(io.BytesIO(answer.content)).convert("RGB")).save(partial, "JPEG", quality=90)
            else:
                partial.write_bytes(answer.content)

    absent = [photo for photo in places if not photo.exists()]
    with ThreadPoolExecutor(8) as pool:
        list(tqdm(pool.map(get, absent), "photos", len(absent), disable=None))


def _write_with_photos(rows: list[Record], manifest: Path, resize: Callable[..., Image.Image] | None = None) -> None:
    _get_photos({Path(row.image): f"train2017/{Path(row.image).name}" for row in rows}, resize)
    write_manifest(rows, manifest)


def hierarcaps(folder: Path, root: Path) -> None:
    """The file gives each photo's address. Only COCO's own names are taken from it."""
    with (folder / "hierarcaps_test.csv").open(encoding="utf-8", newline="") as file:
        addresses = " ".join(row["image_url"] for row in csv.DictReader(file))
    places = re.findall(r"\b(?:val|train)2014/COCO_\w+\.jpg", addresses)
    _get_photos({folder / "test_imgs" / Path(place).name: place for place in places})


def coco_training(folder: Path, root: Path) -> None:
    """Small copies of training photos: a fixed draw with one caption each, and the first ones with their objects."""
    records = read_records(folder / "annotations/captions_train2017.json", need_images=False)
    named = {Path(record.image).name: record for record in records}

    drawn = random.Random(0).sample(sorted(named), min(CAPTIONED, len(named)))
    rows = [Record(str(folder / "coco_captioned/data" / name), named[name].captions[:1]) for name in drawn]
    _write_with_photos(rows, folder / "coco_captioned/train.jsonl", lambda photo: ImageOps.contain(photo, (320, 320)))

    first = [name for name in sorted(named) if named[name].objects][:LABELLED]
    rows = [Record(str(folder / "coco_labelled/images" / name), objects=named[name].objects) for name in first]
    _write_with_photos(rows, folder / "coco_labelled/train.jsonl", lambda photo: photo.resize((256, 256)))


def photo_ids() -> dict[str, list[int]]:
    """Which photos of COCO's val2017 each manifest of long captions has."""
    return json.loads((files("hyplib.data.downloads") / "long_caption_photos.json").read_bytes())


def _write_long(name: str, described: dict[int, str], folder: Path, root: Path) -> None:
    records = read_records(root / VALIDATION_CAPTIONS, need_images=False)
    short = {int(Path(record.image).stem): record.captions[:1] for record in records}
    for manifest in (f"{name}_train", f"{name}_test"):
        ids = photo_ids()[manifest]
        rows = [Record(str(folder / f"val2017/{id:012}.jpg"), short[id], (described[id],)) for id in ids]
        write_manifest(rows, folder / f"{manifest}.jsonl")


def narratives(folder: Path, root: Path) -> None:
    """Where several people described a photo, the longest description counts."""
    spoken = map(json.loads, (folder / "coco_val_captions.jsonl").read_bytes().splitlines())
    by_length = sorted(spoken, key=lambda row: len(row["caption"].split()))
    _write_long("narratives", {int(row["image_id"]): row["caption"] for row in by_length}, folder, root)


def comprecap(folder: Path, root: Path) -> None:
    written = json.loads((folder / "GPT-4o.json").read_bytes())
    _write_long("comprecap", {int(Path(name).stem): text for name, text in written.items()}, folder, root)


def did_bench(folder: Path, root: Path) -> None:
    written = json.loads((folder / "gt-gpt4v-prefer.json").read_bytes())
    photos = folder / "did_bench/images"
    rows = [Record(str(photos / f"{int(id):012}.jpg"), long_captions=(texts[0],)) for id, texts in written.items()]
    _write_with_photos(rows, folder / "did_bench/long_test.jsonl")
