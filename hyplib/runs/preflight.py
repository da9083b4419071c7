"""What a run's notebooks will need, and the checks of it that take only seconds."""

import json
import shlex
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import plotly.graph_objects as go

from hyplib.config import Config, DataSource
from hyplib.data.readers import missing_path_messages
from hyplib.errors import HyplibError
from hyplib.evaluation.benchmark import check_training_overlap
from hyplib.files import say
from hyplib.models.backbones import check_name, split_open_clip_name
from hyplib.parameters import NOTEBOOKS, shipped
from hyplib.plots.pages import figure_bytes
from hyplib.runs.check import check
from hyplib.runs.run import Run
from hyplib.runs.studies import chosen_studies, grid_cells, grid_seeds, present_benchmarks, published_figures
from hyplib.store.folder import ENVIRONMENT, PARAMS, REPORT, RESULTS
from hyplib.store.jobs import Job, row_job
from hyplib.store.stored import RECORD

WEIGHT_REPOSITORIES = {
    "longclip-b": "BeichenZhang/LongCLIP-B",
    "longclip-l": "BeichenZhang/LongCLIP-L",
    "smartclip": "Shaoan/SmartCLIP",
    "himo": "5RJ/HiMo-CLIP",
}


def notebook_path(number: int, run_folder: Path) -> Path:
    """The user's copy in ./notebooks, or else the notebook that ships. A run's executed notebook is no such copy."""
    copy = Path("notebooks", NOTEBOOKS[number])
    is_users = copy.is_file() and copy.resolve() != (run_folder / copy).resolve()
    return copy if is_users else shipped("notebooks") / copy.name


def _declared_needs(number: int, run_folder: Path) -> dict[str, Any]:
    """The `models` and `benchmarks` in a notebook's metadata. A user's copy that lists none has the shipped one's."""
    for path in (notebook_path(number, run_folder), shipped("notebooks") / NOTEBOOKS[number]):
        if declared := json.loads(path.read_bytes())["metadata"].get("hyplib"):
            return declared
    return {}


def chosen_notebooks(run: Run) -> list[int]:
    """The notebooks to run. Notebook 08 is left out if the data has no chains, unless it is the only one."""
    numbers = run.config.notebooks
    if 8 not in numbers or len(numbers) == 1 or not run.lacks_chains:
        return numbers
    run.data.once("no chains", lambda: say(f"Notebook 08 is left out: {run.lacks_chains[0]}."))
    return [number for number in numbers if number != 8]


def needs(run: Run, everything: bool = False) -> tuple[list[Job], list[str], list[str]]:
    """The jobs, benchmarks and backbones that the chosen notebooks will ask for, apart from notebook 07's.

    A study asks only for the benchmarks whose files exist, unless `everything` is wanted.
    """
    config = run.config
    jobs = []
    benchmarks = []
    for number in chosen_notebooks(run):
        declared = _declared_needs(number, run.folder)
        for model in declared.get("models", []):
            jobs.append(run.job(**model | (config.one_model if "start_from" in model else {})))
        benchmarks += declared.get("benchmarks", [])
        benchmarks += [name for name in declared.get("optional", []) if name in config.benchmarks]
        with_chains = declared.get("with_chains")
        if with_chains and not run.lacks_chains:
            seeds = grid_seeds(config) if with_chains.get("every_seed") else [config.seed]
            jobs += [run.job("hierarchy", seed=seed, **model) for model in with_chains["models"] for seed in seeds]
            benchmarks.append("hierarchy")
    backbones = [config.backbone] if set(config.notebooks) - {1, 4} else []
    for name, label, seed in grid_cells(config) if 4 in config.notebooks else ():
        study = config.ablations.studies[name]
        scored = study.benchmarks if everything else present_benchmarks(run, study)
        if not scored:
            continue
        row = study.rows()[label]
        benchmarks += scored
        backbones.append(row.backbone or config.backbone)
        if job := row_job(config, row, seed):
            jobs.append(job)
        if row.published:
            published_figures(row.published)  # refuses an unknown name
    for job in jobs:  # the list grows, so that parents' parents are reached too
        jobs += job.parents
    distinct = {repr(job): job for job in jobs}
    return list(distinct.values()), list(dict.fromkeys(benchmarks)), list(dict.fromkeys(backbones))


