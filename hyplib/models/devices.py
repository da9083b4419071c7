"""Helpers for devices: choosing one and its precision, non-blocking copies, seeding, and freeing memory."""

import gc
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from hyplib.errors import HyplibError
from hyplib.files import say


@cache
def _warn_unused_gpu(cause: str = "") -> None:
    """Warn, once, if the machine seems to have a GPU that PyTorch cannot use."""
    if cause or shutil.which("nvidia-smi"):
        reason = f" ({cause})" if cause else ""
        say(
            f"This machine has an NVIDIA driver, but torch {torch.__version__} can use no GPU{reason}, so this runs on "
            "the CPU. docs/training.md shows which build suits a driver and a card."
        )


def pick_device(name: str = "auto") -> torch.device:
    """The device called `name`. Under a launcher such as torchrun, `auto` and `cuda` mean this process's GPU."""
    if name == "auto" and not torch.cuda.is_available():
        _warn_unused_gpu()
        return torch.device("cpu")
    wanted = "cuda" if name == "auto" else str(name)
    if wanted == "cuda" and torch.cuda.is_available():
        local_rank = int(os.environ.get("LOCAL_RANK", -1))
        if local_rank >= 0:
            # Set before any tensor is created, which would initialise GPU 0. A GPU that the caller chose is kept.
            torch.cuda.set_device(torch.cuda.current_device() or local_rank % torch.cuda.device_count())
    try:
        # A card that is too old for this build of torch counts as available, and fails only when a kernel runs.
        return torch.ones(1, device=wanted).add(1).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        if name == "auto" and "no kernel image" in cause:
            _warn_unused_gpu(cause)
            return torch.device("cpu")
        raise HyplibError(f"The device {wanted!r} cannot be used here: {cause}. Use auto or cpu.") from error


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def uses_bf16(precision: str, device: torch.device) -> bool:
    capable = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return precision == "bf16" or (precision == "auto" and capable)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A non-blocking `tensor.to(device)`. An ordinary copy to a GPU waits for all the work that is queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def seed_random(seed: int, device: torch.device) -> None:
    """A faster `torch.manual_seed`, which spends a millisecond recording a stack trace for each absent device type."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
    elif device.type != "cpu":
        torch.manual_seed(seed)


@contextmanager
def forked_random(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator within the block, and restore it afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def release_memory() -> None:
    """Free the memory of discarded models, so that another process can use it."""
    gc.collect()
    torch.cuda.empty_cache()
