"""Runs the notebooks through Papermill, after checking all that can be checked in seconds."""

import json
import logging
import os
import shlex
import time
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import papermill
import plotly.graph_objects as go
from papermill.exceptions import PapermillExecutionError

from hyplib.config import Config, DataSource
from hyplib.data.readers import missing
from hyplib.errors import HyplibError
from hyplib.evaluation.benchmark import count_trained
from hyplib.files import json_hash, say
from hyplib.models.backbones import check_name, split_name
from hyplib.models.devices import release_memory
from hyplib.parameters import NOTEBOOKS, shipped
from hyplib.plots.pages import drawn
from hyplib.runs import tables
from hyplib.runs.check import check
from hyplib.runs.folder import ENVIRONMENT, PARAMS, REPORT, RESULTS, RunFolder, as_yaml
from hyplib.runs.report import write_report
from hyplib.runs.results import forget, stored_tables
from hyplib.runs.run import Run
from hyplib.runs.store import RECORD, Job, one_attempt
from hyplib.runs.studies import cell_job, grid_cells, grid_seeds, is_chosen, present_benchmarks, published_figures

# glibc hands each large tensor back to the system when it is freed. Keeping them makes a processor a fifth faster.
REUSE_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "400000000"}


def notebook_path(number: int, run_folder: Path) -> Path:
    """The user's own copy in ./notebooks, or else the one that ships. What a run has left there is no copy."""
    own = Path("notebooks", NOTEBOOKS[number])
    is_copy = own.is_file() and own.resolve() != (run_folder / own).resolve()
    return own if is_copy else shipped("notebooks") / own.name


def _asked_by(number: int, run_folder: Path) -> dict[str, Any]:
    """The `models` and `benchmarks` in a notebook's metadata. A user's copy that lists none has the shipped one's."""
    paths = notebook_path(number, run_folder), shipped("notebooks") / NOTEBOOKS[number]
    return next(filter(None, (json.loads(path.read_bytes())["metadata"].get("hyplib") for path in paths)), {})


def chosen_notebooks(run: Run) -> list[int]:
    """Notebook 08 needs chains. Without them the others still run."""
    if 8 not in (numbers := run.config.notebooks) or len(numbers) == 1 or not run.lacks_chains:
        return numbers
    run.data.once("no chains", lambda: say(f"Notebook 08 is left out: {run.lacks_chains[0]}."))
    return [number for number in numbers if number != 8]


def needs(run: Run, everything: bool = False) -> tuple[list[Job], list[str], list[str]]:
    """The jobs, benchmarks and backbones that the chosen notebooks will ask for, apart from notebook 07's own.

    A study asks only for the benchmarks whose files are there, unless `everything` is wanted.
    """
    config, jobs, benchmarks = run.config, [], []
    for number in chosen_notebooks(run):
        asked = _asked_by(number, run.folder)
        jobs += [run.job(**row | (config.one_model if "start_from" in row else {})) for row in asked.get("models", [])]
        benchmarks += [*asked.get("benchmarks", []), *filter(config.benchmarks.get, asked.get("optional", []))]
        if (with_chains := asked.get("with_chains")) and not run.lacks_chains:
            seeds = grid_seeds(config) if with_chains.get("every_seed") else [config.seed]
            jobs += [run.job("hierarchy", seed=seed, **row) for row in with_chains["models"] for seed in seeds]
            benchmarks.append("hierarchy")
    backbones = [config.backbone] if set(config.notebooks) - {1, 4} else []
    for name, row, seed in grid_cells(config) if 4 in config.notebooks else ():
        study = config.ablations.studies[name]
        if not (scored := study.benchmarks if everything else present_benchmarks(run, study)):
            continue
        cell = study.rows()[row]
        benchmarks += scored
        backbones.append(cell.backbone or config.backbone)
        jobs += filter(None, [cell_job(config, cell, seed)])
        if cell.published:
            published_figures(cell.published)
    for job in jobs:  # grows as it goes
        jobs += job.parents
    distinct = {repr(job): job for job in jobs}
    return list(distinct.values()), list(dict.fromkeys(benchmarks)), list(dict.fromkeys(backbones))


