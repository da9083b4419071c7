"""Chains of texts from general to specific: a manifest's `chain` column, and HierarCaps' files."""

import re
from typing import Any

from hyplib.data.records import Record
from hyplib.data.rows import text, texts
from hyplib.errors import HyplibError

HIERARCAPS = "HierarCaps"
MAX_LEVELS = 100


def _levels(parts: Any) -> tuple[str, ...]:
    if len(levels := texts(parts)) > MAX_LEVELS:
        raise HyplibError(f"a chain has {len(levels):,} levels; the limit is {MAX_LEVELS}. Shorten it.")
    return levels


def chains(cell: Any) -> tuple[tuple[str, ...], ...]:
    """A cell that holds texts joined by arrows, a list of texts, or a list of such chains."""
    items = cell if isinstance(cell, list) else texts(cell)
    if len(items) > 1 and all(isinstance(item, str) for item in items) and not all(map(_arrow, items)):
        items = [list(items)]
    split = [re.split(_arrow(item) or "$^", text(item)) if isinstance(item, str) else item for item in items]
    return tuple(filter(None, map(_levels, split)))


def _arrow(chain: str) -> str | None:
    return next((arrow for arrow in ("=>", "->", "→", "›", "»", ">") if arrow in chain), None)


def split_paths(rows: list[Record]) -> None:
    """Bars or slashes part the levels only in a file without arrows, since a name may be "Audio/Video"."""
    found = [chain for row in rows for chain in row.chains]
    if all(len(chain) == 1 for chain in found):
        for mark in [mark for mark in "|/\\" if any(mark in chain[0] for chain in found)][:1]:
            for row in rows:
                row.chains = tuple(filter(None, (_levels(chain[0].split(mark)) for chain in row.chains)))


def hierarcaps_row(cells: dict[str, Any]) -> Record:
    """The last level is the photo's caption. The training file's false chains are not read."""
    found = chains(cells["positive" if "positive" in cells else "captions"])
    if not found:
        raise HyplibError("the chain is empty. Fill it in, or remove the row.")
    return Record(text(cells.get("imageurl")).rpartition("/")[2], found[0][-1:], chains=found)
