"""Figures of scores, training logs and embeddings.

`lines` is a study's table, with a line for each model, benchmark and metric. Its column `shown` marks the main metrics.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import ArrayLike
from plotly.subplots import make_subplots

from hyplib.evaluation.names import score_name
from hyplib.plots.style import COLOURS, plain, styled

_LABEL_WIDTH = 24  # characters in a line of a label, which leaves room for the plot on a phone
_DASHES = ("solid", "dash", "dot", "dashdot")


def _error_bars(values: pd.Series, low: pd.Series, high: pd.Series, **style: Any) -> dict[str, Any]:
    return {"array": high - values, "arrayminus": values - low, **style}


def score_bars(lines: pd.DataFrame, title: str) -> go.Figure:
    """A bar chart of a study's shown scores, with their 95% intervals and a colour for each model."""
    lines = lines[lines.shown]
    figure = go.Figure()
    for model, scores in lines.groupby("model", sort=False):
        names = [plain(score_name(line.benchmark, line.metric), _LABEL_WIDTH - 4) for line in scores.itertuples()]
        errors = _error_bars(scores.value, scores.low, scores.high, thickness=1, width=2, color="#333")
        figure.add_bar(y=names, x=scores.value.round(1), name=plain(str(model)), error_x=errors, orientation="h")
    groups = len(lines.groupby(["benchmark", "metric"]))
    styled(figure, title, 150 + groups * max(64, 18 + 15 * len(figure.data)))
    return figure.update_layout(xaxis_title="score (%)", yaxis_autorange="reversed", showlegend=True)


def difference_forest(lines: pd.DataFrame, title: str, most: int = 4) -> go.Figure:
    """A forest plot of each model's paired difference from its baseline. The first `most` shown metrics get a panel."""
    lines = lines[lines.shown & lines.verdict.notna()]
    baseline = lines.against.iloc[0]  # the axis names this one, and a label names any other
    labels = lines.model + (" vs " + lines.against).where(lines.against != baseline, "")
    lines = lines.assign(label=[plain(label, _LABEL_WIDTH + 4) for label in labels])
    label_order = lines.label.unique()
    lines_of_text = max(label.count("<br>") + 1 for label in label_order)
    panel_height = 40 + len(label_order) * (8 + 13 * lines_of_text)
    panels = list(lines.groupby(["benchmark", "metric"], sort=False))[:most]
    figure = make_subplots(len(panels), 1, shared_xaxes=True, vertical_spacing=40 / (panel_height * len(panels)))

    colours = {"higher": COLOURS[0], "lower": COLOURS[1]}
    in_legend = set()
    for row, (score, panel) in enumerate(panels, 1):
        for verdict, points in panel.groupby("verdict"):
            figure.add_scatter(
                name=verdict,
                legendgroup=verdict,
                showlegend=verdict not in in_legend,
                mode="markers",
                x=points.difference.round(2),
                y=points.label,
                marker_color=colours.get(verdict, COLOURS[6]),
                error_x=_error_bars(points.difference, points.difference_low, points.difference_high, width=3),
                row=row,
                col=1,
            )
            in_legend.add(verdict)
        corner = {"x": 1, "y": 1, "xref": "x domain", "yref": "y domain", "xanchor": "right", "yanchor": "bottom"}
        heading = plain(score_name(*score), 48)
        figure.add_annotation(corner, text=f"<b>{heading}</b>", showarrow=False, font_size=12, row=row, col=1)

    figure.update_yaxes(categoryorder="array", categoryarray=label_order[::-1], tickfont_size=11)
    figure.update_xaxes(rangemode="tozero")
    figure.update_xaxes(title=plain(f"points from “{baseline}”", 26), row=len(panels))
    legend = {"yref": "container", "xref": "container", "y": 0, "yanchor": "bottom"}
    styled(figure, title, 160 + panel_height * len(panels))
    return figure.update_layout(legend=legend, showlegend=True)


def _is_number(value: Any) -> bool:
    try:
        float(value)  # strings count, because YAML reads 1e-5 as one
    except (TypeError, ValueError):
        return False
    return not isinstance(value, bool)


