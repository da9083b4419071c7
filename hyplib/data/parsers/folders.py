"""Data sets that are folders: Urban1k, class folders, and photos with or without a .txt beside each."""

import os
import re
from pathlib import Path

from hyplib.data.images import is_stray
from hyplib.data.parsers.rows import open_text, texts
from hyplib.data.paths import absolute, list_images
from hyplib.data.records import Record
from hyplib.data.sides import SIDES, UNCLEAR, side_of
from hyplib.errors import HyplibError, file_error

# What annotation tools call their folders. None is a class.
_NO_CLASSES = {"images", "imgs", "jpegimages", "masks", "labels", "annotations", "thumbnails"}
_NUMBER = re.compile(r"[-+\d.,][-+\d.,eE]*")


def files_in(folder: Path, suffix: str) -> dict[str, Path]:
    """A folder's own files with this suffix, in any case, by stem."""
    try:
        files = [file for file in folder.iterdir() if file.name.lower().endswith(suffix) and not is_stray(file.name)]
    except OSError as error:
        raise HyplibError(f"Cannot list the folder {folder}: {error.strerror}. Check the path.") from None
    return {file.stem: file for file in sorted(files)}


def metadata_in(folder: Path) -> list[Path]:
    """The tables of Hugging Face's imagefolder layout, at the top or in the folders of the splits."""
    for depth in ("", "*/", "*/*/"):
        files = sorted(folder.glob(f"{depth}[Mm]etadata.*"))
        files = [file for file in files if file.suffix.lower() in (".csv", ".tsv", ".jsonl", ".parquet")]
        if files := [file for file in files if not any(map(is_stray, file.relative_to(folder).parts))]:
            return files
    return []


def read_folder(folder: Path) -> list[Record]:
    """One record a photo. The list is empty if the folder holds none."""
    folder = absolute(folder)
    if (folder / "image").is_dir() and (folder / "caption").is_dir():
        return _urban1k(folder)
    records = [Record(image) for image in list_images(folder)]
    places = [record.image.split(os.sep)[len(folder.parts) : -1] for record in records]  # noqa: PTH206
    # train/ among bus/ and car/ is a class, and so are train_station/ and train_track/.
    tops = {place[0].lower() for place in places if place}
    has_splits = tops <= {*SIDES, *UNCLEAR} or 2 * len(set(map(side_of, tops)) - {None}) > len(tops) > 1
    sidecars: dict[Path, dict[str, Path]] = {}
    for record, place in zip(records, places, strict=True):
        top = place.pop(0).lower() if has_splits and place else None
        record.split = _split_below(place) or top
        classes = [name for name in place if name.lower() not in {*_NO_CLASSES, record.split}]
        record.label = classes[0] if classes else None
        image = Path(record.image)
        if image.parent not in sidecars:
            sidecars[image.parent] = files_in(image.parent, ".txt")
        if sidecar := sidecars[image.parent].get(image.name) or sidecars[image.parent].get(image.stem):
            record.captions = tuple(text for text in _caption(sidecar) if not _is_boxes(text))
    if len({record.label for record in records} - {None}) == 1:  # a lone subfolder is not a class
        for record in records:
            record.label = None
    return records


def _split_below(place: list[str]) -> str | None:
    """A folder such as cats/test/ holds out its photos at any depth. One named train may be a class."""
    names = [name.lower() for name in place]
    for above, name in zip(["", *names], names, strict=False):
        if name in UNCLEAR or (name in SIDES and (SIDES[name] != "train" or above in _NO_CLASSES)):
            return name
    return None


def _is_boxes(text: str) -> bool:
    """YOLO and its like store a class and some coordinates a line, beside each photo."""
    words = text.split()
    return sum(bool(_NUMBER.fullmatch(word)) for word in words) >= 0.8 * len(words)


def _urban1k(folder: Path) -> list[Record]:
    captions, images = files_in(folder / "caption", ".txt"), dict[str, str]()
    for image in map(Path, list_images(folder / "image")):
        name = image.name if image.name in captions else image.stem
        if (other := images.setdefault(name, str(image))) != str(image):
            raise file_error(folder, 0, f"{other} and {image} would both get caption/{name}.txt. Rename or remove one.")
    if alone := sorted(images.keys() ^ captions.keys()):
        cause = f"{alone[0]} is in only one of image/ and caption/ ({len(alone):,} such). Add what is missing."
        raise file_error(folder, 0, cause)
    return [Record(image, long_captions=_caption(captions[name])) for name, image in images.items()]


def _caption(path: Path) -> tuple[str, ...]:
    with open_text(path) as file:
        content = file.read()
    try:
        return texts([content])
    except HyplibError as error:
        raise file_error(path, 0, error) from None
