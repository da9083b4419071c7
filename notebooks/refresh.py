"""`make notebooks`: runs `quick`, then copies the outputs into these notebooks and the figures into figures/."""

import asyncio
import base64
import html
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import kaleido
import nbformat
from choreographer.browsers import Chromium
from playwright.sync_api import sync_playwright

from hyplib.parameters import NOTEBOOKS, load_config
from hyplib.runs.runner import run_notebooks

HERE = Path(__file__).parent
PLOTLY = "application/vnd.plotly.v1+json"
WIDGET = "application/vnd.jupyter.widget-view+json"
WIDGET_STATE = "application/vnd.jupyter.widget-state+json"
MAP_IS_STILL = "!flight && !frame && targets.every(x => !x.photos || x.photos[0].image.complete)"


async def add_pictures(outputs: list[nbformat.NotebookNode]) -> None:
    """GitHub shows a figure only if it has a PNG."""
    async with kaleido.Kaleido(mathjax=False) as browser:
        for output in outputs:
            figure = {key: output.data[PLOTLY][key] for key in ("data", "layout")}
            size = {"width": 900, "height": figure["layout"].get("height", 420), "format": "png"}
            output.data["image/png"] = base64.b64encode(await browser.calc_fig(figure, opts=size)).decode()


def adopt(executed: Path) -> None:
    source, result = (nbformat.read(path, as_version=4) for path in (HERE / executed.name, executed))
    cells = [cell for cell in result.cells if "injected-parameters" not in cell.metadata.get("tags", [])]
    for count, (cell, ran) in enumerate(
        ((cell, ran) for cell, ran in zip(source.cells, cells, strict=True) if cell.cell_type == "code"), 1
    ):
        cell.execution_count = count
        cell.outputs = [output for output in ran.outputs if output.get("name") != "stderr"]
        for output in cell.outputs:
            if "execution_count" in output:
                output.execution_count = count
            if "data" in output:
                make_still(output, result, executed.parents[1])

    drawn = [output for cell in source.cells for output in cell.get("outputs", []) if PLOTLY in output.get("data", {})]
    asyncio.run(add_pictures(drawn))
    items = json.loads((executed.parents[1] / "results.json").read_text(encoding="utf-8"))["items"]
    names = [name for name, item in items.items() if item["kind"] == "figure" and name[:2] == executed.name[:2]]
    for stale in (HERE.parent / "figures").glob(f"{executed.name[:2]}_*.png"):
        stale.unlink()
    for name, output in zip(names, drawn, strict=True):
        (HERE.parent / "figures" / f"{name}.png").write_bytes(base64.b64decode(output.data["image/png"]))
    nbformat.write(source, HERE / executed.name)


def photograph(page_file: Path, is_map: bool = False) -> bytes:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=Chromium.find_browser(skip_local=False))
        page = browser.new_page(viewport={"width": 1120, "height": 760 if is_map else 200})
        page.goto(page_file.absolute().as_uri())
        if is_map:
            page.locator("#children button").first.click()
            page.wait_for_function(MAP_IS_STILL)
        return page.screenshot(full_page=True)


def widget_html(model_id: str, widgets: dict[str, Any]) -> str:
    """A likeness of the query box, from the state that its kernel left."""
    state = widgets[model_id.removeprefix("IPY_MODEL_")]["state"]
    if state["_model_name"] == "TextModel":
        return f'<input style="width: 95%; padding: 6px" value="{html.escape(state["value"])}">'
    if state["_model_name"] == "ButtonModel":
        return f'<button style="width: 150px; margin-right: 12px">{html.escape(state["description"])}</button>'
    children = "".join(widget_html(child, widgets) for child in state.get("children", []))
    return f"<div>{state.get('value', children)}</div>"


def make_still(output: nbformat.NotebookNode, executed: nbformat.NotebookNode, folder: Path) -> None:
    """Replace a widget or the map by a picture. Before a notebook has run, JupyterLab would show neither."""
    if WIDGET in output.data:
        page = widget_html(output.data[WIDGET]["model_id"], executed.metadata.widgets[WIDGET_STATE]["state"])
        with tempfile.TemporaryDirectory() as scratch:
            (file := Path(scratch, "box.html")).write_text(page, encoding="utf-8-sig")
            picture = photograph(file)
    elif "<iframe" in output.data.get("text/html", ""):
        picture = photograph(folder / "taxonomy" / "map.html", is_map=True)
        (HERE.parent / "figures" / "map.png").write_bytes(picture)
    else:
        return
    output.data = {"image/png": base64.b64encode(picture).decode(), "text/plain": "A still picture"}


if __name__ == "__main__":
    os.environ["HYPLIB_REMARKS"] = "stderr"  # which `adopt` leaves out
    config = load_config("quick", ["force=true", *sys.argv[1:]])  # arguments are overrides, such as notebooks=[2]
    folder = run_notebooks(config).parent
    for number in config.notebooks:
        adopt(folder / "notebooks" / NOTEBOOKS[number])
