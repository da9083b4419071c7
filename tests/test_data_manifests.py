"""Manifests as people have them: the clean result, or a message with the file, the row and the cause."""

import csv
import json
import unicodedata
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hyplib.data.parsers.rows import MAX_CAPTION_CHARACTERS, names, texts
from hyplib.data.questions import read_questions
from hyplib.data.readers import read_records
from hyplib.errors import HyplibError
from hyplib.runs.tables import to_csv

CSV = 'image,caption\na.jpg,"A dog, running"\nb.jpg,NA\nc.jpg,007\n'
ROWS = [{"image": f"{name}.jpg", "caption": c} for name, c in zip("abc", ["A dog, running", "NA", "007"], strict=True)]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def touch(folder, *files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.fixture
def write(tmp_path):
    touch(tmp_path, "a.jpg", "b.jpg", "c.jpg")

    def write(content, name="m.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


SEMICOLONS = "image;caption\na.jpg;A dog, running\nb.jpg;NA\nc.jpg;007\n"
FORMS = {
    "plain.csv": CSV,
    "EXCEL.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "sep.csv": "sep=;\n" + SEMICOLONS,
    "tabs.csv": SEMICOLONS.replace(";", "\t"),
    "empty-rows.csv": CSV.replace("\n", "\n,\n\n"),
    "title.csv": "Spring catalogue, 2024\nImage,\n\n" + CSV,
    "headers.csv": CSV.replace("image,caption", " Image , CAPTION"),
    "trailing.csv": CSV.replace("\n", ",\n").replace("caption,", "caption"),
    "open_clip.tsv": SEMICOLONS.replace("image;caption", "filepath;title").replace(";", "\t"),
    "plain.jsonl": JSONL,
    "WINDOWS.JSONL": "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n").replace("image", "Image"),
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "no-suffix": JSONL,
}


@pytest.mark.parametrize("name", FORMS)
def test_ordinary_forms_read_the_same(write, name):
    records = read_records(write(FORMS[name], name))
    assert [(Path(r.image).name, r.captions) for r in records] == [(r["image"], (r["caption"],)) for r in ROWS]


def test_parquet_keeps_lists_and_numbers(write, tmp_path):
    frame = pd.DataFrame({"image": ["a.jpg", "b.jpg"], "Long Caption": [["x", "y"], None], "label": [0, 7]})
    frame.to_parquet(tmp_path / "m.parquet")
    records = read_records(tmp_path / "m.parquet")
    assert [(record.long_captions, record.label) for record in records] == [(("x", "y"), "0"), ((), "7")]


MISTAKES = {
    "comma.csv": ("image,caption\na.jpg,ok\nb.jpg,a dog, running\n", "row 3: expected 2 cells, found 3"),
    "shifted.csv": ("image,caption,label\na.jpg,ok,\nb.jpg,a dog, running,\n", "row 3: expected 3 cells, found 4"),
    "short.csv": ('image,caption\na.jpg,"two\nlines"\nb.jpg\n', "row 4: expected 2 cells, found 1"),
    "quote.csv": ('image,caption\na.jpg,"a dog\nb.jpg,a cat\n', "row 2: a quote is not closed"),
    "twice.csv": ("image,caption,Caption\na.jpg,x,y\n", "row 1: the column 'caption' appears twice"),
    "labels.csv": ("image,label\na.jpg,dog\na.jpg,cat\n", "row 3: a.jpg has the label 'cat', but 'dog' in row 2"),
    "no-image.csv": ("image,caption\n,a dog\n", "row 2: the row names no image"),
    "gone.csv": ("image\na.jpg\nx.jpg\ny.jpg\n", "row 3: the image x.jpg is not in .* 2 of 3 images.*--images"),
    "long.csv": (f"image,caption\na.jpg,{'x' * (MAX_CAPTION_CHARACTERS + 1)}\n", "row 2: .*100,000"),
    "longer.csv": (f"image,caption\na.jpg,{'x' * 10**6}\n", "row 2: .*100,000"),
    "long.jsonl": (JSONL + json.dumps({"image": "a.jpg", "caption": ["x" * 10**6]}), "row 4: .*100,000"),
    "latin.csv": ("image,caption\na.jpg,café\n".encode("cp1252"), "row 2: .*CSV UTF-8"),
    "utf16.csv": (CSV.encode("utf-16"), "CSV UTF-8"),
    "book.xlsx": (b"PK\x03\x04", "workbook"),
    "other.csv": ("name,price\nx,1\n", "expected a manifest with an `image` column"),
    "other.json": ('{"name": "x"}', "expected a manifest with an `image` column"),
    "empty.csv": ("", "is empty"),
    "header.csv": ("image,caption\n", "no rows"),
    "broken.jsonl": (JSONL + '{"image": "a.jpg",}\n', "row 4: not valid JSON"),
    "keys.jsonl": (JSONL + '{"image": "a.jpg", "image": "b.jpg"}\n', "row 4: .*'image' appears twice"),
    "nested.jsonl": ('{"image": "a.jpg", "caption": {"en": "x"}}\n', "row 1: expected a text"),
    "scalar.jsonl": (JSONL + "[1]\n", "row 4: expected an object"),
    "cut.json": ('[{"image": "a.jpg", "conversations": [{}, {"value": "x"}]}, {"ima', "not valid JSON"),
    "coco.json": ('{"images": [{"id": 1}], "annotations": [{"caption": "x"}]}', "COCO.*'image_id' is missing"),
    "tokens.txt": ("a.jpg#0\ta dog\nb.jpg a cat\n", "row 2: expected NAME.jpg#N"),
    "weights.pt": (b"not torch", "expected CC-Neg"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes_name_the_file_and_the_cause(write, name):
    content, message = MISTAKES[name]
    with pytest.raises(HyplibError, match=f"{name}.*{message}"):
        read_records(write(content, name))


@settings(max_examples=100, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(list(FORMS)), st.integers(0, 150), st.integers(0, 20), st.text('",;\n\r\t\0[]{}:\\/.a', max_size=4)
)
def test_a_damaged_file_raises_no_other_error(write, name, start, cut, inserted):
    with suppress(HyplibError):
        assert read_records(write(FORMS[name][:start] + inserted + FORMS[name][start + cut :], name))


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ('["a", "caf\\u00e9"]', ("a", "café")),
        ("""['a, b', "it's", '']""", ("a, b", "it's")),
        ("['a' 'b']", ("a", "b")),
        ("[]", ()),
        ("[sic] a dog", ("[sic] a dog",)),
        ("[1, 2]", ("[1, 2]",)),
        (float("nan"), ()),
    ],
)
def test_list_cells(cell, expected):
    assert texts(cell) == expected


def test_objects_may_be_typed_plainly():
    assert names("dog, dining table") == names("[dog; dining table]") == ("dog", "dining table")


def test_rows_of_one_image_merge_in_order(write):
    first, second = read_records(write('image,caption,group\nb.jpg,"x\r\ny",\na.jpg,z,\n./b.jpg,w,g\nb.jpg,w,\n'))
    assert (first.captions, first.group, first.row) == (("x\ny", "w", "w"), "g", 2)
    assert (second.captions, second.row) == (("z",), 4)


def test_splits(write):
    path = write("image,split\na.jpg,Train\nb.jpg,TEST\nlost.jpg,val\n")
    assert [record.split for record in read_records(path, split="test, TRAIN")] == ["train", "test"]
    with pytest.raises(HyplibError, match="Did you mean 'test'"):
        read_records(path, split="tset")
    with pytest.raises(HyplibError, match="no splits"):
        read_records(write(CSV), split="test")
    with pytest.raises(HyplibError, match="row 3: the split is empty"):
        read_records(write("image,split\na.jpg,test\nb.jpg,\n"), split="test")


@pytest.mark.parametrize(
    ("written", "found"),
    [
        ("C:\\Users\\me\\cats\\1.jpg", "cats/1.jpg"),
        ("/home/author/data/1.jpg", "1.jpg"),
        ("CATS/1.JPG", "cats/1.jpg"),
        ("été/café.jpg", unicodedata.normalize("NFD", "été/café.jpg")),
        ("elsewhere/dogs/2.jpg", "deep/dogs/2.jpg"),
    ],
)
def test_paths_resolve_by_their_longest_tail(write, tmp_path, written, found):
    touch(tmp_path / "photos", "1.jpg", "cats/1.jpg", found)
    (record,) = read_records(write(f"image\n{written}\n"), tmp_path / "photos")
    assert record.image == str(tmp_path / "photos" / found)


def test_a_lost_photo_is_not_replaced_by_its_namesake(write, tmp_path):
    touch(tmp_path / "photos", "cats/1.jpg", "dogs/1.jpg", "dogs/a.jpg")
    path = write("image\ncats/a.jpg\n")
    with pytest.raises(HyplibError, match=r"cats/a\.jpg is not in"):
        read_records(path, tmp_path / "photos")
    assert read_records(path, tmp_path / "photos", need_images=False)[0].image == str(tmp_path / "photos/cats/a.jpg")
    with pytest.raises(HyplibError, match="several folders"):
        read_records(write("image\n1.jpg\n"), tmp_path / "photos")


def test_folders(write, tmp_path):
    write("\ufeffA dog.\r\n", "a.TXT")
    assert [(r.captions, r.label) for r in read_records(tmp_path)] == [(("A dog.",), None), ((), None), ((), None)]
    touch(tmp_path / "set", "train/cat/1.jpg", "train/dog/2.jpg", "test/cat/3.jpg")
    assert [record.label for record in read_records(tmp_path / "set", split="train")] == ["cat", "dog"]
    touch(tmp_path / "urban", "image/1.jpg", "image/2.jpg", "caption/1.txt")
    with pytest.raises(HyplibError, match="2 is in only one of"):
        read_records(tmp_path / "urban")


def test_questions_put_the_true_option_first(write):
    mcq = "image_path,correct_answer,caption_0,caption_1,caption_2,correct_answer_template\na.jpg,{},x,y,z,negative\n"
    (question,) = read_questions(write(mcq.format(1)))
    assert (question.options, question.kind) == (("y", "x", "z"), "negated")
    with pytest.raises(HyplibError, match="multiple-choice"):
        read_records(write(mcq.format(1)))
    with pytest.raises(HyplibError, match="row 2: correct_answer is '3'"):
        read_questions(write(mcq.format(3)))
    pairs = read_questions(write("image,caption,negative_caption\na.jpg,p,n\na.jpg,q,m\n"))
    assert [question.options for question in pairs] == [("p", "n"), ("q", "m")]
    with pytest.raises(HyplibError, match="row 2: there is no question"):
        read_questions(write(CSV))


def test_written_text_is_never_a_formula():
    frame = pd.DataFrame({"=name": ["=1+1", "@me", "café"], "score": [-0.5, 1.0, 2.0], "mixed": ["-x", -3, "+y"]})
    rows = list(csv.reader(to_csv(frame).encode().decode("utf-8-sig").splitlines()))
    assert rows == [
        ["'=name", "score", "mixed"],
        ["'=1+1", "-0.5", "'-x"],
        ["'@me", "1.0", "-3"],
        ["café", "2.0", "'+y"],
    ]
