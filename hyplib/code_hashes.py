"""Hashes of hyplib's code, for the keys of stored models, scores and features.

Code is hashed by its syntax tree, so comments, docstrings and layout do not count.
"""

import ast
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from hyplib.files import json_hash

PACKAGE = Path(__file__).parent
# Code that cannot change a number. File readers are represented in a key by the rows that they gave.
NOT_HASHED = (
    "hyplib/data/downloads/",
    "hyplib/data/hashes.py",
    "hyplib/data/parsers/",
    "hyplib/data/readers.py",
    "hyplib/models/cache.py",
    "hyplib/models/checkpoint.py",
    "hyplib/models/weight_hashes.py",
    "hyplib/training/custom.py",
    "hyplib/training/progress.py",
    "hyplib/training/tracking.py",
)
# These hold helpers for many purposes, so only the definitions that are imported and used count.
HASHED_BY_NAME = ("hyplib/text/", "hyplib/data/")
_SOURCES_AT_IMPORT: dict[Path, bytes] = {}


class ImportWatcher:
    """An import hook that keeps each of hyplib's files as it was imported. A kernel runs that, even after an edit."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> None:
        if file := _package_file(name):
            _SOURCES_AT_IMPORT[file] = file.read_bytes()


def module_file(name: str, folder: Path) -> Path | None:
    stem = folder.joinpath(*name.split("."))
    return next((file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file()), None)


def _package_file(name: str) -> Path | None:
    """The file of a module in one of hyplib's sub-packages. The top-level modules compute nothing."""
    file = module_file(name, PACKAGE.parent) if name.startswith("hyplib.") else None
    return file if file and file.parent != PACKAGE else None


def _as_lists(node: Any) -> Any:
    """A syntax tree without its docstrings. Empty fields are left out, since they differ between Python versions."""
    if isinstance(node, list):
        return [_as_lists(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: _as_lists(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
    return [type(node).__name__, fields]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def tree_hash(nodes: ast.AST | list[Any]) -> str:
    return json_hash(_as_lists(nodes))


def imported_names(tree: ast.AST) -> list[str]:
    """What the code imports, as dotted names of modules or of their members. Relative ones start with dots."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (f"{node.module}." if node.module else "")
            names += [prefix + alias.name for alias in node.names]
    return names


class Statement(NamedTuple):
    """A top-level statement of a module."""

    defines: str | None  # None for one that may have any effect, such as a call or a loop
    uses: frozenset[str]
    imports: tuple[str, ...]
    hash: str


def _defined_name(node: ast.stmt) -> str | None:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]):
            return alias.asname or alias.name.partition(".")[0]
    return None


@cache
def _statements(source: bytes) -> list[Statement]:
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError):  # importing the file will say what is wrong
        return [Statement(None, frozenset(), (), json_hash(repr(source)))]
    nodes: list[ast.stmt] = []
    for node in body:
        if isinstance(node, ast.ImportFrom):  # one statement for each name
            nodes += [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
        elif not _is_docstring(node):
            nodes.append(node)
    statements = []
    for node in nodes:
        uses = frozenset(name.id for name in ast.walk(node) if isinstance(name, ast.Name))
        statements.append(Statement(_defined_name(node), uses, tuple(imported_names(node)), tree_hash(node)))
    return statements


def _needed_for(name: str, statements: list[Statement]) -> set[Statement]:
    """The statements that define `name`, and those that they use in turn."""
    needed: set[Statement] = set()
    names = {name, None}
    while more := {statement for statement in statements if statement.defines in names} - needed:
        needed |= more
        names = names.union(*(statement.uses for statement in more))
    return needed


def package_code(names: Iterable[str]) -> dict[str, str]:
    """A hash for each of hyplib's files that these modules, or members of modules, run."""
    statements_of: dict[str, list[Statement]] = {}
    needed: dict[str, set[Statement]] = {}
    waiting = set(names)
    visited = set()
    while waiting:
        name = waiting.pop()
        visited.add(name)
        module, _, member = name.rpartition(".")
        is_module = _package_file(name) is not None
        file = _package_file(name if is_module else module)
        path = file.relative_to(PACKAGE.parent).as_posix() if file else ""
        if not file or path.startswith(NOT_HASHED):
            continue
        if path not in statements_of:
            statements_of[path] = _statements(_SOURCES_AT_IMPORT.get(file) or file.read_bytes())
        statements = set(statements_of[path])
        if not is_module and (path.startswith(HASHED_BY_NAME) or file.name == "__init__.py"):
            statements = _needed_for(member, statements_of[path])
        needed.setdefault(path, set()).update(statements)
        waiting |= {imported for statement in statements for imported in statement.imports} - visited
    return {
        path: json_hash([statement.hash for statement in statements_of[path] if statement in needed[path]])
        for path in sorted(needed)
    }
