"""Parses a taxonomy's file into paths: one path a line, an outline of tabs, or a table with a column for each rank."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from hyplib.data.images import is_image
from hyplib.data.parsers.chains import ARROW, MAX_LEVELS, Chain, parse_chains, split_chains
from hyplib.data.parsers.rows import column_key, json_values, open_text, text
from hyplib.data.records import Record
from hyplib.errors import file_error, quoted_names

_ONE_PATH_A_LINE = "Write one whole path a line, as in: animal > bird > owl."
_GOOGLE_ID = re.compile(r"^\d+ - ")
_SHOPIFY_ID = re.compile(r"^gid://shopify/TaxonomyCategory/[\w-]+ *: ")
# What marks a line of Markdown, `tree`'s output, YAML, JSON or XML, or a line that starts with an address.
_MARKUP = re.compile(r"^(?:[-*+•]+\s|[|`+]--|[├└│]|[{\[][^>]*$|<[?!\w].*>$|\w+://)|:$")
_NUMBERING = re.compile(r"\d+[.):,;]\s|\d+[:,;][^\d]|\d+(?:\.\d+)+\s|n\d{8}[\s,:]")
_OTHER_SEPARATOR = re.compile(r"[:;,]|\.(?! )| [-–—] ")
_LINNAEAN_RANKS = """domain superkingdom kingdom subkingdom phylum division subphylum superclass class subclass
    infraclass superorder order suborder infraorder superfamily family subfamily tribe subtribe genus subgenus species
    subspecies variety""".split()  # noqa: SIM905
_TOP_ROWS = 30  # a manifest shows its images or its chain column within this many rows

Lines = dict[int, Any]  # by row: a text, or a sequence of levels
Cells = dict[int, list[str]]  # by row


def _numbered(lines: Iterable[Any]) -> Lines:
    """The lines that are not empty, without the ids of Google's and Shopify's taxonomies."""
    by_row = {row: line for row, line in enumerate(lines, 1) if line and str(line).strip()}
    text_lines = {row: line.rstrip() for row, line in by_row.items() if isinstance(line, str)}
    ids = sum(bool(_GOOGLE_ID.match(line)) for line in text_lines.values())
    has_google_ids = ids and 2 * ids >= len(_without_comments(text_lines))
    prefix = _GOOGLE_ID if has_google_ids else _SHOPIFY_ID
    return by_row | {row: prefix.sub("", line) for row, line in text_lines.items()}


def _without_comments(lines: Lines) -> Lines:
    return {row: line for row, line in lines.items() if not str(line).startswith("#")}


def _indents(lines: Lines) -> set[str]:
    """The distinct indents of an outline. Lines that are mostly whole paths are no outline, and give none."""
    names = [line for line in _without_comments(lines).values() if isinstance(line, str) and not ARROW.search(line)]
    if 2 * len(names) <= len(_without_comments(lines)):
        return set()
    return {name.removesuffix(name.lstrip()) for name in names}


def _is_outline(lines: Lines) -> bool:
    indents = _indents(lines)
    return len(indents) > 1 and not "".join(indents).strip("\t")


def _outline_paths(path: Path, lines: Lines) -> list[Chain]:
    """The paths of a keyword list as Lightroom and darktable write it: one name a line, after a tab for each level."""
    paths: list[Chain] = []
    levels: Chain = ()
    for row, line in lines.items():
        name = text(line)
        if re.fullmatch(r"\{.*\}|#( .*)?", name):  # a synonym or a comment, whereas "#travel" is a keyword
            continue
        if name.startswith("[") and name.endswith("]"):  # a keyword that Lightroom keeps out of exported images
            name = name[1:-1].strip()
        depth = len(line) - len(line.lstrip("\t"))
        if depth > len(levels):
            raise file_error(path, row, "the line has too many tabs. Give it at most one more than the line above.")
        if depth >= MAX_LEVELS:
            raise file_error(path, row, f"the outline has more than {MAX_LEVELS} levels, which is the limit.")
        if not name or "\t" in name or _MARKUP.search(name.removesuffix(":")):
            raise file_error(path, row, f"expected one name after the tabs, not {line.strip()[:60]!r}.")
        levels = (*levels[:depth], name)
        paths.append(levels)
    return paths


def _split_lines(path: Path, lines: Lines) -> dict[int, Chain]:
    """Each line's levels, by row. A line that names nothing, such as a lone arrow, has none."""
    records = [
        Record("", row=row, chains=parse_chains(line if isinstance(line, str) else [list(line)]))
        for row, line in lines.items()
    ]
    split_chains(path, records, one_per_cell=True)
    return {record.row: record.chains[0] if record.chains else () for record in records}


