"""Lists the images in a folder, and resolves a manifest's image paths, even if it was written on another machine."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import permutations, product, zip_longest
from pathlib import Path, PureWindowsPath
from typing import Protocol

from hyplib.data.images import is_image, is_system_file
from hyplib.data.sides import side_of
from hyplib.errors import HyplibError, file_error

_SEARCH_DEPTH = 3
_ANNOTATION_FOLDERS = ("annotations", "captions", "image_splits", "zeroshot")
_COCO_2014_PREFIX = re.compile(r"\bCOCO_(?:train|val)2014_")  # COCO 2017 has the same images without this prefix
_COCO_FOLDER = re.compile(r"(?:train|val|test)201[457]")  # COCO's file names are unique across its splits
_IMAGE_FOLDER = re.compile("image|img|photo|pic|jpe?g|coco")

Parts = tuple[str, ...]  # the components of a folder's path
Listing = dict[str, str]  # full paths, by exact and by case-folded name
WrittenImage = tuple[Parts, str, str | None]  # a manifest row's folder, file name, and the side of its split
Lookup = Callable[[Parts, str | None], Listing]  # from a row's folder and side to the files that the row may mean


class ImageRow(Protocol):
    image: str
    row: int


def absolute(path: str | Path) -> Path:
    """The normalised absolute path, with `~` expanded. Links are not resolved."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def _is_preview(parent: str, folder: str) -> bool:
    """Whether a folder in an Apple photo library is not the one with the originals. The others hold smaller copies."""
    in_library = parent.lower().endswith((".photoslibrary", ".photolibrary"))
    return in_library and folder.lower() not in ("originals", "masters")


def scan_folder(folder: str | Path) -> tuple[list[str], list[str], dict[str, str]]:
    """Walk a folder. Return its images, the skipped files and folders, and an error for each unreadable folder."""
    images: list[str] = []
    skipped: list[str] = []
    errors: dict[str, str] = {}
    visited: set[Path] = set()

    def record_error(error: OSError) -> None:
        errors[error.filename] = f"Cannot list the folder {error.filename}: {error.strerror}. Check the path."

    for parent, folders, names in os.walk(absolute(folder), onerror=record_error, followlinks=True):
        if (real := Path(parent).resolve()) in visited:  # a link to an ancestor would loop for ever
            skipped.append(parent)
            folders.clear()
            continue
        visited.add(real)
        for name in names:
            if is_image(name):
                images.append(f"{parent}{os.sep}{name}")
            else:
                skipped.append(f"{parent}{os.sep}{name}")
        ignored = [name for name in folders if is_system_file(name) or _is_preview(parent, name)]
        skipped += [f"{parent}{os.sep}{name}" for name in ignored]
        folders[:] = sorted(set(folders) - set(ignored))
    return sorted(images), sorted(skipped), errors


def list_images(folder: str | Path) -> list[str]:
    """The sorted absolute paths of the images in a folder and below it."""
    images, _, errors = scan_folder(folder)
    if errors:
        raise HyplibError(next(iter(errors.values())))
    return images


def _fold_case(name: str) -> str:
    # macOS stores accents decomposed, and both it and Windows ignore case.
    return unicodedata.normalize("NFC", name).lower()


def _list_folder(folder: str) -> tuple[Listing, Listing]:
    """A folder's files and its subfolders. Both are empty if the folder does not exist."""
    listings: tuple[Listing, Listing] = {}, {}
    with suppress(StopIteration, ValueError):  # most folders that are tried do not exist
        _, folders, files = next(os.walk(folder))
        parent = os.path.join(folder, "")  # noqa: PTH118 (a Path for each of a million images is slow)
        for listing, names in zip(listings, (files, folders), strict=True):
            for name in sorted(names):
                path = parent + name
                listing[name] = path
                listing.setdefault(_fold_case(name), path)
    return listings


def _is_absolute(path: str) -> bool:
    """Whether a path is absolute on any operating system, since a manifest may come from another one."""
    return bool(re.match("[/~]|[a-zA-Z]+:", path))


def common_prefix(folders: Iterable[Parts]) -> Parts:
    """The leading components that all folders share, case-folded."""
    prefix = []
    for names in zip(*folders, strict=False):
        distinct = set(map(_fold_case, names))
        if len(distinct) > 1:
            break
        prefix.append(distinct.pop())
    return tuple(prefix)


