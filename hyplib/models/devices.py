"""Choosing a device, and copying to it without waiting."""

import gc
import os
import subprocess
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from hyplib.errors import HyplibError
from hyplib.files import say


def _unused_card() -> str:
    """Why PyTorch cannot use this machine's NVIDIA card. Empty if there is none."""
    listing = ""
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
    if not listing.startswith("GPU") and "mismatch" not in listing:
        return ""
    fix = "Install a build that suits the driver (docs/training.md shows how)"
    if "mismatch" in listing:
        cause = "its driver was updated while it was loaded. Restart the machine"
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        cause = "CUDA_VISIBLE_DEVICES hides it. Unset that"
    elif torch.version.cuda is None:
        cause = f"torch {torch.__version__} is a build without CUDA. {fix}"
    else:
        cause = f"torch {torch.__version__} needs a driver for CUDA {torch.version.cuda}; see `nvidia-smi`. {fix}"
    return f"This machine has an NVIDIA card that PyTorch cannot use: {cause}"


@cache
def _say_unused_card() -> None:
    if cause := _unused_card():
        say(f"{cause}, or set the device to cpu. This runs on the processor, which is far slower.")


def pick_device(name: str = "auto") -> torch.device:
    """Under a launcher, `auto` and `cuda` mean this process's own GPU."""
    if name == "auto" and not torch.cuda.is_available():
        _say_unused_card()
        return torch.device("cpu")
    name = "cuda" if name == "auto" else str(name)
    if name == "cuda" and torch.cuda.is_available() and (rank := int(os.environ.get("LOCAL_RANK", -1))) >= 0:
        # Before any tensor, which would open GPU 0. A program that has chosen another GPU keeps it.
        torch.cuda.set_device(torch.cuda.current_device() or rank % torch.cuda.device_count())
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        cause = name.startswith("cuda") and not torch.cuda.is_available() and _unused_card()
        raise HyplibError(f"The device {name!r} cannot be used here. {cause or 'Use auto or cpu'}.") from error


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, but an ordinary copy to a GPU first waits for all the work that is queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def seed_random(seed: int, device: torch.device) -> None:
    """`torch.manual_seed`, which takes a millisecond to note a stack trace for each kind of device that is absent."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        (torch.cuda.manual_seed_all if device.type == "cuda" else torch.manual_seed)(seed)


def release_memory() -> None:
    """Hand back what discarded models held, before another process needs it."""
    gc.collect()
    torch.cuda.empty_cache()
