"""The papers' parameter files, on a tiny model and small files in the publishers' layouts, and their tables."""

import csv

import pandas as pd
import pytest
from layouts import write_layouts

from hyplib.config import Study
from hyplib.data.protocols import PROTOCOLS, Protocol
from hyplib.parameters import load_config, shipped, validated
from hyplib.runs import tables
from hyplib.runs.run import Run
from hyplib.runs.runner import missing_inputs, preflight
from hyplib.runs.studies import run_study

PAPER = sorted(path.stem for path in (shipped("params") / "paper").glob("*.yaml"))
N = 3


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    write_layouts(root := tmp_path_factory.mktemp("layouts"), N)
    return root


def shrunk(name, backbone, layouts):
    """The file as it is, but for sizes and the weights."""
    values = load_config(f"paper/{name}").model_dump(exclude_unset=True)
    values |= {
        "backbone": backbone,
        "out": str(layouts / name.split("_")[0]),
        "device": "cpu",
        "trainer": {"shared_layers": None},
    }
    values["data"]["root"] = str(layouts)
    values[name.split("_")[0]] |= {"batch_size": 4, "micro_batch_size": 2, "steps": 1}
    for source in (values["data"]["train"], *values["benchmarks"].values()):
        protocol = source["protocol"]
        source["count"] = N * (
            2 if protocol.endswith("-train") else 3 if protocol in ("fashioniq", "sugarcrepe-replace") else 1
        )
        source |= {"held_back": N} if protocol.startswith(("sharegpt4v", "ccneg")) else {}
        source |= {"prompts": ["a {}"]} if source.get("task") == "classification" else {}
        source |= {"perturbation_seeds": 1} if "perturbations" in source else {}
    for study in values["ablations"]["studies"].values():
        study["sweep"] = {key: choices[:2] for key, choices in study.get("sweep", {}).items()}
        for cell in study.get("cells", {}).values():
            cell.pop("backbone", None)
    return validated(values)


@pytest.mark.parametrize("name", PAPER)
def test_a_paper_file_runs(name, backbone, layouts, monkeypatch):
    monkeypatch.setattr("hyplib.evaluation.statistics.RESAMPLES", 50)
    run = Run(shrunk(name, backbone, layouts))
    preflight(run)
    for key, study in run.config.ablations.studies.items():
        lines = run_study(run, study, [0])
        assert tables.exported(lines)["tex"], key
        shown = lines[lines.shown]
        assert set(zip(shown.model, shown.benchmark, strict=True)) == {
            (row, b) for row in study.rows() for b in study.benchmarks
        }
        assert shown.value.between(0, 600).all()
        assert lines.published.isna().all()  # the counts were overridden, so these are not the papers' protocols


def test_a_dry_run_says_where_to_get_what_is_missing(tmp_path):
    config = load_config("paper/hyfl_b16", [f"data.root={tmp_path}", f"out={tmp_path / 'run'}"])
    lacking = "\n".join(missing_inputs(Run(config)))
    assert "docci_descriptions.jsonlines is missing: get it from https://google.github.io/docci" in lacking
    assert "BeichenZhang/LongCLIP-B" in lacking and not (tmp_path / "run").exists()


def test_a_published_figure_stands_apart_under_the_same_protocol(make_run, monkeypatch):
    monkeypatch.setitem(PROTOCOLS, "urban1k", Protocol(9, None, None, ""))
    run = make_run(benchmarks={"urban": {"task": "long-retrieval", "path": "test.jsonl", "protocol": "urban1k"}})
    table = tables.scores(
        run_study(run, Study(benchmarks=["urban"], cells={"ours": {"published": "HyFL-CLIP B/16"}}), [0])
    )
    assert table.index.tolist() == ["ours", "published: HyFL-CLIP B/16"]
    assert table.iloc[1].tolist() == ["91.80", "91.10"]


def test_a_grid_gives_seed_spreads_and_resumes(make_run, monkeypatch):
    study = Study(
        recipe="hanclip",
        benchmarks=["pairs"],
        cells={"base": {"recipe": "pretrained"}},
        sweep={"alpha": [0, 1], "lr": [0.1]},
    )
    lines = run_study(make_run(), study, [0, 1])
    accuracy = lines[lines.metric == "accuracy"].set_index("model")
    assert accuracy.seeds.to_dict() == {"base": 1, "alpha=0, lr=0.1": 2, "alpha=1, lr=0.1": 2}
    assert accuracy.difference.iloc[1] == pytest.approx(accuracy.value.iloc[1] - accuracy.value.iloc[0])
    assert accuracy.seed_sd.notna().tolist() == [False, True, True]
    for work in ("training.loop.train", "evaluation.benchmark.evaluate"):
        monkeypatch.setattr(f"hyplib.{work}", lambda *_: pytest.fail("finished work was repeated"))
    pd.testing.assert_frame_equal(run_study(make_run(), study, [0, 1]), lines)


def test_exported_tables_keep_text_as_text(make_run):
    label = r"=1+1 <script> a|b 50% \input{x}"
    lines = run_study(make_run(), Study(benchmarks=["short"], cells={label: {}, "same": {}}), [0])
    text, markdown, latex = tables.exported(lines).values()
    assert next(csv.DictReader(text.removeprefix("\ufeff").splitlines()))["model"] == f"'{label}"
    assert r"&lt;script&gt; a\|b" in markdown and "no clear difference" in markdown
    assert r"50\% \textbackslash input\{x\}" in latex
