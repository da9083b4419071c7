"""The bank of training features by which the lift `hubness` finds hubs.

A *hub* is an image or a text that lies near many queries, and so wins searches that it should not. Nearest Neighbor
Normalization (Chowdhury et al., 2024) subtracts a bias from its scores. In hyperbolic space, a larger radius is such a
bias.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Modality = Literal["image", "text"]
MODALITY_INDEX = {"image": 0, "text": 1}  # into the tensors that have a value for each modality
BLOCK = 1024  # points that are compared with the bank at a time
# Hubness below this quantile of the bank's own is not told apart. Otherwise a point that is unlike all training data
# would move inward, and become a hub itself.
FLOOR_QUANTILE = 0.05


class Bank(nn.Module):
    """Unit-length training features of each modality, (n, d) and (m, d).

    A point's *hubness* is its mean cosine with its nearest `neighbours` of the other modality.
    """

    images: Tensor
    texts: Tensor
    neighbours: Tensor
    floor: Tensor
    gain: Tensor

    def __init__(self, images: Tensor, texts: Tensor, neighbours: int) -> None:
        super().__init__()
        self.register_buffer("images", F.normalize(images))
        self.register_buffer("texts", F.normalize(texts))
        self.register_buffer("neighbours", torch.tensor([min(neighbours, len(texts)), min(neighbours, len(images))]))
        self.register_buffer("floor", images.new_zeros(2))
        self.register_buffer("gain", images.new_ones(2))  # the radius that one unit of hubness adds

    def hubness(self, points: Tensor, modality: Modality) -> Tensor:
        """(..., d) -> (...), in float32."""
        queries = self.texts if modality == "image" else self.images
        neighbours = int(self.neighbours[MODALITY_INDEX[modality]])
        directions = F.normalize(points, dim=-1).reshape(-1, points.shape[-1])
        with torch.autocast(points.device.type, enabled=False):
            blocks = [(block @ queries.T).topk(neighbours).values.mean(1) for block in directions.split(BLOCK)]
        return torch.cat(blocks).reshape(points.shape[:-1])

    @torch.no_grad()
    def calibrate(self, weight: float, radii: Tensor, curvature: Tensor | None) -> None:
        """Set how far a hub moves: so far that it loses as much as if `weight` times its hubness left its cosines.

        `radii` are the usual ones of an image and a text. Differentiating the law of cosines at curvature 1 shows that
        a unit of cosine is worth 1 / (coth(query's radius) - cosine coth(own radius)) of radius.
        """
        self.floor[0] = self.hubness(self.images, "image").quantile(FLOOR_QUANTILE)
        self.floor[1] = self.hubness(self.texts, "text").quantile(FLOOR_QUANTILE)
        self.gain.fill_(weight)
        if curvature is not None:
            coth = 1 / (curvature.sqrt() * radii).tanh()
            # A point far inside its queries gets nearer to them by moving outward, so the worth must be bounded.
            self.gain /= curvature.sqrt() * (coth.flip(0) - self.floor * coth).clamp_min(0.1)

    def forward(self, embeddings: Tensor, modality: Modality) -> Tensor:
        """Move the hubs among (..., d) embeddings outward."""
        index = MODALITY_INDEX[modality]
        shift = self.gain[index] * (self.hubness(embeddings, modality) - self.floor[index]).relu()
        return embeddings + shift[..., None] * F.normalize(embeddings, dim=-1)
