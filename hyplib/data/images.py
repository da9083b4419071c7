"""Which files are photos, what identifies one, and decoding it to upright 8-bit RGB."""

import io
import os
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

from hyplib.data.jpeg import decode_unended
from hyplib.data.records import GuidedSet
from hyplib.errors import HyplibError

with suppress(ImportError):  # an extra, because its wheels are under the GPL
    import pillow_heif

    pillow_heif.register_heif_opener()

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
MAX_PIXELS = 210_000_000  # Pillow holds four bytes for each, so this stays within 1 GB
FULL_SIZE = 64_000_000  # a photo of more pixels is read at a quarter of its width and height
MOST_CHECKED = 20_000  # up to so many photos are opened ahead of the work; more would delay its start
_TURN = Image.Transpose
_UPRIGHT = {2: _TURN.FLIP_LEFT_RIGHT, 3: _TURN.ROTATE_180, 4: _TURN.FLIP_TOP_BOTTOM, 5: _TURN.TRANSPOSE}
_UPRIGHT |= {6: _TURN.ROTATE_270, 7: _TURN.TRANSVERSE, 8: _TURN.ROTATE_90}
_ALONE = threading.RLock()


def is_stray(name: str) -> bool:
    """Whether a file or folder is a system's own: hidden, or the thumbnails, bin or snapshots of a NAS or a desktop."""
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not is_stray(name)


def open_image(source: str | Path | Image.Image, colour_profile: bool = True) -> Image.Image:
    """Decode a photo as a viewer shows it: upright, in sRGB by its `colour_profile`, with transparency over white."""
    image, transform = open_unconverted(source, colour_profile)
    return transform.apply(image) if transform else image


def open_unconverted(
    source: str | Path | Image.Image, colour_profile: bool = True
) -> tuple[Image.Image, ImageCms.ImageCmsTransform | None]:
    """The photo in RGB, and the transform that it still needs to be in sRGB, which costs less once it is small."""
    image = _decoded(source)
    profile = image.info.pop("icc_profile", None)
    transform = _to_srgb(profile, image.mode) if profile and colour_profile else None
    if image.mode == "RGB":
        return image, transform
    return transform.apply(image) if transform else image.convert("RGB"), None


@lru_cache(maxsize=128)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a profile that is damaged or does not fit the pixels, which viewers ignore too."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # A third of photos name sRGB, and converting one takes twice as long as decoding it.
    colours = 5 * np.indices((52, 52, 52), np.uint8).T.reshape(52, -1, 3)
    if mode == "RGB" and np.allclose(np.asarray(transform.apply(Image.fromarray(colours))), colours, rtol=0, atol=1):
        return None
    return transform


def _decoded(source: str | Path | Image.Image) -> Image.Image:
    if isinstance(source, Image.Image):
        with image_errors(getattr(source, "filename", "") or "in memory"):
            return _shown(_within_limit(source)).copy()
    with image_file(source) as file:
        stored = _header(file)
        if stored.format == "HEIF" and stored.width * stored.height > FULL_SIZE:
            with _ALONE:  # the plugin would hold all pixels twice
                stored = Image.fromarray(np.asarray(pillow_heif.open_heif(source))[::4, ::4])
        try:
            return _shown(stored, draft=True)
        except OSError as error:
            if stored.format not in ("JPEG", "MPO") or "truncated" not in str(error):
                raise
        del stored
        file.seek(0)
        return decode_unended(file.read(), lambda data: _shown(_header(io.BytesIO(data)), draft=True))


def image_problem(path: str | Path, decode: bool = False) -> str | None:
    """What is wrong with a photo. Its header shows most of that, but only `decode` finds a file that is cut short."""
    try:
        if decode:
            _decoded(path)
        else:
            with image_file(path) as file:
                _header(file)
    except HyplibError as error:
        return str(error)
    return None


def image_paths(items: Sequence[Any]) -> list[str]:
    if items and isinstance(items[0], GuidedSet):
        return list(dict.fromkeys(p for one in items for p in [*one.gallery, *(query.image for query in one.queries)]))
    return list(dict.fromkeys(item.image for item in items if item.image))


