"""`hyplib.train`, `hyplib.evaluate`, `hyplib.compare` and `hyplib.traverse`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from hyplib.config import RECIPE_NAMES, Benchmark
from hyplib.data.readers import read_texts
from hyplib.errors import HyplibError, unknown
from hyplib.evaluation import benchmark as scoring
from hyplib.evaluation.comparison import compared
from hyplib.evaluation.hierarchy import Landscape
from hyplib.evaluation.scorers import Scorer
from hyplib.evaluation.statistics import Result
from hyplib.models.checkpoint import load
from hyplib.models.inputs import ImageSource
from hyplib.models.model import Model
from hyplib.parameters import explained, validated
from hyplib.runs.run import Run
from hyplib.text.captions import PERTURBATIONS

Location = str | Path
_RUN_OPTIONS = ("backbone", "seed", "device", "force", "keep", "trainer")
_SOURCE_OPTIONS = ("images", "split", "protocol", "count", "held_back", "limit", "also")


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    plain = {key: os.fspath(value) if isinstance(value, Path) else value for key, value in options.items()}
    if isinstance(plain.get("also"), list | tuple):
        plain["also"] = list(map(os.fspath, plain["also"]))
    return plain


def _taken(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def train(
    recipe: str | type, data: Location, *, out: Location | None = None, share_weights: bool = False, **settings: Any
) -> Model:
    """Train a recipe, named or given as its class, in the run folder `out`. Finished work is reused.

    `settings` are the recipe's, such as epochs=2 or losses={"name": function}; the data's, such as images and split;
    and the run's: backbone, seed, device, force, keep, trainer and skip_unreadable.
    With `share_weights` the model uses the frozen weights that other models already hold, so it must not be edited.
    """
    settings = _plain(settings)
    source = _plain({"path": data} | _taken(settings, _SOURCE_OPTIONS))
    values = {"name": "python", "out": out and os.fspath(out), "benchmarks": {}, **_taken(settings, _RUN_OPTIONS)}
    values["data"] = {"root": ".", "train": source, **_taken(settings, ["skip_unreadable"])}
    section = {"variants": None, **settings}
    name = recipe if isinstance(recipe, str) else getattr(recipe, "__name__", "own").lower()
    if not isinstance(recipe, str):
        values["recipes"] = {name: section | {"definition": recipe}}
    elif name in RECIPE_NAMES:
        values[name] = section
    else:
        raise unknown("recipe", name, RECIPE_NAMES)
    run = Run(validated(values))
    job = run.job(name)
    return run.load(job, run.train(job), share_weights)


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
