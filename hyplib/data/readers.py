"""Reads a data set in any supported format into records, one per image."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from hyplib.config import DataSource
from hyplib.data.images import is_system_file
from hyplib.data.parsers.chains import HIERARCAPS, split_chains
from hyplib.data.parsers.folder_names import FolderSplit, folder_splits, folders_below, split_by_paths, unclear_level
from hyplib.data.parsers.folders import files_in, metadata_in, read_folder
from hyplib.data.parsers.formats import MULTIPLE_CHOICE, SUGARCREPE, has_signature, open_file, unread_columns
from hyplib.data.parsers.memory import Table, as_file, tables_folder
from hyplib.data.parsers.parquet import shards_in
from hyplib.data.parsers.rows import open_text, texts
from hyplib.data.parsers.webdataset import expanded, read_shard, tar_shards
from hyplib.data.paths import ImageFinder, require_no_namesakes, scan_folder
from hyplib.data.protocols import PROTOCOLS, Protocol
from hyplib.data.records import Record, group_key
from hyplib.data.sides import is_split_name, require_groups_apart, select_split, side_of, split_names
from hyplib.errors import HyplibError, file_error, quoted_names, unknown
from hyplib.files import say
from hyplib.text.captions import normalised

FileRecords = tuple[ImageFinder, list[Record]]
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".jsonlines", ".ndjson", ".parquet")
# The fields of which an image has one value, each with the form in which two spellings are compared.
_SINGLE_FIELDS: dict[str, Callable[[str], str]] = {
    "label": normalised,
    "split": lambda split: side_of(split) or split,
    "group": group_key,
}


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

    `images` is the images' folder or a parent of it.
    `split` is a split's name, or several joined by commas.
    `use` is train, validation, test or calibration. If no `split` is named, it selects the rows that are marked for it.
    `also` lists more files, whose rows are merged in by image.
    `held_back` is the number of test rows in ShareGPT4V or CC-Neg.
    `need_images=False` gives a missing image a best-guess path instead of raising.
    `lone_chains` allows rows that hold a chain and no image.
    `lost` is a set to which the paths of missing images are added.
    """
    only_test = split_names(split) == {"test"} and not also
    paths = [as_file(table) for table in (path, *also)]
    files = []
    for file in paths:
        format_name, rows, finder = read_rows(file, images, held_back, only_test)
        if format_name == MULTIPLE_CHOICE:
            raise file_error(
                file, 0, "expected images with captions, but these are multiple-choice questions (task mcq)."
            )
        if lone_chains:
            if is_text_only_hierarcaps(format_name, rows, images, finder):
                say(
                    f"{file}: none of its photos is beside it, so its chains are read alone. "
                    "`images` names their folder."
                )
                rows = [replace(row, image="") for row in rows]
        elif imageless := next((row for row in rows if not row.image), None):
            raise file_error(
                file, imageless.row, "the row names no image. Chains without photos can only train `hierarchy`."
            )
        files.append((finder, merge_rows(file, rows)))
    require_no_namesakes(files)
    records = []
    for finder, selected in _select_in_files(paths[0], files, split, use):
        if need_images:
            finder.require(selected)
        if lost is not None:
            lost.update(finder.missing)
        records += selected
    return merge_rows(paths[0], records) if also else records


def _select_in_files(path: Path, files: list[FileRecords], split: str | None, use: str | None) -> list[FileRecords]:
    """Each file's records for a split or a use. A split that one file gives an image or a group applies in all files.

    `path` is the file that messages name.
    """
    from_split_files: list[Record] = []
    for _, records in files:
        if any(record.split for record in records):
            from_split_files += records
    if len(files) == 1 or not from_split_files:
        return [(finder, select_split(path, records, split, use)) for finder, records in files]

    merged = merge_rows(path, map(copy, from_split_files))
    wanted_splits = {record.split for record in select_split(path, merged, split, use)}
    split_by_image = {record.image: record.split for record in merged if record.image}
    grouped: list[Record] = []
    for _, records in files:
        grouped += [replace(record, split=split_by_image.get(record.image)) for record in records if record.known_group]
    require_groups_apart(path, grouped)
    excluded_images = {image for image, image_split in split_by_image.items() if image_split not in wanted_splits}
    excluded_groups = {record.known_group for record in grouped if record.image in excluded_images}

    def is_wanted(record: Record) -> bool:
        return (
            (record.split is None or split_by_image.get(record.image, record.split) in wanted_splits)
            and record.image not in excluded_images
            and record.known_group not in excluded_groups
        )

    return [(finder, list(filter(is_wanted, records))) for finder, records in files]


