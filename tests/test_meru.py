"""The recipe `meru`, the settings that it brings to every recipe, and files in the layout of MERU's code."""

import math

import open_clip
import pytest
import timm
import torch
import torch.nn.functional as F
from folders import before_each_step
from PIL import Image
from torchvision import transforms

import hyplib
from hyplib.config import MERUSettings
from hyplib.data.readers import read_records
from hyplib.errors import HyplibError
from hyplib.evaluation.hierarchy import traversal
from hyplib.models.lift import Lift
from hyplib.training.batches import Batches
from hyplib.training.recipes import MERU, Contrastive

TEXTS = ["a dog", "A photo of a CAT, but no leash!"]
MEAN, STD = (0.4, 0.5, 0.6), (0.3, 0.2, 0.25)


@pytest.fixture
def train(backbone, scenes, tmp_path):
    def call(recipe="meru", out="run", **settings):
        settings = {"backbone": backbone, "steps": 3, "batch_size": 16, "device": "cpu"} | settings
        return hyplib.train(recipe, scenes / "train.jsonl", out=tmp_path / out, **settings)

    return call


def hyperboloid(features, scale, curvature):
    radius = (curvature.sqrt() * scale * features.norm(dim=1, keepdim=True)).double()
    return torch.cat([radius.cosh(), radius.sinh() * F.normalize(features.double())], 1) / curvature.sqrt()


def distances(x, y, curvature):
    return (curvature * (x[:, :1] * y[:, 0] - x[:, 1:] @ y[:, 1:].T)).acosh() / curvature.sqrt()


def test_it_learns_as_a_plain_loop_on_the_hyperboloid_does(train, backbone, scenes, tmp_path):
    hyplib.export(backbone, tmp_path / "start", "open_clip")
    clip, preprocess = open_clip.create_model_from_pretrained(f"local-dir:{tmp_path / 'start'}")
    records = read_records(scenes / "train.jsonl")
    pixels = torch.stack([preprocess(Image.open(record.image)) for record in records])
    tokens = open_clip.tokenize([record.captions[0] for record in records])
    logs = torch.tensor([32**-0.5, 32**-0.5, 1, 0.07]).log().requires_grad_()
    weights = [weight for weight in clip.parameters() if weight is not clip.logit_scale] + [logs]
    groups = [
        {"params": [w for w in weights if (w.ndim > 1) == decays], "weight_decay": 0.2 * decays} for decays in (1, 0)
    ]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.5))
    losses = []
    for step in range(3):
        image_scale, text_scale, curvature, temperature = logs.exp()
        images = hyperboloid(clip.encode_image(pixels), image_scale, curvature)
        texts = hyperboloid(clip.encode_text(tokens), text_scale, curvature)
        distance = distances(images, texts, curvature)
        contrastive = sum(F.cross_entropy(-d / temperature, torch.arange(16)) for d in (distance, distance.T)) / 2
        cosh = (curvature.sqrt() * distance.diagonal()).cosh()
        space = texts[:, 1:].norm(dim=1)
        angle = ((images[:, 0] - texts[:, 0] * cosh) / (space * (cosh**2 - 1).sqrt())).acos()
        loss = contrastive + 0.2 * (angle - (0.2 / (curvature.sqrt() * space)).asin()).relu().mean()
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 0.5)
        for group in optimiser.param_groups:
            group["lr"] = 1e-2 * (step + 1) / 10
        optimiser.step()
        losses.append(loss.item())

    model = train(min_crop=1, lr=1e-2, betas=(0.9, 0.5), max_gradient_norm=0.5)
    assert [row["loss"] for row in model.history["log"]] == pytest.approx(losses, rel=1e-3)
    assert model.curvature == pytest.approx(logs[2].exp().item(), rel=1e-4) and abs(model.curvature - 1) > 1e-3
    assert model.logit_terms["logit_scale"].item() == pytest.approx(-logs[3].item(), abs=1e-4)


def test_its_control_is_clip_and_exports_its_learned_temperature(train, backbone, scenes, tmp_path):
    control = train(geometry="euclidean", min_crop=1, lr=1e-2)
    start = hyplib.load(backbone, "cpu")
    records = read_records(scenes / "train.jsonl")
    images = F.normalize(start.encode_image([record.image for record in records]))
    texts = F.normalize(start.encode_text([record.captions[0] for record in records]))
    expected = open_clip.ClipLoss()(images, texts, torch.tensor(1 / 0.07))
    assert control.history["log"][0]["loss"] == pytest.approx(expected.item(), rel=1e-4)
    hyplib.export(control, tmp_path / "export", "open_clip")
    scale = open_clip.create_model(f"local-dir:{tmp_path / 'export'}").logit_scale.item()
    assert scale == control.logit_terms["logit_scale"].item() != pytest.approx(math.log(1 / 0.07), abs=1e-4)


