"""A report as a reader meets it: in Chromium, without a network."""

import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
needs_browser = pytest.mark.skipif(BROWSER is None, reason="needs Chrome or Chromium")


@contextmanager
def opened(report, width, **options):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        page, problems = browser.new_page(offline=True, viewport={"width": width, "height": 800}, **options), []
        page.set_default_timeout(300_000)  # a busy machine draws slowly
        page.on("pageerror", lambda error: problems.append(error))
        page.on("requestfailed", lambda request: problems.append(request.url))
        page.goto(report.as_uri())
        page.wait_for_function(
            "[...document.querySelectorAll('.plotly-graph-div')].every(x => x.querySelector('.gtitle'))"
        )
        yield page
        assert not problems


def _numbers(text):
    return set(re.findall(r"(?<![\w@.])[+-]?\d+(?:\.\d+)?", text))


def _finding_faults(page):
    found, findings = [], page.locator(".finding")
    for line in findings.all():
        if (link := line.locator("a")).count() != 1:
            found.append(f"no table is named for: {line.inner_text()}")
            continue
        table = page.locator(f"[id='{link.get_attribute('href')[1:]}']")
        if not table.inner_text().startswith(f"{link.inner_text().replace(chr(160), ' ')}."):
            found.append(f"{link.inner_text()} leads to another")
        if line.evaluate("line => !!line.closest('#summary')"):
            sentence = re.sub("“.*?”", "", line.inner_text().removesuffix(link.inner_text()))  # a name is no score
            there = _numbers(table.inner_text())
            there |= {number.translate(str.maketrans("+-", "-+")) for number in there}  # as a control's row has it
            found += [f"{number} is not in {link.inner_text()}" for number in _numbers(sentence) - there]
            found += ["a summary line has no numbers"] * (not _numbers(sentence))
    sentences = [text.rpartition("Table")[0] for text in page.locator("li.finding").all_inner_texts()]
    return found + [f"this repeats: {text}" for text in set(sentences) if sentences.count(text) > 1]


def faults(page):
    """What would hinder a reader of the open report."""
    page.wait_for_function("fittedTo === document.querySelector('h1').clientWidth")
    found = ["the page scrolls sideways"] * page.evaluate("document.documentElement.scrollWidth > innerWidth")
    found += [f"{text} is empty" for text in page.locator("figcaption").all_inner_texts() if len(text.split()) < 6]
    found += _finding_faults(page)
    found += page.evaluate(
        """[...document.querySelectorAll('table')].flatMap(table => {
            table.parentElement.scrollLeft = 1e4;
            const name = table.querySelector('tbody th'), box = name.getBoundingClientRect();
            table.parentElement.scrollLeft = 0;
            return box.left < 0 || box.right > innerWidth ? [`the row name ${name.innerText} leaves the view`] : [];
        })"""
    )
    found += page.evaluate(
        """[...document.querySelectorAll('.gtitle')].filter(title =>
            title.getBoundingClientRect().right > title.closest('svg').getBoundingClientRect().right
        ).map(title => `the title ${title.textContent} is cut off`)"""
    )
    found += page.evaluate(
        """[...document.querySelectorAll('.js-plotly-plot')].filter(plot => {
            const drawn = plot.querySelector('svg').getBoundingClientRect();
            return Math.abs(drawn.width - plot.closest('figure').clientWidth) > 2;
        }).map(plot => `${plot.layout.title.text} does not fit the page`)"""
    )
    found += page.evaluate(
        """[...document.querySelectorAll('.scroll:has(table)')].filter(box =>
            box.scrollWidth > box.clientWidth + 1 && getComputedStyle(box, '::before').content === 'none'
        ).map(box => 'a table does not show that it scrolls')"""
    )
    found += page.evaluate(
        """[...document.querySelectorAll('a[href^="#"]')].filter(link => !document.getElementById(link.hash.slice(1)))
        .map(link => `${link.hash} leads nowhere`)"""
    )
    found += ["a share button"] * page.locator(".modebar-btn[data-title*='Share' i]").count()
    page.add_style_tag(content="code { display: none }")  # settings are spelt as they are typed
    return found + re.findall(r"\b\w*(?:i2t|t2i|drop\d0)\w*", page.locator("body").inner_text())
