"""MERU (Desai et al., 2023): InfoNCE on distance, and each image inside its caption's cone. Its control is CLIP."""

import math

import torch
from torch import Tensor

from hyplib.config import MERUSettings
from hyplib.losses.cones import cone_penalty
from hyplib.models.lift import Lift
from hyplib.training.recipes.contrastive import Contrastive, Outputs

MIN_CURVATURE = 0.1


class MERU(Contrastive):
    Settings = MERUSettings

    def weights(self) -> dict[str, float]:
        return super().weights() | {"entailment": self.settings.entailment_weight}

    def terms(self, batch: Outputs, lift: Lift) -> Outputs:
        terms = super().terms(batch, lift)
        if lift.curvature is not None:
            penalties = cone_penalty(batch["caption"], batch["image"], lift.curvature, self.settings.cone_constant)
            terms["entailment"] = penalties.mean()
        return terms

    def temperature(self, lift: Lift, base: float | None = None) -> float | Tensor:
        return base or self.base_temperature  # CLIP learns its own, so it needs none that is matched to MERU's

    @torch.no_grad()
    def after_step(self, lift: Lift) -> None:
        super().after_step(lift)
        if lift.kind == "paper" and not lift.dimension:  # the scales may only shrink the features
            lift.log_scale.clamp_(max=0)
        if lift.log_curvature.requires_grad:
            lift.log_curvature.clamp_(min=math.log(MIN_CURVATURE))
