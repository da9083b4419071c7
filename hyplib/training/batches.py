"""The stream of micro-batches. Its order, captions and position follow from the seed and the step alone."""

import hashlib
import math
import random
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from itertools import islice
from typing import Any

import cloudpickle
import numpy as np
import torch
from accelerate.utils import gather_object
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from hyplib.data.records import placeholder_keys
from hyplib.errors import HyplibError
from hyplib.files import say
from hyplib.models.devices import send
from hyplib.models.encoder import DualEncoder
from hyplib.models.inputs import ImageInput, TextInput
from hyplib.text.captions import normalised
from hyplib.training.recipes.contrastive import Contrastive

MOST_SKIPS_IN_A_ROW = 100
MOST_LISTED = 1000  # of the missing images, which may be half a million
MOST_PARCELS = 128  # that one process holds in shared memory: the usual limit on file descriptors is 1,024
SKIP = "To train without such photos, set data.skip_unreadable to true (in Python, skip_unreadable=True)."
BLANK = Image.new("RGB", (8, 8))  # stands in for the photo of a chain that has none; its group_id is negative
Pick = tuple[int, int]  # a row, and which variant of its captions


@dataclass
class MicroBatch:
    images: list[ImageInput]
    texts: dict[str, list[TextInput]]
    teacher_texts: dict[str, list[TextInput]]
    ids: dict[str, Tensor]  # of each row's group and captions, equal where those are; and the recipe's constants
    skipped: list[str] = field(default_factory=list)


@dataclass
class PackedBatch:
    """A micro-batch on its way from a worker. Each tensor takes a file descriptor there, so it holds only one."""

    part: MicroBatch  # without pixels and ids
    pixels: Tensor
    decoded: list[int]  # the images that `pixels` belong to
    ids: dict[str, Any]

    @staticmethod
    def of(part: MicroBatch) -> "PackedBatch":
        decoded = {i: image.pixels for i, image in enumerate(part.images) if image.pixels is not None}
        bare = replace(part, images=[replace(image, pixels=None) for image in part.images], ids={})
        # In a worker, collating stacks straight into shared memory.
        pixels = default_collate(list(decoded.values())) if decoded else torch.empty(0)
        return PackedBatch(bare, pixels, list(decoded), {name: value.numpy() for name, value in part.ids.items()})

    def pin_memory(self) -> "PackedBatch":  # the data loader calls this, in a thread of its own
        return replace(self, pixels=self.pixels.pin_memory())

    def unpack(self, device: torch.device, copy: bool = False) -> MicroBatch:
        for i, pixels in zip(self.decoded, send(self.pixels.clone() if copy else self.pixels, device), strict=True):
            self.part.images[i].pixels = pixels
        return replace(self.part, ids={name: torch.from_numpy(x) for name, x in self.ids.items()})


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
        model: DualEncoder,
        teacher: DualEncoder,
        seed: int,
        rank: int = 0,
        processes: int = 1,
    ) -> None:
        self.recipe, self.seed, settings = recipe, seed, recipe.settings
        self.placeholders = placeholder_keys(recipe.records)
        # An epoch takes a photo once for each of its captions, unless `variants` says otherwise.
        counts = [1 if settings.variants else max(1, len(x.captions), len(x.long_captions)) for x in recipe.records]
        self.counts, self.starts, rows = np.array(counts), np.cumsum([0, *counts]), sum(counts)
        self.batch_size = settings.batch_size if settings.batch_size <= rows else rows - rows % processes
        if self.batch_size % processes or not self.batch_size:
            raise HyplibError(
                f"A batch of {self.batch_size} cannot be shared by {processes} processes. Use a multiple."
            )
        if self.batch_size < settings.batch_size:
            say(f"There are only {rows} rows, so a batch holds {self.batch_size}, not {settings.batch_size}.")
        share = self.batch_size // processes
        parts = math.ceil(share / (settings.micro_batch_size or share))
        self.spots = np.array_split(np.arange(share) + rank * share, parts)  # each micro-batch's places in a batch
        self.per_step, self.steps_per_epoch = len(self.spots), math.ceil(rows / self.batch_size)
        self.steps: int = settings.total_steps(self.steps_per_epoch)
        self.read_text, self.read_teacher_text, self.read_image = model.text.read, teacher.text.read, model.image.read
        self.cache, self.cached_as, self.quick = model.cache, "", False
        recipe.prepare(teacher)

    def __getstate__(self) -> bytes:
        """For a worker that is spawned. Plain pickle cannot carry a recipe or a loss that no module holds."""
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def __len__(self) -> int:
        return self.steps * self.per_step

    def picks(self, index: int) -> list[Pick]:
        step, part = divmod(index, self.per_step)
        epoch, position = divmod(step, self.steps_per_epoch)
        order = _order(self.seed, epoch, int(self.starts[-1]))
        places = order.take(position * self.batch_size + self.spots[part], mode="wrap")  # fills the last batch
        rows = self.starts.searchsorted(places, "right") - 1
        draw = epoch % (self.recipe.settings.variants or epoch + 1)
        variants = draw * self.counts[rows] + places - self.starts[rows]
        return list(zip(rows.tolist(), variants.tolist(), strict=True))

    def __getitem__(self, index: int) -> MicroBatch | HyplibError:
        try:
            return self.load(self.picks(index))
        except HyplibError as error:
            return error  # raised in a worker, it would reach the user wrapped in a traceback

    def _readable(self, row: int, skipped: list[str]) -> tuple[int, ImageInput]:
        """The row and its image or, if the user allows skipping, the next row whose image can be read."""
        records = self.recipe.records
        for candidate in ((row + offset) % len(records) for offset in range(MOST_SKIPS_IN_A_ROW)):
            try:
                image = ImageInput.of(records[candidate].image or BLANK)
                if not (self.cached_as and self.cache.holds([self.cached_as + image.key])[0]):
                    image.pixels = self.read_image(image.source, self.quick)
                return candidate, image
            except HyplibError as error:
                if not self.recipe.skip_unreadable:
                    raise HyplibError(f"{error} {SKIP}") from error
                skipped.append(records[candidate].image)
        raise HyplibError(
            f"{MOST_SKIPS_IN_A_ROW} images in a row cannot be read, from {skipped[0]} on. Check the paths."
        )

    def captions(self, picks: list[Pick]) -> dict[str, list[str]]:
        # Captions do not depend on the seed, so that runs which differ only in it share their cached features.
        written = [self.recipe.texts(self.recipe.records[i], v, random.Random(f"{i} {v}")) for i, v in picks]
        return {role: [one[role] for one in written] for role in written[0]}

    def _caption_id(self, text: str, row: int) -> int:
        key = normalised(text)
        return stable_id(f"{key} {row}" if key in self.placeholders else key)

    def load(self, picks: list[Pick]) -> MicroBatch:
        skipped: list[str] = []
        found = [self._readable(row, skipped) for row, _ in picks]
        rows = [row for row, _ in found]
        records = [self.recipe.records[row] for row in rows]
        texts = self.captions([(row, variant) for row, (_, variant) in zip(rows, picks, strict=True)])
        ids = {f"{role}_id": list(map(self._caption_id, column, rows)) for role, column in texts.items()}
        ids["group_id"] = []
        for record, (row, image) in zip(records, found, strict=True):
            ids["group_id"].append(stable_id(record.known_group or image.key) if record.image else ~row)
        student = {role: self.read_text(texts[role]) for role in texts}
        teacher = {role: self.read_teacher_text(texts[role]) for role in texts if role in self.recipe.teacher_roles}
        tensors = {name: torch.tensor(values) for name, values in ids.items()} | self.recipe.constants(texts)
        return MicroBatch([image for _, image in found], student, teacher, tensors, skipped)

    def stream(self, model: DualEncoder, start: int, workers: int, bf16: bool) -> Iterator[list[MicroBatch]]:
        """Each step's micro-batches, from step `start` on, with their pixels on the model's device."""
        with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
            self.cached_as = model.cached_image.entry_key()  # a photo that is cached under this is not decoded
        self.quick = workers > 0 and not self.cached_as  # what is cached must be what scoring would compute
        bytes(30_000_000)  # once glibc has freed a block this large, it reuses a photo's buffers and maps no new ones
        parts = self._delivered(start, workers, model.device)
        while step := list(islice(parts, self.per_step)):
            yield step

    def _delivered(self, start: int, workers: int, device: torch.device) -> Iterator[MicroBatch]:
        # A step takes all its micro-batches at once, so the workers stay a whole step ahead.
        ahead = min(MOST_PARCELS, math.ceil(self.per_step / workers) + 1) if workers else None
        pinned, order = device.type == "cuda", range(start * self.per_step, len(self))
        options: dict[str, Any] = {"num_workers": workers, "prefetch_factor": ahead, "pin_memory": pinned}
        for parcel in DataLoader(self, batch_size=None, sampler=order, collate_fn=_packed, **options):
            if isinstance(parcel, HyplibError):
                raise parcel
            yield parcel.unpack(device, copy=not pinned and self.per_step > MOST_PARCELS)


