"""results.json: the figures, tables and findings that notebooks have shown, each with what it was made from."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from hyplib.config import RECIPE_NAMES, Config
from hyplib.errors import HyplibError
from hyplib.files import digest, read_json, write_json, write_text, writing
from hyplib.models.checkpoint import WEIGHTS
from hyplib.runs import reuse, tables
from hyplib.runs.format1 import lasting
from hyplib.runs.models import NOT_SETTINGS, StoredModels

RESULTS = "results.json"
TOOLBAR = {"displaylogo": False, "showSendToCloud": False}  # that button would upload a figure's data


def parameters_digest(config: Config, *left_out: str) -> str:
    values = lasting(config, "out", "force", "notebooks", *left_out)
    return digest(values | {name: lasting(getattr(config, name), "data") for name in RECIPE_NAMES if name in values})


def stored_items(folder: Path) -> dict[str, dict[str, Any]]:
    return read_json(folder / RESULTS)["items"] if (folder / RESULTS).is_file() else {}


def stored_tables(folder: str | Path) -> dict[str, pd.DataFrame]:
    """The lines of every study in a run folder."""
    if not (Path(folder) / RESULTS).is_file():
        raise HyplibError(f"{folder} is no run folder: it has no {RESULTS}. Name a folder that `hyplib run` wrote.")
    return {name: pd.DataFrame(item["lines"]) for name, item in stored_items(Path(folder)).items() if "lines" in item}


def forget(folder: Path, notebook: int) -> None:
    """Drop a notebook's results before it runs again, so that none outlives the cell that made it."""
    if items := stored_items(folder):
        kept = {name: item for name, item in items.items() if not name.startswith(f"{notebook:02}_")}
        write_json(folder / RESULTS, read_json(folder / RESULTS) | {"items": kept})


class Results:
    def __init__(self, models: StoredModels) -> None:
        self.models, self.config, self.folder = models, models.config, models.folder
        # A recipe's section counts only for the results that use the recipe.
        self._parameters = parameters_digest(self.config, *RECIPE_NAMES, "recipes", "trainer", "device")

    def _now(self, key: str) -> str:
        """The digest of a recipe's settings, a model, or some data."""
        kind, *names = json.loads(key)
        if kind == "recipe":
            return digest(lasting(self.models.job(*names).settings, *NOT_SETTINGS))
        if kind != "model":
            return self.models.data.digest_of(key)
        stored = reuse.stored_identity(folder) if ((folder := self.folder / names[0]) / WEIGHTS).is_file() else None
        parts = ("settings", "data", "code", "bf16", *["present"] * bool(stored and stored.get("present")))
        return digest(stored and [stored.get(part) for part in parts])

    def keep(self, name: str, item: dict[str, Any]) -> None:
        used = self.models.used
        keys = [["model", path.relative_to(self.folder).as_posix()] for path in used]
        keys += [["recipe", recipe] for recipe in used.values()]
        uses = self.models.data.used | {key: self._now(key) for key in map(json.dumps, keys)}
        with self.models.data.lock("results"):
            items = stored_items(self.folder) | {name: item | {"parameters": self._parameters, "uses": uses}}
            write_json(self.folder / RESULTS, {"name": self.config.name, "items": items})

    def keep_figure(self, figure: go.Figure, name: str, caption: str) -> None:
        write_text(path := self.folder / "figures" / f"{name}.json", figure.to_json())
        with writing(page := path.with_name(f"{name}.html")):
            figure.write_html(page, include_plotlyjs="directory", auto_play=False, config=TOOLBAR)
        self.keep(name, {"kind": "figure", "caption": caption})

    def keep_table(self, lines: pd.DataFrame, name: str, caption: str) -> None:
        tables.export(lines, self.folder / "tables", name)
        self.keep(name, {"kind": "table", "caption": caption, "lines": json.loads(lines.to_json(orient="records"))})

    def outdated(self, item: dict[str, Any]) -> set[str]:
        """What has changed since a stored item was made: its parameters, data or models."""
        changed = set() if item["parameters"] in (self._parameters, parameters_digest(self.config)) else {"parameters"}
        if "uses" not in item and any(read_json(path).get("changed") for path in self.folder.rglob(reuse.IDENTITY)):
            changed.add("models")  # format 1 does not say which ones an item used
        for key, then in item.get("uses", {}).items():
            with suppress(HyplibError):  # data that is not on this machine cannot be compared
                if self._now(key) != then:
                    changed.add({"recipe": "parameters", "model": "models"}.get(json.loads(key)[0], "data"))
        return changed
