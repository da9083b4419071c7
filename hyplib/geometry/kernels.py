"""Hyperbolic kernels on tangent vectors at the origin.

A point is a vector whose norm is its geodesic radius, in a space of curvature -`curvature`. The formulas are
stated at curvature 1 for radius r, unit direction a and chord c = |a1 - a2|. They add positive terms where
the textbook forms subtract huge ones. Results are float32 or better whatever autocast says, and hold while
sqrt(curvature) * radius is below 300.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

Curvature = float | Tensor

TINY = 1e-30


def _double(x: Tensor) -> Tensor:
    # Apple's GPU has no float64, so there the computation runs on the CPU.
    return (x.cpu() if x.is_mps else x).double()


def _like(result: Tensor, *sources: Tensor) -> Tensor:
    """Move `result` to the device of `sources`, as float64 if any of them is float64 and otherwise as float32."""
    dtype = torch.float64 if any(x.dtype == torch.float64 for x in sources) else torch.float32
    return result.to(dtype).to(sources[0].device)


def _root(curvature: Curvature) -> Curvature:
    """sqrt(curvature), which scales lengths to curvature 1."""
    if isinstance(curvature, Tensor):
        return _double(curvature).sqrt()
    if not curvature > 0:
        raise ValueError(f"curvature is the positive k of a space of curvature -k, not {curvature}")
    return math.sqrt(curvature)


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1)


def _polar(u: Tensor, root: Curvature) -> tuple[Tensor, Tensor]:
    """Radius at curvature 1, (...), and direction, (..., d). The origin's direction is zero."""
    u = _double(u)
    norm = _norm(u).clamp_min(TINY)
    return norm * root, u / norm[..., None]


def _law_of_cosines(r1: Tensor, r2: Tensor, one_minus_cos: Tensor) -> Tensor:
    """The distance at curvature 1. Where it is 0, its gradient is taken as 0 and not as infinite."""
    sinh_half_squared = ((r1 - r2) / 2).sinh().square() + r1.sinh() * r2.sinh() * one_minus_cos / 2
    apart = sinh_half_squared != 0
    return 2 * sinh_half_squared.where(apart, 1.0).sqrt().asinh() * apart


def distance(u: Tensor, v: Tensor, curvature: Curvature = 1.0) -> Tensor:
    """Geodesic distance: (..., d), (..., d) -> (...).

    sinh^2(d / 2) = sinh^2((r1 - r2) / 2) + sinh(r1) sinh(r2) c^2 / 4
    """
    root = _root(curvature)
    r1, a1 = _polar(u, root)
    r2, a2 = _polar(v, root)
    one_minus_cos = _norm(a1 - a2).square() / 2  # for close pairs, the chord is more accurate than a dot product
    return _like(_law_of_cosines(r1, r2, one_minus_cos) / root, u, v)


def pairwise_distance(u: Tensor, v: Tensor, curvature: Curvature = 1.0) -> Tensor:
    """All distances, from one float64 matrix product: (..., n, d), (..., m, d) -> (..., n, m)."""
    root = _root(curvature)
    r1, a1 = _polar(u, root)
    r2, a2 = _polar(v, root)
    half1, half2 = _norm(a1).square() / 2, _norm(a2).square() / 2  # 1 / 2, but 0 at the origin
    one_minus_cos = half1[..., :, None] + half2[..., None, :] - a1 @ a2.mT
    one_minus_cos = one_minus_cos * (one_minus_cos > 1e-14)  # drops rounding error, which sinh^2(r) would magnify
    return _like(_law_of_cosines(r1[..., :, None], r2[..., None, :], one_minus_cos) / root, u, v)


def similarity(u: Tensor, v: Tensor, curvature: Curvature | None) -> Tensor:
    """(..., n, d), (..., m, d) -> (..., n, m): minus the geodesic distance, or the cosine if `curvature` is None."""
    if curvature is not None:
        return -pairwise_distance(u, v, curvature)
    dtype = torch.promote_types(u.dtype, torch.float32)
    with torch.autocast(u.device.type, enabled=False):
        return F.normalize(u.to(dtype), dim=-1) @ F.normalize(v.to(dtype), dim=-1).mT


def einstein_midpoint(u: Tensor, weights: Tensor | None = None, curvature: Curvature = 1.0) -> Tensor:
    """Weighted midpoint: (..., k, d), (..., k) -> (..., d). Weights are not negative and need not sum to 1.

    It is the weighted sum S of the hyperboloid points, rescaled onto the hyperboloid. For its direction m,
    S_time - |S_space| is the sum of w (exp(-r) + sinh(r) |a - m|^2 / 2), which cancels nothing.
    """
    root = _root(curvature)
    r, a = _polar(u, root)
    w = torch.ones_like(r) if weights is None else _double(weights)
    length, m = _polar(((w * r.sinh())[..., None, :] @ a).squeeze(-2), 1.0)
    one_minus_cos = _norm(a - m[..., None, :]).square() / 2
    one_minus_cos = one_minus_cos * (one_minus_cos > 1e-29)  # drops rounding error, which could outweigh exp(-r)
    time_plus_space = (w * r.cosh()).sum(-1) + length
    # Points that balance at the origin have no direction m, and nothing to cancel.
    time_minus_space = (w * ((-r).exp() + r.sinh() * one_minus_cos)).sum(-1).where(length > TINY, time_plus_space)
    radius = (length / (time_minus_space * time_plus_space).clamp_min(TINY**4).sqrt()).asinh()
    return _like(m * (radius / root)[..., None], u)


def exterior_angle(parent: Tensor, child: Tensor, curvature: Curvature = 1.0) -> Tensor:
    """Angle at `parent` between straight outward and the geodesic to `child`, in [0, pi]: (..., d) twice -> (...).

    atan2(tanh(r2) sin(theta), sinh(r2 - r1) / cosh(r2) - cosh(r1) tanh(r2) c^2 / 2)

    It is undefined for a parent at the origin or equal to its child. Both give 0: the child is entailed.
    """
    root = _root(curvature)
    r1, a1 = _polar(parent, root)
    r2, a2 = _polar(child, root)
    chord = _norm(a1 - a2)
    across = r2.tanh() * chord * _norm(a1 + a2) / 2
    outward = (r2 - r1).sinh() / r2.cosh() - r1.cosh() * r2.tanh() * chord.square() / 2
    defined = (r1 > 2 * TINY * root) & ((across != 0) | (outward != 0)) | outward.isnan()
    return _like(torch.atan2(across.where(defined, 0.0), outward.where(defined, 1.0)), parent, child)


def half_aperture(parent: Tensor, cone_constant: float = 1.0, curvature: Curvature = 1.0) -> Tensor:
    """Half the opening of the entailment cone at `parent`: (..., d) -> (...).

    arcsin(2K / sinh(r)), and pi / 2 (a saturated cone, which is a half-space) where the argument passes 1.
    """
    r, _ = _polar(parent, _root(curvature))
    saturated = r.sinh() <= 2 * cone_constant
    sine = 2 * cone_constant / r.sinh().where(~saturated, 4 * cone_constant + 1)
    return _like(sine.asin().where(~saturated, math.pi / 2), parent)
