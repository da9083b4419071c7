"""Reads a file of weights without running any code that it names."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from hyplib.errors import HyplibError

# What training scripts save beside the weights: their arguments, and scores or random states.
_NOTES = (
    *("argparse.Namespace", "types.SimpleNamespace", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{kind}Path" for module in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
)


class _Note:
    """Is built in place of each of those. Nothing reads them, so not even their own constructors need run."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def read_weights(path: Path) -> Any:
    if not path.is_file():
        raise HyplibError(f"There is no weights file {path}. Download it, or correct the path.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([(_Note, name) for name in _NOTES]):
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, KeyError, IndexError, OSError) as error:
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        raise HyplibError(
            f"{path} is damaged, or holds more than tensors{f' (it names {named[1]})' if named else ''}, and code is "
            "never unpickled. Download it again, or save its state dict alone, as safetensors."
        ) from error
    for key in [key for key in contents if isinstance(contents[key], _Note)] if isinstance(contents, dict) else ():
        del contents[key]
    return contents
