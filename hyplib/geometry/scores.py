"""Scores that build on the kernels: the Gromov product, how far a point lies outside a cone, and distance's slope."""

from torch import Tensor

from hyplib.geometry.kernels import Curvature, exterior_angle, half_aperture, pairwise_distance

# The kernels divide by the curvature, so this stands for 0. With it they give Euclidean values, up to rounding.
FLAT = 1e-10


def gromov_product(u: Tensor, v: Tensor, curvature: Curvature = 1.0) -> Tensor:
    """(r_u + r_v - distance) / 2, the depth at which two paths from the root diverge. (n, d), (m, d) -> (n, m)."""
    return (u.norm(dim=-1)[..., :, None] + v.norm(dim=-1)[..., None, :] - pairwise_distance(u, v, curvature)) / 2


def cone_aperture(parent: Tensor, cone_constant: Curvature, curvature: Curvature = 1.0) -> Tensor:
    """`half_aperture` with K as a length, so that flat space has cones too: arcsin(2K / r)."""
    return half_aperture(parent, float(cone_constant * curvature**0.5), curvature)


def cone_excess(parent: Tensor, child: Tensor, cone_constant: Curvature, curvature: Curvature = 1.0) -> Tensor:
    """The angle by which `child` lies outside the cone at `parent`, negative inside: (..., d) twice -> (...)."""
    return exterior_angle(parent, child, curvature) - cone_aperture(parent, cone_constant, curvature)


def slope_on_cosine(u: Tensor, v: Tensor, curvature: Curvature = 1.0) -> Tensor:
    """How fast distance falls as the cosine rises, at fixed radii. (n, d), (m, d) -> (n, m).

    At curvature 1 it is sinh(r_u) sinh(r_v) / sinh(distance), so it is steepest between close points.
    """
    root = curvature**0.5
    sinh_u = (root * u.norm(dim=-1)).sinh()
    sinh_v = (root * v.norm(dim=-1)).sinh()
    sinh_distance = (root * pairwise_distance(u, v, curvature)).sinh()
    return sinh_u[:, None] * sinh_v / (root * sinh_distance)
