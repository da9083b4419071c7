"""What a notebook uses: `start` turns its parameters into a run, which shows and keeps figures, tables and findings."""

import ast
import os
from contextlib import suppress
from itertools import dropwhile, groupby, pairwise
from pathlib import Path
from typing import Any

import pandas as pd
import psutil

from hyplib.config import Config
from hyplib.errors import HyplibError
from hyplib.parameters import extended, find_file, shipped, validated
from hyplib.runs import tables
from hyplib.runs.results import stored_tables
from hyplib.runs.run import Run

__all__ = ["change", "line", "start", "stored_tables"]
_PARAMETERS = {*Config.model_fields, "extends"}
_PATHS = {"extends", "backbone", "data.root", "own_data.manifest", "own_data.images", "ablations.other_runs"}
_INJECTED = "# Parameters\n"  # how Papermill begins the cell that it adds
_EARLIER = "_hyplib_parameters"  # the notebook's variable in which `start` leaves what it has read


def start(variables: dict[str, Any]) -> Run:
    """The run that a notebook's parameters describe. Pass `globals()`."""
    given, injected = _parameters(variables)
    # The cell's own defaults must not override the file that `extends` names.
    defaults = Config().model_dump()
    given = _located({key: x for key, x in given.items() if key in injected or x not in ({}, defaults.get(key, {}))})
    beside = _folder_of_papermills_file(given["extends"]) if given.get("extends") and "extends" in injected else Path()
    if not given.get("extends") and "data" not in given:  # the generated scenes, with the numbers that suit them
        given["extends"] = str(shipped("params") / "quick.yaml")
    run = Run(validated(_located(extended(given, beside))))
    run.record()
    return run


def line(lines: pd.DataFrame, model: str, benchmark: str, metric: str) -> pd.Series:
    """One line of a study: its `value`, `low`, `high`, `difference`, `verdict` and so on."""
    return lines.set_index(["model", "benchmark", "metric"]).loc[model, benchmark, metric]


def change(lines: pd.DataFrame, model: str, benchmark: str, metric: str) -> str:
    """A paired difference in words."""
    found = line(lines, model, benchmark, metric)
    return f"{tables.difference_text(found, ' points')}, {found.verdict}"


def _assigned(statements: list[ast.stmt]) -> dict[str, bool]:
    """The names before an equals sign, and whether each gets anything but None. A loop's variable is no such name."""
    names: dict[str, bool] = {}
    for node in statements:
        if isinstance(node, ast.If):
            names |= dict.fromkeys(_assigned(node.body + node.orelse), True)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            is_set = not (isinstance(node.value, ast.Constant) and node.value.value is None)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                names |= {name.id: is_set for name in getattr(target, "elts", [target]) if isinstance(name, ast.Name)}
    return names


def _parameters(variables: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """The parameters, and the names of those that Papermill gave.

    A lesson has variables called `name` and `seed` too. So after the first call, only a cell that sets one of that
    call's parameters again, and those right below it, can change them.
    """
    if "In" not in variables:
        return {name: variables[name] for name in _PARAMETERS if variables.get(name) is not None}, set()
    seen, given, injected = variables.get(_EARLIER, (0, {}, set()))
    cells = []
    for cell in variables["In"][seen:]:
        with suppress(SyntaxError):
            cells.append((_assigned(ast.parse(cell).body), cell.startswith(_INJECTED)))
    known, latest = given.keys() or _PARAMETERS, list[tuple[dict[str, bool], bool]]()
    for sets_one, adjacent in groupby(cells, lambda cell: cell[1] or not _PARAMETERS.isdisjoint(cell[0])):
        if sets_one:
            latest = list(dropwhile(lambda cell: not cell[1] and cell[0].keys().isdisjoint(known), adjacent)) or latest
    for names, by_papermill in latest:
        injected = injected | names.keys() if by_papermill else injected
        for name in names.keys() & variables.keys():
            # Papermill only warns of an unknown name. Here a typing mistake reaches the configuration, and is refused.
            if name in _PARAMETERS or isinstance(variables[name], str | int | float | list | dict):
                given = given | {name: variables[name]}
            if not names[name] and not by_papermill and name != "extends":  # it is only listed, for Papermill
                given = {key: value for key, value in given.items() if key != name}
    variables[_EARLIER] = len(variables["In"]), {name: given[name] for name in given.keys() & _PARAMETERS}, injected
    return given, injected


def _folder_of_papermills_file(extends: str) -> Path:
    """`extends` starts beside the file that `papermill -f` read. Only Papermill's command line tells where that is."""
    for process in psutil.Process().parents()[:3]:
        with suppress(psutil.Error, OSError):
            words = [part for word in process.cmdline() for part in word.split("=", 1)]
            for flag, name in pairwise(words):
                if flag in ("-f", "--parameters_file"):
                    for file in (Path(name), Path(os.environ.get("PWD", ""), name)):  # --cwd moves Papermill too
                        if file.is_file() and "extends" in file.read_text("utf-8"):
                            return file.parent
    own, usual = Path(_located("params", "extends"), extends), find_file(str(extends), Path())
    for file in (own, own.with_name(f"{own.name}.yaml")):
        if file.is_file() and file.read_bytes() != usual.read_bytes():
            cause = "Papermill does not tell which file named it"
            raise HyplibError(f"extends may mean {file} or {usual}, and {cause}. Give its whole path.")
    return Path()


def _located(value: Any, key: str = "") -> Any:
    """JupyterLab starts a kernel in notebooks/, but people type paths from the folder above, as in a terminal."""
    if isinstance(value, dict):
        return {name: _located(one, f"{key}.{name}".lstrip(".")) for name, one in value.items()}
    if key not in _PATHS:
        return value
    if isinstance(value, list):
        return [_located(one, key) for one in value]
    if isinstance(value, str | Path) and Path.cwd().name == "notebooks" and not Path(value).exists():
        above = Path.cwd().parent / value
        value = above if above.exists() else value
    return str(value) if isinstance(value, Path) else value
