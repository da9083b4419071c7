import re
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import torch
from browser import faults, needs_browser, opened
from tiny import tiny_clip

import hyplib
from hyplib.parameters import shipped, validated
from hyplib.plots.charts import difference_forest, projection, score_bars, token_bars
from hyplib.runs import tables
from hyplib.runs.report import write_report
from hyplib.runs.run import Run

NASTY = "<script>window.hacked = 1</script><b>bold</b> <img src=x onerror='window.hacked = 1'> %{x} $a$"

STUDY = "ablations: {studies: {plain: {recipe: contrastive, benchmarks: [short], sweep: {lr: [0.001, 0.01]}}}}"


@pytest.fixture
def run(parameters, without_kernel):
    run = Run(validated(parameters))
    run.record()
    lines = run.compare("02_table", NASTY, {"plain": {}, NASTY: {"recipe": "contrastive"}}, ["short"])
    figures = (
        score_bars(lines, NASTY),
        difference_forest(lines, NASTY),
        token_bars([NASTY], [1], NASTY),
        projection([[0, 0]], [NASTY], [NASTY], NASTY),
    )
    for number, figure in enumerate(figures):
        run.show(figure, f"05_figure{number}", NASTY)
    run.finding("02_finding", NASTY)
    run.plain_table("02_plain", NASTY, pd.DataFrame({NASTY: [NASTY, "=1+1"]}, [NASTY, "a"]))
    return run


def test_results_of_other_parameters_are_marked(run, parameters):
    assert 'class="stale"' not in write_report(run.folder).read_text("utf-8")
    Run(validated(parameters | {"seed": 1})).record()
    page = (run.folder / "report.html").read_text("utf-8")
    assert 'class="stale"' not in page and "this section has <code>seed=0" in page
    Run(validated(parameters | {"force": True, "trainer": {"precision": "bf16"}})).model("contrastive")
    assert "made with other models" in (run.folder / "report.html").read_text("utf-8")
    assert "<script>window.hacked" not in page
    assert "a,'=1+1" in (run.folder / "tables/02_plain.csv").read_text("utf-8")


def test_a_section_gives_its_tables_before_its_figures(run):
    run.plain_table("05_late", "Made after the figures", pd.DataFrame({"score": [1]}))
    page = write_report(run.folder).read_text("utf-8")
    assert re.findall(r"<b>(Table|Figure) \d", page) == ["Table"] * 3 + ["Figure"] * 4


def test_a_row_that_is_set_against_itself_is_compared_with_none(run):
    lines = run.compare("04_alone", "", {"first": {}, "alone": {"against": "alone"}, "usual": {}}, ["short"])
    assert set(lines[lines.verdict.notna()].model) == {"usual"}


def test_a_table_says_why_its_baseline_is_not_the_main_model(run, capsys):
    for baseline, is_said in (({"steps": 1}, True), ({}, False)):
        rows = {"all": {"recipe": "hyfl", **baseline}, "other": {"recipe": "hyfl", "steps": 3}}
        run.compare("04_terms", "", rows, ["short"])
        printed = capsys.readouterr().out
        assert ("The baseline “all” has other settings" in printed) == ("The baseline" in printed) == is_said


def test_each_setting_is_named_once_and_in_no_caption(run, capsys):
    rows = {"plain": {}, "a": {"recipe": "hyfl", "steps": 1, "lr": 0.5}, "b": {"recipe": "hyfl", "steps": 1}}
    settings = tables.settings_table(lines := run.compare("04_terms", "", rows, ["short"]))["in"]
    assert (settings["hyfl.steps=1"], settings["hyfl.lr=0.5"]) == ("every trained model", "a")
    with_defaults = pd.concat([lines, lines.tail(1).assign(model="c", settings="")])
    assert tables.settings_table(with_defaults)["in"]["hyfl.steps=1"] == "a; b"
    files = tables.export_files(lines)
    assert files[".md"].count("hyfl.steps=1") == 1
    assert "hyfl." not in files[".tex"] + files["_differences.tex"] + tables.protocol(lines)


