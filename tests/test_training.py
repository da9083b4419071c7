import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import traceback

import pytest
import torch
from folders import score
from safetensors.torch import load_file

import hyplib
from hyplib import HyplibError
from hyplib.config import RecipeSettings
from hyplib.models import checkpoint
from hyplib.models.checkpoint import RESUME
from hyplib.training import loop
from hyplib.training.recipes import RECIPES, Contrastive


def weights(run, recipe, **settings):
    return load_file(run.train(run.job(recipe, **settings)) / "model.safetensors")


def assert_equal(found, expected, tolerance=0.0):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("recipe", ["hyfl", "hanclip", "absence", "contrastive"])
@pytest.mark.parametrize("geometry", ["hyperbolic", "euclidean"])
def test_each_recipe_learns(make_run, recipe, geometry):
    log = make_run().log(recipe, geometry=geometry, steps=6, rows=8, lr=2e-3, temperature=0.07)
    assert log[-1]["loss"] < log[0]["loss"]
    assert ("curvature" in log[0]) == (geometry == "hyperbolic")


@pytest.mark.parametrize("recipe", ["hyfl", "hanclip", "meru"])
def test_a_model_records_the_rate_that_it_used_when_none_was_given(make_run, recipe):
    history = make_run().model(recipe, lr=None, steps=3, warmup_steps=1).history
    assert history["settings"]["lr"] == pytest.approx(max(row["lr"] for row in history["log"]))


def test_the_share_of_penalised_rows_follows_the_cones_width(make_run):
    wide, narrow = (make_run().log("hyfl", aperture_scale=scale)[0] for scale in (2, 0.01))
    assert (wide["entailment"], wide["penalised_texts"], wide["penalised_images"]) == (0, 0, 0)
    assert (narrow["penalised_texts"], narrow["penalised_images"]) == (1, 1)


def test_a_perturbed_caption_learns_to_entail_the_whole_one_and_its_image(make_run):
    run = make_run()
    settings = {"perturb": ["drop50"], "cone_constant": 0.1, "steps": 8, "rows": 8, "lift": "scaled", "lr": 1e-2}
    gentle, firm = (run.log("hyfl", perturbed_cone_weight=weight, **settings) for weight in (1e-6, 100))
    assert firm[0]["perturbed_cone"] == gentle[0]["perturbed_cone"]
    assert firm[-1]["perturbed_cone"] < gentle[-1]["perturbed_cone"] - 0.05
    control = run.log("hyfl", perturbed_cone_weight=1, geometry="euclidean", **settings)[0]
    assert "perturbed" in control and "perturbed_cone" not in control
    with pytest.raises(HyplibError, match="set perturb too"):
        run.log("hyfl", perturbed_cone_weight=1)


def test_hyfl_logs_its_terms_and_its_control_lacks_two(make_run):
    run = make_run()
    step, control = run.log("hyfl")[0], run.log("hyfl", geometry="euclidean")[0]
    assert step["loss"] == pytest.approx(
        step["long"] + 0.1 * (step["short"] + step["entailment"] + step["entropy"]) + 0.05 * step["distill"]
    )
    assert set(step) - set(control) == {
        "entailment",
        "entropy",
        "curvature",
        "image_radius",
        "text_radius",
        "saturated_cones",
        "penalised_texts",
        "penalised_images",
    }
    assert control["long"] == pytest.approx(step["long"], rel=0.05)  # the temperatures are matched


def test_the_lossless_lift_starts_by_ranking_as_its_teacher(make_run):
    run = make_run()
    images, texts = zip(*((record.image, record.captions[0]) for record in run.items("short")), strict=True)
    models = run.pretrained(), run.model("hyfl", steps=0, stretch=1)
    first, second = (m.similarity(m.encode_image(images), m.encode_text(texts)).argsort() for m in models)
    assert torch.equal(first, second)


def test_a_continued_model_keeps_its_context_and_lift(make_run):
    run = make_run()
    parent, child = run.model("hyfl"), run.model("hanclip", start_from="hyfl")
    assert (child.context_length, child.curvature, child.lift.kind) == (134, parent.curvature, "hubness")
    assert not torch.equal(child.encode_text("a dog"), parent.encode_text("a dog"))


def test_one_model_rehearses_the_long_captions(make_run):
    run = make_run()
    continued, alone = (run.model("absence", start_from=start).history for start in ("hyfl", None))
    assert continued["texts"] - alone["texts"] == 2 * 8  # one more for each row of each step
    assert continued["log"][0]["distill"] == pytest.approx(0, abs=1e-5) and continued["log"][1]["distill"] > 0


