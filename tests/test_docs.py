"""The docs' links lead somewhere, and the figures of the README and the notebooks are those of the docs."""

import re
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
RESULTS = "\n\n".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("results", "extras", "defaults"))
STORED = yaml.safe_load((ROOT / "hyplib/evaluation/stored.yaml").read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def holds(table, label, values):
    """Whether a Markdown table has a row of that label, with cells that begin with these values in their order."""
    for line in table.splitlines():
        cells = iter(cell.strip(" *").replace("**", "") + " " for cell in line.split("|"))
        if all(any(re.match(f"{re.escape(x)}[ ,]", cell) for cell in cells) for x in [label, *values]):
            return True
    return False


@pytest.mark.parametrize("name", STORED)
def test_a_stored_table_is_one_of_the_docs(name):
    tables = re.findall(r"(?:^\|.*\n)+", RESULTS, re.MULTILINE)
    rows = STORED[name]["rows"]
    assert any(all(holds(table, *row) for row in rows.items()) for table in tables)
    assert not any(holds(table, label, [*values[:-1], "12.34"]) for table in tables for label, values in rows.items())


def test_the_readmes_tables_of_the_papers_are_stored_ones():
    section = (ROOT / "README.md").read_text("utf-8").partition("## The two papers")[2].partition("\n## ")[0]
    tables = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)
    for table, name in zip(tables, ("disturbed", "hanclip"), strict=True):
        stored = "\n".join(" | ".join([label, *values]) for label, values in STORED[name]["rows"].items())
        for line in table.splitlines()[2:]:
            label, *values = (cell.strip() for cell in line.strip("|").split("|"))
            assert holds(stored, label, values) and not holds(stored, label, [*values[:-1], "12.3"]), line


def test_every_score_in_the_readme_is_on_a_page_of_results():
    def scores(text):
        prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        return set(re.findall(r"(?<![\d.])\d\d\.\d\d?(?!\d)", prose))

    in_readme = scores((ROOT / "README.md").read_text("utf-8"))
    assert len(in_readme) > 20 and in_readme <= scores(RESULTS)
