"""Chains in manifests, and HierarCaps' files."""

import gzip
import json

import pytest
from PIL import Image

from hyplib import HyplibError
from hyplib.data.readers import read_records, read_texts
from hyplib.data.splits import write_manifest
from hyplib.runs.check import check

URL = "http://images.cocodataset.org/val2014/COCO_val2014_"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "photos").mkdir()
    for name in ("a.jpg", "b.jpg", "COCO_val2014_01.jpg", "02.jpg"):
        Image.new("RGB", (4, 4)).save(tmp_path / "photos" / name)

    def call(text, name="m.csv", **options):
        contents = text.encode()
        (tmp_path / name).write_bytes(gzip.compress(contents) if name.endswith(".gz") else contents)
        return read_records(tmp_path / name, **options)

    return call


@pytest.mark.parametrize("mark", [" => ", "=>", " > ", ">", " -> ", " → ", " › ", " » ", "/", " | ", "\\"])
def test_a_path_as_shops_write_it(read, mark):
    rows = f"Our shop\r\nImage;Chain\r\na.jpg;Home{mark}Kitchen{mark}Mugs{mark}\r\n\r\nb.jpg;Garden\r\n"
    assert [record.chains for record in read(rows)] == [(("Home", "Kitchen", "Mugs"),), (("Garden",),)]


def test_a_slash_is_part_of_a_name_where_the_file_has_arrows(read):
    records = read("image,chain\na.jpg,Audio/Video\nb.jpg,Audio/Video > Cables => 5 > 3 m\n")
    assert [record.chains for record in records] == [(("Audio/Video",),), (("Audio/Video > Cables", "5 > 3 m"),)]


@pytest.mark.parametrize("cell", [["a", "b c"], [["a", "b c"]], "a > b c", ["a > b c"], '["a", "b c"]', "['a', 'b c']"])
def test_a_chain_as_a_list(read, cell):
    assert read(json.dumps({"image": "a.jpg", "chain": cell}), "m.jsonl")[0].chains == (("a", "b c"),)


def test_a_photos_chains_are_gathered_and_written_back(read, tmp_path):
    records = read("image,chain\na.jpg,a > b\n,c > d\na.jpg,e > f > g\n,h > i\n", lone_chains=True)
    assert [record.chains for record in records] == [(("a", "b"), ("e", "f", "g")), (("c", "d"),), (("h", "i"),)]
    write_manifest(records, tmp_path / "again.jsonl")
    again = read_records(tmp_path / "again.jsonl", lone_chains=True)
    assert [(r.image, r.chains) for r in again] == [(r.image, r.chains) for r in records]
    report = check(tmp_path / "m.csv")
    assert (report["images"], report["chains"], report["missing"], report["recipes"]) == (1, 4, [], ["hierarchy"])
    with pytest.raises(HyplibError, match="row 3: the row names no image"):
        read_records(tmp_path / "m.csv")


def test_hierarcaps_test_file_with_either_years_names(read, tmp_path):
    rows = f'id,captions,image_url\n0,"a => b => c, d => E.\n",{URL}01.jpg\n1,f => g => h => I/J,{URL}02.jpg\n'
    assert [(r.image, r.captions, r.chains) for r in read(rows)] == [
        (str(tmp_path / "photos/COCO_val2014_01.jpg"), ("E.",), (("a", "b", "c, d", "E."),)),
        (str(tmp_path / "photos/02.jpg"), ("I/J",), (("f", "g", "h", "I/J"),)),
    ]
    with pytest.raises(HyplibError, match=r"COCO_val2014_03.jpg is not in .* 1 of 2"):
        read(rows.replace("02.jpg", "03.jpg"))


@pytest.mark.parametrize("name", ["train.csv", "train.csv.gz"])
def test_hierarcaps_training_file_has_no_photos(read, name):
    records = read(",positive,negative\n0,a => b,x => y\n1,c => d,x => z\n", name, lone_chains=True)
    assert [(record.image, record.chains) for record in records] == [("", (("a", "b"),)), ("", (("c", "d"),))]


def test_urls_of_photos_that_are_not_there_are_said(read, capsys, tmp_path):
    rows = f"positive,negative,image_url\na => b,x => y,{URL}08.jpg\nc => d,x => y,{URL}09.jpg\n"
    assert [record.image for record in read(rows, lone_chains=True)] == ["", ""]
    assert "its chains are read alone" in capsys.readouterr().err
    with pytest.raises(HyplibError, match="Missing: 2 of 2"):
        read(rows, lone_chains=True, images=tmp_path)


def test_bad_files_are_named(read, tmp_path):
    with pytest.raises(HyplibError, match="row 2: a chain has 101 levels"):
        read("image,chain\na.jpg," + ">".join("x" * 101))
    (tmp_path / "cut.csv.gz").write_bytes(gzip.compress(b"chain\na > b\n")[:-9])
    with pytest.raises(HyplibError, match="not a whole gzip file"):
        read_records(tmp_path / "cut.csv.gz")


def test_texts_from_lines_or_a_manifest(tmp_path):
    (tmp_path / "t.txt").write_bytes("\ufeffimage\r\n\r\n a dog, asleep \r\n".encode())
    (tmp_path / "t.csv").write_text("image,caption,chain,label\nlost.jpg,A dog.,animal > dog,pet\n")
    assert read_texts(tmp_path / "t.txt") == ["image", "a dog, asleep"]
    assert read_texts(tmp_path / "t.csv") == ["animal", "dog", "A dog.", "pet"]
