"""Scores with 95% intervals. Every metric is kept image by image, so that a bootstrap can resample the images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from hyplib.evaluation.names import is_percentage
from hyplib.evaluation.ratios import Array, Ratios, Values, parts_of, per_image

NO_VERDICT = "no verdict"  # stands in for the verdict on a model that has hardly trained
RESAMPLES = 2000
RESAMPLES_AT_ONCE = 50
Z = 1.96  # 95% of a normal distribution lies within this many standard deviations


def by_image(outcomes: ArrayLike, owners: ArrayLike, images: int, scale: float = 100) -> Ratios:
    """The mean of `outcomes` times `scale`, so by default in percent, as a metric over a test set of so many `images`.

    `owners` is the index of each outcome's image. An image may have any number of outcomes, or none.
    """
    scaled = scale * np.asarray(outcomes, dtype=float)
    owners = np.asarray(owners, dtype=int)
    totals = np.bincount(owners, weights=scaled, minlength=images)
    counts = np.bincount(owners, minlength=images)
    return Ratios([[totals, counts]])


def relative_drop(clean: Values, perturbed: Values) -> Ratios:
    """The metric 100 (clean - perturbed) / clean.

    `Ratios` cannot hold a ratio of ratios, so the numerator and the denominator are both linearised.
    """
    return Ratios([[100 * per_image(clean - perturbed), per_image(clean)]])


def stacked(seed_values: Sequence[Values]) -> Array:
    """One metric's per-image values for several seeds, as (seeds, images)."""
    return np.stack([per_image(values) for values in seed_values])


def _by_seed(values: Any) -> Sequence[Values]:
    """A metric for each seed, from either that or a single metric."""
    if isinstance(values, Ratios):
        return [values]
    has_seeds = isinstance(values[0], Ratios) or np.ndim(values[0]) > 0
    return values if has_seeds else [values]


def _resampled(parts: Array, counts: Array) -> Array:
    """A metric's value in each resample. `counts` is (resamples, images): how often each image was drawn."""
    numerators = counts @ parts[:, 0].T
    denominators = counts @ parts[:, 1].T
    return (numerators / denominators).sum(1)


