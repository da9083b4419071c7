"""What code says, apart from its comments, docstrings and layout. Stored work is found by that."""

import ast
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from hyplib.files import json_hash

PACKAGE = Path(__file__).parent
_IMPORTED: dict[Path, bytes] = {}


class ImportWatcher:
    """Notes each of hyplib's files as Python imports it. After an edit a kernel still runs what it has imported."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> None:
        if file := _package_file(name):
            _IMPORTED[file] = file.read_bytes()


def is_library(path: str) -> bool:
    return "-packages" in path or Path(path).is_relative_to(Path(ast.__file__).parent)


def _module_file(name: str, folder: Path) -> Path | None:
    stem = folder.joinpath(*name.split("."))
    return next((file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file()), None)


def _package_file(name: str) -> Path | None:
    """The files at the top of the package hold settings, messages and ways in, and so compute nothing."""
    file = _module_file(name, PACKAGE.parent) if name.startswith("hyplib.") else None
    return file if file and file.parent != PACKAGE else None


def _plain(node: Any) -> Any:
    """A syntax tree as lists. Empty fields are left out, since each version of Python has other ones."""
    if isinstance(node, list):
        return [
            _plain(item) for item in node if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))
        ]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: _plain(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
    return [type(node).__name__, fields]


@cache
def _parsed(contents: bytes) -> tuple[str, list[str]]:
    """A file's digest, and the names that it imports. A name may also be a function's, or start with dots."""
    try:
        tree = ast.parse(contents)
    except (SyntaxError, ValueError):  # importing it will say what is wrong
        return json_hash(repr(contents)), []
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = "." * node.level + (f"{node.module}." if node.module else "")
            names += [start.rstrip("."), *(start + alias.name for alias in node.names)][node.level > 0 :]
    return json_hash(_plain(tree)), names


def package_code(modules: Iterable[str]) -> dict[str, str]:
    """A digest for each of hyplib's files that these modules are, or import."""
    found, waiting = {}, list(modules)
    while waiting:
        file = _package_file(waiting.pop())
        if file and (name := file.relative_to(PACKAGE.parent).as_posix()) not in found:
            found[name], imports = _parsed(_IMPORTED.get(file) or file.read_bytes())
            waiting += imports
    return found


def own_code(script: Path) -> dict[str, str]:
    """A digest for a file of the user's, and for each file that it imports, be that the user's or hyplib's."""
    folders = [script.parent, *(Path(entry) for entry in sys.path if not is_library(entry))]
    found, modules, waiting = {}, [], [(script, script.parent)]
    for file, folder in waiting:  # grows as it goes
        if (name := file.relative_to(folder).as_posix()) in found:
            continue
        found[name], imports = _parsed(file.read_bytes())
        for module in imports:
            if dots := len(module) - len(module.lstrip(".")):
                module = ".".join([*Path(name).parts[:-dots], module[dots:]])
            parts = module.split(".")
            if parts[0] == "hyplib" or parts[0] in sys.stdlib_module_names:
                modules.append(module)
                continue
            for length in range(1, len(parts) + 1):  # importing a.b also runs a
                places = ((_module_file(".".join(parts[:length]), folder), folder) for folder in folders)
                waiting += [(helper, folder) for helper, folder in places if helper][:1]
    return found | package_code(modules)