def sources_of(run: Run, jobs: list[Job], benchmarks: list[str]) -> list[DataSource]:
    """The files that these jobs and benchmarks read, unless they are generated."""
    data = run.config.data
    if data.root is None:
        return []
    sources = [run.data.training_source(job.recipe, job.settings.data) for job in jobs]
    sources += [data.validation] if jobs and data.validation else []
    return [*map(run.data.located, sources), *map(run.data.benchmark, benchmarks)]


def missing_weights(backbone: str) -> str | None:
    """Where to get the file of a backbone ARCH:FILE, if it is missing."""
    _, file = split_open_clip_name(backbone) or ("", "")
    if not Path(file).suffix or Path(file).expanduser().is_file():
        return None
    for key, repository in WEIGHT_REPOSITORIES.items():
        if key in file.lower():
            return f"{file} is missing: get it from https://huggingface.co/{repository}"
    return f"{file} is missing: get it from its authors; docs/reproducing.md names them"


def missing_inputs(run: Run) -> list[str]:
    """What a real run lacks, and where to get it. Nothing is downloaded or read."""
    config = run.config
    jobs, benchmarks, backbones = needs(run)
    files = [getattr(job.settings, "templates", None) for job in jobs]
    files += [code.rpartition(":")[0] for job in jobs for code in job.custom_code().values() if isinstance(code, str)]
    lacking = [f"{file} is missing" for file in files if file and not Path(file).is_file()]
    lacking += filter(None, map(missing_weights, backbones))
    lacking += [line for source in sources_of(run, jobs, benchmarks) for line in missing_path_messages(source)]
    if config.notebooks == [4] and not run.studies:  # then there is nothing to score
        lacking += left_out(run)
    return list(dict.fromkeys(lacking))


def left_out(run: Run) -> list[str]:
    """The studies' benchmarks that will not be scored, and where to get them."""
    studies = chosen_studies(run.config).values() if 4 in run.config.notebooks else ()
    names = dict.fromkeys(name for study in studies for name in study.benchmarks)
    return [f"{name} is left out: {line}" for name in names for line in run.data.lacking(name)[:1]]


def describe_needs(config: Config) -> str:
    """What a dry run prints. If no file is missing, it refuses what the run would, and it writes nothing."""
    run = Run(config)
    jobs, benchmarks, backbones = needs(run)
    seeds = "for each seed" if len({job.seed for job in jobs}) < 2 else "over all seeds"
    models = len(jobs)
    if 7 in config.notebooks:  # it trains a model and a control on its own data
        models += 2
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


def check_folder(run: Run, with_models: bool = True) -> None:
    notebooks = [f"notebooks/{NOTEBOOKS[number]}" for number in chosen_notebooks(run)]
    run.files.require_replaceable(PARAMS, ENVIRONMENT, RESULTS, REPORT, *notebooks)
    if 7 in run.config.notebooks:
        run.files.require_replaceable("own_data")
    for job in needs(run)[0] if with_models else ():
        run.check(job)
        if job.is_main:
            run.store.require_replaceable(job.recipe)


def check_inputs(run: Run) -> None:
    """Refuse all that can be known without the weights."""
    jobs, benchmarks, backbones = needs(run)
    for name in backbones:
        check_name(name)
    for job in jobs:
        run.recipe(job)
    for study in run.studies.values() if 4 in run.config.notebooks else ():
        for row, name in product(study.rows().values(), present_benchmarks(run, study)):
            if trained := row_job(run.config, row, run.config.seed):
                check_training_overlap(run.trained_on(trained), run.data.benchmark(name), run.items(name))
    for format in run.config.figure_formats[:1]:
        figure_bytes(go.Figure(), format)
    for name in benchmarks:
        run.items(name)
    own = run.config.own_data
    if 7 in run.config.notebooks and own.manifest:
        report = check(own.manifest, own.images)
        if bad := report["missing"] + report["unreadable"]:
            listing = shlex.join(["hyplib", "check", own.manifest, *(["--images", own.images] if own.images else [])])
            fix = "If they lie elsewhere, add --set own_data.images=FOLDER. " if report["missing"] else ""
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
