"""A digest of functions and classes in memory, which changes with what they do and not with where they stand."""

import hashlib
import inspect
import io
import pickle
import sys
import uuid
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from hyplib.config import Section
from hyplib.models.backbones import tensor_checksum

_LIBRARIES = ("hyplib", *sys.stdlib_module_names)


def _names(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]


def _is_own(value: Any) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    installed = module.split(".")[0] in _LIBRARIES or "-packages" in str(sys.modules.get(module))
    return module == "__main__" or not installed  # under `python -m`, __main__ has a library's path


class _Writer(pickle.Pickler):
    """Writes the user's code by its contents, with the values that it refers to. Nothing ever reads this back."""

    def reducer_override(self, value: Any) -> Any:
        contents: Any
        if isinstance(value, CodeType):
            contents = value.co_code, value.co_consts, value.co_names
        elif isinstance(value, FunctionType) and _is_own(value):
            names = _names(value.__code__)
            used = [value.__globals__.get(name) for name in names] + [c.cell_contents for c in value.__closure__ or ()]
            used += [vars(m).get(name) for m in used if isinstance(m, ModuleType) and _is_own(m) for name in names]
            contents = value.__code__, value.__defaults__, value.__kwdefaults__, used
        elif isinstance(value, type) and issubclass(value, Section):
            contents = [getattr(value.model_fields.get(key), "default", None) for key in inspect.get_annotations(value)]
        elif isinstance(value, type) and _is_own(value):
            contents = value.__bases__, {k: v for k, v in vars(value).items() if k[:2] != "__" or inspect.isfunction(v)}
        elif isinstance(value, staticmethod | classmethod | property):
            contents = value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, torch.Tensor):
            contents = tuple(value.shape), tensor_checksum(value.detach().cpu())
        elif isinstance(value, ModuleType) or (isinstance(value, FunctionType) and "<" in value.__qualname__):
            contents = value.__name__
        else:
            return NotImplemented
        # As a state, which is written after the value is known, so that functions may refer to each other.
        return object, (), [contents]

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):  # whose order differs between processes
            return repr(sorted(map(repr, value))).encode()
        # Equal texts are written alike whether or not they are one object.
        return value.encode(errors="replace") if isinstance(value, str) else None


def objects_digest(objects: list[Any]) -> str:
    try:
        _Writer(written := io.BytesIO(), protocol=4).dump(objects)
    except Exception:  # it refers to something that cannot be compared, such as an open file, so it counts as edited
        return uuid.uuid4().hex
    return hashlib.sha256(written.getvalue()).hexdigest()[:16]
