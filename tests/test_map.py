"""The map's page: what it holds, and how it behaves in a browser."""

import base64
import json
import re
from pathlib import Path
from urllib.parse import unquote

import pytest
import torch
import torch.nn.functional as F
from browser import needs_browser, opened
from PIL import Image, PngImagePlugin

import hyplib
from hyplib.data.portraits import write_portraits
from hyplib.data.readers import read_records
from hyplib.data.trees import read_tree
from hyplib.plots.pages import thumbnail
from hyplib.plots.photo_map import PhotoMap

SECRET = "taken at 12 Elm Street"


def metadata(kind):
    exif = Image.Exif()
    exif[0x010E] = SECRET
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("comment", SECRET)
    return {"comment": SECRET, "exif": exif, "xmp": SECRET.encode(), "pnginfo": chunks}[kind]


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    ("suffix", "kind"), [("jpg", "comment"), ("gif", "comment"), ("png", "pnginfo"), ("jpg", "exif"), ("webp", "xmp")]
)
def test_a_thumbnail_holds_only_pixels(tmp_path, mode, suffix, kind):
    Image.new(mode, (8, 8)).save(photo := tmp_path / f"a.{suffix}", **{kind: metadata(kind)})
    assert SECRET.encode() in photo.read_bytes()
    assert SECRET.encode() not in base64.b64decode(thumbnail(str(photo)).partition(",")[2])


ALBUMS = ["2023/1.png", "2024/1.png", "2024/a #b?/100% é.png"]


@pytest.fixture
def albums(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "alice"))
    monkeypatch.setattr("hyplib.evaluation.layout.STEPS", 1)
    for i, name in enumerate(ALBUMS):
        (photo := tmp_path / "alice/Pictures" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8 + i, 8), (80 * i, 0, 0)).save(photo)
    return tmp_path / "alice/Pictures"


def mapped(backbone, photos, page):
    text = hyplib.photo_map(backbone, photos, ["dog", "cat"], page=page, prompts=["{}"]).page
    assert "alice" not in text
    return json.loads(re.search('type="application/json">(.*?)</script>', text)[1])["photos"]


@pytest.mark.parametrize("page", ["map.html", "Pictures/map.html", "Documents/maps/map.html"])
@pytest.mark.parametrize("form", ["folder", "list", "vectors"])
def test_a_photo_has_its_path_in_the_folder_and_a_link(backbone, albums, page, form):
    photos = [albums / name for name in ALBUMS] if form == "list" else albums
    if form == "vectors":
        hyplib.embed(backbone, albums, photos := albums.parent / "vectors")
    entries = mapped(backbone, photos, page := albums.parent / page)
    assert [entry["name"] for entry in entries] == ALBUMS
    assert [(page.parent / unquote(entry["link"])).resolve() for entry in entries] == [albums / x for x in ALBUMS]


def test_a_page_never_names_the_home_folder(backbone, albums, tmp_path, capsys):
    assert [entry["link"] for entry in mapped(backbone, albums, tmp_path / "map.html")] == [None] * 3
    assert "write the page near the photos" in capsys.readouterr().err
    Image.new("RGB", (8, 8)).save(tmp_path / "other.png")
    entries = mapped(backbone, [albums / ALBUMS[0], tmp_path / "other.png"], None)
    assert [entry["name"] for entry in entries] == ["~/Pictures/2023/1.png", "other.png"]


@needs_browser
@pytest.mark.parametrize("width", [1280, 390])
def test_a_link_opens_its_photo(backbone, albums, width):
    mapped(backbone, albums, file := albums.parent / "map.html")
    with opened(file, width) as page:
        page.locator(f"#photos img[alt='{ALBUMS[2]}']").click()
        with page.expect_popup() as popup:
            page.locator("#chosen").get_by_text(ALBUMS[2]).click()
        assert popup.value.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 10


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Food lies one level less deep than the rest."""
    write_portraits(folder := tmp_path_factory.mktemp("portraits"))
    return [
        {"image": x.image, "chain": [name for name in x.chains[0][:3] if name not in ("fruit", "fast food")]}
        for x in read_records(folder / "chains.jsonl")
    ]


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

        press(*spot(page, "t.photos?.[0].name.startsWith('dog')"))
        page.locator("#photos button").first.click()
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
        settled(page)
        assert page.evaluate(where) == pytest.approx([250, 120], abs=2)


@needs_browser
def test_the_panel_follows_a_drag(page_file):
    with opened(page_file, 1280) as page:
        page.mouse.move(*spot(page, "t.text === 'food'"))
        page.mouse.down()
        page.mouse.move(*page.evaluate("pixel([0, 0])"), steps=4)
        assert settled(page) == ["All photos", "food"]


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


@needs_browser
@pytest.mark.parametrize("width", [1280, 390])
def test_a_pile_is_named_for_its_common_ancestor_and_opens_as_what_it_holds(page_file, width):
    with opened(page_file, width, reduced_motion="reduce") as page:
        settled(page)
        piles = page.evaluate(
            """targets.filter(t => t.photos && t.text).map(t =>
                [t.x, t.y, t.text, t.photos.map(photo => [photo.name, lineage(photo.node).map(node => node.name)])])"""
        )
        assert any(len({tuple(path) for _, path in photos}) > 1 for *_, photos in piles)
        for x, y, text, photos in piles:
            names, paths = zip(*photos, strict=True)
            shared = [levels[0] for levels in zip(*paths, strict=False) if len(set(levels)) == 1]
            assert text.endswith(f" · {len(names)}")
            assert text.startswith(shared[-1][:27] if len(shared) > 1 else "Mixed")
            page.locator("canvas").click(position={"x": x, "y": y})
            assert settled(page) == shared
            assert page.locator("#photos img").evaluate_all("all => all.map(x => x.alt)") == list(names)
            page.keyboard.press("Home")
            settled(page)


@needs_browser
def test_photos_that_are_not_placed_lie_apart(rows, tmp_path):
    tree = read_tree(["animal > dog", "animal > cat"])
    chances = torch.tensor([[0.9, 0, 0.1, 0], [0.5, 0, 0.5, 0], [0, 0, 1, 0]], dtype=torch.float64)
    made = PhotoMap(tree, [row["image"] for row in rows[:3]], [chances], 0.7)
    (file := tmp_path / "map.html").write_text(made.page, "utf-8")
    with opened(file, 390) as page:
        page.mouse.click(*spot(page, "t.text === 'Not placed · 2'"))
        assert settled(page) == ["All photos", "Not placed"]
        shown = page.locator("#photos img").evaluate_all("all => all.map(x => x.alt)")
        assert shown == [Path(row["image"]).name for row in rows[:2]]
