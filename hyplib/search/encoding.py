"""Encodes photos into index vectors, in chunks that are cached, and tells which photos cannot be read."""

from collections.abc import Sequence
from contextlib import suppress

from torch import Tensor
from tqdm import tqdm

from hyplib.data.images import image_problem
from hyplib.data.members import file_stamp
from hyplib.errors import HyplibError
from hyplib.files import json_hash, say
from hyplib.models.cache import FeatureCache
from hyplib.models.model import Model

CHUNK = 64  # photos that are encoded and cached at a time
SKIP_ADVICE = "To leave such photos out, pass --skip-unreadable (in Python, skip_unreadable=True)."

Vectors = dict[str, Tensor]  # a (1, d) vector by the photo's path


def _file_stamp(path: str) -> tuple[int, ...]:
    """A file's size and its times of change, or () if it cannot be reached."""
    with suppress(OSError, ValueError):  # encoding the file will report the error
        return file_stamp(path)[1:]
    return ()


def encode_readable(model: Model, paths: list[str], skipped: dict[str, str]) -> Vectors:
    """A vector for each photo that can be read. The others are added to `skipped`, with the reason."""
    try:
        return dict(zip(paths, model.index_vectors(paths).cpu().split(1), strict=True))
    except HyplibError:
        for path in paths:
            if problem := image_problem(path, decode=True):
                skipped[path] = problem
    readable = [path for path in paths if path not in skipped]
    return dict(zip(readable, model.index_vectors(readable).cpu().split(1), strict=False))


def encode_photos(
    model: Model, images: Sequence[str], store: FeatureCache, skip_unreadable: bool
) -> tuple[Vectors, dict[str, str]]:
    """The vectors of the readable photos, in order, and the reason why each other photo was left out.

    Only the photos that `store` has not cached under their path, size and times are encoded.
    """
    fingerprint = model.fingerprint()
    keys = {path: fingerprint + json_hash([path, *_file_stamp(path)]) for path in images}
    cached = store.get(list(keys.values()))
    vectors = {path: vector for path, vector in zip(keys, cached, strict=True) if vector is not None}
    uncached = [path for path in keys if path not in vectors]
    if uncached:
        say(f"Encoding {len(uncached)} new or changed photos of {len(keys)}.")
    skipped: dict[str, str] = {}
    for start in tqdm(range(0, len(uncached), CHUNK), desc="photos", unit_scale=CHUNK, delay=5, disable=None):
        encoded = encode_readable(model, uncached[start : start + CHUNK], skipped)
        store.put({keys[path]: vector for path, vector in encoded.items()})
        vectors |= encoded
        if skipped and not skip_unreadable:
            raise HyplibError(f"{next(iter(skipped.values()))} {SKIP_ADVICE}")
    for reason in skipped.values():
        say(f"Left out: {reason}")
    return {path: vectors[path] for path in keys if path in vectors}, skipped
