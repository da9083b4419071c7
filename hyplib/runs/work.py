"""A run's models. Ask for one, and it is trained only if the run folder does not hold it yet."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from hyplib.config import RECIPE_NAMES, Benchmark, Config
from hyplib.data.hashes import all_image_hashes
from hyplib.data.images import check_images, image_paths
from hyplib.data.paths import absolute
from hyplib.data.readers import missing_path_messages
from hyplib.data.records import Record
from hyplib.errors import HyplibError
from hyplib.evaluation import benchmark as scoring
from hyplib.evaluation.catalogue import TASKS, task_named
from hyplib.evaluation.statistics import Result
from hyplib.files import FORMAT, as_json, checksum, read_json, say, verify
from hyplib.models import checkpoint, loading
from hyplib.models.devices import device_name, pick_device, uses_bf16
from hyplib.models.model import Model
from hyplib.parameters import plain_errors
from hyplib.runs.data import RunData
from hyplib.runs.launch import launch
from hyplib.runs.lesson import Lesson
from hyplib.runs.report import write_report
from hyplib.runs.results import Provenance
from hyplib.store import copies, format1
from hyplib.store.folder import ENVIRONMENT, PARAMS, REPORT, RESULTS, RunFolder, as_yaml, environment, run_folder
from hyplib.store.former_defaults import with_former_defaults
from hyplib.store.jobs import Job
from hyplib.store.keys import FirstStep, TrainingRecord, Wanted
from hyplib.store.models import Store
from hyplib.store.scores import stored_score
from hyplib.store.stored import StoredModel, weights_hash
from hyplib.training import loop
from hyplib.training.batches import SKIP_ADVICE, count_steps
from hyplib.training.first_step import first_step_terms, seeded
from hyplib.training.processes import barrier, make_accelerator
from hyplib.training.recipes import Contrastive


def _fitted_to_folder(config: Config, store: Store) -> Config:
    """`config`, changed where the folder's contents would otherwise change its meaning."""
    # RUN/RECIPE may be replaced while this run lasts, and its original cannot.
    backbone = Path(config.backbone).expanduser()
    if backbone.resolve().parent == store.folder.path.resolve() and (original := copies.original_of(backbone)):
        config = config.model_copy(update={"backbone": str(original)})
    # A default that has changed since an earlier release must not restart that release's job.
    latest = map(store.latest, [] if config.force else [*RECIPE_NAMES, *config.recipes])
    old_models = [model for model in latest if model and model.record.first_format < FORMAT]
    if config.keep or any(model.half_trained or model.record.kept for model in old_models):
        for model in old_models:
            config = with_former_defaults(config, model.record)
    return config


def _headline(result: Result, benchmark: Benchmark) -> dict[str, float]:
    return {name: result.metrics[name] for name in TASKS[benchmark.task].headline if name in result.values}


