"""What a study's lines say, in sentences. Losses are named as wins are, and each number is one of the table's."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from hyplib.evaluation.names import benchmark_name, direction, metric_name, score_name
from hyplib.evaluation.statistics import NO_VERDICT
from hyplib.runs.tables import difference_text

_VERBS = {1: "wins", -1: "loses", 0: "differs"}


def outcome(line: Any) -> int | None:
    """1 for a clear win, -1 for a clear loss, 0 for a clear change in a control, and None if nothing is clear."""
    sign = {"higher": 1, "lower": -1}.get(line.verdict)
    return sign and sign * direction(line.metric)


def _named(lines: Sequence[Any], numbers: bool = True) -> str:
    by_benchmark: dict[str, list[str]] = {}
    for line in lines:
        by_benchmark.setdefault(line.benchmark, []).append(
            metric_name(line.metric) + f" {difference_text(line)}" * numbers
        )
    return " and on ".join(f"{benchmark_name(name)} ({'; '.join(scores)})" for name, scores in by_benchmark.items())


def _clear(lines: pd.DataFrame) -> list[str]:
    found = {sign: [line for line in lines.itertuples() if outcome(line) == sign] for sign in _VERBS}
    return [f"{_VERBS[sign]} on {_named(some)}" for sign, some in found.items() if some]


def verdicts(lines: pd.DataFrame) -> list[str]:
    """Every clear difference among the shown scores, row by row, and then the rows that have none."""
    said, level = [], dict[str, list[str]]()
    for (model, against), own in lines[lines.shown & lines.verdict.notna()].groupby(["model", "against"], sort=False):
        if (own.verdict == NO_VERDICT).all():
            said.append(f"Against “{against}”, “{model}” gets no verdict, since one of them has hardly trained.")
        elif clear := _clear(own):
            rest = " Its other scores show no clear difference." * (own.verdict == "no clear difference").any().item()
            said.append(f"Against “{against}”, “{model}” {'. It '.join(clear)}.{rest}")
        else:
            level.setdefault(against, []).append(f"“{model}”")
    return said + [f"Against “{against}”, no score clearly differs for {', '.join(x)}." for against, x in level.items()]


def _judged(line: Any, other: str, flipped: bool = False) -> str:
    """A model against another. A `flipped` line is the other's own, whose difference is that from the model."""
    if line.verdict == NO_VERDICT:
        return f"gets no verdict against {other}, since one of them has hardly trained"
    if (sign := outcome(line)) is None:
        return f"is not clearly different from {other}"
    if flipped and sign:
        return f"is {'worse' if sign > 0 else 'better'} than {other}, whose difference is {difference_text(line)}"
    return f"is {({1: 'better than', -1: 'worse than', 0: 'different from'})[sign]} {other}, by {difference_text(line)}"


def headline(lines: pd.DataFrame, model: str, scores: Sequence[tuple[str, str]], control: str | None) -> list[str]:
    """For each (benchmark, metric): a model's score beside its baseline's and its `control`'s, and both verdicts.

    The `control` is a row that is compared with the model, or a metric such as "shuffled_images".
    """
    said = []
    for benchmark, wanted in scores:
        shown = lines[lines.shown & (lines.benchmark == benchmark)].set_index(["model", "metric"], drop=False)
        metric = wanted if (model, wanted) in shown.index else shown.metric.iloc[0]
        own, better = shown.loc[model, metric], {1: "higher", -1: "lower", 0: "neither way"}[direction(metric)]
        beside = [f"{shown.value[own.against, metric]:.1f} for “{own.against}”"]
        judged = [_judged(own, f"“{own.against}”")]
        if (control, metric) in shown.index:
            beside.append(f"{shown.value[control, metric]:.1f} for “{control}”")
            judged.append(_judged(shown.loc[control, metric], f"“{control}”", flipped=True))
        elif (model, control) in shown.index:
            beside.append(f"{shown.value[model, control]:.1f} {metric_name(str(control))}")
        name = score_name(benchmark, metric)
        score = f"{name[0].upper()}{name[1:]} ({better} is better): {own.value:.1f}"
        said.append(f"{score}, beside {' and '.join(beside)}. It {', and '.join(judged)}.")
    return said


def costs(lines: pd.DataFrame, model: str) -> list[str]:
    """A sentence on where a model clearly loses to its baseline, if it does."""
    lost = [line for line in lines[lines.shown & (lines.model == model)].itertuples() if outcome(line) == -1]
    return [f"It loses on {_named(lost, numbers=False)}."] if lost else []
