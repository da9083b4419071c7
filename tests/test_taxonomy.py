"""Classifying in a tree against plain loops, and the layout against geoopt."""

import json
import math
import re
import shutil
from pathlib import Path

import geoopt
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy.sparse.csgraph import shortest_path
from tiny import tiny_siglip

import hyplib
from hyplib import HyplibError, geometry
from hyplib.data.portraits import write_portraits
from hyplib.data.readers import read_records
from hyplib.data.trees import read_tree
from hyplib.evaluation.layout import lay_out, place
from hyplib.evaluation.prompts import node_names
from hyplib.evaluation.taxonomy import INNER_BIAS, ROOT_BIAS, SIGLIP_ROOT_BIAS, Classifier, answer
from hyplib.models import checkpoint

PROMPTS = ["{}"]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    write_portraits(folder := tmp_path_factory.mktemp("portraits"))
    return read_records(folder / "chains.jsonl")


@pytest.fixture(scope="module")
def rows(records):
    """Food lies one level less deep than the rest."""
    chains = [[name for name in record.chains[0][:3] if name not in ("fruit", "fast food")] for record in records]
    return [{"image": x.image, "chain": chain, "label": chain[-1]} for x, chain in zip(records, chains, strict=True)]


@pytest.fixture(scope="module")
def model(backbone):
    return hyplib.load(backbone, "cpu")


def by_hand(model, rows, confidence):
    """Each photo's path, its mass and its specificity."""
    leaves = {tuple(row["chain"]) for row in rows}
    nodes = sorted({leaf[:depth] for leaf in leaves for depth in range(len(leaf) + 1)})
    names = [", a type of ".join(node[::-1][:2]) or "something" for node in nodes]
    biases = torch.tensor([0 if node in leaves else INNER_BIAS if node else ROOT_BIAS for node in nodes])
    images, texts = model.encode_image([row["image"] for row in rows]), model.encode_text(names)
    for chances in (100 * F.normalize(images) @ F.normalize(texts).T + biases).double().softmax(1).tolist():
        under = {}
        for node, chance in zip(nodes, chances, strict=True):
            for depth in range(len(node) + 1):
                under.setdefault(node[:depth], []).append(chance)
        enough = [path for path in under if sum(under[path]) >= confidence]
        best = max(enough, key=lambda path: (-len(under[path]), sum(under[path])))
        count = 1 if best in leaves else max(2, sum(leaf[: len(best)] == best for leaf in leaves))
        yield list(best), sum(under[best]), 1 - math.log(count) / math.log(len(leaves))


@pytest.mark.parametrize("confidence", [0, 0.3, 0.7, 0.999])
def test_classify_and_the_task_against_a_plain_loop(model, rows, confidence):
    paths, masses, specific = zip(*by_hand(model, rows, confidence), strict=True)
    found = hyplib.classify(model, rows, rows, confidence, prompts=PROMPTS)
    assert found.image.tolist() == [row["image"] for row in rows] and found.path.tolist() == list(paths)
    assert found.confidence.tolist() == pytest.approx(masses, abs=1e-4)

    right = np.array([row["chain"][: len(path)] == path for row, path in zip(rows, paths, strict=True)])
    nodes = [
        [{tuple(x[:i]) for i in range(len(x) + 1)} for x in (a["chain"], b)] for a, b in zip(rows, paths, strict=True)
    ]
    expected = {"right": 100 * right.mean(), "specificity": 100 * (right * specific).mean()}
    if not right.all():
        expected["mistake_distance"] = np.array([len(one ^ other) for one, other in nodes])[~right].mean()
    named = [row | {"label": ", a type of ".join(row["chain"][:-3:-1])} for row in rows]
    expected["top1"] = hyplib.evaluate(model, "classification", named, prompts=PROMPTS).metrics["top1"]
    summary = hyplib.evaluate(model, "taxonomy", rows, confidence=confidence, prompts=PROMPTS).summary()
    assert summary["metrics"] == pytest.approx(expected, abs=1e-4)
    assert all(low <= summary["metrics"][name] <= high for name, (low, high) in summary["intervals"].items())


