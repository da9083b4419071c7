"""HANCLIP's terms, on images I, true captions P, their negation-wrapped forms P' and false captions N."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hyplib.geometry.kernels import Curvature, similarity
from hyplib.losses.contrastive import cross_entropy


def contrastive_terms(
    images: Tensor,
    positive: Tensor,
    wrapped: Tensor,
    negative: Tensor,
    curvature: Curvature | None,
    temperature: float | Tensor = 0.01,
    matches: Tensor | None = None,
    text_temperature: float | Tensor | None = None,
) -> dict[str, Tensor]:
    """Three cross-entropies on (n, d) embeddings: P' against I; I against P' and N; P' against P and N.

    The last has the `text_temperature`, if one is given.
    """
    text_temperature = temperature if text_temperature is None else text_temperature

    def term(queries: Tensor, *candidates: Tensor, temperature: float | Tensor = temperature) -> Tensor:
        return cross_entropy(similarity(queries, torch.cat(candidates), curvature) / temperature, matches)

    return {
        "text_to_image": term(wrapped, images),
        "image_to_text": term(images, wrapped, negative),
        "text_to_text": term(wrapped, positive, negative, temperature=text_temperature),
    }


def triangle_cosines(positive: Tensor, wrapped: Tensor, negative: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines of the angles at N and at P' in the Euclidean triangle of unit features: (n,) twice."""
    p, w, n = (F.normalize(x, dim=-1) for x in (positive, wrapped, negative))
    # The large eps is for captions with equal tokens. Their side has length 0, so its direction is rounding noise.
    at_negative = F.cosine_similarity(p - n, w - n, dim=-1, eps=1e-4)
    at_wrapped = F.cosine_similarity(n - w, p - w, dim=-1, eps=1e-4)
    return at_negative, at_wrapped


def angular(positive: Tensor, wrapped: Tensor, negative: Tensor) -> Tensor:
    """The angular loss, which narrows the triangle's angle at N and widens its angle at P'."""
    at_negative, at_wrapped = triangle_cosines(positive, wrapped, negative)
    return (1 - at_negative).mean() + at_wrapped.mean()
