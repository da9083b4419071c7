"""The model that `hyplib.load` returns."""

from collections.abc import Iterable, Sequence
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
    def encode_text(self, texts: Iterable[str] | str, overflow: str = "windows", hubness: bool = True) -> Tensor:
        """Texts -> (m, d).

        `overflow` is for texts that are longer than the context. "windows" splits such a text into pieces that fit
        and joins their embeddings. "cut" truncates it.

        The lift `hubness` holds back a text that suits many images. Where texts compete as equals, as class names and
        the options of a question do, pass `hubness=False`.
        """
        if overflow not in ("cut", "windows"):
            raise unknown("overflow", overflow, ("cut", "windows"))
        texts = [texts] if isinstance(texts, str) else list(texts)
        items = self.text.read(texts)
        too_long = [i for i, item in enumerate(items) if item.length > self.context_length]
        if overflow != "windows" or not too_long:
            return self.lift(self.encode_batches(self.cached_text, items), "text", hubness)

        def fits(window: str) -> bool:
            return self.token_lengths([window])[0] <= self.context_length

        # The first window of a text is the text itself, which the tower truncates.
        windows_by_text = [[text] for text in texts]
        for i in too_long:
            windows_by_text[i] += later_windows(texts[i], fits)
        all_windows = [window for windows in windows_by_text for window in windows]
        counts = [len(windows) for windows in windows_by_text]
        embeddings_by_text = self.encode_text(all_windows, "cut", hubness=False).split(counts)
        joined = []
        for windows, embeddings in zip(windows_by_text, embeddings_by_text, strict=True):
            weights = embeddings.new_tensor(window_weights(windows[0], windows[1:]))
            joined.append(self.join(embeddings, weights))
        whole_texts = torch.stack(joined)
        return self.lift.bank(whole_texts, "text") if self.lift.bank and hubness else whole_texts

    def join(self, embeddings: Tensor, weights: Tensor | None = None) -> Tensor:
        """Combine k embeddings into one: (..., k, d), (..., k) -> (..., d).

        The result has the direction of their weighted midpoint, but their mean radius, since a midpoint lies closer
        to the origin.
        """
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

    def query_vectors(
        self, texts: Iterable[str] | str, overflow: str = "windows", scorer: str = "clauses", hubness: bool = True
    ) -> Tensor:
        """A search vector for each text, to multiply with `index_vectors`.

        With the `scorer` "clauses", the vector of a text with a negation is built from what it affirms and denies.
        With "plain", every text is encoded as it stands. Either way, an image's scores with different texts compare.
        `overflow` and `hubness` are as for `encode_text`.
        """
        if scorer not in ("plain", "clauses"):
            raise unknown("scorer", scorer, ("plain", "clauses"))
        texts = [texts] if isinstance(texts, str) else list(texts)
        if scorer == "plain":
            return self.lift.ranking_vectors(self.encode_text(texts, overflow, hubness), query=True)
        self.token_lengths(texts)  # raises an error for an overlong text, before it reaches the parser
        encode = partial(self.query_vectors, overflow=overflow, scorer="plain", hubness=False)
        negated = {text: reading for text, reading in zip(texts, negated_readings(texts), strict=True) if reading}
        if not negated:
            return encode(texts, hubness=hubness)
        composed = clause_vectors(list(negated), list(negated.values()), encode)
        if hubness:
            composed = composed + self.hub_corrections(list(negated), overflow)
        plain = [text for text in texts if text not in negated]
        vectors = dict(zip([*negated, *plain], [*composed, *encode(plain, hubness=hubness)], strict=True))
        return torch.stack([vectors[text] for text in texts])

    @torch.no_grad()
    def hub_corrections(self, texts: Sequence[str], overflow: str = "windows") -> Tensor | float:
        """What the lift `hubness` adds to each text's plain query vector.

        A negated text gets the same, and not a sum over its clauses, which would amplify the differences among those.
        """
        if not self.lift.bank:
            return 0.0
        embeddings = self.encode_text(texts, overflow, hubness=False)
        moved = self.lift.bank(embeddings, "text")
        return self.lift.ranking_vectors(moved, query=True) - self.lift.ranking_vectors(embeddings, query=True)
