"""Reads any data set into records, one an image."""

import gc
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from hyplib.config import DataSource
from hyplib.data.images import is_stray
from hyplib.data.parsers.chains import HIERARCAPS, split_paths
from hyplib.data.parsers.folders import files_in, metadata_in, read_folder
from hyplib.data.parsers.formats import MULTIPLE_CHOICE, SUGARCREPE, open_file, unread_columns
from hyplib.data.parsers.parquet import shards_in
from hyplib.data.parsers.rows import Table, as_file, open_text, tables_folder, texts
from hyplib.data.paths import ImageFinder, survey
from hyplib.data.protocols import PROTOCOLS, Protocol
from hyplib.data.records import Record
from hyplib.data.sides import SIDES, UNCLEAR, require_groups_apart, select_split, split_names
from hyplib.errors import HyplibError, file_error, quoted_names, unknown
from hyplib.files import say

File = tuple[ImageFinder, list[Record]]


def read_records(
    path: Table,
    images: str | Path | None = None,
    *,
    split: str | None = None,
    use: str | None = None,
    also: Sequence[str | Path] = (),
    held_back: int | None = None,
    need_images: bool = True,
    lone_chains: bool = False,
    lost: set[str] | None = None,
) -> list[Record]:
    """Read a manifest, a benchmark file or a folder; docs/data.md lists the formats.

    `images` is the photos' folder or a parent of it. `split` is a name, or several joined by commas. Without one, a
    `use` (train, validation or test) takes its own rows. `also` joins more files, photo by photo. `held_back` is
    the number of test rows in ShareGPT4V or CC-Neg. Without `need_images`, a missing photo keeps a best-guess path.
    With `lone_chains`, a row may hold a chain and no photo. The set `lost` is given the missing photos' paths.
    """
    only_test, files = split_names(split) == {"test"} and not also, []
    for file in (as_file(path), *map(as_file, also)):
        name, rows, finder = read_rows(file, images, held_back, only_test)
        if name == MULTIPLE_CHOICE:
            raise file_error(
                file, 0, "expected images with captions, but these are multiple-choice questions (task mcq)."
            )
        if lone_chains and lacks_its_photos(name, rows, images, finder):
            say(f"{file}: none of its photos is beside it, so its chains are read alone. `images` names their folder.")
            rows = [replace(row, image="") for row in rows]
        if not lone_chains and (alone := next((row for row in rows if not row.image), None)):
            raise file_error(
                file, alone.row, "the row names no image. Chains without photos can only train `hierarchy`."
            )
        files.append((finder, merge_rows(file, rows)))
    records = []
    for finder, chosen in _chosen(files, split, use):
        if need_images:
            finder.require(chosen)
        if lost is not None:
            lost.update(finder.missing)
        records += chosen
    return merge_rows(files[0][0].file, records) if also else records


def _chosen(files: list[File], split: str | None, use: str | None) -> list[File]:
    """Each file's rows for a split or a use. A split that one file gives a photo or a group holds in all of them."""
    path = files[0][0].file
    divided = [record for _, records in files if any(x.split for x in records) for record in records]
    if len(files) == 1 or not divided:
        return [(finder, select_split(path, records, split, use)) for finder, records in files]
    divided = merge_rows(path, map(copy, divided))
    wanted = {record.split for record in select_split(path, divided, split, use)}
    splits = {record.image: record.split for record in divided if record.image}
    grouped = [replace(x, split=splits.get(x.image)) for _, records in files for x in records if x.known_group]
    require_groups_apart(path, grouped)
    photos = {photo for photo, found in splits.items() if found not in wanted}
    groups = {record.known_group for record in grouped if record.image in photos}

    def is_wanted(record: Record) -> bool:
        return record.split in (None, *wanted) and record.image not in photos and record.known_group not in groups

    return [(finder, list(filter(is_wanted, records))) for finder, records in files]


def read_source(source: DataSource, use: str, **options: Any) -> list[Record]:
    """The records of a source in the parameters, for a `use`. `options` are `read_records`'."""
    require(source)
    options |= {"also": source.also or (), **choice_of(source, use)}
    records = read_records(source.path, source.images, **options)
    require_count(source, len(records))
    if spelt := protocol_of(source).class_name:
        for record in records:
            record.label = record.label and spelt(record.label)
    return records[: source.limit]


