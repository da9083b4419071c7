"""Clause scoring: one vector for a text, from what it affirms and what it denies.

    vector = sum of (affirmed - neutral) - weight * sum of (denied - neutral)

A photo that shows a thing is nearer to it than to the neutral text, so each difference is evidence of one thing.
The prompts and numbers were chosen on training photos; docs/methods.md has the reasons.
"""

import re
from collections.abc import Callable, Sequence

from torch import Tensor

from hyplib.text.captions import with_article

Encode = Callable[[Sequence[str]], Tensor]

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
