"""A run's stored models. Ask for one, and it is trained only if the folder does not hold it yet."""

import os
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from hyplib.config import RECIPE_NAMES, Cell, Config, RecipeSettings
from hyplib.data.sources import rooted
from hyplib.errors import HyplibError, advising, images_from, unknown
from hyplib.files import digest, read_json, say, verify, write_json
from hyplib.models.backbones import read_backbone
from hyplib.models.checkpoint import DESCRIPTION, WEIGHTS, load_with
from hyplib.models.devices import pick_device
from hyplib.models.model import Model
from hyplib.models.sharing import read_shared
from hyplib.parameters import explained
from hyplib.runs import reuse
from hyplib.runs.data import RunData
from hyplib.runs.format1 import file_digest, lasting, revision_mark
from hyplib.runs.launch import launch
from hyplib.runs.own_code import objects_digest
from hyplib.training.job import Job, recipe_named, train, unused_captions
from hyplib.training.loop import uses_bf16
from hyplib.training.own import load_own_lift, load_own_loss
from hyplib.training.processes import make_accelerator, meet

NOT_SETTINGS = ("data", "micro_batch_size")  # the data has a digest of its own, and the other only bounds memory


def check_job(run: Any, job: Job) -> None:
    """Refuse in seconds what training would fail on, and say what it will leave unused. `run` gives the data."""
    for loss in job.settings.losses.values():
        load_own_loss(loss)
    load_own_lift(job.settings.lift)
    if (tracker := run.config.trainer.tracker) and not find_spec(tracker):
        raise HyplibError(f"trainer.tracker is {tracker}, which is not installed. Run: pip install {tracker}")
    if unused := unused_captions(recipe_named(job.recipe, run.config)(job.settings, run.training_data(job)[0])):
        run.once((job.recipe, unused), lambda: say(f"{job.recipe} {unused}"))


