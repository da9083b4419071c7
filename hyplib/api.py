"""What the commands do, as functions: `hyplib.train`, `hyplib.evaluate` and the others."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any

import pandas as pd
from torch.nn import Module

from hyplib import search
from hyplib.config import CONFIDENCE, RECIPE_NAMES, Benchmark
from hyplib.data.image_lists import ImageList, as_table, read_image_list
from hyplib.data.images import check_images
from hyplib.data.parsers.memory import Table, as_file
from hyplib.data.readers import read_texts
from hyplib.data.trees import holds_tree, read_tree
from hyplib.errors import HyplibError, unknown
from hyplib.evaluation import benchmark as scoring
from hyplib.evaluation import taxonomy
from hyplib.evaluation.comparison import compared
from hyplib.evaluation.hierarchy import Landscape
from hyplib.evaluation.scorers import Scorer
from hyplib.evaluation.statistics import Result
from hyplib.files import write_text
from hyplib.models import export as exporting
from hyplib.models.inputs import ImageLike, Tokenizer
from hyplib.models.loading import load
from hyplib.models.model import Model
from hyplib.parameters import plain_errors, validated
from hyplib.plots.pages import require_replaceable_page
from hyplib.plots.photo_map import PhotoMap
from hyplib.runs import check as checking
from hyplib.runs.work import Work
from hyplib.text.captions import PERTURBATIONS

Location = str | Path
ModelLike = Module | Location  # a `Model`, an open_clip or transformers model, or the name of one
_RUN_OPTIONS = ("backbone", "seed", "device", "force", "keep", "trainer")
_SOURCE_OPTIONS = ("images", "split", "protocol", "count", "held_back", "limit", "also")


def _paths_as_text(options: dict[str, Any]) -> dict[str, Any]:
    plain = {key: os.fspath(value) if isinstance(value, Path) else value for key, value in options.items()}
    if isinstance(plain.get("also"), list | tuple):
        plain["also"] = [str(as_file(table)) for table in plain["also"]]
    return plain


def _pop_options(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _loaded(model: ModelLike, device: str = "auto") -> Model:
    return model if isinstance(model, Model) else load(model, device)


def train(
    recipe: str | type,
    data: Table,
    *,
    validation: Table = None,
    out: Location | None = None,
    share_weights: bool = False,
    **settings: Any,
) -> Model:
    """Train a recipe, named or given as its class, in the run folder `out`. Finished work is reused.

    The model is returned, and OUT/RECIPE becomes a copy of it.
    `settings` are the recipe's, such as epochs=2 or losses={"name": function}; the data's, such as images and split;
    and the run's: backbone, seed, device, force, keep, trainer and skip_unreadable.
    The `validation` data is scored as training goes on, into `model.history["log"]`.
    With `share_weights` the model uses the frozen weights that other models already hold, so it must not be edited.
    """
    settings = _paths_as_text(settings)
    source = _paths_as_text({"path": as_file(data)} | _pop_options(settings, _SOURCE_OPTIONS))
    values = {"name": "python", "out": out and os.fspath(out), "benchmarks": {}, **_pop_options(settings, _RUN_OPTIONS)}
    values["data"] = {"root": ".", "train": source, **_pop_options(settings, ["skip_unreadable"])}
    if validation is not None:
        given = validation if isinstance(validation, dict) else {"path": validation, "images": source.get("images")}
        values["data"]["validation"] = _paths_as_text(given | {"path": as_file(given.get("path"))})
    name = recipe if isinstance(recipe, str) else getattr(recipe, "__name__", "own").lower()
    if not isinstance(recipe, str):
        values["recipes"] = {name: settings | {"definition": recipe}}
    elif name in RECIPE_NAMES:
        values[name] = settings
    else:
        raise unknown("recipe", name, RECIPE_NAMES)
    run = Work(validated(values))
    job = run.job(name)
    return run.load(job, run.train(job), share_weights)


def _scored(
    models: Sequence[ModelLike], task: str, data: Table, options: dict[str, Any]
) -> tuple[Benchmark, list[Result]]:
    device = options.pop("device", "auto")
    perturb = options.pop("perturb", None) or []
    if isinstance(perturb, str):
        perturb = list(PERTURBATIONS) if perturb == "all" else [name.strip() for name in perturb.split(",")]
    with plain_errors():
        given = {"task": task, "path": as_file(data), "perturbations": perturb}
        benchmark = Benchmark.model_validate(_paths_as_text(given | options))
    items = scoring.read_benchmark(benchmark)
    loaded = (_loaded(model, device) for model in models)  # one at a time
    return benchmark, [scoring.evaluate(model, benchmark, items) for model in loaded]


def evaluate(model: ModelLike, task: str, data: Table, **options: Any) -> Result:
    """Score a model, or the name of one. The result has `metrics`, and `summary()` adds their 95% intervals.

    `options` are those of `hyplib eval`: images, scorer, overflow, perturb, device, and any setting of a benchmark.
    """
    return _scored([model], task, data, options)[1][0]


def compare(
    models: Mapping[str, ModelLike | Sequence[ModelLike]], task: str, data: Table, **options: Any
) -> pd.DataFrame:
    """A line for each model and metric, with the paired difference from the first model. Options are `evaluate`'s.

    A list stands for the seeds of one model, which are pooled.
    """
    if not isinstance(models, Mapping) or len(models) < 2:
        raise HyplibError("Give two or more models to compare, each under a name of its own.")
    seeds: dict[str, Any] = {
        name: model if isinstance(model, list | tuple) else [model] for name, model in models.items()
    }
    counts = {len(runs) for runs in seeds.values()}
    if 0 in counts or len(counts - {1}) > 1:
        raise HyplibError("Seeds are compared in pairs, so give each name one model, or the same number of them.")
    benchmark, scored = _scored([model for runs in seeds.values() for model in runs], task, data, options)
    in_order = iter(scored)
    results = {name: [next(in_order) for _ in runs] for name, runs in seeds.items()}
    first = next(iter(models))
    shown = scoring.headline_metrics(benchmark)
    return pd.DataFrame(
        {"model": name, "benchmark": task, **line, "against": None if name == first else first}
        for name in models
        for line in compared(results[name], [] if name == first else results[first], shown)
    )


def walk(model: ModelLike, photo: ImageLike, texts: Table) -> list[dict[str, Any]]:
    """`traverse`'s steps, each with its `text`, `radius` and `score`."""
    texts = texts if isinstance(texts, str | Path | pd.DataFrame) else list(texts)
    model = _loaded(model)
    is_tree = holds_tree(texts)
    if is_tree:
        classifier = taxonomy.Classifier(model, read_tree(texts))
        [(path, _)] = classifier.paths(model.index_vectors([photo]), confidence=0)
        texts = path[::-1]
    else:
        is_list_of_texts = isinstance(texts, list) and all(isinstance(text, str) for text in texts)
        texts = list(dict.fromkeys(texts if is_list_of_texts else read_texts(as_file(texts))))
    if not texts:
        raise HyplibError("There is no text to meet on the way. Give some, both general and specific.")
    landscape = Landscape.of(Scorer(model), texts, model.encode_image([photo]))
    radii = landscape.radii.tolist()
    scores = model.similarity(landscape.images, landscape.texts)[0].tolist()
    steps = range(len(texts)) if is_tree else next(landscape.walks())
    return [{"text": texts[i], "radius": radii[i], "score": scores[i]} for i in steps]


