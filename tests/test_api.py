"""hyplib.train, hyplib.evaluate and hyplib.compare, with losses and recipes of one's own."""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from folders import edit_rows, steps_taken
from tiny import tiny_clip

import hyplib
from hyplib import HyplibError
from hyplib.config import RecipeSettings
from hyplib.parameters import load_config
from hyplib.runs.check import check
from hyplib.training import loop
from hyplib.training.recipes import RECIPES, Contrastive

RECIPE = """
from hyplib.config import RecipeSettings
from hyplib.training.recipes import Contrastive

class Near(Contrastive):
    class Settings(RecipeSettings):
        near_weight: float = 0.5

    def weights(self):
        return super().weights() | {"near": self.settings.near_weight}

    def terms(self, batch, lift):
        return super().terms(batch, lift) | {"near": (batch["image"] - batch["caption"]).square().mean()}
"""


@pytest.fixture
def train(backbone, scenes, tmp_path):
    """Gives the model, and whether any step was taken."""

    def call(recipe="contrastive", data=scenes / "train.jsonl", **settings):
        small = {"backbone": backbone, "device": "cpu", "out": tmp_path / "run", "steps": 2, "batch_size": 8}
        with steps_taken() as steps:
            return hyplib.train(recipe, data, **small | settings), bool(steps)

    return call


def from_cell(source, name="loss"):
    """As in a notebook, where there is no file to read."""
    exec(source, variables := {"__name__": "__main__", "torch": torch})
    return variables[name]


def test_train_evaluate_compare(train, backbone, scenes, tmp_path, command):
    mine, test = train("hyfl", lr=0.02, steps=12)[0], scenes / "test.jsonl"
    assert mine.fingerprint() == hyplib.load(tmp_path / "run/hyfl").fingerprint()
    assert load_config(tmp_path / "run/params.yaml").hyfl.lr == 0.02
    before, after = (hyplib.evaluate(model, "retrieval", test).metrics for model in (backbone, mine))
    printed = json.loads(command("eval", "run/hyfl", "retrieval", test, "--json")[1])["metrics"]
    assert after == pytest.approx(printed, abs=1e-3)

    lines = hyplib.compare({"pretrained": backbone, "mine": mine}, "retrieval", test)
    differences = lines[lines.model == "mine"].set_index("metric").difference.to_dict()
    assert differences == pytest.approx({key: after[key] - before[key] for key in after}) and any(differences.values())
    answer = json.loads(command("compare", "retrieval", test, backbone, "run/hyfl", "--json")[1])
    assert [line["high"] for line in answer["results"]] == pytest.approx(lines.high.tolist())
    assert "run/hyfl (2) vs run/hyfl" in command("compare", "retrieval", test, "run/hyfl", "run/hyfl")[1]
    assert "two or more" in command("compare", "retrieval", test, "run/hyfl")[0]


def test_each_epoch_draws_a_fresh_caption(train, own_scenes, monkeypatch):
    edit_rows(own_scenes / "train.jsonl", lambda i, _: {"caption": [f"caption {k} of {i}" for k in range(5)]})
    texts, drawn = Contrastive.texts, set()
    monkeypatch.setattr(Contrastive, "texts", lambda *given: drawn.update((found := texts(*given)).values()) or found)
    train(data=own_scenes / "train.jsonl", steps=None, epochs=5)
    assert len(drawn) == 5 * 16


