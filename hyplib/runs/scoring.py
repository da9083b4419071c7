"""Scores one row of a study, which trains its model first if need be."""

from collections.abc import Sequence
from pathlib import Path

from hyplib.config import StudyRow
from hyplib.evaluation.benchmark import add_custom_metrics, check_training_overlap, evaluate
from hyplib.evaluation.statistics import Result
from hyplib.models.model import Model
from hyplib.runs.work import Work
from hyplib.store.jobs import Job, row_job
from hyplib.store.scores import SCORING_MODULES, stored_score
from hyplib.store.stored import StoredModel, weights_hash


def score_row(run: Work, row: StudyRow, seed: int, benchmarks: Sequence[str]) -> dict[str, Result]:
    """The row's result on each benchmark. A mistake in any of them is found before training."""
    job = row_job(run.config, row, seed)
    overlaps = {}
    for name in benchmarks:
        items = run.items(name)
        # This also covers a model of format 1, which does not remember its images.
        overlaps[name] = check_training_overlap(run.trained_on(job), run.data.benchmark(name), items) if job else None
    if job:
        folder = run.find_or_train(job)
    else:
        folder = run.folder / "cells" / f"pretrained-{run.backbone_hash(row.backbone or run.config.backbone)[:10]}"
    run.provenance.add_code(SCORING_MODULES)
    return {name: _score(run, row, job, folder, name, overlaps[name]) for name in benchmarks}


def _score(run: Work, row: StudyRow, job: Job | None, folder: Path, name: str, overlap: int | None) -> Result:
    options = row.model_dump(include={"scorer", "overflow"}, exclude_none=True)
    benchmark = run.data.benchmark(name).model_copy(update=options)
    items = run.items(name)
    backbone = row.backbone or run.config.backbone

    def model() -> Model:
        return run.held_model(job, folder) if job else run.pretrained(backbone)

    def measure() -> Result:
        result = evaluate(model(), benchmark.model_copy(update={"metrics": {}}), items, run.bf16)
        result.protocol["shared_with_training"] = result.protocol["shared_with_training"] or overlap
        return result

    weights = run.backbone_hash(backbone) + (weights_hash(folder) if job else "")
    data = run.data.hashes(run.data.benchmark_request(name))
    key = [weights, data, options | ({"bf16": True} if run.bf16 else {})]
    result = stored_score(folder, name, key, measure, run.config.keep)
    if benchmark.metrics:  # never stored, since no key could hold all that custom code reads
        add_custom_metrics(result, model(), benchmark, items)
    if job and StoredModel.read(folder, run.folder).record.kept:
        result.protocol["kept"] = True
    return result
