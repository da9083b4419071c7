"""Training steps of hyplib and of the baseline on the same rows, as functions that can be timed."""

import random
import statistics
import time
from functools import partial
from types import SimpleNamespace

import baseline
import torch
from PIL import Image
from torch.utils.data import DataLoader

import hyplib
from hyplib.models.devices import uses_bf16
from hyplib.parameters import load_config
from hyplib.training import loop
from hyplib.training.batches import Batches
from hyplib.training.processes import make_accelerator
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
    """What `loop.backward` takes beside a step's rows, and the batches."""
    model = hyplib.load(f"{arch}:random", device)
    model.cache.limit *= cache
    teacher = model.frozen_copy()
    prepare_towers(model, recipe.settings, seed=0)
    # A control's slope is measured once before training, and is no part of a step.
    two_rows = type(recipe)(recipe.settings.model_copy(update={"batch_size": 2}), recipe.records[:2])
    prepare_lift(model, Batches(two_rows, model, teacher, 0))
    for tower in (model.image, model.text):
        tower.train(not tower.frozen)
    given = {"model": model, "teacher": teacher, "recipe": recipe, "accelerator": make_accelerator(model.device)}
    return given | {"bf16": uses_bf16("auto", model.device)}, Batches(recipe, model, teacher, seed=0)


def our_step(recipe, arch, device, cached_images=False, workers=0):
    """Reading and decoding are part of the step. Without `cached_images` nothing is reused between steps."""
    given, batches = prepared(recipe, arch, device, cached_images)
    model = given["model"]
    if cached_images:
        model.encode_image([record.image for record in recipe.records])
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trainable, recipe.settings.peak_lr(1), fused=True)
    stream = enumerate(batches.stream(model, 0, workers, given["bf16"]))

    def step():
        number, parts = next(stream)
        optimiser.zero_grad()
        loop.backward(parts=parts, seed=f"0 {number}", **given)
        optimiser.step()

    return step


def load_for_stock(recipe, order, preprocess, tokenizer, roles, index):
    records = {row: recipe.records[row] for row, _ in order.picks(index)}
    texts = [recipe.texts(record, 0, random.Random(f"{row} 0")) for row, record in records.items()]
    pixels = torch.stack([preprocess(Image.open(record.image)) for record in records.values()])
    return [pixels, *(tokenizer([one[role] for one in texts], context) for role, context in roles)]


def stock_parts(recipe, arch, device, workers=0):
    """The baseline, and a function that gives a step's inputs. Its workers take a batch in the pieces that ours do."""
    stock = (baseline.StockHyFL if recipe.main_role == "long" else baseline.StockHANCLIP)(arch, device)
    unread = SimpleNamespace(read=None)  # only the order of rows is wanted
    order = Batches(recipe, *[SimpleNamespace(text=unread, image=unread, cache=None)] * 2, seed=0)
    load = partial(load_for_stock, recipe, order, stock.preprocess, stock.tokenizer, stock.texts)
    pinned = stock.device.type == "cuda"
    items = iter(
        DataLoader(range(len(order)), batch_size=None, collate_fn=load, num_workers=workers, pin_memory=pinned)
    )

    def fetch():
        pieces = [[x.to(device, non_blocking=True) for x in next(items)] for _ in range(order.per_step)]
        return [torch.cat(column) for column in zip(*pieces, strict=True)]

    return stock, fetch


def stock_step(recipe, arch, device, workers=0):
    stock, fetch = stock_parts(recipe, arch, device, workers)
    return lambda: stock.step(*fetch())
