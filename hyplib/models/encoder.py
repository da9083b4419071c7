"""`DualEncoder`: a text tower, an image tower and a lift. Training needs no more of a model than this."""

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
    """A CLIP-style model whose towers give *features*, which its lift turns into *embeddings*.

    Embeddings are tangent vectors at the origin of hyperbolic space. A Euclidean model's are its raw features.
    """

    bf16 = False  # whether the towers encode in bfloat16. Lifts and scores never do

    def __init__(self, backbone: Backbone, state: dict[str, Tensor]) -> None:
        super().__init__()
        clip = backbone.build(state)
        config = backbone.config
        self.backbone = backbone
        self.width: int = config["embed_dim"]

        quick_gelu = config.get("quick_gelu")
        # The context length is left out, since stretching changes it and the position table's hash covers it.
        text_config = {key: value for key, value in config["text_cfg"].items() if key != "context_length"}
        text_description = json.dumps([text_config, quick_gelu], sort_keys=True)
        self.text = TextTower(clip.text, backbone.tokenizer, text_description)
        image_tower_class = TimmImageTower if hasattr(clip.visual, "trunk") else ImageTower
        image_description = json.dumps([config["vision_cfg"], quick_gelu], sort_keys=True)
        self.image = image_tower_class(clip.visual, backbone.image_reader, image_description)

        self.cache = FeatureCache()
        self.cached_text = CachedTower(self.text, self.cache)
        self.cached_image = CachedTower(self.image, self.cache)
        self.lift = Lift("paper" if backbone.scaled_lift else "euclidean", self.width)
        self.lift.load_state_dict(backbone.scaled_lift, strict=False)
        # The backbone's logit scale and bias, which checkpoints and exports carry along.
        self.logit_terms = {name: value.detach() for name, value in clip.named_parameters(recurse=False)}
        self.history: dict[str, Any] = {}  # how it was trained, as its checkpoint records it
        self.trained_on = np.empty(0, np.uint64)  # hashes of the images and groups that it was trained on
        self.requires_grad_(False).eval()

    @property
    def device(self) -> torch.device:
        return self.text.device

    @property
    def context_length(self) -> int:
        return self.text.read.context

    @property
    def curvature(self) -> float | None:
        """k, for a space of curvature -k. It is None for a model scored by cosine, and 0 for one in flat space."""
        if self.lift.curvature is None:
            return None
        curvature = self.lift.curvature.item()
        return curvature if curvature > 2 * FLAT else 0.0

    def token_lengths(self, texts: Sequence[str]) -> list[int]:
        """The number of tokens in each text, before it is truncated or padded."""
        return self.backbone.tokenizer.lengths(texts)

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Turn off dropout and gradients within the block, and then restore each module's mode."""
        modes = {module: module.training for module in self.modules()}
        try:
            self.eval()
            with torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def encode_batches(self, cached: CachedTower, items: Sequence[Any]) -> Tensor:
        """Encode any number of a tower's inputs, in batches and through the cache. Returns their features: (n, d)."""
        tower = cached.tower
        # Sorting puts texts with a common prefix, and duplicates, in one batch, where they share computation.
        order = sorted(range(len(items)), key=lambda i: getattr(items[i], "ids", ()))
        batch_rows = [order[start : start + tower.batch_size] for start in range(0, len(items), tower.batch_size)]
        features = torch.empty(len(items), self.width, device=self.device)
        precision = torch.autocast(self.device.type, torch.bfloat16) if self.bf16 else nullcontext()
        progress = tqdm(total=len(items), desc="encoding", delay=5, leave=False, disable=None)
        with self.inference(), precision, progress:
            # An image's features are worth caching even on a GPU, because a cached image need not be decoded.
            worth_caching = tower.frozen and (cached.worth_caching or (tower is self.image and self.cache.limit))
            prefix = cached.output_key("pooled") if worth_caching else ""
            batches: Iterable[list[Any]] = ([items[i] for i in rows] for rows in batch_rows)
            if tower is self.image:
                batches = self._prefetch_images(batches, {prefix, cached.skip_decoding_prefix()} - {""})
            for rows, batch in zip(batch_rows, batches, strict=True):
                features[rows] = torch.cat(cached.fetch(prefix, batch, cached.pooled))
                progress.update(len(rows))
        return features

    def _prefetch_images(self, batches: Iterable[list[ImageInput]], prefixes: set[str]) -> Iterator[list[ImageInput]]:
        """Yield the batches with their pixels. Threads decode the next batch while the tower works on this one.

        An image that is cached under one of the key `prefixes` is not decoded.
        """

        def decode(item: ImageInput, is_cached: bool) -> ImageInput:
            return item if is_cached else replace(item, pixels=self.image.read(item.source))

        def start_decoding(batch: list[ImageInput]) -> Iterator[ImageInput]:
            is_cached = np.zeros(len(batch), bool)
            for prefix in prefixes:
                is_cached |= self.cache.contains([prefix + item.key for item in batch])
            return pool.map(decode, batch, is_cached)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            decoding = map(start_decoding, batches)  # lazy: each `next` starts one batch
            current = next(decoding, None)
            while current is not None:
                following = next(decoding, None)
                yield list(current)
                current = following

    def image_features(self, images: Iterable[ImageLike] | ImageLike) -> Tensor:
        """The backbone's features before the lift: (n, d)."""
        sources = [images] if isinstance(images, ImageLike) else images
        return self.encode_batches(self.cached_image, [ImageInput.of(source) for source in sources])

    def text_features(self, texts: Iterable[str] | str) -> Tensor:
        """The backbone's features before the lift: (m, d). Texts are truncated to the context length."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        return self.encode_batches(self.cached_text, self.text.read(texts))

    def similarity(self, images: Tensor, texts: Tensor) -> Tensor:
        """(n, d), (m, d) -> (n, m); higher is closer: minus the geodesic distance, a cosine, or a Gromov product."""
        return self.lift.similarity(images, texts)

    def fingerprint(self, format1: bool = False) -> str:
        """A hash of the weights, the towers' settings and the tokenizer, wherever the model was loaded from.

        With `format1` it is the hash that files of format 1 recorded.
        """
        descriptions = [self.lift.kind, self.text.description, self.image.description]
        if format1:
            return json_hash([format1_hash(self.state_dict()), *descriptions])
        return json_hash([state_hashes(self.state_dict()), *descriptions, self.backbone.tokenizer.fingerprint])

    def cache_hidden_states(self, layers: int) -> None:
        """Cache hidden states, so that models which differ only in the text tower's top `layers` share the rest."""
        tuned_layers = self.history.get("settings", {}).get("layers") or layers
        depth = len(self.text.blocks)
        self.cached_text.depths = [depth - layers, depth - min(tuned_layers, layers)]
        self.cached_image.depths = [len(self.image.blocks)]

    def frozen_copy(self) -> Self:
        """A frozen snapshot that later training does not change. It shares the weights that are frozen already."""
        # `deepcopy` takes an object from its memo instead of copying it.
        memo: dict[int, Any] = {id(part): part for part in (self.backbone, self.backbone.tokenizer, self.cache)}
        for parameter in self.parameters():
            values = parameter.detach().clone() if parameter.requires_grad else parameter.detach()
            memo[id(parameter)] = nn.Parameter(values, requires_grad=False)
        return copy.deepcopy(self, memo).eval()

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
