"""Runs the notebooks through Papermill, after checking all that can be checked in seconds."""

import logging
import os
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import papermill
from papermill.exceptions import PapermillExecutionError

from hyplib.config import Config, Source
from hyplib.data.check import check
from hyplib.data.sources import missing, read_source, rooted
from hyplib.errors import HyplibError
from hyplib.evaluation.benchmark import read_benchmark
from hyplib.files import say
from hyplib.models.backbones import split_name
from hyplib.parameters import shipped
from hyplib.report import forget, write_report
from hyplib.run import Run
from hyplib.studies import published_figures
from hyplib.training.job import Job
from hyplib.training.objective import load_own_loss
from hyplib.training.recipes import RECIPES

# Notebook -> the recipes and benchmarks that it asks for. Notebook 04's come from the grid.
NEEDS = {
    2: (["hyfl"], ["long", "short"]),
    3: (["hanclip"], ["pairs", "mcq", "negated", "short"]),
    5: (["hyfl"], ["long"]),
    6: (["hyfl", "hanclip", "absence"], ["long", "short", "mcq", "negated"]),
}

# glibc hands each large tensor back to the system when it is freed. Keeping them makes a processor a fifth faster.
REUSE_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "1000000000"}


def notebook_path(number: int) -> Path:
    """The user's own copy in ./notebooks, or else the one that ships."""
    return next(
        path
        for folder in (Path("notebooks"), shipped("notebooks"))
        for path in sorted(folder.glob(f"{number:02}_*.ipynb"))
    )


def needs(run: Run) -> tuple[list[Job], list[str], list[str]]:
    """The jobs, benchmarks and backbones that the chosen notebooks will ask for."""
    config = run.config
    jobs = [run.job(recipe) for number in config.notebooks for recipe in NEEDS.get(number, ([], []))[0]]
    benchmarks = [name for number in config.notebooks for name in NEEDS.get(number, ([], []))[1]]
    benchmarks += [name for name in ("far", "coco", "flickr") if 6 in config.notebooks and name in config.benchmarks]
    backbones = [config.backbone] if set(config.notebooks) - {1, 4} else []
    for study in config.ablations.studies.values() if 4 in config.notebooks else ():
        benchmarks += study.benchmarks
        for cell in study.rows().values():
            backbones.append(cell.backbone or config.backbone)
            if cell.published:
                published_figures(cell.published)
            if cell.recipe != "pretrained":
                jobs.append(run.job(str(cell.recipe), backbone=cell.backbone, **cell.settings))
    for job in jobs:  # grows as it goes
        jobs += filter(None, [job.parent(config)])
    return jobs, list(dict.fromkeys(benchmarks)), list(dict.fromkeys(backbones))


def missing_inputs(run: Run) -> list[str]:
    """What a real run lacks, and where to get it. Nothing is downloaded or read."""
    config = run.config
    jobs, benchmarks, backbones = needs(run)
    lacking = [f"{path} is missing" for job in jobs for path in job.own_files() if not path.is_file()]
    for name in backbones:
        tag = (split_name(name) or ("", ""))[1]
        if Path(tag).suffix and not Path(tag).expanduser().is_file():
            lacking.append(f"{tag} is missing: {weights_source(tag)}")
    if config.data.root is not None:
        sources = [run.training_source(job.recipe) for job in jobs] + [run.benchmark(name) for name in benchmarks]
        sources += [rooted(config.data.validation, run.root)] if jobs and config.data.validation else []
        lacking += [line for source in sources for line in missing(source)]
    return list(dict.fromkeys(lacking))


def weights_source(file: str) -> str:
    known = {
        "longclip-b": "BeichenZhang/LongCLIP-B",
        "longclip-l": "BeichenZhang/LongCLIP-L",
        "smartclip": "Shaoan/SmartCLIP",
        "himo": "5RJ/HiMo-CLIP",
    }
    found = [
        f"get it from https://huggingface.co/{repository}" for key, repository in known.items() if key in file.lower()
    ]
    return found[0] if found else "get it from its authors; docs/reproducing.md names them"


def check_job(run: Run, job: Job) -> None:
    RECIPES[job.recipe](job.settings, [])  # reads the templates
    for loss in job.settings.losses.values():
        load_own_loss(loss)
    if (tracker := run.config.trainer.tracker) and not find_spec(tracker):
        raise HyplibError(f"trainer.tracker is {tracker}, which is not installed. Run: pip install {tracker}")
    run.training_records(job.recipe, **job.settings.model_dump())


def preflight(run: Run) -> None:
    if lacking := missing_inputs(run):
        raise HyplibError("\n".join([*lacking, "Data paths start at data.root: set it with --set data.root=FOLDER."]))
    jobs, benchmarks, backbones = needs(run)
    for job in jobs:
        check_job(run, job)
    for validation in filter(None, map(run.validation, {job.recipe for job in jobs})):
        read_benchmark(validation)
    for name in benchmarks:
        if calibration := run.benchmark(name).calibration:
            read_source(Source(path=calibration))
        run.items(name)
    own = run.config.own_data
    if 7 in run.config.notebooks and own.manifest:
        report = check(own.manifest, own.images)
        if bad := report["missing"] + report["unreadable"]:
            raise HyplibError(
                f"{len(bad)} images of {own.manifest} are missing or unreadable. `hyplib check` lists them."
            )
    for name in backbones:
        run.pretrained(name)
    run.record(tuple({job.recipe for job in jobs if job == run.job(job.recipe)}))


def execute(source: Path, target: Path, parameters: dict[str, Any]) -> None:
    os.environ.update(REUSE_MEMORY | dict(os.environ))
    logging.getLogger("papermill").setLevel(logging.ERROR)  # it warns of each name that the parameters cell lacks
    try:
        papermill.execute_notebook(
            source,
            target,
            parameters,
            kernel_name="python3",
            extra_arguments=["--log-level=ERROR"],
            progress_bar={"desc": source.stem, "disable": None},
        )
    except PapermillExecutionError as error:
        raise HyplibError(
            f"{source.name} failed in cell [{error.exec_count}]. {error.ename}: {error.evalue}\n"
            f"{target} shows it. Finished work is kept, and the same command continues from there."
        ) from None
    except RuntimeError as error:  # the kernel died, most often for lack of memory
        raise HyplibError(
            f"{source.name} stopped: {error}. Try a smaller micro_batch_size. Finished work is kept."
        ) from None


def run_notebooks(config: Config) -> Path:
    """Execute the configuration's notebooks into its run folder, and return the report's path."""
    os.environ["HYPLIB_STARTED"] = str(time.time())
    preflight(run := Run(config))
    folder = run.folder
    del run  # the kernels need the memory that its model holds
    (folder / "notebooks").mkdir(exist_ok=True)
    parameters = {"extends": str(folder / "params.yaml"), "out": str(folder), "force": config.force}
    try:
        for number in config.notebooks:
            source, started = notebook_path(number), time.perf_counter()
            forget(folder, number)
            execute(source, folder / "notebooks" / source.name, parameters)
            say(f"{source.name} took {time.perf_counter() - started:.0f} s")
    finally:
        report = write_report(folder)
    return report
