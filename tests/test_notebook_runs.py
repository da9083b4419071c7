"""A notebook's parameters, in a real kernel: as a person changes them, and as Papermill does."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import papermill
import pytest
from folders import steps_taken
from nbclient import NotebookClient
from pretend_gpu import pretend_gpu

from hyplib import HyplibError
from hyplib.files import read_json
from hyplib.notebook import PARAMETERS, start
from hyplib.parameters import NOTEBOOKS, load_config, shipped
from hyplib.runs.preflight import notebook_path


@pytest.fixture
def notebook_02(command):
    """Its parameters cell without the comment, its imports, and the cell that trains."""
    notebook = nbformat.read(shipped("notebooks") / "02_hyfl_distillation.ipynb", as_version=4)
    _, parameters, imports, *rest = notebook.cells
    parameters.source = parameters.source.partition("\n")[2].replace("extends = None", 'extends = "tiny.yaml"')
    notebook.cells = [parameters, imports, next(cell for cell in rest if 'model = run.view("hyfl")' in cell.source)]
    return notebook


def rate_in(folder):
    return read_json(folder / "hyplib.json")["history"]["settings"]["lr"]


def test_a_value_that_is_changed_by_hand_trains_another_model_and_remarks_are_not_red(notebook_02, tmp_path):
    first, imports, training = (cell.source for cell in notebook_02.cells)
    sources = [imports, training, first.replace("hyfl = None", 'hyfl = {"lr": 1e-2}'), imports, training]
    notebook_02.cells += map(nbformat.v4.new_code_cell, sources)
    NotebookClient(notebook_02, kernel_name="python3").execute()
    assert sorted(map(rate_in, (tmp_path / "run/cells").iterdir())) == [1e-3, 1e-2]
    assert rate_in(tmp_path / "run/hyfl") == load_config("run/params.yaml").hyfl.lr == 1e-2

    streams = [output for cell in notebook_02.cells[2:] for output in cell.outputs if "name" in output]
    assert {stream.name for stream in streams} == {"stdout"}
    assert "Using the finished hyfl" in "".join(stream.text for stream in streams)


def test_papermill_sweeps_with_overrides_and_finds_the_file_that_its_own_extends(notebook_02, tmp_path):
    (tmp_path / "params").mkdir()
    (tmp_path / "params/base.yaml").write_text((tmp_path / "tiny.yaml").read_text())
    (tmp_path / "params/mine.yaml").write_text("extends: base\nseed: 3\nhyfl: {lora_rank: 2}")
    nbformat.write(notebook_02, "in.ipynb")
    command = [sys.executable, "-m", "papermill", "in.ipynb", "out.ipynb", "-f", "params/mine.yaml"]
    subprocess.run([*command, "-p", "overrides", "hyfl.lr=2e-3"], check=True)
    assert load_config("run/params.yaml", [f"out={tmp_path / 'run'}"]) == load_config("params/mine", ["hyfl.lr=2e-3"])
    assert rate_in(tmp_path / "run/hyfl") == 2e-3
    printed = "".join(output.get("text", "") for output in nbformat.read("out.ipynb", 4).cells[2].outputs)
    assert "params/base.yaml" in printed and "hyfl.lora_rank=2" in printed and "hyfl.lr=0.002" in printed


@pytest.mark.parametrize("name", NOTEBOOKS.values())
def test_papermill_knows_every_parameter(name):
    assert set(papermill.inspect_notebook(shipped("notebooks") / name)) == set(PARAMETERS)


def test_a_teacher_gets_the_exercises_without_their_solutions(command, tmp_path):
    command("init", "course", "--no-solutions")
    for name in NOTEBOOKS.values():
        ours, theirs = (nbformat.read(x / name, 4) for x in (shipped("notebooks"), tmp_path / "course/notebooks"))
        assert ours.cells[:-1] == theirs.cells[:-1]
        questions = [re.findall(r"^\*\*\d\.\*\* .*", x.cells[-1].source, re.MULTILINE) for x in (ours, theirs)]
        assert questions[0] == questions[1] != [] and not re.search("Solution|```|details", theirs.cells[-1].source)


def test_an_extends_that_may_mean_two_files_is_refused(command, tmp_path):
    command("init", ".")
    variables = {"extends": "quick"}
    assert start(dict(variables)).config.name == "quick"
    (tmp_path / "params/quick.yaml").write_text("seed: 5")
    with pytest.raises(HyplibError, match=r"may mean params/quick\.yaml or"):
        start(variables)


def test_only_the_shipped_names_run(command, tmp_path):
    (tmp_path / "notebooks").mkdir()
    for name in ("01_my_etl.ipynb", "01_geometry-Copy1.ipynb", "02_hyfl_distillation.ipynb"):
        shutil.copy(shipped("notebooks") / NOTEBOOKS[1], tmp_path / "notebooks" / name)
    assert notebook_path(1, Path("run")) == shipped("notebooks") / "01_geometry.ipynb"
    assert notebook_path(2, Path("run")) == Path("notebooks/02_hyfl_distillation.ipynb")


def run_cells(cells, variables):
    for cell in cells:
        exec(cell, variables)


def code_cells(path):
    cells = [cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    return [cells[0].replace("extends = None", 'extends = "tiny.yaml"'), *cells[1:]]


def test_a_copied_folder_trains_nothing_in_notebook_07(command, without_kernel, tmp_path, monkeypatch):
    tiny = tmp_path / "tiny.yaml"
    tiny.write_text(
        re.sub(r"root: .*", "scenes: {train: 16, test: 9}", re.sub("out: .*", "out: run", tiny.read_text()))
    )
    run_cells(cells := code_cells(shipped("notebooks") / NOTEBOOKS[7]), {})
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}_copy")))
    shutil.rmtree(tmp_path / "run")
    with steps_taken() as steps:
        run_cells(cells, {})
    assert not steps


@pytest.mark.parametrize("beside", [".", "notebooks"])
def test_a_typed_path_starts_at_the_project_or_beside_the_notebook(command, monkeypatch, tmp_path, beside):
    (tmp_path / "notebooks").mkdir()
    (photos := tmp_path / beside / "shop" / "photos").mkdir(parents=True)
    (manifest := photos.with_name("products.csv")).touch()
    monkeypatch.chdir(tmp_path / "notebooks")
    typed = {"manifest": Path("shop/products.csv"), "images": "shop/photos", "query": "shop"}
    own = start({"extends": "tiny.yaml", "own_data": typed}).config.own_data
    assert (Path(own.manifest).resolve(), Path(own.images).resolve(), own.query) == (manifest, photos, "shop")


@pytest.mark.parametrize("path", sorted(shipped("notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_and_its_solutions_run_twice_on_a_pretend_gpu_and_it_trains_what_the_dry_run_counts(
    command, without_kernel, tmp_path, path
):
    tiny = tmp_path / "tiny.yaml"
    tiny.write_text(tiny.read_text().replace("device: cpu", "device: auto") + f"notebooks: [{path.name[1]}]\n")
    if path.name[1] in "58":  # these use the generated chains
        tiny.write_text(re.sub(r"root: .*", "scenes: {train: 16, test: 9}", tiny.read_text()))
    promised = re.search(r"Models for each seed: (\d+)", command("run", "tiny.yaml", "--dry-run")[1])[1]
    notebook = nbformat.read(path, as_version=4)
    exercises = notebook.cells[-1].source
    solutions = re.findall(r"```python\n(.*?)```", exercises, re.DOTALL)
    assert len(solutions) == exercises.count("<summary>Solution") >= 2
    variables = {}
    with pretend_gpu() as gpu:
        run_cells([cell for cell in code_cells(path) for _ in range(2)], variables)  # each cell twice in a row
        first = variables["run"].config
        assert len(list((tmp_path / "run").glob("cells/*/model.safetensors"))) == int(promised)
        run_cells(solutions, variables)
        run_cells(code_cells(path)[:0:-1], variables)  # out of order, which ends with `start`
    assert variables["run"].config == first
    assert gpu.used or path.name[1] == "1"  # the first has no model
