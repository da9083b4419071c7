"""Rows and cells from CSV and JSON files."""

import ast
import csv
import gzip
import json
import os
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import chain, islice, pairwise, zip_longest
from pathlib import Path
from typing import Any, TextIO

from PIL import Image

from hyplib.data.images import is_image
from hyplib.data.records import Record
from hyplib.errors import HyplibError, file_error
from hyplib.files import cache_folder, json_hash, write_text
from hyplib.text.captions import MAX_CAPTION_CHARACTERS, well_formed

Rows = Iterator[tuple[int, Any]]  # each row with its number: a line of a text file, or a position in a list
Table = Any  # a file or a folder, a DataFrame, or a list of rows

_HEADER_LINES = 30
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED})\s*+,?\s*+)*+\]")


def tables_folder() -> Path:
    return cache_folder().absolute() / "tables"


def as_file(table: Table) -> Path:
    """Rows in memory become a file in the cache, named by its content, so that other processes can read them too."""
    if isinstance(table, str | os.PathLike):
        return Path(table).expanduser()
    if hasattr(table, "notna"):  # a DataFrame
        table = table.astype(object).where(table.notna(), None).to_dict("records")
    if not isinstance(table, list | tuple) or not table:
        raise HyplibError(f"The data is {str(table)[:60]}. Give a path, a DataFrame, or a list of one or more rows.")
    lines = "".join(json.dumps(row, default=_as_plain) + "\n" for row in table)
    path = tables_folder() / f"rows-{json_hash([lines, str(Path.cwd())])}.jsonl"
    write_text(path, lines)
    return path


def _as_plain(value: Any) -> Any:
    if isinstance(value, Record):
        return asdict(value)
    if isinstance(value, Image.Image):
        raise HyplibError("A row holds an image in memory. Save it, and give its path.")
    return value.tolist() if hasattr(value, "tolist") else str(value)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    opener: Any = gzip.open if path.name.lower().endswith(".gz") else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        with opener(path, "rt", encoding="utf-8", errors="replace") as file:
            row = next((row for row, line in enumerate(file, 1) if "\ufffd" in line), 0)
        raise file_error(path, row, "this is not UTF-8 text. Save it as UTF-8 (in Excel, as 'CSV UTF-8').") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise file_error(path, 0, f"not a whole gzip file ({error}). Download it again.") from None
    except OSError as error:
        raise HyplibError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


@contextmanager
def expecting(path: Path, layout: str) -> Iterator[None]:
    """Turn the errors of walking a publisher's file that has another shape into one message."""
    try:
        yield
    except HyplibError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, SyntaxError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise file_error(path, 0, f"expected {layout}, but {cause}.") from None


def column_key(name: str) -> str:
    """A header without case, spaces or punctuation: 'Long Caption' and 'long_caption' are one."""
    return re.sub(r"[\W_]", "", name).lower()


def text(cell: Any) -> str:
    """A cell that holds one value, or '' if it is empty."""
    return well_formed(file_name(cell))


def file_name(cell: Any) -> str:
    """Like `text`, but a name that is not UTF-8 stays as Python spells it."""
    if not isinstance(cell, str):
        if isinstance(cell, list | tuple | dict | bytes):
            raise HyplibError(f"expected a text, not {str(cell)[:60]}.")
        cell = "" if cell is None or cell != cell else str(cell)
    if len(cell) > MAX_CAPTION_CHARACTERS:
        raise HyplibError(f"a text has {len(cell):,} characters; the limit is {MAX_CAPTION_CHARACTERS:,}. Shorten it.")
    return cell.strip()


def texts(cell: Any) -> tuple[str, ...]:
    """A cell that holds a text, a list of texts, or such a list written as JSON or Python."""
    if isinstance(cell, str) or not isinstance(cell, list | tuple):
        cell = text(cell)
        if not (cell[:1] == "[" and _LIST.fullmatch(cell)):
            return (cell,) if cell else ()
        try:
            cell = json.loads(cell)
        except ValueError:
            # Item by item, because NumPy prints no commas and Python would join such items into one.
            items = re.findall(_QUOTED, cell)
            try:
                cell = [ast.literal_eval(item) if "\\" in item else item[1:-1] for item in items]
            except (SyntaxError, ValueError):
                raise HyplibError(f"the list {cell[:60]} has a broken escape. Double its backslashes.") from None
    return tuple(filter(None, map(text, cell)))


def names(cell: Any) -> tuple[str, ...]:
    """Like `texts`, for object names, which people also type as `dog, leash`."""
    if isinstance(cell, str) and not _LIST.fullmatch(cell.strip()):
        cell = re.split("[,;|]", cell.strip("[] "))
    return texts(cell)


class Delimited:
    """Reads as `csv` does. But people write tabs and bars without quoting, and there a stray quote is just text."""

    def __init__(self, lines: Iterator[str], delimiter: str) -> None:
        self.delimiter = delimiter
        self.columns = self.image_column = 0  # set once the header is read
        self.taken: list[str] = []  # the lines of the latest row
        self._lines, self._put_back = lines, list[str]()
        self._restart()

    def _restart(self) -> None:
        self._reader = csv.reader(self._feed(), delimiter=self.delimiter, skipinitialspace=True, strict=True)

    def _feed(self) -> Iterator[str]:
        while line := (self._put_back.pop() if self._put_back else next(self._lines, "")):
            self.taken.append(line)
            yield line

    def cells(self) -> list[str] | None:
        """The next row, or None at the end. A quote that cannot be made sense of raises `csv.Error`."""
        self.taken = []
        try:
            cells = next(self._reader, None)
            if cells and len(self.taken) > 1 and self._holds_rows(cells):
                raise csv.Error("a quoted cell runs over other rows")
            return cells
        except csv.Error:
            cells = self.taken[0].rstrip("\n").split(self.delimiter)
            if self.delimiter in ",;" or not 0 < self.columns <= len(cells):
                raise
        self._put_back += reversed(self.taken[1:])
        del self.taken[1:]
        self._restart()
        return cells

    def _holds_rows(self, cells: list[str]) -> bool:
        """Whether the lines of one row are rows themselves: each with all cells and, if rows name them, a photo."""
        lines = [line.split(self.delimiter) for line in self.taken]
        rows = [line for line in lines if len(line) >= max(2, self.columns)]
        if any(map(_is_photo, cells[self.image_column :][:1])):
            return sum(_is_photo(row[self.image_column]) for row in rows) > 1
        return self.delimiter not in ",;" and len(rows) > 1


