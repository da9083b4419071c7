"""Figures in the unit Poincare disk. Points are (n, 2) disk coordinates; a row of NaN breaks a curve."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np
import plotly.graph_objects as go
import torch
from numpy.typing import ArrayLike
from plotly.subplots import make_subplots

from hyplib.errors import HyplibError
from hyplib.geometry import from_poincare, geodesic, to_poincare
from hyplib.plots.style import COLOURS, plain, styled

GREY = "#b4bac2"
RIM = {"type": "circle", "x0": -1, "y0": -1, "x1": 1, "y1": 1, "layer": "below", "fillcolor": "#f6f8fa"}
RIM |= {"line": {"color": GREY}}
SYMBOLS = ("circle", "diamond", "square", "triangle-up")


def _xy(points: ArrayLike, digits: int = 4) -> dict[str, list[float]]:
    # Rounding keeps a figure small when a slider stores many copies of the points.
    x, y = np.asarray(points, dtype=float).reshape(-1, 2).round(digits).T
    return {"x": x.tolist(), "y": y.tolist()}


def _disk(traces: list[go.Scatter], title: str) -> go.Figure:
    """A figure of `traces` over the unit disk."""
    figure = styled(go.Figure(traces), title, height=560)
    figure.add_shape(RIM)
    axis = {"range": [-1.05, 1.05], "visible": False, "constrain": "domain"}
    return figure.update_layout(xaxis=axis, yaxis={**axis, "scaleanchor": "x"}, hovermode="closest")


def geodesic_paths(points: ArrayLike, edges: Sequence[tuple[int, int]], samples: int = 24) -> np.ndarray:
    """The geodesics for `edges`, which are pairs of indices into `points`, as one curve with NaN between them."""
    disk = torch.tensor(np.asarray(points, dtype=float))
    # Far points round onto the rim, which is infinitely far away.
    inside = disk / (disk.norm(dim=-1, keepdim=True) / (1 - 1e-6)).clamp_min(1)
    pairs = torch.tensor(np.asarray(edges, dtype=np.int64).reshape(-1, 2))
    start, end = from_poincare(inside)[pairs.T]
    paths = to_poincare(geodesic(start[:, None], end[:, None], torch.linspace(0, 1, samples))).numpy()
    return np.pad(paths, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan).reshape(-1, 2)


def cone_outline(apex: ArrayLike, half_aperture: float) -> np.ndarray:
    """The closed outline of the cone that opens outward from the disk point `apex`."""
    complex_apex = complex(*np.asarray(apex, dtype=float))
    radius = abs(complex_apex)
    # At the centre a cone is a plain sector. A Mobius translation along the real axis moves it to the apex's radius,
    # and keeps its angle and its edges geodesic. A rotation then takes it to the apex.
    ray = np.tanh(np.linspace(0, 5 + np.arctanh(radius), 50)) * np.exp(1j * half_aperture)
    edge = (ray + radius) / (1 + radius * ray)
    rim = np.exp(1j * np.angle(edge[-1]) * np.linspace(1, -1, 30))
    outline = np.concatenate([edge, rim, edge[::-1].conj()]) * np.exp(1j * np.angle(complex_apex))
    return np.stack([outline.real, outline.imag], axis=-1)


def disk_figure(
    points: ArrayLike,
    groups: Sequence[str],
    hover: Sequence[str],
    title: str,
    edges: Sequence[tuple[int, int]] = (),
    labels: Sequence[str] | None = None,
    flat: bool = False,
) -> go.Figure:
    """Points coloured by group, with geodesics for `edges`, which are straight if the space is `flat`."""
    points = np.asarray(points, dtype=float)
    labels = [""] * len(points) if labels is None else labels
    if points.shape[1:] != (2,) or not len(points) == len(groups) == len(hover) == len(labels):
        raise HyplibError(f"Give (n, 2) points and n groups, hover texts and labels; the points are {points.shape}.")
    radius = float(np.linalg.norm(points, axis=-1).max(initial=0))
    if not radius <= 1 + 1e-6:
        raise HyplibError("These points are not all in the unit disk. Map them there with horopca or to_poincare.")
    traces = []
    if len(edges):
        paths = _xy(geodesic_paths(points, edges, samples=2 if flat else 24), 6)
        line = {"color": GREY, "width": 1}
        traces.append(go.Scatter(**paths, mode="lines", line=line, hoverinfo="skip", showlegend=False))
    for number, group in enumerate(dict.fromkeys(groups)):
        members = [i for i, name in enumerate(groups) if name == group]
        symbol, colour = divmod(number, len(COLOURS))  # when the colours run out, the symbol changes
        trace = go.Scatter(
            **_xy(points[members], 6),
            name=plain(group),
            mode="markers+text",
            marker={"color": COLOURS[colour], "symbol": SYMBOLS[symbol % len(SYMBOLS)], "size": 8, "opacity": 0.85},
            text=[plain(labels[i]) for i in members],
            textposition="top center",
            hovertext=[plain(hover[i]) for i in members],
            hoverinfo="text",
        )
        traces.append(trace)
    return _disk(traces, title)


def magnified(figures: Mapping[str, go.Figure], title: str) -> go.Figure:
    """Each of `disk_figure`'s figures twice, under its name: the whole disk, and the square that holds its points.

    The figures must have the same groups. All squares have one size, so that lengths can be compared.
    """
    reach = 1.1 * max(np.nanmax(np.abs([trace.x, trace.y])) for figure in figures.values() for trace in figure.data)
    reach = max(reach, 1e-3)
    rows, columns = (2, len(figures)) if len(figures) > 1 else (1, 2)
    names = [plain(name, 34) for name in figures] + [f"the square, {1.05 / reach:.1f} times as large"] * len(figures)
    combined = make_subplots(rows, columns, subplot_titles=names, horizontal_spacing=0.02, vertical_spacing=0.07)
    square = {"type": "rect", "x0": -reach, "y0": -reach, "x1": reach, "y1": reach, "line_width": 1}
    for panel, figure in enumerate([*figures.values()] * 2):
        is_whole = panel < len(figures)
        place = {"row": panel // columns + 1, "col": panel % columns + 1}
        for trace in figure.data:
            shown = go.Scatter(trace, legendgroup=trace.name, showlegend=panel == len(figures) and bool(trace.name))
            combined.add_trace(shown.update(marker_size=3 if is_whole else 7), **place)
        if is_whole:
            combined.add_shape(RIM, **place)
        combined.add_shape(**square, line_color=COLOURS[6], **place)
        limit = 1.05 if is_whole else 1.01 * reach
        axis = {"range": [-limit, limit], "visible": False, "constrain": "domain"}
        combined.update_xaxes(axis, **place).update_yaxes(axis, scaleanchor=f"x{panel + 1 if panel else ''}", **place)
    styled(combined, title, 730 if rows == 2 else 540).update_annotations(font_size=13)
    legend = {"yref": "container", "y": 0, "yanchor": "bottom"}
    return combined.update_layout(legend=legend, margin_b=45, hovermode="closest", meta={"least_width": 700})


Layers = Mapping[str, ArrayLike]


def drawing(layers: Layers, title: str, dots: Sequence[str] = (), filled: Sequence[str] = ()) -> go.Figure:
    """Named layers in the disk. Each is a curve, unless `dots` or `filled` names it."""
    traces = [
        go.Scatter(
            **_xy(points),
            name=plain(name),
            mode="markers" if name in dots else "lines",
            fill="toself" if name in filled else "none",
            line={"color": colour, "width": 1.5},
            marker={"color": colour, "size": 9},
            hoverinfo="name",
        )
        for (name, points), colour in zip(layers.items(), cycle(COLOURS))
    ]
    return _disk(traces, title)


def slider_drawing(
    steps: Mapping[str, Layers], title: str, slider: str, start: int = 0, **kinds: Sequence[str]
) -> go.Figure:
    """A `drawing` for each labelled step of a slider. `kinds` are its `dots` and `filled`.

    The figure holds the data of every step, so the slider needs no running kernel.
    """
    initial = list(steps.values())[start]
    slider_steps = []
    for label, layers in steps.items():
        data = [_xy(layers[name]) for name in initial]
        change = {axis: [layer[axis] for layer in data] for axis in "xy"}
        slider_steps.append({"label": plain(label), "method": "restyle", "args": [change]})
    control = {
        "active": start,
        "steps": slider_steps,
        "currentvalue": {"prefix": f"{plain(slider)} = "},
        "pad": {"t": 10},
    }
    return drawing(initial, title, **kinds).update_layout(sliders=[control], height=640)
