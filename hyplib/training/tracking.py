"""TensorBoard and W&B: one run for each model, which a resumed training goes on with."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from hyplib.files import read_json, write_json


def _wandb_options(logs: Path, step: int, described: dict[str, Any]) -> dict[str, Any]:
    if not step or not (logs / "wandb.json").is_file():
        write_json(logs / "wandb.json", {"id": os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)})
    name = os.environ.get("WANDB_NAME") or described["name"]
    return {"id": read_json(logs / "wandb.json")["id"], "resume": "allow", "name": name, "dir": logs}


def _describe_to_tensorboard(writer: Any, described: dict[str, Any]) -> None:
    from torch.utils.tensorboard.summary import hparams

    # The writer's own `add_hparams` would start a second run at each start.
    flat = {
        key: value if isinstance(value, str | int | float) else json.dumps(value) for key, value in described.items()
    }
    for summary in hparams(flat, {"loss": 0}):
        writer.file_writer.add_summary(summary)


@contextmanager
def tracked(
    accelerator: Accelerator, tracker: str | None, logs: Path, step: int, described: dict[str, Any] | None
) -> Iterator[None]:
    """Open the tracker of a training that has `step` steps behind it. `described` holds its name and settings."""
    if not (tracker and described and accelerator.is_main_process):
        yield
        return
    if tracker == "wandb":
        options = _wandb_options(logs, step, described)
        accelerator.init_trackers(os.environ.get("WANDB_PROJECT") or "hyplib", described, {tracker: options})
    else:  # what was logged between the last save and a kill is logged again
        accelerator.init_trackers("hyplib", init_kwargs={tracker: {"purge_step": step + 1}})
        _describe_to_tensorboard(accelerator.get_tracker(tracker, unwrap=True), described)
    try:
        yield
    finally:
        while accelerator.trackers:
            accelerator.trackers.pop().finish()
