"""Gives the vectors of all that a folder holds: photos, the vectors that `embed` wrote, or both."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from hyplib.data.images import is_system_file
from hyplib.data.paths import absolute, scan_folder
from hyplib.errors import HyplibError
from hyplib.files import say
from hyplib.models.model import Model
from hyplib.search import stored
from hyplib.search.encoding import Vectors, encode_photos


def common_folder(photos: Iterable[str]) -> Path | None:
    """The deepest folder that holds all the photos. It is None if there are none, or they lie on several drives."""
    try:
        return Path(os.path.commonpath([absolute(parent) for parent in {Path(photo).parent for photo in photos}]))
    except ValueError:
        return None


def _file_kind(path: Path) -> str:
    """The heading under which a file that is not a photo is counted."""
    if is_system_file(path.name):
        return "hidden or a system's own"
    if path.is_dir():
        return "links to folders already seen"
    return path.suffix.lower() or "without a suffix"


def _say_what_is_left_out(searched: int, skipped: dict[str, str], other_files: list[str]) -> None:
    kinds = Counter(_file_kind(Path(path)) for path in other_files if path not in skipped)
    counts = f"{len(skipped):,} unreadable, {kinds.total():,} not photos"
    if kinds:
        by_kind = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common(8))
        counts += f" ({by_kind})"
    say(f"{searched:,} photos are searched. Left out: {counts}.")


def folder_vectors(model: Model, folder: Path) -> tuple[Vectors, dict[str, str]]:
    """The vector of each photo, and the reason why each other photo is left out, which the user is also told.

    Stored vectors are used where they hold. Any other photo in the folder, or in the album that was embedded into it,
    is encoded.
    """
    photos, other_files, unlisted = scan_folder(folder)
    vectors: Vectors = {}
    stale: dict[str, str] = {}
    metadata = stored.read_metadata(folder)
    if metadata and stored.embedded_by(model, metadata):
        if metadata.get("album") and Path(metadata["album"]).is_dir():
            album_photos, other_files, album_unlisted = scan_folder(metadata["album"])
            photos += album_photos
            unlisted |= album_unlisted
        vectors, stale = stored.current_vectors(model, folder, metadata, photos)
    elif metadata and photos:
        say(f"{folder} was embedded by another model, so only the {len(photos):,} photos in it are searched.")
    elif metadata:
        raise HyplibError(f"{folder} was embedded by another model. Search with that one, or embed into a new folder.")

    if stale:
        cause = f"{len(stale):,} of its {len(stale) + len(vectors):,} vectors are stale: {next(iter(stale.values()))}"
        if not (vectors or photos):
            raise HyplibError(f"{folder}: {cause} Embed the photos again.")
        say(f"{folder}: {cause} Those are left out. Run `hyplib embed` again to update them.")
    if unlisted and not (vectors or photos):
        raise HyplibError(next(iter(unlisted.values())))
    for cause in unlisted.values():
        say(f"Left out: {cause}")

    # A broken link may stand for a whole album. Passed as a photo, it is reported by name and not merely counted.
    broken_links = [path for path in other_files if not os.path.exists(path) and not is_system_file(Path(path).name)]  # noqa: PTH110
    new_photos = [photo for photo in photos + broken_links if photo not in vectors]
    encoded, skipped = encode_photos(model, new_photos, model.cache, skip_unreadable=True)
    vectors |= encoded
    skipped |= unlisted
    if skipped or (photos and other_files):
        _say_what_is_left_out(len(vectors), skipped, other_files)
    return vectors, stale | skipped
