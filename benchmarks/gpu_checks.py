"""The checks of gpu.py. Each takes its options, prints what it measured, and raises if that is wrong."""

import copy
import multiprocessing
import os
import sys
import time
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import open_clip
import psutil
import torch
from gpu import NOT_APPLICABLE
from safetensors.torch import load_file
from steps import PAPER, prepared, stock_parts

from hyplib.config import Trainer
from hyplib.errors import HyplibError
from hyplib.models.checkpoint import RESUME, read_resume
from hyplib.models.devices import pick_device, release_memory
from hyplib.parameters import load_config
from hyplib.runs.run import Run
from hyplib.runs.runner import run_notebooks
from hyplib.training import loop
from hyplib.training.batches import Batches
from hyplib.training.recipes import RECIPES
from hyplib.training.student import training_mode

AIMS = {"hyfl": 1.5, "hanclip": 3.0}
# The warm-up must use up what the workers had in stock, or the wait for data would look too short.
WARM_UP, MOST_STEPS, SECONDS = {"hyfl": 3, "hanclip": 24}, 200, 15


def arch(options, name):
    return options.arch or load_config(PAPER[name]).backbone.partition(":")[0]


def preset(options, name, out, *changes):
    """The paper's parameter file as it ships, but for random weights and the generated rows."""
    settings = [f"backbone={arch(options, name)}:random", f"device={options.device}", f"out={options.folder / out}"]
    settings += [f"data.root={options.folder}", "data.train.path=train.jsonl"]
    settings += ["data.train.protocol=null", "data.train.images=null"]
    given = {f"{name}.batch_size": options.batch, f"{name}.micro_batch_size": options.micro_batch}
    given["trainer.workers"] = options.workers
    return Run(
        load_config(PAPER[name], [*settings, *(f"{k}={v}" for k, v in given.items() if v is not None), *changes])
    )


def recipe_of(run, name):
    return RECIPES[name](run.job(name).settings, run.training_records(name))


def on_gpu(options):
    return pick_device(options.device).type == "cuda"


def require(what, error, limit):
    print(f"{what}: relative error {error:.1e} (limit {limit:g})")
    if not error < limit:
        raise AssertionError(what)


def relative(found, expected, origin=0):
    return ((found - expected).norm() / (expected - origin).norm()).item()


def machine(options):
    try:
        device = pick_device(options.device)
    except HyplibError as error:
        sys.exit(f"{error} This benchmark is for a GPU: with --device cpu it only tries its checks, slowly.")
    described = "no GPU"
    if on_gpu(options):
        gigabytes = torch.cuda.get_device_properties(device).total_memory / 1e9
        described = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(device)} of {gigabytes:.0f} GB"
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda}, {described}, {os.cpu_count()} CPU cores")


def gradient(options, name, micro_batch_size, bf16=False, compiled=False, replay=True):
    """Of 16 rows. Without `replay` every graph is kept, so no dropout mask is drawn twice."""
    run = preset(options, name, "unused", f"{name}.batch_size=16", f"{name}.micro_batch_size={micro_batch_size}")
    given, batches = prepared(recipe_of(run, name), arch(options, name), options.device)
    model, recipe = given["model"], given["recipe"]
    given["bf16"] = bf16
    for key, parameter in model.named_parameters():
        if "lora_B" in key:  # at zero it would hide the other matrix's gradient, and the masks' effect on the loss
            torch.nn.init.normal_(parameter, std=0.05)
    with training_mode(model, batches, Trainer(compile=compiled, cache=False), given["accelerator"]):
        parts = next(batches.stream(model, 0, 0, bf16))
        if replay:
            loop.backward(parts=parts, seed="0 0", **given)
        else:
            pieces = [
                loop.constants(given["teacher"], recipe, part) | loop.embed(model, recipe, part, f"0 0 0 {i}")
                for i, part in enumerate(parts)
            ]
            terms = recipe.terms({key: torch.cat([piece[key] for piece in pieces]) for key in pieces[0]}, model.lift)
            sum(recipe.weights()[key] * term for key, term in terms.items()).backward()
    return torch.cat([gradient.flatten() for gradient in loop.gradients(model.parameters())]).cpu()


