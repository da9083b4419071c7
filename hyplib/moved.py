"""Keeps the import paths of earlier releases working."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Old path -> new path, below `hyplib.`. A colon stands before the names that left their module, or were renamed.
MOVED = {
    **{name: f"runs.{name}" for name in ("pages", "report", "run", "runner", "studies", "tables")},
    **{f"data.{name}": f"text.{name}" for name in ("absence", "captions", "clauses", "english", "negation")},
    "data.check": "runs.check",
    "data.tables": "data.rows",
    "run_data": "runs.data",
    "training.folder": "runs.reuse",
    "training.launch": "runs.launch",
    **{f"config:{name}": f"config:{name}Settings" for name in ("Recipe", "HyFL", "HANCLIP", "Absence")},
    **{
        f"training.recipes:{name}": f"training.recipes.{name.lower()}:{name}" for name in ("HyFL", "HANCLIP", "Absence")
    },
    "config:RowRecipe": "config:Name",
    "config:TaskName": "config:Name",
    "data.absence:things absent_thing": "data.denials",
    "data.images:absolute is_image is_stray list_images": "data.listing",
    "data.rows:parquet_rows": "data.parquet",
    "data.tables:parquet_rows": "data.parquet",
    "data.negation:can_negate negative": "data.denials",
    "models.model:pick_device": "models.devices",
    "notebook:RESULTS parameters_digest": "runs.results",
    "report:forget": "runs.results",
    "run:LIBRARIES": "runs.record",
    "runner:NEEDS": "runs.format1",
    "studies:PROTOCOL_COLUMNS": "evaluation.comparison",
    "training.loop:make_accelerator": "training.processes",
    "training.folder:TRAINING_CODE code_digest file_digest": "runs.format1",
}


def _with_old_names(module: ModuleType, old_module: str) -> ModuleType:
    def find(name: str) -> Any:
        for old, new in MOVED.items():
            if old.startswith(f"{old_module}:") and name in old.partition(":")[2].split():
                return getattr(import_module(f"hyplib.{new.partition(':')[0]}"), new.partition(":")[2] or name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = find
    return module


class Importer(SourceFileLoader):
    """Gives a moved module under its old path, and gives any module of the table the names that it has lost."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not any(name == f"hyplib.{old.partition(':')[0]}" for old in MOVED):
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = cls(name, spec.origin or "")
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if (old := self.name.removeprefix("hyplib.")) in MOVED:
            sys.modules[self.name] = _with_old_names(import_module(f"hyplib.{MOVED[old]}"), old)
        else:
            super().exec_module(_with_old_names(module, old))
