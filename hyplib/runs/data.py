"""A run's data: each source is read once, and is identified by hashes of its rows and images."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

from hyplib.code_hashes import package_code
from hyplib.config import Benchmark, Config, Data, DataSource, RecipeSettings
from hyplib.custom_code import custom_code_hashes
from hyplib.data import portraits, scenes
from hyplib.data.hashes import hash_files
from hyplib.data.images import image_paths
from hyplib.data.paths import absolute
from hyplib.data.portraits import DRAWN_CHAINS
from hyplib.data.readers import ignored_data_hint, missing_path_messages, read_records, read_source
from hyplib.data.records import GuidedSet, Record, say_placeholders
from hyplib.data.sides import limit_rows
from hyplib.data.trees import read_tree
from hyplib.errors import HyplibError, unknown
from hyplib.evaluation.benchmark import read_benchmark, read_items
from hyplib.evaluation.catalogue import TASKS
from hyplib.files import json_hash, read_json, say, write_json, writing
from hyplib.models.checkpoint import RESUME
from hyplib.parameters import all_benchmarks
from hyplib.store import format1
from hyplib.store.folder import RunFolder, run_folder
from hyplib.store.jobs import recipe_named
from hyplib.store.models import KEEP_OR_FORCE
from hyplib.text.captions import is_placeholder
from hyplib.training.recipes import Contrastive


def _without_placeholders(record: Record) -> Record:
    if not any(map(is_placeholder, record.captions + record.long_captions)):
        return record
    captions = tuple(filterfalse(is_placeholder, record.captions))
    long_captions = tuple(filterfalse(is_placeholder, record.long_captions))
    return replace(record, captions=captions, long_captions=long_captions)


def _supervision(record: Record) -> object:
    """A row's texts or, if it has none, its object labels."""
    texts = record.captions, record.long_captions, record.chains
    return texts if any(texts) else record.objects


def training_rows(
    name: str, recipe_class: type[Contrastive], settings: RecipeSettings, records: list[Record], path: str
) -> list[Record]:
    """The records that a recipe trains on. Data with nothing to contrast is refused."""
    rows = recipe_class.usable(list(map(_without_placeholders, records)))
    if len(rows) < 2:
        cause = f"{name} needs at least two images with {recipe_class.needs}, and {path} has {len(rows)}."
        raise HyplibError(cause if rows else f"{cause} {ignored_data_hint(path)}".strip())
    left_out = len(records) - len({(row.image, row.row) for row in rows})
    if left_out > 0:
        say(f"{name} leaves out {left_out} of {len(records)} images: it needs {recipe_class.needs}.")
    rows = limit_rows(rows, settings)
    first = rows[0]
    one_group = all(row.image and (row.known_group or row.image) == (first.known_group or first.image) for row in rows)
    if one_group or all(_supervision(row) == _supervision(first) for row in rows):
        raise HyplibError(f"{name} has nothing to contrast. Give it two or more rows, of other groups and captions.")
    say_placeholders(rows, path)
    return rows


def data_hashes(items: Sequence[Any], read_images: bool = True) -> dict[str, str]:
    """One hash of the images' bytes, and one of everything else. Neither depends on where the files lie."""
    file_hashes = hash_files(image_paths(items)) if read_images else {}
    images = hashlib.sha256()
    rows = hashlib.sha256()
    for item in items:
        if isinstance(item, GuidedSet):
            images.update("".join(file_hashes[path] for path in item.gallery).encode())
            rows.update(item.name.encode())
        for row in item.queries if isinstance(item, GuidedSet) else [item]:
            images.update(f"{file_hashes.get(row.image)} ".encode())
            names = [field.name for field in fields(row) if field.name not in ("image", "row")]
            # Empty fields are left out, so that a field which a later release adds changes no hash.
            values = {name: getattr(row, name) for name in names if getattr(row, name) not in (None, ())}
            rows.update(ascii(values).encode())
    return {"photos": images.hexdigest()[:16], "rows": rows.hexdigest()[:16]}


