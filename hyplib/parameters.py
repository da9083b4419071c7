"""From parameter files and `--set` to one validated configuration, or to one message that names the mistake."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from hyplib.config import RECIPE_NAMES, AbsenceSettings, Benchmark, Config, HANCLIPSettings, Section
from hyplib.errors import HyplibError, unknown

NOTEBOOKS = {
    1: "01_geometry.ipynb",
    2: "02_hyfl_distillation.ipynb",
    3: "03_hanclip_training.ipynb",
    4: "04_ablations.ipynb",
    5: "05_visualization.ipynb",
    6: "06_beyond_the_papers.ipynb",
    7: "07_your_own_data.ipynb",
    8: "08_hierarchy.ipynb",
    9: "09_taxonomy.ipynb",
}


def shipped(kind: str) -> Path:
    """The `params` or `notebooks` folder: inside an installed wheel, or beside the package in a checkout."""
    package = Path(__file__).parent
    return package / "shipped" / kind if (package / "shipped").is_dir() else package.parent / kind


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def integer_or_text(self, node: Any) -> int | str:
        return node.value if len(node.value) > 1 and node.value[0] == "0" else self.construct_yaml_int(node)


# YAML reads 010 as 8, 007 as 7 and 2026-01-01 as a date. Left as text, each becomes what its parameter needs.
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.integer_or_text)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


@cache
def _scene_defaults() -> dict[str, Any]:
    return yaml.load(Path(__file__).with_name("scenes.yaml").read_text("utf-8"), _Loader)


def all_benchmarks(config: Config) -> dict[str, Benchmark]:
    """The parameters' benchmarks and, with generated scenes, `hierarchy`."""
    if config.data.root is not None or "hierarchy" in config.benchmarks:
        return config.benchmarks
    return config.benchmarks | {"hierarchy": Benchmark(**_scene_defaults()["hierarchy"])}


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`base` with `changes` applied, key by key at every depth."""
    merged = dict(base)
    for key, value in changes.items():
        # A file's studies replace those that it inherits: nobody wants to run another file's grid as well.
        nested = isinstance(value, dict) and isinstance(base.get(key), dict) and key != "studies"
        merged[key] = _merged(base[key], value) if nested else value
        if key in ("train", "long_train", "validation") and isinstance(value, dict) and isinstance(base.get(key), str):
            merged[key] = {"path": base[key]} | value if "path" not in value else value
    return merged


def find_file(name: str, beside: Path) -> Path:
    for folder in (beside, shipped("params")):
        for path in (folder / name, folder / f"{name}.yaml"):
            if path.is_file():
                return path
    names = [
        path.relative_to(shipped("params")).with_suffix("").as_posix() for path in shipped("params").rglob("*.yaml")
    ]
    raise unknown("parameter file", name, sorted(names))


def _settings_of(recipe: str, values: dict[str, Any]) -> list[dict[str, Any]]:
    """Every place in a run folder's params.yaml that holds settings of a recipe."""
    sections = [values.get(recipe, {})]
    for study in values.get("ablations", {}).get("studies", {}).values():
        sections += [study["set"], study["sweep"]] if study["recipe"] == recipe else []
        sections += [row for row in study["cells"].values() if (row["recipe"] or study["recipe"]) == recipe]
    return sections


def _rename_hanclips_lift(values: dict[str, Any]) -> None:
    """In formats 1 and 2, HANCLIP's lift `paper` was what is now `scaled`."""
    for section in _settings_of("hanclip", values):
        lift = section.get("lift")
        if isinstance(lift, list):  # a sweep
            section["lift"] = ["scaled" if name == "paper" else name for name in lift]
        elif lift == "paper":
            section["lift"] = "scaled"


def _drop_retired(values: dict[str, Any]) -> None:
    """A run folder of format 1 spells out every parameter, also those that no longer exist."""
    for benchmark in values.get("benchmarks", {}).values():
        benchmark.pop("calibration", None)
    for section in [*_settings_of("absence", values), values.get("one_model", {})]:
        for name in ("choice_temperature", *HANCLIPSettings.model_fields.keys() - AbsenceSettings.model_fields.keys()):
            section.pop(name, None)


