"""Hyperbolic vision-language models: HyFL-CLIP, HANCLIP and their Euclidean controls."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from hyplib.code_hashes import ImportWatcher
from hyplib.errors import HyplibError

if TYPE_CHECKING:
    from hyplib import geometry
    from hyplib.api import check, classify, compare, embed, evaluate, export, find, photo_map, train, traverse
    from hyplib.models.loading import load

__all__ = [
    "HyplibError",
    "check",
    "classify",
    "compare",
    "embed",
    "evaluate",
    "export",
    "find",
    "geometry",
    "load",
    "photo_map",
    "train",
    "traverse",
]
__version__ = "0.3.0"
sys.meta_path.insert(0, ImportWatcher)


def __getattr__(name: str) -> Any:
    # torch takes seconds to import, and `hyplib --help` needs none of it.
    if not name.startswith("_") and find_spec(f"hyplib.{name}"):
        return import_module(f"hyplib.{name}")
    if name in __all__:
        return getattr(import_module("hyplib.models.loading" if name == "load" else "hyplib.api"), name)
    raise AttributeError(f"module 'hyplib' has no attribute {name!r}")
