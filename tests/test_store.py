"""One key finds stored work: what changes it, what does not, and that no model is lost or moved unasked."""

import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from folders import before_each_step, edit_rows, snapshot, steps_taken, stop_training

import hyplib
from hyplib import HyplibError
from hyplib.config import StudyRow
from hyplib.data import images
from hyplib.files import read_json
from hyplib.parameters import load_config
from hyplib.runs.folder import RunFolder

LOSS = "from helpers.columns import COLUMN\n\ndef mine(batch, curvature):\n    return batch['text'][:, COLUMN].mean()\n"


def trained(run, recipe="contrastive"):
    """The model's folder, and how many steps that took."""
    with steps_taken() as steps:
        return run.train(run.job(recipe)), len(steps)


def replace_in(path, old, new):
    assert old in path.read_text("utf-8")
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")


def test_an_edit_to_a_shipped_loss_trains_again_and_a_comment_does_not(command, tmp_path):
    package = Path(shutil.copytree(Path(hyplib.__file__).parent, tmp_path / "hyplib"))
    script = """
import sys
from pathlib import Path
from hyplib.config import Cell
from hyplib.parameters import load_config
from hyplib.runs.run import Run
run = Run(load_config("tiny.yaml"))
exec(sys.argv[1])
for recipe in ("hanclip", "contrastive"):
    run.score(Cell(recipe=recipe), 0, "short")
"""

    def said(meanwhile=""):
        done = subprocess.run([sys.executable, "-c", script, meanwhile], check=True, capture_output=True, text=True)
        return done.stderr

    said()
    before, first = snapshot(tmp_path / "run"), hyplib.load("run/hanclip").fingerprint()
    for path in package.rglob("*.py"):
        path.write_text(path.read_text("utf-8").replace('"""\n\n', ' More words."""\n\n# A comment.\n', 1), "utf-8")
    replace_in(package / "search.py", "CHUNK = 64", "CHUNK = 32")
    # This process has imported the loss before it is edited, and so still runs the old one.
    edit = "p = Path('hyplib/losses/hanclip.py'); p.write_text(p.read_text().replace('1 - at', '2 - 3 * at'))"
    assert "trains again" not in said(edit) and snapshot(tmp_path / "run") == before

    replace_in(package / "evaluation/tasks.py", "\nTASKS", "\nEDITED = 1\nTASKS")
    remarks = said()
    assert "hanclip trains again, because its code changed (hyplib/losses/hanclip.py)" in remarks
    assert "Using the finished contrastive" in remarks and len(list(Path("run/contrastive/scores").iterdir())) == 2
    (earlier,) = Path("run/cells").iterdir()
    assert hyplib.load(earlier).fingerprint() == first != hyplib.load("run/hanclip").fingerprint()


@pytest.fixture
def with_own_loss(make_run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "code/helpers").mkdir(parents=True)
    (tmp_path / "code/loss.py").write_text(LOSS)
    (tmp_path / "code/helpers/columns.py").write_text("from .first import FIRST\nCOLUMN = FIRST\n")
    (tmp_path / "code/helpers/first.py").write_text("FIRST = 0\n")
    own = {"losses": {"mine": f"{tmp_path / 'code/loss.py'}:mine"}}
    yield lambda **changes: make_run(contrastive=own, trainer={"save_every": 1}, **changes)
    for name in [name for name in sys.modules if name.startswith("helpers")]:
        del sys.modules[name]


def test_an_edit_to_a_helper_of_ones_own_loss_trains_again(with_own_loss, tmp_path, capsys):
    run = with_own_loss()
    first = run.model("contrastive").fingerprint()
    replace_in(tmp_path / "code/loss.py", "def", "# A comment.\ndef")
    assert trained(run)[1] == 0
    replace_in(tmp_path / "code/helpers/first.py", "0", "1")
    assert run.model("contrastive").fingerprint() != first
    assert "its code changed (helpers/first.py of your loss mine)" in capsys.readouterr().err
    replace_in(tmp_path / "code/helpers/first.py", "1", "0")
    assert trained(run) == (run.folder / "contrastive", 0)  # it comes back from cells/
    assert hyplib.load(run.folder / "contrastive").fingerprint() == first


