"""Classifying in a tree against plain loops, the layout against geoopt, and the map in a browser."""

import json
import math
import re

import geoopt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from browser import needs_browser, opened
from scipy.sparse.csgraph import shortest_path

import hyplib
from hyplib import HyplibError, geometry
from hyplib.data.portraits import write_portraits
from hyplib.data.readers import read_records
from hyplib.data.trees import read_tree
from hyplib.evaluation.layout import lay_out, place
from hyplib.evaluation.taxonomy import answer
from hyplib.plots.photo_map import PhotoMap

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
    """Each photo's path and its mass."""
    leaves = list(dict.fromkeys(tuple(row["chain"]) for row in rows))
    images, texts = model.encode_image([row["image"] for row in rows]), model.encode_text([x[-1] for x in leaves])
    for chances in (100 * F.normalize(images) @ F.normalize(texts).T).double().softmax(1).tolist():
        under = {}
        for leaf, chance in zip(leaves, chances, strict=True):
            for depth in range(len(leaf) + 1):
                under.setdefault(leaf[:depth], []).append(chance)
        enough = [path for path in under if sum(under[path]) >= confidence]
        best = max(enough, key=lambda path: (-len(under[path]), sum(under[path])))
        yield list(best), sum(under[best]), 1 - math.log(len(under[best])) / math.log(len(leaves))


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
    expected["top1"] = hyplib.evaluate(model, "classification", rows, prompts=PROMPTS).metrics["top1"]
    summary = hyplib.evaluate(model, "taxonomy", rows, confidence=confidence, prompts=PROMPTS).summary()
    assert summary["metrics"] == pytest.approx(expected, abs=1e-4)
    assert all(low <= summary["metrics"][name] <= high for name, (low, high) in summary["intervals"].items())


def test_the_answer_backs_off_step_by_step():
    tree = read_tree(["a > b > c", "a > b > d", "a > e", "f > g > h"])
    chances = torch.tensor([[0.4, 0.3, 0.2, 0.1], [0, 0, 0, 1]], dtype=torch.float64)
    found = [["".join(tree.paths[node]) for node in answer(tree, chances, x)[0]] for x in (0, 0.5, 0.8, 0.95, 1)]
    assert found == [[first, "fgh"] for first in ("abc", "ab", "a", "", "")]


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


HOSTILE = '</script><img src=x onerror="document.title=1">&amp;'


@pytest.fixture(scope="module")
def page_file(rows, tmp_path_factory):
    """Every photo is put on its true leaf."""
    chains = [[name.replace("owl", HOSTILE) for name in row["chain"]] for row in rows]
    tree = read_tree(chains)
    certain = F.one_hot(torch.tensor([tree.leaves.index(tree.paths.index(tuple(chain))) for chain in chains]))
    made = PhotoMap(tree, [row["image"] for row in rows], [certain.double()], 0.7)
    (file := tmp_path_factory.mktemp("map") / "map.html").write_text(made.page, "utf-8")
    file.with_name("framed.html").write_text(f'<meta charset="utf-8">{made._repr_html_()}', "utf-8")
    return file


def settled(page):
    page.wait_for_function("!flight && !frame")
    return page.locator("#path button").all_inner_texts()


def spot(page, which):
    """Where the first thing that is drawn, and for which `which` holds, lies on the screen."""
    settled(page)
    page.locator("canvas").scroll_into_view_if_needed()
    box, (x, y) = page.locator("canvas").bounding_box(), page.evaluate(f"(t => [t.x, t.y])(targets.find(t => {which}))")
    return box["x"] + x, box["y"] + y


@needs_browser
@pytest.mark.parametrize("width", [1280, 390])
def test_a_stranger_finds_the_dogs(page_file, width):
    with opened(page_file, width, has_touch=True) as page:
        press = page.mouse.click if width == 1280 else page.touchscreen.tap
        assert not page.evaluate("document.documentElement.scrollWidth > innerWidth")
        for name in ("animal", "mammal", "dog"):
            press(*spot(page, f"t.node?.name === '{name}'"))
        assert settled(page) == ["All photos", "animal", "mammal", "dog"]
        assert page.evaluate("length(seen(current.at))") < 1e-6
        shown = page.locator("#photos img").evaluate_all("all => all.map(x => x.naturalWidth && x.alt)")
        assert len(shown) == 4 and all(re.fullmatch(r"dog_\w+\.png", name) for name in shown)

        press(*spot(page, "t.photo?.name.startsWith('dog')"))
        assert "animal › mammal › dog" in page.locator("#chosen").inner_text()

        page.locator("#find").fill("Cats")
        page.keyboard.press("Enter")
        assert settled(page)[-1] == "cat"


@needs_browser
def test_dragging_by_mouse_and_by_finger_keeps_a_point_under_the_pointer(page_file):
    where = "pixel(seen(nodes[1].at))"
    with opened(page_file, 390, has_touch=True) as page:
        settled(page)
        page.mouse.move(*page.evaluate(where))
        page.mouse.down()
        page.mouse.move(150, 220, steps=4)
        page.mouse.up()
        assert page.evaluate(where) == pytest.approx([150, 220], abs=2)

        touch = page.context.new_cdp_session(page)
        for kind, points in (("Start", [(150, 220)]), ("Move", [(200, 180)]), ("Move", [(250, 120)]), ("End", [])):
            fingers = [{"x": x, "y": y} for x, y in points]
            touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": fingers})
        assert settled(page) == ["All photos"] and page.evaluate(where) == pytest.approx([250, 120], abs=2)


@needs_browser
def test_the_keyboard_alone_will_do_and_names_stay_text(page_file):
    with opened(page_file, 1280) as page:
        page.keyboard.press("Tab")
        for key in ["ArrowUp"] * 12 + ["Enter"]:
            page.keyboard.press(key)
        assert len(deep := settled(page)) > 1
        page.keyboard.press("Backspace")
        assert settled(page) == deep[:-1]
        page.keyboard.press("Home")
        assert settled(page) == ["All photos"]

        page.keyboard.press("Tab")
        page.keyboard.type("onerror")
        page.keyboard.press("Enter")
        assert settled(page)[-1] == HOSTILE and page.title() == "A map of photos"

        page.goto(page_file.with_name("framed.html").as_uri())
        assert page.frame_locator("iframe").locator("h1").inner_text() == "96 photos in 34 categories"
