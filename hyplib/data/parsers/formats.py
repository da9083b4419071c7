"""Detects the format of a data file and yields one record per row. Image paths are left as the file has them."""

import ast
import codecs
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hyplib.data.images import is_image
from hyplib.data.parsers.chains import HIERARCAPS, hierarcaps_row, parse_chains
from hyplib.data.parsers.parquet import parquet_rows
from hyplib.data.parsers.rows import (
    Rows,
    class_name,
    column_key,
    csv_rows,
    expecting,
    file_name,
    first_csv_row,
    json_values,
    load_json,
    names,
    open_text,
    streamed_list,
    text,
    texts,
)
from hyplib.data.records import Record
from hyplib.errors import HyplibError, file_error, quoted_names

MULTIPLE_CHOICE = "NegBench multiple choice"
SUGARCREPE = "SugarCrepe"
ParsedFile = tuple[str, Iterator[Record]]  # the format's name and its rows
CellParser = Callable[[Any], Any]
RowConverter = Callable[[dict[str, Any]], Record]

_IMAGE_COLUMNS = ("image", "filepath", "imagepath", "imagefile", "filename", "imagename")
_CAPTION_COLUMNS = ("caption", "captions", "title", "text")
_CHAIN_COLUMNS = ("chain", "chains")
# For each field of a record: its parser, and the columns that can fill it, as `column_key` spells them.
# The first of the columns that a file has is used.
_COLUMNS: dict[str, tuple[CellParser, tuple[str, ...]]] = {
    "image": (file_name, _IMAGE_COLUMNS),
    "captions": (texts, _CAPTION_COLUMNS),
    "long_captions": (texts, ("longcaption", "longcaptions")),
    "negative_captions": (texts, ("negativecaption", "negativecaptions")),
    "objects": (names, ("objects", "positiveobjects")),
    "absent_objects": (names, ("absentobjects", "negativeobjects")),
    "label": (class_name, ("label",)),
    "split": (lambda cell: text(cell).lower(), ("split",)),
    "group": (text, ("group",)),
    "chains": (parse_chains, _CHAIN_COLUMNS),
}
_QUESTION_KINDS = {"positive": "affirmed", "negative": "negated"}
_FLICKR_LINE = re.compile(r"([^\t,;]+?\.\w+)#\d+(?:[\t ](.*))?$")
# Kaggle's copy has no quoting, and one of its rows lacks the second bar.
_KAGGLE_HEADER = re.compile(rb"image_name *\| *comment_number *\| *comment\b", re.IGNORECASE)
_KAGGLE_LINE = re.compile(r"([^|]+?) *\| *\d+ *[| ](.*)$")
_ZIP_MAGIC = b"PK\x03\x04"  # also the start of an .xlsx file
_XLS_MAGIC = b"\xd0\xcf\x11\xe0"
_ARCHIVE_MAGIC = (_ZIP_MAGIC, b"7z\xbc\xaf", b"Rar!")
_EXPECTED = (
    "expected a manifest with an `image` column (CSV, TSV, JSON Lines, a JSON list or Parquet), "
    "or one of the benchmark files of docs/data.md."
)


def _head(path: Path) -> bytes:
    with open_text(path) as file:
        return file.buffer.read(4096).removeprefix(codecs.BOM_UTF8).lstrip()


def _starts_as_flickr(head: bytes) -> bool:
    return bool(head and _FLICKR_LINE.match(head.splitlines()[0].decode(errors="replace")))


def has_signature(path: Path) -> bool:
    """Whether a file starts as one of the formats that `open_file` knows under any name."""
    head = _head(path)
    is_json = re.match(rb'(?:\[\s*)?\{\s*"', head)
    is_binary = head.startswith((b"PAR1", *_ARCHIVE_MAGIC))
    return bool(is_json or is_binary or _starts_as_flickr(head) or _KAGGLE_HEADER.match(head))


