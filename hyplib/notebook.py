"""What a notebook uses: `start` turns its parameters into a run, which shows and keeps figures, tables and findings."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from IPython import get_ipython
from IPython.display import display

from hyplib.config import RECIPE_NAMES, Config, Study
from hyplib.models.model import Model
from hyplib.parameters import explained, extended, validated
from hyplib.runs import tables, verdicts
from hyplib.runs.lesson import Lesson
from hyplib.runs.pages import render
from hyplib.runs.results import stored_tables
from hyplib.runs.run import Run
from hyplib.runs.studies import run_study

__all__ = ["Notebook", "change", "line", "start", "stored_tables"]
_PARAMETERS = {*Config.model_fields, "extends"}
_PATHS = {"extends", "backbone", "data.root", "own_data.manifest", "own_data.images", "ablations.other_runs"}
_INJECTED = "# Parameters\n"  # how Papermill begins the cell that it adds
_UNEDITED = object()


class Notebook:
    """Displays a run's results as it keeps them. Whatever else it is asked goes to its `Run`."""

    def __init__(self, config: Config, interactive: bool = False) -> None:
        self.run = Run(config, interactive)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "run"), name)

    def with_data(self, train: Path, test: Path) -> "Notebook":
        """This run on two other manifests, with the second as the retrieval benchmark `test`."""
        changes = {
            "data": {"root": ".", "train": str(train)},
            "benchmarks": {"test": {"task": "retrieval", "path": str(test)}},
            "ablations": {"studies": {}},
            "out": str(self.folder),
        }
        other = Notebook(validated(self.config.model_dump() | changes), self.models.interactive)
        other.run.results, other.models.on_change = self.results, self.models.on_change
        return other

    @property
    def is_quick(self) -> bool:
        """Claims about who wins are asserted only here, since on other data the answer may differ."""
        practical = {"name", "out", "force", "notebooks", "trainer", "ablations", "own_data"}
        ours, quick = (config.model_dump(exclude=practical) for config in (self.config, Config()))
        return self.device.type == "cpu" and ours == quick

    def show(self, figure: go.Figure, name: str, caption: str = "") -> None:
        """Display a figure and keep it. `name` begins with the notebook's number."""
        self.results.keep_figure(figure, name, caption)
        figure.show()

    def table(self, name: str, question: str, lines: pd.DataFrame, recipes: Sequence[str] = ()) -> pd.DataFrame:
        """Display and keep lines such as `hyplib.compare` gives. `recipes` names the run's models that they rest on."""
        self.models.used |= {self.folder / recipe: recipe for recipe in recipes}
        self.results.keep_table(lines, name, question)
        for table in tables.in_words(lines):
            self.display(table)
        print(tables.protocol(lines))
        return lines

    def study(self, name: str, study: Study, seeds: Sequence[int] | None = None) -> pd.DataFrame:
        """Train and score a study's rows, display its tables, keep them, and return its lines."""
        return self.table(name, study.question, run_study(self.run, study, seeds or [self.config.seed]))

    def compare(
        self, name: str, question: str, rows: dict[str, dict[str, Any]], benchmarks: Sequence[str]
    ) -> pd.DataFrame:
        """A study written in place. A row names a `recipe` and any of its settings; an empty one is the backbone."""
        with explained(name):
            study = Study.model_validate({"question": question, "cells": rows, "benchmarks": benchmarks})
        return self.study(name, study)

    def finding(self, name: str, text: str) -> None:
        """Print a sentence about the results, and keep it for the report."""
        self.results.keep(name, {"kind": "finding", "text": text})
        print(text)

    def verdict(self, table: str) -> None:
        """State every clear win and loss in a table that has been kept."""
        if said := verdicts.verdicts(stored_tables(self.folder)[table]):
            self.finding(f"{table}_finding", "\n".join(said))

    def headline(
        self,
        table: str,
        model: str,
        purpose: str,
        scores: Sequence[tuple[str, str]],
        control: str | None = None,
        also: Sequence[str] = (),
    ) -> None:
        """Keep the report's opening line on a row of `table`. What it loses there or in `also` is said too."""
        kept = stored_tables(self.folder)
        said = verdicts.headline(kept[table], model, scores, control)
        said += verdicts.costs(pd.concat([kept[name] for name in (table, *also)]), model)
        item = {"kind": "finding", "text": "\n".join(said), "purpose": purpose, "table": table}
        self.results.keep(f"{table} {model}", item)

    def lesson(self, recipe: str) -> Lesson:
        """A model that is ready for a recipe's first steps, to take by hand."""
        return Lesson(self.models, recipe)

    def view(self, recipe: str, **settings: Any) -> Model:
        """As `model`, to use but not to edit. It shares the frozen weights with the run's others, to save memory."""
        return self.models.model(recipe, share_weights=True, **settings)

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


