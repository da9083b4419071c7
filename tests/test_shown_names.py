"""Every name that the README, the docs and the notebooks show exists."""

import ast
import json
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

from hyplib.notebook import start

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("notebooks/*.ipynb"))]
FILE_SUFFIXES = ("json", "yaml", "safetensors", "git", "py", "html")  # as in hyplib.json


def shown_names(page):
    """Imports from hyplib, and attributes of hyplib, geometry, run, lesson and model."""
    text = page.read_text("utf-8")
    if page.suffix == ".ipynb":
        text = "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"])
    for statement in re.findall(r"^from hyplib\S* import (?:\([^)]*\)|.*)", text, re.MULTILINE):
        node = ast.parse(statement).body[0]
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for name in re.findall(r"(?<![\w./-])(?:hyplib(?:\.\w+)+|(?:geometry|run|lesson|model)\.\w+)", text):
        if not name.endswith(FILE_SUFFIXES):
            yield f"hyplib.{name}" if name.startswith("geometry") else name


def test_names_are_found_in_prose_code_and_notebooks():
    names = {name for page in PAGES for name in shown_names(page)}
    expected = {"hyplib.photo_map", "run.lesson", "lesson.batch", "model.encode_text", "hyplib.geometry.distance"}
    assert names >= expected | {"hyplib.training.recipes.Contrastive", "hyplib.plots.charts.score_bars"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_shown_name_is_there(parameters, page):
    run = start(parameters)
    objects = {"run": run, "lesson": run.lesson("hanclip"), "model": run.pretrained()}
    for name in set(shown_names(page)):
        owner, _, attribute = name.partition(".")
        assert hasattr(objects[owner], attribute) if owner in objects else resolve_name(name) is not None, name
