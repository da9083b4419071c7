"""Ways to score texts against images: by similarity, by entailment, or clause by clause."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyplib.errors import HyplibError
from hyplib.evaluation.ranking import Products, Scores
from hyplib.geometry import exterior_angle
from hyplib.geometry.scores import FLAT
from hyplib.models.clause_vectors import neutral_vector
from hyplib.models.lift import Lift
from hyplib.models.model import Model
from hyplib.models.queries import OBJECT_SCALE, clause_vectors, names_objects, negated_readings
from hyplib.text.clauses import Reading, read_query


class PlanarScores:
    """(texts, images) `Scores` from a function that depends only on two embeddings' radii and the angle between them.

    Two points and the origin span a plane. So `score` is called on their (..., 2) coordinates in it, not on all d.
    """

    def __init__(self, texts: Tensor, images: Tensor, score: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.cosines = Products(F.normalize(texts, dim=-1), F.normalize(images, dim=-1))
        self.text_radii = texts.norm(dim=-1)
        self.image_radii = images.norm(dim=-1)
        self.score = score
        self.shape = self.cosines.shape

    def _score(self, text_radii: Tensor, image_radii: Tensor, cosines: Tensor) -> Tensor:
        sines = (1 - cosines.square()).clamp_min(0).sqrt()
        text = torch.stack([text_radii, torch.zeros_like(text_radii)], dim=-1)
        image = image_radii[..., None] * torch.stack([cosines, sines], dim=-1)
        return self.score(text, image)

    def block(self, rows: slice, columns: slice) -> Tensor:
        return self._score(self.text_radii[rows, None], self.image_radii[columns], self.cosines.block(rows, columns))

    def pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self._score(self.text_radii[rows], self.image_radii[columns], self.cosines.pairs(rows, columns))


def plain_scores(lift: Lift, queries: Tensor, gallery: Tensor) -> Scores:
    """Scores that rank as the model's similarity does, except that a hierarchy model's texts rank by direction only."""
    return Products(lift.ranking_vectors(queries, query=True), lift.ranking_vectors(gallery, query=False))


@dataclass
class Scorer:
    """A model, with the choice of how it scores texts against images and how it reads long texts."""

    model: Model
    name: str = "plain"  # or one of a task's `extra_scorers`
    overflow: str = "windows"  # a text longer than the context is read in "windows", or "cut"
    _galleries: dict[tuple[str, ...], Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.name == "entailment" and self.model.curvature is None:
            raise HyplibError("The entailment scorer needs a hyperbolic model, and this one is Euclidean. Use plain.")

    def text_vectors(self, texts: Sequence[str]) -> Tensor:
        """The vectors that clause scoring adds up."""
        return self.model.query_vectors(texts, self.overflow, "plain", hubness=False)

    def _gallery(self, images: Sequence[str]) -> Tensor:
        """The images' embeddings. They are cached, since every perturbation of the captions is ranked against them."""
        key = tuple(images)
        if key not in self._galleries:
            self._galleries[key] = self.model.encode_image(images)
        return self._galleries[key]

    def _index_vectors(self, images: Sequence[str]) -> Tensor:
        return self.model.lift.ranking_vectors(self._gallery(images), query=False)

    def _ranking_by_clause(self, texts: Sequence[str], images: Sequence[str]) -> Scores:
        """Scores by which each text ranks the images as its query vector does."""
        gallery = self._index_vectors(images)
        readings = negated_readings(texts)
        vectors = clause_vectors(texts, readings, self.text_vectors)
        # Among thousands of captions, a list of objects would win images that it only partly describes. So
        # its scores are shrunk back towards the neutral text's mean score, which an extra coordinate adds.
        scales = vectors.new_tensor([OBJECT_SCALE if names_objects(reading) else 1 for reading in readings])
        offsets = gallery.mean(0) @ neutral_vector(self.text_vectors) * (1 - 1 / scales)
        vectors = vectors / scales[:, None] + self.model.hub_corrections(texts, self.overflow)
        return Products(torch.column_stack([vectors, offsets]), F.pad(gallery, (0, 1), value=1))

    def ranking(self, texts: Sequence[str], images: Sequence[str], hubness: bool = True) -> Scores:
        """(texts, images) scores for retrieval."""
        if self.name == "clauses":
            return self._ranking_by_clause(texts, images)
        return self.between(self.model.encode_text(texts, self.overflow, hubness), self._gallery(images))

    def between(self, embeddings: Tensor, gallery: Tensor) -> Scores:
        """Scores of texts' embeddings against those of a gallery, which may be images or texts."""
        if self.name == "cosine":
            return Products(F.normalize(embeddings, dim=-1), F.normalize(gallery, dim=-1))
        if self.name == "entailment":  # the nearer an image lies to the axis of a text's cone, the higher it scores
            curvature = self.model.curvature or FLAT
            return PlanarScores(embeddings, gallery, lambda text, image: -exterior_angle(text, image, curvature))
        return plain_scores(self.model.lift, embeddings, gallery)

    def choices(self, options: Sequence[Sequence[str]], images: Sequence[str]) -> Scores:
        """Scores for multiple choice. The rows are the first question's options, then the second's, and so on."""
        texts = [text for question_options in options for text in question_options]
        if self.name != "clauses":
            return self.ranking(texts, images, hubness=False)
        readings: list[Reading | None] = []
        for question_options in options:
            option_readings = [read_query(text) for text in question_options]
            # Options must be comparable, so if one has a negation, all are scored by clause.
            if any(reading.negated for reading in option_readings):
                readings += option_readings
            else:
                readings += [None] * len(question_options)
        return Products(clause_vectors(texts, readings, self.text_vectors, summed=True), self._index_vectors(images))

    def protocol(self, texts: Sequence[str], images: Sequence[str]) -> dict[str, Any]:
        """The conditions of a measurement, which a reader needs in order to compare one score with another."""
        context_length = self.model.context_length
        truncated = 0
        if self.overflow == "cut":
            truncated = sum(length > context_length for length in self.model.token_lengths(texts))
        return {
            "gallery": len(images),
            "texts": len(texts),
            "context_length": context_length,
            "overflow": self.overflow,
            "truncated_percent": round(100 * truncated / max(1, len(texts)), 2),
            "scorer": self.name,
        }
