"""Choosing a device, and copying to it without waiting."""

import gc
import os
import shutil
from functools import cache

import torch
from torch import Tensor

from hyplib.errors import HyplibError
from hyplib.files import say


@cache
def _say_unused_card() -> None:
    if shutil.which("nvidia-smi"):
        say(
            f"This machine has an NVIDIA driver, but torch {torch.__version__} can use no GPU, so this runs on the "
            "processor. docs/training.md shows which build suits a driver."
        )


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
        cause = str(error).partition("\n")[0].rstrip(".")
        raise HyplibError(f"The device {name!r} cannot be used here: {cause}. Use auto or cpu.") from error


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def uses_bf16(precision: str, device: torch.device) -> bool:
    capable = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return precision == "bf16" or (precision == "auto" and capable)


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