def test_a_helper_that_a_function_imports_as_it_runs_counts_too(make_run, tmp_path, monkeypatch):
    def mine(batch, _):
        from late_helper import COLUMN

        return batch["text"][:, COLUMN].mean()

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "late_helper.py").write_text("COLUMN = 0")
    run = make_run(contrastive={"losses": {"mine": mine}})
    assert [trained(run)[1], trained(run)[1]] == [2, 0]
    sys.modules["late_helper"].COLUMN = 1
    assert trained(run)[1] == 2
    del sys.modules["late_helper"]


def test_a_half_trained_model_of_other_code_waits_for_keep(with_own_loss, tmp_path):
    stop_training(lambda: trained(with_own_loss()), 1)
    replace_in(tmp_path / "code/helpers/first.py", "0", "1")
    before = snapshot(tmp_path / "run")
    with pytest.raises(HyplibError, match=r"half trained, and its code changed \(helpers/first\.py.*--keep.*keep=True"):
        trained(with_own_loss())
    assert snapshot(tmp_path / "run") == before
    folder, steps = trained(with_own_loss(keep=True))
    assert steps == 1 and "first.py" in read_json(folder / "training.json")["kept"][0]["change"]
    assert trained(with_own_loss()) == (folder, 0)


@pytest.mark.parametrize("part", ["photos", "rows"])
def test_changed_data_is_named_at_any_size(make_run, own_scenes, monkeypatch, capsys, part):
    monkeypatch.setattr(images, "MAX_CHECKED_IMAGES", 5)
    trained(make_run(data={"root": str(own_scenes)}))
    if part == "photos":
        shutil.copyfile(own_scenes / "images/test_0000.png", own_scenes / "images/train_0009.png")
    else:
        edit_rows(own_scenes / "train.jsonl", lambda i, row: {"caption": row["caption"] + "!" * (i == 9)})
    assert trained(make_run(data={"root": str(own_scenes)}, keep=True))[1] == 2
    assert f"its data changed (the {part} of {own_scenes / 'train.jsonl'})" in capsys.readouterr().err


