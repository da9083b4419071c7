"""Hashes that identify an image by its content, wherever its file lies."""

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
    """`image_digest` of each file. The cache remembers it for as long as the file's size and times stay the same."""
    found, stamps = {}, {}
    with closing(_remembered_digests()) as memory, ThreadPoolExecutor() as pool:
        for path in dict.fromkeys(paths):
            with image_errors(path):
                stat = os.stat(path)  # noqa: PTH116 (a Path for each of a million photos is slow)
            stamp = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {path!a}"
            if known := memory.execute("SELECT digest FROM photos WHERE stamp = ?", [stamp]).fetchone():
                found[path] = known[0]
            else:  # a file that has just been written could change again within one tick of its clock
                stamps[path] = stamp if time.time() - stat.st_ctime > 2 else None
        new = list(stamps)
        for start in trange(0, len(new), 1000, desc="reading photos", unit_scale=1000, delay=5, disable=None):
            chunk = new[start : start + 1000]
            found |= zip(chunk, pool.map(hash_image, chunk), strict=True)
            with suppress(sqlite3.Error), memory:
                rows = [(stamps[path], found[path]) for path in chunk if stamps[path]]
                memory.executemany("REPLACE INTO photos VALUES (?, ?)", rows)
    return found


def _remembered_digests() -> sqlite3.Connection:
    """Where the cache cannot be used, nothing is remembered, which costs only time."""
    schema = "CREATE TABLE IF NOT EXISTS photos (stamp TEXT PRIMARY KEY, digest TEXT) WITHOUT ROWID"
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return sqlite3.connect(cache_folder() / "photos.sqlite", timeout=600).execute(schema).connection
    except (OSError, sqlite3.Error):
        return sqlite3.connect(":memory:").execute(schema).connection


def image_hashes(items: Sequence[Any]) -> dict[str, set[int]]:
    """For each photo, numbers that stand for its bytes and for its group. A model keeps those that it trained on."""
    digests = hash_files(file_sizes(image_paths(items)))
    found = {path: {int(digest[:16], 16)} for path, digest in digests.items()}
    for item in items:
        if getattr(item, "known_group", None) and item.image in found:
            found[item.image].add(int(hashlib.sha256(item.known_group.encode()).hexdigest()[:16], 16))
    return found


def all_image_hashes(items: Sequence[Any]) -> np.ndarray:
    return np.unique(np.fromiter(chain.from_iterable(image_hashes(items).values()), np.uint64))
