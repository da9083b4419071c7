"""What the names of folders say of splits and classes, on disk and in a manifest's paths."""

import json
from pathlib import Path

import pandas as pd
import pytest
from photos import album, table
from test_data_manifests import touch

import hyplib
from hyplib import HyplibError
from hyplib.data.questions import read_questions
from hyplib.data.readers import read_records
from hyplib.data.splits import split_records

LABELS = {
    "SUN397": {"a/abbey": "abbey", "a/arena/hockey": "arena hockey", "a/arena/rodeo": "arena rodeo", "b/bar": "bar"},
    "Places365": {"train/a/alley": "alley", "train/b/bar": "bar", "val/a/alley": "alley"},
    "capitals": {"A/Apple": "Apple", "A/apricot": "apricot", "K/kiwi": "kiwi"},
    "strays among letters": {"a": None, "a/ant": "ant", "b/bee": "bee", "c/cat": "cat", "#/3d printer": "3d printer"},
    "letters as classes": {"a": "a", "b": "b", "b/blurred": "b"},
    "FiftyOne": {"_unlabeled": None, "cat": "cat", "dog": "dog"},
    "Roboflow": {"test/Unlabeled": None, "test/cat": "cat", "train/dog": "dog"},
    "by hand": {"Unsorted/2024": None, "cat/unknown": "cat", "dog": "dog"},
    "batches": {"batch_1/cat": "cat", "batch_2/cat": "cat", "batch_2/dog": "dog"},
    "dates below": {"cat/2023": "cat", "dog/2023": "dog"},
    "YOLO's COCO": {"images/train2017": None, "images/val2017": None},
    "a class named train": {"train/train": "train", "train/bus": "bus", "test/train": "train", "test/bus": "bus"},
    "unpacked twice": {"seg_train/seg_train/sea": "sea", "seg_test/seg_test/wood": "wood"},
}


@pytest.mark.parametrize("layout", LABELS)
def test_only_a_class_becomes_a_label(tmp_path, layout):
    touch(tmp_path, *(f"{folder}/1.jpg" for folder in LABELS[layout]))
    labels = {Path(x.image).parent.relative_to(tmp_path).as_posix(): x.label for x in read_records(tmp_path)}
    assert labels == LABELS[layout]


@pytest.mark.parametrize("options", [{}, {"partial": True}])
def test_such_folders_score_as_plain_ones_do(backbone, tmp_path, capsys, options):
    for number, name in enumerate(("cat", "cow", "dog")):
        for place in (f"plain/{name}", f"filed/{name[0]}/{name}"):
            album(tmp_path / place, 3, first=3 * number)
    album(tmp_path / "filed/_unlabeled", 2, first=9)
    plain, filed = (
        hyplib.evaluate(backbone, "classification", tmp_path / name, prompts=["a {}"], **options)
        for name in ("plain", "filed")
    )
    assert filed.metrics == plain.metrics and (filed.protocol["classes"], filed.protocol["gallery"]) == (3, 9)
    assert "2 of 11 images are filed as unlabelled" in capsys.readouterr().err
    assert len(hyplib.find(backbone, tmp_path / "filed", "a cat", top=20)) == 11


def test_two_levels_that_may_each_be_the_class_are_refused(backbone, tmp_path):
    for place in ("photo/cat", "photo/dog", "sketch/cat", "sketch/dog"):
        album(tmp_path / place, 1)
    with pytest.raises(HyplibError, match="in photo/cat and sketch/cat either level may name the class"):
        hyplib.evaluate(backbone, "classification", tmp_path)


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("train", "test"),
        ("images/train2017", "images/val2017"),
        ("cats/Training", "cats/Testing"),
        ("photos", "photos/test"),
        ("D:\\test\\shop\\train", "D:\\test\\shop\\test"),
    ],
)
def test_a_manifests_paths_hold_rows_out(tmp_path, train, held_out):
    written = [f"{train}/0.jpg", f"{train}/1.jpg", f"{held_out}/2.jpg"]
    touch(tmp_path, *(name.removeprefix("D:\\test\\shop\\").replace("\\", "/") for name in written))
    path = table(tmp_path / "m.csv", {"image": written, "caption": list("abc"), "negative_caption": "no"})
    for use, expected in {"train": [2, 3], "test": [4], "calibration": [4], None: [2, 3, 4]}.items():
        assert [record.row for record in read_records(path, use=use)] == expected
    assert [question.options[0] for question in read_questions(path, use="test")] == ["c"]
    assert [[record.row for record in side] for side in split_records(read_records(path))] == [[2, 3], [4]]


