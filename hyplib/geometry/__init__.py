"""Hyperbolic geometry as pure functions. A point is a tangent vector at the origin; `kernels` has the convention."""

from hyplib.geometry.coordinates import (
    from_klein,
    from_lorentz,
    from_poincare,
    geodesic,
    to_klein,
    to_lorentz,
    to_poincare,
)
from hyplib.geometry.horopca import horopca
from hyplib.geometry.kernels import distance, einstein_midpoint, exterior_angle, half_aperture, pairwise_distance

__all__ = [
    "distance",
    "einstein_midpoint",
    "exterior_angle",
    "from_klein",
    "from_lorentz",
    "from_poincare",
    "geodesic",
    "half_aperture",
    "horopca",
    "pairwise_distance",
    "to_klein",
    "to_lorentz",
    "to_poincare",
]
