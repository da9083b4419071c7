"""Sentences, HyFL's perturbations, and windows for text of any length."""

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
# Where someone who describes a picture aloud starts on a new thing.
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
SPEECH_WORDS, SPOKEN_SENTENCE = 30, range(6, 25)
LATER_WEIGHT = 1 / 3  # of all later windows together, beside the first: people say first what matters most
PASSAGE = 40  # so many characters seldom recur by chance


def well_formed(value: str) -> str:
    """Half a character, as of an emoji that an export cut in two, becomes U+FFFD."""
    return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def is_speech(text: str) -> bool:
    """Whether a text is too long to be one sentence, yet has no sentence end inside, as a transcript has none."""
    text = text.strip()
    # The pattern is slow, and is asked last, because every caption of a manifest comes through here.
    return ". " not in text and len(text.split()) > SPEECH_WORDS and not _SENTENCE_END.search(text)


def _spoken_sentences(words: list[str]) -> Iterator[str]:
    start = 0
    for end in range(len(words) - SPOKEN_SENTENCE.start // 2):
        opens = end - start in SPOKEN_SENTENCE and _SPOKEN_START.match(" ".join(words[end : end + 5]))
        if opens or end - start == SPOKEN_SENTENCE.stop:
            yield " ".join(words[start:end])
            start = end
    yield " ".join(words[start:])


def sentences(text: str) -> list[str]:
    if is_speech(text):
        return list(_spoken_sentences(text.split()))
    found: list[list[str]] = []
    for piece in filter(None, map(str.strip, _SENTENCE_END.split(text))):
        if found and _ABBREVIATION.search(found[-1][-1][-10:]):
            found[-1].append(piece)
        else:
            found.append([piece])
    return [" ".join(pieces) for pieces in found] or [text]


def is_blank(cell: str) -> bool:
    """Whether a cell is what people and programs write in place of nothing."""
    return bool(_BLANK.fullmatch(cell))


def is_placeholder(caption: str) -> bool:
    """Whether a caption plainly says nothing of its photo."""
    return is_blank(caption) or bool(_PLACEHOLDER.fullmatch(caption))


def normalised(caption: str) -> str:
    """The form in which two captions count as equal."""
    return " ".join(caption.casefold().split())


def with_article(noun: str) -> str:
    if noun.endswith("s") and not noun.endswith(("ss", "us")):
        return noun
    return f"{'an' if noun[:1].lower() in 'aeiou' else 'a'} {noun}"


def listed(phrases: Iterable[str]) -> str:
    *first, last = phrases
    return f"{', '.join(first)} and {last}" if first else last


def drop_words(text: str, rng: random.Random, probability: float) -> str:
    words = text.split() or [text]
    return " ".join([word for word in words if rng.random() >= probability] or [rng.choice(words)])


def drop_first_sentence(text: str, rng: random.Random) -> str:
    return " ".join(sentences(text)[1:]) or text


def shuffle_sentences(text: str, rng: random.Random) -> str:
    parts = sentences(text)
    return " ".join(rng.sample(parts, len(parts)))


def keep_sentences(text: str, rng: random.Random, count: int) -> str:
    parts = sentences(text)
    return " ".join(parts[i] for i in sorted(rng.sample(range(len(parts)), min(count, len(parts)))))


PERTURBATIONS: dict[str, Callable[[str, random.Random], str]] = {
    "drop30": partial(drop_words, probability=0.3),
    "drop50": partial(drop_words, probability=0.5),
    "no_first": drop_first_sentence,
    "shuffle": shuffle_sentences,
    "keep2": partial(keep_sentences, count=2),
    "keep3": partial(keep_sentences, count=3),
}


def perturb(text: str, name: str, seed: int = 0) -> str:
    """The named perturbation of `text`. It depends on the text and the seed alone, so all models meet the same one."""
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
    for piece in (piece for sentence in sentences(text) for piece in halved(sentence)):
        if packed and fits(f"{packed[-1]} {piece}"):
            packed[-1] += f" {piece}"
        else:
            packed.append(piece)
    return packed


def later_windows(text: str, fits: Callable[[str], bool]) -> list[str]:
    """What is left to read of `text` after its first window. If that is little, the last is filled out backwards."""
    pieces = windows(text, fits)
    if len(pieces) in (2, 3):  # "and trees" alone would mislead, and here it would weigh a lot
        words = pieces[-2].split()
        start = bisect_left(range(len(words)), True, key=lambda i: fits(" ".join([*words[i:], pieces[-1]])))
        pieces[-1] = " ".join([*words[start:], pieces[-1]])
    return pieces[1:]


def window_weights(text: str, later: Sequence[str]) -> list[float]:
    """The weights of `text`'s first window and of its `later` ones. What a text repeats is boilerplate."""

    def passages(piece: str) -> list[str]:
        piece = normalised(piece)
        return [piece[start : start + PASSAGE] for start in range(max(1, len(piece) - PASSAGE + 1))]

    if not later:
        return [1.0]
    counts, opening = Counter(passages(text)), text.lstrip()[: len(later[0])]
    first, *rest = (fmean(counts.get(x, 1) ** -3 for x in passages(piece)) for piece in (opening, *later))
    share = LATER_WEIGHT / max(1, sum(rest))
    return [first, *(share * weight for weight in rest)]
