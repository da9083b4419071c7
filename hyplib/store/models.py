"""Finds a model in a run folder by its key, or gives it a folder to train in.

A model trains in cells/RECIPE-KEY and stays there. keys.py says what a key holds, and copies.py keeps RUN/RECIPE.
"""

import itertools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hyplib.config import Config
from hyplib.errors import HyplibError
from hyplib.files import json_hash, read_json, say, write_json, writing
from hyplib.models.checkpoint import DESCRIPTION, RESUME, read_resume
from hyplib.store import copies
from hyplib.store.folder import RunFolder, run_folder
from hyplib.store.keys import TrainingRecord, Wanted
from hyplib.store.stored import RECORD, StoredModel, is_finished

KEEP_OR_FORCE = "To go on with it, pass --keep; to start again, --force (in Python, keep=True or force=True)."


@contextmanager
def one_attempt(config: Config, command: Any) -> Iterator[None]:
    """Lets a forced command that is killed and started again, as a requeued job is, resume instead of starting over.

    `force` distrusts the models that are older than the command. So its first start time is kept until it ends well.
    """
    if not config.force or os.environ.get("HYPLIB_STARTED"):
        yield
        return
    marker = run_folder(config) / ".locks" / f"forced-{json_hash([config.plain(), command])}.json"
    if not marker.is_file():
        write_json(marker, {"started": time.time()})
    os.environ["HYPLIB_STARTED"] = str(read_json(marker)["started"])
    try:
        yield
        marker.unlink(missing_ok=True)
    finally:
        del os.environ["HYPLIB_STARTED"]