class SourceRows(NamedTuple):
    records: list[Record]
    missing_images: set[str]


class Validation(NamedTuple):
    benchmark: Benchmark
    items: list[Any]
    hash: str


class RunData:
    """Reads what a run's parameters name.

    A *request* is a JSON text that names some data: a recipe's rows, a benchmark, or notebook 07's manifest.
    results.json stores requests with their hashes, to tell later whether that data has changed.
    """

    def __init__(self, config: Config, draws: bool = True) -> None:
        """Without `draws`, generated images are taken as they are found."""
        self.config = config
        self.draws = draws
        self.folder = RunFolder(run_folder(config))
        self.requests: set[str] = set()
        self._memo: dict[Any, Any] = {}

    def once(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    # Where the files are

    @cached_property
    def root(self) -> Path:
        root = self.config.data.root
        return self.folder.path / "scenes" if root is None else Path(root).expanduser()

    def _draw(self, name: str, draw: Callable[..., None], **counts: int) -> None:
        """Generate images, unless the file `name` says that the same code has drawn as many already."""
        marker = self.root / name
        wanted = {**counts, "code": json_hash(package_code([draw.__module__]))}

        def changed() -> set[str]:
            if not marker.is_file():
                return {"everything"}
            stored = read_json(marker)
            return {key for key in wanted if stored.get(key) != wanted[key]}

        if not changed():
            return
        if changed() == {"code"} and not (self.config.keep or self.config.force):
            for resume in self.folder.path.rglob(RESUME):  # on other images it could never resume
                raise HyplibError(f"{resume.parent} is half trained, on scenes that other code drew. {KEEP_OR_FORCE}")
        self.folder.subfolder("scenes")
        with self.folder.lock("scenes"), writing(marker):
            if changed() - ({"code"} if self.config.keep else set()):  # unless another job has just drawn them
                marker.unlink(missing_ok=True)
                draw(self.root, *counts.values())
            write_json(marker, wanted)

    def located(self, source: Any) -> Any:
        """A source with its paths starting at `data.root`. Generated images are drawn when they are first needed."""
        if self.config.data.root is None and self.draws:
            self.once("scenes", lambda: self._draw("scenes.json", scenes.write_scenes, **dict(self.config.data.scenes)))
            if source.path == DRAWN_CHAINS:
                self.once("chains", lambda: self._draw("chains.json", portraits.write_portraits))
        return source.under(self.root)

    def recorded(self, source: DataSource) -> dict[str, Any]:
        """A source for training.json: paths inside the run folder are relative to it, and all others are absolute."""
        values = source.under(absolute(self.root)).model_dump(exclude_none=True)
        run = absolute(self.folder.path)
        for key in source.paths():
            path = absolute(values[key])
            values[key] = (path.relative_to(run) if path.is_relative_to(run) else path).as_posix()
        return values

    # Data to score on

    def benchmark(self, name: str) -> Benchmark:
        benchmarks = all_benchmarks(self.config)
        if name not in benchmarks:
            raise unknown("benchmark", name, benchmarks)
        return self.located(benchmarks[name])

    def lacking(self, name: str) -> list[str]:
        """Why a benchmark cannot be scored here, if its files are missing."""
        if self.config.data.root is None or name not in self.config.benchmarks:
            return []
        return missing_path_messages(self.benchmark(name))

    @staticmethod
    def benchmark_request(name: str) -> str:
        return json.dumps(["benchmark", name])

    def items(self, name: str) -> list[Any]:
        self.requests.add(self.benchmark_request(name))
        read = read_benchmark if self.draws else read_items
        return self.once(("items", name), lambda: read(self.benchmark(name)))

    def own_records(self) -> list[Record]:
        self.requests.add(json.dumps(["own_data"]))
        return read_records(str(self.config.own_data.manifest), self.config.own_data.images)

    def validation(self, recipe: str) -> Validation | None:
        if (source := self.config.data.validation) is None:
            return None
        task = recipe_named(recipe, self.config).validation_task

        def read() -> Validation:
            benchmark = Benchmark(**dict(self.located(source)), task=task)
            items = read_benchmark(benchmark, "validation")
            return Validation(benchmark, items, json_hash([task, benchmark.protocol, data_hashes(items)]))

        return self.once(("validation", task), read)

    # Data to train on

    def training_source(self, recipe: str, recipes_data: DataSource | None) -> DataSource:
        """The recipe's own setting `data` if it has one, or else the run's source for that recipe."""
        if recipes_data:
            return recipes_data
        data = self.config.data
        recipe_class = recipe_named(recipe, self.config)
        if recipe_class.lone_chains and data.root is None and data.train == Data().train:
            return DataSource(path=DRAWN_CHAINS, split="train")
        return getattr(data, recipe_class.source) or data.train

    def source_rows(self, recipe: str, settings: RecipeSettings) -> SourceRows:
        """All training rows of the recipe's source, before the recipe chooses among them."""
        source = self.located(self.training_source(recipe, settings.data))
        lone_chains = recipe_named(recipe, self.config).lone_chains

        def read() -> SourceRows:
            lost: set[str] = set()
            need_images = not self.config.data.skip_unreadable
            records = read_source(source, "train", need_images=need_images, lone_chains=lone_chains, lost=lost)
            absent = {record.image for record in records if record.image in lost}
            if len(absent) == len(records):
                fix = "Correct the paths, or name their folder as the data's `images`."
                raise HyplibError(f"None of {recipe}'s images is there, such as {records[0].image}. {fix}")
            if absent:
                say(f"{source.path}: {len(absent):,} of {len(records):,} images are missing, and are left out.")
            return SourceRows(records, absent)

        return self.once((repr(source), lone_chains), read)

    @staticmethod
    def training_request(recipe: str, settings: RecipeSettings) -> str:
        return json.dumps(["training", recipe, settings.model_dump(include={"data", "rows", "sample_rows"})])

    def rows(self, recipe: str, settings: RecipeSettings) -> list[Record]:
        """The rows that the recipe trains on."""
        recipe_class = recipe_named(recipe, self.config)

        def choose() -> list[Record]:
            records, missing_images = self.source_rows(recipe, settings)
            present = [record for record in records if record.image not in missing_images]
            path = self.training_source(recipe, settings.data).under(self.root).path
            return training_rows(recipe, recipe_class, settings, present, path)

        request = self.training_request(recipe, settings)
        self.requests.add(request)
        return self.once((request, recipe_class), choose)

    def format1_rows(self, recipe: str, settings: RecipeSettings) -> format1.TrainingRows:
        records, missing_images = self.source_rows(recipe, settings)
        with_missing = None
        if missing_images:
            with_missing = limit_rows(recipe_named(recipe, self.config).usable(records), settings)
        return format1.TrainingRows(self.rows(recipe, settings), with_missing)

    # Hashes

    def hashes(self, request: str) -> dict[str, str]:
        match json.loads(request):
            case ["training", recipe, settings]:
                rows = self.rows(recipe, RecipeSettings(**settings))
                return self.once(("hashes", id(rows)), lambda: data_hashes(rows))
            case ["benchmark", name]:
                return self.once(request, lambda: self._benchmark_hashes(name))
            case _:
                return self.once(request, lambda: data_hashes(self.own_records()))

    def _benchmark_hashes(self, name: str) -> dict[str, str]:
        benchmark = self.benchmark(name)
        hashes = data_hashes(self.items(name), read_images=TASKS[benchmark.task].reads_images)
        for metric, code in benchmark.metrics.items():
            hashes[f"metric {metric}"] = json_hash(custom_code_hashes(code, metric))
        if benchmark.tree:
            hashes["tree"] = json_hash(read_tree(benchmark.tree).paths)
        not_in_key = {"show", "also", "metrics", *benchmark.paths()}
        return hashes | {"settings": json_hash(benchmark.model_dump(exclude=not_in_key))}
