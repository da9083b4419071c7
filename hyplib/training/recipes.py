"""A recipe picks each row's captions, turns a micro-batch into per-row outputs, and a whole batch into loss terms.

Nothing in `outputs` may look at another row, so that the loop can cut a batch up and still get its exact gradient.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from hyplib.data import absence, negation
from hyplib.data.captions import PERTURBATIONS, sentences, with_article
from hyplib.data.records import Record
from hyplib.errors import HyplibError
from hyplib.losses import absence as absence_losses
from hyplib.losses import hanclip, hyfl
from hyplib.losses.contrastive import info_nce
from hyplib.models.inputs import ImageInput, TextInput
from hyplib.models.lift import Lift
from hyplib.models.model import Model

Outputs = dict[str, Tensor]


def matches(batch: Outputs, role: str) -> Tensor:
    """Which rows are not negatives of each other: those of one group, and those whose `role` captions are equal."""
    group, caption = batch["group_id"], batch[f"{role}_id"]
    return (group[:, None] == group) | (caption[:, None] == caption)


class Contrastive:
    """Plain InfoNCE on images and their captions."""

    needs = "a caption"
    validation_task = "retrieval"
    main_role = "caption"
    teacher_roles: ClassVar[tuple[str, ...]] = ()  # "image", and the captions that the frozen teacher encodes
    teacher_only: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: Any, records: Sequence[Record]) -> None:
        self.settings, self.records = settings, records
        self.earlier: Sequence[Record] = ()  # what the model was trained on before, if it continues another recipe

    @staticmethod
    def usable(records: list[Record]) -> list[Record]:
        return [record for record in records if record.captions or record.long_captions]

    def texts(self, record: Record, variant: int, rng: random.Random) -> dict[str, str]:
        captions = record.captions or record.long_captions
        return {"caption": captions[variant % len(captions)]}

    def outputs(self, model: Model, images: list[ImageInput], texts: dict[str, list[TextInput]]) -> Outputs:
        together = model.lift(model.text([item for items in texts.values() for item in items]).pooled, "text")
        by_role = dict(zip(texts, together.split(len(images)), strict=True))
        return {"image": model.lift(model.image(images).pooled, "image"), **by_role}

    def weights(self) -> dict[str, float]:
        return {"contrastive": 1.0}

    def temperature(self, lift: Lift, base: float | None = None) -> float:
        """A Euclidean control's is divided by the slope of distance on cosine, so that only the geometry differs."""
        return (base or self.settings.temperature) / lift.slope.item()

    def terms(self, batch: Outputs, lift: Lift) -> Outputs:
        arguments = lift.curvature, self.temperature(lift), matches(batch, "caption")
        return {"contrastive": info_nce(batch["image"], batch["caption"], *arguments)}


class HyFL(Contrastive):
    needs = "a long caption"
    validation_task = "long-retrieval"
    main_role = "long"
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

    def outputs(self, model: Model, images: list[ImageInput], texts: dict[str, list[TextInput]]) -> Outputs:
        s, lift = self.settings, model.lift
        tokens = "entailment" in self.weights() and s.entailment_weight > 0
        # Each role runs alone: a short caption should not attend over a long one's padding.
        found = {role: model.text(items, tokens and role == "long") for role, items in texts.items()}
        found["image"] = model.image(images, tokens)
        outputs = {role: lift(x.pooled, "image" if role == "image" else "text") for role, x in found.items()}
        if tokens:
            assert lift.curvature is not None
            for own, other, modality in (("long", "image", "text"), ("image", "long", "image")):
                cone = hyfl.entailment(
                    lift(found[own].tokens, modality), found[own].mask, outputs[own], outputs[other],
                    lift.curvature, s.entailment_temperature, s.cone_constant, s.aperture_scale,
                )  # fmt: skip
                outputs |= {f"{modality}_penalty": cone.penalty, f"{modality}_saturated": cone.saturated.float()}
        return outputs

    def weights(self) -> dict[str, float]:
        s = self.settings
        weights = {"long": s.long_weight, "short": s.short_weight, "distill": s.distill_weight, "perturbed": 1.0}
        if s.geometry == "hyperbolic":  # these two have no Euclidean form
            weights |= {"entailment": s.entailment_weight, "entropy": s.entropy_weight}
        return weights

    def terms(self, batch: Outputs, lift: Lift) -> Outputs:
        image, curvature, teacher_temperature = batch["image"], lift.curvature, self.settings.distill_temperature
        terms: Outputs = {
            role: info_nce(image, batch[role], curvature, self.temperature(lift), matches(batch, role))
            for role in ("long", "short", "perturbed")
            if role in batch
        }
        terms["distill"] = hyfl.distillation(
            batch["short"], image, batch["teacher_short"], batch["teacher_image"],
            curvature, self.temperature(lift, teacher_temperature), teacher_temperature,
        )  # fmt: skip
        if "text_penalty" in batch:
            terms["entailment"] = batch["text_penalty"].mean() + batch["image_penalty"].mean()
        if curvature is not None:
            terms["entropy"] = hyfl.radius_entropy(batch["long"])
        return terms


