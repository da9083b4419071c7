"""Caption utilities: sentence splitting, placeholders, HyFL's perturbations, and windows over text of any length."""

import random
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from statistics import fmean

MAX_CAPTION_CHARACTERS = 100_000
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[.!?][\"”’')])\s+|(?<=[。！？])|\n")
_ABBREVIATION = re.compile(r"\b(?:Mr|Mrs|Ms|Dr|St|Mt|vs|e\.g|i\.e|approx)\.$")
# Phrases with which someone who describes an image aloud moves on to a new object.
_SPOKEN_START = re.compile(
    r"(?:(?:in|on|at|to) (?:the )?(?:back|fore|middle|cent|left|right|top|bottom|front)|(?:behind|beside|here|there) "
    r"|(?:we|i) (?:can |also )*see |th(?:is|ese) (?:is|are) )",
    re.IGNORECASE,
)
_BLANK = re.compile(r"\W*+(?:n[/.]?a|nan|none|null|nil|unknown|undefined|tb[acd])\W*+|[-–—_.…?*/#\s]*+", re.IGNORECASE)
_PLACEHOLDER = re.compile(
    r"\W*+(?:(?:no |missing )?(?:caption|description|title|text|alt text|image|photo|picture)(?: available| here)?"
    r"|untitled|not available|missing|empty|blank|todo|placeholder|coming soon|lorem ipsum.*|x{2,}|0)\W*+",
    re.IGNORECASE,
)
SPEECH_WORDS = 30  # a longer text without a sentence end is treated as a transcript
MIN_SPOKEN_WORDS = 6  # bounds on the length of a sentence that is cut from a transcript
MAX_SPOKEN_WORDS = 25
LATER_WEIGHT = 1 / 3  # of all later windows together, relative to the first: people say first what matters most
PASSAGE_CHARACTERS = 40  # a substring of this length seldom recurs by chance


def well_formed(value: str) -> str:
    """Replace each lone surrogate, such as half of an emoji that an export cut in two, with U+FFFD."""
    return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def is_speech(text: str) -> bool:
    """Whether a text looks like a transcript: too long to be one sentence, yet without a sentence end inside."""
    text = text.strip()
    # The slow pattern is tested last, because every caption of a manifest comes through here.
    return ". " not in text and len(text.split()) > SPEECH_WORDS and not _SENTENCE_END.search(text)


