"""From a source in a parameter file to checked data."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from hyplib.config import Source
from hyplib.data.guided import read_guided
from hyplib.data.images import image_digest, image_problem, is_deep_tiff
from hyplib.data.protocols import PROTOCOLS, Protocol
from hyplib.data.questions import read_questions
from hyplib.data.readers import merge_rows, read_records
from hyplib.data.records import GuidedSet
from hyplib.data.splits import file_sizes
from hyplib.errors import HyplibError, unknown

AnySource = TypeVar("AnySource", bound=Source)
PATH_FIELDS = ("path", "images", "gallery", "calibration")
# Up to so many images are opened ahead of the work and identified by their bytes. More would delay the first step.
SMALL_SET = 20_000
# The fields that format 1 digests, in its order. A later one counts only where it is not at its default.
_DIGESTED = (
    *("captions", "long_captions", "negative_captions", "objects", "absent_objects", "label", "split", "group"),
    *("options", "kind", "text", "targets", "excluded"),
)


def rooted(source: AnySource, root: Path) -> AnySource:
    paths = {field: getattr(source, field, None) for field in PATH_FIELDS}
    found: dict[str, Any] = {k: str(root / Path(path).expanduser()) for k, path in paths.items() if path}
    return source.model_copy(
        update=found | {"also": source.also and [str(root / Path(x).expanduser()) for x in source.also]}
    )


def protocol_of(source: Source) -> Protocol:
    if source.protocol is not None and source.protocol not in PROTOCOLS:
        raise unknown("protocol", source.protocol, PROTOCOLS)
    return PROTOCOLS.get(source.protocol or "", Protocol(None, None, None, ""))


def missing(source: Source) -> list[str]:
    """A line for each file or folder that is not there, with where to get it."""
    origin = protocol_of(source).source
    paths = [*(getattr(source, field, None) for field in PATH_FIELDS), *(source.also or ())]
    return [
        f"{path} is missing" + (f": get it from {origin}" if origin else "")
        for path in paths
        if path and not Path(path).exists()
    ]


def read_source(source: Source, kind: str = "records", need_images: bool = True, **options: Any) -> list[Any]:
    """Records, questions or guided sets, as many as the source's protocol demands. `options` are `read_records`'."""
    if absent := missing(source):
        raise HyplibError(f"{absent[0]}. Correct the path; in a parameter file it starts at data.root.")
    protocol = protocol_of(source)
    split = source.split or protocol.split
    items: Any
    if source.also and kind != "records":
        raise HyplibError(f"{source.path}: `also` joins manifests, not questions or queries. Leave it out.")
    if kind == "guided":
        items = read_guided(source.path, source.images, gallery=getattr(source, "gallery", None))
    elif kind == "questions":
        items = read_questions(source.path, source.images, split=split, held_back=source.held_back)
    else:
        asked: dict[str, Any] = {"split": split, "held_back": source.held_back, "need_images": need_images, **options}
        items = [
            record
            for path in (source.path, *(source.also or ()))
            for record in read_records(path, source.images, **asked)
        ]
        items = merge_rows(Path(source.path), items) if source.also else items
    found = sum(len(one.queries) for one in items) if kind == "guided" else len(items)
    if (expected := source.count or protocol.count) not in (None, found):
        raise HyplibError(
            f"{source.path} gives {found:,} rows, but {source.protocol or 'its count'} expects {expected:,}. "
            f"Complete the data, or set count to {found} to use it as it is."
        )
    if kind == "guided":
        return [GuidedSet(one.name, one.queries[: source.limit], one.gallery) for one in items]
    return items[: source.limit]


def image_paths(items: Sequence[Any]) -> list[str]:
    if items and isinstance(items[0], GuidedSet):
        return list(dict.fromkeys(p for one in items for p in [*one.gallery, *(query.image for query in one.queries)]))
    return list(dict.fromkeys(item.image for item in items if item.image))


def check_images(paths: Sequence[str], advice: str) -> None:
    """Refuse unreadable images before long work: by decoding them if that is quick, or else by their headers."""
    if len(paths) > SMALL_SET:
        return

    quick = sum(file_sizes(paths).values()) < 200e6
    with ThreadPoolExecutor() as pool:
        problems = list(pool.map(partial(image_problem, decode=quick), paths))
    if broken := list(filter(None, problems)):
        raise HyplibError(f"{len(broken)} of {len(paths)} images cannot be read. {broken[0]} {advice}")


def data_digest(items: Sequence[Any]) -> str:
    """Changes with the texts and the images, but not with the folder that they lie in."""
    small = len(items) <= SMALL_SET

    def identity(path: str) -> str:
        name = image_digest(path) if small and Path(path).is_file() else path.replace("\\", "/").rpartition("/")[2]
        return name + " deep" * (small and is_deep_tiff(path))  # format 1 saw many of these nearly black

    digest = hashlib.sha256()
    later = [f for item in items[:1] for f in fields(item) if f.name not in (*_DIGESTED, "image", "row")]
    for item in items:
        if isinstance(item, GuidedSet):
            digest.update(f"{data_digest(item.queries)} {[Path(path).name for path in item.gallery]}".encode())
        else:
            values = [getattr(item, name) for name in _DIGESTED if hasattr(item, name)]
            values += [(f.name, value) for f in later if (value := getattr(item, f.name)) != f.default]
            digest.update(f"{identity(item.image)} {values}".encode(errors="replace"))
    return digest.hexdigest()[:16]
