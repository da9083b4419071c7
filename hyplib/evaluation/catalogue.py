"""The table of tasks. It imports no torch, so that the command line's help can list them at once."""

from typing import NamedTuple

from hyplib.errors import unknown


class Task(NamedTuple):
    function: str  # its name in tasks.py
    reads: str  # records, questions or guided
    headline: tuple[str, ...]
    any_scorer: bool = True
    own_scorers: tuple[str, ...] = ()


TASKS = {
    "retrieval": Task("retrieval", "records", ("i2t_r1", "t2i_r1")),
    "long-retrieval": Task("retrieval", "records", ("i2t_r1", "t2i_r1")),
    "text-retrieval": Task("text_retrieval", "records", ("map", "precision_at_r"), any_scorer=False),
    "mcq": Task("multiple_choice", "questions", ("accuracy", "affirmed", "negated", "hybrid", "shuffled_images")),
    "hard-negatives": Task("multiple_choice", "questions", ("accuracy", "shuffled_images")),
    "negation-pairs": Task("negation_pairs", "records", ("accuracy", "shuffled_images")),
    "classification": Task("classification", "records", ("top1",), any_scorer=False),
    "hierarchy": Task("hierarchy", "records", ("precision", "recall", "tau", "leaf_r1"), False, ("words", "gromov")),
    "taxonomy": Task("taxonomy", "records", ("right", "specificity", "mistake_distance", "top1"), any_scorer=False),
    "composed": Task("guided_retrieval", "guided", ("r10", "map10"), any_scorer=False),
    "sketch": Task("guided_retrieval", "guided", ("map",), any_scorer=False),
}


def task_named(name: str) -> Task:
    if name not in TASKS:
        raise unknown("task", name, TASKS)
    return TASKS[name]
