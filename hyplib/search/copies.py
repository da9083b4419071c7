"""Finds the copies of a photo, so that a search gives one result for all of them."""

from collections.abc import Sequence
from filecmp import cmp as same_file_contents

import torch
from torch import Tensor

from hyplib.data.fingerprints import pixel_hash
from hyplib.data.images import open_image
from hyplib.errors import HyplibError


def _same_pixels(first: str, second: str) -> bool:
    if same_file_contents(first, second, shallow=False):  # far quicker than decoding
        return True
    return pixel_hash(open_image(first)) == pixel_hash(open_image(second))


def _rows_of_copies(row: int, images: Sequence[str], vectors: Tensor) -> list[int]:
    """The rows of all photos with the same pixels as the photo at `row`, that one included."""

    def is_copy(other: int) -> bool:
        try:
            return _same_pixels(images[row], images[other])
        except (HyplibError, OSError):  # stored vectors are also searched without their photos
            return torch.equal(vectors[row], vectors[other])

    # Copies have equal vectors, up to rounding. A few coordinates leave so few candidates that their files can be read.
    gaps = (vectors[:, :8] - vectors[row, :8]).abs().amax(1)
    is_candidate = gaps <= 1e-4 * vectors[row].norm()
    is_candidate[row] = False
    return sorted([row, *filter(is_copy, is_candidate.nonzero()[:, 0].tolist())])


def best_distinct(scores: Tensor, count: int, images: Sequence[str], vectors: Tensor) -> list[list[int]]:
    """The `count` different photos with the highest scores, best first. Each is the list of its copies' rows."""
    photos: list[list[int]] = []
    seen: set[int] = set()
    for row in scores.argsort(descending=True, stable=True).tolist():
        if len(photos) == count:
            break
        if row not in seen:
            photos.append(_rows_of_copies(row, images, vectors))
            seen.update(photos[-1])
    return photos