def gradients(options):
    whole = gradient(options, "hyfl", 16)
    require("HyFL's cached gradient, against one batch", relative(gradient(options, "hyfl", 4), whole), 1e-2)
    found, kept = (gradient(options, "hanclip", 4, replay=replay) for replay in (True, False))
    require("HANCLIP's cached gradient with dropout, against keeping every graph", relative(found, kept), 1e-2)
    if on_gpu(options) and not torch.cuda.is_bf16_supported(including_emulation=False):
        print("This GPU has no bf16, so it trains in float32.")
    else:
        require("HyFL's bf16 gradient, against float32", relative(gradient(options, "hyfl", 4, bf16=True), whole), 0.3)


def compiled(options):
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    found, kept = (gradient(options, "hanclip", 8, compiled=True, replay=replay) for replay in (True, False))
    require("HANCLIP's compiled gradient with dropout, against keeping every graph", relative(found, kept), 1e-2)
    found, eager = gradient(options, "hyfl", 8, compiled=True), gradient(options, "hyfl", 16)
    require("HyFL's compiled gradient, against one eager batch", relative(found, eager), 1e-2)
    print(f"{torch._dynamo.utils.counters['stats']['unique_graphs']} graphs were compiled, within the limit.")


class EnoughError(Exception):
    """Ends a training whose speed is known."""


class Clock:
    """Is called for each step's data, and so sees how long steps take, and how much of that is waiting."""

    def __init__(self, name, fetch):
        self.fetch, self.warm_up, self.starts, self.waits = fetch, WARM_UP[name], [], []

    def __call__(self):
        self.starts.append(time.perf_counter())
        timed = self.starts[self.warm_up :]
        if len(timed) > MOST_STEPS or (len(timed) > 3 and timed[-1] - timed[0] > SECONDS):
            raise EnoughError
        data = self.fetch()
        self.waits.append(time.perf_counter() - self.starts[-1])
        return data

    def report(self, what, batch, options):
        steps, seconds = len(self.waits) - self.warm_up, self.starts[-1] - self.starts[self.warm_up]
        peak = f", peak {torch.cuda.max_memory_allocated(options.device) / 1e9:.1f} GB" if on_gpu(options) else ""
        waiting = f"{sum(self.waits[self.warm_up :]) / seconds:.0%} waiting for data"
        print(f"{what}: {batch * steps / seconds:.1f} samples a second{peak}, {waiting} ({steps} steps of {batch})")
        return batch * steps / seconds


def start_measuring(options):
    release_memory()
    if on_gpu(options):
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(options.device)


def our_speed(options, name):
    run = preset(options, name, name, f"{name}.steps=1000", "trainer.save_every=1000")
    stream, clocks = Batches.stream, []

    def timed(*arguments):
        clocks.append(Clock(name, stream(*arguments).__next__))
        return iter(clocks[0], None)

    start_measuring(options)
    with patch.object(Batches, "stream", timed), suppress(EnoughError):
        run.train(run.job(name))
    return clocks[0].report(f"{PAPER[name]}, hyplib", run.job(name).settings.batch_size, options)


def stock_speed(options, name):
    """A batch that does not fit is halved, so that there is a speed to compare with."""
    run, model = preset(options, name, name, f"{name}.steps=1000"), arch(options, name)
    if model.endswith(".json"):
        open_clip.add_model_config(model)
    start_measuring(options)
    stock, fetch = stock_parts(recipe_of(run, name), Path(model).stem, options.device, run.config.trainer.workers)
    clock, batch = Clock(name, fetch), run.job(name).settings.batch_size
    try:
        while True:
            stock.step(*clock())
    except EnoughError:
        return clock.report(f"{PAPER[name]}, stock loop", batch, options)
    except torch.OutOfMemoryError:
        print(f"{PAPER[name]}, stock loop: out of memory at batch {batch}")
    del stock, fetch, clock
    (smaller := copy.copy(options)).batch = batch // 2
    return stock_speed(smaller, name)


@contextmanager
def noting_waits():
    with warnings.catch_warnings(record=True) as noted:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield noted
        finally:
            torch.cuda.set_sync_debug_mode("default")


