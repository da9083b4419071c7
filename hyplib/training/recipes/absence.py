"""HANCLIP, plus statements that truly deny something, plus distillation against forgetting."""

import random
from functools import cached_property

import torch

from hyplib.config import AbsenceSettings
from hyplib.data import denials
from hyplib.data.records import Record
from hyplib.errors import HyplibError
from hyplib.losses import absence as absence_losses
from hyplib.models.lift import Lift
from hyplib.text import absence
from hyplib.text.captions import with_article
from hyplib.training.recipes.contrastive import Outputs
from hyplib.training.recipes.hanclip import HANCLIP


class Absence(HANCLIP):
    Settings = AbsenceSettings
    needs = "a caption that names a thing (or objects, if any image has them), and a thing that it lacks"
    teacher_only = ("present_thing", "absent_thing")
    teacher_roles = ("positive", "rehearsed", *teacher_only)
    OPTIONS = ("true", "false_affirmed", "false_denied", "false_both")

    @staticmethod
    def usable(records: list[Record]) -> list[Record]:
        # Labels and captions' nouns must not mix, or "man" would count as absent from an image labelled "person".
        labelled = [record for record in records if record.captions and record.objects]
        rows = labelled or [record for record in records if record.captions and denials.things(record)]
        nouns = denials.all_things(rows)
        return [record for record in rows if record.absent_objects or any(denials.lacking(record, nouns))]

    @cached_property
    def _nouns(self) -> list[str]:
        return denials.all_things(self.records)

    def texts(self, record: Record, variant: int, rng: random.Random) -> dict[str, str]:
        texts = super().texts(record, variant, rng)
        absent, present = denials.absent_thing(record, self.records, rng), rng.choice(denials.things(record))
        if not (absent := absent or next(denials.lacking(record, self._nouns), None)):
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
        if lift.dimension:
            raise HyplibError("absence compares embeddings with its teacher's features, so it can have no dimension.")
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
