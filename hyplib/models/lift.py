"""The lift, which turns a backbone's features into embeddings: tangent vectors at the origin of hyperbolic space."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyplib.errors import HyplibError, unknown
from hyplib.geometry.kernels import similarity
from hyplib.geometry.scores import FLAT, gromov_product
from hyplib.models.hubs import MODALITY_INDEX, Bank, Modality

LOSSLESS = ("lossless", "hubness")  # the kinds that train as the lossless lift
KINDS = ("paper", *LOSSLESS, "fixed", "raw", "clipped", "euclidean", "depth", "own")
CURVATURE_RANGE = (0.01, 10.0)
DEPTH_UNITS = 128  # the hidden width of the network that predicts a text's depth
CLIP_NORM = 2.3  # where Ermolov et al. (2022) clip features before the exponential map
DEPTH_LEAK = 0.05  # the slope of the radius beyond the deepest level, so that very specific texts keep their order


def _bias(embeddings: Tensor) -> Tensor:
    """What a Euclidean model with a bank subtracts from these embeddings' cosines: (..., d) -> (..., 1)."""
    return embeddings.norm(dim=-1, keepdim=True) - 1


class Projection(nn.Module):
    """A linear projection of unit-length features. Each modality is centred first, which closes the modality gap."""

    def __init__(self, width: int, dimension: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.eye(dimension, width))
        self.centre = nn.Parameter(torch.zeros(2, width))

    @torch.no_grad()
    def start_at_principal_axes(self, images: Tensor, texts: Tensor, has_image: Tensor) -> None:
        """Initialise the projection with the principal axes of each row's image plus its mean text.

        Along those axes, similar rows already lie close together. `images` is (n, d), `texts` is (roles, n, d), and
        the boolean `has_image` is (n,).
        """
        images = F.normalize(images) * has_image[:, None]
        texts = F.normalize(texts, dim=-1).mean(0)
        image_centre = images.sum(0) / has_image.sum().clamp_min(1)
        self.centre.copy_(torch.stack([image_centre, texts.mean(0)]))
        centred_sums = images + texts - has_image[:, None] * self.centre[0] - self.centre[1]
        self.weight.copy_(torch.linalg.svd(centred_sums.cpu()).Vh[: len(self.weight)])

    def forward(self, features: Tensor, modality: Modality) -> Tensor:
        return F.linear(F.normalize(features, dim=-1) - self.centre[MODALITY_INDEX[modality]], self.weight)


