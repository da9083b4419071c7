"""One key finds stored work: what changes it, what does not, and that no model is lost or moved."""

import errno
import functools
import linecache
import multiprocessing
import os
import random
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from folders import Killed, before_each_step, edit_rows, score, snapshot, steps_taken, stop_training

import hyplib
from hyplib import HyplibError, code_hashes
from hyplib.config import RecipeSettings
from hyplib.data import hashes, images
from hyplib.files import locked, read_json
from hyplib.models import checkpoint
from hyplib.notebook import stored_tables
from hyplib.parameters import load_config
from hyplib.runs.run import Run
from hyplib.store.folder import RunFolder
from hyplib.training.recipes import RECIPES, Contrastive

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
from hyplib.config import StudyRow
from hyplib.notebook import stored_tables
from hyplib.parameters import load_config
from hyplib.runs.run import Run
from hyplib.runs.scoring import score_row
run = Run(load_config("tiny.yaml"))
def ask():
    for recipe in ("hanclip", "contrastive"):
        run.log(recipe)
        score_row(run, StudyRow(recipe=recipe), 0, ["short"])
exec(sys.argv[1])
ask()
"""

    def said(meanwhile=""):
        done = subprocess.run([sys.executable, "-c", script, meanwhile], check=True, capture_output=True, text=True)
        return done.stderr

    # This process has imported the loss before it is edited, and so still runs the old one.
    edit = "p = Path('hyplib/losses/hanclip.py'); p.write_text(p.read_text().replace('1 - at', '2 - 3 * at'))"
    assert "trains again" not in said(f"ask(); {edit}")
    first = hyplib.load("run/hanclip").fingerprint()

    for path in package.rglob("*.py"):
        path.write_text(path.read_text("utf-8").replace('"""\n\n', ' More words."""\n\n# A comment.\n', 1), "utf-8")
    replace_in(package / "evaluation/tasks.py", "\nSHUFFLES", "\nEDITED = 1\nSHUFFLES")
    remarks = said()
    assert "hanclip trains again, because its code changed (hyplib/losses/hanclip.py)" in remarks
    assert "Using the finished contrastive" in remarks
    assert len(list(Path("run/cells").glob("contrastive-*/scores/*"))) == 2
    assert first != hyplib.load("run/hanclip").fingerprint()
    assert first in [hyplib.load(folder).fingerprint() for folder in Path("run/cells").glob("hanclip-*")]


EVERY_RECIPE = set(RECIPES)


@pytest.mark.parametrize(
    ("file", "function", "retrained"),
    [
        ("geometry/kernels.py", "pairwise_distance", EVERY_RECIPE),
        ("models/blocks.py", "run_block", EVERY_RECIPE),
        ("training/loop.py", "learning_rate", EVERY_RECIPE),
        ("data/images.py", "open_image", EVERY_RECIPE),
        ("text/captions.py", "normalised", EVERY_RECIPE),
        ("losses/hyfl.py", "distillation", {"hyfl"}),
        ("text/negation.py", "negated_positive", {"hanclip"}),
        ("text/absence.py", "with_denial", {"absence"}),
        ("models/clause_vectors.py", "evidence", {"absence"}),
        ("text/clauses.py", "read_query", set()),
        ("text/captions.py", "later_windows", set()),
        ("models/queries.py", "clause_vectors", set()),
        ("models/export.py", "export", set()),
        ("models/checkpoint.py", "save", set()),
        ("training/tracking.py", "start_tracker", set()),
        ("data/readers.py", "read_records", set()),
        ("data/images.py", "check_images", set()),
        ("evaluation/ranking.py", None, set()),
        ("text/english.py", None, set()),
    ],
)
def test_an_edit_changes_the_keys_of_the_recipes_that_run_it(make_run, monkeypatch, file, function, retrained):
    jobs = [make_run().job(name) for name in RECIPES]
    before = [job.code_hashes() for job in jobs]
    path = code_hashes.PACKAGE / file
    source = path.read_text("utf-8")
    edited = source.replace(f"def {function}(", f"def {function}(edit, ") if function else f"{source}\nprint(1)"
    assert edited != source
    monkeypatch.setitem(code_hashes._SOURCES_AT_IMPORT, path, edited.encode())
    assert {job.recipe for job, old in zip(jobs, before, strict=True) if job.code_hashes() != old} == retrained


def test_the_key_holds_the_number_of_steps_and_not_the_rule_for_it(make_run, monkeypatch, capsys):
    by_epochs = {"steps": None, "epochs": 1}
    folder, steps = trained(make_run(contrastive=by_epochs))
    assert trained(make_run(contrastive={"steps": steps, "rows": 1000})) == (folder, 0)
    monkeypatch.setattr(RecipeSettings, "total_steps", lambda _, per_epoch: per_epoch + 1)
    assert trained(make_run(contrastive=by_epochs))[1] == steps + 1
    assert f"its number of steps changed, from {steps} to {steps + 1}" in capsys.readouterr().err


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
    assert trained(run)[1] == 0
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


@pytest.mark.parametrize("as_file", [False, True])
def test_a_file_that_a_custom_loss_reads_counts_and_its_docstring_does_not(make_run, tmp_path, capsys, as_file):
    source = f'''
def mine(batch, curvature):
    """First words."""
    return float(open({str(tmp_path / "weight.txt")!r}).read()) * batch["text"][:, 0].mean()
'''

    def steps(source, weight):
        (tmp_path / "weight.txt").write_text(weight)
        (file := tmp_path / "loss.py").write_text(source)
        linecache.clearcache()
        loss = f"{file}:mine" if as_file else runpy.run_path(str(file))["mine"]
        return trained(make_run(contrastive={"losses": {"mine": loss}}))[1]

    assert steps(source, "1") == 2
    assert steps("# A comment.\n" + source.replace("First words", "Others,\n    on two lines"), "1.0") == 0
    assert steps(source, "1.01") == 2 and "other loss terms on the first batch" in capsys.readouterr().err
    assert steps(source, "1") == 0
    assert steps(source.replace("    return", "    assert len(batch) < 1000\n    return"), "1") == 2


SCALE = 1.0


def _drift(batch, _):
    """Zero, with a zero gradient, until the student has left its teacher."""
    student, teacher = (torch.nn.functional.normalize(batch[role]) for role in ("short", "teacher_short"))
    return SCALE * (student - teacher).square().sum()


def _noisy(batch, _):
    return SCALE * (random.random() + np.random.rand() + torch.rand(())) * batch["text"].square().mean()


class _Callable:
    def __call__(self, batch, _):
        return SCALE * batch["text"][:, 0].mean()


class _Lift(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.drop = torch.nn.Dropout(0.5)

    def forward(self, features, modality):
        return SCALE * torch.nn.functional.normalize(self.drop(features), dim=-1)


class _Recipe(Contrastive):
    def weights(self):
        return {"contrastive": SCALE}


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("hyfl", {"losses": {"mine": _drift}, "stretch": 1}),
        ("contrastive", {"losses": {"mine": _noisy}}),
        ("contrastive", {"losses": {"mine": _Callable()}}),
        ("contrastive", {"losses": {"mine": functools.partial(_noisy)}}),
        ("contrastive", {"lift": _Lift}),
        (_Recipe, {}),
    ],
)
def test_a_global_that_custom_code_reads_counts(backbone, scenes, tmp_path, monkeypatch, recipe, settings):
    def steps(**more):
        with steps_taken() as taken:
            hyplib.train(recipe, scenes / "train.jsonl", backbone=backbone, out=tmp_path, steps=1, **settings, **more)
        return len(taken)

    assert [steps(), steps(), steps(micro_batch_size=3)] == [1, 0, 0]
    monkeypatch.setitem(globals(), "SCALE", 1.1)
    assert [steps(), steps()] == [1, 0]


def test_a_custom_metric_is_never_stale(make_run, monkeypatch):
    def mine(_, rows):
        return [SCALE / 2] * len(rows)

    run = make_run(benchmarks={"short": {"task": "retrieval", "path": "test.jsonl", "metrics": {"mine": mine}}})
    assert score(run, "pretrained", "short").metrics["mine"] == 50
    monkeypatch.setitem(globals(), "SCALE", 0.5)
    assert score(run, "pretrained", "short").metrics["mine"] == 25


@pytest.mark.parametrize("steps", [0, 2])
def test_a_reused_model_is_scored_on_validation_data_that_is_new(backbone, scenes, tmp_path, capsys, steps):
    def last_row(out, validation=None):
        with steps_taken() as taken:
            options = {"backbone": backbone, "out": tmp_path / out, "steps": steps, "validation": validation}
            log = hyplib.train("contrastive", scenes / "train.jsonl", **options).history["log"]
        return {name: value for name, value in (log or [{}])[-1].items() if "validation" in name}, len(taken)

    whole, part = scenes / "test.jsonl", {"path": scenes / "test.jsonl", "limit": 4}
    expected = [last_row(f"fresh{i}", validation)[0] for i, validation in enumerate([whole, part])]
    assert expected[0] != expected[1] != {}
    assert last_row("run") == ({}, steps)
    capsys.readouterr()
    assert last_row("run", whole) == (expected[0], 0) and "only its last step is scored" in capsys.readouterr().err
    assert last_row("fresh0", part) == (expected[1], 0)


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


def test_a_photos_hash_is_remembered_until_the_file_changes(tmp_path, monkeypatch):
    (photo := tmp_path / "a.png").write_bytes(b"one")
    read, digest, now = [], hashes.hash_image, time.time()
    monkeypatch.setattr(hashes, "hash_image", lambda path: read.append(path) or digest(path))
    monkeypatch.setattr(time, "time", lambda: now + 10)
    first = hashes.hash_files([str(photo)])
    assert hashes.hash_files([str(photo)]) == first and len(read) == 1
    stat = photo.stat()
    time.sleep(0.05)  # a tick of the file system's clock
    photo.write_bytes(b"two")
    os.utime(photo, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert hashes.hash_files([str(photo)]) != first


def test_a_changed_backbone_trains_again_and_a_moved_one_does_not(make_run, backbone, tmp_path, capsys):
    model = hyplib.load(backbone)
    checkpoint.save(model, tmp_path / "first")
    assert trained(make_run(backbone=str(tmp_path / "first")))[1] == 2
    assert trained(make_run(backbone=str(shutil.copytree(tmp_path / "first", tmp_path / "moved"))))[1] == 0
    model.text.inner.token_embedding.weight.data[7, 3] += 0.01
    checkpoint.save(model, tmp_path / "first")
    assert trained(make_run(backbone=str(tmp_path / "first")))[1] == 2
    assert "the backbone's weights changed" in capsys.readouterr().err


def lr_of(folder):
    return hyplib.load(folder).history["settings"]["lr"]


def test_the_recipes_folder_is_the_model_that_was_last_asked_for(backbone, scenes, tmp_path):
    for lr, expected_steps in [(1e-3, 1), (2e-3, 1), (1e-3, 0), (2e-3, 0)]:
        with steps_taken() as steps:
            model = hyplib.train("contrastive", scenes / "train.jsonl", backbone=backbone, out=tmp_path, steps=1, lr=lr)
        copy = hyplib.load(tmp_path / "contrastive")
        assert (len(steps), copy.history["settings"]["lr"]) == (expected_steps, lr)
        assert copy.fingerprint() == model.fingerprint() and len(copy.trained_on)
    assert (tmp_path / "contrastive/model.safetensors").stat().st_nlink == 2


def test_variants_and_studies_leave_the_recipes_folder_alone(make_run):
    run = make_run(contrastive={"lr": 1e-3})
    run.compare("04_first", "", {"a": {"recipe": "contrastive"}}, ["short"])
    assert not (run.folder / "contrastive").exists()
    run.log("contrastive")
    run.log("contrastive", lr=2e-3)
    make_run(contrastive={"lr": 3e-3}).compare("04_second", "", {"a": {"recipe": "contrastive"}}, ["short"])
    assert lr_of(run.folder / "contrastive") == 1e-3


def test_a_disk_without_hard_links_gets_a_plain_copy(make_run, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    folder, _ = trained(run := make_run())
    assert hyplib.load(run.folder / "contrastive").fingerprint() == hyplib.load(folder).fingerprint()


def test_a_model_whose_cell_was_deleted_lives_on_in_its_copy(make_run):
    trained(run := make_run(contrastive={"lr": 1e-3}))
    for asked, expected_steps in [(1e-3, 0), (2e-3, 2)]:
        shutil.rmtree(run.folder / "cells")
        assert trained(make_run(contrastive={"lr": asked}))[1] == expected_steps
    assert sorted(map(lr_of, (run.folder / "cells").iterdir())) == [1e-3, 2e-3]


@pytest.mark.parametrize("used_before", [False, True])
def test_a_model_that_the_user_saved_in_the_recipes_folder_is_not_replaced(make_run, backbone, used_before):
    run = make_run()
    original = trained(run)[0] if used_before else None
    checkpoint.save(hyplib.load(backbone), run.folder / "contrastive")
    before = snapshot(run.folder)
    with pytest.raises(HyplibError, match="holds files that hyplib did not train"):
        trained(make_run(contrastive={"lr": 1e-3}))
    assert snapshot(run.folder) == before
    assert not used_before or hyplib.load(original).history["step"] == 2


@pytest.mark.parametrize("files_copied", range(2))
def test_a_kill_while_copying_loses_nothing(make_run, monkeypatch, files_copied):
    trained(run := make_run(contrastive={"lr": 1e-3}))
    copies, copy = iter(range(files_copied)), shutil.copyfile

    def copy_until_killed(*arguments, **options):
        if next(copies, None) is None:
            raise Killed
        return copy(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(shutil, "copyfile", copy_until_killed)
        trained(make_run(contrastive={"lr": 2e-3}))
    with pytest.raises(HyplibError, match="no finished model"):
        hyplib.load(run.folder / "contrastive")
    for lr in (2e-3, 1e-3):
        assert trained(make_run(contrastive={"lr": lr}))[1] == 0 and lr_of(run.folder / "contrastive") == lr


@pytest.mark.parametrize("as_backbone", [False, True])
def test_force_loses_neither_notes_nor_the_model(make_run, as_backbone):
    folder, _ = trained(run := make_run())
    copy, first = run.folder / "contrastive", hyplib.load(folder).fingerprint()
    for place in (folder, copy):
        (place / "notes.txt").write_text("mine")
    for _ in range(2):
        assert trained(make_run(force=True, **{"backbone": str(copy)} if as_backbone else {}))[1] == 2
    assert {path.parent for path in run.folder.rglob("notes.txt")} == {folder, copy}
    assert hyplib.load(folder).fingerprint() == first and len(list(folder.parent.iterdir())) == 3
    assert ("started_from" in hyplib.load(copy).history) == as_backbone


def test_a_backbone_stays_the_same_while_its_folder_is_replaced(make_run):
    folder, _ = trained(first := make_run())
    run = make_run(backbone=str(first.folder / "contrastive"))
    trained(run)
    assert Run(run.config).pretrained().fingerprint() == hyplib.load(folder).fingerprint()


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
    reported[2] = trained(run := make_run(seed=2), other)[0]
    assert {seed: hyplib.load(folder).history["seed"] for seed, folder in reported.items()} == {0: 0, 1: 1, 2: 2}
    assert hyplib.load(run.folder / other).history["seed"] == load_config(run.folder / "params.yaml").seed == 2


def test_a_stopped_attempt_is_no_obstacle_and_resumes_later(make_run):
    stop_training(lambda: trained(make_run(contrastive={"lr": 9}, trainer={"save_every": 1})), 1)
    assert trained(make_run())[1] == 2
    assert trained(make_run(contrastive={"lr": 9}))[1] == 1


def test_each_model_keeps_the_record_of_its_machine(make_run, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("hyplib.runs.work.device_name", lambda _: "A100")
        folder, _ = trained(make_run())
    make_run().record()
    score(make_run(), "contrastive", "short")
    assert read_json(make_run().folder / "environment.json")["device"] == "A100"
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
    with RunFolder(tmp_path).lock("one"), pytest.raises(Timeout), locked(tmp_path / ".locks/one.lock", timeout=0):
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
    assert ["hanclip.alpha=0.5" in text for text in exported(hanclip={"alpha": 0.5})] == [True, True, False]
    assert not any("out of date" in text.lower().replace("_", " ") for text in exported())
    edit_rows(own_scenes / "test.jsonl", lambda _, row: {"caption": f"Now {row['caption']}"})
    csv, markdown, latex = exported()
    assert "out_of_date" in csv and "OUT OF DATE" in markdown and "OUT OF DATE" in latex.partition("\\caption")[2]


def test_a_model_of_other_data_does_not_outdate_a_table(make_run, backbone, scenes):
    """As in a run with a study of `contrastive` and notebook 07, which trains that recipe on data of its own."""
    run = make_run()
    run.record()
    run.compare("04_study", "", {"ours": {"recipe": "contrastive"}}, ["short"])
    settings = run.config.contrastive.model_dump(exclude={"data"})
    hyplib.train("contrastive", scenes / "far.jsonl", backbone=backbone, out=run.folder, **settings)
    run.record()
    assert "out_of_date" not in stored_tables(run.folder)["04_study"]
    assert load_config(run.folder / "params.yaml").benchmarks == run.config.benchmarks


def _ask_often(make_run, seed):
    for _ in range(15):
        assert trained(run := make_run(seed=seed))[0].parent == run.folder / "cells"


@pytest.mark.skipif(os.name != "posix", reason="forks")
def test_jobs_that_replace_one_copy_at_once_all_end_well(make_run):
    jobs = [multiprocessing.get_context("fork").Process(target=_ask_often, args=(make_run, seed)) for seed in range(3)]
    for job in jobs:
        job.start()
    assert [job.join() or job.exitcode for job in jobs] == [0, 0, 0]
    assert hyplib.load(make_run().folder / "contrastive").history["seed"] in range(3)
    assert len(list((make_run().folder / "cells").iterdir())) == 3
