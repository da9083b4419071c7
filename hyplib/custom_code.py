"""Custom code, which is a Python object or FILE.py:NAME: loading it, hashing its source, and locating its errors."""

import ast
import inspect
import runpy
import sys
import traceback
from functools import partial
from importlib import invalidate_caches
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hyplib.code_hashes import PACKAGE, imported_names, module_file, package_code, tree_hash
from hyplib.config import IN_PYTHON
from hyplib.errors import HyplibError, unknown
from hyplib.files import json_hash

_LOADED_FILES: dict[Path, tuple[dict[str, str], dict[str, Any]]] = {}  # each file's hashes, and what it defined


def _is_library(path: str) -> bool:
    return "-packages" in path or Path(path).is_relative_to(Path(ast.__file__).parent)


def _is_users(path: str) -> bool:
    return not _is_library(path) and not Path(path).is_relative_to(PACKAGE)


# Errors


def users_line(error: BaseException) -> str:
    """The innermost line of the user's code that led to an error, if there is one."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.line and _is_users(frame.filename):
            return f"{frame.filename}, line {frame.lineno}: {frame.line}"
    return ""


def with_line(error: BaseException) -> str:
    line = users_line(error)
    return f"{type(error).__name__}: {error}" + (f"\n  {line}\n" if line else ".")


# Loading


def file_of(code: str) -> Path:
    if code == IN_PYTHON:
        raise HyplibError("Code of your own was defined in Python. Give it to hyplib.train, or name it FILE.py:NAME.")
    file = Path(code.rpartition(":")[0])
    if not file.is_file():
        raise HyplibError(f"{file} is missing. Its path starts at the folder that you run from.")
    return file.absolute()


def _run(file: Path, imported_files: list[str]) -> dict[str, Any]:
    """Run a file as Python runs a script, so that it can import the files beside it. Those are imported afresh."""
    for path in imported_files:
        if path != file.name and not path.startswith("hyplib/"):
            sys.modules.pop(path.removesuffix(".py").removesuffix("/__init__").replace("/", "."), None)
    sys.path[:] = dict.fromkeys([str(file.parent), *sys.path])
    invalidate_caches()
    try:
        with patch.object(sys, "dont_write_bytecode", True):  # bytecode would hide an edit within the same second
            return {name: value for name, value in runpy.run_path(str(file)).items() if callable(value)}
    except Exception as error:
        raise HyplibError(f"{file} fails when it is imported: {with_line(error)}") from error


def load_custom(code: Any) -> Any:
    """The function or class that `code` is, or names. A file runs again only after an edit."""
    if callable(code):
        return code
    file = file_of(code)
    hashes = _file_hashes(file)
    if file not in _LOADED_FILES or _LOADED_FILES[file][0] != hashes:
        _LOADED_FILES[file] = hashes, _run(file, list(hashes))
    defined = _LOADED_FILES[file][1]
    name = code.rpartition(":")[2]
    if name not in defined:
        raise unknown(f"function or class in {file}:", name, defined)
    return defined[name]


# Hashing


def custom_code_hashes(code: Any, role: str) -> dict[str, str]:
    """Hashes of custom code's source, each under a name for messages. `role` is as in "your loss spread"."""
    if callable(code):
        return {role: json_hash([_function_hash(function) for function in _functions_of(code)])}
    hashes = _file_hashes(file_of(code))
    return {path if path.startswith("hyplib/") else f"{path} of {role}": hashes[path] for path in hashes}


def _file_hashes(script: Path) -> dict[str, str]:
    """A hash for a user's file, and for each file of the user's or of hyplib's that it imports."""
    folders = [script.parent, *(Path(entry) for entry in sys.path if not _is_library(entry))]
    hashes = {}
    from_hyplib = []
    waiting = [(script, script.parent)]
    while waiting:
        file, folder = waiting.pop(0)
        path = file.relative_to(folder).as_posix()
        if path in hashes:
            continue
        try:
            tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):  # running the file will say what is wrong
            hashes[path] = json_hash(repr(file.read_bytes()))
            continue
        hashes[path] = tree_hash(tree)
        for name in imported_names(tree):
            parts = name.lstrip(".").split(".")
            if dots := len(name) - len(name.lstrip(".")):
                parts = [*Path(path).parts[:-dots], *parts]
            if parts[0] == "hyplib":
                from_hyplib.append(name)
            elif parts[0] not in sys.stdlib_module_names:
                waiting += _users_modules(parts, folders)
    return hashes | package_code(from_hyplib)


def _users_modules(parts: list[str], folders: list[Path]) -> list[tuple[Path, Path]]:
    """The files that importing a.b.c runs, each with the folder that it was found under."""
    modules = []
    for length in range(1, len(parts) + 1):
        for folder in folders:
            if file := module_file(".".join(parts[:length]), folder):
                modules.append((file, folder))
                break
    return modules


def _functions_of(code: Any) -> list[Any]:
    """The Python functions that a callable consists of: itself, or the methods of its classes."""
    if isinstance(code, partial):
        return _functions_of(code.func)
    code = inspect.unwrap(getattr(code, "__func__", code))
    if inspect.isfunction(code):
        return [code]
    classes = inspect.getmro(code if isinstance(code, type) else type(code))
    members = [member for base in classes for member in vars(base).values()]
    # These two attributes lead through a property, a static method or a class method.
    functions = [getattr(member, "fget", None) or getattr(member, "__func__", member) for member in members]
    functions = [inspect.unwrap(function) for function in functions if inspect.isfunction(function)]
    return [function for function in functions if _is_users(function.__code__.co_filename)]


def _function_hash(function: Any) -> str:
    """The hash of a function's definition, or just its name where Python kept no source, as after `exec`."""
    try:
        tree = ast.parse("".join(inspect.findsource(function)[0]))
    except (OSError, SyntaxError):
        return function.__qualname__
    definitions = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first_line = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            if first_line == function.__code__.co_firstlineno:
                definitions.append(node)
    return tree_hash(definitions)