def test_what_it_learns_stays_within_the_papers_bounds():
    recipe, lift = MERU(MERUSettings(), []), Lift("scaled", 8, curvature=0.02)
    with torch.no_grad():
        recipe.log_temperature.fill_(-9)
        lift.log_scale.fill_(1)
    recipe.after_step(lift)
    bounded = [recipe.temperature(lift), lift.curvature, *lift.log_scale.exp()]
    assert [value.item() for value in bounded] == pytest.approx([0.01, 0.1, 1, 1])


def test_random_weights_follow_the_seed_and_get_the_papers_rate(train, backbone, tmp_path):
    features = [train(steps=0, seed=seed).text_features("a dog") for seed in (0, 1)]
    assert torch.equal(features[0], hyplib.load(backbone, "cpu").text_features("a dog"))
    assert torch.equal(features[1], hyplib.load(f"{backbone}1", "cpu").text_features("a dog"))
    assert not torch.allclose(*features)
    from_scratch = train(steps=1, warmup_steps=1).history["log"][0]["lr"]
    tuned = train(steps=1, warmup_steps=1, backbone=tmp_path / "run/meru", out="tuned").history["log"][0]["lr"]
    assert (from_scratch, tuned) == (5e-4, 1e-5)


def test_a_crop_depends_on_the_seed_and_step_and_keeps_its_least_share(backbone, tmp_path):
    ramp = torch.linspace(0, 1, 200).expand(200, 200)
    transforms.functional.to_pil_image(torch.stack([ramp, ramp.T, ramp])).save(tmp_path / "ramp.png")
    records = read_records([{"image": str(tmp_path / "ramp.png"), "caption": text} for text in TEXTS[:1]]) * 2
    model = hyplib.load(backbone, "cpu")

    def crops(seed, step):
        batches = Batches(MERU(MERUSettings(batch_size=2), records), model, model, seed)
        return torch.stack([image.pixels for image in batches[step].images])

    assert torch.equal(crops(0, 1), crops(0, 1))
    drawn = torch.cat([crops(seed, step) for seed in range(3) for step in range(8)]).float() / 255
    spans = (drawn.amax((2, 3)) - drawn.amin((2, 3))) * 32 / 31
    areas = spans[:, 0] * spans[:, 1]
    assert len(drawn.unique(dim=0)) > 40 and 0.48 < areas.min() < 0.6 and areas.max() > 0.85


def test_crops_never_reach_the_cache_of_whole_images(train, backbone, scenes, monkeypatch):
    train("contrastive", min_crop=0.3, lift="lossless")
    images = [record.image for record in read_records(scenes / "train.jsonl")]
    cached = hyplib.load(backbone, "cpu").image_features(images)
    monkeypatch.setenv("HYPLIB_CACHE_GB", "0")
    torch.testing.assert_close(cached, hyplib.load(backbone, "cpu").image_features(images))


class WithHead(Contrastive):
    def __init__(self, settings, records, **options):
        super().__init__(settings, records, **options)
        self.head = torch.nn.Linear(32, 32)
        self.offset = torch.nn.Parameter(torch.tensor(1.0))

    def outputs(self, model, images, texts):
        outputs = super().outputs(model, images, texts)
        return outputs | {"caption": self.head(outputs["caption"])}

    def weights(self):
        return super().weights() | {"pull": 1.0}

    def terms(self, batch, lift):
        return super().terms(batch, lift) | {"pull": self.offset.square()}


@pytest.mark.parametrize(("recipe", "settings"), [("meru", {}), (WithHead, {"towers": "none", "lift": "fixed"})])
def test_a_recipes_parameters_train_and_resume_in_any_micro_batches(train, recipe, settings):
    settings = settings | {"steps": 5, "lr": 1e-2, "warmup_steps": 1, "trainer": {"save_every": 1}}
    whole = train(recipe, **settings).history["log"]
    assert whole[-1]["contrastive"] != whole[0]["contrastive"]
    assert whole[-1]["temperature"] != whole[0]["temperature"] if recipe == "meru" else whole[-1]["pull"] < 0.95

    def stop(step):
        if step == 3:
            raise KeyboardInterrupt

    with before_each_step(stop), pytest.raises(KeyboardInterrupt):
        train(recipe, out="stopped", micro_batch_size=5, **settings)
    steps = []
    with before_each_step(steps.append):
        resumed = train(recipe, out="stopped", **settings).history["log"]
    assert steps == [3, 4]
    assert [row["loss"] for row in resumed] == pytest.approx([row["loss"] for row in whole], rel=1e-3)


