"""Tells a JPEG that lacks only its end marker from one that is cut short."""

import re
import zlib
from collections.abc import Callable

from PIL import Image

# The header of a scan: its components, first and last coefficient, and how many low bits it leaves to later scans.
_SCAN = re.compile(rb"\xff\xda\0.(?:\x01.{2}|\x02.{4}|\x03.{6}|\x04.{8})...", re.DOTALL)


def decode_unended(data: bytes, decode: Callable[[bytes], Image.Image]) -> Image.Image:
    """A decoder silently fills in what is missing. So the file gets two endings, and is whole if neither shows."""
    data = data.removesuffix(b"\xff")
    frame = max(data.rfind(bytes([0xFF, 0xC0 + kind, 0])) for kind in range(3))  # a preview's scans stand before it
    finished = sum(scan[4] * (scan[-2] - scan[-3] + 1) for scan in _SCAN.findall(data, frame) if not scan[-1] % 16)
    # A decoder that waits for a restart marker passes over all else, so the endings hold the one that is due.
    due = 0xD0 + len(re.findall(rb"\xff[\xd0-\xd7]", data[data.rfind(b"\xff\xda") :])) % 8
    first, second = (filler + bytes([0xFF, due]) + filler + b"\xff\xd9" for filler in (bytes(64), b"\x95\x6b" * 32))
    if finished >= 64 * data[frame + 9]:
        other = zlib.crc32(decode(data + second).tobytes())
        if zlib.crc32((image := decode(data + first)).tobytes()) == other:
            return image
    raise OSError("the file is truncated")
