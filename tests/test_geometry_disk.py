"""Coordinates, HoroPCA and the figures that draw them."""

import math

import geoopt
import numpy as np
import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from hyplib import HyplibError, geometry
from hyplib.geometry import distance, from_poincare, geodesic, horopca, pairwise_distance, to_lorentz, to_poincare
from hyplib.geometry.horopca import MAX_DEPTH, centre, project, translate
from hyplib.plots.disk import cone_outline, disk_figure, geodesic_paths, magnified, slider_drawing


def randn(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def distances(u: Tensor, curvature: float = 1.0) -> Tensor:
    return distance(u[:, None], u, curvature)


def busemann(u: Tensor, ideal: Tensor) -> Tensor:
    x = to_poincare(u)
    return ((x[:, None] - ideal).square().sum(-1) / (1 - x.square().sum(-1, keepdim=True))).log()


@pytest.mark.parametrize("model", ["lorentz", "poincare", "klein"])
@pytest.mark.parametrize("k", [0.3, torch.tensor(2.5)])
def test_coordinates_round_trip(model: str, k: float) -> None:
    u = torch.nn.functional.normalize(randn(5, 3), dim=-1) * torch.tensor([0, 1e-6, 0.5, 3, 10])[:, None] / k**0.5
    there, back = getattr(geometry, f"to_{model}"), getattr(geometry, f"from_{model}")
    assert_close(back(there(u, k), k), u, rtol=1e-7, atol=0)


def test_each_model_gives_the_same_distance() -> None:
    k, u = 2.5, randn(2, 3) / 2
    cosh = (distance(*u, k) * math.sqrt(k)).cosh()
    x, y = to_lorentz(u, k)
    assert_close(k * (x[0] * y[0] - x[1:] @ y[1:]), cosh)
    x, y = to_poincare(u, k)
    assert_close(1 + 2 * k * (x - y) @ (x - y) / ((1 - k * x @ x) * (1 - k * y @ y)), cosh)
    x, y = geometry.to_klein(u, k)
    assert_close((1 - k * x @ y) / ((1 - k * x @ x) * (1 - k * y @ y)).sqrt(), cosh)


def test_geodesic() -> None:
    (u, v), t = randn(2, 3), torch.linspace(0, 1, 7).double()
    ball = geoopt.PoincareBall(u.new_tensor(0.5))
    expected = ball.geodesic(t[:, None], to_poincare(u, 0.5), to_poincare(v, 0.5))
    assert_close(to_poincare(geodesic(u, v, t, 0.5), 0.5), expected)
    assert_close(geodesic(u, u, 0.3), u)
    far = 10 * u, 10 * v
    assert_close(distance(far[0], geodesic(*far, t)), t * distance(*far), atol=1e-5, rtol=0)


def test_centring_is_an_isometry_to_the_frechet_mean() -> None:
    u = torch.cat([randn(30, 4) + 2, torch.zeros(1, 4)])
    centred = centre(u)
    assert_close(distances(centred), distances(u))
    assert all(distance(centred, step).square().sum() > centred.square().sum() for step in 1e-3 * randn(20, 4))


@pytest.mark.parametrize(("components", "depth"), [(1, MAX_DEPTH), (2, 0.3), (2, 4.0), (3, 1.0)])
def test_projection_keeps_busemann_coordinates_and_stretches_nothing(components: int, depth: float) -> None:
    u, frame = randn(50, 6), torch.linalg.qr(randn(6, components, seed=1)).Q
    sideways = torch.nn.functional.normalize(randn(5, components - 1, seed=2), dim=-1) / math.cosh(depth)
    ideal = torch.nn.functional.pad(sideways, (1, 0), value=math.tanh(depth))
    flat = project(u, frame, u.new_tensor(depth))
    assert_close(busemann(flat, ideal), busemann(u, ideal @ frame.T))
    assert (distances(flat) <= distances(u) + 1e-9).all()


@pytest.mark.parametrize("components", [1, 2, 3])
def test_points_on_a_flat_away_from_the_origin_keep_their_distances(components: int) -> None:
    flat = 1.5 * randn(25, components) @ torch.linalg.qr(randn(8, components, seed=1)).Q.T
    u = translate(flat, randn(8, seed=2)) / 2
    disk = horopca(u, components, curvature=4.0)
    assert disk.shape == (25, components)
    assert_close(distances(from_poincare(disk)), 2 * distances(u, 4.0), atol=1e-5, rtol=0)


def test_one_component_is_the_best_of_a_fine_search() -> None:
    u = centre(randn(30, 2) * torch.tensor([1.0, 0.6]))
    angles = torch.linspace(0, 2 * math.pi, 3000).double()
    best = busemann(u, torch.stack([angles.cos(), angles.sin()], dim=-1)).var(0).max()
    assert_close(from_poincare(horopca(u, 1)).var(), best, rtol=1e-4, atol=0)


def test_two_components_beat_random_spines_and_repeat_in_any_grad_mode() -> None:
    u, state = randn(30, 5).float(), torch.get_rng_state()
    disk = horopca(u.requires_grad_())
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(horopca(u.clone()), disk)
    assert torch.equal(torch.get_rng_state(), state)
    centred, frames = centre(u.detach().double()), torch.linalg.qr(randn(200, 5, 2)).Q
    rivals = torch.stack([project(centred, *spine) for spine in zip(frames, 3 * randn(200).abs(), strict=True)])
    assert (
        distances(from_poincare(disk)).square().mean() > pairwise_distance(rivals, rivals).square().mean((1, 2)).max()
    )


@pytest.mark.parametrize("u", [torch.ones(1, 3), torch.ones(4, 3), torch.zeros(4, 3)])
def test_points_that_coincide_go_to_the_centre(u: Tensor) -> None:
    assert horopca(u).abs().max() < 1e-9


@pytest.mark.parametrize("u", [torch.ones(3), torch.ones(0, 3), torch.ones(3, 1), torch.full((3, 3), math.nan)])
def test_horopca_refuses_bad_input(u: Tensor) -> None:
    with pytest.raises(HyplibError, match="HoroPCA"):
        horopca(u)


def test_drawn_edges_and_cones_are_the_kernels_own() -> None:
    ends = torch.tensor([[0.6, 0.3], [-0.1, 0.9]], dtype=torch.float64)
    u, path = from_poincare(ends), from_poincare(torch.tensor(geodesic_paths(ends, [(0, 1)])[:-1]))
    assert_close(distance(u[0], path) + distance(path, u[1]), distance(*u).expand(len(path)))
    edge = from_poincare(torch.tensor(cone_outline(ends[0], 0.4)[1:40]))
    assert_close(geometry.exterior_angle(u[0], edge), edge.new_full((39,), 0.4))
    assert np.isfinite(geodesic_paths([[1, 0], [0, 1]], [(0, 1)])[:-1]).all()


def test_disk_figure_escapes_text_and_checks_its_input() -> None:
    text = ["<script>", "<b>"]
    lines, *dots = disk_figure([[0.1, 0], [0, 0.2]], text, text, "title", [(0, 1)], text).data
    assert (lines.x[0], lines.y[-2]) == (0.1, 0.2)
    assert len(dots) == 2 and not any("<" in trace.name + trace.text[0] + trace.hovertext[0] for trace in dots)
    with pytest.raises(HyplibError, match="unit disk"):
        disk_figure([[2, 0], [0, 0]], text, text, "title")
    with pytest.raises(HyplibError, match="n groups"):
        disk_figure([[0, 0]], text, text, "title")


def test_slider_steps_carry_their_own_data() -> None:
    figure = slider_drawing({str(x): {"dot": [[x, 0]]} for x in (0.1, 0.2)}, "title", "x", start=1, dots=["dot"])
    assert figure.data[0].x == (0.2,)
    assert [step.args[0]["x"] for step in figure.layout.sliders[0].steps] == [[[0.1]], [[0.2]]]


def test_magnified_disks_keep_their_rims_and_share_one_scale() -> None:
    near, far = (disk_figure([[x, 0], [0, -x]], ["a", "b"], ["a", "b"], "", [(0, 1)], flat=True) for x in (0.01, 0.2))
    assert near.data[0].x[:2] == (0.01, 0) and len(near.data[0].x) == 3  # a straight line, and the gap after it
    layout = magnified({"near": near, "far": far}, "title").layout
    assert [shape.type for shape in layout.shapes].count("circle") == 2
    assert layout.xaxis.range[1] > 1 and 0.2 < layout.xaxis3.range[1] == layout.xaxis4.range[1] < 0.25
