"""Ways to score texts against images: by similarity, by entailment, or clause by clause."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyplib import geometry
from hyplib.errors import HyplibError
from hyplib.evaluation.ranking import Products, Scores
from hyplib.geometry.scores import FLAT
from hyplib.models.clause_vectors import neutral
from hyplib.models.lift import Lift
from hyplib.models.model import Model
from hyplib.models.queries import Readings, clause_vectors, negated_readings
from hyplib.text.clauses import Reading, read_query


class Planar:
    """A `score` of (..., 2) texts and images. Two points and the origin span a plane, which stands in for all d."""

    def __init__(self, texts: Tensor, images: Tensor, score: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.cosines = Products(F.normalize(texts, dim=-1), F.normalize(images, dim=-1))
        self.text_radii, self.image_radii = texts.norm(dim=-1), images.norm(dim=-1)
        self.score, self.shape = score, self.cosines.shape

    def _score(self, text_radii: Tensor, image_radii: Tensor, cosines: Tensor) -> Tensor:
        text = torch.stack([text_radii, torch.zeros_like(text_radii)], dim=-1)
        image = image_radii[..., None] * torch.stack([cosines, (1 - cosines.square()).clamp_min(0).sqrt()], dim=-1)
        return self.score(text, image)

    def block(self, rows: slice, columns: slice) -> Tensor:
        return self._score(self.text_radii[rows, None], self.image_radii[columns], self.cosines.block(rows, columns))

    def pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self._score(self.text_radii[rows], self.image_radii[columns], self.cosines.pairs(rows, columns))


def plain_scores(lift: Lift, queries: Tensor, gallery: Tensor) -> Scores:
    """Scores that rank as the model's similarity does. But a hierarchy's texts compete by direction, not by depth."""
    return Products(lift.ranking_vectors(queries, query=True), lift.ranking_vectors(gallery, query=False))


@dataclass
class Scorer:
    """A model, and how it is to read and score texts."""

    model: Model
    name: str = "plain"
    overflow: str = "windows"
    _galleries: dict[tuple[str, ...], Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.name == "entailment" and self.model.curvature is None:
            raise HyplibError("The entailment scorer needs a hyperbolic model, and this one is Euclidean. Use plain.")

    def text_vectors(self, texts: Sequence[str]) -> Tensor:
        return self.model.query_vectors(texts, self.overflow, "plain")

    def _gallery(self, images: Sequence[str]) -> Tensor:
        """Each photo is read once, however many perturbations of the captions are ranked against it."""
        if (key := tuple(images)) not in self._galleries:
            self._galleries[key] = self.model.encode_image(images)
        return self._galleries[key]

    def _by_clause(self, texts: Sequence[str], images: Sequence[str], readings: Readings, summed: bool) -> Scores:
        gallery = self.model.lift.ranking_vectors(self._gallery(images), query=False)
        vectors = clause_vectors(texts, readings, self.text_vectors, summed)
        # A photo may have to choose between a plain text and one that has lost the neutral text's score.
        # One further coordinate gives that back, on average, and leaves each text's order of the photos as it is.
        level = gallery.mean(0) @ neutral(self.text_vectors) * vectors.new_tensor([bool(x) for x in readings])
        return Products(torch.column_stack([vectors, level]), F.pad(gallery, (0, 1), value=1))

    def ranking(self, texts: Sequence[str], images: Sequence[str]) -> Scores:
        """Scores for ranking a gallery."""
        if self.name == "clauses":
            return self._by_clause(texts, images, negated_readings(texts), summed=False)
        embedded, k = self.model.encode_text(texts, self.overflow), self.model.curvature or FLAT
        if self.name == "entailment":  # how far off the axis of a text's cone the image lies
            return Planar(embedded, self._gallery(images), lambda text, image: -geometry.exterior_angle(text, image, k))
        return plain_scores(self.model.lift, embedded, self._gallery(images))

    def choices(self, options: Sequence[Sequence[str]], images: Sequence[str]) -> Scores:
        """Scores for choosing among each question's options, which stand in rows one question after another."""
        texts = [text for group in options for text in group]
        if self.name != "clauses":
            return self.ranking(texts, images)
        readings: list[Reading | None] = []
        for group in options:  # if one option negates, all are read alike
            read = list(map(read_query, group))
            readings += read if any(reading.negated for reading in read) else [None] * len(read)
        return self._by_clause(texts, images, readings, summed=True)

    def protocol(self, texts: Sequence[str], images: Sequence[str]) -> dict[str, Any]:
        """What a reader needs in order to compare a score with another."""
        context, lengths = self.model.context_length, self.model.token_lengths(texts) if self.overflow == "cut" else []
        return {
            "gallery": len(images),
            "texts": len(texts),
            "context_length": context,
            "overflow": self.overflow,
            "truncated_percent": round(100 * sum(length > context for length in lengths) / max(1, len(texts)), 2),
            "scorer": self.name,
        }
