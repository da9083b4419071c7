"""The hierarchy task against plain loops, and the recipe, heads and walks on a tiny model."""

import json
import math
import re
from itertools import combinations

import geoopt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from folders import edit_rows, steps_taken, stop_training
from PIL import Image
from scipy.stats import kendalltau

import hyplib
from hyplib import HyplibError, geometry
from hyplib.data.portraits import write_portraits
from hyplib.data.readers import read_records
from hyplib.geometry.scores import FLAT, cone_excess, gromov_product
from hyplib.models.export import export
from hyplib.models.lift import Lift
from hyplib.runs.preflight import chosen_notebooks
from hyplib.search import Index

KINDS = {
    "hyperbolic": {},
    "flat": {"curvature": 0},
    "cones": {"dimension": 4, "contrast_weight": 1, "cone_weight": 1, "curvature": 0.5, "temperature": 0.1},
    "sphere": {
        "geometry": "euclidean",
        "dimension": 8,
        "contrast_weight": 1,
        "temperature": 0.5,
        "text_radii": (0.6, 1.5),
    },
}


class Stretch(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.full((width,), 0.2))

    def forward(self, features, modality):
        return features * self.scale


@pytest.fixture(scope="module")
def chains(tmp_path_factory):
    write_portraits(folder := tmp_path_factory.mktemp("portraits"))
    return folder / "chains.jsonl"


@pytest.fixture(scope="module")
def models(backbone, chains, tmp_path_factory):
    small = {"backbone": backbone, "device": "cpu", "steps": 30, "lr": 0.01, "batch_size": 16}
    found = {
        name: hyplib.train("hierarchy", chains, out=tmp_path_factory.mktemp(name), **small | settings)
        for name, settings in KINDS.items()
    }
    return found | {"pretrained": hyplib.load(backbone, "cpu")}


@pytest.fixture
def train(backbone, chains, tmp_path):
    def call(recipe="hierarchy", data=chains, out="run", **settings):
        small = {"backbone": backbone, "device": "cpu", "steps": 3, "batch_size": 8}
        return hyplib.train(recipe, data, out=tmp_path / out, **small | settings)

    return call


def test_gromov_product_against_geoopt_and_flat_space():
    u, v = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    ball = geoopt.PoincareBall(0.7)
    x, y = ball.expmap0(u.double() / 2), ball.expmap0(v.double() / 2)
    expected = (ball.dist0(x)[:, None] + ball.dist0(y) - ball.dist(x[:, None], y)) / 2
    assert torch.allclose(gromov_product(u, v, 0.7), expected.float(), atol=1e-5)
    flat = (u.norm(dim=1)[:, None] + v.norm(dim=1) - torch.cdist(u, v)) / 2
    assert torch.allclose(gromov_product(u, v, FLAT), flat, atol=1e-5)
    outside = F.cosine_similarity(u, v - u).acos() - (0.2 / u.norm(dim=1)).asin()
    assert torch.allclose(cone_excess(u, v, 0.1, FLAT), outside, atol=1e-5)


def walked(scores, radii):
    picks = [max((t for t in radii if radii[t] <= limit + 1e-5), key=scores.get) for limit in limits(radii)]
    return list(dict.fromkeys(picks))


def limits(radii):
    return np.linspace(max(radii.values()), min(radii.values()), 50)