def line(lines: pd.DataFrame, model: str, benchmark: str, metric: str) -> pd.Series:
    """One line of a study: its `value`, `low`, `high`, `difference`, `verdict` and so on."""
    return lines.set_index(["model", "benchmark", "metric"]).loc[model, benchmark, metric]


def change(lines: pd.DataFrame, model: str, benchmark: str, metric: str) -> str:
    """A paired difference in words."""
    found = line(lines, model, benchmark, metric)
    return f"{tables.difference_text(found, ' points')}, {found.verdict}"


def _assigned(cell: str) -> list[str]:
    with suppress(SyntaxError):
        statements = [node for node in ast.parse(cell).body if isinstance(node, ast.Assign | ast.AnnAssign | ast.If)]
        nodes = [node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)]
        return [node.id for node in nodes if isinstance(node.ctx, ast.Store)]
    return []


def is_interactive(variables: dict[str, Any] | None = None) -> bool:
    """Whether a person is running cells. Papermill adds a cell of its own, and allows no input."""
    shell = get_ipython()
    if variables is None and shell is None:
        return False
    request = shell.kernel.get_parent()["content"] if hasattr(shell, "kernel") else {}
    cells = (shell.user_ns if variables is None else variables).get("In", [])
    return request.get("allow_stdin") or not any(cell.startswith(_INJECTED) for cell in cells)


def _parameters(variables: dict[str, Any]) -> dict[str, Any]:
    """What the latest adjacent cells that set a parameter assign, so that a loop's `name` further down is none."""

    def sets_one(cell: str) -> bool:
        return cell.startswith(_INJECTED) or not _PARAMETERS.isdisjoint(_assigned(cell))

    cells = [[], *(list(group) for found, group in groupby(variables.get("In", []), sets_one) if found)][-1]
    injected = [name for cell in cells if cell.startswith(_INJECTED) for name in _assigned(cell)]
    given, defaults = {}, Config().model_dump()
    for name in [name for cell in cells for name in _assigned(cell)] or _PARAMETERS:
        value = variables.get(name)
        # Papermill only warns of an unknown name. Here a typing mistake reaches the configuration, and is refused.
        if name in variables and (name in _PARAMETERS or isinstance(value, str | int | float | list | dict)):
            # The cell's own defaults must not override the file that `extends` names.
            given[name] = value if name in injected or value not in ({}, defaults.get(name, {})) else _UNEDITED
    return given


def _located(value: Any, key: str = "") -> Any:
    """JupyterLab starts a kernel in notebooks/, but people type paths from the folder above, as in a terminal."""
    if isinstance(value, dict):
        return {name: _located(one, f"{key}.{name}".lstrip(".")) for name, one in value.items()}
    if key not in _PATHS:
        return value
    if isinstance(value, list):
        return [_located(one, key) for one in value]
    if isinstance(value, str | Path) and Path.cwd().name == "notebooks" and not Path(value).exists():
        value = above if (above := Path.cwd().parent / value).exists() else value
    return str(value) if isinstance(value, Path) else value


def start(variables: dict[str, Any]) -> Notebook:
    """The run that a notebook's parameters describe. Pass `globals()`."""
    given = _parameters(variables)
    config = validated(_located(extended(_located({key: x for key, x in given.items() if x is not _UNEDITED}))))
    run = Notebook(config, is_interactive(variables))
    run.refuse([run.job(name) for name in RECIPE_NAMES if name in given], whole_run=True)
    run.record(())
    return run
