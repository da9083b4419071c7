"""Nothing that a model trained on is scored, and nothing else flatters a score."""

import shutil

import pytest
from folders import score, steps_taken
from photos import album, table

import hyplib
from hyplib import HyplibError
from hyplib.data.readers import read_records
from hyplib.data.splits import split_records


@pytest.fixture
def rows(tmp_path):
    return [{"image": photo.name, "caption": f"thing {i}"} for i, photo in enumerate(album(tmp_path, 20))]


@pytest.fixture
def train(backbone, tmp_path):
    def train(data, **settings):
        return hyplib.train(
            "contrastive", data, **{"backbone": backbone, "out": tmp_path / "run", "steps": 1} | settings
        )

    return train


def marked(rows, **counts):
    splits = [name for name, count in counts.items() for _ in range(count)]
    return [row | {"split": split} for row, split in zip(rows, splits, strict=True)]


def test_each_use_takes_its_own_rows(rows, train, tmp_path):
    path = table(tmp_path / "all.csv", marked(rows, train=12, val=5, test=3))
    model = train(path, validation=path)
    assert model.history["rows"] == 12 and model.history["log"][-1]["validation_t2i_r1"] % 20 == pytest.approx(0)
    protocol = hyplib.evaluate(model, "retrieval", path).protocol
    assert (protocol["gallery"], protocol["shared_with_training"]) == (3, 0)
    assert hyplib.evaluate(model, "retrieval", path, split="val").protocol["gallery"] == 5
    table(path, marked(rows, train=12, val=8))
    assert hyplib.evaluate(model, "retrieval", path).protocol["gallery"] == 8
    with pytest.raises(HyplibError, match="no row is for validation"):
        train(table(path, marked(rows, train=12, test=8)), validation=path)


def test_questions_and_folders_have_splits_too(rows, backbone, tmp_path):
    path = table(tmp_path / "all.csv", marked([row | {"negative_caption": "no"} for row in rows], train=16, test=4))
    assert hyplib.evaluate(backbone, "hard-negatives", path).protocol["questions"] == 4
    for place in ("train/cat", "train/dog", "test/cat", "test/dog"):
        album(tmp_path / "set" / place, 3 if "test" in place else 5)
    assert hyplib.evaluate(backbone, "classification", tmp_path / "set").protocol["gallery"] == 6


def test_a_model_remembers_its_photos(rows, train, backbone, command, tmp_path):
    first = train(table(tmp_path / "train.csv", rows[:10]))
    child = train(table(tmp_path / "more.csv", rows[10:12]), backbone=tmp_path / "run/contrastive", out="child")
    command("export", "child/contrastive", "exported")
    for row in rows:
        shutil.copy(tmp_path / row["image"], tmp_path / f"copy{row['image']}")
    test = table(tmp_path / "test.csv", [row | {"image": f"copy{row['image']}"} for row in rows[7:]])
    for model, count in ((first, 3), (tmp_path / "run/contrastive", 3), (child, 5), ("exported", 5)):
        with pytest.raises(HyplibError, match=f"trained on {count} of its 13 photos"):
            hyplib.compare({"before": backbone, "after": model}, "retrieval", test)
    lines = hyplib.compare({"before": backbone, "after": first}, "retrieval", test, allow_trained=True)
    assert set(lines.query("model == 'after'").shared_with_training) == {3}
    allowed = command("compare", "retrieval", test, backbone, "run/contrastive", "--set", "allow_trained=true")
    assert "3 images ALSO IN TRAINING" in allowed[1]


def test_a_model_remembers_its_groups(rows, train, tmp_path):
    rows = [row | {"group": f"product {i // 2}"} for i, row in enumerate(rows)]
    model = train(table(tmp_path / "train.csv", rows[:9]))
    with pytest.raises(HyplibError, match="trained on 1 of its 11 photos"):
        hyplib.evaluate(model, "retrieval", table(tmp_path / "test.csv", rows[9:]))


def test_a_leak_is_refused_before_training(rows, train, make_run, tmp_path):
    run = make_run(benchmarks={"seen": {"task": "retrieval", "path": "train.jsonl"}})
    with steps_taken() as steps:
        with pytest.raises(HyplibError, match="trained on 16 of"):
            score(run, "contrastive", "seen")
        with pytest.raises(HyplibError, match="trained on 2 of"):
            train(table(tmp_path / "a.csv", rows[:10]), validation=table(tmp_path / "b.csv", rows[8:]))
    assert not steps


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("split", [None, "train"])
def test_a_split_holds_in_every_file_that_is_joined(rows, train, tmp_path, order, split):
    rows[17]["group"] = rows[19]["group"] = "one product"
    divided = table(tmp_path / "a.csv", marked(rows[:18], train=14, test=4))
    first, second = [divided, table(tmp_path / "b.csv", [row | {"caption": "also " + row["caption"]} for row in rows])][
        ::order
    ]
    assert train(first, also=[second], split=split).history["rows"] == 15  # and photo 18, which only b.csv names


