"""Figures of scores, training logs and embeddings."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import ArrayLike
from plotly.subplots import make_subplots

from hyplib.plots.style import COLOURS, plain, styled

_LEGEND_BELOW = {"orientation": "h", "y": -0.22, "yanchor": "top"}


def score_bars(lines: pd.DataFrame, title: str) -> go.Figure:
    """A study's shown scores, a colour for each model, with their 95% intervals."""
    figure = go.Figure()
    for model, own in lines[lines.shown].groupby("model", sort=False):
        names = [
            f"{plain(benchmark)}<br>{plain(metric)}"
            for benchmark, metric in zip(own.benchmark, own.metric, strict=True)
        ]
        errors = {
            "array": own.high - own.value,
            "arrayminus": own.value - own.low,
            "thickness": 1,
            "width": 2,
            "color": "#333",
        }
        figure.add_bar(x=names, y=own.value.round(1), name=plain(str(model)), error_y=errors)
    return styled(figure, title).update_layout(yaxis_title="score (%)", legend=_LEGEND_BELOW, showlegend=True)


def difference_forest(lines: pd.DataFrame, title: str, most: int = 4) -> go.Figure:
    """Each row's paired difference from its baseline, for the first `most` shown metrics."""
    lines = lines[lines.shown & lines.verdict.notna()]
    panels = list(lines.groupby(["benchmark", "metric"], sort=False))[:most]
    figure = make_subplots(
        1, len(panels), shared_yaxes=True, subplot_titles=[plain(" ".join(key)) for key, _ in panels]
    )
    rows = [plain(row, 45) for row in (lines.model + " vs " + lines.against).unique()]
    colours, seen = {"higher": COLOURS[0], "lower": COLOURS[1], "no clear difference": COLOURS[6]}, set()
    for column, (_, panel) in enumerate(panels, 1):
        for verdict, own in panel.groupby("verdict"):
            errors = {
                "array": own.difference_high - own.difference,
                "arrayminus": own.difference - own.difference_low,
                "width": 3,
            }
            figure.add_scatter(
                x=own.difference.round(2),
                y=[plain(row, 45) for row in own.model + " vs " + own.against],
                mode="markers",
                error_x=errors,
                name=verdict,
                marker_color=colours[verdict],
                legendgroup=verdict,
                showlegend=verdict not in seen,
                row=1,
                col=column,
            )
            seen.add(verdict)
    figure.update_yaxes(categoryorder="array", categoryarray=rows[::-1]).update_xaxes(
        title="points", rangemode="tozero"
    )
    figure.update_annotations(font_size=13)
    legend = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"}
    return styled(figure, title, 220 + 34 * len(rows)).update_layout(legend=legend, showlegend=True)


def training_curves(log: Sequence[Mapping[str, float]], title: str) -> go.Figure:
    """A small panel for each logged quantity."""
    frame = pd.DataFrame(log).set_index("step").drop(columns=["lr", "gradient_norm"])
    rows = math.ceil(len(frame.columns) / 4)
    figure = make_subplots(
        rows,
        4,
        subplot_titles=[plain(name.replace("_", " ")) for name in frame],
        horizontal_spacing=0.08,
        vertical_spacing=0.4 / rows,
    )
    for index, name in enumerate(frame):
        values = frame[name].dropna().round(4)
        figure.add_scatter(
            x=values.index,
            y=values,
            name=plain(name),
            line_color=COLOURS[0],
            marker_size=3,
            row=index // 4 + 1,
            col=index % 4 + 1,
        )
    figure.update_annotations(font_size=13).update_xaxes(title="step", row=rows).update_yaxes(nticks=4)
    return styled(figure, title, 130 + 150 * rows).update_layout(showlegend=False)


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
            text=["P", "P′", "N", ""],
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
    names = [plain(token) for token in tokens]
    figure = go.Figure(go.Bar(x=list(range(len(names))), y=np.asarray(weights), hovertext=names, hoverinfo="text+y"))
    figure.update_xaxes(tickvals=list(range(len(names))), ticktext=names, tickangle=-90, tickfont_size=9)
    return styled(figure, title, 380).update_layout(yaxis_title="weight")


def histograms(samples: Mapping[str, ArrayLike], axis: str, title: str) -> go.Figure:
    arrays = {name: np.asarray(values, dtype=float) for name, values in samples.items()}
    edges = np.histogram_bin_edges(np.concatenate(list(arrays.values())).round(6), 50)
    figure = go.Figure()
    for name, values in arrays.items():
        figure.add_bar(
            x=(edges[1:] + edges[:-1]) / 2, y=np.histogram(values.round(6), edges)[0], name=plain(name), opacity=0.65
        )
    return styled(figure, title).update_layout(barmode="overlay", bargap=0, xaxis_title=axis, yaxis_title="count")
