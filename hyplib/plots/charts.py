"""Figures of scores, training logs and embeddings."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import ArrayLike
from plotly.subplots import make_subplots

from hyplib.evaluation.names import score_name
from hyplib.plots.style import COLOURS, plain, styled

_LABEL = 24  # characters a line, so that a label leaves a phone room for the plot
_DASHES = ("solid", "dash", "dot", "dashdot")


def score_bars(lines: pd.DataFrame, title: str) -> go.Figure:
    """A study's shown scores, a colour for each model, with their 95% intervals."""
    figure, lines = go.Figure(), lines[lines.shown]
    for model, own in lines.groupby("model", sort=False):
        names = [plain(score_name(line.benchmark, line.metric), _LABEL - 4) for line in own.itertuples()]
        errors = {"array": own.high - own.value, "arrayminus": own.value - own.low}
        errors |= {"thickness": 1, "width": 2, "color": "#333"}
        figure.add_bar(y=names, x=own.value.round(1), name=plain(str(model)), error_x=errors, orientation="h")
    groups = len(lines.groupby(["benchmark", "metric"]))
    styled(figure, title, 150 + groups * max(64, 18 + 15 * len(figure.data)))
    return figure.update_layout(xaxis_title="score (%)", yaxis_autorange="reversed", showlegend=True)


def difference_forest(lines: pd.DataFrame, title: str, most: int = 4) -> go.Figure:
    """Each row's paired difference from its baseline, in a panel for each of the first `most` shown metrics."""
    lines = lines[lines.shown & lines.verdict.notna()]
    usual = lines.against.iloc[0]
    rows = lines.model + (" vs " + lines.against).where(lines.against != usual, "")
    lines = lines.assign(row=[plain(row, _LABEL + 4) for row in rows])
    panels, order = list(lines.groupby(["benchmark", "metric"], sort=False))[:most], lines.row.unique()
    height = 40 + len(order) * (8 + 13 * max(row.count("<br>") + 1 for row in order))
    figure = make_subplots(len(panels), 1, shared_xaxes=True, vertical_spacing=40 / (height * len(panels)))
    colours, seen = {"higher": COLOURS[0], "lower": COLOURS[1]}, set()
    for number, (key, panel) in enumerate(panels, 1):
        for verdict, own in panel.groupby("verdict"):
            errors = {"array": own.difference_high - own.difference, "arrayminus": own.difference - own.difference_low}
            trace = {"name": verdict, "legendgroup": verdict, "showlegend": verdict not in seen, "mode": "markers"}
            trace |= {"x": own.difference.round(2), "y": own.row, "marker_color": colours.get(verdict, COLOURS[6])}
            figure.add_scatter(**trace, error_x=errors | {"width": 3}, row=number, col=1)
            seen.add(verdict)
        corner = {"x": 1, "y": 1, "xref": "x domain", "yref": "y domain", "xanchor": "right", "yanchor": "bottom"}
        heading = plain(score_name(*key), 48)
        figure.add_annotation(corner, text=f"<b>{heading}</b>", showarrow=False, font_size=12, row=number, col=1)
    figure.update_yaxes(categoryorder="array", categoryarray=order[::-1], tickfont_size=11)
    figure.update_xaxes(rangemode="tozero").update_xaxes(title=plain(f"points from “{usual}”", 26), row=len(panels))
    legend = {"yref": "container", "xref": "container", "y": 0, "yanchor": "bottom"}
    styled(figure, title, 160 + height * len(panels))
    return figure.update_layout(legend=legend, showlegend=True)


def sweep_curve(lines: pd.DataFrame, sweep: Mapping[str, Sequence[Any]], title: str, most: int = 4) -> go.Figure | None:
    """The first `most` shown scores against a study's first swept number, if it has one.

    Each combination of the other swept settings has a curve of its own.
    """
    numeric = [key for key, values in sweep.items() if len(values) > 1 and None not in map(_number, values)]
    if not numeric:
        return None
    swept, lines = numeric[0], lines[lines.shown]
    curves: dict[str, dict[str, float]] = {}
    for values in product(*sweep.values()):
        parts = {key: f"{key}={value}" for key, value in zip(sweep, values, strict=True)}
        others = ", ".join(part for key, part in parts.items() if key != swept)
        curves.setdefault(others, {})[", ".join(parts.values())] = float(values[list(sweep).index(swept)])
    figure = go.Figure()
    for score, panel in list(lines.groupby(["benchmark", "metric"], sort=False))[:most]:
        for others, places in curves.items():
            own = panel.assign(x=panel.model.map(places)).dropna(subset="x").sort_values("x")
            errors = {"array": own.high - own.value, "arrayminus": own.value - own.low, "thickness": 1, "width": 3}
            name = plain(", ".join(filter(None, [score_name(*score), others])), 48)
            turn = len(figure.data) % len(_DASHES)  # equal curves must both show
            look = {"line_dash": _DASHES[turn], "marker": {"symbol": "circle-open", "size": 6 + 4 * turn}}
            figure.add_scatter(x=own.x, y=own.value.round(2), error_y=errors, name=name, mode="lines+markers", **look)
    ticks = sorted(map(float, sweep[swept]))
    axis = {"title": plain(swept), "type": "log" if 0 < 20 * ticks[0] <= ticks[-1] else "linear", "tickvals": ticks}
    legend = {"yref": "container", "y": 0, "yanchor": "bottom"}
    styled(figure, title, 400 + 20 * len(figure.data)).update_xaxes(tickformat="~g")
    return figure.update_layout(xaxis=axis, yaxis_title="score (%)", legend=legend, showlegend=True)


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError):  # YAML reads 1e-5 as a string
        return None if isinstance(value, bool) else float(value)
    return None


