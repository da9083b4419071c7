"""A run's notebooks share a kernel, and must behave as if each had its own."""

import json
from contextlib import closing

import nbformat
import psutil
import pytest

from hyplib.errors import HyplibError
from hyplib.parameters import shipped
from hyplib.runs.kernel import SHIPPED_CODE, SharedKernel, code_digest
from hyplib.runs.runner import execute

LOOK = "import os, torch; print(os.getpid(), 'left' in globals(), torch.get_default_dtype(), len(In))"
LITTER = "left = torch.set_default_dtype(torch.float64)"


@pytest.fixture
def run(tmp_path):
    """Runs cells as a notebook, and gives the first one's number and the words that it printed."""

    def call(*cells, edited=False):
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        notebook.metadata[SHIPPED_CODE] = code_digest(notebook)
        notebook.cells[-1].source += " " * edited
        nbformat.write(notebook, tmp_path / "in.ipynb")
        execute(tmp_path / "in.ipynb", tmp_path / "out.ipynb", {}, call.kernel)
        first = nbformat.read(tmp_path / "out.ipynb", as_version=4).cells[0]
        return first.execution_count, *first.outputs[0].text.split()

    with closing(SharedKernel()) as call.kernel:
        yield call


def test_the_next_notebook_finds_the_same_kernel_as_if_new_and_an_edited_one_has_its_own(run):
    first = run(LOOK, LITTER)
    assert run(LOOK, LITTER) == first == (1, first[1], "False", "torch.float32", "2")

    edited, later = run(LOOK, LITTER, edited=True), run(LOOK)
    assert len({first[1], edited[1], later[1]}) == 3
    run.kernel.close()
    assert not any(psutil.pid_exists(int(one[1])) for one in (first, edited, later))


@pytest.mark.parametrize(("cell", "message"), [("1 / 0", "ZeroDivisionError"), ("import os; os._exit(1)", "stopped")])
def test_a_failure_in_the_shared_kernel_is_named(run, cell, message):
    with pytest.raises(HyplibError, match=message):
        run(cell)


def test_the_shipped_notebooks_are_known_as_such():
    for path in shipped("notebooks").glob("*.ipynb"):
        notebook = json.loads(path.read_bytes())
        assert notebook["metadata"][SHIPPED_CODE] == code_digest(notebook), "Run `make notebooks`."
