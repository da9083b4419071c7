"""A self-contained HTML page that shows a tree in the Poincare disk, with classified photos placed on it."""

import html
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from hyplib.data.trees import Tree
from hyplib.evaluation.layout import lay_out, place
from hyplib.evaluation.taxonomy import answer, over_nodes
from hyplib.geometry import distance, geodesic, to_poincare
from hyplib.plots.pages import image_links, image_names, render, thumbnail

# The furthest that a photo lies from its answer, where an edge is 1.5 long. Further out it would join another pile.
MAX_LEAN = 0.25


def _positions(tree: Tree, points: Tensor, probabilities: Tensor, answers: Tensor) -> Tensor:
    """Each photo's point: its answer's, moved towards the midpoint of the leaves that the photo may be."""
    starts = points[answers]
    leaf_probabilities = over_nodes(tree, probabilities)[:, tree.leaves].clamp_min(1e-300)
    midpoints = place(points[tree.leaves], leaf_probabilities / leaf_probabilities.amax(1, keepdim=True))
    shares = (MAX_LEAN / distance(starts, midpoints)).clamp_max(1)
    return geodesic(starts, midpoints, shares).where(answers[:, None] > 0, starts)


class PhotoMap:
    """A map of photos. `page` is its HTML, which a notebook displays in a frame.

    `probabilities` gives (photos, nodes) blocks, as `Classifier.probabilities` does. Photos are named by their paths
    within `folder`, and their links start at `file`, where the page will lie.
    """

    def __init__(
        self,
        tree: Tree,
        photos: Sequence[str],
        probabilities: Iterable[Tensor],
        confidence: float,
        folder: str | Path | None = None,
        file: Path | None = None,
    ) -> None:
        points = lay_out(tree)
        entries: list[dict[str, Any]] = []
        for block in probabilities:
            nodes, masses = answer(tree, block, confidence)
            positions = to_poincare(_positions(tree, points, block, nodes))
            for position, node, mass in zip(positions.tolist(), nodes.tolist(), masses.tolist(), strict=True):
                entries.append({"at": position, "node": node, "mass": round(mass, 4)})
        names = image_names(photos, folder)
        links = image_links(photos, names, file) if file else [None] * len(photos)
        for entry, photo, name, link in zip(entries, photos, names, links, strict=True):
            entry.update(name=name, link=link, source=thumbnail(photo, size=96))
        data = {
            "names": [path[-1] if path else "" for path in tree.paths],
            "parents": tree.parents,
            "points": to_poincare(points).tolist(),
            "photos": entries,
        }
        self.page = render("map.html", data=data, confidence=confidence)

    def __repr__(self) -> str:
        return "A map of photos"

    def _repr_html_(self) -> str:
        attributes = 'title="A map of photos" sandbox="allow-scripts" style="width: 100%; height: 680px; border: 0"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.page)}"></iframe>'
