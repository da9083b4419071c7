"""Training and test sets that share no photo, product or caption."""

import json
import os
import random
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

from hyplib.data.hashes import hash_files, hash_image
from hyplib.data.images import file_sizes
from hyplib.data.paths import absolute
from hyplib.data.records import Record, placeholder_keys
from hyplib.data.sides import require_groups_apart, side_of
from hyplib.errors import HyplibError
from hyplib.files import atomic
from hyplib.text.captions import normalised


class HasImage(Protocol):
    image: str


def first_copies(paths: Iterable[str]) -> dict[str, str]:
    """Map each photo whose bytes repeat an earlier one's to that one. Only files of equal size are read."""
    sizes = file_sizes(paths)
    counts = Counter(sizes.values())
    first: dict[str, str] = {}
    copies = {path: first.setdefault(hash_image(path), path) for path, size in sizes.items() if counts[size] > 1}
    return {path: original for path, original in copies.items() if path != original}


def shared_images(train: Iterable[HasImage], test: Iterable[HasImage]) -> list[str]:
    """The test images that are also in training, by path or by content."""
    trained, tested = {item.image for item in train}, dict.fromkeys(item.image for item in test)
    digests = hash_files(file_sizes([*trained, *tested]))
    seen = {digests.get(path, path) for path in trained}
    return [path for path in tested if digests.get(path, path) in seen]


def split_records(
    records: Sequence[Record], test_share: float = 0.2, seed: int = 0
) -> tuple[list[Record], list[Record]]:
    """Training and test records, as the `split` column has them or else at random.

    A random split keeps together the photos of one group, those with an equal caption, and copies of one file.
    """
    if not 0 < test_share < 1:
        raise HyplibError(f"test_share is {test_share}; give a share between 0 and 1, such as 0.2.")
    require_groups_apart(Path("The split"), records)
    if any(split and side_of(split) != "train" for split in {record.split for record in records}):
        return _given_split(records)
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


def _given_split(records: Sequence[Record]) -> tuple[list[Record], list[Record]]:
    sides: dict[str, list[Record]] = {"train": [], "validation": [], "test": []}
    for record in records:
        if (side := side_of(record.split)) is None:
            found = f"the split {record.split!r}" if record.split else "no split"
            row, fix = (f" (row {record.row})", "Write") if record.row else ("", "Put it under")
            raise HyplibError(f"{record.image}{row} has {found}. {fix} train, val or test.")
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

    copies, meaningless = first_copies(record.image for record in records), placeholder_keys(records)
    first: dict[tuple[str, str], int] = {}
    for position, record in enumerate(records):
        captions = set(map(normalised, record.captions + record.long_captions)) - meaningless
        ties = [("image", copies.get(record.image, record.image)), *(("caption", text) for text in captions)]
        if record.known_group:
            ties.append(("group", record.known_group))
        for tie in ties:
            parent[root(position)] = root(first.setdefault(tie, position))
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
