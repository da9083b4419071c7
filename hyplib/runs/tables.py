"""A study's lines as tables for people, and as CSV, Markdown and LaTeX."""

import html
import re
from pathlib import Path
from typing import Any

import pandas as pd

from hyplib.data.rows import write_csv
from hyplib.evaluation.names import benchmark_name, metric_name
from hyplib.files import write_text

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",
    "]": "{]}",
}


def _pivot(lines: pd.DataFrame, rows: pd.Series, cells: list[str]) -> pd.DataFrame:
    columns = lines.benchmark + " " + lines.metric
    frame = pd.DataFrame({"model": rows, "column": columns, "cell": cells}).drop_duplicates(["model", "column"])
    wide = frame.pivot(index="model", columns="column", values="cell")
    return (
        wide.reindex(index=rows.unique(), columns=columns.unique()).fillna("").rename_axis(index="model", columns=None)
    )


def scores(lines: pd.DataFrame) -> pd.DataFrame:
    """Score [95% interval] ± spread over seeds. Published figures stand in rows of their own, marked as such."""
    lines = lines[lines.shown]
    cells = [
        f"{line['value']:.1f} [{line['low']:.1f}, {line['high']:.1f}]"
        + (f" ± {line['seed_sd']:.1f}" if line["seeds"] > 1 else "")
        for line in lines.to_dict("records")
    ]
    table = _pivot(lines, lines.model, cells)
    if "published" in lines and len(cited := lines[lines.published.notna()]):
        published = _pivot(cited, "published: " + cited.published_model, [f"{value:.2f}" for value in cited.published])
        table = pd.concat([table, published]).fillna("")
    return table


def difference_text(line: Any, unit: str = "") -> str:
    return f"{line.difference:+.1f}{unit} [{line.difference_low:+.1f}, {line.difference_high:+.1f}]"


def differences(lines: pd.DataFrame) -> pd.DataFrame:
    """Paired differences [95% interval], each with what the interval allows one to say."""
    lines = lines[lines.shown & lines.verdict.notna()]
    cells = [f"{difference_text(line)} {line.verdict}" for line in lines.itertuples()]
    return _pivot(lines, lines.model + " vs " + lines.against, cells) if cells else pd.DataFrame()


def in_words(lines: pd.DataFrame) -> list[pd.DataFrame]:
    """The scores and, if there are any, the differences, with benchmarks and metrics spelt out above them."""
    pairs = zip(lines.benchmark, lines.metric, strict=True)
    names = {f"{benchmark} {metric}": (benchmark_name(benchmark), metric_name(metric)) for benchmark, metric in pairs}
    return [
        table.rename_axis(index=None).set_axis(pd.MultiIndex.from_tuples(table.columns.map(names)), axis=1)
        for table in filter(len, (scores(lines), differences(lines)))
    ]


def protocol(lines: pd.DataFrame) -> str:
    """The conditions behind a table, in a line."""
    notes = []
    for name, group in lines.groupby("benchmark", sort=False):
        contexts = group[["context_length", "truncated_percent", "overflow"]].drop_duplicates().itertuples(index=False)
        read = [
            f"context {n}" + (" in windows" if how == "windows" else f" with {cut:.0f}% of texts cut")
            for n, cut, how in contexts
        ]
        note = f"{benchmark_name(str(name))}: gallery of {group.gallery.iloc[0]}, {' or '.join(read)}"
        note += "".join(f", clauses calibrated on {bank}" for bank in group.calibration.dropna().unique())
        if shared := int(pd.to_numeric(group.shared_with_training).fillna(0).max()):
            note += f", {shared} images ALSO IN TRAINING"
        notes.append(note)
    return "; ".join(notes) + f". Seeds: {lines.seeds.max()}."


def _grid(table: pd.DataFrame) -> list[list[str]]:
    table = table.reset_index()
    return [[" ".join(str(cell).split()) for cell in row] for row in [table.columns, *table.to_numpy()]]


def to_markdown(table: pd.DataFrame) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\|*`$]|(?<!\w)_|\](?=\())", r"\\\1", html.escape(text, quote=False))

    header, *rows = ("| " + " | ".join(map(escaped, row)) + " |" for row in _grid(table))
    return "\n".join([header, "|---" * (len(table.columns) + 1) + "|", *rows]) + "\n"


def to_latex(table: pd.DataFrame) -> str:
    def escaped(text: str) -> str:
        return "".join(_LATEX.get(char, "\\" + char if char in "&%$#_{}" else char) for char in text)

    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in _grid(table))
    opening = r"\begin{tabular}{l" + "r" * len(table.columns) + "}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]) + "\n"


def export(lines: pd.DataFrame, folder: Path, name: str) -> None:
    """NAME.csv with every metric, and NAME.md and NAME.tex with the shown ones."""
    write_csv(lines.drop(columns="shown"), folder / f"{name}.csv")
    parts = [table for table in (scores(lines), differences(lines)) if len(table)]
    note = " ".join(protocol(lines).split())
    write_text(folder / f"{name}.md", "\n".join([*map(to_markdown, parts), html.escape(note), ""]))
    write_text(folder / f"{name}.tex", "\n".join([f"% {note}", *map(to_latex, parts)]))
