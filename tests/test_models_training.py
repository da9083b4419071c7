"""What training and use add to a backbone: adapters, checkpoints, the feature cache and windows."""

import json
import multiprocessing
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import noise_images, nudge, tiny_clip, tiny_open_clip_siglip, tiny_siglip, tiny_siglip2

import hyplib
from hyplib import HyplibError
from hyplib.models import backbones
from hyplib.models.cache import FeatureCache
from hyplib.models.checkpoint import save
from hyplib.models.inputs import ImageInput
from hyplib.models.lift import Lift
from hyplib.models.model import Model
from hyplib.text.captions import later_windows, window_weights

TEXTS = ["a dog", "a cat but no leash", "the quick brown fox jumps over the lazy dog. " * 9]
IMAGES = noise_images()


@pytest.fixture(scope="module", params=[tiny_clip, tiny_siglip])
def source(request, tmp_path_factory):
    return backbones.read_backbone(request.param(tmp_path_factory.mktemp("backbone")))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HYPLIB_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def model(source):
    backbone, state = source
    return Model(backbone, {key: value.clone() for key, value in state.items()})


def embeddings(model):
    return torch.cat([model.encode_text(TEXTS, "cut"), model.encode_image(IMAGES)])


def backward(model):
    text, image = model.text(model.text.read(TEXTS)), model.image([ImageInput.of(image) for image in IMAGES])
    (image.pooled @ text.pooled.T).square().mean().backward()


def trained(model):
    model.text.stretch(2)
    model.text.adapt(2, rank=2)
    model.image.adapt(1, rank=None)
    model.lift = Lift("lossless", model.width)
    model.lift.unfreeze()
    nudge(model)
    model.history = {"recipe": "hyfl"}
    return model


@pytest.mark.parametrize("layers", [None, 2])
@pytest.mark.parametrize("towers", [["text"], ["image"], ["text", "image"]], ids="+".join)
def test_every_lora_matrix_gets_a_gradient(model, towers, layers):
    before = embeddings(model)
    for tower in towers:
        getattr(model, tower).adapt(layers, rank=2)
    torch.testing.assert_close(embeddings(model), before)
    nudge(model)  # B starts at zero, and until it moves A has no gradient
    backward(model.train())
    gradients = {name: value.grad for name, value in model.named_parameters() if value.requires_grad}
    assert len(gradients) == len(towers) * (layers or 3) * len("qkv") * len("AB")
    for name, gradient in gradients.items():
        assert "lora_" in name and name.split(".")[0] in towers and not (layers and "blocks.0." in name)
        assert gradient.abs().max() > 1e-7, name


@pytest.mark.parametrize("layers", [None, 1])
def test_full_tuning(model, layers):
    for tower in (model.text, model.image):
        tower.adapt(layers, rank=None)
    backward(model.train())
    for tower in (model.text, model.image):
        below = tower.parameters_below(2)
        for name, value in tower.named_parameters():
            frozen = bool(layers) and any(value is other for other in below)
            assert (value.grad is None) == frozen, name
    with pytest.raises(HyplibError, match="the tower has 3"):
        model.text.adapt(4, rank=2)


@pytest.mark.parametrize("make", [tiny_clip, tiny_siglip, tiny_open_clip_siglip])
def test_a_copied_checkpoint_needs_nothing_else(tmp_path, monkeypatch, make):
    monkeypatch.setenv("HYPLIB_CACHE_GB", "0")
    name = make(tmp_path / "backbone")
    if name.endswith(":random"):
        save_file(backbones.read_backbone(name)[1], tmp_path / "backbone" / "weights.safetensors")
        name = name.removesuffix("random") + str(tmp_path / "backbone" / "weights.safetensors")
    model = trained(hyplib.load(name, "cpu"))
    expected = embeddings(model)
    save(model, tmp_path / "saved")
    shutil.copytree(tmp_path / "saved", tmp_path / "copy")
    shutil.rmtree(tmp_path / "saved")
    shutil.rmtree(tmp_path / "backbone")
    again = hyplib.load(tmp_path / "copy", "cpu")
    torch.testing.assert_close(embeddings(again), expected)
    assert (again.curvature, again.context_length, again.history) == (
        model.curvature,
        model.context_length,
        model.history,
    )


def test_a_downloadable_backbone_is_not_saved_again(tmp_path, monkeypatch):
    folder = tiny_siglip(tmp_path / "hub")
    monkeypatch.setenv("HYPLIB_CACHE_GB", "0")
    monkeypatch.setattr(backbones, "_download_repository", lambda *_: Path(folder))
    model = trained(hyplib.load("someone/siglip", "cpu"))
    expected = embeddings(model)
    save(model, tmp_path / "saved")
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    assert "text.positional_embedding" in saved and "text.token_embedding.weight" not in saved
    torch.testing.assert_close(embeddings(hyplib.load(tmp_path / "saved", "cpu")), expected)
    weights = Path(folder, "model.safetensors")
    save_file({key: value + 1 for key, value in load_file(weights).items()}, tmp_path / "other")
    (tmp_path / "other").replace(weights)
    with pytest.raises(HyplibError, match="other weights"):
        hyplib.load(tmp_path / "saved")


