"""A run's models and scores. Ask for one, and only what the folder does not hold yet is trained or measured."""

import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from hyplib.code_hashes import package_code
from hyplib.config import RECIPE_NAMES, Benchmark, Config, StudyRow
from hyplib.data.hashes import all_image_hashes
from hyplib.data.images import check_images, image_paths
from hyplib.data.paths import absolute
from hyplib.data.readers import missing
from hyplib.data.records import Record
from hyplib.errors import HyplibError
from hyplib.evaluation import benchmark as scoring
from hyplib.evaluation.catalogue import TASKS, task_named
from hyplib.evaluation.statistics import Result
from hyplib.files import as_json, checksum, json_hash, read_json, say, verify, write_json
from hyplib.models import checkpoint, loading
from hyplib.models.devices import device_name, pick_device, uses_bf16
from hyplib.models.model import Model
from hyplib.parameters import load_config
from hyplib.runs import format1
from hyplib.runs.data import RunData
from hyplib.runs.folder import (
    ENVIRONMENT,
    PARAMS,
    REPORT,
    RESULTS,
    RunFolder,
    as_yaml,
    describing,
    environment,
    run_folder,
)
from hyplib.runs.launch import launch
from hyplib.runs.lesson import Lesson
from hyplib.runs.report import write_report
from hyplib.runs.store import RECORD, Job, Store, Stored, Wanted, weights_digest
from hyplib.runs.studies import cell_job
from hyplib.training import loop
from hyplib.training.batches import SKIP
from hyplib.training.custom import code_of
from hyplib.training.processes import barrier, make_accelerator
from hyplib.training.recipes import Contrastive