def _is_photo(cell: str) -> bool:
    return is_image(cell.strip().lstrip("./\\"))


def csv_rows(path: Path, image_columns: Collection[str]) -> Rows | None:
    """The rows under the first line that names an image column, or None if no line near the top does."""
    with open_text(path) as file:
        top = [line[:10_000] for line in islice(file, _HEADER_LINES)]
    candidates = []
    for skip, line in enumerate(top):
        for delimiter in ",;\t|":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if any(column_key(name) in image_columns for name in header):
                candidates.append((sum(map(bool, header)) < 2, skip, -len(header), delimiter))
    if not candidates:
        return None
    _, skip, _, delimiter = min(candidates)  # a lone word may be a title, so a line of several names comes first
    return _csv_body(path, skip, delimiter, image_columns)


def first_csv_row(path: Path) -> dict[str, str]:
    """The row under the line near the top that has the most cells."""
    with open_text(path) as file:
        top = [line[:10_000] for line in islice(file, _HEADER_LINES)]
    delimiter = max(",;\t|", key=lambda mark: sum(mark in line for line in top) + (mark in top[0]))
    rows = [next(csv.reader([line], delimiter=delimiter), []) for line in top] + [[]]
    header = max(range(len(top)), key=lambda number: sum(map(bool, rows[number])))
    return dict(zip_longest(rows[header], rows[header + 1][: len(rows[header])], fillvalue=""))


def _csv_body(path: Path, skip: int, delimiter: str, image_columns: Collection[str]) -> Rows:
    with open_text(path) as file:
        lines = Delimited(islice(file, skip, None), delimiter)
        row, width = skip + 1, 0
        try:
            header = [name.strip() for name in lines.cells() or ()]
            keys = [column_key(name) for name in header]
            if twice := [name for name, key in zip(header, keys, strict=True) if key and keys.count(key) > 1]:
                raise file_error(path, row, f"the column {twice[0]!r} appears twice. Rename or remove one.")
            lines.columns = named = max(position for position, name in enumerate(header, 1) if name)
            lines.image_column = next(keys.index(key) for key in image_columns if key in keys)
            row += len(lines.taken)
            while (cells := lines.cells()) is not None:
                if any(map(str.strip, cells)):
                    # Rows may end in a delimiter, but only if all do: one longer row has a stray delimiter inside.
                    width = width or max(len(cells), len(header))
                    if len(cells) != len(header) and (
                        not named <= len(cells) <= width or any(map(str.strip, cells[named:]))
                    ):
                        fix = f"Quote a cell that holds {delimiter!r}, and keep the delimiters of empty cells."
                        raise file_error(path, row, f"expected {named} cells, found {len(cells)}. {fix}")
                    yield row, dict(zip(header, cells, strict=False))
                row += len(lines.taken)
        except csv.Error as error:
            cause = 'a quote is not closed, or stands inside a quoted cell. Quote the cell, and double its own ("").'
            if "limit" in str(error):
                cause = f"a cell is over the limit of {MAX_CAPTION_CHARACTERS:,} characters, or {cause}"
            raise file_error(path, row, cause) from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        twice = next(key for key, following in pairwise(keys) if key == following)
        raise HyplibError(f"the key {twice!r} appears twice")
    value.pop("segmentation", None)  # COCO's polygons would fill gigabytes
    return value


# Numbers stay as they were written, as they do in a CSV file.
_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_int=str, parse_float=str)


def _decode(path: Path, row: int, source: str) -> Any:
    try:
        return _DECODER.decode(source)
    except json.JSONDecodeError as error:
        raise file_error(path, row or error.lineno, f"not valid JSON: {error.msg} (column {error.colno}).") from None
    except (HyplibError, RecursionError) as error:
        raise file_error(path, row, f"not valid JSON: {error}.") from None


def load_json(path: Path) -> Any:
    with open_text(path) as file:
        return _decode(path, 0, file.read())


def json_values(path: Path) -> Rows:
    """Each line of a JSON Lines file, or the one value of a JSON file."""
    with open_text(path) as file:
        lines = ((row, line) for row, line in enumerate(file, 1) if not line.isspace())
        top = list(islice(lines, 2))
        by_line = False
        if len(top) == 2:
            by_line = top[1][1].startswith("{") and top[0][1].startswith("{")
            with suppress(HyplibError):
                by_line = by_line or isinstance(_decode(path, *top[0]), dict)
        if by_line:
            for row, line in chain(top, lines):
                yield row, _decode(path, row, line)
            return
    yield (top[0][0] if top else 1), load_json(path)


def streamed_list(path: Path) -> Rows:
    """The items of a JSON list that is too large to load at once."""
    import ijson

    row = 0
    with open_text(path) as source:
        (file := source.buffer).seek(file.read(4096).index(b"["))
        try:
            for row, item in enumerate(ijson.items(file, "item"), 1):
                yield row, item
        except (ijson.JSONError, UnicodeDecodeError):
            raise file_error(path, row + 1, "not valid JSON. If a download was cut short, fetch it again.") from None
