"""Training steps of hyplib and of the baseline on the same rows, as functions that can be timed."""

import itertools
import random
import statistics
import time

import baseline
import torch
from torch.utils.data import DataLoader

import hyplib
from hyplib.parameters import load_config
from hyplib.training import loop
from hyplib.training.batches import Batches
from hyplib.training.objective import Objective
from hyplib.training.recipes import RECIPES
from hyplib.training.student import prepare_lift, prepare_towers

PAPER = {"hyfl": "paper/hyfl_b16", "hanclip": "paper/hanclip_clip_b32"}


def seconds(work, repeats, warm_up=1):
    """The median time of a call."""
    times = []
    for _ in range(warm_up + repeats):
        started = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm_up:])


def paper_recipe(name, records, **changes):
    return RECIPES[name](load_config(PAPER[name]).recipe(name, {"steps": 1000, **changes}), records)


def prepared(recipe, arch, device, cache=False):
    model, teacher = (hyplib.load(f"{arch}:random", device) for _ in range(2))
    for tower in (model.image, model.text, teacher.image, teacher.text):
        tower.cache.limit *= cache
    prepare_towers(model, recipe.settings, seed=0)
    batches = Batches(recipe, model, teacher, seed=0, skip_unreadable=False)
    # A control's slope is measured once before training, and is no part of a step.
    prepare_lift(
        model, recipe.settings, Batches(type(recipe)(recipe.settings, recipe.records[:2]), model, teacher, 0, False)
    )
    for tower in (model.image, model.text):
        tower.train(not tower.frozen)
    return Objective(recipe, model, teacher, loop.make_accelerator(model.device), model.device.type == "cuda"), batches


def our_step(recipe, arch, device, cached_images=False, workers=0):
    """Reading and decoding are part of the step. Without `cached_images` nothing is reused between steps."""
    objective, batches = prepared(recipe, arch, device, cached_images)
    if cached_images:
        with objective.autocast():
            objective.model.encode_image([record.image for record in recipe.records])
    optimiser, next_step, count = (
        loop.make_optimiser(objective),
        loop.stream(objective, batches, 0, workers),
        itertools.count(),
    )

    def step():
        objective.backward(next_step(), next(count), seed=0)
        optimiser.step()

    return step


def stock_step(recipe, arch, device, workers=0):
    stock = (baseline.StockHyFL if recipe.main_role == "long" else baseline.StockHANCLIP)(arch, device)
    order = Batches(recipe, *[hyplib.load(f"{arch}:random", "cpu")] * 2, seed=0, skip_unreadable=False)

    def load(step):
        rows = [row for part in range(order.per_step) for row in order.rows(step * order.per_step + part)]
        texts = [recipe.texts(recipe.records[row], 0, random.Random(f"{row} 0")) for row in rows]
        return stock.pixels([recipe.records[row].image for row in rows]), texts

    items = iter(DataLoader(range(order.steps), batch_size=None, collate_fn=load, num_workers=workers))
    return lambda: stock.step(*next(items))