class Lift(nn.Module):
    """Turns a feature f into an embedding with the same direction. `kind` decides the embedding's radius:

    paper      s |f|, with s learned for each modality, starting at 1 / sqrt(d)
    lossless   r0 (|f| / typical_norm)^g, with r0 and g learned for each modality, starting at `radius` and 0
    hubness    as lossless, and once it has a `bank`, hubs lie further out
    fixed      `radius`, with the curvature fixed too
    raw        `radius` |f|, likewise. At radius 2 this is the Poincare ball's exponential map of f
    clipped    `radius` min(|f|, CLIP_NORM), likewise
    euclidean  |f|, so the feature is unchanged. Scores are cosines. With a `bank`, it is 1 plus a bias,
               which scores subtract
    depth      `radius` for an image; for a text, a small network predicts it from f. Scores are Gromov products
    own        a custom lift, whose output is the embedding

    A new lift is trainable in what its kind learns. "scaled" is another name for "paper".

    With a `dimension`, a trained projection comes first.

    "Own" means custom, and checkpoints store that name. The argument `own` is the user's module class, and the
    attribute `own` is its instance, called as `own(width)(features, modality)`, or None. A `depth` lift may have one
    too: it then gives the texts' embeddings and the images' directions.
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
        kind = "paper" if kind == "scaled" else kind  # checkpoints know it by its first name
        if kind not in KINDS:
            raise unknown("lift", kind, ["scaled", *KINDS])
        self.kind = kind
        self.dimension = dimension
        self.bank: Bank | None = None
        self.corrects_hubs = kind == "hubness"  # whether training ends by giving it a bank. Its control does too
        self.projection = Projection(width, dimension) if dimension else None
        self.own: nn.Module | None = None if own is None else own(dimension or width)
        scale = width**-0.5 if kind == "paper" and not dimension else radius
        self.log_scale = nn.Parameter(torch.full((2,), math.log(scale)))
        self.exponent = nn.Parameter(torch.full((2,), 1.0 if kind in ("paper", "raw", "clipped") else 0.0))
        self.log_curvature = nn.Parameter(torch.tensor(math.log(curvature or FLAT)))
        self.register_buffer("typical_norm", torch.ones(2))
        # A Euclidean control divides its temperature by this: the slope of distance on cosine in its hyperbolic twin.
        self.register_buffer("slope", torch.tensor(1.0))
        if kind == "depth":
            self.register_buffer("cone_constant", torch.tensor(0.1))
            self.register_buffer("text_radii", torch.tensor([0.0, radius]))  # the radii at depths 0 and 1
        if kind == "depth" and not own:
            hidden_layer = nn.Linear(width, DEPTH_UNITS)
            output_layer = nn.Linear(DEPTH_UNITS, 1)
            # All texts start at one radius, so an untrained model ranks as its backbone does.
            nn.init.zeros_(output_layer.weight)
            nn.init.constant_(output_layer.bias, 0.5)
            self.depth = nn.Sequential(hidden_layer, nn.GELU(), output_layer)
        self.unfreeze()

    @property
    def curvature(self) -> Tensor | None:
        """k, for a space of curvature -k, or None for a Euclidean model."""
        return None if self.kind == "euclidean" else self.log_curvature.exp()

    def make_euclidean(self) -> None:
        """Switch to cosine scoring. The projection and any custom module stay, and the depth network is dropped."""
        if self.kind == "depth":
            self.depth = self.cone_constant = self.text_radii = None  # type: ignore[assignment]
        self.kind = "euclidean"

    def unfreeze(self, radii: bool = True, curvature: bool = True) -> None:
        """Make the layers trainable and, where this kind learns them and it is allowed, the radii and the curvature."""
        for module in self.children():
            module.requires_grad_(True)
        self.log_scale.requires_grad_(radii and self.kind in ("paper", *LOSSLESS))
        self.log_curvature.requires_grad_(radii and curvature and self.kind in ("paper", "own", *LOSSLESS))
        self.exponent.requires_grad_(radii and self.kind in LOSSLESS)

    @torch.no_grad()
    def clamp_(self) -> None:
        """Clamp the learned curvature, scale and exponent to safe ranges, in place."""
        if self.log_curvature.requires_grad:
            self.log_curvature.clamp_(*map(math.log, CURVATURE_RANGE))
        if self.log_scale.requires_grad:
            self.log_scale.clamp_(math.log(1e-3), math.log(20.0))
            self.exponent.clamp_(-4.0, 4.0)

    def head(self, features: Tensor, modality: Modality) -> Tensor:
        """Apply the projection and the custom module, if there are any, in float32."""
        with torch.autocast(features.device.type, enabled=False):
            features = features.float()
            if self.projection:
                features = self.projection(features, modality)
            return features if self.own is None else self.own(features, modality)

    def similarity(self, images: Tensor, texts: Tensor) -> Tensor:
        """Score (n, d) image embeddings against (m, d) text embeddings: (n, m). Higher is closer."""
        score: Any = gromov_product if self.kind == "depth" else similarity
        scores = score(images, texts, self.curvature)
        if self.curvature is None and self.bank:
            return scores - _bias(images) - _bias(texts).mT
        return scores

    def _text_radius(self, features: Tensor) -> Tensor:
        """The radii that the depth network predicts from texts' unprojected features: (..., d) -> (..., 1)."""
        with torch.autocast(features.device.type, enabled=False):
            depth = self.depth(F.layer_norm(features.float(), features.shape[-1:]))
        # Depth stops at 0, because a few outliers near the origin would be retrieved on every walk to the root.
        bounded = depth.clamp(0, 1) + DEPTH_LEAK * (depth - 1).relu()
        # The gradient passes straight through the bounds, so that no text gets stuck outside them.
        straight_through = bounded.detach() + (depth - depth.detach())
        return self.text_radii[0].lerp(self.text_radii[1], straight_through)

    def forward(self, features: Tensor, modality: Modality, hubness: bool = True) -> Tensor:
        """(..., width) -> (..., d). Without `hubness`, hubs stay where they are."""
        embeddings = self._with_radius(features, modality)
        return self.bank(embeddings, modality) if self.bank and hubness else embeddings

    def _with_radius(self, features: Tensor, modality: Modality) -> Tensor:
        projected = self.head(features, modality)
        index = MODALITY_INDEX[modality]
        if self.kind == "depth" and modality == "text":
            return projected if self.own else F.normalize(projected, dim=-1) * self._text_radius(features)
        if self.kind in ("euclidean", "own"):
            return F.normalize(projected, dim=-1) if self.bank else projected
        norm = projected.norm(dim=-1, keepdim=True).clamp_min(1e-12)
        length = norm.clamp_max(CLIP_NORM) if self.kind == "clipped" else norm
        radius = self.log_scale[index].exp() * (length / self.typical_norm[index]) ** self.exponent[index]
        return projected * (radius / norm)

    def ranking_vectors(self, embeddings: Tensor, query: bool) -> Tensor:
        """Vectors for inner-product search: a query's products with a gallery rank it as `similarity` does.

        Euclidean: unit vectors. Hyperbolic: (space, time) on the unit hyperboloid, with a query's time negated,
        so that the product is -cosh(sqrt(curvature) * distance). `depth` gives unit vectors: its images
        share one radius, so the cosine orders them for any one query. With a Euclidean bank, two more coordinates
        subtract both biases.
        """
        direction = F.normalize(embeddings.float(), dim=-1)
        if self.curvature is None and self.bank:
            terms = [-_bias(embeddings), torch.ones_like(direction[..., :1])]
            return torch.cat([direction, *(terms if query else reversed(terms))], dim=-1)
        if self.curvature is None or self.kind == "depth":
            return direction
        radius = embeddings.norm(dim=-1, keepdim=True) * math.sqrt(self.curvature.item())
        space = radius.sinh() * direction
        time = -radius.cosh() if query else radius.cosh()
        return torch.cat([space, time], dim=-1)
