"""The model that runs is the one that was named, or its name is refused."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import open_clip
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import (
    as_sentence_transformers,
    noise_images,
    nudge,
    tiny_clip,
    tiny_open_clip_siglip,
    tiny_siglip,
    tiny_transformers_clip,
)

import hyplib
from hyplib import HyplibError
from hyplib.models.checkpoint import save
from hyplib.models.export import export
from hyplib.models.lift import Lift

IMAGES, TEXTS = noise_images(), ["a dog", "It’s a Red_apple &amp; no café", "a small blue bird. " * 30]


def scores(model):
    return model.similarity(model.encode_image(IMAGES), model.encode_text(TEXTS))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_open_clips_preprocessing_is_honoured_or_refused(backbone, tmp_path):
    export(hyplib.load(backbone), tmp_path, "open_clip")
    (tmp_path / "lift.json").unlink()
    config = tmp_path / "open_clip_config.json"
    edit_json(config, preprocess_cfg={"mean": [0.1, 0.2, 0.3], "std": [0.9] * 3, "resize_mode": "squash"})
    theirs, prepare = open_clip.create_model_from_pretrained(f"local-dir:{tmp_path}")
    expected = theirs.eval().encode_image(torch.stack(list(map(prepare, IMAGES))))
    for name in (f"{config}:{tmp_path / 'open_clip_model.safetensors'}", tmp_path):
        torch.testing.assert_close(hyplib.load(name).encode_image(IMAGES), expected, atol=1e-4, rtol=0)
    edit_json(config, preprocess_cfg={"resize_mode": "longest"})
    with pytest.raises(HyplibError, match=r"open_clip_config\.json sets the preprocessing's resize_mode"):
        hyplib.load(tmp_path)


@pytest.mark.parametrize("stated", [{"do_normalize": False}, {"rescale_factor": 1 / 127.5}, {"do_rescale": False}])
def test_transformers_preprocessing_is_honoured_or_refused(tmp_path, stated):
    from transformers import AutoModel, AutoProcessor

    edit_json(Path(tiny_transformers_clip(tmp_path), "preprocessor_config.json"), **stated)
    pixels = AutoProcessor.from_pretrained(tmp_path)(images=IMAGES, return_tensors="pt")
    expected = AutoModel.from_pretrained(tmp_path).get_image_features(**pixels).pooler_output
    torch.testing.assert_close(hyplib.load(tmp_path).encode_image(IMAGES), expected, atol=1e-4, rtol=0)
    edit_json(tmp_path / "preprocessor_config.json", resample=0)
    with pytest.raises(HyplibError, match=r"preprocessor_config\.json sets resample"):
        hyplib.load(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(HyplibError, match=r"adapter_config\.json"):
        hyplib.load(tmp_path)


@pytest.mark.parametrize("format", ["transformers", "open_clip"])
@pytest.mark.parametrize(
    ("make", "kind", "dimension"),
    [
        (tiny_clip, "paper", None),
        (tiny_siglip, "lossless", None),
        (tiny_transformers_clip, "depth", None),
        (tiny_open_clip_siglip, "fixed", 4),
    ],
)
def test_an_export_loads_as_the_model_that_it_was(tmp_path, make, kind, dimension, format):
    model = hyplib.load(make(tmp_path / "backbone"))
    model.text.stretch(2)
    model.text.adapt(None, rank=2)
    model.lift = Lift(kind, model.width, curvature=0.5, dimension=dimension)
    model.lift.unfreeze()
    nudge(model)
    expected = scores(model)
    export(model, tmp_path / "out", format)
    torch.testing.assert_close(scores(hyplib.load(tmp_path / "out")), expected, atol=1e-4, rtol=0)


def test_a_files_activation_has_to_be_stated(backbone, tmp_path, monkeypatch):
    config = json.loads(Path(backbone.rpartition(":")[0]).read_text())
    for name, quick in (("ViT-T-8", False), ("ViT-T-8-quickgelu", True)):
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, name, config | {"quick_gelu": quick})
    torch.save(hyplib.load(backbone).open_clip_state(), file := tmp_path / "tuned.pt")
    with pytest.raises(HyplibError, match="does not record its activation"):
        hyplib.load(f"ViT-T-8:{file}")
    assert torch.allclose(scores(hyplib.load(f"ViT-T-8-gelu:{file}")), scores(hyplib.load(backbone)))
    assert not torch.allclose(scores(hyplib.load(f"ViT-T-8-quickgelu:{file}")), scores(hyplib.load(backbone)))


def test_a_loaded_model_does_not_change_with_its_file(backbone, tmp_path):
    save_file(
        {key: x.clone() for key, x in hyplib.load(backbone).open_clip_state().items()},
        file := tmp_path / "w.safetensors",
    )
    model = hyplib.load(backbone.replace(":random", f":{file}"))
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    model.cache.limit = 0
    assert torch.allclose(scores(model), scores(hyplib.load(backbone)), atol=1e-6)


def test_a_compiled_models_keys_and_a_sigmoid_losss_bias_load(backbone, tmp_path):
    state = hyplib.load(backbone).open_clip_state() | {"logit_bias": torch.tensor(-10.0)}
    torch.save({f"module._orig_mod.{key}": value for key, value in state.items()}, tmp_path / "w.pt")
    loaded = hyplib.load(backbone.replace(":random", f":{tmp_path / 'w.pt'}"))
    assert torch.allclose(scores(loaded), scores(hyplib.load(backbone)))


def load_lightning(backbone, file, state, **more):
    torch.save({"epoch": 1, "pytorch-lightning_version": "2.5.0", "state_dict": state, "callbacks": {}} | more, file)
    return hyplib.load(backbone.replace(":random", f":{file}"))


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize("prefix", ["model.", "clip.", "model.model.", "_forward_module.net._orig_mod."])
def test_a_lightning_checkpoint_loads(backbone, tmp_path, prefix):
    model = hyplib.load(backbone)
    loaded = load_lightning(backbone, tmp_path / "epoch=1-step=8.ckpt", under(prefix, model.open_clip_state()))
    assert torch.equal(scores(loaded), scores(model))


def test_a_lightning_checkpoint_of_transformers_clip_and_lightnings_own_dict(backbone, tmp_path, monkeypatch):
    module = "lightning.fabric.utilities.data"
    attribute_dict = type("AttributeDict", (dict,), {"__module__": module})
    monkeypatch.setitem(sys.modules, "lightning", SimpleNamespace())
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(AttributeDict=attribute_dict))
    export(model := hyplib.load(backbone), tmp_path / "out")
    state = under("model.", load_file(tmp_path / "out/model.safetensors"))
    loaded = load_lightning(backbone, tmp_path / "last.ckpt", state, hyper_parameters=attribute_dict(lr=0.1, epochs=2))
    assert torch.equal(scores(loaded), scores(model))


def test_a_lightning_checkpoint_of_more_than_one_clip_is_refused(backbone, tmp_path):
    state = hyplib.load(backbone).open_clip_state()
    with pytest.raises(HyplibError, match=r"several models, under 'model\.', 'ema\.'"):
        load_lightning(backbone, tmp_path / "a.ckpt", under("model.", state) | under("ema.", state))
    with pytest.raises(HyplibError, match=r"'head\.weight' beside the model under 'model\.'"):
        load_lightning(backbone, tmp_path / "a.ckpt", under("model.", state) | {"head.weight": torch.ones(2)})


@pytest.mark.parametrize("path", ["0_CLIPModel", ""])
def test_a_sentence_transformers_folder_is_followed_or_refused(tmp_path, path):
    expected = scores(hyplib.load(tiny_transformers_clip(tmp_path / "plain")))
    folder = tmp_path / "st"
    assert torch.equal(scores(hyplib.load(as_sentence_transformers(folder, path, "Normalize"))), expected)
    settings = {"prompts": {"query": "a photo of "}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    with pytest.raises(HyplibError, match="the module Dense and a default prompt"):
        hyplib.load(as_sentence_transformers(folder, path, "Dense"))


def test_a_folder_may_start_at_home_wherever_a_model_is_named(backbone, scenes, command, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    settings = {"steps": 1, "batch_size": 8}
    model = hyplib.train("contrastive", scenes / "train.jsonl", backbone=backbone, out="~/runs/shop", **settings)
    name = "~/runs/shop/contrastive"
    assert command("export", name, "~/exported", "--format", "open_clip")[0] == 0
    save(model, "~/saved")
    for spelling in (name, Path(name), "~/exported", "local-dir:~/exported", "~/saved"):
        torch.testing.assert_close(scores(hyplib.load(spelling)), scores(model))
    child = hyplib.train("hyfl", scenes / "train.jsonl", backbone=name, out="~/runs/child", **settings)
    assert child.history["started_from"]["recipe"] == "contrastive"
    tiny_siglip(tmp_path / "home/siglip")
    assert not hyplib.load("~/siglip").backbone.downloadable and not Path("~").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("last.ckpt", r"is a file.* ViT-B-16-gelu:last\.ckpt"),
        ("weights/siglip/model.safetensors", "one file of a model. Name its folder"),
        ("weights", "Choose one inside it: weights.siglip"),
        ("ViT-B/32", "without weights. Give ViT-B-32:TAG, with one of: openai"),
        ("https://huggingface.co/openai/clip-vit-base-patch32", "is an address"),
        ("hf-hub:clip", "There is no model hf-hub:clip"),
        ("local-dir:absent/clip", "There is no model local-dir:absent/clip"),
    ],
)
def test_a_name_is_refused_for_its_own_cause(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    Path("weights/siglip").mkdir(parents=True)
    for file in ("last.ckpt", "weights/siglip/config.json", "weights/siglip/model.safetensors"):
        Path(file).touch()
    with pytest.raises(HyplibError, match=message):
        hyplib.load(name)


def test_an_export_that_has_lost_a_part_is_refused(backbone, tmp_path):
    model = hyplib.load(backbone)
    model.lift = Lift("lossless", model.width, dimension=4)
    export(model, tmp_path, "open_clip")
    (tmp_path / "trained_on.npy").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(HyplibError, match=r"trained_on\.npy is damaged"):
        hyplib.load(tmp_path)
    (tmp_path / "lift.safetensors").unlink()
    with pytest.raises(HyplibError, match=r"no weights file .*lift\.safetensors"):
        hyplib.load(tmp_path)
