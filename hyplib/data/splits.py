"""Splits records into training and test sets that share no image, group or caption, and writes them as manifests."""

import json
import os
import random
import warnings
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import compress
from pathlib import Path
from typing import Protocol

from hyplib.data.fingerprints import copy_keys, hashes_to_remember, is_remembered
from hyplib.data.hashes import fingerprint_files
from hyplib.data.paths import absolute
from hyplib.data.records import Record, placeholder_keys
from hyplib.data.sides import require_groups_apart, side_of
from hyplib.errors import HyplibError
from hyplib.files import atomic
from hyplib.text.captions import normalised


class HasImage(Protocol):
    image: str


def shared_images(train: Iterable[HasImage], test: Iterable[HasImage]) -> list[str]:
    """The test images that are also in training, by path or as a copy."""
    train_paths = {item.image for item in train}
    test_paths = dict.fromkeys(item.image for item in test)
    _, train_fingerprints = fingerprint_files(train_paths)
    existing, test_fingerprints = fingerprint_files(test_paths)
    copies = set(compress(existing, is_remembered(test_fingerprints, hashes_to_remember(train_fingerprints))))
    return [path for path in test_paths if path in train_paths or path in copies]


def split_records(
    records: Sequence[Record], test_share: float = 0.2, seed: int = 0
) -> tuple[list[Record], list[Record]]:
    """Split into training and test records: by the `split` column if it holds rows out, and otherwise at random.

    A random split keeps together the images of one group, images with an equal caption, and copies of one image.
    """
    if not 0 < test_share < 1:
        raise HyplibError(f"test_share is {test_share}; give a share between 0 and 1, such as 0.2.")
    require_groups_apart(Path("The split"), records)
    if any(split and side_of(split) != "train" for split in {record.split for record in records}):
        return _split_by_column(records)
    clusters = _clusters(records)
    if len(clusters) < 2:
        raise HyplibError(
            f"Cannot split {len(records):,} photos: groups, equal captions and copies tie them all together. "
            "Add other photos, or a `split` column."
        )
    random.Random(seed).shuffle(clusters)
    target = test_share * len(records)
    test: set[int] = set()
    for cluster in clusters:
        if len(test) + len(cluster) / 2 <= target and len(test) + len(cluster) < len(records):
            test.update(cluster)
    if not test:
        smallest = min(clusters, key=len)
        test.update(smallest)
    return [record for i, record in enumerate(records) if i not in test], [records[i] for i in sorted(test)]


def _split_by_column(records: Sequence[Record]) -> tuple[list[Record], list[Record]]:
    sides: dict[str, list[Record]] = {"train": [], "validation": [], "test": []}
    for record in records:
        if (side := side_of(record.split)) is None:
            split = f"the split {record.split!r}" if record.split else "no split"
            if record.row:
                raise HyplibError(f"{record.image} (row {record.row}) has {split}. Write train, val or test.")
            raise HyplibError(f"{record.image} has {split}. Put it under train, val or test.")
        sides[side].append(record)
    if not sides["train"]:
        raise HyplibError("No row has the split 'train'. Mark some, or remove the `split` column.")
    if sides["test"] and sides["validation"]:
        warnings.warn(f"{len(sides['validation']):,} validation photos are in neither split.", stacklevel=3)
    return sides["train"], sides["test"] or sides["validation"]


def _clusters(records: Sequence[Record]) -> list[list[int]]:
    """The positions of the records that must stay together, by union-find."""
    parent = list(range(len(records)))

    def root(position: int) -> int:
        while parent[position] != position:
            parent[position] = parent[parent[position]]
            position = parent[position]
        return position

    existing, fingerprints = fingerprint_files(record.image for record in records if record.image)
    keys_by_image = dict(zip(existing, copy_keys(fingerprints), strict=True))
    placeholders = placeholder_keys(records)
    first_with_key: dict[Hashable, int] = {}
    for position, record in enumerate(records):
        captions = set(map(normalised, record.captions + record.long_captions)) - placeholders
        keys: list[Hashable] = [("image", record.image), *keys_by_image.get(record.image, ())]
        keys += [("caption", caption) for caption in captions]
        if record.known_group:
            keys.append(("group", record.known_group))
        for key in keys:
            first = first_with_key.setdefault(key, position)
            parent[root(position)] = root(first)
    clusters: dict[int, list[int]] = {}
    for position in range(len(records)):
        clusters.setdefault(root(position), []).append(position)
    return list(clusters.values())


def write_manifest(records: Iterable[Record], path: str | Path) -> None:
    """Write records as JSON Lines. Image paths are relative to the file, so that the two can move together."""
    path = absolute(path)
    with atomic(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for record in records:
            image = str(absolute(record.image))
            with suppress(ValueError):  # on Windows there is no relative path to another drive
                image = os.path.relpath(image, path.parent)
            cells = asdict(record) | {"image": record.image and Path(image).as_posix(), "row": None}
            row = {name.replace("captions", "caption"): cell for name, cell in cells.items() if cell}
            print(json.dumps(row, ensure_ascii=False), file=file)
