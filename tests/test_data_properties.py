"""Random manifests read back whole, and random trees of photos never lose one to another."""

import csv
import gzip
import io
import json
import random
from pathlib import Path

import pandas as pd
import pytest
from test_data_manifests import touch

from hyplib.data.readers import read_records, read_rows
from hyplib.data.splits import write_manifest

PIECES = [
    *"\"',;|\t\n\\=[]{}#",
    '""',
    " ",
    " ",
    "a dog",
    "NA",
    "007",
    "1e5",
    "café",
    "犬",
    "🐕",
    "image",
    "\u2028",
    "\x85",
]
COLUMNS = {"caption": "captions", "long_caption": "long_captions", "negative_caption": "negative_captions"}
FORMATS = (
    "csv",
    "excel",
    "semicolons",
    "tsv",
    "bars",
    "unquoted",
    "csv.gz",
    "tsv.gz",
    "jsonl",
    "json",
    "parquet",
    "ours",
)


def random_rows(rng, without=""):
    def words():
        text = "".join(rng.choices([piece for piece in PIECES if piece not in without], k=rng.randint(0, 6)))
        # A cell that is wholly in brackets is a list, and one that is wholly in quotes is quoted.
        return (text + "x" if text.lstrip()[:1] in ("[", '"') else text).strip()

    columns = ["image", *rng.sample([*COLUMNS, "label", "group"], rng.randint(1, 5))]
    rng.shuffle(columns)
    photo = rng.choice(["{}.jpg", "my photos/é {}.PNG"])
    return [{c: photo.format(i) if c == "image" else words() for c in columns} for i in range(rng.randint(1, 12))]


def saved(rows, path, form):
    delimiter = {"semicolons": ";", "tsv": "\t", "tsv.gz": "\t", "bars": "|"}.get(form, ",")
    table = [list(rows[0]), *(list(row.values()) for row in rows)]
    if form == "parquet":
        pd.DataFrame(rows).to_parquet(path)
    elif form == "json":
        path.write_text(json.dumps(rows, indent=1))
    elif form in ("jsonl", "ours"):
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    elif form == "unquoted":
        path.write_text("".join("\t".join(cells) + "\n" for cells in table), "utf-8")
    else:
        quoting = csv.QUOTE_ALL if form == "excel" else csv.QUOTE_MINIMAL
        csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(table)
        data = text.getvalue().encode("utf-8-sig" if form == "excel" else "utf-8")
        path.write_bytes(gzip.compress(data) if form.endswith(".gz") else data)
    if form == "ours":
        write_manifest(read_records(path, need_images=False), path)
    return path


@pytest.mark.parametrize("form", FORMATS)
def test_a_random_manifest_reads_back_whole(tmp_path, form):
    for seed in range(100):
        rows = random_rows(random.Random(seed), without="\t\n" * (form == "unquoted"))
        records = read_records(saved(rows, tmp_path / f"m.{form}", form), need_images=False)
        for row, record in zip(rows, records, strict=True):
            read = {column: "".join(getattr(record, field)) for column, field in COLUMNS.items()}
            read |= {"label": record.label or "", "group": record.group or ""}
            read["image"] = Path(record.image).relative_to(tmp_path).as_posix()
            assert {column: read[column] for column in row} == row, seed


@pytest.mark.parametrize("prefix", ["", "./", "/home/author/data/", "D:\\Photos\\"])
def test_no_two_photos_are_taken_for_one(tmp_path, prefix):
    for seed in range(150):
        rng, root = random.Random(seed), tmp_path / str(seed)
        folders = ("/".join([*rng.choices(["2023", "2024", "cats"], k=rng.randint(0, 3)), ""]) for _ in range(10))
        photos = sorted({folder + rng.choice(["a.jpg", "a.png", "b.jpg"]) for folder in folders})
        kept = [photo for photo in photos if rng.random() < 0.6]
        touch(root, "m.csv", *kept)
        written = [prefix + (photo.replace("/", "\\") if "\\" in prefix else photo) for photo in photos]
        (root / "m.csv").write_text("\n".join(["image", *written]))
        _, rows, finder = read_rows(root / "m.csv", rng.choice([None, root]))
        assert len({row.image for row in rows}) == len(photos), seed
        for photo, row in zip(photos, rows, strict=True):
            if row.image not in finder.missing:
                assert photo in kept and row.image == str(root / photo), seed
            elif photo in kept:  # only a foreign path, and only if a lost photo's path leads to it too
                assert len(prefix) > 2 and "cannot be both" in finder.missing[row.image], seed