def _sweep_positions(sweep: Mapping[str, Sequence[Any]], swept: str) -> dict[str, dict[str, float]]:
    """Group a sweep's models into curves: {the other settings: {a model's name: its value of the `swept` setting}}."""
    curves: dict[str, dict[str, float]] = {}
    for values in product(*sweep.values()):
        settings = dict(zip(sweep, values, strict=True))
        model = ", ".join(f"{key}={value}" for key, value in settings.items())
        other_settings = ", ".join(f"{key}={value}" for key, value in settings.items() if key != swept)
        curves.setdefault(other_settings, {})[model] = float(settings[swept])
    return curves


def sweep_curve(lines: pd.DataFrame, sweep: Mapping[str, Sequence[Any]], title: str, most: int = 4) -> go.Figure | None:
    """A plot of the first `most` shown scores against a study's first numeric swept setting, or None if it has none.

    Each combination of the other swept settings has a curve of its own.
    """
    numeric = [key for key, values in sweep.items() if len(values) > 1 and all(map(_is_number, values))]
    if not numeric:
        return None
    swept = numeric[0]
    curves = _sweep_positions(sweep, swept)
    figure = go.Figure()
    for score, score_lines in list(lines[lines.shown].groupby(["benchmark", "metric"], sort=False))[:most]:
        for other_settings, x_of_model in curves.items():
            points = score_lines.assign(x=score_lines.model.map(x_of_model)).dropna(subset="x").sort_values("x")
            name = f"{score_name(*score)}, {other_settings}" if other_settings else score_name(*score)
            style = len(figure.data) % len(_DASHES)  # dashes and marker sizes differ, so that equal curves both show
            figure.add_scatter(
                x=points.x,
                y=points.value.round(2),
                error_y=_error_bars(points.value, points.low, points.high, thickness=1, width=3),
                name=plain(name, 48),
                mode="lines+markers",
                line_dash=_DASHES[style],
                marker={"symbol": "circle-open", "size": 6 + 4 * style},
            )
    ticks = sorted(map(float, sweep[swept]))
    axis = {"title": plain(swept), "type": "log" if 0 < 20 * ticks[0] <= ticks[-1] else "linear", "tickvals": ticks}
    legend = {"yref": "container", "y": 0, "yanchor": "bottom"}
    styled(figure, title, 400 + 20 * len(figure.data)).update_xaxes(tickformat="~g")
    return figure.update_layout(xaxis=axis, yaxis_title="score (%)", legend=legend, showlegend=True)


