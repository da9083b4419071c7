"""One model on one benchmark."""

from typing import Any

from hyplib.config import Benchmark
from hyplib.data.readers import read_records
from hyplib.data.sources import check_images, image_paths, protocol_of, read_source
from hyplib.data.splits import say_common_captions
from hyplib.errors import HyplibError
from hyplib.evaluation.scorers import Scorer
from hyplib.evaluation.statistics import Result
from hyplib.evaluation.tasks import TASKS, check_records, owned_captions, task_named
from hyplib.models.model import Model
from hyplib.text.captions import is_speech

REVISION = 1  # raised by hand when a change alters any score, so that stored ones are measured again
PART_REVISIONS = {"clauses": 2, "windows": 2}  # raised in its place when only the scores that use this part change


def revised_parts(benchmark: Benchmark, items: list[Any]) -> str:
    """The parts that this score rests on and that have changed since format 1."""
    parts = [f" {part} {n}" for part, n in PART_REVISIONS.items() if part in (benchmark.scorer, benchmark.overflow)]
    # Format 1 took a transcript for one sentence, and so perturbed it in another way.
    spoken = bool(benchmark.perturbations) and any(map(is_speech, owned_captions(items, benchmark)[0]))
    return "".join(parts) + " spoken" * spoken


def read_benchmark(benchmark: Benchmark) -> list[Any]:
    task = task_named(benchmark.task)
    others = ("clauses", "entailment") if task.any_scorer else task.own_scorers
    if benchmark.scorer not in ("plain", *others):
        offered = " or ".join(["plain", *others])
        raise HyplibError(f"The task {benchmark.task} has only the {offered} scorer. Leave the scorer out.")
    if benchmark.perturbations and benchmark.task not in ("retrieval", "long-retrieval"):
        raise HyplibError(f"Perturbations belong to the retrieval tasks, not to {benchmark.task}. Leave them out.")
    needs_images = benchmark.task != "text-retrieval"
    items = read_source(benchmark, task.reads, needs_images)
    if task.reads == "records":
        check_records(items, benchmark)
        if benchmark.task not in ("classification", "hierarchy"):
            say_common_captions(items, benchmark.path)
    if needs_images:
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
