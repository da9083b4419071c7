"""Reads image-guided retrieval: FashionIQ, CIRR, CIRCO and the sketch lists."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hyplib.data.parsers.rows import expecting, load_json, open_text, text, texts
from hyplib.data.paths import ImageFinder, absolute
from hyplib.data.records import GuidedQuery, GuidedSet, Record
from hyplib.errors import file_error

_EXPECTED = (
    "FashionIQ's or CIRR's captions/cap.NAME.val.json, CIRCO's annotations/val.json, the folder above either, "
    "or a list of sketches with a list of photos as the gallery"
)
Gallery = str | Path | None


def read_guided(path: str | Path, images: str | Path | None = None, *, gallery: Gallery = None) -> list[GuidedSet]:
    """Read a set's folder or one file of queries. `gallery` is the list of photos, if it is not in its usual place."""
    path = absolute(path)
    if path.is_dir():
        files = sorted(path.glob("captions/cap.*.val.json")) or list(path.glob("annotations/val.json"))
        if not files:
            raise file_error(path, 0, f"expected {_EXPECTED}.")
        return [found for file in files for found in read_guided(file, images, gallery=gallery)]
    listing = absolute(gallery) if gallery else None
    with open_text(path) as file:
        is_json = file.read(4096).lstrip().startswith(("[", "{"))
    if not is_json:
        return [_sketches(path, images, listing)]
    rows = load_json(path)
    with expecting(path, f"{_EXPECTED} (test files hold no answers)"):
        read = _circo if "reference_img_id" in rows[0] else _cirr if "reference" in rows[0] else _fashioniq
        return [read(path, rows, images, listing)]


def _resolve(
    listing: Path, images: str | Path | None, written: Iterable[tuple[int, str]], suffixes: Sequence[str] = ("",)
) -> list[str]:
    finder, rows = ImageFinder(listing, images), dict(written)
    photos = finder.find_all(list(rows.values()), suffixes)
    finder.require([Record(photo, row=row) for row, photo in zip(rows, photos, strict=True)])
    return photos


def _position(positions: dict[str, int], name: str, path: Path, row: int) -> int:
    if name not in positions:
        raise file_error(path, row, f"the image {name} is not in the gallery. Give the gallery of the same split.")
    return positions[name]


def _split_file(path: Path) -> Path:
    return path.parent.parent / "image_splits" / path.name.replace("cap.", "split.", 1)


def _fashioniq(path: Path, rows: list[Any], images: str | Path | None, listing: Path | None) -> GuidedSet:
    asked = [(cells["candidate"], cells["target"], texts(cells["captions"])) for cells in rows]
    listing = listing or _split_file(path)
    names = load_json(listing)
    positions = {name: position for position, name in enumerate(names)}
    photos = _resolve(listing, images, enumerate(names, 1), (".jpg", ".png"))
    queries = []
    for row, (reference, target, captions) in enumerate(asked, 1):
        change = " and ".join(caption.strip(".?, ") for caption in captions)
        photo = photos[_position(positions, reference, path, row)]
        queries.append(GuidedQuery(photo, change, (_position(positions, target, path, row),)))
    return GuidedSet(path.stem.removeprefix("cap.").removesuffix(".val"), queries, photos)


def _cirr(path: Path, rows: list[Any], images: str | Path | None, listing: Path | None) -> GuidedSet:
    listing = listing or _split_file(path)
    files = load_json(listing)
    positions = {name: position for position, name in enumerate(files)}
    photos = _resolve(listing, images, enumerate(files.values(), 1))
    queries = []
    for row, cells in enumerate(rows, 1):
        reference, target = (_position(positions, cells[key], path, row) for key in ("reference", "target_hard"))
        queries.append(GuidedQuery(photos[reference], text(cells["caption"]), (target,), excluded=reference))
    return GuidedSet("cirr", queries, photos)


def _circo(path: Path, rows: list[Any], images: str | Path | None, listing: Path | None) -> GuidedSet:
    listing = listing or path.parent.parent / "COCO2017_unlabeled/annotations/image_info_unlabeled2017.json"
    files = load_json(listing)["images"]
    positions = {file["id"]: position for position, file in enumerate(files)}
    photos = _resolve(listing, images, enumerate((f"unlabeled2017/{file['file_name']}" for file in files), 1))
    queries = []
    for row, cells in enumerate(rows, 1):
        photo = photos[_position(positions, cells["reference_img_id"], path, row)]
        targets = tuple(_position(positions, name, path, row) for name in cells["gt_img_ids"])
        queries.append(GuidedQuery(photo, text(cells["relative_caption"]), targets))
    return GuidedSet("circo", queries, photos)


def _class_list(path: Path, images: str | Path | None) -> list[tuple[int, str, int]]:
    """The row, image and class of each line. Paths hold spaces, so the class follows the last one."""
    with open_text(path) as file:
        lines = [(row, line.strip().rsplit(maxsplit=1)) for row, line in enumerate(file, 1) if not line.isspace()]
    for row, cells in lines or [(0, [])]:
        if len(cells) != 2 or not cells[1].isdecimal():
            raise file_error(path, row, "expected a path, a space and a class number on each line.")
    photos = _resolve(path, images, ((row, cells[0]) for row, cells in lines))
    return [(row, photo, int(cells[1])) for (row, cells), photo in zip(lines, photos, strict=True)]


def _sketches(path: Path, images: str | Path | None, listing: Path | None) -> GuidedSet:
    if listing is None:
        raise file_error(path, 0, f"there is no gallery; expected {_EXPECTED}.")
    sketches, photos = _class_list(path, images), _class_list(listing, images)
    members: dict[int, list[int]] = {}
    for position, (_, _, label) in enumerate(photos):
        members.setdefault(label, []).append(position)
    targets = {label: tuple(positions) for label, positions in members.items()}
    for row, _, label in sketches:
        if label not in targets:
            raise file_error(path, row, f"{listing} has no photo of class {label}. Give the two lists of one split.")
    queries = [GuidedQuery(sketch, None, targets[label]) for _, sketch, label in sketches]
    return GuidedSet("sketches", queries, [photo for _, photo, _ in photos])