def test_siglip_has_a_root_bias_of_its_own_also_once_it_is_saved(rows, tmp_path):
    siglip = hyplib.load(tiny_siglip(tmp_path / "siglip"), "cpu")
    checkpoint.save(siglip, tmp_path / "saved")
    image = siglip.index_vectors(rows[0]["image"])
    root, dog = (100 * siglip.query_vectors(["something", "dog"]) @ image[0]).tolist()
    for model in (siglip, hyplib.load(tmp_path / "saved", "cpu")):
        probabilities = next(Classifier(model, read_tree(["dog", "cat"]), PROMPTS).probabilities(image))[0]
        assert (probabilities[0] / probabilities[1]).log() == pytest.approx(root - dog + SIGLIP_ROOT_BIAS, abs=1e-3)


def test_the_answer_backs_off_step_by_step():
    tree = read_tree(["a > b > c", "a > b > d", "a > e", "f > g > h"])
    chances = torch.tensor([[0.4, 0.3, 0.2, 0.1], [0, 0, 0, 1]], dtype=torch.float64)
    found = [["".join(tree.paths[node]) for node in answer(tree, chances, x)[0]] for x in (0, 0.5, 0.8, 0.95, 1)]
    assert found == [[first, "fgh"] for first in ("abc", "ab", "a", "", "")]


WORDS = ["something", "animal", "dog", "cat", "horse", "dalmatian", "food", "pizza", "cars", "birds", "red", "small"]


@pytest.fixture
def literal(backbone, monkeypatch, tmp_path):
    """Classifies a photo of some words, with a model that sees which of WORDS a text or a file's name holds."""

    def features(items):
        texts = [re.findall("[a-z]+", Path(item).name.lower()) for item in items]
        return torch.tensor([[float(word in text) for word in WORDS] + [3.0] for text in texts])

    model = hyplib.load(backbone, "cpu")
    monkeypatch.setattr(model, "text_features", features)
    monkeypatch.setattr(model, "image_features", features)

    def classify(words, tree):
        (photo := tmp_path / f"{words}.png").touch()
        return hyplib.classify(model, photo, tree, prompts=PROMPTS).path[0]

    return classify


@pytest.mark.parametrize(
    "tree", [["animal > dog", "animal > cat", "animal > horse"], ["red dog", "cat"], ["animal > red dog", "pizza"]]
)
def test_a_photo_of_nothing_in_the_tree_is_not_placed(literal, tree):
    assert literal("something red", tree) == [] and "dog" in literal("dog animal", tree)[-1]


@pytest.mark.parametrize("others", [[], ["cat"], ["dog > red", "food > pizza"]])
def test_a_node_can_be_the_answer_though_one_child_fits_best(literal, others):
    tree = ["dog", "dog > dalmatian", *others]
    assert literal("dog", tree) == ["dog"] and literal("dalmatian dog", tree) == ["dog", "dalmatian"]


def test_a_node_is_read_with_its_parent(literal):
    assert literal("small red birds", ["Cars > Red", "Birds > Small"]) == ["Birds", "Small"]
    paths = ["Men > Shoes > Red", "Women > Shoes > Red", "a > abbey", "2024 > oak_tree", "n02084071x > n01440764"]
    tree = read_tree(paths)
    assert [node_names(tree.paths)[leaf] for leaf in tree.leaves] == [
        "Red, a type of Men Shoes",
        "Red, a type of Women Shoes",
        "abbey",
        "oak tree",
        "tench, a type of n02084071x",
    ]


