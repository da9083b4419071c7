"""A run's models share one copy of a downloaded backbone's weights, and must still not change each other."""

import gc
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny import tiny_siglip

import hyplib
from hyplib.models import backbones, loading
from hyplib.runs.run import Run

NAME, TEXTS = "someone/siglip", ["a dog", "no cat"]


@pytest.fixture
def make_shared_run(make_run, monkeypatch, tmp_path):
    folder = tiny_siglip(tmp_path / "hub")
    monkeypatch.setattr(backbones, "_download_repository", lambda *_: Path(folder))
    monkeypatch.setattr(backbones, "_SHARED", type(backbones._SHARED)())
    return lambda **changes: make_run(backbone=NAME, **changes)


def words_of(model):
    return model.text.inner.token_embedding.weight


@pytest.mark.parametrize("settings", [{}, {"tuning": "full"}, {"tuning": "full", "layers": None, "towers": "both"}])
def test_training_changes_no_other_model_and_learns_what_it_would_alone(make_shared_run, monkeypatch, settings):
    monkeypatch.setenv("HYPLIB_CACHE_GB", "0")
    run = make_shared_run(hyfl=settings)
    teacher = run.pretrained()
    before = {key: value.clone() for key, value in teacher.state_dict().items()}
    run.model("hyfl")
    torch.testing.assert_close(teacher.state_dict(), before, atol=0, rtol=0)

    monkeypatch.setattr(loading, "read_backbone", lambda name, *_, **__: backbones.read_backbone(name))
    alone = make_shared_run(hyfl=settings, out=f"{run.folder}_alone")
    alone.model("hyfl")
    weights = "hyfl/model.safetensors"
    torch.testing.assert_close(load_file(run.folder / weights), load_file(alone.folder / weights))


def test_a_view_shares_the_weights_and_a_model_has_its_own(make_shared_run):
    run = Run(make_shared_run().config)
    teacher, view, model = run.pretrained(), run.view("hanclip"), run.model("hanclip")
    assert words_of(teacher).data_ptr() == words_of(view).data_ptr() != words_of(model).data_ptr()
    assert torch.equal(view.encode_text(TEXTS), model.encode_text(TEXTS))


def test_an_edit_in_place_misses_the_cache_and_reaches_no_later_model(make_shared_run):
    run = make_shared_run()
    edited = run.pretrained()
    expected = edited.encode_text(TEXTS)
    words_of(edited).mul_(-1)
    assert not torch.allclose(edited.encode_text(TEXTS), expected)
    later = hyplib.load(NAME, share_weights=True)
    assert torch.equal(words_of(later), -words_of(edited))
    assert torch.equal(later.encode_text(TEXTS), expected)


def test_the_weights_go_with_their_last_model(make_shared_run):
    model = make_shared_run().pretrained()
    assert NAME in backbones._SHARED
    del model
    gc.collect()
    assert not backbones._SHARED


@pytest.mark.parametrize("share", [False, True])
def test_train_shares_the_weights_only_if_asked(make_shared_run, scenes, tmp_path, share):
    teacher = make_shared_run().pretrained()
    settings = {"backbone": NAME, "steps": 1, "batch_size": 8, "layers": 1, "share_weights": share}
    model = hyplib.train("contrastive", scenes / "train.jsonl", out=tmp_path / "own", **settings)
    assert (words_of(model).data_ptr() == words_of(teacher).data_ptr()) == share