@pytest.mark.parametrize("name", [*KINDS, "pretrained", "words"])
def test_metrics_and_walks_against_a_plain_loop(models, chains, name):
    model, records = models.get(name, models["pretrained"]), read_records(chains, split="test")
    texts = list(dict.fromkeys(text for record in records for text in record.chains[0]))
    embedded, images = model.encode_text(texts), model.encode_image([record.image for record in records])
    from_root = F.normalize(embedded) - F.normalize(model.encode_text("")) if model.curvature is None else embedded
    radii = {t: len(t.split()) if name == "words" else x.norm().item() for t, x in zip(texts, from_root, strict=True)}
    scores = model.similarity(images.double(), embedded.double())
    walks = [walked(dict(zip(texts, row, strict=True)), radii) for row in scores.tolist()]
    hits = [len({*walk} & {*record.chains[0]}) for walk, record in zip(walks, records, strict=True)]
    orders = [[radii[text] for text in record.chains[0]] for record in records]
    # scipy divides by the untied pairs, and here a tie counts as no order.
    untied = [np.mean([a != b for a, b in combinations(order, 2)]) for order in orders]
    cosines, own = F.normalize(images.double()) @ F.normalize(embedded.double()).T, torch.arange(len(records))
    leaves = cosines[:, [texts.index(record.chains[0][-1]) for record in records]]
    expected = {
        "precision": np.mean([hit / len(walk) for hit, walk in zip(hits, walks, strict=True)]),
        "recall": np.mean(hits) / 4,
        "tau": np.mean([kendalltau(o, range(4))[0] * share**0.5 for o, share in zip(orders, untied, strict=True)]),
        "leaf_r1": np.mean([(leaves.argmax(axis) == own).double().mean() for axis in (0, 1)]),
    }
    scorer = "words" if name == "words" else "plain"
    found = hyplib.evaluate(model, "hierarchy", chains, split="test", scorer=scorer).metrics
    assert {key: found[key] / 100 for key in expected} == pytest.approx(expected, abs=1e-6)
    if name != "words":
        assert hyplib.traverse(model, records[3].image, texts) == walks[3]
        assert hyplib.evaluate(model, "retrieval", chains, split="test").metrics["r1"] == pytest.approx(
            found["leaf_r1"]
        )


def test_cone_metrics_against_a_plain_loop(models, chains):
    model, records = models["cones"], read_records(chains, split="test")
    found, k = hyplib.evaluate(model, "hierarchy", chains, split="test").metrics, model.curvature
    images, others = model.encode_image([record.image for record in records]), ~torch.eye(len(records), dtype=bool)
    for level in range(4):
        texts = model.encode_text([record.chains[0][level] for record in records])[:, None]
        aperture = (2 * model.lift.cone_constant * math.sqrt(k) / (math.sqrt(k) * texts.norm(dim=-1)).sinh()).asin()
        inside = 100.0 * (geometry.exterior_angle(texts, images, k) <= aperture)
        assert found[f"own_in_cone_{level + 1}"] == pytest.approx(inside.diag().mean().item(), abs=1e-3)
        assert found[f"others_in_cone_{level + 1}"] == pytest.approx(inside[others].mean().item(), abs=1e-3)
    assert found["others_in_cone_1"] > 0 == found["half_spaces"]


def test_one_radius_is_no_order_and_ranks_as_the_backbone(train, models, chains):
    untrained, pretrained = (hyplib.evaluate(m, "hierarchy", chains) for m in (train(steps=0), models["pretrained"]))
    assert untrained.metrics["tau"] == 0 and untrained.metrics["leaf_r1"] == pretrained.metrics["leaf_r1"]
    rescored = hyplib.evaluate(models["pretrained"], "hierarchy", chains, scorer="gromov").metrics
    assert rescored["tau"] == pretrained.metrics["tau"] and rescored["leaf_t2i_r1"] == pretrained.metrics["leaf_t2i_r1"]
    assert rescored["precision"] != pretrained.metrics["precision"]


@pytest.mark.parametrize("name", KINDS)
def test_training_orders_the_levels(models, chains, name):
    after, before = (hyplib.evaluate(models[key], "hierarchy", chains).metrics["tau"] for key in (name, "pretrained"))
    assert after > max(before + 15, 50)
    assert models[name].curvature == pytest.approx({"flat": 0, "sphere": None, "cones": 0.5}.get(name, 1), abs=1e-7)


@pytest.mark.parametrize("name", KINDS)
def test_search_and_any_index_order_photos_as_similarity_does(models, chains, name):
    model, photos = models[name], [record.image for record in read_records(chains)[:12]]
    scores = model.similarity(model.encode_image(photos), model.encode_text("a dog"))[:, 0]
    products = model.index_vectors(photos) @ model.query_vectors("a dog")[0]
    assert (scores[products.argsort()].diff() > -1e-5).all()
    results = Index.build(model, photos).search("a dog", 12)["results"]
    assert {one["image"]: one["score"] for one in results} == pytest.approx(
        dict(zip(photos, scores.tolist(), strict=True)), abs=1e-4
    )


@pytest.mark.parametrize("name", KINDS)
def test_the_exported_cards_code_gives_the_models_scores(models, chains, tmp_path, name):
    model, texts = models[name], ["animal", "a dog on a blue background"]
    images = [Image.open(record.image) for record in read_records(chains)[:3]]
    export(model, tmp_path, "open_clip")
    variables = {"folder": str(tmp_path), "texts": texts, "images": images}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (tmp_path / "README.md").read_text(), re.DOTALL)), variables)
    expected = model.similarity(model.encode_image(images), model.encode_text(texts))
    assert torch.allclose(variables["scores"].float(), expected, atol=1e-4)


