"""Training and test sets that share no photo, product or caption."""

import json
import os
import random
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

from hyplib.config import RecipeSettings
from hyplib.data.images import file_sizes, image_digest
from hyplib.data.paths import absolute
from hyplib.data.records import Record
from hyplib.data.rows import mistake
from hyplib.errors import HyplibError
from hyplib.files import atomic, say
from hyplib.text.captions import normalised

SIDES = {"train": "train", "training": "train", "restval": "train", "test": "test", "testing": "test"}
SIDES |= dict.fromkeys(("val", "valid", "validation", "dev"), "validation")


def side_of(split: str | None) -> str | None:
    """train, validation or test. It goes by a name's words, for people also write train2017 and qual_test."""
    sides = {SIDES.get(word) for word in re.findall("[a-z]+", (split or "").replace("trainval", "train"))} - {None}
    return next((side for side in ("test", "validation", "train") if side in sides), None)


class HasImage(Protocol):
    image: str


def match_ids(records: Sequence[Record]) -> list[int]:
    """One number a record, equal for the records of one `group`."""
    ids: dict[Hashable, int] = {}
    return [ids.setdefault(record.group or position, len(ids)) for position, record in enumerate(records)]


def common_captions(records: Sequence[Record]) -> list[dict[str, Any]]:
    """The captions that so many photos share that they are likely placeholders. A group counts as one photo."""

    def keyed(record: Record) -> dict[str, str]:
        # A placeholder is short, or pasted. Normalising a million long captions would take a while.
        return {normalised(x) if len(x) < 200 else x: x for x in record.captions + record.long_captions}

    counts, ids = Counter(chain.from_iterable(map(keyed, records))), match_ids(records)
    least, sharing = min(100, max(3, len(set(ids)) / 20)), defaultdict(list)
    frequent = {key for key, count in counts.items() if count >= least}
    for position, record in enumerate(records if frequent else ()):
        for key in filter(frequent.__contains__, keyed(record)):
            sharing[key].append(position)
    return [
        {"caption": keyed(records[found[0]])[key], "row": records[found[0]].row, "images": len(found)}
        for key, found in sorted(sharing.items(), key=lambda item: -len(item[1]))
        if len({ids[position] for position in found}) >= least
    ]


def say_common_captions(records: Sequence[Record], where: object) -> None:
    if common := common_captions(records):
        named = ", ".join(f"{one['caption'][:60]!r} ({one['images']:,})" for one in common[:3])
        say(
            f"{where}: many of the {len(records):,} photos share a caption: {named}"
            + (f" and {len(common) - 3:,} more" if len(common) > 3 else "")
            + ". They match each other, and stay on one side of a split. If it is a placeholder, remove those rows."
        )


def first_copies(paths: Iterable[str]) -> dict[str, str]:
    """Map each photo whose bytes repeat an earlier one's to that one. Only files of equal size are read."""
    sizes = file_sizes(paths)
    counts = Counter(sizes.values())
    first: dict[str, str] = {}
    copies = {path: first.setdefault(image_digest(path), path) for path, size in sizes.items() if counts[size] > 1}
    return {path: original for path, original in copies.items() if path != original}


def shared_images(train: Iterable[HasImage], test: Iterable[HasImage]) -> list[str]:
    """The test images that are also in training, by path or by content."""
    trained, tested = {item.image for item in train}, dict.fromkeys(item.image for item in test)
    sizes = file_sizes(path for path in tested if path not in trained)
    wanted = set(sizes.values())
    suspects = {path: size for path, size in file_sizes(trained if wanted else ()).items() if size in wanted}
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
    if any(split and side_of(split) != "train" for split in {record.split for record in records}):
        return _given_split(records)
    say_common_captions(records, "Splitting")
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


def training_side(path: Path, records: list[Record]) -> list[Record]:
    """The records that neither their `split` nor a folder such as test/ keeps from training."""
    marks, depth = [record.split for record in records], len(absolute(path).parts)
    if path.is_dir():
        below = ([part.lower() for part in Path(record.image).parts[depth:-1]] for record in records)
        held_out = (next((part for part in parts if SIDES.get(part, "train") != "train"), None) for parts in below)
        marks = [m or (None if side_of(s) == "train" else s) for m, s in zip(held_out, marks, strict=True)]
    sides = {mark: side_of(mark) for mark in set(marks)}
    training = {mark for mark, side in sides.items() if side == "train"}
    if training and None in sides and len(sides) > len(training) + 1:
        raise mistake(path, records[marks.index(None)].row, "the split is empty, and others are not. Fill it in.")
    training |= {mark for mark, side in sides.items() if mark is None or not (training or side)}
    kept = [record for record, mark in zip(records, marks, strict=True) if mark in training]
    others = ", ".join(sorted(map(str, sides.keys() - training)))
    if not kept:
        raise mistake(path, 0, f"no row is for training: its splits are {others}. To train on one, name it as `split`.")
    if others:
        say(f"{path}: {len(records) - len(kept):,} of {len(records):,} images are left out of training, as {others}.")
    return kept


def chosen_rows(rows: list[Record], settings: RecipeSettings) -> list[Record]:
    if settings.sample_rows and settings.rows and settings.rows < len(rows):
        return random.Random(0).sample(rows, settings.rows)
    return rows[: settings.rows]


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
    with atomic(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for record in records:
            image = str(absolute(record.image))
            with suppress(ValueError):  # on Windows there is no relative path to another drive
                image = os.path.relpath(image, path.parent)
            cells = asdict(record) | {"image": record.image and Path(image).as_posix(), "row": None}
            row = {name.replace("captions", "caption"): cell for name, cell in cells.items() if cell}
            print(json.dumps(row, ensure_ascii=False), file=file)
