"""A few small training steps, laid open so that a notebook can take them by hand."""

import random
from typing import NamedTuple

from hyplib.config import Trainer
from hyplib.data.hashes import hash_image
from hyplib.data.images import image_problem
from hyplib.data.records import Record
from hyplib.models.model import Model
from hyplib.text.captions import normalised
from hyplib.training import loop
from hyplib.training.batches import Batches
from hyplib.training.recipes import Contrastive
from hyplib.training.student import prepare_lift, prepare_towers

STEPS, BATCH_SIZE = 3, 8


class Batch(NamedTuple):
    photos: list[str]
    captions: dict[str, list[str]]  # by their role in the recipe


class Lesson:
    """A recipe's `student` as the training loop would find it before the first step, and its `teacher`.

    It has the run's backbone and data but the recipe's default `settings`, so it stays small under any parameters.
    Nothing is stored. The frozen weights are shared with the run's other models, so leave them as they are.
    """

    def __init__(self, recipe: Contrastive, teacher: Model, seed: int) -> None:
        self.settings = recipe.Settings(stretch=recipe.settings.stretch, batch_size=BATCH_SIZE, steps=STEPS, variants=1)
        rows, seen = list[Record](), set[str]()
        self.recipe, self.teacher, self.seed = type(recipe)(self.settings, rows), teacher, seed
        # No two rows share a photo, a group or a caption, so that each has just one right answer.
        for record in recipe.records:
            if len(rows) == STEPS * BATCH_SIZE:
                break
            if not image_problem(record.image, decode=True):
                captions = map(normalised, self.recipe.texts(record, 0, random.Random(0)).values())
                own = {record.known_group or hash_image(record.image), *captions}
                if seen.isdisjoint(own):
                    rows.append(record)
                    seen |= own
        self.student = teacher.frozen_copy()
        prepare_towers(self.student, self.settings, seed)
        self._batches = Batches(self.recipe, self.student, teacher, seed)
        prepare_lift(self.student, self._batches)

    def batch(self, step: int) -> Batch:
        picks = self._batches.picks(step)
        return Batch([self.recipe.records[row].image for row, _ in picks], self._batches.captions(picks))

    def train(self) -> list[dict[str, float]]:
        """Let the packaged loop take the steps, from the start and in float32, and return its log."""
        self.student = self.teacher.frozen_copy()
        loop.train(self.student, self.recipe, None, Trainer(precision="fp32"), self.seed)
        return self.student.history["log"]
