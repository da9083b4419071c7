"""One model on one benchmark."""

from typing import Any

from hyplib.config import Benchmark
from hyplib.data.guided import read_guided
from hyplib.data.images import check_images, image_paths
from hyplib.data.questions import read_questions
from hyplib.data.readers import protocol_of, read_records, read_source, require, require_count
from hyplib.data.records import GuidedSet
from hyplib.data.splits import say_common_captions
from hyplib.errors import HyplibError
from hyplib.evaluation.scorers import Scorer
from hyplib.evaluation.statistics import Result
from hyplib.evaluation.tasks import TASKS, check_records, task_named
from hyplib.models.model import Model


def read_items(benchmark: Benchmark) -> list[Any]:
    """Records, questions or guided sets, as many as the benchmark's protocol demands."""
    kind = task_named(benchmark.task).reads
    if kind == "records":
        return read_source(benchmark, need_images=benchmark.task != "text-retrieval")
    require(benchmark)
    if benchmark.also:
        raise HyplibError(f"{benchmark.path}: `also` joins manifests, not questions or queries. Leave it out.")
    if kind == "guided":
        sets = read_guided(benchmark.path, benchmark.images, gallery=benchmark.gallery)
        require_count(benchmark, sum(len(one.queries) for one in sets))
        return [GuidedSet(one.name, one.queries[: benchmark.limit], one.gallery) for one in sets]
    split = benchmark.split or protocol_of(benchmark).split
    questions = read_questions(benchmark.path, benchmark.images, split=split, held_back=benchmark.held_back)
    require_count(benchmark, len(questions))
    return questions[: benchmark.limit]


def read_benchmark(benchmark: Benchmark) -> list[Any]:
    task = task_named(benchmark.task)
    others = ("clauses", "entailment") if task.any_scorer else task.own_scorers
    if benchmark.scorer not in ("plain", *others):
        offered = " or ".join(["plain", *others])
        raise HyplibError(f"The task {benchmark.task} has only the {offered} scorer. Leave the scorer out.")
    if benchmark.perturbations and benchmark.task not in ("retrieval", "long-retrieval"):
        raise HyplibError(f"Perturbations belong to the retrieval tasks, not to {benchmark.task}. Leave them out.")
    items = read_items(benchmark)
    if task.reads == "records":
        check_records(items, benchmark)
        if benchmark.task not in ("classification", "hierarchy"):
            say_common_captions(items, benchmark.path)
    if benchmark.task != "text-retrieval":
        check_images(image_paths(items), "A test set is never made smaller silently.")
    return items


def evaluate(model: Model, benchmark: Benchmark, items: list[Any] | None = None) -> Result:
    """Score `model`. `items` spares reading the benchmark again."""
    published = protocol_of(benchmark)
    bank = [record.image for record in read_records(benchmark.calibration)] if benchmark.calibration else None
    scorer = Scorer(model, benchmark.scorer, benchmark.overflow, bank)
    settings = benchmark.model_copy(update={"captions": benchmark.captions or published.captions})
    result = task_named(benchmark.task).run(scorer, read_benchmark(benchmark) if items is None else items, settings)
    changes = [
        getattr(benchmark, key) for key in ("count", "limit", "also", "held_back", "split", "captions", "prompts")
    ]
    unchanged = not any(changes) and (benchmark.scorer, benchmark.overflow) == ("plain", "cut")
    result.protocol |= {"task": benchmark.task, "published_protocol": benchmark.protocol if unchanged else None}
    if benchmark.calibration:
        result.protocol["calibration_source"] = benchmark.calibration
    return result


def headline_metrics(benchmark: Benchmark) -> list[str]:
    return benchmark.show or [*TASKS[benchmark.task].headline, *(f"{name}_r1" for name in benchmark.perturbations)]
