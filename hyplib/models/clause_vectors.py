"""Clause scoring: one vector for a text, from what it affirms and what it denies.

    vector = sum of (affirmed - neutral) - weight * sum of (denied - neutral)

An image that shows an object is closer to that object's text than to the neutral text, so each difference is
evidence of one object. The prompts and weights were chosen on training images (see docs/methods.md).
"""

import re
from collections.abc import Callable, Sequence

from torch import Tensor

from hyplib.text.captions import with_article

Encode = Callable[[Sequence[str]], Tensor]

PROMPTS = ("a photo with {} in it", "{} in the background", "a scene with {}", "an image showing {}")
MAX_OBJECT_WORDS = 4  # a longer phrase counts as a description of one image, and is encoded without prompts
# The weight of a denial when the text affirms objects, and when it affirms a description. A description already
# singles out its image, so the denial needs less weight.
DENIAL_WEIGHT_WITH_OBJECTS = 0.8
DENIAL_WEIGHT_WITH_DESCRIPTION = 0.5


def neutral_vector(encode: Encode) -> Tensor:
    """The vector of a text that names no particular object: (d,)."""
    vectors = encode([*(prompt.format("something") for prompt in PROMPTS), "a photo"])
    return vectors[:-1].mean(0).lerp(vectors[-1], 1 / 3)


def _prompts(phrase: str) -> list[str]:
    """The texts whose vectors are averaged for `phrase`. Every phrase gets the same number of them."""
    if len(phrase.split()) > MAX_OBJECT_WORDS:
        return [phrase] * len(PROMPTS)
    noun = re.sub(r"^(?:an?|the|any|some) ", "", phrase.strip().lower())
    # The plural "people" would match only crowds.
    noun = re.sub(r"^(?:people|persons|humans?|(?:any|some)(?:one|body))$", "person", noun)
    return [prompt.format(with_article(noun)) for prompt in PROMPTS]


def evidence(phrases: Sequence[str], encode: Encode) -> Tensor:
    """A vector for each phrase, (n, d), whose inner product with an image is positive if the image seems to show it."""
    vectors = encode([prompt for phrase in phrases for prompt in _prompts(phrase)])
    return vectors.unflatten(0, (-1, len(PROMPTS))).mean(1) - neutral_vector(encode)