def training_curves(log: Sequence[Mapping[str, float]], title: str) -> go.Figure:
    """A small panel for each logged quantity."""
    frame = pd.DataFrame(log).set_index("step").drop(columns=["lr", "gradient_norm"])
    rows, names = math.ceil(len(frame.columns) / 2), [plain(name.replace("_", " ")) for name in frame]
    figure = make_subplots(rows, 2, subplot_titles=names, horizontal_spacing=0.18, vertical_spacing=0.42 / rows)
    for index, name in enumerate(frame):
        values = frame[name].dropna().round(4)
        trace = {"x": values.index, "y": values, "name": plain(name), "line_color": COLOURS[0], "marker_size": 3}
        figure.add_scatter(**trace, row=index // 2 + 1, col=index % 2 + 1)
    figure.update_annotations(font_size=13).update_xaxes(title="step", row=rows).update_yaxes(
        nticks=4, tickfont_size=11
    )
    return styled(figure, title, 90 + 120 * rows).update_layout(showlegend=False, margin_t=75)


def triangles(sides: Mapping[str, tuple[float, float, float]], title: str) -> go.Figure:
    """Triangles P, P', N from their side lengths (P to N, P to P', P' to N), with P at the origin."""
    figure = go.Figure()
    for name, (base, to_wrapped, closing) in sides.items():
        x = (base**2 + to_wrapped**2 - closing**2) / (2 * base)
        y = math.sqrt(max(0.0, to_wrapped**2 - x**2))
        figure.add_scatter(
            x=[0, x, base, 0],
            y=[0, y, 0, 0],
            mode="lines+markers+text",
            name=plain(name),
            fill="toself",
            opacity=0.7,
            line_dash=_DASHES[len(figure.data) % len(_DASHES)],
            text=[] if figure.data else ["P", "P′", "N", ""],  # a second set would lie on the first
            textposition=["bottom center", "top center", "bottom center", "top center"],
            cliponaxis=False,
        )
    return styled(figure, title).update_layout(yaxis_scaleanchor="x", xaxis_title="distance between unit features")


def projection(points: ArrayLike, groups: Sequence[str], hover: Sequence[str], title: str) -> go.Figure:
    """(n, 2) points, coloured by group. Hovering shows each one's text."""
    figure, places = go.Figure(), np.asarray(points, dtype=float).round(3)
    for group in dict.fromkeys(groups):
        chosen = [i for i, name in enumerate(groups) if name == group]
        figure.add_scatter(
            x=places[chosen, 0],
            y=places[chosen, 1],
            mode="markers",
            name=plain(group),
            marker={"size": 7, "opacity": 0.75},
            hovertext=[plain(hover[i]) for i in chosen],
            hoverinfo="text",
        )
    return styled(figure, title, 480).update_xaxes(showticklabels=False).update_yaxes(showticklabels=False)


def token_bars(tokens: Sequence[str], weights: ArrayLike, title: str) -> go.Figure:
    """A bar for each token, from the top down."""
    names, places = [plain(token) for token in tokens], list(range(len(tokens)))
    figure = go.Figure(go.Bar(y=places, x=np.asarray(weights), orientation="h", hovertext=names, hoverinfo="text+x"))
    figure.update_yaxes(tickvals=places, ticktext=names, autorange="reversed")
    return styled(figure, title, 130 + 18 * len(names)).update_layout(xaxis_title="weight")


def labelled_bars(values: Mapping[str, float], axis: str, span: tuple[float, float], title: str) -> go.Figure:
    figure = token_bars(list(values), list(values.values()), title)
    return figure.update_layout(xaxis={"title": axis, "range": span}, height=130 + 32 * len(values))


def histograms(samples: Mapping[str, ArrayLike], axis: str, title: str) -> go.Figure:
    arrays = {name: np.asarray(values, dtype=float) for name, values in samples.items()}
    edges = np.histogram_bin_edges(np.concatenate(list(arrays.values())).round(6), 50)
    figure = go.Figure()
    for name, values in arrays.items():
        figure.add_bar(x=(edges[1:] + edges[:-1]) / 2, y=np.histogram(values.round(6), edges)[0], name=plain(name))
    styled(figure, title).update_layout(barmode="stack", bargap=0, legend_traceorder="normal")
    return figure.update_layout(xaxis_title=axis, yaxis_title="count, stacked")