def _read(path: Path, chain: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in chain:
        raise HyplibError(f"{path} extends itself. Remove its `extends`.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        contents = yaml.load(text, _Loader)
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise HyplibError(f"{path} is not valid YAML in UTF-8: {' '.join(str(error).split())}") from error
    if not isinstance(contents, dict):
        raise HyplibError(f"{path} must hold `key: value` lines, such as `seed: 1`.")
    if text.startswith("# hyplib parameters, format 1"):
        _drop_retired(contents)
    if text.startswith(("# hyplib parameters, format 1", "# hyplib parameters, format 2")):
        _rename_hanclips_lift(contents)
    return extended(contents, path.parent, (*chain, path.resolve()))


def _is_whole(benchmark: Any) -> bool:
    """Whether an entry defines a benchmark by itself. If not, it only changes the inherited one of its name."""
    return not isinstance(benchmark, dict) or {"task", "path"} <= benchmark.keys()


def extended(values: dict[str, Any], beside: Path = Path(), chain: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The values of the file that `extends` names, with `values` applied. `chain` holds the files that led here."""
    values = dict(values)
    parent = values.pop("extends", None)
    # A section whose lines are all commented out reads as null.
    values = {key: {} if value is None and key in _SECTIONS else value for key, value in values.items()}
    base = {} if parent is None else _read(find_file(str(parent), beside), chain)
    benchmarks = values.get("benchmarks")
    if isinstance(benchmarks, dict) and all(map(_is_whole, benchmarks.values())):
        # These replace the default benchmarks, so a parent's changes to those no longer apply.
        inherited = base.get("benchmarks", {})
        base["benchmarks"] = inherited if any(map(_is_whole, inherited.values())) else {}
    return _merged(base, values)


_SECTIONS = {key for key, field in Config.model_fields.items() if isinstance(field.default, Section)}
_RUN_FOLDER_NAMES = {*RECIPE_NAMES, "pretrained", "cells", "scenes", "notebooks", "figures", "tables", "own_data"}


def _section_keys(section: type[Section] = Section) -> set[str]:
    return set(section.model_fields).union(*map(_section_keys, section.__subclasses__()))


@contextmanager
def plain_errors(where: str = "") -> Iterator[None]:
    """Turns pydantic's report into plain sentences."""
    try:
        yield
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, (*filter(None, [where]), *problem["loc"])))
            if problem["type"] == "extra_forbidden":
                last = str(problem["loc"][-1])
                near = get_close_matches(last.lower(), _section_keys() - {last}, n=1)
                fix = f"Did you mean {near[0]}?" if near else "See docs/parameters.md."
                problems.append(f"Unknown parameter {key}. {fix}")
            elif problem["type"] == "string_pattern_mismatch":
                form = "FILE.py:NAME" if ".py" in problem["msg"] else "letters, digits, - and _, with no spaces"
                problems.append(f"The parameter {key} is {problem['input']!r}. Write it as {form}.")
            elif problem["type"] == "missing":
                problems.append(f"The parameter {key} is missing. Add it.")
            else:
                problems.append(f"The parameter {key} is {problem['input']!r}. {problem['msg']}.")
        raise HyplibError(" ".join(problems)) from None


def _with_default_benchmarks(values: dict[str, Any]) -> dict[str, Any]:
    """Whole benchmarks replace the default ones. If any entry is not whole, the entries change the defaults instead."""
    defaults = _scene_defaults()["benchmarks"]
    if "benchmarks" not in values:
        return values | {"benchmarks": defaults}
    given = values["benchmarks"]
    if not isinstance(given, dict) or all(map(_is_whole, given.values())):
        return values
    inherited = {name: entry for name, entry in defaults.items() if name not in given or not _is_whole(given[name])}
    return values | {"benchmarks": _merged(inherited, given)}


def _changes_default_study(name: str, study: Any) -> bool:
    """Whether an entry only changes the default study of its name, which it does by listing no benchmarks."""
    return name in _scene_defaults()["studies"] and isinstance(study, dict) and "benchmarks" not in study


def _with_default_studies(values: dict[str, Any]) -> dict[str, Any]:
    """A file's studies replace the default ones. If any of them changes a default study, the defaults stay.

    A default study is left out if the file has replaced its benchmarks.
    """
    ablations = values.get("ablations", {})
    if not isinstance(ablations, dict) or not isinstance(values["benchmarks"], dict):
        return values
    given = ablations.get("studies", {})
    if not isinstance(given, dict):
        return values
    changes = {name: study for name, study in given.items() if _changes_default_study(name, study)}
    if "studies" in ablations and not changes:
        return values
    defaults = {
        name: _merged(study, changes.get(name, {}))
        for name, study in deepcopy(_scene_defaults()["studies"]).items()
        if set(study["benchmarks"]) <= set(values["benchmarks"])
    }
    own = {name: study for name, study in given.items() if name not in changes}
    return values | {"ablations": ablations | {"studies": defaults | own}}


def _check_start_from(config: Config, recipe: str) -> None:
    lineage = [recipe]
    while (parent := getattr(config, lineage[-1]).start_from) is not None:
        if parent not in RECIPE_NAMES or parent in lineage:
            fix = "Name another recipe, or give a folder as backbone."
            raise HyplibError(f"{lineage[-1]}.start_from is {parent!r}. {fix}")
        lineage.append(parent)


def _check_study(config: Config, name: str) -> None:
    study = config.ablations.studies[name]
    for benchmark in study.benchmarks:
        if benchmark not in all_benchmarks(config):
            raise unknown(f"benchmark in the study {name}:", benchmark, all_benchmarks(config))
    with plain_errors(f"ablations.studies.{name}"):
        rows = study.rows()
    if not rows:
        raise HyplibError(f"The study {name} has no rows. Give it `cells` or a `sweep`.")
    recipes = ["pretrained", *RECIPE_NAMES, *config.recipes]
    for label, row in rows.items():
        if row.against is not None and row.against not in rows:
            raise unknown(f"row in the study {name}:", row.against, rows)
        if row.recipe == "pretrained" and row.settings:
            raise HyplibError(f"The row {label!r} of {name} is not trained, so remove {', '.join(row.settings)}.")
        if row.recipe not in recipes:
            raise unknown(f"recipe in the study {name}:", str(row.recipe), recipes)
        if row.recipe in RECIPE_NAMES:
            with plain_errors(f"ablations.studies.{name}.cells.{label}"):
                config.recipe(str(row.recipe), row.settings)


def validated(values: dict[str, Any]) -> Config:
    with plain_errors():
        config = Config.model_validate(_with_default_studies(_with_default_benchmarks(values)))
    if taken := config.recipes.keys() & _RUN_FOLDER_NAMES:
        raise HyplibError(f"The name {taken.pop()!r} is taken. Give your recipe another.")
    with plain_errors("one_model"):
        config.recipe("absence", config.one_model)
    for recipe in RECIPE_NAMES:
        _check_start_from(config, recipe)
    for name in config.ablations.only or ():
        if name not in config.ablations.studies:
            raise unknown("study", name, config.ablations.studies)
    for name in config.ablations.studies:
        _check_study(config, name)
    return config


def explicit_values(config: Config) -> dict[str, Any]:
    """The values that `config` was made from, without the defaults. Validating them gives `config` again."""
    return config.model_dump(exclude_unset=True)


def overridden(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Apply each `key.path=value` to `values`, in place."""
    for override in overrides:
        key, equals, text = str(override).partition("=")
        if not equals:
            raise HyplibError(f"--set and `overrides` need KEY=VALUE, such as hyfl.lr=1e-4, not {override!r}.")
        try:
            value = yaml.load(text, _Loader)
        except yaml.YAMLError:
            value = text
        *parents, last = key.strip().split(".")
        section = values
        for parent in parents:
            current = section.get(parent)
            if not isinstance(current, dict):
                section[parent] = {"path": current} if isinstance(current, str) else {}  # a source may be a bare path
            section = section[parent]
        section[last] = value
    return values


def load_config(name: str | Path, overrides: Sequence[str] = ()) -> Config:
    """A parameter file, or the name of one that ships, with `--set` overrides."""
    config = validated(_read(find_file(str(name), Path()), ()))
    return validated(overridden(explicit_values(config), overrides)) if overrides else config
