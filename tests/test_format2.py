"""All that format 2 stored still loads, is searched and resumes."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from folders import edit_rows, snapshot, steps_taken

import hyplib
from hyplib import HyplibError
from hyplib.models.checkpoint import read_resume
from hyplib.notebook import stored_tables
from hyplib.parameters import load_config
from hyplib.runs.report import write_report
from hyplib.runs.run import Run
from hyplib.search import Index

TESTS = Path(__file__).parent
EXPECTED = json.loads((TESTS / "format2/expected.json").read_text())
ROWS = {"pretrained": {}, "HyFL": {"recipe": "hyfl"}, "control": {"recipe": "hyfl", "geometry": "euclidean"}}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(TESTS / "format1/backbone", tmp_path / "format1/backbone")
    monkeypatch.chdir(shutil.copytree(TESTS / "format2", tmp_path / "format2"))


def opened(*overrides, file="tiny.yaml"):
    return Run(load_config(file, ["out=run", *overrides]))


def weights_and_scores():
    return {path.read_bytes() for pattern in ("model.safetensors", "scores/*") for path in Path("run").rglob(pattern)}


@pytest.mark.parametrize("file", ["tiny.yaml", "run/params.yaml"])
@pytest.mark.parametrize("recipe", ["hyfl", "contrastive"])
def test_a_finished_model_is_kept_on_request_and_stays_accepted(recipe, file):
    before, fingerprint = weights_and_scores(), hyplib.load(f"run/{recipe}").fingerprint()
    with steps_taken() as steps:
        for keep in ("true", "false"):
            assert opened(f"keep={keep}", file=file).model(recipe).fingerprint() == fingerprint
    assert not steps and weights_and_scores() == before
    assert hyplib.load(f"run/{recipe}").fingerprint() == fingerprint


@pytest.mark.parametrize("change", ["keep=false", "hyfl.lr=0.1"])
def test_a_new_model_takes_the_recipes_folder_and_the_old_one_moves_whole_into_cells(change):
    Path("run/hyfl/notes.txt").write_text("mine")
    before, fingerprint = weights_and_scores(), hyplib.load("run/hyfl").fingerprint()
    opened("keep=true").items("short")  # its scenes
    with steps_taken() as steps:
        new = opened(change).model("hyfl")
    (notes,) = Path("run/cells").rglob("notes.txt")
    assert steps == [0, 1] and before <= weights_and_scores()
    assert hyplib.load(notes.parent).fingerprint() == fingerprint
    assert hyplib.load("run/hyfl").history == new.history


@pytest.mark.parametrize(("alpha", "folder"), [(1, "run/hanclip"), (2, "run/cells/hanclip-5e0b12162b")])
def test_a_half_trained_model_is_refused_until_it_is_kept(alpha, folder):
    before, begun = snapshot(Path("run")), read_resume(Path(folder, "resume.safetensors"))[0]["log"]
    with pytest.raises(HyplibError, match=r"half trained.*--keep"):
        opened().log("hanclip", alpha=alpha)
    assert snapshot(Path("run")) == before
    with steps_taken() as steps:
        log = opened("keep=true").log("hanclip", alpha=alpha)
    assert steps == [2, 3, 4, 5] and log[:2] == begun
    assert [row["loss"] for row in log] == pytest.approx(EXPECTED[f"hanclip, alpha {alpha}"], rel=1e-3)


def test_a_job_that_began_under_the_former_default_alpha_keeps_it_and_a_new_folder_does_not():
    with steps_taken() as steps:
        logs = [opened(f"keep={keep}").log("hanclip") for keep in ("true", "false")]
    assert steps == [2, 3, 4, 5] and logs[0] == logs[1]
    assert [row["loss"] for row in logs[0]] == pytest.approx(EXPECTED["hanclip, alpha 1"], rel=1e-3)
    assert opened("hanclip.alpha=3").config.hanclip.alpha == 3
    opened("out=new", "hanclip.alpha=1").log("hanclip")
    assert opened("out=new", "keep=true").config.hanclip.alpha == 10


def test_keep_accepts_no_other_data_settings_or_number_of_steps():
    with steps_taken() as steps:
        opened("keep=true", "hanclip.epochs=1").log("hanclip")
        opened("keep=true", "contrastive.steps=1").log("contrastive")
        opened("keep=true", "contrastive.lr=0.1").log("contrastive")
        edit_rows(Path("run/scenes/train.jsonl"), lambda i, _: {"caption": f"caption {i}"})
        opened("keep=true").log("contrastive")
    assert steps == [0, 1, 0, 0, 1, 0, 1]


@pytest.mark.parametrize("scores_are_stored", [True, False])
def test_kept_models_give_the_scores_that_they_gave(scores_are_stored):
    for folder in [] if scores_are_stored else list(Path("run").rglob("scores")):
        shutil.rmtree(folder)
    table, before = stored_tables("run")["02_table"], weights_and_scores()
    with steps_taken() as steps:
        lines = opened("keep=true").compare("02_again", "", ROWS, ["long", "short", "mcq"])
    pd.testing.assert_series_equal(lines.value, table.value, atol=1e-4)
    assert not steps and (weights_and_scores() == before) == scores_are_stored
    assert hyplib.load("run/hyfl").history["step"] == 2


def test_the_report_shows_old_results_as_those_of_other_code():
    table = stored_tables("run")["02_table"]
    assert "<b>Out of date:</b> A finding of the third release." in write_report(Path("run")).read_text("utf-8")
    pd.testing.assert_frame_equal(stored_tables("run")["02_table"], table.assign(out_of_date="code"))


@pytest.mark.parametrize("folder", ["run/hyfl", "export"])
def test_models_vectors_and_exports_answer_as_they_did(folder):
    model, photos = hyplib.load(folder), [result["image"] for result in EXPECTED["search"]]
    for index in [Index.build(model, photos), *([Index.open(model, "vectors")] if folder == "run/hyfl" else [])]:
        assert index.search("a dog")["results"] == [pytest.approx(x, abs=1e-4) for x in EXPECTED["search"]]
