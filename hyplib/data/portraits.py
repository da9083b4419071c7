"""Generated pictures of one OpenMoji object each, with chains such as animal > bird > owl > an owl on blue."""

import random
from pathlib import Path

from PIL import Image, ImageDraw

from hyplib.data.records import Record
from hyplib.data.scenes import BACKGROUNDS, SIZE, emoji_font
from hyplib.data.splits import write_manifest
from hyplib.text.captions import with_article

DRAWN_CHAINS = "chains.jsonl"  # the file name of the manifest that `write_portraits` writes
TAXONOMY = {
    ("animal", "mammal"): {"dog": "🐕", "cat": "🐈", "horse": "🐎"},
    ("animal", "bird"): {"penguin": "🐧", "owl": "🦉", "duck": "🦆"},
    ("food", "fruit"): {"banana": "🍌", "strawberry": "🍓", "pineapple": "🍍"},
    ("food", "fast food"): {"pizza": "🍕", "hamburger": "🍔", "hot dog": "🌭"},
    ("vehicle", "road vehicle"): {"car": "🚗", "bus": "🚌", "tractor": "🚜"},
    ("vehicle", "aircraft"): {"airplane": "✈", "helicopter": "🚁", "rocket": "🚀"},
    ("plant", "flower"): {"sunflower": "🌻", "tulip": "🌷", "rose": "🌹"},
    ("plant", "tree"): {"palm tree": "🌴", "fir tree": "🌲", "oak tree": "🌳"},
}


def write_portraits(folder: Path) -> None:
    """Each object gets two pictures to train on and two to test on, whose backgrounds and so whose leaves differ."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rng, records = random.Random(0), []
    for above, name, emoji in ((above, *item) for above, items in TAXONOMY.items() for item in items.items()):
        for split, colour in zip(["train", "test"] * 2, rng.sample(list(BACKGROUNDS), 4), strict=True):
            image, size = Image.new("RGB", (SIZE, SIZE), BACKGROUNDS[colour]), rng.randint(150, 200)
            ImageDraw.Draw(image).text((SIZE / 2,) * 2, emoji, font=emoji_font(size), anchor="mm", embedded_color=True)
            image.save(path := folder / "images" / f"{name.replace(' ', '_')}_{colour}.png")
            chain = *above, name, f"{with_article(name)} on a {colour} background"
            records.append(Record(str(path), chain[-1:], split=split, chains=(chain,)))
    write_manifest(records, folder / DRAWN_CHAINS)