def traverse(model: ModelLike, photo: ImageLike, texts: Table) -> list[str]:
    """The texts met on the way from a photo to the root, specific to general. In a tree they are one path."""
    return [step["text"] for step in walk(model, photo, texts)]


def _indexed(model: Model, photos: ImageList) -> search.Index:
    """The index of the distinct photos that can be read."""
    if photos.folder:
        return search.Index.open(model, photos.folder)
    return search.Index.build(model, list(dict.fromkeys(photos.paths)), skip_unreadable=True)


def find(
    model: ModelLike,
    photos: Table,
    query: str = "",
    top: int = 10,
    *,
    like: Location | None = None,
    scorer: str = "clauses",
    images: Location | None = None,
    device: str = "auto",
) -> pd.DataFrame:
    """The `image` and `score` of the best photos for a query, for the photo `like`, or for both.

    `photos` is a folder, one that `embed` wrote, a manifest, a DataFrame, or any iterable of paths or of rows.
    `attrs` says how the query was read.
    """
    if top < 1:
        raise HyplibError(f"top is {top}. Ask for one photo or more.")
    index = _indexed(_loaded(model, device), read_image_list(photos, images))
    answer = index.search(query, top, scorer, like)
    table = pd.DataFrame(answer.pop("results"))
    table.attrs = answer
    return table


