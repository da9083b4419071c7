"""Captions that truly deny something, each beside the false ones that use the same words."""

import random
from collections.abc import Sequence

from hyplib.text.captions import with_article
from hyplib.text.negation import as_clause

VIEWS = ("the photo", "this photo", "the picture", "this picture", "this shot", "the frame", "this view")
# {a} is the thing with its article, {noun} the thing alone.
AFFIRMATIONS = (
    "{view} shows {a}", "{view} has {a}", "{view} contains {a}", "{view} includes {a}", "{view} features {a}",
    "there is {a} in {view}", "{a} is visible in {view}", "{a} appears in {view}", "{a} is present in {view}",
    "we can see {a}", "{a} can be seen here", "here is {a}", "{a} is included in {view}",
)  # fmt: skip
DENIALS = (
    "{view} shows no {noun}", "{view} has no {noun}", "{view} does not contain {a}", "{view} does not include {a}",
    "{view} lacks {a}", "there is no {noun} in {view}", "no {noun} is visible in {view}", "no {noun} appears in {view}",
    "{a} is not present in {view}", "no {noun} is present in {view}", "{a} is absent from {view}",
    "{a} is missing from {view}", "we cannot see {a}", "no {noun} can be seen here", "{view} doesn't have any {noun}",
    "{a} is nowhere in {view}", "{a} is not included in {view}", "a photo without {a}",
)  # fmt: skip
AFTERTHOUGHTS = (
    "but no {noun}", "but not {a}", "with no {noun}", "without {a}", "and no {noun} in sight", "but there is no {noun}",
    "while {a} is absent", "but no {noun} is visible", "yet it lacks {a}", "though {a} is not present",
)  # fmt: skip


def _filled(forms: Sequence[str], noun: str, rng: random.Random) -> str:
    return rng.choice(forms).format(view=rng.choice(VIEWS), noun=noun, a=with_article(noun))


def statement(affirmed: str, denied: str, rng: random.Random) -> str:
    """A sentence that affirms one thing, denies one, or does both, in either order."""
    if not (affirmed and denied):
        return _filled(AFFIRMATIONS if affirmed else DENIALS, affirmed or denied, rng)
    if rng.random() < 0.7:
        return f"{_filled(AFFIRMATIONS, affirmed, rng)}, {_filled(AFTERTHOUGHTS, denied, rng)}"
    return f"{_filled(DENIALS, denied, rng)}, but {_filled(AFFIRMATIONS[-4:-1], affirmed, rng)}"


def choices(present: str, absent: str, rng: random.Random) -> list[str]:
    """One true statement, of any of the three kinds, and then the false one of each kind."""
    true = rng.choice([(present, ""), ("", absent), (present, absent)])
    return [statement(*nouns, rng) for nouns in (true, (absent, ""), ("", present), (absent, present))]


def with_denial(caption: str, absent: str, rng: random.Random) -> str:
    """A true caption that denies something, as in: a kitchen, with no chair."""
    return f"{as_clause(caption)}, {_filled(AFTERTHOUGHTS, absent, rng)}"