def file_sizes(paths: Iterable[str]) -> dict[str, int]:
    sizes = {}
    for path in paths:
        with suppress(OSError, ValueError):  # a missing photo is equal to no other
            sizes[path] = os.stat(path).st_size  # noqa: PTH116 (a Path for each of a million rows is slow)
    return sizes


def check_images(paths: Sequence[str], advice: str) -> None:
    """Refuse unreadable images before long work: by decoding them if that is quick, or else by their headers."""
    if len(paths) > MOST_CHECKED:
        return
    quick = sum(file_sizes(paths).values()) < 200e6
    with ThreadPoolExecutor() as pool:
        problems = list(pool.map(partial(image_problem, decode=quick), paths))
    if broken := list(filter(None, problems)):
        raise HyplibError(f"{len(broken)} of {len(paths)} images cannot be read. {broken[0]} {advice}")


def _shown(stored: Image.Image, draft: bool = False) -> Image.Image:
    image, large = stored, stored.width * stored.height > FULL_SIZE
    with _lenient() if large else nullcontext():
        if large:
            quarter = max(1, stored.width // 4), max(1, stored.height // 4)
            if draft:  # a JPEG then decodes at that size
                stored.draft(None, quarter)
            image = stored.resize(quarter, Image.Resampling.NEAREST)  # any other filter may copy the whole first
        stored.load()
    if image.mode.startswith(("I", "F")):
        image = _grey(image, stored)
    turn = None
    with _lenient(), suppress(Exception):  # a viewer ignores EXIF that it cannot parse, and Pillow raises many kinds
        turn = _UPRIGHT.get(stored.getexif().get(ExifTags.Base.Orientation, 1))
    if turn is not None:
        image = image.transpose(turn)
        image.info = {key: value for key, value in image.info.items() if key in ("transparency", "icc_profile")}
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("L" if stored.mode == "LA" else "RGB")
    image.info["icc_profile"] = stored.info.get("icc_profile")
    return image


def _grey(image: Image.Image, stored: Image.Image) -> Image.Image:
    """Scale deep values to 8 bits. Pillow's own conversion clips at 255, which turns a 16-bit photo white."""
    pixels = np.nan_to_num(np.array(image, dtype=np.float32), copy=False, posinf=0)
    bits = getattr(stored, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    pixels *= 255 / (1 if image.mode == "F" else 2**bits - 1)
    return Image.fromarray(pixels.clip(0, 255, out=pixels).round(out=pixels).astype(np.uint8))


@contextmanager
def _lenient() -> Iterator[None]:
    """Pillow with our limit for its own, and no remarks on metadata. Both are global, so one thread at a time."""
    with _ALONE, warnings.catch_warnings(action="ignore"):
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = usual


def _header(file: IO[bytes]) -> Image.Image:
    with _lenient():
        try:
            return _within_limit(Image.open(file))
        except (UnidentifiedImageError, RuntimeError, ValueError):
            file.seek(0)
            if b"Exif" not in (head := file.read(4096)):
                raise
        # Some readers trip over EXIF as they open a file. Under another name it is left until it is asked for.
        data, start = head + file.read(), head.index(b"Exif")
        image = Image.open(io.BytesIO(data.replace(b"Exif", b"None", 1)))
        image.info.setdefault("exif", data[start : start + 2**16])
        return _within_limit(image)


def _within_limit(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


@contextmanager
def image_file(path: str | Path) -> Iterator[io.BufferedReader]:
    with image_errors(path):
        if not Path(path).is_file() and Path(path).exists():  # opening a pipe would wait for ever
            raise OSError("it is not a file")
        with Path(path).open("rb") as file:
            yield file


@contextmanager
def image_errors(name: str | Path) -> Iterator[None]:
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
        cause = "it is damaged, or in a format that Pillow does not read. Save it as JPEG or PNG."
        if str(name).lower().endswith(HEIF_SUFFIXES):
            needs = "needs a plugin. Run: pip install pillow-heif"
            cause = f"this HEIC file {'is damaged. Replace or remove it.' if 'HEIF' in Image.OPEN else needs}"
        raise HyplibError(f"Cannot read the image {name}: {cause}") from None
    except Exception as error:  # Pillow's decoders raise many kinds of error on a damaged file
        cause = getattr(error, "strerror", None) or str(error).strip()
        raise HyplibError(f"Cannot read the image {name}: {cause}. Replace or remove it.") from None