def _require_plain_names(path: Path, names: dict[int, str]) -> None:
    """Refuse a flat list that seems to state levels or ids in a way that is not read."""
    if all(map(_NUMBERING.match, names.values())):
        raise file_error(path, min(names), f"the lines start with numbers or ids. {_ONE_PATH_A_LINE}")
    searched = {row: _OTHER_SEPARATOR.search(name) for row, name in names.items()}
    marks = {row: mark for row, mark in searched.items() if mark}
    starts = Counter(names[row][: mark.start()] for row, mark in marks.items())
    starts.update(name for name in set(names.values()) if name in starts)
    if 2 * sum(count for count in starts.values() if count > 1) > len(names):
        row = min(marks)
        fix = "Write > between levels. If these are whole names, give them as a CSV file with the header label."
        raise file_error(path, row, f"{marks[row][0]!r} seems to separate levels. {fix}")


def _require_no_title(path: Path, paths: dict[int, Chain]) -> None:
    """Refuse a first line that is set apart like a title, above lines that are all consecutive."""
    rows = list(paths)
    if len(rows) > 2 and rows[1] > rows[0] + 1 and rows[-1] - rows[1] == len(rows) - 2:
        first = paths[rows[0]]
        if len(first) == 1 and paths[rows[1]][:1] != first:
            raise file_error(path, rows[0], "this may be a title. Put # before it, or remove the empty line below it.")


def paths_in_lines(path: Path, source: Iterable[Any]) -> list[Chain]:
    """The paths that lines state. A line is a text or a sequence of levels, and a comment starts with #."""
    lines = _numbered(source)
    if _is_outline(lines):
        return _outline_paths(path, lines)
    if len(_indents(lines)) > 1:
        raise file_error(path, 0, "its lines are indented with spaces. Indent with one tab for each level.")
    lines = _without_comments(lines)
    text_lines = {row: line.strip() for row, line in lines.items() if isinstance(line, str)}
    for row, line in text_lines.items():
        if _MARKUP.search(line) and not re.match(r"""\[\s*["'].*\]$""", line):  # but for a JSON list of levels
            raise file_error(path, row, f"{line[:60]!r} is in a layout that is not read. {_ONE_PATH_A_LINE}")
    paths = _split_lines(path, lines)
    if nameless := [row for row, levels in paths.items() if not levels]:
        raise file_error(path, nameless[0], "the line holds no name. Remove it.")
    if text_lines and all(len(levels) == 1 for levels in paths.values()):
        _require_plain_names(path, text_lines)
    _require_no_title(path, paths)
    return list(paths.values())


def lines_state_levels(path: Path, source: Iterable[Any]) -> bool:
    """Whether lines are an outline or mostly paths, rather than separate texts."""
    lines = _numbered(source)
    if _is_outline(lines):
        return True
    lines = _without_comments(lines)
    marked = [line for line in lines.values() if not isinstance(line, str) or re.search(r"[>→›»|/\\\t]", line)]
    if len(lines) < 2 or 2 * len(marked) <= len(lines):
        return False
    return any(len(levels) > 1 for levels in _split_lines(path, lines).values())


def _csv_cells(path: Path, limit: int | None) -> Cells:
    with open_text(path) as file:
        lines = list(islice(_without_comments(dict(enumerate(file, 1))).items(), limit))
    header = next((line for _, line in lines if line.strip()), "")
    reader = csv.reader((line for _, line in lines), delimiter=max(",;\t|", key=header.count), skipinitialspace=True)
    rows = {}
    try:
        for cells in filter(any, reader):
            row, _ = lines[reader.line_num - 1]
            rows[row] = [cell.strip() for cell in cells]
    except csv.Error:
        row, _ = lines[reader.line_num - 1]
        raise file_error(path, row, "a cell is too long, or a quote is not closed.") from None
    return rows


