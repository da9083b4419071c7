"""HANCLIP's captions: P' wraps a true caption in negation words, and N negates a phrase of it, and so is false."""

import random
import re
from collections.abc import Sequence
from pathlib import Path

from hyplib.errors import HyplibError

# The paper's eight families, in our own words.
TEMPLATE_FAMILIES = {
    "double negation": ("It is not untrue that this is {caption}.", "It would not be wrong to say: {caption}."),
    "implicit affirmation": ("Nobody could dispute seeing {caption}.", "No question about it: {caption}."),
    "negated alternative": ("This is nothing other than {caption}.", "No other scene is shown, only {caption}."),
    "evidence": ("No detail argues against {caption}.", "We found nothing that rules out {caption}."),
    "uncertainty": ("It is not unlikely that we see {caption}.", "One should not doubt this: {caption}."),
    "no contradiction": ("With no conflict at all, {caption}.", "{caption}, and nothing says otherwise."),
    "rhetorical": ("Is this not {caption}?", "How could anyone not see {caption}?"),
    "other": ("The picture never fails to show {caption}.", "{caption} is not left out."),
}
TEMPLATES = tuple(template for family in TEMPLATE_FAMILIES.values() for template in family)
HELD_OUT_TEMPLATES = (
    "You would not be mistaken to call it {caption}.",
    "There is no denying the sight of {caption}.",
    "{caption}, and that is no illusion.",
)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_BE = _words("is are was were")
_ARTICLES = _words("a an the some several many two three four five his her its their")
_PREPOSITIONS = _words("""in on at by near next under over above behind beside between inside outside into onto through
    across along around against atop underneath past during""")
_FUNCTION_WORDS = _ARTICLES | _PREPOSITIONS | _BE | _words("of to for from with up down out off and or while as")
_NEGATIONS = _words("no not never without")
_DUMMY_SUBJECTS = _words("there here this these it")  # what follows "there is" is the subject
_ACTIONS = _words("""sit stand lie lay walk run ride hold wear eat play sleep rest look wait swim jump hang lean graze
    smile talk read use pull throw hit pose cut take make travel show prepare""")
# Other words in -ing count as verbs only before a function word, or "dining room" would be negated.
_ING_VERBS = _words("wearing holding playing eating riding carrying watching")
_ING_NOUNS = _words("""building ceiling clothing painting frosting icing topping railing evening morning string
    spring swing something bedding dressing setting lighting awning wedding during""")


def read_templates(path: Path) -> tuple[str, ...]:
    """Read P' templates from a text file: one per line, each holding `{caption}`."""
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except (OSError, UnicodeDecodeError) as error:
        raise HyplibError(f"Cannot read the templates in {path} ({error}). Name a UTF-8 text file.") from error
    for number, line in enumerate(lines, 1):
        if line and "{caption}" not in line:
            raise HyplibError(f"{path}, line {number}: a template must hold {{caption}}.")
    if not any(lines):
        raise HyplibError(f"{path} holds no template. Write one a line, each with {{caption}}.")
    return tuple(filter(None, lines))


def as_clause(caption: str) -> str:
    """A caption without its leading capital and final full stop, to stand inside another sentence."""
    caption = caption.strip().rstrip(". ")
    return caption[:1].lower() + caption[1:]


def negated_positive(caption: str, rng: random.Random, templates: Sequence[str] = TEMPLATES) -> str:
    """HANCLIP's P': the caption inside a random template that has negation words but keeps its meaning."""
    return rng.choice(templates).replace("{caption}", as_clause(caption))


def _negating_replacement(before: str, word: str, after: str) -> str | None:
    """The text that replaces `word` and the space before it, or None if it opens no phrase that can be negated."""
    if {before, word, after} & _NEGATIONS or before in _FUNCTION_WORDS | _DUMMY_SUBJECTS:
        return None
    if word in _BE or (word in ("has", "have") and after == "been"):
        return f" {word} not"
    if word in ("has", "have"):
        return " does not have" if word == "has" else " do not have"
    if word.endswith("s") and word[:-1] in _ACTIONS:
        return f" does not {word[:-1]}"
    if word in _ING_VERBS or (_is_participle(word) and after in _FUNCTION_WORDS):
        return f" not {word}"
    if _is_participle(before):  # "filled with" and "sitting on" are one phrase each
        return None
    if word == "with":
        return " without"
    return f", not {word}" if word in _PREPOSITIONS and after else None


def _is_participle(word: str) -> bool:
    return len(word) > 5 and word.endswith(("ing", "ed")) and word not in _ING_NOUNS


def negated_in_place(caption: str, rng: random.Random) -> str:
    """HANCLIP's N: the caption with one phrase negated and the rest kept, as in CC-Neg: "a table without a vase".

    The subject is negated only if the caption has no other phrase. Then its last noun is: "a cat and no dog".
    """
    matches = list(re.finditer(r",?\s?\b([\w'’-]+)", caption))
    words = [match[1].lower() for match in matches]
    edits = []
    for i in range(1, len(words)):
        next_word = words[i + 1] if i + 1 < len(words) else ""
        if replacement := _negating_replacement(words[i - 1], words[i], next_word):
            edits.append((matches[i], replacement))
    if edits:
        match, replacement = rng.choice(edits)
        return caption[: match.start()] + replacement + caption[match.end() :]
    if articles := [match for match in matches if match[1].lower() in _ARTICLES]:
        last = articles[-1]
        return caption[: last.start(1)] + "no" + caption[last.end() :]
    return f"not {caption}"
