"""The files that `embed` writes: vectors.npy, ids.txt, and index.json, which describes both."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hyplib.data.hashes import hash_files
from hyplib.data.images import file_sizes
from hyplib.errors import HyplibError
from hyplib.files import atomic, checksum, read_json, say, write_json, write_text
from hyplib.models.model import Model
from hyplib.search.encoding import Vectors, encode_readable

INDEX = "index.json"
IDS = "ids.txt"
VECTORS = "vectors.npy"
FILES = (INDEX, IDS, VECTORS)

Metadata = dict[str, Any]  # the contents of index.json


def digests(photos: Iterable[str]) -> dict[str, str]:
    """A short hash of each photo whose file exists, by path."""
    return {photo: file_hash[:16] for photo, file_hash in hash_files(file_sizes(photos)).items()}


def read_metadata(folder: Path) -> Metadata | None:
    """The folder's index.json, or None if it has none that `embed` wrote. Other programs use that name too."""
    file = folder / INDEX
    if file.is_file() and b'"model_fingerprint"' in file.read_bytes():
        return read_json(file)
    return None


def embedded_by(model: Model, metadata: Metadata) -> bool:
    return metadata["model_fingerprint"] == model.fingerprint(format1=metadata["format"] == 1)


def _id_line(photo: str) -> str:
    """A photo's line in ids.txt. A path that holds a line break is written as a JSON string."""
    return f"{photo if photo.splitlines() == [photo] else json.dumps(photo)}\n"


def write_vectors(folder: Path, vectors: np.ndarray, metadata: Metadata) -> None:
    # Nothing is replaced until all three are written. Then index.json goes first, since it marks the others as ours.
    with (
        atomic(folder / VECTORS) as vectors_file,
        atomic(folder / IDS) as ids_file,
        atomic(folder / INDEX) as index_file,
    ):
        np.save(vectors_file, vectors)
        write_text(ids_file, "".join(map(_id_line, metadata["ids"])))
        write_json(index_file, metadata | {"sha256": checksum(vectors_file)})


def _load_vectors(path: Path, metadata: Metadata) -> Vectors:
    """The vectors that `metadata` describes. The file is opened once, since another job may replace it meanwhile."""
    try:
        with path.open("rb") as file:
            actual = hashlib.file_digest(file, "sha256").hexdigest()
            if actual != metadata.get("sha256", actual):  # format 1 did not always record a checksum
                raise HyplibError(f"{path} is damaged: its checksum has changed. Restore it, or embed again.")
            file.seek(0)
            vectors = torch.from_numpy(np.load(file, allow_pickle=False))
    except OSError as error:
        raise HyplibError(f"Cannot read {path}: {error.strerror}. Restore it, or embed again.") from error
    return dict(zip(metadata["ids"], vectors.split(1), strict=True))


def _stale_photos(model: Model, vectors: Vectors, metadata: Metadata, written_at: float) -> dict[str, str]:
    """The photos that have gone or changed since their vectors were written, each with the reason."""
    current = digests(vectors)

    def is_unchanged(row: int, photo: str) -> bool:
        if "digests" in metadata:
            return metadata["digests"][row] == current[photo]
        # Format 1 stored no hashes, so a file that is newer than the index is encoded again and compared.
        if Path(photo).stat().st_ctime < written_at:
            return True
        encoded = encode_readable(model, [photo], {})
        return photo in encoded and torch.allclose(encoded[photo], vectors[photo], atol=2e-3)

    stale = {photo: f"{photo} is gone." for photo in vectors if photo not in current}
    for row, photo in enumerate(metadata["ids"]):
        if photo in current and not is_unchanged(row, photo):
            stale[photo] = f"{photo} has changed."
    return stale


def current_vectors(
    model: Model, folder: Path, metadata: Metadata, photos: list[str]
) -> tuple[Vectors, dict[str, str]]:
    """The stored vectors that still hold, and the reason why each other one is stale.

    `photos` are those that the caller has found on disk. A stored photo that has moved among them keeps its vector,
    under its new path, and one that has changed is left for the caller to encode.
    """
    vectors = _load_vectors(folder / VECTORS, metadata)
    found = set(photos)
    new_digests = digests(photo for photo in photos if photo not in vectors)
    new_photos = {digest: photo for photo, digest in new_digests.items()}
    moved = {}
    for photo, digest in zip(metadata["ids"], metadata.get("digests", ()), strict=False):
        if photo not in found and digest in new_photos:
            moved[new_photos[digest]] = vectors.pop(photo)

    stale = {}
    if moved or any(parent.parent.exists() for parent in {Path(photo).parent for photo in vectors}):
        stale = _stale_photos(model, vectors, metadata, (folder / INDEX).stat().st_mtime)
    else:
        say(f"The photos are on another machine or disk, so their {len(vectors):,} vectors cannot be checked.")
    valid = {photo: vector for photo, vector in vectors.items() if photo not in stale}
    return valid | moved, {photo: reason for photo, reason in stale.items() if photo not in found}
