"""Runs the user's own code, which is an object or FILE.py:NAME, and finds their line in an error."""

import runpy
import sys
import traceback
from importlib import invalidate_caches
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hyplib.code_hashes import PACKAGE, is_library, own_code
from hyplib.config import IN_PYTHON
from hyplib.errors import HyplibError, unknown

_FILES: dict[Path, tuple[dict[str, str], dict[str, Any]]] = {}  # each file's code as it was run, and what it defined


def users_line(error: BaseException) -> str:
    """The innermost line of the user's own code that led to an error, if there is one."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.line and not (is_library(frame.filename) or Path(frame.filename).is_relative_to(PACKAGE)):
            return f"{frame.filename}, line {frame.lineno}: {frame.line}"
    return ""


def with_line(error: BaseException) -> str:
    line = users_line(error)
    return f"{type(error).__name__}: {error}" + (f"\n  {line}\n" if line else ".")


def file_of(code: str) -> Path:
    if code == IN_PYTHON:
        raise HyplibError("Code of your own was defined in Python. Give it to hyplib.train, or name it FILE.py:NAME.")
    file = Path(code.rpartition(":")[0])
    if not file.is_file():
        raise HyplibError(f"{file} is missing. Its path starts at the folder that you run from.")
    return file.absolute()


def _run(file: Path, code: dict[str, str]) -> dict[str, Any]:
    """Run a file as Python runs a script, so that it can import the files beside it. Those are read anew."""
    for name in code:
        if name != file.name and not name.startswith("hyplib/"):
            sys.modules.pop(name.removesuffix(".py").removesuffix("/__init__").replace("/", "."), None)
    sys.path[:] = dict.fromkeys([str(file.parent), *sys.path])
    invalidate_caches()
    try:
        with patch.object(sys, "dont_write_bytecode", True):  # bytecode would hide an edit within the same second
            return {key: value for key, value in runpy.run_path(str(file)).items() if callable(value)}
    except Exception as error:
        raise HyplibError(f"{file} fails when it is imported: {with_line(error)}") from error


def load_custom(code: Any) -> Any:
    if callable(code):
        return code
    file, name = file_of(code), code.rpartition(":")[2]
    now = own_code(file)
    if file not in _FILES or _FILES[file][0] != now:
        _FILES[file] = now, _run(file, now)
    defined = _FILES[file][1]
    if name not in defined:
        raise unknown(f"function or class in {file}:", name, defined)
    return defined[name]
