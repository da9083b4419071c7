"""What a notebook uses: `start` turns its parameters into a run, which shows and keeps figures, tables and findings."""

import ast
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from IPython.display import display

from hyplib import tables
from hyplib.config import Config, Study
from hyplib.errors import HyplibError
from hyplib.files import digest, read_json, write_json
from hyplib.pages import render
from hyplib.parameters import explained, extended, validated
from hyplib.run import Run
from hyplib.studies import run_study

RESULTS = "results.json"


class Notebook(Run):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._parameters = parameters_digest(config)

    def with_data(self, train: Path, test: Path) -> "Notebook":
        """This run on two other manifests, with the second as the retrieval benchmark `test`."""
        changes = {
            "data": {"root": ".", "train": str(train)},
            "benchmarks": {"test": {"task": "retrieval", "path": str(test)}},
            "ablations": {"studies": {}},
            "out": str(self.folder),
        }
        other = Notebook(validated(self.config.model_dump() | changes))
        other._parameters = self._parameters
        return other

    @property
    def is_quick(self) -> bool:
        """Claims about who wins are asserted only here, since on other data the answer may differ."""
        practical = {"name", "out", "force", "notebooks", "trainer", "ablations", "own_data"}
        return self.device.type == "cpu" and self.config.model_dump(exclude=practical) == Config().model_dump(
            exclude=practical
        )

    def _keep(self, name: str, item: dict[str, Any]) -> None:
        path = self.folder / RESULTS
        with self.lock("results"):
            items = read_json(path)["items"] if path.is_file() else {}
            items[name] = item | {"parameters": self._parameters}
            write_json(path, {"name": self.config.name, "items": items})

    def show(self, figure: go.Figure, name: str, caption: str = "") -> None:
        """Display a figure and keep it. `name` begins with the notebook's number."""
        folder = self.folder / "figures"
        folder.mkdir(parents=True, exist_ok=True)
        figure.write_html(folder / f"{name}.html", include_plotlyjs="directory", auto_play=False)
        figure.write_json(folder / f"{name}.json")
        self._keep(name, {"kind": "figure", "caption": caption})
        figure.show()

    def study(self, name: str, study: Study, seeds: Sequence[int] | None = None) -> pd.DataFrame:
        """Train and score a study's rows, display its tables, keep them, and return its lines."""
        lines = run_study(self, study, seeds or [self.config.seed])
        tables.export(lines, self.folder / "tables", name)
        self._keep(
            name, {"kind": "table", "caption": study.question, "lines": json.loads(lines.to_json(orient="records"))}
        )
        for table in (tables.scores(lines), tables.differences(lines)):
            if len(table):
                self.display(table)
        print(tables.protocol(lines))
        return lines

    def compare(
        self, name: str, question: str, rows: dict[str, dict[str, Any]], benchmarks: Sequence[str]
    ) -> pd.DataFrame:
        """A study written in place. A row names a `recipe` and any of its settings; an empty one is the backbone."""
        with explained(name):
            study = Study.model_validate({"question": question, "cells": rows, "benchmarks": benchmarks})
        return self.study(name, study)

    def finding(self, name: str, text: str) -> None:
        """Print a sentence about the results, and keep it for the report."""
        self._keep(name, {"kind": "finding", "text": text})
        print(text)

    @staticmethod
    def display(table: pd.DataFrame) -> None:
        """A table in full, its text shown literally."""
        page = table.to_html(escape=True, border=0).replace("$", "<span>$</span>")  # two dollar signs would start TeX
        display({"text/html": page, "text/plain": table.to_string()}, raw=True)

    @staticmethod
    def pictures(images: Sequence[str], captions: Sequence[str]) -> None:
        """A few images, each with a text beside it."""
        page = render("pictures.html", pairs=zip(images, captions, strict=True))
        display({"text/html": page, "text/plain": "\n".join(captions)}, raw=True)


def parameters_digest(config: Config) -> str:
    return digest(config.model_dump(exclude={"out", "force", "notebooks"}))


def line(lines: pd.DataFrame, model: str, benchmark: str, metric: str) -> pd.Series:
    """One line of a study: its `value`, `low`, `high`, `difference`, `verdict` and so on."""
    return lines.set_index(["model", "benchmark", "metric"]).loc[model, benchmark, metric]


def change(lines: pd.DataFrame, model: str, benchmark: str, metric: str) -> str:
    """A paired difference in words."""
    found = line(lines, model, benchmark, metric)
    return (
        f"{found.difference:+.1f} points [{found.difference_low:+.1f}, {found.difference_high:+.1f}], {found.verdict}"
    )


def stored_tables(folder: str | Path) -> dict[str, pd.DataFrame]:
    """The lines of every study in a run folder."""
    if not (Path(folder) / RESULTS).is_file():
        raise HyplibError(f"{folder} is no run folder: it has no {RESULTS}. Name a folder that `hyplib run` wrote.")
    items = read_json(Path(folder) / RESULTS)["items"]
    return {name: pd.DataFrame(item["lines"]) for name, item in items.items() if item["kind"] == "table"}


def start(variables: dict[str, Any]) -> Notebook:
    """The run that a notebook's parameters describe. Pass `globals()`.

    Papermill only warns of a name that it does not know. So every name assigned in a cell that begins with
    "# Parameters", as the one that Papermill injects does, goes to the configuration, which rejects unknown ones.
    """
    cells = [cell for cell in variables.get("In", []) if cell.startswith("# Parameters")]
    injected = [cell for cell in cells if cell.startswith("# Parameters\n")]
    latest = [cell for cell in cells if cell not in injected][-1:]

    def assigned(sources: list[str]) -> dict[str, Any]:
        nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
        names = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        return {name: variables[name] for name in names if name in variables}

    # The cell's own defaults must not override the file that `extends` names.
    defaults = Config().model_dump()
    edited = {name: value for name, value in assigned(latest).items() if value not in ({}, defaults.get(name, {}))}
    run = Notebook(validated(extended(edited | assigned(injected))))
    run.record(())
    return run
