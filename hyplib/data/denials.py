"""What can be denied of a record's image: falsely, as HANCLIP's N does, or truly."""

import random
import re

from hyplib.data.records import Record
from hyplib.text.negation import negated_in_place

_THING = re.compile(
    r"\b(?:an?|the|some|two|three) (?:[a-z]+ ){0,2}?([a-z]{3,}(?<!ing))"
    r"(?=[,.;]|$| (?:and|at|by|in|is|are|near|next|on|over|that|under|with|[a-z]+ing)\b)"
)


def negative(record: Record, caption: str, rng: random.Random) -> str:
    """N: the data's own, or else the caption with one phrase negated."""
    return rng.choice(record.negative_captions) if record.negative_captions else negated_in_place(caption, rng)


def nouns(caption: str) -> list[str]:
    """Those that end its noun phrases."""
    return _THING.findall(caption.lower())


def things(record: Record) -> tuple[str, ...]:
    """What is in the image: its object labels, or else its captions' nouns."""
    return record.objects or tuple(dict.fromkeys(nouns(". ".join(record.captions))))