class Store:
    def __init__(self, folder: RunFolder, force: bool = False, keep: bool = False) -> None:
        self.folder = folder
        self.force = force
        self.keep = keep
        # `force` trains each model that is older than this again, once, however many notebooks ask for it.
        self.started = float(os.environ.get("HYPLIB_STARTED") or time.time())

    # Reading

    def models(self, recipe: str) -> list[StoredModel]:
        """A recipe's models, the latest first."""
        run = self.folder.path
        folders = [path.parent for path in run.glob(f"cells/{recipe}-*/{RECORD}")]
        models = []
        with suppress(FileNotFoundError):  # another job is moving it into cells/
            if copies.is_only_here(run / recipe):
                models.append(StoredModel.read(run / recipe, run))
        models += [StoredModel.read(folder, run) for folder in folders]
        return sorted((model for model in models if model.record.recipe == recipe), key=lambda x: -x.record.started)

    def latest(self, recipe: str) -> StoredModel | None:
        """The model that RUN/RECIPE stands for."""
        copy = self.folder.path / recipe
        with suppress(FileNotFoundError):  # another job is replacing it
            folder = copy if copies.is_only_here(copy) else copies.original_of(copy)
            if folder:
                return StoredModel.read(folder, self.folder.path)
        return None

    def require_replaceable(self, recipe: str) -> None:
        """Refuse if RUN/RECIPE holds something of the user's."""
        try:
            copies.require_replaceable(self.folder.path / recipe)
        except (HyplibError, FileNotFoundError):  # another job may be halfway through replacing it
            with self.folder.lock("store"):
                copies.require_replaceable(self.folder.path / recipe)

    def _candidates(self, wanted: Wanted) -> list[StoredModel]:
        models = self.models(wanted.record.recipe)
        for model in models:
            if model.record.format1 and not model.record.data:
                wanted.rehash_format1(model.record)
        return models

    def _is_usable(self, model: StoredModel) -> bool:
        if model.finished:
            return not self.force or model.record.started >= self.started
        if self.force and model.half_trained:
            try:
                read_resume(model.folder / RESUME)
            except HyplibError:
                return False
        return not (model.folder / DESCRIPTION).exists()  # or it was finished, and has lost its weights

    def _predecessor(self, wanted: Wanted) -> StoredModel | None:
        """The latest model that was asked for with the same parameters."""
        models = self._candidates(wanted)
        return next((model for model in models if model.has_weights and wanted.has_same_parameters(model.record)), None)

    def find(self, wanted: Wanted) -> StoredModel | None:
        """The wanted model, finished or not. With `keep`, one of other code will do."""
        usable = [model for model in self._candidates(wanted) if self._is_usable(model)]
        exact = [model for model in usable if not wanted.differences(model.record)]
        finished = [model for model in exact if model.finished]
        kept = [model for model in usable if self.keep and wanted.differences(model.record).keys() == {"code"}]
        for model in finished + exact + kept:
            if model.has_weights:
                return model
        self._refuse_to_restart(wanted)
        return exact[0] if exact else None

    def _refuse_to_restart(self, wanted: Wanted) -> None:
        """A long job must not start again, unasked, because something changed while it was stopped."""
        earlier = None if self.force else self._predecessor(wanted)
        if not earlier or not earlier.half_trained or not self._is_usable(earlier):
            return
        differences = wanted.differences(earlier.record)
        if differences.keys() == {"code"}:
            raise HyplibError(f"{earlier.folder} is half trained, and {differences['code']}. {KEEP_OR_FORCE}")
        is_other_data_set = "data" in differences and earlier.record.source not in (None, wanted.record.source)
        if differences and not is_other_data_set:
            fix = "Restore that, or start again with --force (in Python, force=True)."
            raise HyplibError(f"{earlier.folder} is half trained, and {' and '.join(differences.values())}. {fix}")

    def ready(self, wanted: Wanted) -> StoredModel | None:
        """The wanted model, if it is finished and nothing about it has to be written. That needs no lock."""
        model = self.find(wanted)
        is_ready = model and model.finished and model.folder.parent.name == "cells"
        return model if model and is_ready and not wanted.differences(model.record) else None

    # Writing

    @contextmanager
    def claim(self, wanted: Wanted) -> Iterator[StoredModel]:
        """The wanted model's folder, to train in unless it is finished. Other jobs that want the same model wait."""
        with self.folder.lock(wanted.record.key(with_code=False)):
            with self.folder.lock("store"):
                model = self.find(wanted) or self._new(wanted)
                if model.folder.parent.name != "cells":
                    self._move_into_cells(model)
                if change := wanted.differences(model.record).get("code"):
                    self._accept_code(model, wanted.record, change)
                if not model.finished:
                    self._start(model, wanted.record)
            yield model

    def _new(self, wanted: Wanted) -> StoredModel:
        if earlier := self._predecessor(wanted):
            reasons = list(wanted.differences(earlier.record).values()) or ["that was asked for"]
            say(f"{wanted.record.recipe} trains again, because {' and '.join(reasons)}. The earlier model is kept.")
        return StoredModel(self._free_folder(wanted.record), replace(wanted.record))

    def _free_folder(self, record: TrainingRecord) -> Path:
        """cells/RECIPE-KEY, or RECIPE-KEY-2 and so on where `force` or a first step tells models of one key apart."""
        suffixes = itertools.chain([""], (f"-{count}" for count in itertools.count(2)))
        folders = (self.folder.path / "cells" / f"{record.key()}{suffix}" for suffix in suffixes)
        return next(folder for folder in folders if not folder.exists())

    def _accept_code(self, model: StoredModel, wanted: TrainingRecord, change: str) -> None:
        say(f"Keeping {model.folder}, although {change}.")
        version = {"change": change, "finished": model.finished, "code": wanted.code, "first_step": wanted.first_step}
        model.record.kept = [*model.record.kept, version]
        model.record.settings = wanted.settings
        model.record.source = wanted.source
        model.save()

    def _start(self, model: StoredModel, wanted: TrainingRecord) -> None:
        """Record the job that is about to train the model, in place of any that was stopped."""
        record = model.record
        mixes_validations = model.half_trained and record.validation not in (None, wanted.validation)
        record.validation = "mixed" if mixes_validations else wanted.validation
        record.steps = wanted.steps
        record.trainer = wanted.trainer
        record.bf16 = wanted.bf16
        record.environment = wanted.environment
        record.started = time.time()
        model.save()

    def _move_into_cells(self, model: StoredModel) -> None:
        """Move a model that lies only in RUN/RECIPE, as in formats 1 and 2, and leave a copy in its place."""
        copy = model.folder
        model.folder = self._free_folder(model.record)
        with writing(model.folder):
            copy.rename(model.folder)
        model.save()
        copies.write_copy(model, copy)
        say(f"What was in {copy} is now in {model.folder}.")

    def copy_to_latest(self, folder: Path) -> bool:
        """Make RUN/RECIPE a copy of the finished model in `folder`, and return whether that changed it."""
        model = StoredModel.read(folder, self.folder.path)
        copy = self.folder.path / model.record.recipe
        with suppress(FileNotFoundError):  # another job is replacing it
            is_its_copy = is_finished(copy) and copies.original_of(copy) == folder
            if is_its_copy and StoredModel.read(copy, self.folder.path).record == model.record:
                return False
        with self.folder.lock("store"):
            copies.require_replaceable(copy)
            if copies.is_only_here(copy):
                self._move_into_cells(StoredModel.read(copy, self.folder.path))
            copies.write_copy(model, copy)
        return True
