"""Notices a change to what is learned, scored or drawn, whose revision was not raised.

After raising one, record what it now gives: python tests/test_revisions.py
"""

import json
import tempfile
from pathlib import Path

import pytest

from hyplib.config import Cell
from hyplib.data import portraits, scenes
from hyplib.data.records import Record
from hyplib.data.splits import write_manifest
from hyplib.evaluation import benchmark
from hyplib.files import digest
from hyplib.parameters import validated
from hyplib.runs.run import Run
from hyplib.training.recipes import RECIPES

RECORDED = Path(__file__).with_name("revisions.json")
FIXTURES = Path(__file__).with_name("format1")
KINDS = [*RECIPES, "scores", *benchmark.PART_REVISIONS, "scenes", "portraits"]
SCORED = {"clauses": ("scorer", ["mcq", "negated"]), "windows": ("overflow", ["far"])}


def revision(kind):
    if kind in benchmark.PART_REVISIONS:
        return benchmark.PART_REVISIONS[kind]
    modules = {"scores": benchmark, "scenes": scenes, "portraits": portraits}
    return RECIPES[kind].revision if kind in RECIPES else modules[kind].REVISION


def behaviour(kind, folder):
    if kind == "scenes":  # their texts, for pixels depend on the machine's font renderer
        scenes.write_scenes(folder, 6, 6)
        names = ("train.jsonl", "test.jsonl", "mcq.csv", "negated.jsonl", "far.jsonl")
        return {name: digest((folder / name).read_text("utf-8")) for name in names}
    if kind == "portraits":
        portraits.write_portraits(folder)
        return {"chains.jsonl": digest((folder / "chains.jsonl").read_text("utf-8"))}
    data = {"root": str(FIXTURES / "run/scenes")}
    run = Run(validated({"backbone": str(FIXTURES / "backbone"), "device": "cpu", "out": str(folder), "data": data}))
    if kind == "scores" or kind in SCORED:
        key, names = SCORED.get(kind, (None, run.config.benchmarks))
        cell = Cell(recipe="pretrained", **({key: kind} if key else {}))
        return {f"{name} {metric}": x for name in names for metric, x in run.score(cell, 0, name).metrics.items()}
    settings = {"steps": 3, "batch_size": 4, "variants": None, "lr": 1e-3}
    if kind == "hierarchy":  # on the stored pictures, which are the same on every machine
        words = [(record.image, record.captions[0].split()) for record in run.items("short")]
        rows = [Record(image, chains=((w[-1], " ".join(w[-2:]), " ".join(w)),)) for image, w in words]
        write_manifest(rows, folder / "chains.jsonl")
        settings |= {"data": str(folder / "chains.jsonl"), "dimension": 2, "contrast_weight": 1, "cone_weight": 1}
    return {
        f"{geometry} {term}": value
        for geometry in ("hyperbolic", "euclidean")
        for term, value in run.log(kind, geometry=geometry, **settings)[-1].items()
    }


@pytest.mark.parametrize("kind", KINDS)
def test_behaviour_changes_only_with_its_revision(kind, tmp_path):
    recorded = json.loads(RECORDED.read_text())[kind]
    assert revision(kind) == recorded["revision"], "Record the new revision: python tests/test_revisions.py"
    found = behaviour(kind, tmp_path)
    found = {key: found.get(key) for key in recorded["behaviour"]}  # a new metric or log column alters no old one
    expected = (
        recorded["behaviour"]
        if kind in ("scenes", "portraits")
        else pytest.approx(recorded["behaviour"], rel=2e-3, abs=1e-4)
    )
    assert found == expected, f"Raise the revision of {kind}."


if __name__ == "__main__":
    recorded = json.loads(RECORDED.read_text())
    for kind in KINDS:
        if recorded.get(kind, {}).get("revision") != revision(kind):
            with tempfile.TemporaryDirectory() as folder:
                recorded[kind] = {"revision": revision(kind), "behaviour": behaviour(kind, Path(folder))}
    RECORDED.write_text(json.dumps(recorded, indent=1) + "\n")
