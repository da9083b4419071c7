import shutil

import pytest

from hyplib.notebook import Notebook
from hyplib.parameters import validated
from hyplib.plots.charts import difference_forest, projection, score_bars, token_bars
from hyplib.runs.report import write_report

NASTY = "<script>window.hacked = 1</script><b>bold</b> <img src=x onerror='window.hacked = 1'> %{x} $a$"
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.fixture
def run(parameters, monkeypatch):
    monkeypatch.setattr("plotly.graph_objects.Figure.show", lambda _: None)
    run = Notebook(validated(parameters))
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
    return run


def test_results_of_other_parameters_are_marked(run, parameters):
    assert "made with other parameters" not in write_report(run.folder).read_text("utf-8")
    Notebook(validated(parameters | {"seed": 1})).record(())
    page = write_report(run.folder).read_text("utf-8")
    assert "made with other parameters" in page and "<script>window.hacked" not in page


@pytest.mark.skipif(BROWSER is None, reason="needs Chrome or Chromium")
def test_the_report_draws_offline_and_keeps_text_as_text(run):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page(offline=True)
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("requestfailed", lambda request: problems.append(request.url))
        page.goto(write_report(run.folder).as_uri())
        page.wait_for_function("document.querySelectorAll('.js-plotly-plot .gtitle').length == 4")
        assert not problems and page.evaluate("window.hacked") is None
        assert page.locator("li").inner_text() == NASTY
        for title in page.locator(".gtitle").all_text_contents():
            assert "".join(title.split()) == "".join(NASTY.split())