@pytest.mark.parametrize(
    ("source", "edited"),
    [
        ("def loss(batch, curvature): return batch['text'][:, 0].mean()", "text'][:, 1"),
        ("COLUMN = [0]\ndef loss(batch, curvature): return batch['text'][:, COLUMN].mean()", "COLUMN = [1]"),
        ("def part(x): return x[:, 0]\nloss = lambda batch, curvature: part(batch['text']).mean()", "x[:, 1]"),
        ("def make(i): return lambda batch, curvature: batch['text'][:, i].mean()\nloss = make(0)", "make(1)"),
        ("W = torch.eye(32)[0]\ndef loss(batch, curvature): return (batch['text'] @ W).mean()", "(32)[1]"),
        ("def loss(batch, curvature, i=0): return batch['text'][:, i].mean()", "i=1"),
    ],
)
def test_an_edited_loss_trains_again(train, source, edited):
    first, trained = train(losses={"mine": from_cell(source)})
    assert trained and "mine" in first.history["log"][0]
    assert not train(losses={"mine": from_cell(f"# Only a comment is new.\n\n{source}")})[1]
    second, trained = train(losses={"mine": from_cell(source.replace(edited.replace("1", "0"), edited))})
    assert trained and second.fingerprint() != first.fingerprint()


def test_the_documented_loss_teaches(train):
    documented = runpy.run_path(str(Path(__file__).parents[1] / "docs/own_loss.py"))["uniformity"]
    logs = [train(losses={"spread": {"function": documented, "weight": w}}, steps=8)[0].history for w in (0, 100)]
    assert logs[1]["log"][-1]["spread"] < logs[0]["log"][-1]["spread"] - 0.05


