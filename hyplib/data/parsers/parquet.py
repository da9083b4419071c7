"""Reads Parquet files, including Hugging Face's, which embed each image's bytes and give its class as a number."""

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from hyplib.data.images import is_system_file
from hyplib.data.parsers.folder_names import folder_splits
from hyplib.data.parsers.memory import cache_image
from hyplib.data.parsers.rows import Rows, column_key, expecting
from hyplib.errors import file_error

_IMAGE_BYTES_COLUMNS = ("image", "img", "imagebytes", "jpg", "png")
_LABEL_COLUMNS = ("label", "labels", "finelabel")  # CIFAR-100 has a coarse label too, which no benchmark uses


def shards_in(folder: Path) -> dict[Path, str | None]:
    """The Parquet files under a folder, each with its split.

    The hub writes that as in data/test-00000-of-00002.parquet or test/0000.parquet, and people as in test.parquet.
    """
    paths = {file: file.relative_to(folder).parts for file in sorted(folder.rglob("*.parquet"))}
    paths = {file: (*parts[:-1], file.stem) for file, parts in paths.items() if not any(map(is_system_file, parts))}
    splits = folder_splits(paths.values())
    split_by_shard = {}
    for file, parts in paths.items():
        match = re.match(r"(\w+)-\d+-of-\d+", file.name)
        split_by_shard[file] = match[1].lower() if match else splits.get(parts)
    return split_by_shard


def _row_converter(
    path: Path, schema: Any, path_columns: Collection[str]
) -> Callable[[int, dict[str, Any]], dict[str, Any]]:
    """A function that turns a Parquet row into a manifest row, with a path in `image` and a class name in `label`."""
    columns = {column_key(field.name): field for field in schema}
    image_field = next((columns[key] for key in (*path_columns, *_IMAGE_BYTES_COLUMNS) if key in columns), None)
    if image_field is None or "binary" not in str(image_field.type):
        return lambda row, cells: cells
    label_column = next((columns[key].name for key in _LABEL_COLUMNS if key in columns), None)
    with expecting(path, "the hub's description of the columns"):
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features", {})
        class_names = features.get(label_column, {}).get("names")

    def convert(row: int, cells: dict[str, Any]) -> dict[str, Any]:
        image = cells.pop(image_field.name)
        if not isinstance(image, dict):
            image = {"bytes": image}
        data = image.get("bytes")
        name = image.get("path") or ""
        label = cells.pop(label_column) if label_column else None
        if class_names and isinstance(label, int):
            if label >= len(class_names):
                cause = f"the label is {label}, but the file names only {len(class_names)} classes."
                raise file_error(path, row, cause)
            label = class_names[label] if label >= 0 else None  # Hugging Face writes -1 for a withheld label
        # Each labelled row gets a file of its own, because benchmarks count rows and CIFAR repeats a few images.
        tag = "" if label is None else f"-{path.stem}-{row}"
        return cells | {"image": cache_image(data, name, tag) if data else name, "label": label}

    return convert


def parquet_rows(path: Path, path_columns: Collection[str] = ()) -> Rows:
    """The rows of a Parquet file. A column among `path_columns` gives the image, even if another holds bytes."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            convert = _row_converter(path, file.schema_arrow, path_columns)
            rows = (cells for batch in file.iter_batches(256) for cells in batch.to_pylist())
            for row, cells in enumerate(rows, 1):
                yield row, convert(row, cells)
    except (pa.ArrowException, OSError) as error:
        raise file_error(path, 0, f"not a readable Parquet file: {error}") from None
