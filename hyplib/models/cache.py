"""What frozen layers compute is computed once. It is kept in one SQLite file, so runs can share it."""

import os
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hyplib.code_hashes import package_code
from hyplib.errors import HyplibError
from hyplib.files import cache_folder, json_hash, make_folder

SCHEMA = "CREATE TABLE IF NOT EXISTS features (key TEXT UNIQUE, width INTEGER, value BLOB)"
# Keys begin with the code that decodes and encodes, so that an edit to it misses the cache. Old entries age out.
_KEY = f"'{json_hash(package_code(['hyplib.models.towers']))}' || ?"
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
