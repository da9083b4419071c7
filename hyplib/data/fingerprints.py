"""Recognises copies of an image: the same bytes, the same pixels under other metadata, or a resized copy.

A resized copy is found by a perceptual hash. An image's *look* is a point: the low frequencies of its thumbnail.
The hash names the cell of a grid in which that point lies. Resizing moves the point a little, perhaps across a
border, so a search probes the nearest cells too. So no two images are ever compared, and 64 bits are stored for a look.

Looks are compared only between images of different sizes. Among images of one size, products that share a template
and differ in a detail would pass for copies.

Models store these hashes, so a change to how they are computed makes earlier models forget their images.
"""

import hashlib
from collections.abc import Iterator

import numpy as np
from PIL import Image

from hyplib.data.images import as_stored, open_image

_SIDE = 32  # of the thumbnail
_LUMA_FREQUENCIES = 6  # in each direction
_CHROMA_FREQUENCIES = 3
_DIMENSIONS = _LUMA_FREQUENCIES**2 + 2 * _CHROMA_FREQUENCIES**2
_PATTERN_STEP = 0.03  # a cell's width, as a share of the image's contrast
_COLOUR_STEP = 16  # a cell's width for the mean colour, in levels
_MIN_CONTRAST = 1  # in levels; a blank image has no look
_PROBED_BORDERS = 8
_FRACTIONS = 256  # a look is stored in integers, as this many to a cell
_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]])

# `exact` holds the hashes of the file, the upright pixels and the stored pixels. `size` is 0 if there is no look.
FINGERPRINT = np.dtype([("exact", "<u8", 3), ("size", "<u8"), ("look", "<i2", _DIMENSIONS), ("decoded", "?")])


def hash64(data: bytes) -> int:
    """The first 64 bits of the SHA-256."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


# A cell's hash is the dot product of its coordinates with these, modulo 2**64, so a neighbour's is one addition away.
_MULTIPLIERS = np.array([hash64(f"axis {axis}".encode()) | 1 for axis in range(_DIMENSIONS)], np.uint64)


def pixel_hash(image: Image.Image) -> int:
    return hash64(f"{image.size}".encode() + hashlib.sha256(image.tobytes()).digest())


def _look(image: Image.Image) -> np.ndarray | None:
    """The thumbnail's lowest DCT coefficients in YCbCr, in units of a cell. None for a blank image."""
    thumbnail = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=4)
    channels = np.moveaxis(np.asarray(thumbnail) @ _TO_YCBCR.T, -1, 0)
    basis = np.cos(np.pi * np.outer(range(_LUMA_FREQUENCIES), np.arange(_SIDE) + 0.5) / _SIDE) / _SIDE
    basis[1:] *= np.sqrt(2)
    coefficients = basis @ channels @ basis.T  # (3, frequencies, frequencies)
    chroma = coefficients[1:, :_CHROMA_FREQUENCIES, :_CHROMA_FREQUENCIES]
    pattern = np.concatenate([channel.ravel()[1:] for channel in (coefficients[0], *chroma)])
    contrast = np.linalg.norm(pattern)
    if contrast < _MIN_CONTRAST:
        return None
    return np.concatenate([pattern / contrast / _PATTERN_STEP, coefficients[:, 0, 0] / _COLOUR_STEP])


def bytes_fingerprint(file_hash: str) -> np.ndarray:
    """The fingerprint of a file that is known only by the SHA-256 of its bytes."""
    result = np.zeros((), FINGERPRINT)
    result["exact"] = int(file_hash[:16], 16)
    return result


def fingerprint(path: str, file_hash: str) -> np.ndarray:
    """Decode an image for its fingerprint. `file_hash` is the SHA-256 of its bytes."""
    result = bytes_fingerprint(file_hash)
    result["decoded"] = True
    # The colour profile and the orientation are tags, which a photo manager may drop or rewrite.
    image = open_image(path, colour_profile=False)
    stored = as_stored(image, path)
    result["exact"][1:] = pixel_hash(image)
    if stored is not image:
        result["exact"][2] = pixel_hash(stored)
    if (look := _look(image)) is not None:
        result["look"] = np.round(look * _FRACTIONS)
        result["size"] = hash64(f"{image.size}".encode())
    return result


def _cells(fingerprints: np.ndarray) -> np.ndarray:
    """The hash of each look's cell. Zero is a cell's centre, because symmetric images have many zeros."""
    coordinates = (fingerprints["look"] + _FRACTIONS // 2) // _FRACTIONS
    return np.einsum("nd,d->n", coordinates, _MULTIPLIERS, dtype=np.uint64, casting="unsafe")


def _probes(fingerprints: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """In chunks, the positions of the images with a look, and the hashes of their cells and of the nearest others."""
    with_look = np.flatnonzero(fingerprints["size"])
    for start in range(0, len(with_look), 1000):
        positions = with_look[start : start + 1000]
        chunk = fingerprints[positions]
        offsets = (chunk["look"] + _FRACTIONS // 2) % _FRACTIONS - _FRACTIONS // 2  # from the cell's centre
        axes = np.argsort(-abs(offsets), axis=1, kind="stable")[:, :_PROBED_BORDERS]
        steps = np.sign(np.take_along_axis(offsets, axes, axis=1)).astype(np.uint64) * _MULTIPLIERS[axes]
        probes = _cells(chunk)[:, None]
        for step in steps.T:
            probes = np.hstack([probes, probes + step[:, None]])
        yield np.repeat(positions, probes.shape[1]), probes.ravel()


def _count(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """How often each value occurs in a sorted array. `np.isin` would sort that again for each chunk."""
    return ordered.searchsorted(values, "right") - ordered.searchsorted(values, "left")


def hashes_to_remember(fingerprints: np.ndarray) -> np.ndarray:
    """The hashes by which `is_remembered` knows these images: exact ones, and each cell without and with the size."""
    with_look = fingerprints[fingerprints["size"] != 0]
    cells = _cells(with_look)
    return np.concatenate([fingerprints["exact"].ravel(), cells, cells + with_look["size"]])


def is_remembered(fingerprints: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Whether each image is a copy of one that gave some of the `hashes`."""
    hashes = np.sort(hashes)
    found = _count(fingerprints["exact"], hashes).sum(axis=1) > 0
    for positions, probes in _probes(fingerprints):
        hits = _count(probes, hashes) > 0
        same_size = _count(probes[hits] + fingerprints["size"][positions[hits]], hashes) > 0
        found[positions[hits][~same_size]] = True
    return found


def copy_keys(fingerprints: np.ndarray) -> list[set[int]]:
    """For each image, some hashes. Two images are copies if they share one."""
    keys = [set(exact) for exact in fingerprints["exact"].tolist()]
    with_look = np.flatnonzero(fingerprints["size"])
    cells = _cells(fingerprints[with_look])
    all_cells = np.sort(cells)
    sized_cells = np.sort(cells + fingerprints["size"][with_look])
    shared_cells = set()
    for positions, probes in _probes(fingerprints):
        counts = _count(probes, all_cells)
        hits = np.flatnonzero(counts)
        has_other_size = counts[hits] > _count(probes[hits] + fingerprints["size"][positions[hits]], sized_cells)
        for hit in hits[has_other_size]:
            keys[positions[hit]].add(int(probes[hit]))
            shared_cells.add(int(probes[hit]))
    for position, cell in zip(with_look, cells.tolist(), strict=True):
        if cell in shared_cells:
            keys[position].add(cell)
    return keys
