"""Checkpoints and exports, when two jobs write one folder or a job is killed."""

import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from threading import Event

import numpy as np
import pytest
from folders import snapshot
from tiny import tiny_open_clip_siglip, tiny_siglip

import hyplib
from hyplib import HyplibError
from hyplib.models.checkpoint import save


def remembering(name, image_hash):
    model = hyplib.load(name)
    model.trained_on = np.array([image_hash], np.uint64)
    return model


@pytest.mark.parametrize(
    ("first_writer", "second_writer", "winner"),
    [(save, save, 2), (hyplib.export, hyplib.export, 1), (hyplib.export, save, 1), (save, hyplib.export, 1)],
)
def test_two_jobs_take_turns(tmp_path, monkeypatch, first_writer, second_writer, winner):
    name = tiny_siglip(tmp_path / "backbone")
    first, second = remembering(name, 1), remembering(name, 2)
    folder, jobs, save_array = tmp_path / "out", [], np.save
    started = Event()

    def start_the_second_job(*arguments):
        if not started.is_set():
            started.set()
            jobs.append(pool.submit(second_writer, second, folder))
            wait(jobs, timeout=0.5)  # enough for it to finish, if it does not wait its turn
        save_array(*arguments)

    monkeypatch.setattr(np, "save", start_the_second_job)
    with ThreadPoolExecutor() as pool:
        first_writer(first, folder)
    assert isinstance(jobs[0].exception(), HyplibError) == (winner == 1)
    assert hyplib.load(folder).trained_on.tolist() == [winner]


def test_a_killed_save_leaves_the_old_model_or_none_and_the_next_one_tidies_up(tmp_path, monkeypatch):
    old = remembering(tiny_open_clip_siglip(tmp_path / "old"), 1)
    new = remembering(tiny_siglip(tmp_path / "new"), 2)
    save(new, tmp_path / "expected")
    save(old, folder := tmp_path / "saved")
    killed = []

    def copying_first(step):
        def stepping(path, *arguments, **options):
            # A kill lets nothing clean up, so it leaves the folder as it is at this moment.
            killed.append(shutil.copytree(folder, tmp_path / f"killed{len(killed)}"))
            return step(path, *arguments, **options)

        return stepping

    with monkeypatch.context() as patch:
        for step in ("rename", "replace", "unlink"):
            patch.setattr(Path, step, copying_first(getattr(Path, step)))
        save(new, folder)
    assert len(killed) > 4
    for copy in killed:
        if (copy / "hyplib.json").exists():
            assert hyplib.load(copy).fingerprint() in (old.fingerprint(), new.fingerprint())
        save(new, copy)
        assert contents(copy) == contents(tmp_path / "expected")


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("file", ["tokenizer/mine.txt", "lift.json"])
def test_a_save_replaces_no_file_of_the_users(tmp_path, file):
    (tmp_path / "mine/tokenizer").mkdir(parents=True)
    (tmp_path / "mine" / file).write_text("mine")
    before = snapshot(tmp_path / "mine")
    with pytest.raises(HyplibError, match="would replace"):
        save(hyplib.load(tiny_siglip(tmp_path / "backbone")), tmp_path / "mine")
    assert snapshot(tmp_path / "mine") == before


def test_nothing_is_written_in_a_private_temporary_folder(tmp_path, monkeypatch):
    """On Windows, a file that is moved out of one keeps its permissions."""
    model = hyplib.load(tiny_siglip(tmp_path / "backbone"))
    monkeypatch.setattr("tempfile.mkdtemp", lambda *_, **__: pytest.fail("a private folder was made"))
    save(model, tmp_path / "saved")
    hyplib.export(model, tmp_path / "exported")
