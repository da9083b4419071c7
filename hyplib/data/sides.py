"""The three sides of a split, train, validation and test, and which rows each use of a file takes."""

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
UNCLEAR = {"holdout", "heldout", "hold_out", "held_out", "hold-out", "held-out", "eval", "evaluation"}  # of either side
_USES = {"train": "training", "validation": "validation", "test": "testing"}


def side_of(split: str | None) -> str | None:
    """train, validation or test. It goes by a name's words, for people also write train2017 and qual_test."""
    words = re.findall("[a-z]+", (split or "").lower().replace("trainval", "train"))
    sides = {SIDES.get(word) for word in words}
    return next((side for side in ("test", "validation", "train") if side in sides), None)


def require_known(path: Path, records: Sequence[Record]) -> None:
    """Beside train/ and test/, another folder is in neither. Any other unknown split could be meant for either."""
    known = {split: side_of(split) for split in {record.split for record in records} if split}
    for record in records if None in known.values() else ():
        if record.split and not known[record.split] and (record.row or record.split in UNCLEAR):
            fix = "Call it train, val or test, or ask for it as the data's `split`."
            raise file_error(path, record.row, f"the split {record.split!r} is unknown. {fix}")


def require_groups_apart(path: Path, records: Sequence[Record]) -> None:
    first: dict[str, Record] = {}
    for record in records:
        other = first.setdefault(record.known_group, record) if record.known_group and record.split else record
        if other.split != record.split and (side_of(other.split) or other.split) != side_of(record.split):
            cause = f"the group {record.known_group!r} is in {record.split}, and in {other.split} (row {other.row})."
            raise file_error(path, record.row, f"{cause} That would flatter its scores: keep it on one side.")


def rows_for(use: str, path: Path, records: list[Record]) -> list[Record]:
    """The records for one `use`: train, validation or test. A file that marks no split gives all to each."""
    require_known(path, records)
    splits = {record.split for record in records}
    sides = {split: side_of(split) for split in splits if split}
    present = set(sides.values())
    if not sides or (present == {"train"} and (use == "train" or None not in splits)):
        return records
    if use == "test" and "test" not in present and "validation" in present:
        use = "validation"
    wanted: set[str | None] = {split for split, side in sides.items() if side == use}
    if use == "train" and not wanted:  # some rows are held out, and the others are left unmarked
        wanted = {None}
    elif "train" in present and (blank := next((x for x in records if x.row and not x.split), None)):
        raise file_error(path, blank.row, "the split is empty, and others are not. Fill it in.")
    kept = [record for record in records if record.split in wanted]
    if not kept:
        fix = "To use one, name it as the data's `split`."
        raise file_error(path, 0, f"no row is for {_USES[use]}: its splits are {', '.join(sorted(sides))}. {fix}")
    if len(kept) < len(records):
        say(f"{path}: {len(kept):,} of {len(records):,} rows are for {_USES[use]}.")
    return kept


def split_names(split: str | None) -> set[str]:
    return {name.strip().lower() for name in (split or "").split(",")} - {""}


def select_split(path: Path, records: list[Record], split: str | None, use: str | None = None) -> list[Record]:
    """The records of the named `split` or, without one, those for a `use`."""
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
    # A loose photo beside train/ and test/ is in neither.
    if blank := next((record for record in records if not record.split and record.row), None):
        raise file_error(path, blank.row, "the split is empty, although other rows have one. Fill it in.")
    spellings = {name: _spellings(name, present) for name in sorted(wanted)}
    if absent := [name for name, found in spellings.items() if not found]:
        raise file_error(path, 0, unknown("split", absent[0], sorted(present)))
    chosen = set().union(*spellings.values())
    return [record for record in records if record.split in chosen]


def _spellings(name: str, present: set[str]) -> set[str]:
    """`test` finds `testing` too. It finds `test2017`, and `val` finds `dev`, only where there is nothing nearer."""
    if name not in SIDES:
        return {name} & present
    alike = {split for split in present if side_of(split) == SIDES[name]}
    return {split for split in alike if split in SIDES and split[:3] == name[:3]} or alike


def chosen_rows(rows: list[Record], settings: RecipeSettings) -> list[Record]:
    if settings.sample_rows and settings.rows and settings.rows < len(rows):
        return random.Random(0).sample(rows, settings.rows)
    return rows[: settings.rows]
