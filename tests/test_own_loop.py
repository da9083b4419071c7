"""hyplib's parts in a loop that is not hyplib's, and models that live in the user's memory."""

import importlib
import inspect
import json
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import open_clip
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from tiny import tiny_clip, tiny_open_clip_siglip, tiny_siglip, tiny_transformers_clip

import hyplib
import hyplib.losses
from hyplib.data.readers import read_records
from hyplib.errors import HyplibError
from hyplib.losses.contrastive import info_nce
from hyplib.models.lift import Lift

PAGE = (Path(__file__).parents[1] / "docs/your-loop.md").read_text("utf-8")
TEXTS = ["a dog", "A photo of a CAT, but no leash!", "word " * 100]


def as_open_clip(name, folder):
    hyplib.export(name, folder, "open_clip")
    model, preprocess = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
    return model, preprocess, open_clip.get_tokenizer(f"local-dir:{folder}")


def test_the_example_trains_its_curvature_and_is_scored_with_its_lift(backbone, own_scenes, monkeypatch):
    monkeypatch.chdir(own_scenes)
    records = read_records("train.jsonl")
    Path("test.csv").write_text("image,caption\n" + "".join(f'{r.image},"{r.captions[0]}"\n' for r in records))
    config = json.loads(Path(backbone.removesuffix(":random")).read_text())
    model = open_clip.CLIP(**config)
    preprocess = open_clip.image_transform(32, is_train=False)
    pixels = torch.stack([preprocess(Image.open(record.image)) for record in records])
    captions = [record.captions[0] for record in records]
    names = {"clip": model, "tokenizer": open_clip.tokenize, "batches": [(pixels, captions)] * 3}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.S)[1], names)

    lift = names["lift"]
    assert abs(lift.curvature.item() - 1) > 1e-5 and model.training and model.logit_scale.requires_grad
    with torch.no_grad():
        images = lift(model.encode_image(pixels), "image")
        scores = lift.similarity(images, lift(model.encode_text(open_clip.tokenize(captions)), "text"))
    hits = scores.argmax(0) == torch.arange(len(records))
    assert names["scores"]["t2i_r1"] == pytest.approx(100 * hits.float().mean().item())


