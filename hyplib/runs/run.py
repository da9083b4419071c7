"""The `run` of a notebook: it shows figures, tables and findings, and saves them for the report."""

import html
import json
import re
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import yaml
from IPython.display import display
from plotly.offline import get_plotlyjs

from hyplib.config import Study
from hyplib.errors import unknown
from hyplib.files import write_text
from hyplib.parameters import load_config, plain_errors, shipped
from hyplib.plots.pages import figure_bytes, render
from hyplib.runs import results, tables, verdicts
from hyplib.runs.studies import chosen_studies, non_default_settings, present_benchmarks, run_study
from hyplib.runs.work import Work


def _display_text(page: str, text: str) -> None:
    page = page.replace("$", "<span>$</span>")  # two dollar signs would start TeX
    display({"text/html": page, "text/plain": text}, raw=True)


class Run(Work):
    @property
    def is_quick(self) -> bool:
        """Whether this is the preset `quick` on a CPU. Notebooks assert who wins only then."""
        practical = {"name", "out", "figure_formats", "force", "keep", "notebooks", "trainer", "ablations", "own_data"}
        quick = load_config(shipped("params") / "quick.yaml").model_dump(exclude=practical)
        return self.device.type == "cpu" and self.config.model_dump(exclude=practical) == quick

    @property
    def studies(self) -> dict[str, Study]:
        """The studies to run: those that `ablations.only` allows, and that have a benchmark whose files exist."""
        return {name: study for name, study in chosen_studies(self.config).items() if present_benchmarks(self, study)}

    def _save(self, name: str, item: dict[str, Any]) -> None:
        results.save(self.files, name, item | {"made_from": self.provenance.as_json(self.data)})

    def show(self, figure: go.Figure, name: str, caption: str = "") -> None:
        """Display a figure above its caption, and save both. `name` begins with the notebook's number."""
        self.files.write(f"figures/{name}.json", figure.to_json())
        page = figure.to_html(include_plotlyjs="directory", auto_play=False, config=results.TOOLBAR)
        self.files.write(f"figures/{name}.html", page)
        script = self.folder / "figures" / "plotly.min.js"
        if not script.exists():
            write_text(script, get_plotlyjs())
        for format in self.config.figure_formats:
            self.files.write(f"figures/{name}.{format}", figure_bytes(figure, format))
        self._save(name, {"kind": "figure", "caption": caption})
        figure.show()
        if caption:
            _display_text(f'<p style="max-width: 56rem"><i>{html.escape(caption)}</i></p>', caption)

    def table(self, name: str, question: str, lines: pd.DataFrame, recipes: Sequence[str] = ()) -> pd.DataFrame:
        """Display and save lines such as `hyplib.compare` gives. `recipes` names the run's models that they rest on."""
        for recipe in recipes:
            self.provenance.settings |= self.job(recipe).named_settings()
            latest = self.store.latest(recipe)
            if latest and latest.finished:
                self.provenance.add_model(recipe, latest.folder)
        if recipes and "settings" not in lines:
            lines = lines.assign(run_settings=non_default_settings([self.job(recipe) for recipe in recipes]))
        self._save(name, {"kind": "table", "caption": question, "lines": json.loads(lines.to_json(orient="records"))})
        for table in tables.readable_tables(lines):
            self.display(table)
        published = tables.beside_published(lines)
        if len(published):
            self.display(published)
        print(tables.protocol(lines))
        if len(settings := tables.settings_table(lines)):
            _display_text(render("settings.html", settings=settings), settings.to_string())
        return lines

    def study(self, name: str, study: Study, seeds: Sequence[int] | None = None) -> pd.DataFrame:
        """Train and score a study's rows, display its tables, save them, and return its lines."""
        return self.table(name, study.question, run_study(self, study, seeds or [self.config.seed]))

    def compare(
        self, name: str, question: str, rows: dict[str, dict[str, Any]], benchmarks: Sequence[str]
    ) -> pd.DataFrame:
        """A study written in place. A row names a `recipe` and any of its settings; an empty one is the backbone."""
        with plain_errors(name):
            study = Study.model_validate({"question": question, "cells": rows, "benchmarks": benchmarks})
        return self.study(name, study)

    def plain_table(self, name: str, caption: str, table: pd.DataFrame) -> None:
        """Display and save a table of whatever a notebook has measured by itself."""
        rows = table.reset_index().astype(str)
        self.files.write(f"tables/{name}.csv", tables.to_csv(rows))
        self._save(name, {"kind": "table", "caption": caption, "cells": [list(rows), *rows.to_numpy().tolist()]})
        self.display(table)

    def stored(self, name: str) -> None:
        """Display one of the tables that ship with hyplib, from its runs on public data."""
        self.display(self.stored_table(name))

    def stored_table(self, name: str) -> pd.DataFrame:
        """The table that `stored` displays, with its cells as text. It prints where they come from."""
        known = yaml.safe_load((files("hyplib.evaluation") / "stored.yaml").read_text("utf-8"))
        if name not in known:
            raise unknown("stored table", name, known)
        print(f"Stored results, which this notebook has not measured. {known[name]['caption']}")
        return pd.DataFrame.from_dict(known[name]["rows"], "index", columns=known[name]["columns"])

    def finding(self, name: str, text: str, table: str | None = None) -> None:
        """Print a sentence about the results, and save it for the report, which links it to its `table`."""
        self._save(name, {"kind": "finding", "text": text, "table": table})
        print(text)

    def verdict(self, table: str, skip: Sequence[str] = ()) -> None:
        """State every clear win and loss in a saved table. `skip` names rows that are judged elsewhere."""
        lines = results.stored_tables(self.folder)[table]
        if sentences := verdicts.verdicts(lines[~lines.model.isin(skip)]):
            self.finding(f"{table}_finding", "\n".join(sentences), table)

    def headline(
        self,
        table: str,
        model: str,
        purpose: str,
        scores: Sequence[tuple[str, str]],
        control: str | Sequence[str] | None = None,
        also: Sequence[str] = (),
    ) -> None:
        """Save a line for the report's summary, on a row of `table`, with its losses there and in `also`."""
        saved = results.stored_tables(self.folder)
        controls = [control] if isinstance(control, str) else control or ()
        text = "\n".join(verdicts.headline(saved[table], model, scores, controls))
        costs = {name: verdicts.costs(saved[name], model, scores) for name in (table, *also)}
        item = {"kind": "finding", "text": text, "purpose": purpose, "table": table, "costs": costs}
        self._save(f"{table} {model}", item)

    @staticmethod
    def display(table: pd.DataFrame) -> None:
        """A table in full, its text shown literally."""
        page = table.to_html(escape=True, border=0)
        # JupyterLab would push a heading of several columns over the last, and break an interval at its spaces.
        page = page.replace('halign="left">', 'style="text-align: center; border-bottom: 1px solid grey">')
        page = re.sub(r"\[[-+\d., ]+\]", r'<span style="white-space: nowrap">\g<0></span>', page)
        _display_text(page, table.to_string())

    @staticmethod
    def pictures(images: Sequence[str], captions: Sequence[str]) -> None:
        """A few images, each with a text beside it."""
        page = render("pictures.html", pairs=zip(images, captions, strict=True))
        _display_text(page, "\n".join(captions))
