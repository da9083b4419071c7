"""The plain recipe, from which all others inherit.

A recipe picks each row's captions, turns a micro-batch into per-row outputs, and a whole batch into loss terms.
Nothing in `outputs` may look at another row, so that the loop can cut a batch up and still get its exact gradient.
"""

import random
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, ClassVar

from torch import Tensor

from hyplib.config import RecipeSettings
from hyplib.data.records import Record
from hyplib.losses.contrastive import info_nce
from hyplib.models.inputs import ImageInput, TextInput
from hyplib.models.lift import Lift
from hyplib.models.model import Model
from hyplib.training.own import load_own_lift

Outputs = dict[str, Tensor]


def matches(batch: Outputs, role: str) -> Tensor:
    """Which rows are not negatives of each other: those of one group, and those whose `role` captions are equal."""
    group, caption = batch["group_id"], batch[f"{role}_id"]
    return (group[:, None] == group) | (caption[:, None] == caption)


@lru_cache(maxsize=1)
def _number(tensor: Tensor, version: int) -> float:
    """Read once, since reading waits for the device."""
    return tensor.item()


class Contrastive:
    """Plain InfoNCE on images and their captions."""

    Settings: ClassVar[type[RecipeSettings]] = RecipeSettings
    revision = 1  # raised by hand when a change alters what is learned, so that stored models train again
    needs = "a caption"  # `usable`, in words
    source = "train"  # the entry of `data` that it reads, if that is set
    validation_task = "retrieval"
    main_role = "caption"
    lone_chains = False  # whether it also takes chains that have no photo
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

    def new_lift(self, width: int) -> Lift:
        s = self.settings
        own = load_own_lift(s.lift)
        return Lift("own" if own else s.lift, width, s.radius, s.curvature, s.dimension, own)

    def outputs(self, model: Model, images: list[ImageInput], texts: dict[str, list[TextInput]]) -> Outputs:
        together = model.lift(model.text([item for items in texts.values() for item in items]).pooled, "text")
        by_role = dict(zip(texts, together.split(len(images)), strict=True))
        return {"image": model.lift(model.image(images).pooled, "image"), **by_role}

    def weights(self) -> dict[str, float]:
        return {"contrastive": 1.0}

    def temperature(self, lift: Lift, base: float | None = None) -> float:
        """A Euclidean control's is divided by the slope of distance on cosine, so that only the geometry differs."""
        return (base or self.settings.temperature) / _number(lift.slope, lift.slope._version)

    def terms(self, batch: Outputs, lift: Lift) -> Outputs:
        arguments = lift.curvature, self.temperature(lift), matches(batch, "caption")
        return {"contrastive": info_nce(batch["image"], batch["caption"], *arguments)}


RECIPE = Contrastive
