"""A pretend GPU. Tensors stay in ordinary memory, but those sent to "cuda" say so, and are as strict as a GPU's."""

import traceback
import warnings
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

# These hand values to the processor, or need them for the result's shape, so they wait for all queued work.
WAITING = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__format__", "equal", "allclose"}
WAITING |= {"nonzero", "unique", "bincount", "masked_select"}
MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "expand_as", "view_as"}


class PretendGPU(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.current, self.used, self.waits = 0, set(), []
        self.places = weakref.WeakKeyDictionary()  # by storage, which views and parameters share: a GPU, or "pinned"

    def gpu_of(self, tensor):
        place = self.places.get(tensor.untyped_storage())
        return None if place == "pinned" else place

    def named(self, device):
        device = torch.device(device)
        return device if device.type != "cuda" or device.index is not None else torch.device("cuda", self.current)

    def put(self, result, gpu):
        for tensor in tree_leaves(result) if gpu else ():
            if isinstance(tensor, Tensor):
                self.places[tensor.untyped_storage()] = gpu
                self.used.add(gpu.index)
        return result

    def wait(self):
        ours = [frame for frame in traceback.extract_stack() if "/hyplib/" in frame.filename.replace("\\", "/")]
        self.waits += [frame.name for frame in ours[-1:]]

    def move(self, tensor, device, dtype, non_blocking, copy):
        here, there = self.gpu_of(tensor), self.named(device) if device else self.gpu_of(tensor)
        there = there if there and there.type == "cuda" else None
        if here != there and not (non_blocking and self.places.get(tensor.untyped_storage()) == "pinned"):
            self.wait()
        return self.put(tensor.to(dtype or tensor.dtype, copy=copy or here != there), there)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        gpus = {self.gpu_of(x) for x in tensors}
        gpu = next(filter(None, gpus), None)
        if name == "__get__" and gpu:
            said = {"device": gpu, "is_cuda": True, "is_cpu": False}
            return said[key] if (key := func.__self__.__name__) in said else self.put(func(*args), gpu)
        if name in ("cpu", "cuda"):
            return self.move(args[0], name, None, False, False)
        if name == "to" and not tensors[0].is_meta:
            copy = kwargs.pop("copy", False)
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args[1:], **kwargs)
            return self.move(args[0], (tensors[1:] and self.gpu_of(tensors[1])) or device, dtype, non_blocking, copy)
        if name == "pin_memory":
            self.places[(pinned := args[0].clone()).untyped_storage()] = "pinned"
            return pinned
        if kwargs.get("device") is not None and name != "_parse_to":
            there = self.named(kwargs["device"])
            if there.type == "cuda" and name in ("tensor", "as_tensor"):
                return self.move(func(*args, **kwargs | {"device": None}), there, None, False, False)
            on_gpu = there.type == "cuda"
            return self.put(func(*args, **kwargs | {"device": "cpu" if on_gpu else there}), on_gpu and there)
        if not gpu:
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda tensor to numpy. Use Tensor.cpu() first.")
        indices = tree_leaves(args[1]) if name in ("__getitem__", "__setitem__") else []
        # A GPU's tensor takes indices from the processor, and arithmetic takes single numbers from there.
        spared = {id(x) for x in indices} if self.gpu_of(tensors[0]) else set()
        strict = [x for x in tensors if id(x) not in spared and (x.ndim or self.gpu_of(x) or name in ("stack", "cat"))]
        if name not in MAY_MIX and len({self.gpu_of(x) for x in strict}) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {gpus}.")
        picks = any(isinstance(x, Tensor) and (x.dtype == torch.bool or not self.gpu_of(x)) for x in indices)
        if name in WAITING or picks or name == "new_tensor" or (name == "copy_" and len(gpus) > 1):
            self.wait()
        return self.put(func(*args, **kwargs), self.gpu_of(args[0]) if name == "copy_" else gpu)


@contextmanager
def pretend_gpu(count=1):
    mode, autocast, backward = PretendGPU(), torch.autocast.__init__, torch.autograd.backward

    def set_device(device):
        mode.current = device if isinstance(device, int) else mode.named(device).index

    def on_processor(self, device_type, *arguments, **options):
        autocast(self, "cpu", *arguments, **options)

    def unwatched(*arguments, **options):  # the gradients that torch makes by itself carry no tag
        with torch._C.DisableTorchFunction():
            backward(*arguments, **options)

    def watched_checkpoint(block, *arguments, **options):  # but a recomputed block must take the path that it took
        def watched(*arguments):
            is_active = mode in torch.overrides._get_current_function_mode_stack()
            with torch._C._EnableTorchFunction(), nullcontext() if is_active else mode:
                return block(*arguments)

        return checkpoint(watched, *arguments, **options)

    answers = {"is_available": True, "is_bf16_supported": True, "device_count": count, "get_device_name": "Pretend GPU"}
    with ExitStack() as stack:
        for name, answer in (answers | {"is_current_stream_capturing": False, "manual_seed_all": None}).items():
            stack.enter_context(patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        stack.enter_context(patch.multiple(torch.cuda, set_device=set_device, current_device=lambda: mode.current))
        # torch's own streams and pinning thread would ask the driver, and only the processor's autocast has an effect.
        stack.enter_context(patch.multiple(torch.accelerator, is_available=bool, current_accelerator=lambda **_: None))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "'pin_memory' argument")
        stack.enter_context(patch.object(torch.autocast, "__init__", on_processor))
        for ask in (torch.is_autocast_enabled, torch.get_autocast_dtype):
            stack.enter_context(patch.object(torch, ask.__name__, lambda _=None, ask=ask: ask("cpu")))
        stack.enter_context(patch.object(torch.autograd, "backward", unwatched))
        stack.enter_context(patch("hyplib.models.towers.checkpoint", watched_checkpoint))
        yield stack.enter_context(mode)