def training_curves(log: Sequence[Mapping[str, float]], title: str) -> go.Figure:
    """A small panel for each quantity in a training log, apart from the learning rate and the gradient norm."""
    frame = pd.DataFrame(log).set_index("step").drop(columns=["lr", "gradient_norm"])
    rows = math.ceil(len(frame.columns) / 2)
    titles = [plain(name.replace("_", " ")) for name in frame]
    figure = make_subplots(rows, 2, subplot_titles=titles, horizontal_spacing=0.18, vertical_spacing=0.42 / rows)
    for index, name in enumerate(frame):
        values = frame[name].dropna().round(4)
        trace = {"x": values.index, "y": values, "name": plain(name), "line_color": COLOURS[0], "marker_size": 3}
        figure.add_scatter(**trace, row=index // 2 + 1, col=index % 2 + 1)
    figure.update_annotations(font_size=13)
    figure.update_xaxes(title="step", row=rows)
    figure.update_yaxes(nticks=4, tickfont_size=11)
    return styled(figure, title, 90 + 120 * rows).update_layout(showlegend=False, margin_t=75)


def score_curves(table: pd.DataFrame, axis: str, title: str) -> go.Figure:
    """A panel for each column of scores, along the table's rows, which are evenly spaced values of `axis`."""
    figure = make_subplots(len(table.columns), 1, shared_xaxes=True, subplot_titles=list(map(plain, table.columns)))
    for row, name in enumerate(table, 1):
        line = {"name": plain(name), "line_color": COLOURS[0], "mode": "lines+markers"}
        figure.add_scatter(x=list(map(plain, table.index)), y=table[name].astype(float), **line, row=row, col=1)
    figure.update_annotations(font_size=13)
    figure.update_xaxes(type="category").update_xaxes(title=plain(axis), row=len(table.columns))
    figure.update_yaxes(nticks=5, ticksuffix="%")
    return styled(figure, title, 130 + 150 * len(table.columns)).update_layout(showlegend=False, margin_t=75)


def triangles(sides: Mapping[str, tuple[float, float, float]], title: str) -> go.Figure:
    """Triangles P, P', N from their side lengths (P to N, P to P', P' to N), with P at the origin."""
    figure = go.Figure()
    for name, (p_to_n, p_to_prime, prime_to_n) in sides.items():
        x = (p_to_n**2 + p_to_prime**2 - prime_to_n**2) / (2 * p_to_n)  # the law of cosines
        y = math.sqrt(max(0.0, p_to_prime**2 - x**2))
        figure.add_scatter(
            x=[0, x, p_to_n, 0],
            y=[0, y, 0, 0],
            mode="lines+markers+text",
            name=plain(name),
            fill="toself",
            opacity=0.7,
            line_dash=_DASHES[len(figure.data) % len(_DASHES)],
            text=[] if figure.data else ["P", "P′", "N", ""],  # more labels would cover the first ones
            textposition=["bottom center", "top center", "bottom center", "top center"],
            cliponaxis=False,
        )
    return styled(figure, title).update_layout(yaxis_scaleanchor="x", xaxis_title="distance between unit features")


def projection(points: ArrayLike, groups: Sequence[str], hover: Sequence[str], title: str) -> go.Figure:
    """A scatter plot of (n, 2) points, coloured by group. Hovering over a point shows its text."""
    coordinates = np.asarray(points, dtype=float).round(3)
    figure = go.Figure()
    for group in dict.fromkeys(groups):
        members = [i for i, name in enumerate(groups) if name == group]
        figure.add_scatter(
            x=coordinates[members, 0],
            y=coordinates[members, 1],
            mode="markers",
            name=plain(group),
            marker={"size": 7, "opacity": 0.75},
            hovertext=[plain(hover[i]) for i in members],
            hoverinfo="text",
        )
    return styled(figure, title, 480).update_xaxes(showticklabels=False).update_yaxes(showticklabels=False)


def token_bars(tokens: Sequence[str], weights: ArrayLike, title: str) -> go.Figure:
    """A bar for each token, from the top down."""
    names = [plain(token) for token in tokens]
    rows = list(range(len(tokens)))  # numbers and not names, since a token may occur twice
    figure = go.Figure(go.Bar(y=rows, x=np.asarray(weights), orientation="h", hovertext=names, hoverinfo="text+x"))
    figure.update_yaxes(tickvals=rows, ticktext=names, autorange="reversed")
    return styled(figure, title, 130 + 18 * len(names)).update_layout(xaxis_title="weight")


def labelled_bars(values: Mapping[str, float], axis: str, span: tuple[float, float], title: str) -> go.Figure:
    """A bar for each named value, along an axis with the title `axis` and the range `span`."""
    figure = token_bars(list(values), list(values.values()), title)
    return figure.update_layout(xaxis={"title": axis, "range": span}, height=130 + 32 * len(values))


def share_bars(shares: Mapping[str, Mapping[str, float]], title: str) -> go.Figure:
    """A stacked bar for each named set of loss terms, with their shares of the gradient."""
    table = 100 * pd.DataFrame(shares).fillna(0)
    names = [plain(name, _LABEL_WIDTH) for name in table]
    figure = go.Figure()
    for term, row in table.iterrows():
        figure.add_bar(y=names, x=row.round(2), name=plain(str(term)), orientation="h", texttemplate="%{x:.0f}")
    styled(figure, title, 170 + 50 * len(names)).update_traces(textposition="inside")
    figure.update_layout(barmode="stack", legend_traceorder="normal", uniformtext={"minsize": 11, "mode": "hide"})
    return figure.update_layout(xaxis_title="share of the gradient (%)", yaxis_autorange="reversed")


def histograms(samples: Mapping[str, ArrayLike], axis: str, title: str) -> go.Figure:
    """Stacked histograms of the named samples, over the same 50 bins."""
    arrays = {name: np.asarray(values, dtype=float) for name, values in samples.items()}
    edges = np.histogram_bin_edges(np.concatenate(list(arrays.values())).round(6), 50)
    figure = go.Figure()
    for name, values in arrays.items():
        figure.add_bar(x=(edges[1:] + edges[:-1]) / 2, y=np.histogram(values.round(6), edges)[0], name=plain(name))
    styled(figure, title).update_layout(barmode="stack", bargap=0, legend_traceorder="normal")
    return figure.update_layout(xaxis_title=axis, yaxis_title="count, stacked")
