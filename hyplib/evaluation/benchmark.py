"""Read a benchmark's data, and score one model on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hyplib.config import Benchmark
from hyplib.custom_code import load_custom, with_line
from hyplib.data.hashes import remembered_images
from hyplib.data.images import check_images, file_sizes, image_paths
from hyplib.data.parsers.folder_names import folders_below, is_unlabelled
from hyplib.data.parsers.guided import read_guided
from hyplib.data.questions import read_questions
from hyplib.data.readers import protocol_of, read_records, read_source, require_count, require_paths, row_selection
from hyplib.data.records import GuidedSet, Record, say_placeholders
from hyplib.errors import HyplibError
from hyplib.evaluation import tasks
from hyplib.evaluation.catalogue import TASKS, task_named
from hyplib.evaluation.ratios import Ratios
from hyplib.evaluation.scorers import Scorer
from hyplib.evaluation.statistics import Result, by_image
from hyplib.evaluation.tasks import check_records
from hyplib.files import say
from hyplib.models.model import Model


def read_items(benchmark: Benchmark, use: str = "test") -> list[Any]:
    """A benchmark's records, questions or guided sets. Unless it is `partial`, their count must be its protocol's."""
    item_kind = task_named(benchmark.task).reads
    if benchmark.partial and item_kind != "guided":
        return _items_with_images(benchmark, use)
    if item_kind == "records":
        records = read_source(benchmark, use, need_images=TASKS[benchmark.task].reads_images)
        return _without_unlabelled(benchmark, records)
    require_paths(benchmark)
    if benchmark.also:
        raise HyplibError(f"{benchmark.path}: `also` joins manifests, not questions or queries. Leave it out.")
    if item_kind == "guided":
        sets = read_guided(benchmark.path, benchmark.images, gallery=benchmark.gallery)
        require_count(benchmark, sum(len(guided.queries) for guided in sets))
        return [GuidedSet(guided.name, guided.queries[: benchmark.limit], guided.gallery) for guided in sets]
    questions = read_questions(benchmark.path, benchmark.images, **row_selection(benchmark, use))
    require_count(benchmark, len(questions))
    return questions[: benchmark.limit]


def _without_unlabelled(benchmark: Benchmark, records: list[Record]) -> list[Record]:
    """For a task that scores classes, the records outside folders such as _unlabeled/, which hold no answers."""
    if benchmark.task not in ("classification", "taxonomy"):
        return records
    folders = folders_below(Path(benchmark.path), (record.image for record in records))
    kept = [
        record
        for record, folder in zip(records, folders, strict=True)
        if record.label or record.chains or not is_unlabelled(folder)
    ]
    if 0 < len(kept) < len(records):
        left_out = len(records) - len(kept)
        say(f"{benchmark.path}: {left_out:,} of {len(records):,} images are filed as unlabelled, and are left out.")
    return kept or records  # if none has a label, the task's own check says so


def _items_with_images(benchmark: Benchmark, use: str) -> list[Any]:
    """The items of a `partial` benchmark whose image files exist."""
    require_paths(benchmark)
    options: dict[str, Any] = row_selection(benchmark, use) | {"need_images": False}
    if task_named(benchmark.task).reads == "records":
        items: list[Any] = read_records(benchmark.path, benchmark.images, also=benchmark.also or (), **options)
        items = _without_unlabelled(benchmark, items)
    else:
        items = read_questions(benchmark.path, benchmark.images, **options)
    expected_count = benchmark.count or protocol_of(benchmark).count
    if expected_count and len(items) > expected_count:  # a part may have fewer rows than the whole, but never more
        require_count(benchmark, len(items))
    existing = file_sizes(image_paths(items))
    if not existing:
        raise HyplibError(f"{benchmark.path}: none of its photos is there, such as {items[0].image}. Set its `images`.")
    return [item for item in items if item.image in existing][: benchmark.limit]


def read_benchmark(benchmark: Benchmark, use: str = "test") -> list[Any]:
    """A benchmark's items, after checking that its settings, its data and its images suit its task."""
    task = task_named(benchmark.task)
    scorers = ("plain", *task.extra_scorers)
    if benchmark.scorer not in scorers:
        offered = " or ".join(scorers)
        raise HyplibError(f"The task {benchmark.task} has only the {offered} scorer. Leave the scorer out.")
    if benchmark.perturbations and not task.perturbs:
        raise HyplibError(f"Perturbations belong to the retrieval tasks, not to {benchmark.task}. Leave them out.")
    if benchmark.metrics and task.reads == "guided":
        raise HyplibError(f"The task {benchmark.task} takes no metric of your own. Leave `metrics` out.")
    for metric in benchmark.metrics.values():
        load_custom(metric)  # so that a broken one fails before any model is scored
    items = read_items(benchmark, use)
    if task.reads == "records":
        check_records(items, benchmark)
        if benchmark.task not in ("classification", "hierarchy", "taxonomy"):
            say_placeholders(items, benchmark.path)
    if task.reads_images:
        check_images(image_paths(items), "A test set is never made smaller silently.")
    return items


