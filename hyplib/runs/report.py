"""report.html: a run's findings, tables and figures as a short paper that opens offline."""

import html
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.io
from plotly.offline import get_plotlyjs

from hyplib.files import read_json, write_text
from hyplib.parameters import load_config
from hyplib.runs import tables
from hyplib.runs.data import RunData
from hyplib.runs.models import StoredModels
from hyplib.runs.pages import render
from hyplib.runs.record import RECORD
from hyplib.runs.results import TOOLBAR, Results, stored_items

REPORT = "report.html"


def _rendered(folder: Path, name: str, item: dict[str, Any]) -> dict[str, Any]:
    if item["kind"] == "figure":
        figure = plotly.io.read_json(folder / "figures" / f"{name}.json", skip_invalid=True)  # from any Plotly
        options = TOOLBAR | {"responsive": True}
        drawn = figure.to_html(full_html=False, include_plotlyjs=False, auto_play=False, config=options)
        title = html.unescape((figure.layout.title.text or name).replace("<br>", " "))
        return item | {"html": drawn, "caption": item["caption"] or title}
    if item["kind"] == "table":
        lines = pd.DataFrame(item["lines"])
        return item | {"tables": tables.in_words(lines), "protocol": tables.protocol(lines)}
    return item


def write_report(folder: Path) -> Path:
    config = load_config(folder / RECORD).model_copy(update={"out": str(folder)})
    results = Results(StoredModels(RunData(config)))
    sections: dict[str, list[dict[str, Any]]] = {}
    for name, item in sorted(stored_items(folder).items(), key=lambda named: named[0][:2]):
        shown = _rendered(folder, name, item) | {"name": name, "stale": results.outdated(item)}
        sections.setdefault(name[:2], []).append(shown)
    record = {"parameters": (folder / RECORD).read_text("utf-8"), "environment": read_json(folder / "environment.json")}
    write_text(
        folder / REPORT, render("report.html", config=config, sections=sections, plotly=get_plotlyjs(), **record)
    )
    return folder / REPORT
