"""Splits the training photos with long captions for cross-validation: python benchmarks/folds.py DATA_ROOT

It writes DATA_ROOT/folds/0, 1 and 2. Each is a data root for hyfl.yaml, which trains on two thirds and scores the rest.
"""

import random
import sys
from pathlib import Path

from hyplib.data.readers import read_records
from hyplib.data.splits import write_manifest

FOLDS = 3

root = Path(sys.argv[1])
sets = {name: read_records(root / f"coco/{name}_train.jsonl") for name in ("narratives", "comprecap")}
images = sorted({record.image for records in sets.values() for record in records})
random.Random(0).shuffle(images)
for fold in range(FOLDS):
    held_out = set(images[fold::FOLDS])
    folder = root / "folds" / str(fold)
    folder.mkdir(parents=True, exist_ok=True)
    for name, records in sets.items():
        write_manifest([row for row in records if row.image not in held_out], folder / f"{name}_train.jsonl")
        write_manifest([row for row in records if row.image in held_out], folder / f"{name}_validation.jsonl")