def interval(values: Any) -> tuple[float, float]:
    """The 95% bootstrap interval of a metric: `Ratios` or an (images,) array, or one of those for each seed.

    Images and seeds are resampled, and every ratio is recomputed. A resample that leaves one undefined, because it
    draws none of that ratio's outcomes, is dropped.
    """
    seed_parts = [parts_of(row) for row in _by_seed(values)]
    seeds = len(seed_parts)
    images = seed_parts[0].shape[-1]
    rng = np.random.default_rng(0)
    batches = []
    for _ in range(RESAMPLES // RESAMPLES_AT_ONCE):
        drawn_images = rng.integers(images, size=(RESAMPLES_AT_ONCE, images))
        drawn_seeds = rng.integers(seeds, size=(RESAMPLES_AT_ONCE, seeds))
        # With a range of bins for each resample, one bincount serves them all.
        bins = drawn_images + images * np.arange(RESAMPLES_AT_ONCE)[:, None]
        counts = np.bincount(bins.ravel(), minlength=bins.size).reshape(bins.shape).astype(float)
        with np.errstate(divide="ignore", invalid="ignore"):
            seed_scores = np.stack([_resampled(parts, counts) for parts in seed_parts], axis=1)
            batches.append(np.take_along_axis(seed_scores, drawn_seeds, 1).mean(1))
    scores = np.concatenate(batches)
    low, high = np.percentile(scores[np.isfinite(scores)], [2.5, 97.5])
    return float(low), float(high)


def _metric_range(metric: str) -> tuple[float, float]:
    """The lowest and the highest value that a metric can take."""
    if metric.endswith("relative_drop"):
        return -np.inf, 100
    if not is_percentage(metric):
        return 0, np.inf
    if metric.endswith(("above_shuffled", "tau")):
        return -100, 100
    if metric.endswith("rsum"):
        return 0, 600
    return 0, 100


def _agresti_coull(proportion: float, trials: int) -> tuple[float, float]:
    """The 95% interval of a binomial proportion (Agresti and Coull, 1998)."""
    centre = (trials * proportion + Z**2 / 2) / (trials + Z**2)
    margin = Z * np.sqrt(centre * (1 - centre) / (trials + Z**2))
    return centre - margin, centre + margin


def _bounded_interval(values: Any, lowest: float, highest: float) -> tuple[float, float]:
    """The bootstrap interval of a metric whose range is `lowest` to `highest`, widened where it would be too narrow.

    Near an end of the range, a sample may lack the very outcomes that would widen the interval. So where fewer than
    ten images' worth of them were seen, the interval also covers Agresti and Coull's.
    """
    seed_values = _by_seed(values)
    low, high = interval(values)
    denominators = parts_of(seed_values[0])[:, 1]
    images = int(denominators.any(0).sum())  # only those that have an outcome
    span = highest - lowest
    if np.isfinite(span):
        proportion = (stacked(seed_values).mean() - lowest) / span
        to_nearer_end = min(proportion, 1 - proportion)
        # A value near the middle of a signed range is not near an end, however few the images are.
        if images * to_nearer_end < 10 and (lowest == 0 or to_nearer_end < 0.25):
            low_proportion, high_proportion = _agresti_coull(proportion, images)
            low = min(low, lowest + span * low_proportion)
            high = max(high, lowest + span * high_proportion)
    if high - low < 1e-9:
        # All images agree. This is the upper end of the exact interval for the percentage that would disagree.
        margin = 100 * (1 - 0.025 ** (1 / images))
        low -= margin
        high += margin
    return float(max(low, lowest)), float(min(high, highest))


def score_interval(metric: str, values: Any) -> tuple[float, float]:
    """The 95% interval of a score, within the range of the metric of that name. `values` is as for `interval`."""
    return _bounded_interval(values, *_metric_range(metric))


def _clopper_pearson(successes: float, trials: float) -> tuple[float, float]:
    """The exact 95% interval of a binomial count's expectation."""
    failures = trials - successes
    low = betaincinv(successes, failures + 1, 0.025) if successes > 1e-9 else 0.0
    high = betaincinv(successes + 1, failures, 0.975) if failures > 1e-9 else 1.0
    return trials * low, trials * high


def _discordant_interval(differences: Any) -> tuple[float, float] | None:
    """An interval for a paired difference that stays valid when the models differ on few images. None if on none.

    It spans two intervals. One combines the exact intervals of the rates of wins and of losses, as Newcombe (1998)
    does for two proportions. The other is for the share of wins among the discordant images, so it holds zero unless
    the sign test rejects.
    """
    seed_parts = np.stack([parts_of(values) for values in _by_seed(differences)])  # (seeds, ratios, 2, images)
    numerators = seed_parts[:, :, 0]
    denominators = seed_parts[:, :, 1]
    images = int(denominators.any((0, 1)).sum())
    contributions = (numerators / denominators.sum(-1, keepdims=True)).sum(1).mean(0)  # they add up to the difference
    total = np.abs(contributions).sum()
    if not total > 1e-9:
        return None
    # Differences of unequal size count as fewer wins and losses of one typical size.
    size = np.square(contributions).sum() / total
    wins = contributions.clip(min=0).sum() / size
    losses = -contributions.clip(max=0).sum() / size

    fewest_wins, most_wins = _clopper_pearson(wins, images)
    fewest_losses, most_losses = _clopper_pearson(losses, images)
    low = wins - losses - np.hypot(wins - fewest_wins, most_losses - losses)
    high = wins - losses + np.hypot(most_wins - wins, losses - fewest_losses)

    discordant = wins + losses
    fewest_wins, most_wins = _clopper_pearson(wins, discordant)
    return size * min(low, 2 * fewest_wins - discordant), size * max(high, 2 * most_wins - discordant)


def difference_interval(metric: str, differences: Any) -> tuple[float, float]:
    """The 95% interval of a paired difference between two models' scores."""
    lowest, highest = _metric_range(metric)
    span = highest - lowest
    low, high = _bounded_interval(differences, -span, span)
    if discordant := _discordant_interval(differences):
        low = max(-span, min(low, discordant[0]))
        high = min(span, max(high, discordant[1]))
    return float(low), float(high)


def verdict(low: float, high: float) -> str:
    """The verdict on a paired difference: "higher" or "lower" if its interval excludes zero."""
    if low > 1e-9:
        return "higher"
    if high < -1e-9:
        return "lower"
    return "no clear difference"


@dataclass
class Result:
    """One model's scores on one benchmark."""

    values: dict[str, Values]  # by the metric's name
    protocol: dict[str, Any]  # the conditions of the measurement, such as the gallery's size

    @property
    def metrics(self) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self.values.items()}

    def summary(self) -> dict[str, Any]:
        """The rounded metrics, their 95% intervals and the protocol, ready for JSON."""
        metrics = {name: round(value, 4) for name, value in self.metrics.items()}
        intervals = {}
        for name, values in self.values.items():
            low, high = score_interval(name, values)
            intervals[name] = [round(low, 4), round(high, 4)]
        return {"metrics": metrics, "intervals": intervals, "protocol": self.protocol}

    def as_stored(self) -> dict[str, Any]:
        """The contents of a score file in a run folder."""
        parts = {metric: parts_of(values).tolist() for metric, values in self.values.items()}
        return {"protocol": self.protocol, "parts": parts}

    @staticmethod
    def from_stored(stored: dict[str, Any]) -> "Result":
        return Result({metric: Ratios(parts) for metric, parts in stored["parts"].items()}, stored["protocol"])
