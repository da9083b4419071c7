"""Selects the rows of a data set for training, validation or testing.

A *split* is the name that the data gives a row, such as `restval` or `test2017`. Its *side* is what that name means:
train, validation or test. A *use* is what the caller wants rows for: a side, or the calibration of a confidence.
"""

import random
import re
from collections.abc import Sequence
from pathlib import Path

from hyplib.config import RecipeSettings
from hyplib.data.records import Record
from hyplib.errors import file_error, unknown
from hyplib.files import say

SIDES = {"train": "train", "training": "train", "restval": "train", "test": "test", "testing": "test"}
SIDES |= dict.fromkeys(("val", "valid", "validation", "dev"), "validation")
# Split names that could mean either validation or test.
AMBIGUOUS_SPLITS = {"holdout", "heldout", "hold_out", "held_out", "hold-out", "held-out", "eval", "evaluation"}
_USE_IN_MESSAGES = {"train": "training", "validation": "validation", "test": "testing"}
_HELD_OUT_SIDES = {"test": ("test", "validation"), "calibration": ("validation", "test")}  # by use, the best first


def side_of(split: str | None) -> str | None:
    """The side that a split's name means, or None. One word of the name is enough, as in train2017 and qual_test."""
    words = re.findall("[a-z]+", (split or "").lower().replace("trainval", "train"))
    sides = {SIDES.get(word) for word in words}
    return next((side for side in ("test", "validation", "train") if side in sides), None)


def is_split_name(name: str | None) -> bool:
    """Whether a name means a split, even one whose side is unknown."""
    return side_of(name) is not None or name in AMBIGUOUS_SPLITS


def require_known_splits(path: Path, records: Sequence[Record]) -> None:
    """Raise if a split's name has no side, since its rows could be meant for training or for testing.

    An unrelated folder beside train/ and test/ is allowed, and belongs to neither.
    """
    splits = {record.split for record in records}
    unknown_splits = {split for split in splits if split and side_of(split) is None}
    if not unknown_splits:
        return
    for record in records:
        if record.split in unknown_splits and (record.row or record.split in AMBIGUOUS_SPLITS):
            fix = "Call it train, val or test, or ask for it as the data's `split`."
            raise file_error(path, record.row, f"the split {record.split!r} is unknown. {fix}")


def require_groups_apart(path: Path, records: Sequence[Record]) -> None:
    """Raise if a group has records on two sides, which would leak training data into the scores."""
    first_of_group: dict[str, Record] = {}
    for record in records:
        group = record.known_group
        if not (group and record.split):
            continue
        first = first_of_group.setdefault(group, record)
        if first.split != record.split and (side_of(first.split) or first.split) != side_of(record.split):
            cause = f"the group {record.group!r} is in {record.split}, and in {first.split} (row {first.row})."
            raise file_error(path, record.row, f"{cause} That would flatter its scores: keep it on one side.")


def _first_without_split(records: Sequence[Record]) -> Record | None:
    """The first manifest row with an empty split. A loose image beside train/ and test/ has no row, and is allowed."""
    return next((record for record in records if record.row and not record.split), None)


def rows_for(use: str, path: Path, records: list[Record]) -> list[Record]:
    """The records for one `use`. A file without splits gives all its records to each."""
    require_known_splits(path, records)
    splits = {record.split for record in records}
    side_by_split = {split: side_of(split) for split in splits if split}
    sides = set(side_by_split.values())
    if not sides or (sides == {"train"} and (use == "train" or None not in splits)):
        return records
    if choices := _HELD_OUT_SIDES.get(use):
        use = next((side for side in choices if side in sides), choices[0])
    wanted: set[str | None] = {split for split, side in side_by_split.items() if side == use}
    if use == "train" and not wanted:  # only the held-out rows are marked, so the unmarked ones train
        wanted = {None}
    elif "train" in sides and (blank := _first_without_split(records)):
        raise file_error(path, blank.row, "the split is empty, and others are not. Fill it in.")
    kept = [record for record in records if record.split in wanted]
    if not kept:
        cause = f"no row is for {_USE_IN_MESSAGES[use]}: its splits are {', '.join(sorted(side_by_split))}."
        raise file_error(path, 0, f"{cause} To use one, name it as the data's `split`.")
    if len(kept) < len(records):
        say(f"{path}: {len(kept):,} of {len(records):,} rows are for {_USE_IN_MESSAGES[use]}.")
    return kept


def split_names(split: str | None) -> set[str]:
    """The lower-case names in a comma-separated list of splits."""
    return {name.strip().lower() for name in (split or "").split(",")} - {""}


def select_split(path: Path, records: list[Record], split: str | None, use: str | None = None) -> list[Record]:
    """The records of the named `split` or, if none is named, the records for a `use`."""
    wanted = split_names(split)
    if wanted or use:
        require_groups_apart(path, records)
    if not wanted:
        return rows_for(use, path, records) if use else records
    present = {record.split for record in records if record.split}
    if not present:
        raise file_error(
            path, 0, f"there are no splits, so {split!r} cannot be chosen. Add a `split` column, or ask for none."
        )
    if blank := _first_without_split(records):
        raise file_error(path, blank.row, "the split is empty, although other rows have one. Fill it in.")
    chosen: set[str] = set()
    for name in sorted(wanted):
        matches = _matching_splits(name, present)
        if not matches:
            raise file_error(path, 0, unknown("split", name, sorted(present)))
        chosen |= matches
    return [record for record in records if record.split in chosen]


def _matching_splits(name: str, present: set[str]) -> set[str]:
    """The splits in `present` that a requested name selects.

    `test` always selects `testing` too. It selects `test2017`, and `val` selects `dev`, only if nothing is closer.
    """
    if name not in SIDES:
        return {name} & present
    same_side = {split for split in present if side_of(split) == SIDES[name]}
    same_word = {split for split in same_side if split in SIDES and split[:3] == name[:3]}
    return same_word or same_side


def limit_rows(rows: list[Record], settings: RecipeSettings) -> list[Record]:
    """The rows that a recipe trains on: the first `settings.rows`, or with `sample_rows` a fixed random sample."""
    if settings.sample_rows and settings.rows and settings.rows < len(rows):
        return random.Random(0).sample(rows, settings.rows)
    return rows[: settings.rows]
