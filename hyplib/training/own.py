"""The user's own losses, lifts and recipes, given as Python objects or as FILE.py:NAME."""

import inspect
import runpy
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hyplib.config import IN_PYTHON, OwnLoss, is_own
from hyplib.errors import HyplibError, unknown


@cache  # by the file's contents, so that a recipe stays one class until it is edited
def _defined(file: str, contents: bytes) -> dict[str, Any]:
    try:
        return {key: value for key, value in runpy.run_path(file).items() if callable(value)}
    except Exception as error:
        raise HyplibError(f"{file} fails when it is imported: {type(error).__name__}: {error}") from error


def load_own(code: Any) -> Any:
    if callable(code):
        return code
    if code == IN_PYTHON:
        raise HyplibError("Code of your own was defined in Python. Give it to hyplib.train, or name it FILE.py:NAME.")
    file, _, name = code.rpartition(":")
    if not Path(file).is_file():
        raise HyplibError(f"{file} is missing. Its path starts at the folder that you run from.")
    if name not in (defined := _defined(file, Path(file).read_bytes())):
        raise unknown(f"function or class in {file}:", name, defined)
    return defined[name]


def load_own_loss(loss: OwnLoss) -> Callable[..., Tensor]:
    function = load_own(loss.function)
    try:
        inspect.signature(function).bind("batch", "curvature", **loss.settings)
    except TypeError as error:
        raise HyplibError(f"{loss.function} must take (batch, curvature) and its settings: {error}.") from error
    return partial(function, **loss.settings)


def load_own_lift(lift: Any) -> type[nn.Module] | None:
    """None for one of hyplib's."""
    if not is_own(lift):
        return None
    if not (isinstance(kind := load_own(lift), type) and issubclass(kind, nn.Module)):
        raise HyplibError("A lift of your own must be a class that inherits torch.nn.Module. Give the class itself.")
    try:
        inspect.signature(kind).bind("width")
        inspect.signature(kind.forward).bind("self", "features", "modality")
    except TypeError as error:
        raise HyplibError(f"A lift must take (features, modality), and be made from a width: {error}.") from None
    return kind
