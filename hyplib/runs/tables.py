"""A study's results as tables to read, and as CSV, Markdown and LaTeX.

`lines` is a study's DataFrame, with a line for each model, benchmark and metric. Its column `shown` marks the metrics
that tables show, and `against` names the baseline of a line's paired difference.
"""

import html
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import pandas as pd

from hyplib.evaluation.names import benchmark_name, direction, is_percentage, metric_name, score_name
from hyplib.files import without_home

EVERY_MODEL = "every trained model"
# The special characters that a backslash does not escape.
_LATEX_COMMANDS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def _pivot(lines: pd.DataFrame, rows: pd.Series, cells: list[str]) -> pd.DataFrame:
    """A table with a column for each benchmark and metric. Each line has its row's name in `rows`, and a cell."""
    columns = lines.benchmark + " " + lines.metric
    long = pd.DataFrame({"model": rows, "column": columns, "cell": cells}).drop_duplicates(["model", "column"])
    wide = long.pivot(index="model", columns="column", values="cell")
    wide = wide.reindex(index=rows.unique(), columns=columns.unique())  # the order of the lines, not of the alphabet
    return wide.fillna("").rename_axis(index="model", columns=None)


def _score_cell(line: Any) -> str:
    cell = f"{line.value:.1f} [{line.low:.1f}, {line.high:.1f}]"
    return f"{cell} ± {line.seed_sd:.1f}" if line.seeds > 1 else cell


def _published_cell(line: Any) -> str:
    cell = f"{line.published:.2f}"
    return cell if pd.isna(line.not_comparable) else f"{cell} (not comparable)"


def _with_published_figure(lines: pd.DataFrame) -> pd.DataFrame:
    """The shown lines that have a published figure."""
    lines = lines.reindex(columns=lines.columns.union(["published", "not_comparable"], sort=False))  # may be absent
    return lines[lines.shown & lines.published.notna()]


def scores(lines: pd.DataFrame) -> pd.DataFrame:
    """A table of score [95% interval] ± standard deviation over seeds. Published figures get rows of their own."""
    lines = lines[lines.shown]
    table = _pivot(lines, lines.model, [_score_cell(line) for line in lines.itertuples()])
    published = _with_published_figure(lines)
    if len(published):
        cells = [_published_cell(line) for line in published.itertuples()]
        table = pd.concat([table, _pivot(published, "published: " + published.published_model, cells)]).fillna("")
    return table


def beside_published(lines: pd.DataFrame) -> pd.DataFrame:
    """A table of the scores that have a published figure. Each model has three columns: ours, published, difference."""
    columns: dict[tuple[str, str], dict[str, str]] = {}
    for line in _with_published_figure(lines).itertuples():
        if pd.isna(line.not_comparable):
            difference = f"{line.value - line.published:+.2f}"
        else:
            difference = f"not comparable: {line.not_comparable}"
        cells = {"ours": f"{line.value:.2f}", "published": f"{line.published:.2f}", "difference": difference}
        for heading, cell in cells.items():
            column = columns.setdefault((line.model, heading), {})
            column[score_name(line.benchmark, line.metric)] = cell
    return pd.DataFrame(columns).fillna("")


def difference_text(line: Any, unit: str = "") -> str:
    """A line's paired difference and its interval, as in "+2.2 [+0.1, +4.2]"."""
    return f"{line.difference:+.1f}{unit} [{line.difference_low:+.1f}, {line.difference_high:+.1f}]"


def differences(lines: pd.DataFrame) -> pd.DataFrame:
    """A table of paired differences [95% interval], each with its verdict."""
    lines = lines[lines.shown & lines.verdict.notna()]
    cells = [f"{difference_text(line)} {line.verdict}" for line in lines.itertuples()]
    return _pivot(lines, lines.model + " vs " + lines.against, cells) if cells else pd.DataFrame()


def readable_tables(lines: pd.DataFrame) -> list[pd.DataFrame]:
    """The tables of scores and, if there are any, of differences, with benchmarks and metrics spelt out above them."""
    return [_with_full_headings(table, lines) for table in (scores(lines), differences(lines)) if len(table)]


