"""One model on one benchmark."""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
import torch

from hyplib.config import Benchmark
from hyplib.custom_code import load_custom, with_line
from hyplib.data.hashes import image_hashes
from hyplib.data.images import check_images, file_sizes, image_paths
from hyplib.data.parsers.guided import read_guided
from hyplib.data.questions import read_questions
from hyplib.data.readers import choice_of, protocol_of, read_records, read_source, require, require_count
from hyplib.data.records import GuidedSet, say_placeholders
from hyplib.errors import HyplibError
from hyplib.evaluation import tasks
from hyplib.evaluation.catalogue import TASKS, task_named
from hyplib.evaluation.scorers import Scorer
from hyplib.evaluation.statistics import Result, Values, by_image
from hyplib.evaluation.tasks import check_records
from hyplib.models.model import Model


def read_items(benchmark: Benchmark, use: str = "test") -> list[Any]:
    """Records, questions or guided sets, as many as the benchmark's protocol demands."""
    kind = task_named(benchmark.task).reads
    if benchmark.partial and kind != "guided":
        return _present_items(benchmark, use)
    if kind == "records":
        return read_source(benchmark, use, need_images=benchmark.task != "text-retrieval")
    require(benchmark)
    if benchmark.also:
        raise HyplibError(f"{benchmark.path}: `also` joins manifests, not questions or queries. Leave it out.")
    if kind == "guided":
        sets = read_guided(benchmark.path, benchmark.images, gallery=benchmark.gallery)
        require_count(benchmark, sum(len(one.queries) for one in sets))
        return [GuidedSet(one.name, one.queries[: benchmark.limit], one.gallery) for one in sets]
    questions = read_questions(benchmark.path, benchmark.images, **choice_of(benchmark, use))
    require_count(benchmark, len(questions))
    return questions[: benchmark.limit]


def _present_items(benchmark: Benchmark, use: str) -> list[Any]:
    require(benchmark)
    options: dict[str, Any] = choice_of(benchmark, use) | {"need_images": False}
    if task_named(benchmark.task).reads == "records":
        items: list[Any] = read_records(benchmark.path, benchmark.images, also=benchmark.also or (), **options)
    else:
        items = read_questions(benchmark.path, benchmark.images, **options)
    if len(items) > (benchmark.count or protocol_of(benchmark).count or len(items)):
        require_count(benchmark, len(items))
    there = file_sizes(image_paths(items))
    if not there:
        raise HyplibError(f"{benchmark.path}: none of its photos is there, such as {items[0].image}. Set its `images`.")
    return [item for item in items if item.image in there][: benchmark.limit]


def read_benchmark(benchmark: Benchmark, use: str = "test") -> list[Any]:
    task = task_named(benchmark.task)
    others = ("clauses", "entailment") if task.any_scorer else task.own_scorers
    if benchmark.scorer not in ("plain", *others):
        offered = " or ".join(["plain", *others])
        raise HyplibError(f"The task {benchmark.task} has only the {offered} scorer. Leave the scorer out.")
    if benchmark.perturbations and benchmark.task not in ("retrieval", "long-retrieval"):
        raise HyplibError(f"Perturbations belong to the retrieval tasks, not to {benchmark.task}. Leave them out.")
    if benchmark.metrics and task.reads == "guided":
        raise HyplibError(f"The task {benchmark.task} takes no metric of your own. Leave `metrics` out.")
    for metric in benchmark.metrics.values():
        load_custom(metric)
    items = read_items(benchmark, use)
    if task.reads == "records":
        check_records(items, benchmark)
        if benchmark.task not in ("classification", "hierarchy", "taxonomy"):
            say_placeholders(items, benchmark.path)
    if benchmark.task != "text-retrieval":
        check_images(image_paths(items), "A test set is never made smaller silently.")
    return items


