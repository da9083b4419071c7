"""Recognises image files, checks them, and decodes them to upright 8-bit RGB."""

import io
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from hyplib.data.jpeg import decode_without_end_marker
from hyplib.data.members import Member, file_stamp
from hyplib.data.records import GuidedSet
from hyplib.errors import HyplibError

with suppress(ImportError):  # an optional dependency, because its wheels are under the GPL
    import pillow_heif

    pillow_heif.register_heif_opener()

HEIF_SUFFIXES = (".heic", ".heif", ".hif")
# Formats that Pillow cannot read are listed too, so that such a file gets an error and is not silently skipped.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".jp2", ".ppm"),
    *(".pgm", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", *HEIF_SUFFIXES),
)
_SYSTEM_FOLDERS = {
    *("__macosx", "network trash folder", "temporary items", "$recycle.bin", "recycler", "system volume information"),
    *("lost+found", "~snapshot", "@eadir", "@tmp", "@sharebin", "#recycle", "#snapshot"),
    *("@recycle", "@recently-snapshot", "@__thumb", "@transcode"),
}
MAX_PIXELS = 210_000_000  # Pillow holds four bytes for each, so this stays within 1 GB
MAX_FULL_SIZE_PIXELS = 64_000_000  # an image with more pixels is read at a quarter of its width and height
MAX_CHECKED_IMAGES = 20_000  # `check_images` skips larger sets, because it would delay the start of the work
_TRANSPOSE_BY_EXIF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PILLOW_LOCK = threading.RLock()


def is_system_file(name: str) -> bool:
    """Whether a file or folder is hidden, or holds the thumbnails, recycle bin or snapshots of a NAS or a desktop."""
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not is_system_file(name)


def open_image(source: str | Path | Image.Image, colour_profile: bool = True) -> Image.Image:
    """Decode an image as a viewer shows it: upright, in sRGB by its `colour_profile`, with transparency over white."""
    image, transform = open_unconverted(source, colour_profile)
    return transform.apply(image) if transform else image


def open_unconverted(
    source: str | Path | Image.Image, colour_profile: bool = True
) -> tuple[Image.Image, ImageCms.ImageCmsTransform | None]:
    """The image in RGB, and the transform to sRGB if it still needs one. That is cheaper to apply after resizing."""
    image = _decode(source)
    profile = image.info.pop("icc_profile", None)
    transform = _to_srgb(profile, image.mode) if profile and colour_profile else None
    if image.mode == "RGB":
        return image, transform
    return transform.apply(image) if transform else image.convert("RGB"), None


def as_stored(upright: Image.Image, path: str | Path) -> Image.Image:
    """Undo the turn that `open_image` gave the image of this file for its EXIF orientation."""
    orientation = 1
    with image_file(path) as file, _lenient_pillow(), suppress(Exception):
        # Not the method of the file's format, since PNG's decodes the image again.
        orientation = Image.Image.getexif(_open_header(file)).get(ExifTags.Base.Orientation, 1)
    inverse = {6: 8, 8: 6}.get(orientation, orientation)  # each of the others undoes itself
    transpose = _TRANSPOSE_BY_EXIF_ORIENTATION.get(inverse)
    return upright if transpose is None else upright.transpose(transpose)


