import gc
import os
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
import yaml
from sklearn.decomposition import PCA
from tiny import tiny_clip

from hyplib import cli
from hyplib.parameters import validated
from hyplib.runs.run import Run


def pytest_collection_finish():
    torch.set_num_threads(1)  # tiny models gain nothing from more, and a test that forks needs one
    gc.freeze()  # or each collection walks all that torch and transformers have imported


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HYPLIB_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setitem(os.environ, "HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return tiny_clip(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    from hyplib.data.scenes import write_scenes

    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, train=16, test=9)
    return folder


@pytest.fixture
def parameters(backbone, scenes, tmp_path):
    """Parameters for a tiny random model on a few scenes."""
    small = {"batch_size": 8, "steps": 2, "layers": 1, "rows": None, "variants": 1}
    recipes = {name: dict(small) for name in ("hyfl", "hanclip", "absence", "contrastive")}
    return {
        "backbone": backbone,
        "device": "cpu",
        "out": str(tmp_path / "run"),
        "data": {"root": str(scenes)},
        **recipes,
    }


@pytest.fixture
def make_run(parameters):
    def make(**changes):
        merged = {
            key: parameters.get(key, {}) | value if isinstance(value, dict) else value for key, value in changes.items()
        }
        return Run(validated(parameters | merged))

    return make


@pytest.fixture
def own_scenes(scenes, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(scenes, tmp_path / "scenes")


@pytest.fixture
def command(monkeypatch, capsys, parameters, tmp_path):
    """Runs a command in a folder that holds `tiny.yaml`, and gives its exit status and output."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(parameters))

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["hyplib", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, capsys.readouterr().out

    return call


@pytest.fixture
def without_kernel(monkeypatch):
    """Lets a notebook's cells run in the test's own process."""
    monkeypatch.setattr("plotly.graph_objects.Figure.show", lambda _: None)
    monkeypatch.setitem(sys.modules, "umap", SimpleNamespace(UMAP=lambda **_: PCA(2)))  # it compiles for half a minute
    monkeypatch.setattr("hyplib.evaluation.layout.STEPS", 20)  # notebook 09 makes dozens, which nbval runs in full
    yield
    torch.set_default_dtype(torch.float32)  # the first notebook works in float64
