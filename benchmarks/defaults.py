"""Which default settings let the contrastive recipe learn, and what do they make it forget?

    python benchmarks/defaults.py DATA CLASSES [BACKBONE]

DATA is the folder that docs/data.md describes, and CLASSES is CIFAR-100's training set, one folder a class. Each
candidate trains on three unlike tasks, and is scored on validation rows, which are training rows that it did not get.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from small_tasks import classes, shop, speech

import hyplib
from hyplib.config import Config, RecipeSettings
from hyplib.data.splits import write_manifest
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
                loop.train(model, Contrastive(RecipeSettings(lift="lossless", **settings), train), None)
            scores = {"validation": score(model, task, path, **options), **kept(model, data)}
            lines.append({"task": name, "candidate": candidate, **scores})
            print(lines[-1], flush=True)
print(pd.DataFrame(lines).pivot(index="candidate", columns="task").round(1).to_string())
