"""From a backbone's features to embeddings: the papers' lifts, and the Euclidean control's, which does nothing."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Modality = Literal["image", "text"]
SIDE = {"image": 0, "text": 1}
CURVATURE_RANGE = (0.01, 10.0)


class Lift(nn.Module):
    """Keeps a feature's direction and chooses its radius.

    paper      s |f|, with s learned for each modality, from 1 / sqrt(d)
    lossless   r0 (|f| / typical)^g, with r0 and g learned for each modality, from `radius` and 0
    fixed      `radius`, with the curvature fixed too
    euclidean  |f|; such embeddings are compared by cosine
    """

    typical_norm: Tensor
    slope: Tensor

    def __init__(self, kind: str, width: int, radius: float = 1.2, curvature: float = 1.0) -> None:
        super().__init__()
        self.kind = kind
        scale = width**-0.5 if kind == "paper" else radius
        self.log_scale = nn.Parameter(torch.full((2,), math.log(scale)))
        self.exponent = nn.Parameter(torch.full((2,), float(kind == "paper")))
        self.log_curvature = nn.Parameter(torch.tensor(math.log(curvature)))
        self.register_buffer("typical_norm", torch.ones(2))
        # How fast distance changes with cosine in the hyperbolic twin of a Euclidean control.
        self.register_buffer("slope", torch.tensor(1.0))
        self.requires_grad_(False)

    @property
    def curvature(self) -> Tensor | None:
        """None for a Euclidean model."""
        return None if self.kind == "euclidean" else self.log_curvature.exp()

    def unfreeze(self) -> None:
        for parameter in (self.log_scale, self.log_curvature):
            parameter.requires_grad_(self.kind in ("paper", "lossless"))
        self.exponent.requires_grad_(self.kind == "lossless")

    @torch.no_grad()
    def clamp_(self) -> None:
        if self.log_curvature.requires_grad:
            self.log_curvature.clamp_(*map(math.log, CURVATURE_RANGE))
            self.log_scale.clamp_(math.log(1e-3), math.log(20.0))
            self.exponent.clamp_(-4.0, 4.0)

    def forward(self, features: Tensor, modality: Modality) -> Tensor:
        features, side = features.float(), SIDE[modality]
        if self.kind == "euclidean":
            return features
        norm = features.norm(dim=-1, keepdim=True).clamp_min(1e-12)
        radius = self.log_scale[side].exp() * (norm / self.typical_norm[side]) ** self.exponent[side]
        return features * (radius / norm)

    def ranking_vectors(self, embeddings: Tensor, query: bool) -> Tensor:
        """Vectors whose inner product, query by gallery, ranks as similarity does.

        Euclidean: unit vectors. Hyperbolic: (space, time) on the unit hyperboloid, with a query's time negated,
        so that the product is -cosh(sqrt(curvature) * distance).
        """
        direction = F.normalize(embeddings.float(), dim=-1)
        if self.curvature is None:
            return direction
        radius = embeddings.norm(dim=-1, keepdim=True) * math.sqrt(self.curvature.item())
        return torch.cat([radius.sinh() * direction, -radius.cosh() if query else radius.cosh()], dim=-1)