def read_source(source: DataSource, use: str, **options: Any) -> list[Record]:
    """Read a data source of the configuration for a `use`. `options` are passed to `read_records`."""
    require_paths(source)
    options |= {"also": source.also or (), **row_selection(source, use)}
    records = read_records(source.path, source.images, **options)
    require_count(source, len(records))
    if class_name := protocol_of(source).class_name:
        for record in records:
            if record.label:
                record.label = class_name(record.label)
    return records[: source.limit]


def row_selection(source: DataSource, use: str) -> dict[str, Any]:
    """The readers' arguments that select a source's rows. In evaluation, a protocol's rule replaces `use`."""
    return {
        "split": source.split or protocol_of(source).split,
        "use": use if use == "train" or not source.protocol else None,
        "held_back": source.held_back,
    }


def protocol_of(source: DataSource) -> Protocol:
    """The protocol that a source names, or an empty one if it names none."""
    if source.protocol is not None and source.protocol not in PROTOCOLS:
        raise unknown("protocol", source.protocol, PROTOCOLS)
    return PROTOCOLS.get(source.protocol or "", Protocol(None, None, None, ""))


def missing_path_messages(source: DataSource) -> list[str]:
    """A message for each file or folder of a source that does not exist, with where to get it."""
    publisher = protocol_of(source).publisher
    advice = f": get it from {publisher}" if publisher else ""
    paths = [file for path in (*source.paths().values(), *(source.also or ())) for file in expanded(Path(path))]
    return [f"{path} is missing{advice}" for path in paths if not path.exists()]


def require_paths(source: DataSource) -> None:
    """Raise if a file or folder of a source does not exist."""
    if messages := missing_path_messages(source):
        raise HyplibError(f"{messages[0]}. Correct the path; in a parameter file it starts at data.root.")


def require_count(source: DataSource, count: int) -> None:
    """Raise if a source or its protocol expects another number of rows."""
    expected = source.count or protocol_of(source).count
    if expected is not None and count != expected:
        raise HyplibError(
            f"{source.path} gives {count:,} rows, but {source.protocol or 'its count'} expects {expected:,}. "
            f"Complete the data, or set count to {count} to use it as it is."
        )


def is_text_only_hierarcaps(
    format_name: str, rows: list[Record], images: str | Path | None, finder: ImageFinder
) -> bool:
    """Whether this is a HierarCaps file as it is published, without images. Its chains then train as text only."""
    return format_name == HIERARCAPS and not images and all(row.image in finder.missing for row in rows)


def is_plain_text(path: Path) -> bool:
    """Whether a path is read as one text per line, rather than as a manifest or a folder."""
    if path.is_dir() or path.suffix.lower() in (*_TABLE_SUFFIXES, ".gz", ".tar"):
        return False
    return not (path.is_file() and has_signature(path))  # a pipe can be read only once


def read_texts(path: str | Path) -> list[str]:
    """The lines of a text file, or a manifest's chain levels, captions and labels. Its images need not exist."""
    path = Path(path).expanduser()
    if is_plain_text(path):
        with open_text(path) as file:
            return list(texts(file.readlines()))
    _, rows, _ = read_rows(path, None)
    all_texts: list[str] = []
    for row in rows:
        row_texts = chain(*row.chains, row.captions, row.long_captions, [row.label])
        all_texts += filter(None, row_texts)
    return all_texts


def read_rows(
    path: Path, images: str | Path | None, held_back: int | None = None, only_test: bool = False
) -> tuple[str, list[Record], ImageFinder]:
    """Read a file or folder into one record per row, with resolved image paths, without merging or selecting rows.

    Returns the format's name, the records, and the finder, which lists the missing images.
    """
    if missing := next((file for file in expanded(path) if not file.exists()), None):
        raise HyplibError(f"{missing} does not exist. Check the path.")
    if path.is_dir() and (tables := metadata_in(path)):
        return _read_imagefolder(path, tables, images)
    was_in_memory = path.parent == tables_folder()  # the paths of such rows start at the current folder
    finder = ImageFinder(path, images, Path.cwd() if was_in_memory else None)
    if path.suffix.lower() == ".tar" and not path.is_dir():
        return "WebDataset", _tar_rows(path), finder
    if not path.is_dir():
        format_name, lazy_rows = open_file(path, held_back, only_test)
    elif files := sugarcrepe_files(path):
        format_name = SUGARCREPE
        lazy_rows = chain.from_iterable(open_file(file)[1] for file in files)
    elif rows := read_folder(path):
        return "folder", rows, finder
    elif tar_shards(path):  # before Parquet, since img2dataset writes a table of addresses beside each shard
        return "WebDataset", _tar_rows(path), finder
    elif shards := shards_in(path):
        format_name = "Parquet files"
        lazy_rows = _shard_rows(shards)
    else:
        raise file_error(
            path, 0, f"the folder holds no images. {ignored_data_hint(path) or 'Give a folder of photos.'}"
        )
    with _gc_disabled():
        rows = list(lazy_rows)
    if not rows:
        raise file_error(path, 0, "the file has no rows.")
    resolved = finder.find_all([row.image for row in rows], splits=[row.split for row in rows])
    if not any(row.split for row in rows):
        split_by_paths(rows)
    for row, image in zip(rows, resolved, strict=True):
        row.image = image
    if any(row.chains for row in rows):
        split_chains(path, rows)
    return format_name, rows, finder


