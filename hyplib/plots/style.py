"""The house look, and the one way that users' text enters a figure."""

import html
import textwrap
from collections.abc import Mapping

import numpy as np
import plotly.graph_objects as go

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F7F7F", "#000000"]


def plain(text: str, width: int = 70) -> str:
    """`text`, wrapped, as Plotly must be given it to show it literally: no markup, templates or TeX."""
    lines = [html.escape(line, quote=False) for line in textwrap.wrap(text, width)]
    return "<br>".join(lines).replace("%{", "&#37;{").replace("$", "&#36;")


def styled(figure: go.Figure, title: str, height: int = 420) -> go.Figure:
    """Give `figure` its title and the house look."""
    # A small template of our own: Plotly's built-in ones add 7 kB to each stored figure.
    axis = {"gridcolor": "#E8E8E8", "zerolinecolor": "#BBBBBB", "automargin": True, "title": {"standoff": 8}}
    look = {"colorway": COLOURS, "font": {"size": 13}, "plot_bgcolor": "white", "xaxis": axis, "yaxis": axis}
    look["modebar"] = {"remove": ["sendChartToCloud"]}
    # Above the plot, a legend takes none of a phone's width.
    look["legend"] = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"}
    text = plain(title, 95)
    heading = {"x": 0.02, "y": 1, "yref": "container", "yanchor": "top", "pad": {"t": 12}, "font": {"size": 16}}
    margin = {"l": 20, "r": 20, "t": 68 + 22 * text.count("<br>"), "b": 30}
    return figure.update_layout(template={"layout": look}, title=heading | {"text": text}, height=height, margin=margin)


def with_slider(figures: Mapping[str, go.Figure], name: str, start: int = 0) -> go.Figure:
    """One of several like figures, with a slider through them all. It holds their data, so it needs no kernel."""
    steps = []
    for label, figure in figures.items():
        traces = [trace.to_plotly_json() for trace in figure.data]
        keys = [key for key in ("x", "y", "z", "text", "name") if any(key in trace for trace in traces)]
        data = {key: [np.asarray(trace.get(key)).tolist() for trace in traces] for key in keys}
        steps.append({"label": plain(label), "method": "restyle", "args": [data]})
    slider = {"active": start, "steps": steps, "currentvalue": {"prefix": f"{plain(name)} = "}, "pad": {"t": 55}}
    first = go.Figure(list(figures.values())[start])
    return first.update_layout(sliders=[slider], height=first.layout.height + 110)
