"""Parses chains of texts from general to specific: a manifest's `chain` column, and HierarCaps' files."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from hyplib.data.parsers.rows import text, texts
from hyplib.data.records import Record
from hyplib.errors import HyplibError, file_error
from hyplib.text.captions import normalised

HIERARCAPS = "HierarCaps"
MAX_LEVELS = 100
ARROW = re.compile(r"=>|->|[→›»]|(?<!> )>(?!=)")  # not the second sign of "Age > >5", nor that of ">="
# The marks that separate levels in some files, and are part of a name in others.
_PLAIN_MARKS = {
    "\t": re.compile(r"\t"),
    "|": re.compile(r"(?<!\\)\|"),
    "/": re.compile(r"(?<!\\)(?<! [wW])(?!(?<=\b\d)/\d\d?\b)/"),  # not that of "w/o" or "3/4"
    "\\": re.compile(r"\\(?![,/|])"),
}
_ESCAPE = re.compile(r"\\([,/|])")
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


def _separates_levels(mark: str, cells: Collection[str]) -> bool | None:
    """Whether a plain mark, such as a slash, separates levels in these cells. None if they leave it in doubt.

    In a list of paths most cells hold the mark, and paths share their first level. In a list of names neither is so.
    """
    paths = [_PLAIN_MARKS[mark].split(cell.casefold()) for cell in cells]
    first_levels = {levels[0].strip() for levels in paths if len(levels) > 1}
    starts = [levels[0].strip() for levels in paths if levels[0].strip() in first_levels]
    share = len(starts) / max(1, len(paths))
    has_branches = len(starts) > len(first_levels)
    if share >= 0.5 and (has_branches or any(len(levels) > 2 for levels in paths)):
        return True
    return None if share > 0.5 or has_branches else False


def _separator(path: Path, row_by_cell: dict[str, int]) -> str | None:
    """The level separator that the most cells hold. Raises if the cells leave it in doubt.

    A tab, slash or bar counts only in a cell that has no arrow and is not a first level, as "Audio/Video" may be.
    """
    arrows_by_cell = {cell: ARROW.findall(cell) for cell in row_by_cell if ARROW.search(cell)}
    cell_counts = Counter(arrow for arrows in arrows_by_cell.values() for arrow in dict.fromkeys(arrows))
    occurrences = Counter(arrow for arrows in arrows_by_cell.values() for arrow in arrows)
    first_levels = set(map(_first_level, arrows_by_cell))
    other_cells = [cell for cell in row_by_cell if cell not in arrows_by_cell and normalised(cell) not in first_levels]
    doubtful = []
    for mark, pattern in _PLAIN_MARKS.items():
        if holders := list(filter(pattern.search, other_cells)):
            separates = _separates_levels(mark, other_cells)
            if separates:
                cell_counts[mark] = len(holders)
                occurrences[mark] = sum(cell.count(mark) for cell in row_by_cell)
            elif separates is None:
                doubtful.append((mark, holders[0]))
    if doubtful and not cell_counts:
        mark, cell = doubtful[0]
        within_name = f"\\{mark} for a {mark} inside a name" if mark in "/|" else "no such mark inside a name"
        cause = f"the {mark!r} in {cell[:60]!r} may separate levels or be part of a name"
        raise file_error(path, row_by_cell[cell], f"{cause}. Write > between levels, and {within_name}.")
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
    if separator is None:
        parts = [cell]
    elif separator in _PLAIN_MARKS:
        parts = _PLAIN_MARKS[separator].split(cell)
    elif separator == ">":  # but not as part of "->", "=>" or ">=", nor the second sign of "Age > >5"
        parts = re.split(r"(?<![-=])(?<!> )>(?!=)", cell)
    else:
        parts = cell.split(separator)
    return _levels([_ESCAPE.sub(r"\1", part) for part in parts])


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
