"""No file of the user's is lost, and no photo stands in for another."""

import errno
import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from folders import snapshot
from photos import album, table
from PIL import Image, ImageCms

import hyplib
from hyplib import HyplibError
from hyplib.data.images import open_image
from hyplib.data.paths import list_images
from hyplib.data.readers import read_records
from hyplib.parameters import shipped


def test_a_page_replaces_only_a_page(command, backbone, tmp_path):
    photo = album(tmp_path / "album", 3)[0]
    (tmp_path / "mine.html").write_text('<!DOCTYPE html>\n<meta charset="utf-8">\n<p>Mine')
    before = snapshot(tmp_path)
    for taken in (photo, "mine.html"):
        assert "no page of search results" in command("search", backbone, "album", "a dog", "--page", taken)[0]
    assert snapshot(tmp_path) == before
    for query in ("a dog", "a cat"):
        assert command("search", backbone, "album", query, "--page", "page.html")[0] == 0
        assert query in (tmp_path / "page.html").read_text()


def test_vectors_give_way_only_to_their_own_album(command, backbone, tmp_path):
    photos, _ = album(tmp_path / "2023", 3), album(tmp_path / "2024", 3, first=3)
    command("embed", backbone, "2023", "vectors")
    before = snapshot(tmp_path / "vectors")
    assert "3 other photos" in command("embed", backbone, "2024", "vectors")[0]
    (tmp_path / "2023").rename(tmp_path / "moved")  # or its disk is not plugged in
    assert "3 other photos" in command("embed", backbone, "2024", "vectors")[0]
    assert snapshot(tmp_path / "vectors") == before
    assert command("embed", backbone, "moved", "vectors")[1].startswith("3 vectors")
    (tmp_path / "moved" / photos[0].name).unlink()
    assert command("embed", backbone, "moved", "vectors")[1].startswith("2 vectors")
    assert command("embed", backbone, ".", "vectors")[1].startswith("5 vectors")


@pytest.mark.parametrize("has_digests", [True, False])
def test_stale_vectors_are_not_served(command, backbone, tmp_path, has_digests):
    replaced, deleted, touched, same = album(tmp_path / "album", 4)
    command("embed", backbone, "album", "vectors")
    if not has_digests:  # as format 1
        index = json.loads((tmp_path / "vectors/index.json").read_text())
        (tmp_path / "vectors/index.json").write_text(json.dumps({k: v for k, v in index.items() if k != "digests"}))
    times = replaced.stat()
    shutil.copy(album(tmp_path / "other", 1, first=9)[0], replaced)
    os.utime(replaced, ns=(times.st_atime_ns, times.st_mtime_ns))
    deleted.unlink()
    touched.touch()
    answer = json.loads(command("search", backbone, "vectors", "a dog", "--json")[1])
    assert {found["image"] for found in answer["results"]} == {str(replaced), str(touched), str(same)}
    fresh = json.loads(command("search", backbone, "album", "a dog", "--json")[1])
    assert answer["results"] == [pytest.approx(found, abs=1e-5) for found in fresh["results"]]
    assert answer["skipped"] == [str(deleted)]
    shutil.rmtree(tmp_path / "album")
    assert "4 of its 4 vectors are stale" in command("search", backbone, "vectors", "a dog")[0]


@pytest.mark.parametrize(
    ("there", "written", "expected"),
    [
        (["0.png"], ["2024/0.png"], None),
        (["0.png", "2023/1.png"], ["2024/0.png", "2023/1.png"], None),
        (["0.png"], ["2024/0.png", "2024/1.png"], None),
        (["0.png"], ["{}/2024/0.png"], None),
        (["train/0.png"], ["0.png"], None),
        (["train/cats/0.png"], ["cats/0.png"], None),
        (["backup/0.png"], ["0.png"], None),
        (["train/0.png", "test/0.png"], ["0.png"], ["test/0.png"]),
        (["images/0.png"], ["0.png"], ["images/0.png"]),
        (["0.png", "1.png"], ["data/theirs/0.png", "data/theirs/1.png"], ["0.png", "1.png"]),
        (["a/0.png", "b/0.png"], ["D:\\theirs\\a\\0.png", "D:\\theirs\\b\\0.png"], ["a/0.png", "b/0.png"]),
    ],
)
def test_a_missing_photo_is_missing(tmp_path, there, written, expected):
    for name in there:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    path = table(tmp_path / "test.csv", {"image": [name.format(tmp_path) for name in written]})
    if expected:
        assert [record.image for record in read_records(path)] == [str(tmp_path / name) for name in expected]
    else:
        with pytest.raises(HyplibError, match=r"row 2: the image .*0\.png is not in"):
            read_records(path)


def test_a_rows_split_says_which_folder_has_its_photo(tmp_path):
    expected = album(tmp_path / "train", 1) + album(tmp_path / "test", 1)
    path = table(tmp_path / "m.csv", {"image": ["0.png", "0.png"], "split": ["train", "test"]})
    assert [Path(record.image) for record in read_records(path)] == expected


def test_a_dim_16_bit_photo_stays_dim(tmp_path):
    Image.new("I;16", (8, 8), 4 * 257).save(tmp_path / "night.tif")
    assert open_image(tmp_path / "night.tif").getpixel((0, 0)) == (4, 4, 4)


def profile_with_red_and_blue_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    end = 132 + 12 * struct.unpack(">I", profile[128:132])[0]  # of the table of tags
    tags = profile[:end].replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    return tags + profile[end:]


