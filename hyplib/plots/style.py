"""The style that all figures share, and the escaping of every text that enters one."""

import html
import textwrap
from collections.abc import Mapping

import numpy as np
import plotly.graph_objects as go

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F7F7F", "#000000"]


def plain(text: str, width: int = 70) -> str:
    """Wrap `text` and escape it, so that Plotly shows it literally and not as HTML, a template or TeX."""
    lines = [html.escape(line, quote=False) for line in textwrap.wrap(text, width)]
    return "<br>".join(lines).replace("%{", "&#37;{").replace("$", "&#36;")


def styled(figure: go.Figure, title: str, height: int = 420) -> go.Figure:
    """Give `figure` its title and hyplib's style, in place."""
    axis = {"gridcolor": "#E8E8E8", "zerolinecolor": "#BBBBBB", "automargin": True, "title": {"standoff": 8}}
    # A small custom template: Plotly's built-in ones add 7 kB to each stored figure.
    layout = {
        "colorway": COLOURS,
        "font": {"size": 13},
        "plot_bgcolor": "white",
        "xaxis": axis,
        "yaxis": axis,
        "modebar": {"remove": ["sendChartToCloud"]},
        # Above the plot, a legend takes none of a phone's width.
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
    }
    text = plain(title, 95)
    heading = {"x": 0.02, "y": 1, "yref": "container", "yanchor": "top", "pad": {"t": 12}, "font": {"size": 16}}
    heading["text"] = text
    margin = {"l": 20, "r": 20, "t": 68 + 22 * text.count("<br>"), "b": 30}
    return figure.update_layout(template={"layout": layout}, title=heading, height=height, margin=margin)


def with_slider(figures: Mapping[str, go.Figure], name: str, start: int = 0) -> go.Figure:
    """Combine figures that differ only in their data into one with a slider, which starts at the figure `start`.

    The result holds the data of every step, so the slider needs no running kernel.
    """
    steps = []
    for label, figure in figures.items():
        traces = [trace.to_plotly_json() for trace in figure.data]
        data = {}
        for key in ("x", "y", "z", "text", "name"):
            if any(key in trace for trace in traces):
                data[key] = [np.asarray(trace.get(key)).tolist() for trace in traces]
        steps.append({"label": plain(label), "method": "restyle", "args": [data]})
    slider = {"active": start, "steps": steps, "currentvalue": {"prefix": f"{plain(name)} = "}, "pad": {"t": 55}}
    combined = go.Figure(list(figures.values())[start])
    return combined.update_layout(sliders=[slider], height=combined.layout.height + 110)
