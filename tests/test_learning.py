"""What each recipe learns on the tiny model, and what that model scores, against a record.

After a change that is meant to alter either, record them again: python tests/test_learning.py
"""

import json
import tempfile
from pathlib import Path

import pytest

import hyplib

RECORDED = Path(__file__).with_name("learned.json")
FIXTURES = Path(__file__).with_name("format1")
BACKBONE, SCENES = str(FIXTURES / "backbone"), FIXTURES / "run/scenes"
SHORT = {"steps": 3, "batch_size": 4, "lr": 1e-3, "device": "cpu", "backbone": BACKBONE}
ADAPTERS = {"tuning": "lora", "layers": 2, "temperature": 0.01}
ACTIVE_CONES = {"cone_constant": 0.1, "radius": 2, "aperture_scale": 0.5}
OWN = {
    "contrastive": ADAPTERS | {"lift": "lossless"},
    "hyfl": {"lift": "lossless", "layers": 1},
    "hanclip": {"alpha": 1, "layers": 1},
    "hierarchy": {"dimension": 2, "contrast_weight": 1, "cone_weight": 1},
}
TRAININGS = {
    f"{recipe}, {geometry}": (recipe, {"geometry": geometry} | OWN.get(recipe, {}))
    for recipe in ("contrastive", "meru", "hyfl", "hanclip", "absence", "hierarchy")
    for geometry in ("hyperbolic", "euclidean")
} | {
    "both towers in full": ("hyfl", {"towers": "both", "tuning": "full", "layers": None, "lift": "paper"}),
    "active cones": ("hyfl", OWN["hyfl"] | ACTIVE_CONES | {"perturb": ["drop50"]}),
    "dropout in micro-batches": ("hanclip", {"alpha": 1, "lora_dropout": 0.25, "micro_batch_size": 3}),
    "a projection": ("contrastive", OWN["contrastive"] | {"dimension": 4, "towers": "vision"}),
    "HANCLIP's defaults": ("hanclip", {"lr": None}),
    "hubness": ("hyfl", {"hub_neighbours": 2, "layers": 1}),
    "HyFL's defaults": ("hyfl", {"lr": None}),
    "depth alone": ("hierarchy", {}),
}
SCORES = {
    "retrieval": ("retrieval", "test.jsonl", {}),
    "perturbed": ("long-retrieval", "test.jsonl", {"perturb": "drop50,no_first", "overflow": "cut"}),
    "windows": ("long-retrieval", "far.jsonl", {"overflow": "windows"}),
    "pairs": ("negation-pairs", "test.jsonl", {}),
    "choices": ("mcq", "mcq.csv", {}),
    "choices by clause": ("mcq", "mcq.csv", {"scorer": "clauses"}),
    "retrieval by clause": ("retrieval", "negated.jsonl", {"scorer": "clauses"}),
}


def measured(case, folder):
    if case in SCORES:
        task, file, options = SCORES[case]
        return hyplib.evaluate(BACKBONE, task, SCENES / file, device="cpu", **options).metrics
    recipe, settings = TRAININGS[case]
    data = FIXTURES / "c8d55d0/chains.jsonl" if recipe == "hierarchy" else SCENES / "train.jsonl"
    model = hyplib.train(recipe, data, out=folder, **SHORT | settings)
    photo, text = model.encode_image(SCENES / "images/test_0000.png"), model.encode_text("a dog")
    return model.history["log"][-1] | {"saved model's score": model.similarity(photo, text).item()}


@pytest.mark.parametrize("case", [*TRAININGS, *SCORES])
def test_it_is_as_recorded(case, tmp_path):
    assert measured(case, tmp_path) == pytest.approx(json.loads(RECORDED.read_text())[case], rel=2e-3, abs=1e-4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        found = {case: measured(case, Path(temporary, str(i))) for i, case in enumerate([*TRAININGS, *SCORES])}
    RECORDED.write_text(json.dumps(found, indent=1) + "\n")
