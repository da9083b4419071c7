"""Does the lift `hubness` help, and with which settings?

    python benchmarks/hubness.py DATA CLASSES [BACKBONE]

The arguments are those of benchmarks/defaults.py. Each task's model is scored on validation rows with each candidate's
bank, before training and after it. The last task takes its bank from another's rows, which should do no harm.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from small_tasks import classes, shop, speech

import hyplib
from hyplib.config import Config
from hyplib.data.splits import write_manifest
from hyplib.training import loop
from hyplib.training.bank import fill_bank
from hyplib.training.recipes import Contrastive, HyFL

CANDIDATES = {
    "no bank": {"hub_weight": 0},
    "the defaults": {},
    "weight 0.5": {"hub_weight": 0.5},
    "weight 1": {"hub_weight": 1},
    "4 neighbours": {"hub_neighbours": 4},
    "64 neighbours": {"hub_neighbours": 64},
    "a bank of 32": {"bank_size": 32},
}

data = Path(sys.argv[1])
pretrained = hyplib.load((sys.argv[3:] or [Config().backbone])[0])
pretrained.cache_hidden_states(2)
lines = []
with TemporaryDirectory() as scratch:
    posters = shop(Path(scratch))[:2]
    spoken = speech(data)[:2]
    tasks = {
        "shop": (Contrastive, *posters),
        "classes": (Contrastive, *classes(Path(sys.argv[2]))[:2]),
        "speech": (Contrastive, *spoken),
        "speech, HyFL": (HyFL, *spoken),
        "speech from shop": (Contrastive, posters[0], spoken[1]),
    }
    for name, (recipe, train, validation) in tasks.items():
        write_manifest(validation, path := Path(scratch, f"{name}.jsonl"))
        print(f"{name}: {len(train)} rows to train and {len(validation)} to validate")
        for stage, steps in {"untrained": 0, "trained": None}.items():
            model = pretrained.frozen_copy()
            loop.train(model, recipe(recipe.Settings(steps=steps), train), None)
            for candidate, settings in CANDIDATES.items():
                model.lift.bank = None
                fill_bank(model, recipe(recipe.Settings(**settings), train))
                metrics = hyplib.evaluate(model, "retrieval", path, overflow="cut").metrics
                scores = f"{metrics['i2t_r1']:.1f} / {metrics['t2i_r1']:.1f}"
                lines.append({"task": name, "stage": stage, "candidate": candidate, "I2T / T2I": scores})
                print(lines[-1], flush=True)
print(pd.DataFrame(lines).pivot(index=["task", "stage"], columns="candidate")["I2T / T2I"][[*CANDIDATES]].to_string())
