"""How far a training has come. The resume file and the model's history store this."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from accelerate.utils import gather_object

from hyplib.files import say
from hyplib.training.batches import MicroBatch
from hyplib.training.recipes.contrastive import Contrastive

MAX_LISTED_IMAGES = 1000  # half a million may be missing


class DataCounts(NamedTuple):
    """What one micro-batch met in the data."""

    skipped_images: list[str]
    texts: int
    truncated_texts: int


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    log: list[dict[str, float]] = field(default_factory=list)
    skipped_images: list[str] = field(default_factory=list)
    texts: int = 0
    truncated_texts: int = 0

    def __post_init__(self) -> None:
        self._local_counts: list[DataCounts] = []

    def advance(self, parts: list[MicroBatch], context_length: int, seconds: float) -> None:
        self.step += 1
        self.seconds += seconds
        for part in parts:
            lengths = [item.length for items in part.texts.values() for item in items]
            truncated = sum(length > context_length for length in lengths)
            self._local_counts.append(DataCounts(part.skipped, len(lengths), truncated))

    def collect(self) -> None:
        """Add up the counts of all processes. This waits for the device, so it is not done at each step."""
        skipped = set(self.skipped_images)
        for counts in gather_object(self._local_counts):
            skipped.update(counts.skipped_images)
            self.texts += counts.texts
            self.truncated_texts += counts.truncated_texts
        self.skipped_images = sorted(skipped)
        self._local_counts = []

    def summary(self, recipe: Contrastive, context_length: int) -> dict[str, Any]:
        """The entries for the model's history. Skipped images and truncated texts are also reported to the user."""
        if self.skipped_images:
            say(f"Unreadable images skipped: {len(self.skipped_images)}. The model's hyplib.json lists them.")
        if self.truncated_texts:
            say(f"{self.truncated_texts} of {self.texts} texts were cut at {context_length} tokens.")
        skipped = sorted({*self.skipped_images, *recipe.missing_images[:MAX_LISTED_IMAGES]})
        left_out = {"missing_images": len(recipe.missing_images), "skipped_images": skipped}
        return {"rows": len(recipe.records)} | asdict(self) | left_out
