"""Chains of texts from general to specific: a manifest's `chain` column, and HierarCaps' files."""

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
COMMA = re.compile(r"(?<!\\), *")
AS_LIST = 'or write the chain as a list, as in [["first level", "second level"]].'

Chain = tuple[str, ...]


class Written(str):
    """A whole chain in one text. Only the whole file tells where its levels part."""


def _levels(parts: Any) -> tuple[str, ...]:
    if len(levels := texts(parts)) > MAX_LEVELS:
        raise HyplibError(f"a chain has {len(levels):,} levels; the limit is {MAX_LEVELS}. Shorten it.")
    return levels


def chains(cell: Any) -> tuple[Chain, ...]:
    """A cell that holds a written chain, a list of levels, or a list of such chains. `split_paths` must follow."""
    items = cell if isinstance(cell, list) else texts(cell)
    if len(items) > 1 and all(isinstance(item, str) for item in items) and not all(map(ARROW.search, items)):
        items = [list(items)]
    found = ((Written(text(item)),) if isinstance(item, str) else _levels(item) for item in items)
    return tuple(chain for chain in found if any(chain))


def _separator(path: Path, cells: dict[str, int]) -> str | None:
    """The mark that most cells hold. A slash or a bar counts only where no arrow explains it, as in "Audio/Video"."""
    arrows = {cell: found for cell in cells if (found := ARROW.findall(cell))}
    tops = {normalised(ARROW.split(cell)[0]) for cell in arrows}
    others = [cell for cell in cells if cell not in arrows and normalised(cell) not in tops]
    holding = Counter(mark for found in arrows.values() for mark in dict.fromkeys(found))
    holding += Counter({mark: sum(mark in cell for cell in others) for mark in "\t|/\\"})
    times = Counter(mark for cell in cells for mark in [*arrows.get(cell, ()), *re.findall(r"[\t|/\\]", cell)])
    rank = {mark: (count, mark == "=>", times[mark]) for mark, count in holding.items()}
    best = max(rank, key=rank.__getitem__, default=None)
    for cell, found in arrows.items():
        for mark in set(found) - {best}:
            if rank[mark] == rank[str(best)] or len(_parted(cell, best)) < 2:
                raise file_error(
                    path, cells[cell], f"both {best!r} and {mark!r} seem to part levels. Use one, {AS_LIST}"
                )
    return best


def _parted(cell: str, mark: str | None) -> Chain:
    pattern = r"(?<![-=])(?<!> )>(?!=)" if mark == ">" else re.escape(mark) if mark else "$^"
    return _levels(re.split(pattern, cell.replace("\\,", ",")))


def _several(cell: str, tops: set[str]) -> list[str]:
    """Shops list a product's categories with commas, as in "Shirts, Sale > Summer". But names hold commas too."""
    pieces = COMMA.split(cell)
    starts = [normalised(ARROW.split(piece)[0]) for piece in pieces]
    if all(start in tops or start in starts[:i] for i, start in enumerate(starts) if i):
        return pieces
    for level in ARROW.split(cell)[:-1]:
        if COMMA.search(level) and not re.search(r"&|\band\b", COMMA.split(level)[-1]):  # "Food, Drink & Tobacco"
            cause = f"{level.strip()!r} may be one name, or end one chain and begin another"
            raise HyplibError(f"{cause}. Give each chain a row, put a backslash before a name's comma, {AS_LIST}")
    return [cell]


def split_paths(path: Path, rows: list[Record], one_a_row: bool = False) -> None:
    """Part the written chains of a file into levels, with one separator for all."""
    cells: dict[str, int] = {}
    for row in rows:
        cells |= {x[0]: row.row for x in row.chains if isinstance(x[0], Written) and x[0] not in cells}
    mark = _separator(path, cells)
    tops = {normalised(ARROW.split(COMMA.split(cell)[0])[0]) for cell in cells}
    read = {}
    for cell, number in cells.items():
        try:
            pieces = _several(cell, tops) if mark == ">" and not one_a_row else [cell]
            read[cell] = [chain for piece in pieces if (chain := _parted(piece, mark))]
        except HyplibError as error:
            raise file_error(path, number, error) from None
    for row in rows:
        row.chains = tuple(y for x in row.chains for y in (read[x[0]] if isinstance(x[0], Written) else [x]))


def hierarcaps_row(cells: dict[str, Any]) -> Record:
    """The last level is the photo's caption. The training file's false chains are not read."""
    if not (found := _parted(text(cells["positive" if "positive" in cells else "captions"]), "=>")):
        raise HyplibError("the chain is empty. Fill it in, or remove the row.")
    return Record(text(cells.get("imageurl")).rpartition("/")[2], found[-1:], chains=(found,))
