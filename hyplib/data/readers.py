"""Reads any data set into records, one an image."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from hyplib.config import Source
from hyplib.data.chains import HIERARCAPS, split_paths
from hyplib.data.folders import files_in, read_folder
from hyplib.data.formats import MULTIPLE_CHOICE, SUGARCREPE, open_file
from hyplib.data.parquet import shards_in
from hyplib.data.paths import ImageFinder
from hyplib.data.protocols import PROTOCOLS, Protocol
from hyplib.data.records import Record
from hyplib.data.rows import mistake, open_text, texts
from hyplib.data.splits import SIDES, side_of, training_side
from hyplib.errors import HyplibError, unknown
from hyplib.files import say


def read_records(
    path: str | Path,
    images: str | Path | None = None,
    *,
    split: str | None = None,
    held_back: int | None = None,
    need_images: bool = True,
    training: bool = False,
    lone_chains: bool = False,
    lost: set[str] | None = None,
) -> list[Record]:
    """Read a manifest, a benchmark file or a folder; docs/data.md lists the formats.

    `images` is the photos' folder or a parent of it. `split` is a name, or several joined by commas. `held_back` is
    the number of test rows in ShareGPT4V or CC-Neg. Without `need_images`, a missing photo keeps a best-guess path.
    For `training` with no `split`, the rows of a test or validation split are left out.
    With `lone_chains`, a row may hold a chain and no photo. The set `lost` is given the missing photos' paths.
    """
    path = Path(path).expanduser()
    name, rows, finder = read_rows(path, images, held_back, only_test=split_names(split) == {"test"})
    if name == MULTIPLE_CHOICE:
        raise mistake(path, 0, "expected images with captions, but these are multiple-choice questions (task mcq).")
    if lone_chains and lacks_its_photos(name, rows, images, finder):
        say(f"{path}: none of its photos is beside it, so its chains are read alone. `images` names their folder.")
        rows = [replace(row, image="") for row in rows]
    if not lone_chains and (alone := next((row for row in rows if not row.image), None)):
        raise mistake(path, alone.row, "the row names no image. Chains without photos can only train `hierarchy`.")
    records = select_split(path, merge_rows(path, rows), split)
    if training and not split:
        records = training_side(path, records)
    if need_images:
        finder.require(records)
    if lost is not None:
        lost.update(finder.missing)
    return records


def read_source(source: Source, **options: Any) -> list[Record]:
    """The records of a source in the parameters. `options` are `read_records`'."""
    require(source)
    options |= {"split": source.split or protocol_of(source).split, "held_back": source.held_back}
    records = read_records(source.path, source.images, **options)
    if source.also:
        for path in source.also:
            records += read_records(path, source.images, **options)
        records = merge_rows(Path(source.path), records)
    require_count(source, len(records))
    return records[: source.limit]


def protocol_of(source: Source) -> Protocol:
    if source.protocol is not None and source.protocol not in PROTOCOLS:
        raise unknown("protocol", source.protocol, PROTOCOLS)
    return PROTOCOLS.get(source.protocol or "", Protocol(None, None, None, ""))


def missing(source: Source) -> list[str]:
    """A line for each file or folder that is not there, with where to get it."""
    origin = protocol_of(source).source
    paths = [*source.paths().values(), *(source.also or ())]
    return [
        f"{path} is missing" + (f": get it from {origin}" if origin else "")
        for path in paths
        if not Path(path).exists()
    ]


def require(source: Source) -> None:
    if absent := missing(source):
        raise HyplibError(f"{absent[0]}. Correct the path; in a parameter file it starts at data.root.")


def require_count(source: Source, found: int) -> None:
    if (expected := source.count or protocol_of(source).count) not in (None, found):
        raise HyplibError(
            f"{source.path} gives {found:,} rows, but {source.protocol or 'its count'} expects {expected:,}. "
            f"Complete the data, or set count to {found} to use it as it is."
        )


def lacks_its_photos(name: str, rows: list[Record], images: str | Path | None, finder: ImageFinder) -> bool:
    """Whether this is a HierarCaps file as it is published, without photos. Its chains then train alone."""
    return name == HIERARCAPS and not images and all(row.image in finder.missing for row in rows)


