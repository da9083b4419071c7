"""How much say each term of a loss has. A term whose gradient is small beside the others' hardly trains anything."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor


def gradient_norms(
    terms: Mapping[str, Tensor], inputs: Iterable[Tensor], weights: Mapping[str, float] | None = None
) -> dict[str, float]:
    """The norm of each weighted term's gradient with respect to `inputs`, which may be embeddings or parameters.

    Inputs that need no gradient are skipped. The graph stays usable, and no `.grad` changes.
    """
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    norms = dict.fromkeys(terms, 0.0)
    for name, term in terms.items():
        if term.requires_grad:
            gradients = torch.autograd.grad(term, inputs, retain_graph=True, materialize_grads=True)
            norms[name] = abs((weights or {}).get(name, 1.0)) * torch.nn.utils.get_total_norm(gradients).item()
    return norms


def gradient_shares(
    terms: Mapping[str, Tensor], inputs: Iterable[Tensor], weights: Mapping[str, float] | None = None
) -> dict[str, float]:
    """Each term's `gradient_norms` as a share of their sum. If no term has a gradient, all shares are 0."""
    norms = gradient_norms(terms, inputs, weights)
    total = sum(norms.values())
    return {name: norm / total if total else 0.0 for name, norm in norms.items()}
