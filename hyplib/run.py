"""A run is a folder. Ask it for a model or a score, and it trains or measures only what it does not hold yet."""

import json
import os
import platform
import subprocess
import sys
from contextlib import nullcontext
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from filelock import FileLock

from hyplib import __version__
from hyplib.config import RECIPE_NAMES, Benchmark, Cell, Config, Source
from hyplib.data.records import Record
from hyplib.data.scenes import write_scenes
from hyplib.data.sources import check_images, data_digest, image_paths, read_source, rooted
from hyplib.data.splits import shared_images
from hyplib.errors import HyplibError, unknown
from hyplib.evaluation.benchmark import evaluate, read_benchmark
from hyplib.evaluation.statistics import Result
from hyplib.evaluation.tasks import TASKS
from hyplib.files import FORMAT, atomic, digest, read_json, say, write_json
from hyplib.models.checkpoint import DESCRIPTION, load
from hyplib.models.model import Model, pick_device
from hyplib.parameters import explained
from hyplib.training.folder import TRAINING_CODE, claim, code_digest, file_digest, forced_since, refuse_other_settings
from hyplib.training.job import Job, train, training_rows
from hyplib.training.loop import make_accelerator
from hyplib.training.recipes import RECIPES

LIBRARIES = ("torch", "open_clip_torch", "transformers", "peft", "accelerate")


def default_folder(name: str) -> Path:
    # JupyterLab starts a kernel in notebooks/, and should find the same runs as the command line does.
    here = Path("..") if Path.cwd().name == "notebooks" else Path()
    return Path(os.environ.get("HYPLIB_RUNS") or here / "runs") / name


