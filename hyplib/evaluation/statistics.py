"""Scores with intervals. Every metric is kept as one value an image, so that images can be resampled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Values = NDArray[np.float64]
NO_VERDICT = "no verdict"  # on a model that has hardly trained
RESAMPLES = 2000
Z = 1.96  # standard deviations that hold 95%


class Ratios(np.ndarray):
    """One value an image, whose mean is a sum of ratios such as hits / questions.

    `parts` is (ratios, 2, images): each image's share of every numerator and denominator, which the bootstrap needs.
    """

    parts: Values | None = None

    def __array_wrap__(self, array: Any, *_: Any) -> Any:
        return np.asarray(array)[()]  # arithmetic gives plain arrays and numbers

    def __sub__(self, other: Any) -> Any:
        return weighted_sum([self, other], [1, -1]) if isinstance(other, Ratios) else super().__sub__(other)


def of_parts(parts: ArrayLike) -> Values:
    """An image's value is the whole's, plus the image's own pull on it."""
    sums, counts = np.asarray(parts, dtype=float).swapaxes(0, 1)
    means = sums.sum(-1, keepdims=True) / counts.sum(-1, keepdims=True)
    values = (means + (sums - means * counts) / counts.mean(-1, keepdims=True)).sum(0).view(Ratios)
    values.parts = np.stack([sums, counts], axis=1)
    return values


def parts_of(values: Any) -> Values:
    return np.array([[values, np.ones(len(values))]]) if getattr(values, "parts", None) is None else values.parts


def weighted_sum(metrics: Sequence[Values], weights: ArrayLike) -> Values:
    pairs = zip(metrics, np.broadcast_to(weights, len(metrics)), strict=True)
    merged: dict[bytes, Values] = {}  # ratios of one denominator add up to one ratio
    for sums, counts in np.concatenate([parts_of(values) * [[weight], [1]] for values, weight in pairs]):
        merged.setdefault(counts.tobytes(), np.stack([0 * sums, counts]))[0] += sums
    return of_parts(list(merged.values()))


def by_image(outcomes: ArrayLike, owners: ArrayLike, images: int) -> Values:
    """One value for each image, whose mean is the mean of `outcomes` in percent. An image may own any number."""
    outcomes, owners = 100 * np.asarray(outcomes, dtype=float), np.asarray(owners, dtype=int)
    return of_parts([[np.bincount(owners, outcomes, images), np.bincount(owners, minlength=images)]])


def relative_drop(clean: Values, perturbed: Values) -> Values:
    """100 (clean - perturbed) / clean, in the form of `by_image`."""
    return of_parts([[100 * (clean - perturbed), clean]])


def interval(values: Any) -> tuple[float, float]:
    """The 95% bootstrap interval of the mean of (images,) values, or of a row of them for each seed.

    Images and seeds are resampled, and each ratio is taken anew. A resample that holds none of its outcomes is dropped.
    """
    rows = [parts_of(row) for row in (values if np.ndim(values[0]) else [values])]
    seeds, images = len(rows), rows[0].shape[-1]
    rng, means = np.random.default_rng(0), []
    for _ in range(RESAMPLES // 50):
        places = rng.integers(images, size=(50, images)) + images * np.arange(50)[:, None]
        drawn = np.bincount(places.ravel(), minlength=places.size).reshape(places.shape).astype(float)
        with np.errstate(divide="ignore", invalid="ignore"):
            by_seed = np.stack([(drawn @ parts[:, 0].T / (drawn @ parts[:, 1].T)).sum(1) for parts in rows], axis=1)
            means.append(np.take_along_axis(by_seed, rng.integers(seeds, size=(50, seeds)), 1).mean(1))
    low, high = np.percentile((found := np.concatenate(means))[np.isfinite(found)], [2.5, 97.5])
    return float(low), float(high)


def _limits(metric: str) -> tuple[float, float]:
    if metric.endswith("relative_drop"):
        return -np.inf, 100
    if metric == "mistake_distance":
        return 0, np.inf
    return -100 if metric.endswith(("above_shuffled", "tau")) else 0, 600 if metric.endswith("rsum") else 100


def _bounded(values: Any, least: float, most: float) -> tuple[float, float]:
    """The bootstrap's interval within limits. Near one, a sample may lack the very outcomes that would widen it.

    So where fewer than ten images' worth of them were seen, the interval also spans Agresti and Coull's (1998).
    """
    rows = values if np.ndim(values[0]) else [values]
    low, high = interval(values)
    images, span = int(parts_of(rows[0])[:, 1].any(0).sum()), most - least
    share = (np.mean(rows) - least) / span if np.isfinite(span) else np.nan
    edge = min(share, 1 - share)
    if images * edge < 10 and (least == 0 or edge < 0.25):  # the middle of a signed range is no limit
        centre = (images * share + Z**2 / 2) / (images + Z**2)
        reach = Z * np.sqrt(centre * (1 - centre) / (images + Z**2))
        low, high = min(low, least + span * (centre - reach)), max(high, least + span * (centre + reach))
    if high - low < 1e-9:  # all images agree. The share that would not is below this, at the same confidence.
        reach = 100 * (1 - 0.05 ** (1 / images))
        low, high = low - reach, high + reach
    return float(max(low, least)), float(min(high, most))


def score_interval(metric: str, values: Any) -> tuple[float, float]:
    return _bounded(values, *_limits(metric))


def difference_interval(metric: str, differences: Any) -> tuple[float, float]:
    least, most = _limits(metric)
    return _bounded(differences, least - most, most - least)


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

    def as_stored(self) -> dict[str, Any]:
        """The form that a run folder's score files have."""
        parts = {metric: parts_of(values).tolist() for metric, values in self.values.items()}
        return {"protocol": self.protocol, "parts": parts}

    @staticmethod
    def from_stored(stored: dict[str, Any]) -> "Result":
        return Result({metric: of_parts(parts) for metric, parts in stored["parts"].items()}, stored["protocol"])


def stacked(results: Sequence[Result], metric: str) -> Values:
    """(seeds, images)"""
    return np.stack([result.values[metric] for result in results])
