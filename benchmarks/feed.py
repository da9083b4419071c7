"""Can the CPU keep a GPU fed? python benchmarks/feed.py ROOT, with ROOT laid out as for params/photos.yaml.

This trains `paper/hyfl_b16` as it ships, at batch 1024 on real photos and captions. Its towers only pack their
texts, and its losses are sums, so what is left is all that the CPU does beside a GPU.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
from samples import write_rows

from hyplib.models import towers
from hyplib.models.cached_tower import CachedTower
from hyplib.models.lift import Lift
from hyplib.parameters import load_config
from hyplib.runs.run import Run
from hyplib.training.batches import Batches
from hyplib.training.recipes import HyFL

STEPS, WIDTH = 7, 512


def write_backbone(folder):
    narrow = {"width": 8, "layers": 12}
    vision, text = {"image_size": 224, "patch_size": 16, "head_width": 8}, {"vocab_size": 49408, "heads": 1}
    config = {"embed_dim": WIDTH, "vision_cfg": narrow | vision, "text_cfg": narrow | text}
    (folder / "narrow.json").write_text(json.dumps(config))


def measure(folder, workers):
    """At each step's start: the clock, and the CPU time of the main process, of its model and of the workers."""
    marks, in_model, stream, main = [], [], Batches.stream, psutil.Process()

    def timed(function):
        def call(*arguments, **options):
            started, result = time.thread_time(), function(*arguments, **options)
            in_model.append(time.thread_time() - started)
            return result

        return call

    @timed
    def no_work(tower, items, tokens=False):
        if isinstance(tower.tower, towers.TextTower):
            with torch.no_grad():
                tower.tower.stem(items)
        ones = torch.ones(len(items), 1, WIDTH)
        return towers.Features(ones[:, 0], ones, ones[..., 0])

    def watched(*arguments):
        steps = stream(*arguments)
        while True:
            helpers = sum(sum(child.cpu_times()[:2]) for child in main.children())
            marks.append((time.perf_counter(), time.process_time(), sum(in_model), helpers))
            yield next(steps)

    def sums(_, batch, lift):
        return {"long": batch["long"].sum() + batch["image"].sum()}

    def no_cone(tokens, *_):
        return argparse.Namespace(penalty=tokens[:, 0, 0], saturated=tokens[:, 0, 0].detach())

    settings = [
        f"backbone={folder / 'narrow.json'}:random",
        "device=cpu",
        f"out={folder / 'run'}",
        f"data.root={folder}",
    ]
    settings += ["data.train.path=train.jsonl", "data.train.protocol=null", f"trainer.workers={workers}"]
    run = Run(load_config("paper/hyfl_b16", [*settings, f"hyfl.steps={STEPS + 4}"]))
    with (
        patch.object(CachedTower, "__call__", no_work),
        patch("hyplib.losses.hyfl.entailment", no_cone),
        patch.object(HyFL, "terms", sums),
        patch.object(Lift, "forward", timed(Lift.forward)),
        patch.object(torch.autograd, "backward", timed(torch.autograd.backward)),
        patch.object(Batches, "stream", watched),
    ):
        run.train(run.job("hyfl"))
    return marks[2 : STEPS + 2]  # after the start, and before the workers run out of rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, nargs="?", help="without it, photos are generated at 640 x 480")
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as os.environ["HYPLIB_CACHE"]:
        folder = Path(os.environ["HYPLIB_CACHE"])
        write_rows(folder, 1024 * (STEPS + 4), arguments.root)
        write_backbone(folder)
        marks = measure(folder, arguments.workers)
        stored = sum(path.stat().st_size for path in folder.glob("features*.sqlite"))
    clock, main, model, helpers = ((b - a) / (len(marks) - 1) for a, b in zip(marks[0], marks[-1], strict=True))
    print(f"{1024 / clock:.0f} samples a second with {arguments.workers} workers")
    print(f"{1024 / helpers:.0f} samples for each second of a worker's CPU time")
    print(f"{main - model:.3f} s a step in the main process outside the model, and {model:.3f} s in what is left of it")
    print(f"{stored / (STEPS + 4) / 1e6:.1f} MB a step written to the cache")
