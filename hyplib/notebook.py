"""What a notebook uses: `start` turns its parameters into a run, which shows and saves figures, tables and findings."""

from collections.abc import Iterator
from inspect import ismodule
from itertools import dropwhile, groupby, takewhile
from pathlib import Path
from typing import Any

import pandas as pd

from hyplib.config import Config
from hyplib.errors import HyplibError
from hyplib.files import say
from hyplib.memory import reuse_freed_memory
from hyplib.parameters import explicit_values, extended, find_file, overridden, shipped, validated
from hyplib.runs import tables
from hyplib.runs.results import stored_tables
from hyplib.runs.run import Run

__all__ = ["change", "line", "start", "stored_tables"]
PARAMETERS = ("extends", "overrides", *Config.model_fields)
PATH_PARAMETERS = ("backbone", "data.root", "own_data.manifest", "own_data.images", "ablations.other_runs")


def start(variables: dict[str, Any]) -> Run:
    """The run that a notebook's parameters describe. Pass `globals()`.

    Each parameter is the variable of its name, and None means that it is not given. The parameters change the file
    that `extends` names, and `overrides` changes the result, as `--set` does.
    """
    given = {name: variables[name] for name in PARAMETERS if variables.get(name) is not None}
    given |= _misspelt_parameters(variables)  # so that validation refuses them; Papermill only warns
    overrides = given.pop("overrides", [])
    if "extends" in given:
        given["extends"] = _parameter_file(str(given["extends"]))
    elif "data" not in given:  # the generated scenes, with the numbers that suit them
        given["extends"] = shipped("params") / "quick.yaml"

    config = validated(_with_located_paths(extended(given)))
    if overrides:
        values = overridden(explicit_values(config), overrides if isinstance(overrides, list | tuple) else [overrides])
        config = validated(_with_located_paths(values))

    reuse_freed_memory()
    run = Run(config)
    run.record()
    say(_describe(run.config, given.get("extends")))
    return run


def line(lines: pd.DataFrame, model: str, benchmark: str, metric: str) -> pd.Series:
    """One line of a study: its `value`, `low`, `high`, `difference`, `verdict` and so on."""
    return lines.set_index(["model", "benchmark", "metric"]).loc[model, benchmark, metric]


def change(lines: pd.DataFrame, model: str, benchmark: str, metric: str) -> str:
    """A paired difference in words."""
    compared = line(lines, model, benchmark, metric)
    return f"{tables.difference_text(compared, ' points')}, {compared.verdict}"


def _misspelt_parameters(variables: dict[str, Any]) -> dict[str, Any]:
    """The other plain values that stand among the parameters: after the first of them, and above all imports."""
    names = [name for name in variables if not name.startswith("_")]  # in the order of their first assignment
    above_imports = takewhile(lambda name: not (ismodule(variables[name]) or variables[name] is start), names)
    others = [name for name in dropwhile(lambda name: name not in PARAMETERS, above_imports) if name not in PARAMETERS]
    return {name: variables[name] for name in others if isinstance(variables[name], str | int | float | list | dict)}


def _located(path: str | Path) -> Path | str:
    """JupyterLab starts a kernel in notebooks/, but people type paths from the folder above, as in a terminal."""
    from_above = Path.cwd().parent / path
    if Path.cwd().name == "notebooks" and not Path(path).exists() and from_above.exists():
        return from_above
    return path


def _with_located_paths(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _with_located_paths(entry, f"{name}.{key}".lstrip(".")) for key, entry in value.items()}
    if name in PATH_PARAMETERS and isinstance(value, list):
        return [_with_located_paths(entry, name) for entry in value]
    if name in PATH_PARAMETERS and isinstance(value, str | Path):
        return str(_located(value))
    return value


def _parameter_file(name: str) -> Path:
    """The file that `extends` names: a path, or a name in this folder, in params/ or among the presets.

    Papermill does not say which file its parameters came from, so the folder of that one cannot be searched.
    """
    if Path(_located(name)).is_file():
        return Path(_located(name))
    folders = [Path(), Path("params"), Path("params/paper"), shipped("params"), shipped("params") / "paper"]
    paths = [Path(_located(folder / file)) for folder in folders for file in (name, f"{name}.yaml")]
    matches = [path for path in paths if path.is_file()]
    if not matches:
        try:
            return find_file(name, Path())
        except HyplibError as error:
            raise HyplibError(f"{error} Or give its whole path, as in `-p extends folder/base.yaml`.") from None
    for other in matches[1:]:
        if other.read_bytes() != matches[0].read_bytes():
            raise HyplibError(f"extends may mean {matches[0]} or {other}, which differ. Give its whole path.")
    return matches[0]


def _differences(values: dict[str, Any], defaults: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """NAME=VALUE for each value that is not its default."""
    for key, value in values.items():
        name = prefix + key
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            yield from _differences(value, defaults[key], f"{name}.")
        elif prefix in ("benchmarks.", "ablations.studies."):  # a whole new entry would fill the screen
            yield f"{name}={{...}}"
        elif key not in defaults or value != defaults[key]:
            yield tables.setting_text(name, value)


def _describe(config: Config, file: Path | None) -> str:
    """The settings that differ from the defaults, with a line for each section."""
    settings = _differences(config.plain(), validated({}).plain())
    by_section = groupby(settings, lambda setting: setting.partition("=")[0].partition(".")[0])
    lines = [f"  {'  '.join(section)}" for _, section in by_section]
    origin = f"Starting from {file}, these" if file else "These"
    return "\n".join([f"{origin} settings differ from the defaults:", *(lines or ["  none"])])