def open_file(path: Path, held_back: int | None = None, only_test: bool = False) -> ParsedFile:
    """Detect a file's format from its content, and start reading it.

    `held_back` is the number of test rows in ShareGPT4V or CC-Neg. `only_test` lets a reader stop after the last one.
    """
    if held_back is not None and held_back < 0:
        raise HyplibError(f"held_back is {held_back}; give a number of rows, 0 or more.")
    head = _head(path)
    if not head:
        raise file_error(path, 0, f"the file is empty; {_EXPECTED}")
    if head.startswith(b"PAR1"):
        return _table(path, parquet_rows(path, _IMAGE_COLUMNS))
    if path.suffix.lower() in (".pt", ".pth") or (head.startswith(b"PK") and b"data.pkl" in head):
        return "CC-Neg", _ccneg(path, 40_000 if held_back is None else held_back)
    if head.startswith((_ZIP_MAGIC, _XLS_MAGIC)) and path.suffix.lower() != ".zip":
        raise file_error(path, 0, "this is a workbook. Save it as 'CSV UTF-8'.")
    if head.startswith(_ARCHIVE_MAGIC) or head[257:262] == b"ustar" or ".tar" in path.suffixes:
        raise file_error(path, 0, "this is an archive. Unpack it, and give the folder or the manifest in it.")
    if head.startswith(b"[") and re.search(rb'"conversations"\s*:\s*\[', head):
        held_back = 1000 if held_back is None else held_back
        stop = held_back if only_test and held_back else None
        return "ShareGPT4V", islice(_sharegpt4v(path, held_back), stop)
    if re.match(rb'\{\s*["}]|\[\s*[{\]]', head) or path.suffix.lower().startswith(".json"):
        return _json(path)
    if _starts_as_flickr(head):
        return "Flickr captions", _flickr(path, _FLICKR_LINE, "NAME.jpg#N, a tab and the caption")
    if header := _KAGGLE_HEADER.search(b"\n".join(head.splitlines()[:30])):
        return "Flickr captions", _flickr(path, _KAGGLE_LINE, "NAME.jpg| N| caption", header=header[0].decode())
    for columns in (_IMAGE_COLUMNS, (*_CHAIN_COLUMNS, "imageurl", "positive")):  # chains may come without images
        if rows := csv_rows(path, columns):
            return _table(path, rows)
    raise file_error(path, 0, _no_image_column(_first_row(path)))


def _first_row(path: Path) -> dict[str, Any]:
    """The first row of a table in any format, for a message about its columns. Empty if the file is not a table."""
    with suppress(HyplibError, StopIteration, LookupError):
        if path.suffix.lower() == ".parquet":
            _, cells = next(parquet_rows(path, _IMAGE_COLUMNS))
            return cells
        if ".json" not in path.name.lower():
            return first_csv_row(path)
        _, value = next(json_values(path))
        cells = value[0] if isinstance(value, list) else value
        return cells if isinstance(cells, dict) else {}
    return {}


def _no_image_column(cells: Any) -> str:
    """The error message for a table without an image column. It suggests which column to rename."""
    if not isinstance(cells, dict) or not cells:
        return f"no image column; {_EXPECTED}"
    likely = []
    for name, cell in cells.items():
        basename = str(cell).rpartition("/")[2].partition("?")[0]  # the cell may be a URL
        if is_image(basename):
            likely.append(name)
    likely += [name for name in cells if re.search("im(a)?g|photo|pic|file|path", name, re.IGNORECASE)]
    fix = f" If {likely[0]!r} holds the photos' files, rename it to `image`." if likely else ""
    return f"no image column among {quoted_names(cells)}; {_EXPECTED}{fix}"


def unread_columns(path: Path) -> str:
    """A hint that names a manifest's ignored columns, and the one among them that looks most like a caption."""
    known = {key for _, keys in _COLUMNS.values() for key in keys}
    unread = {name: str(cell) for name, cell in _first_row(path).items() if column_key(name) not in known}
    if not unread:
        return ""
    wordiest = max(unread, key=lambda name: len(unread[name].split()))
    fix = f"If {wordiest!r} has captions, rename it to `caption`."
    return f"These columns were passed over: {quoted_names(unread)}. {fix}"


def _json(path: Path) -> ParsedFile:
    """Detect the format of a JSON or JSON Lines file from its structure."""
    values = json_values(path)
    top = list(islice(values, 2))
    _, document = top[0]
    if len(top) == 1 and isinstance(document, list):
        keys = set(document[0]) if document and isinstance(document[0], dict) else set()
        if keys - {"segment"} == {"filename", "caption"}:
            convert = _long_caption_converter("filename", "caption")
            return "GOAL's list", _convert_rows(path, enumerate(document, 1), convert)
        return _table(path, enumerate(document, 1))
    if len(top) == 1 and isinstance(document, dict):
        if isinstance(document.get("images"), list):
            if "annotations" in document:
                return "COCO", _coco(path, document)
            return "Karpathy splits", _convert_rows(path, enumerate(document["images"], 1), _karpathy)
        if document and all(isinstance(item, dict) and "negative_caption" in item for item in document.values()):
            _, records = _table(path, enumerate(document.values(), 1))
            return SUGARCREPE, records
    return _table(path, chain(top, values))