def sources_of(run: Run, jobs: list[Job], benchmarks: list[str]) -> list[DataSource]:
    """The files that these read, unless they are generated."""
    data = run.config.data
    if data.root is None:
        return []
    sources = [run.data.training_source(job.recipe, job.settings.data) for job in jobs]
    sources += [data.validation] if jobs and data.validation else []
    return [*map(run.data.located, sources), *map(run.data.benchmark, benchmarks)]


def missing_weights(backbone: str) -> str | None:
    tag = (split_name(backbone) or ("", ""))[1]
    is_missing = Path(tag).suffix and not Path(tag).expanduser().is_file()
    return f"{tag} is missing: {weights_source(tag)}" if is_missing else None


def missing_inputs(run: Run) -> list[str]:
    """What a real run lacks, and where to get it. Nothing is downloaded or read."""
    config = run.config
    jobs, benchmarks, backbones = needs(run)
    files = [getattr(job.settings, "templates", None) for job in jobs]
    files += [code.rpartition(":")[0] for job in jobs for code in job.own_code().values() if isinstance(code, str)]
    lacking = [f"{file} is missing" for file in files if file and not Path(file).is_file()]
    lacking += filter(None, map(missing_weights, backbones))
    lacking += [line for source in sources_of(run, jobs, benchmarks) for line in missing(source)]
    if config.notebooks == [4] and not run.studies:  # then there is nothing to score
        lacking += left_out(run)
    return list(dict.fromkeys(lacking))


def left_out(run: Run) -> list[str]:
    """The studies' benchmarks that will not be scored, and where to get them."""
    config = run.config
    studies = [x for name, x in config.ablations.studies.items() if 4 in config.notebooks and is_chosen(config, name)]
    names = dict.fromkeys(name for study in studies for name in study.benchmarks)
    return [f"{name} is left out: {line}" for name in names for line in run.data.lacking(name)[:1]]


def describe_needs(config: Config) -> str:
    """What a dry run prints. If no file is missing, it refuses what the run would, and it writes nothing."""
    jobs, benchmarks, backbones = needs(run := Run(config))
    seeds = "for each seed" if len({job.seed for job in jobs}) < 2 else "over all seeds"
    models = len(jobs) + 2 * (7 in config.notebooks)  # that notebook trains on its own data, with a control
    lines = [
        f"Backbones: {', '.join(backbones) or 'none'}. `hyplib fetch` downloads public weights and data.",
        f"Models {seeds}: {models}. Benchmarks: {', '.join(benchmarks) or 'none'}.",
    ]
    if lacking := missing_inputs(run):
        return "\n".join(dict.fromkeys(lines + lacking + left_out(run)))
    with TemporaryDirectory() as elsewhere:  # for the generated scenes
        check_inputs(Run(run.config.model_copy(update={"out": elsewhere})))
    check_folder(run, with_models=config.data.root is not None and any(run.folder.rglob(RECORD)))
    return "\n".join(lines + (left_out(run) or ["No file is missing."]))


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


def check_folder(run: Run, with_models: bool = True) -> None:
    notebooks = [f"notebooks/{NOTEBOOKS[number]}" for number in chosen_notebooks(run)]
    run.files.require_own(PARAMS, ENVIRONMENT, RESULTS, REPORT, *notebooks)
    if 7 in run.config.notebooks:
        run.files.require_own("own_data")
    for job in needs(run)[0] if with_models else ():
        run.check(job)


