"""A batch's gradient must not depend on how the batch is cut up."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gradients import CASES, cached_backward, collected, gradients, prepared
from safetensors.torch import load_file

from hyplib.training import loop


def assert_same(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    # The lift's few numbers are compared apart, or the towers' many would hide an error in them.
    for part in ("text.", "image.", "lift."):
        if names := [name for name in expected if name.startswith(part)]:
            a, b = (torch.cat([source[name].flatten() for name in names]) for source in (found, expected))
            assert (a - b).norm() <= tolerance * b.norm() and b.norm() > 0, part


def plain_backward(step):
    """Every graph kept, and one backward pass: nothing is cached or replayed."""
    model, recipe = step.model, step.recipe
    pieces = [
        loop.constants(step.teacher, recipe, part) | loop.embed(model, recipe, part, f"0 0 0 {i}")
        for i, part in enumerate(step.parts)
    ]
    batch = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
    loss = sum(recipe.weights()[name] * term for name, term in recipe.terms(batch, model.lift).items())
    for own, weight in recipe.custom_losses.values():
        loss = loss + weight * own(batch | {"text": batch[recipe.main_role]}, model.lift.curvature)
    model.zero_grad()
    loss.backward()
    return collected(model)


@pytest.fixture(scope="module")
def expected(backbone, scenes):
    return {name: plain_backward(prepared(backbone, scenes, name)) for name in CASES}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_gradient_caching(backbone, scenes, expected, name, micro_batch_size):
    assert_same(gradients(backbone, scenes, name, micro_batch_size=micro_batch_size), expected[name])


def test_two_processes(backbone, scenes, expected, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run(
        [*launcher, Path(__file__).with_name("gradients.py"), backbone, scenes, tmp_path], check=True, timeout=600
    )
    for name in CASES:
        for rank in (0, 1):
            assert_same(load_file(tmp_path / f"{name}{rank}.safetensors"), expected[name])


@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropout_masks_are_replayed(backbone, scenes, expected, checkpointing):
    step = prepared(backbone, scenes, "hanclip", lora_dropout=0.25, micro_batch_size=3)
    with_dropout = plain_backward(step)
    step.model.text.checkpointing = step.model.image.checkpointing = checkpointing
    assert_same(cached_backward(step), with_dropout)
    with pytest.raises(AssertionError):
        assert_same(with_dropout, expected["hanclip"], tolerance=1e-3)


def test_bf16_towers_keep_float32_geometry(backbone, scenes, expected):
    step = prepared(backbone, scenes, "hyfl", micro_batch_size=3)
    outputs = loop.embed(step.model, step.recipe, step.parts[0], "", bf16=True)
    assert {value.dtype for value in outputs.values()} == {torch.float32}
    assert_same(cached_backward(step, bf16=True), expected["hyfl"], tolerance=0.2)


@pytest.mark.parametrize("aperture_scale", [0.1, 2.0])
def test_the_shortcuts_for_one_trained_layer_leave_the_gradient_as_it_is(backbone, scenes, monkeypatch, aperture_scale):
    """The pooled token runs apart from the others, and cones that hold every row get no backward pass."""
    settings = {"towers": "text", "layers": 1, "tuning": "lora", "aperture_scale": aperture_scale, "cone_constant": 9}
    step = prepared(backbone, scenes, "hyfl", **settings)
    assert loop.embed(step.model, step.recipe, step.parts[0], "0")["text_penalty"].any() == (aperture_scale < 1)
    short = plain_backward(step)
    step.model.cache.limit = 0
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert_same(short, plain_backward(step))
