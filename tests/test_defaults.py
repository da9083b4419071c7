"""With default settings, all that the user gives is used."""

from pathlib import Path

import pytest
import torch
from photos import album, table

import hyplib
from hyplib.config import AbsenceSettings, HANCLIPSettings, HyFLSettings
from hyplib.parameters import load_config, validated
from hyplib.runs.run import Run
from hyplib.training.loop import learning_rate
from hyplib.training.recipes import Contrastive

THINGS = ("dog", "cat", "bus", "kite")
SEEN = []


class Watched(Contrastive):
    def texts(self, record, variant, rng):
        SEEN.append(texts := super().texts(record, variant, rng))
        return texts


def test_absence_trains_on_every_row(backbone, tmp_path):
    photos = enumerate(album(tmp_path, 200))
    rows = [{"image": photo.name, "caption": f"a {THINGS[i % 4]} {i}", "objects": THINGS[i % 4]} for i, photo in photos]
    model = hyplib.train("absence", table(tmp_path / "m.csv", rows), backbone=backbone, out=tmp_path / "run", steps=1)
    assert model.history["rows"] == 200


@pytest.mark.parametrize("epochs", [1, 2])
def test_an_epoch_takes_every_caption(backbone, tmp_path, epochs):
    photos = enumerate(album(tmp_path, 8))
    rows = [{"image": photo.name, "caption": f"thing {i}, view {k}"} for i, photo in photos for k in range(i % 5 + 1)]
    own = {"definition": Watched, "epochs": epochs, "batch_size": len(rows), "lift": "fixed"}
    data = {"root": str(tmp_path), "train": table(tmp_path / "m.csv", rows).name}
    SEEN.clear()
    Run(validated({"backbone": backbone, "out": str(tmp_path / "run"), "data": data, "recipes": {"own": own}})).model(
        "own"
    )
    trained_on = SEEN[len(rows) :]  # the first batch is also drawn for the model's key
    assert sorted(texts["caption"] for texts in trained_on) == sorted([row["caption"] for row in rows] * epochs)


def test_a_long_text_is_read_to_its_end(backbone, command, tmp_path):
    model, texts = hyplib.load(backbone), [f"{'It is a fine day. ' * 30}There is a {thing}." for thing in THINGS]
    assert len(model.encode_text(texts).unique(dim=0)) == 4
    assert torch.allclose(*model.encode_text(texts[:2], overflow="cut"))
    rows = [{"image": photo.name, "caption": text} for photo, text in zip(album(tmp_path, 4), texts, strict=True)]
    path = table(tmp_path / "m.csv", rows)
    assert hyplib.evaluate(model, "retrieval", path).protocol["truncated_percent"] == 0
    assert "overflow: windows" in command("eval", backbone, "retrieval", path)[1]
    for published in ({"overflow": "cut"}, {"protocol": "urban1k", "count": 4}):
        assert hyplib.evaluate(model, "retrieval", path, **published).protocol["truncated_percent"] == 100


def test_the_absence_recipe_is_by_default_that_of_the_preset_coco():
    reported, default = load_config("coco").absence.model_dump(), AbsenceSettings().model_dump()
    assert {name for name in default if default[name] != reported[name]} == {"data"}


@pytest.mark.parametrize("per_epoch", [1, 48, 625, 10_000])
def test_hanclips_default_rates_add_up_to_the_papers_on_data_of_any_size(per_epoch):
    def total(settings, steps):
        return sum(learning_rate(settings, step, steps) for step in range(steps))

    default = HANCLIPSettings()
    paper = load_config("paper/hanclip_clip_b32").hanclip
    assert total(default, default.total_steps(per_epoch)) == pytest.approx(total(paper, 313), rel=0.05)
    assert default.alpha == load_config(Path(__file__).parents[1] / "benchmarks/hanclip.yaml").hanclip.alpha
    assert learning_rate(HANCLIPSettings(lr=0.5), 1, per_epoch) == 0.5


def test_hyfl_is_by_default_the_candidate_that_was_chosen_and_full_tuning_has_a_rate_of_its_own():
    config = load_config(Path(__file__).parents[1] / "benchmarks/hyfl.yaml")
    rows = config.ablations.studies["depth"].rows()
    for label, default in {
        "text adapters, 1e-3": HyFLSettings(),
        "the text tower, 1e-5": HyFLSettings(tuning="full"),
    }.items():
        chosen = config.recipe("hyfl", rows[label].settings)
        assert default.model_copy(update={"lr": default.peak_lr(100)}) == chosen and default.layers is None
