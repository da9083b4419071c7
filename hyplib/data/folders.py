"""Data sets that are folders: Urban1k, class folders, and photos with or without a .txt beside each."""

import os
from pathlib import Path

from hyplib.data.images import is_stray
from hyplib.data.paths import absolute, list_images
from hyplib.data.records import Record
from hyplib.data.rows import mistake, open_text, texts
from hyplib.data.splits import SIDES, side_of
from hyplib.errors import HyplibError


def files_in(folder: Path, suffix: str) -> dict[str, Path]:
    """A folder's own files with this suffix, in any case, by stem."""
    try:
        files = [file for file in folder.iterdir() if file.name.lower().endswith(suffix) and not is_stray(file.name)]
    except OSError as error:
        raise HyplibError(f"Cannot list the folder {folder}: {error.strerror}. Check the path.") from None
    return {file.stem: file for file in sorted(files)}


def read_folder(folder: Path) -> list[Record]:
    """One record a photo. The list is empty if the folder holds none."""
    folder = absolute(folder)
    if (folder / "image").is_dir() and (folder / "caption").is_dir():
        return _urban1k(folder)
    records = [Record(image) for image in list_images(folder)]
    places = [record.image.split(os.sep)[len(folder.parts) : -1] for record in records]  # noqa: PTH206
    # train/ among bus/ and car/ is a class, and so are train_station/ and train_track/.
    tops = {place[0].lower() for place in places if place}
    has_splits = tops <= SIDES.keys() or 2 * len(set(map(side_of, tops)) - {None}) > len(tops) > 1
    sidecars: dict[Path, dict[str, Path]] = {}
    for record, place in zip(records, places, strict=True):
        record.split = place.pop(0).lower() if has_splits and place else None
        record.label = place[0] if place else None
        image = Path(record.image)
        if image.parent not in sidecars:
            sidecars[image.parent] = files_in(image.parent, ".txt")
        if sidecar := sidecars[image.parent].get(image.name) or sidecars[image.parent].get(image.stem):
            record.captions = _caption(sidecar)
    if len({record.label for record in records} - {None}) == 1:  # a lone subfolder is not a class
        for record in records:
            record.label = None
    return records


def _urban1k(folder: Path) -> list[Record]:
    captions, images = files_in(folder / "caption", ".txt"), dict[str, str]()
    for image in map(Path, list_images(folder / "image")):
        name = image.name if image.name in captions else image.stem
        if (other := images.setdefault(name, str(image))) != str(image):
            raise mistake(folder, 0, f"{other} and {image} would both get caption/{name}.txt. Rename or remove one.")
    if alone := sorted(images.keys() ^ captions.keys()):
        cause = f"{alone[0]} is in only one of image/ and caption/ ({len(alone):,} such). Add what is missing."
        raise mistake(folder, 0, cause)
    return [Record(image, long_captions=_caption(captions[name])) for name, image in images.items()]


def _caption(path: Path) -> tuple[str, ...]:
    with open_text(path) as file:
        content = file.read()
    try:
        return texts([content])
    except HyplibError as error:
        raise mistake(path, 0, error) from None
