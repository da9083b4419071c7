"""What was written against the first release, or stored with it, still works."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import hyplib
from hyplib.evaluation.benchmark import PART_REVISIONS
from hyplib.notebook import Notebook, stored_tables
from hyplib.parameters import load_config
from hyplib.runs.report import write_report
from hyplib.search import Index

FIXTURES = Path(__file__).with_name("format1")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
ROWS = {"pretrained": {}, "HyFL": {"recipe": "hyfl"}, "control": {"recipe": "hyfl", "geometry": "euclidean"}}


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    return Notebook(load_config("tiny.yaml", ["out=run"]))


def stored_files():
    kinds = ("*.safetensors", "hyplib.json", "training.json", "scores/*", "scenes/**/*.*")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for kind in kinds for path in Path("run").rglob(kind)}


def test_models_scores_and_scenes_are_reused(released):
    before, table = stored_files(), stored_tables("run")["02_table"]
    released.record()
    lines = released.compare("02_again", "", ROWS, ["long", "short", "mcq"])
    released.model("contrastive")
    assert stored_files() == before
    pd.testing.assert_series_equal(lines.value, table.value, atol=1e-4)


def test_a_half_trained_model_resumes(released):
    assert [step["loss"] for step in released.log("hanclip")] == pytest.approx(EXPECTED["hanclip"], rel=1e-3)
    assert released.log("hanclip")[:2] == resumed_from()["log"]


def resumed_from():
    from safetensors import safe_open

    with safe_open(FIXTURES / "run/hanclip/resume.safetensors", "pt") as file:
        return json.loads(file.metadata()["progress"])


def test_the_report_is_current(released):
    assert load_config("run/params.yaml", ["out=run", f"notebooks={released.config.notebooks}"]) == released.config
    page = write_report(Path("run")).read_text("utf-8")
    assert "A finding of the first release." in page and 'class="stale"' not in page


def test_a_figure_of_another_plotly_version_is_shown(released):
    path = next(Path("run/figures").glob("*.json"))
    (figure := json.loads(path.read_text()))["layout"]["template"]["data"]["newer_trace"] = [{"type": "newer_trace"}]
    path.write_text(json.dumps(figure))
    assert "Plotly.newPlot" in write_report(Path("run")).read_text("utf-8")


def test_stored_vectors_are_searched(released):
    model, photos = hyplib.load("run/hyfl"), [result["image"] for result in EXPECTED["search"]]
    stored, fresh = Index.open(model, "vectors"), Index(model, photos, model.index_vectors(photos).cpu())
    for query in ("a dog", "a dog without a cat"):  # a denial's scores have been corrected since they were recorded
        assert stored.search(query)["results"] == [pytest.approx(x, abs=1e-4) for x in fresh.search(query)["results"]]


@pytest.mark.parametrize(("part", "way"), [("clauses", "scorer"), ("windows", "overflow")])
def test_a_revised_part_measures_only_its_own_scores_again(released, monkeypatch, part, way):
    rows = {"plain": {}, part: {way: part}}
    released.compare("02_again", "", rows, ["long"])
    before = stored_files()
    monkeypatch.setitem(PART_REVISIONS, part, 99)
    released.compare("02_again", "", rows, ["long"])
    assert len(stored_files()) == len(before) + 1


def test_stored_scores_get_the_corrected_intervals(released):
    stored = released.compare("02_again", "", ROWS, ["long", "mcq"])
    for scores in list(Path("run").rglob("scores")):
        shutil.rmtree(scores)
    fresh = Notebook(released.config).compare("02_again", "", ROWS, ["long", "mcq"])
    pd.testing.assert_frame_equal(stored, fresh, atol=1e-3)


def test_findings_go_out_of_date_with_their_model(released):
    Path("run/hyfl/model.safetensors").unlink()
    released.model("hyfl")
    assert "<b>Out of date:</b> A finding of the first release." in write_report(Path("run")).read_text("utf-8")


def test_a_comment_a_new_field_and_a_new_setting_change_nothing(released):
    package = shutil.copytree(Path(hyplib.__file__).parent, "hyplib")
    for path in Path(package).rglob("*.py"):
        text = path.read_text("utf-8")
        if path.name == "config.py":
            text = re.sub(r"(class \w+\((Section|Source)\):\n(    \"\"\".*\n)?)", r"\1    newer: int = 0\n", text)
        if path.name == "records.py":
            text = text.replace("    row: int", "    chain: tuple = ()\n    row: int", 1)
        path.write_text(text + "# A comment.\n", "utf-8")
    before = stored_files()
    code = f"""
from hyplib.data.records import Record
from hyplib.notebook import Notebook
from hyplib.parameters import load_config
from hyplib.runs.report import write_report
run = Notebook(load_config("tiny.yaml", ["out=run"]))
assert Record("a").chain == () and run.config.hyfl.newer == run.config.benchmarks["long"].newer == 0
run.compare("02_again", "", {ROWS}, ["long", "short", "mcq"])
run.model("contrastive")
run.record()
assert 'class="stale"' not in write_report(run.folder).read_text("utf-8")
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert stored_files() == before


def test_a_raised_revision_trains_scores_and_draws_again(released, monkeypatch):
    before = stored_files()
    monkeypatch.setattr("hyplib.training.recipes.hyfl.HyFL.revision", 2)
    monkeypatch.setattr("hyplib.evaluation.benchmark.REVISION", 2)
    monkeypatch.setattr("hyplib.data.scenes.REVISION", 2)
    released.compare("02_again", "", ROWS, ["short"])
    assert len(list(Path("run").glob("hyfl.earlier-*"))) == 1
    assert len(list(Path("run/cells").glob("pretrained-*/scores/short-*"))) == 2
    assert stored_files()[Path("run/scenes/scenes.json")][0] != before[Path("run/scenes/scenes.json")][0]
