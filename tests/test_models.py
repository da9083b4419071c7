"""Backbones against open_clip's and transformers' own outputs, and the files that people publish."""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import open_clip
import pytest
import torch
from safetensors.torch import save_file
from tiny import noise_images, nudge, tiny_clip, tiny_open_clip_siglip, tiny_siglip, tiny_transformers_clip
from transformers import AutoModel, AutoProcessor

import hyplib
from hyplib import HyplibError
from hyplib.models import backbones
from hyplib.models.inputs import ImageInput, bundled_tokenizer

# "!" is CLIP's id 0, which also pads. Texts that begin alike share their first states.
TEXTS = ["a dog", "a dog, but no leash", "! A Dog ! !", "", "café’s 2 cats", "the quick brown fox jumps. " * 60]
IMAGES = noise_images()
CLIPA = {
    "vision_cfg": {"no_ln_pre": True, "pool_type": "avg", "final_ln_after_pool": True},
    "text_cfg": {"pool_type": "last", "no_causal_mask": True},
}


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


def load(name):
    return hyplib.load(name, "cpu")


def reference(name):
    """open_clip's own model for a tiny configuration, and that configuration's path."""
    path = name.removesuffix(":random")
    config = json.loads(Path(path).read_text())
    torch.manual_seed(1)
    clip = (open_clip.CustomTextCLIP if config.pop("custom_text", False) else open_clip.CLIP)(**config)
    nudge(clip)
    return clip.eval().requires_grad_(False), path


def load_file_of(contents, path):
    file = Path(path).with_name("weights.pt")
    torch.save(contents, file)
    return load(f"{path}:{file}")


def clip_inputs(context=77):
    preprocess = open_clip.image_transform(32, is_train=False)
    return bundled_tokenizer()(TEXTS, context), torch.stack([preprocess(image) for image in IMAGES])


@pytest.mark.parametrize("changes", [{}, {"quick_gelu": True}, CLIPA], ids=["plain", "quickgelu", "clipa"])
def test_equals_open_clip(tmp_path, changes):
    clip, path = reference(tiny_clip(tmp_path, **changes))
    model, (ids, pixels) = load_file_of(clip.state_dict(), path), clip_inputs()
    close(model.encode_text(TEXTS, "cut"), clip.encode_text(ids))
    close(model.encode_image(IMAGES), clip.encode_image(pixels))
    assert model.curvature is None


@pytest.mark.parametrize("make", [tiny_clip, tiny_siglip])
@pytest.mark.parametrize("rank", [None, 4], ids=["full", "lora"])
def test_the_pooled_token_alone_has_the_value_and_gradient_that_it_has_among_all(tmp_path, make, rank):
    model = load(make(tmp_path))
    model.text.adapt(1, rank)
    nudge(model)
    items, trained = model.text.read(TEXTS), [p for p in model.parameters() if p.requires_grad]
    alone, among_all = (model.text(items, tokens).pooled for tokens in (False, True))
    close(alone, among_all)
    gradients = (torch.autograd.grad(x.sin().sum(), trained) for x in (alone, among_all))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_equals_open_clips_siglip(tmp_path):
    clip, path = reference(tiny_open_clip_siglip(tmp_path))
    model = load_file_of(clip.state_dict(), path)
    tokenizer = open_clip.tokenizer.HFTokenizer(str(tmp_path / "tokenizer"), 64, clean="canonicalize")
    preprocess = open_clip.image_transform(32, False, mean=(0.5,) * 3, std=(0.5,) * 3, resize_mode="squash")
    close(model.encode_text(TEXTS, "cut"), clip.encode_text(tokenizer(TEXTS)))
    pixels = torch.stack([preprocess(image) for image in IMAGES])
    close(model.encode_image(IMAGES), clip.encode_image(pixels))
    patches = clip.visual.trunk.forward_features(pixels)
    tokens = model.image([ImageInput.of(image) for image in IMAGES], tokens=True).tokens
    close(tokens[:, 5], clip.visual.trunk.attn_pool(patches[:, 5:6]))


