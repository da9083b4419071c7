"""Imports run one way, as docs/python.md shows."""

import ast
import json
import re
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import hyplib
from hyplib.parameters import shipped

PACKAGE = Path(hyplib.__file__).parent
# Each may import only from those before it.
ORDER = """errors files memory code_hashes text config parameters custom_code geometry data losses models evaluation
    training plots store runs search notebook api __init__ cli __main__""".split()  # noqa: SIM905
# All that the core, which is geometry/, losses/ and training/, may import, directly or not.
CORE = ("geometry", "losses", "training")
CORE_MAY_IMPORT = """
    errors files memory code_hashes config custom_code
    text.captions text.negation text.absence
    data.records data.images data.jpeg data.members data.hashes data.fingerprints data.denials
    models.architecture models.blocks models.cache models.cached_tower models.checkpoint models.clause_vectors
    models.devices models.encoder models.hubs models.inputs models.lift models.towers models.weight_hashes
""".split()  # noqa: SIM905


def imported(source):
    """The modules of hyplib that the source imports anywhere, without the `hyplib.` in front."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would hide its layer"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for top, _, name in (name.partition(".") for name in names):
            if top == "hyplib" and name != "__version__":
                yield name if name in MODULES else name.rpartition(".")[0] or "__init__"


MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path.read_text("utf-8")
    for path in PACKAGE.rglob("*.py")
}
IMPORTS = {module: set(imported(source)) for module, source in MODULES.items()}


def test_every_form_of_import_is_seen():
    source = """
import hyplib.runs.run, torch, hyplib
from hyplib import geometry
if TYPE_CHECKING:
    from hyplib.runs import tables
def f():
    from hyplib.cli import app
"""
    assert list(imported(source)) == ["runs.run", "__init__", "geometry", "runs.tables", "cli"]


def test_imports_run_one_way():
    def layer(module):
        return ORDER.index(module.partition(".")[0])

    assert not [(module, other) for module in IMPORTS for other in IMPORTS[module] if layer(other) > layer(module)]


def test_there_is_no_import_cycle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == set(MODULES)  # a cycle raises


def test_the_core_imports_no_parser_grammar_or_store():
    reached = {module for module in MODULES if module.startswith(CORE)}
    while more := set().union(*map(IMPORTS.get, reached)) - reached:
        reached |= more
    assert {module for module in reached if not module.startswith(CORE)} == set(CORE_MAY_IMPORT)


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
