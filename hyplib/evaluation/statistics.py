"""Scores with intervals. Every metric is kept as one value an image, so that images can be resampled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Values = NDArray[np.float64]
RESAMPLES = 2000


def by_image(outcomes: ArrayLike, owners: ArrayLike, images: int) -> Values:
    """One value for each image, whose mean is the mean of `outcomes` in percent.

    An image may own any number of outcomes. Its value is the mean plus its own pull on the mean, so sums and
    differences of metrics are sums and differences of these values.
    """
    outcomes, owners = 100 * np.asarray(outcomes, dtype=float), np.asarray(owners, dtype=int)
    mean = outcomes.mean()
    return mean + np.bincount(owners, outcomes - mean, images) * images / len(outcomes)


def relative_drop(clean: Values, perturbed: Values) -> Values:
    """100 (clean - perturbed) / clean, in the form of `by_image`."""
    share = perturbed.mean() / clean.mean()
    return 100 * (1 - share - (perturbed - share * clean) / clean.mean())


def interval(values: ArrayLike) -> tuple[float, float]:
    """The 95% bootstrap interval of the mean of (images,) or (seeds, images) values. Seeds are resampled too."""
    table = np.atleast_2d(np.asarray(values, dtype=float))
    seeds, images = table.shape
    rng, means = np.random.default_rng(0), []
    for _ in range(RESAMPLES // 50):
        by_seed = table[:, rng.integers(images, size=(50, images))].mean(-1).T  # (50, seeds)
        means.append(np.take_along_axis(by_seed, rng.integers(seeds, size=(50, seeds)), 1).mean(1))
    low, high = np.percentile(np.concatenate(means), [2.5, 97.5])
    return float(low), float(high)


def score_interval(metric: str, values: ArrayLike) -> tuple[float, float]:
    low, high = interval(values)
    if metric.endswith(("relative_drop", "above_shuffled")):  # these can be negative
        return low, high
    return max(low, 0.0), min(high, 600.0 if metric.endswith("rsum") else 100.0)


def verdict(low: float, high: float) -> str:
    """What the interval of a paired difference allows one to say."""
    return "higher" if low > 1e-9 else "lower" if high < -1e-9 else "no clear difference"


@dataclass
class Result:
    values: dict[str, Values]
    protocol: dict[str, Any]

    @property
    def metrics(self) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self.values.items()}

    def summary(self) -> dict[str, Any]:
        return {
            "metrics": {name: round(value, 4) for name, value in self.metrics.items()},
            "intervals": {name: [round(x, 4) for x in score_interval(name, v)] for name, v in self.values.items()},
            "protocol": self.protocol,
        }


def stacked(results: Sequence[Result], metric: str) -> Values:
    """(seeds, images)"""
    return np.stack([result.values[metric] for result in results])
