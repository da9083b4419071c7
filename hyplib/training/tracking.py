"""TensorBoard and W&B: each model is one run, also when its training is resumed."""

import os
import secrets
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from hyplib.files import read_json, write_json


def start_tracker(
    accelerator: Accelerator, tracker: str, folder: Path, step: int, name: str, description: dict[str, Any]
) -> None:
    """Open the tracker of a training that has taken `step` steps."""
    settings = description["settings"] | {"name": name, "recipe": description["recipe"], "seed": description["seed"]}
    if tracker == "tensorboard":  # what was logged between the last save and a kill is logged again
        accelerator.init_trackers("hyplib", init_kwargs={tracker: {"purge_step": step + 1}})
        plain = {key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()}
        accelerator.get_tracker(tracker, unwrap=True).add_hparams(plain, {}, run_name=".")
        return
    record = folder / "logs" / "wandb.json"
    if not step or not record.is_file():
        write_json(record, {"id": os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)})
    options = {"id": read_json(record)["id"], "resume": "allow", "dir": record.parent}
    options["name"] = os.environ.get("WANDB_NAME") or name
    accelerator.init_trackers(os.environ.get("WANDB_PROJECT") or "hyplib", settings, {tracker: options})
