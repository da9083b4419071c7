"""A study's results as sentences. Losses are reported just as wins are, and every number is one of the table's.

`lines` is a study's DataFrame, as in `tables`.
"""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from hyplib.evaluation.names import benchmark_name, direction, metric_name, score_name
from hyplib.evaluation.statistics import NO_VERDICT
from hyplib.runs.tables import difference_text
from hyplib.text.captions import listed

_VERBS = {1: "wins", -1: "loses", 0: "differs"}  # by `_outcome`


def _outcome(line: Any) -> int | None:
    """The sign of a line's difference: 1 is a win, -1 a loss, 0 a change in a control metric, and None is unclear."""
    if line.verdict == "higher":
        return direction(line.metric)
    if line.verdict == "lower":
        return -direction(line.metric)
    return None


def _differences_by_benchmark(lines: Sequence[Any]) -> str:
    """A phrase such as "COCO (R@1 +2.0 [+1.0, +3.0]) and on ImageNet (accuracy +0.5 [+0.1, +0.9])"."""
    by_benchmark: dict[str, list[str]] = {}
    for line in lines:
        score = f"{metric_name(line.metric)} {difference_text(line)}"
        if direction(line.metric) < 0:
            score += ", where lower is better"
        by_benchmark.setdefault(line.benchmark, []).append(score)
    return " and on ".join(f"{benchmark_name(name)} ({'; '.join(scores)})" for name, scores in by_benchmark.items())


def _benchmark_names(lines: pd.DataFrame) -> str:
    return " or on ".join(map(benchmark_name, lines.benchmark.unique()))


def _clear_differences(lines: pd.DataFrame) -> list[str]:
    """A phrase each for the wins, the losses and the changes in control metrics, where there are any."""
    phrases = []
    for sign, verb in _VERBS.items():
        if matching := [line for line in lines.itertuples() if _outcome(line) == sign]:
            phrases.append(f"{verb} on {_differences_by_benchmark(matching)}")
    return phrases


def verdicts(lines: pd.DataFrame) -> list[str]:
    """Sentences on every clear difference among the shown scores, model by model, and then on the models with none."""
    sentences = []
    tied_models: dict[tuple[str, str], list[str]] = {}  # by their baseline and their benchmarks
    compared = lines[lines.shown & lines.verdict.notna()]
    for (model, against), model_lines in compared.groupby(["model", "against"], sort=False):
        benchmarks = _benchmark_names(model_lines)
        if (model_lines.verdict == NO_VERDICT).all():
            reason = "since one of them has hardly trained"
            sentences.append(f"Against “{against}”, “{model}” gets no verdict on {benchmarks}, {reason}.")
        elif phrases := _clear_differences(model_lines):
            unclear = model_lines[model_lines.verdict == "no clear difference"]
            rest = f" No other listed score on {_benchmark_names(unclear)} clearly differs." if len(unclear) else ""
            sentences.append(f"Against “{against}”, “{model}” {'. It '.join(phrases)}.{rest}")
        else:
            tied_models.setdefault((against, benchmarks), []).append(f"“{model}”")
    for (against, benchmarks), models in tied_models.items():
        sentences.append(f"Against “{against}”, no listed score on {benchmarks} clearly differs for {listed(models)}.")
    return sentences


def _comparison_sentence(line: Any) -> str:
    if line.verdict == NO_VERDICT:
        return f"It gets no verdict against “{line.against}”, since one of them has hardly trained."
    sign = _outcome(line)
    if sign is None:
        return f"It is not clearly different from “{line.against}”."
    relation = {1: "better than", -1: "worse than", 0: "different from"}[sign]
    return f"It is {relation} “{line.against}”, by {difference_text(line)}."


def _reversed_comparison(line: pd.Series) -> pd.Series:
    """Turn a line that compares a control with a model into one that compares the model with the control."""
    changes = {
        "against": line.model,
        "difference": -line.difference,
        "difference_low": -line.difference_high,
        "difference_high": -line.difference_low,
        "verdict": {"higher": "lower", "lower": "higher"}.get(line.verdict, line.verdict),
    }
    return pd.Series(line.to_dict() | changes)


def headline(lines: pd.DataFrame, model: str, scores: Sequence[tuple[str, str]], controls: Sequence[str]) -> list[str]:
    """A paragraph for each (benchmark, metric): a model's score beside its baseline's and its controls', with verdicts.

    A control is another model whose baseline is `model`, or a metric such as "shuffled_images". A metric that is not
    shown is replaced by the benchmark's first shown one.
    """
    paragraphs = []
    for benchmark, preferred_metric in scores:
        shown = lines[lines.shown & (lines.benchmark == benchmark)].set_index(["model", "metric"], drop=False)
        metric = preferred_metric if (model, preferred_metric) in shown.index else shown.metric.iloc[0]
        model_line = shown.loc[model, metric]

        comparisons = [model_line]
        control_metrics = []
        for control in controls:
            if (control, metric) in shown.index:
                comparisons.append(_reversed_comparison(shown.loc[control, metric]))
            if (model, control) in shown.index:
                control_metrics.append(control)
        other_scores = [f"{shown.value[line.against, metric]:.1f} for “{line.against}”" for line in comparisons]
        other_scores += [f"{shown.value[model, control]:.1f} {metric_name(control)}" for control in control_metrics]

        name = score_name(benchmark, metric)
        better = {1: "higher", -1: "lower", 0: "neither way"}[direction(metric)]
        heading = f"{name[0].upper()}{name[1:]} ({model_line.gallery:,} images; {better} is better)"
        sentences = " ".join(_comparison_sentence(line) for line in comparisons)
        paragraphs.append(
            f"{heading}: “{model}” has {model_line.value:.1f}, beside {listed(other_scores)}. {sentences}"
        )
    return paragraphs


def costs(lines: pd.DataFrame, model: str, besides: Sequence[tuple[str, str]] = ()) -> str:
    """A sentence on where a model clearly loses to its baseline, or "". It skips each (benchmark, metric) `besides`."""
    model_lines = lines[lines.shown & (lines.model == model)].itertuples()
    losses = [line for line in model_lines if _outcome(line) == -1 and (line.benchmark, line.metric) not in besides]
    return f"Against “{losses[0].against}”, it loses on {_differences_by_benchmark(losses)}." if losses else ""


def where_geometry_wins(leads: pd.DataFrame, test: str) -> str:
    """A sentence, which opens with `test`, on the trials that hyperbolic or flat space clearly wins.

    `leads` has a row for each `depth` and `dimensions`, with the verdict on hyperbolic space against flat space.
    """
    clauses = []
    for verdict, space in (("higher", "hyperbolic"), ("lower", "flat")):
        wins = leads[leads.verdict == verdict].itertuples()
        if trials := [f"at depth {trial.depth} in {trial.dimensions} dimensions" for trial in wins]:
            clauses.append(f"{space} space clearly wins {listed(trials)}")
    return f"{test} ({len(leads)} trials), {'; '.join(clauses) or 'neither hyperbolic nor flat space clearly wins'}."
