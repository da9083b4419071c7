"""Gets one file from a server. A passing fault is retried, and an answer that is not the file is never kept."""

import io
import json
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from huggingface_hub import get_session, hf_raise_for_status
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.file_download import http_get
from PIL import Image
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

ATTEMPTS = 6
WAIT = wait_exponential()  # 1, 2, 4, 8 and 16 seconds
BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_SIGNATURES = {".zip": (b"PK",), ".pt": (b"PK", b"\x80"), ".parquet": (b"PAR1",)}
_TEXT_SUFFIXES = (".csv", ".json", ".jsonl")


class NotTheFile(ValueError):
    def __init__(self, name: str) -> None:
        super().__init__(f"what came is not {name}. If this network has a proxy or a login page, sign in first")


def http_status(error: BaseException | None) -> int | None:
    """The status behind an error, which a library may have wrapped in errors of its own."""
    while error:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return status
        error = error.__cause__ or error.__context__
    return None


def is_server_busy(error: BaseException) -> bool:
    return isinstance(error, Exception) and http_status(error) in BUSY_STATUSES


def _is_transient(error: BaseException) -> bool:
    """Whether the server was busy or the connection failed. Each HTTP client has its own errors for the latter."""
    if not isinstance(error, Exception) or isinstance(error, ValueError | OfflineModeIsEnabled):
        return False
    is_disk_error = isinstance(error, OSError) and error.errno is not None
    return not is_disk_error and http_status(error) in (None, *BUSY_STATUSES)


def retrying(condition: Callable[[BaseException], bool] = _is_transient) -> Any:
    """A decorator that calls its function again, with exponential backoff, after an error that meets `condition`."""
    return retry(retry=retry_if_exception(condition), stop=stop_after_attempt(ATTEMPTS), wait=WAIT, reraise=True)


@retrying()
def remote_size(url: str) -> int:
    """The size in bytes of the file at `url`, or 0 if the server does not say."""
    response = get_session().head(url, headers={"Accept-Encoding": "identity"}, follow_redirects=True, timeout=30)
    hf_raise_for_status(response)
    if response.headers.get("Content-Type", "").startswith("text/html"):
        raise NotTheFile(url.rpartition("/")[2])
    return int(response.headers.get("Content-Length", 0))


@retrying()
def download_image(url: str) -> tuple[bytes, Image.Image]:
    """An image's file, and its pixels. Decoding them proves that the whole image came."""
    response = get_session().get(url, follow_redirects=True, timeout=60)
    hf_raise_for_status(response)
    try:
        # A few of COCO's .jpg files are PNGs.
        return response.content, Image.open(io.BytesIO(response.content), formats=["JPEG", "PNG"]).convert("RGB")
    except OSError:
        raise NotTheFile(url.rpartition("/")[2]) from None


def _has_signature(file: Path) -> bool:
    """Whether a binary file begins as its format does. A text file has no signature."""
    if file.suffix == ".tar":
        return tarfile.is_tarfile(file)
    with file.open("rb") as opened:
        return opened.read(4).startswith(_SIGNATURES.get(file.suffix, ()))


def _is_readable(file: Path) -> bool:
    """Whether a file is in the format of its suffix. The rest of an archive is checked as it is unpacked."""
    try:
        match file.suffix:
            case ".json":
                json.loads(file.read_bytes())
            case ".jsonl":
                for line in file.read_bytes().splitlines():
                    json.loads(line)
            case ".parquet":
                pq.read_metadata(file)
    except (ValueError, OSError):
        return False
    return file.suffix in _TEXT_SUFFIXES or _has_signature(file)


@retrying()
def download_file(url: str, file: Path, size: int, column: str = "") -> None:
    """Download `url` to `file`. `size` is 0 if it is unknown, and a table must hold the name `column`.

    A binary file goes on from the last byte of an earlier attempt, unless what that got was a login page.
    """
    resumes = file.is_file() and file.stat().st_size <= size and _has_signature(file)
    with file.open("ab" if resumes else "wb") as partial:
        if not resumes or partial.tell() < size:
            http_get(url, partial, resume_size=partial.tell())
    has_column = not column or column.encode() in file.read_bytes()
    if not (size in (0, file.stat().st_size) and _is_readable(file) and has_column):
        file.unlink()
        raise NotTheFile(file.name)