def _packed(part: Any) -> PackedBatch | HyplibError:
    try:
        return part if isinstance(part, HyplibError) else PackedBatch.of(part)
    except RuntimeError as error:
        fix = "Give /dev/shm more room (Docker: --shm-size=8g), or set trainer.workers to 0."
        return HyplibError(f"A data worker cannot hand over its images: {error}. {fix}")


@dataclass
class Progress:
    """How far training has come, and what it has met in the data."""

    step: int = 0
    seconds: float = 0.0
    log: list[dict[str, float]] = field(default_factory=list)
    skipped_images: list[str] = field(default_factory=list)
    texts: int = 0
    truncated_texts: int = 0

    def __post_init__(self) -> None:
        self._uncollected: list[tuple[list[str], int, int]] = []

    def advance(self, parts: list[MicroBatch], context: int, seconds: float) -> None:
        self.step += 1
        self.seconds += seconds
        for part in parts:
            lengths = [item.length for items in part.texts.values() for item in items]
            self._uncollected.append((part.skipped, len(lengths), sum(length > context for length in lengths)))

    def collect(self) -> None:
        """Add up what all processes have met. That waits for the device, so it is not done at each step."""
        skipped = set(self.skipped_images)
        for paths, texts, truncated in gather_object(self._uncollected):
            skipped.update(paths)
            self.texts += texts
            self.truncated_texts += truncated
        self.skipped_images, self._uncollected = sorted(skipped), []

    def summary(self, recipe: Contrastive, context: int) -> dict[str, Any]:
        """For the model's history. What was not read is also said."""
        if self.skipped_images:
            say(f"Unreadable images skipped: {len(self.skipped_images)}. The model's hyplib.json lists them.")
        if self.truncated_texts:
            say(f"{self.truncated_texts} of {self.texts} texts were cut at {context} tokens.")
        skipped = sorted({*self.skipped_images, *recipe.missing[:MOST_LISTED]})
        left_out = {"missing_images": len(recipe.missing), "skipped_images": skipped}
        return {"rows": len(recipe.records)} | asdict(self) | left_out
