"""A study's lines as tables for people, and as CSV, Markdown and LaTeX."""

import html
import json
import re
from typing import Any

import pandas as pd

from hyplib.evaluation.names import benchmark_name, metric_name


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


def setting(name: str, value: Any) -> str:
    return f"{name}={value if isinstance(value, str) else json.dumps(value)}"


def _trained_with(lines: pd.DataFrame) -> str:
    """The settings that are not the defaults: first those that all trained rows share, and then each row's own."""
    rows = {line.model: line.settings.splitlines() for line in lines.itertuples() if getattr(line, "settings", "")}
    shared = [name for name in next(iter(rows.values()), []) if all(name in others for others in rows.values())]
    shared = shared if len(rows) > 1 else []
    said = [f"“{'”, “'.join(rows)}”: {', '.join(shared)}"] if shared else []
    for row, names in rows.items():
        if own := [name for name in names if name not in shared]:
            said.append(f"“{row}”: {', '.join(own)}")
    return f" Settings of {'; of '.join(said)}." if said else ""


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
    said = f"{'; '.join(notes)}. Seeds: {lines.seeds.max()}."
    if "kept" in lines and lines.kept.any():
        said += " Some of this was made by other code, and accepted with --keep."
    if "out_of_date" in lines:
        said = f"OUT OF DATE: this was made with other {lines.out_of_date.iloc[0]} than the run has now. {said}"
    return said + _trained_with(lines)


def to_markdown(table: pd.DataFrame) -> str:
    table = table.reset_index()
    header, *rows = ("| " + " | ".join(map(_markdown, row)) + " |" for row in [table.columns, *table.to_numpy()])
    return "\n".join([header, "|---" * len(table.columns) + "|", *rows]) + "\n"


def _markdown(text: Any) -> str:
    text = html.escape(" ".join(str(text).split()), quote=False)
    return re.sub(r"([\\|*`$]|(?<!\w)_|\](?=\())", r"\\\1", text)


def to_latex(table: pd.DataFrame) -> str:
    """A row's name stands in braces, or a bracket at its start would be read as an option of the line before."""
    style = table.rename_axis(index=None).style.format(escape="latex").format_index("{{{}}}", escape="latex")
    return style.format_index(escape="latex", axis=1).to_latex(hrules=True, column_format="l" + "r" * table.shape[1])


def to_csv(lines: pd.DataFrame) -> str:
    """For a spreadsheet. Text that would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    text = lines.map(inert).rename(columns=inert).to_csv(index=False, lineterminator="\n")
    return "\ufeff" + text  # without the byte-order mark, Excel garbles accents


def exported(lines: pd.DataFrame) -> dict[str, str]:
    """By suffix: CSV with every metric, and Markdown and LaTeX with the shown ones."""
    parts = [table for table in (scores(lines), differences(lines)) if len(table)]
    note = " ".join(protocol(lines).split())
    warning = ["\\textbf{Out of date.}\n"] if "out_of_date" in lines else []
    return {
        "csv": to_csv(lines.drop(columns="shown")),
        "md": "\n".join([*map(to_markdown, parts), _markdown(note), ""]),
        "tex": "\n".join([f"% {note}", *warning, *map(to_latex, parts)]),
    }