class StoredModels:
    """RECIPE/ holds a recipe's main model, which params.yaml describes, and cells/ holds every variation."""

    def __init__(self, data: RunData, interactive: bool = False, on_change: Callable[[], None] = lambda: None) -> None:
        self.data, self.config, self.folder = data, data.config, data.folder
        self.used: dict[Path, str] = {}  # the folders that were asked for, each with its recipe
        self.on_change, self.interactive = on_change, interactive
        self._started = time.time()
        self._loaded: dict[str, tuple[Any, Model]] = {}
        self._own_lifts: dict[str | Path, Any] = {}  # the classes that loading these folders needs

    @property
    def device(self) -> torch.device:
        launched = int(os.environ.get("WORLD_SIZE", 1)) > 1  # then each process has its own GPU, whichever is named
        return pick_device(self.config.device.partition(":")[0] if launched else self.config.device)

    def job(self, recipe: str, seed: int | None = None, backbone: str | None = None, **settings: Any) -> Job:
        kind = recipe_named(recipe, self.config)
        section = dict(self.config.recipes.get(recipe) or getattr(self.config, recipe))
        definition = section.pop("definition", None)
        with explained(recipe):
            chosen = kind.Settings.model_validate(section | settings)
        if chosen.start_from not in (None, *RECIPE_NAMES):
            raise unknown("start_from", str(chosen.start_from), RECIPE_NAMES)
        seed = self.config.seed if seed is None else seed
        return Job(recipe, chosen, seed, backbone or self.config.backbone, definition)

    def cell_job(self, cell: Cell, seed: int) -> Job | None:
        return None if cell.recipe == "pretrained" else self.job(str(cell.recipe), seed, cell.backbone, **cell.settings)

    def load(self, name: str | Path, shared: bool = True) -> Model:
        """A `shared` model has the very tensors of the run's others, so only what `adapt` unfreezes may change."""
        model = load_with(read_shared if shared else read_backbone, name, str(self.device), self._own_lifts.get(name))
        if layers := self.config.trainer.shared_layers:
            model.share_states(layers)
        return model

    def kept(self, slot: str, name: str | Path) -> Model:
        """Keeps one model in each slot, so that a grid of any size holds two at a time."""
        if self._loaded.get(slot, (None,))[0] != name:
            self._loaded.pop(slot, None)
            self._loaded[slot] = name, self.load(name)
        return self._loaded[slot][1]

    def pretrained(self, backbone: str | None = None) -> Model:
        return self.kept("pretrained", backbone or self.config.backbone)

    def backbone_identity(self, name: str) -> str:
        def identify() -> str:
            if any(stored["settings"]["backbone"] == name for stored in self.held().values()):
                return name
            model = self.pretrained(name)
            # A local file is known by its weights, for its path changes from machine to machine.
            return name if model.backbone.downloadable and not model.history else f"weights {model.fingerprint()}"

        return self.data.once(("backbone", name), identify)

    def settings_of(self, job: Job, config: Config | None = None) -> dict[str, Any]:
        settings = lasting(job.settings, *NOT_SETTINGS)
        if parent := job.parent(config or self.config):
            settings |= {f"{parent.recipe}.{key}": value for key, value in self.settings_of(parent, config).items()}
        return {"recipe": job.recipe, "backbone": self.backbone_identity(job.backbone), "seed": job.seed, **settings}

    def _code(self, job: Job, again: bool = False) -> str:
        if absent := [path for path in job.own_files() if not path.is_file()]:
            raise HyplibError(f"{absent[0]} is missing. Its path starts at the folder that you run from.")
        own = file_digest(*job.own_files())
        if objects := list(filter(callable, job.own_code())):
            own += self.data.once((repr(job) if again else None, *map(id, objects)), lambda: objects_digest(objects))
        revision = revision_mark("recipe", recipe_named(job.recipe, self.config).revision)
        return digest([revision, own, "".join(map(self._code, job.parents(self.config)))])

    def identity(self, job: Job) -> dict[str, Any]:
        parent, source = job.parent(self.config), self.data.training_source(job.recipe, job.settings.data)
        rows = self.data.selection(job.recipe, job.settings)
        inherited = self.identity(parent) if parent else {"data": "", "present": ""}
        present: list[Any] = [rows.present_digest, inherited["present"]]
        return {
            "settings": self.settings_of(job),
            "code": self._code(job),
            "data": digest([rows.digest, inherited["data"]]),
            "present": None if None in present else "".join(present),
            "source": rooted(source, Path.cwd()).model_dump(exclude_none=True),
            "definition": lasting(job.definition),
            "precision": self.config.trainer.precision,
            "bf16": uses_bf16(self.config.trainer, self.device),
        }

    def held(self) -> dict[str, dict[str, Any]]:
        """What each main model in the folder, finished or not, was trained with."""
        folders = sorted(path.parent for path in self.folder.glob(f"*/{reuse.IDENTITY}"))
        found = {folder.name: reuse.stored_identity(folder) for folder in folders}
        return {name: stored for name, stored in found.items() if stored and stored["settings"]["recipe"] == name}

    def described(self) -> Config:
        """The configuration, but with each main model's settings as that was trained."""
        values = self.config.model_dump()
        for name, stored in self.held().items():
            own = {key: value for key, value in stored["settings"].items() if not reuse.is_shared(key)}
            if name in RECIPE_NAMES:
                values[name] = own | {key: values[name][key] for key in NOT_SETTINGS}
            else:
                values["recipes"][name] = own | {"definition": stored["definition"]}
        return Config.model_validate(values)

    def misfits(self) -> dict[str, HyplibError]:
        """The main models that no record could describe beside this configuration, each with the reason."""
        found, config = {}, self.described()
        for name, stored in self.held().items():
            link = RecipeSettings(**{key: stored["settings"][key] for key in ("start_from", "geometry")})
            try:
                settings = self.settings_of(Job(name, link, config.seed, config.backbone), config)
                reuse.refuse_other_settings(self.folder / name, settings, shared_only=True)
            except HyplibError as error:
                found[name] = error
        return found

    def refuse_settings(self, job: Job | None) -> None:
        if self.config.force:
            return
        if job and job == self.job(job.recipe):
            reuse.refuse_other_settings(self.folder / job.recipe, self.settings_of(job))
            self.refuse_settings(job.parent(self.config))
        for error in self.misfits().values():
            raise error

    def refuse(self, jobs: Iterable[Job], whole_run: bool = False) -> None:
        """Before any file changes, refuse what would contradict the folder. A `whole_run` will write the record."""
        if whole_run and not self.interactive:
            self.refuse_settings(None)
        for job in jobs:
            self.refuse(job.parents(self.config))
            stored = reuse.stored_identity(folder := self.model_folder(job))
            if folder.parent == self.folder:
                self.refuse_settings(job)
            if not self.config.force and stored and not (folder / DESCRIPTION).is_file():
                reuse.refuse_to_resume(folder, ["data"] if self.data.changed_scenes() - {"test"} else [])
                reuse.refuse_to_resume(folder, reuse.changes(folder, self.identity(job)))

    def model_folder(self, job: Job) -> Path:
        """RECIPE for a recipe as the parameters have it, and cells/RECIPE-DIGEST for any variation."""
        main, settings = self.job(job.recipe), self.settings_of(job)
        if job == main:
            try:
                if self.interactive:
                    self.refuse_settings(job)
                return self.folder / job.recipe
            except HyplibError as error:
                remark = str(error).replace(reuse.ADVICE, "It stays, and the new model goes into cells/.")
                self.data.once(job.recipe, lambda: say(remark))
        if job.settings.data != main.settings.data:
            settings["data"] = lasting(job.settings.data)
        return self.folder / "cells" / f"{job.recipe}-{digest(settings)[:10]}"

    def train(self, job: Job) -> Path:
        """The folder of the job's finished model. Under a launcher every process calls this."""
        return self.data.once(("trained", repr(job)), lambda: self._train(job))

    def _train(self, job: Job) -> Path:
        self.refuse([job])
        check_job(self.data, job)
        starts = [self.train(parent) for parent in job.parents(self.config)]
        folder, identity, accelerator = self.model_folder(job), self.identity(job), make_accelerator(self.device)
        self._own_lifts[folder] = load_own_lift(job.settings.lift) or next(map(self._own_lifts.get, starts), None)
        stale_before = reuse.forced_since(self._started) if self.config.force else None
        self.used[folder], alone = job.recipe, accelerator.num_processes == 1
        record = self.on_change if accelerator.is_main_process and folder.parent == self.folder else lambda: None
        elsewhere = self.config.trainer.processes > 1 and alone and job.settings.steps != 0
        reusable = alone and not self.config.force and (folder / DESCRIPTION).is_file()
        finished = reusable and not reuse.changes(folder, identity)
        # Two jobs of a cluster may want the same model. One trains it, and the other waits. Reading needs no lock.
        with self.data.lock(folder.name) if accelerator.is_main_process and not finished else nullcontext():
            claimed = self._claim(folder, identity, stale_before) if accelerator.is_main_process else None
            # The others take the main process's word, for a network file system shows them new files late.
            finished, keeps_missing = meet(accelerator, claimed)
            if finished:
                say(f"Using the finished {folder.name}: its settings, data and revision are the same.")
                return folder
            record()
            if not elsewhere:
                self._fit(job, folder, starts, keeps_missing)
            if not elsewhere and accelerator.is_main_process:
                # A loss that keeps a log of its own has changed while it ran, and is still the same loss.
                afterwards = {"code_afterwards": self._code(job, again=True)}
                write_json(folder / reuse.IDENTITY, read_json(folder / reuse.IDENTITY) | afterwards)
                shutil.rmtree(reuse.replaced(folder), ignore_errors=True)
        if elsewhere:
            self._loaded.clear()  # the first process will need the GPU that they are on
            launch(job, self.config, self.folder, stale_before)
        record()
        return folder

    @staticmethod
    def _claim(folder: Path, identity: dict[str, Any], stale_before: float | None) -> tuple[bool, bool]:
        """Whether the folder's model is finished, and whether it began in format 1, with its missing rows."""
        reuse.claim(folder, identity, stale_before)
        if finished := (folder / DESCRIPTION).is_file():
            verify(folder / WEIGHTS, read_json(folder / DESCRIPTION), "train again with --force")
        return finished, "present" not in read_json(folder / reuse.IDENTITY)

    def _fit(self, job: Job, folder: Path, starts: list[Path], keeps_missing: bool) -> None:
        rows = self.data.selection(job.recipe, job.settings)
        if rows.present_digest is None:
            fix = "Correct the paths, or name their folder as the data's `images`."
            raise HyplibError(f"None of {job.recipe}'s images is there, such as {rows.missing[0]}. {fix}")
        if keeps_missing:
            rows = rows._replace(records=rows.with_missing, missing=[])
        recipe = recipe_named(job.recipe, self.config)(job.settings, rows.records)
        recipe.earlier = self.data.training_data(parent)[0] if (parent := job.parent(self.config)) else ()
        teacher, *twin = [self.load(start) for start in starts] or [self.pretrained(job.backbone)]
        model = self.load(starts[0] if starts else job.backbone, shared=job.definition is None)
        with advising(images_from("data.validation")):
            validation = self.data.validation(job.recipe)
            train(job, model, teacher, recipe, self.config, folder, validation, next(iter(twin), None), rows.missing)

    def model(self, recipe: str, *, share_weights: bool = False, **settings: Any) -> Model:
        """The model of a recipe, with `settings` laid over its parameters. It is trained if need be."""
        return self.load(self.train(self.job(recipe, **settings)), share_weights)

    def log(self, recipe: str, **settings: Any) -> list[dict[str, float]]:
        """That model's training log, a row a step, without loading its weights."""
        return read_json(self.train(self.job(recipe, **settings)) / DESCRIPTION)["history"].get("log", [])