@pytest.mark.parametrize(
    "columns",
    [
        {"image": ["test/0.jpg", "test/1.jpg"]},
        {"image": ["dev/cats/0.jpg", "dev/dogs/1.jpg"]},
        {"image": ["train/0.jpg", "bus/1.jpg"]},
        {"image": ["valid/0.jpg", "invalid/1.jpg"], "label": ["valid", "invalid"]},
        {"image": ["train/0.jpg", "test/1.jpg"], "split": "train"},
    ],
)
def test_paths_that_hold_nothing_out(tmp_path, columns):
    touch(tmp_path, *columns["image"])
    assert len(read_records(table(tmp_path / "m.csv", columns), use="train")) == 2


def test_folders_that_a_manifest_does_not_name_do_not_split_it(tmp_path):
    touch(tmp_path, "train2017/0.jpg", "val2017/1.jpg")
    assert len(read_records(table(tmp_path / "m.csv", {"image": ["0.jpg", "1.jpg"]}), use="test")) == 2


def test_every_command_takes_its_own_folder(backbone, tmp_path):
    photos = album(tmp_path / "train", 6) + album(tmp_path / "val", 4, first=6) + album(tmp_path / "test", 3, first=10)
    rows = [{"image": photo.relative_to(tmp_path), "caption": f"thing {i}"} for i, photo in enumerate(photos)]
    path = table(tmp_path / "all.csv", rows)
    model = hyplib.train("contrastive", path, validation=path, backbone=backbone, out=tmp_path / "run", steps=1)
    assert model.history["rows"] == 6
    protocol = hyplib.evaluate(model, "retrieval", path).protocol
    assert (protocol["gallery"], protocol["shared_with_training"]) == (3, 0)
    assert set(hyplib.compare({"a": backbone, "b": model}, "retrieval", path).shared_with_training.dropna()) == {0}
    assert hyplib.check(path)["splits"] == {"train": 6, "val": 4, "test": 3}
    assert len(read_records(path, use="calibration")) == 4
    assert len(read_records(path, split="train,val")) == 10
    assert len(hyplib.find(model, path, "a thing", top=20)) == 13


@pytest.mark.parametrize("order", [1, -1])
def test_a_column_overrules_the_paths_of_a_joined_manifest(tmp_path, order):
    images = ["train/0.jpg", "train/1.jpg", "test/2.jpg"]
    touch(tmp_path, *images)
    first, second = [
        table(tmp_path / "a.csv", {"image": images, "split": ["training", "val", "test"]}),
        table(tmp_path / "b.csv", {"image": images, "caption": list("abc")}),
    ][::order]
    for use, caption in {"train": "a", "validation": "b", "test": "c"}.items():
        assert [record.captions for record in read_records(first, also=[second], use=use)] == [(caption,)]


def test_an_imagefolders_splits_have_any_spelling(tmp_path):
    for name in ("seg_train", "seg_test"):
        touch(tmp_path, f"{name}/1.jpg")
        (tmp_path / name / "metadata.jsonl").write_text(json.dumps({"file_name": "1.jpg", "text": name}))
    assert [record.captions for record in read_records(tmp_path, use="train")] == [("seg_train",)]


@pytest.mark.parametrize("pattern", ["{}.parquet", "default/{}/0000.parquet"])
def test_parquet_files_are_split_by_their_names_and_folders(tmp_path, pattern):
    for name in ("train", "test"):
        file = tmp_path / pattern.format(name)
        file.parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame({"image": [name.encode()], "caption": [name]}).to_parquet(file)
    assert [record.captions for record in read_records(tmp_path, use="train")] == [("train",)]
