"""report.html: a run's findings, tables and figures as a short paper that opens offline."""

import html
from pathlib import Path
from typing import Any

import plotly.io
from plotly.offline import get_plotlyjs

from hyplib.files import read_json
from hyplib.parameters import load_config
from hyplib.plots.pages import render
from hyplib.runs import tables
from hyplib.runs.data import RunData
from hyplib.runs.folder import ENVIRONMENT, PARAMS, REPORT
from hyplib.runs.results import TOOLBAR, lines_of, mark_outdated
from hyplib.runs.store import Store


def _rendered(folder: Path, name: str, item: dict[str, Any]) -> dict[str, Any]:
    if item["kind"] == "figure":
        figure = plotly.io.read_json(folder / "figures" / f"{name}.json", skip_invalid=True)  # from any Plotly
        drawn = figure.to_html(full_html=False, include_plotlyjs=False, auto_play=False, config=TOOLBAR)
        title = html.unescape((figure.layout.title.text or name).replace("<br>", " "))
        return item | {"html": drawn, "caption": item["caption"] or title}
    if "lines" in item:
        lines = lines_of(item)
        shown = {"tables": tables.in_words(lines), "published": tables.beside_published(lines)}
        return item | shown | {"protocol": tables.protocol(lines)}
    return item


def write_report(folder: Path, only_if_there: bool = False) -> Path:
    """Mark the results that are out of date, and write the report."""
    config = load_config(folder / PARAMS).model_copy(update={"out": str(folder)})
    items = mark_outdated(data := RunData(config, draws=False))
    if only_if_there and not (folder / REPORT).is_file():
        return folder / REPORT
    recorded = {"seed": config.seed, "backbone": config.backbone}
    for main in Store(data.folder).mains():
        recorded |= main.record["settings"]
    sections: dict[str, list[dict[str, Any]]] = {}
    for name, item in sorted(items.items(), key=lambda named: (named[0][:2], named[1]["kind"] == "figure")):
        settings = item.get("made_from", {}).get("settings", {})
        unlike = [tables.setting(key, value) for key, value in settings.items() if recorded.get(key, value) != value]
        shown = _rendered(folder, name, item) | {"name": name, "stale": item.get("out_of_date", []), "unlike": unlike}
        sections.setdefault(name[:2], []).append(shown)
    record = {"parameters": (folder / PARAMS).read_text("utf-8"), "environment": read_json(folder / ENVIRONMENT)}
    data.folder.write(REPORT, render("report.html", config=config, sections=sections, plotly=get_plotlyjs(), **record))
    return folder / REPORT
