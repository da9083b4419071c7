"""Wrote this folder, with the package of that commit. The files stand for users' folders: never write them again.

python write_2405bf4.py, in this folder, with that commit's checkout and its tests/ on PYTHONPATH
"""

import json
import shutil
from pathlib import Path

import yaml
from folders import stop_training

import hyplib
from hyplib.parameters import validated
from hyplib.runs.report import write_report
from hyplib.runs.run import Run

SMALL = {"batch_size": 4, "layers": 1}
PARAMETERS = {
    "backbone": "../format1/backbone",
    "device": "cpu",
    "data": {"scenes": {"train": 6, "test": 4}},
    "trainer": {"save_every": 2},
    "hyfl": SMALL | {"epochs": 1},
    "contrastive": SMALL | {"steps": 2, "losses": {"mine": "loss.py:first_column"}},
    "hanclip": SMALL | {"epochs": 3, "start_from": "hyfl"},
}
ROWS = {"pretrained": {}, "HyFL": {"recipe": "hyfl"}, "control": {"recipe": "hyfl", "geometry": "euclidean"}}

Path("tiny.yaml").write_text(yaml.safe_dump(PARAMETERS))
run = Run(validated(PARAMETERS | {"out": "run"}))
run.record()
run.compare("02_table", "Does HyFL help?", ROWS, ["long", "short", "mcq"])
run.finding("02_finding", "A finding of the third release.")
run.model("contrastive")
stop_training(lambda: run.model("hanclip"), 3)
stop_training(lambda: run.model("hanclip", alpha=2), 3)
write_report(run.folder)
run.files.write("report.html", "A report, without its megabytes of Plotly.\n")

alone = Run(validated(PARAMETERS | {"out": "alone"}))
expected = {f"hanclip, alpha {alpha}": [row["loss"] for row in alone.log("hanclip", alpha=alpha)] for alpha in (1, 2)}
photos = [f"run/scenes/images/test_{i:04}.png" for i in range(4)]
model = hyplib.load("run/hyfl")
expected["search"] = hyplib.search.embed(model, photos, Path("vectors")).search("a dog")["results"]
hyplib.export(model, "export")
Path("expected.json").write_text(json.dumps(expected, indent=1))
for folder in ("alone", "run/.locks"):
    shutil.rmtree(folder)
