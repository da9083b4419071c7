"""The readings of HANCLIP's paper that are settings, and the balance of a loss's terms."""

import json
import random

import geoopt
import pytest
import torch
import torch.nn.functional as F

import hyplib
from hyplib import HyplibError, geometry
from hyplib.data.records import Record
from hyplib.losses.balance import gradient_shares
from hyplib.losses.contrastive import cross_entropy
from hyplib.models.lift import Lift
from hyplib.parameters import load_config
from hyplib.runs.run import Run
from hyplib.store.folder import as_yaml


def test_gradient_shares_are_those_of_gradients_worked_out_by_hand():
    x, unused, frozen = torch.tensor([3.0, 4.0], requires_grad=True), torch.ones(1, requires_grad=True), torch.ones(1)
    terms = {"square": x.square().sum(), "first": x[0], "constant": frozen.sum()}  # norms of 10, 1 and 0
    shares = gradient_shares(terms, [x, unused, frozen], {"first": -30})
    assert shares == pytest.approx({"square": 0.25, "first": 0.75, "constant": 0})
    assert x.grad is None and gradient_shares({"flat": 0 * x.sum()}, [x]) == {"flat": 0}
    terms["square"].backward()
    assert x.grad.tolist() == [6, 8]


@pytest.mark.parametrize(
    ("kind", "length"), [("fixed", lambda norm: 1), ("raw", lambda norm: norm), ("clipped", lambda x: x.clamp_max(2.3))]
)
def test_a_reading_is_the_balls_exponential_map(kind, length):
    directions = F.normalize(torch.randn(4, 8, generator=torch.Generator().manual_seed(0)))
    norms = torch.tensor([[0.5], [2.0], [3.0], [9.0]])
    lifted = Lift(kind, 8, radius=2, curvature=0.1)(directions * norms, "text")
    expected = geoopt.PoincareBall(0.1).expmap0(directions * length(norms))
    torch.testing.assert_close(geometry.to_poincare(lifted, 0.1).float(), expected)


@pytest.mark.parametrize("lift", ["lossless", "scaled", "fixed", "clipped", "raw"])
def test_the_curvature_can_stay_fixed_under_any_lift(make_run, lift):
    learned, fixed = (make_run().model("hanclip", lift=lift, learn_curvature=x) for x in (True, False))
    assert fixed.curvature == pytest.approx(0.1, rel=1e-6)
    assert (learned.curvature != fixed.curvature) == (lift in ("lossless", "scaled"))


@pytest.mark.parametrize("lift", ["clipped", "raw"])
def test_an_export_keeps_the_reading(make_run, tmp_path, lift):
    hyplib.export(model := make_run().model("hanclip", lift=lift), tmp_path / "export")
    torch.testing.assert_close(hyplib.load(tmp_path / "export").encode_text("a dog"), model.encode_text("a dog"))


def test_commas_can_be_stripped_from_the_negative_alone(make_run):
    run, record = make_run(), Record("", ("a dog, on grass",), negative_captions=("a dog, not on grass",))
    for commas, expected in [(True, "a dog, not on grass"), (False, "a dog not on grass")]:
        texts = run.recipe(run.job("hanclip", negative_commas=commas)).texts(record, 0, random.Random(0))
        assert (texts["positive"], texts["negative"]) == ("a dog, on grass", expected)


def test_hyfls_lift_is_not_called_hanclips_but_an_old_folder_that_did_still_opens(make_run):
    with pytest.raises(HyplibError, match="HyFL's lift, so write scaled"):
        make_run(hanclip={"lift": "paper"})
    run = make_run(hanclip={"lift": "scaled"})
    folder = run.train(run.job("hanclip"))
    record = (folder / "training.json").read_text().replace('"scaled"', '"paper"')
    (folder / "training.json").write_text(json.dumps(json.loads(record) | {"format": 2}))
    (old := run.folder / "old.yaml").write_text(as_yaml(run.config).replace("scaled", "paper").replace("t 3", "t 2", 1))
    again = Run(load_config(old, [f"out={run.folder}"]))
    assert again.train(again.job("hanclip")) == folder


def test_each_term_of_the_control_is_as_sharp_as_the_hyperbolic_one(make_run):
    run = make_run(hanclip={"batch_size": 128, "lora_dropout": 0})
    recipe = run.recipe(run.job("hanclip"))
    rows = [recipe.texts(record, 0, random.Random(f"{row} 0")) for row, record in enumerate(recipe.records)]
    p, w, n = (F.normalize(run.pretrained().text_features([x[role] for x in rows])).double() for role in rows[0])
    images = F.normalize(run.pretrained().image_features([record.image for record in recipe.records])).double()

    def slope(cosines):
        """By the law of cosines and autograd, at radius 2 and curvature 0.1."""
        r = torch.tensor(2 * 0.1**0.5, dtype=torch.float64)
        distances = (r.cosh() ** 2 - r.sinh() ** 2 * cosines.requires_grad_()).acosh() / 0.1**0.5
        return (-torch.autograd.grad(distances.sum(), cosines)[0]).median()

    to_images = slope(images @ p.T)
    between_texts = slope(torch.cat([(w * p).sum(1), (w * n).sum(1)]))
    assert between_texts > 1.5 * to_images

    control = run.model("hanclip", geometry="euclidean").history["log"][0]
    same = torch.tensor([[a["positive"] == b["positive"] for b in rows] for a in rows])
    expected = {
        "text_to_image": cross_entropy(w @ images.T * to_images / 0.01, same).item(),
        "text_to_text": cross_entropy(w @ torch.cat([p, n]).T * between_texts / 0.01, same).item(),
    }
    assert {name: control[name] for name in expected} == pytest.approx(expected, rel=1e-2)
