"""A few small training steps, laid open so that a notebook can take them by hand."""

import random
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from hyplib.config import Trainer
from hyplib.data.images import image_digest, image_problem
from hyplib.data.records import Record
from hyplib.runs.models import StoredModels
from hyplib.text.captions import normalised
from hyplib.training.batches import Batches
from hyplib.training.job import recipe_named
from hyplib.training.loop import fit
from hyplib.training.objective import Objective
from hyplib.training.processes import make_accelerator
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

    def __init__(self, models: StoredModels, name: str) -> None:
        job = models.job(name)
        self.settings = type(job.settings)(stretch=job.settings.stretch, batch_size=BATCH_SIZE, steps=STEPS)
        rows, seen = list[Record](), set[str]()
        self.recipe = recipe_named(name, models.config)(self.settings, rows)
        # No two rows share a photo, a group or a caption, so that each has just one right answer.
        for record in models.data.training_data(job)[0]:
            if len(rows) == STEPS * BATCH_SIZE:
                break
            if not image_problem(record.image, decode=True):
                captions = map(normalised, self.recipe.texts(record, 0, random.Random(0)).values())
                if seen.isdisjoint(own := {record.group or image_digest(record.image), *captions}):
                    rows.append(record)
                    seen |= own
        self.teacher, self.student = models.pretrained(), models.load(job.backbone)
        prepare_towers(self.student, self.settings, job.seed)
        self._batches = Batches(self.recipe, self.student, self.teacher, job.seed, skip_unreadable=False)
        prepare_lift(self.student, self.settings, self._batches)

    def batch(self, step: int) -> Batch:
        rows = self._batches.rows(step)
        return Batch([self.recipe.records[row].image for row in rows], self._batches.captions(rows, variant=0))

    def train(self) -> list[dict[str, float]]:
        """Let the packaged loop take the steps, in float32, and return its log."""
        objective = Objective(self.recipe, self.student, self.teacher, make_accelerator(self.student.device))
        with TemporaryDirectory(prefix="lesson-") as folder:
            return fit(objective, self._batches, Trainer(), Path(folder)).log
