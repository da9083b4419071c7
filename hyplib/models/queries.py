"""The vector of a query that affirms some things and denies others. `clause_vectors` has the formula."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hyplib.models.clause_vectors import BESIDE_DESCRIPTION, BESIDE_THINGS, THING_WORDS, Encode, evidence
from hyplib.text.clauses import Reading, concepts, read_query

Readings = Sequence[Reading | None]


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
