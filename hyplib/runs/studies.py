"""From a study, which is a grid of models and benchmarks, to a table with intervals."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import pandas as pd

from hyplib.config import Config, Study, StudyRow
from hyplib.errors import HyplibError, unknown
from hyplib.evaluation.benchmark import headline_metrics
from hyplib.evaluation.comparison import compared
from hyplib.evaluation.statistics import NO_VERDICT, Result
from hyplib.runs import tables
from hyplib.runs.store import Job

if TYPE_CHECKING:
    from hyplib.runs.work import Work


@cache
def published_figures(model: str) -> pd.DataFrame:
    figures = pd.read_csv(str(files("hyplib.evaluation") / "published.csv"))
    if model not in set(figures.model):
        raise unknown("published model", model, figures.model.unique())
    return figures[figures.model == model]


def grid_seeds(config: Config) -> list[int]:
    return config.ablations.seeds or [config.seed]


def _seeds_of(cell: StudyRow, seeds: Sequence[int]) -> Sequence[int]:
    untrained = cell.recipe == "pretrained" or (cell.settings.get("steps") == 0 and not cell.settings.get("start_from"))
    return seeds[: 1 if untrained else cell.seeds]


def is_chosen(config: Config, study: str) -> bool:
    return config.ablations.only is None or study in config.ablations.only


def grid_cells(config: Config) -> list[tuple[str, str, int]]:
    """Each (study, row, seed) of the grid, in the order that a job array numbers them."""
    studies = [(name, study) for name, study in config.ablations.studies.items() if is_chosen(config, name)]
    seeds = grid_seeds(config)
    return [
        (name, row, seed)
        for name, study in studies
        for row, cell in study.rows().items()
        for seed in _seeds_of(cell, seeds)
    ]


def cell_job(config: Config, cell: StudyRow, seed: int) -> Job | None:
    return (
        None if cell.recipe == "pretrained" else Job.of(config, str(cell.recipe), seed, cell.backbone, **cell.settings)
    )


def unusual_settings(run: "Work", jobs: Sequence[Job]) -> str:
    """The jobs' settings that are not hyplib's defaults, or not those of the folder's main models, one a line."""
    recorded = {name: value for main in run.store.mains() for name, value in main.record["settings"].items()}
    found = []
    for job in jobs:
        defaults = job.named_settings(defaults=True)
        for name, value in job.named_settings().items():
            if value != defaults.get(name) or value != recorded.get(name, value):
                found.append(tables.setting(name, value))
    return "\n".join(dict.fromkeys(found))


def unlike_main(run: "Work", job: Job) -> str | None:
    """The settings in which a job differs from its recipe as the parameters have it."""
    main = run.job(job.recipe, seed=job.seed).named_settings()
    return ", ".join(tables.setting(*x) for x in job.named_settings().items() if x not in main.items()) or None


def present_benchmarks(run: "Work", study: Study) -> list[str]:
    return [name for name in study.benchmarks if not run.data.lacking(name)]


def shortfall(run: "Work", job: Job) -> str | None:
    """Why a model has trained so much less than its settings are meant for that it says nothing of its method."""
    settings, history = job.settings, run.history(job)
    if 0 < history["step"] < settings.warmup_steps:
        return f"it took only {history['step']:,} of its {settings.warmup_steps:,} warm-up steps"
    if history["step"] and history["rows"] < (settings.rows or 0) / 10:
        return f"it had only {history['rows']:,} of its {settings.rows:,} rows"
    return None


def run_cell(run: "Work", study: Study, row: str, seed: int) -> dict[str, Result]:
    if not (names := present_benchmarks(run, study)):
        raise HyplibError("\n".join(line for name in study.benchmarks for line in run.data.lacking(name)))
    for name in names:  # a mistake in any of them is found before training
        run.items(name)
    return {name: run.score(study.rows()[row], seed, name) for name in names}


def _cited(cell: StudyRow, protocol: str | None, metric: str) -> dict[str, Any]:
    figures = published_figures(cell.published) if cell.published else pd.DataFrame(columns=["protocol", "metric"])
    found = figures[(figures.protocol == protocol) & (figures.metric == metric)]
    if found.empty:
        return {"published": None, "published_model": None}
    return {"published": found.value.iloc[0], "published_model": cell.published}


def run_study(run: "Work", study: Study, seeds: Sequence[int]) -> pd.DataFrame:
    """A line for each row, benchmark and metric. Each row is compared with its `against`, or else with the first."""
    cells, lines, jobs = study.rows(), [], dict[str, list[Job]]()
    for row, cell in cells.items():
        jobs[row] = list(filter(None, (cell_job(run.config, cell, seed) for seed in _seeds_of(cell, seeds))))
        for job in jobs[row]:
            run.check(job)
    results: dict[str | None, list[dict[str, Result]]]
    results = {row: [run_cell(run, study, row, seed) for seed in _seeds_of(cell, seeds)] for row, cell in cells.items()}
    short: dict[str | None, str | None] = {row: shortfall(run, some[0]) for row, some in jobs.items() if some}
    present = present_benchmarks(run, study)
    left_out = ", ".join(name for name in study.benchmarks if name not in present) or None
    for row, cell in cells.items():
        against = None if (first := cell.against or next(iter(cells))) == row else first
        origin: dict[str, Any] = {"against": against, "settings": unusual_settings(run, jobs[row][:1])}
        origin |= {"shortfall": short.get(row), "left_out": left_out}
        origin["unlike_main"] = unlike_main(run, jobs[row][0]) if jobs[row] and not against else None
        for name in present:
            own, baseline = ([found[name] for found in results.get(label, [])] for label in (row, against))
            benchmark, origin["kept"] = run.config.all_benchmarks[name], any("kept" in x.protocol for x in own)
            for line in compared(own, baseline, headline_metrics(benchmark)):
                if baseline and (short.get(row) or short.get(against)):
                    line["verdict"] = NO_VERDICT
                cited = _cited(cell, benchmark.protocol, line["metric"])
                lines.append({"model": row, "benchmark": name, **line, **origin, **cited})
    return pd.DataFrame(lines)