def _tar_rows(path: Path) -> list[Record]:
    shards = tar_shards(path)
    with _gc_disabled():
        rows = [row for shard, split in shards.items() for row in read_shard(shard, split)]
    if not any(row.captions for row in rows):
        cause = f"{next(iter(shards)).name} is no WebDataset shard, in which KEY.jpg has a caption in KEY.txt."
        raise file_error(path, 0, f"{cause} Unpack any other archive.")
    return rows


def _shard_rows(split_by_shard: dict[Path, str | None]) -> Iterator[Record]:
    """The rows of Parquet shards. A row without a split gets its shard's."""
    for shard, split in split_by_shard.items():
        _, rows = open_file(shard)
        for row in rows:
            yield replace(row, split=row.split or split)


def _read_imagefolder(
    folder: Path, tables: list[Path], images: str | Path | None
) -> tuple[str, list[Record], ImageFinder]:
    """Read Hugging Face's imagefolder layout: one table beside the images, or one in each split's folder."""
    finder = ImageFinder(folder, images)
    files = []
    rows = []
    for table in tables:
        _, table_rows, table_finder = read_rows(table, images)
        finder.missing |= table_finder.missing
        files.append((table_finder, table_rows))
        rows += table_rows
    require_no_namesakes(files)
    subfolders = folders_below(folder, (row.image for row in rows))
    splits = folder_splits(set(subfolders))
    for row, names in zip(rows, subfolders, strict=True):
        split = splits.get(names)
        if is_split_name(split) and (not row.split or isinstance(row.split, FolderSplit)):
            row.split = split
    return "imagefolder", rows, finder


def ignored_data_hint(path: str | Path) -> str:
    """A hint for an error about missing data: which columns or files were ignored, and how to have them read."""
    path = Path(path)
    if not path.is_dir():
        return "" if path.suffix.lower() == ".tar" else unread_columns(path)
    if tables := metadata_in(path):
        return unread_columns(tables[0])
    images, skipped, _ = scan_folder(path)
    ignored = [Path(file) for file in skipped if not is_system_file(Path(file).name)]
    tables = [file for file in ignored if file.name.lower().endswith(_TABLE_SUFFIXES)]
    fix = "Unpack any archive. A caption is a .txt file of words that is named like its photo."
    if tables:
        fix = f"If {tables[0].name} lists the photos, give that file in place of the folder."
    names = dict.fromkeys(file.name for file in tables + ignored)
    passed_over = f"These files were passed over: {quoted_names(names)}. {fix}" if names else None
    return " ".join(filter(None, [unclear_level(set(folders_below(path, images))), passed_over]))


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Pause the garbage collector. Records hold no cycles, yet it would walk the growing list again and again."""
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
    """Merge the later rows of each image into its first row, in place. Rows without an image stay separate."""
    records: dict[str | int, Record] = {}
    repeated: dict[str, list[Record]] = {}
    for row in rows:
        record = records.setdefault(row.image or len(records), row)
        if record is not row:
            repeated.setdefault(row.image, [record]).append(row)
    for image, image_rows in repeated.items():
        record = records[image]
        for field in ("captions", "long_captions", "negative_captions", "objects", "absent_objects", "chains"):
            values = [value for row in image_rows for value in getattr(row, field)]
            setattr(record, field, tuple(dict.fromkeys(values) if field.endswith("objects") else values))
        for field, key in _SINGLE_FIELDS.items():
            filled = [row for row in image_rows if getattr(row, field)]
            filled = [row for row in filled if not isinstance(getattr(row, field), FolderSplit)] or filled
            if not filled:
                continue
            first_value = getattr(filled[0], field)
            for row in filled:
                if (value := getattr(row, field)) != first_value and key(value) != key(first_value):
                    cause = f"{Path(image).name} has the {field} {value!r}, but {first_value!r} in row {filled[0].row}."
                    raise file_error(path, row.row, f"{cause} Keep one.")
            setattr(record, field, first_value)
    return list(records.values())
