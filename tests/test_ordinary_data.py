"""Data as people have it: Hugging Face's folders, rows in memory, a shop's export, and what is none of those."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from photos import album, table

import hyplib
from hyplib import HyplibError
from hyplib.data.readers import read_records, read_texts


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
@pytest.mark.parametrize("places", [{"": None}, {"train": "train", "test": "test"}])
def test_an_imagefolder_is_read(tmp_path, name, places):
    expected = []
    for place, split in places.items():
        photos = album(tmp_path / place / "images", 2)
        rows = [
            {"file_name": f"images/{photo.name}", "text": f"{place} thing {photo.stem}".strip()} for photo in photos
        ]
        table(tmp_path / place / name, rows)
        if name.endswith("jsonl"):
            (tmp_path / place / name).write_text("\n".join(map(json.dumps, rows)))
        expected += [(str(photo), (row["text"],), split) for photo, row in zip(photos, rows, strict=True)]
    assert sorted((x.image, x.captions, x.split) for x in read_records(tmp_path)) == sorted(expected)


@pytest.mark.parametrize("form", [list, pd.DataFrame])
def test_rows_in_memory_are_a_manifest(backbone, tmp_path, monkeypatch, form):
    monkeypatch.chdir(tmp_path)
    photos = enumerate(album(Path("album"), 8))
    rows = [
        {"image": photo, "caption": [f"thing {i}", "é" * i + "!?"], "group": None if i else 7} for i, photo in photos
    ]
    path = table(tmp_path / "m.csv", rows)
    assert [(x.image, x.captions) for x in read_records(form(rows))] == [
        (x.image, x.captions) for x in read_records(path)
    ]
    assert hyplib.check(form(rows))["groups"] == 1
    assert (
        hyplib.evaluate(backbone, "retrieval", form(rows)).metrics
        == hyplib.evaluate(backbone, "retrieval", path).metrics
    )
    model = hyplib.train(
        "contrastive", form(rows[:3]), also=[form(rows[3:5])], validation=form(rows[5:]), backbone=backbone, steps=1
    )
    assert model.history["rows"] == 5 and "validation_t2i_r1" in model.history["log"][-1]
    assert hyplib.find(model, form(rows), "a dog", 3).equals(hyplib.find(model, "album", "a dog", 3))
    assert hyplib.traverse(model, "album/0.png", form(rows)) == hyplib.traverse(model, "album/0.png", path)
    with pytest.raises(HyplibError, match=r"row 2: the image gone\.png"):
        read_records(form([rows[0], {"image": "gone.png"}]))


def test_a_shops_export_is_told_which_column_to_rename(backbone, command, tmp_path):
    photos = album(tmp_path, 3)
    shop = {"Handle": list("abc"), "Body (HTML)": ["A mug of blue clay"] * 3, "Image Src": [x.name for x in photos]}
    assert "'Handle', 'Body (HTML)', 'Image Src'" in (said := command("check", table(tmp_path / "shop.csv", shop))[0])
    assert "If 'Image Src' holds the photos' files, rename it to `image`" in said
    shop["image"] = shop.pop("Image Src")
    path, advice = table(tmp_path / "shop.csv", shop), r"If 'Body \(HTML\)' has captions, rename it to `caption`"
    with pytest.raises(HyplibError, match=advice):
        hyplib.train("contrastive", path, backbone=backbone)
    with pytest.raises(HyplibError, match=advice):
        hyplib.evaluate(backbone, "retrieval", path)
    with pytest.raises(HyplibError, match=r"passed over: 'shop\.csv'.*give that file"):
        hyplib.evaluate(backbone, "retrieval", tmp_path)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_is_named(tmp_path, kind):
    album(tmp_path / "album", 2)
    archive = Path(shutil.make_archive(tmp_path / "download/photos", kind, tmp_path / "album"))
    for path in (archive, archive.parent):
        with pytest.raises(HyplibError, match=f"{archive.name}.*Unpack"):
            read_records(path)


@pytest.mark.parametrize("boxes", ["0 0.5 0.5 0.25 0.125\n3 0.1 0.2 1e-2 0.3\n", "car 10 20 110 220", "7"])
def test_boxes_are_no_captions_and_their_folders_no_classes(tmp_path, boxes):
    for place in ("images/train", "images/val", "masks/train"):
        for photo in album(tmp_path / place, 2):
            photo.with_suffix(".txt").write_text(boxes)
    (tmp_path / "images/val/1.txt").write_text("Route 66 at 5 pm")
    records = read_records(tmp_path)
    assert [record.captions for record in records if record.captions] == [("Route 66 at 5 pm",)]
    assert {(record.label, record.split) for record in records} == {(None, "train"), (None, "val")}


BOTH = ("a boat", "a pier")
BOXES = [{"x": 1.5, "y": 2, "rectanglelabels": [name]} for name in ("boat", "pier", "boat")]


def saved_cell(folder, column, cell, form):
    """A manifest with one cell, as Label Studio exports it in CSV or JSON-MIN, or as pandas then saves that."""
    if form == "json":
        (folder / "m.json").write_text(json.dumps([{"image": "0.png", column: cell}]))
        return folder / "m.json"
    return table(folder / "m.csv", [{"image": "0.png", column: json.dumps(cell) if form == "csv" else repr(cell)}])


@pytest.mark.parametrize("form", ["csv", "json", "pandas"])
@pytest.mark.parametrize(
    ("column", "cell", "field", "expected"),
    [
        ("caption", {"text": list(BOTH)}, "captions", BOTH),
        ("caption", ["a boat", {"text": ["a pier", "a gull"]}], "captions", (*BOTH, "a gull")),
        ("long_caption", [{"x": 1, "text": [text]} for text in BOTH], "long_captions", BOTH),
        ("objects", {"choices": ["boat", "pier"]}, "objects", ("boat", "pier")),
        ("label", BOXES[::2], "label", "boat"),
        ("label", ["boat"], "label", "boat"),
    ],
)
def test_label_studios_cells_are_read(tmp_path, form, column, cell, field, expected):
    (record,) = read_records(saved_cell(tmp_path, column, cell, form), need_images=False)
    assert getattr(record, field) == expected


@pytest.mark.parametrize("form", ["csv", "json", "pandas"])
@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("caption", {"en": "a boat", "de": "ein Boot"}, "expected a text"),
        ("caption", [{"raw": "a boat"}], "expected a text"),
        ("label", BOXES, "the label holds 'boat', 'pier'.*`objects`"),
    ],
)
def test_other_structures_never_become_a_text(tmp_path, form, column, cell, message):
    with pytest.raises(HyplibError, match=rf"row \d: {message}"):
        read_records(saved_cell(tmp_path, column, cell, form), need_images=False)


DOCCI = "".join(json.dumps({"image_file": "0.png", "description": text}) + "\n" for text in BOTH)
TEXTS = {
    "docci.jsonlines": DOCCI,
    "docci.ndjson": DOCCI,
    "docci.txt": DOCCI,
    "Flickr8k.token.txt": "0.png#0\ta boat\n0.png#1\ta pier\n",
    "plain.txt": "a boat\na pier\n",
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_manifest_gives_its_texts_under_any_name(tmp_path, name):
    (tmp_path / name).write_text(TEXTS[name])
    assert read_texts(tmp_path / name) == list(BOTH)
