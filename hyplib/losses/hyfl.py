"""HyFL-CLIP's distillation, entailment and entropy terms. Its contrastive term is `contrastive.info_nce`."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hyplib.geometry.kernels import Curvature, einstein_midpoint, half_aperture, similarity
from hyplib.losses.cones import cone_penalty


def distillation(
    texts: Tensor,
    images: Tensor,
    teacher_texts: Tensor,
    teacher_images: Tensor,
    curvature: Curvature | None,
    temperature: float | Tensor = 0.005,
    teacher_temperature: float = 0.005,
) -> Tensor:
    """Mean over texts of KL(teacher || student), each a softmax over the images. The teacher is Euclidean."""
    teacher = (similarity(teacher_texts, teacher_images, None) / teacher_temperature).log_softmax(dim=1)
    student = (similarity(texts, images, curvature) / temperature).log_softmax(dim=1)
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def token_weights(tokens: Tensor, mask: Tensor, other: Tensor, curvature: Curvature, temperature: float) -> Tensor:
    """(n, k, d) tokens -> (n, k): a softmax of closeness to the other modality's (n, d) embedding, 0 off `mask`."""
    closeness = similarity(tokens, other[:, None], curvature)[..., 0] / temperature
    return closeness.masked_fill(~mask, -math.inf).softmax(dim=-1)


class Entailment(NamedTuple):
    penalty: Tensor  # (n,)
    saturated: Tensor  # (n,): whether the parent's cone is a whole half-space
    parent: Tensor  # (n, d)


def entailment(
    tokens: Tensor,
    mask: Tensor,
    own: Tensor,
    other: Tensor,
    curvature: Curvature,
    temperature: float = 0.07,
    cone_constant: float = 1.0,
    aperture_scale: float = 1.2,
) -> Entailment:
    """How far each global embedding lies outside the cone at the weighted midpoint of its (n, k, d) tokens.

    `own` is the (n, d) global embedding of the tokens' modality. `other`, the other modality's, weights the tokens.
    """
    parent = einstein_midpoint(tokens, token_weights(tokens, mask, other, curvature, temperature), curvature)
    penalty = cone_penalty(parent, own, curvature, cone_constant, aperture_scale)
    saturated = half_aperture(parent.detach(), cone_constant, curvature) >= math.pi / 2 - 1e-6
    return Entailment(penalty, saturated, parent)


def radius_entropy(texts: Tensor) -> Tensor:
    """Minus the entropy of the softmax over the batch's radii. It is smallest, -log(n), when they are all equal."""
    log_probabilities = torch.linalg.vector_norm(texts, dim=-1).log_softmax(dim=0)
    return (log_probabilities.exp() * log_probabilities).sum()
