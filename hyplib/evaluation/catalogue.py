"""The table of tasks. It imports no torch, NumPy or pandas, so that the command line's help can list them quickly."""

from typing import Literal, NamedTuple

from hyplib.errors import unknown


class Task(NamedTuple):
    """How a task is computed, which data it takes, and which of its metrics are reported first."""

    function_name: str  # in tasks.py. A name and not the function, because that module imports torch
    reads: Literal["records", "questions", "guided"]  # its items: `Record`s, `Question`s or `GuidedSet`s
    headline: tuple[str, ...]  # the metrics that tables show by default
    extra_scorers: tuple[str, ...] = ()  # the scorers that it accepts besides "plain"
    reads_images: bool = True
    perturbs: bool = False  # whether it takes a benchmark's `perturbations`


_MATCHING_SCORERS = ("clauses", "entailment")  # for the tasks that match texts with images

TASKS = {
    "retrieval": Task("retrieval", "records", ("i2t_r1", "t2i_r1"), _MATCHING_SCORERS, perturbs=True),
    "long-retrieval": Task("retrieval", "records", ("i2t_r1", "t2i_r1"), _MATCHING_SCORERS, perturbs=True),
    "text-retrieval": Task("text_retrieval", "records", ("map", "precision_at_r"), reads_images=False),
    "originals": Task(
        "find_originals",
        "records",
        ("mean_rank", "rank_variance"),
        ("cosine", "entailment"),
        reads_images=False,
        perturbs=True,
    ),
    "mcq": Task(
        "multiple_choice",
        "questions",
        ("accuracy", "affirmed", "negated", "hybrid", "shuffled_images"),
        _MATCHING_SCORERS,
    ),
    "hard-negatives": Task("multiple_choice", "questions", ("accuracy", "shuffled_images"), _MATCHING_SCORERS),
    "negation-pairs": Task("negation_pairs", "records", ("accuracy", "shuffled_images"), _MATCHING_SCORERS),
    "classification": Task("classification", "records", ("top1",)),
    "hierarchy": Task("hierarchy", "records", ("precision", "recall", "tau", "leaf_r1"), ("words", "gromov")),
    "taxonomy": Task("taxonomy", "records", ("right", "specificity", "mistake_distance", "top1")),
    "composed": Task("guided_retrieval", "guided", ("r10", "map10")),
    "sketch": Task("guided_retrieval", "guided", ("map",)),
}


def task_named(name: str) -> Task:
    if name not in TASKS:
        raise unknown("task", name, TASKS)
    return TASKS[name]