def test_saving_again_leaves_a_hard_linked_copy_as_it_was(tmp_path):
    model = hyplib.load(tiny_clip(tmp_path / "backbone"), "cpu")
    model.trained_on = np.array([1], np.uint64)
    save(model, tmp_path / "saved")
    shutil.copytree(tmp_path / "saved", tmp_path / "linked", copy_function=os.link)
    (tmp_path / "saved/.trained_on.npy.killed.partial").mkdir()
    model.trained_on = np.array([2, 3], np.uint64)
    save(model, tmp_path / "saved")
    assert hyplib.load(tmp_path / "saved").trained_on.tolist() == [2, 3]
    assert hyplib.load(tmp_path / "linked").trained_on.tolist() == [1]
    assert not list((tmp_path / "saved").glob("*.partial"))


def test_checkpoints_that_cannot_be_read(tmp_path):
    folder = tmp_path / "run" / "hyfl"
    save(hyplib.load(tiny_siglip(tmp_path / "backbone")), folder)
    description = json.loads((folder / "hyplib.json").read_text())
    with pytest.raises(HyplibError, match=r"Choose one inside it: .*hyfl"):
        hyplib.load(folder.parent)
    shutil.rmtree(folder / "tokenizer")
    for contents, message in [
        (description, "tokenizer is missing"),
        (description | {"format": 99}, "has format 99"),
        ({"format": 1}, "lacks 'backbone'"),
    ]:
        (folder / "hyplib.json").write_text(json.dumps(contents))
        with pytest.raises(HyplibError, match=message):
            hyplib.load(folder)


def test_the_cache_serves_a_second_model(source, model, monkeypatch):
    expected, second = embeddings(model), Model(*source)
    for tower in (second.text, second.image):
        monkeypatch.setattr(tower, "stem", lambda items: pytest.fail("encoded again"))
    assert torch.equal(embeddings(second), expected)


@pytest.mark.parametrize("change", ["text weights", "image weights", "pixels", "context", "preprocessing"])
@pytest.mark.parametrize("kept_depth", [0, 2])
def test_the_cache_misses_after_a_change(source, model, tmp_path, change, kept_depth):
    def encode(model):
        model.cached_text.depths = model.cached_image.depths = [kept_depth]
        return torch.cat([model.text_features(TEXTS), model.image_features(tmp_path / "a.png")])

    IMAGES[0].save(tmp_path / "a.png")
    before = encode(model)
    if change.endswith("weights"):
        getattr(model, change.split()[0]).blocks[0].attn.v.weight.mul_(2)
    elif change == "pixels":
        IMAGES[0].rotate(90).save(tmp_path / "a.png")
    elif change == "context":
        model.text.stretch(2)
    else:
        reader = replace(model.backbone.image_reader, mean=[0.1] * 3)
        model = Model(replace(model.backbone, image_reader=reader), source[1])
    after = encode(model)
    model.cache.limit = 0
    torch.testing.assert_close(after, encode(model))
    assert (after - before).abs().max() > 1e-3


def test_the_cache_keeps_its_limit(tmp_path):
    cache, keys = FeatureCache(tmp_path, limit=200_000), [str(i) for i in range(100)]
    cache.put({key: torch.ones(10, 256) for key in keys})
    held = cache.contains(keys)
    assert held == sorted(held) and 10 < sum(held) < 20
    assert (tmp_path / "features-v1.sqlite").stat().st_size < 220_000


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="spawning imports torch twice more")
def test_two_processes_share_the_cache(tmp_path):
    cache = FeatureCache(tmp_path)

    def fill(start):
        for i in range(start, start + 20):
            cache.put({str(i): torch.full((1, 4), float(i))})
            assert cache.get([str(i)])[0][0, 0] == i

    workers = [multiprocessing.get_context("fork").Process(target=fill, args=(start,)) for start in (0, 10)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert torch.cat(cache.get([str(i) for i in range(30)]))[:, 0].tolist() == list(range(30))


@pytest.mark.parametrize("kind", ["euclidean", "paper", "lossless"])
def test_windows(model, kind):
    model.lift = Lift(kind, model.width)
    # Two of these do not fit in one window, so each window is known.
    first, second, third = (f"{word} " * 44 + "dog." for word in ("the", "a", "of"))
    texts = ["a dog", f"{first} {second} {second}", f"{first} {second} {third}"]
    cut, whole = model.encode_text(texts, "cut"), model.encode_text(texts, "windows")
    assert torch.equal(whole[0], cut[0])
    assert torch.equal(cut[1], cut[2]) and (whole[1] - whole[2]).abs().max() > 1e-3
    later = later_windows(texts[2], lambda x: model.token_lengths([x])[0] <= model.context_length)
    pieces, weights = model.encode_text([texts[2], *later], "cut"), torch.tensor(window_weights(texts[2], later))
    torch.testing.assert_close(whole[2].norm(), weights @ pieces.norm(dim=-1) / weights.sum())
    if kind != "paper":  # at one radius the midpoint lies in the direction of the weighted mean
        assert torch.cosine_similarity(whole[2], weights @ torch.nn.functional.normalize(pieces), dim=0) > 0.99999
    assert torch.equal(model.encode_text(texts), whole)


def test_a_fingerprint_covers_every_weight_and_the_vocabulary(source, model, tmp_path):
    seen = {model.fingerprint(), Model(*source).fingerprint()}
    for weight in (model.text.inner.token_embedding.weight, model.image.blocks[1].attn.k.weight):
        weight.data[3, 5] += 1e-3
        seen.add(model.fingerprint())
    model.backbone = replace(model.backbone, tokenizer=hyplib.load(tiny_siglip2(tmp_path)).backbone.tokenizer)
    assert len({*seen, model.fingerprint()}) == 4
