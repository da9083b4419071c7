"""A run's data, each source read once."""

import json
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from hyplib.config import Benchmark, Config, RecipeSettings, Source
from hyplib.data import scenes
from hyplib.data.readers import read_records
from hyplib.data.records import Record
from hyplib.data.sources import check_images, data_digest, image_paths, read_source, rooted
from hyplib.data.splits import shared_images
from hyplib.errors import unknown
from hyplib.evaluation.benchmark import read_benchmark
from hyplib.evaluation.tasks import task_named
from hyplib.files import read_json, say, write_json, writing
from hyplib.runs.format1 import lasting, revision_mark
from hyplib.training.job import Job, recipe_named, training_rows


def default_folder(name: str) -> Path:
    # JupyterLab starts a kernel in notebooks/, and should find the same runs as the command line does.
    here = Path("..") if Path.cwd().name == "notebooks" else Path()
    return Path(os.environ.get("HYPLIB_RUNS") or here / "runs") / name


class RunData:
    def __init__(self, config: Config) -> None:
        for benchmark in config.benchmarks.values():
            task_named(benchmark.task)
        self.config = config
        self.folder = Path(config.out).expanduser() if config.out else default_folder(config.name)
        self.used: dict[str, str] = {}  # the digest of all that was asked for, by the key that `digest_of` takes
        self._known: dict[Any, Any] = {}

    def once(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def lock(self, name: str) -> FileLock:
        with writing(path := self.folder / ".locks" / name):
            path.touch()
        return FileLock(path)

    def changed_scenes(self) -> set[str]:
        """How the scenes in the folder differ from the wanted ones."""
        path = self.folder / "scenes" / "scenes.json"
        stored = read_json(path) if self.config.data.root is None and path.is_file() else self._wanted_scenes()
        return {key for key, value in self._wanted_scenes().items() if stored.get(key) != value}

    def _wanted_scenes(self) -> dict[str, Any]:
        return {**lasting(self.config.data.scenes), "code": revision_mark("scenes", scenes.REVISION)}

    @cached_property
    def root(self) -> Path:
        if self.config.data.root is not None:
            return Path(self.config.data.root).expanduser()
        record = self.folder / "scenes" / "scenes.json"
        if self.changed_scenes() or not record.is_file():
            with self.lock("scenes"), writing(record):
                if self.changed_scenes() or not record.is_file():  # unless another job has just drawn them
                    record.unlink(missing_ok=True)
                    scenes.write_scenes(record.parent, self.config.data.scenes.train, self.config.data.scenes.test)
                    write_json(record, self._wanted_scenes())
        return record.parent

    def benchmark(self, name: str) -> Benchmark:
        if name not in self.config.benchmarks:
            raise unknown("benchmark", name, self.config.benchmarks)
        return rooted(self.config.benchmarks[name], self.root)

    def items(self, benchmark: str) -> list[Any]:
        """A benchmark's records, questions or guided sets."""
        items = self.once(("items", benchmark), lambda: read_benchmark(self.benchmark(benchmark)))
        if (key := json.dumps(["benchmark", benchmark])) not in self.used:
            calibration = self.benchmark(benchmark).calibration
            self.used[key] = data_digest(items) + data_digest(
                read_source(Source(path=calibration)) if calibration else []
            )
        return items

    def benchmark_digest(self, name: str) -> str:
        return self.digest_of(json.dumps(["benchmark", name]))

    def own_records(self) -> list[Record]:
        """Those of `own_data.manifest`."""
        records = read_records(str(self.config.own_data.manifest), self.config.own_data.images)
        self.used['["own_data"]'] = data_digest(records)
        return records

    def digest_of(self, key: str) -> str:
        kind, *names = json.loads(key)
        if kind == "training":
            return self.rows(names[0], RecipeSettings(**names[1]))[1]
        self.items(*names) if kind == "benchmark" else self.own_records()
        return self.used[key]

    def training_source(self, recipe: str, own: Source | None = None) -> Source:
        data = self.config.data
        return rooted(own or getattr(data, recipe_named(recipe, self.config).source) or data.train, self.root)

    def validation(self, recipe: str) -> Benchmark | None:
        if (source := self.config.data.validation) is None:
            return None
        return Benchmark(
            **rooted(source, self.root).model_dump(), task=recipe_named(recipe, self.config).validation_task
        )

    def rows(self, recipe: str, settings: RecipeSettings) -> tuple[list[Record], str]:
        """The rows that a recipe trains on, and their digest."""
        source, skip = self.training_source(recipe, settings.data), self.config.data.skip_unreadable

        def read() -> tuple[list[Record], str]:
            everything = self.once(repr(source), lambda: read_source(source, need_images=not skip, training=True))
            records = training_rows(recipe, settings, everything, source.path, recipe_named(recipe, self.config))
            return records, data_digest(records)

        return self.once((recipe, repr(source), settings.rows, settings.sample_rows), read)

    def training_data(self, job: Job) -> tuple[list[Record], str]:
        """The job's rows, with their images checked, and their digest."""
        records, digest = self.rows(job.recipe, job.settings)
        if not self.config.data.skip_unreadable:
            advice = "Repair them, or set data.skip_unreadable to true."
            self.once(("readable", digest), lambda: check_images(image_paths(records), advice))
        choice = job.settings.model_dump(include={"data", "rows", "sample_rows"})
        self.used[json.dumps(["training", job.recipe, choice])] = digest
        return records, digest

    def shared_with_training(self, job: Job, name: str) -> int:
        """How many of a benchmark's images the job trains on."""
        records, data = self.training_data(job)
        shared = self.once(("shared", data, name), lambda: shared_images(records, self.items(name)))
        if shared:
            say(f"{len(shared)} images of {name} are also in {job.recipe}'s training data, such as {shared[0]}.")
        parent = job.parent(self.config)
        return max(len(shared), self.shared_with_training(parent, name) if parent else 0)
