"""A few small training steps, exposed so that a notebook can take them by hand."""

import random
from collections.abc import Collection
from typing import Any, NamedTuple

from hyplib.config import Trainer
from hyplib.data.hashes import hash_image
from hyplib.data.images import image_problem
from hyplib.data.records import Record
from hyplib.models.model import Model
from hyplib.text.captions import normalised
from hyplib.training import loop
from hyplib.training.batches import Batches
from hyplib.training.first_step import term_shares
from hyplib.training.recipes import Contrastive
from hyplib.training.student import prepare_lift, prepare_towers

STEPS = 3
BATCH_SIZE = 8


class Batch(NamedTuple):
    photos: list[str]
    captions: dict[str, list[str]]  # by their role in the recipe


def _distinct_rows(recipe: Contrastive, roles: Collection[str] | None = None) -> list[Record]:
    """Enough readable rows for a lesson, of which no two share an image, a group or a caption in one of `roles`."""
    rows: list[Record] = []
    seen: set[str] = set()
    for record in recipe.records:
        if len(rows) == STEPS * BATCH_SIZE:
            break
        if record.image and image_problem(record.image, decode=True):
            continue
        texts = recipe.texts(record, 0, random.Random(f"{len(rows)} 0"))  # as its batch will draw them
        keys = {normalised(text) for role, text in texts.items() if roles is None or role in roles}
        if record.image:
            keys.add(record.known_group or hash_image(record.image))
        if seen.isdisjoint(keys):
            rows.append(record)
            seen |= keys
    return rows


class Lesson:
    """A recipe's `student` as the training loop would find it before the first step, and its `teacher`.

    It has the run's backbone and data. Its `settings` are the recipe's defaults with the `changes`, and not the run's,
    so it stays small under any parameters.
    Nothing is stored. The frozen weights are shared with the run's other models, so leave them as they are.
    """

    def __init__(self, recipe: Contrastive, teacher: Model, seed: int, changes: dict[str, Any]) -> None:
        required = [name for name, field in recipe.Settings.model_fields.items() if field.is_required()]
        settings = {name: getattr(recipe.settings, name) for name in ["stretch", *required]}
        settings |= {"batch_size": BATCH_SIZE, "steps": STEPS, "variants": 1} | changes
        self.settings = recipe.Settings.model_validate(settings)
        on_all_rows = type(recipe)(self.settings, recipe.all_records)
        # Each row should have just one right answer. But chains share their general levels by design.
        rows = _distinct_rows(on_all_rows)
        if recipe.lone_chains or len(rows) < 2:
            rows = _distinct_rows(on_all_rows, [recipe.main_role])
        self.recipe = type(recipe)(self.settings, rows)
        self.teacher = teacher
        self.seed = seed
        self.student = teacher.frozen_copy()
        prepare_towers(self.student, self.settings, seed)
        self._batches = Batches(self.recipe, self.student, teacher, seed)
        prepare_lift(self.student, self._batches)

    def batch(self, step: int) -> Batch:
        picks = self._batches.picks(step)
        return Batch([self.recipe.records[row].image for row, _ in picks], self._batches.captions(picks))

    def gradient_shares(self, step: int = 0) -> dict[str, float]:
        """Each weighted loss term's share of the gradient that a batch gives the student's towers."""
        return term_shares(self.student, self.teacher, self._batches, step)

    def train(self) -> list[dict[str, float]]:
        """Let the packaged loop take the steps, from the start and in float32, and return its log."""
        self.student = self.teacher.frozen_copy()
        loop.train(self.student, self.recipe, None, Trainer(precision="fp32"), self.seed)
        return self.student.history["log"]
