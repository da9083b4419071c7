"""The record types that the readers return, and the rules for which records count as a match.

Paths are plain strings, which keeps a million rows cheap.
"""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from hyplib.files import say
from hyplib.text.captions import is_blank, is_placeholder, normalised

_WHOLE_NUMBER = re.compile(r"([0-9]+)(?:\.0+)?")


def group_key(group: str) -> str:
    """The form in which two groups count as equal: without case, spacing or the Unicode form of accents.

    A whole number loses its padding, since a spreadsheet turns 007 into 7, and pandas turns 7 into 7.0.
    """
    key = normalised(unicodedata.normalize("NFC", group))
    if number := _WHOLE_NUMBER.fullmatch(key):
        return number[1].lstrip("0") or "0"
    return key


@dataclass(slots=True)
class Record:
    """One image and its annotations. `negative_captions` are false for the image."""

    image: str
    captions: tuple[str, ...] = ()
    long_captions: tuple[str, ...] = ()
    negative_captions: tuple[str, ...] = ()
    objects: tuple[str, ...] = ()
    absent_objects: tuple[str, ...] = ()
    label: str | None = None
    split: str | None = None
    group: str | None = None  # shared by the images of one product or scene
    row: int = 0  # the image's first row in its file, for error messages; 0 if it was read from a folder
    chains: tuple[tuple[str, ...], ...] = ()  # texts from general to specific; with these, `image` may be empty

    @property
    def known_group(self) -> str | None:
        """The group as `group_key` spells it, or None if it is a blank such as `N/A`."""
        return None if self.group is None or is_blank(self.group) else group_key(self.group)


@dataclass(slots=True)
class Question:
    """A multiple-choice question: candidate captions for one image, with the true one first."""

    image: str
    options: tuple[str, ...]
    kind: str | None = None


@dataclass(slots=True)
class GuidedQuery:
    """A reference image, an optional text that modifies it, and the gallery indices of the correct answers."""

    image: str
    text: str | None
    targets: tuple[int, ...]
    excluded: int | None = None  # the reference image's gallery index, if the protocol excludes it from the ranking


@dataclass(slots=True)
class GuidedSet:
    """Image-guided queries over one gallery: a FashionIQ category, CIRR, CIRCO or a sketch set."""

    name: str
    queries: list[GuidedQuery]
    gallery: list[str]


def match_ids(records: Sequence[Record]) -> list[int]:
    """An id for each record. Records share an id only if they are in the same `group`."""
    ids: dict[Hashable, int] = {}
    return [ids.setdefault(record.known_group or position, len(ids)) for position, record in enumerate(records)]


def placeholders(records: Sequence[Record]) -> list[dict[str, Any]]:
    """Find shared captions that do not make their images alike: `N/A` and similar, and any that is unusually frequent.

    Frequency is ignored if most captions are shared, as class names are. A group counts as one image.
    Each result holds the `caption`, its first `row` and its number of `images`. The most frequent comes first.
    """
    counts = Counter(chain.from_iterable(map(_captions_by_key, records)))
    ids = match_ids(records)
    shared = {key for key, count in counts.items() if count > 1}
    mostly_shared = len(shared) > 1 and len(shared) > len(counts) / 2
    threshold = math.inf if mostly_shared else min(100, max(5, len(set(ids)) / 20))
    suspects = {key for key in shared if counts[key] >= threshold or is_placeholder(key)}
    if not suspects:
        return []

    positions_by_key = defaultdict(list)
    for position, record in enumerate(records):
        for key in suspects.intersection(_captions_by_key(record)):
            positions_by_key[key].append(position)

    results = []
    for key, positions in sorted(positions_by_key.items(), key=lambda item: (-len(item[1]), item[0])):
        if is_placeholder(key) or len({ids[position] for position in positions}) >= threshold:
            first = records[positions[0]]
            results.append({"caption": _captions_by_key(first)[key], "row": first.row, "images": len(positions)})
    return results


def _captions_by_key(record: Record) -> dict[str, str]:
    return {_caption_key(caption): caption for caption in record.captions + record.long_captions}


def _caption_key(caption: str) -> str:
    """The form in which captions are counted.

    Long ones are not normalised: that is slow for a million, and a long placeholder is pasted, so its copies are equal.
    """
    return normalised(caption) if len(caption) < 200 else caption


def placeholder_keys(records: Sequence[Record]) -> set[str]:
    """The normalised captions that `placeholders` finds."""
    return {normalised(placeholder["caption"]) for placeholder in placeholders(records)}


def say_placeholders(records: Sequence[Record], where: object) -> None:
    """Tell the user which captions of the data set `where` are treated as placeholders."""
    if entries := placeholders(records):
        examples = ", ".join(f"{entry['caption'][:60]!r} ({entry['images']:,} photos)" for entry in entries[:3])
        more = f" and {len(entries) - 3:,} more" if len(entries) > 3 else ""
        say(f"{where}: taken for a placeholder, which makes no photos match: {examples}{more}.")
