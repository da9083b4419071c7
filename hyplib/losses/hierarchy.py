"""The hierarchy recipe's terms. `texts` is (n, levels, d), and `real` (n, levels) is false past a chain's end."""

from torch import Tensor

from hyplib.geometry.kernels import Curvature
from hyplib.geometry.scores import cone_excess


def _mean(values: Tensor, counted: Tensor) -> Tensor:
    return values.where(counted, 0.0).sum() / counted.sum().clamp_min(1)


def depth(radii: Tensor, real: Tensor, first: float, deepest: float) -> Tensor:
    """The squared error of (n, levels) radii, as a share of their span. Each chain spans it evenly, and counts once."""
    levels = real.sum(1, keepdim=True)
    errors = ((radii - first) / (deepest - first) - (real.cumsum(1) - 1) / (levels - 1).clamp_min(1)).square()
    return (errors.where(real, 0.0) / levels).sum(1).mean()


def cones(
    images: Tensor, pictured: Tensor, texts: Tensor, real: Tensor, cone_constant: float, curvature: Curvature
) -> Tensor:
    """How far each level lies outside the cone of the level above it, plus how far the photo lies outside each's."""
    levels = cone_excess(texts[:, :-1], texts[:, 1:], cone_constant, curvature).relu()
    photos = cone_excess(texts, images[:, None], cone_constant, curvature).relu()
    return _mean(levels, real[:, 1:]) + _mean(photos, real & pictured[:, None])