def test_a_recipe_of_ones_own(train, command, tmp_path):
    model, _ = train(from_cell(RECIPE, "Near"), near_weight=2)
    step = model.history["log"][0]
    assert step["loss"] == pytest.approx(step["contrastive"] + 2 * step["near"])
    assert not train(from_cell(RECIPE, "Near"), near_weight=2)[1]
    assert train(from_cell(RECIPE.replace("square", "abs"), "Near"), near_weight=2)[1]

    (tmp_path / "near.py").write_text(RECIPE)
    section = "recipes.near={definition: 'near.py:Near', near_weight: 2, steps: 2, batch_size: 8, variants: null}"
    assert command("train", "tiny.yaml", "near", "--set", section, "--out", "from_file")[0] == 0
    assert hyplib.load("from_file/near").fingerprint() == model.fingerprint()


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("hifl", {}, "Did you mean 'hyfl'"),
        ("hyfl", {"epoch": 2}, "Did you mean epochs"),
        ("hyfl", {"losses": {"mine": lambda batch: 0}}, r"must take \(batch, curvature\)"),
        ("hyfl", {"data": "none.csv"}, "none.csv is missing"),
        (dict, {}, "inherits"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(train, tmp_path, recipe, settings, message):
    with pytest.raises(HyplibError, match=message):
        train(recipe, **settings)
    assert not (tmp_path / "run").exists()


def test_changed_settings_train_beside_the_old_model(train, tmp_path):
    first = train()[0].fingerprint()
    for change in ({"lr": 0.5}, {"backbone": tiny_clip(tmp_path / "other", embed_dim=16)}):
        assert train(**change)[1] and not train(**change)[1]
    assert not train()[1] and hyplib.load(tmp_path / "run/contrastive").fingerprint() == first


def test_a_call_inherits_nothing_from_the_one_before(train, backbone, scenes, tmp_path):
    train(seed=7, trainer={"precision": "bf16"})
    history = train("hyfl")[0].history
    assert (history["seed"], history["bf16"]) == (0, False)
    offline = patch("hyplib.models.backbones._cached_commit", side_effect=OSError)
    with offline, pytest.raises(HyplibError, match="google/siglip"):  # the default
        hyplib.train("hanclip", scenes / "train.jsonl", out=tmp_path / "run", steps=1)


def test_check_asks_the_recipe(command, scenes, monkeypatch):
    class Picky(Contrastive):
        needs = "a long caption about whales"
        usable = staticmethod(lambda records: [])

    monkeypatch.setitem(RECIPES, "picky", Picky)
    assert check(scenes / "train.jsonl")["recipes"] == ["contrastive", "meru", "hyfl", "hanclip", "absence"]
    assert Picky.needs in command("check", scenes / "train.jsonl")[1]


def test_manifests_are_joined_photo_by_photo(backbone, scenes, tmp_path):
    rows = [json.loads(line) for line in (scenes / "train.jsonl").read_text().splitlines()]
    for name, part in (("a", rows[:5]), ("b", rows[4:8])):
        lines = [
            json.dumps(row | {"image": str(scenes / row["image"]), "caption": f"{name} {i}"})
            for i, row in enumerate(part)
        ]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    joined = {"data": tmp_path / "a.jsonl", "also": [tmp_path / "b.jsonl"], "device": "cpu"}
    protocol = hyplib.evaluate(backbone, "retrieval", **joined).protocol
    assert (protocol["gallery"], protocol["texts"]) == (8, 9)
    assert hyplib.train("hyfl", backbone=backbone, out=tmp_path / "run", steps=1, **joined).history["rows"] == 8
    with pytest.raises(HyplibError, match=r"lost\.jsonl is missing"):
        hyplib.evaluate(backbone, "retrieval", tmp_path / "a.jsonl", also=["lost.jsonl"])
    with pytest.raises(HyplibError, match=r"also.*list"):
        hyplib.train("hyfl", tmp_path / "a.jsonl", backbone=backbone, out=tmp_path / "other", also="b.jsonl")


def test_python_finds_what_the_command_does(command, backbone, scenes):
    found = hyplib.find(backbone, scenes / "images", "a dog without a hat", top=4)
    answer = json.loads(command("search", backbone, scenes / "images", "a dog without a hat", "--top", 4, "--json")[1])
    assert found.to_dict("records") == answer["results"] and found.attrs["reading"] == answer["reading"]
    hyplib.embed(backbone, scenes / "images", "vectors")
    assert hyplib.find(backbone, "vectors", "a dog without a hat", top=4).equals(found)
    assert hyplib.find(backbone, list(found.image), like=found.image[2]).image[0] == found.image[2]


def test_the_documented_calls_need_no_other_import(backbone, tmp_path):
    code = f"import hyplib; model = hyplib.load({backbone!r}); hyplib.models.checkpoint.save(model, 'out'); "
    subprocess.run([sys.executable, "-c", code + "hyplib.plots.disk.disk_figure"], cwd=tmp_path, check=True)
    assert (tmp_path / "out/model.safetensors").is_file()


MISTAKES = """from hyplib.training.recipes import Contrastive

def loss(batch, curvature):
    return batch["txet"].mean()

class Own(Contrastive):
    def terms(self, batch, lift):
        assert batch["text"] is batch["caption"]
        return {"contrastive": batch["txet"].mean()}
"""


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        (["contrastive", "--set", "contrastive.losses.own=mine.py:loss"], 'line 4: return batch["txet"]'),
        (["own", "--set", "recipes.own.definition=mine.py:Own"], 'line 9: return {"contrastive"'),
        (["own", "--set", "recipes.own.definition=broken.py:Own"], "line 2: 1 / 0"),
    ],
)
def test_an_error_in_the_users_code_shows_their_line(command, tmp_path, arguments, line):
    (tmp_path / "mine.py").write_text(MISTAKES)
    (tmp_path / "broken.py").write_text("\n1 / 0\n")
    assert line in command("train", "tiny.yaml", *arguments)[0]


class Dropping(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Dropout(0.9))

    def forward(self, features, modality):
        return torch.nn.functional.normalize(self.layers(features), dim=-1)


def test_a_custom_lift_drops_nothing_during_validation(backbone, scenes, tmp_path):
    settings = {"backbone": backbone, "out": tmp_path / "run", "steps": 1, "lift": Dropping}
    model = hyplib.train("contrastive", scenes / "test.jsonl", **settings)
    seen = []
    model.lift.own.register_forward_hook(lambda module, *_: seen.append(module.training))
    model.lift.train()
    recipe = Contrastive(RecipeSettings(), [])
    loop.validation_scores(model, recipe, lambda: {"length": model.encode_text("a dog").norm().item()}, bf16=False)
    assert seen == [False] and model.lift.training
