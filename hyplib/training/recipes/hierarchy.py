"""Hierarchy: general texts near the origin, specific ones further out, and photos beyond them."""

import random
import warnings
from collections.abc import Sequence
from dataclasses import replace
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
        """A row for each chain."""
        pairs = ((record, chain) for record in records for chain in record.chains if len(chain) > 1)
        return [Record(r.image, group=r.group, row=r.row, chains=(chain,)) for r, chain in pairs]

    def __init__(self, settings: Any, records: Sequence[Record]) -> None:
        uses_photos = settings.contrast_weight or settings.cone_weight or settings.dimension or settings.losses
        super().__init__(settings, records)
        if not uses_photos:
            self.records = [replace(record, image="") for record in records]
        if settings.contrast_weight and not any(record.image for record in records):
            warnings.warn("No chain has a photo, so the contrastive term is left out.", stacklevel=1)
        self.levels = [*(f"level_{i}" for i in range(1, max(len(r.chains[0]) for r in records))), "leaf"]

    def texts(self, record: Record, variant: int, rng: random.Random) -> dict[str, str]:
        """A short chain repeats its leaf. A sphere has no origin, so the empty text is its root."""
        chain, root = record.chains[0], {"root": ""} if self.settings.geometry == "euclidean" else {}
        return {role: chain[min(i, len(chain) - 1)] for i, role in enumerate(self.levels)} | root

    def new_lift(self, width: int) -> Lift:
        s = self.settings
        own = load_custom_lift(s.lift) if is_custom(s.lift) else None
        lift = Lift("depth", width, s.radius, s.curvature, s.dimension, own)
        lift.text_radii, lift.cone_constant = torch.tensor(s.text_radii), torch.tensor(s.cone_constant)
        return lift

    def weights(self) -> dict[str, float]:
        return {name: getattr(self.settings, f"{name}_weight") for name in ("depth", "contrast", "cone")}

    def terms(self, batch: Outputs, lift: Lift) -> Outputs:
        s, images, pictured = self.settings, batch["image"], batch["group_id"] >= 0
        texts, ids = (torch.stack([batch[role + end] for role in self.levels], dim=1) for end in ("", "_id"))
        real = F.pad(ids[:, 1:] != ids[:, :-1], (1, 0), value=True)
        from_root = F.normalize(texts, dim=-1) - F.normalize(batch["root"])[:, None] if "root" in batch else texts
        terms = {"depth": hierarchy.depth(from_root.norm(dim=-1), real, *s.text_radii)}
        # The other terms only turn the texts. Free to choose radii, they would widen every cone.
        texts = F.normalize(texts, dim=-1) * texts.norm(dim=-1, keepdim=True).detach()
        if s.contrast_weight and pictured.any():
            same = torch.stack([matches(batch, role)[pictured][:, pictured] for role in self.levels])
            scores = lift.similarity(images[pictured], texts[pictured].transpose(0, 1))  # (levels, n, n)
            terms["contrast"] = both_ways(scores / s.temperature, same)
        if s.cone_weight and lift.curvature is not None:
            terms["cone"] = hierarchy.cones(images, pictured, texts, real, s.cone_constant, lift.curvature)
        return terms
