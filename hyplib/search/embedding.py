"""`embed`, which writes photos' vectors into a folder and replaces nothing that is not its own."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path

from filelock import Timeout

from hyplib.data.parsers.memory import Table, as_file
from hyplib.data.paths import absolute, list_images
from hyplib.data.readers import read_records, sugarcrepe_files
from hyplib.errors import HyplibError
from hyplib.files import locked, say
from hyplib.models.cache import FeatureCache
from hyplib.models.model import Model
from hyplib.search import stored
from hyplib.search.folders import common_folder
from hyplib.search.index import Index


def photo_paths(data: Table, images: str | Path | None = None, skip_unreadable: bool = False) -> list[str]:
    """The paths of all photos in a folder, with or without captions, or of the photos that a manifest names."""
    path = as_file(data)
    if path.is_dir() and not sugarcrepe_files(path):
        return list_images(path)
    return [record.image for record in read_records(path, images, need_images=not skip_unreadable)]


def _dropped_photos(metadata: stored.Metadata, images: Sequence[str]) -> list[str]:
    """The photos of a stored index that `images` hold neither at the same path nor, moved, at another."""
    new_photos = set(images)
    dropped = [(row, photo) for row, photo in enumerate(metadata["ids"]) if photo not in new_photos]
    if dropped and "digests" in metadata:
        new_digests = set(stored.digests(images).values())
        return [photo for row, photo in dropped if metadata["digests"][row] not in new_digests]
    return [photo for _, photo in dropped]


def _check_replaceable(model: Model, images: Sequence[str], folder: Path) -> None:
    """Refuse a folder in which `embed` would replace the user's own files, or the vectors of another model or album."""
    taken = [name for name in stored.FILES if (folder / name).exists()]
    metadata = stored.read_metadata(folder)
    if metadata is None:
        if taken:
            raise HyplibError(f"{folder} holds {taken[0]}, and no index that embed wrote. Choose another folder.")
        return
    if not stored.embedded_by(model, metadata):
        raise HyplibError(f"{folder} holds another model's vectors. Choose another folder.")
    dropped = _dropped_photos(metadata, images)
    shares_photos = not set(images).isdisjoint(metadata["ids"])
    album = common_folder(images)
    # Only a photo that was deleted from this same album may lose its vector.
    lost = [photo for photo in dropped if Path(photo).exists() or not (shares_photos or album in Path(photo).parents)]
    if lost:
        cause = f"it holds the vectors of {len(lost):,} other photos, such as {lost[0]}"
        raise HyplibError(f"{folder}: {cause}. Choose another folder, or embed all the photos together.")
    if dropped:
        say(f"{len(dropped):,} photos are gone, such as {dropped[0]}. Their vectors are dropped.")


def embed(
    model: Model, images: Sequence[str], folder: Path, skip_unreadable: bool = False, album: Path | None = None
) -> Index:
    """Write vectors.npy, ids.txt and index.json into `folder`. After an interruption, the same call resumes.

    If `images` are all the photos of a folder, name it as the `album`. Search then also finds those that come later.
    """
    # Search looks in `folder` anyway, and an album within it moves with it.
    if album and absolute(album).is_relative_to(absolute(folder)):
        album = None
    progress = folder / ".hyplib-embed"
    lock = folder / ".locks" / "embed.lock"
    try:
        with locked(lock, timeout=0):
            pass
    except Timeout:
        say(f"Waiting for another job that writes {folder}.")
    with locked(lock):
        _check_replaceable(model, images, folder)
        index = Index.build(model, images, FeatureCache(progress, math.inf), skip_unreadable)
        digests = stored.digests(index.images)
        metadata = {
            "model_fingerprint": model.fingerprint(),
            "curvature": model.curvature,
            "metric": "inner product",
            "album": album and str(absolute(album)),
            "skipped": index.skipped,
            "ids": index.images,
            "digests": [digests[photo] for photo in index.images],
        }
        stored.write_vectors(folder, index.vectors.numpy(), metadata)
        shutil.rmtree(progress)
    return index
