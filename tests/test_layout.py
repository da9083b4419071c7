"""Imports run one way, as docs/architecture.md shows."""

import ast
from pathlib import Path

import hyplib

PACKAGE = Path(hyplib.__file__).parent
# Each may import only from those before it.
ORDER = """errors files source config parameters geometry text data losses models evaluation training runs plots
    search notebook api __init__ cli __main__""".split()  # noqa: SIM905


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
