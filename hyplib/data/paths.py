"""Finds photos: those in a folder, and those that a file names, although it was written on another machine."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Protocol

from hyplib.data.images import is_image, is_stray
from hyplib.errors import HyplibError

_SEARCH_DEPTH = 3
_ANNOTATION_FOLDERS = ("annotations", "captions", "image_splits", "zeroshot")
_COCO_2014 = re.compile(r"\bCOCO_(?:train|val)2014_")  # COCO 2017 has the same photos without it


class Located(Protocol):
    image: str
    row: int


def absolute(path: str | Path) -> Path:
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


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
        for name in [*names, *filter(is_stray, folders)]:
            (photos if is_image(name) else others).append(f"{parent}{os.sep}{name}")
        folders[:] = sorted(name for name in folders if not is_stray(name))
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


def _normalised(path: str) -> str:
    return _fold(posixpath.normpath(path.replace("\\", "/")))


class ImageFinder:
    """Resolves the image paths of one file. It lists each folder once, which is faster than a lookup for each row."""

    def __init__(self, file: Path, images: str | Path | None) -> None:
        self.file = file
        beside = absolute(file).parent
        above = beside.parent if beside.name.lower().startswith(_ANNOTATION_FOLDERS) else beside
        self.root = str(absolute(images) if images else above)
        self.missing: dict[str, str] = {}  # the cause, by the best-guess path
        self._bases = list(dict.fromkeys([self.root, str(beside)] if images else [str(beside), self.root]))
        self._list = cache(_list)
        self._places = cache(self._find_places)
        self._below = cache(self._find_below)
        self._subfolders = cache(self._find_subfolders)
        if not Path(self.root).is_dir():
            raise HyplibError(f"The image folder {images} does not exist. Check the path.")

    def find(self, written: str, suffixes: Sequence[str] = ("",)) -> str:
        """The photo's path. If there is no such photo, a best guess, which is noted in `missing`."""
        folder, slash, stem = written.replace("\\", "/").rpartition("/")
        cause = f"is not in {self.root}"
        for files in self._places(folder + slash):
            for suffix in suffixes:
                name = stem + suffix
                if path := files.get(name) or files.get(_fold(name)):
                    return path
                if path is not None:
                    cause = f"is in several folders under {self.root}"
        if (renamed := _COCO_2014.sub("", stem)) != stem:
            if (path := self.find(folder + slash + renamed, suffixes)) not in self.missing:
                return path
            del self.missing[path]
        return self._lose(written, cause, suffixes[0])

    def find_all(self, written: Sequence[str], suffixes: Sequence[str] = ("",)) -> list[str]:
        """`find` for each path. Where different ones reach one file, only a path that leads there as written counts."""
        found = {name: self.find(name, suffixes) for name in dict.fromkeys(written) if name}
        first: dict[str, str] = {}
        shared: dict[str, list[str]] = {}
        for name, path in found.items():
            if first.setdefault(path, name) != name and path not in self.missing:
                shared.setdefault(path, [first[path]]).append(name)
        for path, names in shared.items():
            forms = {name: _normalised(_COCO_2014.sub("", name)) for name in names}
            examples, whole = {form: name for name, form in forms.items()}, _normalised(_COCO_2014.sub("", path))
            for name, form in forms.items() if len(examples) > 1 else ():
                places = (_normalised(posixpath.join(base, form + end)) for base in self._bases for end in suffixes)
                if whole not in (form, *places):
                    other = next(example for key, example in examples.items() if key != form)
                    cause = f"is not in {self.root}, and {path} cannot be both it and {other}"
                    found[name] = self._lose(name, cause, suffixes[0])
        return [name and found[name] for name in written]

    def _lose(self, written: str, cause: str, suffix: str) -> str:
        guess = os.path.normpath(Path(self._bases[0], written.replace("\\", "/") + suffix))
        self.missing[guess] = f"the image {written} {cause}"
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

    def _find_places(self, folder: str) -> list[dict[str, str]]:
        """The listings in which to look for a photo whose written folder is `folder`, best first."""
        parts = [part for part in folder.split("/") if part not in ("", ".")]
        places = [self._list(os.path.normpath(folder))[0]] if Path(folder).is_absolute() else []
        # Under each base only the longest tail counts: a lost cats/1.jpg must not become the 1.jpg beside cats/.
        tails = sorted((self._longest_tail(base, parts) for base in self._bases), key=lambda tail: -tail[0])
        places += [self._list(path)[0] for length, path in tails if length]
        if parts and not any(places):
            places.append(self._below(_fold(parts[-1])))
        flat = self._bases[:1] if any(places) else self._bases
        places += [self._list(path)[0] for length, path in tails if not length and path in flat]
        if not parts and not any(map(is_image, self._list(self.root)[0])):
            places.append(self._below(None))
        return places

    def _longest_tail(self, base: str, parts: list[str]) -> tuple[int, str]:
        for start in range(len(parts)):
            path: str | None = base
            for part in parts[start:]:
                if path:
                    folders = self._list(path)[1]
                    path = str(Path(path).parent) if part == ".." else folders.get(part) or folders.get(_fold(part))
            if path:
                return len(parts) - start, path
        return 0, base

    def _find_subfolders(self) -> dict[str | None, list[str]]:
        """The folders under the root by folded name, and all of them under None."""
        named: dict[str | None, list[str]] = {}
        level = {self.root}
        for _ in range(_SEARCH_DEPTH):
            level = {path for parent in level for path in self._list(parent)[1].values()}
            level = {path for path in level if not is_stray(Path(path).name)}
            for path in level:
                named.setdefault(_fold(Path(path).name), []).append(path)
                named.setdefault(None, []).append(path)
        return named

    def _find_below(self, name: str | None) -> dict[str, str]:
        """One listing of the folders of this name under the root. A file name in two of them maps to ''."""
        merged: dict[str, str] = {}
        for folder in self._subfolders().get(name, ()):
            for file, path in self._list(folder)[0].items():
                merged[file] = "" if file in merged else path
        return merged
