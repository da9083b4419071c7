"""The model that `hyplib.load` returns."""

from collections.abc import Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from hyplib.errors import unknown
from hyplib.geometry.kernels import einstein_midpoint
from hyplib.geometry.scores import FLAT
from hyplib.models.encoder import DualEncoder
from hyplib.models.inputs import ImageLike
from hyplib.models.queries import clause_vectors, negated_readings
from hyplib.text.captions import later_windows, window_weights


class Model(DualEncoder):
    """A dual encoder that also embeds texts of any length, and gives vectors for search."""

    @torch.no_grad()
    def encode_image(self, images: Iterable[ImageLike] | ImageLike) -> Tensor:
        """Paths or PIL images -> (n, d)."""
        return self.lift(self.image_features(images), "image")

    @torch.no_grad()
    def encode_text(self, texts: Iterable[str] | str, overflow: str = "windows") -> Tensor:
        """Texts -> (m, d). A text past the context is read whole, in "windows", or else is "cut"."""
        if overflow not in ("cut", "windows"):
            raise unknown("overflow", overflow, ("cut", "windows"))
        texts = [texts] if isinstance(texts, str) else list(texts)
        items = self.text.read(texts)
        too_long = [i for i, item in enumerate(items) if item.length > self.context_length]
        if overflow != "windows" or not too_long:
            return self.lift(self.encode_batches(self.cached_text, items), "text")
        pieces = [[text] for text in texts]
        for i in too_long:
            pieces[i] += later_windows(texts[i], lambda piece: self.token_lengths([piece])[0] <= self.context_length)
        embedded = self.encode_text([piece for group in pieces for piece in group], "cut")
        groups = embedded.split([len(group) for group in pieces])
        weights = (embedded.new_tensor(window_weights(text, later)) for text, *later in pieces)
        return torch.stack(list(map(self.join, groups, weights)))

    def join(self, embeddings: Tensor, weights: Tensor | None = None) -> Tensor:
        """(..., k, d) -> (..., d): the midpoint's direction at the mean radius, for the midpoint itself lies inward."""
        if embeddings.shape[-2] == 1:
            return embeddings[..., 0, :]
        weights = torch.ones_like(embeddings[..., 0]) if weights is None else weights
        if self.curvature is None:
            midpoint = (weights[..., None] * F.normalize(embeddings, dim=-1)).sum(-2)
        else:
            midpoint = einstein_midpoint(embeddings, weights, self.curvature or FLAT)
        radius = (weights * embeddings.norm(dim=-1)).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)
        return F.normalize(midpoint, dim=-1) * radius

    def index_vectors(self, images: Iterable[ImageLike] | ImageLike) -> Tensor:
        """Vectors for any vector index: their inner product with `query_vectors` ranks as `similarity` does."""
        return self.lift.ranking_vectors(self.encode_image(images), query=False)

    def query_vectors(self, texts: Iterable[str] | str, overflow: str = "windows", scorer: str = "clauses") -> Tensor:
        """One vector a text. Unless `scorer` is "plain", that of a text with a negation is built from its clauses."""
        if scorer not in ("plain", "clauses"):
            raise unknown("scorer", scorer, ("plain", "clauses"))
        texts = [texts] if isinstance(texts, str) else list(texts)
        if scorer == "plain":
            return self.lift.ranking_vectors(self.encode_text(texts, overflow), query=True)
        self.token_lengths(texts)  # refuses a text past the limit before it is parsed
        encode = partial(self.query_vectors, overflow=overflow, scorer="plain")
        return clause_vectors(texts, negated_readings(texts), encode)
