"""Reads the splits and classes that the names of folders state, on disk or in a manifest's paths."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from hyplib.data.paths import Parts, absolute, common_prefix
from hyplib.data.records import Record
from hyplib.data.sides import AMBIGUOUS_SPLITS, SIDES, is_split_name, side_of

_SPLIT_NAMES = {*SIDES, *AMBIGUOUS_SPLITS}
# Folders in which tools and downloads store their files. They are not class names.
_STORAGE = re.compile(
    r"images|imgs|jpegimages|masks|labels|annotations|thumbnails|(?:images|batch|part|fold|shard|chunk)[ _-]?\d+",
    re.IGNORECASE,
)
# FiftyOne writes _unlabeled, and Roboflow Unlabeled.
_UNLABELLED = re.compile(r"_*(?:un(?:labell?ed|sorted|categori[sz]ed|classified|known)|no[ _-]?label)_*", re.IGNORECASE)


class FolderSplit(str):
    """A split that a manifest's row has only from its path. One that a column states overrules it."""


def folders_below(root: Path, files: Iterable[str]) -> list[Parts]:
    """For each file, the names of the folders between `root` and it. There are none if it lies elsewhere."""
    prefix = os.path.join(absolute(root), "")  # noqa: PTH118 (a Path for each of a million images is slow)
    relative = (file.removeprefix(prefix) if file.startswith(prefix) else "" for file in files)
    return [tuple(path.split(os.sep)[:-1]) for path in relative]  # noqa: PTH206


def _subfolders(folders: Collection[Parts]) -> dict[Parts, set[str]]:
    """The names of the subfolders of each folder on the way to `folders`."""
    subfolders = defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            subfolders[folder[:depth]].add(name)
    return subfolders


def _are_splits(siblings: set[str]) -> bool:
    """Whether several folders with one parent are splits rather than classes.

    train/ beside bus/ and car/ is a class, and so are train_station/ and train_track/.
    """
    sides = set(map(side_of, siblings)) - {None}
    return len(siblings) > 1 and (siblings <= _SPLIT_NAMES or 2 * len(sides) > len(siblings))


def _splits_on_paths(folders: Collection[Parts]) -> dict[Parts, dict[int, str]]:
    """For each folder, the names on its path that are splits, in lower case and by depth."""
    lowered = {folder: tuple(name.lower() for name in folder) for folder in folders}
    subfolders = _subfolders(lowered.values())
    parents_of_splits = {parent for parent, siblings in subfolders.items() if _are_splits(siblings)}
    shared_depth = len(common_prefix(filter(None, folders)))

    def is_split(parent: Parts, name: str) -> bool:
        if parent in parents_of_splits:
            return True
        if parent and subfolders[parent] == {parent[-1]}:  # unpacking an archive often gives test/test/
            return is_split(parent[:-1], name)
        if SIDES.get(name) == "train":  # it may be a class, unless it holds everything or lies in one such as images/
            return len(parent) < shared_depth or bool(parent and _STORAGE.fullmatch(parent[-1]))
        return name in _SPLIT_NAMES

    return {
        folder: {depth: name for depth, name in enumerate(names) if is_split(names[:depth], name)}
        for folder, names in lowered.items()
    }


def folder_splits(folders: Collection[Parts]) -> dict[Parts, str]:
    """The split of each folder that has one. Of several on its path, the last that is held out counts.

    An unrelated folder beside train/ and test/ is a split of its own name, which has no side.
    """
    on_paths = {folder: list(splits.values()) for folder, splits in _splits_on_paths(folders).items() if splits}
    return {folder: next(filter(_is_held_out, reversed(splits)), splits[0]) for folder, splits in on_paths.items()}


def _is_held_out(split: str) -> bool:
    return is_split_name(split) and side_of(split) != "train"


def split_by_paths(rows: Sequence[Record]) -> None:
    """Give a manifest's rows the splits that their paths name as written, in place, if those hold any row out.

    The leading folders that all paths share say only where the data lies, so they do not count.
    """
    written = [row.image.replace("\\", "/").rpartition("/")[0] for row in rows]
    distinct = {folder for folder, row in zip(written, rows, strict=True) if row.image}
    parts = {folder: tuple(name for name in folder.split("/") if name not in ("", ".")) for folder in distinct}
    shared_depth = len(common_prefix(parts.values()))
    splits = folder_splits({names[shared_depth:] for names in parts.values()})
    labels = {row.label.lower() for row in rows if row.label}  # valid/ beside invalid/ may be a class
    if not any(map(_is_held_out, set(splits.values()) - labels)):
        return
    split_by_folder = {}
    for folder, names in parts.items():
        split = splits.get(names[shared_depth:])
        split_by_folder[folder] = FolderSplit(split if is_split_name(split) else "train")
    for folder, row in zip(written, rows, strict=True):
        row.split = split_by_folder[folder] if row.image else FolderSplit("train")


def is_unlabelled(folder: Parts) -> bool:
    """Whether a folder's path says that its images have no class yet."""
    return any(map(_UNLABELLED.fullmatch, folder))


def _class_paths(folders: Collection[Parts]) -> dict[Parts, Parts]:
    """For each folder that may have a class, the names on its path that may state it."""
    paths = {}
    for folder, splits in _splits_on_paths(folders).items():
        names = tuple(name for depth, name in enumerate(folder) if not (depth in splits or _STORAGE.fullmatch(name)))
        if names:
            paths[folder] = names
    # SUN397 and Places365 file their classes under the first letter, and a/arena/hockey is the class "arena hockey".
    under_letters = {folder: names for folder, names in paths.items() if len(names[0]) == 1}
    matches = sum(" ".join(below).lower().startswith(letter.lower()) for letter, *below in under_letters.values())
    if 2 * matches > len(under_letters):  # or else the letters are the classes, as in a set of handwriting
        paths |= {folder: (" ".join(names[1:]),) for folder, names in under_letters.items()}
    return {folder: names for folder, names in paths.items() if names[0] and not is_unlabelled(names[:1])}


def unclear_level(folders: Collection[Parts]) -> str | None:
    """Why it is unknown which level of folders names the classes, as in photo/dog and sketch/dog, or else None."""
    first_parents: dict[str, str] = {}
    for top, *below in sorted(_class_paths(folders).values()):
        if below and any(map(str.isalpha, below[0])):  # a date or a number is no class
            first = first_parents.setdefault(below[0], top)
            if first != top:
                return (
                    f"Its folders give no labels, since in {first}/{below[0]} and {top}/{below[0]} either level may "
                    "name the class. Give a folder with one subfolder for each class, or a manifest with a `label`."
                )
    return None


def folder_labels(folders: Collection[Parts]) -> dict[Parts, str]:
    """The class of each folder that has one."""
    labels = {folder: names[0] for folder, names in _class_paths(folders).items()}
    is_lone = len(set(labels.values())) == 1  # a lone subfolder is not a class
    return {} if is_lone or unclear_level(folders) else labels
