"""Reads data sets that are folders: Urban1k, class folders, and images with an optional .txt caption beside each."""

import os
import re
from pathlib import Path

from hyplib.data.images import is_system_file
from hyplib.data.parsers.rows import open_text, texts
from hyplib.data.paths import absolute, list_images
from hyplib.data.records import Record
from hyplib.data.sides import AMBIGUOUS_SPLITS, SIDES, side_of
from hyplib.errors import HyplibError, file_error

# Folder names that annotation tools use. They are not class names.
_NOT_CLASSES = {"images", "imgs", "jpegimages", "masks", "labels", "annotations", "thumbnails"}
_NUMBER = re.compile(r"[-+\d.,][-+\d.,eE]*")


def files_in(folder: Path, suffix: str) -> dict[str, Path]:
    """The files directly in a folder that have this suffix, ignoring case, by stem."""
    try:
        files = [
            file for file in folder.iterdir() if file.name.lower().endswith(suffix) and not is_system_file(file.name)
        ]
    except OSError as error:
        raise HyplibError(f"Cannot list the folder {folder}: {error.strerror}. Check the path.") from None
    return {file.stem: file for file in sorted(files)}


def metadata_in(folder: Path) -> list[Path]:
    """The metadata tables of Hugging Face's imagefolder layout, at the top or in the folders of the splits."""
    for depth in ("", "*/", "*/*/"):
        files = sorted(folder.glob(f"{depth}[Mm]etadata.*"))
        files = [file for file in files if file.suffix.lower() in (".csv", ".tsv", ".jsonl", ".parquet")]
        files = [file for file in files if not any(map(is_system_file, file.relative_to(folder).parts))]
        if files:
            return files
    return []


def read_folder(folder: Path) -> list[Record]:
    """A record for each image, with the split and label that its folders name. Empty if there are no images."""
    folder = absolute(folder)
    if (folder / "image").is_dir() and (folder / "caption").is_dir():
        return _read_urban1k(folder)
    records = [Record(image) for image in list_images(folder)]
    # For each image, the names of the folders between `folder` and the file.
    subfolders = [record.image.split(os.sep)[len(folder.parts) : -1] for record in records]  # noqa: PTH206
    has_splits = _are_splits({names[0].lower() for names in subfolders if names})
    sidecars_by_folder: dict[Path, dict[str, Path]] = {}
    for record, names in zip(records, subfolders, strict=True):
        top_split = names.pop(0).lower() if has_splits and names else None
        record.split = _nested_split(names) or top_split
        classes = [name for name in names if name.lower() not in _NOT_CLASSES and name.lower() != record.split]
        record.label = classes[0] if classes else None

        image = Path(record.image)
        if image.parent not in sidecars_by_folder:
            sidecars_by_folder[image.parent] = files_in(image.parent, ".txt")
        sidecars = sidecars_by_folder[image.parent]
        if sidecar := sidecars.get(image.name) or sidecars.get(image.stem):
            record.captions = tuple(text for text in _read_caption(sidecar) if not _is_boxes(text))
    if len({record.label for record in records} - {None}) == 1:  # a lone subfolder is not a class
        for record in records:
            record.label = None
    return records


def _are_splits(top_folders: set[str]) -> bool:
    """Whether the top folders are splits rather than classes.

    train/ beside bus/ and car/ is a class, and so are train_station/ and train_track/.
    """
    if top_folders <= {*SIDES, *AMBIGUOUS_SPLITS}:
        return True
    sides = set(map(side_of, top_folders)) - {None}
    return len(top_folders) > 1 and 2 * len(sides) > len(top_folders)


def _nested_split(folders: list[str]) -> str | None:
    """The split that a folder at any depth names, as in cats/test/.

    A folder named train may be a class, so it counts only under one such as images/.
    """
    names = [name.lower() for name in folders]
    for parent, name in zip(["", *names], names, strict=False):
        if name in AMBIGUOUS_SPLITS or (name in SIDES and (SIDES[name] != "train" or parent in _NOT_CLASSES)):
            return name
    return None


def _is_boxes(text: str) -> bool:
    """Whether a text is mostly numbers. YOLO and similar tools store bounding boxes in a .txt beside each image."""
    words = text.split()
    return sum(bool(_NUMBER.fullmatch(word)) for word in words) >= 0.8 * len(words)


def _read_urban1k(folder: Path) -> list[Record]:
    captions = files_in(folder / "caption", ".txt")
    images: dict[str, str] = {}
    for image in map(Path, list_images(folder / "image")):
        name = image.name if image.name in captions else image.stem
        first = images.setdefault(name, str(image))
        if first != str(image):
            raise file_error(folder, 0, f"{first} and {image} would both get caption/{name}.txt. Rename or remove one.")
    if unpaired := sorted(images.keys() ^ captions.keys()):
        cause = f"{unpaired[0]} is in only one of image/ and caption/ ({len(unpaired):,} such). Add what is missing."
        raise file_error(folder, 0, cause)
    return [Record(image, long_captions=_read_caption(captions[name])) for name, image in images.items()]


def _read_caption(path: Path) -> tuple[str, ...]:
    with open_text(path) as file:
        content = file.read()
    try:
        return texts([content])
    except HyplibError as error:
        raise file_error(path, 0, error) from None
