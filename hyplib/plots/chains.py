"""Figures of chains: one photo's walk to the root, and a two-dimensional hierarchy model in its own disk."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import plotly.graph_objects as go
import torch
from PIL import Image

from hyplib.data.images import open_image
from hyplib.geometry import to_poincare
from hyplib.geometry.scores import FLAT, cone_aperture
from hyplib.models.model import Model
from hyplib.plots.disk import cone_outline, disk_figure
from hyplib.plots.style import plain, styled


def _thumbnail(photo: str, size: int) -> Image.Image:
    (image := open_image(photo)).thumbnail((size, size))
    return image


def walk_figure(
    photo: str, chain: Sequence[str], places: Mapping[str, tuple[float, float]], stops: Mapping[float, str]
) -> go.Figure:
    """Each text at its place, which is a radius and a score. A slider goes through the text that each limit picks."""
    inner, outer = min(stops), max(stops)

    def view(limit: float) -> dict[str, Any]:
        (x, y), remark = places[stops[limit]], "" if stops[limit] in chain else "<br><b>off its chain</b>"
        label = {"x": x, "y": y, "text": plain(stops[limit], 18) + remark, "font": {"size": 15}, "bgcolor": "#fffc"}
        label |= {"ax": -80 if 2 * x > inner + outer else 80, "ay": 0}
        allowed = {"type": "rect", "x0": 0, "x1": limit, "y0": 0, "y1": 1, "yref": "paper", "layer": "below"}
        return {"annotations": [label], "shapes": [allowed | {"fillcolor": "#E3F0F8", "line": {"width": 0}}]}

    figure = styled(go.Figure(), "One photo's walk to the root", 520)
    for name, on_chain, size in (("other texts", False, 5), ("the photo's own chain", True, 12)):
        texts = [text for text in places if (text in chain) == on_chain]
        x, y = np.reshape([places[text] for text in texts], (-1, 2)).T
        hover = {"hovertext": list(map(plain, texts)), "hoverinfo": "text"}
        figure.add_scatter(x=x, y=y, mode="markers", marker_size=size, name=name, **hover)
    figure.add_layout_image(source=_thumbnail(photo, 128), x=0.01, y=0.99, sizex=0.2, sizey=0.25)
    steps = [{"label": f"{limit:.2f}", "method": "relayout", "args": [view(limit)]} for limit in sorted(stops)]
    slider = {"steps": steps, "active": len(steps) - 1, "currentvalue": {"prefix": "radius up to "}, "pad": {"t": 45}}
    margin = (outer - inner) / 8
    figure.update_xaxes(title="radius", range=[inner - margin, outer + margin])
    return figure.update_layout(view(outer), yaxis_title="score against the photo", sliders=[slider])


def _add_thumbnails(figure: go.Figure, places: Mapping[str, complex], names: Mapping[str, str]) -> None:
    """They stand evenly around the rim, in their points' order, so that none hides another."""
    photos = sorted(places, key=lambda photo: np.angle(places[photo]))
    turns = np.exp(2j * np.pi * np.arange(len(photos)) / len(photos))
    turns *= 1.17 * np.exp(1j * np.angle((np.array([places[photo] for photo in photos]) / turns).sum()))
    for photo, x, y in zip(photos, turns.real, turns.imag, strict=True):
        centred = {"x": x, "y": y, "xref": "x", "yref": "y", "xanchor": "center", "yanchor": "middle"}
        figure.add_layout_image(centred, source=_thumbnail(photo, 64), sizex=0.16, sizey=0.16)
        below = {"yshift": -22, "yanchor": "top", "showarrow": False, "font_size": 11}
        figure.add_annotation(centred, text=plain(names[photo], 16), **below)
        leader, point = {"color": "#999", "width": 1, "dash": "dot"}, places[photo]
        figure.add_shape(type="line", x0=point.real, y0=point.imag, x1=0.92 * x, y1=0.92 * y, line=leader)


def _add_labels(figure: go.Figure, places: Mapping[str, complex], levels: Mapping[str, int]) -> None:
    """Each stands above its point, or at the nearest height where it hides no other."""
    taken: list[tuple[complex, float]] = []
    for text, point in places.items():
        size = 24 - 5 * levels[text]
        reach = 0.001 * size * min(len(text), 20)  # half its width, in the disk's units
        spots = (point + 0.06j * lift for lift in (1, -1, 2, -2, 3, -3))
        for spot in spots:
            if all(abs((spot - x).real) > reach + other or abs((spot - x).imag) > 0.065 for x, other in taken):
                break
        taken.append((spot, reach))
        look = {"showarrow": False, "font_size": size, "bgcolor": "#fffa"}
        figure.add_annotation(x=spot.real, y=spot.imag, text=plain(text, 20), **look)


def chains_in_disk(model: Model, chains: Mapping[str, Sequence[str]]) -> go.Figure:
    """Photos and their chains, where a model of two dimensions puts them. A slider chooses whose cone is shaded."""
    levels = {text: level for chain in chains.values() for level, text in enumerate(chain, 1)}
    names = [*levels, *chains]
    points = torch.cat([model.encode_text(levels, "cut"), model.encode_image(chains)]).cpu()
    in_disk = to_poincare(points).numpy()
    places = dict(zip(names, in_disk @ [1, 1j], strict=True))

    edges = {(names.index(a), names.index(b)) for photo, chain in chains.items() for a, b in pairwise([*chain, photo])}
    groups = [f"level {level}" for level in levels.values()] + ["photo"] * len(chains)
    hover = [*levels, *(chain[-1] for chain in chains.values())]
    figure = disk_figure(in_disk, groups, hover, "A model trained in two dimensions", sorted(edges))
    general = sorted((text for text in levels if levels[text] <= 2), key=levels.__getitem__)
    _add_labels(figure, {text: places[text] for text in general}, levels)
    _add_thumbnails(figure, {x: places[x] for x in chains}, {x: chain[:3][-1] for x, chain in chains.items()})

    apertures = cone_aperture(points, model.lift.cone_constant.item(), model.curvature or FLAT).tolist()
    outlines = [cone_outline(in_disk[i], apertures[i]).round(3).T.tolist() for i in map(names.index, general)]
    look = {"name": "cone", "fill": "toself", "fillcolor": "rgba(230,159,0,0.15)", "line_width": 0, "zorder": -1}
    figure.add_scatter(x=outlines[0][0], y=outlines[0][1], **look)
    steps = [
        {"label": plain(text), "method": "restyle", "args": [{"x": [x], "y": [y]}, len(figure.data) - 1]}
        for text, (x, y) in zip(general, outlines, strict=True)
    ]
    figure.update_layout(sliders=[{"steps": steps, "currentvalue": {"prefix": "cone of "}}])
    figure.update_layout(meta={"least_width": 700})  # on a phone the report shrinks it, or the labels would collide
    return figure.update_layout(height=920, xaxis_range=[-1.34, 1.34], yaxis_range=[-1.34, 1.34])