def test_chains_of_any_depth_with_and_without_photos(train, chains, tmp_path):
    mixed = chains.with_name("mixed.jsonl")
    mixed.write_text(chains.read_text())
    edit_rows(mixed, lambda i, row: {"chains": [row["chains"][0][: 2 + i % 3]]} | ({"image": ""} if i % 8 < 4 else {}))
    settings = KINDS["cones"] | {"data": mixed, "towers": "both", "layers": 1}
    whole, parts = train(**settings), train(**settings, micro_batch_size=2, out="parts")
    assert parts.history["log"][-1] == pytest.approx(whole.history["log"][-1], rel=1e-3) and whole.history["rows"] == 48

    (tmp_path / "lone.csv").write_text("chain\nanimal > dog > a brown dog\nfood > ripe fruit\n")
    with pytest.warns(UserWarning, match="No chain has a photo"):
        model = train(data=tmp_path / "lone.csv", out="lone", steps=150, lr=0.01, contrast_weight=1)
    radii = model.encode_text(["animal", "food", "dog", "ripe fruit", "a brown dog"]).norm(dim=1)
    first, deepest = model.history["settings"]["text_radii"]
    assert ((radii - first) / (deepest - first)).tolist() == pytest.approx([0, 0, 0.5, 1, 1], abs=0.1)
    with pytest.raises(HyplibError, match="row 2: the row names no image"):
        hyplib.evaluate(model, "hierarchy", tmp_path / "lone.csv")


def test_one_very_long_chain_leaves_the_others_in_order(train, chains):
    rows = [{"chain": list(record.chains[0])} for record in read_records(chains, split="train")]
    long = [{"chain": [f"level {level}" for level in range(100)]}]
    settings = {"steps": 40, "lr": 0.01, "batch_size": 16}
    plain, mixed = (train(data=rows + more, out=str(len(more)), **settings) for more in ([], long))
    before, after = (hyplib.evaluate(model, "hierarchy", chains).metrics["tau"] for model in (plain, mixed))
    assert after > before - 10 > 40


