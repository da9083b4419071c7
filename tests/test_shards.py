"""WebDataset shards and Python's Datasets give what the same images give as files."""

import io
import json
import tarfile
from pathlib import Path

import datasets
import pytest
import torch
from folders import before_each_step
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import hyplib
from hyplib.data.readers import read_records
from hyplib.errors import HyplibError


def write_tar(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def write_shard(path, rows):
    files = {}
    for row in rows:
        key = Path(row["image"]).stem
        files[f"{key}.png"] = Path(row["image"]).read_bytes()
        files[f"{key}.json"] = json.dumps({"caption": "the text file wins"}).encode()
        files[f"{key}.txt"] = row["caption"].encode()
    return write_tar(path, files)


@pytest.fixture
def rows(scenes):
    return [{"image": r.image, "caption": r.captions[0]} for r in read_records(scenes / "train.jsonl")]


@pytest.fixture
def shards(rows, tmp_path):
    for number in range(4):
        write_shard(tmp_path / f"shards/{number:05}.tar", rows[4 * number : 4 * number + 4])
        (tmp_path / f"shards/{number:05}.parquet").write_bytes(b"the addresses, which are not read")
    return tmp_path / "shards"


@pytest.fixture
def train(backbone, tmp_path):
    def call(data, out="run", **settings):
        settings = {"backbone": backbone, "steps": 5, "batch_size": 4, "device": "cpu", "lr": 1e-2} | settings
        return hyplib.train("meru", data, out=tmp_path / out, **settings)

    return call


def test_a_stopped_run_on_shards_reaches_the_weights_of_one_on_files(train, rows, shards, tmp_path, monkeypatch):
    monkeypatch.setenv("HYPLIB_CACHE", str(tmp_path / "cache"))
    before = sorted(shards.iterdir())
    expected = train(rows, "files")

    def stop(step):
        if step == 3:
            raise KeyboardInterrupt

    with before_each_step(stop), pytest.raises(KeyboardInterrupt):
        train(shards, trainer={"save_every": 1})
    steps = []
    with before_each_step(steps.append):
        model = train(shards / "{00000..00003}.tar")
    assert steps == [3, 4] and model.fingerprint() == expected.fingerprint()
    assert sorted(shards.iterdir()) == before and not (tmp_path / "cache/images").exists()
    with pytest.raises(HyplibError, match="trained on 16 of its 16"):
        hyplib.evaluate(model, "retrieval", rows)


def test_workers_of_several_processes_read_shards(train, shards):
    alone = train(shards, "alone", steps=2).history["log"]
    shared = train(shards, steps=2, trainer={"processes": 2, "workers": 1}).history
    assert shared["processes"] == 2
    assert [row["loss"] for row in shared["log"]] == pytest.approx([row["loss"] for row in alone], rel=1e-3)


def test_shards_are_scored_checked_and_searched(backbone, rows, shards):
    assert (
        hyplib.evaluate(backbone, "retrieval", shards).metrics == hyplib.evaluate(backbone, "retrieval", rows).metrics
    )
    report = hyplib.check(shards)
    assert (report["format"], report["records"], report["missing"], report["unreadable"]) == ("WebDataset", 16, [], [])
    found = hyplib.find(backbone, shards / "{00000..00003}.tar", "a dog")
    assert [Path(image).name for image in found.image] == [
        Path(x).name for x in hyplib.find(backbone, rows, "a dog").image
    ]


def test_a_rewritten_shard_is_read_again(backbone, rows, tmp_path):
    model = hyplib.load(backbone, "cpu")
    for row in rows[:2]:
        content = Path(row["image"]).read_bytes().ljust(200_000)
        shard = write_tar(tmp_path / "0.tar", {"a.png": content, "a.txt": b"a scene"})
        expected = hyplib.find(model, [row], "a dog").score[0]
        assert hyplib.find(model, shard, "a dog").score[0] == pytest.approx(expected)


@pytest.mark.parametrize("names", [("cc3m-train-0000.tar", "cc3m-validation-0000.tar"), ("train/0.tar", "Val/0.TAR")])
def test_held_out_shards_do_not_train(rows, tmp_path, names):
    write_shard(tmp_path / "set" / names[0], rows[:10])
    write_shard(tmp_path / "set" / names[1], rows[10:])
    assert [len(read_records(tmp_path / "set", use=use)) for use in ("train", "validation")] == [10, 6]


def test_samples_as_people_pack_them(rows, tmp_path):
    image = Path(rows[0]["image"]).read_bytes()
    files = {
        "./a/1.JPG": image,
        "./a/._1.JPG": b"a Mac's notes",
        "./b/1.json": json.dumps({"caption": ["two", "captions"]}).encode(),
        "./a/1.txt": "\ufeffun café\n".encode(),
        "./b/1.webp": image,
        "failed_download.json": b"{}",
        "bare.png": image,
    }
    records = read_records(write_tar(tmp_path / "0.tar", files))
    assert [record.captions for record in records] == [("un café",), ("two", "captions"), ()]


def test_a_bad_shard_is_named(rows, shards, tmp_path):
    with pytest.raises(HyplibError, match=r"00004\.tar is missing"):
        hyplib.evaluate("unused", "retrieval", shards / "{00000..00004}.tar")
    with pytest.raises(HyplibError, match="range must rise"):
        read_records(shards / "{0..99999999999}.tar")
    whole = (shards / "00001.tar").read_bytes()
    (shards / "00001.tar").write_bytes(whole[:2000])
    with pytest.raises(HyplibError, match=r"00001\.tar: not a whole"):
        read_records(shards)
    for files, cause in (
        ({"1.jpg": b"", "1.txt": b"\xff"}, "1.txt is no UTF-8"),
        ({"1.jpg": b"", "1.png": b""}, "one image"),
    ):
        with pytest.raises(HyplibError, match=cause):
            read_records(write_tar(tmp_path / "bad.tar", files))


class Pairs(torch.utils.data.Dataset):
    def __init__(self, rows, transform=lambda image: image):
        self.rows, self.transform = rows, transform

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.transform(Image.open(self.rows[index]["image"])), self.rows[index]["caption"]


def hugging_face(rows, embed):
    images = [{"bytes": Path(row["image"]).read_bytes()} if embed else row["image"] for row in rows]
    dataset = datasets.Dataset.from_dict({"image": images, "text": [row["caption"] for row in rows]})
    return dataset.cast_column("image", datasets.Image())


FORMS = {
    "PIL rows": lambda rows: [row | {"image": Image.open(row["image"])} for row in rows],
    "torch": Pairs,
    "a torch subset": lambda rows: torch.utils.data.Subset(Pairs(rows * 2), range(len(rows))),
    "Hugging Face, with bytes": lambda rows: hugging_face(rows, True),
    "Hugging Face, with paths": lambda rows: hugging_face(rows, False),
    "Hugging Face, selected": lambda rows: hugging_face(rows[::-1], True).select(range(len(rows))[::-1]),
    "Hugging Face, streamed": lambda rows: hugging_face(rows, True).to_iterable_dataset(),
}


@pytest.mark.parametrize("form", FORMS)
def test_data_in_python_trains_as_its_files_do(train, rows, form):
    assert train(FORMS[form](rows), steps=2).fingerprint() == train(rows, "files", steps=2).fingerprint()


def test_class_numbers_become_names(backbone, rows, tmp_path):
    for index, row in enumerate(rows):
        folder = tmp_path / "classes" / ("dog", "cat")[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.open(row["image"]).save(folder / f"{index}.png")
    labelled = hugging_face(rows, True).add_column("label", [index % 2 for index in range(16)])
    labelled = labelled.cast_column("label", datasets.ClassLabel(names=["dog", "cat"]))
    folder = ImageFolder(tmp_path / "classes")
    forms = (
        tmp_path / "classes",
        folder,
        torch.utils.data.Subset(folder, range(16)),
        labelled,
        labelled.to_iterable_dataset(),
    )
    for data in forms:
        assert hyplib.check(data)["labels"] == {"dog": 8, "cat": 8}


def test_data_that_cannot_be_used_says_why(rows):
    with pytest.raises(HyplibError, match="with no transform"):
        hyplib.check(Pairs(rows, ToTensor()))
    with pytest.raises(HyplibError, match=r"data\['train'\]"):
        hyplib.check(datasets.DatasetDict(train=hugging_face(rows, True)))
