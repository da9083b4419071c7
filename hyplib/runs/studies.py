"""From a study, which is a grid of models and benchmarks, to a table with intervals."""

from collections.abc import Sequence
from importlib.resources import files

import pandas as pd

from hyplib.config import Cell, Config, Study
from hyplib.errors import unknown
from hyplib.evaluation.benchmark import headline_metrics
from hyplib.evaluation.comparison import compared
from hyplib.evaluation.statistics import Result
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


def run_cell(run: Run, study: Study, row: str, seed: int) -> dict[str, Result]:
    run.refuse(filter(None, [run.cell_job(cell := study.rows()[row], seed)]))
    for name in study.benchmarks:  # a mistake in any of them is found before training
        run.items(name)
    return {name: run.score(cell, seed, name) for name in study.benchmarks}


def run_study(run: Run, study: Study, seeds: Sequence[int]) -> pd.DataFrame:
    """A line for each row, benchmark and metric. Each row is compared with its `against`, or else with the first."""
    cells, lines = study.rows(), []
    run.refuse([job for cell in cells.values() for seed in seeds if (job := run.cell_job(cell, seed))])
    results: dict[str | None, list[dict[str, Result]]]
    results = {row: [run_cell(run, study, row, seed) for seed in _seeds_of(cell, seeds)] for row, cell in cells.items()}
    for row, cell in cells.items():
        against = None if (first := cell.against or next(iter(cells))) == row else first
        for name in study.benchmarks:
            own, baseline = ([found[name] for found in results.get(label, [])] for label in (row, against))
            published = {}
            if cell.published:
                figures = published_figures(cell.published).set_index("metric")
                published = figures.value[figures.protocol == own[0].protocol["published_protocol"]].to_dict()
            for line in compared(own, baseline, headline_metrics(run.config.all_benchmarks[name])):
                cited = published.get(line["metric"])
                origin = {"published": cited, "published_model": None if cited is None else cell.published}
                lines.append({"model": row, "benchmark": name, **line, "against": against, **origin})
    return pd.DataFrame(lines)
