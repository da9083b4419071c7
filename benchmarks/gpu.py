"""The checks that need a GPU: python benchmarks/gpu.py ROOT, with ROOT laid out as for params/photos.yaml."""

import argparse
import gc
from pathlib import Path

import torch
from steps import our_step, paper_recipe, prepared, seconds, stock_step

from hyplib.data.readers import read_records
from hyplib.models.blocks import run_block


def gradient(recipe, arch, device, bf16=False, compiled=False):
    objective, batches = prepared(recipe, arch, device)
    objective.bf16 = bf16
    if compiled:
        objective.model.text.run_block = objective.model.image.run_block = torch.compile(run_block, dynamic=True)
    objective.backward([batches[i] for i in range(batches.per_step)], step=0, seed=0)
    return torch.cat([parameter.grad.flatten() for parameter in objective.parameters.values()])


def check_gradients(records, arch, device):
    torch.backends.cudnn.allow_tf32 = False
    whole, cut = (paper_recipe("hyfl", records, batch_size=16, micro_batch_size=size) for size in (16, 4))
    expected = gradient(whole, arch, device)
    for name, options, limit in (
        ("cached", {}, 1e-3),
        ("compiled", {"compiled": True}, 1e-3),
        ("bf16", {"bf16": True}, 0.3),
    ):
        error = ((gradient(cut, arch, device, **options) - expected).norm() / expected.norm()).item()
        print(f"HyFL gradient, {name}, against one float32 batch: relative error {error:.1e}")
        assert error < limit


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    for option, default in (
        ("device", "cuda"),
        ("arch", "ViT-B-16"),
        ("batch", 1024),
        ("micro-batch", 128),
        ("workers", 8),
    ):
        parser.add_argument(f"--{option}", type=type(default), default=default)
    arguments = parser.parse_args()
    cuda = arguments.device == "cuda"
    if cuda and not torch.cuda.is_available():
        parser.exit(1, "PyTorch sees no CUDA device here.\n")
    rows = read_records(arguments.root / "coco/long_train.jsonl")
    check_gradients(rows, arguments.arch, arguments.device)
    rows *= arguments.batch // len(rows) + 1
    recipe = paper_recipe("hyfl", rows, batch_size=arguments.batch, micro_batch_size=arguments.micro_batch)
    for name, make in (("hyplib", our_step), ("baseline", stock_step)):
        gc.collect()
        if cuda:
            torch.cuda.reset_peak_memory_stats()
        try:
            rate = arguments.batch / seconds(
                make(recipe, arguments.arch, arguments.device, workers=arguments.workers), 8, 2
            )
            memory = (
                f", peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB on {torch.cuda.get_device_name()}"
                if cuda
                else ""
            )
            print(f"{name}: {rate:.0f} samples a second at batch {arguments.batch}{memory}")
        except torch.OutOfMemoryError:
            print(f"{name}: out of memory at batch {arguments.batch}")
