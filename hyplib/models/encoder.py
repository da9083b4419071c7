"""Two towers and a lift: all of a model that training needs."""

import copy
import json
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from hyplib.files import json_hash
from hyplib.geometry.scores import FLAT
from hyplib.models.architecture import Backbone
from hyplib.models.blocks import SplitAttention
from hyplib.models.cache import FeatureCache
from hyplib.models.cached_tower import CachedTower
from hyplib.models.inputs import ImageInput, ImageLike
from hyplib.models.lift import Lift
from hyplib.models.towers import ImageTower, TextTower, TimmImageTower
from hyplib.models.weight_hashes import format1_hash, state_hashes


class DualEncoder(nn.Module):
    """Embeddings are tangent vectors at the origin, or a Euclidean model's raw features."""

    bf16 = False  # whether the towers encode in it. Lifts and scores never do

    def __init__(self, backbone: Backbone, state: dict[str, Tensor]) -> None:
        super().__init__()
        clip, config = backbone.build(state), backbone.config
        self.backbone = backbone
        self.width: int = config["embed_dim"]
        # Context length is left out: the position table's digest covers it, and a stretch changes it.
        text_config = {key: value for key, value in config["text_cfg"].items() if key != "context_length"}
        quick_gelu = config.get("quick_gelu")
        self.text = TextTower(clip.text, backbone.tokenizer, json.dumps([text_config, quick_gelu], sort_keys=True))
        kind = TimmImageTower if hasattr(clip.visual, "trunk") else ImageTower
        described = json.dumps([config["vision_cfg"], quick_gelu], sort_keys=True)
        self.image = kind(clip.visual, backbone.image_reader, described)
        self.cache = FeatureCache()
        self.cached_text, self.cached_image = CachedTower(self.text, self.cache), CachedTower(self.image, self.cache)
        self.lift = Lift("euclidean", self.width)
        self.logit_terms = {name: value.detach() for name, value in clip.named_parameters(recurse=False)}
        self.history: dict[str, Any] = {}  # how it was trained, as its checkpoint records it
        self.trained_on = np.empty(0, np.uint64)  # marks of the photos and groups that it has trained on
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
    def inference(self) -> Iterator[None]:
        """No dropout and no graph, until the block ends."""
        modes = {module: module.training for module in self.modules()}
        try:
            self.eval()
            with torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def encode_batches(self, cached: CachedTower, items: Sequence[Any]) -> Tensor:
        """The features of any number of items, through the cache: (n, d)."""
        tower = cached.tower
        # Sorted texts share their beginnings within a batch, and equal ones meet.
        order = sorted(range(len(items)), key=lambda i: getattr(items[i], "ids", ()))
        result = torch.empty(len(items), self.width, device=self.device)
        parts = [order[start : start + tower.batch_size] for start in range(0, len(items), tower.batch_size)]
        precision = torch.autocast(self.device.type, torch.bfloat16) if self.bf16 else nullcontext()
        progress = tqdm(total=len(items), desc="encoding", delay=5, leave=False, disable=None)
        with self.inference(), precision, progress:
            # Even on a GPU a photo's features are worth fetching, for that spares decoding it.
            worth_caching = tower.frozen and (cached.worth_caching or (tower is self.image and self.cache.limit))
            key = cached.output_key("pooled") if worth_caching else ""
            batches: Iterable[list[Any]] = ([items[i] for i in rows] for rows in parts)
            if tower is self.image:
                batches = self._decoded_ahead(batches, {key, cached.entry_key()} - {""})
            for rows, batch in zip(parts, batches, strict=True):
                result[rows] = torch.cat(cached.fetch(key, batch, cached.pooled))
                progress.update(len(rows))
        return result

    def _decoded_ahead(self, batches: Iterable[list[ImageInput]], keys: set[str]) -> Iterator[list[ImageInput]]:
        """While the tower works on a batch, threads decode the next, but for the photos cached under one of `keys`."""

        def decoded(item: ImageInput, is_cached: bool) -> ImageInput:
            return item if is_cached else replace(item, pixels=self.image.read(item.source))

        def begin(batch: list[ImageInput]) -> Iterator[ImageInput]:
            held = np.zeros(len(batch), bool)
            for key in keys:
                held |= self.cache.holds([key + item.key for item in batch])
            return pool.map(decoded, batch, held)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            begun = map(begin, batches)
            current = next(begun, None)
            while current is not None:
                following = next(begun, None)
                yield list(current)
                current = following

    def image_features(self, images: Iterable[ImageLike] | ImageLike) -> Tensor:
        """The backbone's features before the lift: (n, d)."""
        sources = [images] if isinstance(images, ImageLike) else images
        return self.encode_batches(self.cached_image, [ImageInput.of(source) for source in sources])

    def text_features(self, texts: Iterable[str] | str) -> Tensor:
        """The backbone's features before the lift, of texts cut at the context length: (m, d)."""
        return self.encode_batches(self.cached_text, self.text.read([texts] if isinstance(texts, str) else list(texts)))

    def similarity(self, images: Tensor, texts: Tensor) -> Tensor:
        """(n, d), (m, d) -> (n, m); higher is closer: minus the geodesic distance, a cosine, or a Gromov product."""
        return self.lift.similarity(images, texts)

    def fingerprint(self, format1: bool = False) -> str:
        """Equal for two models of the same weights, towers and tokenizer, wherever they were loaded from."""
        described = [self.lift.kind, self.text.description, self.image.description]
        if format1:
            return json_hash([format1_hash(self.state_dict()), *described])
        return json_hash([state_hashes(self.state_dict()), *described, self.backbone.tokenizer.fingerprint])

    def share_states(self, layers: int) -> None:
        """Cache hidden states, so that models which differ only in the text tower's top `layers` share the rest."""
        tuned, depth = self.history.get("settings", {}).get("layers") or layers, len(self.text.blocks)
        self.cached_text.depths = [depth - layers, depth - min(tuned, layers)]
        self.cached_image.depths = [len(self.image.blocks)]

    def frozen_copy(self) -> Self:
        """The model as it is now, whatever then trains. It takes no memory for weights that are frozen already."""
        copies: dict[int, Any] = {id(part): part for part in (self.backbone, self.backbone.tokenizer, self.cache)}
        for parameter in self.parameters():
            values = parameter.detach().clone() if parameter.requires_grad else parameter.detach()
            copies[id(parameter)] = nn.Parameter(values, requires_grad=False)
        return copy.deepcopy(self, copies).eval()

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
