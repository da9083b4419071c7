"""Output: writing that a kill cannot leave half done, versioned JSON, and remarks to the user."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hyplib.errors import HyplibError

FORMAT = 1


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` once the block has ended well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, contents: dict[str, Any], indent: int | None = 1) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps({"format": FORMAT, **contents}, indent=indent) + "\n", encoding="utf-8")


def versioned(text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(text)
        version = contents.pop("format")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise HyplibError(f"{path} is damaged or was not written by hyplib. Restore or delete it.") from error
    if version != FORMAT:
        raise HyplibError(f"{path} has format {version}, and this hyplib reads format {FORMAT}. Upgrade hyplib.")
    return contents


def read_json(path: Path) -> dict[str, Any]:
    return versioned(path.read_bytes(), path)


def digest(contents: Any) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]


def say(message: str) -> None:
    """A remark on standard error, which leaves standard output to results. Of several processes the first speaks."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr)
