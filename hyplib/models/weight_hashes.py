"""Hashes of weights. They tie checkpoints, cached features and stored vectors to the model that made them."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

State = dict[str, Tensor]
# For each storage: (address, shape) of a tensor in it -> (the tensor's version counter when it was hashed, its hash).
_HASH_CACHE: WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, torch.Size], tuple[int, str]]]
_HASH_CACHE = WeakKeyDictionary()


def _hash_values(values: Tensor) -> str:
    return hashlib.sha256(values.numpy().data).hexdigest()[:32]


def _cached_hash(tensor: Tensor) -> str | None:
    """The tensor's last hash, or None if it has none or may have changed since."""
    entries = _HASH_CACHE.get(tensor.untyped_storage(), {})
    version, last_hash = entries.get((tensor.data_ptr(), tensor.shape), (None, None))
    return last_hash if not tensor.requires_grad and version == tensor._version else None


def _cache_hash(tensor: Tensor, new_hash: str) -> None:
    # The hash of a trainable tensor is never reused, even if the tensor is frozen later.
    version = -1 if tensor.requires_grad else tensor._version
    entries = _HASH_CACHE.setdefault(tensor.untyped_storage(), {})
    entries[tensor.data_ptr(), tensor.shape] = (version, new_hash)


def tensor_hashes(tensors: Iterable[Tensor], use_cache: bool = False) -> list[str]:
    """Hash all the values of each tensor, as float32.

    With `use_cache`, a frozen tensor's last hash is reused until PyTorch's version counter shows a write to it.
    """
    tensors = list(tensors)
    hashes = {}
    if use_cache:
        for i, tensor in enumerate(tensors):
            if cached_hash := _cached_hash(tensor):
                hashes[i] = cached_hash
    missing = [i for i in range(len(tensors)) if i not in hashes]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        values = (tensors[i].detach().float().cpu().contiguous() for i in missing)
        for i, new_hash in zip(missing, pool.map(_hash_values, values), strict=True):
            hashes[i] = new_hash
            _cache_hash(tensors[i], new_hash)
    return [hashes[i] for i in range(len(tensors))]


def state_hashes(state: State, use_cache: bool = False) -> dict[str, str]:
    """The hash of each tensor of a state dict, by key."""
    return dict(zip(state, tensor_hashes(state.values(), use_cache), strict=True))


def format1_hash(state: State) -> str:
    """The hash that identifies weights in files of format 1. It covers an evenly spaced sample of each tensor."""
    hasher = hashlib.sha256()
    for key in sorted(state):
        values = state[key].flatten().cpu()
        sample = values[:: max(1, len(values) // 64)]
        hasher.update(key.encode() + sample.float().numpy().tobytes())
    return hasher.hexdigest()[:32]
