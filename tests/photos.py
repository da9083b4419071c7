"""Odd photos, and a library with all of them mixed in."""

import io
import os
import struct

import numpy as np
import pandas as pd
from PIL import Image

SYSTEM_FOLDERS = ("@eaDir", "#recycle", "@Recycle", ".@__thumb", "$RECYCLE.BIN", "System Volume Information")


def encoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def exif_block(orientation):
    exif = Image.Exif()
    exif.update({0x0112: orientation, 0x011A: 72.0, 0x011B: 72.0, 0x0128: 2, 0x010F: "Maker"})
    exif.get_ifd(0x8769)[0x9003] = "2020:01:01 00:00:00"
    return exif.tobytes()


def flat_jpeg(width, height, colour, **options):
    """A JPEG of any size without the memory for it: one block, repeated between restart markers."""
    data = encoded(Image.new("RGB", (32, 16), colour), "JPEG", restart_marker_blocks=1, **options)
    frame, start = data.rindex(b"\xff\xc0") + 5, data.rindex(b"\xff\xda") + 14
    block = data[start : data.index(b"\xff\xd0", start)]
    body = b"".join(block + bytes([0xFF, 0xD0 + i % 8]) for i in range(width // 16 * (height // 16) - 1))
    return data[:frame] + struct.pack(">HH", height, width) + data[frame + 4 : start] + body + block + b"\xff\xd9"


def tiff_of_12_bits(values):
    """Pillow reads these and cannot write them."""
    packed = bytes.fromhex("".join(f"{value:03x}" for value in values.flat))
    height, width = values.shape
    tags = {256: width, 257: height, 258: 12, 259: 1, 262: 1, 273: 8, 278: height, 279: len(packed)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(packed)) + packed + struct.pack("<H", len(tags)) + entries + bytes(4)


def mix_in_oddities(folder, photo):
    """Write them into `folder`. Returns the files that are good photos, unreadable ones, and those that are neither."""
    jpeg, grey = encoded(photo, "JPEG"), np.asarray(photo.convert("L").resize((64, 48)), dtype=np.int32)
    good = {
        "2023/a.jpg": jpeg,
        "2024/a.jpg": encoded(photo.rotate(180), "JPEG"),
        "2024/a.png": encoded(photo.rotate(90), "PNG"),
        "@home/#1 trip/café.JPG": jpeg,
        "scans/12 bits.tif": tiff_of_12_bits(grey * 16),
        "scans/12 in 16.tif": encoded(Image.fromarray((grey * 16).astype(np.uint16)), "TIFF"),
        "scans/integers.tif": encoded(Image.fromarray(grey), "TIFF"),
        "phone/exif.jpg": encoded(photo, "JPEG", exif=b"Exif\0\0garbage"),
        "phone/unended.jpg": jpeg[:-2],
        "phone/108.jpg": flat_jpeg(12000, 9008, (90, 120, 60)),
        "phone/200.jpg": flat_jpeg(16320, 12240, (60, 90, 120)),
        "phone/IMG_1.HEIC": encoded(photo, "HEIF"),
        os.fsdecode(b"old/caf\xe9.jpg"): jpeg,
    }
    bad = {"phone/cut.jpg": jpeg[: len(jpeg) * 3 // 4], "empty.png": b"", "raw.nef": b"no photo"}
    neither = {f"2023/{name}/a.jpg/SYNOPHOTO_THUMB_M.jpg": jpeg for name in SYSTEM_FOLDERS}
    neither |= {"._a.jpg": b"", "Thumbs.db": b"", "phone/IMG_1.MOV": b"", "2023/a.txt": "café".encode("cp1252")}
    for name, data in (good | bad | neither).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    links = {"2023/gone.jpg": "nowhere.jpg", "2023/loop.jpg": "loop.jpg", "2019": "unplugged disk"}
    for name, target in (links | {"2024/up": ".."}).items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe.jpg")
    return [{str(folder / name) for name in names} for names in (good, [*bad, *links, "pipe.jpg"], neither)]


def album(folder, count, first=0):
    """Photos named 0.png, 1.png and so on. Albums with another `first` have the same names and other pictures."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        pixels = np.random.default_rng(first + number).integers(0, 256, (4, 4, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((32, 32)).save(folder / f"{number}.png")
    return [folder / f"{number}.png" for number in range(count)]


def table(path, rows):
    pd.DataFrame(rows).to_csv(path, index=False)
    return path
