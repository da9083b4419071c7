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
    neutral_vector,
)
from hyplib.text.clauses import Reading, concepts, read_query

Readings = Sequence[Reading | None]

# A query's vector is a baseline plus its evidence. These constants were chosen on training images (docs/methods.md).
# The baseline ranks first the images that are near every text, so the evidence is amplified until it outweighs that.
OBJECT_SCALE = 3.0
DESCRIPTION_SCALE = 1.25
# The baseline lies this share of the way from the neutral text to captions that fit no image. From the neutral text
# itself, a denial would win on the many images in which its object is small.
UNRELATED_SHARE = 0.25
UNRELATED = (
    "a violinist plays in a candlelit cave",
    "a cactus grows on a frozen harbour pier",
    "a helicopter lifts a piano over a canyon",
    "a lobster crawls across a library carpet",
)


def _objects(reading: Reading) -> list[str] | None:
    """The objects that a text affirms, or None if it affirms a description."""
    objects = [concept for phrase in reading.affirmed for concept in concepts(phrase)]
    return None if any(len(concept.split()) > MAX_OBJECT_WORDS for concept in objects) else objects


def names_objects(reading: Reading | None) -> bool:
    """Whether a text is scored by the objects that it affirms and denies, and not as a description or a plain text."""
    return reading is not None and _objects(reading) is not None


def _phrase_weights(reading: Reading) -> dict[str, float]:
    """The weight of each phrase in a query's vector: 1 if it is affirmed, and negative if it is denied."""
    objects = _objects(reading)
    if objects is None:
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

    Any other is a baseline plus the text's evidence, so that its scores compare with those of a plain vector.
    Unless `summed`, the evidence is scaled, and divided by the number of phrases that the text affirms. Otherwise
    a long list of objects would score high with every image.
    """
    weights_by_text = [_phrase_weights(reading) if reading else {} for reading in readings]
    phrases = list(dict.fromkeys(phrase for weights in weights_by_text for phrase in weights))
    if not phrases:
        return encode(texts)
    phrase_vectors = dict(zip(phrases, evidence(phrases, encode), strict=True))
    plain_texts = [text for text, weights in zip(texts, weights_by_text, strict=True) if not weights]
    plain_vectors = iter(encode(plain_texts))
    baseline = neutral_vector(encode).lerp(encode(UNRELATED).mean(0), UNRELATED_SHARE)
    vectors = []
    for reading, weights in zip(readings, weights_by_text, strict=True):
        if not weights:
            vectors.append(next(plain_vectors))
            continue
        vector = torch.stack([weight * phrase_vectors[phrase] for phrase, weight in weights.items()]).sum(0)
        affirmed_count = max(1, sum(weight > 0 for weight in weights.values()))
        scale = OBJECT_SCALE if names_objects(reading) else DESCRIPTION_SCALE
        vectors.append(baseline + (vector if summed else scale * vector / affirmed_count))
    return torch.stack(vectors)
