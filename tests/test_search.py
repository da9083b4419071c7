import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from hyplib import HyplibError
from hyplib.data.paths import list_images
from hyplib.models.lift import Lift
from hyplib.search import Index, embed, query_box, results_page


@pytest.fixture
def model(make_run):
    return make_run().model("hyfl", lift="paper", curvature=0.5, steps=0)  # radii vary, so cosine would rank otherwise


@pytest.fixture
def photos(scenes, tmp_path):
    return shutil.copytree(scenes / "images", tmp_path / "photos")


@pytest.fixture
def encoded(model, monkeypatch):
    """The photos that the model is asked to encode."""
    seen, original = [], model.index_vectors
    monkeypatch.setattr(model, "index_vectors", lambda paths: seen.extend(paths) or original(paths))
    return seen


def test_faiss_gives_the_geodesic_ranking(model, photos, tmp_path):
    embed(model, list_images(photos), tmp_path / "out")
    ids = (tmp_path / "out/ids.txt").read_text().splitlines()
    np.save(tmp_path / "queries.npy", model.query_vectors(["a red bus"]).numpy())
    # In a process of its own, since on macOS the OpenMP runtimes of faiss and torch can crash each other.
    script = """
import faiss, numpy as np
vectors = np.load("out/vectors.npy")
index = faiss.IndexFlatIP(vectors.shape[1])
index.add(vectors)
np.save("rows.npy", index.search(np.load("queries.npy"), 5)[1])
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    found = np.load(tmp_path / "rows.npy")[0]
    expected = model.similarity(model.encode_image(ids), model.encode_text(["a red bus"]))[:, 0].topk(5)
    assert found.tolist() == expected.indices.tolist()
    results = Index.open(model, tmp_path / "out").search("a red bus", 5)["results"]
    assert [result["image"] for result in results] == [ids[i] for i in found]
    assert torch.allclose(torch.tensor([result["score"] for result in results]), expected.values, atol=1e-4)


def test_embed_resumes_and_refuses_another_model(model, make_run, photos, tmp_path, encoded, monkeypatch):
    monkeypatch.setattr("hyplib.search.encoding.CHUNK", 4)
    paths, last = list_images(photos), photos / "train_0015.png"
    whole = last.read_bytes()
    last.write_bytes(whole[:50])
    with pytest.raises(HyplibError, match="train_0015"):
        embed(model, paths, tmp_path / "out")
    last.write_bytes(whole)
    encoded.clear()
    assert embed(model, paths, tmp_path / "out").images == paths and encoded == paths[24:]
    with pytest.raises(HyplibError, match="another model"):
        embed(make_run().pretrained(), paths, tmp_path / "out")


def test_search_encodes_only_new_or_changed_photos(model, photos, encoded):
    Index.open(model, photos)
    encoded.clear()
    shutil.copy(photos / "test_0000.png", photos / "test_0001.png")
    (photos / "test_0002.png").rename(photos / "new.PNG")
    index = Index.open(model, photos)
    assert encoded == [str(photos / "new.PNG"), str(photos / "test_0001.png")] and len(index.images) == 25


def test_search_names_what_it_leaves_out(model, photos, capsys):
    (photos / "broken.jpg").write_text("no")
    assert Index.open(model, photos).search("a dog")["skipped"] == [str(photos / "broken.jpg")]
    assert "broken.jpg" in capsys.readouterr().err


def test_the_page_and_the_box_show_the_reading_as_text(model, photos):
    index = Index.open(model, photos)
    query = "a <script>alert(1)</script> dog without a cat"
    box, results = query_box(index).children
    box.value = query
    for page in (results_page(index.search(query)), results.value):
        assert (
            "<script>" not in page
            and "&lt;script&gt;" in page
            and "without: a cat" in page
            and "data:image/jpeg" in page
        )


@pytest.mark.parametrize("recipe", ["pretrained", "hyfl"])
def test_search_by_photo_ranks_as_similarity_does(model, make_run, photos, recipe):
    model = make_run().pretrained() if recipe == "pretrained" else model
    index, photo = Index.open(model, photos), str(photos / "test_0003.png")
    expected = model.similarity(model.encode_image(index.images), model.encode_image(photo))[:, 0].topk(5)
    results = index.search(like=photo, top=5)["results"]
    assert [one["image"] for one in results] == [index.images[i] for i in expected.indices]
    assert [one["score"] for one in results] == pytest.approx(expected.values.tolist(), abs=5e-3)
    assert index.search(photo, 5)["results"] == results  # a path is never read as words
    with pytest.raises(HyplibError, match=r"lost\.jpg"):
        index.search("lost.jpg")


def test_a_query_steers_a_photo(model, photos):
    index, photo = Index.open(model, photos), photos / "test_0003.png"

    def places(**asked):
        found = [one["image"] for one in index.search(top=99, **asked)["results"]]
        return np.array([found.index(image) for image in index.images])

    alone, words, both = places(like=photo), places(query="at night"), places(query="but at night", like=photo)
    assert min(np.corrcoef(both, one)[0, 1] for one in (alone, words)) > np.corrcoef(alone, words)[0, 1]
    assert index.search("but without a cat", like=photo)["reading"] == "like: test_0003.png | without: a cat"


def test_more_like_this(model, photos):
    index = Index.open(model, photos)
    whole = query_box(index, "a dog")
    box, results, buttons = whole.children
    buttons.children[1].click()
    second = index.search("a dog")["results"][1]["image"]
    assert results.value == results_page(index.search(like=second, top=5), whole_page=False)
    box.value = "but at night"
    assert results.value == results_page(index.search("but at night", 5, like=second), whole_page=False)
    whole.children[2].children[-1].click()
    assert box.value == "but at night" and "like:" not in results.value


@pytest.mark.parametrize("query", ["a dog", "a dog without a ball"])
def test_forgetting_the_photo_brings_the_query_back(model, photos, query):
    whole = query_box(Index.open(model, photos), query)
    box, results, _ = whole.children
    first_results = results.value
    for button in (1, 2, -1):  # more like this, twice, and then the last one, which forgets
        whole.children[2].children[button].click()
    assert (box.value, results.value) == (query, first_results)


@pytest.mark.parametrize("query", ["a dog without a red ball", '-"a red ball"'])
def test_more_like_this_keeps_the_denial(model, photos, query):
    index = Index.open(model, photos)
    whole = query_box(index, query)
    whole.children[2].children[0].click()
    first = index.search(query)["results"][0]["image"]
    assert whole.children[1].value == results_page(index.search('-"a red ball"', 5, like=first), whole_page=False)


def test_an_index_answers_a_denial_as_search_does(model, photos):
    index, query = Index.open(model, photos), "a dog without a cat"
    found = [one["image"] for one in index.search(query, 99)["results"]]
    for scorer, same in (("clauses", True), ("plain", False)):
        order = (index.vectors @ model.query_vectors(query, scorer=scorer)[0]).argsort(descending=True)
        assert ([index.images[i] for i in order] == found) == same


def test_search_offers_the_minus_sign_for_a_negation_that_it_reads_as_plain(model, photos):
    index = Index.open(model, photos)
    assert "plain words: beardless. To leave a thing out, write -thing" in index.search("a beardless man")["reading"]
    assert "-thing" not in index.search("a man without a beard")["reading"]


def test_queries_come_a_line_at_a_time(command, backbone, photos, monkeypatch):
    photo = photos / "test_0003.png"
    monkeypatch.setattr("sys.stdin", io.StringIO(f"cats -dogs\r\n\nlost.jpg\n{photo}\n"))
    status, output = command("search", backbone, photos, "--json")
    first, broken, last = map(json.loads, output.splitlines())
    assert status == 0 and "lost.jpg" in broken["error"]
    assert first == json.loads(command("search", backbone, photos, "cats -dogs", "--json")[1])
    assert last["results"] == json.loads(command("search", backbone, photos, "--like", photo, "--json")[1])["results"]


@pytest.mark.parametrize("lift", ["pretrained", "paper", "fixed", "depth"])
def test_a_photo_with_a_query_scores_as_documented(make_run, photos, lift):
    """The sum of two scores is no inner product, so it must not be converted to a distance as if it were one."""
    model = make_run().pretrained()
    model.lift = model.lift if lift == "pretrained" else Lift(lift, model.width)
    index, photo = Index.open(model, photos), photos / "test_0003.png"
    by_photo = (index.vectors @ model.lift.ranking_vectors(model.encode_image(photo), query=True)[0]).numpy()
    for query in ("at night", "without a cat"):
        by_text = (index.vectors @ model.query_vectors(query)[0]).numpy()
        expected = by_photo.clip(max=np.sort(by_photo)[-3]) + (by_text - by_text.max()) * by_photo.std() / by_text.std()
        scores = [result["score"] for result in index.search(query, 99, like=photo)["results"]]
        assert scores == pytest.approx(sorted(expected, reverse=True), abs=1e-4)
