"""Material for negated captions of a record: HANCLIP's false caption N, and the objects that the image shows."""

import random
import re

from hyplib.data.records import Record
from hyplib.text.negation import negated_in_place

# A determiner, up to two modifiers, and then the noun, which must be followed by something that ends a noun phrase.
_HEAD_NOUN = re.compile(
    r"\b(?:an?|the|some|two|three) (?:[a-z]+ ){0,2}?([a-z]{3,}(?<!ing))"
    r"(?=[,.;]|$| (?:and|at|by|in|is|are|near|next|on|over|that|under|with|[a-z]+ing)\b)"
)


def negative_caption(record: Record, caption: str, rng: random.Random) -> str:
    """HANCLIP's N: one of the record's negative captions or, if it has none, `caption` with one phrase negated."""
    return rng.choice(record.negative_captions) if record.negative_captions else negated_in_place(caption, rng)


def nouns(caption: str) -> list[str]:
    """The last noun of each noun phrase in a caption."""
    return _HEAD_NOUN.findall(caption.lower())


def objects_in(record: Record) -> tuple[str, ...]:
    """The objects in a record's image: its object labels or, if it has none, the nouns of its captions."""
    return record.objects or tuple(dict.fromkeys(nouns(". ".join(record.captions))))
