"""Lorentz, Poincare and Klein coordinates, for teaching and plots. They are float64: float32 fails by radius 10.

With k the curvature, both balls have radius 1 / sqrt(k) and the hyperboloid is <x, x> = -1 / k, time first.
The maps into coordinates are geoopt's. Its inverses clip silently, so those are written out here.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyplib.geometry.kernels import Curvature, _double, _polar, _root, distance, einstein_midpoint


def _geoopt() -> Any:
    # Training never needs geoopt, whose import takes half a second and warns about its own use of TorchScript.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*torch.jit.script")
        import geoopt
    return geoopt.manifolds


def _rescale(x: Tensor, radius: Callable[[Tensor], Tensor], curvature: Curvature) -> Tensor:
    """Keep the direction of `x`, and map its norm through `radius`, which is stated at curvature 1."""
    root = _root(curvature)
    norm, direction = _polar(x, root)
    return direction * (radius(norm) / root)[..., None]


def to_lorentz(u: Tensor, curvature: Curvature = 1.0) -> Tensor:
    """(..., d) -> (..., 1 + d). At curvature 1, (cosh(r), sinh(r) a) for radius r and direction a."""
    u = torch.nn.functional.pad(_double(u), (1, 0))
    return _geoopt().lorentz.math.expmap0(u, k=u.new_ones(()) / _root(curvature) ** 2)  # its k is 1 / curvature


def from_lorentz(x: Tensor, curvature: Curvature = 1.0) -> Tensor:
    """(..., 1 + d) -> (..., d). Only the space part is read."""
    return _rescale(x[..., 1:], torch.asinh, curvature)


def to_poincare(u: Tensor, curvature: Curvature = 1.0) -> Tensor:
    """(..., d) -> (..., d). At curvature 1, tanh(r / 2) a."""
    u = _double(u) / 2  # the ball's metric doubles lengths at the origin
    return _geoopt().stereographic.math.expmap0(u, k=-u.new_ones(()) * _root(curvature) ** 2)


def from_poincare(x: Tensor, curvature: Curvature = 1.0) -> Tensor:
    """(..., d) -> (..., d). A point on or outside the rim gives no finite vector."""
    return 2 * from_klein(x, curvature)


def to_klein(u: Tensor, curvature: Curvature = 1.0) -> Tensor:
    """(..., d) -> (..., d). At curvature 1, tanh(r) a."""
    return to_poincare(2 * _double(u), curvature)


def from_klein(x: Tensor, curvature: Curvature = 1.0) -> Tensor:
    """(..., d) -> (..., d). A point on or outside the rim gives no finite vector."""
    return _rescale(x, torch.atanh, curvature)


def geodesic(u: Tensor, v: Tensor, t: float | Tensor, curvature: Curvature = 1.0) -> Tensor:
    """The point a fraction t of the way from u to v: (..., d), (..., d), (...) -> (..., d), all tangent vectors.

    It is the midpoint with weights sinh((1 - t) d) and sinh(t d), so it is accurate wherever the kernels are.
    """
    ends = torch.stack(torch.broadcast_tensors(_double(u), _double(v)), dim=-2)
    length = distance(ends[..., 0, :], ends[..., 1, :], curvature) * _root(curvature)
    length = length.clamp_min(1e-12)[..., None]
    t = torch.as_tensor(_double(t) if isinstance(t, Tensor) else t, dtype=ends.dtype, device=ends.device)
    weights = (torch.stack([1 - t, t], dim=-1) * length).sinh() / length.sinh()
    return einstein_midpoint(ends, weights, curvature)
