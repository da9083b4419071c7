"""A run's data, each source read once, and what identifies it."""

import hashlib
import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any

from hyplib.code_hashes import package_code
from hyplib.config import DRAWN_CHAINS, Benchmark, Config, Data, DataSource, RecipeSettings
from hyplib.custom_code import load_custom
from hyplib.data import portraits, scenes
from hyplib.data.hashes import hash_files
from hyplib.data.images import image_paths
from hyplib.data.paths import absolute
from hyplib.data.readers import missing, passed_over, read_records, read_source
from hyplib.data.records import GuidedSet, Record, say_placeholders
from hyplib.data.sides import chosen_rows
from hyplib.data.trees import read_tree
from hyplib.errors import HyplibError, unknown
from hyplib.evaluation.benchmark import read_benchmark, read_items
from hyplib.files import json_hash, read_json, say, write_json, writing
from hyplib.models.checkpoint import RESUME
from hyplib.runs.folder import RunFolder, run_folder
from hyplib.text.captions import is_placeholder
from hyplib.training.custom import code_of
from hyplib.training.recipes import RECIPES, Contrastive

KEEP_OR_FORCE = "To go on with it, pass --keep; to start again, --force (in Python, keep=True or force=True)."


def recipe_named(name: str, config: Config) -> type[Contrastive]:
    if name not in (*RECIPES, *config.recipes):
        raise unknown("recipe", name, [*RECIPES, *config.recipes])
    kind = RECIPES.get(name) or load_custom(config.recipes[name].definition)
    if not (isinstance(kind, type) and issubclass(kind, Contrastive)):
        raise HyplibError(f"The recipe {name} must be a class that inherits hyplib.training.recipes.Contrastive.")
    return kind


def _without_placeholders(record: Record) -> Record:
    if not any(map(is_placeholder, record.captions + record.long_captions)):
        return record
    short, long = (tuple(filterfalse(is_placeholder, texts)) for texts in (record.captions, record.long_captions))
    return replace(record, captions=short, long_captions=long)


def _said(record: Record) -> object:
    """What tells a row from the others: its texts, or else its labels."""
    texts = record.captions, record.long_captions, record.chains
    return texts if any(texts) else record.objects


def training_rows(
    name: str, kind: type[Contrastive], settings: RecipeSettings, records: list[Record], path: str
) -> list[Record]:
    rows = kind.usable(list(map(_without_placeholders, records)))
    if len(rows) < 2:
        cause = f"{name} needs at least two images with {kind.needs}, and {path} has {len(rows)}."
        raise HyplibError(cause if rows else f"{cause} {passed_over(path)}".strip())
    if (left_out := len(records) - len({(row.image, row.row) for row in rows})) > 0:
        say(f"{name} leaves out {left_out} of {len(records)} images: it needs {kind.needs}.")
    rows = chosen_rows(rows, settings)
    first = rows[0]
    one_group = all(row.image and (row.known_group or row.image) == (first.known_group or first.image) for row in rows)
    if one_group or all(_said(row) == _said(first) for row in rows):
        raise HyplibError(f"{name} has nothing to contrast. Give it two or more rows, of other groups and captions.")
    say_placeholders(rows, path)
    return rows


def data_digests(items: Sequence[Any], read_photos: bool = True) -> dict[str, str]:
    """One digest of the photos' bytes, and one of all else. Neither changes with the folder that they lie in."""
    hashes = hash_files(image_paths(items)) if read_photos else {}
    photos, rows = hashlib.sha256(), hashlib.sha256()
    for item in items:
        if isinstance(item, GuidedSet):
            photos.update("".join(hashes[path] for path in item.gallery).encode())
            rows.update(item.name.encode())
        for row in item.queries if isinstance(item, GuidedSet) else [item]:
            photos.update(f"{hashes.get(row.image)} ".encode())
            # Empty fields are left out, so that a field which a later release adds changes no digest.
            cells = {
                field.name: getattr(row, field.name) for field in fields(row) if field.name not in ("image", "row")
            }
            rows.update(ascii({name: cell for name, cell in cells.items() if cell not in (None, ())}).encode())
    return {"photos": photos.hexdigest()[:16], "rows": rows.hexdigest()[:16]}


