"""The absence recipe's terms. Each text has a *target*, which is the vector that clause scoring would give it."""

import torch.nn.functional as F
from torch import Tensor

from hyplib.geometry.kernels import Curvature, similarity

TARGET_TEMPERATURE = 0.02


def drift(embeddings: Tensor, targets: Tensor) -> Tensor:
    """Mean of 1 - cos. It looks at directions alone, so the two may lie in different geometries."""
    return (1 - F.cosine_similarity(embeddings, targets, dim=-1)).mean()


def score_drift(texts: Tensor, targets: Tensor, images: Tensor) -> Tensor:
    """Mean squared gap between a text's cosine with each image, and its target's product with that image.

    Photos span few of the directions, and `drift` cannot tell those from the rest.
    """
    return ((F.normalize(texts, dim=-1) - targets) @ F.normalize(images, dim=-1).T).square().mean()


def choice(images: Tensor, options: Tensor, targets: Tensor, curvature: Curvature | None, temperature: float) -> Tensor:
    """KL from the targets' choice to the model's, for each (n, d) image and each of the (m, k, d) questions."""
    ours = similarity(images, options.flatten(0, 1), curvature) / temperature
    theirs = F.normalize(images, dim=-1) @ targets.flatten(0, 1).T / TARGET_TEMPERATURE
    ours, theirs = (logits.view(-1, options.shape[1]).log_softmax(1) for logits in (ours, theirs))
    return F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
