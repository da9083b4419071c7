"""Figures of chains: one photo's walk to the root, and a two-dimensional hierarchy model in the Poincare disk."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import plotly.graph_objects as go
import torch

from hyplib.geometry import to_poincare
from hyplib.geometry.scores import FLAT, cone_aperture
from hyplib.models.model import Model
from hyplib.plots.disk import cone_outline, disk_figure
from hyplib.plots.pages import thumbnail
from hyplib.plots.style import plain, styled


def walk_figure(
    photo: str, chain: Sequence[str], places: Mapping[str, tuple[float, float]], stops: Mapping[float, str]
) -> go.Figure:
    """A scatter plot of the texts' radii and their scores against a photo, with a slider through the photo's walk.

    `chain` is the photo's true texts, `places` maps a text to (radius, score), and `stops` maps each limit on the
    radius to the best text within it.
    """
    innermost = min(stops)
    outermost = max(stops)

    def layout_at(limit: float) -> dict[str, Any]:
        """An arrow to the text that is picked at this limit, and shading over the radii up to it."""
        text = stops[limit]
        x, y = places[text]
        remark = "" if text in chain else "<br><b>off its chain</b>"
        arrow = {
            "x": x,
            "y": y,
            "text": plain(text, 18) + remark,
            "font": {"size": 15},
            "bgcolor": "#fffc",
            "ax": -80 if 2 * x > innermost + outermost else 80,  # the label goes on the side that has room
            "ay": 0,
        }
        shading = {
            "type": "rect",
            "x0": 0,
            "x1": limit,
            "y0": 0,
            "y1": 1,
            "yref": "paper",
            "layer": "below",
            "fillcolor": "#E3F0F8",
            "line": {"width": 0},
        }
        return {"annotations": [arrow], "shapes": [shading]}

    figure = styled(go.Figure(), "One photo's walk to the root", 520)
    for name, on_chain, size in (("other texts", False, 5), ("the photo's own chain", True, 12)):
        texts = [text for text in places if (text in chain) == on_chain]
        x, y = np.reshape([places[text] for text in texts], (-1, 2)).T
        hover = [plain(text) for text in texts]
        figure.add_scatter(x=x, y=y, mode="markers", marker_size=size, name=name, hovertext=hover, hoverinfo="text")
    figure.add_layout_image(source=thumbnail(photo, 128), x=0.01, y=0.99, sizex=0.2, sizey=0.25)
    steps = [{"label": f"{limit:.2f}", "method": "relayout", "args": [layout_at(limit)]} for limit in sorted(stops)]
    slider = {"steps": steps, "active": len(steps) - 1, "currentvalue": {"prefix": "radius up to "}, "pad": {"t": 45}}
    margin = (outermost - innermost) / 8
    figure.update_xaxes(title="radius", range=[innermost - margin, outermost + margin])
    return figure.update_layout(layout_at(outermost), yaxis_title="score against the photo", sliders=[slider])


def _add_thumbnails(figure: go.Figure, points: Mapping[str, complex], captions: Mapping[str, str]) -> None:
    """Add a thumbnail of each photo outside the rim, with a dotted line to the photo's point.

    The thumbnails are spaced evenly, in the order of their points' angles, so that none hides another.
    """
    photos = sorted(points, key=lambda photo: np.angle(points[photo]))
    ring = np.exp(2j * np.pi * np.arange(len(photos)) / len(photos))
    best_rotation = np.angle((np.array([points[photo] for photo in photos]) / ring).sum())
    ring *= 1.17 * np.exp(1j * best_rotation)
    dotted = {"color": "#999", "width": 1, "dash": "dot"}
    for photo, x, y in zip(photos, ring.real, ring.imag, strict=True):
        centred = {"x": x, "y": y, "xref": "x", "yref": "y", "xanchor": "center", "yanchor": "middle"}
        figure.add_layout_image(centred, source=thumbnail(photo, 64), sizex=0.16, sizey=0.16)
        caption = plain(captions[photo], 16)
        figure.add_annotation(centred, text=caption, yshift=-22, yanchor="top", showarrow=False, font_size=11)
        point = points[photo]
        figure.add_shape(type="line", x0=point.real, y0=point.imag, x1=0.92 * x, y1=0.92 * y, line=dotted)


def _add_labels(figure: go.Figure, points: Mapping[str, complex], levels: Mapping[str, int]) -> None:
    """Write each text above its point, or else at the nearest height where it hides no other label."""
    placed: list[tuple[complex, float]] = []  # each label's centre and half its width, in the disk's units

    def overlaps(centre: complex, half_width: float) -> bool:
        return any(
            abs((centre - other).real) <= half_width + other_half_width and abs((centre - other).imag) <= 0.065
            for other, other_half_width in placed
        )

    for text, point in points.items():
        font_size = 24 - 5 * levels[text]
        half_width = 0.001 * font_size * min(len(text), 20)
        for lines_up in (1, -1, 2, -2, 3, -3):
            centre = point + 0.06j * lines_up
            if not overlaps(centre, half_width):
                break
        placed.append((centre, half_width))
        figure.add_annotation(
            x=centre.real, y=centre.imag, text=plain(text, 20), showarrow=False, font_size=font_size, bgcolor="#fffa"
        )


def _add_cone_menu(figure: go.Figure, outlines: Mapping[str, np.ndarray]) -> None:
    """Shade the first text's cone, and add a menu that chooses another's."""
    coordinates = {text: outline.round(3).T.tolist() for text, outline in outlines.items()}
    first_x, first_y = next(iter(coordinates.values()))
    figure.add_scatter(
        x=first_x, y=first_y, name="cone", fill="toself", fillcolor="rgba(230,159,0,0.15)", line_width=0, zorder=-1
    )
    cone_trace = len(figure.data) - 1
    buttons = [
        {"label": plain(f"cone of {text}"), "method": "restyle", "args": [{"x": [x], "y": [y]}, cone_trace]}
        for text, (x, y) in coordinates.items()
    ]
    figure.update_layout(updatemenus=[{"buttons": buttons, "x": 1, "xanchor": "right", "y": 1, "yanchor": "top"}])


def chains_in_disk(model: Model, chains: Mapping[str, Sequence[str]]) -> go.Figure:
    """Photos and their chains of texts, as a two-dimensional model embeds them. A menu chooses a cone to shade."""
    levels = {text: level for chain in chains.values() for level, text in enumerate(chain, 1)}
    names = [*levels, *chains]  # the texts, and then the photos
    embeddings = torch.cat([model.encode_text(levels, "cut"), model.encode_image(chains)]).cpu()
    disk_points = to_poincare(embeddings).numpy()
    complex_points = dict(zip(names, disk_points @ [1, 1j], strict=True))

    edges: set[tuple[int, int]] = set()
    for photo, chain in chains.items():
        edges.update(pairwise(names.index(name) for name in [*chain, photo]))
    groups = [f"level {level}" for level in levels.values()] + ["photo"] * len(chains)
    hover = [*levels, *(chain[-1] for chain in chains.values())]
    figure = disk_figure(disk_points, groups, hover, "A model trained in two dimensions", sorted(edges))

    general_texts = sorted((text for text in levels if levels[text] <= 2), key=lambda text: levels[text])
    _add_labels(figure, {text: complex_points[text] for text in general_texts}, levels)
    captions = {photo: chain[:3][-1] for photo, chain in chains.items()}  # the third level, or a shorter chain's last
    _add_thumbnails(figure, {photo: complex_points[photo] for photo in chains}, captions)

    apertures = cone_aperture(embeddings, model.lift.cone_constant.item(), model.curvature or FLAT).tolist()
    outlines = {}
    for text in general_texts:
        index = names.index(text)
        outlines[text] = cone_outline(disk_points[index], apertures[index])
    _add_cone_menu(figure, outlines)

    # On a narrower screen the report scales the whole figure down, or the labels would collide.
    figure.update_layout(meta={"least_width": 700})
    return figure.update_layout(height=840, xaxis_range=[-1.34, 1.34], yaxis_range=[-1.34, 1.34])
