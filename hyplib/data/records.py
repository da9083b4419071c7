"""What every reader returns. Paths are plain strings, which keeps a million rows cheap."""

from dataclasses import dataclass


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
