"""Hierarchy: general texts near the origin, specific ones further out, and images beyond them."""

import random
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from hyplib.config import HierarchySettings, is_custom
from hyplib.data.records import Record
from hyplib.losses import hierarchy
from hyplib.losses.contrastive import both_ways
from hyplib.models.lift import Lift
from hyplib.training.custom import load_custom_lift
from hyplib.training.recipes.contrastive import Contrastive, Outputs, matches


class Hierarchy(Contrastive):
    Settings = HierarchySettings
    needs = "a chain of two levels or more"
    validation_task = "hierarchy"
    main_role = "leaf"
    lone_chains = True

    @staticmethod
    def usable(records: list[Record]) -> list[Record]:
        """One row for each chain, which is a list of texts from general to specific."""
        return [
            Record(record.image, group=record.group, row=record.row, chains=(chain,))
            for record in records
            for chain in record.chains
            if len(chain) > 1
        ]

    def __init__(self, settings: Any, records: Sequence[Record], **options: Any) -> None:
        super().__init__(settings, records, **options)
        # The depth term, which is the only one by default, looks at texts alone.
        self.uses_images = any([settings.contrast_weight, settings.cone_weight, settings.dimension, settings.losses])
        if settings.contrast_weight and not any(record.image for record in records):
            warnings.warn("No chain has a photo, so the contrastive term is left out.", stacklevel=1)
        depth = max(len(record.chains[0]) for record in records)
        self.levels = [*(f"level_{level}" for level in range(1, depth)), "leaf"]

    def texts(self, record: Record, variant: int, rng: random.Random) -> dict[str, str]:
        chain = record.chains[0]
        # A short chain repeats its leaf.
        texts = {role: chain[min(level, len(chain) - 1)] for level, role in enumerate(self.levels)}
        if self.settings.geometry == "euclidean":  # a sphere has no origin, so the empty text is its root
            texts["root"] = ""
        return texts

    def new_lift(self, width: int) -> Lift:
        settings = self.settings
        custom = load_custom_lift(settings.lift) if is_custom(settings.lift) else None
        lift = Lift("depth", width, settings.radius, settings.curvature, settings.dimension, custom)
        lift.text_radii = torch.tensor(settings.text_radii)
        lift.cone_constant = torch.tensor(settings.cone_constant)
        return lift

    def weights(self) -> dict[str, float]:
        return {name: getattr(self.settings, f"{name}_weight") for name in ("depth", "contrast", "cone")}

    def terms(self, batch: Outputs, lift: Lift) -> Outputs:
        settings = self.settings
        images = batch["image"]
        has_image = batch["group_id"] >= 0
        texts = torch.stack([batch[role] for role in self.levels], dim=1)  # (n, levels, d)
        ids = torch.stack([batch[f"{role}_id"] for role in self.levels], dim=1)
        is_real = F.pad(ids[:, 1:] != ids[:, :-1], (1, 0), value=True)  # false where a short chain repeats its leaf

        from_root = texts
        if "root" in batch:
            from_root = F.normalize(texts, dim=-1) - F.normalize(batch["root"])[:, None]
        terms = {"depth": hierarchy.depth(from_root.norm(dim=-1), is_real, *settings.text_radii)}

        # The other terms only turn the texts. Free to choose radii, they would widen every cone.
        texts = F.normalize(texts, dim=-1) * texts.norm(dim=-1, keepdim=True).detach()
        if settings.contrast_weight and has_image.any():
            positives = torch.stack([matches(batch, role)[has_image][:, has_image] for role in self.levels])
            scores = lift.similarity(images[has_image], texts[has_image].transpose(0, 1))  # (levels, n, n)
            terms["contrast"] = both_ways(scores / self.base_temperature, positives)
        if settings.cone_weight and lift.curvature is not None:
            terms["cone"] = hierarchy.cones(images, has_image, texts, is_real, settings.cone_constant, lift.curvature)
        return terms
