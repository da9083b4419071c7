"""A run is a folder. Ask it for a model or a score, and it trains or measures only what it does not hold yet."""

import platform
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from hyplib import __version__
from hyplib.config import RECIPE_NAMES, Cell, Config
from hyplib.data.records import Record
from hyplib.errors import HyplibError, unknown
from hyplib.evaluation.benchmark import evaluate
from hyplib.evaluation.statistics import Result
from hyplib.evaluation.tasks import TASKS
from hyplib.files import FORMAT, atomic, digest, read_json, say, write_json
from hyplib.models.checkpoint import DESCRIPTION, load
from hyplib.models.model import Model, pick_device
from hyplib.parameters import explained
from hyplib.run_data import RunData
from hyplib.training.folder import TRAINING_CODE, claim, code_digest, file_digest, forced_since, refuse_other_settings
from hyplib.training.job import Job, train
from hyplib.training.launch import launch
from hyplib.training.loop import make_accelerator
from hyplib.training.recipes import RECIPES

LIBRARIES = ("torch", "open_clip_torch", "transformers", "peft", "accelerate")


class Run(RunData):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.device = pick_device(config.device)
        self._stale_before = forced_since() if config.force else None
        self._loaded: dict[str, tuple[Any, Model]] = {}

    def record(self, recipes: tuple[str, ...] = RECIPE_NAMES) -> None:
        """Write down the resolved parameters and the machine, unless the folder's `recipes` had other settings."""
        for name in recipes:
            if not self.config.force and (self.folder / name).is_dir():
                refuse_other_settings(self.folder / name, self._settings(self.job(name)))
        with atomic(self.folder / "params.yaml") as partial:
            resolved = yaml.safe_dump(self.config.model_dump(exclude={"out", "force"}), sort_keys=False)
            partial.write_text(f"# hyplib parameters, format {FORMAT}\n{resolved}", encoding="utf-8")
        processor = f"{platform.machine()} processor, {torch.get_num_threads()} threads"
        environment = {
            "device": torch.cuda.get_device_name(self.device)
            if self.device.type == "cuda"
            else f"{self.device.type} ({processor})",
            "system": platform.system(),
            "versions": {"hyplib": __version__, "python": platform.python_version()}
            | {name: version(name) for name in LIBRARIES},
        }
        write_json(self.folder / "environment.json", environment)

    def training_records(self, recipe: str, **settings: Any) -> list[Record]:
        return self.training_data(self.job(recipe, **settings))[0]

    def job(self, recipe: str, seed: int | None = None, backbone: str | None = None, **settings: Any) -> Job:
        if recipe not in RECIPE_NAMES:
            raise unknown("recipe", recipe, RECIPE_NAMES)
        with explained(recipe):
            section = self.config.recipe(recipe, settings)
        return Job(recipe, section, self.config.seed if seed is None else seed, backbone or self.config.backbone)

    def _load(self, name: str | Path) -> Model:
        model = load(name, self.config.device)
        if layers := self.config.trainer.shared_layers:
            model.share_states(layers)
        return model

    def _kept(self, slot: str, key: Any, name: str | Path) -> Model:
        """Keeps one model in each slot, so that a grid of any size holds two at a time."""
        if self._loaded.get(slot, (None,))[0] != key:
            self._loaded.pop(slot, None)
            self._loaded[slot] = key, self._load(name)
        return self._loaded[slot][1]

    def pretrained(self, backbone: str | None = None) -> Model:
        name = backbone or self.config.backbone
        return self._kept("pretrained", name, name)

    def _backbone_identity(self, name: str) -> str:
        def identify() -> str:
            model = self.pretrained(name)
            # A local file is known by its weights, for its path changes from machine to machine.
            return name if model.backbone.downloadable and not model.history else f"weights {model.fingerprint()}"

        return self._once(("backbone", name), identify)

    def _settings(self, job: Job) -> dict[str, Any]:
        settings = job.settings.model_dump(exclude={"micro_batch_size"})  # which only bounds memory
        if parent := job.parent(self.config):
            settings |= {f"{parent.recipe}.{key}": value for key, value in self._settings(parent).items()}
        return {"recipe": job.recipe, "backbone": self._backbone_identity(job.backbone), "seed": job.seed, **settings}

    def _identity(self, job: Job) -> dict[str, Any]:
        parent = job.parent(self.config)
        inherited = self._identity(parent) if parent else {"data": "", "code": ""}
        if absent := [path for path in job.own_files() if not path.is_file()]:
            raise HyplibError(f"{absent[0]} is missing. Its path starts at the folder that you run from.")
        return {
            "settings": self._settings(job),
            "data": digest([self.training_data(job)[1], inherited["data"]]),
            "code": digest([code_digest(*TRAINING_CODE), file_digest(*job.own_files()), inherited["code"]]),
        }

    def model_folder(self, job: Job) -> Path:
        """RECIPE for a recipe as the parameters have it, and cells/RECIPE-DIGEST for any variation."""
        if job == self.job(job.recipe):
            return self.folder / job.recipe
        return self.folder / "cells" / f"{job.recipe}-{digest(self._settings(job))[:10]}"

    def train(self, job: Job) -> Path:
        """The folder of the job's finished model. Under a launcher every process calls this."""
        return self._once(("trained", repr(job)), lambda: self._train(job))

    def _train(self, job: Job) -> Path:
        parent, identity, folder = job.parent(self.config), self._identity(job), self.model_folder(job)
        start = self.train(parent) if parent else job.backbone
        accelerator = make_accelerator(self.device)
        elsewhere = self.config.trainer.processes > 1 and accelerator.num_processes == 1 and job.settings.steps != 0
        # Two jobs of a cluster may want the same model. One trains it, and the other waits.
        with self.lock(folder.name) if accelerator.is_main_process else nullcontext():
            with accelerator.main_process_first():
                if accelerator.is_main_process:
                    claim(folder, identity, self._stale_before)
            if (folder / DESCRIPTION).is_file():
                say(f"Using the finished {folder.name}: its settings, data and training code are the same.")
                return folder
            if not elsewhere:
                teacher = self._load(start) if parent else self.pretrained(job.backbone)
                recipe = RECIPES[job.recipe](job.settings, self.training_data(job)[0])
                recipe.earlier = self.training_data(parent)[0] if parent else ()
                train(job, self._load(start), teacher, recipe, self.config, folder, self.validation(job.recipe))
                return folder
        launch(job, self.config, self.folder, self._stale_before)
        return folder

    def model(self, recipe: str, **settings: Any) -> Model:
        """The model of a recipe, with `settings` laid over its parameters. It is trained if need be."""
        return self._load(self.train(self.job(recipe, **settings)))

    def log(self, recipe: str, **settings: Any) -> list[dict[str, float]]:
        """That model's training log, a row a step, without loading its weights."""
        return read_json(self.train(self.job(recipe, **settings)) / DESCRIPTION)["history"].get("log", [])

    def score(self, cell: Cell, seed: int, name: str) -> Result:
        """One row's result on one benchmark. It is stored with the model, and goes when the model does."""
        changes = {key: value for key, value in (("scorer", cell.scorer), ("overflow", cell.overflow)) if value}
        benchmark, items = self.benchmark(name).model_copy(update=changes), self.items(name)
        backbone = cell.backbone or self.config.backbone
        job = None if cell.recipe == "pretrained" else self.job(str(cell.recipe), seed, backbone, **cell.settings)
        folder = (
            self.train(job)
            if job
            else self.folder / "cells" / f"pretrained-{digest(self._backbone_identity(backbone))[:10]}"
        )
        key = [
            self.config.benchmarks[name].model_dump(exclude={"show"}) | changes,
            self.benchmark_digest(name),
            code_digest("evaluation/*.py", "data/clauses.py", "data/english.py", *TRAINING_CODE),
        ]
        path = folder / "scores" / f"{name}-{digest(key)[:10]}.json"
        if not path.is_file():
            result = evaluate(
                self._kept("trained", folder, folder) if job else self.pretrained(backbone), benchmark, items
            )
            if job and TASKS[benchmark.task].reads != "guided" and benchmark.task != "text-retrieval":
                result.protocol["shared_with_training"] = self.shared_with_training(job, name)
            values = {metric: np.round(x, 6).tolist() for metric, x in result.values.items()}
            write_json(path, {"protocol": result.protocol, "values": values}, indent=None)
        stored = read_json(path)
        return Result({metric: np.array(x) for metric, x in stored["values"].items()}, stored["protocol"])