def check_training_overlap(trained_on: np.ndarray, benchmark: Benchmark, items: list[Any]) -> int | None:
    """Count the test images that a model has trained on, or whose group it has. None if it records no training images.

    `trained_on` holds the hashes of its training images and their groups. Any overlap is an error, unless the
    benchmark sets `allow_trained` or follows a published protocol.
    """
    if not len(trained_on):
        return None
    is_leaked = remembered_images(items, trained_on)
    leaked = [image for image in is_leaked if is_leaked[image]]
    if leaked and not (benchmark.allow_trained or benchmark.protocol):
        raise HyplibError(
            f"{benchmark.path}: the model has trained on {len(leaked):,} of its {len(is_leaked):,} photos, on copies "
            f"of them at any size, or on their groups, such as {leaked[0]}. Score others. "
            "To allow it, set allow_trained=true (in Python, allow_trained=True)."
        )
    return len(leaked)


def _why_not_comparable(benchmark: Benchmark, overflow: str, items: list[Any]) -> str | None:
    """The reason, if any, that a score cannot be compared with the published ones of the benchmark's protocol."""
    if not benchmark.protocol:
        return "only the rows whose photos are there" if benchmark.partial else None
    count = sum(len(item.queries) if isinstance(item, GuidedSet) else 1 for item in items)
    full_count = protocol_of(benchmark).count
    if full_count not in (None, count):
        return f"{count:,} of its {full_count:,} rows"
    changed = [key for key in ("also", "held_back", "split", "captions", "prompts") if getattr(benchmark, key)]
    if benchmark.scorer != "plain":
        changed.append("scorer")
    if overflow != "cut":
        changed.append("overflow")
    return f"another {' and '.join(changed)} than its protocol's" if changed else None


def _custom_metric(name: str, function: Callable[..., Any], model: Model, items: list[Any]) -> Ratios:
    """Call a user's metric, which gives each item a number from 0 to 1, and group those by image."""
    try:
        with torch.no_grad():
            outcomes = torch.as_tensor(function(model, items)).cpu().double().numpy()
    except Exception as error:
        raise HyplibError(f"Your metric {name} failed with {with_line(error)}") from error
    if outcomes.shape != (len(items),) or not ((outcomes >= 0) & (outcomes <= 1)).all():
        raise HyplibError(f"Your metric {name} must give a number from 0 to 1 for each of the {len(items):,} items.")
    image_ids: dict[str, int] = {}
    owners = [image_ids.setdefault(item.image, len(image_ids)) for item in items]
    return by_image(outcomes, owners, len(image_ids))


def add_custom_metrics(result: Result, model: Model, benchmark: Benchmark, items: list[Any]) -> None:
    for name, metric in benchmark.metrics.items():
        function = load_custom(metric)
        if name in result.values:
            raise HyplibError(f"The task has a metric {name} already. Give yours another name.")
        result.values[name] = _custom_metric(name, function, model, items)


@contextmanager
def _scoring_mode(model: Model, bf16: bool, colour_profiles: bool) -> Iterator[None]:
    """Set the towers' precision and whether images' colour profiles are applied, and restore both afterwards."""
    original_reader = model.image.read
    original_bf16 = model.bf16
    model.image.read = copy(original_reader)
    model.image.read.colour_profiles = colour_profiles
    model.bf16 = bf16
    try:
        yield
    finally:
        model.image.read = original_reader
        model.bf16 = original_bf16


def evaluate(model: Model, benchmark: Benchmark, items: list[Any] | None = None, bf16: bool = False) -> Result:
    """Score `model`, with its towers in bfloat16 if `bf16`. Pass `items` to avoid reading the benchmark again."""
    items = read_benchmark(benchmark) if items is None else items
    shared_with_training = check_training_overlap(model.trained_on, benchmark, items)
    # Published figures come from code that truncates long texts and ignores colour profiles.
    overflow = benchmark.overflow or ("cut" if benchmark.protocol else "windows")
    scorer = Scorer(model, benchmark.scorer, overflow)
    settings = benchmark.model_copy(update={"captions": benchmark.captions or protocol_of(benchmark).captions})
    run_task = getattr(tasks, task_named(benchmark.task).function_name)
    with _scoring_mode(model, bf16, colour_profiles=not benchmark.protocol):
        result = run_task(scorer, items, settings)
    add_custom_metrics(result, model, benchmark, items)
    not_comparable = _why_not_comparable(benchmark, overflow, items)
    result.protocol |= {
        "task": benchmark.task,
        "published_protocol": None if not_comparable else benchmark.protocol,
        "not_comparable": not_comparable,
        "shared_with_training": shared_with_training,
        "bf16": bf16,
    }
    return result


def headline_metrics(benchmark: Benchmark) -> list[str]:
    """The metrics that tables show: the benchmark's choice, or else the task's, the perturbed and the custom ones."""
    perturbed = (f"{name}_r1" for name in benchmark.perturbations)
    return benchmark.show or [*TASKS[benchmark.task].headline, *perturbed, *benchmark.metrics]