class Work:
    def __init__(self, config: Config) -> None:
        for benchmark in config.benchmarks.values():
            task_named(benchmark.task)
        self.folder = run_folder(config)
        self.files = RunFolder(self.folder)
        self.store = Store(self.files, config.force, config.keep)
        self.config = _fitted_to_folder(config, self.store)
        self.data = RunData(self.config)
        self.launched = int(os.environ.get("WORLD_SIZE", 1)) > 1  # then each process has its own GPU
        self.device = pick_device(config.device.partition(":")[0] if self.launched else config.device)
        self.bf16 = uses_bf16(config.trainer.precision, self.device)
        self.provenance = Provenance(settings={"seed": config.seed})
        self._in_memory: dict[str, tuple[str, Model]] = {}

    # What notebooks call

    def items(self, benchmark: str) -> list[Any]:
        """A benchmark's records, questions or guided sets."""
        return self.data.items(benchmark)

    def own_records(self) -> list[Record]:
        """The records of `own_data.manifest`."""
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
        return missing_path_messages(training) + missing_path_messages(self.data.benchmark("hierarchy"))

    def pretrained(self, backbone: str | None = None) -> Model:
        name = backbone or self.config.backbone
        return self._held("pretrained", name, name)

    def model(self, recipe: str, **settings: Any) -> Model:
        """The model of a recipe's parameters, changed by any further `settings`. It is trained if need be."""
        job = self.job(recipe, **settings)
        return self.load(job, self.train(job))

    def view(self, recipe: str, **settings: Any) -> Model:
        """As `model`, but read-only: to save memory, it shares its frozen weights with the run's other models."""
        job = self.job(recipe, **settings)
        return self.load(job, self.train(job), share_weights=True)

    def log(self, recipe: str, **settings: Any) -> list[dict[str, float]]:
        """The model's training log, a row for each step, without loading its weights."""
        job = self.job(recipe, **settings)
        return self.history(job, self.train(job)).get("log", [])

    def lesson(self, recipe: str, **settings: Any) -> Lesson:
        """A model that is ready for a recipe's first steps, to take by hand."""
        job = self.job(recipe)
        with plain_errors(recipe):
            return Lesson(self.recipe(job), self.pretrained(), job.seed, settings)

    # Training

    def job(self, recipe: str, **settings: Any) -> Job:
        return Job.of(self.config, recipe, **settings)

    def recipe(self, job: Job, twin: Model | None = None) -> Contrastive:
        """The job's recipe, with its rows. Whatever training would fail on is refused here, in seconds."""
        templates = getattr(job.settings, "templates", None)
        if templates and not Path(templates).is_file():
            raise HyplibError(f"{templates} is missing. Its path starts at the folder that you run from.")
        tracker = self.config.trainer.tracker
        if tracker and not find_spec(tracker):
            raise HyplibError(f"trainer.tracker is {tracker}, which is not installed. Run: pip install {tracker}")
        rows = self.data.rows(job.recipe, job.settings)
        parent = job.parents[0] if job.parents else None
        with seeded(job.seed):  # its constructor may make parameters
            recipe = job.recipe_class(
                job.settings,
                rows,
                name=job.recipe,
                skip_unreadable=self.config.data.skip_unreadable,
                missing_images=sorted(self.data.source_rows(job.recipe, job.settings).missing_images),
                parent_records=self.data.rows(parent.recipe, parent.settings) if parent else (),
                twin=twin,
            )
        job.custom_lift()  # loading custom code checks it
        recipe.custom_losses  # noqa: B018
        if not recipe.skip_unreadable:
            self.data.once(("readable", id(rows)), lambda: check_images(image_paths(rows), SKIP_ADVICE))
        if validation := self.data.validation(job.recipe):
            self.data.once(
                ("validation overlap", repr(job)),
                lambda: scoring.check_training_overlap(self.trained_on(job), validation.benchmark, validation.items),
            )
        return recipe

    def trained_on(self, job: Job) -> np.ndarray:
        """The hashes of the images and groups that the job's model and its ancestors train on, or keep in a bank."""
        hashes = [np.empty(0, np.uint64)]
        has_bank = any(ancestor.settings.lift == "hubness" and ancestor.settings.hub_weight for ancestor in job.lineage)
        for ancestor in job.lineage:
            if ancestor.settings.steps != 0 or has_bank:
                rows = self.data.rows(ancestor.recipe, ancestor.settings)
                hashes.append(self.data.once(("image hashes", id(rows)), partial(all_image_hashes, rows)))
        return np.concatenate(hashes)

    def check(self, job: Job) -> None:
        """Refuse now, before any file changes, what training the job or its parents would refuse."""
        for parent in job.parents:
            self.check(parent)
        recipe = self.recipe(job)
        if os.environ.get("RANK", "0") == "0":
            self.store.find(self._wanted(job, recipe, parents=None))

    def train(self, job: Job) -> Path:
        """As `find_or_train`. Unless the job is a variant, RUN/RECIPE then becomes a copy of its model."""
        copied = job.lineage if job.is_main else []
        for ancestor in copied:
            self.store.require_replaceable(ancestor.recipe)
        folders = self._find_or_train_lineage(job)
        if make_accelerator(self.device).is_main_process:
            replaced = [self.store.copy_to_latest(folder) for folder in folders[: len(copied)]]
            if any(replaced):
                self.record(replace=False)
        barrier()
        return folders[0]

    def find_or_train(self, job: Job) -> Path:
        """The folder of the job's finished model, in cells/. Under a launcher, every process calls this."""
        return self._find_or_train_lineage(job)[0]

    def _find_or_train_lineage(self, job: Job) -> list[Path]:
        """The folder of each job in `job.lineage`."""
        if job.parents:  # or a parent could train for hours before its child is refused
            self.check(job)
        lineages = [self._find_or_train_lineage(parent) for parent in job.parents]
        parents = [lineage[0] for lineage in lineages]
        recipe = self.recipe(job)
        is_main_process = make_accelerator(self.device).is_main_process
        with ExitStack() as locks:
            # The main process decides, since a network file system shows new files to the others late.
            decision = None
            if is_main_process:
                wanted = self._wanted(job, recipe, parents)
                stored = self.store.ready(wanted) or locks.enter_context(self._claim(job, wanted))
                decision = stored.folder, stored.finished
            folder, finished = barrier(decision)
            if not finished:
                model, recipe = self._student(job, parents)
                name = f"{absolute(self.folder).name}/{job.recipe if job.is_main else folder.name}"
                loop.train(model, recipe, folder, self.config.trainer, job.seed, self._validator(job, model), name)
        if is_main_process:
            self._note_use(job, stored, reused=finished)
        return [folder, *(lineages[0] if lineages else ())]

    def _wanted(self, job: Job, recipe: Contrastive, parents: list[Path] | None) -> Wanted:
        """Without `parents`, which may not be trained yet, their weights and the first step are left unknown."""
        data = dict(self.data.hashes(self.data.training_request(job.recipe, job.settings)))
        if templates := getattr(job.settings, "templates", None):
            data["templates"] = checksum(Path(templates))
        validation = self.data.validation(job.recipe)
        record = TrainingRecord(
            recipe=job.recipe,
            settings=job.named_settings(),
            backbone=self.backbone_hash(job.initial_weights),
            data=data,
            parents=None if parents is None else [weights_hash(parent) for parent in parents],
            code=job.code_hashes(),
            steps=count_steps(recipe),
            first_step=self._first_step(job, parents) if parents is not None and job.custom_code() else None,
            source=self.data.recorded(self.data.training_source(job.recipe, job.settings.data)),
            validation=validation.hash if validation else None,
            trainer=self.config.trainer.model_dump(),
            bf16=self.bf16,
            environment=self._environment(),
        )

        def rehash_format1(old: TrainingRecord) -> None:
            if old.backbone in (job.backbone, f"weights {self.backbone_hash(job.backbone, format1=True)}"):
                old.backbone = record.backbone
            if wanted.has_same_parameters(old):
                lineage = [self.data.format1_rows(ancestor.recipe, ancestor.settings) for ancestor in job.lineage]
                if format1.has_data(old.format1 or {}, lineage):
                    old.data = record.data
                    old.parents = record.parents

        wanted = Wanted(record, job.named_settings(defaults=True), rehash_format1)
        return wanted

    def backbone_hash(self, backbone: str, format1: bool = False) -> str:
        return self.data.once((backbone, format1), lambda: self.pretrained(backbone).fingerprint(format1))

    def _environment(self) -> dict[str, Any]:
        return self.data.once("environment", lambda: environment(device_name(self.device)))

    def _first_step(self, job: Job, parents: list[Path]) -> FirstStep:
        terms = first_step_terms(*self._student(job, parents), job.seed)
        # A custom loss decides only its own term. A custom recipe or lift decides them all.
        only_losses = len(job.custom_code()) == len(job.settings.losses)
        return {name: terms[name] for name in job.settings.losses} if only_losses else terms

    def _student(self, job: Job, parents: Sequence[Path]) -> tuple[Model, Contrastive]:
        """The model that training starts from, and its recipe."""
        lift = job.parents[0].custom_lift() if parents else None
        twin = None
        if len(parents) > 1:
            twin = self._load(parents[1], lift)
            twin.text.stretch(job.settings.stretch)
        start = parents[0] if parents else job.initial_weights
        # A custom recipe might edit frozen weights, so it gets its own.
        return self._load(start, lift, shared=job.recipe in RECIPE_NAMES), self.recipe(job, twin)

    @contextmanager
    def _claim(self, job: Job, wanted: Wanted) -> Iterator[StoredModel]:
        """The store's claim, and the run folder's files that change with it."""
        self.files.require_replaceable(PARAMS, ENVIRONMENT, RESULTS, REPORT)
        if self.config.trainer.processes > 1 and not self.launched and job.settings.steps != 0:
            self._in_memory.clear()  # the first process will need the GPU that they are on
            launch(job, self.folder, self.store.started)
        with self.store.claim(wanted) as stored:
            trains = not stored.finished
            self._write_params(replace=False)
            yield stored
            if trains:
                self.files.write(ENVIRONMENT, as_json(self._environment()))

    def _note_use(self, job: Job, stored: StoredModel, reused: bool) -> None:
        if not self.provenance.has_model(stored.folder):
            description = read_json(stored.folder / checkpoint.DESCRIPTION)
            verify(stored.folder / checkpoint.WEIGHTS, description, checkpoint.TRAIN_AGAIN)
            if reused:
                say(f"Using the finished {job.recipe} in {stored.folder}.")
            if reused and self.config.trainer.tracker not in (None, stored.record.trainer.get("tracker")):
                say(f"No step is taken, so {self.config.trainer.tracker} gets nothing. Pass --force to train again.")
        self.provenance.add_model(job.recipe, stored.folder)
        self.provenance.add_code(job.modules())
        self.provenance.settings |= self.job(job.recipe).named_settings()

    # Validation

    def _validator(self, job: Job, model: Model) -> Callable[[], dict[str, float]] | None:
        if (validation := self.data.validation(job.recipe)) is None:
            return None
        benchmark, items, _ = validation
        return lambda: _headline(scoring.evaluate(model, benchmark, items, self.bf16), benchmark)

    def history(self, job: Job, folder: Path) -> dict[str, Any]:
        """How the model in `folder` was trained. If that was without this run's validation data, it is scored now."""
        history = read_json(folder / checkpoint.DESCRIPTION)["history"]
        validation = self.data.validation(job.recipe)
        if validation is None:
            return history
        if history["log"] and StoredModel.read(folder, self.folder).record.validation == validation.hash:
            return history
        benchmark, items, data_hash = validation

        def measure() -> Result:
            return scoring.evaluate(self.held_model(job, folder), benchmark, items, self.bf16)

        key = [weights_hash(folder), data_hash, self.bf16]
        scores = _headline(stored_score(folder, "validation", key, measure, self.config.keep), benchmark)
        listing = ", ".join(f"{name} {value:.1f}" for name, value in scores.items())
        say(f"{folder.name} was not validated on this data as it trained, so only its last step is scored: {listing}.")
        log = [{name: x for name, x in row.items() if not name.startswith("validation_")} for row in history["log"]]
        log = log or [{"step": 0}]
        log[-1] |= {f"validation_{name}": value for name, value in scores.items()}
        return history | {"log": log}

    # Loading

    def load(self, job: Job, folder: Path, share_weights: bool = False) -> Model:
        model = self._load(folder, job.custom_lift(), share_weights)
        model.history = self.history(job, folder)
        return model

    def held_model(self, job: Job, folder: Path) -> Model:
        """The model in `folder`, for scoring. It stays in memory until another one is asked for."""
        return self._held("trained", f"{folder} {weights_hash(folder)}", folder, job.custom_lift())

    def _held(self, slot: str, identity: str, name: str | Path, lift: Any = None) -> Model:
        """Each slot holds one model, so that a grid of any size needs the memory of two."""
        if slot not in self._in_memory or self._in_memory[slot][0] != identity:
            self._in_memory.pop(slot, None)
            self._in_memory[slot] = identity, self._load(name, lift)
        return self._in_memory[slot][1]

    def _load(self, name: str | Path, lift: Any = None, shared: bool = True) -> Model:
        model = loading.load(name, str(self.device), lift, share_weights=shared)
        if layers := self.config.trainer.shared_layers:
            model.cache_hidden_states(layers)
        return model

    # params.yaml and the report

    def _write_params(self, replace: bool) -> None:
        if replace or not (self.folder / PARAMS).is_file():
            self.files.write(PARAMS, as_yaml(self.config))
        if not (self.folder / ENVIRONMENT).is_file():
            self.files.write(ENVIRONMENT, as_json(self._environment()))

    def record(self, replace: bool = True) -> None:
        """Write params.yaml, and mark the results that are out of date.

        A training passes `replace=False`: it leaves the parameters of a notebook, which the report describes.
        """
        self.files.require_replaceable(PARAMS, ENVIRONMENT, RESULTS, REPORT)
        has_results = (self.folder / RESULTS).is_file()
        self._write_params(replace or not has_results)
        if replace or has_results:
            write_report(self.folder, only_if_there=True)
