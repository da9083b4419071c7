"""Measures a recipe's loss terms on one batch, outside training.

They show which terms affect training, and whether custom code still computes what it did. The source of a custom
loss does not show an edit to a helper, a global or a file that it reads. Its value does.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from hyplib.losses.balance import gradient_norms, gradient_shares
from hyplib.models.devices import forked_random
from hyplib.models.encoder import DualEncoder
from hyplib.training import loop
from hyplib.training.batches import Batches
from hyplib.training.recipes.contrastive import Contrastive, Outputs
from hyplib.training.student import prepare_lift, prepare_towers

WEIGHT_NOISE = 0.01


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Fix the random generators that custom code may draw from, and restore them afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with forked_random(seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@torch.no_grad()
def _first_batch(model: DualEncoder, recipe: Contrastive, seed: int) -> Outputs:
    teacher = model.frozen_copy()
    prepare_towers(model, recipe.settings, seed)
    with torch.enable_grad():  # a recipe's `prepare` may fit something
        batches = Batches(recipe, model, teacher, seed)
    prepare_lift(model, batches)
    # A term that holds the student to its teacher is zero until the weights have moved.
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(WEIGHT_NOISE * torch.randn(weight.shape, generator=generator).to(weight))
    model.eval()
    recipe.learned.to(model.device).eval()
    pieces = []
    for index in range(batches.per_step):
        part = batches.load(batches.picks(index))
        pieces.append(loop.embed(model, recipe, part, str(seed)) | loop.constants(teacher, recipe, part))
    return loop.concatenated(pieces)


@torch.enable_grad()
def first_step_terms(model: DualEncoder, recipe: Contrastive, seed: int) -> dict[str, list[float]]:
    """Each weighted term's value, and the norm of its gradient with respect to the embeddings. This spoils `model`.

    It runs in float32, in one process and without dropout, so that the numbers do not depend on the machine.
    """
    with seeded(seed):
        batch = _first_batch(model, recipe, seed)
        embeddings = [tensor.requires_grad_() for tensor in batch.values() if tensor.is_floating_point()]
        terms, weights = loop.loss_terms(recipe, batch, model.lift)
    norms = gradient_norms(terms, embeddings, weights)
    return {name: [weights[name] * term.item(), norms[name]] for name, term in terms.items()}


@torch.enable_grad()
def term_shares(model: DualEncoder, teacher: DualEncoder, batches: Batches, index: int) -> dict[str, float]:
    """Each weighted term's share of the gradient that micro-batch `index` gives the towers' trainable weights."""
    recipe = batches.recipe
    part = batches.load(batches.picks(index))
    batch = loop.embed(model, recipe, part, "") | loop.constants(teacher, recipe, part)
    terms, weights = loop.loss_terms(recipe, batch, model.lift)
    return gradient_shares(terms, [*model.text.parameters(), *model.image.parameters()], weights)
