"""Decides whether a model's folder is reused, resumed, set aside or refused."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hyplib.config import Config
from hyplib.errors import HyplibError
from hyplib.files import digest, read_json, say, write_json, writing
from hyplib.models.checkpoint import DESCRIPTION, WEIGHTS
from hyplib.training.loop import RESUME, read_resume

IDENTITY = "training.json"
ADVICE = "Choose another --out, or replace it with --force."


def forced_since(otherwise: float | None = None) -> float:
    """When the command began. `--force` retrains each older model once, however many notebooks ask for it."""
    return float(os.environ.get("HYPLIB_STARTED") or otherwise or time.time())


@contextmanager
def one_attempt(config: Config, folder: Path, command: Any) -> Iterator[None]:
    """A forced command keeps the time of its first attempt until it has ended well, so a requeued job goes on."""
    if not config.force or os.environ.get("HYPLIB_STARTED"):
        yield
        return
    marker = folder / ".locks" / f"forced-{digest([config.model_dump(mode='json'), command])}.json"
    if not marker.is_file():
        write_json(marker, {"started": time.time()})
    os.environ["HYPLIB_STARTED"] = str(read_json(marker)["started"])
    try:
        yield
        marker.unlink(missing_ok=True)
    finally:
        del os.environ["HYPLIB_STARTED"]


def stored_identity(folder: Path) -> dict[str, Any] | None:
    """What a finished or half-finished model in `folder` was trained with."""
    if (folder / IDENTITY).is_file():
        return read_json(folder / IDENTITY) if (folder / DESCRIPTION).is_file() or (folder / RESUME).is_file() else None
    if folder.is_dir() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise HyplibError(f"{folder} holds files that hyplib did not train. Move them, or choose another --out.")
    return None


def is_shared(key: str) -> bool:
    """Whether a model's setting is given outside its recipe's section. Its parent's are named PARENT.KEY."""
    return key in ("recipe", "backbone", "seed") or "." in key


def refuse_other_settings(folder: Path, settings: dict[str, Any], shared_only: bool = False) -> None:
    old = (stored_identity(folder) or {"settings": settings})["settings"]
    differences = [
        "{} was {} and is now {}".format(key, *(repr(one[key]) if key in one else "not set" for one in (old, settings)))
        for key in settings | old
        if old.get(key, ...) != settings.get(key, ...) and (is_shared(key) or not shared_only)
    ]
    if differences:
        raise HyplibError(f"{folder} holds another configuration: {'; '.join(differences)}. {ADVICE}")


def changes(folder: Path, identity: dict[str, Any]) -> list[str]:
    """What has changed since the folder's model was trained."""
    stored, finished = read_json(folder / IDENTITY), (folder / DESCRIPTION).is_file()
    bf16 = (read_json(folder / DESCRIPTION)["history"] if finished else stored).get("bf16")
    present = {stored.get("present"), identity.get("present")}  # None where it is not known
    same = {
        "settings": stored["settings"] == identity["settings"],
        "data": stored["data"] == identity["data"] and (None in present or len(present) == 1),
        "code": identity["code"] in (stored["code"], stored.get("code_afterwards")),
        "precision": bf16 is None or identity.get("precision") in (None, "auto", "bf16" if bf16 else "fp32"),
        "weights file": not finished or (folder / WEIGHTS).is_file(),
    }
    return [part for part in same if not same[part]]


def refuse_to_resume(folder: Path, changed: list[str]) -> None:
    if not (folder / DESCRIPTION).is_file() and (parts := " and ".join(sorted({"data", "precision"} & {*changed}))):
        raise HyplibError(f"{folder} is half trained on other {parts}. Restore that, or start again with --force.")


def set_aside(folder: Path, target: Path, reason: str) -> None:
    """Move a model out of the way: to `target` if that is free, and else to NAME.earlier-DIGEST."""
    if target.exists():
        target = folder.with_name(f"{folder.name}.earlier-{digest(read_json(folder / IDENTITY))[:8]}")
    with writing(target):
        folder.rename(target)
    say(f"{reason} The old model is in {target}.")


def replaced(folder: Path) -> Path:
    """Where a finished model waits until the one that `--force` trains in its place is saved."""
    return folder.with_name(f"{folder.name}.replaced")


def claim(folder: Path, identity: dict[str, Any], stale_before: float | None) -> None:
    """Leave `folder` empty, or holding a finished or half-finished model of this `identity`."""
    changed = changes(folder, identity) if (stored := stored_identity(folder)) else []
    finished = (folder / DESCRIPTION).is_file()
    if stored and not changed:
        if stale_before is None or (finished and stored["started"] >= stale_before):
            return
        with suppress(HyplibError):  # a forced job that was stopped goes on, unless its state is damaged
            if not finished and read_resume(folder / RESUME):
                return write_json(folder / IDENTITY, stored | {"started": time.time()})
    elif stored and stale_before is None:
        refuse_other_settings(folder, identity["settings"])
        refuse_to_resume(folder, changed)
        set_aside(folder, folder, f"The {' and '.join(changed)} changed, so {folder.name} trains again.")
    with writing(folder / IDENTITY):
        if stale_before is not None and finished:
            shutil.rmtree(replaced(folder), ignore_errors=True)
            folder.rename(replaced(folder))
        (folder / RESUME).unlink(missing_ok=True)
        shutil.rmtree(folder / "scores", ignore_errors=True)
    write_json(folder / IDENTITY, identity | {"started": time.time(), "changed": changed})
