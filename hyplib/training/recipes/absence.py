"""Distils clause scoring into the text tower, so that one plain vector reads a denial with no rules of English."""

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
from hyplib.models.clause_vectors import BESIDE_DESCRIPTION, BESIDE_THINGS, evidence, neutral
from hyplib.models.encoder import DualEncoder
from hyplib.models.inputs import ImageInput, TextInput
from hyplib.models.lift import Lift
from hyplib.text import absence
from hyplib.text.captions import with_article
from hyplib.training.recipes.contrastive import Contrastive, Outputs

OPTIONS = ("true", "false_affirmed", "false_denied", "false_both")
MOST_NOUNS, MOST_PHOTOS = 1000, 10_000


def fitted(vectors: Tensor, photos: Tensor, shown: Tensor) -> Tensor:
    """Logistic regression of (photos, things) labels, which starts from the things' `vectors` and is held near them.

    Each thing's absent photos together weigh 2.5 times its present ones, so that no word is likelier than another.
    """
    weights = torch.where(shown, 1, 2.5 * shown.sum(0) / (~shown).sum(0).clamp_min(1))
    scale, change = 2 / (photos @ vectors.T).std(), torch.zeros_like(vectors, requires_grad=True)
    optimiser = torch.optim.LBFGS([change], max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = scale * photos @ (vectors + change).T
        total = F.binary_cross_entropy_with_logits(logits, shown.to(logits), weights.to(logits), reduction="sum")
        total = total + (scale / 5 * change).square().sum()
        total.backward()
        return total

    optimiser.step(loss)
    return vectors + change.detach()


class Absence(Contrastive):
    Settings = AbsenceSettings
    needs = "objects, or a caption that names a thing"
    main_role = "positive"
    teacher_roles = ("positive", "rehearsed")

    @staticmethod
    def usable(records: list[Record]) -> list[Record]:
        return [record for record in records if denials.things(record)]

    def __init__(self, settings: Any, records: Sequence[Record]) -> None:
        # Captions are needed only as texts, so labelled rows borrow those of the others.
        super().__init__(settings, [record for record in records if record.objects] or records)
        self.given, self.captions = records, [caption for record in records for caption in record.captions]
        self.labels = sorted({thing for record in records for thing in record.objects})
        counts = Counter(noun for caption in self.captions for noun in denials.nouns(caption))
        self.things = list(dict.fromkeys(self.labels + [noun for noun, _ in counts.most_common(MOST_NOUNS)]))
        if len(self.things) < 2:
            raise HyplibError(f"absence needs two or more things to tell apart, and its rows name only {self.things}.")

    def prepare(self, teacher: DualEncoder) -> None:
        def encode(texts: Sequence[str]) -> Tensor:
            return F.normalize(teacher.text_features(texts)).cpu()

        rows = self.records[:MOST_PHOTOS]
        rows = [row for row in rows if not (self.skip_unreadable and image_problem(row.image, decode=True))]
        photos = F.normalize(teacher.image_features([row.image for row in rows])).cpu()
        things = list(dict.fromkeys(chain(self.things, *map(denials.things, self.records))))
        vectors, self.base = evidence(things, encode), neutral(encode)
        if count := len(self.labels):
            shown = torch.tensor([[label in row.objects for label in self.labels] for row in rows])
            vectors[:count] = fitted(vectors[:count].double(), photos.double(), shown)  # float32 stops it early
        self.evidence = dict(zip(things, vectors, strict=True))
        # Some photos lie nearer every text. Clause scoring takes that away, and so does adding this (ridge regression).
        centred = photos - photos.mean(0)
        covariance = centred.T @ centred / len(photos)
        self.levelling = -torch.linalg.solve(covariance + 3e-3 * torch.eye(len(covariance)), covariance @ self.base)
        self.levelling -= photos.mean(0) @ self.levelling * photos.mean(0) / photos.mean(0).square().sum()

    def _other(self, besides: Sequence[str], rng: random.Random) -> str:
        """A thing that is not among `besides`, unless all are. Half are labels, if there are any."""
        pool = rng.choice([self.labels, self.things])
        return rng.choice([x for x in pool if x not in besides] or [x for x in self.things if x != besides[0]])

    def texts(self, record: Record, variant: int, rng: random.Random) -> dict[str, str]:
        present = rng.choice(own := denials.things(record))
        absent = self._other([present, *own], rng)
        texts: dict[str, str] = dict(zip(OPTIONS, absence.choices(present, absent, rng), strict=True))
        if rng.random() < 0.3:  # lists
            affirmed = rng.sample(own, min(2, len(own)))
            denied = [absent, self._other([absent, *own], rng)] if len(own) < 2 or rng.random() < 0.2 else []
            texts["true"] = absence.statement(affirmed, denied, rng)
        caption = record.captions[variant % len(record.captions)] if record.captions else ""
        if not caption and self.captions and rng.random() < 0.9:
            caption = rng.choice(self.captions)
        texts["positive"] = caption = caption or f"a photo of {with_article(self._other([absent], rng))}."
        texts["denial"] = absence.with_denial(caption, self._other([absent, *denials.nouns(caption)], rng), rng)
        if self.earlier:  # short captions alone would not hold what was learned about long ones
            record = rng.choice(self.earlier)
            texts["rehearsed"] = rng.choice(record.long_captions or record.captions)
        return texts

    def constants(self, texts: dict[str, list[Any]]) -> Outputs:
        """The statements' targets, and what a denial's target adds to the teacher's vector for its caption."""

        def shift(text: absence.Statement, weight: float) -> Tensor:
            denied = weight * sum(self.evidence[x] for x in text.denied) / max(1, len(text.denied)) ** 0.5
            return self.levelling + sum(self.evidence[x] for x in text.affirmed) - denied

        options = [torch.stack([self.base + shift(text, BESIDE_THINGS) for text in texts[role]]) for role in OPTIONS]
        denial = torch.stack([shift(text, BESIDE_DESCRIPTION) for text in texts["denial"]])
        return {"option_targets": torch.stack(options, dim=1), "denial_shift": denial}

    def outputs(self, model: DualEncoder, images: list[ImageInput], texts: dict[str, list[TextInput]]) -> Outputs:
        outputs = super().outputs(model, images, {role: x for role, x in texts.items() if role != "rehearsed"})
        if "rehearsed" in texts:  # alone, or every short text would be padded to a long caption's length
            outputs["rehearsed"] = model.lift(model.cached_text(texts["rehearsed"]).pooled, "text")
        return outputs

    def weights(self) -> dict[str, float]:
        return {name: getattr(self.settings, f"{name}_weight") for name in ("choice", "meaning", "distill", "score")}

    def terms(self, batch: Outputs, lift: Lift) -> Outputs:
        if lift.dimension:
            raise HyplibError("absence compares embeddings with its teacher's features, so it can have no dimension.")
        options, caption = torch.stack([batch[role] for role in OPTIONS], dim=1), F.normalize(batch["teacher_positive"])
        texts = torch.cat([options.flatten(0, 1), batch["denial"]])
        targets = torch.cat([batch["option_targets"].flatten(0, 1), caption + batch["denial_shift"]])
        held = [role for role in self.teacher_roles if role in batch]
        plain, taught = (torch.cat([batch[prefix + role] for role in held]) for prefix in ("", "teacher_"))
        scores = losses.score_drift(texts, targets, batch["image"])
        arguments = batch["option_targets"], lift.curvature, self.temperature(lift)
        return {
            "choice": losses.choice(batch["image"], options, *arguments),
            "meaning": losses.drift(texts, targets),
            "distill": losses.drift(plain, taught),
            "score": scores + losses.score_drift(plain, F.normalize(taught), batch["image"]),
        }
