"""The user's own losses, lifts and recipes, given as Python objects or as FILE.py:NAME."""

import dis
import hashlib
import inspect
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from hyplib.code_hashes import is_library, own_code, package_code
from hyplib.config import CustomLoss, Section
from hyplib.custom_code import file_of, load_custom, with_line
from hyplib.errors import HyplibError
from hyplib.models.weight_hashes import tensor_hashes


def load_custom_loss(name: str, loss: CustomLoss) -> Callable[[dict[str, Tensor], Tensor | None], Tensor]:
    function = load_custom(loss.function)
    try:
        inspect.signature(function).bind("batch", "curvature", **loss.settings)
    except TypeError as error:
        raise HyplibError(f"{loss.function} must take (batch, curvature) and its settings: {error}.") from error

    def term(batch: dict[str, Tensor], curvature: Tensor | None) -> Tensor:
        try:
            return function(batch, curvature, **loss.settings).reshape(())
        except Exception as error:
            raise HyplibError(
                f"Your loss {name} failed with {with_line(error)} It must return a tensor of one number, "
                f"and its batch holds: {', '.join(batch)}."
            ) from error

    return term


def load_custom_lift(lift: Any) -> type[nn.Module]:
    kind = load_custom(lift)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise HyplibError("A lift of your own must be a class that inherits torch.nn.Module. Give the class itself.")
    try:
        inspect.signature(kind).bind("width")
        inspect.signature(kind.forward).bind("self", "features", "modality")
    except TypeError as error:
        raise HyplibError(f"A lift must take (features, modality), and be made from a width: {error}.") from None
    return kind


def code_of(own: Any, role: str) -> dict[str, str]:
    """Digests of all the code that `own` runs, by file. An object in memory has no file, and goes under its `role`."""
    if not callable(own):
        files = own_code(file_of(own))
        return {name if name.startswith("hyplib/") else f"{name} of {role}": files[name] for name in files}
    writer = _Writer(written := io.BytesIO())
    try:
        writer.dump(own)
    except Exception:  # it refers to something that cannot be compared, such as an open file
        return {role: ""}
    return {role: hashlib.sha256(written.getvalue()).hexdigest()[:16]} | package_code(writer.modules)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _module_name(value: Any) -> str:
    return value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""


def _is_own(value: Any) -> bool:
    name = _module_name(value)
    installed = name.split(".")[0] in ("hyplib", *sys.stdlib_module_names)
    installed = installed or is_library(getattr(sys.modules.get(name), "__file__", None) or "")
    return name == "__main__" or not installed  # under `python -m`, __main__ has a library's path


def _used_by(function: FunctionType) -> list[Any]:
    """The values that a function may read: its globals, its closure, and what it takes from modules."""
    names = [name for code in _nested(function.__code__) for name in code.co_names]
    used = [function.__globals__.get(name) for name in names]
    used += [cell.cell_contents for cell in function.__closure__ or ()]
    for code in _nested(function.__code__):
        for instruction in dis.get_instructions(code):
            if instruction.opname == "IMPORT_NAME":
                with suppress(ImportError, ValueError):
                    used.append(import_module(instruction.argval))
    opened = set()
    for value in used:  # grows as it goes
        if isinstance(value, ModuleType) and value not in opened:
            opened.add(value)
            if _is_own(value) or value.__name__.startswith("hyplib"):
                used += [vars(value).get(name) for name in names]
    return used


class _Writer(pickle.Pickler):
    """Writes the user's code by its contents, with the values that it refers to. Nothing ever reads this back."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.modules = set[str]()  # of the functions and classes that are written by name

    def reducer_override(self, value: Any) -> Any:
        contents: Any
        if isinstance(value, FunctionType | type):
            self.modules.add(_module_name(value))
        if isinstance(value, CodeType):
            contents = value.co_code, value.co_consts, value.co_names
        elif isinstance(value, FunctionType) and _is_own(value):
            contents = value.__code__, value.__defaults__, value.__kwdefaults__, _used_by(value)
        elif isinstance(value, type) and issubclass(value, Section):
            contents = [getattr(value.model_fields.get(key), "default", None) for key in inspect.get_annotations(value)]
        elif isinstance(value, type) and _is_own(value):
            contents = value.__bases__, {k: v for k, v in vars(value).items() if k[:2] != "__" or inspect.isfunction(v)}
        elif isinstance(value, staticmethod | classmethod | property):
            contents = value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, Tensor):
            contents = tuple(value.shape), tensor_hashes([value])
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
