"""The plain recipe, from which all others inherit.

A recipe picks each row's captions, turns a micro-batch into per-row outputs, and a whole batch into loss terms.
A row's captions are named by their *role*, such as "long" and "short".
Nothing in `outputs` may look at another row, so that the loop can cut a batch up and still get its exact gradient.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hyplib.config import RecipeSettings, is_custom
from hyplib.data.records import Record
from hyplib.errors import HyplibError
from hyplib.losses.contrastive import info_nce
from hyplib.models.encoder import DualEncoder
from hyplib.models.inputs import ImageInput, TextInput
from hyplib.models.lift import Lift
from hyplib.training.custom import load_custom_lift, load_custom_loss

Outputs = dict[str, Tensor]
MIN_TEMPERATURE = 0.01  # of a learned one, as in CLIP


def matches(batch: Outputs, role: str) -> Tensor:
    """The (n, n) mask of positives: rows of one group, and rows whose `role` captions are equal."""
    group = batch["group_id"]
    caption = batch[f"{role}_id"]
    return (group[:, None] == group) | (caption[:, None] == caption)


@lru_cache(maxsize=1)
def _cached_item(tensor: Tensor, version: int) -> float:
    """`tensor.item()`, remembered until the tensor changes, since reading it waits for the GPU."""
    return tensor.item()


class Contrastive:
    """Plain InfoNCE on images and their captions."""

    Settings: ClassVar[type[RecipeSettings]] = RecipeSettings
    needs = "a caption"  # what `usable` asks of a record, in words
    source = "train"  # the entry of the `data` parameters that it reads, if that is set
    validation_task = "retrieval"
    main_role = "caption"  # the role that custom losses see as "text"
    long_roles: ClassVar[tuple[str, ...]] = ()  # each is encoded alone, so that short texts are not padded to it
    teacher_roles: ClassVar[tuple[str, ...]] = ()  # what the frozen teacher encodes: roles, and "image"
    lone_chains = False  # whether it also takes chains that have no image
    uses_images = True  # if not, no image is decoded

    def __init__(
        self,
        settings: Any,
        records: Sequence[Record],
        *,
        name: str | None = None,
        skip_unreadable: bool = False,
        missing_images: Sequence[str] = (),
        parent_records: Sequence[Record] = (),
        twin: DualEncoder | None = None,
    ) -> None:
        """A subclass that has a constructor passes the keywords on.

        skip_unreadable: whether the next row replaces one whose image cannot be decoded.
        missing_images: the images whose rows were dropped beforehand, for the model's history.
        parent_records: the training rows of the model that this one continues.
        twin: for a Euclidean control that continues a control, the hyperbolic model that sets its temperature.
        """
        self.settings = settings
        self.records = records  # the rows that batches are drawn from
        self.all_records = records  # what the model counts as having trained on, even if a subclass narrows `records`
        self.name = name or type(self).__name__.lower()
        self.skip_unreadable = skip_unreadable
        self.missing_images = missing_images
        self.parent_records = parent_records
        self.twin = twin
        if settings.learn_temperature:
            self.log_temperature = nn.Parameter(torch.tensor(math.log(settings.temperature)))

    @property
    def learned(self) -> nn.Module:
        """The recipe's attributes that are parameters or modules, which train with the model but are no part of it."""
        holder = nn.Module()
        for name, value in vars(self).items():
            if isinstance(value, nn.Parameter | nn.Module) and not isinstance(value, DualEncoder):
                setattr(holder, name, value)
        return holder

    @staticmethod
    def usable(records: list[Record]) -> list[Record]:
        return [record for record in records if record.captions or record.long_captions]

    def prepare(self, teacher: DualEncoder) -> None:
        """Compute whatever is needed once, before the first step."""

    def texts(self, record: Record, variant: int, rng: random.Random) -> dict[str, str]:
        """A row's captions by role. `variant` counts how often the row has been drawn before."""
        captions = record.captions or record.long_captions
        return {"caption": captions[variant % len(captions)]}

    def bank_texts(self, record: Record) -> Sequence[str]:
        """The texts of a row that stand for future queries, in the bank of the lift `hubness`."""
        return [*record.captions, *record.long_captions]

    def constants(self, texts: dict[str, list[Any]]) -> Outputs:
        """Further tensors for the batch, each with one row for each row of `texts`."""
        return {}

    def new_lift(self, width: int) -> Lift:
        settings = self.settings
        custom = load_custom_lift(settings.lift) if is_custom(settings.lift) else None
        kind = "own" if custom else settings.lift
        return Lift(kind, width, settings.radius, settings.curvature, settings.dimension, custom)

    def embed_texts(self, model: DualEncoder, texts: dict[str, list[TextInput]]) -> Outputs:
        """Each role's (n, d) embeddings. All roles but the `long_roles` share one pass through the tower."""
        passes = defaultdict(list)
        for role in texts:
            passes[role if role in self.long_roles else None].append(role)
        embeddings: Outputs = {}
        for roles in passes.values():
            features = model.cached_text([item for role in roles for item in texts[role]]).pooled
            embeddings.update(zip(roles, model.lift(features, "text").chunk(len(roles)), strict=True))
        return embeddings

    def outputs(self, model: DualEncoder, images: list[ImageInput], texts: dict[str, list[TextInput]]) -> Outputs:
        text_embeddings = self.embed_texts(model, texts)
        return {"image": model.lift(model.cached_image(images).pooled, "image"), **text_embeddings}

    def weights(self) -> dict[str, float]:
        return {"contrastive": 1.0}

    @property
    def base_temperature(self) -> float | Tensor:
        return self.log_temperature.exp() if self.settings.learn_temperature else self.settings.temperature

    def temperature(self, lift: Lift, base: float | None = None) -> float | Tensor:
        """The softmax temperature.

        In a Euclidean control it is divided by the slope of distance on cosine. The control's logits are then as sharp
        as the hyperbolic model's, and only the geometry differs.
        """
        return (base or self.base_temperature) / _cached_item(lift.slope, lift.slope._version)

    def match_temperatures(self, embed: Callable[[str], Tensor], curvature: Tensor) -> None:
        """Before a Euclidean control trains, measure any slopes other than that between images and texts.

        `embed(role)` gives the first rows' captions as the hyperbolic model embeds them.
        """

    def terms(self, batch: Outputs, lift: Lift) -> Outputs:
        positives = matches(batch, "caption")
        loss = info_nce(batch["image"], batch["caption"], lift.curvature, self.temperature(lift), positives)
        return {"contrastive": loss}

    @torch.no_grad()
    def after_step(self, lift: Lift) -> None:
        """Bring what is learned back within its bounds."""
        lift.clamp_()
        if self.settings.learn_temperature:
            self.log_temperature.clamp_(min=math.log(min(MIN_TEMPERATURE, self.settings.temperature)))

    def diagnostics(self, batch: Outputs, lift: Lift) -> Outputs:
        """Numbers to log beside the terms."""
        learned = {"temperature": self.log_temperature.exp()} if self.settings.learn_temperature else {}
        if lift.curvature is None:
            return learned
        return learned | {
            "curvature": lift.curvature,
            "image_radius": batch["image"].norm(dim=-1).mean(),
            "text_radius": batch[self.main_role].norm(dim=-1).mean(),
        }

    @cached_property
    def custom_losses(self) -> dict[str, tuple[Callable[..., Tensor], float]]:
        """The user's extra loss functions, each with its weight."""
        if taken := self.settings.losses.keys() & {*self.weights(), "loss", "step", "lr", "curvature"}:
            raise HyplibError(f"The name {taken.pop()!r} is taken. Give your loss another.")
        return {name: (load_custom_loss(name, loss), loss.weight) for name, loss in self.settings.losses.items()}
