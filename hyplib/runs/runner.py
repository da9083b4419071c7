"""Runs the notebooks through Papermill."""

import logging
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import papermill
from papermill.exceptions import PapermillExecutionError

from hyplib.config import Config
from hyplib.errors import HyplibError
from hyplib.files import json_hash, say
from hyplib.models.devices import release_memory
from hyplib.runs import tables
from hyplib.runs.preflight import chosen_notebooks, notebook_path, preflight
from hyplib.runs.report import write_report
from hyplib.runs.results import forget, stored_tables
from hyplib.runs.run import Run
from hyplib.store.folder import REPORT, RESULTS, RunFolder, as_yaml
from hyplib.store.models import one_attempt


def execute(source: Path, folder: RunFolder, parameters: dict[str, Any]) -> None:
    logging.getLogger("papermill").setLevel(logging.ERROR)  # a user's notebook need not list what we pass to it
    name = f"notebooks/{source.name}"
    temporary = TemporaryDirectory()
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
    run = Run(config)
    preflight(run)
    config = run.config
    folder = run.files
    numbers = chosen_notebooks(run)
    del run  # each notebook loads its own models
    release_memory()
    (folder.path / REPORT).unlink(missing_ok=True)  # until the notebooks have run, it would disagree with their models

    parameter_file = f"notebooks/params-{json_hash(as_yaml(config))[:10]}.yaml"  # another job may rewrite params.yaml
    folder.write(parameter_file, as_yaml(config))
    parameters = {"extends": str(folder.path / parameter_file), "out": str(folder.path)}
    parameters |= config.model_dump(include={"seed", "force", "keep"})
    try:
        with one_attempt(config, "run"):
            for number in numbers:
                source = notebook_path(number, folder.path)
                started = time.perf_counter()
                forget(folder, number, config.ablations.only if number == 4 else None)
                execute(source, folder, parameters)
                say(f"{source.name} took {time.perf_counter() - started:.0f} s")
    finally:
        report = write_report(folder.path)
    return report


def published_tables(folder: Path) -> list[str]:
    """For a terminal: a run's scores beside the published figures, where there are any."""
    stored = stored_tables(folder).values() if (folder / RESULTS).is_file() else ()
    comparisons = [tables.beside_published(lines) for lines in stored if "out_of_date" not in lines]
    return [table.to_string() for table in comparisons if len(table)]
