"""Whatever is done to a run folder, and in any order, its record and report agree with its models."""

import random
import shutil
from contextlib import suppress

import pytest
from folders import Killed, edit_rows, killed_at, snapshot

from hyplib import HyplibError
from hyplib.files import read_json
from hyplib.models.checkpoint import WEIGHTS
from hyplib.parameters import load_config, validated
from hyplib.runs.report import write_report
from hyplib.runs.run import Run

NOTEBOOKS = {"hyfl": "02", "hanclip": "03"}


class History:
    """Does what a user does, and keeps its own account of what each model and finding was made from."""

    def __init__(self, parameters, scenes, rng):
        self.values = parameters | {"data": {"root": str(scenes)}, "trainer": {"save_every": 1}, "seed": 0}
        self.scenes, self.rng, self.folder = scenes, rng, scenes.parent / "run"
        self.versions, self.loss = {"train.jsonl": 0, "test.jsonl": 0, "code": 0}, scenes.parent / "loss.py"
        self.findings, self.origins = {}, {}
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
        self.loss.write_text(f"def mine(batch, _): return batch['text'][:, {self.versions['code']}].mean()")

    def train(self, stop=None, score=False):
        recipe, before = self.rng.choice(list(NOTEBOOKS)), snapshot(self.folder)
        run = Run(validated(self.values | {"force": self.rng.random() < 0.3}))
        try:
            with killed_at(stop), suppress(Killed):
                folder = run.train(run.job(recipe))
        except HyplibError as error:
            assert "--force" in str(error) and snapshot(self.folder) == before
            return
        if score:
            history, weights = read_json(folder / "hyplib.json")["history"], (folder / WEIGHTS).read_bytes()
            assert (history["seed"], history["settings"]["lr"]) == (run.config.seed, getattr(run.config, recipe).lr)
            asked = (
                recipe,
                history["seed"],
                history["settings"]["lr"],
                self.versions["train.jsonl"],
                self.versions["code"],
            )
            assert self.origins.setdefault(weights, asked) == asked  # no model answers two questions
            run.record()
            run.compare(f"{NOTEBOOKS[recipe]}_table", "", {"ours": {"recipe": recipe}}, ["short"])
            run.finding(f"{NOTEBOOKS[recipe]}_finding", f"About {recipe}.")
            self.findings[recipe] = folder, weights, self.data_versions()
            assert f'<li class="finding">About {recipe}.</li>' in write_report(self.folder).read_text("utf-8")

    def kill(self):
        self.train(stop=self.rng.randrange(2))

    def score(self):
        self.train(score=True)

    def data_versions(self):
        return self.versions["train.jsonl"], self.versions["test.jsonl"]

    def check(self):
        if not (self.folder / "params.yaml").is_file():
            assert not list(self.folder.rglob("*.safetensors"))
            return
        assert self.origins.keys() <= {path.read_bytes() for path in self.folder.rglob(WEIGHTS)}  # none is lost
        record = load_config(self.folder / "params.yaml")
        for recipe in NOTEBOOKS:
            if (description := self.folder / recipe / "hyplib.json").is_file():
                history = read_json(description)["history"]
                assert history["settings"] == getattr(record, recipe).model_dump(mode="json", exclude={"data"})
                assert history["seed"] == record.seed
            elif (self.folder / recipe / "resume.safetensors").is_file():
                settings = read_json(self.folder / recipe / "training.json")["settings"]
                assert (settings[f"{recipe}.lr"], settings["seed"]) == (getattr(record, recipe).lr, record.seed)
        if self.findings:
            # The report in the folder follows the models at once. It learns of new data when it is next written.
            kept, fresh = (self.folder / "report.html").read_text("utf-8"), write_report(self.folder).read_text("utf-8")
            for recipe, (folder, weights, versions) in self.findings.items():
                places = [path / WEIGHTS for path in (folder, self.folder / recipe)]
                in_place = weights in [path.read_bytes() for path in places if path.is_file()]
                current = f'<li class="finding">About {recipe}.</li>'
                assert current not in kept or in_place
                assert (current in fresh) == (in_place and versions == self.data_versions())
                assert (current in fresh) != (f"<b>Out of date:</b> About {recipe}." in fresh)
                table = (self.folder / "tables" / f"{NOTEBOOKS[recipe]}_table.md").read_text("utf-8")
                assert (current in fresh) != ("OUT OF DATE" in table)


@pytest.mark.parametrize("seed", range(6))
def test_record_and_report_agree_with_the_models(parameters, scenes, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("hyplib.runs.report.get_plotlyjs", str)  # megabytes that no figure here needs
    rng = random.Random(seed)
    history = History(parameters, shutil.copytree(scenes, tmp_path / "scenes"), rng)
    actions = [history.train, history.kill, history.score, history.score, history.change_setting, history.change_data]
    for action in [history.score, *rng.choices([*actions, history.change_code], k=24)]:
        action()
        history.check()
