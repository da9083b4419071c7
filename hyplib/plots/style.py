"""The house look, and the one way that users' text enters a figure."""

import html
import textwrap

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
    return figure.update_layout(
        template={"layout": look},
        title={"text": plain(title, 95), "x": 0.02, "font": {"size": 16}},
        height=height,
        margin={"l": 60, "r": 30, "t": 80, "b": 55},
    )