class Work:
    def __init__(self, config: Config) -> None:
        for benchmark in config.benchmarks.values():
            task_named(benchmark.task)
        self.files = RunFolder(run_folder(config))
        self.folder, self.store = self.files.path, Store(self.files, config.force, config.keep)
        old = [main for main in self.store.mains() if "format1" in main.record and not config.force]
        if config.keep or any(main.half_trained or "kept" in main.record for main in old):
            for main in old:  # a changed default must not restart an old job
                config = format1.with_its_defaults(config, main.record["format1"])
        self.config, self.data = config, RunData(config)
        self.launched = int(os.environ.get("WORLD_SIZE", 1)) > 1  # then each has its own GPU, whichever is named
        self.device = pick_device(config.device.partition(":")[0] if self.launched else config.device)
        self.bf16 = uses_bf16(config.trainer.precision, self.device)
        self._loaded: dict[str, tuple[Any, Model]] = {}
        # What the results that are shown from now on rest on.
        self._used: dict[str, Any] = {"models": {}, "code": {}, "settings": {"seed": config.seed}}

    # Data

    def items(self, benchmark: str) -> list[Any]:
        """A benchmark's records, questions or guided sets."""
        return self.data.items(benchmark)

    def own_records(self) -> list[Record]:
        """Those of `own_data.manifest`."""
        return self.data.own_records()

    def training_records(self, recipe: str, **settings: Any) -> list[Record]:
        return self.data.rows(recipe, self.job(recipe, **settings).settings)

    @property
    def lacks_chains(self) -> list[str]:
        """Why the hierarchy recipe cannot be trained and scored here, if it cannot."""
        if self.config.data.root is None:
            return []
        if "hierarchy" not in self.config.benchmarks:
            return ["there is no benchmark named hierarchy"]
        training = self.data.located(self.data.training_source("hierarchy", self.config.hierarchy.data))
        return missing(training) + missing(self.data.benchmark("hierarchy"))

    # Models

    def job(self, recipe: str, **settings: Any) -> Job:
        return Job.of(self.config, recipe, **settings)

    def _fingerprint(self, backbone: str, format1: bool = False) -> str:
        return self.data.once((backbone, format1), lambda: self.pretrained(backbone).fingerprint(format1))

    def _wanted(self, job: Job, parents: list[Path] | None = None) -> Wanted:
        data = dict(self.data.digests(self.data.choice(job.recipe, job.settings)))
        if templates := getattr(job.settings, "templates", None):
            data["templates"] = checksum(Path(templates))
        # Code of the user's that cannot be compared counts as new in each run.
        unique = self.data.once(repr(job), lambda: (uuid.uuid4().hex, job))[0]
        record = {
            "recipe": job.recipe,
            "settings": job.named_settings(),
            "backbone": self._fingerprint(job.backbone),
            "data": data,
            "parents": None if parents is None else [weights_digest(parent) for parent in parents],
            "code": {name: found or unique for name, found in job.code().items()},
            # The rest is no part of the key.
            "source": self.data.recorded(self.data.training_source(job.recipe, job.settings.data)),
            "trainer": self.config.trainer.model_dump(),
            "bf16": self.bf16,
            "environment": self.data.once("environment", lambda: environment(device_name(self.device))),
        }

        def recognise(old: dict[str, Any]) -> None:
            if old["backbone"] in (job.backbone, f"weights {self._fingerprint(job.backbone, format1=True)}"):
                old["backbone"] = record["backbone"]
            comparable = old["recipe"] == job.recipe and not wanted.other_settings(old)
            if comparable and format1.has_data(old["format1"], job, self.data):
                old |= {"data": data, "parents": record["parents"]}

        wanted = Wanted(record, job.named_settings(defaults=True), job.is_main, recognise)
        return wanted

    def recipe(self, job: Job) -> Contrastive:
        """The job's recipe, with its rows. Whatever training would fail on is refused here, in seconds."""
        if (templates := getattr(job.settings, "templates", None)) and not Path(templates).is_file():
            raise HyplibError(f"{templates} is missing. Its path starts at the folder that you run from.")
        rows = self.data.rows(job.recipe, job.settings)
        recipe = job.kind(job.settings, rows)
        recipe.name, recipe.skip_unreadable = job.recipe, self.config.data.skip_unreadable
        recipe.missing = sorted(self.data.listed(job.recipe, job.settings)[1])
        job.own_lift()  # loading the user's code checks it
        recipe.custom_losses  # noqa: B018
        if (tracker := self.config.trainer.tracker) and not find_spec(tracker):
            raise HyplibError(f"trainer.tracker is {tracker}, which is not installed. Run: pip install {tracker}")
        if not recipe.skip_unreadable:
            self.data.once(("readable", id(rows)), lambda: check_images(image_paths(rows), SKIP))
        if validation := self.data.validation(job.recipe):
            scoring.count_trained(self.trained_on(job), validation, self._validation_items(validation))
        return recipe

    def check(self, job: Job) -> None:
        """Refuse now, before any file changes, what training the job or its parents would refuse."""
        for parent in job.parents:
            self.check(parent)
        self.recipe(job)
        if os.environ.get("RANK", "0") == "0":
            self.store.find(self._wanted(job))

    def train(self, job: Job) -> Path:
        """The folder of the job's finished model. Under a launcher every process calls this, and the first decides."""
        if job.parents:  # or a parent could train for hours before its child is refused
            self.check(job)
        parents = [self.train(parent) for parent in job.parents]
        recipe, main = self.recipe(job), make_accelerator(self.device).is_main_process
        wanted = self._wanted(job, parents) if main else None
        with ExitStack() as claim:
            stored = wanted and (self.store.ready(wanted) or claim.enter_context(self._claim(job, wanted)))
            # The others take the first one's word, for a network file system shows them new files late.
            folder, finished = barrier(stored and (stored.folder, stored.finished))
            if not finished:
                model = self._student(job, recipe, parents)
                name = f"{absolute(self.folder).name}/{job.recipe if job.is_main else folder.name}"
                loop.train(model, recipe, folder, self.config.trainer, job.seed, self._validator(job, model), name)
        folder = barrier(stored and stored.folder)  # it may have become the main one
        if wanted:
            self._note_use(job, wanted, folder, trained=not finished)
        return folder

    @contextmanager
    def _claim(self, job: Job, wanted: Wanted) -> Iterator[Stored]:
        """The store's claim, and the records that change with it."""
        self.files.require_own(PARAMS, ENVIRONMENT, RESULTS, REPORT)
        if self.config.trainer.processes > 1 and not self.launched and job.settings.steps != 0:
            self._loaded.clear()  # the first process will need the GPU that they are on
            launch(job, self.folder, self.store.started)
        with self.store.claim(wanted) as stored:
            trains = not stored.finished
            self._write_params(replace=False)
            yield stored
            if trains:
                # A loss that keeps a log of its own has changed while it ran, and is still the same loss.
                ran = dict(wanted.record["code"])
                for role, code in job.own_code().items():
                    if callable(code):
                        ran[role] = code_of(code, role)[role] or ran[role]
                stored.accept(ran)
                self.files.write(ENVIRONMENT, as_json(wanted.record["environment"]))
        if wanted.is_main:
            self.record(replace=False)

    def _student(self, job: Job, recipe: Contrastive, parents: list[Path]) -> Model:
        """The model that training starts from. The recipe is told of its past."""
        for parent in job.parents[:1]:
            recipe.earlier = self.data.rows(parent.recipe, parent.settings)
        lift = job.parents[0].own_lift() if parents else None
        for twin in parents[1:]:
            recipe.twin = self._load(twin, lift)
            recipe.twin.text.stretch(job.settings.stretch)
        return self._load(parents[0] if parents else job.backbone, lift, shared=job.recipe in RECIPE_NAMES)

    def _validation_items(self, benchmark: Benchmark) -> list[Any]:
        return self.data.once(repr(benchmark), lambda: scoring.read_benchmark(benchmark, "validation"))

    def _validator(self, job: Job, model: Model) -> Callable[[], dict[str, float]] | None:
        if (benchmark := self.data.validation(job.recipe)) is None:
            return None
        items, headline = self._validation_items(benchmark), TASKS[benchmark.task].headline

        def validate() -> dict[str, float]:
            metrics = scoring.evaluate(model, benchmark, items, self.bf16).metrics
            return {name: metrics[name] for name in headline if name in metrics}

        return validate

    def _note_use(self, job: Job, wanted: Wanted, folder: Path, trained: bool) -> None:
        place, weights = folder.relative_to(self.folder).as_posix(), weights_digest(folder)
        if self._used["models"].get(place) != (job.recipe, weights):
            description = read_json(folder / checkpoint.DESCRIPTION)
            verify(folder / checkpoint.WEIGHTS, description, checkpoint.TRAIN_AGAIN)
            if not trained:
                say(f"Using the finished {folder.name}.")
            elif wanted.is_main and place != job.recipe:
                say(f"The new {job.recipe} is in {folder}. --force (in Python, force=True) would make it the main one.")
        self._used["models"][place] = job.recipe, weights
        self._used["code"] |= {name: x for name, x in wanted.record["code"].items() if name.startswith("hyplib/")}
        self._used["settings"] |= self.job(job.recipe).named_settings()

    def _load(self, name: str | Path, lift: Any = None, shared: bool = True) -> Model:
        model = loading.load(name, str(self.device), lift, share_weights=shared)
        if layers := self.config.trainer.shared_layers:
            model.share_states(layers)
        return model

    def _kept(self, slot: str, identity: str, name: str | Path, lift: Any = None) -> Model:
        """Keeps one model in each slot, so that a grid of any size holds two at a time."""
        if self._loaded.get(slot, (None,))[0] != identity:
            self._loaded.pop(slot, None)
            self._loaded[slot] = identity, self._load(name, lift)
        return self._loaded[slot][1]

    def pretrained(self, backbone: str | None = None) -> Model:
        name = backbone or self.config.backbone
        return self._kept("pretrained", name, name)

    def load(self, job: Job, folder: Path, share_weights: bool = False) -> Model:
        return self._load(folder, job.own_lift(), share_weights)

    def model(self, recipe: str, **settings: Any) -> Model:
        """The model of a recipe, with `settings` laid over its parameters. It is trained if need be."""
        job = self.job(recipe, **settings)
        return self.load(job, self.train(job))

    def view(self, recipe: str, **settings: Any) -> Model:
        """As `model`, to use but not to edit. It shares the frozen weights with the run's others, to save memory."""
        job = self.job(recipe, **settings)
        return self.load(job, self.train(job), share_weights=True)

    def log(self, recipe: str, **settings: Any) -> list[dict[str, float]]:
        """That model's training log, a row a step, without loading its weights."""
        return self.history(self.job(recipe, **settings)).get("log", [])

    def history(self, job: Job) -> dict[str, Any]:
        return read_json(self.train(job) / checkpoint.DESCRIPTION)["history"]

    def lesson(self, recipe: str) -> Lesson:
        """A model that is ready for a recipe's first steps, to take by hand."""
        job = self.job(recipe)
        return Lesson(self.recipe(job), self.pretrained(), job.seed)

    def _write_params(self, replace: bool) -> None:
        with self.files.lock("params"):
            config = (
                self.config if replace or not (self.folder / PARAMS).is_file() else load_config(self.folder / PARAMS)
            )
            data = RunData(config.model_copy(update={"out": str(self.folder)}))
            models = [main.record for main in self.store.mains()]
            for model in models:  # a source is named only where the parameters would give another
                recipe = model["recipe"]
                if recipe in RECIPE_NAMES:
                    given = data.recorded(data.training_source(recipe, getattr(config, recipe).data))
                    model["source"] = None if model.get("source") == given else model.get("source")
            self.files.write(PARAMS, as_yaml(describing(data.config, models)))
            if not (self.folder / ENVIRONMENT).is_file():
                self.files.write(ENVIRONMENT, as_json(environment(device_name(self.device))))

    def record(self, replace: bool = True) -> None:
        """Write params.yaml, and mark the results that no longer hold.

        It gets this run's parameters or, unless they `replace` them, keeps its own. The main models' are laid over.
        """
        self.files.require_own(PARAMS, ENVIRONMENT, RESULTS, REPORT)
        self._write_params(replace)
        if (self.folder / RESULTS).is_file():
            write_report(self.folder, only_if_there=True)

    # Scores

    def score(self, cell: StudyRow, seed: int, name: str) -> Result:
        """One row's result on one benchmark. It is stored with the model, by the model's weights, the data and code."""
        job, backbone = cell_job(self.config, cell, seed), cell.backbone or self.config.backbone
        changes = cell.model_dump(include={"scorer", "overflow"}, exclude_none=True)
        benchmark, items = self.data.benchmark(name).model_copy(update=changes), self.items(name)
        weights, trained = self._fingerprint(backbone), None
        if job:  # before it trains, and also for a model of format 1, which does not remember its photos
            trained = scoring.count_trained(self.trained_on(job), benchmark, items)
        folder = self.train(job) if job else self.folder / "cells" / f"pretrained-{weights[:10]}"
        weights += weights_digest(folder) if job else ""
        code = package_code([scoring.__name__, loading.__name__])
        self._used["code"] |= code

        data = self.data.digests(json.dumps(["benchmark", name]))
        changes |= {"bf16": True} if self.bf16 else {}
        stem = f"{name}-{json_hash([weights, data, changes])[:10]}"
        path = folder / "scores" / f"{stem}-{json_hash(code)[:6]}.json"
        others = sorted(path.parent.glob(f"{stem}-*.json"), key=os.path.getmtime) if self.config.keep else []
        if not path.is_file() and not others:
            model = self._kept("trained", weights, folder, job.own_lift()) if job else self.pretrained(backbone)
            result = scoring.evaluate(model, benchmark, items, self.bf16)
            result.protocol["shared_with_training"] = result.protocol["shared_with_training"] or trained
            write_json(path, result.as_stored(), indent=None)
        stored = read_json(path if path.is_file() else others[-1])
        kept = not path.is_file() or (job and "kept" in read_json(folder / RECORD))
        return Result(Result.from_stored(stored).values, stored["protocol"] | ({"kept": True} if kept else {}))

    def trained_on(self, job: Job) -> np.ndarray:
        """What the job's model will remember of its rows, and of its parents'."""
        found = [np.empty(0, np.uint64)]
        for one in job.lineage:
            if one.settings.steps != 0:
                rows = self.data.rows(one.recipe, one.settings)
                found.append(self.data.once(("marks", id(rows)), partial(all_image_hashes, rows)))
        return np.concatenate(found)
