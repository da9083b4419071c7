"""`hyplib init`: copies the notebooks and parameter files out of the package."""

import re
import shutil
from pathlib import Path

import nbformat

from hyplib.files import atomic, say, write_text
from hyplib.parameters import NOTEBOOKS, shipped


def _without_solutions(path: Path) -> str:
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        cell.source = re.sub(r"\s*<details><summary>Solution.*?</details>", "", cell.source, flags=re.DOTALL)
    return nbformat.writes(notebook)


def copy_project(folder: Path, solutions: bool = True) -> None:
    notebooks = [shipped("notebooks") / name for name in NOTEBOOKS.values()]
    for source in [*notebooks, *sorted(shipped("params").rglob("*.yaml"))]:
        target = folder / source.relative_to(shipped("params").parent)
        if target.exists():
            say(f"Kept your {target}")
        elif solutions or source not in notebooks:
            with atomic(target) as copy:
                shutil.copyfile(source, copy)
        else:
            write_text(target, _without_solutions(source))
