"""Metrics that keep each image's numerators and denominators, so that a bootstrap over images can recompute them."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]


class Ratios:
    """A metric that is a ratio of two sums over images, such as hits / questions, or a sum of such ratios.

    `parts` is (ratios, 2, images): what each image adds to every numerator and denominator.

    `per_image` is (images,), the linearised metric: each image gets the overall value plus its influence on it. So its
    mean is the metric. Where every image has one outcome, it holds those outcomes.

    Adding or subtracting a metric or a number, and multiplying or dividing by a number, give new `Ratios`. Any other
    arithmetic, and any NumPy function, would lose the parts and so raises a TypeError. Use `per_image` for those.
    """

    __array_ufunc__ = None  # NumPy then refuses ufuncs, and leaves `array + ratios` to `__radd__`

    def __init__(self, parts: ArrayLike) -> None:
        self.parts: Array = np.array(parts, dtype=float)
        numerators, denominators = self.parts.swapaxes(0, 1)  # (ratios, images) each
        overall = numerators.sum(-1, keepdims=True) / denominators.sum(-1, keepdims=True)
        influence = (numerators - overall * denominators) / denominators.mean(-1, keepdims=True)
        self.per_image: Array = (overall + influence).sum(0)

    def mean(self) -> float:
        """The value of the metric."""
        return float(self.per_image.mean())

    def __repr__(self) -> str:
        return f"Ratios(mean={self.mean():.4g}, images={len(self.per_image)})"

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("An array would lose the numerators and denominators of Ratios. Use its per_image.")

    def __add__(self, other: "Values | float") -> "Ratios":
        if isinstance(other, Ratios | np.ndarray):
            return weighted_sum([self, other], 1)
        if not isinstance(other, Real):
            return NotImplemented
        parts = self.parts.copy()
        parts[0, 0] += other * parts[0, 1]  # a / b + c = (a + c b) / b
        return Ratios(parts)

    def __mul__(self, factor: float) -> "Ratios":
        return weighted_sum([self], factor) if isinstance(factor, Real) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Ratios":
        return self * -1

    def __sub__(self, other: "Values | float") -> "Ratios":
        return self + -1.0 * other

    def __rsub__(self, other: Any) -> "Ratios":
        return -self + other

    def __truediv__(self, divisor: float) -> "Ratios":
        return self * (1 / divisor) if isinstance(divisor, Real) else NotImplemented


# One metric on one test set. A plain (images,) array serves where the metric is the mean of one value for each image.
Values = Ratios | Array


def parts_of(values: Values) -> Array:
    """A metric's (ratios, 2, images) parts. A plain array is one ratio, in which every image has the denominator 1."""
    return values.parts if isinstance(values, Ratios) else np.array([[values, np.ones(len(values))]])


def per_image(values: Values) -> Array:
    """A metric as an (images,) array with the same mean. The parts of `Ratios` are left behind."""
    return values.per_image if isinstance(values, Ratios) else np.asarray(values)


def weighted_sum(metrics: Sequence[Values], weights: ArrayLike) -> Ratios:
    """The sum of metrics of the same images, with a weight for each or one for all."""
    merged: dict[bytes, Array] = {}  # ratios with equal denominators add up to one ratio
    for values, weight in zip(metrics, np.broadcast_to(weights, len(metrics)), strict=True):
        for numerators, denominators in parts_of(values):
            ratio = merged.setdefault(denominators.tobytes(), np.stack([np.zeros_like(numerators), denominators]))
            ratio[0] += weight * numerators
    return Ratios(list(merged.values()))
