"""The kernels against the textbook hyperboloid formulas in 120-digit arithmetic, and against geoopt."""

import itertools
import math
from collections.abc import Callable
from functools import cache

import geoopt
import mpmath
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor
from torch.testing import assert_close

from hyplib.geometry import distance, einstein_midpoint, exterior_angle, half_aperture, pairwise_distance

mp = mpmath.mp.clone()
mp.dps = 120

CURVATURES = [0.1, 1.0, 7.0]
RADII = [(r, r) for r in (0.01, 1, 10, 25, 40)] + [(0.01, 40), (40, 0.01), (1, 1.001), (3, 8), (40, 39)]
ANGLES = [1e-4, 1e-2, 0.15, 0.5, 2.0]
WEIGHTS = (0.25, 1.5)

KERNELS: dict[str, Callable[..., Tensor]] = {
    "distance": distance,
    "pairwise": pairwise_distance,
    "midpoint": lambda u, v, k: einstein_midpoint(torch.stack([u, v], -2), u.new_tensor(WEIGHTS), k),
    "angle": exterior_angle,
    "aperture": lambda u, v, k: half_aperture(u + v, 0.1, k),
}
every_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


def randn(*shape: int, seed: int = 0, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def pair(r1: float, r2: float, angle: float, curvature: float = 1.0) -> tuple[Tensor, Tensor]:
    a, b = torch.linalg.qr(randn(512, 2, dtype=torch.float64)).Q.T / math.sqrt(curvature)
    return (r1 * a).float(), (r2 * (math.cos(angle) * a + math.sin(angle) * b)).float()


def exact(u: Tensor, v: Tensor, curvature: float) -> tuple[float, float, Tensor]:
    """Distance, exterior angle and midpoint of the rounded float32 vectors themselves."""
    # Every float32 is a whole multiple of 2^-149, so Python's integers give the inner products exactly.
    x, y = ([int(value * 2.0**149) for value in w.tolist()] for w in (u, v))
    xx, xy, yy = (mp.ldexp(sum(map(int.__mul__, p, q)), -298) * curvature for p, q in ((x, x), (x, y), (y, y)))
    r1, r2 = mp.sqrt(xx), mp.sqrt(yy)
    cos = xy / (r1 * r2)
    d = mp.acosh(mp.cosh(r1) * mp.cosh(r2) - mp.sinh(r1) * mp.sinh(r2) * cos)
    angle = mp.acos((mp.cosh(r2) - mp.cosh(r1) * mp.cosh(d)) / (mp.sinh(r1) * mp.sinh(d)))
    s1, s2 = WEIGHTS[0] * mp.sinh(r1), WEIGHTS[1] * mp.sinh(r2)
    space = mp.sqrt(s1**2 + s2**2 + 2 * s1 * s2 * cos)
    scale = mp.atanh(space / (WEIGHTS[0] * mp.cosh(r1) + WEIGHTS[1] * mp.cosh(r2))) / space
    midpoint = float(scale * s1 / r1) * u.double() + float(scale * s2 / r2) * v.double()
    return float(d / mp.sqrt(curvature)), float(angle), midpoint


@cache
def worst_errors(curvature: float, as_tensor: bool = False) -> dict[str, float]:
    k = torch.tensor(curvature, requires_grad=True) if as_tensor else curvature
    errors: dict[str, list[float]] = {name: [] for name in ("distance", "angle", "midpoint", "wide", "close")}
    for (r1, r2), theta in itertools.product(RADII, ANGLES):
        u, v = pair(r1, r2, theta, curvature)
        d, angle, midpoint = exact(u, v, k.item() if isinstance(k, Tensor) else k)
        errors["distance"].append(abs(distance(u, v, k).item() / d - 1))
        errors["angle"].append(abs(exterior_angle(u, v, k).item() - angle))
        errors["midpoint"].append(((KERNELS["midpoint"](u, v, k) - midpoint).norm() / midpoint.norm()).item())
        errors["wide" if theta >= 0.5 else "close"].append(abs(pairwise_distance(u[None], v[None], k).item() / d - 1))
    return {name: torch.tensor(values).max().item() for name, values in errors.items()}  # torch's max keeps a NaN


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("curvature", CURVATURES)
def test_accuracy_against_mpmath(curvature: float, as_tensor: bool) -> None:
    errors = worst_errors(curvature, as_tensor)
    print(errors)
    limits = {"distance": 1e-6, "angle": 1e-6, "midpoint": 1e-6, "wide": 1e-5, "close": 1e-4}
    assert all(errors[name] < limit for name, limit in limits.items()), errors


@pytest.mark.parametrize("radius", [0.0, 0.01, 1.0, 10.0, 40.0, 290.0])
def test_a_point_and_itself(radius: float) -> None:
    u = radius * torch.nn.functional.normalize(randn(80, 32), dim=-1)
    assert not distance(u, u).any()
    assert not exterior_angle(u, u).any()
    assert not pairwise_distance(u, u).diagonal().any()
    assert not pairwise_distance(u[:3], u[:3]).diagonal().any()
    assert_close(einstein_midpoint(u[:, None].expand(-1, 3, -1), torch.tensor([0.3, 0.0, 1.1])), u)


@every_kernel
@pytest.mark.parametrize("radii", [(0, 0), (0, 2), (2, 0), (2, 2), (2, 4), (2, -2), (25, 25), (40, 40), (40, -40)])
def test_gradients_are_finite_at_singular_points(kernel: Callable[..., Tensor], radii: tuple[int, int]) -> None:
    directions = torch.nn.functional.normalize(randn(40, 16), dim=-1)
    inputs = [x.requires_grad_() for x in (radii[0] * directions, radii[1] * directions, torch.tensor(0.9))]
    result = kernel(*inputs)
    assert all(x.isfinite().all() for x in (result, *torch.autograd.grad(result.sum(), inputs)))


@every_kernel
def test_gradcheck_with_learned_curvature(kernel: Callable[..., Tensor]) -> None:
    u, v = randn(2, 3, 4, dtype=torch.float64)
    inputs = [x.clone().requires_grad_() for x in (u, v, u.new_tensor(0.6))]
    assert torch.autograd.gradcheck(kernel, inputs)


@pytest.mark.parametrize("shapes", [((3, 1, 4), (2, 4)), ((4,), (3, 4)), ((2, 4), (4,))])
def test_gradcheck_of_distances_that_broadcast(shapes) -> None:
    u, v = (randn(*shape, dtype=torch.float64) * scale for shape, scale in zip(shapes, (1, -0.5), strict=True))
    assert torch.autograd.gradcheck(distance, [x.requires_grad_() for x in (u, v, u.new_tensor(0.6))])


def test_gradients_are_right_at_the_origin() -> None:
    v = randn(2, 3, dtype=torch.float64)
    origin = torch.zeros_like(v, requires_grad=True)
    assert torch.autograd.gradcheck(lambda u: distance(u, v, 2.0), origin)
    assert torch.autograd.gradcheck(lambda u: pairwise_distance(u, v, 2.0), origin)
    assert torch.autograd.gradcheck(einstein_midpoint, torch.stack([v[0], -v[0]]).requires_grad_())


def test_gradcheck_of_midpoint_weights() -> None:
    u = randn(5, 3, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda w: einstein_midpoint(u, w, 2.0), u[:, 0].abs().requires_grad_())


@pytest.mark.parametrize("close_pairs", [0, 3, 40])
@pytest.mark.parametrize("radius", [0.01, 2.0, 25.0])
def test_pairwise_equals_elementwise_with_gradients(close_pairs: int, radius: float) -> None:
    u, v = randn(2, 40, 64), randn(1, 30, 64, seed=1)
    u[:, :close_pairs] = v[0, 7] + 1e-3 * u[:, :close_pairs]
    inputs = [x.requires_grad_() for x in (u * radius / 8, v * radius / 8, torch.tensor(0.7))]
    u, v, k = inputs
    fast, slow = pairwise_distance(u, v, k), distance(u[:, :, None], v[:, None], k)
    assert_close(fast, slow, rtol=1e-5, atol=0)
    upstream = randn(2, 40, 30, seed=2).abs()
    for got, want in zip(*(torch.autograd.grad(d, inputs, upstream) for d in (fast, slow)), strict=True):
        assert (got - want).norm() < 1e-4 * want.norm() + 1e-5


@every_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_changes_nothing(kernel: Callable[..., Tensor], dtype: torch.dtype) -> None:
    u, v = (randn(2, 20, 64) / 4).to(dtype)
    with torch.autocast("cpu", torch.bfloat16):
        inside = kernel(u, v, 2.0)
    assert inside.dtype == torch.float32
    assert torch.equal(inside, kernel(u, v, 2.0))


def test_reduced_matmul_precision_is_not_used() -> None:
    u, v = randn(2, 64, 512) / 20
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        got = pairwise_distance(u, v)
    finally:
        torch.set_float32_matmul_precision(before)
    assert torch.equal(got, pairwise_distance(u.double(), v.double()).float())


def test_broadcasting_and_empty_batches() -> None:
    u, v, weights = randn(2, 1, 5), randn(3, 5, seed=1), randn(4, 3).abs()
    for kernel in (distance, exterior_angle):
        assert_close(kernel(u, v), torch.tensor([[kernel(x[0], y) for y in v] for x in u]))
        assert kernel(u, v.double()).dtype == torch.float64
    assert_close(einstein_midpoint(v, weights), torch.stack([einstein_midpoint(v, w) for w in weights]))
    assert_close(pairwise_distance(u, v), distance(u, v)[:, None])
    assert pairwise_distance(v[:0], v).shape == (0, 3)
    assert half_aperture(u).shape == (2, 1)


@every_kernel
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("other_radius", [0.0, 1.0])
def test_nan_reaches_its_own_results_only(kernel: Callable[..., Tensor], side: int, other_radius: float) -> None:
    points = randn(2, 3, 8)
    points[1 - side] *= other_radius
    points[side, 0, 0] = math.nan
    result = kernel(*points, 1.0)
    if kernel is pairwise_distance and side == 1:
        result = result.T
    assert result[0].isnan().all() and result[1:].isfinite().all()


@pytest.mark.parametrize("curvature", [0.0, -1.0, math.nan])
def test_curvature_must_be_positive(curvature: float) -> None:
    with pytest.raises(ValueError, match="positive"):
        distance(randn(3), randn(3), curvature)


@pytest.mark.parametrize("curvature", [0.3, 2.5])
def test_against_geoopt(curvature: float) -> None:
    u, weights = randn(6, 4, dtype=torch.float64) / 2, randn(6, dtype=torch.float64).abs()
    ball, hyperboloid = geoopt.PoincareBall(u.new_tensor(curvature)), geoopt.Lorentz(u.new_tensor(1 / curvature))
    p, x = ball.expmap0(u / 2), hyperboloid.expmap0(torch.nn.functional.pad(u, (1, 0)))
    assert_close(distance(u[:3], u[3:], curvature), ball.dist(p[:3], p[3:]))
    assert_close(pairwise_distance(u[:3], u[3:], curvature), hyperboloid.dist(x[:3, None], x[3:]))
    assert_close(einstein_midpoint(u, weights, curvature), 2 * ball.logmap0(ball.weighted_midpoint(p, weights)))
    # The ball is conformal, so the Euclidean angle between two tangent vectors is the true one.
    angle = torch.cosine_similarity(p[:3], ball.logmap(p[:3], p[3:])).acos()
    assert_close(exterior_angle(u[:3], u[3:], curvature), angle)
    sine = 2 * 0.4 / (math.sqrt(curvature) * x[:, 1:].norm(dim=-1))
    assert_close(half_aperture(u, 0.4, curvature), sine.clamp(max=1).asin())


def test_cones_saturate_near_the_origin() -> None:
    radii = torch.tensor([[0.0], [1.4], [math.asinh(4)]])
    assert_close(half_aperture(radii), torch.tensor([math.pi / 2, math.pi / 2, math.pi / 6]))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**31), st.floats(0.05, 10), st.floats(0.01, 3), st.integers(2, 9))
