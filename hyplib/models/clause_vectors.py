"""Clause scoring: one vector for a text, from what it affirms and what it denies.

    vector = sum of (affirmed - neutral) - weight * sum of (denied - neutral)

A photo that shows a thing is nearer to it than to the neutral text, so each difference is evidence of one thing.
The prompts and numbers were chosen on training photos; docs/methods.md has the reasons.
"""

import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hyplib.text.captions import with_article
from hyplib.text.clauses import Reading, concepts, read_query

Encode = Callable[[Sequence[str]], Tensor]
Readings = Sequence[Reading | None]

PROMPTS = ("a photo with {} in it", "{} in the background", "a scene with {}", "an image showing {}")
THING_WORDS = 4  # a longer phrase describes one photo, and is encoded as it stands
# A description singles its photo out already, so a denial beside it needs less weight.
BESIDE_THINGS, BESIDE_DESCRIPTION = 0.8, 0.5


def neutral(encode: Encode) -> Tensor:
    """(d,): what names no thing in particular."""
    vectors = encode([*(prompt.format("something") for prompt in PROMPTS), "a photo"])
    return vectors[:-1].mean(0).lerp(vectors[-1], 1 / 3)


def _prompts(phrase: str) -> list[str]:
    if len(phrase.split()) > THING_WORDS:
        return [phrase] * len(PROMPTS)
    bare = re.sub(r"^(?:an?|the|any|some) ", "", phrase.strip().lower())
    bare = re.sub(r"^(?:people|persons|humans?|(?:any|some)(?:one|body))$", "person", bare)  # "people" finds crowds
    return [prompt.format(with_article(bare)) for prompt in PROMPTS]


def evidence(phrases: Sequence[str], encode: Encode) -> Tensor:
    """(n, d): a phrase's product with a photo is positive if the photo seems to show it."""
    vectors = encode([prompt for phrase in phrases for prompt in _prompts(phrase)])
    return vectors.unflatten(0, (-1, len(PROMPTS))).mean(1) - neutral(encode)


def _weights(reading: Reading) -> dict[str, float]:
    things = [thing for phrase in reading.affirmed for thing in concepts(phrase)]
    describes = any(len(thing.split()) > THING_WORDS for thing in things)
    weights = dict.fromkeys([", ".join(reading.affirmed)] if describes else things, 1.0)
    for phrase in reading.denied:  # unrelated directions add up as the root of their number
        weights[phrase] = -(BESIDE_DESCRIPTION if describes else BESIDE_THINGS) / len(reading.denied) ** 0.5
    return weights


def negated_readings(texts: Sequence[str]) -> Readings:
    return [reading if reading.negated else None for reading in map(read_query, texts)]


def clause_vectors(texts: Sequence[str], readings: Readings, encode: Encode, summed: bool = False) -> Tensor:
    """(m, d). A text whose reading is None keeps its plain vector.

    Unless `summed`, a vector is divided by the number of things that it affirms, or a long list would suit every photo.
    """
    weights = [_weights(reading) if reading else {} for reading in readings]
    phrases = list(dict.fromkeys(phrase for some in weights for phrase in some))
    if not phrases:
        return encode(texts)
    found = dict(zip(phrases, evidence(phrases, encode), strict=True))
    plain = iter(encode([text for text, some in zip(texts, weights, strict=True) if not some]))
    vectors = []
    for some in weights:
        parts = [weight * found[phrase] for phrase, weight in some.items()] or [next(plain)]
        affirmed = sum(weight > 0 for weight in some.values())
        vectors.append(torch.stack(parts).sum(0) / (1 if summed else max(1, affirmed)))
    return torch.stack(vectors)
