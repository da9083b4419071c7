"""The hierarchy recipe's terms.

A *chain* is a list of texts from general to specific. `texts` is (n, levels, d), and the padding mask `real`,
(n, levels), is false past the end of a chain.
"""

from torch import Tensor

from hyplib.geometry.kernels import Curvature
from hyplib.losses.cones import cone_penalty


def _masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return values.where(mask, 0.0).sum() / mask.sum().clamp_min(1)


def depth(radii: Tensor, real: Tensor, first: float, deepest: float) -> Tensor:
    """The mean squared error of (n, levels) radii against targets spaced evenly from `first` to `deepest`.

    Errors are fractions of that range. Every chain spans all of it and has the same weight, whatever its length.
    """
    chain_lengths = real.sum(1, keepdim=True)
    depths = (radii - first) / (deepest - first)
    target_depths = (real.cumsum(1) - 1) / (chain_lengths - 1).clamp_min(1)
    errors = (depths - target_depths).square()
    return (errors.where(real, 0.0) / chain_lengths).sum(1).mean()


def cones(
    images: Tensor, has_image: Tensor, texts: Tensor, real: Tensor, cone_constant: float, curvature: Curvature
) -> Tensor:
    """The mean angle by which a text lies outside its parent's cone, plus that of an image outside its texts' cones.

    `images` is (n, d), and `has_image`, (n,), is false for a chain without an image.
    """
    constant = float(cone_constant * curvature**0.5)  # `cone_constant` is a length, so that flat space has cones too
    text_excess = cone_penalty(texts[:, :-1], texts[:, 1:], curvature, constant)
    image_excess = cone_penalty(texts, images[:, None], curvature, constant)
    return _masked_mean(text_excess, real[:, 1:]) + _masked_mean(image_excess, real & has_image[:, None])
