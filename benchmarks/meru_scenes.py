"""Draws the scenes on which meru.yaml trains from random weights: python benchmarks/meru_scenes.py DATA_ROOT

Captions on the web range from a word to a sentence, and that is where MERU's hierarchy comes from. So each scene has
four, which make a chain: "animal", "a dog", "a dog and a pizza", "a dog, a pizza and a car on blue".
"""

import random
import sys
from pathlib import Path

from hyplib.data.records import Record
from hyplib.data.scenes import GROUPS, Scene, emoji_font
from hyplib.data.splits import write_manifest
from hyplib.text.captions import listed, with_article

COUNTS = {"test": 1000, "validation": 1000, "train": 20_000}
PIXELS = 64


def chain_of(scene):
    first = next(iter(scene.objects))
    group = next(name for name, members in GROUPS.items() if first in members)
    names = [with_article(name) for name in scene.objects]
    return group, names[0], listed(names[:2]), f"{listed(names)} on {scene.background}"


folder = Path(sys.argv[1]) / "meru"
(folder / "images").mkdir(parents=True, exist_ok=True)
font = emoji_font(90)
rng = random.Random(0)
seen = set()
for split, count in COUNTS.items():
    records = []
    while len(records) < count:
        scene = Scene.sample(rng)
        if frozenset(scene.objects) in seen:
            continue
        seen.add(frozenset(scene.objects))
        path = folder / "images" / f"{split}_{len(records)}.png"
        scene.draw(font).resize((PIXELS, PIXELS)).save(path)
        chain = chain_of(scene)
        captions = rng.sample(chain, len(chain)) if split == "train" else chain[-1:]  # an epoch takes one of each row
        records.append(Record(str(path), tuple(captions), chains=(chain,)))
    write_manifest(records, folder / f"{split}.jsonl")
