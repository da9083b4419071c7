"""Reads the rows of CSV and JSON files, and parses their cells."""

import ast
import csv
import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice, pairwise, zip_longest
from pathlib import Path
from typing import Any, TextIO

from hyplib.data.images import is_image
from hyplib.errors import HyplibError, file_error, quoted_names
from hyplib.text.captions import MAX_CAPTION_CHARACTERS, well_formed

Rows = Iterator[tuple[int, Any]]  # each row with its number: a line of a text file, or a position in a list

_HEADER_LINES = 30  # a CSV header is looked for in this many lines
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED})\s*+,?\s*+)*+\]")
# The start of an object with named fields, alone or in a list, up to its first colon.
_OBJECT_START = re.compile(rf"(?:\[\s*+(?:(?:{_QUOTED})\s*+,\s*+)*+)?\{{\s*+(?:{_QUOTED})\s*+:")
_LABEL_STUDIO_FIELD = re.compile("text|choices|[a-z]*labels")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8 file, which may be gzipped, and turn errors in reading it into a HyplibError."""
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
    """Turn the errors from indexing into a file with an unexpected structure into one that names the `layout`."""
    try:
        yield
    except HyplibError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, SyntaxError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise file_error(path, 0, f"expected {layout}, but {cause}.") from None


def column_key(name: str) -> str:
    """A column's name without case, spaces or punctuation, so that 'Long Caption' equals 'long_caption'."""
    return re.sub(r"[\W_]", "", name).lower()


def text(cell: Any) -> str:
    """Parse a cell that holds one value into a stripped string. An empty cell gives ''."""
    return well_formed(file_name(cell))


def file_name(cell: Any) -> str:
    """Like `text`, but keeps the surrogate escapes with which Python spells a file name that is not UTF-8."""
    if not isinstance(cell, str):
        if isinstance(cell, list | tuple | dict | bytes):
            raise HyplibError(f"expected a text, not {str(cell)[:60]}.")
        cell = "" if cell is None or cell != cell else str(cell)  # only NaN differs from itself
    if len(cell) > MAX_CAPTION_CHARACTERS:
        raise HyplibError(f"a text has {len(cell):,} characters; the limit is {MAX_CAPTION_CHARACTERS:,}. Shorten it.")
    return cell.strip()


def texts(cell: Any) -> tuple[str, ...]:
    """Parse a cell that holds a text, a list of texts, or Label Studio's answers, also written as JSON or Python."""
    if not isinstance(cell, list | tuple | dict):
        cell = text(cell)
        if cell[:1] == "[" and _LIST.fullmatch(cell):
            cell = _parse_list(cell)
        elif cell[:1] in "[{" and _OBJECT_START.match(cell):
            cell = _parse_objects(cell)
        else:
            return (cell,) if cell else ()
    items = []
    for item in cell if isinstance(cell, list | tuple) else [cell]:
        items += _label_studio_answers(item) if isinstance(item, dict) else [item]
    return tuple(filter(None, map(text, items)))


def _label_studio_answers(result: dict[Any, Any]) -> list[Any]:
    """The answers in one of Label Studio's results, such as {"text": [...]}. Any other object is refused."""
    for field, answers in result.items():
        if _LABEL_STUDIO_FIELD.fullmatch(str(field)):
            return answers if isinstance(answers, list) else [answers]
    raise HyplibError(f"expected a text or a list of texts, not {str(result)[:60]}. Put only the texts into the cell.")


