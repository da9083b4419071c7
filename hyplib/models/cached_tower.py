"""Runs a tower, and takes from the feature cache what its frozen layers have computed before."""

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
    """Is called as its tower is, but takes from the cache whatever frozen layers have computed before."""

    tower: Tower
    cache: FeatureCache
    depths: Sequence[int] = ()  # hidden states are kept after so many blocks, where those are frozen

    @property
    def worth_caching(self) -> bool:
        """A GPU runs frozen layers faster than it could fetch their output."""
        return self.cache.limit > 0 and self.tower.device.type != "cuda"

    def __call__(self, items: Sequence[Any], tokens: bool = False) -> Features:
        if self.worth_caching and self.tower.frozen and not tokens:
            return Features(torch.cat(self.fetch(self.output_key("pooled"), items, self.pooled)))
        if self.worth_caching and self.tower.frozen and self.depths and not self.tower.causal:  # so all have one length
            both = torch.stack(self.fetch(self.output_key("tokens"), items, self._pooled_and_tokens))
            return Features(both[:, 0], both[:, 1:], self.tower.token_mask(items, both.shape[1] - 1).to(both.device))
        return self.tower(items, tokens, self.states(items))

    def pooled(self, items: Sequence[Any]) -> Tensor:
        """(n, 1, d), since the cache holds matrices."""
        return self.tower(items, False, self.states(items)).pooled[:, None]

    def _pooled_and_tokens(self, items: Sequence[Any]) -> Tensor:
        found = self.tower(items, True, self.states(items))
        return torch.cat([found.pooled[:, None], found.tokens], dim=1)

    def _frozen_depths(self) -> list[int]:
        depths = sorted({depth for depth in self.depths if depth > 0 and self.worth_caching})
        return [depth for depth in depths if not any(p.requires_grad for p in self.tower.parameters_below(depth))]

    def states(self, items: Sequence[Any], depths: list[int] | None = None) -> States:
        """The deepest states that are kept. Those that the cache lacks are computed from the next deepest."""
        depths = self._frozen_depths() if depths is None else depths
        if not depths:
            return self.tower.stem(items)
        *lower, depth = depths

        def compute(missing: list[Any]) -> list[Tensor]:
            x, layout, _ = self.tower.run_blocks(self.states(missing, lower), stop=depth)
            return [row[:length] for row, length in zip(layout.pad(x), layout.lengths, strict=True)]

        rows = self.fetch(self._key("states", self.tower.parameters_below(depth)), items, compute)
        return States(torch.cat(rows), Layout([len(row) for row in rows], self.tower.device), depth)

    def fetch(self, key: str, items: Sequence[Any], compute: Callable[[list[Any]], Iterable[Tensor]]) -> list[Tensor]:
        """A matrix for each item, computing only those that the cache lacks. An empty `key` passes it by."""
        cache = self.cache if key else FeatureCache(limit=0)
        unique = {key + item.key: item for item in items}
        found = {name: x for name, x in zip(unique, cache.get(list(unique)), strict=True) if x is not None}
        missing, fresh = [name for name in unique if name not in found], dict[str, Tensor]()
        with torch.no_grad():
            for start in range(0, len(missing), self.tower.batch_size):
                names = missing[start : start + self.tower.batch_size]
                fresh |= zip(names, compute([unique[name] for name in names]), strict=True)
        cache.put(fresh)
        found |= fresh
        return [found[key + item.key].to(self.tower.device, torch.float32) for item in items]

    def _key(self, stage: str, parameters: Iterable[Tensor]) -> str:
        """The start of a key: all that a feature depends on, apart from the input itself."""
        device = self.tower.device.type
        precision = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        parts = [self.tower.description, stage, device, precision, torch.backends.cuda.matmul.fp32_precision]
        parts.append(getattr(self.tower.read, "colour_profiles", None))
        return hashlib.sha256(repr([parts, tensor_hashes(parameters, remembered=True)]).encode()).hexdigest()[:32]

    def output_key(self, stage: str) -> str:
        adapter_scales = [block.attn.q.scaling for block in self.tower.blocks if hasattr(block.attn.q, "scaling")]
        return self._key(f"{stage} {adapter_scales}", self.tower.parameters())

    def entry_key(self) -> str:
        """An input that the cache holds under this key need not be decoded. It is empty if nothing is cached."""
        if depths := self._frozen_depths():
            return self._key("states", self.tower.parameters_below(depths[-1]))
        return self.output_key("pooled") if self.worth_caching and self.tower.frozen else ""
