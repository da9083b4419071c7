"""Generates sentences that affirm some objects and deny others, in too many wordings for a model to memorise."""

import random
from collections.abc import Sequence

from hyplib.text.captions import with_article
from hyplib.text.negation import as_clause


def _forms(text: str) -> list[str]:
    """Split a list of wordings at bars and line breaks."""
    return [form.strip() for form in text.replace("\n", "|").split("|")]


VIEWS = _forms("""the photo | this photo | the picture | this picture | this image | the image | this shot | the frame
    this view | the scene | this scene | the photograph | my photo | it | that one""")
SHOWS = _forms("show | contain | include | feature | depict | capture | display | present | offer | hold | reveal")
SEEN = _forms("""visible | present | shown | included | seen | featured | pictured | depicted | there | to be found
    in sight | in view | around | evident | on display | to be seen | captured""")
# In a template, {a} is an object with its article, {noun} the object alone, and {is} agrees with it.
# {view}, {shows} and {seen} are drawn from the three lists above.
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
# Denials that are appended to an affirmation.
TRAILING_DENIALS = _forms("""but no {noun} | but not {a} | with no {noun} | without {a} | without any {noun}
    with no {noun} {seen} | and no {noun} | no {noun} | with {a} nowhere {seen} | minus the {noun} | not {a}
    without {a} {seen} | with no trace of {a} | rather than {a} | instead of {a} | lacking {a} | excluding {a}
    but {a} {is} not | with {a} absent | that has no {noun} | in the absence of {a} | free from any {noun}""")
# Ways to join an affirmation and a denial, in either order.
CONNECTIVES = _forms("""{}, but {} | {}, but {} | {} but {} | {}, yet {} | {}, and {} | {}. {} | {}; however, {}
    {}, while {} | {}, although {} | though {}, {} | while {}, {} | {}; {} | {}, and notably {} | {}: {}""")


class Statement(str):
    """A sentence, with the objects that it affirms and denies as attributes."""

    affirmed: Sequence[str]
    denied: Sequence[str]


def _plural(noun: str) -> str:
    if noun == "person":
        return "people"
    return noun if noun.endswith("s") else f"{noun}s"


def _fill_template(templates: Sequence[str], nouns: Sequence[str], conjunction: str, rng: random.Random) -> str:
    """A random template filled with the nouns, which are sometimes made plural."""
    if rng.random() < 0.15:
        nouns = [_plural(noun) for noun in nouns]
    with_articles = [noun if noun == "people" else with_article(noun) for noun in nouns]
    last_is_plural = with_articles[-1] == nouns[-1]  # a plural gets no article
    is_plural = last_is_plural or (len(nouns) > 1 and conjunction == " and ")
    template = rng.choice(templates)
    slots = {
        "a": conjunction.join(with_articles),
        "noun": conjunction.join(nouns),
        "is": "are" if is_plural else "is",
        "view": rng.choice(VIEWS),
        "shows": rng.choice(SHOWS),
        "seen": rng.choice(SEEN),
    }
    return template.format(**slots)


def statement(affirmed: Sequence[str], denied: Sequence[str], rng: random.Random, caption: str = "") -> Statement:
    """A random sentence that affirms some objects or a whole `caption`, denies some objects, or does both."""
    text = as_clause(caption)
    if affirmed and not text:
        text = _fill_template(AFFIRMATIONS, affirmed, " and ", rng)
    if text and denied and rng.random() < 0.45:
        text += rng.choice([", ", " "]) + _fill_template(TRAILING_DENIALS, denied, " or ", rng)
    elif text and denied:
        denial = _fill_template(DENIALS, denied, " or ", rng)
        text = rng.choice(CONNECTIVES).format(*rng.sample([text, denial], 2))
    elif denied:
        text = _fill_template(DENIALS, denied, " or ", rng)
    sentence = Statement(text + rng.choice([".", ".", ""]))
    sentence.affirmed = affirmed
    sentence.denied = denied
    return sentence


def choices(present: str, absent: str, rng: random.Random) -> list[Statement]:
    """The four options of a multiple-choice question: a true statement, and then a false one of each kind.

    The kinds are an affirmation, a denial, and both together. The true statement is of a random kind.
    """
    true_options = [([present], []), ([], [absent]), ([present], [absent])]
    false_options = [([absent], []), ([], [present]), ([absent], [present])]
    options = [rng.choice(true_options), *false_options]
    return [statement(affirmed, denied, rng) for affirmed, denied in options]


def with_denial(caption: str, absent: str, rng: random.Random) -> Statement:
    """A true caption that denies something, as in: a kitchen, with no chair."""
    return statement([], [absent], rng, caption)
