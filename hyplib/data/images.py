"""Photos as people have them, turned into upright 8-bit RGB."""

import hashlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from hyplib.errors import HyplibError
from hyplib.files import checksum

MAX_PIXELS = 100_000_000
# Formats that Pillow cannot read are listed too, so that such a photo gets a message and is not passed over.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".jp2", ".ppm"),
    *(".pgm", ".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
)


def is_stray(name: str) -> bool:
    """Whether a file or folder is a system's own: .DS_Store, ._x, hidden folders, __MACOSX."""
    return name.startswith(".") or name == "__MACOSX"


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not is_stray(name)


def absolute(path: str | Path) -> Path:
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def list_images(folder: str | Path) -> list[str]:
    """The sorted absolute paths of the photos in a folder and below it."""

    def refuse(error: OSError) -> None:
        raise HyplibError(f"Cannot list the folder {error.filename}: {error.strerror}. Check the path.")

    found, visited = [], set()
    for parent, folders, names in os.walk(absolute(folder), onerror=refuse, followlinks=True):
        real = Path(parent).resolve()
        if real in visited:  # a link back up would never end
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_stray(name))
        found += [f"{parent}{os.sep}{name}" for name in names if is_image(name)]
    return sorted(found)


def open_image(source: str | Path | Image.Image) -> Image.Image:
    """Decode a photo as a viewer shows it: rotated by its EXIF tag, with transparency over white."""
    with _opened(source) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):
            # Pillow's own conversion clips at 255, which turns a 16-bit photo white.
            pixels = np.nan_to_num(np.asarray(image, dtype=np.float32))
            white = 65535 if image.mode != "F" else 1 if pixels.max() <= 1 else 255
            image = Image.fromarray((pixels * (255 / max(white, pixels.max()))).clip(0, 255).round().astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def image_problem(path: str | Path) -> str | None:
    """What a photo's header shows to be wrong with it. A file that is cut short passes: only decoding finds that."""
    try:
        with _opened(path):
            return None
    except HyplibError as error:
        return str(error)


def image_digest(source: str | Path | Image.Image) -> str:
    """SHA-256 of a file's bytes, or of the pixels of an image in memory."""
    if isinstance(source, Image.Image):
        image = open_image(source)
        return hashlib.sha256(f"{image.mode} {image.size}".encode() + image.tobytes()).hexdigest()
    with _explained(source):
        return checksum(Path(source))


@contextmanager
def _opened(source: str | Path | Image.Image) -> Iterator[Image.Image]:
    if isinstance(source, Image.Image):
        with _explained(getattr(source, "filename", "") or "in memory"):
            yield _within_limit(source)
        return
    with _explained(source), Path(source).open("rb") as file:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file)
        yield _within_limit(image)


def _within_limit(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


@contextmanager
def _explained(name: object) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise HyplibError(f"The image {name} does not exist. Check the path.") from None
    except Image.DecompressionBombError:
        raise HyplibError(f"The image {name} is over the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        cause = "it is damaged, or in a format that Pillow does not read, such as HEIC"
        raise HyplibError(f"Cannot read the image {name}: {cause}. Save it as JPEG or PNG.") from None
    except Exception as error:  # Pillow's decoders raise many kinds of error on a damaged file
        raise HyplibError(f"Cannot read the image {name}: {error}. Replace or remove it.") from None