def classify(
    model: ModelLike,
    photos: Table,
    tree: Table,
    confidence: float | None = None,
    *,
    accuracy: float | None = None,
    labelled: Table = None,
    prompts: Sequence[str] | None = None,
    images: Location | None = None,
    device: str = "auto",
) -> pd.DataFrame:
    """Each `image`, the `path` to the most specific node that holds `confidence`, and the `confidence` it holds.

    `photos` are as for `find`. Each of their rows gets one answer, under its own index if it has one. The path is empty
    for a photo that is not placed, and None for one that cannot be read. `tree` is as for `read_tree`.
    A wanted `accuracy` on `labelled` photos can set the confidence, which the result's `attrs` then hold.
    """
    if (accuracy is None) != (labelled is None) or None not in (accuracy, confidence):
        raise HyplibError("Give either a confidence, or an accuracy and the labelled photos to find it on.")
    confidence = taxonomy.require_fraction("confidence", CONFIDENCE if confidence is None else confidence)
    classifier = taxonomy.Classifier(tree=read_tree(tree), model=_loaded(model, device), prompts=prompts)
    if accuracy is not None:
        benchmark = Benchmark(task="taxonomy", path=str(as_file(labelled)), images=str(images) if images else None)
        records = scoring.read_items(benchmark, "calibration")  # the validation rows, or else the test rows
        scoring.check_training_overlap(classifier.model.trained_on, benchmark, records)
        confidence = classifier.confidence_for(records, accuracy)
    listed = read_image_list(photos, images)
    index = _indexed(classifier.model, listed)
    answers = dict(zip(index.images, classifier.paths(index.vectors, confidence), strict=True))
    rows = []
    for image in listed.paths or index.images:
        path, mass = answers.get(image, (None, math.nan))
        rows.append({"image": image, "path": copy(path), "confidence": mass})
    is_labelled_by_row = isinstance(photos, pd.DataFrame | pd.Series) and len(photos) == len(rows)
    table = pd.DataFrame(rows, index=photos.index if is_labelled_by_row else None)
    table.attrs = {"confidence": confidence}
    return table


def photo_map(
    model: ModelLike,
    photos: Table,
    tree: Table,
    confidence: float = CONFIDENCE,
    *,
    page: Location | None = None,
    prompts: Sequence[str] | None = None,
    images: Location | None = None,
    device: str = "auto",
) -> PhotoMap:
    """The photos on the tree, in the Poincare disk, to show in a notebook or to write as a `page`. See `classify`."""
    taxonomy.require_fraction("confidence", confidence)
    file = Path(page).expanduser() if page else None
    if file:
        require_replaceable_page(file, "map of photos", b'<meta name="generator" content="hyplib map">')
    classifier = taxonomy.Classifier(tree=read_tree(tree), model=_loaded(model, device), prompts=prompts)
    listed = read_image_list(photos, images)
    index = _indexed(classifier.model, listed)
    probabilities = classifier.probabilities(index.vectors)
    drawn_map = PhotoMap(classifier.tree, index.images, probabilities, confidence, listed.folder or images, file)
    if file:
        write_text(file, drawn_map.page)
    return drawn_map


def embed(
    model: ModelLike,
    data: Table,
    folder: Location,
    *,
    images: Location | None = None,
    skip_unreadable: bool = False,
    device: str = "auto",
) -> search.Index:
    """Write the photos' vectors and ids into `folder`, for any inner-product index."""
    source = as_file(as_table(data))
    paths = search.photo_paths(source, images, skip_unreadable)
    if not skip_unreadable:
        check_images(paths, search.SKIP_ADVICE)
    album = source if source.is_dir() else None
    return search.embed(_loaded(model, device), paths, Path(folder).expanduser(), skip_unreadable, album)


def check(data: Table, images: Location | None = None, model: ModelLike | None = None) -> dict[str, Any]:
    """What a manifest or folder holds, and what is wrong with it. Tokens are counted as `model` does, or else CLIP."""
    if model is None:
        return checking.check(data, images, Tokenizer.load("clip").lengths)
    model = _loaded(model)
    return checking.check(data, images, model.token_lengths, model.context_length)


def export(model: ModelLike, folder: Location, format: str = "transformers") -> None:
    """Write a model that transformers or open_clip loads, into a new or empty folder."""
    exporting.export(_loaded(model, "cpu"), folder, format)
