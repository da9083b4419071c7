"""HANCLIP: a true caption P, the same wrapped in negation words (P'), and a false one (N)."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hyplib.config import HANCLIPSettings
from hyplib.data.denials import negative_caption
from hyplib.data.records import Record
from hyplib.geometry.scores import slope_on_cosine
from hyplib.losses import hanclip
from hyplib.models.lift import Lift
from hyplib.text import negation
from hyplib.training.recipes.contrastive import Contrastive, Outputs, matches


class HANCLIP(Contrastive):
    Settings = HANCLIPSettings
    needs = "a short caption"
    validation_task = "negation-pairs"
    main_role = "positive"

    @staticmethod
    def usable(records: list[Record]) -> list[Record]:
        return [record for record in records if record.captions]

    def __init__(self, settings: Any, records: Sequence[Record], **options: Any) -> None:
        super().__init__(settings, records, **options)
        self.templates = negation.read_templates(Path(settings.templates)) if settings.templates else negation.TEMPLATES
        self.text_slope = 1.0  # what a Euclidean control divides the temperature between two texts by

    def texts(self, record: Record, variant: int, rng: random.Random) -> dict[str, str]:
        caption = record.captions[variant % len(record.captions)]
        wrapped = negation.negated_positive(caption, rng, self.templates)
        negative = negative_caption(record, caption, rng)
        if not self.settings.negative_commas:
            negative = negative.replace(",", "")
        return {"positive": caption, "wrapped": wrapped, "negative": negative}

    def weights(self) -> dict[str, float]:
        names = ("text_to_image", "image_to_text", "text_to_text")
        return {name: getattr(self.settings, f"{name}_weight") for name in names} | {"angular": self.settings.alpha}

    def match_temperatures(self, embed: Callable[[str], Tensor], curvature: Tensor) -> None:
        # P' chooses between its own P and N. They lie close to it, where distance is far steeper than at an image.
        wrapped = embed("wrapped")
        slopes = [slope_on_cosine(wrapped, embed(role), curvature).diagonal() for role in ("positive", "negative")]
        self.text_slope = torch.cat(slopes).median().item()

    def terms(self, batch: Outputs, lift: Lift) -> Outputs:
        triplet = batch["positive"], batch["wrapped"], batch["negative"]
        terms = hanclip.contrastive_terms(
            batch["image"],
            *triplet,
            lift.curvature,
            temperature=self.temperature(lift),
            matches=matches(batch, "positive"),
            text_temperature=self.base_temperature / self.text_slope,
        )
        return terms | {"angular": hanclip.angular(*triplet)}
