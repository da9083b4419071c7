"""Hyperbolic kernels on tangent vectors at the origin.

A point is a vector whose norm is its geodesic radius, in a space of curvature -`curvature`. The formulas are
stated at curvature 1 for radius r, unit direction a and chord c = |a1 - a2|. They add positive terms where
the textbook forms subtract huge ones. Results are float32 or better whatever autocast says, and hold while
sqrt(curvature) * radius is below 300.
"""

import math
from typing import Any

import torch
from torch import Tensor

Curvature = float | Tensor

TINY = 1e-30
# One float32 product serves pairs with 1 - cos above CLOSE_PAIR, at radii whose gradients do not underflow.
CLOSE_PAIR = 1e-2
FLOAT32_RADIUS = 30.0
# Looking for close pairs makes the processor wait for a GPU. Up to so many pairs, float64 for all is used there.
GPU_FLOAT64_PAIRS = 2**24


def _double(x: Tensor) -> Tensor:
    # Apple's GPU has no float64, so these steps visit the processor there.
    return (x.cpu() if x.is_mps else x).double()


def _like(result: Tensor, *sources: Tensor) -> Tensor:
    dtype = torch.float64 if any(x.dtype == torch.float64 for x in sources) else torch.float32
    return result.to(dtype).to(sources[0].device)


def _root(curvature: Curvature) -> Curvature:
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


class _Acosh1p(torch.autograd.Function):
    """acosh(1 + z), accurate near 0, where the gradient is taken as 0 and not as infinite."""

    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        sinh = (z + 2).sqrt_().mul_(z.sqrt())
        result = (z + sinh).log1p_()
        ctx.save_for_backward(sinh.reciprocal_().nan_to_num_(nan=math.nan, posinf=0.0))
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * ctx.saved_tensors[0]


def _law_of_cosines(r1: Tensor, r2: Tensor, one_minus_cos: Tensor) -> Tensor:
    """cosh(d) - 1 at curvature 1."""
    return 2 * ((r1 - r2) / 2).sinh().square() + r1.sinh() * r2.sinh() * one_minus_cos


class _Triangle(torch.autograd.Function):
    """Two points' norms, and 1 - cos of their angle. By hand, the backward pass makes few copies of the points."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (n1, a1), (n2, a2) = _polar(u, 1.0), _polar(v, 1.0)
        chord = a1 - a2
        one_minus_cos = _norm(chord).square() / 2
        ctx.save_for_backward(n1, a1, n2, a2, chord, one_minus_cos)
        return n1, n2, one_minus_cos

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, to_n1: Tensor, to_n2: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        n1, a1, n2, a2, chord, one_minus_cos = ctx.saved_tensors

        def to_point(norm: Tensor, direction: Tensor, to_norm: Tensor, sign: int) -> Tensor:
            outward = to_norm - (grad * one_minus_cos).sum_to_size(norm.shape) / norm
            across = (chord * (sign * grad / norm)[..., None]).sum_to_size(direction.shape)
            return across.addcmul_(direction, outward[..., None])

        return to_point(n1, a1, to_n1, 1), to_point(n2, a2, to_n2, -1)


def _paired(u: Tensor, v: Tensor, root: Curvature) -> Tensor:
    """cosh(d) - 1 from the chord, which keeps the digits that a product loses on close pairs."""
    n1, n2, one_minus_cos = _Triangle.apply(_double(u), _double(v))
    return _law_of_cosines(n1 * root, n2 * root, one_minus_cos)


def distance(u: Tensor, v: Tensor, curvature: Curvature = 1.0) -> Tensor:
    """Geodesic distance: (..., d), (..., d) -> (...).

    sinh^2(d / 2) = sinh^2((r1 - r2) / 2) + sinh(r1) sinh(r2) c^2 / 4
    """
    root = _root(curvature)
    return _like(_Acosh1p.apply(_paired(u, v, root)) / root, u, v)


def _reduced_precision(u: Tensor) -> bool:
    """Whether PyTorch has been allowed to round float32 products to TF32 or bfloat16."""
    backend: Any = torch.backends.cuda if u.is_cuda else torch.backends.mkldnn
    try:
        return backend.matmul.fp32_precision in ("tf32", "bf16")
    except AttributeError:  # before PyTorch 2.9
        return torch.get_float32_matmul_precision() != "highest"


class _DistanceOfProduct(torch.autograd.Function):
    """acosh(1 + z) / root, for z = left @ right.mT > 0. By hand, the backward pass is little more than two products."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, v: Tensor, root: Tensor, z: Tensor, *sides: Tensor) -> Tensor:
        spare = z.sqrt()
        sinh = (z + 2).sqrt_().mul_(spare)  # z (z + 2) would overflow
        # log1p(y) is the log of the rounded 1 + y, plus what rounding lost over 1 + y. That takes a third of the time.
        rounded = z.add_(sinh) + 1
        z.sub_(torch.sub(rounded, 1, out=spare)).div_(rounded).add_(rounded.log_())
        ctx.save_for_backward(u, v, root, sinh, z, *sides)
        return torch.div(z, root, out=spare)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        u, v, root, sinh, unscaled, left, right, n1, n2 = ctx.saved_tensors

        def to_points(x: Tensor, norm: Tensor, to_side: Tensor, sign: int, to_height: Tensor) -> tuple[Tensor, Tensor]:
            """The gradient of x and x's share of root's, from those of sinh(r) a and of cosh(r) - 1."""
            r, to_space = norm * root, to_side[..., :-2]
            stretch, outward = r.sinh() / norm, sign * torch.linalg.vecdot(to_space, x)[..., None] / norm
            to_radius = outward * r.cosh() + to_height * r.sinh()
            to_x = (to_space * (sign * stretch / root)).addcmul_(x, (to_radius - outward * stretch / root) / norm)
            return to_x.sum_to_size(x.shape), (to_radius * norm).sum() / root

        with torch.autocast(grad.device.type, enabled=False):
            to_z = grad / sinh
            to_left, to_right = to_z @ right, to_z.mT @ left
            to_u, from_u = to_points(u, n1, to_left, -1, to_left[..., -2:-1])
            to_v, from_v = to_points(v, n2, to_right, 1, to_right[..., -2:].sum(-1, keepdim=True))
            to_root = from_u + from_v - torch.mul(grad, unscaled, out=to_z).sum() / root.square()
        return to_u, to_v, to_root, *[None] * 5


