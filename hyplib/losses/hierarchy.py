"""The hierarchy recipe's terms. `texts` is (n, levels, d), and `real` (n, levels) is false past a chain's end."""

import torch
from torch import Tensor

from hyplib.geometry.kernels import Curvature
from hyplib.geometry.scores import cone_excess


def _mean(values: Tensor, counted: Tensor) -> Tensor:
    return values.where(counted, 0.0).sum() / counted.sum().clamp_min(1)


def depth(radii: Tensor, real: Tensor, first: float, deepest: float) -> Tensor:
    """The squared error of (n, levels) radii against evenly spaced ones, as a share of their span."""
    wanted = torch.linspace(0, 1, radii.shape[1], device=radii.device)
    return _mean(((radii - first) / (deepest - first) - wanted).square(), real)


def cones(
    images: Tensor, pictured: Tensor, texts: Tensor, real: Tensor, cone_constant: float, curvature: Curvature
) -> Tensor:
    """How far each level lies outside the cone of the level above it, plus how far the photo lies outside each's."""
    levels = cone_excess(texts[:, :-1], texts[:, 1:], cone_constant, curvature).relu()
    photos = cone_excess(texts, images[:, None], cone_constant, curvature).relu()
    return _mean(levels, real[:, 1:]) + _mean(photos, real & pictured[:, None])
