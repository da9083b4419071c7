"""Absence: teaches the text tower negation, by distilling clause scoring into it.

Clause scoring parses a query, and builds its vector from those of the things that it affirms and denies. After this
training, the tower's plain embedding of the query comes close to that vector, with no parser.
"""

import random
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyplib.config import AbsenceSettings
from hyplib.data import denials
from hyplib.data.images import image_problem
from hyplib.data.records import Record
from hyplib.errors import HyplibError
from hyplib.losses import absence as losses
from hyplib.models.clause_vectors import (
    DENIAL_WEIGHT_WITH_DESCRIPTION,
    DENIAL_WEIGHT_WITH_OBJECTS,
    evidence,
    neutral_vector,
)
from hyplib.models.encoder import DualEncoder
from hyplib.models.lift import Lift
from hyplib.text import absence
from hyplib.text.captions import with_article
from hyplib.training.recipes.contrastive import Contrastive, Outputs

OPTIONS = ("true", "false_affirmed", "false_denied", "false_both")
MAX_NOUNS = 1000
MAX_IMAGES = 10_000


def fit_probes(vectors: Tensor, images: Tensor, present: Tensor) -> Tensor:
    """One linear probe for each thing: logistic regression of the (images, things) labels `present` on image features.

    A probe starts at its thing's text vector, and is held near it. A thing's negatives together weigh 2.5 times its
    positives, so that frequent things get no head start.
    """
    weights = torch.where(present, 1, 2.5 * present.sum(0) / (~present).sum(0).clamp_min(1))
    scale = 2 / (images @ vectors.T).std()
    change = torch.zeros_like(vectors, requires_grad=True)
    optimiser = torch.optim.LBFGS([change], max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = scale * images @ (vectors + change).T
        total = F.binary_cross_entropy_with_logits(logits, present.to(logits), weights.to(logits), reduction="sum")
        total = total + (scale / 5 * change).square().sum()
        total.backward()
        return total

    optimiser.step(loss)
    return vectors + change.detach()


class Absence(Contrastive):
    Settings = AbsenceSettings
    needs = "objects, or a caption that names a thing"
    main_role = "positive"
    long_roles = ("rehearsed",)
    teacher_roles = ("positive", "rehearsed")

    @staticmethod
    def usable(records: list[Record]) -> list[Record]:
        return [record for record in records if denials.objects_in(record)]

    def __init__(self, settings: Any, records: Sequence[Record], **options: Any) -> None:
        super().__init__(settings, records, **options)
        # Rows with object labels train, if there are any. The other rows lend them their captions.
        self.records = [record for record in records if record.objects] or records
        self.captions = [caption for record in records for caption in record.captions]
        self.labels = sorted({thing for record in records for thing in record.objects})
        counts = Counter(noun for caption in self.captions for noun in denials.nouns(caption))
        self.things = list(dict.fromkeys(self.labels + [noun for noun, _ in counts.most_common(MAX_NOUNS)]))
        if len(self.things) < 2:
            raise HyplibError(f"absence needs two or more things to tell apart, and its rows name only {self.things}.")

    def prepare(self, teacher: DualEncoder) -> None:
        """Compute the parts of every target: a vector for each thing, the neutral vector, and the hubness offset."""

        def encode(texts: Sequence[str]) -> Tensor:
            return F.normalize(teacher.text_features(texts)).cpu()

        rows = self.records[:MAX_IMAGES]
        if self.skip_unreadable:
            rows = [row for row in rows if not image_problem(row.image, decode=True)]
        images = F.normalize(teacher.image_features([row.image for row in rows])).cpu()
        things = list(dict.fromkeys(chain(self.things, *map(denials.objects_in, self.records))))
        vectors = evidence(things, encode)
        self.neutral = neutral_vector(encode)
        if labelled := len(self.labels):
            present = torch.tensor([[label in row.objects for label in self.labels] for row in rows])
            # In float32, L-BFGS would stop early.
            vectors[:labelled] = fit_probes(vectors[:labelled].double(), images.double(), present)
        self.evidence = dict(zip(things, vectors, strict=True))

        # Some images lie nearer to every text. Adding this offset to a text cancels that, by ridge regression.
        mean = images.mean(0)
        centred = images - mean
        covariance = centred.T @ centred / len(images)
        offset = -torch.linalg.solve(covariance + 3e-3 * torch.eye(len(covariance)), covariance @ self.neutral)
        self.hubness_offset = offset - mean @ offset * mean / mean.square().sum()

    def _other_thing(self, excluded: Sequence[str], rng: random.Random) -> str:
        """A random thing that is not `excluded`, unless all are. Half of the draws are labels, if there are any."""
        pool = rng.choice([self.labels, self.things])
        allowed = [thing for thing in pool if thing not in excluded]
        return rng.choice(allowed or [thing for thing in self.things if thing != excluded[0]])

    def texts(self, record: Record, variant: int, rng: random.Random) -> dict[str, str]:
        in_image = denials.objects_in(record)
        present = rng.choice(in_image)
        absent = self._other_thing([present, *in_image], rng)
        texts: dict[str, str] = dict(zip(OPTIONS, absence.choices(present, absent, rng), strict=True))
        if rng.random() < 0.3:  # a true statement that lists several things
            affirmed = rng.sample(in_image, min(2, len(in_image)))
            denied = []
            if len(in_image) < 2 or rng.random() < 0.2:
                denied = [absent, self._other_thing([absent, *in_image], rng)]
            texts["true"] = absence.statement(affirmed, denied, rng)

        if record.captions:
            caption = record.captions[variant % len(record.captions)]
        elif self.captions and rng.random() < 0.9:
            caption = rng.choice(self.captions)
        else:
            caption = f"a photo of {with_article(self._other_thing([absent], rng))}."
        texts["positive"] = caption
        unmentioned = self._other_thing([absent, *denials.nouns(caption)], rng)
        texts["denial"] = absence.with_denial(caption, unmentioned, rng)

        if self.parent_records:  # with short captions alone, the model would forget what its parent knew of long ones
            rehearsed = rng.choice(self.parent_records)
            texts["rehearsed"] = rng.choice(rehearsed.long_captions or rehearsed.captions)
        return texts

    def constants(self, texts: dict[str, list[Any]]) -> Outputs:
        """The statements' targets, and what a denial's target adds to the teacher's vector for its caption."""

        def shift(text: absence.Statement, denial_weight: float) -> Tensor:
            affirmed = sum(self.evidence[thing] for thing in text.affirmed)
            denied = sum(self.evidence[thing] for thing in text.denied)
            return self.hubness_offset + affirmed - denial_weight * denied / max(1, len(text.denied)) ** 0.5

        options = [
            torch.stack([self.neutral + shift(text, DENIAL_WEIGHT_WITH_OBJECTS) for text in texts[role]])
            for role in OPTIONS
        ]
        denial = torch.stack([shift(text, DENIAL_WEIGHT_WITH_DESCRIPTION) for text in texts["denial"]])
        return {"option_targets": torch.stack(options, dim=1), "denial_shift": denial}

    def weights(self) -> dict[str, float]:
        return {name: getattr(self.settings, f"{name}_weight") for name in ("choice", "meaning", "distill", "score")}

    def terms(self, batch: Outputs, lift: Lift) -> Outputs:
        if lift.dimension:
            raise HyplibError("absence compares embeddings with its teacher's features, so it can have no dimension.")
        images = batch["image"]
        options = torch.stack([batch[role] for role in OPTIONS], dim=1)
        # Statements should move to their targets.
        statements = torch.cat([options.flatten(0, 1), batch["denial"]])
        denial_targets = F.normalize(batch["teacher_positive"]) + batch["denial_shift"]
        targets = torch.cat([batch["option_targets"].flatten(0, 1), denial_targets])
        # Plain captions should stay where the teacher has them.
        plain_roles = [role for role in self.teacher_roles if role in batch]
        captions = torch.cat([batch[role] for role in plain_roles])
        teacher_captions = torch.cat([batch[f"teacher_{role}"] for role in plain_roles])

        statement_scores = losses.score_drift(statements, targets, images)
        caption_scores = losses.score_drift(captions, F.normalize(teacher_captions), images)
        return {
            "choice": losses.choice(images, options, batch["option_targets"], lift.curvature, self.temperature(lift)),
            "meaning": losses.drift(statements, targets),
            "distill": losses.drift(captions, teacher_captions),
            "score": statement_scores + caption_scores,
        }
