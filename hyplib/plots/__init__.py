"""Results in, Plotly figures out."""

from hyplib.plots import charts, disk

__all__ = ["charts", "disk"]