def device_waits(options, name):
    """Where a step of two micro-batches waits for the GPU. The design is one place: reading the loss."""
    run = preset(options, name, "unused", f"{name}.batch_size=16", f"{name}.micro_batch_size=8", f"{name}.steps=2")
    given, batches = prepared(recipe_of(run, name), arch(options, name), options.device)
    stream = batches.stream(given["model"], 0, 0, given["bf16"])
    loop.backward(parts=next(stream), seed="0 0", **given)
    with noting_waits() as noted:
        loop.backward(parts=next(stream), seed="0 1", **given)
    places = [
        f"{Path(one.filename).name}:{one.lineno}" for one in noted if "called a synchronizing" in str(one.message)
    ]
    print(f"{PAPER[name]}: a step waits for the GPU {len(places)} times, at {', '.join(dict.fromkeys(places))}")


def speed(options, name):
    ratio = our_speed(options, name) / stock_speed(options, name)
    memory = ", with batch 1024 in 24 GB" * (name == "hyfl")
    print(f"{PAPER[name]}: {ratio:.2f} times the stock loop. The aim on a GPU is {AIMS[name]:g}{memory}.")
    if on_gpu(options):
        device_waits(options, name)


def hyfl(options):
    speed(options, "hyfl")


def hanclip(options):
    speed(options, "hanclip")


def evaluation(options):
    """Photos a second as a run scores them, beside a loop that decodes a batch and then encodes it in float32."""
    run = preset(options, "hyfl", "unused")
    model = run.pretrained()
    model.cache.limit, size = 0, model.image.batch_size
    photos = [record.image for record in run.training_records("hyfl")]

    def in_turn():
        return torch.cat([model.image_features(photos[i : i + size]).cpu() for i in range(0, len(photos), size)])

    features, speeds = [], []
    for bf16, encode in ((False, in_turn), (run.bf16, lambda: model.image_features(photos).cpu())):
        model.bf16 = bf16
        model.image_features(photos[:size])  # the warm-up
        started = time.perf_counter()
        features.append(encode())
        speeds.append(len(photos) / (time.perf_counter() - started))
    precision = "bf16" if run.bf16 else "float32"
    print(f"Evaluation: {speeds[1]:.0f} photos a second in {precision}, against {speeds[0]:.0f} without decoding ahead")
    require("Its features, against float32", relative(features[1], features[0]), 0.05)
    model.bf16 = False
    on_cpu = model.cpu().image_features(photos[:8])
    require("Float32 features, against the CPU's", relative(features[0][:8], on_cpu), 2e-5)  # TF32 would exceed it


def notebooks(options):
    """Notebooks 02 and 03 assert that their steps by hand equal the packaged loop's."""
    settings = [f"backbone={arch(options, 'hanclip')}:random", f"device={options.device}", "notebooks=[2,3]"]
    run_notebooks(load_config("class", [*settings, f"out={options.folder / 'class'}"]))


def trained(options, out, *changes):
    """The attention weights after a short HANCLIP run, whose adapters are merged into them."""
    short = "hanclip.batch_size=16", "hanclip.steps=12", "hanclip.warmup_steps=2", "hanclip.lr=1e-3"
    run = preset(options, "hanclip", out, *short, "trainer.save_every=3", "trainer.precision=fp32", *changes)
    weights = load_file(run.train(run.job("hanclip")) / "model.safetensors")
    return torch.cat([value.flatten() for key, value in sorted(weights.items()) if "in_proj_weight" in key])


def train_until_killed(options):
    rate = loop.learning_rate
    loop.learning_rate = lambda *x: rate(*x) if x[1] < 7 else psutil.Process().kill()
    trained(options, "killed", "trainer.workers=0")


def resume(options):
    """A GPU sums in no fixed order, so the error is taken against how far training moved the weights."""
    (child := multiprocessing.get_context("spawn").Process(target=train_until_killed, args=(options,))).start()
    start, alone = trained(options, "untrained", "hanclip.steps=0"), trained(options, "alone")
    child.join()
    if read_resume(next(options.folder.glob(f"killed/cells/*/{RESUME}")))[0]["step"] != 6:
        raise AssertionError("The run was not killed where it should have been.")
    require("Weights after a kill and a resume", relative(trained(options, "killed"), alone, start), 0.05)


def processes(options):
    if on_gpu(options) and torch.cuda.device_count() < 2:
        print("There is one GPU, so NCCL is not tried.")
        sys.exit(NOT_APPLICABLE)
    start, same = trained(options, "untrained", "hanclip.steps=0"), "hanclip.lora_dropout=0"
    one, two = (trained(options, f"processes{n}", same, f"trainer.processes={n}") for n in (1, 2))
    require("Weights from two processes, against one", relative(two, one, start), 0.05)
