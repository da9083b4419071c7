"""A run as a notebook meets it: it shows figures, tables and findings, and keeps them for the report."""

import json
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
from hyplib.models.checkpoint import DESCRIPTION
from hyplib.parameters import load_config, plain_errors, shipped
from hyplib.plots.pages import drawn, render
from hyplib.runs import results, tables, verdicts
from hyplib.runs.store import weights_digest
from hyplib.runs.studies import is_chosen, present_benchmarks, run_study, unusual_settings
from hyplib.runs.work import Work


class Run(Work):
    @property
    def is_quick(self) -> bool:
        """Claims about who wins are asserted only here, since on other data the answer may differ."""
        practical = {"name", "out", "figure_formats", "force", "keep", "notebooks", "trainer", "ablations", "own_data"}
        ours, quick = (
            config.model_dump(exclude=practical)
            for config in (self.config, load_config(shipped("params") / "quick.yaml"))
        )
        return self.device.type == "cpu" and ours == quick

    @property
    def studies(self) -> dict[str, Study]:
        """Those of the parameters that are chosen, and have a benchmark whose files are there."""
        studies = self.config.ablations.studies.items()
        return {name: x for name, x in studies if is_chosen(self.config, name) and present_benchmarks(self, x)}

    def _keep(self, name: str, item: dict[str, Any]) -> None:
        data = {asked: self.data.digests(asked) for asked in sorted(self.data.used)}
        results.keep(self.files, name, item | {"made_from": self._used | {"data": data}})

    def show(self, figure: go.Figure, name: str, caption: str = "") -> None:
        """Display a figure and keep it. `name` begins with the notebook's number."""
        self.files.write(f"figures/{name}.json", figure.to_json())
        page = figure.to_html(include_plotlyjs="directory", auto_play=False, config=results.TOOLBAR)
        self.files.write(f"figures/{name}.html", page)
        if not (script := self.folder / "figures" / "plotly.min.js").exists():
            write_text(script, get_plotlyjs())
        for format in self.config.figure_formats:
            self.files.write(f"figures/{name}.{format}", drawn(figure, format))
        self._keep(name, {"kind": "figure", "caption": caption})
        figure.show()

    def table(self, name: str, question: str, lines: pd.DataFrame, recipes: Sequence[str] = ()) -> pd.DataFrame:
        """Display and keep lines such as `hyplib.compare` gives. `recipes` names the run's models that they rest on."""
        for recipe in recipes:
            self._used["settings"] |= self.job(recipe).named_settings()
            if (self.folder / recipe / DESCRIPTION).is_file():
                self._used["models"][recipe] = recipe, weights_digest(self.folder / recipe)
        if recipes and "settings" not in lines:
            lines = lines.assign(settings=unusual_settings(self, [self.job(recipe) for recipe in recipes]))
        self._keep(name, {"kind": "table", "caption": question, "lines": json.loads(lines.to_json(orient="records"))})
        for table in tables.in_words(lines):
            self.display(table)
        if len(published := tables.beside_published(lines)):
            self.display(published)
        print(tables.protocol(lines))
        return lines

    def study(self, name: str, study: Study, seeds: Sequence[int] | None = None) -> pd.DataFrame:
        """Train and score a study's rows, display its tables, keep them, and return its lines."""
        return self.table(name, study.question, run_study(self, study, seeds or [self.config.seed]))

    def compare(
        self, name: str, question: str, rows: dict[str, dict[str, Any]], benchmarks: Sequence[str]
    ) -> pd.DataFrame:
        """A study written in place. A row names a `recipe` and any of its settings; an empty one is the backbone."""
        with plain_errors(name):
            study = Study.model_validate({"question": question, "cells": rows, "benchmarks": benchmarks})
        return self.study(name, study)

    def plain_table(self, name: str, caption: str, table: pd.DataFrame) -> None:
        """Display and keep a table of whatever a notebook has measured by itself."""
        rows = table.reset_index().astype(str)
        self.files.write(f"tables/{name}.csv", tables.to_csv(rows))
        self._keep(name, {"kind": "table", "caption": caption, "cells": [list(rows), *rows.to_numpy().tolist()]})
        self.display(table)

    def stored(self, name: str) -> None:
        """Display one of the tables that ship with hyplib, from its runs on public data."""
        known = yaml.safe_load((files("hyplib.evaluation") / "stored.yaml").read_text("utf-8"))
        if name not in known:
            raise unknown("stored table", name, known)
        print(f"Stored results, which this notebook has not measured. {known[name]['caption']}")
        self.display(pd.DataFrame.from_dict(known[name]["rows"], "index", columns=known[name]["columns"]))

    def finding(self, name: str, text: str, table: str | None = None) -> None:
        """Print a sentence about the results, and keep it for the report, which links it to its `table`."""
        self._keep(name, {"kind": "finding", "text": text, "table": table})
        print(text)

    def verdict(self, table: str, skip: Sequence[str] = ()) -> None:
        """State every clear win and loss in a table that has been kept. `skip` names rows that are judged elsewhere."""
        lines = results.stored_tables(self.folder)[table]
        if said := verdicts.verdicts(lines[~lines.model.isin(skip)]):
            self.finding(f"{table}_finding", "\n".join(said), table)

    def headline(
        self,
        table: str,
        model: str,
        purpose: str,
        scores: Sequence[tuple[str, str]],
        control: str | Sequence[str] | None = None,
        also: Sequence[str] = (),
    ) -> None:
        """Keep the report's opening line on a row of `table`. What it loses there or in `also` is said too."""
        kept = results.stored_tables(self.folder)
        said = verdicts.headline(kept[table], model, scores, [control] if isinstance(control, str) else control or ())
        costs = {name: verdicts.costs(kept[name], model, scores) for name in (table, *also)}
        item = {"kind": "finding", "text": "\n".join(said), "purpose": purpose, "table": table, "costs": costs}
        self._keep(f"{table} {model}", item)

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
