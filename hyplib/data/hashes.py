"""Hashes that identify an image by its content, whatever its path."""

import hashlib
import os
import sqlite3
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import trange

from hyplib.data.images import file_sizes, image_errors, image_file, image_paths, open_image
from hyplib.files import cache_folder


def hash_image(source: str | Path | Image.Image) -> str:
    """SHA-256 of a file's bytes, or of the pixels of an image in memory."""
    if isinstance(source, Image.Image):
        image = open_image(source)
        return hashlib.sha256(f"{image.mode} {image.size}".encode() + image.tobytes()).hexdigest()
    with image_file(source) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(paths: Iterable[str]) -> dict[str, str]:
    """`hash_image` of each file, by path. A hash is cached on disk until the file's size or timestamps change."""
    hashes = {}
    stamps = {}  # for each file that must be hashed, its cache key, or None if the hash must not be cached
    with closing(_open_hash_cache()) as cache, ThreadPoolExecutor() as pool:
        for path in dict.fromkeys(paths):
            with image_errors(path):
                stat = os.stat(path)  # noqa: PTH116 (a Path for each of a million images is slow)
            stamp = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {path!a}"
            if cached := cache.execute("SELECT digest FROM photos WHERE stamp = ?", [stamp]).fetchone():
                hashes[path] = cached[0]
            else:  # a file that has just been written could change again without getting a new timestamp
                stamps[path] = stamp if time.time() - stat.st_ctime > 2 else None
        uncached = list(stamps)
        for start in trange(0, len(uncached), 1000, desc="reading photos", unit_scale=1000, delay=5, disable=None):
            chunk = uncached[start : start + 1000]
            hashes |= zip(chunk, pool.map(hash_image, chunk), strict=True)
            with suppress(sqlite3.Error), cache:
                rows = [(stamps[path], hashes[path]) for path in chunk if stamps[path]]
                cache.executemany("REPLACE INTO photos VALUES (?, ?)", rows)
    return hashes


def _open_hash_cache() -> sqlite3.Connection:
    """The database of cached hashes. If it cannot be opened, an empty one in memory stands in, at a cost in time."""
    schema = "CREATE TABLE IF NOT EXISTS photos (stamp TEXT PRIMARY KEY, digest TEXT) WITHOUT ROWID"
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return sqlite3.connect(cache_folder() / "photos.sqlite", timeout=600).execute(schema).connection
    except (OSError, sqlite3.Error):
        return sqlite3.connect(":memory:").execute(schema).connection


def _first_64_bits(hex_hash: str) -> int:
    return int(hex_hash[:16], 16)


def image_hashes(items: Sequence[Any]) -> dict[str, set[int]]:
    """For each image path, 64-bit hashes of the file and of the image's group.

    A model stores the hashes of its training images, so that an evaluation can detect leaks.
    """
    existing = file_sizes(image_paths(items))
    hashes = {path: {_first_64_bits(file_hash)} for path, file_hash in hash_files(existing).items()}
    for item in items:
        if getattr(item, "known_group", None) and item.image in hashes:
            group_hash = hashlib.sha256(item.known_group.encode()).hexdigest()
            hashes[item.image].add(_first_64_bits(group_hash))
    return hashes


def all_image_hashes(items: Sequence[Any]) -> np.ndarray:
    """The distinct values of `image_hashes`, as a sorted uint64 array."""
    return np.unique(np.fromiter(chain.from_iterable(image_hashes(items).values()), np.uint64))