def test_files_that_disagree_on_a_split_are_refused(rows, train, tmp_path):
    first, second = (table(tmp_path / f"{n}.csv", marked(rows, train=n, test=20 - n)) for n in (14, 16))
    with pytest.raises(HyplibError, match=r"14\.png has the split"):
        train(first, also=[second])


@pytest.mark.parametrize("others", ["train", ""])
def test_an_unknown_split_is_refused(rows, train, backbone, command, tmp_path, others):
    path = table(tmp_path / "all.csv", marked(rows, **{others: 16, "holdout": 4}))
    for use in (lambda: train(path), lambda: hyplib.evaluate(backbone, "retrieval", path)):
        with pytest.raises(HyplibError, match="row 18: the split 'holdout' is unknown"):
            use()
    assert "holdout" in command("check", path, "--strict")[0]


def test_a_folder_named_holdout_does_not_train(train, tmp_path):
    for number, name in enumerate(("train", "holdout")):
        for photo in album(tmp_path / "set" / name, 4, first=4 * number):
            photo.with_suffix(".txt").write_text(f"a {name} thing {photo.stem}")
    with pytest.raises(HyplibError, match="'holdout' is unknown"):
        train(tmp_path / "set")
    assert train(tmp_path / "set", split="train").history["rows"] == 4


def test_a_group_on_both_sides_is_refused(rows, train, backbone, command, tmp_path):
    rows[0]["group"] = rows[19]["group"] = "mug"
    path = table(tmp_path / "all.csv", marked(rows, train=16, test=4))
    assert "the group 'mug' is in test, and in train" in command("check", path, "--strict")[0]
    for use in (train, lambda x: hyplib.evaluate(backbone, "retrieval", x), lambda x: split_records(read_records(x))):
        with pytest.raises(HyplibError, match="the group 'mug'"):
            use(path)


@pytest.mark.parametrize(
    ("column", "filler", "count"),
    [
        ("caption", "N/A", 30),
        ("caption", "keine Angabe", 30),
        ("caption", "-", 40),
        ("caption", "No description.", 4),
        ("group", "n/a", 30),
    ],
)
def test_a_placeholder_makes_no_photos_match(backbone, tmp_path, column, filler, count):
    rows = [{"image": photo.name, "caption": f"thing {i}"} for i, photo in enumerate(album(tmp_path, 40))]
    rows[:count] = [row | {column: filler} for row in rows[:count]]
    model, path = hyplib.load(backbone), table(tmp_path / "m.csv", rows)
    scores = model.similarity(model.encode_image(album(tmp_path, 40)), model.encode_text([x["caption"] for x in rows]))
    ahead = (scores >= scores.diag() - 1e-6).sum(0) - 1
    metrics = hyplib.evaluate(model, "retrieval", path).metrics
    assert [metrics[f"t2i_r{k}"] for k in (1, 10)] == pytest.approx([2.5 * (ahead < k).sum().item() for k in (1, 10)])
    assert len(split_records(read_records(path), 0.5)[1]) == 20


def test_a_placeholder_teaches_nothing(rows, train, tmp_path):
    captions = ["N/A"] * 4 + ["keine Angabe"] * 8 + [f"thing {i}" for i in range(8)]
    path = table(tmp_path / "m.csv", [row | {"caption": text} for row, text in zip(rows, captions, strict=True)])
    model = train(
        path, losses={"distinct": lambda batch, _: batch["text"].new_tensor(len(batch["caption_id"].unique()))}
    )
    assert model.history["rows"] == model.history["log"][0]["distinct"] == 16


def test_captions_that_name_classes_still_match(rows, backbone, tmp_path):
    path = table(tmp_path / "m.csv", [row | {"caption": ["a cat", "a dog"][i % 2]} for i, row in enumerate(rows)])
    assert not hyplib.check(path)["common_captions"]
    assert hyplib.evaluate(backbone, "retrieval", path).metrics["t2i_r10"] == 100


def test_a_task_is_refused_where_its_score_would_mean_nothing(rows, backbone, tmp_path):
    with pytest.raises(HyplibError, match="captions are short"):
        hyplib.evaluate(backbone, "long-retrieval", table(tmp_path / "m.csv", rows))
    long = table(tmp_path / "long.csv", [row | {"caption": row["caption"] + " lies on a table." * 8} for row in rows])
    assert hyplib.evaluate(backbone, "long-retrieval", long).protocol["gallery"] == 20
    for labels in ((0, 1), (0.0, 1.0), ("class_0", "class_1")):
        table(tmp_path / "m.csv", [row | {"label": labels[i % 2]} for i, row in enumerate(rows)])
        with pytest.raises(HyplibError, match="labels are numbers"):
            hyplib.evaluate(backbone, "classification", tmp_path / "m.csv")
