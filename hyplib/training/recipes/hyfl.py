"""HyFL-CLIP: contrast on long and short captions, with distillation, entailment and entropy."""

import random

from hyplib.config import HyFLSettings
from hyplib.data.records import Record
from hyplib.losses import hyfl
from hyplib.losses.contrastive import info_nce
from hyplib.models.encoder import DualEncoder
from hyplib.models.inputs import ImageInput, TextInput
from hyplib.models.lift import Lift
from hyplib.text.captions import PERTURBATIONS, sentences
from hyplib.training.recipes.contrastive import Contrastive, Outputs, matches


class HyFL(Contrastive):
    Settings = HyFLSettings
    needs = "a long_caption"
    source = "long_train"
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

    def outputs(self, model: DualEncoder, images: list[ImageInput], texts: dict[str, list[TextInput]]) -> Outputs:
        s, lift = self.settings, model.lift
        tokens = "entailment" in self.weights() and s.entailment_weight > 0
        # Each role runs alone: a short caption should not attend over a long one's padding.
        found = {role: model.cached_text(items, tokens and role == "long") for role, items in texts.items()}
        found["image"] = model.cached_image(images, tokens)
        outputs = {role: lift(x.pooled, "image" if role == "image" else "text") for role, x in found.items()}
        if tokens:
            assert lift.curvature is not None
            for own, other, modality in (("long", "image", "text"), ("image", "long", "image")):
                each, mask = found[own].tokens, found[own].mask
                assert each is not None and mask is not None
                shape = s.entailment_temperature, s.cone_constant, s.aperture_scale
                cone = hyfl.entailment(lift(each, modality), mask, outputs[own], outputs[other], lift.curvature, *shape)
                # With every row inside its cone the tokens need no backward pass. Asking would make a GPU wait.
                penalty = cone.penalty if cone.penalty.is_cuda or cone.penalty.any() else 0 * outputs[own][:, 0]
                outputs |= {f"{modality}_penalty": penalty, f"{modality}_saturated": cone.saturated.float()}
        return outputs

    def weights(self) -> dict[str, float]:
        s = self.settings
        weights = {"long": s.long_weight, "short": s.short_weight, "distill": s.distill_weight, "perturbed": 1.0}
        if s.geometry == "hyperbolic":  # these two have no Euclidean form
            weights |= {"entailment": s.entailment_weight, "entropy": s.entropy_weight}
        return weights

    def terms(self, batch: Outputs, lift: Lift) -> Outputs:
        image, curvature, teacher_temperature = batch["image"], lift.curvature, self.settings.distill_temperature
        terms: Outputs = {}
        for role in ("long", "short", "perturbed"):
            if role in batch:
                terms[role] = info_nce(image, batch[role], curvature, self.temperature(lift), matches(batch, role))
        terms["distill"] = hyfl.distillation(
            batch["short"], image, batch["teacher_short"], batch["teacher_image"],
            curvature, self.temperature(lift, teacher_temperature), teacher_temperature,
        )  # fmt: skip
        if "text_penalty" in batch:
            terms["entailment"] = batch["text_penalty"].mean() + batch["image_penalty"].mean()
        if curvature is not None:
            terms["entropy"] = hyfl.radius_entropy(batch["long"])
        return terms

    def diagnostics(self, batch: Outputs, lift: Lift) -> Outputs:
        found = super().diagnostics(batch, lift)
        if "text_saturated" in batch:
            found["saturated_cones"] = (batch["text_saturated"] + batch["image_saturated"]).mean() / 2
        return found
