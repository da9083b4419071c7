"""Zero-shot classification in a tree, which backs off to an ancestor when it is unsure (Goren et al., 2024)."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hyplib.data.records import Record
from hyplib.data.trees import Tree
from hyplib.errors import HyplibError
from hyplib.evaluation.prompts import class_embeddings, node_names
from hyplib.evaluation.ratios import Values, per_image
from hyplib.evaluation.statistics import by_image
from hyplib.models.model import Model

LOGIT_SCALE = 100  # CLIP's, from cosines to logits
# These are added to a node's logit, and `benchmarks/trees.py` chose them. The root's neutral name stands for all that
# the tree lacks. A model that was trained with SigLIP's sigmoid loss puts that name nearer to every image.
ROOT_BIAS = 0.6
SIGLIP_ROOT_BIAS = -1.0
INNER_BIAS = -1.0  # an inner node's name also fits its children's images, and would take too many
MANY_LEAVES = 200  # above this, 80 prompts a leaf would take too long, and each gets one
CONFIDENCES = [step / 100 for step in range(100)] + [0.995, 0.999, 1.0]  # the candidates of `confidence_for`


def require_fraction(name: str, value: float) -> float:
    """Return `value` if it is a number from 0 to 1. If not, raise an error that calls it `name`."""
    if not (isinstance(value, int | float) and 0 <= value <= 1):
        raise HyplibError(f"{name} is {value!r}. Give a number from 0 to 1, such as 0.9.")
    return value


def root_bias(model: Model) -> float:
    return SIGLIP_ROOT_BIAS if "logit_bias" in model.logit_terms else ROOT_BIAS


def over_nodes(tree: Tree, probabilities: Tensor) -> Tensor:
    """Probabilities as (images, nodes). If they are (images, leaves), the other nodes get none of their own."""
    if probabilities.shape[1] == len(tree.paths):
        return probabilities
    spread = probabilities.new_zeros(len(probabilities), len(tree.paths))
    spread[:, tree.leaves] = probabilities
    return spread


def answer(tree: Tree, probabilities: Tensor, confidence: float) -> tuple[Tensor, Tensor]:
    """Each image's most specific node with a mass of at least `confidence`, and that node's mass.

    (images, nodes) or (images, leaves) -> (images,) twice. A node's mass is the probability of its whole subtree.
    """
    sizes = torch.tensor(tree.sizes)
    starts = torch.arange(len(sizes))
    cumulative = F.pad(over_nodes(tree, probabilities).cumsum(1), (1, 0))
    masses = (cumulative[:, starts + sizes] - cumulative[:, starts]) / cumulative[:, -1:]
    # Prefer the smallest subtree, and among equals the highest mass.
    candidates = masses >= confidence
    smallest = sizes.where(candidates, len(sizes)).amin(1, keepdim=True)
    best = masses.where(candidates & (sizes == smallest), -1).max(1)
    return best.indices, best.values


def _judge(tree: Tree, node: int, true_nodes: Sequence[int]) -> tuple[bool, float, int]:
    """Whether one answer is right, its specificity, and the number of edges to the nearest true node."""
    lineage = set(tree.lineage(node))
    true_lineages = [set(tree.lineage(true_node)) for true_node in true_nodes]
    edges = min(len(lineage ^ true_lineage) for true_lineage in true_lineages)
    common_ancestors = lineage & set().union(*true_lineages)
    deepest = max(common_ancestors, key=lambda ancestor: len(tree.paths[ancestor]))
    if deepest != node and deepest not in true_nodes:
        return False, 0.0, edges
    start, stop = tree.spans[deepest]
    leaves = max(stop - start, min(2, tree.sizes[deepest]))  # a node says less than its only leaf
    return True, 1 - math.log(leaves) / math.log(max(2, len(tree.leaves))), edges


def outcomes(tree: Tree, answers: Sequence[int], truths: Sequence[Sequence[int]]) -> dict[str, Values]:
    """The metrics of one answer for each image, given each image's true nodes.

    right             the answer is a true node or lies above one. An answer below a true node counts as that node
    specificity       1 - log(leaves under the answer) / log(all leaves), and 0 for a wrong answer. An inner node
                      counts as two leaves at least
    mistake_distance  the edges from a wrong answer to the nearest true node. It is absent if no answer is wrong
    """
    judged = [_judge(tree, node, true_nodes) for node, true_nodes in zip(answers, truths, strict=True)]
    right, specificity, edges = np.array(judged, dtype=float).T
    values: dict[str, Values] = {"right": 100 * right, "specificity": 100 * specificity}
    wrong = np.flatnonzero(right == 0)
    if len(wrong):
        values["mistake_distance"] = by_image(edges[wrong], wrong, len(right), scale=1)
    return values


class Classifier:
    """A zero-shot classifier in which each node of a tree is a class.

    An inner node's class is what belongs under it but to none of its children, and the root's is what the tree lacks.
    The `vectors` of its methods are the model's `index_vectors`.
    """

    def __init__(self, model: Model, tree: Tree, prompts: Sequence[str] | None = None) -> None:
        if not prompts and len(tree.leaves) > MANY_LEAVES:
            prompts = ["a photo of a {}."]
        embeddings, self.prompts = class_embeddings(model, node_names(tree.paths), prompts)
        self.model = model
        self.tree = tree
        self.width = embeddings.shape[1]  # without the time coordinate that a hyperbolic ranking vector adds
        self.nodes = model.lift.ranking_vectors(embeddings, query=True).cpu().double()
        self.leaves = self.nodes[tree.leaves]
        self.biases = torch.full((len(tree.paths),), INNER_BIAS, dtype=torch.float64)
        self.biases[tree.leaves] = 0
        self.biases[0] = root_bias(model)

    def probabilities(self, vectors: Tensor) -> Iterator[Tensor]:
        """Each node's own probability, without that of its descendants, as (images, nodes) blocks."""
        leaf_norm = self.leaves[:, : self.width].norm(dim=1).mean()
        for block in vectors.split(max(1, 2**18 // len(self.nodes))):
            images = block.cpu().double()
            # How fast the inner product grows with the cosine: 1 on the sphere, but not in hyperbolic space.
            slope = images[:, : self.width].norm(dim=1, keepdim=True) * leaf_norm
            logits = LOGIT_SCALE * images @ self.nodes.T / slope + self.biases
            if not logits.isfinite().all():
                raise HyplibError("The model gives embeddings that are not finite. Train it again, with a lower lr.")
            yield logits.softmax(1)

    def paths(self, vectors: Tensor, confidence: float) -> list[tuple[list[str], float]]:
        """Each image's answer as a path of names from the top down, with that node's probability."""
        paths = []
        for block in self.probabilities(vectors):
            nodes, node_probabilities = answer(self.tree, block, confidence)
            for node, probability in zip(nodes.tolist(), node_probabilities.tolist(), strict=True):
                paths.append((list(self.tree.paths[node]), probability))
        return paths

    def outcomes(self, records: Sequence[Record], confidences: Sequence[float]) -> list[dict[str, Values]]:
        """The metrics of labelled images, at each of the `confidences`."""
        truths = self.tree.truths(records)
        vectors = self.model.index_vectors([record.image for record in records])
        blocks = []
        for probabilities in self.probabilities(vectors):
            blocks.append(torch.stack([answer(self.tree, probabilities, confidence)[0] for confidence in confidences]))
        answers = torch.cat(blocks, 1)  # (confidences, images)
        return [outcomes(self.tree, nodes, truths) for nodes in answers.tolist()]

    def confidence_for(self, records: Sequence[Record], accuracy: float) -> float:
        """The lowest confidence from which on labelled images reach `accuracy`, even if a wrong image were added."""
        needed = require_fraction("accuracy", accuracy) * (len(records) + 1)
        if len(records) < needed:
            raise HyplibError(f"{len(records):,} labelled photos are too few to vouch for an accuracy of {accuracy:g}.")
        last_failing = -1
        for index, metrics in enumerate(self.outcomes(records, CONFIDENCES[:-1])):
            right_answers = per_image(metrics["right"]).sum() / 100
            if right_answers < needed:
                last_failing = index
        return CONFIDENCES[last_failing + 1]
