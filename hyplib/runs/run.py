"""A run is a folder. Ask it for a model or a score, and it trains or measures only what it does not hold yet."""

from typing import Any

import numpy as np

from hyplib.config import RECIPE_NAMES, Cell, Config
from hyplib.data.records import Record
from hyplib.evaluation import benchmark as scoring
from hyplib.evaluation.statistics import Result, of_parts, parts_of
from hyplib.evaluation.tasks import TASKS
from hyplib.files import digest, read_json, write_json
from hyplib.runs.data import RunData
from hyplib.runs.format1 import lasting, revision_mark, with_counts
from hyplib.runs.models import StoredModels
from hyplib.runs.record import write_record
from hyplib.runs.report import REPORT, write_report
from hyplib.runs.results import Results


class Run:
    """Holds a run's `data`, its stored `models` and its shown `results`. The first two's methods are its own too.

    An `interactive` run trains a model of changed settings beside the old one, where any other refuses.
    """

    def __init__(self, config: Config, interactive: bool = False) -> None:
        self.data = RunData(config)
        self.models = StoredModels(self.data, interactive, self._model_changed)
        self.results = Results(self.models)
        self.config, self.folder, self.device = config, self.data.folder, self.models.device

    def __getattr__(self, name: str) -> Any:
        data, models = (object.__getattribute__(self, part) for part in ("data", "models"))
        return getattr(models if hasattr(models, name) else data, name)

    def record(self, recipes: tuple[str, ...] = RECIPE_NAMES) -> None:
        """Write down the resolved parameters and the machine, unless the folder's `recipes` had other settings."""
        for name in () if self.models.interactive else recipes:
            self.models.refuse_settings(self.models.job(name))
        if write_record(self.models) and (self.folder / REPORT).is_file():
            write_report(self.folder)

    def _model_changed(self) -> None:
        write_record(self.models)
        if (self.folder / REPORT).is_file():
            write_report(self.folder)

    def training_records(self, recipe: str, **settings: Any) -> list[Record]:
        return self.data.training_data(self.models.job(recipe, **settings))[0]

    def score(self, cell: Cell, seed: int, name: str) -> Result:
        """One row's result on one benchmark. It is stored with the model, and goes when the model does."""
        data, models, backbone = self.data, self.models, cell.backbone or self.config.backbone
        changes = {key: value for key, value in (("scorer", cell.scorer), ("overflow", cell.overflow)) if value}
        benchmark, items = data.benchmark(name).model_copy(update=changes), data.items(name)
        job = models.cell_job(cell, seed)
        untrained = self.folder / "cells" / f"pretrained-{digest(models.backbone_identity(backbone))[:10]}"
        folder, revision = models.train(job) if job else untrained, revision_mark("scores", scoring.REVISION)
        asked = lasting(self.config.all_benchmarks[name], "show") | changes
        key = digest([asked, data.benchmark_digest(name), revision + scoring.revised_parts(benchmark, items)])
        if not (path := folder / "scores" / f"{name}-{key[:10]}.json").is_file():
            model = models.kept("trained", folder) if job else models.pretrained(backbone)
            result = scoring.evaluate(model, benchmark, items)
            if job and TASKS[benchmark.task].reads != "guided" and benchmark.task != "text-retrieval":
                result.protocol["shared_with_training"] = data.shared_with_training(job, name)
            values = {metric: np.round(x, 6).tolist() for metric, x in result.values.items()}
            parts = {metric: parts_of(x).tolist() for metric, x in result.values.items()}
            write_json(path, {"protocol": result.protocol, "values": values, "parts": parts}, indent=None)
        if "parts" not in (stored := read_json(path)):
            return Result(with_counts(stored["values"], benchmark, items), stored["protocol"])
        return Result({metric: of_parts(parts) for metric, parts in stored["parts"].items()}, stored["protocol"])
