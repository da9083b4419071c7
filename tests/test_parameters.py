import re
from pathlib import Path
from symtable import symtable

import nbformat
import pytest
import yaml

from hyplib import HyplibError
from hyplib.config import Config, Section
from hyplib.notebook import PARAMETERS, start
from hyplib.parameters import NOTEBOOKS, load_config, shipped
from hyplib.store.folder import as_yaml


def from_text(tmp_path, text, *overrides):
    (tmp_path / "mine.yaml").write_bytes(text.encode())
    return load_config(tmp_path / "mine.yaml", overrides)


@pytest.mark.parametrize("path", sorted(shipped("params").rglob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_files_are_valid_and_named_after_themselves(path):
    assert load_config(path).name == path.stem


def test_the_docs_name_every_parameter():
    def keys(section):
        ours = [kind for kind in section.__subclasses__() if kind.__module__.startswith("hyplib.")]
        return set(section.model_fields).union(*map(keys, ours))

    documented = set(
        re.findall(
            r"\w+",
            " ".join(re.findall(r"`(.+?)`", (Path(__file__).parents[1] / "docs/parameters.md").read_text("utf-8"))),
        )
    )
    assert not keys(Section) - documented


def test_the_default_studies_ablate_the_users_own_settings(tmp_path):
    config = from_text(tmp_path, "hyfl: {distill_weight: 0.2}\nhanclip: {alpha: 3}")
    for study in config.ablations.studies.values():
        assert config.recipe(study.recipe, study.rows()["all terms"].settings) == config.recipe(study.recipe)
    assert list(config.ablations.studies) == ["hyfl_terms", "hanclip_terms"]


def test_a_study_without_benchmarks_changes_the_default_one_of_its_name(tmp_path):
    default = from_text(tmp_path, "seed: 0").ablations.studies
    own = "mine: {benchmarks: [long], cells: {x: {}}}"
    changed = from_text(
        tmp_path, f"ablations: {{studies: {{hyfl_terms: {{set: {{steps: 3}}}}, {own}}}}}"
    ).ablations.studies
    assert list(changed) == [*default, "mine"] and changed["hanclip_terms"] == default["hanclip_terms"]
    assert changed["hyfl_terms"] == default["hyfl_terms"].model_copy(update={"set": {"steps": 3}})
    with pytest.raises(HyplibError, match=r"hyfl_term\.benchmarks is missing"):
        from_text(tmp_path, "ablations: {studies: {hyfl_term: {set: {steps: 3}}}}")
    # The changes that `quick` makes do not ask for benchmarks that a file has replaced.
    replaced = from_text(tmp_path, "extends: quick\nbenchmarks: {mine: {task: retrieval, path: a.csv}}")
    assert not replaced.ablations.studies


def test_yaml_as_people_type_it(tmp_path):
    config = from_text(
        tmp_path,
        "\ufeff---\r\nname: 007\r\nseed: 010\r\nforce: 'false'\r\nnotebooks: [02, 03]\r\n"
        "hyfl:\r\n  lr: 1e-5  # small\r\nhanclip:\r\n",
    )
    assert (config.name, config.seed, config.force, config.notebooks, config.hyfl.lr) == (
        "007",
        10,
        False,
        [2, 3],
        1e-5,
    )
    assert config.hyfl.stretch == 2 and config.hanclip == Config().hanclip


def test_overrides_and_extends(tmp_path):
    config = from_text(
        tmp_path, "extends: photos\nhyfl: {lr: 0.5}", "data.root=C:\\my photos", "benchmarks.long.limit=5"
    )
    assert (config.data.root, config.hyfl.lr, config.benchmarks["long"].limit) == ("C:\\my photos", 0.5, 5)
    assert config.data.train == load_config("photos").data.train


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hyfl: {temprature: 1}", r"Unknown parameter hyfl\.temprature\. Did you mean temperature"),
        ("Seed: 1", "Did you mean seed"),
        ("hyfl: {lr: fast}", r"hyfl\.lr is 'fast'"),
        ("hyfl: {lr: .nan}", "finite"),
        ("hyfl: {batch_size: 0}", r"hyfl\.batch_size"),
        ("seed: 1\nseed: 2", "seed is given twice.*line 2"),
        ("hyfl:\n\tlr: 1", "not valid YAML"),
        ("- 1", "key: value"),
        ("", "key: value"),
        ("name: my run", "no spaces"),
        ("name: ../up", "name"),
        ("extends: mine", "extends itself"),
        ("extends: quikc", "Did you mean 'quick'"),
        ("hyfl: {start_from: hyfl}", "start_from"),
        ("ablations: {studies: {a: {benchmarks: [lnog], cells: {x: {}}}}}", "Did you mean 'long'"),
        (
            "ablations: {studies: {a: {benchmarks: [long], recipe: hyfl, sweep: {alpha: [1]}}}}",
            r"Unknown parameter .*alpha",
        ),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(HyplibError, match=message):
        from_text(tmp_path, text)


def started(*cells):
    variables = {}
    for cell in cells:
        exec(cell, variables)
    return start(variables).config


@pytest.fixture
def first_cell(tmp_path, monkeypatch):
    """Notebook 02's, in a folder that holds base.yaml."""
    monkeypatch.chdir(tmp_path)
    Path("base.yaml").write_text("seed: 4\nforce: true\nbackbone: other\nhanclip: {lr: 0.5, lora_rank: 3}")
    return nbformat.read(shipped("notebooks") / NOTEBOOKS[2], 4).cells[1].source


def test_a_notebook_takes_papermills_parameters(first_cell):
    config = started(first_cell, "extends = 'base.yaml'\nforce = 'false'\nhyfl = {'lr': '1e-5'}", "import re\nx = 1")
    assert (config.seed, config.hanclip.lr, config.force, config.hyfl.lr) == (4, 0.5, False, 1e-5)
    with pytest.raises(HyplibError, match="Unknown parameter sed"):
        started(first_cell, "sed = 1", "import re")


def test_a_notebook_that_is_given_nothing_is_quick(first_cell):
    assert started(first_cell) == load_config("quick")


@pytest.mark.parametrize("name", ["backbone", "seed", "force"])
def test_a_typed_value_counts_even_if_it_is_the_default(first_cell, name):
    default = getattr(Config(), name)
    typed = first_cell.replace("extends = None", "extends = 'base'").replace(f"{name} = None", f"{name} = {default!r}")
    assert getattr(started(typed), name) == default != getattr(load_config("base"), name)


def test_overrides_keep_the_rest_of_a_section_and_the_changes_are_printed(first_cell, capsys):
    from_file = "hanclip = {'lr': 0.5, 'lora_rank': 3}\ndata = {}"  # as `papermill -f` gives a section
    for overrides in ("hanclip.alpha=2", ["hanclip.alpha=3", "hanclip.alpha=2"]):
        hanclip = started(first_cell, from_file, f"overrides = {overrides!r}").hanclip
        assert (hanclip.alpha, hanclip.lr, hanclip.lora_rank) == (2, 0.5, 3)
        assert capsys.readouterr().err.splitlines()[1:] == ["  hanclip.lora_rank=3  hanclip.lr=0.5  hanclip.alpha=2.0"]
    started(first_cell, from_file, "hanclip = {'alpha': 2}")  # as `-y` replaces it
    assert capsys.readouterr().err.splitlines()[1:] == ["  hanclip.alpha=2.0"]
    for wrong, message in [("'hanclip.alpa=2'", "Did you mean alpha"), ("'alpha'", "KEY=VALUE"), ("3", "KEY=VALUE")]:
        with pytest.raises(HyplibError, match=message):
            started(first_cell, f"overrides = {wrong}")


@pytest.mark.parametrize("path", sorted(shipped("params").rglob("*.yaml")), ids=lambda path: path.stem)
def test_papermills_reading_of_a_shipped_file_gives_its_parameters(first_cell, path):
    assert start(yaml.safe_load(path.read_text("utf-8"))).config == load_config(path)


@pytest.mark.parametrize(
    ("field", "value"), [("scorer", "clauses"), ("overflow", "cut"), ("seeds", 1), ("layers", None)]
)
def test_a_studys_shared_setting_holds_however_the_parameters_travel(tmp_path, field, value):
    study = {"recipe": "hyfl", "benchmarks": ["short"], "set": {field: value}, "cells": {"a": {}, "b": {"lr": 1}}}
    direct = from_text(tmp_path, text := yaml.safe_dump({"ablations": {"studies": {"s": study}}}))
    for config in (direct, from_text(tmp_path, text, "seed=1"), from_text(tmp_path, as_yaml(direct), "seed=1")):
        assert [dict(row)[field] for row in config.ablations.studies["s"].rows().values()] == [value, value]


@pytest.mark.parametrize("path", sorted(shipped("params").rglob("*.yaml")), ids=lambda path: path.stem)
def test_an_override_changes_nothing_else(path):
    assert load_config(path, ["seed=7"]) == load_config(path).model_copy(update={"seed": 7})


@pytest.mark.parametrize("parent", ["extends: quick\n", "extends: class\n", "extends: photos\n", ""])
def test_a_partial_entry_patches_the_inherited_one(tmp_path, parent):
    expected = from_text(tmp_path, f"{parent}seed: 0")
    expected.benchmarks["long"].limit = expected.data.train.limit = 5
    assert from_text(tmp_path, parent + "benchmarks: {long: {limit: 5}}\ndata: {train: {limit: 5}}") == expected


def test_whole_benchmarks_replace_the_default_ones(tmp_path):
    config = from_text(tmp_path, "extends: quick\nbenchmarks: {long: {task: retrieval, path: mine.csv}}")
    assert list(config.benchmarks) == ["long"] and not config.benchmarks["long"].perturbations
    with pytest.raises(HyplibError, match=r"benchmarks\.new\.path is missing"):
        from_text(tmp_path, "extends: quick\nbenchmarks: {new: {task: retrieval}}")


@pytest.mark.parametrize("name", NOTEBOOKS.values())
def test_no_variable_of_a_lesson_has_a_parameters_name(name):
    """Or running `start` again would take it for that parameter. And a parameter's own variable may be None."""
    for cell in nbformat.read(shipped("notebooks") / name, 4).cells[2:]:
        solutions = re.findall(r"```python\n(.*?)```", cell.source, re.DOTALL)
        for source in [cell.source] if cell.cell_type == "code" else solutions:
            symbols = symtable(source, name, "exec").get_symbols()
            assert {symbol.get_name() for symbol in symbols}.isdisjoint(PARAMETERS)
