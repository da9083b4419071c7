"""A cache on disk for the outputs of frozen layers. It is one SQLite file, so runs and processes can share it."""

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
# The SQL for a stored key. It starts with a hash of the code that preprocesses and encodes inputs, so an edit to that
# code invalidates the cache. Stale entries are evicted in their turn.
_KEY = f"'{json_hash(package_code(['hyplib.models.cached_tower']))}' || ?"
_SELECT = "SELECT {} FROM features WHERE key = " + _KEY
_BYTES_USED = (
    "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)
_DROP_OLDEST = "DELETE FROM features WHERE rowid = (SELECT min(rowid) FROM features)"


def _checksum(key: str, width: int, values: bytes | memoryview) -> bytes:
    """A four-byte CRC of a whole entry. It is stored after the values."""
    header_crc = zlib.crc32(f"{key} {width}".encode())
    return zlib.crc32(values, header_crc).to_bytes(4)


def _decode(key: str, width: int, blob: bytes) -> Tensor | None:
    """The matrix in a stored blob, or None if its checksum is wrong."""
    values = memoryview(blob)[:-4]
    if blob[-4:] != _checksum(key, width, values):
        return None
    return torch.from_numpy(np.frombuffer(values, "<f4").copy()).view(-1, width)


def _default_limit() -> float:
    try:
        return float(os.environ.get("HYPLIB_CACHE_GB") or 20) * 1e9
    except ValueError as error:
        raise HyplibError("HYPLIB_CACHE_GB must be a number of gigabytes, such as 20, or 0 for no cache.") from error


@dataclass
class FeatureCache:
    """Float32 matrices by key. Above `limit` bytes the oldest entries are evicted; a limit of 0 turns the cache off.

    A damaged entry counts as missing, so it is computed again.
    """

    folder: Path = field(default_factory=cache_folder)
    limit: float = field(default_factory=_default_limit)

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        # Each use opens a new connection, because a data loader's workers cannot inherit one.
        path = self.folder / "features-v1.sqlite"
        try:
            make_folder(self.folder)
            with closing(sqlite3.connect(path, timeout=600)) as database, database:
                database.execute(SCHEMA)
                yield database
        except (OSError, sqlite3.Error) as error:
            raise HyplibError(f"Cannot use the cache {path} ({error}). Delete it, or set HYPLIB_CACHE.") from error

    def contains(self, keys: Sequence[str]) -> list[bool]:
        """Whether each key has an entry. Checksums are not verified."""
        if not self.limit:
            return [False] * len(keys)
        with self._database() as database:
            return [bool(database.execute(_SELECT.format(1), (key,)).fetchone()) for key in keys]

    def get(self, keys: Sequence[str]) -> list[Tensor | None]:
        """The matrix of each key, or None where it is missing or damaged."""
        if not self.limit:
            return [None] * len(keys)
        matrices = []
        with self._database() as database:
            for key in keys:
                row = database.execute(_SELECT.format("width, value"), (key,)).fetchone()
                matrices.append(_decode(key, *row) if row else None)
        return matrices

    def put(self, entries: Mapping[str, Tensor]) -> None:
        """Store matrices by key, and evict the oldest entries while the cache is over its limit."""
        if not self.limit or not entries:
            return
        rows = []
        for key, matrix in entries.items():
            values = matrix.detach().float().cpu().numpy().tobytes()
            rows.append((key, matrix.shape[-1], values))
        with self._database() as database:
            for key, width, values in rows:
                blob = values + _checksum(key, width, values)
                database.execute(f"REPLACE INTO features VALUES ({_KEY}, ?, ?)", (key, width, blob))
                while database.execute(_BYTES_USED).fetchone()[0] > self.limit:
                    if not database.execute(_DROP_OLDEST).rowcount:
                        break
