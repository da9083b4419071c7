"""The one score that losses and rankings share, in either geometry."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hyplib.geometry.kernels import Curvature, pairwise_distance


def similarity(u: Tensor, v: Tensor, curvature: Curvature | None) -> Tensor:
    """(..., n, d), (..., m, d) -> (..., n, m): minus the geodesic distance, or the cosine if `curvature` is None."""
    if curvature is not None:
        return -pairwise_distance(u, v, curvature)
    dtype = torch.promote_types(u.dtype, torch.float32)
    with torch.autocast(u.device.type, enabled=False):
        return F.normalize(u.to(dtype), dim=-1) @ F.normalize(v.to(dtype), dim=-1).mT
