"""The stream of micro-batches. Its order, captions and position follow from the seed and the step alone."""

import hashlib
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from typing import Any

import cloudpickle
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision.transforms.v2 import InterpolationMode, RandomResizedCrop

from hyplib.data.images import open_image
from hyplib.data.records import placeholder_keys
from hyplib.errors import HyplibError
from hyplib.memory import reuse_freed_memory
from hyplib.models.devices import forked_random, to_device
from hyplib.models.encoder import DualEncoder
from hyplib.models.inputs import ImageInput, TextInput
from hyplib.text.captions import normalised
from hyplib.training.recipes.contrastive import Contrastive

MAX_SKIPS_IN_A_ROW = 100
MAX_SHARED_BATCHES = 128  # each takes a file descriptor, and the usual limit on those is 1,024
SKIP_ADVICE = "To train without such photos, set data.skip_unreadable to true (in Python, skip_unreadable=True)."
BLANK = Image.new("RGB", (8, 8))  # stands in for the image of a row that has none; its group_id is negative
Sample = tuple[int, int]  # a row, and the variant of its captions


@dataclass
class MicroBatch:
    images: list[ImageInput]
    texts: dict[str, list[TextInput]]  # by their role in the recipe, such as "long" and "short"
    teacher_texts: dict[str, list[TextInput]]
    constants: dict[str, Tensor]  # ids that are equal for equal groups or captions, and the recipe's `constants`
    skipped: list[str] = field(default_factory=list)  # the images that could not be read


@dataclass
class PackedBatch:
    """A micro-batch on its way from a data worker. Each tensor takes a file descriptor, so this holds only one."""

    part: MicroBatch  # without pixels and constants
    pixels: Tensor
    decoded: list[int]  # the positions of the images that `pixels` holds; the others are in the feature cache
    constants: dict[str, np.ndarray]

    @staticmethod
    def of(part: MicroBatch) -> "PackedBatch":
        decoded = {i: image.pixels for i, image in enumerate(part.images) if image.pixels is not None}
        # In a worker, collating stacks straight into shared memory.
        pixels = default_collate(list(decoded.values())) if decoded else torch.empty(0)
        constants = {name: tensor.numpy() for name, tensor in part.constants.items()}
        images = [replace(image, pixels=None) for image in part.images]
        return PackedBatch(replace(part, images=images, constants={}), pixels, list(decoded), constants)

    def pin_memory(self) -> "PackedBatch":  # the data loader calls this, in a thread of its own
        return replace(self, pixels=self.pixels.pin_memory())

    def unpack(self, device: torch.device, copy: bool = False) -> MicroBatch:
        """With `copy`, the pixels leave shared memory, which frees their file descriptor."""
        pixels = to_device(self.pixels.clone() if copy else self.pixels, device)
        for position, image in zip(self.decoded, pixels, strict=True):
            self.part.images[position].pixels = image
        return replace(self.part, constants={name: torch.from_numpy(array) for name, array in self.constants.items()})


def stable_id(text: str) -> int:
    """A 56-bit hash that is the same in every process, unlike Python's `hash`."""
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:7])


def samples_per_row(recipe: Contrastive) -> list[int]:
    """How often an epoch takes each row: once for each of its captions, or just once if `variants` is set."""
    if recipe.settings.variants:
        return [1] * len(recipe.records)
    return [max(1, len(record.captions), len(record.long_captions)) for record in recipe.records]


def steps_per_epoch(recipe: Contrastive) -> int:
    return math.ceil(sum(samples_per_row(recipe)) / recipe.settings.batch_size)


def count_steps(recipe: Contrastive) -> int:
    return recipe.settings.total_steps(steps_per_epoch(recipe))


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, samples: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(samples)


