"""Plotly figures and HTML pages of results."""

from hyplib.plots import charts, disk

__all__ = ["charts", "disk"]
