"""Which of a folder's files are photos."""

import os
from pathlib import Path

from hyplib.errors import HyplibError

HEIF_SUFFIXES = (".heic", ".heif", ".hif")
# Formats that Pillow cannot read are listed too, so that such a photo gets a message and is not passed over.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".jp2", ".ppm"),
    *(".pgm", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", *HEIF_SUFFIXES),
)
_SYSTEM_FOLDERS = {
    *("__macosx", "network trash folder", "temporary items", "$recycle.bin", "recycler", "system volume information"),
    *("lost+found", "~snapshot", "@eadir", "@tmp", "@sharebin", "#recycle", "#snapshot"),
    *("@recycle", "@recently-snapshot", "@__thumb", "@transcode"),
}


def is_stray(name: str) -> bool:
    """Whether a file or folder is a system's own: hidden, or the thumbnails, bin or snapshots of a NAS or a desktop."""
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not is_stray(name)


def absolute(path: str | Path) -> Path:
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def survey(folder: str | Path) -> tuple[list[str], list[str], dict[str, str]]:
    """All that is in a folder and below it: the photos, what is no photo, and what cannot be opened, with the cause."""
    photos, others, closed, visited = list[str](), list[str](), dict[str, str](), set[Path]()

    def note(error: OSError) -> None:
        closed[error.filename] = f"Cannot list the folder {error.filename}: {error.strerror}. Check the path."

    for parent, folders, names in os.walk(absolute(folder), onerror=note, followlinks=True):
        if (real := Path(parent).resolve()) in visited:  # a link back up would never end
            others.append(parent)
            folders.clear()
            continue
        visited.add(real)
        for name in [*names, *filter(is_stray, folders)]:
            (photos if is_image(name) else others).append(f"{parent}{os.sep}{name}")
        folders[:] = sorted(name for name in folders if not is_stray(name))
    return sorted(photos), sorted(others), closed


def list_images(folder: str | Path) -> list[str]:
    """The sorted absolute paths of the photos in a folder and below it."""
    photos, _, closed = survey(folder)
    if closed:
        raise HyplibError(next(iter(closed.values())))
    return photos
