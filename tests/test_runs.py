"""A run reports nothing wrong in silence: what trains, what its record says, and what a fault leaves behind."""

import errno
import json
import os
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from folders import edit_rows, score, snapshot, steps_taken, stop_training, zero_some_bytes
from safetensors import SafetensorError

import hyplib
from hyplib import HyplibError
from hyplib.parameters import load_config
from hyplib.runs.report import write_report
from hyplib.runs.run import Run
from hyplib.search import Index, embed


@pytest.mark.parametrize(
    "names", [("train", "test", "val"), ("Training", "TESTING", "dev"), ("train2017", "qual_test", "validation")]
)
def test_only_training_rows_train(make_run, own_scenes, capsys, names):
    edit_rows(own_scenes / "train.jsonl", lambda i, _: {"split": names[max(0, i % 4 - 1)]})
    run = make_run(data={"root": str(own_scenes)})
    assert run.model("contrastive").history["rows"] == 8
    assert {record.split for record in run.training_records("hyfl")} == {names[0].lower()}
    assert "8 of 16 rows are for training" in capsys.readouterr().err


@pytest.mark.parametrize("training", ["train", "."])
def test_a_test_folder_does_not_train(make_run, scenes, tmp_path, capsys, training):
    for i, photo in enumerate(sorted(scenes.glob("images/train_*"))):
        (folder := tmp_path / "photos" / ("test" if i < 6 else training)).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, folder)
        (folder / f"{photo.stem}.txt").write_text(f"photo number {i}")
    assert make_run(data={"train": str(tmp_path / "photos")}).model("contrastive").history["rows"] == 10
    assert "10 of 16 rows are for training" in capsys.readouterr().err


def test_a_test_split_trains_only_by_name(make_run, own_scenes):
    edit_rows(own_scenes / "train.jsonl", lambda *_: {"split": "test"})
    with pytest.raises(HyplibError, match="no row is for training"):
        make_run(data={"root": str(own_scenes)}).model("contrastive")
    assert len(make_run(data={"root": str(own_scenes), "train": {"split": "test"}}).training_records("hyfl")) == 16


def test_each_model_has_its_record_and_the_folder_has_the_latest_parameters(command, own_scenes, tmp_path):
    command("train", "tiny.yaml", "hyfl", "--set", "hyfl.lr=0.003")
    other_data = ["--set", f"data.root={own_scenes}", "--set", "data.train=test.jsonl"]
    command("train", "tiny.yaml", "hanclip", "--set", "hanclip.alpha=2", *other_data)
    hyfl, hanclip = (json.loads((tmp_path / "run" / x / "training.json").read_text()) for x in ("hyfl", "hanclip"))
    assert (hyfl["settings"]["hyfl.lr"], hanclip["source"]["path"]) == (0.003, str(own_scenes / "test.jsonl"))
    assert load_config("run/params.yaml").hanclip.alpha == 2
    with steps_taken() as steps:
        assert command("train", "run/params.yaml", "hanclip", "--out", "run")[0] == 0
    assert not steps


@pytest.mark.parametrize("replaced", ["train.jsonl", "test.jsonl"])
def test_findings_on_replaced_data_are_marked(make_run, own_scenes, replaced):
    def run_notebook(number, recipe, finding):
        notebook = Run(make_run(data={"root": str(own_scenes)}).config)
        notebook.record()
        notebook.compare(f"{number}_table", "", {"ours": {"recipe": recipe}}, ["short"])
        notebook.finding(f"{number}_finding", finding)
        return write_report(notebook.folder).read_text("utf-8")

    run_notebook("02", "hyfl", "First.")
    assert 'class="stale"' not in run_notebook("03", "hanclip", "Second.")
    edit_rows(own_scenes / replaced, lambda _, row: {"caption": f"Now {row['caption']}"})
    page = run_notebook("03", "hanclip", "Third.")
    assert "<b>Out of date:</b> First." in page and '"finding">Third.</li>' in page and '"finding">First.' not in page
    assert 'class="stale"' not in run_notebook("02", "hyfl", "Fourth.")


