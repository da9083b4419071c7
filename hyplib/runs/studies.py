"""From a study, whose rows are models and whose columns are benchmarks, to a table with intervals.

A *cell* of the grid is one row with one seed, which is what one job of a Slurm array trains and scores.
"""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import pandas as pd

from hyplib.config import Config, Study, StudyRow
from hyplib.errors import HyplibError, unknown
from hyplib.evaluation.benchmark import headline_metrics
from hyplib.evaluation.comparison import compared
from hyplib.evaluation.statistics import NO_VERDICT, Result
from hyplib.parameters import all_benchmarks
from hyplib.runs import tables
from hyplib.runs.scoring import score_row
from hyplib.runs.work import Work
from hyplib.store.jobs import Job, row_job
from hyplib.training.batches import count_steps


@cache
def published_figures(model: str) -> pd.DataFrame:
    figures = pd.read_csv(str(files("hyplib.evaluation") / "published.csv"))
    if model not in set(figures.model):
        raise unknown("published model", model, figures.model.unique())
    return figures[figures.model == model]


def grid_seeds(config: Config) -> list[int]:
    return config.ablations.seeds or [config.seed]


def _seeds_of(row: StudyRow, seeds: Sequence[int]) -> Sequence[int]:
    untrained = row.recipe == "pretrained" or (row.settings.get("steps") == 0 and not row.settings.get("start_from"))
    return seeds[: 1 if untrained else row.seeds]


def chosen_studies(config: Config) -> dict[str, Study]:
    only = config.ablations.only
    return {name: study for name, study in config.ablations.studies.items() if only is None or name in only}


def grid_cells(config: Config) -> list[tuple[str, str, int]]:
    """Each (study, row, seed) of the grid, in the order that a job array numbers them."""
    return [
        (name, label, seed)
        for name, study in chosen_studies(config).items()
        for label, row in study.rows().items()
        for seed in _seeds_of(row, grid_seeds(config))
    ]


def non_default_settings(jobs: Sequence[Job]) -> str:
    """The jobs' settings that are not hyplib's defaults, one a line."""
    lines = []
    for job in jobs:
        defaults = job.named_settings(defaults=True)
        lines += [
            tables.setting_text(name, value)
            for name, value in job.named_settings().items()
            if value != defaults.get(name)
        ]
    return "\n".join(dict.fromkeys(lines))


def _unlike_main(run: Work, job: Job) -> bool:
    """Whether a job has other settings than the parameters give its recipe."""
    return job.named_settings() != run.job(job.recipe, seed=job.seed).named_settings()


def present_benchmarks(run: Work, study: Study) -> list[str]:
    return [name for name in study.benchmarks if not run.data.lacking(name)]


def _shortfall(run: Work, job: Job) -> str | None:
    """Why a model trains so much less than its settings are meant for that it says nothing about its method."""
    settings = job.settings
    recipe = run.recipe(job)
    steps = count_steps(recipe)
    if 0 < steps < settings.warmup_steps:
        return f"it took only {steps:,} of its {settings.warmup_steps:,} warm-up steps"
    if steps and len(recipe.records) < (settings.rows or 0) / 10:
        return f"it had only {len(recipe.records):,} of its {settings.rows:,} rows"
    return None


def run_cell(run: Work, study: Study, label: str, seed: int) -> dict[str, Result]:
    benchmarks = present_benchmarks(run, study)
    if not benchmarks:
        raise HyplibError("\n".join(line for name in study.benchmarks for line in run.data.lacking(name)))
    return score_row(run, study.rows()[label], seed, benchmarks)


def _published_columns(row: StudyRow, protocol: str | None, metric: str) -> dict[str, Any]:
    if row.published:
        figures = published_figures(row.published)
        matching = figures[(figures.protocol == protocol) & (figures.metric == metric)]
        if not matching.empty:
            return {"published": matching.value.iloc[0], "published_model": row.published}
    return {"published": None, "published_model": None}


def run_study(run: Work, study: Study, seeds: Sequence[int]) -> pd.DataFrame:
    """A line for each row, benchmark and metric. Each row is compared with its `against`, or else with the first."""
    rows = study.rows()
    jobs: dict[str, Job] = {}  # of each trained row, with its first seed
    for label, row in rows.items():
        for seed in _seeds_of(row, seeds):
            if job := row_job(run.config, row, seed):
                run.check(job)
                jobs.setdefault(label, job)
    results = {
        label: [run_cell(run, study, label, seed) for seed in _seeds_of(row, seeds)] for label, row in rows.items()
    }
    shortfalls = {label: _shortfall(run, job) for label, job in jobs.items()}
    present = present_benchmarks(run, study)
    left_out = ", ".join(name for name in study.benchmarks if name not in present) or None

    lines = []
    for label, row in rows.items():
        baseline = row.against or next(iter(rows))
        is_baseline = baseline == label
        about_row = {
            "against": None if is_baseline else baseline,
            "settings": non_default_settings([jobs[label]]) if label in jobs else None,
            "shortfall": shortfalls.get(label),
            "left_out": left_out,
            "unlike_main": is_baseline and label in jobs and _unlike_main(run, jobs[label]),
        }
        for name in present:
            benchmark = all_benchmarks(run.config)[name]
            by_seed = [cell[name] for cell in results[label]]
            baseline_by_seed = [] if is_baseline else [cell[name] for cell in results[baseline]]
            kept = any("kept" in result.protocol for result in by_seed)
            for line in compared(by_seed, baseline_by_seed, headline_metrics(benchmark)):
                if not is_baseline and (shortfalls.get(label) or shortfalls.get(baseline)):
                    line["verdict"] = NO_VERDICT
                published = _published_columns(row, benchmark.protocol, line["metric"])
                lines.append({"model": label, "benchmark": name, **line, **about_row, "kept": kept, **published})
    return pd.DataFrame(lines)
