"""What every reader returns, and which records match. Paths are plain strings, which keeps a million rows cheap."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from hyplib.files import say
from hyplib.text.captions import is_blank, is_placeholder, normalised


@dataclass(slots=True)
class Record:
    """One image and all that is known of it. `negative_captions` are false for the image."""

    image: str
    captions: tuple[str, ...] = ()
    long_captions: tuple[str, ...] = ()
    negative_captions: tuple[str, ...] = ()
    objects: tuple[str, ...] = ()
    absent_objects: tuple[str, ...] = ()
    label: str | None = None
    split: str | None = None
    group: str | None = None
    row: int = 0  # where the image first stands in its file, for messages; 0 in a folder
    chains: tuple[tuple[str, ...], ...] = ()  # each from general to specific; only with these may `image` be empty

    @property
    def known_group(self) -> str | None:
        """The group, unless that is `N/A` or its like."""
        return None if self.group is None or is_blank(self.group) else self.group


@dataclass(slots=True)
class Question:
    """A choice among captions for one image. The true one comes first."""

    image: str
    options: tuple[str, ...]
    kind: str | None = None


@dataclass(slots=True)
class GuidedQuery:
    """A reference image, perhaps with a text that modifies it, and the gallery positions that answer it."""

    image: str
    text: str | None
    targets: tuple[int, ...]
    excluded: int | None = None  # the reference's own position, where the protocol takes it out of the gallery


@dataclass(slots=True)
class GuidedSet:
    """Image-guided queries over one gallery: a FashionIQ category, CIRR, CIRCO or a sketch set."""

    name: str
    queries: list[GuidedQuery]
    gallery: list[str]


def match_ids(records: Sequence[Record]) -> list[int]:
    """One number a record, equal for the records of one `group`."""
    ids: dict[Hashable, int] = {}
    return [ids.setdefault(record.known_group or position, len(ids)) for position, record in enumerate(records)]


def placeholders(records: Sequence[Record]) -> list[dict[str, Any]]:
    """The captions that photos share without being alike: `N/A` and its like, and any that stands out by its count.

    Where most captions are shared, as the names of classes are, a count says nothing. A group counts as one photo.
    """

    def keyed(record: Record) -> dict[str, str]:
        return {_caption_key(text): text for text in record.captions + record.long_captions}

    counts, ids = Counter(chain.from_iterable(map(keyed, records))), match_ids(records)
    shared = {key for key, count in counts.items() if count > 1}
    least = math.inf if 1 < len(shared) > len(counts) / 2 else min(100, max(5, len(set(ids)) / 20))
    suspects, sharing = {key for key in shared if counts[key] >= least or is_placeholder(key)}, defaultdict(list)
    for position, record in enumerate(records if suspects else ()):
        for key in suspects.intersection(keyed(record)):
            sharing[key].append(position)
    return [
        {"caption": keyed(records[found[0]])[key], "row": records[found[0]].row, "images": len(found)}
        for key, found in sorted(sharing.items(), key=lambda item: (-len(item[1]), item[0]))
        if is_placeholder(key) or len({ids[position] for position in found}) >= least
    ]


def _caption_key(caption: str) -> str:
    """A placeholder is short, or pasted. Normalising a million long captions would take a while."""
    return normalised(caption) if len(caption) < 200 else caption


def placeholder_keys(records: Sequence[Record]) -> set[str]:
    return {normalised(found["caption"]) for found in placeholders(records)}


def say_placeholders(records: Sequence[Record], where: object) -> None:
    if found := placeholders(records):
        named = ", ".join(f"{one['caption'][:60]!r} ({one['images']:,} photos)" for one in found[:3])
        more = f" and {len(found) - 3:,} more" if len(found) > 3 else ""
        say(f"{where}: taken for a placeholder, which makes no photos match: {named}{more}.")
