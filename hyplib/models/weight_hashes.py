"""Hashes of weights, by which checkpoints, cached features and stored vectors know their model."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

State = dict[str, Tensor]
_DIGESTS: WeakKeyDictionary[torch.UntypedStorage, dict[Any, tuple[int, str]]] = WeakKeyDictionary()


def tensor_hashes(tensors: Iterable[Tensor], remembered: bool = False) -> list[str]:
    """A digest of all the bytes of each tensor. A `remembered` one stands until PyTorch sees a write to the tensor."""

    def hashed(values: Tensor) -> str:
        return hashlib.sha256(values.numpy().data).hexdigest()[:32]

    found: list[Any] = []
    fresh = []
    for tensor in tensors:
        memory, place = _DIGESTS.setdefault(tensor.untyped_storage(), {}), (tensor.data_ptr(), tensor.shape)
        version, known = memory.get(place, (None, None))
        if not remembered or tensor.requires_grad or version != tensor._version:
            fresh.append((len(found), tensor, memory, place))
        found.append(known)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        hashes = pool.map(hashed, (tensor.detach().float().cpu().contiguous() for _, tensor, _, _ in fresh))
        for (position, tensor, memory, place), new in zip(fresh, hashes, strict=True):
            found[position] = new
            memory[place] = -1 if tensor.requires_grad else tensor._version, new
    return found


def state_hashes(state: State, remembered: bool = False) -> dict[str, str]:
    return dict(zip(state, tensor_hashes(state.values(), remembered), strict=True))


def format1_hash(state: State) -> str:
    """What files of format 1 know weights by: an even sample of each tensor."""
    digest = hashlib.sha256()
    for key in sorted(state):
        values = state[key].flatten().cpu()
        digest.update(key.encode() + values[:: max(1, len(values) // 64)].float().numpy().tobytes())
    return digest.hexdigest()[:32]
