"""Photos as people have them."""

import hashlib

import numpy as np
import pytest
from PIL import Image

from hyplib.data import images
from hyplib.data.images import image_digest, image_problem, list_images, open_image
from hyplib.errors import HyplibError


@pytest.fixture
def noise():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8))


def test_a_plain_jpeg_is_untouched(tmp_path, noise):
    noise.save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as plain:
        assert open_image(tmp_path / "a.jpg").tobytes() == plain.convert("RGB").tobytes()


def test_exif_rotation_is_applied_once(tmp_path, noise):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise.rotate(90, expand=True).save(tmp_path / "a.png", exif=exif)
    assert open_image(open_image(tmp_path / "a.png")).tobytes() == noise.tobytes()


@pytest.mark.parametrize(
    ("name", "mode", "colour", "options", "expected"),
    [
        ("grey.png", "L", 90, {}, (90, 90, 90)),
        ("cmyk.tif", "CMYK", (255, 0, 0, 0), {}, (0, 255, 255)),
        ("deep.png", "I;16", 100 * 257, {}, (100, 100, 100)),
        ("float.tif", "F", 0.2, {}, (51, 51, 51)),
        ("clear.png", "RGBA", (0, 0, 0, 0), {}, (255, 255, 255)),
        ("half.png", "LA", (0, 128), {}, (127, 127, 127)),
        ("palette.png", "P", 0, {"transparency": 0}, (255, 255, 255)),
        ("a.webp", "RGB", (10, 20, 30), {"lossless": True}, (10, 20, 30)),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, name, mode, colour, options, expected):
    Image.new(mode, (4, 4), colour).save(tmp_path / name, **options)
    assert open_image(tmp_path / name).getpixel((1, 1)) == expected


def test_bad_files_are_named(tmp_path, noise):
    noise.save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-500])
    (tmp_path / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    for name, cause in {"cut.jpg": "truncated", "phone.heic": "HEIC", "gone.jpg": "does not exist"}.items():
        with pytest.raises(HyplibError, match=f"{name}.*{cause}"):
            open_image(tmp_path / name)
    assert image_problem(tmp_path / "cut.jpg") is None
    assert "HEIC" in image_problem(tmp_path / "phone.heic")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [10_001, 50_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    (tmp_path / "big.ppm").write_bytes(f"P6 {side} {side} 255 ".encode())
    assert f"{images.MAX_PIXELS:,} pixels" in image_problem(tmp_path / "big.ppm")


def test_listing_keeps_photos_and_leaves_strays(tmp_path):
    kept = ["a.JPG", "b.heic", "sub/c.webp"]
    for name in [*kept, ".DS_Store", "._a.JPG", ".cache/d.jpg", "__MACOSX/e.jpg", "notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list_images(tmp_path) == [str(tmp_path / name) for name in kept]
    with pytest.raises(HyplibError, match="nowhere"):
        list_images(tmp_path / "nowhere")


def test_digests_follow_content(tmp_path, noise):
    noise.save(tmp_path / "a.png")
    assert image_digest(tmp_path / "a.png") == hashlib.sha256((tmp_path / "a.png").read_bytes()).hexdigest()
    assert image_digest(noise) == image_digest(noise.convert("RGBA")) != image_digest(noise.rotate(180))
    assert image_digest(Image.new("RGB", (2, 3))) != image_digest(Image.new("RGB", (3, 2)))
    with pytest.raises(HyplibError, match=r"gone\.png"):
        image_digest(tmp_path / "gone.png")