def test_a_colour_profile_is_applied_except_under_a_protocol(backbone, tmp_path):
    for name, colour in (("a.png", (255, 0, 0)), ("b.png", (0, 0, 255))):
        Image.new("RGB", (8, 8), colour).save(tmp_path / name, icc_profile=profile_with_red_and_blue_swapped())
        assert open_image(tmp_path / name).getpixel((0, 0)) == pytest.approx(colour[::-1], abs=2)
    model, texts = hyplib.load(backbone), ["one", "two"]
    path = table(tmp_path / "m.csv", {"image": ["a.png", "b.png"], "caption": texts})
    scores = [hyplib.evaluate(model, "retrieval", path, **x) for x in ({}, {"protocol": "urban1k", "count": 2}, {})]
    shown, published, again = (score.values["t2i_r1"].per_image for score in scores)
    assert np.array_equal(shown, 100 - published) and np.array_equal(shown, again)


def test_an_apple_library_gives_only_its_originals(tmp_path):
    library = tmp_path / "Photos Library.photoslibrary"
    originals = album(library / "originals/0", 2)
    album(library / "resources/derivatives/0", 2)
    assert list_images(tmp_path) == list_images(library) == list(map(str, originals))


def test_a_killed_export_can_be_tried_again(command, backbone, tmp_path, monkeypatch):
    killed = []

    def copying_first(move):
        def moving(path, target):
            # A kill lets nothing clean up, so it leaves the folder as it is at this moment.
            killed.append(shutil.copytree(tmp_path / "whole", tmp_path / f"killed{len(killed)}"))
            return move(path, target)

        return moving

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copying_first(Path.rename))
        patch.setattr(Path, "replace", copying_first(Path.replace))
        assert command("export", backbone, "whole")[0] == 0
    whole = {path.name: path.read_bytes() for path in (tmp_path / "whole").iterdir()}
    assert len(killed) > len(whole)
    for folder in killed:
        assert not (folder / "model.safetensors").exists()
        assert command("export", backbone, folder)[0] == 0
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == whole


def test_an_export_deletes_nothing_outside_its_folder(command, backbone, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    (tmp_path / "out/.hyplib-partial").mkdir(parents=True)
    (tmp_path / "out/.hyplib-partial/.files").write_text("../mine.txt")
    assert command("export", backbone, "out")[0] == 0
    assert (tmp_path / "mine.txt").read_text() == "mine"


@pytest.mark.parametrize("writer", ["export", "embed", "search", "init"])
def test_a_path_through_a_missing_folder_replaces_nothing(command, backbone, tmp_path, writer):
    album(tmp_path / "album", 1)
    (tmp_path / "mine/notebooks").mkdir(parents=True)
    for name in ("README.md", "ids.txt", "page.html", "notebooks/01_geometry.ipynb"):
        (tmp_path / "mine" / name).write_text("mine")
    before = snapshot(tmp_path / "mine")
    arguments = {
        "export": [backbone, "new/../mine"],
        "embed": [backbone, "album", "new/../mine"],
        "search": [backbone, "album", "a dog", "--page", "new/../mine/page.html"],
        "init": ["new/../mine"],
    }
    outcome = command(writer, *arguments[writer])[0]
    assert snapshot(tmp_path / "mine") == before
    assert "leads through new, which does not exist" in outcome
    assert command("init", "album/../fresh")[0] == 0


def test_init_can_be_tried_again_after_a_full_disk(command, tmp_path, monkeypatch):
    def full(source, target):
        Path(target).write_bytes(Path(source).read_bytes()[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", full)
        assert "No space" in command("init", "mine")[0]
    assert command("init", "mine")[0] == 0
    name = "01_geometry.ipynb"
    assert (tmp_path / "mine/notebooks" / name).read_bytes() == (shipped("notebooks") / name).read_bytes()


def test_an_export_holds_no_local_path(command, backbone, scenes, tmp_path):
    (tmp_path / "loss.py").write_text("def pull(batch, curvature):\n    return batch['text'].mean()\n")
    own = {"pull": f"{tmp_path}/loss.py:pull"}
    hyplib.train("contrastive", scenes / "train.jsonl", backbone=backbone, out="run", steps=1, losses=own)
    command("export", tmp_path / "run/contrastive", "out")
    written = [file.read_bytes() for file in (tmp_path / "out").iterdir()]
    assert b"loss.py:pull" in b"".join(written) and str(tmp_path.parent).encode() not in b"".join(written)


def joined(folder, *written):
    first, *others = (
        table(folder / f"{number}.csv", {"image": [path.format(i) for i in range(3)], "caption": f"from {number}"})
        for number, path in enumerate(written)
    )
    return read_records(first, also=others)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("there", "written"),
    [
        ("", ["2023/{}.png", "2024/{}.png"]),
        ("", ["{}.png", "2024/{}.png"]),
        ("", ["D:\\2023\\{}.png", "/home/me/2024/{}.png"]),
        ("cats", ["2023/cats/{}.png", "2024/cats/{}.png"]),
    ],
)
def test_joined_manifests_do_not_take_two_photos_for_one(tmp_path, there, written, order):
    album(tmp_path / there, 3)
    with pytest.raises(HyplibError, match=r"\.csv, row 2: the image .*0\.png is not in .* is an image of .*\.csv"):
        joined(tmp_path, *written[::order])


@pytest.mark.parametrize(
    "written", [["theirs/val2017/{}.png"] * 2, ["{}.png", "val2017/{}.png", "data/coco/val2017/{}.png"]]
)
def test_joined_manifests_may_name_one_photo_by_a_longer_path(tmp_path, written):
    album(tmp_path / "val2017", 3)
    assert [len(record.captions) for record in joined(tmp_path, *written)] == [len(written)] * 3
