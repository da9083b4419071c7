"""Imports run one way, as docs/python.md shows."""

import ast
import json
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import hyplib
from hyplib.parameters import shipped

PACKAGE = Path(hyplib.__file__).parent
# Each may import only from those before it.
ORDER = """errors files source config parameters user_code geometry text data losses models evaluation training runs
    plots search notebook api __init__ cli __main__""".split()  # noqa: SIM905


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would hide its layer"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for top, layer, *_ in (f"{name}.__init__".split(".") for name in names):
            if top == "hyplib" and layer != "__version__":
                yield layer


def test_every_form_of_import_is_seen():
    source = "import hyplib.runs.run, torch\nfrom hyplib import geometry\ndef f():\n    from hyplib.cli import app"
    assert list(imported(source)) == ["runs", "geometry", "cli"]


def test_imports_run_one_way():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {layer}"
        for path in PACKAGE.rglob("*.py")
        for layer in imported(path.read_text("utf-8"))
        if ORDER.index(layer) > ORDER.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    ]
    assert not upward


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text("utf-8"))["project"]
    declared = {canonicalize_name(Requirement(x).name) for x in project["dependencies"] + ["pillow-heif"]}
    notebooks = [json.loads(path.read_bytes())["cells"] for path in shipped("notebooks").glob("*.ipynb")]
    sources = ["".join(cell["source"]) for cells in notebooks for cell in cells if cell["cell_type"] == "code"]
    sources += [path.read_text("utf-8") for path in PACKAGE.rglob("*.py")]
    names = set(re.findall(r"^ *(?:from (\w+)[\w.]* import|import (\w+))", "\n".join(sources), re.M))
    others = {"".join(name) for name in names} - {"hyplib", *sys.stdlib_module_names}
    providers = packages_distributions()
    assert not [name for name in others if declared.isdisjoint(map(canonicalize_name, providers[name]))]
