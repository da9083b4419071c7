"""Splits that do not leak, and the report of `hyplib check`."""

import json
import shutil
from dataclasses import replace

import pytest
from PIL import Image

from hyplib.data.readers import read_records
from hyplib.data.records import Record, match_ids
from hyplib.data.splits import shared_images, split_records, write_manifest
from hyplib.errors import HyplibError
from hyplib.runs.check import check, describe


@pytest.fixture
def records(tmp_path):
    """Twenty bitmaps of one size, so that only their bytes tell them apart."""
    for number in range(20):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(tmp_path / f"{number}.bmp")
    return [Record(str(tmp_path / f"{number}.bmp"), (f"photo {number}",)) for number in range(20)]


def test_match_ids():
    assert match_ids([Record("x", group=group) for group in ("1", None, "1", None, "b")]) == [0, 1, 0, 2, 3]


def test_ties_hold_transitively(records):
    records[0].group = records[1].group = "shoe"
    records[2].captions = ("PHOTO  1",)
    shutil.copy(records[2].image, records[3].image)
    sides = set()
    for seed in range(20):
        train, test = split_records(records, 0.4, seed)
        assert (train, test) == split_records(records, 0.4, seed)
        assert len(train) + len(test) == 20 and 8 <= len(test) <= 10
        sides.add(sum(record in test for record in records[:4]))
    assert sides == {0, 4}


def test_what_cannot_be_split_is_refused(records):
    assert [len(side) for side in split_records(records[:2], 0.01)] == [1, 1]
    with pytest.raises(HyplibError, match="tie them all"):
        split_records([replace(record, group="one") for record in records])
    with pytest.raises(HyplibError, match="between 0 and 1"):
        split_records(records, 20)


def test_a_given_split_is_honoured():
    train, val, test, other = (Record("x", split=name) for name in ("train", "val", "test", "tset"))
    assert split_records([val, train]) == ([train], [val])
    with pytest.warns(UserWarning, match="1 validation"):
        assert split_records([test, val, train]) == ([train], [test])
    with pytest.raises(HyplibError, match="'tset'"):
        split_records([train, other])


def test_shared_images_by_path_and_by_bytes(records):
    shutil.copy(records[0].image, records[15].image)
    assert shared_images(records[:10], [*records[9:], Record("gone.jpg")]) == [records[9].image, records[15].image]


def test_a_written_manifest_reads_back(records, tmp_path):
    full = Record(records[0].image, ("['x']", "é"), ("long",), ("no",), ("a, b",), ("cat",), "007", "test", "g", row=1)
    write_manifest([full], tmp_path / "out/m.jsonl")
    assert json.loads((tmp_path / "out/m.jsonl").read_text("utf-8"))["image"] == "../0.bmp"
    assert read_records(tmp_path / "out/m.jsonl") == [full]


def test_check_reports_each_problem(records, tmp_path):
    shutil.copy(tmp_path / "0.bmp", tmp_path / "1.bmp")
    (tmp_path / "2.bmp").write_bytes((tmp_path / "2.bmp").read_bytes()[:-50])
    (tmp_path / "m.csv").write_text("image,caption,label\n0.bmp,a b c,x\n1.bmp,d,x\n2.bmp,,y\nlost.bmp,e,\n0.bmp,f,\n")
    report = check(tmp_path / "m.csv", token_lengths=lambda texts: [len(text) for text in texts], context=4)
    assert json.loads(json.dumps(report)) == report
    assert (report["records"], report["captions"], report["without_caption"]) == (4, 4, 1)
    assert report["labels"] == {"x": 2, "y": 1}
    assert report["lengths"]["captions"]["over_context"] == 1
    rows = {kind: [problem["row"] for problem in report[kind]] for kind in ("repeated", "unreadable", "missing")}
    assert rows == {"repeated": [3], "unreadable": [4], "missing": [5]}
    assert report["recipes"] == ["contrastive", "meru", "hanclip"]  # no caption names a thing that could be absent
    assert "row 5: the image lost.bmp" in describe(report) and "hyfl needs a long_caption" in describe(report)


def test_check_counts_questions(records, tmp_path):
    (tmp_path / "q.csv").write_text("image_path,correct_answer,caption_0,caption_1\n0.bmp,0,a,b\n0.bmp,1,c,d\n")
    report = check(tmp_path / "q.csv")
    assert (report["records"], report["images"], report["recipes"]) == (2, 1, [])