@pytest.mark.parametrize("make", [tiny_transformers_clip, tiny_siglip])
@torch.no_grad()
def test_equals_transformers(tmp_path, make):
    name = make(tmp_path)
    model, theirs, processor = load(name), AutoModel.from_pretrained(name), AutoProcessor.from_pretrained(name)
    texts = processor(text=TEXTS, padding="max_length", truncation=True, return_tensors="pt")
    close(model.encode_text(TEXTS, "cut"), theirs.get_text_features(**texts).pooler_output)
    pixels = processor(images=IMAGES, return_tensors="pt")
    close(model.encode_image(IMAGES), theirs.get_image_features(**pixels).pooler_output)


def test_token_features_equal_open_clips(tmp_path):
    clip, path = reference(tiny_clip(tmp_path))
    model, (ids, pixels) = load_file_of(clip.state_dict(), path), clip_inputs()
    states = clip.transformer(clip.token_embedding(ids) + clip.positional_embedding, attn_mask=clip.attn_mask)
    text, before_end = model.text(model.text.read(TEXTS), tokens=True), torch.arange(77) < ids.argmax(-1)[:, None]
    assert torch.equal(text.mask, before_end)
    close(text.tokens[text.mask], (clip.ln_final(states) @ clip.text_projection)[before_end])
    close(text.pooled, clip.encode_text(ids))
    clip.visual.output_tokens = True
    pooled, patches = clip.visual(pixels)
    image = model.image([ImageInput.of(image) for image in IMAGES], tokens=True)
    close(image.tokens[image.mask], (patches @ clip.visual.proj).flatten(0, 1))
    close(image.pooled, pooled)


@pytest.mark.parametrize(
    ("make", "factor", "length"),
    [(tiny_clip, 4, 248), (tiny_open_clip_siglip, 2, 107), (tiny_open_clip_siglip, 4, 193)],
)
def test_stretch_equals_a_plain_loop(tmp_path, make, factor, length):
    model = load(make(tmp_path))
    old = list(model.text.inner.positional_embedding)
    old.append(2 * old[-1] - old[-2])
    rows = old[:20]
    for i in range(20, len(old) - 1):
        rows += [(1 - j / factor) * old[i] + j / factor * old[i + 1] for j in range(factor)]
    model.text.stretch(factor)
    assert model.context_length == length
    torch.testing.assert_close(
        model.text.inner.positional_embedding.data, torch.stack(rows[:length]), atol=1e-7, rtol=0
    )


@pytest.mark.parametrize("extra", [{}, {"mask_net.0.weight": torch.ones(2)}], ids=["long-clip", "smartclip"])
def test_two_position_tables(tmp_path, extra):
    clip, _ = reference(tiny_clip(tmp_path / "long", text_cfg={"context_length": 248}))
    first, second = torch.randn(2, 248, 32)
    first[:20], second[20:] = clip.positional_embedding[:20], clip.positional_embedding[20:]
    state = clip.state_dict() | {"positional_embedding": first, "positional_embedding_res": second} | extra
    model = load_file_of(state, tiny_clip(tmp_path).removesuffix(":random"))
    assert model.context_length == 248
    close(model.encode_text(TEXTS, "cut"), clip.encode_text(clip_inputs(248)[0]))


def test_long_clip_without_quickgelu_is_refused(tmp_path):
    torch.save({"positional_embedding": torch.ones(248, 4), "text_projection": torch.ones(4)}, tmp_path / "long.pt")
    with pytest.raises(HyplibError, match="ViT-B-16-quickgelu"):
        load(f"ViT-B-16:{tmp_path / 'long.pt'}")


