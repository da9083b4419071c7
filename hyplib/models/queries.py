"""Builds the vector of a query with a negation from its parsed clauses. `clause_vectors.py` has the formula."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hyplib.models.clause_vectors import (
    DENIAL_WEIGHT_WITH_DESCRIPTION,
    DENIAL_WEIGHT_WITH_OBJECTS,
    MAX_OBJECT_WORDS,
    Encode,
    evidence,
)
from hyplib.text.clauses import Reading, concepts, read_query

Readings = Sequence[Reading | None]


def _phrase_weights(reading: Reading) -> dict[str, float]:
    """The weight of each phrase in a query's vector: 1 if it is affirmed, and negative if it is denied."""
    objects = [concept for phrase in reading.affirmed for concept in concepts(phrase)]
    is_description = any(len(concept.split()) > MAX_OBJECT_WORDS for concept in objects)
    if is_description:
        weights = {", ".join(reading.affirmed): 1.0}
        denial_weight = DENIAL_WEIGHT_WITH_DESCRIPTION
    else:
        weights = dict.fromkeys(objects, 1.0)
        denial_weight = DENIAL_WEIGHT_WITH_OBJECTS
    for phrase in reading.denied:
        # The length of a sum of n unrelated directions grows as sqrt(n).
        weights[phrase] = -denial_weight / len(reading.denied) ** 0.5
    return weights


def negated_readings(texts: Sequence[str]) -> Readings:
    """Parse each text into affirmed and denied phrases. A text without a negation gives None."""
    return [reading if reading.negated else None for reading in map(read_query, texts)]


def clause_vectors(texts: Sequence[str], readings: Readings, encode: Encode, summed: bool = False) -> Tensor:
    """The query vector of each text: (m, d). A text whose reading is None keeps its plain vector.

    Unless `summed`, a vector is divided by the number of phrases that it affirms. Otherwise a long list of objects
    would score high with every image.
    """
    weights_by_text = [_phrase_weights(reading) if reading else {} for reading in readings]
    phrases = list(dict.fromkeys(phrase for weights in weights_by_text for phrase in weights))
    if not phrases:
        return encode(texts)
    phrase_vectors = dict(zip(phrases, evidence(phrases, encode), strict=True))
    plain_texts = [text for text, weights in zip(texts, weights_by_text, strict=True) if not weights]
    plain_vectors = iter(encode(plain_texts))
    vectors = []
    for weights in weights_by_text:
        if not weights:
            vectors.append(next(plain_vectors))
            continue
        vector = torch.stack([weight * phrase_vectors[phrase] for phrase, weight in weights.items()]).sum(0)
        affirmed_count = sum(weight > 0 for weight in weights.values())
        vectors.append(vector if summed else vector / max(1, affirmed_count))
    return torch.stack(vectors)
