"""Reads a run folder of format 1, whose models were known by other digests and by no code."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from PIL import Image

from hyplib.config import RECIPE_NAMES, Config
from hyplib.data.hashes import hash_files
from hyplib.data.records import Record
from hyplib.data.sides import chosen_rows
from hyplib.files import json_hash

if TYPE_CHECKING:
    from hyplib.runs.data import RunData
    from hyplib.runs.store import Job

_FIELDS = ("captions", "long_captions", "negative_captions", "objects", "absent_objects", "label", "split", "group")
_PLAIN_DEFAULTS = {"variants": 1, "tuning": "lora", "layers": 2, "batch_size": 32, "epochs": 4, "lr": 5e-3}
_ABSENCE_DEFAULTS = {"variants": 1, "rows": 64, "epochs": 12, "tuning": "full", "layers": 1, "lora_rank": 8, "lr": 4e-4}
_ABSENCE_DEFAULTS |= {"batch_size": 32, "weight_decay": 0.05, "temperature": 0.01, "score_weight": 0}
_DEFAULTS = {"absence": _ABSENCE_DEFAULTS, "hierarchy": {"variants": 1, "text_radii": [0.7, 1.1]}}
_DEFAULTS |= {recipe: {"variants": 1} for recipe in ("hyfl", "hanclip")}


def with_its_defaults(config: Config, old: dict[str, Any]) -> Config:
    """The parameters as they were when they trained an old model: what they leave unsaid had other defaults then."""
    recipe = old["settings"]["recipe"]
    section = config.recipes.get(recipe) or getattr(config, recipe, None)
    if section is None:
        return config
    defaults = _DEFAULTS.get(recipe, _PLAIN_DEFAULTS).items()
    unsaid = {x: then for x, then in defaults if x not in section.model_fields_set and old["settings"].get(x) == then}
    section = type(section).model_validate({x: getattr(section, x) for x in section.model_fields_set} | unsaid)
    changed = {"recipes": config.recipes | {recipe: section}} if recipe in config.recipes else {recipe: section}
    return config.model_copy(update=changed)


def written_files(folder: Path) -> list[Path]:
    if not (folder / "params.yaml").read_bytes().startswith(b"# hyplib parameters, format 1"):
        return []
    if not (folder / "environment.json").is_file():  # then that is a copy, in a folder of the user's
        return []
    names = (
        "params.yaml environment.json results.json report.html scenes own_data figures/*.html figures/*.json tables/*"
    )
    executed = [path for path in folder.glob("notebooks/*.ipynb") if b"injected-parameters" in path.read_bytes()]
    return [path for name in names.split() for path in folder.glob(name)] + executed


def migrated(old: dict[str, Any], run_folder: Path) -> dict[str, Any]:
    """A training.json as it is written today. Its backbone and data match no other's until they are recognised."""
    own = dict(old["settings"])
    recipe, backbone, settings = own.pop("recipe"), own.pop("backbone"), {"seed": own.pop("seed")}
    settings["backbone"] = backbone
    if backbone.startswith("weights "):  # a local backbone's name stood only in the parameters
        with suppress(OSError):
            settings["backbone"] = yaml.safe_load((run_folder / "params.yaml").read_bytes())["backbone"]
    section = recipe if recipe in RECIPE_NAMES else f"recipes.{recipe}"
    for name, value in (own | ({"definition": old["definition"]} if old.get("definition") else {})).items():
        *parents, key = name.split(".")
        if key not in ("recipe", "backbone", "seed") and not (parents and value == "euclidean"):
            settings[f"{parents[-1] if parents else section}.{key}"] = value
    unknown = {"backbone": backbone, "data": {}, "parents": [], "code": {"hyplib 0.1": old["code"]}}
    return old | unknown | {"recipe": recipe, "settings": settings, "changed": old["started"], "format1": old}


def _rows_digest(rows: Sequence[Record]) -> str:
    """Up to 20,000 photos were known by their bytes, and more by their names."""
    photos = hash_files(row.image for row in rows if len(rows) <= 20_000 and Path(row.image).is_file())
    found = hashlib.sha256()
    for row in rows:
        photo = photos.get(row.image) or row.image.replace("\\", "/").rpartition("/")[2]
        if row.image in photos and row.image.lower().endswith((".tif", ".tiff")):
            with suppress(OSError), Image.open(row.image) as image:
                photo += " deep" * image.mode.startswith("I")
        values = [getattr(row, name) for name in _FIELDS] + [("chains", row.chains)] * bool(row.chains)
        found.update(f"{photo} {values}".encode(errors="replace"))
    return found.hexdigest()[:16]


def has_data(old: dict[str, Any], job: "Job", data: "RunData") -> bool:
    """Whether an old model trained on the job's rows, and each of its ancestors on theirs."""
    digests, present = [""], ""
    for one in reversed(job.lineage):
        listed, missing = data.listed(one.recipe, one.settings)
        own = _rows_digest(data.rows(one.recipe, one.settings))
        if missing:  # their rows counted too
            own, present = _rows_digest(chosen_rows(one.kind.usable(listed), one.settings)), own + present
        digests = [json_hash([own + mark, inherited]) for mark in ("", " spoken") for inherited in digests]
    return old["data"] in digests and old.get("present", present) == present
