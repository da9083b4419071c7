"""Recognises a data file and yields one record a row, with its image path as it was written."""

import ast
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hyplib.data.images import is_image
from hyplib.data.parsers import rows as reading
from hyplib.data.parsers.chains import HIERARCAPS, chains, hierarcaps_row
from hyplib.data.parsers.parquet import parquet_rows
from hyplib.data.parsers.rows import Rows, column_key, expecting, names, text, texts
from hyplib.data.records import Record
from hyplib.errors import HyplibError, file_error, quoted_names

MULTIPLE_CHOICE = "NegBench multiple choice"
SUGARCREPE = "SugarCrepe"
DataSource = tuple[str, Iterator[Record]]  # the format's name and its rows

# The columns that can fill each field, as `column_key` spells them. The first that a file has is used.
_IMAGE_COLUMNS = ("image", "filepath", "imagepath", "imagefile", "filename", "imagename")
_COLUMNS: dict[str, tuple[Callable[[Any], Any], tuple[str, ...]]] = {
    "image": (reading.file_name, _IMAGE_COLUMNS),
    "captions": (texts, ("caption", "captions", "title", "text")),
    "long_captions": (texts, ("longcaption", "longcaptions")),
    "negative_captions": (texts, ("negativecaption", "negativecaptions")),
    "objects": (names, ("objects", "positiveobjects")),
    "absent_objects": (names, ("absentobjects", "negativeobjects")),
    "label": (text, ("label",)),
    "split": (lambda cell: text(cell).lower(), ("split",)),
    "group": (text, ("group",)),
    "chains": (chains, ("chain", "chains")),
}
_QUESTION_KINDS = {"positive": "affirmed", "negative": "negated"}
_FLICKR_LINE = re.compile(r"([^\t,;]+?\.\w+)#\d+(?:[\t ](.*))?$")
# Kaggle's copy has no quoting, and one of its rows lacks the second bar.
_KAGGLE_HEADER = re.compile(rb"image_name *\| *comment_number *\| *comment\b", re.IGNORECASE)
_KAGGLE_LINE = re.compile(r"([^|]+?) *\| *\d+ *[| ](.*)$")
_EXPECTED = (
    "expected a manifest with an `image` column (CSV, TSV, JSON Lines, a JSON list or Parquet), "
    "or one of the benchmark files of docs/data.md."
)


def open_file(path: Path, held_back: int | None = None, only_test: bool = False) -> DataSource:
    """Recognise a file by its content. `only_test` lets a reader stop once the test rows are behind it."""
    if held_back is not None and held_back < 0:
        raise HyplibError(f"held_back is {held_back}; give a number of rows, 0 or more.")
    with reading.open_text(path) as file:
        head = file.buffer.read(4096).removeprefix(b"\xef\xbb\xbf").lstrip()
    if not head:
        raise file_error(path, 0, f"the file is empty; {_EXPECTED}")
    if head.startswith(b"PAR1"):
        return _table(path, parquet_rows(path, _IMAGE_COLUMNS))
    if path.suffix.lower() in (".pt", ".pth") or (head.startswith(b"PK") and b"data.pkl" in head):
        return "CC-Neg", _ccneg(path, 40_000 if held_back is None else held_back)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) and path.suffix.lower() != ".zip":
        raise file_error(path, 0, "this is a workbook. Save it as 'CSV UTF-8'.")
    if head.startswith((b"PK\x03\x04", b"7z\xbc\xaf", b"Rar!")) or head[257:262] == b"ustar" or ".tar" in path.suffixes:
        raise file_error(path, 0, "this is an archive. Unpack it, and give the folder or the manifest in it.")
    if head.startswith(b"[") and re.search(rb'"conversations"\s*:\s*\[', head):
        held_back = 1000 if held_back is None else held_back
        return "ShareGPT4V", islice(_sharegpt4v(path, held_back), (held_back or None) if only_test else None)
    if re.match(rb'\{\s*["}]|\[\s*[{\]]', head) or path.suffix.lower().startswith(".json"):
        return _json(path)
    if _FLICKR_LINE.match(head.splitlines()[0].decode(errors="replace")):
        return "Flickr captions", _flickr(path, _FLICKR_LINE, "NAME.jpg#N, a tab and the caption")
    if header := _KAGGLE_HEADER.search(b"\n".join(head.splitlines()[:30])):
        return "Flickr captions", _flickr(path, _KAGGLE_LINE, "NAME.jpg| N| caption", below=header[0].decode())
    for columns in (_IMAGE_COLUMNS, ("chain", "chains", "imageurl", "positive")):  # chains may come without photos
        if rows := reading.csv_rows(path, columns):
            return _table(path, rows)
    raise file_error(path, 0, _no_image_column(_first_row(path)))


