"""The plain recipe, from which all others inherit.

A recipe picks each row's captions, turns a micro-batch into per-row outputs, and a whole batch into loss terms.
Nothing in `outputs` may look at another row, so that the loop can cut a batch up and still get its exact gradient.
"""

import random
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, ClassVar

from torch import Tensor

from hyplib.config import RecipeSettings, is_custom
from hyplib.data.records import Record
from hyplib.errors import HyplibError
from hyplib.losses.contrastive import info_nce
from hyplib.models.encoder import DualEncoder
from hyplib.models.inputs import ImageInput, TextInput
from hyplib.models.lift import Lift
from hyplib.training.custom import load_custom_lift, load_custom_loss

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
    needs = "a caption"  # `usable`, in words
    source = "train"  # the entry of `data` that it reads, if that is set
    validation_task = "retrieval"
    main_role = "caption"
    lone_chains = False  # whether it also takes chains that have no photo
    teacher_roles: ClassVar[tuple[str, ...]] = ()  # "image", and the captions that the frozen teacher encodes

    def __init__(self, settings: Any, records: Sequence[Record]) -> None:
        self.settings, self.records = settings, records
        self.given = records  # the model remembers these, even if a recipe then does without their photos
        self.name = type(self).__name__.lower()
        self.skip_unreadable = False  # whether a photo that cannot be decoded gives its place to the next row
        self.missing: Sequence[str] = ()  # the photos whose rows were dropped beforehand
        # Where the model continues another recipe's: that one's rows and, for a Euclidean control, its hyperbolic twin.
        self.earlier: Sequence[Record] = ()
        self.twin: DualEncoder | None = None

    @staticmethod
    def usable(records: list[Record]) -> list[Record]:
        return [record for record in records if record.captions or record.long_captions]

    def prepare(self, teacher: DualEncoder) -> None:
        """Whatever is computed once, before the first step."""

    def texts(self, record: Record, variant: int, rng: random.Random) -> dict[str, str]:
        captions = record.captions or record.long_captions
        return {"caption": captions[variant % len(captions)]}

    def constants(self, texts: dict[str, list[Any]]) -> Outputs:
        """Further entries of the batch, a row for each row of `texts`."""
        return {}

    def new_lift(self, width: int) -> Lift:
        s = self.settings
        own = load_custom_lift(s.lift) if is_custom(s.lift) else None
        return Lift("own" if own else s.lift, width, s.radius, s.curvature, s.dimension, own)

    def outputs(self, model: DualEncoder, images: list[ImageInput], texts: dict[str, list[TextInput]]) -> Outputs:
        together = model.lift(model.cached_text(list(chain(*texts.values()))).pooled, "text")
        by_role = dict(zip(texts, together.split(len(images)), strict=True))
        return {"image": model.lift(model.cached_image(images).pooled, "image"), **by_role}

    def weights(self) -> dict[str, float]:
        return {"contrastive": 1.0}

    def temperature(self, lift: Lift, base: float | None = None) -> float:
        """A Euclidean control's is divided by the slope of distance on cosine, so that only the geometry differs."""
        return (base or self.settings.temperature) / _number(lift.slope, lift.slope._version)

    def terms(self, batch: Outputs, lift: Lift) -> Outputs:
        arguments = lift.curvature, self.temperature(lift), matches(batch, "caption")
        return {"contrastive": info_nce(batch["image"], batch["caption"], *arguments)}

    def diagnostics(self, batch: Outputs, lift: Lift) -> Outputs:
        """What is logged beside the terms."""
        if lift.curvature is None:
            return {}
        image_radius, text_radius = (batch[role].norm(dim=-1).mean() for role in ("image", self.main_role))
        return {"curvature": lift.curvature, "image_radius": image_radius, "text_radius": text_radius}

    @cached_property
    def custom_losses(self) -> dict[str, tuple[Callable[..., Tensor], float]]:
        """The user's further terms, each with its weight."""
        if taken := self.settings.losses.keys() & {*self.weights(), "loss", "step", "lr", "curvature"}:
            raise HyplibError(f"The name {taken.pop()!r} is taken. Give your loss another.")
        return {name: (load_custom_loss(name, loss), loss.weight) for name, loss in self.settings.losses.items()}