def test_a_model_without_its_weights_trains_again(make_run):
    make_run().log("hyfl")
    for weights in list(make_run().folder.rglob("model.safetensors")):
        weights.unlink()
    with steps_taken() as steps:
        assert make_run().model("hyfl").curvature
    assert steps == [0, 1]


def test_an_explicit_precision_is_honoured(make_run):
    assert not make_run().model("contrastive").history["bf16"]
    assert make_run(trainer={"precision": "bf16"}).model("contrastive").history["bf16"]
    with steps_taken() as steps:
        assert make_run().model("contrastive").history["bf16"]  # auto contradicts nothing
    assert not steps
    stop_training(lambda: make_run(trainer={"save_every": 1}).model("hyfl"), 1)
    with pytest.raises(HyplibError, match=r"half trained, and trainer\.precision changed"):
        make_run(trainer={"precision": "bf16"}).model("hyfl")


def test_damaged_weights_are_refused_even_where_a_score_is_stored(make_run):
    score(make_run(), "hyfl", "short")
    (folder,) = make_run().folder.glob("cells/hyfl-*")
    zero_some_bytes(folder / "model.safetensors")
    for use in (lambda: hyplib.load(folder), lambda: score(make_run(), "hyfl", "short")):
        with pytest.raises(HyplibError, match=r"model\.safetensors is damaged"):
            use()
    assert make_run(force=True).model("hyfl").curvature


def test_a_damaged_resume_file_is_refused(make_run):
    stop_training(lambda: make_run(trainer={"save_every": 1}).model("hyfl"), 1)
    zero_some_bytes(next(make_run().folder.rglob("resume.safetensors")))
    with pytest.raises(HyplibError, match=r"resume\.safetensors is damaged"):
        make_run().model("hyfl")
    assert make_run(force=True).model("hyfl").history["step"] == 2


def test_damaged_vectors_are_refused(backbone, scenes, tmp_path):
    embed(model := hyplib.load(backbone), list(map(str, scenes.glob("images/test_*"))), tmp_path)
    zero_some_bytes(tmp_path / "vectors.npy")
    with pytest.raises(HyplibError, match=r"vectors\.npy is damaged"):
        Index.open(model, tmp_path)


@pytest.mark.parametrize("damage", ["value = zeroblob(length(value))", "value = substr(value, 9)", "width = 3"])
def test_a_damaged_cache_entry_is_computed_again(backbone, scenes, tmp_path, damage):
    model, photos = hyplib.load(backbone), list(scenes.glob("images/test_*"))
    model.cache.folder = tmp_path
    expected = model.encode_image(photos)
    with closing(sqlite3.connect(tmp_path / "features-v1.sqlite")) as database, database:
        assert database.execute(f"UPDATE features SET {damage}").rowcount
    assert torch.equal(model.encode_image(photos), expected)


def test_a_continued_control_has_its_twins_slope(make_run):
    run = make_run()
    twins_start, records = run.model("hyfl"), run.training_records("contrastive")
    twins_start.lift.bank = None  # as while it trains
    images = twins_start.encode_image([record.image for record in records]).double()
    texts = twins_start.encode_text([record.captions[0] for record in records]).double()
    # The law of cosines, differentiated by autograd.
    root, cosines = twins_start.curvature**0.5, torch.cosine_similarity(images[:, None], texts, dim=-1)
    a, b = root * images.norm(dim=-1)[:, None], root * texts.norm(dim=-1)
    distances = (a.cosh() * b.cosh() - a.sinh() * b.sinh() * cosines.requires_grad_()).acosh() / root
    slope = (-torch.autograd.grad(distances.sum(), cosines)[0]).median().item()
    control = run.model("contrastive", start_from="hyfl", geometry="euclidean", lift="fixed", radius=3)
    assert control.lift.slope.item() == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "No space left on device"),
        OSError(errno.EROFS, "Read-only file system"),
        SafetensorError("I/O error: No space left on device (os error 28)"),
    ],
)
@pytest.mark.parametrize("save_every", [1, 10])
def test_a_failed_save_is_one_message_and_loses_nothing(command, monkeypatch, tmp_path, save_every, error):
    def fail(_, path, *__):
        path.write_bytes(b"half")
        raise error

    train = "train", "tiny.yaml", "hyfl", "--set", f"trainer.save_every={save_every}"
    command(*train)
    weights = (tmp_path / "run/hyfl/model.safetensors").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr("hyplib.models.checkpoint.save_file", fail)
        assert "Cannot write" in command(*train, "--force")[0]
    files = snapshot(tmp_path / "run")
    assert weights in files.values() and b"half" not in files.values()
    assert command(*train, "--force")[0] == 0
    assert [path.name for path in (tmp_path / "run").glob("hyfl*")] == ["hyfl"]


