"""Saves data that lives in Python into the cache, so that it can be hashed, resumed and read by other processes."""

import hashlib
import io
import json
import os
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from numbers import Integral
from pathlib import Path
from typing import Any

from PIL import Image

from hyplib.data.images import is_image, open_image
from hyplib.data.records import Record
from hyplib.errors import HyplibError
from hyplib.files import atomic, cache_folder, json_hash, write_text, writing

Table = Any  # a file or a folder, a DataFrame, a list of rows, or a Hugging Face or torch Dataset


def tables_folder() -> Path:
    """The cache folder in which `as_file` saves rows."""
    return cache_folder().absolute() / "tables"


def cache_image(data: bytes, name: str = "", tag: str = "") -> str:
    """Save an image's bytes in the cache and return the path. The hash and `tag` name it, so it is written once."""
    if is_image(Path(name).name):
        suffix = Path(name).suffix.lower()
    elif data[1:4] == b"PNG":
        suffix = ".png"
    else:
        suffix = ".jpg"
    stem = hashlib.sha256(data).hexdigest()[:24] + tag
    path = cache_folder().absolute() / "images" / stem[:2] / (stem + suffix)
    if not path.is_file() or path.stat().st_size != len(data):
        with writing(path):
            partial = path.with_name(f".{stem}.{secrets.token_hex(4)}")
            partial.write_bytes(data)
            partial.replace(path)
    return str(path)


def as_file(table: Table) -> Path:
    """The path of a table. Data in memory is saved under its hash."""
    if isinstance(table, str | os.PathLike):
        return Path(table).expanduser()
    if hasattr(table, "notna"):  # a DataFrame
        table = table.astype(object).where(table.notna(), None).to_dict("records")
    elif isinstance(table, Mapping) and table and all(map(_is_hugging_face, table.values())):
        raise HyplibError(f"The data has the splits {', '.join(table)}. Give one, as in data[{next(iter(table))!r}].")
    elif _is_hugging_face(table):
        return _parquet_file(table)
    elif any(kind.__name__ in ("Dataset", "IterableDataset") for kind in type(table).__mro__):
        table = _dataset_rows(table)
    if isinstance(table, list | tuple | map):
        lines = "".join(json.dumps(row, default=_json_default) + "\n" for row in table)
        if lines:
            path = tables_folder() / f"rows-{json_hash([lines, str(Path.cwd())])}.jsonl"
            write_text(path, lines)
            return path
    advice = "Give a path, a DataFrame, a Dataset, or a list of one or more rows."
    raise HyplibError(f"The data is {str(table)[:60]}. {advice}")


def _is_hugging_face(table: Table) -> bool:
    """Whether this is a Hugging Face Dataset whose rows are as they are stored, with no transform."""
    return hasattr(table, "_fingerprint") and hasattr(table, "to_parquet") and table.format["type"] != "custom"


def _parquet_file(dataset: Any) -> Path:
    """A Hugging Face Dataset as Parquet, which keeps its images' bytes and its classes' names."""
    path = tables_folder() / f"dataset-{dataset._fingerprint}.parquet"
    if not path.is_file():
        with atomic(path) as partial:
            dataset.to_parquet(partial)
    return path


def _class_name(feature: Any, value: Any) -> Any:
    """A cell of a Hugging Face row, with the name in place of a class's number."""
    if hasattr(feature, "int2str") and isinstance(value, Integral):
        return feature.int2str(value) if int(value) >= 0 else None
    return value


def _dataset_rows(dataset: Any) -> Iterable[Any]:
    """The rows of a Dataset whose items are rows, or pairs of an image and its captions or its class's number."""
    features = getattr(dataset, "features", None) or {}  # Hugging Face's
    classes = getattr(getattr(dataset, "dataset", dataset), "classes", None)  # a Subset has its whole set's

    def as_row(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: _class_name(features.get(key), value) for key, value in item.items()}
        if not (isinstance(item, tuple | list) and len(item) == 2):
            raise HyplibError("Each item of a Dataset must be a dictionary, or a pair of an image and its caption.")
        image, target = item
        if not isinstance(target, Integral):
            return {"image": image, "caption": target}
        if classes is None:
            raise HyplibError("The Dataset gives numbers for captions. Give it `classes`, a list of their names.")
        return {"image": image, "label": classes[target]}

    is_indexed = hasattr(dataset, "__len__") and not hasattr(dataset, "__iter__")
    return map(as_row, map(dataset.__getitem__, range(len(dataset))) if is_indexed else dataset)


def _json_default(value: Any) -> Any:
    if isinstance(value, Record):
        return asdict(value)
    if isinstance(value, Image.Image):
        encoded = io.BytesIO()
        open_image(value).save(encoded, "PNG", compress_level=1)  # lossless, so the model sees the same pixels
        return cache_image(encoded.getvalue())
    if getattr(value, "ndim", 0) > 1:
        raise HyplibError("A row holds an array. Give PIL images, with no transform: the model has its own.")
    return value.tolist() if hasattr(value, "tolist") else str(value)
