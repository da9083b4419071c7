"""results.json: the figures, tables and findings that notebooks have shown, each with what it was made from."""

import io
import re
from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from hyplib.code_hashes import package_code
from hyplib.errors import HyplibError
from hyplib.files import as_json, read_json
from hyplib.models.checkpoint import DESCRIPTION
from hyplib.runs import tables
from hyplib.runs.data import RunData
from hyplib.runs.folder import RESULTS, RunFolder
from hyplib.runs.store import weights_digest

TOOLBAR: dict[str, Any] = {"displaylogo": False, "showSendToCloud": False}  # that button would upload a figure's data
TOOLBAR |= {"toImageButtonOptions": {"format": "svg"}}
Item = dict[str, Any]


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


def _export(folder: RunFolder, name: str, item: Item) -> None:
    if "lines" in item:
        for ending, text in tables.exported(lines_of(item), item["caption"]).items():
            folder.write(f"tables/{name}{ending}", text)


def keep(folder: RunFolder, name: str, item: Item) -> None:
    with folder.lock("results"):
        folder.require_own(RESULTS)
        _export(folder, name, item)
        folder.write(RESULTS, as_json({"items": stored_items(folder.path) | {name: item}}))


def forget(folder: RunFolder, notebook: int, studies: Sequence[str] | None = None) -> None:
    """Drop a notebook's results, or some `studies`', before it runs again, so that none outlives its cell."""
    which = f"({'|'.join(map(re.escape, studies))})(_differences|_curve|_finding)?" if studies else ".*"
    with folder.lock("results"):
        items = stored_items(folder.path)
        for name in [name for name in items if re.fullmatch(f"{notebook:02}_{which}", name)]:
            _export(folder, name, items.pop(name) | {"out_of_date": ["notebook cells"]})
        folder.write(RESULTS, as_json({"items": items}))


def _changes(item: Item, data: RunData) -> list[str]:
    """What has changed since an item was made."""
    if "made_from" not in item:  # format 1
        return ["code"]
    made_from, changes = item["made_from"], []
    for asked, then in made_from["data"].items():
        with suppress(HyplibError):  # data that is not on this machine cannot be compared
            if data.digests(asked) != then:
                changes.append("data")
    for place, (recipe, then) in made_from["models"].items():
        folders = data.folder.path / place, data.folder.path / recipe  # it may have become the main one
        if then not in [weights_digest(folder) for folder in folders if (folder / DESCRIPTION).is_file()]:
            changes.append("models")
    modules = [file.removesuffix(".py").replace("/", ".") for file in made_from["code"]]
    now = package_code(modules)
    if any(now.get(file) != then for file, then in made_from["code"].items()):
        changes.append("code")
    return list(dict.fromkeys(changes))


def mark_outdated(data: RunData) -> dict[str, Item]:
    """All items, with `out_of_date` brought up to date, in results.json and in each table's files."""
    with data.folder.lock("results"):
        items = stored_items(data.folder.path)
        for name, item in items.items():
            with redirect_stderr(io.StringIO()):  # remarks on the data were made when it was used
                changes = _changes(item, data)
            if changes != item.get("out_of_date", []):
                item["out_of_date"] = changes
                _export(data.folder, name, item)
        data.folder.write(RESULTS, as_json({"items": items}))
    return items