def _with_full_headings(table: pd.DataFrame, lines: pd.DataFrame) -> pd.DataFrame:
    """Replace a column's name such as "long t2i_r1" by two levels: "long captions" and "text-to-image R@1"."""
    headings = {}
    for benchmark, metric in zip(lines.benchmark, lines.metric, strict=True):
        headings[f"{benchmark} {metric}"] = (benchmark_name(benchmark), metric_name(metric))
    return table.rename_axis(index=None).set_axis(pd.MultiIndex.from_tuples(table.columns.map(headings)), axis=1)


def setting_text(name: str, value: Any) -> str:
    """A setting as the text name=value."""
    return without_home(f"{name}={value if isinstance(value, str) else json.dumps(value)}")


def settings_table(lines: pd.DataFrame) -> pd.DataFrame:
    """A table with each setting that is not hyplib's default, once, beside the models that have it.

    A line's `settings` are those of its own model. `run_settings` are those of the run, which every trained one has.
    """
    models_with = defaultdict(list)
    trained = []
    for line in lines.drop_duplicates("model").itertuples():
        if isinstance(getattr(line, "settings", None), str):  # a pretrained model has none
            trained.append(line.model)
            for setting in line.settings.splitlines():
                models_with[setting].append(line.model)
    shared = [setting for text in _distinct(lines, "run_settings") for setting in text.splitlines()]
    column = dict.fromkeys(shared, EVERY_MODEL)
    for setting, models in models_with.items():
        column[setting] = EVERY_MODEL if len(models) == len(trained) > 1 else "; ".join(models)
    return pd.DataFrame({"in": column}).rename_axis("setting")


def _distinct(lines: pd.DataFrame, column: str) -> list[Any]:
    """The distinct values of a column that may be absent, without NaN."""
    return list(lines[column].dropna().unique()) if column in lines else []


def _benchmark_note(benchmark: str, lines: pd.DataFrame) -> str:
    """The conditions of one benchmark's lines: the gallery's size, how long texts were read, and any warnings."""
    contexts = []
    for line in lines.drop_duplicates(["context_length", "truncated_percent", "overflow"]).itertuples():
        if line.overflow == "windows":
            contexts.append(f"context {line.context_length} in windows")
        else:
            contexts.append(f"context {line.context_length} with {line.truncated_percent:.0f}% of texts cut")
    note = f"{benchmark_name(benchmark)}: gallery of {lines.gallery.iloc[0]}, {' or '.join(contexts)}"
    if leaked := int(pd.to_numeric(lines.shared_with_training).fillna(0).max()):
        note += f", {leaked} images ALSO IN TRAINING"
    for reason in _distinct(lines, "not_comparable"):
        note += f", NOT AS PUBLISHED ({reason})"
    return note


def protocol(lines: pd.DataFrame) -> str:
    """The conditions under which a table was measured, as one line of text."""
    benchmarks = [_benchmark_note(str(name), group) for name, group in lines.groupby("benchmark", sort=False)]
    text = f"{'; '.join(benchmarks)}. Seeds: {lines.seeds.max()}."
    if True in _distinct(lines, "bf16"):
        text += " The towers were scored in bf16."
    for names in _distinct(lines, "left_out"):
        text += f" Not scored, since their files are not there: {names}."
    for model, model_lines in lines.groupby("model", sort=False):
        for reason in _distinct(model_lines, "shortfall"):
            text += f" “{model}” gets no verdict: {reason}."
        if any(_distinct(model_lines, "unlike_main")):
            text += f" The baseline “{model}” has other settings than the run's main model."
    if "kept" in lines and lines.kept.any():
        text += " Some of this was made by other code, and accepted with --keep."
    if "out_of_date" in lines:
        text = f"OUT OF DATE: this was made with other {lines.out_of_date.iloc[0]} than the run has now. {text}"
    return text


def _single_spaced(text: str) -> str:
    return " ".join(text.split())


def _escape_markdown(text: Any) -> str:
    text = html.escape(_single_spaced(str(text)), quote=False)
    # An underscore inside a word is harmless, and so is a bracket that starts no link.
    return re.sub(r"([\\|*`$]|(?<!\w)_|\](?=\())", r"\\\1", text)


def _markdown_row(cells: Iterable[Any]) -> str:
    return "| " + " | ".join(map(_escape_markdown, cells)) + " |\n"


