"""From parameter files and `--set` to one validated configuration, or to one message that names the mistake."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from hyplib.config import QUICK_BENCHMARKS, RECIPE_NAMES, AbsenceSettings, Config, HANCLIPSettings, Section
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


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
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


def _drop_retired(values: dict[str, Any]) -> None:
    """A run folder of format 1 spells out every parameter, also those that no longer exist."""
    for benchmark in values.get("benchmarks", {}).values():
        benchmark.pop("calibration", None)
    sections = [values.get("absence", {}), values.get("one_model", {})]
    for study in values.get("ablations", {}).get("studies", {}).values():
        sections += [study["set"], study["sweep"]] if study["recipe"] == "absence" else []
        sections += [cell for cell in study["cells"].values() if (cell["recipe"] or study["recipe"]) == "absence"]
    for section in sections:
        for name in ("choice_temperature", *HANCLIPSettings.model_fields.keys() - AbsenceSettings.model_fields.keys()):
            section.pop(name, None)


def _read(path: Path, chain: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in chain:
        raise HyplibError(f"{path} extends itself. Remove its `extends`.")
    try:
        contents = yaml.load(text := path.read_text(encoding="utf-8-sig"), _Loader)
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise HyplibError(f"{path} is not valid YAML in UTF-8: {' '.join(str(error).split())}") from error
    if not isinstance(contents, dict):
        raise HyplibError(f"{path} must hold `key: value` lines, such as `seed: 1`.")
    if text.startswith("# hyplib parameters, format 1"):
        _drop_retired(contents)
    return extended(contents, path.parent, (*chain, path.resolve()))


def _is_whole(benchmark: Any) -> bool:
    """Whole entries replace the default benchmarks. One that is not whole patches its own, and keeps the others."""
    return not isinstance(benchmark, dict) or {"task", "path"} <= benchmark.keys()


def extended(values: dict[str, Any], beside: Path = Path(), chain: tuple[Path, ...] = ()) -> dict[str, Any]:
    """`values` laid over the file that their `extends` names."""
    values = dict(values)
    parent = values.pop("extends", None)
    # A section whose lines are all commented out reads as null.
    values = {key: {} if value is None and key in _SECTIONS else value for key, value in values.items()}
    base = {} if parent is None else _read(find_file(str(parent), beside), chain)
    if isinstance(given := values.get("benchmarks"), dict) and all(map(_is_whole, given.values())):
        inherited = base.get("benchmarks", {})
        base["benchmarks"] = inherited if any(map(_is_whole, inherited.values())) else {}
    return _merged(base, values)


_SECTIONS = {key for key, field in Config.model_fields.items() if isinstance(field.default, Section)}
_TAKEN = {
    *RECIPE_NAMES,
    "pretrained",
    "cells",
    "scenes",
    "notebooks",
    "figures",
    "tables",
    "own_data",
}  # a run's own folders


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


def validated(values: dict[str, Any]) -> Config:
    if isinstance(given := values.get("benchmarks"), dict) and not all(map(_is_whole, given.values())):
        patched = {name: entry for name, entry in QUICK_BENCHMARKS.items() if not _is_whole(given.get(name, {}))}
        values = values | {"benchmarks": _merged(patched, given)}
    with plain_errors():
        config = Config.model_validate(values)
    if "benchmarks" in values and "studies" not in values.get("ablations", {}):
        # The default studies cannot run on benchmarks that the user has replaced.
        usable = config.ablations.studies.items()
        config.ablations.studies = {k: study for k, study in usable if set(study.benchmarks) <= set(config.benchmarks)}
    if taken := config.recipes.keys() & _TAKEN:
        raise HyplibError(f"The name {taken.pop()!r} is taken. Give your recipe another.")
    with plain_errors("one_model"):
        config.recipe("absence", config.one_model)
    for name in RECIPE_NAMES:
        chain = [name]
        while (start := getattr(config, chain[-1]).start_from) is not None:
            if start not in RECIPE_NAMES or start in chain:
                raise HyplibError(
                    f"{chain[-1]}.start_from is {start!r}. Name another recipe, or give a folder as backbone."
                )
            chain.append(start)
    for name in config.ablations.only or ():
        if name not in config.ablations.studies:
            raise unknown("study", name, config.ablations.studies)
    for name, study in config.ablations.studies.items():
        for benchmark in study.benchmarks:
            if benchmark not in config.all_benchmarks:
                raise unknown(f"benchmark in the study {name}:", benchmark, config.all_benchmarks)
        with plain_errors(f"ablations.studies.{name}"):
            rows = study.rows()
        if not rows:
            raise HyplibError(f"The study {name} has no rows. Give it `cells` or a `sweep`.")
        for label, cell in rows.items():
            if cell.against is not None and cell.against not in rows:
                raise unknown(f"row in the study {name}:", cell.against, rows)
            if cell.recipe == "pretrained" and cell.settings:
                raise HyplibError(f"The row {label!r} of {name} is not trained, so remove {', '.join(cell.settings)}.")
            if cell.recipe not in (recipes := ["pretrained", *RECIPE_NAMES, *config.recipes]):
                raise unknown(f"recipe in the study {name}:", str(cell.recipe), recipes)
            if cell.recipe in RECIPE_NAMES:
                with plain_errors(f"ablations.studies.{name}.cells.{label}"):
                    config.recipe(str(cell.recipe), cell.settings)
    return config


def overridden(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Apply each `key.path=value` to `values`, in place."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise HyplibError(f"--set needs KEY=VALUE, such as hyfl.lr=1e-4, not {override!r}.")
        try:
            value = yaml.load(text, _Loader)
        except yaml.YAMLError:
            value = text
        *parents, last = key.strip().split(".")
        section = values
        for parent in parents:
            if not isinstance(held := section.get(parent), dict):
                section[parent] = {"path": held} if isinstance(held, str) else {}  # a source may be a bare path
            section = section[parent]
        section[last] = value
    return values


def load_config(name: str | Path, overrides: Sequence[str] = ()) -> Config:
    """A parameter file, or the name of one that ships, with `--set` overrides."""
    config = validated(_read(find_file(str(name), Path()), ()))
    values = config.model_dump() | {name: getattr(config, name).model_dump(exclude_unset=True) for name in RECIPE_NAMES}
    return validated(overridden(values, overrides)) if overrides else config
