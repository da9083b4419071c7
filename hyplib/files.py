"""Output: atomic writes, locks, versioned JSON, checksums, and messages to the user."""

import hashlib
import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, SoftFileLease, Timeout

from hyplib.errors import HyplibError

FORMAT = 3


def cache_folder() -> Path:
    return Path(os.environ.get("HYPLIB_CACHE") or Path.home() / ".cache" / "hyplib").expanduser()


def make_folder(path: Path) -> None:
    """Make a folder and its parents, but refuse a path like new/../mine where `new` does not exist.

    Checks that protect the files in `mine` see nothing under that path, yet making `new` would let a write reach them.
    """
    for step in (path, *path.parents):
        if step.name == ".." and not step.exists():
            raise HyplibError(f"{path} leads through {step.parent}, which does not exist. Check the path.")
    path.mkdir(parents=True, exist_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes the folder of `path`, and turns a full disk or a read-only folder into one message."""
    try:
        make_folder(path.parent)
        yield
    except Exception as error:
        # Libraries written in Rust pass the system's error on as text.
        if isinstance(error, HyplibError | Timeout) or not (isinstance(error, OSError) or "os error" in str(error)):
            raise
        cause = getattr(error, "strerror", None) or error
        raise HyplibError(f"Cannot write {path}: {cause}. Free some space, or check the permissions.") from error


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """A hidden folder next to `beside`, which is deleted when the block ends.

    It is no TemporaryDirectory, since on Windows a file that is written in one keeps its private permissions.
    """
    folder = beside.with_name(f".{beside.name}.{secrets.token_hex(4)}.partial")
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` once the block has ended well."""
    # safetensors writes a private file of its own beside its target, so the target gets a folder, and its mode back.
    with writing(path), scratch_folder(path) as folder:
        partial = folder / path.name
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)


@contextmanager
def locked(file: Path, timeout: float = -1) -> Iterator[None]:
    """Hold the lock `file`, so that jobs which write the same thing take turns. By default this waits for ever."""
    with writing(file), ExitStack() as attempt:
        try:
            attempt.enter_context(FileLock(file, timeout, fallback_to_soft=False))
        except Timeout:
            raise
        except OSError:  # no flock, as on Lustre. A lease runs out even if its holder was killed on another node.
            attempt.enter_context(SoftFileLease(file.with_suffix(".lease"), timeout=timeout))
        held = attempt.pop_all()
    with held:
        yield


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="surrogateescape")


def as_json(contents: dict[str, Any], indent: int | None = 1) -> str:
    return json.dumps(contents | {"format": FORMAT}, indent=indent) + "\n"


def write_json(path: Path, contents: dict[str, Any], indent: int | None = 1) -> None:
    write_text(path, as_json(contents, indent))


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify(path: Path, description: dict[str, Any], fix: str) -> None:
    """Refuse a file whose checksum is not the one in `description`. Format 1 did not always record a checksum."""
    if "sha256" in description and path.is_file() and checksum(path) != description["sha256"]:
        raise HyplibError(f"{path} is damaged: its checksum has changed. Restore it, or {fix}.")


def versioned(text: str | bytes, path: Path) -> dict[str, Any]:
    """Parse JSON that hyplib wrote, and refuse a format that is newer than this release."""
    try:
        contents = json.loads(text)
        version = contents["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise HyplibError(f"{path} is damaged or was not written by hyplib. Restore or delete it.") from error
    if version not in range(1, FORMAT + 1):
        raise HyplibError(f"{path} has format {version}, and this hyplib reads up to {FORMAT}. Upgrade hyplib.")
    return contents


def read_json(path: Path) -> dict[str, Any]:
    return versioned(path.read_bytes(), path)


def json_hash(contents: Any) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]


def without_home(text: str) -> str:
    """`text` with ~ for the home folder, whose path names the user. Reports and tables are made to be shared."""
    home = str(Path.home())
    return re.sub(rf"(?<![\w.-]){re.escape(home)}(?![\w.-])", "~", text) if Path(home).name else text


def remarks() -> TextIO:
    """The stream for progress and messages: standard error, but standard output in a notebook, where that is red.

    With HYPLIB_REMARKS=stderr a notebook uses standard error too, so that nbval can compare a cell's results alone.
    """
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return sys.stdout if in_notebook and os.environ.get("HYPLIB_REMARKS") != "stderr" else sys.stderr


def say(message: str) -> None:
    """Print a message for the user, from the main process only."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=remarks())
