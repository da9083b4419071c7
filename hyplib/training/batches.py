"""The stream of micro-batches. Its order, captions and position follow from the seed and the step alone."""

import hashlib
import math
import random
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from hyplib.errors import HyplibError
from hyplib.models.inputs import ImageInput, TextInput
from hyplib.models.model import Model
from hyplib.text.captions import normalised
from hyplib.training.recipes import Contrastive

MOST_SKIPS_IN_A_ROW = 100
BLANK = Image.new("RGB", (8, 8))  # stands in for the photo of a chain that has none; its group_id is negative


@dataclass
class MicroBatch:
    images: list[ImageInput]
    texts: dict[str, list[TextInput]]
    teacher_texts: dict[str, list[TextInput]]
    constants: dict[str, Tensor]  # per-row values that do not depend on the student
    skipped: list[str] = field(default_factory=list)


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

    def load(self, rows: list[int], variant: int) -> MicroBatch:
        skipped: list[str] = []
        found = [self._readable(row, skipped) for row in rows]
        records = [self.recipe.records[row] for row, _ in found]
        # Captions do not depend on the seed, so that runs which differ only in it share their cached features.
        written = [
            self.recipe.texts(self.recipe.records[row], variant, random.Random(f"{row} {variant}")) for row, _ in found
        ]
        texts = {role: [one[role] for one in written] for role in written[0]}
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
