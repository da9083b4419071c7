"""Reads data sets that are folders: Urban1k, class folders, and images with an optional .txt caption beside each."""

import re
from pathlib import Path

from hyplib.data.images import is_system_file
from hyplib.data.parsers.folder_names import folder_labels, folder_splits, folders_below
from hyplib.data.parsers.rows import open_text, texts
from hyplib.data.paths import absolute, list_images
from hyplib.data.records import Record
from hyplib.errors import HyplibError, file_error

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
    images = list_images(folder)
    subfolders = folders_below(folder, images)
    splits = folder_splits(set(subfolders))
    labels = folder_labels(set(subfolders))
    records = [
        Record(image, label=labels.get(names), split=splits.get(names))
        for image, names in zip(images, subfolders, strict=True)
    ]
    sidecars_by_folder: dict[Path, dict[str, Path]] = {}
    for record in records:
        image = Path(record.image)
        if image.parent not in sidecars_by_folder:
            sidecars_by_folder[image.parent] = files_in(image.parent, ".txt")
        sidecars = sidecars_by_folder[image.parent]
        if sidecar := sidecars.get(image.name) or sidecars.get(image.stem):
            record.captions = tuple(text for text in _read_caption(sidecar) if not _is_boxes(text))
    return records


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
