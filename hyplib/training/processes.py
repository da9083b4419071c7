"""Several processes, on one machine or on many."""

from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import is_initialized
from accelerate.utils import gather_object

PATIENCE = timedelta(days=14)  # another job may hold a model's lock for as long as that model trains
_meetings = count()


def make_accelerator(device: torch.device, tracker: str | None = None, folder: Path | None = None) -> Accelerator:
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # or pinning memory would open GPU 0
    # Accelerate keeps its first choice of device, and refuses to be told of the processor afterwards.
    cpu = device.type == "cpu" and not is_initialized()
    return Accelerator(cpu=cpu, log_with=tracker, project_dir=folder and folder / "logs")


def _several() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def barrier(answer: Any = None) -> Any:
    """Wait for all processes, however long one validates, saves or waits for a lock, and give the main one's `answer`.

    NCCL ends a collective after ten minutes, which is right for a hang. So this waits in the launcher's store.
    """
    if not _several():
        return answer
    store, key = torch.distributed.distributed_c10d._get_default_store(), f"hyplib/{next(_meetings)}"
    if store.add(key, 1) == torch.distributed.get_world_size():
        store.set(f"{key}/all", "")
    store.wait([f"{key}/all"], PATIENCE)
    return gather_object([answer])[0]  # which also keeps the store's host from exiting while others read it


def sum_gradients(gradients: list[torch.Tensor], accelerator: Accelerator) -> None:
    """Once a step and by hand: DistributedDataParallel expects one backward pass for each forward pass."""
    for start in range(0, len(gradients) if _several() else 0, 32):
        bucket = gradients[start : start + 32]
        total = accelerator.reduce(torch.cat([gradient.flatten() for gradient in bucket]), "sum")
        for gradient, summed in zip(bucket, total.split([g.numel() for g in bucket]), strict=True):
            gradient.copy_(summed.view_as(gradient))


def leave() -> None:
    """End the group of processes, if there is one. NCCL warns of one that is left open."""
    if _several():
        torch.distributed.destroy_process_group()
