"""Small tasks on which defaults are chosen. Each gives training rows, validation rows, a task and its options."""

from dataclasses import replace
from itertools import groupby

from PIL import Image

from hyplib.data.readers import read_records
from hyplib.data.scenes import BACKGROUNDS, write_scenes
from hyplib.data.splits import split_records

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