def test_the_runs_settings_are_not_credited_to_an_untrained_model(run, backbone, scenes):
    lines = hyplib.compare({"before": backbone, "after": run.model("hyfl")}, "retrieval", scenes / "test.jsonl")
    settings = tables.settings_table(run.table("07_table", "", lines, ["hyfl"]))
    assert len(settings) and set(settings["in"]) == {"every trained model"}


@needs_browser
def test_a_printed_report_cuts_nothing_off(run):
    run.plain_table("02_wide", "A table of many columns", pd.DataFrame({f"column {i}": [i] for i in range(30)}))
    with opened(write_report(run.folder), 1280) as page:
        page.wait_for_function("fittedTo")
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        page.emulate_media(media="print")
        page.add_style_tag(content="body { width: 700px }")  # about what A4 has between its margins
        widths = page.evaluate(
            "[...document.querySelectorAll('table, .main-svg')].map(x => x.getBoundingClientRect().width)"
        )
    assert 600 < max(widths) <= 701


@needs_browser
@pytest.mark.parametrize("width", [1280, 390])
def test_the_report_draws_offline_and_keeps_text_as_text(run, width):
    with opened(write_report(run.folder), width) as page:
        assert page.evaluate("window.hacked") is None
        assert page.locator("ul li").inner_text() == NASTY
        page.wait_for_function("fittedTo")
        titles = page.locator(".gtitle").all_text_contents()
        assert ["".join(title.split()) for title in titles] == ["".join(NASTY.split())] * 4


@needs_browser
def test_the_report_of_all_notebooks_reads_on_a_desk_and_on_a_phone(command, without_kernel, tmp_path):
    tiny = tmp_path / "tiny.yaml"
    tiny.write_text(re.sub(r"root: .*", "scenes: {train: 16, test: 9}", tiny.read_text()) + STUDY)
    for path in sorted(shipped("notebooks").glob("*.ipynb")):
        cells = [cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
        cells[0] += '\nextends = "tiny.yaml"'
        variables = {}
        for cell in cells:
            exec(cell, variables)
        torch.set_default_dtype(torch.float32)  # the first notebook works in float64

    with opened(write_report(tmp_path / "run"), 390) as page:
        for width in (390, 844, 1280, 390):  # a phone is turned, and a window is resized
            page.set_viewport_size({"width": width, "height": 800})
            assert faults(page) == []
        assert not page.locator(".stale").count()
        assert page.locator("nav a").count() == 9 and page.locator("#summary li").count() == 10
        assert page.locator("li.finding").count() > 20
        page.evaluate("document.querySelector('.finding').prepend('123.4 '); document.body.style.minWidth = '2000px'")
        page.evaluate("document.querySelector('li.finding a').remove()")
        page.evaluate("fitAll()")
        assert {"the page scrolls sideways", "123.4 is not in Table\xa02"} <= set(found := faults(page))
        assert sum(fault.startswith("no table is named") for fault in found) == 1


def test_neither_the_report_nor_a_table_names_the_home_folder(make_run, own_scenes, tmp_path, monkeypatch):
    (home := tmp_path / "secretname").mkdir()
    monkeypatch.setattr(Path, "home", lambda: home)
    (home / "loss.py").write_text("def mine(batch, _): return batch['text'].mean()")
    run = make_run(
        backbone=tiny_clip(home),
        data={"root": str(own_scenes.rename(home / "scenes"))},
        contrastive={"losses": {"mine": f"{home}/loss.py:mine"}},
    )
    run.record()
    run.compare("02_table", "", {"ours": {"recipe": "contrastive"}}, ["short"])
    for path in [write_report(run.folder), *run.folder.glob("tables/*")]:
        assert "secretname" not in path.read_text("utf-8")
    assert "root: ~/scenes" in (run.folder / "report.html").read_text("utf-8")
