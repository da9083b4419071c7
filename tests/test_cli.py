import json
import shutil
import subprocess
import sys

import nbformat
import pytest
import yaml

from hyplib import cli
from hyplib.parameters import shipped


@pytest.fixture
def hyplib(monkeypatch, capsys, parameters, tmp_path):
    """Runs a command in a folder that holds `tiny.yaml`, and gives its exit status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYPLIB_STARTED", "")  # the runner sets it, and the fixture restores it
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(parameters))

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["hyplib", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, capsys.readouterr().out

    return call


def test_help_imports_nothing_heavy():
    code = "import sys, hyplib.cli; assert not {'torch', 'pandas', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_train_eval_search_embed_export(hyplib, scenes, tmp_path):
    assert hyplib("train", "tiny.yaml", "hyfl", "--set", "hyfl.lr=1e-4", "--out", "mine")[0] == 0
    answer = json.loads(hyplib("eval", "mine/hyfl", "mcq", scenes / "mcq.csv", "--scorer", "clauses", "--json")[1])
    assert (
        {"accuracy", "affirmed", "negated", "hybrid", "shuffled_images"}
        <= answer["metrics"].keys()
        == answer["intervals"].keys()
    )
    assert (
        "drop50_r1"
        in hyplib(
            "eval", "mine/hyfl", "long-retrieval", scenes / "test.jsonl", "--perturb", "drop50", "--set", "limit=4"
        )[1]
    )
    assert json.loads(hyplib("check", scenes / "train.jsonl", "--json")[1])["records"] == 16
    assert hyplib("embed", "mine/hyfl", scenes / "images", "vectors")[0] == 0
    live, stored = (
        json.loads(hyplib("search", "mine/hyfl", where, "no dog", "--top", 3, "--json", "--page", "page.html")[1])
        for where in (scenes / "images", "vectors")
    )
    assert live["results"] == stored["results"] and len(live["results"]) == 3 and (tmp_path / "page.html").is_file()
    assert hyplib("export", "mine/hyfl", "exported", "--format", "open_clip")[0] == 0
    assert "lr was 0.0001" in hyplib("train", "tiny.yaml", "hyfl", "--out", "mine")[0]


def test_one_cell_runs_alone(hyplib, tmp_path):
    assert hyplib("cell", "tiny.yaml")[1].splitlines()[1] == "1\thyfl_terms\tno long\tseed 0"
    assert "t2i_r1" in json.loads(hyplib("cell", "tiny.yaml", 1)[1])["long"]
    assert len(list((tmp_path / "run" / "cells").iterdir())) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "tiny.yaml", "--set", "hyfl.rl=1"], "Unknown parameter hyfl.rl"),
        (["run", "tiny.yaml", "--set", "seed"], "KEY=VALUE"),
        (["run", "tiny.yaml", "--only", "09"], "notebooks"),
        (["run", "tiny.yaml", "--set", "backbone=nobody/nothing"], "nobody/nothing"),
        (["run", "tiny.yaml", "--set", "device=abacus"], "abacus"),
        (["run", "tiny.yaml", "--set", "hanclip.templates=none.txt"], "none.txt is missing"),
        (["run", "photos"], "--set data.root="),
        (["train", "tiny.yaml", "hifl"], "Did you mean 'hyfl'"),
        (["eval", "any", "retreival", "data"], "'retrieval'"),
        (["eval", "any", "mcq", "none.csv"], "none.csv is missing"),
        (["cell", "tiny.yaml", 99], "no cell 99"),
    ],
)
def test_a_mistake_is_one_message_before_any_work(hyplib, arguments, message, tmp_path):
    status, output = hyplib(*arguments)
    assert message in status and not output and not list(tmp_path.rglob("*.safetensors"))


def test_init_overwrites_nothing(hyplib, tmp_path):
    hyplib("init", "course")
    assert len(list((tmp_path / "course/notebooks").glob("*.ipynb"))) == 7
    (tmp_path / "course/params/quick.yaml").write_text("mine")
    hyplib("init", "course")
    assert (tmp_path / "course/params/quick.yaml").read_text() == "mine"


def test_a_failing_notebook_is_named_and_finished_work_stays(hyplib, tmp_path):
    (tmp_path / "notebooks").mkdir()
    shutil.copy(shipped("notebooks") / "04_ablations.ipynb", tmp_path / "notebooks")
    notebook = nbformat.read(tmp_path / "notebooks/04_ablations.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("1 / 0"))
    nbformat.write(notebook, tmp_path / "notebooks/04_ablations.ipynb")
    status, _ = hyplib(
        "run",
        "tiny.yaml",
        "--only",
        "04",
        "--set",
        "ablations.studies={a: {recipe: hyfl, benchmarks: [long], sweep: {radius: [1.2, 2]}}}",
    )
    assert "04_ablations.ipynb failed in cell" in status and "ZeroDivisionError" in status
    assert (tmp_path / "run/hyfl/model.safetensors").is_file() and "radius=2" in (
        tmp_path / "run/report.html"
    ).read_text("utf-8")


@pytest.mark.parametrize("path", sorted(shipped("notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_committed_notebook_has_run(path):
    """nbval passes a cell that never ran, and GitHub shows no figure that lacks a PNG."""
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    figures = [
        output.data
        for cell in cells
        for output in cell.outputs
        if "application/vnd.plotly.v1+json" in output.get("data", {})
    ]
    assert figures and all("image/png" in figure for figure in figures)
