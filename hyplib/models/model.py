"""The model that `hyplib.load` returns: two towers and a lift."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from hyplib import geometry
from hyplib.errors import unknown
from hyplib.files import digest
from hyplib.geometry.scores import FLAT
from hyplib.models.backbones import Backbone, weights_digest
from hyplib.models.blocks import SplitAttention
from hyplib.models.inputs import ImageInput, ImageSource
from hyplib.models.lift import Lift
from hyplib.models.towers import ImageTower, TextTower, TimmImageTower, Tower
from hyplib.text.captions import later_windows, window_weights


class Model(nn.Module):
    """Embeddings are tangent vectors at the origin, or a Euclidean model's raw features."""

    def __init__(self, backbone: Backbone, state: dict[str, Tensor]) -> None:
        super().__init__()
        clip, config = backbone.build(state), backbone.config
        self.backbone = backbone
        self.width: int = config["embed_dim"]
        # Context length is left out: the position table's digest covers it, and a stretch changes it.
        text_config = {key: value for key, value in config["text_cfg"].items() if key != "context_length"}
        text, vision = (
            json.dumps([part, config.get("quick_gelu")], sort_keys=True) for part in (text_config, config["vision_cfg"])
        )
        self.text = TextTower(clip.text, backbone.tokenizer, text)
        self.image = (TimmImageTower if hasattr(clip.visual, "trunk") else ImageTower)(
            clip.visual, backbone.image_reader, vision
        )
        self.lift = Lift("euclidean", self.width)
        self.logit_terms = {name: value.detach() for name, value in clip.named_parameters(recurse=False)}
        self.history: dict[str, Any] = {}  # how it was trained, as its checkpoint records it
        self.requires_grad_(False).eval()

    @property
    def device(self) -> torch.device:
        return self.text.device

    @property
    def context_length(self) -> int:
        return self.text.read.context

    @property
    def curvature(self) -> float | None:
        """None for a model that is scored by cosine, and 0 for a flat twin."""
        if self.lift.curvature is None:
            return None
        return found if (found := self.lift.curvature.item()) > 2 * FLAT else 0.0

    def token_lengths(self, texts: Sequence[str]) -> list[int]:
        return self.backbone.tokenizer.lengths(texts)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        modes = {module: module.training for module in self.modules()}
        try:
            self.eval()
            with torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def encode_batches(
        self, tower: Tower, items: Sequence[Any], stage: str = "pooled", compute: Callable[..., Tensor] | None = None
    ) -> Tensor:
        """`compute` (pooled features by default) over any number of items, through the cache: (n, rows, d)."""
        size = tower.batch_size
        # Sorted texts share their beginnings within a batch, and equal ones meet.
        order = sorted(range(len(items)), key=lambda i: getattr(items[i], "ids", ()))
        result = torch.empty(0, 1, self.width, device=self.device)
        with self._inference(), tqdm(total=len(items), desc="encoding", delay=5, leave=False, disable=None) as progress:
            # A GPU computes features faster than it can fetch them, but a photo would also have to be decoded.
            pays = tower.frozen and (tower.caching or (tower is self.image and tower.cache.limit))
            prefix = tower.output_prefix(stage) if pays else ""
            for start in range(0, len(items), size):
                rows = order[start : start + size]
                batch = torch.stack(tower.cached(prefix, [items[i] for i in rows], compute or tower.pooled_rows))
                result = result if start else batch.new_empty(len(items), *batch.shape[1:])
                result[rows] = batch
                progress.update(len(rows))
        return result

    def image_features(self, images: Iterable[ImageSource] | ImageSource) -> Tensor:
        """The backbone's features before the lift: (n, d)."""
        sources = [images] if isinstance(images, ImageSource) else images
        return self.encode_batches(self.image, [ImageInput.of(source) for source in sources])[:, 0]

    def region_features(self, images: Iterable[ImageSource]) -> Tensor:
        """(n, views, d) before the lift: the whole image and, where the tower pools by attention, parts of it."""
        return self.encode_batches(
            self.image, [ImageInput.of(source) for source in images], "regions", self.image.regions
        )

    def text_features(self, texts: Iterable[str] | str) -> Tensor:
        """The backbone's features before the lift, of texts cut at the context length: (m, d)."""
        return self.encode_batches(self.text, self.text.read([texts] if isinstance(texts, str) else list(texts)))[:, 0]

    @torch.no_grad()
    def encode_image(self, images: Iterable[ImageSource] | ImageSource) -> Tensor:
        """Paths or PIL images -> (n, d)."""
        return self.lift(self.image_features(images), "image")

    @torch.no_grad()
    def encode_text(self, texts: Iterable[str] | str, overflow: str | None = None) -> Tensor:
        """Texts -> (m, d). A text past the context is read in "windows" or "cut"; by default cut, with a warning."""
        if overflow not in (None, "cut", "windows"):
            raise unknown("overflow", overflow, ("cut", "windows"))
        texts = [texts] if isinstance(texts, str) else list(texts)
        items = self.text.read(texts)
        too_long = [i for i, item in enumerate(items) if item.length > self.context_length]
        if too_long and overflow is None:
            advice = 'Pass overflow="windows" to read them whole, or overflow="cut" to accept this.'
            warnings.warn(
                f"{len(too_long)} of {len(texts)} texts were cut at {self.context_length} tokens. {advice}",
                stacklevel=3,
            )
        if overflow != "windows" or not too_long:
            return self.lift(self.encode_batches(self.text, items)[:, 0], "text")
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
            midpoint = geometry.einstein_midpoint(embeddings, weights, self.curvature or FLAT)
        radius = (weights * embeddings.norm(dim=-1)).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)
        return F.normalize(midpoint, dim=-1) * radius

    def similarity(self, images: Tensor, texts: Tensor) -> Tensor:
        """(n, d), (m, d) -> (n, m); higher is closer: minus the geodesic distance, a cosine, or a Gromov product."""
        return self.lift.similarity(images, texts)

    def index_vectors(self, images: Iterable[ImageSource] | ImageSource) -> Tensor:
        """Vectors for any vector index: their inner product with `query_vectors` ranks as `similarity` does."""
        return self.lift.ranking_vectors(self.encode_image(images), query=False)

    def query_vectors(self, texts: Iterable[str] | str, overflow: str = "windows") -> Tensor:
        return self.lift.ranking_vectors(self.encode_text(texts, overflow), query=True)

    def fingerprint(self) -> str:
        """Equal for two models that give the same embeddings, wherever they were loaded from."""
        return digest(
            [
                weights_digest({k: v.cpu() for k, v in self.state_dict().items()}),
                self.lift.kind,
                self.text.description,
                self.image.description,
            ]
        )

    def share_states(self, layers: int) -> None:
        """Cache hidden states, so that models which differ only in the text tower's top `layers` share the rest."""
        self.image.kept_depth = len(self.image.blocks)
        self.text.shared_depth = max(0, len(self.text.blocks) - layers)
        tuned = self.history.get("settings", {}).get("layers") or layers
        self.text.kept_depth = max(self.text.shared_depth, len(self.text.blocks) - tuned)

    def open_clip_state(self) -> dict[str, Tensor]:
        """All weights under open_clip's names, with q, k and v fused again. Adapters must have been merged."""
        state = dict(self.logit_terms)
        for prefix, tower in (("text.", self.text), ("visual.", self.image)):
            weights = tower.inner.state_dict()
            for path, module in tower.inner.named_modules():
                if isinstance(module, SplitAttention):
                    weights = {name: value for name, value in weights.items() if not name.startswith(f"{path}.")}
                    weights |= {f"{path}.{name}": value for name, value in module.fused_state().items()}
            state |= {prefix + name: value for name, value in weights.items()}
        return {name: value.detach().cpu().contiguous() for name, value in state.items()}