def _table(path: Path, rows: Rows) -> ParsedFile:
    """Detect the format of a table from the columns of its first row."""
    first = next(rows, None)
    if first is None:
        raise file_error(path, 0, "the file has no rows.")
    first_row, first_cells = first
    columns = {column_key(name) for name in first_cells} if isinstance(first_cells, dict) else set()
    rows = chain([first], rows)
    if columns.isdisjoint((*_IMAGE_COLUMNS, *_CHAIN_COLUMNS)):
        if "=>" in str(first_cells) and ("positive" in columns or {"captions", "imageurl"} <= columns):
            return HIERARCAPS, _convert_rows(path, rows, lambda cells: hierarcaps_row(_by_column_key(cells)))
        raise file_error(path, first_row, _no_image_column(first_cells))
    if {"caption0", "correctanswer"} <= columns:
        return MULTIPLE_CHOICE, _convert_rows(path, rows, _multiple_choice)
    if {"imagefile", "description"} <= columns and columns.isdisjoint(_CAPTION_COLUMNS):
        return "DOCCI", _convert_rows(path, rows, _long_caption_converter("imagefile", "description"))
    if {"imagename", "commentnumber", "comment"} <= columns:  # Kaggle's Flickr30k, saved in another form
        rows = ((row, cells | {"title": _by_column_key(cells).get("comment")}) for row, cells in rows)
    if {"image", "docci", "iiw"} <= columns:
        return "DOCCI and ImageInWords", _convert_rows(path, rows, _long_caption_converter("image", "docci", "iiw"))
    return "manifest", _convert_rows(path, rows, _manifest_converter())


