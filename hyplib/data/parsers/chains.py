"""Parses chains of texts from general to specific: a manifest's `chain` column, and HierarCaps' files."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from hyplib.data.parsers.rows import text, texts
from hyplib.data.records import Record
from hyplib.errors import HyplibError, file_error
from hyplib.text.captions import normalised

HIERARCAPS = "HierarCaps"
MAX_LEVELS = 100
ARROW = re.compile(r"=>|->|[→›»]|(?<!> )>(?!=)")  # not the second sign of "Age > >5", nor that of ">="
_COMMA = re.compile(r"(?<!\\), *")  # unless a backslash escapes it
_USE_A_LIST = 'or write the chain as a list, as in [["first level", "second level"]].'

Chain = tuple[str, ...]


class UnsplitChain(str):
    """A whole chain in one string. Its separator is unknown until all rows of the file have been read."""


def _levels(parts: Any) -> tuple[str, ...]:
    levels = texts(parts)
    if len(levels) > MAX_LEVELS:
        raise HyplibError(f"a chain has {len(levels):,} levels; the limit is {MAX_LEVELS}. Shorten it.")
    return levels


def parse_chains(cell: Any) -> tuple[Chain, ...]:
    """Parse a cell that holds a chain as one string, a list of levels, or a list of either.

    A string comes back as an `UnsplitChain`, so `split_chains` must be called on the file's rows afterwards.
    """
    items = cell if isinstance(cell, list) else texts(cell)
    if len(items) > 1 and all(isinstance(item, str) for item in items) and not all(map(ARROW.search, items)):
        items = [list(items)]  # the levels of one chain
    chains = ((UnsplitChain(text(item)),) if isinstance(item, str) else _levels(item) for item in items)
    return tuple(chain for chain in chains if any(chain))


def _first_level(cell: str) -> str:
    """The text before the first arrow, normalised."""
    return normalised(ARROW.split(cell)[0])


def _separator(path: Path, row_by_cell: dict[str, int]) -> str | None:
    """The level separator that the most cells hold. Raises if another arrow seems to separate levels too.

    A tab, slash or bar counts only in a cell that has no arrow and is not a first level, as "Audio/Video" may be.
    """
    arrows_by_cell = {}
    cell_counts: Counter[str] = Counter()  # how many cells hold each separator
    occurrences: Counter[str] = Counter()
    for cell in row_by_cell:
        if arrows := ARROW.findall(cell):
            arrows_by_cell[cell] = arrows
            for arrow in dict.fromkeys(arrows):
                cell_counts[arrow] += 1
        for separator in arrows + re.findall(r"[\t|/\\]", cell):
            occurrences[separator] += 1
    first_levels = set(map(_first_level, arrows_by_cell))
    other_cells = [cell for cell in row_by_cell if cell not in arrows_by_cell and normalised(cell) not in first_levels]
    for separator in "\t|/\\":
        if count := sum(separator in cell for cell in other_cells):
            cell_counts[separator] = count
    if not cell_counts:
        return None

    rank = {separator: (count, separator == "=>", occurrences[separator]) for separator, count in cell_counts.items()}
    best = max(rank, key=lambda separator: rank[separator])
    for cell, arrows in arrows_by_cell.items():
        for arrow in set(arrows) - {best}:
            if rank[arrow] == rank[best] or len(_split_levels(cell, best)) < 2:
                cause = f"both {best!r} and {arrow!r} seem to part levels. Use one, {_USE_A_LIST}"
                raise file_error(path, row_by_cell[cell], cause)
    return best


def _split_levels(cell: str, separator: str | None) -> Chain:
    cell = cell.replace("\\,", ",")
    if separator is None:
        return _levels([cell])
    if separator == ">":  # but not as part of "->", "=>" or ">=", nor the second sign of "Age > >5"
        return _levels(re.split(r"(?<![-=])(?<!> )>(?!=)", cell))
    return _levels(cell.split(separator))


def _split_at_commas(cell: str, first_levels: set[str]) -> list[str]:
    """Split a cell that lists several chains, as shops do in "Shirts, Sale > Summer".

    Names hold commas too, so the cell is split only if each later piece starts with a known first level.
    """
    pieces = _COMMA.split(cell)
    starts = [_first_level(piece) for piece in pieces]
    if all(starts[i] in first_levels or starts[i] in starts[:i] for i in range(1, len(starts))):
        return pieces
    for level in ARROW.split(cell)[:-1]:
        # A list that ends in "and", such as "Food, Drink & Tobacco", is one name.
        if _COMMA.search(level) and not re.search(r"&|\band\b", _COMMA.split(level)[-1]):
            cause = f"{level.strip()!r} may be one name, or end one chain and begin another"
            raise HyplibError(f"{cause}. Give each chain a row, put a backslash before a name's comma, {_USE_A_LIST}")
    return [cell]


def split_chains(path: Path, rows: list[Record], one_per_cell: bool = False) -> None:
    """Split each `UnsplitChain` in a file's rows into levels, in place, with one separator for the whole file.

    With `one_per_cell`, a comma never starts another chain.
    """
    row_by_cell: dict[str, int] = {}
    for row in rows:
        for chain in row.chains:
            if isinstance(chain[0], UnsplitChain):
                row_by_cell.setdefault(chain[0], row.row)
    separator = _separator(path, row_by_cell)
    first_levels = {_first_level(_COMMA.split(cell)[0]) for cell in row_by_cell}
    chains_by_cell = {}
    for cell, number in row_by_cell.items():
        try:
            pieces = _split_at_commas(cell, first_levels) if separator == ">" and not one_per_cell else [cell]
            chains = [_split_levels(piece, separator) for piece in pieces]
        except HyplibError as error:
            raise file_error(path, number, error) from None
        chains_by_cell[cell] = [chain for chain in chains if chain]
    for row in rows:
        chains = []
        for chain in row.chains:
            chains += chains_by_cell[chain[0]] if isinstance(chain[0], UnsplitChain) else [chain]
        row.chains = tuple(chains)


def hierarcaps_row(cells: dict[str, Any]) -> Record:
    """A HierarCaps row as a record, whose caption is the last level. The training file's negatives are not read."""
    column = "positive" if "positive" in cells else "captions"
    chain = _split_levels(text(cells[column]), "=>")
    if not chain:
        raise HyplibError("the chain is empty. Fill it in, or remove the row.")
    image = text(cells.get("imageurl")).rpartition("/")[2]
    return Record(image, captions=chain[-1:], chains=(chain,))
