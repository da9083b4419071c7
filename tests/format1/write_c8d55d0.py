"""Wrote c8d55d0/, with the package of that commit. The files stand for users' folders: never write them again.

python write_c8d55d0.py, in this folder, with that commit's checkout and its tests/ on PYTHONPATH
"""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import yaml
from folders import stop_training

import hyplib
from hyplib.data.readers import read_records
from hyplib.data.records import Record
from hyplib.data.splits import write_manifest
from hyplib.models import backbones
from hyplib.models.checkpoint import save
from hyplib.notebook import Notebook
from hyplib.parameters import validated
from hyplib.runs.report import write_report
from hyplib.search import embed

SMALL = {"batch_size": 4, "steps": 2, "layers": 1}
PARAMETERS = {
    "backbone": "../backbone",
    "device": "cpu",
    "data": {"root": "../run/scenes"},
    "trainer": {"save_every": 2},
    "hierarchy": SMALL | {"data": "../../c8d55d0/chains.jsonl", "contrast_weight": 1},
    "contrastive": SMALL | {"dimension": 4},
    "hanclip": SMALL | {"steps": 6, "start_from": "contrastive", "dimension": 4},
}

Path("c8d55d0").mkdir()
os.chdir("c8d55d0")
Path("tiny.yaml").write_text(yaml.safe_dump(PARAMETERS))
words = [(record.image, record.captions[0].split()) for record in read_records("../run/scenes/train.jsonl")]
write_manifest([Record(image, chains=((w[-1], " ".join(w[-2:]), " ".join(w)),)) for image, w in words], "chains.jsonl")

run = Notebook(validated(PARAMETERS | {"out": "run"}))
run.record()
run.compare("07_table", "Does a projection help?", {"pretrained": {}, "ours": {"recipe": "contrastive"}}, ["short"])
run.finding("07_finding", "A finding of the second release.")
stop_training(lambda: run.model("hanclip"), 3)
models = {name: run.model(name) for name in ("hierarchy", "contrastive")}
write_report(run.folder).write_text("A report, without its megabytes of Plotly.\n")

# Of a backbone from the hub, only the changed tensors are saved.
with patch.object(backbones, "snapshot_download", lambda *_, **__: "../backbone"):
    models["from_hub"] = hyplib.load("someone/siglip", "cpu")
    models["from_hub"].text.stretch(2)
    save(models["from_hub"], Path("from_hub"))

photos = [f"../run/scenes/images/test_{i:04}.png" for i in range(6)]
expected = {"hanclip": [row["loss"] for row in Notebook(validated(PARAMETERS | {"out": "alone"})).log("hanclip")]}
for name, model in models.items():
    expected[name] = embed(model, photos, Path("vectors", name)).search("a dog")["results"]
Path("expected.json").write_text(json.dumps(expected, indent=1))
for folder in ("alone", "run/.locks"):
    shutil.rmtree(folder)
