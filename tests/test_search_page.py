"""Albums in search: copies of one photo, equal file names, and the page that shows them."""

import json
import os
import shutil
from pathlib import Path
from urllib.parse import unquote

import pytest
from browser import needs_browser, opened
from photos import album
from PIL import Image, PngImagePlugin

import hyplib
from hyplib.search import Index, results_page


@pytest.fixture(scope="module")
def model(backbone):
    return hyplib.load(backbone)


def retag(source, target):
    tags = PngImagePlugin.PngInfo()
    tags.add_text("Keywords", target.parent.name)
    Image.open(source).save(target, pnginfo=tags)


def as_tiff(source, target):
    Image.open(source).save(target, "TIFF")


def takeout(folder, copy=shutil.copy):
    """Five photos, each in three albums."""
    for photo in album(folder / "2023", 5):
        for name in ("Holiday", "Portugal"):
            (folder / name).mkdir(exist_ok=True)
            copy(photo, folder / name / photo.name)
    return folder


@pytest.mark.parametrize("copy", [shutil.copy, os.link, retag, as_tiff])
def test_copies_are_one_result(model, tmp_path, copy):
    index = Index.open(model, takeout(tmp_path, copy))
    assert len(index.images) == len(index.vectors) == 15
    for asked in ({"query": "a dog"}, {"query": "no dog"}, {"like": tmp_path / "Holiday/1.png"}):
        answer = index.search(top=4, **asked)
        found = [Path(result["image"]) for result in answer["results"]]
        assert len({photo.name for photo in found}) == 4
        for photo in found:
            assert answer["copies"][str(photo)] == [str(tmp_path / x / photo.name) for x in ("Holiday", "Portugal")]


def test_copies_are_one_result_without_their_files(model, tmp_path):
    hyplib.embed(model, takeout(tmp_path / "disk/photos"), tmp_path / "vectors")
    shutil.rmtree(tmp_path / "disk")
    assert len(hyplib.find(model, tmp_path / "vectors", "a dog", top=99)) == 5


def test_different_photos_with_one_vector_are_no_copies(model, tmp_path):
    photos = list(map(str, album(tmp_path, 3)))
    assert len(Index(model, photos, model.index_vectors(photos[:1] * 3)).search("a dog")["results"]) == 3


def test_copies_do_not_change_how_a_query_steers_a_photo(model, tmp_path):
    takeout(tmp_path)
    once, thrice = (
        hyplib.find(model, folder, "but at night", like=tmp_path / "2023/0.png")
        for folder in (tmp_path / "2023", tmp_path)
    )
    assert list(thrice.image) == list(once.image) and list(thrice.score) == pytest.approx(list(once.score), abs=1e-4)


@pytest.mark.parametrize("source", ["folder", "vectors", "list"])
@pytest.mark.parametrize("query", ["a dog", "PHOTO"])
def test_the_page_names_albums_and_not_the_user(model, tmp_path, source, query):
    home = tmp_path / "alice"
    photos = album(home / "photos/2023", 1) + album(home / "photos/2024", 1, first=1)
    hyplib.embed(model, home / "photos", home / "vectors")
    if source == "list":
        index = Index.build(model, list(map(str, photos)))
    else:
        index = Index.open(model, home / {"folder": "photos", "vectors": "vectors"}[source])
    answer = json.loads(json.dumps(index.search(query.replace("PHOTO", str(photos[0])))))
    page = results_page(answer, file=home / "pages/page.html")
    assert ">2023/0.png<" in page and ">2024/0.png<" in page and 'href="../photos/2024/0.png"' in page
    assert "alice" not in page


@needs_browser
@pytest.mark.skipif(os.name != "posix", reason="needs such file names")
def test_the_page_fits_a_phone_and_leads_to_each_photo(model, tmp_path):
    names = ["2023", "Q&A #1? 100%", "a:b <i>é", "long" * 30]
    photos = [album(tmp_path / name, 1, first=i)[0] for i, name in enumerate(names)]
    file = tmp_path / "page.html"
    file.write_text(results_page(Index.open(model, tmp_path).search("no " + "dog" * 40), file=file), "utf-8")
    with opened(file, 390, is_mobile=True) as page:
        assert page.evaluate("[innerWidth, document.documentElement.scrollWidth]") == [390, 390]
        shown = page.locator("figcaption a").all_inner_texts()
        assert sorted(tmp_path / name for name in shown) == sorted(photos)
        for number, name in enumerate(shown):
            page.locator("img").nth(number).click()
            page.wait_for_url("**/0.png")
            assert unquote(page.url) == f"file://{tmp_path / name}"
            page.go_back()


def test_the_command_links_from_its_page_and_never_through_the_home_folder(command, backbone, tmp_path, monkeypatch):
    album((home := tmp_path / "alice") / "photos", 1)
    monkeypatch.setattr(Path, "home", lambda: home)
    for page, is_linked in [(home / "pages/page.html", True), (tmp_path / "elsewhere/page.html", False)]:
        assert not command("search", backbone, home / "photos", "a dog", "--page", page)[0]
        text = page.read_text("utf-8")
        assert ('href="../photos/' in text) == ("href" in text) == is_linked and "alice" not in text
