import re
from pathlib import Path

import pytest

from hyplib import HyplibError
from hyplib.config import Config, Section
from hyplib.notebook import start
from hyplib.parameters import load_config, shipped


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


def notebook_variables(injected):
    cells = ["# Parameters: ...\nextends = None\nseed = 0\nhyfl = {}", f"# Parameters\n{injected}", "stray = 1"]
    variables = {"In": cells}
    exec("\n".join(cells), variables)
    return variables


def test_a_notebook_takes_papermills_parameters(tmp_path):
    (tmp_path / "base.yaml").write_text("seed: 4\nhanclip: {alpha: 2}")
    injected = (
        f"extends = {str(tmp_path / 'base.yaml')!r}\nout = {str(tmp_path)!r}\nforce = 'false'\nhyfl = {{'lr': '1e-5'}}"
    )
    config = start(notebook_variables(injected)).config
    assert (config.seed, config.hanclip.alpha, config.force, config.hyfl.lr, config.hyfl.stretch) == (
        4,
        2,
        False,
        1e-5,
        2,
    )
    with pytest.raises(HyplibError, match="Unknown parameter sed"):
        start(notebook_variables("sed = 1"))


@pytest.mark.parametrize("comment", ["", "# Mine\n", "# Parameters: Papermill overrides these.\n"])
def test_a_notebooks_parameters_need_no_comment(tmp_path, comment):
    cells = ["import math", f"{comment}out = {str(tmp_path)!r}\nseed = 3\nhyfl = {{'lr': 0.5}}", "x = 1"]
    cells.append("for name in ('a loop variable',): pass")
    exec("\n".join(cells), variables := {"In": cells})
    config = start(variables).config
    assert (config.seed, config.hyfl.lr, config.name) == (3, 0.5, "quick")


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


def test_a_lessons_variables_are_no_parameters(tmp_path):
    first = f"out = {str(tmp_path)!r}\nseed = 3"
    lesson = ["before, after = (name for name in 'ab')", "for seed in (8, 9): pass", "name = 'a dog'"]
    variables = {"In": []}

    def run(*cells):
        variables["In"] += cells
        exec("\n".join(cells), variables)
        config = start(variables).config
        return config.seed, config.name

    assert (
        run(first, "import math") == run(*lesson, first, "import math") == run(*lesson, "import math") == (3, "quick")
    )
    assert run(*lesson, first.replace("= 3", "= 4"), "name = 'mine'") == (4, "mine")
    with pytest.raises(HyplibError, match="Unknown parameter sed"):
        run(first + "\nsed = 1")
    assert run(first) == (3, "mine")
