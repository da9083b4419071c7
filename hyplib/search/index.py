"""An index of photos' vectors, which is searched by text, by photo, or by both."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hyplib.data.images import is_image
from hyplib.data.paths import absolute
from hyplib.errors import HyplibError
from hyplib.models.cache import FeatureCache
from hyplib.models.model import Model
from hyplib.search.copies import best_distinct
from hyplib.search.encoding import Vectors, encode_photos
from hyplib.search.folders import common_folder, folder_vectors
from hyplib.text.clauses import Reading, read_query, unread_negations

TEXT_WEIGHT = 1.0  # of the text, in a search by both a photo and a text


def _is_photo_path(query: str) -> bool:
    """Whether a query is the path of an image, and not a text.

    Without a space it counts even if there is no such file, so that a mistyped path is an error and not a search.
    """
    return is_image(Path(query).name) and (" " not in query or os.path.isfile(query))  # noqa: PTH113


def _describe_reading(reading: Reading | None) -> list[str]:
    """Notes for the user on how a text query was parsed."""
    notes = [str(reading) if reading and reading.negated else "one description, with nothing denied"]
    if reading and (words := unread_negations(reading)):
        notes.append(f"read as plain words: {', '.join(words)}. To leave a thing out, write -thing")
    return notes


@dataclass
class Index:
    """Photos and their vectors under one model."""

    model: Model
    images: list[str]
    vectors: Tensor  # as `Model.index_vectors` gives them, a row for each of `images`
    skipped: dict[str, str] = field(default_factory=dict)  # a photo that is left out -> the reason
    folder: Path | None = None  # holds all the photos. Pages show their paths within it

    @staticmethod
    def _of(model: Model, vectors: Vectors, skipped: dict[str, str]) -> "Index":
        if not vectors:
            raise HyplibError("There is no readable photo. Name a folder of JPEG, PNG or WebP files.")
        return Index(model, list(vectors), torch.cat(list(vectors.values())), skipped, common_folder(vectors))

    @staticmethod
    def build(
        model: Model, images: Sequence[str], store: FeatureCache | None = None, skip_unreadable: bool = False
    ) -> "Index":
        """Index `images`, encoding only the photos that `store` has not cached under their path, size and times."""
        return Index._of(model, *encode_photos(model, images, store or model.cache, skip_unreadable))

    @staticmethod
    def open(model: Model, folder: str | Path) -> "Index":
        """Index a folder of photos, or one that `embed` wrote. Only new or changed photos are encoded."""
        index = Index._of(model, *folder_vectors(model, Path(folder)))
        if index.folder and index.folder.is_relative_to(absolute(folder)):
            index.folder = absolute(folder)
        return index

    def _as_similarity(self, products: Tensor, query: Tensor) -> Tensor:
        """Convert inner products of index vectors to the model's similarity with the embedding `query`."""
        if self.model.lift.kind == "depth":
            # The products are cosines, which with the radii place each photo in a plane that also holds the query.
            angles = products.to(query.device).clamp(-1, 1).acos()
            photo_radius = self.model.lift.log_scale[0].exp()
            planar_photos = torch.view_as_real(torch.polar(photo_radius, angles))
            planar_query = query.new_tensor([[query.norm().item(), 0]])
            return self.model.similarity(planar_photos, planar_query)[:, 0]
        curvature = self.model.curvature
        if curvature is None:
            return products
        # The products are -cosh(sqrt(curvature) * distance).
        return -(-products).clamp_min(1).acosh() / math.sqrt(curvature)

    def _combined_scores(self, photo_scores: Tensor, text_scores: Tensor) -> Tensor:
        """Add the scores against a query photo and those against a query text.

        Photos lie far nearer to each other than to any text, so the text's scores are first scaled to the same spread.
        """
        scale = photo_scores.std(correction=0) / text_scores.std(correction=0).clamp_min(1e-9)
        # Without a cap, the query photo itself would win, whatever the text.
        third_best = best_distinct(photo_scores, 3, self.images, self.vectors)[-1][0]
        capped = photo_scores.clamp_max(photo_scores[third_best])
        return capped + TEXT_WEIGHT * scale * (text_scores - text_scores.max())

    def search(
        self, query: str = "", top: int = 10, scorer: str = "clauses", like: str | Path | None = None
    ) -> dict[str, Any]:
        """The best photos for a query of any length, for the photo `like`, or for both, with how the query was read.

        Copies of one photo are one result, and the answer's `copies` lists the other paths of each result.
        """
        text = query
        if like is None and _is_photo_path(query.strip()):
            like = query.strip()
            text = ""
        if like:  # as in: like this photo, "but at night"
            text = re.sub(r"^\s*(?:but|and)\s+", "", text, flags=re.IGNORECASE)
        has_text = bool(text.strip())
        if not (like or has_text):
            raise HyplibError("The query is empty. Describe the photo that you want.")

        notes = []
        embedding = None  # the query as a point in the model's space. A denial, or a photo with a text, is no point
        if has_text:
            scores = self.vectors @ self.model.query_vectors(text, scorer=scorer)[0].cpu()
            reading = read_query(text) if scorer == "clauses" else None
            if not (like or (reading and reading.negated)):
                embedding = self.model.encode_text(text)
            notes = _describe_reading(reading)
        if like:
            like = Path(like).expanduser()
            photo = self.model.encode_image([like])
            photo_scores = self.vectors @ self.model.lift.ranking_vectors(photo, query=True)[0].cpu()
            if has_text:
                scores = self._combined_scores(photo_scores, scores)
            else:
                scores = photo_scores
                embedding = photo
            notes.insert(0, f"like: {like.name}")

        best = best_distinct(scores, top, self.images, self.vectors)
        top_scores = scores[[rows[0] for rows in best]]
        if embedding is not None:
            top_scores = self._as_similarity(top_scores, embedding)
        paths = [[self.images[row] for row in rows] for rows in best]
        return {
            "query": query,
            "like": like and str(like),
            "reading": " | ".join(notes),
            "results": [
                {"image": copies[0], "score": score} for copies, score in zip(paths, top_scores.tolist(), strict=True)
            ],
            "copies": {first: others for first, *others in paths if others},
            "folder": self.folder and str(self.folder),
            "searched": len(self.images),
            "skipped": list(self.skipped),
        }
