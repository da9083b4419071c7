"""report.html: a run's findings, tables and figures as a short paper that opens offline."""

import html
from pathlib import Path
from typing import Any

import plotly.io
from plotly.offline import get_plotlyjs

from hyplib.config import Config
from hyplib.files import read_json, without_home
from hyplib.parameters import load_config
from hyplib.plots.pages import render
from hyplib.runs import tables
from hyplib.runs.data import RunData
from hyplib.runs.results import TOOLBAR, lines_of, mark_outdated
from hyplib.store.folder import ENVIRONMENT, PARAMS, REPORT


def _rendered(folder: Path, name: str, item: dict[str, Any]) -> dict[str, Any]:
    if item["kind"] == "figure":
        figure = plotly.io.read_json(folder / "figures" / f"{name}.json", skip_invalid=True)  # from any Plotly
        markup = figure.to_html(full_html=False, include_plotlyjs=False, auto_play=False, config=TOOLBAR)
        title = html.unescape((figure.layout.title.text or name).replace("<br>", " "))
        return item | {"html": markup, "caption": item["caption"] or title}
    if "lines" in item:
        lines = lines_of(item)
        shown = {"tables": tables.readable_tables(lines), "published": tables.beside_published(lines)}
        return item | shown | {"protocol": tables.protocol(lines), "settings": tables.settings_table(lines)}
    return item


def _unlike(item: dict[str, Any], config: Config) -> list[str]:
    """The settings that an item was made with, where params.yaml now has others."""
    parameters = config.plain()
    unlike = []
    for name, value in item.get("made_from", {}).get("settings", {}).items():
        *sections, key = name.split(".")
        section = parameters
        for section_name in sections:
            section = section.get(section_name) or {}
        if section.get(key, value) != value:
            unlike.append(tables.setting_text(name, value))
    return unlike


def write_report(folder: Path, only_if_there: bool = False) -> Path:
    """Mark the results that are out of date, and write the report."""
    config = load_config(folder / PARAMS).model_copy(update={"out": str(folder)})
    data = RunData(config, draws=False)
    items = mark_outdated(data)
    if only_if_there and not (folder / REPORT).is_file():
        return folder / REPORT
    sections: dict[str, list[dict[str, Any]]] = {}  # by the notebook's number, each with its figures last
    for name in sorted(items, key=lambda name: (name[:2], items[name]["kind"] == "figure")):
        item = items[name]
        status = {"name": name, "stale": item.get("out_of_date", []), "unlike": _unlike(item, config)}
        sections.setdefault(name[:2], []).append(_rendered(folder, name, item) | status)
    page = render(
        "report.html",
        config=config,
        sections=sections,
        plotly=get_plotlyjs(),
        parameters=(folder / PARAMS).read_text("utf-8"),
        environment=read_json(folder / ENVIRONMENT),
    )
    data.folder.write(REPORT, without_home(page))
    return folder / REPORT
