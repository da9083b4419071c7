"""The papers' parameter files, on a tiny model and small files in the publishers' layouts, and their tables."""

import csv
import re
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go
import pytest
from layouts import write_layouts
from test_notebook_runs import code_cells, run_cells

import hyplib
from hyplib import HyplibError
from hyplib.config import Study
from hyplib.data.protocols import PROTOCOLS, Protocol
from hyplib.notebook import line
from hyplib.parameters import load_config, shipped, validated
from hyplib.plots.charts import sweep_curve
from hyplib.plots.style import styled
from hyplib.runs import tables
from hyplib.runs.preflight import describe_needs, preflight
from hyplib.runs.run import Run
from hyplib.runs.studies import grid_cells, run_study
from hyplib.runs.verdicts import verdicts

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
        source |= {"perturbation_seeds": 1} if "perturbations" in source or source.get("task") == "originals" else {}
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
        assert tables.export_files(lines)[".tex"], key
        shown = lines[lines.shown]
        assert set(zip(shown.model, shown.benchmark, strict=True)) == {
            (row, b) for row in study.rows() for b in study.benchmarks
        }
        assert shown.value.between(0, 600).all()
        assert lines.not_comparable.notna().all()  # these are not the papers' whole sets


def test_a_dry_run_says_where_to_get_what_is_missing(tmp_path, layouts):
    config = load_config("paper/hyfl_b16", [f"data.root={tmp_path}", f"out={tmp_path / 'run'}"])
    lacking = describe_needs(config)
    assert "docci_descriptions.jsonlines is missing: get it from https://google.github.io/docci" in lacking
    lacking = describe_needs(load_config("paper/hyfl_b16", [f"data.root={layouts}", f"out={tmp_path / 'run'}"]))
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


def test_a_row_may_use_fewer_seeds(make_run):
    study = {"recipe": "hanclip", "benchmarks": ["pairs"], "cells": {"all": {}, "one": {"alpha": 0, "seeds": 1}}}
    run = make_run(ablations={"seeds": [3, 4], "studies": {"s": study}})
    assert grid_cells(run.config) == [("s", "all", 3), ("s", "all", 4), ("s", "one", 3)]
    lines = run_study(run, Study(**study), [3, 4])
    assert lines.groupby("model").seeds.max().to_dict() == {"all": 2, "one": 1}


def test_exported_tables_keep_text_as_text(make_run):
    label = r"=1+1 <script> a|b 50% \input{x}"
    lines = run_study(make_run(), Study(benchmarks=["short"], cells={label: {}, "same": {}}), [0])
    text, markdown, latex, _ = tables.export_files(lines).values()
    assert next(csv.DictReader(text.removeprefix("\ufeff").splitlines()))["model"] == f"'{label}"
    assert r"&lt;script&gt; a\|b" in markdown and "no clear difference" in markdown
    assert r"50\% \textbackslash{}input\{x\}" in latex


@pytest.fixture
def tiny_published(command, backbone, layouts, tmp_path, monkeypatch, without_kernel):
    """`published` on a tiny model, with notebook 04's cells run in this process. Only CIFAR and VOC are there."""
    for folder in ("cifar10", "negbench", "VOCdevkit"):
        shutil.copytree(layouts / folder, tmp_path / "data" / folder)
    monkeypatch.setitem(PROTOCOLS, "cifar10", replace(PROTOCOLS["cifar10"], count=N))

    def execute(source, folder, parameters):
        run_cells(
            ["\n".join(["# Parameters", *(f"{k} = {v!r}" for k, v in parameters.items())]), *code_cells(source)[1:]], {}
        )

    monkeypatch.setattr("hyplib.runs.runner.execute", execute)
    own = f"backbone={backbone}", f"ablations.studies.b16.cells.CLIP B/16.backbone={backbone}"
    return partial(command, "run", "published", *(word for setting in own for word in ("--set", setting)))


def test_published_scores_what_is_there_and_names_the_rest(tiny_published, backbone):
    status, printed = tiny_published("--study", "b32")
    ours = hyplib.evaluate(backbone, "classification", "data/cifar10/test").metrics["top1"]
    assert status == 0 and re.search(
        rf"CIFAR-10, accuracy +{ours:.2f} +89.76 +{re.escape(f'{ours - 89.76:+.2f}')}\n", printed
    )
    assert re.search(r"38.72 +not comparable: 3 of its 5,031 rows", printed)
    assert "CLIP B/16" not in printed.partition("Stored results")[0]
    table = Path("runs/published/tables/04_b32.md").read_text("utf-8")
    assert "their files are not there: cifar100, imagenet, mcq," in table and "38.72 (not comparable)" in table
    assert "<td>not comparable <small>3 of its 5,031 rows" in Path("runs/published/report.html").read_text("utf-8")
    printed = tiny_published("--study", "b16")[1]
    assert "90.81" in printed and "89.76" in printed  # the other study's results stay
    assert "Did you mean 'b32'" in tiny_published("--study", "b33")[0]


def test_a_run_with_nothing_to_score_is_refused(tiny_published):
    assert "hierarcaps_test.csv is missing: get it from" in tiny_published("--study", "hierarcaps")[0]


