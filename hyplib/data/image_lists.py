"""Reads the images that a user lists: a folder, a manifest, a DataFrame, or any iterable of paths or of rows."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from hyplib.data.images import is_image
from hyplib.data.parsers.memory import Table, as_file
from hyplib.data.readers import read_rows
from hyplib.data.records import Record
from hyplib.errors import file_error


@dataclass
class ImageList:
    """Either a folder, or the image of each row of a table, in order and with its repeats."""

    folder: Path | None
    paths: list[str]


def _as_row(item: Any) -> Any:
    if isinstance(item, Mapping | Record):
        return item
    if isinstance(item, str | bytes | os.PathLike):
        item = os.path.expanduser(os.fsdecode(item))  # noqa: PTH111 (a Path would turn "" into ".")
    return {"image": item}


def as_table(images: Any) -> Table:
    """Images in any form, in a form that `as_file` takes."""
    if isinstance(images, str | os.PathLike):
        path = Path(images).expanduser()
        return [_as_row(images)] if is_image(path.name) and not path.is_dir() else path
    if isinstance(images, Mapping):  # columns by name
        return pd.DataFrame(dict(images))
    if isinstance(images, pd.DataFrame) or not isinstance(images, Iterable):
        return images
    return [_as_row(item) for item in images]


def read_image_list(source: Any, images: str | Path | None = None) -> ImageList:
    """Read a list of images, whose relative paths start at the folder `images`. All of them must exist."""
    path = as_file(as_table(source))
    if path.is_dir():
        return ImageList(path, [])
    format_name, rows, finder = read_rows(path, images)
    if imageless := next((row for row in rows if not row.image), None):
        raise file_error(path, imageless.row, "the row names no image. Fill it in, or remove the row.")
    finder.require(rows)
    paths = [row.image for row in rows]
    # The rows of a benchmark's own file are its captions or questions, which a user does not count.
    return ImageList(None, paths if format_name == "manifest" else list(dict.fromkeys(paths)))