def read_texts(path: str | Path) -> list[str]:
    """The chains' texts, captions and labels of a manifest, whose photos need not be there; or a text file's lines."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".gz") and not path.is_dir():
        with open_text(path) as file:
            return list(texts(file.readlines()))
    groups = ([*row.chains, row.captions, row.long_captions, [row.label]] for row in read_rows(path, None)[1])
    return [text for group in groups for text in chain.from_iterable(group) if text]


def read_rows(
    path: Path, images: str | Path | None, held_back: int | None = None, only_test: bool = False
) -> tuple[str, list[Record], ImageFinder]:
    """The format's name, one record a row with its image resolved, and the finder, which knows the missing ones."""
    if not path.exists():
        raise HyplibError(f"{path} does not exist. Check the path.")
    finder = ImageFinder(path, images)
    if not path.is_dir():
        name, source = open_file(path, held_back, only_test)
    elif files := sugarcrepe_files(path):
        name, source = SUGARCREPE, chain.from_iterable(open_file(file)[1] for file in files)
    elif rows := read_folder(path):
        return "folder", rows, finder
    elif shards := shards_in(path):
        name = "Parquet files"
        source = (replace(row, split=row.split or shards[file]) for file in shards for row in open_file(file)[1])
    else:
        raise mistake(path, 0, "the folder holds no images. Give a folder of photos, or a manifest file.")
    with _without_collection():
        rows = list(source)
    if not rows:
        raise mistake(path, 0, "the file has no rows.")
    for record, image in zip(rows, finder.find_all([record.image for record in rows]), strict=True):
        record.image = image
    if any(row.chains for row in rows):
        split_paths(rows)
    return name, rows, finder


@contextmanager
def _without_collection() -> Iterator[None]:
    """Records hold no cycles, yet the collector would walk the growing list again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def sugarcrepe_files(folder: Path) -> list[Path]:
    return [file for stem, file in files_in(folder, ".json").items() if stem.startswith(("add_", "replace_", "swap_"))]


def merge_rows(path: Path, rows: Iterable[Record]) -> list[Record]:
    """Fold the later rows of each image into its first."""
    records: dict[str | int, Record] = {}
    repeated: dict[str, list[Record]] = {}
    for row in rows:
        record = records.setdefault(row.image or len(records), row)
        if record is not row:
            repeated.setdefault(row.image, [record]).append(row)
    for image, same in repeated.items():
        record = records[image]
        for field in ("captions", "long_captions", "negative_captions", "objects", "absent_objects", "chains"):
            values = [value for row in same for value in getattr(row, field)]
            setattr(record, field, tuple(dict.fromkeys(values) if field.endswith("objects") else values))
        for field in ("label", "split", "group"):
            given = [(row.row, getattr(row, field)) for row in same if getattr(row, field)]
            for number, value in given:
                if value != given[0][1]:
                    cause = f"{Path(image).name} has the {field} {value!r}, but {given[0][1]!r} in row {given[0][0]}."
                    raise mistake(path, number, f"{cause} Keep one.")
                setattr(record, field, value)
    return list(records.values())


def split_names(split: str | None) -> set[str]:
    return {name.strip().lower() for name in (split or "").split(",")} - {""}


def select_split(path: Path, records: list[Record], split: str | None) -> list[Record]:
    wanted = split_names(split)
    if not wanted:
        return records
    present = {record.split for record in records if record.split}
    if not present:
        raise mistake(
            path, 0, f"there are no splits, so {split!r} cannot be chosen. Add a `split` column, or ask for none."
        )
    # A loose photo beside train/ and test/ is in neither.
    if blank := next((record for record in records if not record.split and record.row), None):
        raise mistake(path, blank.row, "the split is empty, although other rows have one. Fill it in.")
    spellings = {name: _spellings(name, present) for name in sorted(wanted)}
    if absent := [name for name, found in spellings.items() if not found]:
        raise mistake(path, 0, unknown("split", absent[0], sorted(present)))
    chosen = set().union(*spellings.values())
    return [record for record in records if record.split in chosen]


def _spellings(name: str, present: set[str]) -> set[str]:
    """`test` finds `testing` too. It finds `test2017`, and `val` finds `dev`, only where there is nothing nearer."""
    if name not in SIDES:
        return {name} & present
    alike = {split for split in present if side_of(split) == SIDES[name]}
    return {split for split in alike if split in SIDES and split[:3] == name[:3]} or alike
