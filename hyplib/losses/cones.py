"""MERU's entailment loss (Desai et al., 2023): a child should lie in the cone that opens outward from its parent."""

from torch import Tensor

from hyplib.geometry.kernels import Curvature, exterior_angle, half_aperture


def cone_penalty(
    parent: Tensor, child: Tensor, curvature: Curvature, cone_constant: float = 0.1, aperture_scale: float = 1.0
) -> Tensor:
    """max(0, exterior angle - `aperture_scale` half-apertures), in radians: (..., d) twice -> (...)."""
    aperture = half_aperture(parent, cone_constant, curvature)
    return (exterior_angle(parent, child, curvature) - aperture_scale * aperture).relu()
