"""Reads a safetensors or PyTorch file of weights, without running any pickled code."""

import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from hyplib.errors import HyplibError

# Training scripts pickle these next to the weights, for their arguments, scores or random states.
_IGNORED_GLOBALS = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    "numpy.dtype",
    "numpy.ndarray",
    "numpy.core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy._core.multiarray._reconstruct",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "pathlib._local.PosixPath",
    "pathlib._local.WindowsPath",
    # Lightning's hyper_parameters, where Hydra gave them.
    "omegaconf.base.ContainerMetadata",
    "omegaconf.base.Metadata",
    "omegaconf.dictconfig.DictConfig",
    "omegaconf.listconfig.ListConfig",
    "omegaconf.nodes.AnyNode",
    "collections.defaultdict",
    "typing.Any",
    "builtins.dict",
    "builtins.int",
    "builtins.list",
)
# Lightning's subclass of dict, in its two packages. It is read as an OrderedDict, which PyTorch agrees to fill.
_DICT_GLOBALS = ("lightning.fabric.utilities.data.AttributeDict", "lightning_fabric.utilities.data.AttributeDict")


class _Placeholder:
    """A stand-in that is unpickled for each of `_IGNORED_GLOBALS`, so that not even their constructors run."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def read_weights(path: Path) -> Any:
    """The contents of a weights file, on the CPU. Top-level entries of the ignored types are dropped."""
    if not path.is_file():
        raise HyplibError(f"There is no weights file {path}. Download it, or correct the path.")
    try:
        if path.suffix.lower() == ".safetensors":
            # A memory-mapped file would be in memory as well as the copy of it.
            with safe_open(path, "pt", backend="pread") as file:
                return {key: file.get_tensor(key).clone() for key in list(file.keys())}
        stand_ins: list[Any] = [(_Placeholder, name) for name in _IGNORED_GLOBALS]
        stand_ins += [(OrderedDict, name) for name in _DICT_GLOBALS]
        with torch.serialization.safe_globals(stand_ins):
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, KeyError, IndexError, OSError) as error:
        refused_global = re.search(r"GLOBAL ([\w.]+)", str(error))
        detail = f" (it names {refused_global[1]})" if refused_global else ""
        raise HyplibError(
            f"{path} is damaged, or holds more than tensors{detail}, and code is "
            "never unpickled. Download it again, or save its state dict alone, as safetensors."
        ) from error
    if isinstance(contents, dict):
        for key, value in list(contents.items()):
            if isinstance(value, _Placeholder):
                del contents[key]
    return contents
