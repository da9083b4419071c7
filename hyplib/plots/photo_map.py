"""A self-contained HTML page that shows a tree in the Poincare disk, with classified photos placed on it."""

import html
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from hyplib.data.trees import Tree
from hyplib.evaluation.layout import lay_out, place
from hyplib.evaluation.taxonomy import answer
from hyplib.geometry import to_poincare
from hyplib.plots.pages import render, thumbnail


class PhotoMap:
    """A map of photos. `page` is its HTML, which a notebook displays in a frame.

    `probabilities` gives (photos, leaves) blocks, as `Classifier.probabilities` does.
    """

    def __init__(self, tree: Tree, photos: Sequence[str], probabilities: Iterable[Tensor], confidence: float) -> None:
        points = lay_out(tree)
        placements = []  # for each photo: x, y, the node that is its answer, and that node's probability
        for block in probabilities:
            positions = to_poincare(place(points[tree.leaves], block))
            nodes, node_probabilities = answer(tree, block, confidence)
            placements += torch.column_stack([positions, nodes, node_probabilities]).tolist()
        data = {
            "names": [path[-1] if path else "" for path in tree.paths],
            "parents": tree.parents,
            "points": to_poincare(points).tolist(),
            "photos": [
                [*placement, Path(photo).name, thumbnail(photo, size=96)]
                for photo, placement in zip(photos, placements, strict=True)
            ],
        }
        self.page = render("map.html", data=data, confidence=confidence)

    def __repr__(self) -> str:
        return "A map of photos"

    def _repr_html_(self) -> str:
        attributes = 'title="A map of photos" sandbox="allow-scripts" style="width: 100%; height: 680px; border: 0"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.page)}"></iframe>'
