"""From a backbone's features to embeddings: the papers' lifts, and the Euclidean control's, which does nothing."""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyplib.errors import HyplibError
from hyplib.geometry.kernels import similarity
from hyplib.geometry.scores import FLAT, gromov_product

Modality = Literal["image", "text"]
SIDE = {"image": 0, "text": 1}
CURVATURE_RANGE = (0.01, 10.0)
DEPTH_UNITS = 128
DEPTH_LEAK = 0.05  # past the deepest level a radius still grows this fast, so that such texts keep their order


class Projection(nn.Module):
    """A linear head on unit features. Each modality is centred first, which closes the gap between the two."""

    def __init__(self, width: int, dimension: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.eye(dimension, width))
        self.centre = nn.Parameter(torch.zeros(2, width))

    @torch.no_grad()
    def start_at_principal_axes(self, images: Tensor, texts: Tensor, pictured: Tensor) -> None:
        """Those of what a row's (n, d) image and (roles, n, d) texts share, where like rows already lie together."""
        images, texts = F.normalize(images) * pictured[:, None], F.normalize(texts, dim=-1).mean(0)
        self.centre.copy_(torch.stack([images.sum(0) / pictured.sum().clamp_min(1), texts.mean(0)]))
        shared = images + texts - pictured[:, None] * self.centre[0] - self.centre[1]
        self.weight.copy_(torch.linalg.svd(shared.cpu()).Vh[: len(self.weight)])

    def forward(self, features: Tensor, modality: Modality) -> Tensor:
        return F.linear(F.normalize(features, dim=-1) - self.centre[SIDE[modality]], self.weight)


class Lift(nn.Module):
    """Keeps a feature's direction and chooses its radius.

    paper      s |f|, with s learned for each modality, from 1 / sqrt(d)
    lossless   r0 (|f| / typical)^g, with r0 and g learned for each modality, from `radius` and 0
    fixed      `radius`, with the curvature fixed too
    euclidean  |f|; such embeddings are compared by cosine
    depth      `radius` for photos; for a text, what a small network reads from its feature. Scores are Gromov products
    own        whatever the user's module gives: `own(width)(features, modality)`

    With a `dimension`, a trained projection comes first.
    """

    typical_norm: Tensor
    slope: Tensor
    cone_constant: Tensor
    text_radii: Tensor

    def __init__(
        self, kind: str, width: int, radius: float = 1.2, curvature: float = 1.0, dimension: Any = None, own: Any = None
    ) -> None:
        super().__init__()
        if (dimension or 0) > width:
            raise HyplibError(f"dimension is {dimension}, but the backbone's features have {width}. Lower it.")
        self.kind, self.dimension = kind, dimension
        self.projection = Projection(width, dimension) if dimension else None
        self.own: nn.Module | None = own and own(dimension or width)
        scale = width**-0.5 if kind == "paper" and not dimension else radius
        self.log_scale = nn.Parameter(torch.full((2,), math.log(scale)))
        self.exponent = nn.Parameter(torch.full((2,), float(kind == "paper")))
        self.log_curvature = nn.Parameter(torch.tensor(math.log(curvature or FLAT)))
        self.register_buffer("typical_norm", torch.ones(2))
        # How fast distance changes with cosine in the hyperbolic twin of a Euclidean control.
        self.register_buffer("slope", torch.tensor(1.0))
        if kind == "depth":
            self.register_buffer("cone_constant", torch.tensor(0.1))
            self.register_buffer("text_radii", torch.tensor([0.0, radius]))  # where the network's 0 and 1 lie
        if kind == "depth" and not own:
            self.depth = nn.Sequential(nn.Linear(width, DEPTH_UNITS), nn.GELU(), last := nn.Linear(DEPTH_UNITS, 1))
            nn.init.zeros_(last.weight)  # at one radius, an untrained model ranks as its backbone does
            nn.init.constant_(last.bias, 0.5)
        self.requires_grad_(False).eval()

    @property
    def curvature(self) -> Tensor | None:
        """None for a Euclidean model."""
        return None if self.kind == "euclidean" else self.log_curvature.exp()

    def make_euclidean(self) -> None:
        """Keep the head, and drop what only chooses a radius."""
        if self.kind == "depth":
            self.depth = self.cone_constant = self.text_radii = None  # type: ignore[assignment]
        self.kind = "euclidean"

    def unfreeze(self, radii: bool = True) -> None:
        for module in self.children():
            module.requires_grad_(True)
        self.log_scale.requires_grad_(radii and self.kind in ("paper", "lossless"))
        self.log_curvature.requires_grad_(radii and self.kind in ("paper", "lossless", "own"))
        self.exponent.requires_grad_(radii and self.kind == "lossless")

    @torch.no_grad()
    def clamp_(self) -> None:
        if self.log_curvature.requires_grad:
            self.log_curvature.clamp_(*map(math.log, CURVATURE_RANGE))
            self.log_scale.clamp_(math.log(1e-3), math.log(20.0))
            self.exponent.clamp_(-4.0, 4.0)

    def head(self, features: Tensor, modality: Modality) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            features = self.projection(features.float(), modality) if self.projection else features.float()
            return features if self.own is None else self.own(features, modality)

    def similarity(self, images: Tensor, texts: Tensor) -> Tensor:
        score: Any = gromov_product if self.kind == "depth" else similarity
        return score(images, texts, self.curvature)

    def _text_radius(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            depth = self.depth(F.layer_norm(features.float(), features.shape[-1:]))
        # A few stray texts near the origin would be met on every walk. The gradient passes, so that none is stuck.
        bounded = depth.clamp(0, 1) + DEPTH_LEAK * (depth - 1).relu()
        return self.text_radii[0].lerp(self.text_radii[1], bounded.detach() + (depth - depth.detach()))

    def forward(self, features: Tensor, modality: Modality) -> Tensor:
        given, features, side = features, self.head(features, modality), SIDE[modality]
        if self.kind == "depth" and modality == "text":
            return features if self.own else F.normalize(features, dim=-1) * self._text_radius(given)
        if self.kind in ("euclidean", "own"):
            return features
        norm = features.norm(dim=-1, keepdim=True).clamp_min(1e-12)
        radius = self.log_scale[side].exp() * (norm / self.typical_norm[side]) ** self.exponent[side]
        return features * (radius / norm)

    def ranking_vectors(self, embeddings: Tensor, query: bool) -> Tensor:
        """Vectors whose inner product, query by gallery, ranks as similarity does.

        Euclidean: unit vectors. Hyperbolic: (space, time) on the unit hyperboloid, with a query's time negated,
        so that the product is -cosh(sqrt(curvature) * distance). `depth` gives unit vectors: its photos
        share one radius, so the cosine orders them for any one query.
        """
        direction = F.normalize(embeddings.float(), dim=-1)
        if self.curvature is None or self.kind == "depth":
            return direction
        radius = embeddings.norm(dim=-1, keepdim=True) * math.sqrt(self.curvature.item())
        return torch.cat([radius.sinh() * direction, -radius.cosh() if query else radius.cosh()], dim=-1)
