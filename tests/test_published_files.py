"""Data and weights in the forms that Kaggle, the model hub and other authors publish them."""

import argparse
import io
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import hyplib
from hyplib import HyplibError
from hyplib.data.protocols import PROTOCOLS
from hyplib.data.readers import read_records
from hyplib.evaluation.catalogue import TASKS
from hyplib.parameters import load_config
from hyplib.runs.studies import published_figures

KAGGLE = """image_name| comment_number| comment
10.jpg| 0| Two young , White males are outside .
10.jpg| 1| " Stop " , says a sign that reads a|b .
20.jpg| 3| A man of 6 ' 2 " waits .
20.jpg| 4   A dog runs across the grass .
"""
CAPTIONS = [
    ("Two young , White males are outside .", '" Stop " , says a sign that reads a|b .'),
    ("A man of 6 ' 2 \" waits .", "A dog runs across the grass ."),
]


def png(shade):
    Image.new("RGB", (32, 32), (shade, 0, 255 - shade)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def flickr(tmp_path):
    (tmp_path / "flickr30k_images").mkdir()
    for shade in (10, 20):
        (tmp_path / f"flickr30k_images/{shade}.jpg").write_bytes(png(shade))
    return tmp_path / "results.csv"


@pytest.mark.parametrize(
    "saved",
    [
        KAGGLE,
        "\ufeff" + KAGGLE.replace("\n", "\r\n"),
        KAGGLE.replace("| ", "|").upper().splitlines()[0] + KAGGLE[KAGGLE.index("\n") :].replace("| ", "|"),
        "Flickr30k\n\n" + KAGGLE.replace("\n", "\n\n") + "||\n",
        "image_name,comment_number,comment\n"
        + "".join(f'{10 * i}.jpg,0,"{x.replace(chr(34), 2 * chr(34))}"\n' for i in (1, 2) for x in CAPTIONS[i - 1]),
    ],
)
def test_kaggles_flickr30k(flickr, saved):
    flickr.write_bytes(saved.encode())
    assert [(Path(r.image).name, r.captions) for r in read_records(flickr)] == [
        *zip(("10.jpg", "20.jpg"), CAPTIONS, strict=True)
    ]


def test_a_line_of_kaggles_that_is_no_caption_is_named(flickr):
    flickr.write_text(KAGGLE + "and the rest of a caption\n")
    with pytest.raises(HyplibError, match=r"row 6: expected NAME\.jpg\| N"):
        read_records(flickr)


def write_parquet(path, columns, **classes):
    features = {column: {"names": names, "_type": "ClassLabel"} for column, names in classes.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})}), path)
    return path


def cells(*shades):
    return [{"bytes": png(shade), "path": None} for shade in shades]


def test_the_hubs_cifar_scores_as_its_class_folders_do(backbone, tmp_path):
    names, shades, labels = ["aquarium_fish", "bed"], [0, 90, 90, 250], [0, 1, 0, 1]  # one picture comes twice
    for row, (shade, label) in enumerate(zip(shades, labels, strict=True)):
        (tmp_path / "folders" / names[label]).mkdir(parents=True, exist_ok=True)
        (tmp_path / "folders" / names[label] / f"{row}.png").write_bytes(png(shade))
    columns = {"img": cells(*shades), "fine_label": labels, "coarse_label": [0] * 4}
    file = write_parquet(tmp_path / "hub/test-00000-of-00001.parquet", columns, fine_label=names, coarse_label=["all"])
    assert [(Path(r.image).read_bytes(), r.label) for r in read_records(file)] == [
        (png(shade), names[label]) for shade, label in zip(shades, labels, strict=True)
    ]
    found, expected = (
        hyplib.evaluate(backbone, "classification", data, prompts=["a {}"], count=4)
        for data in (file, tmp_path / "folders")
    )
    assert found.metrics == expected.metrics and [*file.parent.iterdir()] == [file]


@pytest.mark.parametrize("photos", [cells(1, 1, 2), [png(1), png(1), png(2)]], ids=["struct", "bytes"])
def test_rows_with_the_same_bytes_are_one_photo_with_several_captions(tmp_path, photos):
    file = write_parquet(tmp_path / "a.parquet", {"image": photos, "caption": ["a", "b", "c"], "filename": list("xyz")})
    first = read_records(file)
    assert [record.captions for record in first] == [("a", "b"), ("c",)]
    os.truncate(first[0].image, 5)
    assert read_records(file) == first and Path(first[0].image).read_bytes() == png(1)


