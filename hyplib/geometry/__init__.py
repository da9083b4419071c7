"""Tensors in, tensors out. A point is a tangent vector at the origin; see `kernels` for the convention."""

from hyplib.geometry.kernels import distance, einstein_midpoint, exterior_angle, half_aperture, pairwise_distance

__all__ = ["distance", "einstein_midpoint", "exterior_angle", "half_aperture", "pairwise_distance"]