@pytest.mark.parametrize("change", [None, {"caption": "the same", "long_caption": "the same"}, {"group": "one"}])
def test_nothing_to_contrast_is_refused(make_run, own_scenes, change):
    edit_rows(own_scenes / "train.jsonl", lambda *_: change or {})
    with pytest.raises(HyplibError, match="nothing to contrast"):
        make_run(data={"root": str(own_scenes)}).model("contrastive", rows=None if change else 1)


def test_a_forced_job_that_is_requeued_resumes(command):
    train = "train", "tiny.yaml", "hanclip", "--set", "trainer.save_every=1", "--set", "hanclip.steps=4"
    train += "--set", "hanclip.start_from=hyfl"
    command(*train)
    stop_training(lambda: command(*train, "--force"), 2)
    with steps_taken() as resumed:
        command(*train, "--force")
    with steps_taken() as afresh:
        command(*train, "--force")
    assert (resumed, afresh) == ([2, 3], [0, 1, 0, 1, 2, 3])


@pytest.mark.skipif(os.name != "posix", reason="needs a umask")
@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_saved_files_follow_the_umask(command, scenes, tmp_path, umask):
    earlier = os.umask(umask)
    try:
        command("train", "tiny.yaml", "hyfl", "--out", "made/run")
        command("embed", "made/run/hyfl", scenes / "test.jsonl", "made/vectors")
        command("export", "made/run/hyfl", "made/export")
    finally:
        os.umask(earlier)
    files = snapshot(tmp_path / "made")
    assert len([path for path in files if path.suffix in (".safetensors", ".npy")]) == 8
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o666 & ~umask}


def test_stored_scores_give_the_intervals_of_fresh_ones(make_run):
    run = make_run()
    stored = score(run, "pretrained", "mcq").summary()
    fresh = hyplib.evaluate(run.pretrained(), "mcq", run.data.benchmark("mcq").path).summary()
    assert np.allclose(*(list(one["intervals"].values()) for one in (stored, fresh)))
    assert json.dumps(stored["metrics"]) == json.dumps(fresh["metrics"])


def test_no_file_is_written_inside_a_private_folder(command, scenes, monkeypatch):
    """On Windows, since Python 3.12.4, such a file keeps its owner-only permissions after it is moved."""
    private, mkdir, moved, replace = [], os.mkdir, [], os.replace

    def watched_mkdir(path, mode=0o777, **options):
        private.extend([Path(path).absolute()] if mode == 0o700 else [])
        mkdir(path, mode, **options)

    monkeypatch.setattr(os, "mkdir", watched_mkdir)
    monkeypatch.setattr(os, "replace", lambda source, target: moved.append(Path(source)) or replace(source, target))
    assert not command("train", "tiny.yaml", "hyfl")[0]
    assert not command("embed", "run/hyfl", scenes / "test.jsonl", "vectors")[0]
    assert not command("export", "run/hyfl", "export")[0]
    assert moved and not [path for path in moved if any(map(path.absolute().is_relative_to, private))]
