"""Finds photos: those in a folder, and those that a file names, although it was written on another machine."""

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import product, takewhile, zip_longest
from pathlib import Path
from typing import Protocol

from hyplib.data.images import is_image, is_stray
from hyplib.data.sides import side_of
from hyplib.errors import HyplibError

_SEARCH_DEPTH = 3
_ANNOTATION_FOLDERS = ("annotations", "captions", "image_splits", "zeroshot")
_COCO_2014 = re.compile(r"\bCOCO_(?:train|val)2014_")  # COCO 2017 has the same photos without it
_COCO_FOLDER = re.compile(r"(?:train|val|test)201[457]")  # its names are unique across its splits
_PHOTO_FOLDER = re.compile("image|img|photo|pic|jpe?g|coco")


class Located(Protocol):
    image: str
    row: int


def absolute(path: str | Path) -> Path:
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def _is_preview(parent: str, folder: str) -> bool:
    """An Apple library holds each photo once, and many smaller copies of it elsewhere."""
    return parent.lower().endswith((".photoslibrary", ".photolibrary")) and folder.lower() not in (
        "originals",
        "masters",
    )


def survey(folder: str | Path) -> tuple[list[str], list[str], dict[str, str]]:
    """All that is in a folder and below it: the photos, what is no photo, and what cannot be opened, with the cause."""
    photos, others, closed, visited = list[str](), list[str](), dict[str, str](), set[Path]()

    def note(error: OSError) -> None:
        closed[error.filename] = f"Cannot list the folder {error.filename}: {error.strerror}. Check the path."

    for parent, folders, names in os.walk(absolute(folder), onerror=note, followlinks=True):
        if (real := Path(parent).resolve()) in visited:  # a link back up would never end
            others.append(parent)
            folders.clear()
            continue
        visited.add(real)
        strays = [name for name in folders if is_stray(name) or _is_preview(parent, name)]
        for name in names:
            (photos if is_image(name) else others).append(f"{parent}{os.sep}{name}")
        others += [f"{parent}{os.sep}{name}" for name in strays]
        folders[:] = sorted({*folders} - {*strays})
    return sorted(photos), sorted(others), closed


def list_images(folder: str | Path) -> list[str]:
    """The sorted absolute paths of the photos in a folder and below it."""
    photos, _, closed = survey(folder)
    if closed:
        raise HyplibError(next(iter(closed.values())))
    return photos


def _fold(name: str) -> str:
    # macOS stores accents decomposed, and neither it nor Windows minds case.
    return unicodedata.normalize("NFC", name).lower()


def _list(folder: str) -> tuple[dict[str, str], dict[str, str]]:
    """A folder's files and subfolders, each as paths by exact and by folded name."""
    listings: tuple[dict[str, str], dict[str, str]] = {}, {}
    with suppress(StopIteration, ValueError):  # most folders that are tried do not exist
        _, folders, files = next(os.walk(folder))
        parent = os.path.join(folder, "")  # noqa: PTH118 (a Path for each of a million photos is slow)
        for listing, names in zip(listings, (files, folders), strict=True):
            for name in sorted(names):
                listing[name] = path = parent + name
                listing.setdefault(_fold(name), path)
    return listings


Parts = tuple[str, ...]
Listing = dict[str, str]


def _is_absolute(path: str) -> bool:
    """On any system, since the file may come from another."""
    return bool(re.match("[/~]|[a-zA-Z]+:", path))


