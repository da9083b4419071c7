"""Classification in a tree, which backs off to an ancestor where it is in doubt (Goren et al., 2024)."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hyplib.data.records import Record
from hyplib.data.trees import Tree
from hyplib.errors import HyplibError
from hyplib.evaluation.prompts import class_embeddings, class_names
from hyplib.evaluation.statistics import Values, by_image
from hyplib.models.model import Model

SCALE = 100  # CLIP's own, from cosines to logits
MANY_LEAVES = 200  # above this, 80 prompts a leaf would take too long, and each gets one
CONFIDENCES = [step / 100 for step in range(100)] + [0.995, 0.999, 1.0]


def share(name: str, value: float) -> float:
    if not (isinstance(value, int | float) and 0 <= value <= 1):
        raise HyplibError(f"{name} is {value!r}. Give a number from 0 to 1, such as 0.9.")
    return value


def answer(tree: Tree, probabilities: Tensor, confidence: float) -> tuple[Tensor, Tensor]:
    """For each image, the most specific node whose leaves hold `confidence` of the probability, and what they hold."""
    start, stop = torch.tensor(tree.spans).T
    totals = F.pad(probabilities.cumsum(1), (1, 0))
    masses = (totals[:, stop] - totals[:, start]) / totals[:, -1:]
    # Fewest leaves first, and then most mass. An only child ties with its parent, and comes later.
    merit = (masses - 2 * (stop - start)).masked_fill(masses < confidence, -math.inf)
    nodes = len(tree.paths) - 1 - merit.flip(1).argmax(1)
    return nodes, masses.gather(1, nodes[:, None])[:, 0]


def outcomes(tree: Tree, answers: Sequence[int], truths: Sequence[Sequence[int]]) -> dict[str, Values]:
    """An answer is right if it is a true node or above one. One that goes below a true node counts as that node."""
    found = []
    for node, own in zip(answers, truths, strict=True):
        way = tree.lineage(node)
        shared = max((x for true in own for x in tree.lineage(true) if x in way), key=lambda x: len(tree.paths[x]))
        is_right, (start, stop) = shared == node or shared in own, tree.spans[shared]
        edges = min(len(set(way) ^ set(tree.lineage(true))) for true in own)
        found.append((is_right, is_right * (1 - math.log(stop - start) / math.log(len(tree.leaves))), edges))
    right, specificity, edges = np.array(found, dtype=float).T
    values = {"right": 100 * right, "specificity": 100 * specificity}
    if len(wrong := np.flatnonzero(right == 0)):
        values["mistake_distance"] = by_image(edges[wrong] / 100, wrong, len(right))
    return values


class Classifier:
    """A model's view of a tree. Its methods take photos as the model's `index_vectors`."""

    def __init__(self, model: Model, tree: Tree, prompts: Sequence[str] | None = None) -> None:
        prompts = prompts or (["a photo of a {}."] if len(tree.leaves) > MANY_LEAVES else None)
        embedded, self.prompts = class_embeddings(model, class_names(tree.leaf_names()), prompts)
        self.model, self.tree, self.width = model, tree, embedded.shape[1]
        self.leaves = model.lift.ranking_vectors(embedded, query=True).cpu().double()

    def probabilities(self, vectors: Tensor) -> Iterator[Tensor]:
        """(some photos, leaves) at a time. They rank as flat classes do."""
        length = self.leaves[:, : self.width].norm(dim=1).mean()
        for block in vectors.split(max(1, 2**18 // len(self.leaves))):
            photos = block.cpu().double()
            # In hyperbolic space the product grows with the cosine as fast as this. On the sphere it is 1.
            slope = photos[:, : self.width].norm(dim=1, keepdim=True) * length
            if not (logits := SCALE * photos @ self.leaves.T / slope).isfinite().all():
                raise HyplibError("The model gives embeddings that are not finite. Train it again, with a lower lr.")
            yield logits.softmax(1)

    def paths(self, vectors: Tensor, confidence: float) -> list[tuple[list[str], float]]:
        """Each photo's path from the top down, and the probability that it holds."""
        found = (torch.column_stack(answer(self.tree, block, confidence)) for block in self.probabilities(vectors))
        return [(list(self.tree.paths[int(node)]), mass) for block in found for node, mass in block.tolist()]

    def outcomes(self, records: Sequence[Record], confidences: Sequence[float]) -> list[dict[str, Values]]:
        """Those of labelled photos, at each confidence."""
        truths, vectors = self.tree.truths(records), self.model.index_vectors([record.image for record in records])
        blocks = ([answer(self.tree, block, x)[0] for x in confidences] for block in self.probabilities(vectors))
        return [outcomes(self.tree, nodes, truths) for nodes in torch.cat([*map(torch.stack, blocks)], 1).tolist()]

    def confidence_for(self, records: Sequence[Record], accuracy: float) -> float:
        """The least confidence from which on these photos are right that often, even if one more were wrong."""
        if len(records) < (needed := share("accuracy", accuracy) * (len(records) + 1)):
            raise HyplibError(f"{len(records):,} labelled photos are too few to vouch for an accuracy of {accuracy:g}.")
        short = [i for i, x in enumerate(self.outcomes(records, CONFIDENCES[:-1])) if x["right"].sum() / 100 < needed]
        return CONFIDENCES[max(short, default=-1) + 1]
