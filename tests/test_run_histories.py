"""Whatever is done to a run folder, and in any order, its record and report agree with its models."""

import random
import shutil
from contextlib import suppress

import pytest
from folders import Killed, edit_rows, killed_at, snapshot

from hyplib import HyplibError
from hyplib.files import read_json
from hyplib.notebook import Notebook
from hyplib.parameters import load_config, validated
from hyplib.runs.report import write_report

NOTEBOOKS = {"hyfl": "02", "hanclip": "03"}


class History:
    """Does what a user does, and keeps its own account of what each model and finding was made from."""

    def __init__(self, parameters, scenes, rng):
        self.values = parameters | {"data": {"root": str(scenes)}, "trainer": {"save_every": 1}, "seed": 0}
        self.scenes, self.rng, self.folder = scenes, rng, scenes.parent / "run"
        self.versions = {"train.jsonl": 0, "test.jsonl": 0}
        self.findings = {}

    def change_setting(self):
        name, rng = self.rng.choice([*NOTEBOOKS, *NOTEBOOKS, "seed"]), self.rng
        self.values[name] = rng.randrange(2) if name == "seed" else self.values[name] | {"lr": rng.choice([0.01, 0.02])}

    def change_data(self):
        self.versions[name := self.rng.choice(list(self.versions))] += 1
        edit_rows(self.scenes / name, lambda _, row: {"caption": f"Yes. {row['caption']}"})

    def train(self, stop=None, score=False):
        recipe, before = self.rng.choice(list(NOTEBOOKS)), snapshot(self.folder)
        notebook = Notebook(validated(self.values | {"force": self.rng.random() < 0.3}))
        try:
            with killed_at(stop), suppress(Killed):
                notebook.train(notebook.job(recipe))
        except HyplibError as error:
            assert "--force" in str(error) and snapshot(self.folder) == before
            return
        if score:
            notebook.record(())
            notebook.compare(f"{NOTEBOOKS[recipe]}_table", "", {"ours": {"recipe": recipe}}, ["short"])
            notebook.finding(f"{NOTEBOOKS[recipe]}_finding", f"About {recipe}.")
            self.findings[recipe] = self.made_from(recipe)
            assert f"<li>About {recipe}.</li>" in write_report(self.folder).read_text("utf-8")

    def kill(self):
        self.train(stop=self.rng.randrange(2))

    def score(self):
        self.train(score=True)

    def made_from(self, recipe):
        path = self.folder / recipe / "model.safetensors"
        return path.is_file() and path.read_bytes(), dict(self.versions)

    def check(self):
        if not (self.folder / "params.yaml").is_file():
            assert not list(self.folder.rglob("*.safetensors"))
            return
        record = load_config(self.folder / "params.yaml")
        for recipe in NOTEBOOKS:
            if (description := self.folder / recipe / "hyplib.json").is_file():
                history = read_json(description)["history"]
                assert history["settings"] == getattr(record, recipe).model_dump(mode="json", exclude={"data"})
                assert history["seed"] == record.seed
            elif (self.folder / recipe / "resume.safetensors").is_file():
                settings = read_json(self.folder / recipe / "training.json")["settings"]
                assert (settings["lr"], settings["seed"]) == (getattr(record, recipe).lr, record.seed)
        if self.findings:
            # The report in the folder follows the models at once. It learns of new data when it is next written.
            kept, fresh = (self.folder / "report.html").read_text("utf-8"), write_report(self.folder).read_text("utf-8")
            for recipe, (weights, versions) in self.findings.items():
                now, current = self.made_from(recipe), f"<li>About {recipe}.</li>"
                assert current not in kept or now[0] == weights
                assert current not in fresh or now == (weights, versions)
                assert (current in fresh) != (f"<b>Out of date:</b> About {recipe}." in fresh)


@pytest.mark.parametrize("seed", range(6))
def test_record_and_report_agree_with_the_models(parameters, scenes, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("hyplib.runs.report.get_plotlyjs", str)  # megabytes that no figure here needs
    rng = random.Random(seed)
    history = History(parameters, shutil.copytree(scenes, tmp_path / "scenes"), rng)
    actions = [history.train, history.kill, history.score, history.score, history.change_setting, history.change_data]
    for action in [history.score, *rng.choices(actions, k=20)]:
        action()
        history.check()