def to_markdown(table: pd.DataFrame) -> str:
    table = table.reset_index()
    rule = "|---" * len(table.columns) + "|\n"
    return _markdown_row(table.columns) + rule + "".join(map(_markdown_row, table.to_numpy()))


def _escape_latex(text: str) -> str:
    def escape(match: re.Match[str]) -> str:
        return _LATEX_COMMANDS.get(match[0], f"\\{match[0]}")

    return re.sub(r"[\\~^<>|&%$#_{}]", escape, _single_spaced(text)).replace("′", "$'$")


def _is_best(line: Any, lines: pd.DataFrame) -> bool:
    """Whether a line has the best of several scores in its column, to one decimal. A control has no best."""
    sign = direction(line.metric)
    column = lines[(lines.benchmark == line.benchmark) & (lines.metric == line.metric)]
    if sign == 0 or len(column) < 2:
        return False
    return round(sign * line.value, 1) == round((sign * column.value).max(), 1)


def _latex_scores(lines: pd.DataFrame) -> pd.DataFrame:
    """A table of LaTeX cells: mean ± standard deviation over seeds, with each column's best in bold."""
    lines = lines[lines.shown]
    cells = []
    for line in lines.itertuples():
        value = f"\\mathbf{{{line.value:.1f}}}" if _is_best(line, lines) else f"{line.value:.1f}"
        cells.append(f"${value} \\pm {line.seed_sd:.1f}$" if line.seeds > 1 else f"${value}$")
    published_rows = scores(lines).iloc[lines.model.nunique() :]
    return pd.concat([_pivot(lines, lines.model, cells), published_rows])


def to_latex(table: pd.DataFrame, caption: str) -> str:
    """A LaTeX table, from cells that are LaTeX already. It needs booktabs and graphicx, and shrinks to fit the line."""
    # A row's name stands in braces, or a bracket at its start would be read as an option of the line before.
    style = table.style.format_index(lambda name: f"{{{_escape_latex(name)}}}").format_index(_escape_latex, axis=1)
    body = style.to_latex(hrules=True, column_format="l" + "c" * table.shape[1], multicol_align="c")
    fitted = f"\\resizebox{{\\ifdim\\width>\\linewidth\\linewidth\\else\\width\\fi}}{{!}}{{%\n{body.rstrip()}}}"
    return f"\\begin{{table}}\n\\centering\n\\caption{{{_escape_latex(caption)}}}\n{fitted}\n\\end{{table}}\n"


def to_csv(lines: pd.DataFrame) -> str:
    """CSV for a spreadsheet. Text that would run as a formula gets a leading apostrophe."""

    def escape_formula(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    text = lines.map(escape_formula).rename(columns=escape_formula).to_csv(index=False, lineterminator="\n")
    return "\ufeff" + text  # without the byte-order mark, Excel garbles accents


def export_files(lines: pd.DataFrame, question: str = "") -> dict[str, str]:
    """The contents of a study's files, by their names' endings. CSV has all metrics, and the rest the shown ones."""
    note = _single_spaced(protocol(lines))
    difference_table = differences(lines)
    published = beside_published(lines).rename_axis("score")
    published = published.set_axis([", ".join(levels) for levels in published.columns], axis=1)
    markdown_tables = [to_markdown(table) for table in (scores(lines), difference_table, published) if len(table)]
    files = {
        ".csv": to_csv(lines.drop(columns="shown")),
        ".md": "\n".join([*markdown_tables, _escape_markdown(note), ""]),
    }
    if len(settings := settings_table(lines)):
        files[".md"] += f"\n{to_markdown(settings)}"
    spread = " Each is the mean ± standard deviation over seeds." if lines.seeds.max() > 1 else ""
    exceptions = "" if lines[lines.shown].metric.map(is_percentage).all() else ", but for ranks and edges"
    caption = f"{question} Scores are percentages{exceptions}, and the best is bold.{spread} {note}"
    files[".tex"] = to_latex(_with_full_headings(_latex_scores(lines), lines), caption)
    if len(difference_table):
        caption = f"{question} Paired differences in points, with 95% intervals. {note}"
        files["_differences.tex"] = to_latex(_with_full_headings(difference_table, lines), caption)
    return files
