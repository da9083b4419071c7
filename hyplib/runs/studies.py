"""From a study, which is a grid of models and benchmarks, to a table with intervals."""

from collections.abc import Sequence
from importlib.resources import files
from typing import TYPE_CHECKING

import pandas as pd

from hyplib.config import Cell, Config, Study
from hyplib.errors import unknown
from hyplib.evaluation.benchmark import headline_metrics
from hyplib.evaluation.comparison import compared
from hyplib.evaluation.statistics import Result
from hyplib.runs import tables
from hyplib.runs.store import Job

if TYPE_CHECKING:
    from hyplib.runs.run import Run


def published_figures(model: str) -> pd.DataFrame:
    figures = pd.read_csv(str(files("hyplib.evaluation") / "published.csv"))
    if model not in set(figures.model):
        raise unknown("published model", model, figures.model.unique())
    return figures[figures.model == model]


def grid_seeds(config: Config) -> list[int]:
    return config.ablations.seeds or [config.seed]


def _seeds_of(cell: Cell, seeds: Sequence[int]) -> Sequence[int]:
    untrained = cell.recipe == "pretrained" or (cell.settings.get("steps") == 0 and not cell.settings.get("start_from"))
    return seeds[:1] if untrained else seeds


def grid_cells(config: Config) -> list[tuple[str, str, int]]:
    """Each (study, row, seed) of the grid, in the order that a job array numbers them."""
    studies = config.ablations.studies.items()
    seeds = grid_seeds(config)
    return [
        (name, row, seed)
        for name, study in studies
        for row, cell in study.rows().items()
        for seed in _seeds_of(cell, seeds)
    ]


def cell_job(config: Config, cell: Cell, seed: int) -> Job | None:
    return (
        None if cell.recipe == "pretrained" else Job.of(config, str(cell.recipe), seed, cell.backbone, **cell.settings)
    )


def unusual_settings(run: "Run", jobs: Sequence[Job]) -> str:
    """The jobs' settings that are not hyplib's defaults, or not those of the folder's main models, one a line."""
    recorded = {name: value for main in run.store.mains() for name, value in main.record["settings"].items()}
    found = []
    for job in jobs:
        defaults = job.named_settings(defaults=True)
        for name, value in job.named_settings().items():
            if value != defaults.get(name) or value != recorded.get(name, value):
                found.append(tables.setting(name, value))
    return "\n".join(dict.fromkeys(found))


def run_cell(run: "Run", study: Study, row: str, seed: int) -> dict[str, Result]:
    for name in study.benchmarks:  # a mistake in any of them is found before training
        run.items(name)
    return {name: run.score(study.rows()[row], seed, name) for name in study.benchmarks}


def run_study(run: "Run", study: Study, seeds: Sequence[int]) -> pd.DataFrame:
    """A line for each row, benchmark and metric. Each row is compared with its `against`, or else with the first."""
    cells, lines, jobs = study.rows(), [], dict[str, list[Job]]()
    for row, cell in cells.items():
        jobs[row] = list(filter(None, (cell_job(run.config, cell, seed) for seed in _seeds_of(cell, seeds))))
        for job in jobs[row]:
            run.check(job)
    results: dict[str | None, list[dict[str, Result]]]
    results = {row: [run_cell(run, study, row, seed) for seed in _seeds_of(cell, seeds)] for row, cell in cells.items()}
    for row, cell in cells.items():
        against = None if (first := cell.against or next(iter(cells))) == row else first
        settings = unusual_settings(run, jobs[row])
        for name in study.benchmarks:
            own, baseline = ([found[name] for found in results.get(label, [])] for label in (row, against))
            origin = {"settings": settings, "kept": any("kept" in result.protocol for result in own)}
            published = {}
            if cell.published:
                figures = published_figures(cell.published).set_index("metric")
                published = figures.value[figures.protocol == own[0].protocol["published_protocol"]].to_dict()
            for line in compared(own, baseline, headline_metrics(run.config.all_benchmarks[name])):
                cited = published.get(line["metric"])
                origin |= {"published": cited, "published_model": None if cited is None else cell.published}
                lines.append({"model": row, "benchmark": name, **line, "against": against, **origin})
    return pd.DataFrame(lines)
