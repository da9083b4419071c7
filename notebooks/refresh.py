"""`make notebooks`: runs `quick`, then copies the outputs into these notebooks and the figures into figures/."""

import asyncio
import base64
import json
import os
import sys
from pathlib import Path

import kaleido
import nbformat
from choreographer.browsers import Chromium
from playwright.sync_api import sync_playwright

from hyplib.parameters import NOTEBOOKS, load_config
from hyplib.runs.runner import run_notebooks

HERE = Path(__file__).parent
PLOTLY = "application/vnd.plotly.v1+json"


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

    drawn = [output for cell in source.cells for output in cell.get("outputs", []) if PLOTLY in output.get("data", {})]
    asyncio.run(add_pictures(drawn))
    items = json.loads((executed.parents[1] / "results.json").read_text(encoding="utf-8"))["items"]
    names = [name for name, item in items.items() if item["kind"] == "figure" and name[:2] == executed.name[:2]]
    for stale in (HERE.parent / "figures").glob(f"{executed.name[:2]}_*.png"):
        stale.unlink()
    for name, output in zip(names, drawn, strict=True):
        (HERE.parent / "figures" / f"{name}.png").write_bytes(base64.b64decode(output.data["image/png"]))
    nbformat.write(source, HERE / executed.name)


def photograph_map(page_file: Path) -> None:
    """The README's picture."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=Chromium.find_browser(skip_local=False))
        page = browser.new_page(viewport={"width": 1120, "height": 760})
        page.goto(page_file.absolute().as_uri())
        page.locator("#children button").first.click()
        page.wait_for_function("!flight && !frame && targets.every(x => !x.photos || x.photos[0].image.complete)")
        page.screenshot(path=HERE.parent / "figures" / "map.png")


if __name__ == "__main__":
    os.environ["HYPLIB_REMARKS"] = "stderr"  # which `adopt` leaves out
    config = load_config("quick", ["force=true", *sys.argv[1:]])  # arguments are overrides, such as notebooks=[2]
    folder = run_notebooks(config).parent
    for number in config.notebooks:
        adopt(folder / "notebooks" / NOTEBOOKS[number])
    if 9 in config.notebooks:
        photograph_map(folder / "taxonomy" / "map.html")
