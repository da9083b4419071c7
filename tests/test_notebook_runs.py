"""A notebook's parameters, in a real kernel: as a person changes them, and as Papermill does."""

import re
from pathlib import Path

import nbformat
import papermill
import pytest
from folders import snapshot
from nbclient import NotebookClient
from pretend_gpu import pretend_gpu

from hyplib.files import read_json
from hyplib.notebook import start
from hyplib.parameters import load_config, shipped


@pytest.fixture
def notebook_02(command):
    """Its parameters cell without the comment, its imports, and the cell that trains."""
    notebook = nbformat.read(shipped("notebooks") / "02_hyfl_distillation.ipynb", as_version=4)
    _, parameters, imports, *rest = notebook.cells
    parameters.source = parameters.source.partition("\n")[2].replace("extends = None", 'extends = "tiny.yaml"')
    notebook.cells = [parameters, imports, next(cell for cell in rest if 'model = run.view("hyfl")' in cell.source)]
    return notebook


def test_a_changed_value_trains_beside_the_old_model_but_papermill_refuses(notebook_02, tmp_path):
    first, imports, training = notebook_02.cells
    sources = [first.source.replace("hyfl = {}", 'hyfl = {"lr": 1e-3}'), imports.source, training.source]
    session = nbformat.v4.new_notebook(cells=[*notebook_02.cells, *map(nbformat.v4.new_code_cell, sources)])
    NotebookClient(session, kernel_name="python3").execute()
    (changed,) = (tmp_path / "run/cells").iterdir()
    rates = [read_json(path / "hyplib.json")["history"]["settings"]["lr"] for path in (tmp_path / "run/hyfl", changed)]
    assert rates == [load_config("run/params.yaml").hyfl.lr, 1e-3] == [1e-2, 1e-3]

    before = snapshot(tmp_path / "run")
    with pytest.raises(papermill.PapermillExecutionError, match=r"lr was 0\.01 and is now 0\.002"):
        papermill.execute_notebook(notebook_02, None, {"hyfl": {"lr": 2e-3}}, kernel_name="python3")
    assert snapshot(tmp_path / "run") == before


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
def test_a_notebook_and_its_solutions_run_on_a_pretend_gpu_and_it_trains_what_the_dry_run_counts(
    command, without_kernel, tmp_path, path
):
    tiny = tmp_path / "tiny.yaml"
    tiny.write_text(tiny.read_text().replace("device: cpu", "device: auto") + f"notebooks: [{path.name[1]}]\n")
    if path.name[1] in "58":  # these use the generated chains
        tiny.write_text(re.sub(r"root: .*", "scenes: {train: 16, test: 9}", tiny.read_text()))
    promised = re.search(r"Models for each seed: (\d+)", command("run", "tiny.yaml", "--dry-run")[1])[1]
    notebook = nbformat.read(path, as_version=4)
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    exercises = notebook.cells[-1].source
    solutions = re.findall(r"```python\n(.*?)```", exercises, re.DOTALL)
    assert len(solutions) == exercises.count("<summary>Solution") >= 2
    cells[0] = cells[0] if path.name[1] == "1" else 'extends = "tiny.yaml"'
    variables = {"In": cells[:1]}
    with pretend_gpu() as gpu:
        for cell in cells:
            exec(cell, variables)
        assert len(list((tmp_path / "run").rglob("model.safetensors"))) == int(promised)
        for solution in solutions:
            exec(solution, variables)
    assert gpu.used or path.name[1] == "1"  # the first has no model
