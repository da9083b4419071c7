"""Exports are loaded by the code in their own model cards, which imports nothing of hyplib."""

import json
import re
from pathlib import Path

import pytest
import torch
from tiny import (
    SIZES,
    noise_images,
    nudge,
    tiny_clip,
    tiny_open_clip_siglip,
    tiny_siglip,
    tiny_siglip2,
    tiny_transformers_clip,
)

import hyplib
from hyplib import HyplibError
from hyplib.models.checkpoint import save
from hyplib.models.export import export
from hyplib.models.lift import Lift

TEXTS = ["a dog", "! It’s a Red_apple &amp; no café", "the quick brown fox. " * 22, "a small blue bird. " * 90]
IMAGES = noise_images()


def run_code_in(page, below="", **names):
    text = page.read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", text[text.index(below) :], re.S | re.M))
    with torch.no_grad():
        exec(code, names)
    return names


def close(actual, expected):
    torch.testing.assert_close(actual.float(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("format", ["transformers", "open_clip"])
@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (tiny_clip, "paper"),
        (tiny_clip, "clipped"),
        (tiny_transformers_clip, "euclidean"),
        (tiny_siglip, "lossless"),
        (tiny_open_clip_siglip, "fixed"),
    ],
)
def test_the_card_reproduces_the_model(tmp_path, make, kind, format):
    model = hyplib.load(make(tmp_path / "backbone"), "cpu")
    model.text.stretch(4)
    model.text.adapt(None, rank=2)
    model.image.adapt(2, rank=2)
    model.lift = Lift(kind, model.width, curvature=0.5)
    model.lift.typical_norm += torch.tensor([0.3, 0.7])
    model.lift.unfreeze()
    nudge(model)
    assert 77 < model.token_lengths(TEXTS)[2] < model.context_length < model.token_lengths(TEXTS)[3]
    texts, images = model.text_features(TEXTS), model.image_features(IMAGES)
    scores = model.similarity(model.encode_image(IMAGES), model.encode_text(TEXTS, "cut"))

    folder = tmp_path / "export"
    export(model, folder, format)
    result = run_code_in(folder / "README.md", folder=str(folder), texts=TEXTS, images=IMAGES)
    close(result["text_features"], texts)
    close(result["image_features"], images)
    close(result["scores"], scores)
    assert (result["lift"]["format"], result["lift"]["kind"]) == (3, kind)
    if format == "transformers" and make in (tiny_siglip, tiny_open_clip_siglip):
        assert list(result["processor"](text="a dog")) == ["input_ids"]  # a mask would change SigLIP's features
    if format == "transformers" and kind != "fixed":  # the library's own preprocessing, where no rounding differs
        pixels = result["processor"](images=IMAGES[0].resize((32, 32)), return_tensors="pt")
        close(result["model"].get_image_features(**pixels).pooler_output.detach(), images[:1])


def test_sdxl_takes_a_clip_export(tmp_path):
    from diffusers import EulerDiscreteScheduler, StableDiffusionXLPipeline
    from transformers import CLIPTextConfig, CLIPTextModelWithProjection, CLIPTokenizer

    model = hyplib.load(tiny_clip(tmp_path / "backbone", quick_gelu=True), "cpu")
    model.text.stretch(4)
    folder = tmp_path / "export"
    export(model, folder, "transformers")
    second = CLIPTextModelWithProjection(CLIPTextConfig(**SIZES, projection_dim=16)).eval()
    tokenizer = CLIPTokenizer.from_pretrained(folder, model_max_length=77)
    parts = {"vae": None, "unet": None, "text_encoder": None, "tokenizer": None, "scheduler": EulerDiscreteScheduler()}
    pipe = StableDiffusionXLPipeline(**parts, text_encoder_2=second, tokenizer_2=tokenizer)
    run_code_in(Path(__file__).parents[1] / "docs" / "models.md", "### SDXL", pipe=pipe, folder=folder)
    with torch.no_grad():
        states, _, pooled, _ = pipe.encode_prompt(TEXTS[2], do_classifier_free_guidance=False)
    assert states.shape == (1, 248, 64) and pooled.shape == (1, 16)
    # SDXL reads the states below the last block.
    expected = model.text.run_blocks(model.text.stem(model.text.read(TEXTS[2:3])), stop=2).x
    close(states[0, : len(expected), :32], expected)


