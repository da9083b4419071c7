"""Sentences that affirm things and deny others, in so many wordings that a model must learn what they mean."""

import random
from collections.abc import Sequence

from hyplib.text.captions import with_article
from hyplib.text.negation import as_clause


def _forms(text: str) -> list[str]:
    return [form.strip() for form in text.replace("\n", "|").split("|")]


VIEWS = _forms("""the photo | this photo | the picture | this picture | this image | the image | this shot | the frame
    this view | the scene | this scene | the photograph | my photo | it | that one""")
# {a} is a thing with its article, {noun} the thing alone, and {is} agrees with it.
SHOWS = _forms("show | contain | include | feature | depict | capture | display | present | offer | hold | reveal")
SEEN = _forms("""visible | present | shown | included | seen | featured | pictured | depicted | there | to be found
    in sight | in view | around | evident | on display | to be seen | captured""")
AFFIRMATIONS = _forms("""{view} {shows}s {a} | {view} {shows}s {a} | {view} has {a} | there {is} {a} in {view}
    {a} {is} {seen} in {view} | {a} {is} {seen} | {a} {is} in {view} | {a} can be seen here | we can see {a}
    here {is} {a} | {a} appeared in {view} | I spotted {a} | you can make out {a} | a photo with {a} | {a}
    {view} is of {a} | in {view} there's {a} | {a} {is} part of {view} | {view} does {shows} {a} | show me {a}
    I want {a} | they photographed {a} | {a} took centre stage | what stands out {is} {a} | notice {a} in {view}
    {seen} in {view} {is} {a} | someone got a picture of {a} | it must have {a} | {a} ended up in {view}""")
DENIALS = _forms("""{view} {shows}s no {noun} | {view} has no {noun} | {view} does not {shows} {a}
    {view} doesn't {shows} any {noun} | {view} lacks {a} | there {is} no {noun} in {view} | there's no {noun}
    no {noun} {is} {seen} in {view} | no {noun} {is} {seen} | {a} {is} not {seen} in {view} | {a} {is} not {seen}
    {a} {is}n't in {view} | {a} {is} absent from {view} | {a} {is} noticeably absent | {a} {is} missing
    we cannot see {a} | I don't see any {noun} | no {noun} can be seen here | {a} {is} nowhere {seen}
    a photo without {a} | no {noun} | not {a} | {view} is free of {noun} | {view} fails to {shows} {a}
    there {is} no sign of {a} | {a} did not appear in {view} | {view} leaves out {a} | {view} excludes {a}
    missing from {view} {is} {a} | note the absence of {a} | you won't spot {a} | I don't want {a}
    it should not have {a} | {a} never appeared | nobody can see {a} in {view} | not a single {noun} {is} {seen}
    there {is}n't any {noun} | they didn't photograph {a} | {view} is lacking {a} | {a} stayed out of {view}""")
AFTERTHOUGHTS = _forms("""but no {noun} | but not {a} | with no {noun} | without {a} | without any {noun}
    with no {noun} {seen} | and no {noun} | no {noun} | with {a} nowhere {seen} | minus the {noun} | not {a}
    without {a} {seen} | with no trace of {a} | rather than {a} | instead of {a} | lacking {a} | excluding {a}
    but {a} {is} not | with {a} absent | that has no {noun} | in the absence of {a} | free from any {noun}""")
JOINTS = _forms("""{}, but {} | {}, but {} | {} but {} | {}, yet {} | {}, and {} | {}. {} | {}; however, {}
    {}, while {} | {}, although {} | though {}, {} | while {}, {} | {}; {} | {}, and notably {} | {}: {}""")


class Statement(str):
    """A sentence that knows which things it affirms and which it denies."""

    affirmed: Sequence[str]
    denied: Sequence[str]


def _filled(forms: Sequence[str], things: Sequence[str], joint: str, rng: random.Random) -> str:
    if rng.random() < 0.15:
        things = ["people" if x == "person" else x if x.endswith("s") else f"{x}s" for x in things]
    named = [x if x == "people" else with_article(x) for x in things]
    plural = named[-1] == things[-1] or (len(things) > 1 and joint == " and ")
    words = {"a": joint.join(named), "noun": joint.join(things), "is": "are" if plural else "is"}
    return rng.choice(forms).format(view=rng.choice(VIEWS), shows=rng.choice(SHOWS), seen=rng.choice(SEEN), **words)


def statement(affirmed: Sequence[str], denied: Sequence[str], rng: random.Random, caption: str = "") -> Statement:
    """Affirms some things or a whole caption, denies some, or does both, in either order."""
    text = as_clause(caption) or (_filled(AFFIRMATIONS, affirmed, " and ", rng) if affirmed else "")
    if text and denied and rng.random() < 0.45:
        text += rng.choice([", ", " "]) + _filled(AFTERTHOUGHTS, denied, " or ", rng)
    elif denied:
        denial = _filled(DENIALS, denied, " or ", rng)
        text = rng.choice(JOINTS).format(*rng.sample([text, denial], 2)) if text else denial
    made = Statement(text + rng.choice([".", ".", ""]))
    made.affirmed, made.denied = affirmed, denied
    return made


def choices(present: str, absent: str, rng: random.Random) -> list[Statement]:
    """One true statement, of any of the three kinds, and then the false one of each kind."""
    true = rng.choice([([present], []), ([], [absent]), ([present], [absent])])
    return [statement(*things, rng) for things in (true, ([absent], []), ([], [present]), ([absent], [present]))]


def with_denial(caption: str, absent: str, rng: random.Random) -> Statement:
    """A true caption that denies something, as in: a kitchen, with no chair."""
    return statement([], [absent], rng, caption)
