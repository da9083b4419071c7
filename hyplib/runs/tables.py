"""A study's lines as tables for people, and as CSV, Markdown and LaTeX."""

import html
import json
import re
from typing import Any

import pandas as pd

from hyplib.evaluation.names import benchmark_name, direction, metric_name, score_name

_LATEX = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
_LATEX = {mark: f"\\text{name}{{}}" for mark, name in _LATEX.items()}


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
    if len(cited := _cited(lines)):
        table = pd.concat([table, _pivot(cited, "published: " + cited.published_model, _figures(cited))]).fillna("")
    return table


def _cited(lines: pd.DataFrame) -> pd.DataFrame:
    lines = lines.reindex(columns=lines.columns.union(["published", "not_comparable"], sort=False))
    return lines[lines.shown & lines.published.notna()]


def _figures(cited: pd.DataFrame) -> list[str]:
    return [
        f"{x.published:.2f}" + ("" if pd.isna(x.not_comparable) else " (not comparable)") for x in cited.itertuples()
    ]


def beside_published(lines: pd.DataFrame) -> pd.DataFrame:
    """A row for each score that has a published figure, and for each model ours, that figure and the difference."""
    columns: dict[tuple[str, str], dict[str, str]] = {}
    for line in _cited(lines).itertuples():
        cells = {"ours": f"{line.value:.2f}", "published": f"{line.published:.2f}"}
        cells["difference"] = f"{line.value - line.published:+.2f}"
        if pd.notna(line.not_comparable):
            cells["difference"] = f"not comparable: {line.not_comparable}"
        for kind, cell in cells.items():
            columns.setdefault((line.model, kind), {})[score_name(line.benchmark, line.metric)] = cell
    return pd.DataFrame(columns).fillna("")


def difference_text(line: Any, unit: str = "") -> str:
    return f"{line.difference:+.1f}{unit} [{line.difference_low:+.1f}, {line.difference_high:+.1f}]"


def differences(lines: pd.DataFrame) -> pd.DataFrame:
    """Paired differences [95% interval], each with what the interval allows one to say."""
    lines = lines[lines.shown & lines.verdict.notna()]
    cells = [f"{difference_text(line)} {line.verdict}" for line in lines.itertuples()]
    return _pivot(lines, lines.model + " vs " + lines.against, cells) if cells else pd.DataFrame()


def in_words(lines: pd.DataFrame) -> list[pd.DataFrame]:
    """The scores and, if there are any, the differences, with benchmarks and metrics spelt out above them."""
    return [_spelt_out(table, lines) for table in filter(len, (scores(lines), differences(lines)))]


def _spelt_out(table: pd.DataFrame, lines: pd.DataFrame) -> pd.DataFrame:
    pairs = zip(lines.benchmark, lines.metric, strict=True)
    names = {f"{benchmark} {metric}": (benchmark_name(benchmark), metric_name(metric)) for benchmark, metric in pairs}
    return table.rename_axis(index=None).set_axis(pd.MultiIndex.from_tuples(table.columns.map(names)), axis=1)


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


def _given(lines: pd.DataFrame, column: str) -> list[str]:
    return list(lines[column].dropna().unique()) if column in lines else []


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
        if shared := int(pd.to_numeric(group.shared_with_training).fillna(0).max()):
            note += f", {shared} images ALSO IN TRAINING"
        note += "".join(f", NOT AS PUBLISHED ({why})" for why in _given(group, "not_comparable"))
        notes.append(note)
    said = f"{'; '.join(notes)}. Seeds: {lines.seeds.max()}."
    said += " The towers were scored in bf16." * (True in _given(lines, "bf16"))
    said += "".join(f" Not scored, since their files are not there: {names}." for names in _given(lines, "left_out"))
    for row, own in lines.groupby("model", sort=False):
        said += "".join(f" “{row}” gets no verdict: {why}." for why in _given(own, "shortfall"))
        for settings in _given(own, "unlike_main"):
            said += f" The baseline “{row}” has {settings}, so its scores are not those of the run's main model."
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


def _latex(text: str) -> str:
    escaped = re.sub(r"[\\~^<>|&%$#_{}]", lambda found: _LATEX.get(found[0], f"\\{found[0]}"), " ".join(text.split()))
    return escaped.replace("′", "$'$")


def _paper_scores(lines: pd.DataFrame) -> pd.DataFrame:
    """Mean ± standard deviation over seeds, with each column's best in bold."""
    lines, cells = lines[lines.shown], []
    for line in lines.itertuples():
        sign, rivals = (
            direction(line.metric),
            lines[(lines.benchmark == line.benchmark) & (lines.metric == line.metric)],
        )
        is_best = sign and len(rivals) > 1 and round(sign * line.value, 1) == round((sign * rivals.value).max(), 1)
        value = f"\\mathbf{{{line.value:.1f}}}" if is_best else f"{line.value:.1f}"
        cells.append(f"${value} \\pm {line.seed_sd:.1f}$" if line.seeds > 1 else f"${value}$")
    return pd.concat([_pivot(lines, lines.model, cells), scores(lines).iloc[lines.model.nunique() :]])


def to_latex(table: pd.DataFrame, caption: str) -> str:
    """A float of cells that are LaTeX already. It needs booktabs and graphicx, and shrinks to fit the line."""
    # A row's name stands in braces, or a bracket at its start would be read as an option of the line before.
    style = table.style.format_index(lambda name: f"{{{_latex(name)}}}").format_index(_latex, axis=1)
    body = style.to_latex(hrules=True, column_format="l" + "c" * table.shape[1], multicol_align="c")
    fitted = f"\\resizebox{{\\ifdim\\width>\\linewidth\\linewidth\\else\\width\\fi}}{{!}}{{%\n{body.rstrip()}}}"
    return f"\\begin{{table}}\n\\centering\n\\caption{{{_latex(caption)}}}\n{fitted}\n\\end{{table}}\n"


def to_csv(lines: pd.DataFrame) -> str:
    """For a spreadsheet. Text that would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    text = lines.map(inert).rename(columns=inert).to_csv(index=False, lineterminator="\n")
    return "\ufeff" + text  # without the byte-order mark, Excel garbles accents


def exported(lines: pd.DataFrame, question: str = "") -> dict[str, str]:
    """By the file name's ending: CSV with every metric, and Markdown and LaTeX with the shown ones."""
    note, changes = " ".join(protocol(lines).split()), differences(lines)
    published = beside_published(lines).rename_axis("score")
    parts = filter(len, (scores(lines), changes, published.set_axis(list(map(", ".join, published.columns)), axis=1)))
    files = {
        ".csv": to_csv(lines.drop(columns="shown")),
        ".md": "\n".join([*map(to_markdown, parts), _markdown(note), ""]),
    }
    # What a reader must not miss goes into the caption. The settings are too long for one.
    spread = " Each is the mean ± standard deviation over seeds." if lines.seeds.max() > 1 else ""
    conditions = note.removesuffix(" ".join(_trained_with(lines).split()))
    caption = f"{question} Scores are percentages, and the best is bold.{spread} {conditions}"
    files[".tex"] = f"% {note}\n{to_latex(_spelt_out(_paper_scores(lines), lines), caption)}"
    if len(changes):
        caption = f"{question} Paired differences in points, with 95% intervals. {conditions}"
        files["_differences.tex"] = f"% {note}\n{to_latex(_spelt_out(changes, lines), caption)}"
    return files
