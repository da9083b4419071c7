"""Runs a tower through the feature cache, so that its frozen layers process each input only once."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyplib.models.blocks import Layout
from hyplib.models.cache import FeatureCache
from hyplib.models.towers import Features, States, Tower
from hyplib.models.weight_hashes import tensor_hashes


@dataclass
class CachedTower:
    """A wrapper that is called like its tower, but reads the outputs of frozen layers from the cache.

    It caches the final features of a frozen tower, and the hidden states after each number of blocks in `depths`,
    provided that everything below that depth is frozen.
    """

    tower: Tower
    cache: FeatureCache
    depths: Sequence[int] = ()

    @property
    def worth_caching(self) -> bool:
        """Whether to use the cache. A GPU runs frozen layers faster than it could fetch their output."""
        return self.cache.limit > 0 and self.tower.device.type != "cuda"

    def __call__(self, items: Sequence[Any], tokens: bool = False) -> Features:
        if self.worth_caching and self.tower.frozen:
            if not tokens:
                return Features(torch.cat(self.fetch(self.output_key("pooled"), items, self.pooled)))
            if self.depths and not self.tower.causal:  # a causal tower's inputs differ in length, and would not stack
                stacked = torch.stack(self.fetch(self.output_key("tokens"), items, self._pooled_and_tokens))
                mask = self.tower.token_mask(items, stacked.shape[1] - 1).to(stacked.device)
                return Features(pooled=stacked[:, 0], tokens=stacked[:, 1:], mask=mask)
        return self.tower(items, tokens, self.states(items))

    def pooled(self, items: Sequence[Any]) -> Tensor:
        """Compute the pooled features. The shape is (n, 1, d), since the cache stores a matrix for each item."""
        return self.tower(items, False, self.states(items)).pooled[:, None]

    def _pooled_and_tokens(self, items: Sequence[Any]) -> Tensor:
        """Compute each item's pooled feature, followed by its token features: (n, 1 + length, d)."""
        features = self.tower(items, True, self.states(items))
        return torch.cat([features.pooled[:, None], features.tokens], dim=1)

    def _frozen_depths(self) -> list[int]:
        """The depths at which hidden states can be cached now, in ascending order."""
        if not self.depths or not self.worth_caching:
            return []
        frozen_depths = []
        for depth in sorted(set(self.depths)):
            if depth > 0 and not any(parameter.requires_grad for parameter in self.tower.parameters_below(depth)):
                frozen_depths.append(depth)
        return frozen_depths

    def states(self, items: Sequence[Any], depths: list[int] | None = None) -> States:
        """The hidden states at the deepest cached depth. Missing ones are computed from the next deepest."""
        if depths is None:
            depths = self._frozen_depths()
        if not depths:
            return self.tower.stem(items)
        *lower_depths, depth = depths

        def compute(missing: list[Any]) -> list[Tensor]:
            x, layout, _ = self.tower.run_blocks(self.states(missing, lower_depths), stop=depth)
            return [padded[:length] for padded, length in zip(layout.pad(x), layout.lengths, strict=True)]

        sequences = self.fetch(self._states_key(depth), items, compute)
        lengths = [len(sequence) for sequence in sequences]
        return States(torch.cat(sequences), Layout(lengths, self.tower.device), depth)

    def fetch(
        self, prefix: str, items: Sequence[Any], compute: Callable[[list[Any]], Iterable[Tensor]]
    ) -> list[Tensor]:
        """Return a matrix for each item, and `compute` only the ones that the cache lacks.

        An item's cache key is `prefix` plus `item.key`. An empty `prefix` bypasses the cache.
        """
        cache = self.cache if prefix else FeatureCache(limit=0)
        items_by_key = {prefix + item.key: item for item in items}
        keys = list(items_by_key)
        matrices = {key: matrix for key, matrix in zip(keys, cache.get(keys), strict=True) if matrix is not None}
        missing_keys = [key for key in keys if key not in matrices]
        computed: dict[str, Tensor] = {}
        with torch.no_grad():
            for start in range(0, len(missing_keys), self.tower.batch_size):
                batch_keys = missing_keys[start : start + self.tower.batch_size]
                batch = [items_by_key[key] for key in batch_keys]
                computed.update(zip(batch_keys, compute(batch), strict=True))
        cache.put(computed)
        matrices |= computed
        return [matrices[prefix + item.key].to(self.tower.device, torch.float32) for item in items]

    def _key_prefix(self, stage: str, parameters: Iterable[Tensor]) -> str:
        """A hash of everything that a cached value depends on, apart from the input itself."""
        device = self.tower.device.type
        precision = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        settings = [
            self.tower.description,
            stage,
            device,
            precision,
            torch.backends.cuda.matmul.fp32_precision,
            getattr(self.tower.read, "colour_profiles", None),
        ]
        weight_hashes = tensor_hashes(parameters, use_cache=True)
        return hashlib.sha256(repr([settings, weight_hashes]).encode()).hexdigest()[:32]

    def _states_key(self, depth: int) -> str:
        """The key prefix of the hidden states after `depth` blocks."""
        return self._key_prefix("states", self.tower.parameters_below(depth))

    def output_key(self, stage: str) -> str:
        """The key prefix of the tower's final features. `stage` is "pooled" or "tokens"."""
        adapter_scales = [block.attn.q.scaling for block in self.tower.blocks if hasattr(block.attn.q, "scaling")]
        return self._key_prefix(f"{stage} {adapter_scales}", self.tower.parameters())

    def skip_decoding_prefix(self) -> str:
        """The key prefix under which a cached input need not be decoded. It is empty if nothing is cached."""
        if depths := self._frozen_depths():
            return self._states_key(depths[-1])
        return self.output_key("pooled") if self.worth_caching and self.tower.frozen else ""
