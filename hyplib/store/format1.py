"""Reads a run folder of format 1, whose keys had other hashes and held no code."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from PIL import Image

from hyplib.config import RECIPE_NAMES
from hyplib.data.hashes import hash_files
from hyplib.data.records import Record
from hyplib.files import json_hash

_FIELDS = ("captions", "long_captions", "negative_captions", "objects", "absent_objects", "label", "split", "group")
_GENERATED = [
    "params.yaml",
    "environment.json",
    "results.json",
    "report.html",
    "scenes",
    "own_data",
    "figures/*.html",
    "figures/*.json",
    "tables/*",
]


def written_files(folder: Path) -> list[Path]:
    """The files that hyplib wrote, of which format 1 kept no checksums."""
    if not (folder / "params.yaml").read_bytes().startswith(b"# hyplib parameters, format 1"):
        return []
    if not (folder / "environment.json").is_file():  # then params.yaml is a copy, in a folder of the user's
        return []
    executed = [path for path in folder.glob("notebooks/*.ipynb") if b"injected-parameters" in path.read_bytes()]
    return [path for pattern in _GENERATED for path in folder.glob(pattern)] + executed


def migrated(old: dict[str, Any], run_folder: Path) -> dict[str, Any]:
    """A training.json in today's form. Its backbone and data match nothing until `has_data` has recognised them."""
    values = dict(old["settings"])
    recipe = values.pop("recipe")
    backbone = values.pop("backbone")
    settings = {"seed": values.pop("seed"), "backbone": backbone}
    if backbone.startswith("weights "):  # a local backbone's name stood only in the parameters
        with suppress(OSError):
            settings["backbone"] = yaml.safe_load((run_folder / "params.yaml").read_bytes())["backbone"]
    if old.get("definition"):
        values["definition"] = old["definition"]
    section = recipe if recipe in RECIPE_NAMES else f"recipes.{recipe}"
    for name, value in values.items():  # an ancestor's settings were named PARENT.SETTING
        *ancestors, key = name.split(".")
        if key not in ("recipe", "backbone", "seed") and not (ancestors and value == "euclidean"):
            settings[f"{ancestors[-1] if ancestors else section}.{key}"] = value
    key_parts = {"backbone": backbone, "data": {}, "parents": [], "code": {"hyplib 0.1": old["code"]}}
    return old | key_parts | {"recipe": recipe, "settings": settings, "format1": old}


def _rows_hash(rows: Sequence[Record]) -> str:
    """Format 1 knew up to 20,000 images by their bytes, and more by their names."""
    file_hashes = hash_files(row.image for row in rows if len(rows) <= 20_000 and Path(row.image).is_file())
    digest = hashlib.sha256()
    for row in rows:
        image_id = file_hashes.get(row.image) or row.image.replace("\\", "/").rpartition("/")[2]
        if row.image in file_hashes and row.image.lower().endswith((".tif", ".tiff")):
            with suppress(OSError), Image.open(row.image) as image:
                if image.mode.startswith("I"):
                    image_id += " deep"
        values = [getattr(row, name) for name in _FIELDS]
        if row.chains:
            values.append(("chains", row.chains))
        digest.update(f"{image_id} {values}".encode(errors="replace"))
    return digest.hexdigest()[:16]


class TrainingRows(NamedTuple):
    present: Sequence[Record]
    with_missing: Sequence[Record] | None  # with the rows whose images are missing, if there are any


def has_data(old: dict[str, Any], lineage: Sequence[TrainingRows]) -> bool:
    """Whether the `old` model and its ancestors trained on these rows. `lineage` starts with the model's own."""
    possible_hashes = [""]
    present_hashes = ""
    for rows in reversed(lineage):
        rows_hash = _rows_hash(rows.with_missing or rows.present)
        if rows.with_missing:
            present_hashes = _rows_hash(rows.present) + present_hashes
        possible_hashes = [
            json_hash([rows_hash + suffix, inherited]) for suffix in ("", " spoken") for inherited in possible_hashes
        ]
    return old["data"] in possible_hashes and old.get("present", present_hashes) == present_hashes