class RunData:
    def __init__(self, config: Config, draws: bool = True) -> None:
        """Without `draws`, generated pictures are taken as they are found."""
        self.config, self.draws = config, draws
        self.folder = RunFolder(run_folder(config))
        self.used: set[str] = set()  # all that was asked for, as `digests` takes it
        self._known: dict[Any, Any] = {}

    def once(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    @cached_property
    def root(self) -> Path:
        root = self.config.data.root
        return self.folder.path / "scenes" if root is None else Path(root).expanduser()

    def _draw(self, name: str, draw: Callable[..., None], **counts: int) -> None:
        """Generate pictures, unless the file `name` says that these very ones are there."""
        record, wanted = self.root / name, {**counts, "code": json_hash(package_code([draw.__module__]))}

        def changed() -> set[str]:
            if not record.is_file():
                return {"everything"}
            stored = read_json(record)
            return {key for key in wanted if stored.get(key) != wanted[key]}

        if not changed():
            return
        if changed() == {"code"} and not (self.config.keep or self.config.force):
            for resume in self.folder.path.rglob(RESUME):  # other pictures would keep it from ever going on
                raise HyplibError(f"{resume.parent} is half trained, on scenes that other code drew. {KEEP_OR_FORCE}")
        self.folder.subfolder("scenes")
        with self.folder.lock("scenes"), writing(record):
            if changed() - ({"code"} if self.config.keep else set()):  # unless another job has just drawn them
                record.unlink(missing_ok=True)
                draw(self.root, *counts.values())
            write_json(record, wanted)

    def located(self, source: Any) -> Any:
        """A source with its paths starting at the root. Generated pictures are drawn once they are asked for."""
        if self.config.data.root is None and self.draws:
            self.once("scenes", lambda: self._draw("scenes.json", scenes.write_scenes, **dict(self.config.data.scenes)))
            if source.path == DRAWN_CHAINS:
                self.once("chains", lambda: self._draw("chains.json", portraits.write_portraits))
        return source.under(self.root)

    def benchmark(self, name: str) -> Benchmark:
        if name not in (known := self.config.all_benchmarks):
            raise unknown("benchmark", name, known)
        return self.located(known[name])

    def lacking(self, name: str) -> list[str]:
        """Why a benchmark cannot be scored here, if its files are not there."""
        if self.config.data.root is None or name not in self.config.benchmarks:
            return []
        return missing(self.benchmark(name))

    def items(self, name: str) -> list[Any]:
        self.used.add(json.dumps(["benchmark", name]))
        return self.once(("items", name), lambda: (read_benchmark if self.draws else read_items)(self.benchmark(name)))

    def own_records(self) -> list[Record]:
        self.used.add('["own_data"]')
        return read_records(str(self.config.own_data.manifest), self.config.own_data.images)

    def validation(self, recipe: str) -> Benchmark | None:
        if (source := self.config.data.validation) is None:
            return None
        return Benchmark(**dict(self.located(source)), task=recipe_named(recipe, self.config).validation_task)

    def training_source(self, recipe: str, own: DataSource | None) -> DataSource:
        """As the parameters name it. `own` is the recipe's setting `data`."""
        data, kind = self.config.data, recipe_named(recipe, self.config)
        if kind.lone_chains and data.root is None and data.train == Data().train:
            own = own or DataSource(path=DRAWN_CHAINS, split="train")
        return own or getattr(data, kind.source) or data.train

    def recorded(self, source: DataSource) -> dict[str, Any]:
        """A source for a model's record: paths inside the run folder start there, and all others are absolute."""
        values, inside = source.under(absolute(self.root)).model_dump(exclude_none=True), absolute(self.folder.path)
        for key in source.paths():
            path = absolute(values[key])
            values[key] = (path.relative_to(inside) if path.is_relative_to(inside) else path).as_posix()
        return values

    def listed(self, recipe: str, settings: RecipeSettings) -> tuple[list[Record], set[str]]:
        """All training rows of the recipe's source, and the photos among them that are missing."""
        source = self.located(self.training_source(recipe, settings.data))
        lone_chains, lost = recipe_named(recipe, self.config).lone_chains, set[str]()

        def read() -> tuple[list[Record], set[str]]:
            need_images = not self.config.data.skip_unreadable
            records = read_source(source, "train", need_images=need_images, lone_chains=lone_chains, lost=lost)
            absent = {record.image for record in records if record.image in lost}
            if len(absent) == len(records):
                fix = "Correct the paths, or name their folder as the data's `images`."
                raise HyplibError(f"None of {recipe}'s images is there, such as {records[0].image}. {fix}")
            if absent:
                say(f"{source.path}: {len(absent):,} of {len(records):,} images are missing, and are left out.")
            return records, absent

        return self.once((repr(source), lone_chains), read)

    def choice(self, recipe: str, settings: RecipeSettings) -> str:
        """Names the rows that a recipe trains on, as `digests` takes them."""
        return json.dumps(["training", recipe, settings.model_dump(include={"data", "rows", "sample_rows"})])

    def rows(self, recipe: str, settings: RecipeSettings) -> list[Record]:
        kind = recipe_named(recipe, self.config)

        def choose() -> list[Record]:
            records, absent = self.listed(recipe, settings)
            present = [record for record in records if record.image not in absent]
            path = self.training_source(recipe, settings.data).under(self.root).path
            return training_rows(recipe, kind, settings, present, path)

        self.used.add(choice := self.choice(recipe, settings))
        return self.once((choice, kind), choose)

    def digests(self, asked: str) -> dict[str, str]:
        """What identifies a recipe's rows, a benchmark with its settings, or notebook 07's own data."""
        kind, *names = json.loads(asked)
        if kind == "training":
            rows = self.rows(names[0], RecipeSettings(**names[1]))
            return self.once(("digests", id(rows)), lambda: data_digests(rows))
        if kind == "own_data":
            return self.once(asked, lambda: data_digests(self.own_records()))

        def identify() -> dict[str, str]:
            benchmark = self.benchmark(*names)
            found = data_digests(self.items(*names), read_photos=benchmark.task != "text-retrieval")
            for name, metric in benchmark.metrics.items():
                found[f"metric {name}"] = json_hash(
                    {x: y or uuid.uuid4().hex for x, y in code_of(metric, name).items()}
                )
            found |= {"tree": json_hash(read_tree(benchmark.tree).paths)} if benchmark.tree else {}
            unkeyed = {"show", "also", "metrics", *benchmark.paths()}
            return found | {"settings": json_hash(benchmark.model_dump(exclude=unkeyed))}

        return self.once(asked, identify)
