"""What can be denied of a record's image: falsely, as HANCLIP's N does, or truly."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence

from hyplib.data.records import Record
from hyplib.text.negation import negated_in_place

_THING = re.compile(
    r"\b(?:an?|the|some|two|three) (?:[a-z]+ ){0,2}?([a-z]{3,}(?<!ing))"
    r"(?=[,.;]|$| (?:and|at|by|in|is|are|near|next|on|over|that|under|with|[a-z]+ing)\b)"
)


def negative(record: Record, caption: str, rng: random.Random) -> str:
    """N: the data's own, or else the caption with one phrase negated."""
    return rng.choice(record.negative_captions) if record.negative_captions else negated_in_place(caption, rng)


def things(record: Record) -> tuple[str, ...]:
    """What is in the image: its object labels, or else the nouns that end its captions' noun phrases."""
    return record.objects or tuple(dict.fromkeys(_THING.findall(". ".join(record.captions).lower())))


def all_things(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(noun for record in records for noun in things(record)))


def lacking(record: Record, nouns: Iterable[str]) -> Iterator[str]:
    """Those of `nouns` that are not in the image, by its labels or by its captions' silence."""
    present, said = things(record), " ".join(record.captions).lower()
    return (noun for noun in nouns if noun not in present and noun.lower() not in said)


def absent_thing(record: Record, others: Sequence[Record], rng: random.Random) -> str | None:
    """Something that is not in the image.

    It is taken from other images, so a noun is denied about as often as it is affirmed and the words alone
    do not give the answer away. Listed absent objects serve when that fails.
    """
    for _ in range(20):
        if candidates := list(lacking(record, things(rng.choice(others)))):
            return rng.choice(candidates)
    return rng.choice(record.absent_objects) if record.absent_objects else None
