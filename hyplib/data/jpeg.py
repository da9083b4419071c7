"""Decodes a JPEG that lacks only its end marker, and rejects one that has lost image data."""

import re
import zlib
from collections.abc import Callable

from PIL import Image

# The header of a scan: its components, first and last coefficient, and how many low bits it leaves to later scans.
_SCAN = re.compile(rb"\xff\xda\0.(?:\x01.{2}|\x02.{4}|\x03.{6}|\x04.{8})...", re.DOTALL)


def _has_all_scans(data: bytes) -> bool:
    """Whether the scans that have begun cover all 64 coefficients of every component, down to the lowest bit."""
    # The last frame header is the image's. A thumbnail's header and scans come before it.
    frame_start = max(data.rfind(bytes([0xFF, 0xC0 + kind, 0])) for kind in range(3))
    coefficients = 0
    for header in _SCAN.findall(data, frame_start):
        scan_components = header[4]
        first, last, approximation = header[-3:]
        if approximation % 16 == 0:  # no bits are left to later scans
            coefficients += scan_components * (last - first + 1)
    frame_components = data[frame_start + 9]
    return coefficients >= 64 * frame_components


def _ending(data: bytes, filler: bytes) -> bytes:
    """Filler and an end marker to append to `data`."""
    # A decoder that waits for a restart marker skips everything else, so the ending holds the next one.
    last_scan = data[data.rfind(b"\xff\xda") :]
    restarts = len(re.findall(rb"\xff[\xd0-\xd7]", last_scan))
    next_restart = bytes([0xFF, 0xD0 + restarts % 8])
    return filler + next_restart + filler + b"\xff\xd9"


def decode_without_end_marker(data: bytes, decode: Callable[[bytes], Image.Image]) -> Image.Image:
    """Decode a JPEG that has no end marker, or raise OSError if image data is missing too.

    A decoder silently fills in missing data. So the file is decoded with two different endings, and is complete only
    if both give the same pixels.
    """
    data = data.removesuffix(b"\xff")
    if _has_all_scans(data):
        checksum = zlib.crc32(decode(data + _ending(data, b"\x95\x6b" * 32)).tobytes())
        image = decode(data + _ending(data, bytes(64)))
        if zlib.crc32(image.tobytes()) == checksum:
            return image
    raise OSError("the file is truncated")