def test_a_partial_set_has_the_rows_whose_photos_are_there(backbone, layouts, tmp_path):
    photos = shutil.copytree(layouts / "coco/val2017", tmp_path / "val2017")
    next(photos.iterdir()).unlink()
    for task, file, protocol in (
        ("mcq", "negbench/COCO_val_mcq_llama3.1_rephrased.csv", "negbench-coco-mcq"),
        ("retrieval", "negbench/COCO_val_retrieval.csv", "negbench-retrieval"),
    ):
        result = hyplib.evaluate(backbone, task, layouts / file, images=photos, protocol=protocol, partial=True)
        assert result.protocol["gallery"] == 2 and result.protocol["not_comparable"].startswith("2 of its 5,")
        with pytest.raises(HyplibError, match="Missing: 1 of 3"):
            hyplib.evaluate(backbone, task, layouts / file, images=photos, protocol=protocol)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.train.protocol=ccneg-train", "there are no splits"),
        ("benchmarks.pairs.protocol=urban1k", "gives 9 rows, but urban1k expects 1,000"),
        ("benchmarks.pairs.path=train.jsonl", "has trained on 16 of"),
        ("hanclip.templates=tiny.yaml", "a template must hold"),
        ("backbone=ViT-B-32:opnai", "Did you mean 'openai'"),
    ],
)
def test_a_dry_run_refuses_what_the_run_would(command, setting, message):
    arguments = "run", "tiny.yaml", "--only", "04", "--set", setting
    refusal = command(*arguments, "--dry-run")[0]
    assert message in refusal and not Path("run").exists() and command(*arguments)[0] == refusal


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"warmup_steps": 200}, "took only 2 of its 200 warm-up steps"),
        ({"rows": 20_000}, "had only 16 of its 20,000 rows"),
    ],
)
def test_a_model_that_has_hardly_trained_gets_no_verdict(make_run, settings, why):
    cells = {"base": {}, "short": {"recipe": "hanclip", **settings}, "whole": {"recipe": "hanclip"}}
    lines = run_study(make_run(), Study(benchmarks=["pairs"], cells=cells), [0])
    assert set(lines[lines.verdict == "no verdict"].model) == set(lines[lines.shortfall.notna()].model) == {"short"}
    assert f"“short” gets no verdict: it {why}." in tables.protocol(lines)
    assert ["gets no verdict" in said for said in verdicts(lines) if "“short”" in said] == [True]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_tables_compile_and_mark_the_best(make_run, tmp_path):
    cells = {r"[50% & $x_1$] \input{x} <é> P′ #~^|": {"recipe": "pretrained"}, "ours": {"lr": 0.3}}
    study = Study(question="Is 5% > 4%?", recipe="hanclip", benchmarks=["short", "mcq", "long"], cells=cells)
    lines = (run := make_run()).study("04_study", study, [0, 1])
    files = sorted((run.folder / "tables").glob("*.tex"))
    assert [file.read_text("utf-8").count(r"\begin{tabular}") for file in files] == [1, 1]
    scores, column = files[0].read_text("utf-8"), lines.query("benchmark == 'short' and metric == 't2i_r1'")
    assert rf"\mathbf{{{column.value.max():.1f}}}" in scores and rf" \pm {column.seed_sd.iloc[1]:.1f}$" in scores
    assert "text-to-image R@1" in scores and r"\caption{Is 5\% \textgreater{} 4\%?" in scores
    inputs = "".join(rf"\input{{run/tables/{file.name}}}" for file in files)
    paper = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}" + inputs + r"\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    compiled = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert compiled.returncode == 0 and "Overfull" not in compiled.stdout, compiled.stdout


def test_ones_own_losss_weight_is_swept_and_drawn_as_a_curve(make_run):
    run = make_run(contrastive={"losses": {"pull": lambda batch, _: batch["text"].mean()}})
    study = Study(
        recipe="contrastive", benchmarks=["short"], sweep={"losses.pull.weight": [10, "1e-1", 1], "lr": [0.1, 0.2]}
    )
    lines = run_study(run, study, [0])
    assert {x.record.settings["contrastive.losses"]["pull"]["weight"] for x in run.store.models("contrastive")} == {
        0.1,
        1,
        10,
    }
    curve = sweep_curve(lines, study.sweep, "").data[1]
    assert curve.name.endswith("image-to-text R@1, lr=0.2") and list(curve.x) == [0.1, 1, 10]
    assert curve.y[2] == pytest.approx(line(lines, "losses.pull.weight=10, lr=0.2", "short", "i2t_r1").value, abs=0.01)
    assert sweep_curve(lines, {"towers": ["text", "both"]}, "") is None


def test_a_metric_of_ones_own_is_scored_again_when_it_is_edited(make_run, tmp_path):
    for every, expected in ((3, 100 / 3), (9, 100 / 9)):
        (tmp_path / "mine.py").write_text(
            f"def some(model, items):\n    return [i % {every} == 0 for i in range(len(items))]"
        )
        run = make_run(benchmarks={"short": {"metrics": {"some": f"{tmp_path}/mine.py:some"}}})
        found = line(run_study(run, Study(benchmarks=["short"], cells={"base": {}}), [0]), "base", "short", "some")
        assert found.shown and found.value == pytest.approx(expected) and found.low < expected < found.high
    for metric, message in ((lambda model, items: [2] * 9, "from 0 to 1"), (lambda model, items: items.x, "items.x")):
        with pytest.raises(HyplibError, match=message):
            hyplib.evaluate(run.pretrained(), "retrieval", run.data.benchmark("short").path, metrics={"mine": metric})


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs a Chrome")
def test_figures_are_also_written_as_svg_and_pdf(make_run, without_kernel):
    run = make_run(figure_formats=["svg", "pdf"])
    for title in ("First", "Second"):
        run.show(styled(go.Figure(go.Bar(y=[1, 2])), title), "04_bars")
    assert ">Second<" in (run.folder / "figures/04_bars.svg").read_text("utf-8")
    assert (run.folder / "figures/04_bars.pdf").read_bytes().startswith(b"%PDF")