class ImageFinder:
    """Resolves the image paths of one manifest, `file`.

    Paths are looked up under the folder `images` and in `file_folder`, which by default is the folder of `file`.
    One rule resolves all of them, so that a missing image is never replaced by another file with the same name.
    Each folder is listed once, which is faster than a lookup for each row.
    """

    def __init__(self, file: Path, images: str | Path | None, file_folder: Path | None = None) -> None:
        self.file = file
        self.missing: dict[str, str] = {}  # why each image was not found, by its best-guess path
        self.dropped: Parts = ()  # the leading folders of all paths that were ignored to find the images
        self.shortened: dict[str, str] = {}  # each image that was found in that way, with its path as written
        self._root_is_explicit = bool(images)
        file_folder = file_folder or absolute(file).parent
        if images:
            self.root = str(absolute(images))
            bases = [self.root, str(file_folder)]
        else:
            in_annotations = file_folder.name.lower().startswith(_ANNOTATION_FOLDERS)
            self.root = str(absolute(file_folder.parent if in_annotations else file_folder))
            bases = [str(file_folder), self.root]
        self._bases = list(dict.fromkeys(bases))  # where relative paths may start, in order of priority
        # Cached for each instance, because folders can change between reads.
        self._listing = cache(_list_folder)
        self._files_in_bases = cache(self._list_bases)
        self._files_in_subfolders = cache(self._list_subfolders)
        self._subfolders = cache(self._find_subfolders)
        if not Path(self.root).is_dir():
            raise HyplibError(f"The image folder {images} does not exist. Check the path.")

    def find_all(
        self, written: Sequence[str], suffixes: Sequence[str] = ("",), splits: Sequence[str | None] = ()
    ) -> list[str]:
        """Resolve each path as `written` in the manifest. A missing image gets a best guess, recorded in `missing`.

        `suffixes` are tried in turn, for manifests that omit them. `splits` gives each path's split.
        """
        side_of_split = cache(lambda split: side_of(split or self.file.name))
        folder_parts = cache(self._folder_parts)
        images: dict[tuple[str, str | None], WrittenImage] = {}
        for path, split in zip_longest(written, splits):
            folder, slash, name = path.replace("\\", "/").rpartition("/")
            images[path, split] = folder_parts(folder + slash), name, side_of_split(split)
        with_names = [(parts, name, side) for parts, name, side in images.values() if name]
        self.dropped, lookup = self._choose_lookup(with_names, suffixes)
        resolved: dict[tuple[str, str | None], str] = {}
        for (path, split), (parts, name, side) in images.items():
            if not path:  # a row may hold a chain and no image
                resolved[path, split] = ""
                continue
            file = _find_file(lookup(parts, side), name, suffixes)
            if file and self.dropped:
                self.shortened[file] = path
            resolved[path, split] = file or self._record_missing(path, suffixes[0], ambiguous=file == "")
        return [resolved[row] for row in zip_longest(written, splits)]

    def _folder_parts(self, folder: str) -> Parts:
        """Split a manifest's folder into its components.

        An absolute folder on this machine stays whole, as one part. One from another machine starts with "".
        """
        if Path(folder).is_absolute():
            local = os.path.normpath(folder)
            files, subfolders = self._listing(local)
            if files or subfolders or any(map(Path(local).is_relative_to, self._bases)):
                return (local,)
        parts = tuple(part for part in folder.split("/") if part not in ("", "."))
        return ("", *parts) if _is_absolute(folder) else parts

    def _lookup(self, dropped: int, search_subfolders: bool) -> Lookup:
        """The rule that drops a number of leading components from a folder, and looks in the bases or in subfolders."""
        if search_subfolders:
            return lambda parts, side: self._files_in_subfolders(parts[dropped:], side)
        return lambda parts, side: self._files_in_bases(parts[dropped:])

    def _choose_lookup(self, images: list[WrittenImage], suffixes: Sequence[str]) -> tuple[Parts, Lookup]:
        """Choose the one rule for all of a manifest's paths. Return the components that it drops, and the rule.

        Only leading components that all paths share may be dropped, and as few as possible are.
        """
        folders = {(parts, side) for parts, _, side in images}
        prefix = common_prefix(parts for parts, _ in folders)
        has_local_paths = any(parts and Path(parts[0]).is_absolute() for parts, _ in folders)
        max_dropped = 0 if has_local_paths else len(prefix)

        for dropped, search_subfolders in product(range(max_dropped + 1), (False, True)):
            lookup = self._lookup(dropped, search_subfolders)
            if any(parts[dropped:] and lookup(parts, side) for parts, side in folders):
                return prefix[:dropped], lookup
            if dropped and search_subfolders:
                continue
            # No folder name confirms this rule, so the file names have to.
            distinct = set(images)
            hits = sum(_find_file(lookup(parts, side), name, suffixes) is not None for parts, name, side in distinct)
            if hits and not dropped:
                return (), lookup
            # One hit for a relative path, under no explicit root, may be an unrelated file with the same name.
            may_drop = self._root_is_explicit or hits > 1 or "" in prefix
            if may_drop and 2 * hits > len(distinct):
                return prefix[:dropped], lookup
        return (), self._lookup(0, search_subfolders=False)

    def _record_missing(self, written: str, suffix: str, ambiguous: bool) -> str:
        """Add an image to `missing`, and return its best-guess path."""
        guess = os.path.normpath(Path(self._bases[0], written.replace("\\", "/") + suffix))
        cause = "is in several folders under" if ambiguous else "is not in"
        self.missing[guess] = f"the image {written} {cause} {self.root}"
        return guess

    def require(self, items: Sequence[ImageRow]) -> None:
        """Raise if the image of any of these rows was not found."""
        if not self.missing:
            return
        if lost := [item for item in items if item.image in self.missing]:
            count = len({item.image for item in lost})
            total = len({item.image for item in items})
            raise HyplibError(
                f"{self.file}, row {lost[0].row}: {self.missing[lost[0].image]}. Missing: {count:,} of {total:,} "
                "images. Correct the paths, or name their folder as the data's `images`, with --images or beside "
                "its `path` in the parameters."
            )

    def _files(self, folder: str, parts: Parts) -> Listing:
        """The files in the folder that `parts` lead to from `folder`, ignoring case."""
        for part in parts:
            if part == ".." or Path(part).is_absolute():
                folder = os.path.normpath(Path(folder, part))
                continue
            _, subfolders = self._listing(folder)
            folder = subfolders.get(part) or subfolders.get(_fold_case(part), "")
            if not folder:
                return {}
        files, _ = self._listing(folder)
        return files

    def _list_bases(self, parts: Parts) -> Listing:
        """The files at `parts` under any of the bases. An earlier base wins."""
        listings = [self._files(base, parts) for base in self._bases]
        if parts and _fold_case(parts[0]) == _fold_case(Path(self.root).name):  # the path repeats the root's name
            listings.append(self._files(self.root, parts[1:]))
        merged: Listing = {}
        for listing in reversed(listings):
            merged |= listing
        return merged

    def _find_subfolders(self, side: str | None) -> list[str]:
        """The subfolders of the root that may hold a split's images.

        Unless `images` was given, a subfolder's name must suggest images or that split.
        """

        def may_hold_images(name: str) -> bool:
            if _COCO_FOLDER.fullmatch(name):
                return True
            if side_of(name):
                return side_of(name) == side
            return not is_system_file(name) and (self._root_is_explicit or bool(_IMAGE_FOLDER.search(name)))

        subfolders: list[str] = []
        level = {self.root}
        for _ in range(_SEARCH_DEPTH):
            children = {path for parent in level for path in self._listing(parent)[1].values()}
            level = {path for path in children if may_hold_images(_fold_case(Path(path).name))}
            subfolders += level
        return subfolders

    def _list_subfolders(self, parts: Parts, side: str | None) -> Listing:
        """The files at `parts` under any of the subfolders. A name that occurs in two is ambiguous, and maps to ""."""
        merged: Listing = {}
        for folder in self._subfolders(side):
            for name, path in self._files(folder, parts).items():
                merged[name] = path if merged.get(name, path) == path else ""
        return merged