def _spoken_sentences(words: list[str]) -> Iterator[str]:
    """Cut a transcript before each phrase that starts a new topic, or where a sentence reaches its maximum length."""
    start = 0
    for end in range(len(words) - MIN_SPOKEN_WORDS // 2):
        length = end - start
        if length < MIN_SPOKEN_WORDS:
            continue
        if length == MAX_SPOKEN_WORDS or _SPOKEN_START.match(" ".join(words[end : end + 5])):
            yield " ".join(words[start:end])
            start = end
    yield " ".join(words[start:])


def sentences(text: str) -> list[str]:
    """Split a text into sentences. There is always at least one."""
    if is_speech(text):
        return list(_spoken_sentences(text.split()))
    groups: list[list[str]] = []  # the pieces of each sentence, since an abbreviation's full stop splits too
    previous = ""
    for piece in filter(None, map(str.strip, _SENTENCE_END.split(text))):
        if previous and _ABBREVIATION.search(previous[-10:]):
            groups[-1].append(piece)
        else:
            groups.append([piece])
        previous = piece
    return [" ".join(pieces) for pieces in groups] or [text]


def is_blank(cell: str) -> bool:
    """Whether a cell is empty or marks a missing value, as `N/A`, `null` and `-` do."""
    return bool(_BLANK.fullmatch(cell))


def is_placeholder(caption: str) -> bool:
    """Whether a caption is blank or a stock phrase, such as "untitled", that says nothing about its image."""
    return is_blank(caption) or bool(_PLACEHOLDER.fullmatch(caption))


def normalised(caption: str) -> str:
    """The form in which two captions count as equal."""
    return " ".join(caption.casefold().split())


def with_article(noun: str) -> str:
    """The noun with "a" or "an", unless it looks plural."""
    if noun.endswith("s") and not noun.endswith(("ss", "us")):
        return noun
    return f"{'an' if noun[:1].lower() in 'aeiou' else 'a'} {noun}"


def listed(phrases: Iterable[str]) -> str:
    """Join phrases as in "a, b and c"."""
    *first, last = phrases
    return f"{', '.join(first)} and {last}" if first else last


def drop_words(text: str, rng: random.Random, probability: float) -> str:
    """Drop each word with a probability, but keep at least one."""
    words = text.split() or [text]
    kept = [word for word in words if rng.random() >= probability]
    return " ".join(kept) if kept else rng.choice(words)


def drop_first_sentence(text: str, rng: random.Random) -> str:
    return " ".join(sentences(text)[1:]) or text


def shuffle_sentences(text: str, rng: random.Random) -> str:
    parts = sentences(text)
    return " ".join(rng.sample(parts, len(parts)))


def keep_sentences(text: str, rng: random.Random, count: int) -> str:
    """Keep `count` random sentences, in their order."""
    parts = sentences(text)
    kept = rng.sample(range(len(parts)), min(count, len(parts)))
    return " ".join(parts[i] for i in sorted(kept))


# The keys are the names that the configuration and the command line accept.
PERTURBATIONS: dict[str, Callable[[str, random.Random], str]] = {
    "drop30": partial(drop_words, probability=0.3),
    "drop50": partial(drop_words, probability=0.5),
    "no_first": drop_first_sentence,
    "shuffle": shuffle_sentences,
    "keep2": partial(keep_sentences, count=2),
    "keep3": partial(keep_sentences, count=3),
}


def perturb(text: str, name: str, seed: int = 0) -> str:
    """The named perturbation of `text`. It depends on the text and the seed alone, so all models get the same one."""
    return PERTURBATIONS[name](text, random.Random(f"{seed} {text}"))


def windows(text: str, fits: Callable[[str], bool]) -> list[str]:
    """Cut `text` at sentence ends into as few pieces as `fits` allows. A sentence that is too long is halved."""

    def halved(piece: str) -> list[str]:
        if len(piece) < 2 or fits(piece):
            return [piece]
        middle = len(piece) // 2
        space = piece.rfind(" ", middle // 2, middle + 1)
        cut = space if space > 0 else middle
        return halved(piece[:cut]) + halved(piece[cut:].lstrip())

    packed: list[str] = []
    for sentence in sentences(text):
        for piece in halved(sentence):
            if packed and fits(f"{packed[-1]} {piece}"):
                packed[-1] += f" {piece}"
            else:
                packed.append(piece)
    return packed


def later_windows(text: str, fits: Callable[[str], bool]) -> list[str]:
    """The windows of `text` after the first. If there are only one or two, the last is filled up with earlier words."""
    pieces = windows(text, fits)
    if len(pieces) in (2, 3):  # "and trees" alone would mislead, and among so few windows it would weigh a lot
        earlier_words = pieces[-2].split()
        last = pieces[-1]

        def extended(start: int) -> str:
            return " ".join([*earlier_words[start:], last])

        first_that_fits = bisect_left(range(len(earlier_words)), True, key=lambda start: fits(extended(start)))
        pieces[-1] = extended(first_that_fits)
    return pieces[1:]


def _passages(text: str) -> list[str]:
    """Every substring of `PASSAGE_CHARACTERS` characters in the normalised text."""
    text = normalised(text)
    count = max(1, len(text) - PASSAGE_CHARACTERS + 1)
    return [text[start : start + PASSAGE_CHARACTERS] for start in range(count)]


def window_weights(text: str, later: Sequence[str]) -> list[float]:
    """The weights of `text`'s first window and of its `later` ones. Repeated passages are boilerplate, and weigh less.

    A window's weight is the mean of n ** -3 over its passages, where n is how often a passage occurs in `text`.
    The later weights are then scaled so that they sum to at most `LATER_WEIGHT`.
    """
    if not later:
        return [1.0]
    counts = Counter(_passages(text))

    def weight_of(window: str) -> float:
        return fmean(counts.get(passage, 1) ** -3 for passage in _passages(window))

    first_window = text.lstrip()[: len(later[0])]  # taken to be as long as the second
    later_weights = [weight_of(window) for window in later]
    scale = LATER_WEIGHT / max(1, sum(later_weights))
    return [weight_of(first_window), *(scale * weight for weight in later_weights)]
