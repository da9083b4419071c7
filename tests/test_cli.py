import json
import shutil
import subprocess
import sys

import nbformat
import pytest

from hyplib.parameters import shipped


def test_no_commands_help_imports_torch():
    code = """
import sys
from typer.main import get_command
from typer.testing import CliRunner
from hyplib.cli import app
pages = {name: CliRunner().invoke(app, [name, "--help"]) for name in get_command(app).commands}
assert len(pages) > 10 and not any(page.exit_code for page in pages.values())
assert "hanclip" in pages["train"].output and "long-retrieval" in pages["eval"].output
assert not {"torch", "pandas", "numpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_train_eval_search_embed_export(command, scenes, tmp_path):
    assert command("train", "tiny.yaml", "hyfl", "--set", "hyfl.lr=1e-4", "--out", "mine")[0] == 0
    answer = json.loads(command("eval", "mine/hyfl", "mcq", scenes / "mcq.csv", "--scorer", "clauses", "--json")[1])
    assert (
        {"accuracy", "affirmed", "negated", "hybrid", "shuffled_images"}
        <= answer["metrics"].keys()
        == answer["intervals"].keys()
    )
    assert (
        "drop50_r1"
        in command(
            "eval", "mine/hyfl", "long-retrieval", scenes / "test.jsonl", "--perturb", "drop50", "--set", "limit=4"
        )[1]
    )
    assert json.loads(command("check", scenes / "train.jsonl", "--json")[1])["records"] == 16
    assert command("embed", "mine/hyfl", scenes / "images", "vectors")[0] == 0
    live, stored = (
        json.loads(command("search", "mine/hyfl", where, "no dog", "--top", 3, "--json", "--page", "page.html")[1])
        for where in (scenes / "images", "vectors")
    )
    assert live["results"] == stored["results"] and len(live["results"]) == 3 and (tmp_path / "page.html").is_file()
    assert command("export", "mine/hyfl", "exported", "--format", "open_clip")[0] == 0


def test_one_cell_runs_alone(command, tmp_path):
    assert command("cell", "tiny.yaml")[1].splitlines()[2] == "2\thyfl_terms\tno long\tseed 0"
    assert "t2i_r1" in json.loads(command("cell", "tiny.yaml", 2)[1])["long"]
    assert len(list((tmp_path / "run" / "cells").iterdir())) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "tiny.yaml", "--set", "hyfl.rl=1"], "Unknown parameter hyfl.rl"),
        (["run", "tiny.yaml", "--set", "seed"], "KEY=VALUE"),
        (["run", "tiny.yaml", "--only", "10"], "notebooks"),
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
def test_a_mistake_is_one_message_before_any_work(command, arguments, message, tmp_path):
    status, output = command(*arguments)
    assert message in status and not output and not list(tmp_path.rglob("*.safetensors"))


def test_init_overwrites_nothing(command, tmp_path):
    command("init", "course")
    assert len(list((tmp_path / "course/notebooks").glob("*.ipynb"))) == 9
    (tmp_path / "course/params/quick.yaml").write_text("mine")
    command("init", "course")
    assert (tmp_path / "course/params/quick.yaml").read_text() == "mine"


def test_a_failing_notebook_is_named_and_finished_work_stays(command, tmp_path):
    (tmp_path / "notebooks").mkdir()
    shutil.copy(shipped("notebooks") / "04_ablations.ipynb", tmp_path / "notebooks")
    notebook = nbformat.read(tmp_path / "notebooks/04_ablations.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("1 / 0"))
    nbformat.write(notebook, tmp_path / "notebooks/04_ablations.ipynb")
    status, _ = command(
        "run",
        "tiny.yaml",
        "--only",
        "04",
        "--set",
        "ablations.studies={a: {recipe: hyfl, benchmarks: [long], sweep: {radius: [1.2, 2]}}}",
    )
    assert "04_ablations.ipynb failed in cell" in status and "ZeroDivisionError" in status
    assert len(list(tmp_path.glob("run/cells/hyfl-*/model.safetensors"))) == 2
    assert "radius=2" in (tmp_path / "run/report.html").read_text("utf-8")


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
