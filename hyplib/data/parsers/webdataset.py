"""Reads WebDataset shards in place: tar files in which KEY.jpg, KEY.txt and KEY.json are one sample."""

import json
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from hyplib.data.images import is_image, is_system_file
from hyplib.data.members import Member
from hyplib.data.parsers.folder_names import folder_splits
from hyplib.data.parsers.rows import texts
from hyplib.data.paths import absolute
from hyplib.data.records import Record
from hyplib.data.sides import is_split_name
from hyplib.errors import HyplibError, file_error

_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
MAX_SHARDS = 1_000_000
MAX_TEXT_BYTES = 2**20


def expanded(path: Path) -> list[Path]:
    """The files that a path names. A range in a shard's name, as in {00000..00331}.tar, stands for each number."""
    match = _RANGE.search(path.name)
    if not match or path.suffix.lower() != ".tar":
        return [path]
    numbers = range(int(match[1]), int(match[2]) + 1)
    if not 0 < len(numbers) <= MAX_SHARDS:
        raise file_error(path, 0, f"its range must rise, and hold at most {MAX_SHARDS:,} shards.")
    return [path.with_name(path.name.replace(match[0], str(number).zfill(len(match[1])))) for number in numbers]


def tar_shards(path: Path) -> dict[Path, str | None]:
    """The shards that a file, a range or a folder names. In a folder, train-0.tar and val/0.tar give their split."""
    if not path.is_dir():
        return dict.fromkeys(expanded(path) if path.suffix.lower() == ".tar" else [])
    parts = {file: file.relative_to(path).parts for file in sorted(path.rglob("*.[tT][aA][rR]")) if file.is_file()}
    parts = {file: names for file, names in parts.items() if not any(map(is_system_file, names))}
    folders = folder_splits({names[:-1] for names in parts.values()})
    splits: dict[Path, str | None] = {}
    for file, names in parts.items():
        stem = file.stem.lower().rstrip("-_.0123456789")
        splits[file] = stem if is_split_name(stem) else folders.get(names[:-1])
    return splits


def _samples(archive: tarfile.TarFile) -> Iterator[dict[str, tarfile.TarInfo]]:
    """Each sample's files by their extensions. A sample's key is its files' path up to the first dot of the name."""
    samples: dict[tuple[str, str], dict[str, tarfile.TarInfo]] = {}
    for entry in archive:
        folder, _, name = entry.name.rpartition("/")
        if entry.isreg() and not is_system_file(name):
            key, _, extension = name.partition(".")
            samples.setdefault((folder, key), {})[extension.lower()] = entry
    return iter(samples.values())


def _captions(archive: tarfile.TarFile, sample: dict[str, tarfile.TarInfo]) -> tuple[str, ...]:
    """The sample's KEY.txt, or else the `caption` in its KEY.json."""
    entry = sample.get("txt") or sample.get("json")
    if entry is None:
        return ()
    try:
        if entry.size > MAX_TEXT_BYTES:
            raise ValueError(f"it has more than {MAX_TEXT_BYTES:,} bytes")
        archive.fileobj.seek(entry.offset_data)  # type: ignore[attr-defined]
        content = archive.fileobj.read(entry.size).decode("utf-8-sig")
        return texts([content] if "txt" in sample else json.loads(content).get("caption"))
    except (ValueError, AttributeError, HyplibError) as error:
        raise file_error(Path(str(archive.name)), 0, f"{entry.name} is no UTF-8 caption: {error}.") from None


def read_shard(shard: Path, split: str | None = None) -> list[Record]:
    """A record for each sample that has an image. Only the archive's headers and captions are read."""
    records = []
    location = str(absolute(shard))
    try:
        with tarfile.open(shard, "r:") as archive:
            for row, sample in enumerate(_samples(archive), 1):
                images = [entry for extension, entry in sample.items() if is_image(f"image.{extension}")]
                if len(images) > 1:
                    cause = f"{images[0].name} and {images[1].name} are one sample, which can have only one image."
                    raise file_error(shard, 0, cause)
                if images:
                    name = images[0].name.rpartition("/")[2]
                    path = Member(location, images[0].offset_data, images[0].size).path(name)
                    records.append(Record(path, _captions(archive, sample), split=split, row=row))
    except (tarfile.TarError, OSError) as error:
        raise file_error(shard, 0, f"not a whole, uncompressed tar file: {error}. Write it again.") from None
    return records
