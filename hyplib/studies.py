"""From a study, which is a grid of models and benchmarks, to a table with intervals."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd

from hyplib.config import Cell, Config, Study
from hyplib.errors import unknown
from hyplib.evaluation.benchmark import headline_metrics
from hyplib.evaluation.statistics import Result, interval, score_interval, stacked, verdict
from hyplib.run import Run

PROTOCOL_COLUMNS = (
    "gallery",
    "context_length",
    "truncated_percent",
    "scorer",
    "overflow",
    "calibration",
    "shared_with_training",
)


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
    return {name: run.score(study.rows()[row], seed, name) for name in study.benchmarks}


def _summary(results: list[Result], metric: str, baseline: list[Result] | None) -> dict[str, Any]:
    values = stacked(results, metric)
    low, high = score_interval(metric, values)
    spread = values.mean(1).std(ddof=1) if len(values) > 1 else np.nan
    summary = {"value": values.mean(), "low": low, "high": high, "seeds": len(values), "seed_sd": spread}
    if baseline and all(metric in result.values for result in baseline):
        differences = values - stacked(baseline, metric)  # paired by image, and by seed
        most = np.inf if metric.endswith(("rsum", "relative_drop", "above_shuffled")) else 100
        low, high = np.clip(interval(differences), -most, most)
        summary |= {
            "difference": differences.mean(),
            "difference_low": low,
            "difference_high": high,
            "verdict": verdict(low, high),
        }
    return summary | {key: results[0].protocol.get(key) for key in PROTOCOL_COLUMNS}


def run_study(run: Run, study: Study, seeds: Sequence[int]) -> pd.DataFrame:
    """A line for each row, benchmark and metric. Each row is compared with its `against`, or else with the first."""
    cells = study.rows()
    results = {row: [run_cell(run, study, row, seed) for seed in _seeds_of(cell, seeds)] for row, cell in cells.items()}
    lines = []
    for row, cell in cells.items():
        against = cell.against or next(iter(cells))
        for name in study.benchmarks:
            own, baseline = ([by_name[name] for by_name in results[label]] for label in (row, against))
            shown = headline_metrics(run.config.benchmarks[name])
            metrics = [
                metric for metric in dict.fromkeys([*shown, *own[0].values]) if all(metric in r.values for r in own)
            ]
            published = {}
            if cell.published:
                figures = published_figures(cell.published)
                published = (
                    figures[figures.protocol == own[0].protocol["published_protocol"]]
                    .set_index("metric")
                    .value.to_dict()
                )
            for metric in metrics:
                line = {"model": row, "benchmark": name, "metric": metric, "shown": metric in shown}
                line |= _summary(own, metric, None if against == row else baseline)
                line |= {"against": None if against == row else against, "published": published.get(metric)}
                lines.append(line | {"published_model": cell.published if metric in published else None})
    columns = [*max(lines, key=len), "difference", "difference_low", "difference_high", "verdict"]
    return pd.DataFrame(lines, columns=list(dict.fromkeys(columns)))
