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
    """Read a data set's folder, or one file of queries.

    `gallery` is the file that lists the gallery's images, if that is not in its usual place.
    """
    path = absolute(path)
    if path.is_dir():
        files = sorted(path.glob("captions/cap.*.val.json")) or list(path.glob("annotations/val.json"))
        if not files:
            raise file_error(path, 0, f"expected {_EXPECTED}.")
        return [guided_set for file in files for guided_set in read_guided(file, images, gallery=gallery)]
    gallery_file = absolute(gallery) if gallery else None
    with open_text(path) as file:
        is_json = file.read(4096).lstrip().startswith(("[", "{"))
    if not is_json:
        return [_sketches(path, images, gallery_file)]
    rows = load_json(path)
    with expecting(path, f"{_EXPECTED} (test files hold no answers)"):
        if "reference_img_id" in rows[0]:
            return [_circo(path, rows, images, gallery_file)]
        if "reference" in rows[0]:
            return [_cirr(path, rows, images, gallery_file)]
        return [_fashioniq(path, rows, images, gallery_file)]


def _resolve(
    file: Path, images: str | Path | None, written: Iterable[tuple[int, str]], suffixes: Sequence[str] = ("",)
) -> list[str]:
    """Resolve the image paths of a file, given as (row, path), and raise if any is missing."""
    finder = ImageFinder(file, images)
    path_by_row = dict(written)
    paths = finder.find_all(list(path_by_row.values()), suffixes)
    finder.require([Record(image, row=row) for row, image in zip(path_by_row, paths, strict=True)])
    return paths


def _position(positions: dict[str, int], name: str, path: Path, row: int) -> int:
    """The gallery index of the image that a query names."""
    if name not in positions:
        raise file_error(path, row, f"the image {name} is not in the gallery. Give the gallery of the same split.")
    return positions[name]


def _split_file(path: Path) -> Path:
    """The gallery file that FashionIQ and CIRR publish for a file of queries."""
    return path.parent.parent / "image_splits" / path.name.replace("cap.", "split.", 1)


def _fashioniq(path: Path, rows: list[Any], images: str | Path | None, gallery_file: Path | None) -> GuidedSet:
    triplets = [(cells["candidate"], cells["target"], texts(cells["captions"])) for cells in rows]
    gallery_file = gallery_file or _split_file(path)
    names = load_json(gallery_file)
    positions = {name: position for position, name in enumerate(names)}
    gallery = _resolve(gallery_file, images, enumerate(names, 1), (".jpg", ".png"))
    queries = []
    for row, (reference, target, captions) in enumerate(triplets, 1):
        modification = " and ".join(caption.strip(".?, ") for caption in captions)
        image = gallery[_position(positions, reference, path, row)]
        queries.append(GuidedQuery(image, modification, (_position(positions, target, path, row),)))
    return GuidedSet(path.stem.removeprefix("cap.").removesuffix(".val"), queries, gallery)


def _cirr(path: Path, rows: list[Any], images: str | Path | None, gallery_file: Path | None) -> GuidedSet:
    gallery_file = gallery_file or _split_file(path)
    files = load_json(gallery_file)
    positions = {name: position for position, name in enumerate(files)}
    gallery = _resolve(gallery_file, images, enumerate(files.values(), 1))
    queries = []
    for row, cells in enumerate(rows, 1):
        reference = _position(positions, cells["reference"], path, row)
        target = _position(positions, cells["target_hard"], path, row)
        queries.append(GuidedQuery(gallery[reference], text(cells["caption"]), (target,), excluded=reference))
    return GuidedSet("cirr", queries, gallery)


def _circo(path: Path, rows: list[Any], images: str | Path | None, gallery_file: Path | None) -> GuidedSet:
    gallery_file = gallery_file or path.parent.parent / "COCO2017_unlabeled/annotations/image_info_unlabeled2017.json"
    files = load_json(gallery_file)["images"]
    positions = {file["id"]: position for position, file in enumerate(files)}
    written = (f"unlabeled2017/{file['file_name']}" for file in files)
    gallery = _resolve(gallery_file, images, enumerate(written, 1))
    queries = []
    for row, cells in enumerate(rows, 1):
        image = gallery[_position(positions, cells["reference_img_id"], path, row)]
        targets = tuple(_position(positions, name, path, row) for name in cells["gt_img_ids"])
        queries.append(GuidedQuery(image, text(cells["relative_caption"]), targets))
    return GuidedSet("circo", queries, gallery)


def _class_list(path: Path, images: str | Path | None) -> list[tuple[int, str, int]]:
    """The row, image and class of each line. Paths may hold spaces, so the class follows the last space."""
    with open_text(path) as file:
        lines = [(row, line.strip().rsplit(maxsplit=1)) for row, line in enumerate(file, 1) if not line.isspace()]
    expected = "expected a path, a space and a class number on each line."
    if not lines:
        raise file_error(path, 0, expected)
    for row, cells in lines:
        if len(cells) != 2 or not cells[1].isdecimal():
            raise file_error(path, row, expected)
    paths = _resolve(path, images, ((row, cells[0]) for row, cells in lines))
    return [(row, image, int(cells[1])) for (row, cells), image in zip(lines, paths, strict=True)]


def _sketches(path: Path, images: str | Path | None, gallery_file: Path | None) -> GuidedSet:
    """Sketch retrieval, where a sketch's targets are all photos of its class."""
    if gallery_file is None:
        raise file_error(path, 0, f"there is no gallery; expected {_EXPECTED}.")
    sketches = _class_list(path, images)
    photos = _class_list(gallery_file, images)
    positions_by_label: dict[int, list[int]] = {}
    for position, (_, _, label) in enumerate(photos):
        positions_by_label.setdefault(label, []).append(position)
    targets = {label: tuple(positions) for label, positions in positions_by_label.items()}
    for row, _, label in sketches:
        if label not in targets:
            cause = f"{gallery_file} has no photo of class {label}. Give the two lists of one split."
            raise file_error(path, row, cause)
    queries = [GuidedQuery(sketch, None, targets[label]) for _, sketch, label in sketches]
    return GuidedSet("sketches", queries, [photo for _, photo, _ in photos])