def _first_row(path: Path) -> dict[str, Any]:
    """Of any table, for a message about its columns. It is empty if the file is no table."""
    with suppress(HyplibError, StopIteration, LookupError):
        if path.suffix.lower() == ".parquet":
            return next(parquet_rows(path, _IMAGE_COLUMNS))[1]
        if ".json" not in path.name.lower():
            return reading.first_csv_row(path)
        row = next(reading.json_values(path))[1]
        row = row[0] if isinstance(row, list) else row
        return row if isinstance(row, dict) else {}
    return {}


def _no_image_column(row: Any) -> str:
    cells = row if isinstance(row, dict) else {}
    likely = [name for name, cell in cells.items() if is_image(str(cell).rpartition("/")[2].partition("?")[0])]
    likely += [name for name in cells if re.search("im(a)?g|photo|pic|file|path", name, re.IGNORECASE)]
    fix = f" If {likely[0]!r} holds the photos' files, rename it to `image`." if likely else ""
    return (
        f"no image column among {quoted_names(cells)}; {_EXPECTED}{fix}" if cells else f"no image column; {_EXPECTED}"
    )


def unread_columns(path: Path) -> str:
    """In words, the columns of a manifest that fill no field, and the one that looks most like a caption."""
    row, known = _first_row(path), {key for _, keys in _COLUMNS.values() for key in keys}
    unread = {name: str(cell) for name, cell in row.items() if column_key(name) not in known}
    if not unread:
        return ""
    wordiest = max(unread, key=lambda name: len(unread[name].split()))
    return (
        f"These columns were passed over: {quoted_names(unread)}. If {wordiest!r} has captions, rename it to `caption`."
    )


def _json(path: Path) -> DataSource:
    values = reading.json_values(path)
    top = list(islice(values, 2))
    document = top[0][1]
    if len(top) == 1 and isinstance(document, list):
        first = document[0] if document else None
        if isinstance(first, dict) and {"filename", "caption"} <= set(first) <= {"filename", "caption", "segment"}:
            return "GOAL's list", _each(path, enumerate(document, 1), _described("filename", "caption"))
        return _table(path, enumerate(document, 1))
    if len(top) == 1 and isinstance(document, dict):
        if isinstance(document.get("images"), list):
            if "annotations" in document:
                return "COCO", _coco(path, document)
            return "Karpathy splits", _each(path, enumerate(document["images"], 1), _karpathy)
        if document and all(isinstance(item, dict) and "negative_caption" in item for item in document.values()):
            return SUGARCREPE, _table(path, enumerate(document.values(), 1))[1]
    return _table(path, chain(top, values))


def _table(path: Path, rows: Rows) -> DataSource:
    top = list(islice(rows, 1))
    if not top:
        raise file_error(path, 0, "the file has no rows.")
    columns = {column_key(name) for name in top[0][1]} if isinstance(top[0][1], dict) else set()
    rows = chain(top, rows)
    if columns.isdisjoint((*_IMAGE_COLUMNS, *_COLUMNS["chains"][1])):
        if "=>" in str(top[0][1]) and ("positive" in columns or {"captions", "imageurl"} <= columns):
            return HIERARCAPS, _each(path, rows, lambda cells: hierarcaps_row(_keyed(cells)))
        raise file_error(path, top[0][0], _no_image_column(top[0][1]))
    if {"caption0", "correctanswer"} <= columns:
        return MULTIPLE_CHOICE, _each(path, rows, _multiple_choice)
    if {"imagefile", "description"} <= columns and columns.isdisjoint(_COLUMNS["captions"][1]):
        return "DOCCI", _each(path, rows, _described("imagefile", "description"))
    if {"imagename", "commentnumber", "comment"} <= columns:  # Kaggle's Flickr30k, saved in another form
        rows = ((row, cells | {"title": _keyed(cells).get("comment")}) for row, cells in rows)
    if {"image", "docci", "iiw"} <= columns:
        return "DOCCI and ImageInWords", _each(path, rows, _described("image", "docci", "iiw"))
    return "manifest", _each(path, rows, _manifest())


def _each(path: Path, rows: Rows, convert: Callable[[dict[str, Any]], Record]) -> Iterator[Record]:
    """Convert each row, and name the row in what goes wrong."""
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


def _keyed(cells: dict[str, Any]) -> dict[str, Any]:
    return {column_key(name): cell for name, cell in cells.items()}