def test_a_photos_digest_is_remembered_until_the_file_changes(tmp_path, monkeypatch):
    (photo := tmp_path / "a.png").write_bytes(b"one")
    read, digest, now = [], images.hash_image, time.time()
    monkeypatch.setattr(images, "hash_image", lambda path: read.append(path) or digest(path))
    monkeypatch.setattr(time, "time", lambda: now + 10)
    first = images.hash_files([str(photo)])
    assert images.hash_files([str(photo)]) == first and len(read) == 1
    stat = photo.stat()
    time.sleep(0.05)  # a tick of the file system's clock
    photo.write_bytes(b"two")
    os.utime(photo, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert images.hash_files([str(photo)]) != first


def test_a_changed_backbone_trains_again_and_a_moved_one_does_not(make_run, backbone, tmp_path, capsys):
    model = hyplib.load(backbone)
    hyplib.models.checkpoint.save(model, tmp_path / "first")
    assert trained(make_run(backbone=str(tmp_path / "first")))[1] == 2
    assert trained(make_run(backbone=str(shutil.copytree(tmp_path / "first", tmp_path / "moved"))))[1] == 0
    model.text.inner.token_embedding.weight.data[7, 3] += 0.01
    hyplib.models.checkpoint.save(model, tmp_path / "first")
    assert trained(make_run(backbone=str(tmp_path / "first"))) == (tmp_path / "run/contrastive", 2)
    assert "the backbone's weights changed" in capsys.readouterr().err


@pytest.mark.parametrize("as_backbone", [False, True])
def test_force_loses_neither_notes_nor_the_model(make_run, as_backbone):
    folder, _ = trained(make_run())
    (folder / "notes.txt").write_text("mine")
    first = hyplib.load(folder).fingerprint()
    for _ in range(2):
        assert trained(make_run(force=True, **{"backbone": str(folder)} if as_backbone else {})) == (folder, 2)
    (notes,) = folder.parent.rglob("notes.txt")
    assert hyplib.load(notes.parent).fingerprint() == first and len(list(folder.parent.rglob("hyplib.json"))) == 3
    assert ("started_from" in hyplib.load(folder).history) == as_backbone


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("other", ["contrastive", "hyfl"])
def test_two_jobs_with_other_seeds_stay_where_they_were_reported(make_run, other, force):
    reported = {}

    def meanwhile(step):
        if step == 1 and not reported:
            reported[1] = None
            reported[1] = trained(make_run(seed=1, force=force), other)[0]

    with before_each_step(meanwhile):
        reported[0] = trained(make_run(force=force))[0]
    reported[2] = trained(make_run(seed=2), other)[0]
    assert {seed: hyplib.load(folder).history["seed"] for seed, folder in reported.items()} == {0: 0, 1: 1, 2: 2}
    assert load_config(reported[0].parent / "params.yaml").seed == 0


def test_a_failed_attempt_does_not_keep_the_main_place(make_run):
    stop_training(lambda: trained(make_run(contrastive={"lr": 9}, trainer={"save_every": 1})), 1)
    assert trained(run := make_run()) == (run.folder / "contrastive", 2)
    assert trained(make_run(contrastive={"lr": 9}))[1] == 1


def test_each_model_keeps_the_record_of_its_machine(make_run, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("hyplib.runs.work.device_name", lambda _: "A100")
        folder, _ = trained(make_run())
    make_run().record()
    make_run().score(StudyRow(recipe="contrastive"), 0, "short")
    assert read_json(folder.parent / "environment.json")["device"] == "A100"
    other, _ = trained(make_run(), "hyfl")
    assert [read_json(x / "training.json")["environment"]["device"] for x in (folder, other)] == ["A100", "cpu"]


@pytest.mark.skipif(os.name != "posix", reason="needs fcntl")
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_flock(make_run, monkeypatch, tmp_path, number):
    from filelock import Timeout

    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", refuse)
    assert [trained(make_run(force=True))[1] for _ in range(2)] == [2, 2]
    with RunFolder(tmp_path).lock("one"), pytest.raises(Timeout), RunFolder(tmp_path).lock("one", timeout=0):
        pass


@pytest.mark.parametrize("name", ["params.yaml", "report.html", "results.json", "environment.json"])
@pytest.mark.parametrize("arguments", [("train", "tiny.yaml", "hyfl"), ("run", "tiny.yaml", "--only", "01")])
@pytest.mark.parametrize("used_before", [False, True])
def test_a_file_of_the_users_is_not_replaced(command, tmp_path, name, arguments, used_before):
    (tmp_path / "run").mkdir()
    if used_before:
        command("train", "tiny.yaml", "contrastive")
    with (tmp_path / "run" / name).open("a") as file:
        file.write("# mine\n")
    before = snapshot(tmp_path / "run")
    assert f"{name} is in the way" in command(*arguments)[0] and snapshot(tmp_path / "run") == before


def test_a_run_into_the_project_leaves_its_notebooks(command, tmp_path):
    command("init", ".")
    before = snapshot(tmp_path)
    assert "01_geometry.ipynb is in the way" in command("run", "tiny.yaml", "--out", ".")[0]
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["scenes/train.jsonl", "tables/02_table.csv"])
def test_the_users_tables_and_data_are_not_replaced(make_run, tmp_path, name):
    (file := tmp_path / "run" / name).parent.mkdir(parents=True)
    file.write_text("mine")
    run = make_run(data={"root": None, "scenes": {"train": 4, "test": 3}})
    with pytest.raises(HyplibError, match="is in the way"):
        run.compare("02_table", "", {"pretrained": {}}, ["short"])
    assert file.read_text() == "mine"


def test_tables_name_their_settings_and_say_when_they_are_out_of_date(make_run, own_scenes, tmp_path):
    def exported(**changes):
        run = make_run(data={"root": str(own_scenes)}, **changes)
        run.record()
        if changes:
            run.compare("03_table", "", {"pretrained": {}, "ours": {"recipe": "hanclip"}}, ["short"])
        return [(tmp_path / f"run/tables/03_table.{kind}").read_text("utf-8") for kind in ("csv", "md", "tex")]

    assert not any("alpha" in text for text in exported(hanclip={}))
    assert all("hanclip.alpha=0.5" in text for text in exported(hanclip={"alpha": 0.5}))
    assert not any("out of date" in text.lower().replace("_", " ") for text in exported())
    edit_rows(own_scenes / "test.jsonl", lambda _, row: {"caption": f"Now {row['caption']}"})
    csv, markdown, latex = exported()
    assert "out_of_date" in csv and "OUT OF DATE" in markdown and "OUT OF DATE" in latex.partition("\\caption")[2]