def _parse_objects(cell: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    raise HyplibError(f"the cell {cell[:60]} starts as JSON and is not valid. Put only the texts into it.")


def _parse_list(cell: str) -> list[str]:
    try:
        return json.loads(cell)
    except ValueError:
        # Item by item, because NumPy prints no commas and Python would join such items into one.
        items = re.findall(_QUOTED, cell)
        try:
            return [ast.literal_eval(item) if "\\" in item else item[1:-1] for item in items]
        except (SyntaxError, ValueError):
            raise HyplibError(f"the list {cell[:60]} has a broken escape. Double its backslashes.") from None


def names(cell: Any) -> tuple[str, ...]:
    """Like `texts`, for object names, which people also type as `dog, leash`."""
    if isinstance(cell, str) and not (_LIST.fullmatch(cell.strip()) or _OBJECT_START.match(cell.strip())):
        cell = re.split("[,;|]", cell.strip("[] "))
    return texts(cell)


def class_name(cell: Any) -> str:
    """Parse a cell that holds one class name. Annotation tools write even one as a list."""
    labels = tuple(dict.fromkeys(texts(cell)))
    if len(labels) > 1:
        raise HyplibError(f"the label holds {quoted_names(labels, 3)}. Keep one, or rename the column to `objects`.")
    return "".join(labels)


class _CsvReader:
    """`csv.reader` with a fallback: people write tabs and bars without quoting, and there a stray quote is text."""

    def __init__(self, lines: Iterator[str], delimiter: str) -> None:
        self.delimiter = delimiter
        # The caller sets these two once it has read the header.
        self.column_count = 0
        self.image_column = 0
        self.row_lines: list[str] = []  # the lines that the latest row spans
        self._lines = lines
        self._pushed_back: list[str] = []  # a stack of lines to read again
        self._restart()

    def _restart(self) -> None:
        self._reader = csv.reader(self._feed(), delimiter=self.delimiter, skipinitialspace=True, strict=True)

    def _feed(self) -> Iterator[str]:
        while line := (self._pushed_back.pop() if self._pushed_back else next(self._lines, "")):
            self.row_lines.append(line)
            yield line

    def next_row(self) -> list[str] | None:
        """The next row's cells, or None at the end. Raises `csv.Error` on a quote that the fallback cannot handle."""
        self.row_lines = []
        try:
            cells = next(self._reader, None)
            if cells and len(self.row_lines) > 1 and self._swallowed_rows(cells):
                raise csv.Error("a quoted cell runs over other rows")
            return cells
        except csv.Error:
            cells = self.row_lines[0].rstrip("\n").split(self.delimiter)
            if self.delimiter in ",;" or not 0 < self.column_count <= len(cells):
                raise
        # The first line was a whole row without quoting, so the other lines are read again.
        self._pushed_back += reversed(self.row_lines[1:])
        del self.row_lines[1:]
        self._restart()
        return cells

    def _swallowed_rows(self, cells: list[str]) -> bool:
        """Whether the lines of one row are really rows themselves: each has all cells and, if rows do, an image."""
        lines = [line.split(self.delimiter) for line in self.row_lines]
        rows = [line for line in lines if len(line) >= max(2, self.column_count)]
        if self.image_column < len(cells) and _names_image(cells[self.image_column]):
            return sum(_names_image(row[self.image_column]) for row in rows) > 1
        return self.delimiter not in ",;" and len(rows) > 1


def _names_image(cell: str) -> bool:
    return is_image(cell.strip().lstrip("./\\"))


def _top_lines(path: Path) -> list[str]:
    with open_text(path) as file:
        return [line[:10_000] for line in islice(file, _HEADER_LINES)]


def csv_rows(path: Path, image_columns: Collection[str]) -> Rows | None:
    """The rows under the first line that names an image column, or None if no line near the top does."""
    candidates = []
    for header_line, line in enumerate(_top_lines(path)):
        for delimiter in ",;\t|":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if any(column_key(name) in image_columns for name in header):
                may_be_title = sum(map(bool, header)) < 2
                candidates.append((may_be_title, header_line, -len(header), delimiter))
    if not candidates:
        return None
    # Prefer several names to a lone word, then the earliest line, then the delimiter that gives the most columns.
    _, header_line, _, delimiter = min(candidates)
    return _csv_body(path, header_line, delimiter, image_columns)


def first_csv_row(path: Path) -> dict[str, str]:
    """The first row of a file with unknown columns. The header is the line near the top with the most cells."""
    lines = _top_lines(path)

    def score(delimiter: str) -> int:
        """The number of lines that hold the delimiter. The first line counts twice."""
        return sum(delimiter in line for line in [lines[0], *lines])

    delimiter = max(",;\t|", key=score)
    rows = [next(csv.reader([line], delimiter=delimiter), []) for line in lines]
    header_line = max(range(len(rows)), key=lambda number: sum(map(bool, rows[number])))
    header = rows[header_line]
    cells = rows[header_line + 1] if header_line + 1 < len(rows) else []
    return dict(zip_longest(header, cells[: len(header)], fillvalue=""))


def _csv_body(path: Path, header_line: int, delimiter: str, image_columns: Collection[str]) -> Rows:
    """The rows below the header, which is at the zero-based `header_line`."""
    with open_text(path) as file:
        reader = _CsvReader(islice(file, header_line, None), delimiter)
        row = header_line + 1
        max_cells = 0
        try:
            header = [name.strip() for name in reader.next_row() or ()]
            keys = [column_key(name) for name in header]
            if repeated := [name for name, key in zip(header, keys, strict=True) if key and keys.count(key) > 1]:
                raise file_error(path, row, f"the column {repeated[0]!r} appears twice. Rename or remove one.")
            column_count = max(position for position, name in enumerate(header, 1) if name)
            reader.column_count = column_count
            reader.image_column = next(keys.index(key) for key in image_columns if key in keys)
            row += len(reader.row_lines)
            while (cells := reader.next_row()) is not None:
                if any(map(str.strip, cells)):
                    # Rows may end in a delimiter, but only if all do: one longer row has a stray delimiter inside.
                    max_cells = max_cells or max(len(cells), len(header))
                    if len(cells) != len(header):
                        has_extra_values = any(map(str.strip, cells[column_count:]))
                        if has_extra_values or not column_count <= len(cells) <= max_cells:
                            fix = f"Quote a cell that holds {delimiter!r}, and keep the delimiters of empty cells."
                            raise file_error(path, row, f"expected {column_count} cells, found {len(cells)}. {fix}")
                    yield row, dict(zip(header, cells, strict=False))
                row += len(reader.row_lines)
        except csv.Error as error:
            cause = 'a quote is not closed, or stands inside a quoted cell. Quote the cell, and double its own ("").'
            if "limit" in str(error):
                cause = f"a cell is over the limit of {MAX_CAPTION_CHARACTERS:,} characters, or {cause}"
            raise file_error(path, row, cause) from None


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and raise on a repeated key, where `json` would silently keep the last."""
    value = dict(pairs)
    if len(value) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        repeated = next(key for key, following in pairwise(keys) if key == following)
        raise HyplibError(f"the key {repeated!r} appears twice")
    value.pop("segmentation", None)  # COCO's polygons would fill gigabytes
    return value


# Numbers stay as they were written, as they do in a CSV file.
_DECODER = json.JSONDecoder(object_pairs_hook=_json_object, parse_int=str, parse_float=str)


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
        if len(top) == 2 and _is_json_lines(path, top):
            for row, line in chain(top, lines):
                yield row, _decode(path, row, line)
            return
    first_row = top[0][0] if top else 1
    yield first_row, load_json(path)


def _is_json_lines(path: Path, top: list[tuple[int, str]]) -> bool:
    """Whether a file's first two lines, given as (row, line), are separate objects rather than one document."""
    if all(line.startswith("{") for _, line in top):
        return True
    try:
        return isinstance(_decode(path, *top[0]), dict)
    except HyplibError:
        return False


def streamed_list(path: Path) -> Rows:
    """The items of a JSON list that is too large to load at once."""
    import ijson

    row = 0
    with open_text(path) as source:
        file = source.buffer
        file.seek(file.read(4096).index(b"["))  # past any byte-order mark
        try:
            for row, item in enumerate(ijson.items(file, "item"), 1):
                yield row, item
        except (ijson.JSONError, UnicodeDecodeError):
            raise file_error(path, row + 1, "not valid JSON. If a download was cut short, fetch it again.") from None