def require_no_namesakes(files: Sequence[tuple[ImageFinder, Sequence[ImageRow]]]) -> None:
    """Raise if paths of two manifests lead to one image only because the folders in which they differ were dropped."""
    for (finder, rows), (other, other_rows) in permutations(files, 2):
        if not finder.dropped or finder.dropped == other.dropped:
            continue
        other_images = {row.image for row in other_rows}
        for row in rows:
            if row.image not in other_images or row.image not in finder.shortened:
                continue
            written = finder.shortened[row.image]
            # A benchmark's data/coco/val2017/1.jpg may join a plain 1.jpg, if that does lie in val2017.
            written_folder = PureWindowsPath(written).parent.name  # which takes either kind of slash
            if other.dropped or _fold_case(written_folder) != _fold_case(Path(row.image).parent.name):
                cause = f"the image {written} is not in {finder.root}, and {row.image} is an image of {other.file}."
                fix = "Put the images where the paths say or, if they are the same, write the paths alike in both."
                raise file_error(finder.file, row.row, f"{cause} {fix}")


def _find_file(listing: Listing, stem: str, suffixes: Sequence[str]) -> str | None:
    """The path of a file in a listing: None if it is not there, and "" if its name is ambiguous."""
    for suffix in suffixes:
        if (name := stem + suffix) in listing:
            return listing[name]
        for spelling in (_fold_case(name), _COCO_2014_PREFIX.sub("", name)):
            if spelling in listing:
                return listing[spelling]
    return None