def test_the_schedule():
    settings = hyplib.config.RecipeSettings(lr=1, warmup_steps=2)
    assert [loop.learning_rate(settings, step, 6) for step in range(6)] == pytest.approx(
        [0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4
    )


def train_until_killed(run, moment, count):
    """Dies without any clean-up: within a step, or with a checkpoint half written."""
    owner, name = (loop, "sum_gradients") if moment == "step" else (checkpoint, "save_file")
    original, calls = getattr(owner, name), iter(range(count, -1, -1))

    def doomed(*arguments):
        original(*arguments)
        if next(calls) == 0:
            if moment == "save":
                os.truncate(arguments[1], 100)
            os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, doomed)
    run.train(run.job("hanclip"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_run_resumes_to_the_same_weights(make_run, tmp_path):
    settings = {
        "hanclip": {"steps": 12, "lora_dropout": 0.25, "lift": "lossless", "micro_batch_size": 5, "variants": None},
        "trainer": {"save_every": 2},
    }
    expected, rng = weights(make_run(**settings, out=str(tmp_path / "alone")), "hanclip"), random.Random(0)
    for moment, count in (("save", 1), ("step", rng.randint(2, 4)), ("save", 0)):
        child = multiprocessing.get_context("fork").Process(
            target=train_until_killed, args=(make_run(**settings), moment, count)
        )
        child.start()
        child.join(120)
        assert child.exitcode == -signal.SIGKILL
    run = make_run(**settings)
    assert any(run.folder.glob(f"cells/hanclip-*/{RESUME}"))
    assert_equal(weights(run, "hanclip"), expected)
    assert [row["step"] for row in run.log("hanclip")] == list(range(1, 13))


def test_a_parameter_starts_several_processes(make_run, tmp_path):
    run = make_run(trainer={"processes": 2})
    assert run.model("hanclip").history["processes"] == 2
    alone = make_run(out=str(tmp_path / "alone")).log("hanclip")
    assert [row["loss"] for row in run.log("hanclip")] == pytest.approx([row["loss"] for row in alone], rel=1e-4)


def test_workers_and_a_cold_cache_change_nothing(make_run, tmp_path, monkeypatch):
    expected = weights(make_run(), "hyfl")
    monkeypatch.setenv("HYPLIB_CACHE_GB", "0")
    assert_equal(weights(make_run(trainer={"workers": 1}, out=str(tmp_path / "other")), "hyfl"), expected, 1e-4)


def test_a_finished_model_is_reused_even_from_a_copy_of_the_folder(make_run, tmp_path, capsys):
    scenes = {"root": None, "scenes": {"train": 8, "test": 3}}
    first = make_run(data=scenes).model("hyfl").history
    shutil.move(tmp_path / "run", tmp_path / "copy")
    assert make_run(data=scenes, out=str(tmp_path / "copy")).model("hyfl").history == first
    assert "Using the finished hyfl" in capsys.readouterr().err
    assert (
        make_run(data=scenes, out=str(tmp_path / "copy"), force=True).model("hyfl").history["seconds"]
        != first["seconds"]
    )


def test_changed_data_trains_again_and_keeps_the_old_model(make_run, own_scenes, tmp_path):
    first = weights(make_run(data={"root": str(own_scenes)}), "contrastive")
    shutil.copy(own_scenes / "images/test_0000.png", own_scenes / "images/train_0001.png")
    run = make_run(data={"root": str(own_scenes)}, benchmarks={"short": {"allow_trained": True}})
    assert score(run, "contrastive", "short").protocol["shared_with_training"] == 1
    assert len(list(tmp_path.glob("run/cells/contrastive-*"))) == 2
    assert_equal(load_file(tmp_path / "run/contrastive/model.safetensors"), first)


def test_a_folder_of_other_files_is_left_alone(make_run, tmp_path):
    (folder := tmp_path / "run" / "hyfl").mkdir(parents=True)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(HyplibError, match="did not train"):
        make_run(force=True).model("hyfl")
    assert (folder / "notes.txt").read_text() == "mine"


def test_unreadable_images_are_skipped_only_on_request_and_never_in_a_test_set(make_run, own_scenes):
    for name in ("train_0002.png", "test_0002.png"):
        (own_scenes / "images" / name).write_bytes(b"not a picture")
    with pytest.raises(HyplibError, match=r"train_0002\.png.*skip_unreadable"):
        make_run(data={"root": str(own_scenes)}).model("hyfl")
    (own_scenes / "images" / "train_0005.png").unlink()
    run = make_run(data={"root": str(own_scenes), "skip_unreadable": True})
    assert [path[-8:] for path in run.model("hyfl").history["skipped_images"]] == ["0002.png", "0005.png"]
    with pytest.raises(HyplibError, match=r"test_0002\.png"):
        run.items("short")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return batch['image'].sum() / 0", "At step 1, mine is"),
        ("return (batch['caption'] * 0).sum().sqrt()", "At step 1, gradient_norm is nan"),
        ("return batch['typo']", "(?s)KeyError.*batch holds: image, caption"),
        ("return batch['image']", "one number"),
    ],
)
def test_a_broken_loss_is_named(make_run, tmp_path, body, message):
    (tmp_path / "mine.py").write_text(f"def loss(batch, curvature):\n    {body}\n")
    with pytest.raises(HyplibError, match=message):
        make_run().model("contrastive", losses={"mine": {"function": f"{tmp_path / 'mine.py'}:loss"}})


