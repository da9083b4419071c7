"""Doing as an error says works."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from folders import zero_some_bytes

import hyplib
from hyplib.errors import HyplibError
from hyplib.parameters import load_config
from hyplib.runs.preflight import preflight
from hyplib.runs.run import Run


@pytest.fixture
def far(scenes, tmp_path):
    """A manifest whose photos lie elsewhere."""
    (tmp_path / "far").mkdir()
    return shutil.copy(scenes / "train.jsonl", tmp_path / "far")


def refused(command, *arguments):
    return command(*arguments)[0]


@pytest.mark.parametrize(
    ("recipe", "setting"),
    [("hyfl", "data.train"), ("hyfl", "data.long_train"), ("hanclip", "hanclip.data"), ("hyfl", "data.validation")],
)
def test_train_is_told_where_the_photos_are(command, far, scenes, recipe, setting):
    arguments = "train", "tiny.yaml", recipe, "--set", f"{setting}={far}"
    assert "`images`" in refused(command, *arguments)
    if setting == "data.validation":  # these are the training photos
        arguments += "--set", "data.train=test.jsonl"
    assert command(*arguments, "--set", f"{setting}.images={scenes}")[0] == 0
    assert far in Path("run/params.yaml").read_text()


@pytest.mark.parametrize(("only", "setting"), [("02", "benchmarks.long.path"), ("07", "own_data.manifest")])
def test_run_is_told_where_the_photos_are(command, far, scenes, only, setting):
    message = refused(command, "run", "tiny.yaml", "--only", only, "--set", f"{setting}={far}")
    for listing in re.findall("`hyplib (.*?)`", message):
        assert "Missing images: 16" in command(*shlex.split(listing))[1]
    images = f"{setting.rpartition('.')[0]}.images={scenes}"
    assert "images" in message
    preflight(Run(load_config("tiny.yaml", [f"notebooks=[{int(only)}]", f"{setting}={far}", images])))


def test_eval_and_embed_are_told_where_the_photos_are(command, backbone, far, scenes):
    for arguments in (["eval", backbone, "retrieval", far], ["embed", backbone, far, "vectors"]):
        assert "--images" in refused(command, *arguments)
        assert command(*arguments, "--images", scenes)[0] == 0


def test_python_is_advised_in_keywords(backbone, far, own_scenes, tmp_path):
    settings = {"backbone": backbone, "out": tmp_path / "run", "steps": 1, "layers": 1}
    (own_scenes / "images/train_0003.png").write_bytes(b"")
    for advice, change in [("`images`", {"images": own_scenes}), ("skip_unreadable=True", {"skip_unreadable": True})]:
        with pytest.raises(HyplibError, match=advice):
            hyplib.train("contrastive", far, **settings)
        settings |= change
    assert hyplib.train("contrastive", far, **settings).history["skipped_images"]


def test_a_damaged_model_is_mended_as_advised(command, scenes, tmp_path):
    command("train", "tiny.yaml", "hyfl")
    zero_some_bytes(tmp_path / "run/hyfl/model.safetensors")
    arguments = "search", "run/hyfl", scenes / "images", "a dog"
    assert "`hyplib train --force`" in refused(command, *arguments)
    assert command("train", "tiny.yaml", "hyfl", "--force")[0] == command(*arguments)[0] == 0


def test_vectors_of_another_model_are_replaced_as_advised(command, backbone, scenes):
    command("train", "tiny.yaml", "hyfl")
    command("embed", backbone, scenes / "images", "vectors")
    assert "into a new folder" in refused(command, "search", "run/hyfl", "vectors", "a dog")
    assert command("embed", "run/hyfl", scenes / "images", "new")[0] == 0
    assert json.loads(command("search", "run/hyfl", "new", "a dog", "--json")[1])["results"]
