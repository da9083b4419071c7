"""A run's data, each source read once."""

import json
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from hyplib.config import DRAWN_CHAINS, Benchmark, Config, Data, RecipeSettings, Source
from hyplib.data import portraits, scenes
from hyplib.data.readers import read_records
from hyplib.data.records import Record
from hyplib.data.sources import AnySource, check_images, data_digest, image_paths, missing, read_source, rooted
from hyplib.data.splits import shared_images
from hyplib.errors import advising, images_from, unknown
from hyplib.evaluation.benchmark import read_benchmark
from hyplib.evaluation.tasks import task_named
from hyplib.files import read_json, say, write_json, writing
from hyplib.runs.format1 import lasting, revision_mark
from hyplib.text.captions import is_speech
from hyplib.training.job import Job, chosen_rows, recipe_named, training_rows
from hyplib.training.recipes import RECIPES


def default_folder(name: str) -> Path:
    # JupyterLab starts a kernel in notebooks/, and should find the same runs as the command line does.
    here = Path("..") if Path.cwd().name == "notebooks" else Path()
    return Path(os.environ.get("HYPLIB_RUNS") or here / "runs") / name


class Rows(NamedTuple):
    records: list[Record]
    missing: list[str]  # the images whose rows were dropped
    with_missing: list[Record]  # format 1 kept those rows, so its digest and its half-trained models count them
    digest: str  # of `with_missing`
    # Of `records`, if any image is missing. None if all are: a finished model can still be used, but none trained.
    present_digest: str | None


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

    def _draw(self, name: str, wanted: dict[str, Any], draw: Callable[[Path], None]) -> Path:
        """The folder of generated pictures, in which the file `name` says what has been drawn."""
        record = self.folder / "scenes" / name
        if not record.is_file() or read_json(record) != wanted:
            with self.lock("scenes"), writing(record):
                if not record.is_file() or read_json(record) != wanted:  # unless another job has just drawn them
                    record.unlink(missing_ok=True)
                    draw(record.parent)
                    write_json(record, wanted)
        return record.parent

    @cached_property
    def root(self) -> Path:
        if (data := self.config.data).root is not None:
            return Path(data.root).expanduser()
        counts = data.scenes.train, data.scenes.test
        return self._draw("scenes.json", self._wanted_scenes(), lambda folder: scenes.write_scenes(folder, *counts))

    def _rooted(self, source: AnySource) -> AnySource:
        if self.config.data.root is None and source.path == DRAWN_CHAINS:  # drawn only once they are asked for
            self._draw("chains.json", {"revision": portraits.REVISION}, portraits.write_portraits)
        return rooted(source, self.root)

    def benchmark(self, name: str) -> Benchmark:
        if name not in (known := self.config.all_benchmarks):
            raise unknown("benchmark", name, known)
        return self._rooted(known[name])

    @property
    def lacks_chains(self) -> list[str]:
        """Why the hierarchy recipe cannot be trained and scored here, if it cannot."""
        if self.config.data.root is None:
            return []
        if "hierarchy" not in self.config.benchmarks:
            return ["there is no benchmark named hierarchy"]
        training = self.training_source("hierarchy", self.config.hierarchy.data)
        return missing(training) + missing(self.benchmark("hierarchy"))

    def items(self, benchmark: str) -> list[Any]:
        """A benchmark's records, questions or guided sets."""
        with advising(images_from(f"benchmarks.{benchmark}")):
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
        with advising(images_from("own_data")):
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
        data, kind = self.config.data, recipe_named(recipe, self.config)
        if kind.lone_chains and data.root is None and data.train == Data().train:
            own = own or Source(path=DRAWN_CHAINS, split="train")
        return self._rooted(own or getattr(data, kind.source) or data.train)

    def validation(self, recipe: str) -> Benchmark | None:
        if (source := self.config.data.validation) is None:
            return None
        return Benchmark(
            **rooted(source, self.root).model_dump(), task=recipe_named(recipe, self.config).validation_task
        )

    def selection(self, recipe: str, settings: RecipeSettings) -> Rows:
        source, skip = self.training_source(recipe, settings.data), self.config.data.skip_unreadable
        kind = recipe_named(recipe, self.config)

        def listed() -> tuple[list[Record], set[str]]:
            options = {"need_images": not skip, "training": True, "lone_chains": kind.lone_chains}
            return read_source(source, "records", lost=(lost := set[str]()), **options), lost

        def read() -> Rows:
            everything, lost = self.once((repr(source), kind.lone_chains), listed)
            absent = [record.image for record in everything if record.image in lost]
            present = [record for record in everything if record.image not in lost] if absent else everything
            if absent:
                say(f"{source.path}: {len(absent):,} of {len(everything):,} images are missing, and are left out.")
            records = training_rows(recipe, settings, present or everything, source.path, kind)
            whole = chosen_rows(kind.usable(everything), settings) if absent else records
            # Format 1 took a transcript for one sentence, so what it learned from one is not what is learned now.
            spoken = issubclass(kind, RECIPES["hyfl"]) and any(is_speech(x) for r in whole for x in r.long_captions)
            kept = "" if not absent else data_digest(records) if present else None
            return Rows(records, absent, whole, data_digest(whole) + " spoken" * spoken, kept)

        shared = kind.source if getattr(self.config.data, kind.source) else "train"
        own = f"{recipe}.data" if recipe in RECIPES else f"recipes.{recipe}.data"
        with advising(images_from(own if settings.data else f"data.{shared}")):
            return self.once((recipe, repr(source), settings.rows, settings.sample_rows), read)

    def rows(self, recipe: str, settings: RecipeSettings) -> tuple[list[Record], str]:
        """The rows that a recipe trains on, and their digest."""
        return (found := self.selection(recipe, settings)).records, found.digest

    def training_data(self, job: Job) -> tuple[list[Record], str]:
        """The job's rows, with their images checked, and their digest."""
        records, digest = self.rows(job.recipe, job.settings)
        if not self.config.data.skip_unreadable:
            advice = "To leave them out, set data.skip_unreadable to true."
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
