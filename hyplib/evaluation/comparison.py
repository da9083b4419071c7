"""Results side by side: a line for each model and metric, with its paired difference from a baseline."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hyplib.evaluation.statistics import Result, difference_interval, score_interval, stacked, verdict, weighted_sum

PROTOCOL_COLUMNS = (
    *("gallery", "context_length", "truncated_percent", "scorer", "overflow", "shared_with_training"),
    *("not_comparable", "bf16"),
)
DIFFERENCE_COLUMNS = ("difference", "difference_low", "difference_high", "verdict")


def compared(own: Sequence[Result], baseline: Sequence[Result], shown: Sequence[str]) -> Iterator[dict[str, Any]]:
    """`own` and `baseline` hold a result for each seed. A single one stands for all seeds, and none for no baseline."""
    for metric in dict.fromkeys([*shown, *own[0].values]):
        if not all(metric in result.values for result in own):
            continue
        scores = stacked(own, metric).mean(1)
        low, high = score_interval(metric, [result.values[metric] for result in own])
        line = {"metric": metric, "shown": metric in shown, "value": scores.mean(), "low": low, "high": high}
        line |= {"seeds": len(own), "seed_sd": scores.std(ddof=1) if len(own) > 1 else np.nan}
        line |= dict.fromkeys(DIFFERENCE_COLUMNS, np.nan)
        if baseline and all(metric in result.values for result in baseline):
            pairs = [(own[i % len(own)], baseline[i % len(baseline)]) for i in range(max(len(own), len(baseline)))]
            differences = [weighted_sum([result.values[metric] for result in pair], [1, -1]) for pair in pairs]
            low, high = difference_interval(metric, differences)
            line |= zip(DIFFERENCE_COLUMNS, (np.mean(differences), low, high, verdict(low, high)), strict=True)
        yield line | {key: own[0].protocol.get(key) for key in PROTOCOL_COLUMNS}