def _convert_rows(path: Path, rows: Rows, convert: RowConverter) -> Iterator[Record]:
    """Convert each row to a record, and add the row's number to any error."""
    for row, cells in rows:
        try:
            if not isinstance(cells, dict):
                raise HyplibError(f"expected an object with named fields, not {str(cells)[:60]}.")
            record = convert(cells)
            if not record.image and not record.chains:
                raise HyplibError("the row names no image. Fill it in, or remove the row.")
        except HyplibError as error:
            raise file_error(path, row, error) from None
        except (LookupError, TypeError, AttributeError, ValueError, SyntaxError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise file_error(path, row, f"the row is not in the publisher's layout: {cause}.") from None
        record.row = row
        yield record


def _by_column_key(cells: dict[str, Any]) -> dict[str, Any]:
    return {column_key(name): cell for name, cell in cells.items()}


def _match_columns(header: tuple[str, ...]) -> list[tuple[str, CellParser, str]]:
    """For each field of a record that a header can fill: the field, its parser, and the column's name."""
    matches = []
    for field, (parse, keys) in _COLUMNS.items():
        for key in keys:
            columns = [name for name in header if column_key(name) == key]
            if len(columns) > 1:
                raise HyplibError(f"the column {columns[0]!r} appears twice. Rename or remove one.")
            if columns:
                matches.append((field, parse, columns[0]))
                break
    return matches


def _manifest_converter() -> RowConverter:
    """The converter for an ordinary manifest, whose columns `_COLUMNS` lists."""
    match_columns = cache(_match_columns)  # by header, since the rows of a JSON file need not have the same keys

    def convert(cells: dict[str, Any]) -> Record:
        record = Record("")
        for field, parse, column in match_columns(tuple(cells)):
            if value := parse(cells[column]):
                setattr(record, field, value)
        return record

    return convert


def _long_caption_converter(image_column: str, *caption_columns: str) -> RowConverter:
    """The converter for a table whose `caption_columns` each hold a long caption."""

    def convert(cells: dict[str, Any]) -> Record:
        cells = _by_column_key(cells)
        long_captions = texts([cells[name] for name in caption_columns])
        image = text(cells[image_column])
        return Record(image, long_captions=long_captions, split=text(cells.get("split")).lower() or None)

    return convert


def _multiple_choice(cells: dict[str, Any]) -> Record:
    """A question as a record: the true option is its caption, the others its negatives, and the kind its label."""
    cells = _by_column_key(cells)
    option_keys = [key for key in cells if re.fullmatch(r"caption\d+", key)]
    options = {key.removeprefix("caption"): text(cells[key]) for key in option_keys}
    answer = text(cells["correctanswer"]).removesuffix(".0")
    if answer not in options:
        raise HyplibError(f"correct_answer is {answer!r}; expected one of {', '.join(options)}.")
    if len(options) < 2 or not all(options.values()):
        raise HyplibError("an option is empty or absent. Fill in every caption column, from caption_0 on.")
    kind = text(cells.get("correctanswertemplate")).lower()
    return Record(
        text(next(cells[key] for key in _IMAGE_COLUMNS if key in cells)),
        captions=(options.pop(answer),),
        negative_captions=tuple(options.values()),
        label=_QUESTION_KINDS.get(kind, kind) or None,
        split=text(cells.get("split")).lower() or None,
    )


def _karpathy(cells: dict[str, Any]) -> Record:
    image = "/".join(texts([cells.get("filepath"), cells["filename"]]))
    captions = texts([sentence["raw"] for sentence in cells["sentences"]])
    return Record(image, captions, split=text(cells["split"]).lower())


def _sharegpt4v(path: Path, held_back: int) -> Iterator[Record]:
    """ShareGPT4V's rows. The images of the first `held_back` rows are the test split."""

    def convert(cells: dict[str, Any]) -> Record:
        caption = text(cells["conversations"][1]["value"])
        return Record(text(cells["image"]), long_captions=(caption,) if caption else ())

    test_images = set()
    for record in _convert_rows(path, streamed_list(path), convert):
        if record.row <= held_back:
            test_images.add(record.image)
        record.split = "test" if record.image in test_images else "train"
        yield record


def _ccneg(path: Path, held_back: int) -> Iterator[Record]:
    """CC-Neg's rows. The images of the last `held_back` rows are the test split."""
    import torch

    layout = "CC-Neg's lists `image_paths` and `annotations`"
    try:
        data = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # torch raises many kinds, and its message advises loading the file unsafely
        raise file_error(
            path, 0, f"expected {layout}, but the file is damaged or holds more than plain data."
        ) from None
    with expecting(path, layout):
        pairs = zip(data["image_paths"], data["annotations"], strict=True)
        rows = [{**annotation, "image": image} for image, annotation in pairs]
        test_images = {cells["image"] for cells in rows[max(len(rows) - held_back, 0) :]}

    def as_dict(cell: Any) -> Any:
        return ast.literal_eval(cell) if isinstance(cell, str) else cell

    def convert(cells: dict[str, Any]) -> Record:
        original, negated = map(as_dict, (cells["json"], cells["sop_data"]))
        return Record(
            text(cells["image"]),
            captions=texts([original["caption"]]),
            negative_captions=texts([negated["negative-prompt"]]),
            split="test" if cells["image"] in test_images else "train",
        )

    return _convert_rows(path, enumerate(rows, 1), convert)


def _coco_annotations(path: Path, document: dict[str, Any]) -> dict[str, list[str]]:
    """By image id, the captions in a captions file, or the category names in an instances file."""
    with expecting(path, "COCO's `images` and `annotations`"):
        categories = {category["id"]: category["name"] for category in document.get("categories", ())}
        by_image: dict[str, list[str]] = {image["id"]: [] for image in document["images"]}
        for row, annotation in enumerate(document["annotations"], 1):
            image_id = annotation["image_id"]
            if image_id not in by_image:
                raise file_error(path, 0, f"annotation {row} is of image {image_id}, which is not listed.")
            value = annotation["caption"] if "caption" in annotation else categories[annotation["category_id"]]
            by_image[image_id].append(value)
    return by_image


def _coco(path: Path, document: dict[str, Any]) -> Iterator[Record]:
    """The images of a COCO file. A captions file gets its objects from the instances file beside it, if any."""
    annotations = _coco_annotations(path, document)
    if any("caption" in annotation for annotation in document["annotations"]):
        captions = annotations
        instances = path.with_name(path.name.replace("captions", "instances", 1))
        has_instances = instances != path and instances.is_file()
        objects = _coco_annotations(instances, load_json(instances)) if has_instances else {}
    else:
        captions = {}
        objects = annotations

    def convert(cells: dict[str, Any]) -> Record:
        distinct_objects = tuple(dict.fromkeys(texts(objects.get(cells["id"]))))
        return Record(text(cells["file_name"]), texts(captions.get(cells["id"])), objects=distinct_objects)

    return _convert_rows(path, enumerate(document["images"], 1), convert)


def _flickr(path: Path, pattern: re.Pattern[str], expected: str, header: str = "") -> Iterator[Record]:
    """A record for each line after the `header`. `pattern` captures the line's image and caption."""

    def convert(cells: dict[str, Any]) -> Record:
        if not (match := pattern.match(cells["line"])):
            raise HyplibError(f"expected {expected}.")
        return Record(match[1], texts([match[2]]))

    with open_text(path) as file:
        lines = enumerate(map(str.strip, file), 1)
        if header:
            next(row for row, line in lines if header in line)  # consumes the lines up to the header
        rows = ((row, {"line": line}) for row, line in lines if line.strip("| "))
        yield from _convert_rows(path, rows, convert)