def check_inputs(run: Run) -> None:
    """Refuse all that can be known without the weights."""
    jobs, benchmarks, backbones = needs(run)
    for name in backbones:
        check_name(name)
    for job in jobs:
        run.recipe(job)
    for study in run.studies.values() if 4 in run.config.notebooks else ():
        for cell, name in product(study.rows().values(), present_benchmarks(run, study)):
            if trained := cell_job(run.config, cell, run.config.seed):
                count_trained(run.trained_on(trained), run.data.benchmark(name), run.items(name))
    for format in run.config.figure_formats[:1]:
        drawn(go.Figure(), format)
    for name in benchmarks:
        run.items(name)
    own = run.config.own_data
    if 7 in run.config.notebooks and own.manifest:
        report = check(own.manifest, own.images)
        if bad := report["missing"] + report["unreadable"]:
            listing = shlex.join(["hyplib", "check", own.manifest, *(["--images", own.images] if own.images else [])])
            fix = "If they lie elsewhere, add --set own_data.images=FOLDER. " * bool(report["missing"])
            raise HyplibError(
                f"{len(bad)} images of {own.manifest} are missing or unreadable. {fix}`{listing}` lists them."
            )


def preflight(run: Run) -> None:
    if lacking := missing_inputs(run):
        raise HyplibError("\n".join([*lacking, "Data paths start at data.root: set it with --set data.root=FOLDER."]))
    check_folder(run, with_models=False)
    check_inputs(run)
    check_folder(run)
    for line in left_out(run):
        say(line)
    for name in needs(run)[2]:
        run.pretrained(name)
    run.record()


def execute(source: Path, folder: RunFolder, parameters: dict[str, Any]) -> None:
    os.environ.update(REUSE_MEMORY | dict(os.environ))
    logging.getLogger("papermill").setLevel(logging.ERROR)  # a user's notebook need not list what we pass to it
    name, temporary = f"notebooks/{source.name}", TemporaryDirectory()
    executed = Path(temporary.name, source.name)
    try:
        papermill.execute_notebook(
            source,
            executed,
            parameters,
            kernel_name="python3",
            extra_arguments=["--log-level=CRITICAL"],  # or it reports the interrupt that shuts it down
            progress_bar={"desc": source.stem, "disable": None},
        )
    except PapermillExecutionError as error:
        raise HyplibError(
            f"{source.name} failed in cell [{error.exec_count}]. {error.ename}: {error.evalue}\n"
            f"{folder.path / name} shows it. Finished work is kept, and the same command continues from there."
        ) from None
    except RuntimeError as error:  # the kernel died, most often for lack of memory
        raise HyplibError(
            f"{source.name} stopped: {error}. Try a smaller micro_batch_size. Finished work is kept."
        ) from None
    finally:
        with temporary:
            if executed.is_file():
                folder.write(name, executed.read_text("utf-8"))


def run_notebooks(config: Config) -> Path:
    """Execute the configuration's notebooks into its run folder, and return the report's path."""
    preflight(run := Run(config))
    config, folder, numbers = run.config, run.files, chosen_notebooks(run)
    del run
    release_memory()
    (folder.path / REPORT).unlink(missing_ok=True)  # until the notebooks have run, it would disagree with their models
    asked = f"notebooks/params-{json_hash(as_yaml(config))[:10]}.yaml"  # the folder's own describes its main models
    folder.write(asked, as_yaml(config))
    parameters = {"extends": str(folder.path / asked), "out": str(folder.path), "force": config.force}
    try:
        with one_attempt(config, "run"):
            for number in numbers:
                source, started = notebook_path(number, folder.path), time.perf_counter()
                forget(folder, number, config.ablations.only if number == 4 else None)
                execute(source, folder, parameters | {"keep": config.keep})
                say(f"{source.name} took {time.perf_counter() - started:.0f} s")
    finally:
        report = write_report(folder.path)
    return report


def published_tables(folder: Path) -> list[str]:
    """For a terminal: a run's scores beside the published figures, where there are any."""
    stored = stored_tables(folder).values() if (folder / RESULTS).is_file() else ()
    found = [tables.beside_published(lines) for lines in stored if "out_of_date" not in lines]
    return [table.to_string() for table in found if len(table)]
