"""Embed a tree's nodes so that their distances match the tree's, and place classified images among its leaves."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hyplib.data.trees import Tree
from hyplib.geometry.kernels import distance, einstein_midpoint
from hyplib.geometry.scores import FLAT

STEPS = 500
PAIRS = 4000  # of nodes, sampled at each step
# Far from the origin, disk coordinates round onto the rim. So only the first levels get edges of full length, and
# all deeper levels together get at most LENGTH_BEYOND.
FULL_LEVELS = 8
LENGTH_BEYOND = 6.0


def _sample_pairs(nodes: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Random pairs of nodes. In every fourth pair the nodes' numbers are close, and so the nodes tend to be.

    Such pairs shape the branches, and uniform sampling would rarely draw them.
    """
    count = min(PAIRS, nodes**2)
    first, second = torch.randint(nodes, (2, count), generator=rng)
    offsets = (nodes ** torch.rand(count, generator=rng)).long()  # log-uniform
    is_uniform = torch.arange(count) % 4 > 0
    return first, second.where(is_uniform, (first + offsets) % nodes)


@torch.enable_grad()
def lay_out(tree: Tree, curvature: float = 1.0, dimension: int = 2, edge: float = 1.5, seed: int = 0) -> Tensor:
    """A point for each node: (nodes, dimension), in float64. `curvature` 0 is flat, and `edge` an edge's target length.

    A node starts in the middle of a wedge whose angle is its share of the leaves. Adam then lowers the squared relative
    error of the distances between sampled pairs of nodes.
    """
    nodes = len(tree.paths)
    rng = torch.Generator().manual_seed(seed)
    # (nodes, levels): the nodes on the path down to each node, without the root and padded with 0.
    paths = pad_sequence([torch.tensor(tree.lineage(node)[::-1]) for node in range(nodes)], batch_first=True)[:, 1:]
    levels = paths.shape[1]
    edge_lengths = torch.full((levels,), float(edge))
    edge_lengths[FULL_LEVELS:] = min(edge, LENGTH_BEYOND / max(1, levels - FULL_LEVELS))

    wedges = 2 * math.pi / len(tree.leaves) * torch.tensor(tree.spans, dtype=torch.float64)  # (nodes, 2) angles
    angles = wedges.mean(1)
    start_directions = F.pad(torch.stack([angles.cos(), angles.sin()], dim=1), (0, dimension - 2))
    turn_scales = wedges.diff().clamp_max(1) ** (1 / (dimension - 1))
    turns = (0.1 * torch.randn(nodes, dimension, generator=rng, dtype=torch.float64)).requires_grad_()
    depths = (edge_lengths / edge * (paths > 0)).sum(1).double().requires_grad_()  # radii, in units of `edge`

    def current_points() -> Tensor:
        # A node's turn is scaled to its wedge and added to all its descendants, so that a branch moves as a whole.
        directions = start_directions + F.embedding_bag(paths, turns * turn_scales, mode="sum", padding_idx=0)
        radii = edge * depths.abs() * (paths[:, 0] > 0)  # the root stays at the origin
        return F.normalize(directions) * radii[:, None]

    optimiser = torch.optim.Adam([turns, depths])
    for step in range(STEPS):
        optimiser.param_groups[0]["lr"] = 0.05 * (1 - step / STEPS)
        first, second = _sample_pairs(nodes, rng)
        # (pairs, levels): how many edges of each level lie between the two nodes, which is 0, 1 or 2.
        edge_counts = (paths[first] != paths[second]) * ((paths[first] > 0).double() + (paths[second] > 0))
        tree_distances = (edge_lengths * edge_counts).sum(1)
        points = current_points()
        distances = distance(points[first], points[second], curvature or FLAT)
        loss = ((distances - tree_distances) / tree_distances.clamp_min(edge)).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return current_points().detach()


def place(leaves: Tensor, probabilities: Tensor, curvature: float = 1.0, power: float = 4.0) -> Tensor:
    """Place each image at the Einstein midpoint of the leaves, weighted by its probabilities to a `power`.

    (leaves, d), (n, leaves) -> (n, d). A point's pull on a midpoint grows as the sinh of its radius. The weights are
    divided by that, or deep leaves would dominate.
    """
    pull = (leaves.norm(dim=-1) * math.sqrt(curvature or FLAT)).sinh()
    return einstein_midpoint(leaves, probabilities**power / pull, curvature or FLAT)