FORMS = {
    "list": list,
    "tuple": tuple,
    "generator": lambda paths: (Path(path) for path in paths),
    "bytes": lambda paths: [path.encode() for path in paths],
    "array": np.array,
    "index": pd.Index,
    "series": lambda paths: pd.Series(paths, index=[7, 5, 5, 1]),
    "frame": lambda paths: pd.DataFrame({"image": paths, "label": list("abcd")}, index=[7, 5, 5, 1]),
    "columns": lambda paths: {"image": paths},
    "rows": lambda paths: iter([{"image": path} for path in paths]),
    "file": lambda paths: pd.DataFrame({"image": paths}).to_csv("list.csv") or "list.csv",
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_one_answer_a_row_however_photos_are_given(model, rows, form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hyplib.evaluation.layout.STEPS", 1)
    paths = [rows[i]["image"] for i in (50, 0, 50, 90)]
    found = hyplib.classify(model, form(paths), rows, 0, prompts=PROMPTS)
    assert found.image.tolist() == paths
    assert found.path.tolist() == [path for path, *_ in (list(by_hand(model, rows, 0))[i] for i in (50, 0, 50, 90))]
    if isinstance(given := form(paths), pd.Series | pd.DataFrame):
        assert found.index.equals(given.index)
    assert sorted(hyplib.find(model, form(paths), "a dog").image) == sorted(set(paths))
    assert hyplib.photo_map(model, form(paths), rows, prompts=PROMPTS).page.count("data:image") == 3


def test_an_unreadable_photo_keeps_its_row(command, backbone, rows, tmp_path):
    (tmp_path / "broken.png").write_text("no image")
    shutil.copy(rows[0]["image"], "whole.png")
    (tmp_path / "m.csv").write_text("image,chain\nbroken.png,a > b\nwhole.png,c > d\n")
    broken, whole = json.loads(command("classify", backbone, "m.csv", "m.csv", "--json")[1])["results"]
    assert broken["path"] is broken["confidence"] is None and whole["confidence"] >= 0.7
    lines = command("classify", backbone, "m.csv", "m.csv", "--confidence", 1)[1].splitlines()
    assert [line.split("\t")[-1] for line in lines] == ["(unreadable)", "(not placed)"]


@pytest.mark.parametrize("recipe", ["hyfl", "hanclip", "hierarchy"])
def test_an_untrained_lift_changes_no_answer(backbone, model, rows, tmp_path, recipe):
    data = [{**row, "caption": "a thing", "long_caption": "A thing. It is drawn."} for row in rows[:8]]
    settings = {"stretch": 1} if recipe == "hyfl" else {}
    lifted = hyplib.train(recipe, data, backbone=backbone, out=tmp_path, steps=0, device="cpu", **settings)
    before, after = (hyplib.classify(one, rows, rows, prompts=PROMPTS) for one in (model, lifted))
    assert after.path.tolist() == before.path.tolist()
    assert after.confidence.tolist() == pytest.approx(before.confidence.tolist(), abs=1e-3)


def test_an_accuracy_sets_the_least_confidence_that_reaches_it(model, rows):
    found = hyplib.classify(model, rows[:2], rows, accuracy=0.5, labelled=rows, prompts=PROMPTS).attrs["confidence"]
    lower = max(x for x in [*(step / 100 for step in range(100)), 0.995, 0.999] if x < found)
    right = [hyplib.evaluate(model, "taxonomy", rows, confidence=x, prompts=PROMPTS).metrics for x in (lower, found)]
    assert right[0]["right"] < 50 * 97 / 96 <= right[1]["right"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confidence": 70}, "confidence is 70. Give a number from 0 to 1"),
        ({"confidence": math.nan}, "from 0 to 1"),
        ({"accuracy": 0.9}, "and the labelled photos"),
        ({"accuracy": 0.9, "labelled": 96, "confidence": 0.5}, "either"),
        ({"accuracy": 95, "labelled": 96}, "accuracy is 95"),
        ({"accuracy": 0.95, "labelled": 10}, "10 labelled photos are too few"),
    ],
)
def test_a_mistake_is_named(model, rows, options, message):
    options = options | ({"labelled": rows[: options["labelled"]]} if "labelled" in options else {})
    with pytest.raises(HyplibError, match=message):
        hyplib.classify(model, rows[:2], rows, prompts=PROMPTS, **options)


def test_commands(command, backbone, model, rows, tmp_path):
    lines = [" > ".join(row["chain"]) for row in rows[::16]]
    (tmp_path / "tree.txt").write_text("\n".join(lines))
    photo = rows[0]["image"]
    (best,) = json.loads(command("classify", backbone, photo, "tree.txt", "--confidence", 0, "--json")[1])["results"]
    assert " > ".join(best["path"]) in lines and best["image"] == photo
    assert hyplib.traverse(model, photo, "tree.txt") == hyplib.traverse(model, photo, rows[::16]) == best["path"][::-1]
    assert command("classify", backbone, photo, "tree.txt", "--confidence", 0)[1].endswith(
        " > ".join(best["path"]) + "\n"
    )

    for _ in range(2):
        assert command("map", backbone, photo, "tree.txt", "--page", "map.html") == (0, "map.html\n")
    assert "is no map of photos" in command("map", backbone, photo, "tree.txt", "--page", "tree.txt")[0]
    assert (tmp_path / "tree.txt").read_text().splitlines() == lines


def test_a_deep_tree_fits_the_disk_twice_as_well_as_the_plane():
    tree = read_tree([" > ".join(f"{leaf:05b}") for leaf in range(32)] + ["shallow"])
    links = np.zeros((len(tree.paths),) * 2)
    links[range(len(links)), tree.parents] = 1
    wanted, ball = 1.5 * torch.from_numpy(shortest_path(links, directed=False)), geoopt.PoincareBall()
    curved, flat = ball.expmap0(lay_out(tree) / 2), lay_out(tree, curvature=0)
    in_disk, in_plane = (
        (found / wanted - 1)[wanted > 0].abs().mean()
        for found in (ball.dist(curved[:, None], curved), torch.cdist(flat, flat))
    )
    assert in_disk < min(0.1, in_plane / 2)


def test_a_tree_of_a_hundred_levels_stays_inside_the_disk():
    points = lay_out(read_tree([" > ".join(map(str, range(100))), "0 > side", "other"]))
    assert geometry.to_poincare(points).norm(dim=1).max() < 1 - 1e-9


def test_a_photo_lies_at_the_midpoint_and_no_leaf_wins_by_its_depth():
    leaves = 3 * F.normalize(torch.randn(5, 2, generator=torch.Generator().manual_seed(0)).double())
    chances, ball = torch.tensor([0.4, 0.3, 0.1, 0.1, 0.1]).double(), geoopt.PoincareBall()
    expected = ball.weighted_midpoint(ball.expmap0(leaves / 2), chances**2)
    assert torch.allclose(geometry.to_poincare(place(leaves, chances[None], power=2))[0], expected)
    opposite = torch.tensor([[2.0, 0], [-6, 0]]).double()
    assert place(opposite, torch.full((1, 2), 0.5).double()).norm() < 1e-9


def test_a_confidence_is_chosen_on_held_out_rows_of_a_jsonlines_tree(backbone, scenes, tmp_path, monkeypatch):
    rows = []
    for i, side in enumerate(["train", "train", "val", "val", "test", "test"]):
        (tmp_path / side).mkdir(exist_ok=True)
        shutil.copy(scenes / f"images/train_{i:04}.png", tmp_path / side / f"{i}.png")
        rows.append({"image": f"{side}/{i}.png", "chain": ["animal", ["dog", "cat"][i % 2]]})
    (manifest := tmp_path / "rows.jsonlines").write_text("\n".join(map(json.dumps, rows)))
    seen = []
    choose = "hyplib.evaluation.taxonomy.Classifier.confidence_for"
    monkeypatch.setattr(choose, lambda _, records, accuracy: seen.extend(records) or 0.0)
    answers = hyplib.classify(backbone, tmp_path / "test", manifest, accuracy=0.5, labelled=manifest)
    assert [Path(record.image).name for record in seen] == ["2.png", "3.png"]
    assert {tuple(path) for path in answers.path} <= {(), ("animal",), ("animal", "dog"), ("animal", "cat")}
