"""The terms that the absence recipe adds to HANCLIP's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hyplib.geometry.kernels import Curvature, similarity

# A denial added to a whole caption should move it far less than it moves a statement about one thing.
DENIAL_SHARE = 0.2


def choice(images: Tensor, options: Tensor, curvature: Curvature | None, temperature: float) -> Tensor:
    """Cross-entropy of each (n, d) image over its own (n, k, d) statements, of which the first is true."""
    logits = similarity(images[:, None], options, curvature)[:, 0] / temperature
    return -logits.log_softmax(dim=1)[:, 0].mean()


def drift(embeddings: Tensor, targets: Tensor) -> Tensor:
    """Mean of 1 - cos. It looks at directions alone, so the two may lie in different geometries."""
    return (1 - F.cosine_similarity(embeddings, targets, dim=-1)).mean()


def score_drift(texts: Tensor, teacher_texts: Tensor, images: Tensor) -> Tensor:
    """Mean squared change in each text's cosine with each image.

    A text that drifts towards all images at once keeps its own ranking of them, but wins their image-to-text searches.
    """
    return (similarity(texts, images, None) - similarity(teacher_texts, images, None)).square().mean()


def meaning(statements: Tensor, denial: Tensor, caption: Tensor, present: Tensor, absent: Tensor) -> Tensor:
    """Pulls a sentence towards the teacher's vector for what it affirms, less that for what it denies.

    A choice teaches one bit for each image, and this teaches a whole direction for each sentence. `statements` is
    (n, 3, d): `absent` affirmed, `present` denied, and both at once. `denial` is `caption` with `absent` denied.
    The last three are the teacher's (n, d) embeddings, and a thing's vector is taken from the batch's mean thing.
    """
    caption, present, absent = (F.normalize(x, dim=-1) for x in (caption, present, absent))
    centre = torch.cat([present, absent]).mean(dim=0)
    targets = torch.stack([absent, centre - (present - centre), centre + absent - present], dim=1)
    return drift(statements, targets) + drift(denial, caption - DENIAL_SHARE * (absent - centre))
