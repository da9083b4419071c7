"""All that format 1 stored still loads, is searched and resumes."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml
from folders import edit_rows, snapshot, steps_taken

import hyplib
from hyplib import HyplibError
from hyplib.files import FORMAT, read_json
from hyplib.models import backbones
from hyplib.models.checkpoint import read_resume
from hyplib.notebook import stored_tables
from hyplib.parameters import load_config
from hyplib.runs.report import write_report
from hyplib.runs.run import Run
from hyplib.search import Index

FIXTURES = Path(__file__).with_name("format1")
ROWS = {"pretrained": {}, "HyFL": {"recipe": "hyfl"}, "control": {"recipe": "hyfl", "geometry": "euclidean"}}
FINISHED = {".": ["hyfl", "contrastive"], "c8d55d0": ["hierarchy", "contrastive"]}
each_release = pytest.mark.parametrize("release", FINISHED, ids=["f058c3b", "c8d55d0"])


@pytest.fixture
def release():
    return "."


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch, release):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy") / release)


def opened(*overrides):
    return Run(load_config("tiny.yaml", ["out=run", *overrides]))


def expected(name):
    return json.loads(Path("expected.json").read_text())[name]


def all_weights():
    return {path.read_bytes() for path in Path("run").rglob("model.safetensors")}


@each_release
def test_finished_models_are_kept_on_request_and_stay_accepted(release):
    before = all_weights()
    fingerprints = {name: hyplib.load(f"run/{name}").fingerprint() for name in FINISHED[release]}
    with steps_taken() as steps:
        for keep in ("true", "false"):
            for name in FINISHED[release]:
                run = opened(f"keep={keep}")
                assert run.train(run.job(name)).parent == Path("run/cells")
                assert hyplib.load(f"run/{name}").fingerprint() == fingerprints[name]
    assert not steps and all_weights() == before
    assert "hyplib 0.1" in read_json(Path("run/contrastive/training.json"))["kept"][0]["change"]


def test_without_keep_a_finished_model_trains_again_and_the_old_one_stays():
    before, old = all_weights(), hyplib.load("run/hyfl").fingerprint()
    with steps_taken() as steps:
        opened("keep=true").items("short")  # its scenes
        opened("hyfl.variants=1").model("hyfl")
    assert steps == [0, 1] and before <= all_weights() and read_json(Path("run/hyfl/hyplib.json"))["format"] == FORMAT
    assert old in [hyplib.load(folder).fingerprint() for folder in Path("run/cells").glob("hyfl-*")]


@each_release
def test_a_half_trained_model_is_refused_until_it_is_kept(release):
    before, begun = snapshot(Path("run")), read_resume(Path("run/hanclip/resume.safetensors"))[0]["log"]
    with pytest.raises(HyplibError, match=r"half trained.*--keep"):
        opened().model("hanclip")
    assert snapshot(Path("run")) == before
    with steps_taken() as steps:
        log = opened("keep=true").log("hanclip")
    assert steps == [2, 3, 4, 5] and log[:2] == begun
    assert [row["loss"] for row in log] == pytest.approx(expected("hanclip"), rel=1e-3)
    assert hyplib.load("run/hanclip").history["step"] == 6


@each_release
def test_keep_accepts_no_other_data_and_no_other_settings(release):
    with steps_taken() as steps:
        opened("keep=true", "contrastive.lr=0.1").model("contrastive")
        manifest = Path(opened().config.data.root or "run/scenes", "train.jsonl")
        edit_rows(manifest, lambda i, _: {"caption": f"caption {i}"})
        opened("keep=true").model("contrastive")
    assert steps == [0, 1, 0, 1]
    with pytest.raises(HyplibError, match="its data changed") if release == "." else steps_taken() as steps:
        opened("keep=true").model("hanclip")
    assert release == "." or steps[0] == 0


def test_kept_models_give_the_scores_that_they_gave():
    table, run = stored_tables("run")["02_table"], opened("keep=true")
    run.record()
    with steps_taken() as steps:
        lines = run.compare("02_again", "", ROWS, ["long", "short", "mcq"])
    pd.testing.assert_series_equal(lines.value, table.value, atol=1e-4)
    assert not steps and "accepted with --keep" in Path("run/tables/02_again.md").read_text("utf-8")


@each_release
def test_the_report_shows_old_results_as_those_of_other_code(release):
    tables, run = stored_tables("run"), opened("keep=true")
    run.record()
    assert load_config("run/params.yaml", ["out=run", "keep=true"]) == run.config or release == "c8d55d0"
    assert "<b>Out of date:</b> A finding of the" in write_report(Path("run")).read_text("utf-8")
    for name, lines in stored_tables("run").items():
        pd.testing.assert_frame_equal(lines.drop(columns="out_of_date"), tables[name])


def test_parameters_that_no_longer_exist_are_dropped_from_an_old_folder():
    header, values = (text := Path("run/params.yaml").read_text()).partition("\n")[0], yaml.safe_load(text)
    values["benchmarks"]["mcq"]["calibration"], values["one_model"] = "bank", {"alpha": 0, "epochs": 7}
    cells = {"a": {"recipe": "absence", "alpha": 0}, "b": {"recipe": None, "alpha": 0}}
    values["ablations"]["studies"] = {
        "s": {"recipe": "hanclip", "benchmarks": ["mcq"], "set": {}, "sweep": {}, "cells": cells}
    }
    Path("old.yaml").write_text(f"{header}\n{yaml.safe_dump(values)}")
    config = load_config("old.yaml")
    assert config.one_model == {"epochs": 7}
    assert [cell.settings for cell in config.ablations.studies["s"].cells.values()] == [{}, {"alpha": 0}]


def test_a_figure_of_another_plotly_version_is_shown():
    path = next(Path("run/figures").glob("*.json"))
    (figure := json.loads(path.read_text()))["layout"]["template"]["data"]["newer_trace"] = [{"type": "newer_trace"}]
    path.write_text(json.dumps(figure))
    assert "Plotly.newPlot" in write_report(Path("run")).read_text("utf-8")


def test_the_first_releases_vectors_are_searched():
    model, photos = hyplib.load("run/hyfl"), [result["image"] for result in expected("search")]
    stored, fresh = Index.open(model, "vectors"), Index(model, photos, model.index_vectors(photos).cpu())
    for query in ("a dog", "a dog without a cat"):  # a denial's scores have been corrected since they were recorded
        assert stored.search(query)["results"] == [pytest.approx(x, abs=1e-4) for x in fresh.search(query)["results"]]
    with pytest.raises(HyplibError, match="another model"):
        Index.open(hyplib.load("run/contrastive"), "vectors")


@pytest.mark.parametrize("release", ["c8d55d0"])
@pytest.mark.parametrize("folder", ["run/hierarchy", "run/contrastive", "from_hub"])
def test_the_second_releases_models_and_vectors_answer_as_they_did(folder, monkeypatch):
    monkeypatch.setattr(backbones, "_download_repository", lambda *_: Path("../backbone"))
    model, answer = hyplib.load(folder), expected(Path(folder).name)
    photos = [result["image"] for result in answer]
    for index in (Index.open(model, f"vectors/{Path(folder).name}"), Index.build(model, photos)):
        assert index.search("a dog")["results"] == [pytest.approx(result, abs=1e-4) for result in answer]
