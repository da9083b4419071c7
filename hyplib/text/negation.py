"""HANCLIP's captions: P' wraps a true caption in negation words, and N falsely denies a part of it."""

import random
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
DENIALS = ("{caption}, but no {noun}.", "{caption}, without {a_noun}.", "{caption}, and there is not {a_noun}.")


def read_templates(path: Path) -> tuple[str, ...]:
    """P' templates from a text file: one a line, each holding `{caption}`."""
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
    """A caption made ready to stand inside another sentence."""
    caption = caption.strip().rstrip(". ")
    return caption[:1].lower() + caption[1:]


def negated_positive(caption: str, rng: random.Random, templates: Sequence[str] = TEMPLATES) -> str:
    return rng.choice(templates).replace("{caption}", as_clause(caption))