def test_validation_and_tensorboard(make_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = make_run(
        data={"validation": "test.jsonl"}, trainer={"validate_every": 2, "tracker": "tensorboard"}, hyfl={"steps": 3}
    )
    log = run.log("hyfl")
    assert ["validation_t2i_r1" in row for row in log] == [False, True, True]
    assert log[-1]["validation_t2i_r1"] == pytest.approx(score(run, "hyfl", "long").metrics["t2i_r1"])
    events = EventAccumulator(str(run.train(run.job("hyfl")) / "logs" / "hyplib")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([row["loss"] for row in log])


def test_a_newer_format_is_refused(make_run):
    folder = make_run().train(make_run().job("contrastive", steps=0))
    (folder / "training.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(HyplibError, match="Upgrade hyplib"):
        make_run().model("contrastive", steps=0)


@pytest.mark.parametrize(
    "settings", [{"lr": 1e30}, {"lr": 1e38, "tuning": "full"}, {"lr": 1e25, "geometry": "euclidean"}]
)
def test_a_last_step_that_overflows_is_refused(make_run, settings):
    with pytest.raises(HyplibError, match="After the last step"):
        make_run().model("contrastive", steps=1, **settings)
    assert not list(make_run().folder.rglob("hyplib.json"))


def test_the_loop_needs_only_a_model_a_recipe_and_a_folder(backbone, scenes, tmp_path):
    script = f"""
import sys
from pathlib import Path
import hyplib
from hyplib.config import RecipeSettings
from hyplib.training.recipes import RECIPES, Contrastive
from hyplib.config import HANCLIPSettings
from hyplib.data.readers import read_records
from hyplib.training.loop import train
from hyplib.training.recipes import HANCLIP

recipe = HANCLIP(HANCLIPSettings(steps=2, batch_size=8), read_records({str(scenes / "train.jsonl")!r}))
train(hyplib.load({backbone!r}), recipe, Path({str(tmp_path)!r}))
assert "hyplib.runs" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert hyplib.load(tmp_path).history["step"] == 2


@pytest.mark.parametrize("recipe", ["contrastive", "hyfl", "hanclip"])
def test_the_way_to_the_loss_is_short(backbone, scenes, tmp_path, recipe):
    depths, train = set(), hyplib.train

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name in ("info_nce", "contrastive_terms"):
            depths.add([caller.f_code for caller, _ in traceback.walk_stack(frame)].index(train.__code__))

    sys.setprofile(note)
    try:
        train(recipe, scenes / "train.jsonl", backbone=backbone, out=tmp_path, steps=1)
    finally:
        sys.setprofile(None)
    assert max(depths) <= 7


class Rooted(Contrastive):
    """A custom recipe with a setting that has no default, and a text that all rows share."""

    class Settings(RecipeSettings):
        root: str

    def texts(self, record, variant, rng):
        return super().texts(record, variant, rng) | {"root": self.settings.root}


@pytest.mark.parametrize("recipe", [*RECIPES, "rooted"])
def test_any_recipe_has_a_lesson(make_run, recipe):
    data = {"root": None, "scenes": {"train": 16, "test": 3}}
    lesson = make_run(data=data, recipes={"rooted": {"definition": Rooted, "root": "a picture"}}).lesson(recipe)
    batch = lesson.batch(0)
    assert len(set(batch.photos)) == len(set(batch.captions[lesson.recipe.main_role])) >= 4
    assert lesson.student.encode_image(batch.photos).isfinite().all()
    log = lesson.train()
    assert [row["step"] for row in log] == [1, 2, 3] and all(row["gradient_norm"] > 0 for row in log)
