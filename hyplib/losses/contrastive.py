"""InfoNCE in which a row may have several matches."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hyplib.geometry.kernels import Curvature, similarity


def cross_entropy(logits: Tensor, matches: Tensor | None = None) -> Tensor:
    """Cross-entropy of (n, m) logits, averaged over each row's matches.

    `matches` is boolean (n, n), and is the diagonal by default. Columns past n are negatives.
    """
    if matches is None:
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))
    log_probabilities = logits.log_softmax(dim=-1)[..., : logits.shape[-2]]
    return -((log_probabilities * matches).sum(dim=-1) / matches.sum(dim=-1)).mean()


def both_ways(logits: Tensor, matches: Tensor | None = None) -> Tensor:
    """The mean of `cross_entropy` over the rows and over the columns of (..., n, n) logits."""
    return (cross_entropy(logits, matches) + cross_entropy(logits.mT, matches)) / 2


def info_nce(
    images: Tensor, texts: Tensor, curvature: Curvature | None, temperature: float, matches: Tensor | None = None
) -> Tensor:
    """The mean of the image-to-text and text-to-image cross-entropies of (n, d) pairs. `matches` is symmetric."""
    return both_ways(similarity(images, texts, curvature) / temperature, matches)
