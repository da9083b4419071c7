"""Photo libraries and exported tables as people have them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import mix_in_oddities
from PIL import Image
from test_data_manifests import touch
from tiny import tiny_siglip

import hyplib
from hyplib.data.readers import read_records
from hyplib.data.records import Record, placeholders
from hyplib.data.splits import split_records
from hyplib.errors import HyplibError
from hyplib.evaluation.ranking import Products, first_hit_ranks
from hyplib.runs.check import check, describe
from hyplib.training.recipes import RECIPES


def manifest(folder, rows, name="m.jsonl"):
    """Each row gets a photo of its own."""
    for i in range(len(rows)):
        Image.new("RGB", (16, 16), (i * 37 % 256, i, 90)).save(folder / f"{i}.png")
    (folder / name).write_text("".join(json.dumps({"image": f"{i}.png"} | row) + "\n" for i, row in enumerate(rows)))
    return folder / name


def found(folder, *written):
    (folder / "m.csv").write_text("\n".join(["image", *written]))
    lost = {problem["file"] for problem in check(folder / "m.csv")["missing"]}
    records = read_records(folder / "m.csv", need_images=False)
    return [None if record.image in lost else Path(record.image).relative_to(folder).as_posix() for record in records]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["2023/a.jpg", "2024/a.jpg"], [None, None]),
        (["2023/a.jpg", "a.jpg"], [None, "a.jpg"]),
        (["x/cats/b.jpg", "y/cats/b.jpg"], [None, None]),
        (["/home/author/a.jpg", "/home/author/cats/b.jpg", "/home/author/a.jpg"], ["a.jpg", "cats/b.jpg"]),
        (["C:\\Me\\cats\\b.jpg", "c:/me//cats/./B.JPG"], ["cats/b.jpg"]),
        (["{}/a.jpg", "./a.jpg", "cats/../a.jpg"], ["a.jpg"]),
    ],
)
def test_two_paths_are_not_taken_for_one_photo(tmp_path, written, expected):
    touch(tmp_path, "a.jpg", "cats/b.jpg")
    assert found(tmp_path, *(path.format(tmp_path) for path in written)) == expected
    if None in expected:
        with pytest.raises(HyplibError, match=f"row 2: the image {written[0]} is not in"):
            read_records(tmp_path / "m.csv")


def test_a_looping_link_hides_no_other_photo(tmp_path):
    touch(tmp_path, *(names := [f"{i}.jpg" for i in range(20)]))
    (tmp_path / "loop.jpg").symlink_to("loop.jpg")
    assert found(tmp_path, *names) == names


CAPTIONS = ['"Sunrise over the bay', "a plain one", 'a ruler of 12"', '"Hi", she said', 'the last "one']


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("suffix", [".jpg", ""])
def test_a_table_without_quoting_keeps_every_row(tmp_path, delimiter, order, suffix):
    rows = [("image", "caption"), *((f"{i}{suffix}", caption) for i, caption in enumerate(CAPTIONS))]
    (tmp_path / "m.tsv").write_text("".join(delimiter.join(row[::order]) + "\n" for row in rows))
    records = read_records(tmp_path / "m.tsv", need_images=False)
    assert [(r.row, r.captions) for r in records] == [(row, (caption,)) for row, caption in enumerate(CAPTIONS, 2)]


@pytest.mark.parametrize("delimiter", ",;")
def test_a_quote_that_would_swallow_rows_names_its_line(tmp_path, delimiter):
    lines = ["image,caption", "x.jpg,fine", *(f"../{i}.jpg,{caption}" for i, caption in enumerate(CAPTIONS[:3]))]
    (tmp_path / "m.csv").write_text("\n".join(lines).replace(",", delimiter))
    with pytest.raises(HyplibError, match="row 3: a quote"):
        read_records(tmp_path / "m.csv", need_images=False)


@pytest.mark.parametrize(
    ("train", "test"),
    [("Training", "Testing"), ("TRAIN", "test"), ("seg_train", "seg_test"), ("train2017", "Test Set")],
)
@pytest.mark.parametrize("beside", [[], ["preview.jpg", "unlabelled/9.jpg"]])
def test_split_folders_have_the_spellings_of_the_column(tmp_path, train, test, beside):
    files = [f"{train}/cat/1.jpg", f"{train}/dog/2.jpg", f"{test}/cat/3.jpg"]
    touch(tmp_path, *files, *beside)
    (tmp_path / "m.csv").write_text(
        "image,label,split\n" + "".join("{0},{2},{1}\n".format(x, *x.split("/")) for x in files)
    )
    for path in (tmp_path, tmp_path / "m.csv"):
        for name, labels in {
            "train": ["cat", "dog"],
            "Training": ["cat", "dog"],
            "test": ["cat"],
            test: ["cat"],
        }.items():
            assert [record.label for record in read_records(path, split=name)] == labels
        assert not any("3.jpg" in record.image for record in read_records(path, use="train"))
    assert [len(side) for side in split_records(read_records(tmp_path / "m.csv"))] == [2, 1]


@pytest.mark.parametrize(
    "classes", [("bus", "train"), ("train_station", "train_track"), ("a", "b", "test_tube", "train")]
)
def test_a_class_may_be_named_like_a_split(tmp_path, classes):
    touch(tmp_path, *(f"{name}/1.jpg" for name in classes))
    assert [(record.label, record.split) for record in read_records(tmp_path)] == [(name, None) for name in classes]


def test_a_class_is_one_in_any_letter_case(backbone, tmp_path):
    path = manifest(tmp_path, [{"label": label} for label in ("Cat", "cat", "CAT", "dog")])
    assert hyplib.evaluate(backbone, "classification", path).protocol["classes"] == 2


def test_a_split_that_is_there_gains_no_other(tmp_path):
    path = manifest(tmp_path, [{"split": name} for name in ("train", "restval", "val", "dev", "test", "qual_test")])
    for name in ("train", "restval", "val", "dev", "test", "qual_test"):
        assert [record.split for record in read_records(path, split=name)] == [name]


@pytest.mark.parametrize("second", ["p0.png", "sub/p0.jpg"])
def test_two_photos_of_one_stem(tmp_path, second):
    touch(tmp_path, "image/p0.jpg", f"image/{second}", "caption/p0.txt")
    with pytest.raises(HyplibError, match=f"p0.jpg and .*{second} would both get"):
        read_records(tmp_path)
    touch(tmp_path, f"caption/{Path(second).name}.txt")
    if second == "p0.png":
        assert len(read_records(tmp_path)) == 2


def test_search_accounts_for_every_file(command, backbone, tmp_path):
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8))
    good, bad, _ = mix_in_oddities(library := tmp_path / "library", photo)
    arguments = "search", backbone, library, "a cut emoji \ud83d", "--top", 100
    answer = json.loads(command(*arguments, "--json", "--page", "page.html")[1])
    found = {one["image"] for one in answer["results"]}.union(*answer["copies"].values())
    assert (found, set(answer["skipped"])) == (good, bad)
    assert answer["searched"] == len(good) == command(*arguments)[1].count(str(library))
    assert "--skip-unreadable" in command("embed", backbone, library, "vectors")[0]
    assert command("embed", backbone, library, "vectors", "--skip-unreadable")[1].startswith(f"{len(good)} vectors")
    (library / "2023/a.txt").unlink()
    assert {one["file"] for one in check(library)["unreadable"]} == bad - {str(library / "2019")}


def test_a_placeholder_caption_is_named(backbone, tmp_path, capsys):
    path = manifest(tmp_path, [{"caption": ["N/A", f"photo {i}", "n/a ", f"view {i}"][i % 4]} for i in range(16)])
    report = check(path)
    assert report["common_captions"] == [{"caption": "N/A", "row": 1, "images": 8}]
    assert "8 photos share 'N/A'" in describe(report)
    assert hyplib.evaluate(backbone, "retrieval", path).protocol["common_captions"] == {"N/A": 8}
    assert "'N/A' (8 photos)" in capsys.readouterr().err


def test_views_of_one_product_may_share_a_title():
    assert not placeholders([Record(str(i), (f"shoe {i // 8}",), group=str(i // 8)) for i in range(16)])
    assert not placeholders([Record(str(i), (f"shoe {i // 4}",)) for i in range(100)])


def test_ranks_by_kind_equal_ranks_by_pair():
    torch.manual_seed(0)
    scores = Products(torch.randint(-3, 4, (1100, 6)).float(), torch.randint(-3, 4, (1300, 6)).float())
    kinds, table = (torch.randint(40, (1100,)), torch.randint(300, (1300,))), torch.rand(40, 300) < 0.02
    by_pair = first_hit_ranks(scores, *table[kinds[0]][:, kinds[1]].nonzero().T)
    assert all(map(torch.equal, first_hit_ranks(scores, *table.nonzero().T, kinds), by_pair))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory as Linux counts it")
def test_one_caption_in_every_row_takes_little_memory():
    code = """if True:
        from test_evaluation import Lookup, Record, metrics
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        before = peak()
        records = [Record(f"i{i}", ("a mug",), group="mug") for i in range(5000)]
        assert metrics(Lookup(), "retrieval", records)["r1"] == 100
        assert peak() - before < 300_000  # kB; the pairs alone would be 400 MB
    """
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)


def test_half_a_character_is_read(backbone, tmp_path):
    rows = [{"caption": f"a dog {i} \ud83d", "label": f"\udc36 cat {i}", "objects": ["cat\ud83d"]} for i in range(4)]
    path = manifest(tmp_path, rows)
    assert read_records(path)[0].captions == ("a dog 0 \ufffd",)
    for task in ("retrieval", "classification", "negation-pairs"):
        assert hyplib.evaluate(backbone, task, path).metrics
    (tmp_path / "siglip").mkdir()
    for model in map(hyplib.load, (backbone, tiny_siglip(tmp_path / "siglip"))):
        assert torch.equal(model.encode_text("a \ud83d"), model.encode_text("a \ufffd"))


def test_a_text_without_spaces_reaches_the_tokenizer_in_short_words(backbone, monkeypatch):
    from open_clip import tokenize

    model, words = hyplib.load(backbone), []
    tokenizer, text = model.backbone.tokenizer, "".join(np.random.default_rng(0).choice(list("etaoin"), 100_000))
    ids = tokenizer([text[:64]])[0]
    assert ids == tokenize(text[:64])[0, : len(ids)].tolist()
    monkeypatch.setattr("hyplib.models.inputs._word_ids", tokenizer.inner.encode)  # without its memory of words
    monkeypatch.setattr(tokenizer.inner, "bpe", lambda word: words.append(word) or "a")
    tokenizer([text])
    assert "".join(words) == text and max(map(len, words)) == 64


def test_strict_fails_on_what_check_reports(command, tmp_path):
    path = manifest(tmp_path, [{"caption": f"photo {i}"} for i in range(4)])
    assert command("check", path, "--strict")[0] == 0
    (tmp_path / "1.png").unlink()
    status, output = command("check", path, "--strict", "--json")
    assert "missing images: 1" in status and json.loads(output)["records"] == 4
    assert command("check", path)[0] == 0


DOG, CAT = ({"caption": f"a {x} on a mat", "objects": [x], "long_caption": f"A {x}. It sits."} for x in ("dog", "cat"))
OFFERS = {
    "one usable row": ([DOG | {"chain": "pet > dog"}, {}], []),
    "one group": ([DOG | {"group": "a"}, CAT | {"group": "a"}], []),
    "one caption": ([DOG, DOG], []),
    "one training row": ([DOG | {"split": "train"}, CAT | {"split": "test"}], []),
    "only test rows": ([DOG | {"split": "test"}, CAT | {"split": "test"}], []),
    "one thing": (
        [DOG | {"caption": f"a dog in {x}"} for x in ("rain", "snow")],
        ["contrastive", "hanclip", "hyfl", "meru"],
    ),
    "labels alone": ([{"objects": ["dog"]}, {"objects": ["cat"]}], ["absence"]),
    "one rare object": (
        [CAT, *(DOG | {"caption": f"dog {i}"} for i in range(60))],
        ["absence", "contrastive", "hanclip", "hyfl", "meru"],
    ),
    "a lone chain": ([DOG | {"chain": "pet > dog"}, CAT, {"image": None, "chain": "pet > cat"}], ["hierarchy"]),
}


@pytest.mark.parametrize("name", OFFERS)
def test_check_offers_exactly_what_trains(backbone, tmp_path, name):
    rows, expected = OFFERS[name]
    path, trained = manifest(tmp_path, rows), []
    for recipe in sorted(RECIPES):
        try:
            hyplib.train(recipe, path, backbone=backbone, out=tmp_path / recipe, steps=1, layers=1, batch_size=64)
            trained.append(recipe)
        except HyplibError:
            pass
    assert sorted(check(path)["recipes"]) == trained == expected
