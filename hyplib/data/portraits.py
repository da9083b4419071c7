"""Generated images of one OpenMoji object each, with chains such as animal > bird > owl > an owl on blue."""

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


def _draw(emoji: str, background: str, font_size: int) -> Image.Image:
    image = Image.new("RGB", (SIZE, SIZE), BACKGROUNDS[background])
    centre = (SIZE / 2, SIZE / 2)
    ImageDraw.Draw(image).text(centre, emoji, font=emoji_font(font_size), anchor="mm", embedded_color=True)
    return image


def write_portraits(folder: Path) -> None:
    """Write two training and two test images of each object, and their manifest.

    The four backgrounds differ, so each image's chain ends in a different leaf.
    """
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    records = []
    for ancestors, objects in TAXONOMY.items():
        for name, emoji in objects.items():
            colours = rng.sample(list(BACKGROUNDS), 4)
            for split, colour in zip(("train", "test", "train", "test"), colours, strict=True):
                path = folder / "images" / f"{name.replace(' ', '_')}_{colour}.png"
                _draw(emoji, colour, font_size=rng.randint(150, 200)).save(path)
                caption = f"{with_article(name)} on a {colour} background"
                chain = (*ancestors, name, caption)
                records.append(Record(str(path), (caption,), split=split, chains=(chain,)))
    write_manifest(records, folder / DRAWN_CHAINS)