def test_geometry_losses_and_lift_import_only_torch():
    losses = [f"hyplib.losses.{module.name}" for module in pkgutil.iter_modules(hyplib.losses.__path__)]
    code = f"""
import sys, torch, filelock  # which torch requires
before = {{name.partition(".")[0] for name in sys.modules}}
import hyplib.geometry, hyplib.models.lift, {", ".join(losses)}
print(sorted({{name.partition(".")[0] for name in sys.modules}} - before - sys.stdlib_module_names))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "['hyplib']"


def test_the_reference_has_every_public_function():
    modules = [f"losses.{module.name}" for module in pkgutil.iter_modules(hyplib.losses.__path__)]
    for name in [*modules, "geometry.scores"]:
        module = importlib.import_module(f"hyplib.{name}")
        for function_name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and not function_name.startswith("_"):
                shown = re.search(rf"[`.]{function_name}\((.*?)\)`", PAGE)[1]
                arguments = [argument.partition("=")[0] for argument in shown.split(", ")]
                assert arguments == list(inspect.signature(function).parameters)[: len(arguments)], function_name


def test_a_new_lift_trains_what_its_kind_learns():
    learned = {
        kind: {name for name, weight in Lift(kind, 8).named_parameters() if weight.requires_grad}
        for kind in ("paper", "scaled", "lossless", "fixed")
    }
    assert learned["paper"] == learned["scaled"] == {"log_scale", "log_curvature"}
    assert learned["lossless"] == {"log_scale", "log_curvature", "exponent"} and not learned["fixed"]
    with pytest.raises(HyplibError, match="lossless"):
        Lift("losless", 8)


@pytest.mark.parametrize(("images", "texts"), [(4, 9), (9, 4)])
@pytest.mark.parametrize("matches", [None, torch.eye(4, dtype=bool)])
def test_further_rows_are_negatives(images, texts, matches):
    generator = torch.Generator().manual_seed(0)
    u, v = torch.randn(images, 8, generator=generator), torch.randn(texts, 8, generator=generator)
    logits = F.normalize(u) @ F.normalize(v).T / 0.1
    expected = (F.cross_entropy(logits[:4], torch.arange(4)) + F.cross_entropy(logits.T[:4], torch.arange(4))) / 2
    torch.testing.assert_close(info_nce(u, v, None, torch.tensor(0.1), matches), expected)


def assert_same_features(borrowed, loaded, scenes):
    images = sorted((scenes / "images").glob("test*"))
    torch.testing.assert_close(borrowed.encode_image(images), loaded.encode_image(images), atol=1e-4, rtol=0)
    torch.testing.assert_close(borrowed.encode_text(TEXTS), loaded.encode_text(TEXTS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("make", [tiny_clip, tiny_open_clip_siglip])
def test_an_open_clip_model_in_memory_equals_its_files(make, tmp_path, scenes):
    name = make(tmp_path / "backbone")
    module, _, tokenizer = as_open_clip(name, tmp_path / "export")
    if make is tiny_open_clip_siglip:
        with pytest.raises(HyplibError, match="tokenizer="):
            hyplib.evaluate(module, "retrieval", scenes / "test.jsonl")
    assert_same_features(hyplib.load(module, tokenizer=tokenizer), hyplib.load(name, "cpu"), scenes)


@pytest.mark.parametrize("make", [tiny_transformers_clip, tiny_siglip])
def test_a_transformers_model_in_memory_equals_its_files_until_it_changes(make, tmp_path, scenes):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModel

    name = make(tmp_path / "backbone")
    module = get_peft_model(AutoModel.from_pretrained(name), LoraConfig(target_modules=["v_proj"], lora_dropout=0.5))
    borrowed = hyplib.load(module.train())
    assert_same_features(borrowed, hyplib.load(name, "cpu"), scenes)
    table = hyplib.compare({"files": name, "memory": module}, "retrieval", scenes / "test.jsonl", device="cpu")
    assert (table.difference.dropna() == 0).all()
    before = borrowed.encode_text(TEXTS)
    for key, weight in module.named_parameters():
        if "lora_B" in key:
            assert weight.requires_grad and module.training
            torch.nn.init.normal_(weight)
    assert not torch.allclose(borrowed.encode_text(TEXTS), before, atol=1e-3)
    assert torch.equal(borrowed.encode_text(TEXTS), borrowed.encode_text(TEXTS))  # no dropout


def test_a_model_in_memory_searches_as_its_files_do_and_is_not_exported(backbone, tmp_path, scenes):
    module = as_open_clip(backbone, tmp_path / "export")[0]
    album = shutil.copytree(scenes / "images", tmp_path / "album")
    found, expected = (hyplib.find(model, album, "a dog without a cat", device="cpu") for model in (module, backbone))
    assert list(found.image) == list(expected.image)
    with pytest.raises(HyplibError, match="Save it with that"):
        hyplib.export(module, tmp_path / "again")
    with pytest.raises(HyplibError, match="A Linear is no CLIP"):
        hyplib.load(torch.nn.Linear(2, 2))


def test_a_model_in_memory_is_another_model_with_other_preprocessing(backbone):
    arch = Path(backbone.removesuffix(":random"))
    open_clip.add_model_config(arch)
    module = open_clip.create_model(arch.stem)
    before = hyplib.load(module).fingerprint()
    assert hyplib.load(module).fingerprint() == before
    open_clip.set_model_preprocess_cfg(module, open_clip.get_model_preprocess_cfg(module) | {"mean": (0.5, 0.5, 0.5)})
    assert hyplib.load(module).fingerprint() != before


def test_compare_pools_a_list_of_seeds(backbone, scenes):
    seeds = [f"{backbone}{seed}" for seed in (1, 2, 3)]
    scores = [hyplib.evaluate(name, "retrieval", scenes / "test.jsonl").metrics["rsum"] for name in [backbone, *seeds]]
    table = hyplib.compare({"first": backbone, "others": seeds}, "retrieval", scenes / "test.jsonl")
    line = table.set_index(["model", "metric"]).loc["others", "rsum"]
    assert len(set(scores)) > 1 and line.seeds == 3 and line.seed_scores == pytest.approx(scores[1:], abs=1e-3)
    assert line.difference == pytest.approx(sum(scores[1:]) / 3 - scores[0])
    with pytest.raises(HyplibError, match="same number"):
        hyplib.compare({"two": seeds[:2], "three": seeds}, "retrieval", scenes / "test.jsonl")
