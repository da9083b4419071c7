"""Results as lines of a table: one for each metric of a model, with the paired difference from a baseline."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hyplib.evaluation.ratios import weighted_sum
from hyplib.evaluation.statistics import Result, difference_interval, score_interval, stacked, verdict

PROTOCOL_COLUMNS = (
    "gallery",
    "context_length",
    "truncated_percent",
    "scorer",
    "overflow",
    "shared_with_training",
    "not_comparable",
    "bf16",
)
DIFFERENCE_COLUMNS = ("difference", "difference_low", "difference_high", "verdict")


def _difference_columns(results: Sequence[Result], baseline: Sequence[Result], metric: str) -> dict[str, Any]:
    """The paired difference from the baseline, its interval and the verdict. All are NaN if there is none."""
    if not baseline or not all(metric in result.values for result in baseline):
        return dict.fromkeys(DIFFERENCE_COLUMNS, np.nan)
    differences = []
    for seed in range(max(len(results), len(baseline))):
        model_values = results[seed % len(results)].values[metric]
        baseline_values = baseline[seed % len(baseline)].values[metric]
        differences.append(weighted_sum([model_values, baseline_values], [1, -1]))
    low, high = difference_interval(metric, differences)
    return dict(zip(DIFFERENCE_COLUMNS, (stacked(differences).mean(), low, high, verdict(low, high)), strict=True))


def compared(results: Sequence[Result], baseline: Sequence[Result], shown: Sequence[str]) -> Iterator[dict[str, Any]]:
    """A line for each of a model's metrics: the score, its interval, the difference from a baseline and the protocol.

    `results` and `baseline` hold a result for each seed. A single result is paired with all seeds of the other side,
    and `baseline` may be empty. The metrics in `shown` come first, and are marked as the ones that tables show.
    """
    protocol = {key: results[0].protocol.get(key) for key in PROTOCOL_COLUMNS}
    for metric in dict.fromkeys([*shown, *results[0].values]):
        if not all(metric in result.values for result in results):
            continue
        seed_values = [result.values[metric] for result in results]
        seed_scores = stacked(seed_values).mean(1)
        low, high = score_interval(metric, seed_values)
        yield {
            "metric": metric,
            "shown": metric in shown,
            "value": seed_scores.mean(),
            "low": low,
            "high": high,
            "seeds": len(results),
            "seed_sd": seed_scores.std(ddof=1) if len(results) > 1 else np.nan,
            "seed_scores": seed_scores.round(4).tolist(),
            **_difference_columns(results, baseline, metric),
            **protocol,
        }
