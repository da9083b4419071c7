"""Wrote the files beside it, with the package of commit f058c3b. They stand for users' folders: never write them again.

python write.py EMPTY_FOLDER, with that commit's checkout and its tests/ on PYTHONPATH
"""

import ast
import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import plotly.graph_objects as go
import yaml
from tiny import tiny_siglip

import hyplib
from hyplib.notebook import Notebook
from hyplib.parameters import validated
from hyplib.search import embed
from hyplib.training.objective import Objective

SMALL = {"batch_size": 4, "steps": 2, "layers": 1}
PARAMETERS = {
    "backbone": "backbone",
    "device": "cpu",
    "data": {"scenes": {"train": 6, "test": 6}},
    "trainer": {"save_every": 2},
    "hyfl": SMALL,
    "hanclip": SMALL | {"steps": 6},
    "contrastive": SMALL | {"losses": {"short": {"function": "loss.py:short"}}},
}


def public_names():
    """Each module's public names, with the arguments of its functions and of its classes' methods."""

    def defined(body, prefix=""):
        for node in body:
            if isinstance(node, ast.FunctionDef):
                yield prefix + node.name, [a.arg for a in node.args.args + node.args.kwonlyargs if a.arg != "self"]
            elif isinstance(node, ast.ClassDef):
                yield node.name, []
                yield from defined(
                    [inner for inner in node.body if isinstance(inner, ast.FunctionDef)], f"{node.name}."
                )
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                stored = [n for n in ast.walk(getattr(node, "target", None) or node.targets[0]) if hasattr(n, "id")]
                yield from ((name.id, []) for name in stored)

    package = Path(hyplib.__file__).parent
    for path in sorted(package.rglob("*.py")):
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        for name, arguments in dict(defined(ast.parse(path.read_text("utf-8")).body)).items():
            if not any(part.startswith("_") for part in name.removesuffix(".__init__").split(".")):
                yield " ".join([module, name, *arguments])


os.chdir(sys.argv[1])
tiny_siglip(Path("backbone"))
Path("loss.py").write_text('def short(batch, curvature):\n    return batch["caption"][:, 0].square().mean()\n')
Path("tiny.yaml").write_text(yaml.safe_dump(PARAMETERS))
Path("names.txt").write_text("\n".join(public_names()) + "\n")

run = Notebook(validated(PARAMETERS | {"out": "run"}))
run.record()
rows = {"pretrained": {}, "HyFL": {"recipe": "hyfl"}, "control": {"recipe": "hyfl", "geometry": "euclidean"}}
run.compare("02_table", "Does HyFL help?", rows, ["long", "short", "mcq"])
run.finding("02_finding", "A finding of the first release.")
run.finding("03_finding", "Another notebook's finding.")
with patch.object(go.Figure, "show"):
    run.show(go.Figure(go.Scatter(y=[1, 2]), layout={"template": None}), "02_figure", "A figure.")
run.model("contrastive")

backward = Objective.backward
with patch.object(Objective, "backward", lambda self, parts, step, seed: backward(self, parts, [0, 1, 2][step], seed)):
    try:
        run.model("hanclip")
    except IndexError:
        print("hanclip stopped in its fourth step")

model = run.model("hyfl")
index = embed(model, [f"run/scenes/images/test_{i:04}.png" for i in range(6)], Path("vectors"))
alone = Notebook(validated(PARAMETERS | {"out": "alone"}))
expected = {
    "search": index.search("a dog without a cat")["results"],
    "hanclip": [s["loss"] for s in alone.log("hanclip")],
}
Path("expected.json").write_text(json.dumps(expected, indent=1))
for folder in ("alone", "run/.locks"):
    shutil.rmtree(folder)
Path("run/figures/plotly.min.js").unlink()  # megabytes that any release writes again