class ImageFinder:
    """Resolves the image paths of one file, all in the same way, so that a missing photo is never another's namesake.

    It lists each folder once, which is faster than a lookup for each row.
    """

    def __init__(self, file: Path, images: str | Path | None, beside: Path | None = None) -> None:
        self.file, self.is_told = file, bool(images)
        beside = beside or absolute(file).parent
        above = beside.parent if beside.name.lower().startswith(_ANNOTATION_FOLDERS) else beside
        self.root = str(absolute(images) if images else above)
        self.missing: dict[str, str] = {}  # the cause, by the best-guess path
        self._bases = list(dict.fromkeys([self.root, str(beside)] if images else [str(beside), self.root]))
        self._list = cache(_list)
        self._near, self._below = cache(self._list_near), cache(self._list_below)
        self._subfolders = cache(self._find_subfolders)
        if not Path(self.root).is_dir():
            raise HyplibError(f"The image folder {images} does not exist. Check the path.")

    def find_all(
        self, written: Sequence[str], suffixes: Sequence[str] = ("",), splits: Sequence[str | None] = ()
    ) -> list[str]:
        """Each photo's path. If there is no such photo, a best guess, which is noted in `missing`."""
        side, parts_of = cache(lambda split: side_of(split or self.file.name)), cache(self._parts)
        photos = {}
        for path, split in zip_longest(written, splits):
            folder, slash, name = path.replace("\\", "/").rpartition("/")
            photos[path, split] = parts_of(folder + slash), name, side(split)
        listed = self._reading([photo for photo in photos.values() if photo[1]], suffixes)
        found = {}
        for (path, split), (parts, name, of_side) in photos.items():
            photo = _look_up(listed(parts, of_side), name, suffixes)
            found[path, split] = path and (photo or self._lose(path, suffixes[0], ambiguous=photo == ""))
        return [found[row] for row in zip_longest(written, splits)]

    def _parts(self, folder: str) -> Parts:
        """A written folder's names. If it is absolute and on this machine, the one part is the folder itself."""
        here = os.path.normpath(folder)
        if Path(folder).is_absolute() and (any(self._list(here)) or any(map(Path(here).is_relative_to, self._bases))):
            return (here,)
        return ("",) * _is_absolute(folder) + tuple(part for part in folder.split("/") if part not in ("", "."))

    def _reading(
        self, photos: list[tuple[Parts, str, str | None]], suffixes: Sequence[str]
    ) -> Callable[[Parts, str | None], Listing]:
        """Where to look for a written folder: how many leading names to drop, and whether to search subfolders.

        Only names that all paths share may be dropped, and as few as will do.
        """
        folders = {(parts, side) for parts, _, side in photos}
        columns = zip(*(map(_fold, parts) for parts, _ in folders), strict=False)
        shared = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, columns)]
        is_here = any(parts and Path(parts[0]).is_absolute() for parts, _ in folders)

        def reading(dropped: int, search: bool) -> Callable[[Parts, str | None], Listing]:
            return lambda parts, side: self._below(parts[dropped:], side) if search else self._near(parts[dropped:])

        for dropped, search in product(range(1 if is_here else len(shared) + 1), (False, True)):
            listed = reading(dropped, search)
            if any(parts[dropped:] and listed(parts, side) for parts, side in folders):
                return listed
            if dropped and search:
                continue
            # No folder's name confirms this reading, so the photos have to.
            distinct = set(photos)
            found = sum(_look_up(listed(parts, side), name, suffixes) is not None for parts, name, side in distinct)
            is_foreign = self.is_told or found > 1 or "" in shared
            if found and (not dropped or (is_foreign and 2 * found > len(distinct))):
                return listed
        return reading(0, False)

    def _lose(self, written: str, suffix: str, ambiguous: bool) -> str:
        guess = os.path.normpath(Path(self._bases[0], written.replace("\\", "/") + suffix))
        cause = "is in several folders under" if ambiguous else "is not in"
        self.missing[guess] = f"the image {written} {cause} {self.root}"
        return guess

    def require(self, items: Sequence[Located]) -> None:
        """Refuse to go on if any of these photos was not found."""
        lost = [item for item in items if item.image in self.missing] if self.missing else []
        if lost:
            count, total = len({item.image for item in lost}), len({item.image for item in items})
            raise HyplibError(
                f"{self.file}, row {lost[0].row}: {self.missing[lost[0].image]}. Missing: {count:,} of {total:,} "
                "images. Correct the paths, or name their folder as the data's `images`, with --images or beside "
                "its `path` in the parameters."
            )

    def _files(self, folder: str, parts: Parts) -> Listing:
        for part in parts:
            if part == ".." or Path(part).is_absolute():
                folder = os.path.normpath(Path(folder, part))
            elif not (folder := self._list(folder)[1].get(part) or self._list(folder)[1].get(_fold(part), "")):
                return {}
        return self._list(folder)[0]

    def _list_near(self, parts: Parts) -> Listing:
        listings = [self._files(base, parts) for base in self._bases]
        if parts and _fold(parts[0]) == _fold(Path(self.root).name):
            listings.append(self._files(self.root, parts[1:]))
        return {name: path for listing in reversed(listings) for name, path in listing.items()}

    def _find_subfolders(self, side: str | None) -> list[str]:
        """Those that may hold the photos of a split. Unless `images` was given, their names have to say so."""

        def may_hold(name: str) -> bool:
            if _COCO_FOLDER.fullmatch(name):
                return True
            if side_of(name):
                return side_of(name) == side
            return not is_stray(name) and (self.is_told or bool(_PHOTO_FOLDER.search(name)))

        found, level = list[str](), {self.root}
        for _ in range(_SEARCH_DEPTH):
            level = {path for parent in level for path in self._list(parent)[1].values()}
            level = {path for path in level if may_hold(_fold(Path(path).name))}
            found += level
        return found

    def _list_below(self, parts: Parts, side: str | None) -> Listing:
        """One listing for all subfolders. A file name in two of them maps to ''."""
        merged: Listing = {}
        for folder in self._subfolders(side):
            for name, path in self._files(folder, parts).items():
                merged[name] = path if merged.get(name, path) == path else ""
        return merged


def _look_up(listing: Listing, stem: str, suffixes: Sequence[str]) -> str | None:
    for suffix in suffixes:
        if (name := stem + suffix) in listing:
            return listing[name]
        for spelling in (_fold(name), _COCO_2014.sub("", name)):
            if spelling in listing:
                return listing[spelling]
    return None
