"""What frozen layers compute is computed once. It is kept in one SQLite file, so runs can share it."""

import hashlib
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyplib.errors import HyplibError
from hyplib.files import cache_folder, digest, make_folder
from hyplib.models.backbones import tensor_digests
from hyplib.models.blocks import Layout
from hyplib.models.towers import Features, States, Tower
from hyplib.source import package_code

SCHEMA = "CREATE TABLE IF NOT EXISTS features (key TEXT UNIQUE, width INTEGER, value BLOB)"
# Keys begin with the code that decodes and encodes, so that an edit to it misses the cache. Old entries age out.
_KEY = f"'{digest(package_code(['hyplib.models.towers']))}' || ?"
_SELECT = "SELECT {} FROM features WHERE key = " + _KEY
_USED = (
    "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)
_DROP_OLDEST = "DELETE FROM features WHERE rowid = (SELECT min(rowid) FROM features)"


def _seal(key: str, width: int, values: bytes | memoryview) -> bytes:
    return zlib.crc32(values, zlib.crc32(f"{key} {width}".encode())).to_bytes(4)


def _opened(key: str, width: int, entry: bytes) -> Tensor | None:
    if entry[-4:] != _seal(key, width, values := memoryview(entry)[:-4]):
        return None
    return torch.from_numpy(np.frombuffer(values, "<f4").copy()).view(-1, width)


def _default_limit() -> float:
    try:
        return float(os.environ.get("HYPLIB_CACHE_GB") or 20) * 1e9
    except ValueError as error:
        raise HyplibError("HYPLIB_CACHE_GB must be a number of gigabytes, such as 20, or 0 for no cache.") from error


@dataclass
class FeatureCache:
    """Float32 matrices by key. Past `limit` bytes the oldest go first; a limit of 0 turns the cache off.

    A damaged entry counts as missing, so it is computed again.
    """

    folder: Path = field(default_factory=cache_folder)
    limit: float = field(default_factory=_default_limit)

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        # A connection for each use, since one cannot cross into a data loader's workers.
        path = self.folder / "features-v1.sqlite"
        try:
            make_folder(self.folder)
            with closing(sqlite3.connect(path, timeout=600)) as database, database:
                database.execute(SCHEMA)
                yield database
        except (OSError, sqlite3.Error) as error:
            raise HyplibError(f"Cannot use the cache {path} ({error}). Delete it, or set HYPLIB_CACHE.") from error

    def holds(self, keys: Sequence[str]) -> list[bool]:
        if not self.limit:
            return [False] * len(keys)
        with self._database() as database:
            return [bool(database.execute(_SELECT.format(1), (key,)).fetchone()) for key in keys]

    def get(self, keys: Sequence[str]) -> list[Tensor | None]:
        if not self.limit:
            return [None] * len(keys)
        with self._database() as database:
            rows = (database.execute(_SELECT.format("width, value"), (key,)).fetchone() or (0, b"") for key in keys)
            return [_opened(key, *row) for key, row in zip(keys, rows, strict=True)]

    def put(self, entries: Mapping[str, Tensor]) -> None:
        if not self.limit or not entries:
            return
        rows = [(key, x.shape[-1], x.detach().float().cpu().numpy().tobytes()) for key, x in entries.items()]
        with self._database() as database:
            for row in rows:
                database.execute(f"REPLACE INTO features VALUES ({_KEY}, ?, ?)", (*row[:2], row[2] + _seal(*row)))
                while database.execute(_USED).fetchone()[0] > self.limit:
                    if not database.execute(_DROP_OLDEST).rowcount:
                        break


@dataclass
class CachedTower:
    """Is called as its tower is, but takes from the cache whatever frozen layers have computed before."""

    tower: Tower
    cache: FeatureCache
    depths: Sequence[int] = ()  # hidden states are kept after so many blocks, where those are frozen

    @property
    def pays(self) -> bool:
        """A GPU runs frozen layers faster than it could fetch their output."""
        return self.cache.limit > 0 and self.tower.device.type != "cuda"

    def __call__(self, items: Sequence[Any], tokens: bool = False) -> Features:
        if self.pays and self.tower.frozen and not tokens:
            return Features(torch.cat(self.fetch(self.output_key("pooled"), items, self.pooled)))
        if self.pays and self.tower.frozen and self.depths and not self.tower.causal:  # so all have one length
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
        depths = sorted({depth for depth in self.depths if depth > 0 and self.pays})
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
        return hashlib.sha256(repr([parts, tensor_digests(parameters, remembered=True)]).encode()).hexdigest()[:32]

    def output_key(self, stage: str) -> str:
        adapter_scales = [block.attn.q.scaling for block in self.tower.blocks if hasattr(block.attn.q, "scaling")]
        return self._key(f"{stage} {adapter_scales}", self.tower.parameters())

    def entry_key(self) -> str:
        """An input that the cache holds under this key need not be decoded. It is empty if nothing is cached."""
        if depths := self._frozen_depths():
            return self._key("states", self.tower.parameters_below(depths[-1]))
        return self.output_key("pooled") if self.pays and self.tower.frozen else ""