def published_layout(path, width=64, heads=1, hyperbolic=True):
    """Save a random model under MERU's names, and return a function that gives its features."""
    torch.manual_seed(0)
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": width, "depth": 2, "num_heads": heads}
    visual = timm.models.VisionTransformer(num_classes=0, norm_layer=torch.nn.LayerNorm, **sizes)
    text = open_clip.transformer.TextTransformer(width=128, heads=2, layers=2, output_dim=16)
    for weight in (*visual.parameters(), *text.parameters()):
        weight.data += 0.05 * torch.randn_like(weight)
    projection = torch.randn(16, width) / 8
    state = {f"visual.{key}": value for key, value in visual.state_dict().items()}
    state |= {f"textual.resblocks.{key}": value for key, value in text.transformer.resblocks.state_dict().items()}
    state |= {f"textual.ln_final.{key}": value for key, value in text.ln_final.state_dict().items()}
    state |= {
        "textual.token_embed.weight": text.token_embedding.weight.data,
        "textual.posit_embed": text.positional_embedding.data,
        "textual.attn_mask": torch.ones(77, 77).triu(1).bool(),
        "visual_proj.weight": projection,
        "textual_proj.weight": text.text_projection.data.T,
        "pixel_mean": torch.tensor(MEAN).view(3, 1, 1),
        "pixel_std": torch.tensor(STD).view(3, 1, 1),
        "logit_scale": torch.tensor(3.0),
        "textual.min_radius_head.0.bias": torch.zeros(1),
        "local_logit_scale": torch.tensor(2.0),
    }
    if hyperbolic:
        state |= {
            "curv": torch.tensor(0.3).log(),
            "visual_alpha": torch.tensor(-1.5),
            "textual_alpha": torch.tensor(-2.0),
        }
    torch.save({"model": state, "iteration": 7}, path)
    preprocess = open_clip.image_transform(32, is_train=False, mean=MEAN, std=STD)

    @torch.no_grad()
    def features(images):
        pixels = torch.stack([preprocess(Image.open(image)) for image in images])
        return visual(pixels) @ projection.T, text(open_clip.tokenize(TEXTS))

    return features


@pytest.mark.parametrize(("width", "heads"), [(128, 2), (384, 12)])
def test_a_file_of_merus_code_gives_its_distances_and_hyfl_keeps_its_lift(train, scenes, tmp_path, width, heads):
    file = tmp_path / "checkpoint_final.pth"
    paths = sorted((scenes / "images").glob("test*"))
    images, texts = published_layout(file, width, heads)(paths)
    curvature = torch.tensor(0.3)
    points = hyperboloid(images, math.exp(-1.5), curvature), hyperboloid(texts, math.exp(-2), curvature)
    for name in (file, f"ViT-B-16-gelu:{file}"):
        model = hyplib.load(name, "cpu")
        scores = model.similarity(model.encode_image(paths), model.encode_text(TEXTS))
        torch.testing.assert_close(-scores, distances(*points, curvature).float(), atol=1e-4, rtol=0)
    tuned = train("hyfl", backbone=file, steps=1, lr=1e-3)
    assert tuned.lift.kind == "paper" and tuned.history["log"][0]["curvature"] == pytest.approx(0.3)
    assert tuned.context_length == 134


def test_their_clip_loads_as_euclidean_and_unusual_heads_come_from_a_configuration(backbone, scenes, tmp_path):
    file = tmp_path / "clip.pth"
    paths = sorted((scenes / "images").glob("test*"))
    images, _ = published_layout(file, width=48, heads=3, hyperbolic=False)(paths)
    with pytest.raises(HyplibError, match=r"CONFIG\.json:FILE"):
        hyplib.load(file)
    model = hyplib.load(backbone.replace(":random", f":{file}"), "cpu")
    assert model.curvature is None
    torch.testing.assert_close(model.encode_image(paths), images, atol=1e-4, rtol=0)


def test_a_traversal_meets_the_texts_whose_cones_hold_its_way():
    image = torch.tensor([3.0, 0.0])
    # Two texts on the image's own ray, one just beside it, and one on the far side of the origin.
    texts = torch.tensor([[0.5, 0.0], [2.0, 0.0], [2.9, 0.1], [-0.3, 0.0]])
    assert traversal(image, texts, curvature=1.0) == [1, 0, None]
    assert traversal(image, texts, curvature=1.0, cone_constant=None) == [2, 1, 0, None]
