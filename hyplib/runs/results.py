"""results.json: the figures, tables and findings that notebooks have shown, each with what it was made from."""

import io
import re
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from hyplib.code_hashes import package_code
from hyplib.errors import HyplibError
from hyplib.files import as_json, json_hash, read_json
from hyplib.runs import tables
from hyplib.runs.data import RunData
from hyplib.store.folder import RESULTS, RunFolder
from hyplib.store.models import Store
from hyplib.store.stored import StoredModel, weights_hash

TOOLBAR: dict[str, Any] = {
    "displaylogo": False,
    "showSendToCloud": False,  # that button would upload a figure's data
    "toImageButtonOptions": {"format": "svg"},
}
Item = dict[str, Any]  # a figure, a table or a finding


def _code_hash(modules: str) -> str:
    return json_hash(package_code(modules.split()))


@dataclass
class Provenance:
    """The models, code and settings that a notebook has used so far. Each of its results is stored with these."""

    models: dict[str, tuple[str, str]] = field(default_factory=dict)  # by folder: the recipe, and the weights' hash
    code: dict[str, str] = field(default_factory=dict)  # by the modules that it starts from
    settings: dict[str, Any] = field(default_factory=dict)

    def has_model(self, folder: Path) -> bool:
        return folder.name in self.models and self.models[folder.name][1] == weights_hash(folder)

    def add_model(self, recipe: str, folder: Path) -> None:
        self.models[folder.name] = recipe, weights_hash(folder)

    def add_code(self, modules: Sequence[str]) -> None:
        if (names := " ".join(modules)) not in self.code:
            self.code[names] = _code_hash(names)

    def as_json(self, data: RunData) -> dict[str, Any]:
        hashes = {request: data.hashes(request) for request in sorted(data.requests)}
        return asdict(self) | {"data": hashes, "time": time.time()}


def stored_items(folder: Path) -> dict[str, Item]:
    return read_json(folder / RESULTS)["items"] if (folder / RESULTS).is_file() else {}


def lines_of(item: Item) -> pd.DataFrame:
    lines = pd.DataFrame(item["lines"])
    return lines.assign(out_of_date=" and ".join(item["out_of_date"])) if item.get("out_of_date") else lines


def stored_tables(folder: str | Path) -> dict[str, pd.DataFrame]:
    """The lines of every study in a run folder. A table that is out of date has a column that says why."""
    if not (Path(folder) / RESULTS).is_file():
        raise HyplibError(f"{folder} is no run folder: it has no {RESULTS}. Name a folder that `hyplib run` wrote.")
    return {name: lines_of(item) for name, item in stored_items(Path(folder)).items() if "lines" in item}


def _write_table_files(folder: RunFolder, name: str, item: Item) -> None:
    if "lines" in item:
        for ending, text in tables.export_files(lines_of(item), item["caption"]).items():
            folder.write(f"tables/{name}{ending}", text)


def save(folder: RunFolder, name: str, item: Item) -> None:
    with folder.lock("results"):
        folder.require_replaceable(RESULTS)
        _write_table_files(folder, name, item)
        folder.write(RESULTS, as_json({"items": stored_items(folder.path) | {name: item}}))


def forget(folder: RunFolder, notebook: int, studies: Sequence[str] | None = None) -> None:
    """Drop a notebook's results, or those of some `studies`, before it runs again, so that none outlives its cell."""
    pattern = f"({'|'.join(map(re.escape, studies))})(_differences|_curve|_finding)?" if studies else ".*"
    with folder.lock("results"):
        items = stored_items(folder.path)
        for name in [name for name in items if re.fullmatch(f"{notebook:02}_{pattern}", name)]:
            _write_table_files(folder, name, items.pop(name) | {"out_of_date": ["notebook cells"]})
        folder.write(RESULTS, as_json({"items": items}))


def _is_superseded(weights: str, since: float, models: dict[str, StoredModel]) -> bool:
    """Whether a model is gone, or its very parameters and data source have been trained into another one `since`."""
    if weights not in models:
        return True
    used = models[weights].record
    later = [model.record for other, model in models.items() if other != weights and model.record.started > since]
    return any(record.settings == used.settings and record.source == used.source for record in later)


def _changes(
    item: Item, data: RunData, models_of: Callable[[str], dict[str, StoredModel]], code_hash: Callable[[str], str]
) -> list[str]:
    """What has changed since an item was made: some of "data", "models" and "code"."""
    if "made_from" not in item:  # format 1
        return ["code"]
    made_from = item["made_from"]
    changes = []
    for request, hashes in made_from["data"].items():
        with suppress(HyplibError):  # data that is not on this machine cannot be compared
            if data.hashes(request) != hashes:
                changes.append("data")
    for recipe, weights in made_from["models"].values():
        if _is_superseded(weights, made_from.get("time", time.time()), models_of(recipe)):
            changes.append("models")
    if any(code_hash(modules) != old_hash for modules, old_hash in made_from["code"].items()):
        changes.append("code")
    return list(dict.fromkeys(changes))


def mark_outdated(data: RunData) -> dict[str, Item]:
    """Refresh each item's `out_of_date`, in results.json and in each table's files, and return all items."""

    @cache
    def models_of(recipe: str) -> dict[str, StoredModel]:
        return {weights_hash(model.folder): model for model in Store(data.folder).models(recipe) if model.finished}

    code_hash = cache(_code_hash)
    with data.folder.lock("results"):
        items = stored_items(data.folder.path)
        for name, item in items.items():
            # Remarks on the data were made when it was used.
            with redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
                changes = _changes(item, data, models_of, code_hash)
            if changes != item.get("out_of_date", []):
                item["out_of_date"] = changes
                _write_table_files(data.folder, name, item)
        data.folder.write(RESULTS, as_json({"items": items}))
    return items
