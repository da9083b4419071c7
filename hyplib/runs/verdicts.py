"""What a study's lines say, in sentences. Losses are named as wins are, and each number is one of the table's."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from hyplib.evaluation.names import benchmark_name, direction, metric_name, score_name
from hyplib.evaluation.statistics import NO_VERDICT
from hyplib.runs.tables import difference_text
from hyplib.text.captions import listed

_VERBS = {1: "wins", -1: "loses", 0: "differs"}


def outcome(line: Any) -> int | None:
    """1 for a clear win, -1 for a clear loss, 0 for a clear change in a control, and None if nothing is clear."""
    sign = {"higher": 1, "lower": -1}.get(line.verdict)
    return sign and sign * direction(line.metric)


def _named(lines: Sequence[Any]) -> str:
    by_benchmark: dict[str, list[str]] = {}
    for line in lines:
        remark = ", where lower is better" * (direction(line.metric) < 0)
        score = f"{metric_name(line.metric)} {difference_text(line)}{remark}"
        by_benchmark.setdefault(line.benchmark, []).append(score)
    return " and on ".join(f"{benchmark_name(name)} ({'; '.join(scores)})" for name, scores in by_benchmark.items())


def _tests(lines: pd.DataFrame) -> str:
    return " or on ".join(map(benchmark_name, lines.benchmark.unique()))


def _clear(lines: pd.DataFrame) -> list[str]:
    found = {sign: [line for line in lines.itertuples() if outcome(line) == sign] for sign in _VERBS}
    return [f"{_VERBS[sign]} on {_named(some)}" for sign, some in found.items() if some]


def verdicts(lines: pd.DataFrame) -> list[str]:
    """Every clear difference among the shown scores, row by row, and then the rows that have none."""
    said, level = [], dict[tuple[str, str], list[str]]()
    for (model, against), own in lines[lines.shown & lines.verdict.notna()].groupby(["model", "against"], sort=False):
        if (own.verdict == NO_VERDICT).all():
            why = "since one of them has hardly trained"
            said.append(f"Against “{against}”, “{model}” gets no verdict on {_tests(own)}, {why}.")
        elif clear := _clear(own):
            unclear = own[own.verdict == "no clear difference"]
            rest = f" No other score on {_tests(unclear)} clearly differs." if len(unclear) else ""
            said.append(f"Against “{against}”, “{model}” {'. It '.join(clear)}.{rest}")
        else:
            level.setdefault((against, _tests(own)), []).append(f"“{model}”")
    for (against, tests), models in level.items():
        said.append(f"Against “{against}”, no score on {tests} clearly differs for {listed(models)}.")
    return said


def _judged(line: Any) -> str:
    if line.verdict == NO_VERDICT:
        return f"gets no verdict against “{line.against}”, since one of them has hardly trained"
    if (sign := outcome(line)) is None:
        return f"is not clearly different from “{line.against}”"
    how = {1: "better than", -1: "worse than", 0: "different from"}[sign]
    return f"is {how} “{line.against}”, by {difference_text(line)}"


def _turned(line: pd.Series) -> pd.Series:
    """A control's line, as the model that it is compared with sees it."""
    turned = {"against": line.model, "difference": -line.difference}
    turned |= {"difference_low": -line.difference_high, "difference_high": -line.difference_low}
    turned["verdict"] = {"higher": "lower", "lower": "higher"}.get(line.verdict, line.verdict)
    return pd.Series(line.to_dict() | turned)


def headline(lines: pd.DataFrame, model: str, scores: Sequence[tuple[str, str]], controls: Sequence[str]) -> list[str]:
    """For each (benchmark, metric): a model's score beside its baseline's and its controls', and the verdicts.

    A control is a row that is compared with the model, or a metric such as "shuffled_images".
    """
    said = []
    for benchmark, wanted in scores:
        shown = lines[lines.shown & (lines.benchmark == benchmark)].set_index(["model", "metric"], drop=False)
        metric = wanted if (model, wanted) in shown.index else shown.metric.iloc[0]
        own, better = shown.loc[model, metric], {1: "higher", -1: "lower", 0: "neither way"}[direction(metric)]
        compared = [own, *(_turned(shown.loc[row, metric]) for row in controls if (row, metric) in shown.index)]
        beside = [f"{shown.value[line.against, metric]:.1f} for “{line.against}”" for line in compared]
        beside += [f"{shown.value[model, x]:.1f} {metric_name(x)}" for x in controls if (model, x) in shown.index]
        name = score_name(benchmark, metric)
        test = f"{name[0].upper()}{name[1:]} ({own.gallery:,} images; {better} is better)"
        judged = " ".join(f"It {_judged(line)}." for line in compared)
        said.append(f"{test}: “{model}” has {own.value:.1f}, beside {listed(beside)}. {judged}")
    return said


def costs(lines: pd.DataFrame, model: str, besides: Sequence[tuple[str, str]] = ()) -> str:
    """A sentence on where a model clearly loses to its baseline, if it does so `besides` these scores."""
    own = lines[lines.shown & (lines.model == model)].itertuples()
    lost = [line for line in own if outcome(line) == -1 and (line.benchmark, line.metric) not in besides]
    return f"Against “{lost[0].against}”, it loses on {_named(lost)}." if lost else ""


def where_geometry_wins(leads: pd.DataFrame, test: str) -> str:
    """`leads` has a row for each `depth` and `dimensions`, with the verdict on hyperbolic space against flat space."""
    said = []
    for verdict, space in (("higher", "hyperbolic"), ("lower", "flat")):
        won = leads[leads.verdict == verdict].itertuples()
        if places := [f"at depth {trial.depth} in {trial.dimensions} dimensions" for trial in won]:
            said.append(f"{space} space clearly wins {listed(places)}")
    return f"{test} ({len(leads)} trials), {'; '.join(said) or 'neither hyperbolic nor flat space clearly wins'}."
