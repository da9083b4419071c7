"""Walks from a photo to the root, and HierarCaps' metrics of them (Alper and Averbuch-Elor, 2024)."""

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
from hyplib.evaluation.ranking import spans
from hyplib.evaluation.scorers import Planar, Scorer
from hyplib.evaluation.statistics import Values, by_image
from hyplib.geometry.scores import cone_aperture, cone_excess
from hyplib.models.lift import Lift

THRESHOLDS = 50
BLOCK = 2**20  # scores held at a time
EQUAL_RADII = 1e-5  # radii that differ by less are one radius, rounded differently


@dataclass
class Landscape:
    """Embedded texts and images, each text's radius, and the lift that scores them."""

    texts: Tensor
    images: Tensor
    radii: Tensor
    lift: Lift

    @staticmethod
    def of(scorer: Scorer, texts: Sequence[str], images: Tensor) -> "Landscape":
        model, embedded = scorer.model, scorer.model.encode_text(texts, scorer.overflow)
        radii = embedded.norm(dim=-1)
        if scorer.name == "words":
            radii = radii.new_tensor([len(text.split()) for text in texts])
        elif model.curvature is None:  # a sphere has no origin, so the empty text is its root
            radii = (F.normalize(embedded, dim=-1) - F.normalize(model.encode_text(""), dim=-1)).norm(dim=-1)
        if not radii.isfinite().all() or not images.isfinite().all():
            raise HyplibError("The model gives embeddings that are not finite. Train it again, with a lower lr.")
        if scorer.name != "gromov":
            return Landscape(embedded, images, radii, model.lift)
        # The hierarchy recipe's score without its training: the radii get the mean and the spread of its levels.
        usual = HierarchySettings()
        spread, middle = torch.std_mean(torch.linspace(*usual.text_radii, 4), correction=0)
        lengths = middle + spread * (radii - radii.mean()) / radii.std(correction=0).clamp_min(100 * EQUAL_RADII)
        embedded = F.normalize(embedded, dim=-1) * lengths.clamp(1e-3, usual.radius)[:, None]
        return Landscape(embedded, usual.radius * F.normalize(images), radii, Lift("depth", 1).to(images.device))

    def walks(self) -> Iterator[list[int]]:
        """For each image, the distinct texts that score best within each of 50 radii, from the outermost inward."""
        radii, order = self.radii.sort(stable=True)
        limits = torch.linspace(radii[-1].item(), radii[0].item(), THRESHOLDS, device=radii.device)
        last = torch.searchsorted(radii, limits + EQUAL_RADII, right=True) - 1
        texts = self.texts[order]
        for images in self.images.split(max(1, BLOCK // len(order))):
            best_so_far = self.lift.similarity(images, texts).cummax(1).indices
            for picks in order[best_so_far[:, last]].tolist():
                yield list(dict.fromkeys(picks))


def chain_metrics(landscape: Landscape, chains: list[list[int]], owners: list[int]) -> dict[str, Values]:
    """`chains` lists the texts' numbers, and `owners` each chain's image. Tau counts a tie as no order."""
    images, radii, own = len(landscape.images), landscape.radii.tolist(), defaultdict(set)
    for chain, owner in zip(chains, owners, strict=True):
        own[owner].update(chain)
    picks = [set(walk) for walk in landscape.walks()]
    recall = [np.mean([text in picks[owner] for text in chain]) for chain, owner in zip(chains, owners, strict=True)]
    precision = [len(found & own[image]) / len(found) for image, found in enumerate(picks)]
    values = {"precision": by_image(precision, range(images), images), "recall": by_image(recall, owners, images)}
    if not (ordered := [i for i, chain in enumerate(chains) if len(chain) > 1]):
        raise HyplibError("No chain has two levels. Write each from general to specific, as in: animal > dog > puppy.")
    steps = (np.array([radii[inner] - radii[outer] for outer, inner in combinations(chains[i], 2)]) for i in ordered)
    tau = [np.mean(np.sign(step) * (abs(step) > EQUAL_RADII)) for step in steps]
    return values | {"tau": by_image(tau, [owners[i] for i in ordered], images)}


def cone_metrics(landscape: Landscape, chains: list[list[int]], owners: list[int]) -> dict[str, Values]:
    """How many cones are half-spaces and, by level, how often one holds its own photo, and what share of the others."""
    cone = {"cone_constant": landscape.lift.cone_constant, "curvature": landscape.lift.log_curvature.exp()}
    excess, images = Planar(landscape.texts, landscape.images, partial(cone_excess, **cone)), len(landscape.images)
    places = [(text, owners[i], level) for i, chain in enumerate(chains) for level, text in enumerate(chain)]
    text, image, level = torch.tensor(places).T
    holds_own = (excess.pairs(text, image) <= 0).cpu()
    blocks = (excess.block(rows, slice(None)) for rows in spans(excess.shape[0], max(1, BLOCK // images)))
    held = torch.cat([(block <= 0).sum(1).cpu() for block in blocks])
    others = (held[text] - holds_own.long()) / max(1, images - 1)
    wide = (cone_aperture(landscape.texts, **cone) >= math.pi / 2 - 1e-6).cpu()
    values = {"half_spaces": by_image(wide[text], image, images)}
    for name, shares in (("own", holds_own), ("others", others.clamp_min(0))):
        for k in level.unique().tolist():
            values[f"{name}_in_cone_{k + 1}"] = by_image(shares[level == k], image[level == k], images)
    return values