def _manifest() -> Callable[[dict[str, Any]], Record]:
    plans: dict[tuple[str, ...], list[tuple[str, Callable[[Any], Any], str]]] = {}

    def plan(header: tuple[str, ...]) -> list[tuple[str, Callable[[Any], Any], str]]:
        steps = []
        for field, (parse, keys) in _COLUMNS.items():
            found = next(filter(None, ([name for name in header if column_key(name) == key] for key in keys)), [])
            if len(found) > 1:
                raise HyplibError(f"the column {found[0]!r} appears twice. Rename or remove one.")
            steps += [(field, parse, name) for name in found]
        return plans.setdefault(header, steps)

    def convert(cells: dict[str, Any]) -> Record:
        header = tuple(cells)  # the rows of a JSON file need not all have the same keys
        record = Record("")
        for field, parse, name in plans.get(header) or plan(header):
            if value := parse(cells[name]):
                setattr(record, field, value)
        return record

    return convert


def _described(image: str, *descriptions: str) -> Callable[[dict[str, Any]], Record]:
    def convert(cells: dict[str, Any]) -> Record:
        cells = _keyed(cells)
        long_captions = texts([cells[name] for name in descriptions])
        return Record(text(cells[image]), long_captions=long_captions, split=text(cells.get("split")).lower() or None)

    return convert


def _multiple_choice(cells: dict[str, Any]) -> Record:
    """A question as a record: the true option is its caption, the others its negatives, and the kind its label."""
    cells = _keyed(cells)
    options = {key[7:]: text(cell) for key, cell in cells.items() if re.fullmatch(r"caption\d+", key)}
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
    return Record(image, texts([line["raw"] for line in cells["sentences"]]), split=text(cells["split"]).lower())


def _sharegpt4v(path: Path, held_back: int) -> Iterator[Record]:
    def convert(cells: dict[str, Any]) -> Record:
        caption = text(cells["conversations"][1]["value"])
        return Record(text(cells["image"]), long_captions=(caption,) if caption else ())

    test = set()
    for record in _each(path, reading.streamed_list(path), convert):
        if record.row <= held_back:
            test.add(record.image)
        record.split = "test" if record.image in test else "train"
        yield record


def _ccneg(path: Path, held_back: int) -> Iterator[Record]:
    import torch

    layout = "CC-Neg's lists `image_paths` and `annotations`"
    try:
        data = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # torch raises many kinds, and its message advises loading the file unsafely
        raise file_error(
            path, 0, f"expected {layout}, but the file is damaged or holds more than plain data."
        ) from None
    with expecting(path, layout):
        rows = [
            {**notes, "image": image} for image, notes in zip(data["image_paths"], data["annotations"], strict=True)
        ]
        test = {cells["image"] for cells in rows[max(len(rows) - held_back, 0) :]}

    def convert(cells: dict[str, Any]) -> Record:
        true, false = (ast.literal_eval(c) if isinstance(c, str) else c for c in (cells["json"], cells["sop_data"]))
        return Record(
            text(cells["image"]),
            captions=texts([true["caption"]]),
            negative_captions=texts([false["negative-prompt"]]),
            split="test" if cells["image"] in test else "train",
        )

    return _each(path, enumerate(rows, 1), convert)


def _coco(path: Path, document: dict[str, Any]) -> Iterator[Record]:
    def by_image(document: dict[str, Any], file: Path) -> dict[str, list[str]]:
        """Each image's captions or, in an instances file, its objects."""
        with expecting(file, "COCO's `images` and `annotations`"):
            categories = {category["id"]: category["name"] for category in document.get("categories", ())}
            found: dict[str, list[str]] = {image["id"]: [] for image in document["images"]}
            for row, note in enumerate(document["annotations"], 1):
                if note["image_id"] not in found:
                    raise file_error(file, 0, f"annotation {row} is of image {note['image_id']}, which is not listed.")
                found[note["image_id"]].append(
                    note["caption"] if "caption" in note else categories[note["category_id"]]
                )
        return found

    captions, objects = by_image(document, path), {}
    instances = path.with_name(path.name.replace("captions", "instances", 1))
    if not any("caption" in note for note in document["annotations"]):
        captions, objects = {}, captions
    elif instances != path and instances.is_file():
        objects = by_image(reading.load_json(instances), instances)

    def convert(cells: dict[str, Any]) -> Record:
        present = tuple(dict.fromkeys(texts(objects.get(cells["id"]))))
        return Record(text(cells["file_name"]), texts(captions.get(cells["id"])), objects=present)

    return _each(path, enumerate(document["images"], 1), convert)


def _flickr(path: Path, pattern: re.Pattern[str], expected: str, below: str = "") -> Iterator[Record]:
    def convert(cells: dict[str, Any]) -> Record:
        if not (match := pattern.match(cells["line"])):
            raise HyplibError(f"expected {expected}.")
        return Record(match[1], texts([match[2]]))

    with reading.open_text(path) as file:
        lines = enumerate(map(str.strip, file), 1)
        if below:
            next(row for row, line in lines if below in line)
        yield from _each(path, ((row, {"line": line}) for row, line in lines if line.strip("| ")), convert)
