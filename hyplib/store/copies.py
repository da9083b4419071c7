"""RUN/RECIPE: a copy of the model that was last asked for as that recipe, like open_clip's epoch_latest.pt.

The copy's training.json names the original under `copy_of`. Other files in the folder are the user's, and stay.
"""

import os
import shutil
from pathlib import Path

from hyplib.errors import HyplibError
from hyplib.files import atomic, read_json, write_json, writing
from hyplib.models.checkpoint import DESCRIPTION, TRAINED_ON, WEIGHTS
from hyplib.store.stored import RECORD, StoredModel, is_finished, weights_hash


def original_of(copy: Path) -> Path | None:
    """The folder in cells/ that holds what `copy` does. None if it is no copy, or if the original has been deleted."""
    copy_of = read_json(copy / RECORD).get("copy_of") if (copy / RECORD).is_file() else None
    if copy_of is None:
        return None
    original = copy.parent / "cells" / copy_of["folder"]
    if not is_finished(copy):
        return original if (original / RECORD).is_file() else None
    return original if is_finished(original) and weights_hash(original) == weights_hash(copy) else None


def is_only_here(copy: Path) -> bool:
    """Whether the folder holds a model that cells/ lacks: one of formats 1 and 2, or one whose original was deleted."""
    if not (copy / RECORD).is_file() or original_of(copy):
        return False
    copy_of = read_json(copy / RECORD).get("copy_of")
    return copy_of is None or (is_finished(copy) and weights_hash(copy) == copy_of["weights"])


def require_replaceable(copy: Path) -> None:
    """Refuse if the folder holds something that hyplib did not put there, and that a new copy could overwrite."""
    if (copy / RECORD).is_file():
        is_foreign = is_finished(copy) and not original_of(copy) and not is_only_here(copy)
    else:
        is_foreign = any(copy.glob("[!.]*"))
    if is_foreign:
        raise HyplibError(f"{copy} holds files that hyplib did not train. Move them, or choose another `out`.")


def write_copy(model: StoredModel, copy: Path) -> None:
    """Of a half-trained model only the record is copied. A kill leaves an unfinished copy, and never a mixed one."""
    copy_of = {"folder": model.folder.name, "weights": weights_hash(model.folder) if model.finished else None}
    with writing(copy / DESCRIPTION):
        (copy / DESCRIPTION).unlink(missing_ok=True)
        write_json(copy / RECORD, model.record.as_json() | {"copy_of": copy_of})
        if not model.finished:
            return
        (copy / WEIGHTS).unlink(missing_ok=True)
        try:
            os.link(model.folder / WEIGHTS, copy / WEIGHTS)
        except OSError:  # the file system has no hard links
            _copy_file(model.folder / WEIGHTS, copy / WEIGHTS)
        (copy / TRAINED_ON).unlink(missing_ok=True)
        if (model.folder / TRAINED_ON).is_file():
            _copy_file(model.folder / TRAINED_ON, copy / TRAINED_ON)
        if (copy / "tokenizer").is_dir():
            shutil.rmtree(copy / "tokenizer")
        if (model.folder / "tokenizer").is_dir():
            shutil.copytree(model.folder / "tokenizer", copy / "tokenizer", copy_function=shutil.copyfile)
        _copy_file(model.folder / DESCRIPTION, copy / DESCRIPTION)


def _copy_file(source: Path, target: Path) -> None:
    with atomic(target) as partial:
        shutil.copyfile(source, partial)
