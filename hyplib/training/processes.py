"""Several processes, on one machine or on many."""

from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import is_initialized
from accelerate.utils import gather_object

BARRIER_TIMEOUT = timedelta(days=14)  # another job may hold a model's lock for as long as that model trains
BUCKET_TENSORS = 32
_barrier_numbers = count()


def make_accelerator(device: torch.device, tracker: str | None = None, folder: Path | None = None) -> Accelerator:
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # or pinning memory would open GPU 0
    # Accelerate keeps its first choice of device, and refuses cpu=True afterwards.
    cpu = device.type == "cpu" and not is_initialized()
    return Accelerator(cpu=cpu, log_with=tracker, project_dir=folder and folder / "logs")


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def barrier(answer: Any = None) -> Any:
    """Wait for all processes, and return the main process's `answer` to each.

    NCCL times out after ten minutes, which is right for a hang but not while one process validates, saves or waits
    for a lock. So this barrier uses the launcher's key-value store.
    """
    if not _is_distributed():
        return answer
    store = torch.distributed.distributed_c10d._get_default_store()
    key = f"hyplib/{next(_barrier_numbers)}"
    if store.add(key, 1) == torch.distributed.get_world_size():
        store.set(f"{key}/all", "")
    store.wait([f"{key}/all"], BARRIER_TIMEOUT)
    return gather_object([answer])[0]  # which also keeps the store's host from exiting while others read it


def sum_gradients(gradients: list[torch.Tensor], accelerator: Accelerator) -> None:
    """All-reduce the gradients in place. DistributedDataParallel cannot, since a step has many backward passes."""
    if not _is_distributed():
        return
    for start in range(0, len(gradients), BUCKET_TENSORS):
        bucket = gradients[start : start + BUCKET_TENSORS]
        total = accelerator.reduce(torch.cat([gradient.flatten() for gradient in bucket]), "sum")
        for gradient, summed in zip(bucket, total.split([g.numel() for g in bucket]), strict=True):
            gradient.copy_(summed.view_as(gradient))


def leave() -> None:
    """Destroy the process group, if there is one. NCCL warns of one that is left open."""
    if _is_distributed():
        torch.distributed.destroy_process_group()
