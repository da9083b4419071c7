"""Training and test sets that share no photo, product or caption."""

import json
import os
import random
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from hyplib.data.captions import normalised
from hyplib.data.images import image_digest
from hyplib.data.paths import absolute
from hyplib.data.records import Record
from hyplib.errors import HyplibError

_SIDES = {"train": "train", "training": "train", "restval": "train", "test": "test", "testing": "test"}
_SIDES |= dict.fromkeys(("val", "valid", "validation", "dev"), "validation")


class HasImage(Protocol):
    image: str


def match_ids(records: Sequence[Record]) -> list[int]:
    """One number a record, equal for the records of one `group`."""
    ids: dict[Hashable, int] = {}
    return [ids.setdefault(record.group or position, len(ids)) for position, record in enumerate(records)]


def _sizes(paths: Iterable[str]) -> dict[str, int]:
    sizes = {}
    for path in paths:
        with suppress(OSError, ValueError):  # a missing photo is equal to no other
            sizes[path] = os.stat(path).st_size  # noqa: PTH116 (a Path for each of a million rows is slow)
    return sizes


def first_copies(paths: Iterable[str]) -> dict[str, str]:
    """Map each photo whose bytes repeat an earlier one's to that one. Only files of equal size are read."""
    sizes = _sizes(paths)
    counts = Counter(sizes.values())
    first: dict[str, str] = {}
    copies = {path: first.setdefault(image_digest(path), path) for path, size in sizes.items() if counts[size] > 1}
    return {path: original for path, original in copies.items() if path != original}


def shared_images(train: Iterable[HasImage], test: Iterable[HasImage]) -> list[str]:
    """The test images that are also in training, by path or by content."""
    trained, tested = {item.image for item in train}, dict.fromkeys(item.image for item in test)
    sizes = _sizes(path for path in tested if path not in trained)
    wanted = set(sizes.values())
    suspects = {path: size for path, size in _sizes(trained if wanted else ()).items() if size in wanted}
    # Among a million photos most sizes occur by chance, so a slice of each is compared before all its bytes.
    matched = set(suspects.values())
    probes = {path: _probe(path, size) for path, size in sizes.items() if size in matched}
    probed = set(probes.values())
    digests = {image_digest(path) for path, size in suspects.items() if _probe(path, size) in probed}
    return [
        path for path in tested if path in trained or (digests and path in probes and image_digest(path) in digests)
    ]


def _probe(path: str, size: int) -> tuple[int, bytes]:
    with suppress(OSError), Path(path).open("rb", buffering=0) as file:
        file.seek(size // 2)
        return size, file.read(32)
    return size, b""


def split_records(
    records: Sequence[Record], test_share: float = 0.2, seed: int = 0
) -> tuple[list[Record], list[Record]]:
    """Training and test records, as the `split` column has them or else at random.

    A random split keeps together the photos of one group, those with an equal caption, and copies of one file.
    """
    if not 0 < test_share < 1:
        raise HyplibError(f"test_share is {test_share}; give a share between 0 and 1, such as 0.2.")
    if any(record.split and _SIDES.get(record.split) != "train" for record in records):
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
        if record.split not in _SIDES:
            found = f"the split {record.split!r}" if record.split else "no split"
            raise HyplibError(f"{record.image} (row {record.row}) has {found}. Write train, val or test.")
        sides[_SIDES[record.split]].append(record)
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

    copies = first_copies(record.image for record in records)
    first: dict[tuple[str, str], int] = {}
    for position, record in enumerate(records):
        ties = [("caption", normalised(text)) for text in record.captions + record.long_captions]
        ties += [("image", copies.get(record.image, record.image))] + (
            [("group", record.group)] if record.group else []
        )
        for tie in ties:
            parent[root(position)] = root(first.setdefault(tie, position))
    clusters: dict[int, list[int]] = {}
    for position in range(len(records)):
        clusters.setdefault(root(position), []).append(position)
    return list(clusters.values())


def write_manifest(records: Iterable[Record], path: str | Path) -> None:
    """Write records as JSON Lines. Image paths are relative to the file, so that the two can move together."""
    path = absolute(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for record in records:
                image = str(absolute(record.image))
                with suppress(ValueError):  # on Windows there is no relative path to another drive
                    image = os.path.relpath(image, path.parent)
                row = {
                    "image": Path(image).as_posix(),
                    "caption": record.captions,
                    "long_caption": record.long_captions,
                    "negative_caption": record.negative_captions,
                    **{
                        name: getattr(record, name) for name in ("objects", "absent_objects", "label", "split", "group")
                    },
                }
                print(json.dumps({name: cell for name, cell in row.items() if cell}, ensure_ascii=False), file=file)
    except OSError as error:
        raise HyplibError(f"Cannot write {path}: {error.strerror}.") from None
