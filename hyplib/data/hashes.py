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

from hyplib.data.fingerprints import (
    FINGERPRINT,
    bytes_fingerprint,
    fingerprint,
    hash64,
    hashes_to_remember,
    is_remembered,
)
from hyplib.data.images import file_sizes, image_errors, image_file, image_paths, open_image
from hyplib.data.members import file_stamp
from hyplib.errors import HyplibError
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
                inode, size, modified, changed = file_stamp(path)
            stamp = f"{inode} {size} {modified} {changed} {path!a}"
            if cached := cache.execute("SELECT digest FROM photos WHERE stamp = ?", [stamp]).fetchone():
                hashes[path] = cached[0]
            else:  # a file that has just been written could change again without getting a new timestamp
                stamps[path] = stamp if time.time() - changed / 1e9 > 2 else None
        uncached = list(stamps)
        for start in trange(0, len(uncached), 1000, desc="reading photos", unit_scale=1000, delay=5, disable=None):
            chunk = uncached[start : start + 1000]
            hashes |= zip(chunk, pool.map(hash_image, chunk), strict=True)
            with suppress(sqlite3.Error), cache:
                rows = [(stamps[path], hashes[path]) for path in chunk if stamps[path]]
                cache.executemany("REPLACE INTO photos VALUES (?, ?)", rows)
    return hashes


def fingerprint_files(paths: Iterable[str]) -> tuple[list[str], np.ndarray]:
    """The files that exist, and their fingerprints. Those are cached by the file's hash, so each is decoded once."""
    existing = list(file_sizes(paths))
    file_hashes = hash_files(existing)
    fingerprints = np.zeros(len(existing), FINGERPRINT)

    def compute(position: int) -> np.ndarray:
        path = existing[position]
        try:
            return fingerprint(path, file_hashes[path])
        except HyplibError:  # whoever needs the pixels reports it
            return bytes_fingerprint(file_hashes[path])

    workers = min(os.cpu_count() or 1, 16)  # each holds a decoded image
    with closing(_open_hash_cache()) as cache, ThreadPoolExecutor(workers) as pool:
        uncached = []
        for position, file_hash in enumerate(map(file_hashes.get, existing)):
            if cached := cache.execute("SELECT value FROM fingerprints WHERE digest = ?", [file_hash]).fetchone():
                fingerprints[position] = np.frombuffer(cached[0], FINGERPRINT)[0]
            else:
                uncached.append(position)
        for start in trange(0, len(uncached), 1000, desc="decoding photos", unit_scale=1000, delay=5, disable=None):
            chunk = uncached[start : start + 1000]
            fingerprints[chunk] = list(pool.map(compute, chunk))
            decoded = [position for position in chunk if fingerprints[position]["decoded"]]
            with suppress(sqlite3.Error), cache:
                rows = [(file_hashes[existing[position]], fingerprints[position].tobytes()) for position in decoded]
                cache.executemany("REPLACE INTO fingerprints VALUES (?, ?)", rows)
    return existing, fingerprints


def _open_hash_cache() -> sqlite3.Connection:
    """The database of cached hashes. If it cannot be opened, an empty one in memory stands in, at a cost in time."""
    schema = """
        CREATE TABLE IF NOT EXISTS photos (stamp TEXT PRIMARY KEY, digest TEXT) WITHOUT ROWID;
        CREATE TABLE IF NOT EXISTS fingerprints (digest TEXT PRIMARY KEY, value BLOB) WITHOUT ROWID;
    """
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return sqlite3.connect(cache_folder() / "photos.sqlite", timeout=600).executescript(schema).connection
    except (OSError, sqlite3.Error):
        return sqlite3.connect(":memory:").executescript(schema).connection


def _group_hashes(item: Any) -> set[int]:
    """The hashes of an item's group, if it has one. Models of format 2 remember a group as it was written."""
    if not getattr(item, "known_group", None):
        return set()
    return {hash64(spelling.encode()) for spelling in (item.known_group, item.group)}


def all_image_hashes(items: Sequence[Any]) -> np.ndarray:
    """The 64-bit hashes of the items' images and groups, sorted. A model stores those of its training images."""
    existing, fingerprints = fingerprint_files(image_paths(items))
    images = set(existing)
    groups = [value for item in items for value in _group_hashes(item) if item.image in images]
    return np.union1d(hashes_to_remember(fingerprints), np.array(groups, np.uint64))


def remembered_images(items: Sequence[Any], hashes: np.ndarray) -> dict[str, bool]:
    """For each of the items' images that exists, whether it or its group gave any of these `all_image_hashes`."""
    existing, fingerprints = fingerprint_files(image_paths(items))
    found = dict(zip(existing, is_remembered(fingerprints, hashes).tolist(), strict=True))
    groups = np.fromiter(chain.from_iterable(map(_group_hashes, items)), np.uint64)
    known_groups = set(groups[np.isin(groups, hashes)].tolist())
    for item in items:
        if _group_hashes(item) & known_groups and item.image in found:
            found[item.image] = True
    return found
