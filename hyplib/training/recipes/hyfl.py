"""HyFL-CLIP: contrast on long and short captions, with distillation, entailment and entropy."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from hyplib.config import HyFLSettings
from hyplib.data.records import Record
from hyplib.losses import hyfl
from hyplib.losses.cones import cone_penalty
from hyplib.losses.contrastive import info_nce
from hyplib.models.encoder import DualEncoder
from hyplib.models.hubs import Modality
from hyplib.models.inputs import ImageInput, TextInput
from hyplib.models.lift import Lift
from hyplib.models.towers import Features
from hyplib.text.captions import PERTURBATIONS, sentences
from hyplib.training.recipes.contrastive import Contrastive, Outputs, matches


class HyFL(Contrastive):
    Settings = HyFLSettings
    needs = "a long_caption"
    source = "long_train"
    validation_task = "long-retrieval"
    main_role = "long"
    long_roles = ("long", "perturbed")
    teacher_roles = ("image", "short")

    @staticmethod
    def usable(records: list[Record]) -> list[Record]:
        return [record for record in records if record.long_captions]

    def texts(self, record: Record, variant: int, rng: random.Random) -> dict[str, str]:
        long = record.long_captions[variant % len(record.long_captions)]
        first, *others = sentences(long)
        short = {
            "given": record.captions[variant % len(record.captions)] if record.captions else first,
            "first": first,
            "sampled": rng.choice(others or [first]),
        }[self.settings.short_caption]
        texts = {"long": long, "short": short}
        if self.settings.perturb:
            texts["perturbed"] = PERTURBATIONS[rng.choice(self.settings.perturb)](long, rng)
        return texts

    def bank_texts(self, record: Record) -> Sequence[str]:
        return record.long_captions  # short ones lie nearer to images, and would crowd these out

    def outputs(self, model: DualEncoder, images: list[ImageInput], texts: dict[str, list[TextInput]]) -> Outputs:
        if not self.weights().get("entailment"):
            return super().outputs(model, images, texts)
        # Entailment also needs the features of each token and patch.
        long = model.cached_text(texts["long"], tokens=True)
        outputs = self.embed_texts(model, {role: items for role, items in texts.items() if role != "long"})
        image = model.cached_image(images, tokens=True)
        outputs["long"] = model.lift(long.pooled, "text")
        outputs["image"] = model.lift(image.pooled, "image")
        outputs |= self._entailment(model.lift, "text", long, outputs["long"], outputs["image"])
        outputs |= self._entailment(model.lift, "image", image, outputs["image"], outputs["long"])
        return outputs

    def _entailment(self, lift: Lift, modality: Modality, features: Features, pooled: Tensor, other: Tensor) -> Outputs:
        """Each row's penalty for lying outside the cone of its tokens, and whether that cone is a half-space."""
        assert features.tokens is not None and features.mask is not None and lift.curvature is not None
        cone = hyfl.entailment(
            lift(features.tokens, modality),
            features.mask,
            pooled,
            other,
            lift.curvature,
            self.settings.entailment_temperature,
            self.settings.cone_constant,
            self.settings.aperture_scale,
        )
        penalty = cone.penalty
        # With every row inside its cone, the tokens need no backward pass. Asking would make a GPU wait.
        if not penalty.is_cuda and not penalty.any():
            penalty = 0 * pooled[:, 0]
        return {f"{modality}_penalty": penalty, f"{modality}_saturated": cone.saturated.float()}

    def weights(self) -> dict[str, float]:
        settings = self.settings
        weights = {
            "long": settings.long_weight,
            "short": settings.short_weight,
            "distill": settings.distill_weight,
            "perturbed": 1.0,
        }
        if settings.geometry == "hyperbolic":  # these have no Euclidean form
            weights |= {
                "entailment": settings.entailment_weight,
                "entropy": settings.entropy_weight,
                "perturbed_cone": settings.perturbed_cone_weight,
            }
        return weights

    def terms(self, batch: Outputs, lift: Lift) -> Outputs:
        image = batch["image"]
        curvature = lift.curvature
        terms: Outputs = {}
        for role in ("long", "short", "perturbed"):
            if role in batch:
                terms[role] = info_nce(image, batch[role], curvature, self.temperature(lift), matches(batch, role))
        terms["distill"] = hyfl.distillation(
            batch["short"],
            image,
            batch["teacher_short"],
            batch["teacher_image"],
            curvature,
            self.temperature(lift, self.settings.distill_temperature),
            self.settings.distill_temperature,
        )
        if "text_penalty" in batch:
            terms["entailment"] = batch["text_penalty"].mean() + batch["image_penalty"].mean()
        if curvature is not None:
            terms["entropy"] = hyfl.radius_entropy(batch["long"])
        if curvature is not None and self.settings.perturbed_cone_weight:
            children = torch.stack([batch["long"], image])
            penalties = cone_penalty(batch["perturbed"], children, curvature, self.settings.cone_constant)
            terms["perturbed_cone"] = penalties.sum(0).mean()
        return terms

    def diagnostics(self, batch: Outputs, lift: Lift) -> Outputs:
        diagnostics = super().diagnostics(batch, lift)
        if "text_saturated" in batch:
            diagnostics["saturated_cones"] = (batch["text_saturated"] + batch["image_saturated"]).mean() / 2
            for modality in ("text", "image"):
                diagnostics[f"penalised_{modality}s"] = (batch[f"{modality}_penalty"] > 0).float().mean()
        return diagnostics