def choice_of(source: DataSource, use: str) -> dict[str, Any]:
    """Which of a source's rows count. A published test set is taken as its protocol has it."""
    return {
        "split": source.split or protocol_of(source).split,
        "use": use if use == "train" or not source.protocol else None,
        "held_back": source.held_back,
    }


def protocol_of(source: DataSource) -> Protocol:
    if source.protocol is not None and source.protocol not in PROTOCOLS:
        raise unknown("protocol", source.protocol, PROTOCOLS)
    return PROTOCOLS.get(source.protocol or "", Protocol(None, None, None, ""))


def missing(source: DataSource) -> list[str]:
    """A line for each file or folder that is not there, with where to get it."""
    origin = protocol_of(source).publisher
    paths = [*source.paths().values(), *(source.also or ())]
    return [
        f"{path} is missing" + (f": get it from {origin}" if origin else "")
        for path in paths
        if not Path(path).exists()
    ]


def require(source: DataSource) -> None:
    if absent := missing(source):
        raise HyplibError(f"{absent[0]}. Correct the path; in a parameter file it starts at data.root.")


def require_count(source: DataSource, found: int) -> None:
    if (expected := source.count or protocol_of(source).count) not in (None, found):
        raise HyplibError(
            f"{source.path} gives {found:,} rows, but {source.protocol or 'its count'} expects {expected:,}. "
            f"Complete the data, or set count to {found} to use it as it is."
        )


def lacks_its_photos(name: str, rows: list[Record], images: str | Path | None, finder: ImageFinder) -> bool:
    """Whether this is a HierarCaps file as it is published, without photos. Its chains then train alone."""
    return name == HIERARCAPS and not images and all(row.image in finder.missing for row in rows)


def is_lines(path: Path) -> bool:
    return path.suffix.lower() not in (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".gz") and not path.is_dir()


def read_texts(path: str | Path) -> list[str]:
    """The chains' texts, captions and labels of a manifest, whose photos need not be there; or a text file's lines."""
    path = Path(path).expanduser()
    if is_lines(path):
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
    if path.is_dir() and (tables := metadata_in(path)):
        return _imagefolder(path, tables, images)
    finder = ImageFinder(path, images, Path.cwd() if path.parent == tables_folder() else None)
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
        raise file_error(path, 0, f"the folder holds no images. {passed_over(path) or 'Give a folder of photos.'}")
    with _without_collection():
        rows = list(source)
    if not rows:
        raise file_error(path, 0, "the file has no rows.")
    found = finder.find_all([record.image for record in rows], splits=[record.split for record in rows])
    for record, image in zip(rows, found, strict=True):
        record.image = image
    if any(row.chains for row in rows):
        split_paths(path, rows)
    return name, rows, finder


def _imagefolder(folder: Path, tables: list[Path], images: str | Path | None) -> tuple[str, list[Record], ImageFinder]:
    """Hugging Face's layout: a table beside the photos, or one in the folder of each split."""
    rows, finder = [], ImageFinder(folder, images)
    for table in tables:
        _, found, own_finder = read_rows(table, images)
        finder.missing |= own_finder.missing
        for row in found:
            place = os.path.relpath(Path(row.image).parent, folder).lower().split(os.sep)  # noqa: PTH206
            row.split = row.split or next((name for name in place[:2] if name in {*SIDES, *UNCLEAR}), None)
        rows += found
    return "imagefolder", rows, finder


def passed_over(path: str | Path) -> str:
    """What was not read of a manifest or a folder, and how to have it read, for data that lacks what is needed."""
    path = Path(path)
    if not path.is_dir():
        return unread_columns(path)
    if tables := metadata_in(path):
        return unread_columns(tables[0])
    others = [Path(file) for file in survey(path)[1] if not is_stray(Path(file).name)]
    tables = [file for file in others if file.name.lower().endswith((".csv", ".tsv", ".json", ".jsonl"))]
    fix = "Unpack any archive. A caption is a .txt file of words that is named like its photo."
    if tables:
        fix = f"If {tables[0].name} lists the photos, give that file in place of the folder."
    names = dict.fromkeys(file.name for file in tables + others)
    return f"These files were passed over: {quoted_names(names)}. {fix}" if names else ""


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
                    raise file_error(path, number, f"{cause} Keep one.")
                setattr(record, field, value)
    return list(records.values())
