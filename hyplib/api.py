"""`hyplib.train`, `hyplib.evaluate`, `hyplib.compare` and `hyplib.traverse`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from hyplib.config import RECIPE_NAMES, Benchmark
from hyplib.data.readers import read_texts
from hyplib.errors import HyplibError, advising, unknown
from hyplib.evaluation import benchmark as scoring
from hyplib.evaluation.comparison import compared
from hyplib.evaluation.hierarchy import Landscape
from hyplib.evaluation.scorers import Scorer
from hyplib.evaluation.statistics import Result
from hyplib.models.checkpoint import load
from hyplib.models.inputs import ImageSource
from hyplib.models.model import Model
from hyplib.notebook import is_interactive
from hyplib.parameters import explained, load_config, validated
from hyplib.runs.data import default_folder
from hyplib.runs.record import RECORD
from hyplib.runs.run import Run
from hyplib.text.captions import PERTURBATIONS

Location = str | Path
_RUN_OPTIONS = ("backbone", "seed", "device", "force", "trainer")
_SOURCE_OPTIONS = ("images", "split", "protocol", "count", "held_back", "limit", "also")
_KEYWORDS = {
    r"\(--set \S+\.images=FOLDER\)|\(--images\)": "(images=FOLDER)",
    r"`hyplib train --force`|--force\b": "force=True",
    r"--out\b": "`out`",
    r"set data\.skip_unreadable to true": "pass skip_unreadable=True",
}


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    plain = {key: os.fspath(value) if isinstance(value, Path) else value for key, value in options.items()}
    return plain | ({"also": list(map(os.fspath, also))} if isinstance(also := plain.get("also"), list | tuple) else {})


@advising(_KEYWORDS)
def train(
    recipe: str | type, data: Location, *, out: Location | None = None, share_weights: bool = False, **settings: Any
) -> Model:
    """Train a recipe, named or given as its class, into OUT/RECIPE, and return the model. Finished work is reused.

    `settings` are the recipe's, such as epochs=2 or losses={"name": function}; the data's, such as images and split;
    and the run's: backbone, seed, device, force, trainer and skip_unreadable, by default as `out` has recorded them.
    With `share_weights` the model uses the frozen weights that other models already hold, so it must not be edited.
    """
    folder, settings = Path(out or default_folder("python")).expanduser(), _plain(settings)
    source = _plain({"path": data} | {key: settings.pop(key) for key in _SOURCE_OPTIONS if key in settings})
    source |= {key: str(Path(source[key]).expanduser().absolute()) for key in ("path", "images") if source.get(key)}
    if isinstance(source.get("also"), list):
        source["also"] = [str(Path(x).expanduser().absolute()) for x in source["also"]]
    fresh: dict[str, Any] = {"name": "python", "data": {"root": ".", "train": source}, "benchmarks": {}}
    values = load_config(folder / RECORD).model_dump() if (folder / RECORD).is_file() else fresh
    values |= {key: settings.pop(key) for key in _RUN_OPTIONS if key in settings} | {"out": str(folder)}
    values["data"] |= {key: settings.pop(key) for key in ("skip_unreadable",) if key in settings}
    section = {"variants": None, **settings, "data": source}
    if not isinstance(name := recipe, str):
        name = getattr(recipe, "__name__", "own").lower()
        values["recipes"] = values.get("recipes", {}) | {name: section | {"definition": recipe}}
    elif name in RECIPE_NAMES:
        values[name] = section
    else:
        raise unknown("recipe", name, RECIPE_NAMES)
    return Run(validated(values), out is None or is_interactive()).models.model(name, share_weights=share_weights)


def _scored(
    models: Sequence[Model | Location], task: str, data: Location, options: dict[str, Any]
) -> tuple[Benchmark, list[Result]]:
    device, perturb = options.pop("device", "auto"), options.pop("perturb", None) or []
    if isinstance(perturb, str):
        perturb = list(PERTURBATIONS) if perturb == "all" else [name.strip() for name in perturb.split(",")]
    with explained():
        benchmark = Benchmark.model_validate(_plain({"task": task, "path": data, "perturbations": perturb} | options))
    items = scoring.read_benchmark(benchmark)
    loaded = (model if isinstance(model, Model) else load(model, device) for model in models)  # one at a time
    return benchmark, [scoring.evaluate(model, benchmark, items) for model in loaded]


def evaluate(model: Model | Location, task: str, data: Location, **options: Any) -> Result:
    """Score a model, or the name of one. The result has `metrics`, and `summary()` adds their 95% intervals.

    `options` are those of `hyplib eval`: images, scorer, overflow, perturb, device, and any setting of a benchmark.
    """
    return _scored([model], task, data, options)[1][0]


def compare(models: Mapping[str, Model | Location], task: str, data: Location, **options: Any) -> pd.DataFrame:
    """A line for each model and metric, with the paired difference from the first model. Options are `evaluate`'s."""
    if not isinstance(models, Mapping) or len(models) < 2:
        raise HyplibError("Give two or more models to compare, each under a name of its own.")
    benchmark, results = _scored(list(models.values()), task, data, options)
    first, shown = next(iter(models)), scoring.headline_metrics(benchmark)
    return pd.DataFrame(
        {"model": name, "benchmark": task, **line, "against": None if name == first else first}
        for name, result in zip(models, results, strict=True)
        for line in compared([result], [] if name == first else results[:1], shown)
    )


def walk(model: Model | Location, photo: ImageSource, texts: Iterable[str] | Location) -> list[dict[str, Any]]:
    """`traverse`'s steps, each with its `text`, `radius` and `score`."""
    texts = list(dict.fromkeys(read_texts(texts) if isinstance(texts, str | Path) else texts))
    if not texts:
        raise HyplibError("There is no text to meet on the way. Give some, both general and specific.")
    model = model if isinstance(model, Model) else load(model)
    landscape = Landscape.of(Scorer(model, overflow="windows"), texts, model.encode_image([photo]))
    radii, scores = landscape.radii.tolist(), model.similarity(landscape.images, landscape.texts)[0].tolist()
    return [{"text": texts[i], "radius": radii[i], "score": scores[i]} for i in next(landscape.walks())]


def traverse(model: Model | Location, photo: ImageSource, texts: Iterable[str] | Location) -> list[str]:
    """The texts met on the way from a photo to the root, specific to general. `texts` may be a file of them."""
    return [step["text"] for step in walk(model, photo, texts)]