class HANCLIP(Contrastive):
    needs = "a caption, and a negative_caption or objects"
    validation_task = "negation-pairs"
    main_role = "positive"

    @staticmethod
    def usable(records: list[Record]) -> list[Record]:
        return list(filter(negation.can_negate, records))

    def __init__(self, settings: Any, records: Sequence[Record]) -> None:
        super().__init__(settings, records)
        self.templates = negation.read_templates(Path(settings.templates)) if settings.templates else negation.TEMPLATES

    def texts(self, record: Record, variant: int, rng: random.Random) -> dict[str, str]:
        caption = record.captions[variant % len(record.captions)]
        wrapped = negation.negated_positive(caption, rng, self.templates)
        return {"positive": caption, "wrapped": wrapped, "negative": negation.negative(record, caption, rng)}

    def weights(self) -> dict[str, float]:
        names = ("text_to_image", "image_to_text", "text_to_text")
        return {name: getattr(self.settings, f"{name}_weight") for name in names} | {"angular": self.settings.alpha}

    def terms(self, batch: Outputs, lift: Lift) -> Outputs:
        triplet = batch["positive"], batch["wrapped"], batch["negative"]
        arguments = lift.curvature, self.temperature(lift), matches(batch, "positive")
        return hanclip.contrastive_terms(batch["image"], *triplet, *arguments) | {"angular": hanclip.angular(*triplet)}


class Absence(HANCLIP):
    """HANCLIP, plus statements that truly deny something, plus distillation against forgetting."""

    needs = "a caption, and objects if other images have them"
    teacher_only = ("present_thing", "absent_thing")
    teacher_roles = ("positive", "rehearsed", *teacher_only)
    OPTIONS = ("true", "false_affirmed", "false_denied", "false_both")

    @staticmethod
    def usable(records: list[Record]) -> list[Record]:
        # Labels and captions' nouns must not mix, or "man" would count as absent from an image labelled "person".
        labelled = [record for record in records if record.captions and record.objects]
        return labelled or [record for record in records if record.captions and absence.things(record)]

    def texts(self, record: Record, variant: int, rng: random.Random) -> dict[str, str]:
        things = absence.things(record)
        texts = super().texts(replace(record, objects=things), variant, rng)
        absent, present = absence.absent_thing(record, self.records, rng), rng.choice(things)
        if absent is None:
            raise HyplibError(f"Nothing is known to be absent from {record.image}. Give it absent_objects.")
        texts |= dict(zip(self.OPTIONS, absence.choices(present, absent, rng), strict=True))
        texts["denial"] = absence.with_denial(texts["positive"], absent, rng)
        if self.earlier:  # short captions alone would not hold what was learned about long ones
            record = rng.choice(self.earlier)
            texts["rehearsed"] = rng.choice(record.long_captions or record.captions)
        return texts | {
            f"{role}_thing": f"a photo of {with_article(noun)}"
            for role, noun in (("present", present), ("absent", absent))
        }

    def weights(self) -> dict[str, float]:
        return super().weights() | {
            name: getattr(self.settings, f"{name}_weight") for name in ("choice", "meaning", "distill", "score")
        }

    def terms(self, batch: Outputs, lift: Lift) -> Outputs:
        options = torch.stack([batch[role] for role in self.OPTIONS], dim=1)
        things = batch["teacher_present_thing"], batch["teacher_absent_thing"]
        held = [role for role in ("positive", "rehearsed") if role in batch]
        return super().terms(batch, lift) | {
            "choice": absence_losses.choice(
                batch["image"], options, lift.curvature, self.temperature(lift, self.settings.choice_temperature)
            ),
            "score": absence_losses.score_drift(batch["positive"], batch["teacher_positive"], batch["image"]),
            "meaning": absence_losses.meaning(options[:, 1:], batch["denial"], batch["teacher_positive"], *things),
            "distill": torch.stack(
                [absence_losses.drift(batch[role], batch[f"teacher_{role}"]) for role in held]
            ).sum(),
        }


RECIPES: dict[str, type[Contrastive]] = {
    "contrastive": Contrastive,
    "hyfl": HyFL,
    "hanclip": HANCLIP,
    "absence": Absence,
}