def count_trained(trained_on: np.ndarray, benchmark: Benchmark, items: list[Any]) -> int | None:
    """How many of the photos a model has trained on, or on their groups. Unless that is allowed, any is refused."""
    if not len(trained_on):
        return None
    own = image_hashes(items)
    asked = np.fromiter(set().union(*own.values()), np.uint64)
    known = set(asked[np.isin(asked, trained_on)].tolist())
    seen = [photo for photo, found in own.items() if found & known]
    if seen and not (benchmark.allow_trained or benchmark.protocol):
        raise HyplibError(
            f"{benchmark.path}: the model has trained on {len(seen):,} of its {len(own):,} photos or on their groups, "
            f"such as {seen[0]}. Score others. To allow it, set allow_trained=true (in Python, allow_trained=True)."
        )
    return len(seen)


def _departure(benchmark: Benchmark, overflow: str, items: list[Any]) -> str | None:
    """Why a score cannot be compared with those that are published under the benchmark's protocol."""
    if not benchmark.protocol:
        return "only the rows whose photos are there" if benchmark.partial else None
    count = sum(len(item.queries) if isinstance(item, GuidedSet) else 1 for item in items)
    if (whole := protocol_of(benchmark).count) not in (None, count):
        return f"{count:,} of its {whole:,} rows"
    changed = [key for key in ("also", "held_back", "split", "captions", "prompts") if getattr(benchmark, key)]
    changed += ["scorer"] * (benchmark.scorer != "plain") + ["overflow"] * (overflow != "cut")
    return f"another {' and '.join(changed)} than its protocol's" if changed else None


def _custom_metric(name: str, function: Callable[..., Any], model: Model, items: list[Any], result: Result) -> Values:
    if name in result.values:
        raise HyplibError(f"The task has a metric {name} already. Give yours another name.")
    try:
        with torch.no_grad():
            outcomes = torch.as_tensor(function(model, items)).cpu().double().numpy()
    except Exception as error:
        raise HyplibError(f"Your metric {name} failed with {with_line(error)}") from error
    if outcomes.shape != (len(items),) or not ((outcomes >= 0) & (outcomes <= 1)).all():
        raise HyplibError(f"Your metric {name} must give a number from 0 to 1 for each of the {len(items):,} items.")
    photos: dict[str, int] = {}
    owners = [photos.setdefault(item.image, len(photos)) for item in items]
    return by_image(outcomes, owners, len(photos))


def add_custom_metrics(result: Result, model: Model, benchmark: Benchmark, items: list[Any]) -> None:
    for name, metric in benchmark.metrics.items():
        result.values[name] = _custom_metric(name, load_custom(metric), model, items, result)


def evaluate(model: Model, benchmark: Benchmark, items: list[Any] | None = None, bf16: bool = False) -> Result:
    """Score `model`, whose towers may run in `bf16`. `items` spares reading the benchmark again."""
    items = read_benchmark(benchmark) if items is None else items
    trained = count_trained(model.trained_on, benchmark, items)
    # Published figures come from code that cuts long texts, and ignores colour profiles.
    overflow = benchmark.overflow or ("cut" if benchmark.protocol else "windows")
    scorer = Scorer(model, benchmark.scorer, overflow)
    settings = benchmark.model_copy(update={"captions": benchmark.captions or protocol_of(benchmark).captions})
    before = model.image.read, model.bf16
    model.image.read, model.bf16 = copy(model.image.read), bf16
    model.image.read.colour_profiles = not benchmark.protocol
    try:
        result = getattr(tasks, task_named(benchmark.task).function)(scorer, items, settings)
    finally:
        model.image.read, model.bf16 = before
    add_custom_metrics(result, model, benchmark, items)
    departure = _departure(benchmark, overflow, items)
    result.protocol |= {"task": benchmark.task, "published_protocol": None if departure else benchmark.protocol}
    result.protocol |= {"not_comparable": departure, "shared_with_training": trained, "bf16": bf16}
    return result


def headline_metrics(benchmark: Benchmark) -> list[str]:
    perturbed = (f"{name}_r1" for name in benchmark.perturbations)
    return benchmark.show or [*TASKS[benchmark.task].headline, *perturbed, *benchmark.metrics]
