"""Hyperbolic vision-language models: HyFL-CLIP, HANCLIP and their Euclidean controls."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hyplib.errors import HyplibError

if TYPE_CHECKING:
    from hyplib import geometry
    from hyplib.models.checkpoint import load

__all__ = ["HyplibError", "geometry", "load"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # torch takes seconds to import, and `hyplib --help` needs none of it.
    if name == "load":
        return import_module("hyplib.models.checkpoint").load
    if name == "geometry":
        return import_module("hyplib.geometry")
    raise AttributeError(f"module 'hyplib' has no attribute {name!r}")
