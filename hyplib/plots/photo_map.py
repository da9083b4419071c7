"""One offline page: a tree in the Poincare disk, with photos where they fall."""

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
    """The `page` as text. As a cell's last line, it shows itself."""

    def __init__(self, tree: Tree, photos: Sequence[str], probabilities: Iterable[Tensor], confidence: float) -> None:
        points, found = lay_out(tree), []
        for block in probabilities:
            places = to_poincare(place(points[tree.leaves], block))
            found += torch.column_stack([places, *answer(tree, block, confidence)]).tolist()
        shown = [[*row, Path(x).name, thumbnail(x, size=96)] for x, row in zip(photos, found, strict=True)]
        names = [path[-1] if path else "" for path in tree.paths]
        data = {"names": names, "parents": tree.parents, "points": to_poincare(points).tolist(), "photos": shown}
        self.page = render("map.html", data=data, confidence=confidence)

    def __repr__(self) -> str:
        return "A map of photos"

    def _repr_html_(self) -> str:
        frame = 'title="A map of photos" sandbox="allow-scripts" style="width: 100%; height: 680px; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.page)}"></iframe>'
