"""Training in several processes, from a notebook or script that runs as one."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import yaml

from hyplib.errors import HyplibError
from hyplib.models.devices import pick_device, release_memory
from hyplib.store.jobs import Job


def launch(job: Job, run_folder: Path, started: float) -> None:
    """Run `hyplib train` under torchrun."""
    config = job.config
    if any(map(callable, job.custom_code().values())):
        raise HyplibError(
            "Other processes cannot see code defined in Python. Name it as FILE.py:NAME, or use torchrun."
        )
    gpus = torch.cuda.device_count()
    if pick_device(config.device).type == "cuda" and gpus < config.trainer.processes:
        raise HyplibError(f"trainer.processes is {config.trainer.processes}, but PyTorch sees {gpus} GPUs. Lower it.")
    release_memory()
    with TemporaryDirectory() as temporary:
        parameters = Path(temporary) / "params.yaml"
        parameters.write_text(yaml.safe_dump(config.plain() | {"out": str(run_folder)}), encoding="utf-8")
        variation = json.dumps({"seed": job.seed, "backbone": job.backbone, **job.settings.model_dump()})
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={config.trainer.processes}"]
        train = ["-m", "hyplib", "train", str(parameters), job.recipe, "--variation", variation]
        environment = os.environ | {"HYPLIB_STARTED": str(started)}
        if subprocess.run([sys.executable, *torchrun, *train], env=environment, check=False).returncode:
            raise HyplibError(f"Training {job.recipe} in several processes failed. Their own message stands above.")