@lru_cache(maxsize=128)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The transform from an ICC profile to sRGB.

    It is None for sRGB itself, and for a profile that is damaged or does not fit the mode, which viewers ignore too.
    """
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # A third of photos carry an sRGB profile, and converting one takes twice as long as decoding it.
    if mode == "RGB" and _is_identity(transform):
        return None
    return transform


def _is_identity(transform: ImageCms.ImageCmsTransform) -> bool:
    """Whether a transform changes no colour on a grid over the RGB cube by more than one level."""
    colours = 5 * np.indices((52, 52, 52), np.uint8).T.reshape(52, -1, 3)
    converted = np.asarray(transform.apply(Image.fromarray(colours)))
    return np.allclose(converted, colours, rtol=0, atol=1)


def _decode(source: str | Path | Image.Image) -> Image.Image:
    """The image as `_as_displayed` gives it. Any failure becomes a HyplibError."""
    if isinstance(source, Image.Image):
        with image_errors(getattr(source, "filename", "") or "in memory"):
            return _as_displayed(_within_limit(source)).copy()
    with image_file(source) as file:
        stored = _open_header(file)
        if stored.format == "HEIF" and stored.width * stored.height > MAX_FULL_SIZE_PIXELS:
            with _PILLOW_LOCK:  # not through Pillow's plugin, which would hold all pixels twice
                file.seek(0)
                stored = Image.fromarray(np.asarray(pillow_heif.open_heif(file))[::4, ::4])
        try:
            return _as_displayed(stored, draft=True)
        except OSError as error:
            if stored.format not in ("JPEG", "MPO") or "truncated" not in str(error):
                raise
        del stored
        file.seek(0)
        return decode_without_end_marker(file.read(), _decode_bytes)


def _decode_bytes(data: bytes) -> Image.Image:
    return _as_displayed(_open_header(io.BytesIO(data)), draft=True)


def image_problem(path: str | Path, decode: bool = False) -> str | None:
    """The reason why an image cannot be read, or None. The header shows most faults, but truncation needs `decode`."""
    try:
        if decode:
            _decode(path)
        else:
            with image_file(path) as file:
                _open_header(file)
    except HyplibError as error:
        return str(error)
    return None


def image_paths(items: Sequence[Any]) -> list[str]:
    """The distinct image paths of records, questions or guided sets, in order."""
    if items and isinstance(items[0], GuidedSet):
        paths = []
        for guided_set in items:
            paths += guided_set.gallery
            paths += [query.image for query in guided_set.queries]
        return list(dict.fromkeys(paths))
    return list(dict.fromkeys(item.image for item in items if item.image))


def file_sizes(paths: Iterable[str]) -> dict[str, int]:
    """The size in bytes of each file that exists, by path."""
    sizes = {}
    for path in paths:
        with suppress(OSError, ValueError):  # callers look for copies, and a missing file has none
            sizes[path] = file_stamp(path)[1]
    return sizes


def check_images(paths: Sequence[str], advice: str) -> None:
    """Raise on unreadable images before a long job starts. A small set is decoded; otherwise only headers are read."""
    if len(paths) > MAX_CHECKED_IMAGES:
        return
    is_small = sum(file_sizes(paths).values()) < 200e6
    with ThreadPoolExecutor() as pool:
        problems = list(pool.map(partial(image_problem, decode=is_small), paths))
    if broken := list(filter(None, problems)):
        raise HyplibError(f"{len(broken)} of {len(paths)} images cannot be read. {broken[0]} {advice}")


def _as_displayed(stored: Image.Image, draft: bool = False) -> Image.Image:
    """Load the pixels and make them upright, 8-bit and opaque, in mode RGB, CMYK or L. The ICC profile is kept."""
    image = stored
    is_large = stored.width * stored.height > MAX_FULL_SIZE_PIXELS
    with _lenient_pillow() if is_large else nullcontext():
        if is_large:
            quarter = max(1, stored.width // 4), max(1, stored.height // 4)
            if draft:  # a JPEG then decodes at that size
                stored.draft(None, quarter)
            image = stored.resize(quarter, Image.Resampling.NEAREST)  # other filters may first copy the full image
        stored.load()
    if image.mode.startswith(("I", "F")):
        image = _to_8_bit_grey(image, stored)
    transpose = None
    # A viewer ignores EXIF that it cannot parse, and Pillow raises many kinds of error on it.
    with _lenient_pillow(), suppress(Exception):
        transpose = _TRANSPOSE_BY_EXIF_ORIENTATION.get(stored.getexif().get(ExifTags.Base.Orientation, 1))
    if transpose is not None:
        image = image.transpose(transpose)
        image.info = {key: value for key, value in image.info.items() if key in ("transparency", "icc_profile")}
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("L" if stored.mode == "LA" else "RGB")
    image.info["icc_profile"] = stored.info.get("icc_profile")
    return image


def _to_8_bit_grey(image: Image.Image, stored: Image.Image) -> Image.Image:
    """Scale integer or float greys to 8 bits. Pillow's conversion clips at 255, which turns a 16-bit image white."""
    pixels = np.nan_to_num(np.array(image, dtype=np.float32), copy=False, posinf=0)
    bits = getattr(stored, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    white = 1 if image.mode == "F" else 2**bits - 1
    pixels *= 255 / white
    return Image.fromarray(pixels.clip(0, 255, out=pixels).round(out=pixels).astype(np.uint8))


@contextmanager
def _lenient_pillow() -> Iterator[None]:
    """Replace Pillow's pixel limit with ours, and silence its warnings on metadata. Both are global, hence the lock."""
    with _PILLOW_LOCK, warnings.catch_warnings(action="ignore"):
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _open_header(file: IO[bytes]) -> Image.Image:
    """Open an image without decoding its pixels, and check its size."""
    with _lenient_pillow():
        try:
            return _within_limit(Image.open(file))
        except (UnidentifiedImageError, RuntimeError, ValueError):
            file.seek(0)
            head = file.read(4096)
            if b"Exif" not in head:
                raise
        # Some of Pillow's plugins fail on malformed EXIF in `open`. Renaming the block defers parsing to `getexif`.
        data = head + file.read()
        exif_start = head.index(b"Exif")
        image = Image.open(io.BytesIO(data.replace(b"Exif", b"None", 1)))
        image.info.setdefault("exif", data[exif_start : exif_start + 2**16])
        return _within_limit(image)


def _within_limit(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


@contextmanager
def image_file(path: str | Path) -> Iterator[io.BufferedReader | io.BytesIO]:
    """Open an image file for reading, inside `image_errors`."""
    with image_errors(path):
        if member := Member.of(path):
            yield io.BytesIO(member.read())
            return
        if not Path(path).is_file() and Path(path).exists():  # opening a pipe would block for ever
            raise OSError("it is not a file")
        with Path(path).open("rb") as file:
            yield file


@contextmanager
def image_errors(name: str | Path) -> Iterator[None]:
    """Turn any error from reading an image into a HyplibError that names the file and the fix."""
    try:
        yield
    except HyplibError:
        raise
    except FileNotFoundError:
        if Path(name).is_symlink():
            cause = f"it is a link to {Path(name).readlink()}, which does not exist"
            raise HyplibError(f"Cannot read the image {name}: {cause}. Restore that, or remove the link.") from None
        raise HyplibError(f"The image {name} does not exist. Check the path.") from None
    except Image.DecompressionBombError:
        raise HyplibError(f"The image {name} is over the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        if not str(name).lower().endswith(HEIF_SUFFIXES):
            cause = "it is damaged, or in a format that Pillow does not read. Save it as JPEG or PNG."
        elif "HEIF" in Image.OPEN:
            cause = "this HEIC file is damaged. Replace or remove it."
        else:
            cause = "this HEIC file needs a plugin. Run: pip install pillow-heif"
        raise HyplibError(f"Cannot read the image {name}: {cause}") from None
    except Exception as error:  # Pillow's decoders raise many kinds of error on a damaged file
        cause = getattr(error, "strerror", None) or str(error).strip()
        raise HyplibError(f"Cannot read the image {name}: {cause}. Replace or remove it.") from None
