"""The notebooks as they are committed, and as a student meets them before running anything."""

import ast
import re
from collections import Counter

import nbformat
import pytest

from hyplib.parameters import shipped

pytestmark = pytest.mark.parametrize("path", sorted(shipped("notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
SCOPES = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
PLOTLY = "application/vnd.plotly.v1+json"


def outputs(path):
    return [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])]


def test_no_output_is_empty_in_an_untrusted_notebook(path):
    """JupyterLab prefers HTML to a picture, and strips frames and scripts from it. A widget needs a kernel."""
    for data in (output.data for output in outputs(path) if "data" in output):
        assert not any("widget" in kind for kind in data)
        assert "image/png" in data or "text/html" in data
        assert not re.search("<(iframe|script)", data.get("text/html", ""))


def test_each_figure_has_its_caption_beneath_it(path):
    found = [output.get("data", {}) for output in outputs(path)]
    captions = [found[i + 1].get("text/html", "") for i, data in enumerate(found) if PLOTLY in data]
    assert captions and all("<i>" in caption and len(caption.split()) > 8 for caption in captions)


def read_and_set(node):
    """The variables that a piece of code reads from around it, and those that it sets there."""
    if isinstance(node, ast.Name):
        return ({node.id}, set()) if isinstance(node.ctx, ast.Load) else (set(), {node.id})
    if isinstance(node, ast.arg):
        return set(), {node.arg}
    parts = [read_and_set(child) for child in ast.iter_child_nodes(node)]
    read, written = (set().union(*(part[side] for part in parts)) for side in (0, 1))
    if isinstance(node, SCOPES):
        return read - written, {node.name} if isinstance(node, ast.FunctionDef) else set()
    return read, written


def test_what_a_cell_takes_from_another_is_set_in_one_place(path):
    """Otherwise running an earlier cell or a solution again would change what a later cell computes."""
    cells = nbformat.read(path, 4).cells
    sources = [cell.source for cell in cells if cell.cell_type == "code"]
    sources += re.findall(r"```python\n(.*?)```", cells[-1].source, re.DOTALL)
    taken, setters = set(), Counter()
    for source in sources:
        own = set()
        for statement in ast.parse(source).body:
            read, written = read_and_set(statement)
            is_block = isinstance(statement, ast.For | ast.If | ast.With) or ":=" in ast.unparse(statement)
            taken |= read - own - (written if is_block else set())
            own |= written
        setters.update(own)
    assert sorted(name for name in taken if setters[name] > 1) == []