def test_a_download_of_several_files_has_their_splits(tmp_path):
    for name, shade in (("train-00000-of-00002", 1), ("train-00001-of-00002", 2), ("test-00000-of-00001", 3)):
        write_parquet(tmp_path / f"data/{name}.parquet", {"image": cells(shade), "caption": [str(shade)]})
    assert [record.captions for record in read_records(tmp_path, use="train")] == [("1",), ("2",)]
    assert [record.captions for record in read_records(tmp_path, split="test")] == [("3",)]


def test_odd_cells_of_the_hubs_parquet(flickr, tmp_path):
    path, linked = tmp_path / "a.parquet", {"bytes": None, "path": "flickr30k_images/10.jpg"}
    write_parquet(path, {"image": [*cells(1), linked], "label": [-1, 0]}, label=["cat"])
    assert [(Path(r.image).is_file(), r.label) for r in read_records(path)] == [(True, None), (True, "cat")]
    write_parquet(path, {"filepath": [linked["path"]], "img": [png(1)]})
    assert read_records(path)[0].image.endswith("10.jpg")
    write_parquet(path, {"image": cells(1), "label": [3]})
    assert read_records(path)[0].label == "3"
    with pytest.raises(HyplibError, match="row 1: the label is 3, but the file names only 1"):
        read_records(write_parquet(path, {"image": cells(1), "label": [3]}, label=["cat"]))
    with pytest.raises(HyplibError, match="row 2: the row names no image"):
        read_records(write_parquet(path, {"image": [*cells(1), None]}))


NOTES = {
    "args": argparse.Namespace(lr=np.float32(1e-5), logs=Path("logs"), device=torch.device("cpu")),
    "best": np.float64(0.5),
    "epoch": np.int64(3),
    "random": np.random.RandomState(0).get_state()[1],
}


@pytest.mark.parametrize("wrapper", ["state_dict", "model", None])
@pytest.mark.parametrize("numpy_core", [b"_core", b"core"])
def test_notes_beside_the_weights_are_passed_over(backbone, tmp_path, wrapper, numpy_core):
    state = (expected := hyplib.load(backbone, "cpu")).open_clip_state()
    torch.save(({wrapper: state} if wrapper else state) | NOTES, saved := io.BytesIO())
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(tmp_path / "a.pt", "w") as new:
        for name in old.namelist():  # NumPy 1 had another name for its core
            new.writestr(name, old.read(name).replace(b"numpy._core", b"numpy." + numpy_core))
    assert (
        hyplib.load(backbone.replace("random", str(tmp_path / "a.pt")), "cpu").fingerprint() == expected.fingerprint()
    )


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return Path.mkdir, (Path(self.path),)


@pytest.mark.parametrize("hide", [lambda x: argparse.Namespace(hook=x), lambda x: np.array([x], dtype=object)])
def test_code_inside_a_note_is_still_refused(backbone, tmp_path, hide):
    torch.save({"state_dict": {}, "args": hide(MakesFolder(tmp_path / "ran"))}, tmp_path / "a.pt")
    with pytest.raises(HyplibError, match=r"it names .* never unpickled"):
        hyplib.load(backbone.replace("random", str(tmp_path / "a.pt")))
    assert not (tmp_path / "ran").exists()


def test_hyfls_tables_have_a_published_figure_for_each_column():
    config, figures = load_config("paper/hyfl_b16"), published_figures("HyFL-CLIP B/16")
    values = figures.set_index(["protocol", "metric"]).value
    assert values.index.is_unique
    for study in ("long_captions", "short_captions", "text_to_text"):
        for benchmark in map(config.benchmarks.get, config.ablations.studies[study].benchmarks):
            assert all((benchmark.protocol, metric) in values for metric in TASKS[benchmark.task].headline)
    assert (values["flickr30k", "i2t_r1"], values["flickr30k-karpathy", "map"]) == (50.60, 60.63)


def test_the_sweeps_and_counts_are_the_papers():
    studies = load_config("paper/hyfl_ablations").ablations.studies
    sweeps = {name: sorted(values) for study in studies.values() for name, values in study.sweep.items()}
    assert sweeps.pop("distill_weight") == [0.01, 0.03, 0.05, 0.07, 0.09]
    assert list(sweeps.values()) == [[0.01, 0.05, 0.1, 0.15, 0.2]] * 3
    assert PROTOCOLS["sketchy"].count == 12_694
