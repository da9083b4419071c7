"""report.html: a run's findings, tables and figures as a short paper that opens offline."""

from pathlib import Path
from typing import Any

import pandas as pd
import plotly.io
import yaml
from plotly.offline import get_plotlyjs

from hyplib import tables
from hyplib.config import Config
from hyplib.files import atomic, read_json, write_json
from hyplib.notebook import RESULTS, parameters_digest
from hyplib.pages import render


def forget(folder: Path, notebook: int) -> None:
    """Drop a notebook's results before it runs again, so that none outlives the cell that made it."""
    if (folder / RESULTS).is_file():
        results = read_json(folder / RESULTS)
        results["items"] = {
            name: item for name, item in results["items"].items() if not name.startswith(f"{notebook:02}_")
        }
        write_json(folder / RESULTS, results)


def _rendered(folder: Path, name: str, item: dict[str, Any]) -> dict[str, Any]:
    if item["kind"] == "figure":
        figure = plotly.io.read_json(folder / "figures" / f"{name}.json")
        options = {"displaylogo": False, "responsive": True}
        return item | {"html": figure.to_html(full_html=False, include_plotlyjs=False, auto_play=False, config=options)}
    if item["kind"] == "table":
        lines = pd.DataFrame(item["lines"])
        scores, differences = (
            t.rename_axis(index=None).to_html(border=0) if len(t) else ""
            for t in (tables.scores(lines), tables.differences(lines))
        )
        return item | {"html": scores, "differences": differences, "protocol": tables.protocol(lines)}
    return item


def write_report(folder: Path) -> Path:
    parameters = (folder / "params.yaml").read_text(encoding="utf-8")
    config = Config.model_validate(yaml.safe_load(parameters))
    sections: dict[str, list[dict[str, Any]]] = {}
    for name, item in (read_json(folder / RESULTS)["items"] if (folder / RESULTS).is_file() else {}).items():
        stale = item["parameters"] != parameters_digest(config)
        sections.setdefault(name[:2], []).append(_rendered(folder, name, item) | {"stale": stale})
    environment = read_json(folder / "environment.json")
    page = render(
        "report.html",
        config=config,
        parameters=parameters,
        environment=environment,
        sections=dict(sorted(sections.items())),
        plotly=get_plotlyjs(),
    )
    with atomic(folder / "report.html") as partial:
        partial.write_text(page, encoding="utf-8")
    return folder / "report.html"
