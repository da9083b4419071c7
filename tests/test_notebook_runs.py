"""A notebook's parameters, in a real kernel: as a person changes them, and as Papermill does."""

import re

import nbformat
import papermill
import pytest
from folders import snapshot
from nbclient import NotebookClient

from hyplib.files import read_json
from hyplib.parameters import load_config, shipped


@pytest.fixture
def notebook_02(command):
    """Its parameters cell without the comment, its imports, and the cell that trains."""
    notebook = nbformat.read(shipped("notebooks") / "02_hyfl_distillation.ipynb", as_version=4)
    _, parameters, imports, *rest = notebook.cells
    parameters.source = parameters.source.partition("\n")[2].replace("extends = None", 'extends = "tiny.yaml"')
    notebook.cells = [parameters, imports, next(cell for cell in rest if 'model = run.model("hyfl")' in cell.source)]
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


@pytest.mark.parametrize("path", sorted(shipped("notebooks").glob("0[235678]*.ipynb")), ids=lambda path: path.stem)
def test_the_dry_run_counts_the_models_that_a_notebook_trains(command, monkeypatch, tmp_path, path):
    monkeypatch.setattr("plotly.graph_objects.Figure.show", lambda _: None)
    with (tmp_path / "tiny.yaml").open("a") as file:
        file.write("notebooks: [" + path.name[1] + "]\n")
    if path.name[1] in "58":  # these use the generated chains
        (tmp_path / "tiny.yaml").write_text(
            re.sub(r"root: .*", "scenes: {train: 16, test: 9}", (tmp_path / "tiny.yaml").read_text())
        )
    promised = re.search(r"Models for each seed: (\d+)", command("run", "tiny.yaml", "--dry-run")[1])[1]
    cells = [cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    cells[0] = 'extends = "tiny.yaml"'
    variables = {"In": cells[:1]}
    for cell in cells:
        if "UMAP" not in cell.replace("import UMAP", ""):  # it takes half a minute to compile, and trains nothing
            exec(cell.replace("from umap import UMAP", ""), variables)
    assert len(list((tmp_path / "run").rglob("model.safetensors"))) == int(promised)