class Run:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.folder = Path(config.out).expanduser() if config.out else default_folder(config.name)
        self.device = pick_device(config.device)
        self._stale_before = forced_since() if config.force else None
        self._known: dict[Any, Any] = {}
        self._loaded: dict[str, tuple[Any, Model]] = {}

    def _once(self, key: Any, compute: Any) -> Any:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def lock(self, name: str) -> FileLock:
        (self.folder / ".locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / ".locks" / name)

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

    # Data

    @cached_property
    def root(self) -> Path:
        if self.config.data.root is not None:
            return Path(self.config.data.root).expanduser()
        scenes, folder = self.config.data.scenes, self.folder / "scenes"
        wanted = {**scenes.model_dump(), "code": code_digest("data/scenes.py")}
        with self.lock("scenes"):
            if not (folder / "scenes.json").is_file() or read_json(folder / "scenes.json") != wanted:
                write_scenes(folder, scenes.train, scenes.test)
                write_json(folder / "scenes.json", wanted)
        return folder

    def benchmark(self, name: str) -> Benchmark:
        if name not in self.config.benchmarks:
            raise unknown("benchmark", name, self.config.benchmarks)
        return rooted(self.config.benchmarks[name], self.root)

    def items(self, benchmark: str) -> list[Any]:
        """A benchmark's records, questions or guided sets."""
        return self._once(("items", benchmark), lambda: read_benchmark(self.benchmark(benchmark)))

    def training_source(self, recipe: str) -> Source:
        data = self.config.data
        return rooted((data.long_train if recipe == "hyfl" else None) or data.train, self.root)

    def validation(self, recipe: str) -> Benchmark | None:
        if (source := self.config.data.validation) is None:
            return None
        return Benchmark.model_validate(
            rooted(source, self.root).model_dump() | {"task": RECIPES[recipe].validation_task}
        )

    def _training_data(self, job: Job) -> tuple[list[Record], str]:
        source, skip = self.training_source(job.recipe), self.config.data.skip_unreadable

        def read() -> tuple[list[Record], str]:
            everything = self._once(source.model_dump_json(), lambda: read_source(source, need_images=not skip))
            records = training_rows(job.recipe, job.settings, everything, source.path)
            if not skip:
                check_images(image_paths(records), "Repair them, or set data.skip_unreadable to true.")
            return records, data_digest(records)

        return self._once((job.recipe, job.settings.rows, job.settings.sample_rows), read)

    def training_records(self, recipe: str, **settings: Any) -> list[Record]:
        return self._training_data(self.job(recipe, **settings))[0]

    # Models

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
            "data": digest([self._training_data(job)[1], inherited["data"]]),
            "code": digest([code_digest(*TRAINING_CODE), file_digest(*job.own_files()), inherited["code"]]),
        }

    def model_folder(self, job: Job) -> Path:
        """RECIPE for a recipe as the parameters have it, and cells/RECIPE-DIGEST for any variation."""
        if job == self.job(job.recipe):
            return self.folder / job.recipe
        return self.folder / "cells" / f"{job.recipe}-{digest(self._settings(job))[:10]}"

    def _launch(self, job: Job) -> None:
        """Train in several processes, which a notebook's own process cannot become."""
        parameters = self.folder / ".locks" / f"launch-{os.getpid()}.yaml"
        parameters.write_text(yaml.safe_dump(self.config.model_dump()), encoding="utf-8")
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            f"--nproc-per-node={self.config.trainer.processes}",
        ]
        variation = json.dumps({"seed": job.seed, "backbone": job.backbone, **job.settings.model_dump()})
        command = [
            "-m",
            "hyplib",
            "train",
            str(parameters),
            job.recipe,
            "--out",
            str(self.folder),
            "--variation",
            variation,
        ]
        force = {"HYPLIB_STARTED": str(self._stale_before)} if self._stale_before else {}
        if subprocess.run(
            [*launcher, *command, *["--force"] * bool(force)], env=os.environ | force, check=False
        ).returncode:
            raise HyplibError(f"Training {job.recipe} in several processes failed. Their own message stands above.")

    def train(self, job: Job) -> Path:
        """The folder of the job's finished model. Under a launcher every process calls this."""
        return self._once(("trained", repr(job)), lambda: self._train(job))

    def _train(self, job: Job) -> Path:
        parent, identity, folder = job.parent(self.config), self._identity(job), self.model_folder(job)
        start = self.train(parent) if parent else job.backbone
        accelerator = make_accelerator(self.device)
        launch = self.config.trainer.processes > 1 and accelerator.num_processes == 1 and job.settings.steps != 0
        # Two jobs of a cluster may want the same model. One trains it, and the other waits.
        with self.lock(folder.name) if accelerator.is_main_process else nullcontext():
            with accelerator.main_process_first():
                if accelerator.is_main_process:
                    claim(folder, identity, self._stale_before)
            if (folder / DESCRIPTION).is_file():
                say(f"Using the finished {folder.name}: its settings, data and training code are the same.")
                return folder
            if not launch:
                teacher = self._load(start) if parent else self.pretrained(job.backbone)
                records = self._training_data(job)[0]
                train(job, self._load(start), teacher, records, self.config, folder, self.validation(job.recipe))
                return folder
        self._launch(job)
        return folder

    def model(self, recipe: str, **settings: Any) -> Model:
        """The model of a recipe, with `settings` laid over its parameters. It is trained if need be."""
        return self._load(self.train(self.job(recipe, **settings)))

    def log(self, recipe: str, **settings: Any) -> list[dict[str, float]]:
        """That model's training log, a row a step, without loading its weights."""
        return read_json(self.train(self.job(recipe, **settings)) / DESCRIPTION)["history"].get("log", [])

    # Scores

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
            self._once(("digest", name), lambda: data_digest(items)),
            benchmark.calibration and data_digest(read_source(Source(path=benchmark.calibration))),
            code_digest("evaluation/*.py", "data/clauses.py", "data/english.py", *TRAINING_CODE),
        ]
        path = folder / "scores" / f"{name}-{digest(key)[:10]}.json"
        if not path.is_file():
            result = evaluate(
                self._kept("trained", folder, folder) if job else self.pretrained(backbone), benchmark, items
            )
            if job and TASKS[benchmark.task].reads != "guided" and benchmark.task != "text-retrieval":
                result.protocol["shared_with_training"] = self._shared(job, name)
            values = {metric: np.round(x, 6).tolist() for metric, x in result.values.items()}
            write_json(path, {"protocol": result.protocol, "values": values}, indent=None)
        stored = read_json(path)
        return Result({metric: np.array(x) for metric, x in stored["values"].items()}, stored["protocol"])

    def _shared(self, job: Job, name: str) -> int:
        records, data = self._training_data(job)
        shared = self._once(("shared", data, name), lambda: shared_images(records, self.items(name)))
        if shared:
            say(f"{len(shared)} images of {name} are also in {job.recipe}'s training data, such as {shared[0]}.")
        parent = job.parent(self.config)
        return max(len(shared), self._shared(parent, name) if parent else 0)
