"""InfoNCE in which a row may have several matches."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hyplib.geometry.kernels import Curvature, similarity


def cross_entropy(logits: Tensor, matches: Tensor | None = None) -> Tensor:
    """Cross-entropy of (n, m) logits, averaged over each row's matches.

    `matches` is boolean (n, k), and is the diagonal by default. Columns past k are negatives.
    """
    if matches is None:
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))
    log_probabilities = logits.log_softmax(dim=-1)[..., : matches.shape[-1]]
    return -((log_probabilities * matches).sum(dim=-1) / matches.sum(dim=-1)).mean()


def both_ways(logits: Tensor, matches: Tensor | None = None) -> Tensor:
    """The mean of `cross_entropy` over the rows and over the columns of (..., n, m) logits.

    The first k of each are pairs, where k is the size of the square `matches`, or else the smaller of n and m.
    The others are only negatives.
    """
    pairs = min(logits.shape[-2:]) if matches is None else matches.shape[-1]
    return (cross_entropy(logits[..., :pairs, :], matches) + cross_entropy(logits.mT[..., :pairs, :], matches)) / 2


def info_nce(
    images: Tensor,
    texts: Tensor,
    curvature: Curvature | None,
    temperature: float | Tensor,
    matches: Tensor | None = None,
) -> Tensor:
    """The mean of the image-to-text and text-to-image cross-entropies of (n, d) images and (m, d) texts.

    The rows that both have are pairs, and any further ones are negatives, such as those of other processes. `matches`
    is a symmetric boolean (k, k) mask: with it, the first k rows of each are the pairs.
    """
    return both_ways(similarity(images, texts, curvature) / temperature, matches)
