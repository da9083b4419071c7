"""A point for each node of a tree, so that distances match the tree's, and the place among them of a photo."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hyplib.data.trees import Tree
from hyplib.geometry.kernels import distance, einstein_midpoint
from hyplib.geometry.scores import FLAT

PAIRS, STEPS = 4000, 500
# Far out the disk's coordinates round onto its rim, so all levels past the first few share a limited length.
FULL_LEVELS, LENGTH_BEYOND = 8, 6.0


@torch.enable_grad()
def lay_out(tree: Tree, curvature: float = 1.0, dimension: int = 2, edge: float = 1.5, seed: int = 0) -> Tensor:
    """(nodes, dimension), in float64. A `curvature` of 0 is flat space, and `edge` is the length wanted of each edge.

    Nodes start in wedges as wide as their share of the leaves. Each step lowers the relative error of some distances.
    """
    nodes, rng = len(tree.paths), torch.Generator().manual_seed(seed)
    ways = pad_sequence([torch.tensor(tree.lineage(node)[::-1]) for node in range(nodes)], batch_first=True)[:, 1:]
    lengths = torch.full(ways.shape[1:], float(edge))
    lengths[FULL_LEVELS:] = min(edge, LENGTH_BEYOND / max(1, len(lengths) - FULL_LEVELS))
    wedges = 2 * math.pi / len(tree.leaves) * torch.tensor(tree.spans, dtype=torch.float64)
    start = F.pad(torch.stack([wedges.mean(1).cos(), wedges.mean(1).sin()], dim=1), (0, dimension - 2))
    reach = wedges.diff().clamp_max(1) ** (1 / (dimension - 1))
    turns = (0.1 * torch.randn(nodes, dimension, generator=rng, dtype=torch.float64)).requires_grad_()
    depths = (lengths / edge * (ways > 0)).sum(1).double().requires_grad_()

    def points() -> Tensor:
        # A node turns its whole branch, by steps in proportion to its wedge.
        direction = start + F.embedding_bag(ways, turns * reach, mode="sum", padding_idx=0)
        return F.normalize(direction) * (edge * depths.abs() * (ways[:, 0] > 0))[:, None]

    optimiser = torch.optim.Adam([turns, depths])
    for step in range(STEPS):
        optimiser.param_groups[0]["lr"] = 0.05 * (1 - step / STEPS)
        one, other = torch.randint(nodes, (2, min(PAIRS, nodes**2)), generator=rng)
        near = (nodes ** torch.rand(len(one), generator=rng)).long()  # close pairs are rare, and show the branches
        other = other.where(torch.arange(len(one)) % 4 > 0, (one + near) % nodes)
        unshared = (ways[one] != ways[other]) * ((ways[one] > 0).double() + (ways[other] > 0))  # edges, by level
        wanted, placed = (lengths * unshared).sum(1), points()
        found = distance(placed[one], placed[other], curvature or FLAT)
        optimiser.zero_grad()
        ((found - wanted) / wanted.clamp_min(edge)).square().mean().backward()
        optimiser.step()
    return points().detach()


def place(leaves: Tensor, probabilities: Tensor, curvature: float = 1.0, power: float = 4.0) -> Tensor:
    """(leaves, d), (n, leaves) -> (n, d): the Einstein midpoint of the leaves, weighted by probability to a `power`.

    A point pulls on a midpoint with the sinh of its radius, so deep leaves would win. Dividing by that levels them.
    """
    pull = (leaves.norm(dim=-1) * math.sqrt(curvature or FLAT)).sinh()
    return einstein_midpoint(leaves, probabilities**power / pull, curvature or FLAT)