def _cells(path: Path, limit: int | None = None) -> Cells:
    """The first `limit` rows of a CSV or JSON Lines table, the header included. Any other file gives none."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not path.is_file() or suffix not in (".csv", ".tsv", ".txt", ".jsonl"):
        return {}
    if suffix != ".jsonl":
        return _csv_cells(path, limit)
    objects = {row: value for row, value in islice(json_values(path), limit) if isinstance(value, dict)}
    header = list(dict.fromkeys(name for value in objects.values() for name in value))
    return {0: header} | {row: [str(value.get(name) or "") for name in header] for row, value in objects.items()}


def _rank_paths(path: Path, rows: Cells, columns: Sequence[int]) -> list[Chain]:
    """Each row's path, from the `columns` of the ranks. A rank below the first may be empty."""
    paths = []
    for row, cells in rows.items():
        names = [text(cells[column]) if column < len(cells) else "" for column in columns]
        if not names[0]:
            raise file_error(path, row, "the first rank is empty. Give each row all its ranks, with no merged cells.")
        if any("\n" in name for name in names):
            raise file_error(path, row, "a name runs over several lines. Close its quote.")
        paths.append(tuple(filter(None, names)))
    return paths


def _require_ranks(path: Path, header: list[str], rows: Cells, columns: Sequence[int]) -> None:
    """Refuse columns of unknown names, unless they hold names that go from general to specific."""
    fix = "Keep a header and one column for each rank, from general to specific, or give a column named chain."
    for row, cells in rows.items():
        if any(cells[len(header) :]):
            raise file_error(path, row, f"the row has more cells than the header. {fix}")
    values = [[cells[column] if column < len(cells) else "" for cells in rows.values()] for column in columns]
    for column, names in zip(columns, values, strict=True):
        filled = list(filter(None, names))
        if filled and not any(re.search(r"[^\W\d_]{2}|[^\x00-\x7f]", name) for name in filled):
            raise file_error(path, 0, f"the column {header[column]!r} holds no names. {fix}")
        if 2 * sum(map(bool, map(ARROW.search, filled))) > len(filled):
            raise file_error(path, 0, f"the column {header[column]!r} holds whole paths. Rename it to chain.")
    if header[columns[0]] in values[0]:
        raise file_error(path, 0, f"the table has no header. {fix}")
    first_ranks = set(values[0])
    distinct = set(zip(*values, strict=True))
    has_branches = len(first_ranks) < len(distinct)
    # A table of parents and children names an inner node in both of its columns.
    lists_edges = len(columns) == 2 and any(first != second and second in first_ranks for first, second in distinct)
    if lists_edges or not has_branches:
        raise file_error(path, 0, f"the columns {quoted_names(header)} do not seem to be ranks. {fix}")


def paths_in_rank_table(path: Path) -> list[Chain]:
    """The paths of a table with a column for each rank. There are none if the file is a manifest, or is no table.

    Where the Linnaean ranks reach down to the species, other columns are ignored. Otherwise all but `id` are ranks.
    """
    top = list(_cells(path, _TOP_ROWS).values())
    if len(top) < 2 or any(column_key(cell) in ("chain", "chains", "positive") for cells in top for cell in cells):
        return []
    keys = [column_key(name) for name in top[0]]
    columns = [keys.index(rank) for rank in _LINNAEAN_RANKS if rank in keys]
    is_linnaean = len(columns) > 1 and "species" in keys
    has_image_column = any(key.startswith(("image", "file")) for key in keys)
    is_manifest = has_image_column or any(is_image(cell.rpartition("/")[2]) for cells in top for cell in cells)
    if not is_linnaean and (is_manifest or (path.suffix.lower() == ".txt" and len(columns) < 2)):
        return []

    rows = _cells(path)
    header = rows.pop(min(rows))
    if not is_linnaean:
        columns = [column for column, key in enumerate(keys) if key != "id"]
        if [keys[column] for column in columns] != ["label"]:
            _require_ranks(path, header, rows, columns or [0])
    return _rank_paths(path, rows, columns)
