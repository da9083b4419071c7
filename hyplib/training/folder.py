"""Decides whether a model's folder is reused, resumed, set aside or refused."""

import hashlib
import os
import shutil
import time
from functools import cache
from pathlib import Path
from typing import Any

from hyplib.errors import HyplibError
from hyplib.files import digest, read_json, say, write_json
from hyplib.models.checkpoint import DESCRIPTION
from hyplib.training.loop import RESUME

IDENTITY = "training.json"
TRAINING_CODE = (
    "geometry/kernels.py",
    "geometry/scores.py",
    "losses/*.py",
    "models/*.py",
    "training/*.py",
    "data/captions.py",
    "data/negation.py",
    "data/absence.py",
)


def file_digest(*paths: Path) -> str:
    # Read as text, so that a checkout with Windows line ends gives the same digest.
    return hashlib.sha256("".join(path.read_text("utf-8", "replace") for path in paths).encode()).hexdigest()[:16]


@cache
def code_digest(*patterns: str) -> str:
    package = Path(__file__).parents[1]
    return file_digest(*(path for pattern in patterns for path in sorted(package.glob(pattern))))


def forced_since() -> float:
    """When the command began. `--force` retrains each older model once, however many notebooks ask for it."""
    return float(os.environ.get("HYPLIB_STARTED") or time.time())


def _stored_identity(folder: Path) -> dict[str, Any] | None:
    """What a finished or half-finished model in `folder` was trained with."""
    if (folder / IDENTITY).is_file():
        return read_json(folder / IDENTITY) if (folder / DESCRIPTION).is_file() or (folder / RESUME).is_file() else None
    if folder.is_dir() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise HyplibError(f"{folder} holds files that hyplib did not train. Move them, or choose another --out.")
    return None


def refuse_other_settings(folder: Path, settings: dict[str, Any]) -> None:
    # A setting that the stored run does not know was added by a later release, and comes with a change of code.
    old = settings | (_stored_identity(folder) or {}).get("settings", {})
    if differences := [
        f"{key} was {old[key]!r} and is now {new!r}" for key, new in settings.items() if old[key] != new
    ]:
        raise HyplibError(
            f"{folder} holds another configuration: {'; '.join(differences)}. "
            "Choose another --out, or replace it with --force."
        )


def claim(folder: Path, identity: dict[str, Any], stale_before: float | None) -> None:
    """Leave `folder` empty, or holding a finished or half-finished model of this `identity`."""
    if stored := _stored_identity(folder):
        changed = [part for part in identity if stored[part] != identity[part]]
        if stale_before is not None and (changed or stored["started"] < stale_before):
            shutil.rmtree(folder)
        elif not changed:
            return
        else:
            refuse_other_settings(folder, identity["settings"])
            if (folder / DESCRIPTION).is_file():
                earlier = folder.with_name(f"{folder.name}.earlier-{digest(stored)[:8]}")
                say(
                    f"The {' and '.join(changed)} changed, so {folder.name} trains again. "
                    f"The old model is in {earlier.name}."
                )
                folder.rename(earlier)
            elif "data" in changed:
                raise HyplibError(
                    f"{folder} is half trained on other data. Restore the data, or start again with --force."
                )
            else:
                say(f"{folder.name} resumes, although the training code has changed since it stopped.")
    write_json(folder / IDENTITY, identity | {"started": time.time()})