@pytest.mark.parametrize(
    ("vision", "message"), [({"pool_type": "avg"}, "cannot pool"), ({"no_ln_pre": True}, "missing .*pre_layrnorm")]
)
def test_what_transformers_cannot_express_goes_to_open_clip(tmp_path, vision, message):
    model, folder = hyplib.load(tiny_clip(tmp_path, vision_cfg=vision), "cpu"), tmp_path / "export"
    with pytest.raises(HyplibError, match=message):
        export(model, folder, "transformers")
    export(model, folder, "open_clip")
    result = run_code_in(folder / "README.md", folder=folder, texts=TEXTS, images=IMAGES)
    close(result["image_features"], model.image_features(IMAGES))


def test_wrong_folders_and_formats(tmp_path):
    model = hyplib.load(tiny_clip(tmp_path))
    for taken in (tmp_path, tmp_path / "tiny.json"):
        with pytest.raises(HyplibError, match="not an empty folder"):
            export(model, taken, "open_clip")
    with pytest.raises(HyplibError, match="Cannot write"):
        export(model, tmp_path / "tiny.json" / "inside", "open_clip")
    with pytest.raises(HyplibError, match="Did you mean 'open_clip'"):
        export(model, tmp_path / "export", "openclip")


def test_history_stays_text_in_the_card(tmp_path):
    model = hyplib.load(tiny_clip(tmp_path))
    model.history = {"recipe": "Zoë's {photos}\n```\n# <b>bold", "log": list(range(500))}
    export(model, tmp_path / "export", "open_clip")
    card = (tmp_path / "export" / "README.md").read_text(encoding="utf-8")
    block = re.search(r"\n\n((?:    .*\n)+)\n", card)[1]
    assert json.loads(block)["training"] == model.history | {"log": "500 entries"}
    assert "<b>" not in card.replace(block, "")


@pytest.mark.parametrize("format", ["transformers", "open_clip"])
@pytest.mark.parametrize("make", [tiny_clip, tiny_siglip, tiny_open_clip_siglip])
def test_an_export_holds_nothing_private(tmp_path, make, format):
    name = make(tmp_path / "hush42/backbone")
    for file in tmp_path.rglob("tokenizer_config.json"):  # as transformers 4 wrote it
        paths = dict.fromkeys(["name_or_path", "special_tokens_map_file", "tokenizer_file"], "/home/hush42/x.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | paths))
    model = hyplib.load(name)
    custom_settings = {
        "token": "hush42",
        "table": Path("/home/hush42/table.csv"),
        "address": "https://example.org/labels?key=hush42",
        "notes": "one\n/home/hush42/two",
        "images": ["hush42.jpg"],
        "weights": {"hush42.jpg": 2.0},
        "margin": 0.25,
    }
    settings = {
        "templates": "/home/me/hush42.txt",
        "losses": {"pull": {"function": "C:\\Users\\hush42\\loss.py:pull", "settings": custom_settings}},
    }
    parent = {"recipe": "hanclip", "settings": settings, "skipped_images": ["/photos/hush42.jpg"]}
    model.history = parent | {"started_from": parent}
    export(model, tmp_path / "out", format)
    texts = {file.name: file.read_text("utf-8", "ignore") for file in (tmp_path / "out").iterdir()}
    assert not [name for name, text in texts.items() if "hush42" in text]
    assert all(fact in texts["README.md"] for fact in ('"loss.py:pull"', '"margin": 0.25', '"hanclip"'))


@pytest.mark.parametrize("format", ["transformers", "open_clip"])
def test_siglip2_reads_lower_case_wherever_it_goes(tmp_path, format):
    from transformers import AutoModel, Siglip2Tokenizer

    folder, texts = tiny_siglip2(tmp_path / "source"), ["A Red BUS", "a dog"]
    ids = Siglip2Tokenizer.from_pretrained(folder)(texts, padding="max_length", max_length=64, return_tensors="pt")
    with torch.no_grad():
        expected = AutoModel.from_pretrained(folder).get_text_features(input_ids=ids.input_ids).pooler_output
    model = hyplib.load(folder, "cpu")
    close(model.encode_text(texts), expected)
    save(model, tmp_path / "saved")
    close(hyplib.load(tmp_path / "saved", "cpu").encode_text(texts), expected)
    export(model, tmp_path / "out", format)
    names = run_code_in(tmp_path / "out/README.md", folder=str(tmp_path / "out"), texts=texts, images=IMAGES)
    close(names["text_features"], expected)
