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

    Images span only a few directions, which therefore matter most, whereas `drift` weighs all directions alike.
    """
    return ((F.normalize(texts, dim=-1) - targets) @ F.normalize(images, dim=-1).T).square().mean()


def choice(
    images: Tensor, options: Tensor, targets: Tensor, curvature: Curvature | None, temperature: float | Tensor
) -> Tensor:
    """KL(targets || model) of the softmax over a question's k options, for each image and each question.

    `images` is (n, d). `options` and their `targets` are (m, k, d), for m questions.
    """
    logits = similarity(images, options.flatten(0, 1), curvature) / temperature
    target_logits = F.normalize(images, dim=-1) @ targets.flatten(0, 1).T / TARGET_TEMPERATURE
    option_count = options.shape[1]
    log_probabilities = logits.view(-1, option_count).log_softmax(1)
    target_log_probabilities = target_logits.view(-1, option_count).log_softmax(1)
    return F.kl_div(log_probabilities, target_log_probabilities, reduction="batchmean", log_target=True)
