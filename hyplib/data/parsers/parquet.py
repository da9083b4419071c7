"""Parquet files. The model hub's hold each photo's bytes, and give a class as a number."""

import hashlib
import json
import re
import secrets
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from hyplib.data.images import is_image, is_stray
from hyplib.data.parsers.rows import Rows, column_key, expecting
from hyplib.errors import file_error
from hyplib.files import cache_folder, writing

_PHOTOS = ("image", "img", "imagebytes", "jpg", "png")
_LABELS = ("label", "labels", "finelabel")  # CIFAR-100 has a coarse one too, which no benchmark uses


def shards_in(folder: Path) -> dict[Path, str | None]:
    """A download's files, such as data/test-00000-of-00002.parquet, each with the split that its name gives."""
    files = sorted(file for file in folder.rglob("*.parquet") if not any(map(is_stray, file.relative_to(folder).parts)))
    return {file: (named := re.match(r"(\w+)-\d+-of-\d+", file.name)) and named[1].lower() for file in files}


def _unpacked(data: bytes, name: str, mark: str) -> str:
    """The path of a file with these bytes. It is named by them, so a second reading writes nothing."""
    suffix = Path(name).suffix.lower() if is_image(Path(name).name) else ".png" if data[1:4] == b"PNG" else ".jpg"
    stem = hashlib.sha256(data).hexdigest()[:24] + mark
    path = cache_folder().absolute() / "images" / stem[:2] / (stem + suffix)
    if not path.is_file() or path.stat().st_size != len(data):
        with writing(path):
            (partial := path.with_name(f".{stem}.{secrets.token_hex(4)}")).write_bytes(data)
            partial.replace(path)
    return str(path)


def _as_manifest(
    path: Path, schema: Any, path_columns: Collection[str]
) -> Callable[[int, dict[str, Any]], dict[str, Any]]:
    """What gives a row a path in `image`, and its class's name in `label`."""
    columns = {column_key(field.name): field for field in schema}
    photo = next((columns[key] for key in (*path_columns, *_PHOTOS) if key in columns), None)
    if photo is None or "binary" not in str(photo.type):
        return lambda row, cells: cells
    label = next((columns[key] for key in _LABELS if key in columns), None)
    with expecting(path, "the hub's description of the columns"):
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        names = described.get(label and label.name, {}).get("names")

    def convert(row: int, cells: dict[str, Any]) -> dict[str, Any]:
        cell, kind = cells.pop(photo.name), cells.pop(label.name) if label else None
        data, name = (cell.get("bytes"), cell.get("path") or "") if isinstance(cell, dict) else (cell, "")
        if names and isinstance(kind, int):
            if kind >= len(names):
                raise file_error(path, row, f"the label is {kind}, but the file names only {len(names)} classes.")
            kind = names[kind] if kind >= 0 else None  # the hub writes -1 where the class is kept secret
        # A classification set counts its rows, although a few of CIFAR's pictures come twice.
        mark = "" if kind is None else f"-{path.stem}-{row}"
        return cells | {"image": _unpacked(data, name, mark) if data else name, "label": kind}

    return convert


def parquet_rows(path: Path, path_columns: Collection[str] = ()) -> Rows:
    """The first of `path_columns` that the file has gives the photo, whatever bytes another column holds."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            convert = _as_manifest(path, file.schema_arrow, path_columns)
            rows = (cells for batch in file.iter_batches(256) for cells in batch.to_pylist())
            yield from ((row, convert(row, cells)) for row, cells in enumerate(rows, 1))
    except (pa.ArrowException, OSError) as error:
        raise file_error(path, 0, f"not a readable Parquet file: {error}") from None