def test_identities(seed: int, k: float, scale: float, dimension: int) -> None:
    u, v, w = points = scale * randn(3, dimension, seed=seed, dtype=torch.float64)
    rotation = torch.linalg.qr(randn(dimension, dimension, seed=seed + 1, dtype=torch.float64)).Q
    d = distance(u, v, k)
    assert_close(d, distance(v, u, k))
    assert_close(d, distance(u @ rotation, v @ rotation, k))
    assert_close(d, distance(u * math.sqrt(k), v * math.sqrt(k)) / math.sqrt(k))
    assert_close(distance(u, 0 * u, k), u.norm())
    assert (u - v).norm() - 1e-9 <= d <= distance(u, w, k) + distance(w, v, k) + 1e-9
    assert_close(distance(points[:2], einstein_midpoint(points[:2], None, k), k), d.expand(2) / 2)
    assert_close(einstein_midpoint(points, points[:, 0].abs(), k), einstein_midpoint(points, 9 * points[:, 0].abs(), k))
    # The angles of a hyperbolic triangle, here with the origin, add up to less than pi.
    at_origin = torch.cosine_similarity(u, v, dim=0).acos()
    assert at_origin + 2 * math.pi - exterior_angle(u, v, k) - exterior_angle(v, u, k) <= math.pi + 1e-7
