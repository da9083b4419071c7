"""Photos as people have them, turned into upright 8-bit RGB."""

import hashlib
import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from hyplib.data.jpeg import decode_unended
from hyplib.data.listing import HEIF_SUFFIXES
from hyplib.errors import HyplibError

with suppress(ImportError):  # an extra, because its wheels are under the GPL
    import pillow_heif

    pillow_heif.register_heif_opener()

MAX_PIXELS = 210_000_000  # Pillow holds four bytes for each, so this stays within 1 GB
FULL_SIZE = 64_000_000  # a photo of more pixels is read at a quarter of its width and height
_TURN = Image.Transpose
_UPRIGHT = {2: _TURN.FLIP_LEFT_RIGHT, 3: _TURN.ROTATE_180, 4: _TURN.FLIP_TOP_BOTTOM, 5: _TURN.TRANSPOSE}
_UPRIGHT |= {6: _TURN.ROTATE_270, 7: _TURN.TRANSVERSE, 8: _TURN.ROTATE_90}
_ALONE = threading.RLock()


def open_image(source: str | Path | Image.Image) -> Image.Image:
    """Decode a photo as a viewer shows it: rotated by its EXIF tag, with transparency over white."""
    if isinstance(source, Image.Image):
        with _explained(getattr(source, "filename", "") or "in memory"):
            return _shown(_within_limit(source)).copy()
    with _file(source) as file:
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
            open_image(path)
        else:
            with _file(path) as file:
                _header(file)
    except HyplibError as error:
        return str(error)
    return None


def image_digest(source: str | Path | Image.Image) -> str:
    """SHA-256 of a file's bytes, or of the pixels of an image in memory."""
    if isinstance(source, Image.Image):
        image = open_image(source)
        return hashlib.sha256(f"{image.mode} {image.size}".encode() + image.tobytes()).hexdigest()
    with _file(source) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_deep_tiff(path: str) -> bool:
    """Whether this is a TIFF of more than 8 bits of grey, whose white `_grey` has to work out."""
    if path.lower().endswith((".tif", ".tiff")):
        with suppress(HyplibError), _file(path) as file:
            return _header(file).mode.startswith("I")
    return False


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
    return image if image.mode == "RGB" else image.convert("RGB")


def _grey(image: Image.Image, stored: Image.Image) -> Image.Image:
    """Scale deep values to 8 bits. Pillow's own conversion clips at 255, which turns a 16-bit photo white."""
    pixels = np.nan_to_num(np.array(image, dtype=np.float32), copy=False, posinf=0)
    brightest, bits = float(pixels.max()), getattr(stored, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    whites = [2**bits - 1]
    if image.mode == "F":
        whites = [1, 255]
    elif bits >= 16 and stored.format in ("TIFF", None):  # sensors put fewer bits into these; other formats fill all 16
        whites = [255, 1023, 4095, 65535]
    pixels *= 255 / next((white for white in whites if white >= brightest), brightest)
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
def _file(path: str | Path) -> Iterator[io.BufferedReader]:
    with _explained(path):
        if not Path(path).is_file() and Path(path).exists():  # opening a pipe would wait for ever
            raise OSError("it is not a file")
        with Path(path).open("rb") as file:
            yield file


@contextmanager
def _explained(name: str | Path) -> Iterator[None]:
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
