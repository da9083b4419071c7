"""Every protocol's files, in its publisher's layout."""

import json
import shutil
from pathlib import Path

import pytest
from layouts import LAYOUTS, write_layouts

from hyplib.data.parsers.guided import read_guided
from hyplib.data.protocols import PROTOCOLS
from hyplib.data.questions import read_questions
from hyplib.data.readers import read_records
from hyplib.errors import HyplibError

N = 8
GUIDED = ("fashioniq", "cirr", "circo", "sketchy", "tu-berlin")
QUESTIONS = ("negbench-coco-mcq", "negbench-voc-mcq", "sugarcrepe-replace", "ccneg-test")
COUNTS = {"sharegpt4v-train": 2 * N, "ccneg-train": 2 * N, "sugarcrepe-replace": 3 * N, "fashioniq": 3 * N}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    write_layouts(root, N)
    return root


def read(root, key, **changes):
    path, images, gallery = (name and root / name for name in (LAYOUTS[key] | changes).values())
    if key in GUIDED:
        return read_guided(path, images, gallery=gallery)
    return (read_questions if key in QUESTIONS else read_records)(path, images, split=PROTOCOLS[key].split, held_back=N)


@pytest.mark.parametrize("key", PROTOCOLS)
def test_each_protocol_reads(root, key):
    found = read(root, key)
    items = [query for part in found for query in part.queries] if key in GUIDED else found
    assert len(items) == COUNTS.get(key, N)
    assert all(Path(item.image).is_file() for item in items)


@pytest.mark.parametrize("key", ["coco", "flickr30k", "docci", "ccneg-train", "cirr"])
def test_images_may_be_a_parent_or_left_out(root, key):
    assert read(root, key) == read(root, key, images=None) == read(root, key, images=".")


@pytest.mark.parametrize("key", ["sharegpt4v-test", "urban1k", "docci", "dci"])
def test_long_descriptions_are_long_captions(root, key):
    assert {(len(record.long_captions), len(record.captions)) for record in read(root, key)} == {(1, 0)}


def test_held_back_rows_never_train(root):
    for name, test_rows in (("sharegpt4v", range(1, N + 1)), ("ccneg", range(2 * N + 1, 3 * N + 1))):
        records = read_records(root / LAYOUTS[f"{name}-test"]["path"], held_back=N)
        assert [record.row for record in records if record.split == "test"] == list(test_rows)
    assert ", but no " in records[0].negative_captions[0]


def test_coco_has_all_captions_and_its_objects(root):
    records = read(root, "coco")
    assert [len(record.captions) for record in records] == [6] + [5] * (N - 1)
    objects = [record.objects for record in records]
    assert objects == [record.objects for record in read(root, "negbench-retrieval")]
    assert objects == [record.objects for record in read_records(root / "coco/annotations/instances_val2017.json")]
    assert {len(record.absent_objects) for record in read(root, "negbench-retrieval")} == {1}


def test_labels_and_kinds(root):
    assert read(root, "imagenet")[0].label == "n01440764"
    assert {question.kind for question in read(root, "negbench-coco-mcq")} == {"affirmed", "negated", "hybrid"}
    kinds = {question.kind for question in read_questions(root / "sugarcrepe", root / "coco/val2017")}
    assert kinds == {"replace_att", "replace_obj", "replace_rel", "swap_obj"}


def test_composed_queries_point_into_their_gallery(root):
    dress, shirt, toptee = read(root, "fashioniq")
    assert (dress.name, shirt.name, toptee.name) == ("dress", "shirt", "toptee")
    assert " and is size" in dress.queries[0].text and "." not in dress.queries[0].text
    for (part, *_), targets, excluded in (
        ([shirt], (1,), None),
        (read(root, "cirr"), (1,), 0),
        (read(root, "circo"), (1, N), None),
    ):
        query = part.queries[0]
        assert (query.image, query.targets, query.excluded) == (part.gallery[0], targets, excluded)


def test_sketches_match_the_photos_of_their_class(root):
    (part,) = read(root, "tu-berlin")
    for query in part.queries:
        same = [i for i, photo in enumerate(part.gallery) if Path(photo).parent.name == Path(query.image).parent.name]
        assert list(query.targets) == same
    assert part.queries[0].targets is part.queries[2].targets


def test_guided_mistakes(root, tmp_path):
    with pytest.raises(HyplibError, match="there is no gallery"):
        read(root, "sketchy", gallery=None)
    with pytest.raises(HyplibError, match="expected FashionIQ"):
        read_guided(root / LAYOUTS["dci"]["path"])
    shutil.copytree(root / "cirr", tmp_path / "cirr")
    queries = tmp_path / LAYOUTS["cirr"]["path"]
    queries.write_text(json.dumps([{"reference": "x", "target_hard": "y", "caption": "z"}]))
    with pytest.raises(HyplibError, match="row 1: the image x is not in the gallery"):
        read_guided(queries)
    next(tmp_path.rglob("*.png")).unlink()
    with pytest.raises(HyplibError, match=f"1 of {N} images"):
        read_guided(tmp_path / "cirr")
