"""Whatever is done to a run folder, no model is lost or mistaken, and the report knows what is current."""

import random
import shutil
from types import SimpleNamespace

import pytest
from folders import Killed, edit_rows, killed_at, snapshot, steps_taken

from hyplib import HyplibError
from hyplib.files import read_json
from hyplib.models.checkpoint import WEIGHTS
from hyplib.parameters import validated
from hyplib.runs.report import write_report
from hyplib.runs.run import Run

NOTEBOOKS = {"hyfl": "02", "hanclip": "03"}


class History:
    """Does what a user does, and keeps its own account of what each model and finding was made from."""

    def __init__(self, parameters, scenes, rng):
        self.values = parameters | {"data": {"root": str(scenes)}, "trainer": {"save_every": 1}, "seed": 0}
        self.scenes, self.rng, self.folder = scenes, rng, scenes.parent / "run"
        self.versions, self.loss = {"train.jsonl": 0, "test.jsonl": 0, "code": 0}, scenes.parent / "loss.py"
        self.findings, self.origins, self.places, self.latest = {}, {}, {}, {}
        self.write_loss()
        for recipe in NOTEBOOKS:
            self.values[recipe] = self.values[recipe] | {"losses": {"mine": f"{self.loss}:mine"}}

    def change_setting(self):
        name, rng = self.rng.choice([*NOTEBOOKS, *NOTEBOOKS, "seed"]), self.rng
        self.values[name] = rng.randrange(2) if name == "seed" else self.values[name] | {"lr": rng.choice([0.01, 0.02])}

    def change_data(self):
        self.versions[name := self.rng.choice(["train.jsonl", "test.jsonl"])] += 1
        edit_rows(self.scenes / name, lambda _, row: {"caption": f"Yes. {row['caption']}"})

    def change_code(self):
        self.versions["code"] += 1
        self.write_loss()

    def write_loss(self):
        """The column changes in the loss's source, or in a file that the loss reads."""
        in_source, in_file = divmod(self.versions["code"], 2)
        (column := self.loss.with_suffix(".txt")).write_text(str(in_file))
        index = f"2 * {in_source} + int(open({str(column)!r}).read())"
        self.loss.write_text(f"def mine(batch, _): return batch['text'][:, {index}].mean()")

    def delete_cells(self):
        """The models in RUN/RECIPE must survive this."""
        shutil.rmtree(self.folder / "cells", ignore_errors=True)
        self.places, self.findings = {}, {}
        self.origins = {weights: asked for weights, asked in self.origins.items() if weights in self.latest.values()}

    def train(self, stop=None, score=False):
        recipe, before = self.rng.choice(list(NOTEBOOKS)), snapshot(self.folder)
        run = Run(validated(self.values | {"force": self.rng.random() < 0.3}))
        try:
            with killed_at(stop), steps_taken() as steps:
                folder = run.train(run.job(recipe))
        except Killed:
            return
        except HyplibError as error:
            assert "--force" in str(error) and snapshot(self.folder) == before
            return
        history, weights = read_json(folder / "hyplib.json")["history"], (folder / WEIGHTS).read_bytes()
        settings = getattr(run.config, recipe)
        assert (history["recipe"], history["seed"]) == (recipe, run.config.seed)
        assert history["settings"]["lr"] == settings.peak_lr(history["step"])
        parameters = recipe, run.config.seed, settings.lr
        asked = *parameters, self.versions["train.jsonl"], self.versions["code"]
        assert not steps or run.config.force or asked not in self.origins.values()  # nothing trains twice
        assert self.origins.setdefault(weights, asked) == asked  # no model answers two questions
        self.places[folder] = self.latest[recipe] = weights
        if (finding := self.findings.get(recipe)) and steps and finding.parameters == parameters:
            finding.superseded |= weights != finding.weights
        if score:
            run.record()
            run.compare(f"{NOTEBOOKS[recipe]}_table", "", {"ours": {"recipe": recipe}}, ["short"])
            run.finding(f"{NOTEBOOKS[recipe]}_finding", f"About {recipe}.")
            made_from = {"parameters": parameters, "weights": weights, "data": self.data_versions()}
            self.findings[recipe] = SimpleNamespace(**made_from, superseded=False)
            assert f'<li class="finding">About {recipe}.</li>' in write_report(self.folder).read_text("utf-8")

    def kill(self):
        self.train(stop=self.rng.randrange(2))

    def score(self):
        self.train(score=True)

    def data_versions(self):
        return self.versions["train.jsonl"], self.versions["test.jsonl"]

    def check(self):
        stored = {path.read_bytes() for path in self.folder.rglob(WEIGHTS)}
        assert self.origins.keys() <= stored  # none is lost
        assert all((folder / WEIGHTS).read_bytes() == weights for folder, weights in self.places.items())  # or moves
        assert {x: (self.folder / x / WEIGHTS).read_bytes() for x in self.latest} == self.latest
        # The report in the folder follows the models at once. It learns of new data when it is next written.
        kept, fresh = (self.folder / "report.html").read_text("utf-8"), write_report(self.folder).read_text("utf-8")
        for recipe, finding in self.findings.items():
            current = f'<li class="finding">About {recipe}.</li>'
            assert current not in kept or not finding.superseded
            holds = finding.weights in stored and finding.data == self.data_versions() and not finding.superseded
            assert (current in fresh) == holds
            assert (current in fresh) != (f"<b>Out of date:</b> About {recipe}." in fresh)
            table = (self.folder / "tables" / f"{NOTEBOOKS[recipe]}_table.md").read_text("utf-8")
            assert (current in fresh) != ("OUT OF DATE" in table)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_history(parameters, scenes, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("hyplib.runs.report.get_plotlyjs", str)  # megabytes that no figure here needs
    rng = random.Random(seed)
    history = History(parameters, shutil.copytree(scenes, tmp_path / "scenes"), rng)
    actions = [history.train, history.kill, history.score, history.score, history.change_setting, history.change_data]
    actions = 2 * [*actions, history.change_code] + [history.delete_cells]
    for action in [history.score, *rng.choices(actions, k=24)]:
        action()
        history.check()
