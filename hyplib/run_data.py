"""A run's folder and its data, each source read and checked once."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from hyplib.config import Benchmark, Config, Source
from hyplib.data.records import Record
from hyplib.data.scenes import write_scenes
from hyplib.data.sources import check_images, data_digest, image_paths, read_source, rooted
from hyplib.data.splits import shared_images
from hyplib.errors import unknown
from hyplib.evaluation.benchmark import read_benchmark
from hyplib.files import read_json, say, write_json
from hyplib.training.folder import code_digest
from hyplib.training.job import Job, training_rows
from hyplib.training.recipes import RECIPES


def default_folder(name: str) -> Path:
    # JupyterLab starts a kernel in notebooks/, and should find the same runs as the command line does.
    here = Path("..") if Path.cwd().name == "notebooks" else Path()
    return Path(os.environ.get("HYPLIB_RUNS") or here / "runs") / name


class RunData:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.folder = Path(config.out).expanduser() if config.out else default_folder(config.name)
        self._known: dict[Any, Any] = {}

    def _once(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def lock(self, name: str) -> FileLock:
        (self.folder / ".locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / ".locks" / name)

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

    def training_data(self, job: Job) -> tuple[list[Record], str]:
        """The job's rows, and their digest."""
        source, skip = self.training_source(job.recipe), self.config.data.skip_unreadable

        def read() -> tuple[list[Record], str]:
            everything = self._once(source.model_dump_json(), lambda: read_source(source, need_images=not skip))
            records = training_rows(job.recipe, job.settings, everything, source.path)
            if not skip:
                check_images(image_paths(records), "Repair them, or set data.skip_unreadable to true.")
            return records, data_digest(records)

        return self._once((job.recipe, job.settings.rows, job.settings.sample_rows), read)

    def benchmark_digest(self, name: str) -> str:
        calibration = self.benchmark(name).calibration
        bank = read_source(Source(path=calibration)) if calibration else []
        return self._once(("digest", name), lambda: data_digest(self.items(name)) + data_digest(bank))

    def shared_with_training(self, job: Job, name: str) -> int:
        """How many of a benchmark's images the job trains on."""
        records, data = self.training_data(job)
        shared = self._once(("shared", data, name), lambda: shared_images(records, self.items(name)))
        if shared:
            say(f"{len(shared)} images of {name} are also in {job.recipe}'s training data, such as {shared[0]}.")
        parent = job.parent(self.config)
        return max(len(shared), self.shared_with_training(parent, name) if parent else 0)