@pytest.mark.parametrize(("wrapper", "prefix"), [("state_dict", ""), ("model", "module."), (None, "module.")])
def test_wrapped_weights(tmp_path, wrapper, prefix):
    clip, path = reference(tiny_clip(tmp_path))
    state = {prefix + key: value for key, value in clip.state_dict().items()}
    model = load_file_of({wrapper: state, "epoch": 3} if wrapper else state, path)
    close(model.encode_text(TEXTS, "cut"), clip.encode_text(clip_inputs()[0]))


def test_weights_that_do_not_fit_are_named(tmp_path):
    clip, path = reference(tiny_clip(tmp_path))
    state = clip.state_dict() | {"adapter.weight": torch.ones(1), "visual.proj": torch.ones(32, 7)}
    del state["ln_final.bias"]
    with pytest.raises(HyplibError, match=r"missing text.ln_final.bias; unexpected adapter.weight; visual.proj .*7"):
        load_file_of(state, path)
    with pytest.raises(HyplibError, match="network is no tensor"):
        load_file_of({"network": state}, path)


def test_a_file_with_more_than_tensors_is_refused(tmp_path):
    clip, path = reference(tiny_clip(tmp_path))
    with pytest.raises(HyplibError, match="never unpickled"):
        load_file_of({"state_dict": clip.state_dict(), "share": Fraction(1, 3)}, path)


def test_openai_weights_get_quickgelu(tmp_path, monkeypatch):
    clip, _ = reference(tiny_clip(tmp_path / "quick", quick_gelu=True))
    save_file(clip.state_dict(), tmp_path / "openai.safetensors")
    plain = json.loads(Path(tiny_clip(tmp_path).removesuffix(":random")).read_text())
    monkeypatch.setattr(open_clip, "get_model_config", lambda arch: plain)
    monkeypatch.setattr(backbones, "_download_open_clip", lambda *_: tmp_path / "openai.safetensors")
    close(load("ViT-B-16:openai").encode_image(IMAGES), clip.encode_image(clip_inputs()[1]))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ViT-B16:openai", "Did you mean 'ViT-B-16'"),
        ("ViT-B-16:opnai", "Did you mean 'openai'"),
        ("ViT-B-16:absent.pt", "no weights file absent.pt"),
        ("RN50:random", "RN50 is not supported"),
        ("runs/absent", "no model runs/absent"),
        ("absent.json:random", "Cannot read"),
    ],
)
def test_wrong_names(name, message):
    with pytest.raises(HyplibError, match=message):
        load(name)


def test_wrong_configurations(tmp_path):
    with pytest.raises(HyplibError, match="widht"):
        load(tiny_clip(tmp_path / "typo", text_cfg={"widht": 3}))
    with pytest.raises(HyplibError, match="does not end texts with id 2"):
        load(tiny_clip(tmp_path / "end", text_cfg={"pool_type": "eos", "eos_id": 2})).encode_text("a dog")
    folder = Path(tiny_siglip(tmp_path / "siglip"))
    shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("spiece.model"))
    with pytest.raises(HyplibError, match=r"none of tokenizer\.json"):
        load(tmp_path / "bare")
    (folder / "preprocessor_config.json").write_text('{"size": {"shortest_edge": 40}}')
    with pytest.raises(HyplibError, match="sets size to"):
        load(folder)


def test_a_large_batch_fills_the_cache_in_slices_with_the_same_features(tmp_path, monkeypatch):
    monkeypatch.setenv("HYPLIB_CACHE", str(tmp_path / "cache"))
    model, sizes = load(tiny_siglip(tmp_path)), []
    tower = model.text
    items = tower.read([f"{'dog ' * (i % 7)}{'cat ' * (i // 7)}" for i in range(40)])
    expected, stem = tower(items).pooled, tower.stem
    monkeypatch.setattr(tower, "stem", lambda some: sizes.append(len(some)) or stem(some))
    torch.testing.assert_close(model.cached_text(items).pooled, expected)
    assert sizes == [16, 16, 8]