def test_a_model_of_ragged_chains_classifies_and_retrieves_as_its_backbone(train, models, chains):
    records = read_records(chains, split="test")
    ragged = [{"chain": list(record.chains[0][i // 2 % 3 : 3])} for i, record in enumerate(records)]
    model = train(data=ragged, steps=60, lr=0.01)
    rows = [{"image": x.image, "label": x.chains[0][i % 3], "caption": x.chains[0][-1]} for i, x in enumerate(records)]
    assert model.encode_text([row["label"] for row in rows]).norm(dim=1).std() > 0.02
    for task in ("classification", "retrieval"):
        assert hyplib.evaluate(model, task, rows).metrics == hyplib.evaluate(models["pretrained"], task, rows).metrics


class Noisy(torch.nn.Sequential):
    def __init__(self, width):
        super().__init__(torch.nn.Dropout(0.5), torch.nn.BatchNorm1d(width))

    def forward(self, features, modality):
        return super().forward(features) / 10


def test_an_own_lift_is_in_training_mode_only_while_it_trains(train):
    model = train(lift=Noisy)
    assert model.lift.own[1].num_batches_tracked == 3 * 2  # images and texts, at each step
    assert torch.equal(model.encode_text("a dog"), model.encode_text("a dog"))


def test_texts_past_the_deepest_level_keep_their_order_and_none_strays_inward():
    lift, radii = Lift("depth", 4, 3.0).requires_grad_(False), []
    lift.text_radii = torch.tensor([1.0, 2.0])
    for depth in (-1.0, 0.0, 0.5, 1.0, 1.2, 1.4):
        lift.depth[2].bias.fill_(depth)
        radii.append(lift(torch.ones(1, 4), "text").norm().item())
    assert radii == pytest.approx([1, 1, 1.5, 2, 2.01, 2.02])


@pytest.mark.parametrize("head", [KINDS["cones"], {"lift": Noisy}])
def test_a_stopped_head_resumes(train, head):
    settings = head | {"trainer": {"save_every": 1}}
    stop_training(lambda: train(**settings), 2)
    with steps_taken() as steps:
        resumed = train(**settings)
    assert steps == [2] and resumed.fingerprint() == train(**settings, out="whole").fingerprint()


@pytest.mark.parametrize("recipe", ["contrastive", "hyfl", "hanclip"])
@pytest.mark.parametrize("geometry", ["hyperbolic", "euclidean"])
def test_every_recipe_trains_a_projection(train, scenes, recipe, geometry):
    settings = {"data": scenes / "train.jsonl", "dimension": 2, "geometry": geometry, "layers": 1}
    trained, untrained = train(recipe, **settings), train(recipe, **settings, steps=0, out="untrained")
    assert trained.encode_text("a dog").shape == trained.encode_image(scenes / "images/test_0000.png").shape == (1, 2)
    assert not torch.equal(trained.lift.projection.weight, untrained.lift.projection.weight)


@pytest.mark.parametrize("recipe", ["contrastive", "hierarchy"])
def test_a_lift_of_ones_own_is_named_and_never_pickled(train, chains, tmp_path, recipe):
    model, folder = train(recipe, lift=Stretch), tmp_path / "run" / recipe
    assert json.loads((folder / "hyplib.json").read_text())["own_lift"] == "Stretch"
    again = hyplib.load(folder, "cpu", lift=Stretch)
    assert torch.equal(again.encode_text("a dog"), model.text_features("a dog") * model.lift.own.scale)
    assert model.lift.own.scale.std() > 0
    with steps_taken() as steps:
        train(recipe, lift=Stretch)
    assert not steps
    with pytest.raises(HyplibError, match=r"hyplib.load\(folder, lift=Stretch\)"):
        hyplib.load(folder)
    with pytest.raises(HyplibError, match="trained with the lift Stretch"):
        hyplib.load(folder, lift=torch.nn.LayerNorm)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dimension": 33}, "features have 32"),
        ({"recipe": "absence", "dimension": 2}, "can have no dimension"),
        ({"dimension": 1}, "greater than or equal to 2"),
        ({"text_radii": (2, 1)}, "text_radii must rise"),
        ({"geometry": "euclidean"}, "Nothing in this model can learn"),
        ({"lift": Stretch(32)}, "Give the class itself"),
        ({"lift": torch.nn.Identity}, r"must take \(features, modality\)"),
    ],
)
def test_a_mistake_is_named(train, settings, message):
    with pytest.raises(HyplibError, match=message):
        train(**settings)


def test_commands_on_generated_chains(command, tmp_path):
    assert command("train", "tiny.yaml", "hierarchy", "--set", "data.root=null", "--set", "hierarchy.steps=9")[0] == 0
    photo, manifest = read_records("run/scenes/chains.jsonl")[0].image, "run/scenes/chains.jsonl"
    steps = json.loads(command("traverse", "run/hierarchy", photo, manifest, "--json")[1])["results"]
    assert [step["text"] for step in steps] == hyplib.traverse("run/hierarchy", photo, manifest)
    assert tuple(step["text"] for step in steps[::-1]) in {record.chains[0] for record in read_records(manifest)}
    (tmp_path / "loose.txt").write_text("\n".join(x for record in read_records(manifest) for x in record.chains[0]))
    steps = json.loads(command("traverse", "run/hierarchy", photo, "loose.txt", "--json")[1])["results"]
    assert [step["radius"] for step in steps] == sorted((step["radius"] for step in steps), reverse=True)
    (tmp_path / "empty.txt").write_text("\n")
    assert "no text" in command("traverse", "run/hierarchy", photo, "empty.txt")[0]
    assert "only the plain" in command("eval", "run/hierarchy", "retrieval", manifest, "--scorer", "words")[0]
    assert "have no chain" in command("eval", "run/hierarchy", "hierarchy", "run/scenes/test.jsonl")[0]


def test_parameters_without_chains_still_run_the_other_notebooks(make_run, capsys):
    assert chosen_notebooks(make_run(data={"root": None}))[-2:] == [8, 9]
    for benchmarks in ({}, {"hierarchy": {"task": "hierarchy", "path": "lost.csv"}}):
        assert chosen_notebooks(make_run(benchmarks=benchmarks)) == [1, 2, 3, 4, 5, 6, 7, 9]
        assert "Notebook 08 is left out" in capsys.readouterr().err
