"""What `embed` may replace, and what search finds in a folder that has changed since."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from folders import snapshot
from photos import album

import hyplib
from hyplib import HyplibError
from hyplib.data.paths import list_images
from hyplib.search import Index, embed


@pytest.fixture(scope="module")
def model(backbone):
    return hyplib.load(backbone)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def assert_holds(index, photos):
    """The index has each of the photos once, with the vector of what its file now shows."""
    assert sorted(index.images) == sorted(map(str, photos))
    torch.testing.assert_close(index.vectors, index.model.index_vectors(index.images))


@pytest.mark.parametrize(
    "files",
    [
        {".progress/notes.txt": "mine", "ids.txt": "mine"},
        {".progress/notes.txt": "mine", "vectors.npy": "mine"},
        {"index.json": '{"format": 1, "pages": []}'},
    ],
)
def test_embed_refuses_a_folder_with_the_users_own_files(model, tmp_path, files):
    album(tmp_path / "album", 2)
    write(tmp_path / "out", files)
    before = snapshot(tmp_path / "out")
    with pytest.raises(HyplibError, match="Choose another folder"):
        hyplib.embed(model, tmp_path / "album", tmp_path / "out")
    assert snapshot(tmp_path / "out") == before


def test_embed_leaves_a_progress_folder_alone(model, tmp_path):
    album(tmp_path / "album", 2)
    for _ in ("into a new folder", "over its own vectors"):
        write(tmp_path / "out", {".progress/notes.txt": "mine"})
        hyplib.embed(model, tmp_path / "album", tmp_path / "out")
        assert (tmp_path / "out/.progress/notes.txt").read_text() == "mine"


def test_a_stopped_embed_has_no_claim_on_files_that_came_later(model, tmp_path):
    first, second = album(tmp_path / "album", 2)
    second.write_text("damaged")
    with pytest.raises(HyplibError, match=r"1\.png"):
        embed(model, [str(first), str(second)], tmp_path / "out")
    write(tmp_path / "out", {"ids.txt": "mine"})
    with pytest.raises(HyplibError, match=r"holds ids\.txt"):
        embed(model, [str(first)], tmp_path / "out")


@pytest.mark.parametrize("last", ["index.json", "ids.txt", "vectors.npy"])
def test_embed_goes_on_wherever_it_was_stopped(model, tmp_path, monkeypatch, last):
    photos = album(tmp_path / "album", 2)
    replace = os.replace

    def stop_at_the_file(source, target):
        if target == tmp_path / "out" / last:
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", stop_at_the_file)
        hyplib.embed(model, tmp_path / "album", tmp_path / "out")
    with pytest.raises(HyplibError):
        Index.open(model, tmp_path / "out")
    hyplib.embed(model, tmp_path / "album", tmp_path / "out")
    assert_holds(Index.open(model, tmp_path / "out"), photos)


@pytest.mark.parametrize(
    ("second_job", "refusal"),
    [
        ("another album", "2 other photos"),
        ("another model", "another model"),
        ("the same", None),
        ("both albums", None),
    ],
)
def test_two_embeds_take_turns(model, make_run, tmp_path, monkeypatch, second_job, refusal):
    first = list(map(str, album(tmp_path / "2023", 2)))
    other = list(map(str, album(tmp_path / "2024", 2, first=2)))
    second = {"another album": other, "both albums": first + other}.get(second_job, first)
    second_model = make_run().model("hyfl", steps=0) if second_job == "another model" else model.frozen_copy()
    second_has_ended = threading.Event()
    index_vectors = model.index_vectors
    jobs = []

    def start_the_second_job(paths):
        jobs.append(pool.submit(embed, second_model, second, tmp_path / "out"))
        jobs[0].add_done_callback(lambda _: second_has_ended.set())
        assert not second_has_ended.wait(0.3)
        return index_vectors(paths)

    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        patch.setattr(model, "index_vectors", start_the_second_job)
        embed(model, first, tmp_path / "out")
    assert refusal in str(jobs[0].exception()) if refusal else jobs[0].result()
    assert_holds(Index.open(model, tmp_path / "out"), first if refusal else second)


def test_embed_names_the_photos_that_it_drops(model, tmp_path, capsys):
    here = list(map(str, album(tmp_path / "here", 2)))
    embed(model, here + list(map(str, album(tmp_path / "disk", 3, first=2))), tmp_path / "out")
    shutil.rmtree(tmp_path / "disk")
    embed(model, here, tmp_path / "out")
    assert f"3 photos are gone, such as {tmp_path / 'disk/0.png'}" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["added", "added below", "replaced", "renamed", "moved", "copied"])
def test_search_follows_a_folder_that_holds_its_own_vectors(model, tmp_path, monkeypatch, change):
    folder = tmp_path / "album"
    photos = album(folder, 3)
    hyplib.embed(model, folder, folder)
    new = album(tmp_path / "new", 1, first=9)[0]
    if change == "renamed":
        photos[0].rename(folder / "renamed.png")
    elif change in ("moved", "copied"):
        folder = (shutil.move if change == "moved" else shutil.copytree)(folder, tmp_path / "elsewhere")
    else:
        os.renames(new, folder / {"added": "new.png", "added below": "2025/0.png", "replaced": "0.png"}[change])

    encoded, index_vectors = [], model.index_vectors
    with monkeypatch.context() as patch:
        patch.setattr(model, "index_vectors", lambda paths: encoded.extend(paths) or index_vectors(paths))
        index = Index.open(model, folder)
    assert_holds(index, list_images(folder))
    assert not index.skipped and len(encoded) == change.startswith(("added", "replaced"))


def test_classify_sees_a_photo_that_came_after_embed(model, tmp_path):
    album(tmp_path, 2)
    hyplib.embed(model, tmp_path, tmp_path)
    album(tmp_path, 3)
    assert len(hyplib.classify(model, tmp_path, ["animal > dog", "animal > cat"])) == 3


def test_search_follows_the_album_of_a_folder_of_vectors(model, tmp_path):
    album(tmp_path / "album", 2)
    embed(model, list_images(tmp_path / "album"), tmp_path / "out", album=tmp_path / "album")
    photos = album(tmp_path / "album", 3)
    assert_holds(Index.open(model, tmp_path / "out"), photos)


def test_photos_are_searched_beside_vectors_that_are_of_no_use(model, make_run, tmp_path):
    photos = album(tmp_path / "ours", 2)
    hyplib.embed(make_run().model("hyfl", steps=0), tmp_path / "ours", tmp_path / "ours")
    assert_holds(Index.open(model, tmp_path / "ours"), photos)
    photos = album(tmp_path / "theirs", 2)
    write(tmp_path / "theirs", {"index.json": "[]", "vectors.npy": "another program's"})
    assert_holds(Index.open(model, tmp_path / "theirs"), photos)


@pytest.mark.skipif(os.name != "posix", reason="needs such file names")
@pytest.mark.parametrize("line_break", ["\n", "\r", "\r\n", "\x0c", "\u2028"])
def test_ids_match_rows(model, tmp_path, line_break):
    first, second, _ = album(tmp_path / "album", 3)
    first.rename(first.with_name(f"0 two{line_break}lines.png"))
    ordinary = second.rename(second.with_name('1 "at" 9.41\u202fAM\\.png'))
    hyplib.embed(model, tmp_path / "album", tmp_path / "out")
    lines = (tmp_path / "out/ids.txt").read_text("utf-8").splitlines()
    assert len(lines) == 3 and lines[1] == str(ordinary)
    ids = [json.loads(line) if line.startswith('"') else line for line in lines]
    assert np.allclose(np.load(tmp_path / "out/vectors.npy"), model.index_vectors(ids), atol=1e-5)
