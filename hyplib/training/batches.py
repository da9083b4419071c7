"""The stream of micro-batches. Its order, captions and position follow from the seed and the step alone."""

import hashlib
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from hyplib.errors import HyplibError
from hyplib.models.devices import send
from hyplib.models.inputs import ImageInput, TextInput
from hyplib.models.model import Model
from hyplib.text.captions import normalised
from hyplib.training.recipes import Contrastive

MOST_SKIPS_IN_A_ROW = 100
MOST_PARCELS = 128  # that one process holds in shared memory: the usual limit on file descriptors is 1,024
BLANK = Image.new("RGB", (8, 8))  # stands in for the photo of a chain that has none; its group_id is negative


@dataclass
class MicroBatch:
    images: list[ImageInput]
    texts: dict[str, list[TextInput]]
    teacher_texts: dict[str, list[TextInput]]
    constants: dict[str, Tensor]  # per-row values that do not depend on the student
    skipped: list[str] = field(default_factory=list)


@dataclass
class Parcel:
    """A micro-batch on its way from a worker. Each tensor takes a file descriptor there, so it holds only one."""

    part: MicroBatch  # without pixels and constants
    pixels: Tensor
    decoded: list[int]  # the images that `pixels` belong to
    constants: dict[str, Any]

    @staticmethod
    def of(part: MicroBatch) -> "Parcel":
        decoded = {i: image.pixels for i, image in enumerate(part.images) if image.pixels is not None}
        bare = replace(part, images=[replace(image, pixels=None) for image in part.images], constants={})
        # In a worker, collating stacks straight into shared memory.
        pixels = default_collate(list(decoded.values())) if decoded else torch.empty(0)
        return Parcel(bare, pixels, list(decoded), {name: value.numpy() for name, value in part.constants.items()})

    def pin_memory(self) -> "Parcel":  # the data loader calls this, in a thread of its own
        return replace(self, pixels=self.pixels.pin_memory())

    def unpack(self, device: torch.device, copy: bool = False) -> MicroBatch:
        for i, pixels in zip(self.decoded, send(self.pixels.clone() if copy else self.pixels, device), strict=True):
            self.part.images[i].pixels = pixels
        return replace(self.part, constants={name: torch.from_numpy(x) for name, x in self.constants.items()})


def stable_id(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:7])


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, rows: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(rows)


class Batches(Dataset):
    """Item i is this process's micro-batch `i % per_step` of step `i // per_step`. It holds no model."""

    def __init__(
        self,
        recipe: Contrastive,
        model: Model,
        teacher: Model,
        seed: int,
        skip_unreadable: bool,
        rank: int = 0,
        processes: int = 1,
    ) -> None:
        settings, rows = recipe.settings, len(recipe.records)
        self.recipe, self.seed, self.skip_unreadable = recipe, seed, skip_unreadable
        self.batch_size = settings.batch_size if settings.batch_size <= rows else rows - rows % processes
        if self.batch_size % processes or not self.batch_size:
            raise HyplibError(
                f"A batch of {self.batch_size} cannot be shared by {processes} processes. Use a multiple."
            )
        share = self.batch_size // processes
        self.spots = np.array_split(
            np.arange(share) + rank * share, math.ceil(share / (settings.micro_batch_size or share))
        )
        self.per_step, self.steps_per_epoch = len(self.spots), math.ceil(rows / self.batch_size)
        self.steps: int = settings.epochs * self.steps_per_epoch if settings.steps is None else settings.steps
        self.read_text, self.read_teacher_text, self.read_image = model.text.read, teacher.text.read, model.image.read
        self.cache, self.cached_as = model.image.cache, ""

    def __len__(self) -> int:
        return self.steps * self.per_step

    def rows(self, index: int) -> list[int]:
        step, part = divmod(index, self.per_step)
        epoch, position = divmod(step, self.steps_per_epoch)
        order = _order(self.seed, epoch, len(self.recipe.records))
        return order.take(position * self.batch_size + self.spots[part], mode="wrap").tolist()  # fills the last batch

    def __getitem__(self, index: int) -> MicroBatch | HyplibError:
        epoch = index // self.per_step // self.steps_per_epoch
        try:
            return self.load(self.rows(index), epoch % (self.recipe.settings.variants or epoch + 1))
        except HyplibError as error:
            return error  # raised in a worker, it would reach the user wrapped in a traceback

    def _readable(self, row: int, skipped: list[str]) -> tuple[int, ImageInput]:
        """The row and its image or, if the user allows skipping, the next row whose image can be read."""
        records = self.recipe.records
        for candidate in ((row + offset) % len(records) for offset in range(MOST_SKIPS_IN_A_ROW)):
            try:
                image = ImageInput.of(records[candidate].image or BLANK)
                if not (self.cached_as and self.cache.holds([self.cached_as + image.key])[0]):
                    image.pixels = self.read_image(image.source)
                return candidate, image
            except HyplibError as error:
                if not self.skip_unreadable:
                    raise HyplibError(f"{error} To leave it out, set data.skip_unreadable to true.") from error
                skipped.append(records[candidate].image)
        raise HyplibError(
            f"{MOST_SKIPS_IN_A_ROW} images in a row cannot be read, from {skipped[0]} on. Check the paths."
        )

    def captions(self, rows: list[int], variant: int) -> dict[str, list[str]]:
        # Captions do not depend on the seed, so that runs which differ only in it share their cached features.
        written = [self.recipe.texts(self.recipe.records[i], variant, random.Random(f"{i} {variant}")) for i in rows]
        return {role: [one[role] for one in written] for role in written[0]}

    def load(self, rows: list[int], variant: int) -> MicroBatch:
        skipped: list[str] = []
        found = [self._readable(row, skipped) for row in rows]
        records = [self.recipe.records[row] for row, _ in found]
        texts = self.captions([row for row, _ in found], variant)
        ids = {f"{role}_id": [stable_id(normalised(text)) for text in column] for role, column in texts.items()}
        ids["group_id"] = [
            stable_id(r.group or image.key) if r.image else ~row for r, (row, image) in zip(records, found, strict=True)
        ]
        return MicroBatch(
            [image for _, image in found],
            {role: self.read_text(column) for role, column in texts.items() if role not in self.recipe.teacher_only},
            {
                role: self.read_teacher_text(column)
                for role, column in texts.items()
                if role in self.recipe.teacher_roles
            },
            {name: torch.tensor(values) for name, values in ids.items()},
            skipped,
        )

    def delivered(self, start: int, workers: int, device: torch.device) -> Iterator[MicroBatch]:
        """The micro-batches from step `start` on, with their pixels on `device`."""
        # A step takes all its micro-batches at once, so the workers stay a whole step ahead.
        ahead = min(MOST_PARCELS, math.ceil(self.per_step / workers) + 1) if workers else None
        pinned, order = device.type == "cuda", range(start * self.per_step, len(self))
        options: dict[str, Any] = {"num_workers": workers, "prefetch_factor": ahead, "pin_memory": pinned}
        for parcel in DataLoader(self, batch_size=None, sampler=order, collate_fn=_packed, **options):
            if isinstance(parcel, HyplibError):
                raise parcel
            yield parcel.unpack(device, copy=not pinned and self.per_step > MOST_PARCELS)


def _packed(part: Any) -> Parcel | HyplibError:
    try:
        return part if isinstance(part, HyplibError) else Parcel.of(part)
    except RuntimeError as error:
        fix = "Give /dev/shm more room (Docker: --shm-size=8g), or set trainer.workers to 0."
        return HyplibError(f"A data worker cannot hand over its images: {error}. {fix}")
