"""Walks from an image to the root, and HierarCaps' metrics of them (Alper and Averbuch-Elor, 2024).

A chain is an image's texts from general to specific. A walk picks the image's best text within a shrinking radius.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hyplib.config import HierarchySettings
from hyplib.errors import HyplibError
from hyplib.evaluation.ranking import slices
from hyplib.evaluation.ratios import Values
from hyplib.evaluation.scorers import PlanarScores, Scorer
from hyplib.evaluation.statistics import by_image
from hyplib.geometry.kernels import pairwise_distance
from hyplib.geometry.scores import cone_aperture, cone_excess
from hyplib.losses.cones import cone_penalty
from hyplib.models.lift import Lift

THRESHOLDS = 50  # radii at which a walk picks a text
BLOCK = 2**20  # scores held in memory at a time
EQUAL_RADII = 1e-5  # radii that differ by less are taken as equal, apart from rounding


@dataclass
class Landscape:
    """Everything that walks need: text and image embeddings, each text's radius, and the lift that scores them."""

    texts: Tensor
    images: Tensor
    radii: Tensor
    lift: Lift

    @staticmethod
    def of(scorer: Scorer, texts: Sequence[str], images: Tensor) -> "Landscape":
        """Embed `texts`, beside images that are embedded already. The scorers "words" and "gromov" are controls."""
        model = scorer.model
        embeddings = model.encode_text(texts, scorer.overflow, hubness=False)  # a hub is general, yet lies far out
        if scorer.name == "words":
            radii = embeddings.new_tensor([len(text.split()) for text in texts])
        elif model.curvature is None:  # a sphere has no origin, so the empty text is its root
            root = F.normalize(model.encode_text(""), dim=-1)
            radii = (F.normalize(embeddings, dim=-1) - root).norm(dim=-1)
        else:
            radii = embeddings.norm(dim=-1)
        if not radii.isfinite().all() or not images.isfinite().all():
            raise HyplibError("The model gives embeddings that are not finite. Train it again, with a lower lr.")
        if scorer.name == "gromov":
            return _with_gromov_score(embeddings, images, radii)
        return Landscape(embeddings, images, radii, model.lift)

    def walks(self) -> Iterator[list[int]]:
        """Each image's walk: the distinct texts that score best within each of 50 radii, from the outermost inward."""
        radii, order = self.radii.sort(stable=True)
        thresholds = torch.linspace(radii[-1].item(), radii[0].item(), THRESHOLDS, device=radii.device)
        last_within = torch.searchsorted(radii, thresholds + EQUAL_RADII, right=True) - 1
        texts = self.texts[order]
        for images in self.images.split(max(1, BLOCK // len(order))):
            # The texts are sorted by radius, so a running maximum finds the best one within every radius.
            best_so_far = self.lift.similarity(images, texts).cummax(1).indices
            for picks in order[best_so_far[:, last_within]].tolist():
                yield list(dict.fromkeys(picks))


def _with_gromov_score(texts: Tensor, images: Tensor, radii: Tensor) -> Landscape:
    """Give any model's embeddings the hierarchy recipe's score, without its training.

    The texts are rescaled so that their radii have the mean and the spread of the recipe's four default levels.
    """
    defaults = HierarchySettings()
    level_std, level_mean = torch.std_mean(torch.linspace(*defaults.text_radii, 4), correction=0)
    radius_std = radii.std(correction=0).clamp_min(100 * EQUAL_RADII)
    rescaled_radii = level_mean + level_std * (radii - radii.mean()) / radius_std
    texts = F.normalize(texts, dim=-1) * rescaled_radii.clamp(1e-3, defaults.radius)[:, None]
    images = defaults.radius * F.normalize(images)
    return Landscape(texts, images, radii, Lift("depth", 1).requires_grad_(False).to(images.device))


def traversal(image: Tensor, texts: Tensor, curvature: float, cone_constant: float | None = 0.1) -> list[int | None]:
    """MERU's traversal, from the (d,) embedding of an image to the origin, among (m, d) texts.

    At each of 50 steps it picks the nearest text whose cone holds that point, or with no `cone_constant` the nearest of
    all. It returns the distinct picks in order. None is the root, which lies at the origin and holds every point.
    """
    points = torch.linspace(1, 0, THRESHOLDS, device=image.device)[:, None] * image
    distances = pairwise_distance(points, texts, curvature)
    if cone_constant is not None:
        outside = torch.stack([cone_penalty(texts, point, curvature, cone_constant) > 0 for point in points])
        distances = distances.masked_fill(outside, math.inf)
    nearest = torch.cat([points.norm(dim=1, keepdim=True), distances], dim=1).argmin(1).tolist()
    return [pick - 1 if pick else None for pick in dict.fromkeys(nearest)]


def _kendall_tau(radii: Sequence[float]) -> float:
    """Kendall's correlation of a chain's radii with the order of its levels. A tie counts as no order."""
    gaps = np.array([specific - general for general, specific in combinations(radii, 2)])
    return np.mean(np.sign(gaps) * (abs(gaps) > EQUAL_RADII))


def chain_metrics(landscape: Landscape, chains: list[list[int]], owners: list[int]) -> dict[str, Values]:
    """The precision and recall of the walks against the images' chains, and Kendall's tau of the chains' radii.

    `chains` holds indices into the landscape's texts, and `owners` the index of each chain's image.
    """
    images = len(landscape.images)
    true_texts = defaultdict(set)
    for chain, owner in zip(chains, owners, strict=True):
        true_texts[owner].update(chain)
    walks = [set(walk) for walk in landscape.walks()]
    precision = [len(walk & true_texts[image]) / len(walk) for image, walk in enumerate(walks)]

    radii = landscape.radii.tolist()
    recall = []
    tau = []
    tau_owners = []
    for chain, owner in zip(chains, owners, strict=True):
        recall.append(np.mean([text in walks[owner] for text in chain]))
        if len(chain) > 1:
            tau.append(_kendall_tau([radii[text] for text in chain]))
            tau_owners.append(owner)
    if not tau:
        raise HyplibError("No chain has two levels. Write each from general to specific, as in: animal > dog > puppy.")
    return {
        "precision": by_image(precision, range(images), images),
        "recall": by_image(recall, owners, images),
        "tau": by_image(tau, tau_owners, images),
    }


def cone_metrics(landscape: Landscape, chains: list[list[int]], owners: list[int]) -> dict[str, Values]:
    """Metrics of the texts' entailment cones. The arguments are as for `chain_metrics`.

    half_spaces       the share of cones that are a whole half-space
    own_in_cone_k     how often the cone of a text at level k contains the image of its chain
    others_in_cone_k  the share of the other images that it contains
    """
    images = len(landscape.images)
    cone = {"cone_constant": landscape.lift.cone_constant, "curvature": landscape.lift.log_curvature.exp()}
    excess = PlanarScores(landscape.texts, landscape.images, partial(cone_excess, **cone))  # at most 0 inside a cone

    entries = []
    for chain, owner in zip(chains, owners, strict=True):
        entries += [(text, owner, level) for level, text in enumerate(chain, 1)]
    text_ids, image_ids, levels = torch.tensor(entries).T

    contains_own = (excess.pairs(text_ids, image_ids) <= 0).cpu()
    blocks = (excess.block(rows, slice(None)) for rows in slices(len(landscape.texts), max(1, BLOCK // images)))
    images_inside = torch.cat([(block <= 0).sum(1).cpu() for block in blocks])  # for each text
    others_inside = (images_inside[text_ids] - contains_own.long()).clamp_min(0)
    share_of_others = others_inside / max(1, images - 1)
    is_half_space = (cone_aperture(landscape.texts, **cone) >= math.pi / 2 - 1e-6).cpu()

    values: dict[str, Values] = {"half_spaces": by_image(is_half_space[text_ids], image_ids, images)}
    for name, outcomes in (("own", contains_own), ("others", share_of_others)):
        for level in levels.unique().tolist():
            at_level = levels == level
            values[f"{name}_in_cone_{level}"] = by_image(outcomes[at_level], image_ids[at_level], images)
    return values
