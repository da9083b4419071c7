"""Which default settings let the contrastive recipe learn, and what do they make it forget?

    python benchmarks/defaults.py DATA CLASSES [BACKBONE]

DATA is the folder that docs/data.md describes, and CLASSES is CIFAR-100's training set, one folder a class. Each
candidate trains on three unlike tasks, and is scored on validation rows, which are training rows that it did not get.
"""

import sys
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from PIL import Image

import hyplib
from hyplib.config import Config, RecipeSettings
from hyplib.data.readers import read_records
from hyplib.data.scenes import BACKGROUNDS, write_scenes
from hyplib.data.splits import split_records, write_manifest
from hyplib.training import loop
from hyplib.training.recipes import Contrastive

SMALLER = {"batch_size": 32}
CANDIDATES = {
    "the defaults": {},
    "batch 32, lr 1e-4": SMALLER | {"lr": 1e-4},
    "batch 32": SMALLER,
    "batch 32, lr 5e-4": SMALLER | {"lr": 5e-4},
    "batch 32, lr 5e-4, 16 epochs, temperature 0.03": SMALLER | {"lr": 5e-4, "epochs": 16, "temperature": 0.03},
    "batch 32, adapters on two layers": SMALLER | {"tuning": "lora", "layers": 2, "lr": 5e-3, "epochs": 4},
}
RANGES = dict(zip(BACKGROUNDS.values(), ("Milo", "Juno", "Otto", "Vera", "Hugo"), strict=True))


def shop(folder):
    """Notebook 07's posters, where a colour goes by a made-up name. It is validated on scenes that it does not sell."""

    def titled(record):
        name = RANGES["#{:02X}{:02X}{:02X}".format(*Image.open(record.image).getpixel((0, 0)))]
        return replace(record, captions=(f"{record.objects[0]}, {name} range",), long_captions=(), label=name)

    write_scenes(folder, 128, 64)
    sold, others = ([titled(row) for row in read_records(folder / f"{name}.jsonl")] for name in ("train", "test"))
    return split_records(sold, 0.25)[0], others, "classification", {"prompts": ["{} range"]}


def speech(data):
    """Spoken descriptions of COCO's photos."""
    rows = [replace(row, captions=()) for row in read_records(data / "coco/narratives_train.jsonl")]
    return *split_records(rows, 0.4), "long-retrieval", {}


def classes(folder):
    """Tiny photos with their class as the caption: four a class to train, and four to validate."""
    train, validation = [], []
    for label, group in groupby(read_records(folder), lambda row: row.label):
        rows = [replace(row, captions=(f"a photo of a {label.replace('_', ' ')}",)) for row in group]
        train += rows[:4]
        validation += rows[4:8]
    return train, validation, "classification", {"prompts": ["a photo of a {}"]}


def score(model, task, path, **options):
    metrics = hyplib.evaluate(model, task, path, **options).metrics
    return metrics["top1" if task == "classification" else "r1"]


def kept(model, data):
    """Two sets that no task trains on. They show what is forgotten, and choose nothing."""
    return {
        "Flickr8k": score(model, "retrieval", data / "flickr8k/Flickr8k.token.txt", captions=1),
        "CIFAR-10": score(model, "classification", data / "cifar10", prompts=["a photo of a {}"]),
    }


data, class_folder, backbone = Path(sys.argv[1]), Path(sys.argv[2]), (sys.argv[3:] or [Config().backbone])[0]
pretrained, lines = hyplib.load(backbone), []
pretrained.cache_hidden_states(2)
with TemporaryDirectory() as scratch:
    tasks = {"shop": shop(Path(scratch)), "speech": speech(data), "classes": classes(class_folder)}
    for name, (train, validation, task, options) in tasks.items():
        write_manifest(validation, path := Path(scratch, f"{name}.jsonl"))
        print(f"{name}: {len(train)} rows to train and {len(validation)} to validate")
        for candidate, settings in {"pretrained": None, **CANDIDATES}.items():
            model = pretrained.frozen_copy()
            if settings is not None:
                loop.train(model, Contrastive(RecipeSettings(**settings), train), None)
            scores = {"validation": score(model, task, path, **options), **kept(model, data)}
            lines.append({"task": name, "candidate": candidate, **scores})
            print(lines[-1], flush=True)
print(pd.DataFrame(lines).pivot(index="candidate", columns="task").round(1).to_string())