def _pairwise_float32(u: Tensor, v: Tensor, root: Curvature) -> Tensor | None:
    """The distances from one float32 product, or None where a float64 one is needed."""
    if torch.float64 in (u.dtype, v.dtype) or _reduced_precision(u) or not (u.numel() and v.numel()):
        return None
    if u.is_cuda and u.shape[:-1].numel() * v.shape[-2] <= GPU_FLOAT64_PAIRS:
        return None
    u, v = u.float(), v.float()
    scale = _like(root, u) if isinstance(root, Tensor) else u.new_full((), root)
    with torch.no_grad():
        n1, n2 = _norm(u)[..., None].clamp_min(1e-15), _norm(v)[..., None].clamp_min(1e-15)
        r1, r2 = n1 * scale, n2 * scale
        if not torch.maximum(r1.max(), r2.max()) < FLOAT32_RADIUS:
            return None
        # cosh(r1) cosh(r2) - 1 = h1 (1 + h2) + h2 for h = cosh(r) - 1, which keeps its digits near the origin.
        sinh1, sinh2 = r1.sinh(), r2.sinh()
        h1, h2 = 2 * (r1 / 2).sinh().square(), 2 * (r2 / 2).sinh().square()
        left, right = torch.cat([u, h1, torch.ones_like(h1)], dim=-1), torch.cat([v, 1 + h2, h2], dim=-1)
        left[..., :-2].mul_(-sinh1 / n1)
        right[..., :-2].mul_(sinh2 / n2)
        z = left @ right.mT
    limit = (CLOSE_PAIR * sinh1).clamp_min(1e-12)  # the floor makes two origins a close pair
    if (z.amin(-1, keepdim=True) > limit * sinh2.max()).all():
        return _DistanceOfProduct.apply(u, v, scale, z, left, right, n1, n2)
    close = z <= limit * sinh2.mT
    if close.count_nonzero() * u.shape[-1] > z.numel():
        return None
    # A few close pairs, such as a diagonal or a repeated caption, cost less one by one than a second product.
    *batch, rows, columns = index = close.nonzero(as_tuple=True)
    first, second = (x.expand(*z.shape[:-2], -1, -1)[*batch, i] for x, i in ((u, rows), (v, columns)))
    exact = _like(_Acosh1p.apply(_paired(first, second, root)) / root, z)
    z = z.index_put_(index, torch.ones_like(exact))
    return _DistanceOfProduct.apply(u, v, scale, z, left, right, n1, n2).index_put_(index, exact)


def pairwise_distance(u: Tensor, v: Tensor, curvature: Curvature = 1.0) -> Tensor:
    """All distances from one matrix product: (..., n, d), (..., m, d) -> (..., n, m).

    Pairs closer than about 0.14 radians are computed again in float64; all are if a radius passes 30, or on CUDA
    if there are few.
    """
    root = _root(curvature)
    with torch.autocast(u.device.type, enabled=False):
        if (found := _pairwise_float32(u, v, root)) is not None:
            return found
    (r1, a1), (r2, a2) = _polar(u, root), _polar(v, root)
    half1, half2 = _norm(a1).square() / 2, _norm(a2).square() / 2  # 1 / 2, but 0 at the origin
    one_minus_cos = half1[..., :, None] + half2[..., None, :] - a1 @ a2.mT
    one_minus_cos = one_minus_cos * (one_minus_cos > 1e-14)  # rounding, which sinh^2(r) would magnify
    z = _law_of_cosines(r1[..., :, None], r2[..., None, :], one_minus_cos)
    return _like(_Acosh1p.apply(z) / root, u, v)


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
    one_minus_cos = one_minus_cos * (one_minus_cos > 1e-29)  # rounding, which would outweigh exp(-r) far out
    above = (w * r.cosh()).sum(-1) + length
    # Points that balance at the origin have no direction m, and nothing to cancel.
    below = (w * ((-r).exp() + r.sinh() * one_minus_cos)).sum(-1).where(length > TINY, above)
    radius = (length / (below * above).clamp_min(TINY**4).sqrt()).asinh()
    return _like(m * (radius / root)[..., None], u)


def exterior_angle(parent: Tensor, child: Tensor, curvature: Curvature = 1.0) -> Tensor:
    """Angle at `parent` between straight outward and the geodesic to `child`, in [0, pi]: (..., d) twice -> (...).

    atan2(tanh(r2) sin(theta), sinh(r2 - r1) / cosh(r2) - cosh(r1) tanh(r2) c^2 / 2)

    It is undefined for a parent at the origin or equal to its child. Both give 0: the child is entailed.
    """
    root = _root(curvature)
    (r1, a1), (r2, a2) = _polar(parent, root), _polar(child, root)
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