class Batches(Dataset):
    """Item i is this process's micro-batch `i % per_step` of step `i // per_step`.

    Data workers get a copy of this, so it keeps the models' tokenizers and image readers but not their weights.
    """

    def __init__(
        self,
        recipe: Contrastive,
        model: DualEncoder,
        teacher: DualEncoder,
        seed: int,
        rank: int = 0,
        processes: int = 1,
    ) -> None:
        settings = recipe.settings
        self.recipe = recipe
        self.seed = seed
        self.placeholders = placeholder_keys(recipe.records)

        self.samples_per_row = np.array(samples_per_row(recipe))
        self.first_sample = self.samples_per_row.cumsum() - self.samples_per_row  # of each row
        self.samples = int(self.samples_per_row.sum())
        self.steps_per_epoch = steps_per_epoch(recipe)
        self.steps = count_steps(recipe)

        self.batch_size = settings.batch_size
        if self.batch_size > self.samples:
            self.batch_size = self.samples - self.samples % processes
        if self.batch_size % processes or not self.batch_size:
            raise HyplibError(
                f"A batch of {self.batch_size} cannot be shared by {processes} processes. Use a multiple."
            )
        per_process = self.batch_size // processes
        self.per_step = math.ceil(per_process / (settings.micro_batch_size or per_process))
        # Each micro-batch's positions within the whole batch.
        self.positions = np.array_split(np.arange(per_process) + rank * per_process, self.per_step)

        self.read_text = model.text.read
        self.read_teacher_text = teacher.text.read
        self.read_image = model.image.read
        self.cache = model.cache
        self.cache_key = ""  # an image that the feature cache holds under this is not decoded
        self.fast_resize = False
        recipe.prepare(teacher)

    def __getstate__(self) -> bytes:
        """For a spawned worker. Plain pickle cannot carry a recipe or a loss that was defined in a notebook."""
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def __len__(self) -> int:
        return self.steps * self.per_step

    def __getitem__(self, index: int) -> MicroBatch | HyplibError:
        try:
            return self.load(self.picks(index), draw=f"{self.seed} {index // self.per_step}")
        except HyplibError as error:
            return error  # raised in a worker, it would reach the user wrapped in a traceback

    def picks(self, index: int) -> list[Sample]:
        """The samples of one micro-batch."""
        step, part = divmod(index, self.per_step)
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        order = _shuffled(self.seed, epoch, self.samples)
        positions = step_in_epoch * self.batch_size + self.positions[part]
        samples = order.take(positions, mode="wrap")  # an epoch's last batch is filled from its start
        rows = self.first_sample.searchsorted(samples, "right") - 1
        # Each epoch draws new variants, until `variants` makes them repeat.
        draw = epoch % self.recipe.settings.variants if self.recipe.settings.variants else epoch
        variants = draw * self.samples_per_row[rows] + samples - self.first_sample[rows]
        return list(zip(rows.tolist(), variants.tolist(), strict=True))

    def captions(self, samples: list[Sample]) -> dict[str, list[str]]:
        # Captions do not depend on the seed, so that runs which differ only in it share their cached features.
        texts = [
            self.recipe.texts(self.recipe.records[row], variant, random.Random(f"{row} {variant}"))
            for row, variant in samples
        ]
        return {role: [by_role[role] for by_role in texts] for role in texts[0]}

    def load(self, samples: list[Sample], draw: str = "") -> MicroBatch:
        """Decode and tokenise these samples. `draw` seeds their random crops, and without it there are none."""
        skipped: list[str] = []
        crops = bool(draw) and self.recipe.settings.min_crop < 1
        crop_seeds = [f"{draw} {sample}" if crops else "" for sample in samples]
        found = [self._first_readable(row, skipped, seed) for (row, _), seed in zip(samples, crop_seeds, strict=True)]
        rows, images = zip(*found, strict=True)
        captions = self.captions([(row, variant) for row, (_, variant) in zip(rows, samples, strict=True)])

        ids = {f"{role}_id": list(map(self._caption_id, column, rows)) for role, column in captions.items()}
        ids["group_id"] = list(map(self._group_id, rows, images))
        for image, seed in zip(images, crop_seeds, strict=True):
            image.key += seed  # a crop's features are not the whole image's
        constants = {name: torch.tensor(values) for name, values in ids.items()} | self.recipe.constants(captions)

        texts = {role: self.read_text(column) for role, column in captions.items()}
        teacher_roles = [role for role in captions if role in self.recipe.teacher_roles]
        teacher_texts = {role: self.read_teacher_text(captions[role]) for role in teacher_roles}
        return MicroBatch(list(images), texts, teacher_texts, constants, skipped)

    def _image_path(self, row: int) -> str:
        return self.recipe.records[row].image if self.recipe.uses_images else ""

    def _first_readable(self, row: int, skipped: list[str], crop_seed: str) -> tuple[int, ImageInput]:
        """The row and its image or, if the user allows skipping, the next row whose image can be read."""
        for offset in range(MAX_SKIPS_IN_A_ROW):
            candidate = (row + offset) % len(self.recipe.records)
            try:
                image = ImageInput.of(self._image_path(candidate) or BLANK)
                if crop_seed:
                    image.pixels = self.read_image(self._cropped(open_image(image.source), crop_seed))
                elif not (self.cache_key and self.cache.contains([self.cache_key + image.key])[0]):
                    image.pixels = self.read_image(image.source, self.fast_resize)
                return candidate, image
            except HyplibError as error:
                if not self.recipe.skip_unreadable:
                    raise HyplibError(f"{error} {SKIP_ADVICE}") from error
                skipped.append(self._image_path(candidate))
        raise HyplibError(
            f"{MAX_SKIPS_IN_A_ROW} images in a row cannot be read, from {skipped[0]} on. Check the paths."
        )

    def _cropped(self, image: Image.Image, seed: str) -> Image.Image:
        """A random part of the image, of at least `min_crop` of its area, at the tower's size."""
        area = (self.recipe.settings.min_crop, 1)
        crop = RandomResizedCrop(self.read_image.size, area, interpolation=InterpolationMode.BICUBIC)
        with forked_random(stable_id(seed)):
            return crop(image)

    def _caption_id(self, caption: str, row: int) -> int:
        """Equal for equal captions, but a placeholder such as "N/A" matches no other row."""
        key = normalised(caption)
        return stable_id(f"{key} {row}" if key in self.placeholders else key)

    def _group_id(self, row: int, image: ImageInput) -> int:
        if not self._image_path(row):
            return -1 - row
        return stable_id(self.recipe.records[row].known_group or image.key)

    def stream(self, model: DualEncoder, start: int, workers: int, bf16: bool) -> Iterator[list[MicroBatch]]:
        """Each step's micro-batches, from step `start` on, with their pixels on the model's device."""
        with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
            self.cache_key = model.cached_image.skip_decoding_prefix()
        self.fast_resize = workers > 0 and not self.cache_key  # cached features must equal those of scoring
        reuse_freed_memory()
        parts = self._micro_batches(start, workers, model.device)
        while step := list(islice(parts, self.per_step)):
            yield step

    def _micro_batches(self, start: int, workers: int, device: torch.device) -> Iterator[MicroBatch]:
        pinned = device.type == "cuda"
        # A step takes all its micro-batches at once, so the workers stay a whole step ahead.
        prefetch = min(MAX_SHARED_BATCHES, math.ceil(self.per_step / workers) + 1) if workers else None
        loader: Any = DataLoader(
            self,
            batch_size=None,
            sampler=range(start * self.per_step, len(self)),
            collate_fn=_packed,
            num_workers=workers,
            prefetch_factor=prefetch,
            pin_memory=pinned,
        )
        for packed in loader:
            if isinstance(packed, HyplibError):
                raise packed
            yield packed.unpack(device, copy=not pinned and self.per_step > MAX_SHARED_BATCHES)


def _packed(part: Any) -> PackedBatch | HyplibError:
    try:
        return part if isinstance(part, HyplibError) else PackedBatch.of(part)
    except RuntimeError as error:
        fix = "Give /dev/shm more room (Docker: --shm-size=8g), or set trainer.workers to 0."
        return HyplibError(f"A data worker cannot hand over its images: {error}. {fix}")
