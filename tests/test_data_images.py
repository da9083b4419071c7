"""Photos as people have them."""

import hashlib
import io
import random
import subprocess
import sys

import numpy as np
import pytest
from photos import encoded, exif_block, flat_jpeg, tiff_of_12_bits
from PIL import Image, ImageOps

from hyplib.data import images
from hyplib.data.hashes import hash_image
from hyplib.data.images import image_problem, open_image
from hyplib.data.paths import list_images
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
@pytest.mark.parametrize("side", [14_500, 50_000])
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
    assert hash_image(tmp_path / "a.png") == hashlib.sha256((tmp_path / "a.png").read_bytes()).hexdigest()
    assert hash_image(noise) == hash_image(noise.convert("RGBA")) != hash_image(noise.rotate(180))
    assert hash_image(Image.new("RGB", (2, 3))) != hash_image(Image.new("RGB", (3, 2)))
    with pytest.raises(HyplibError, match=r"gone\.png"):
        hash_image(tmp_path / "gone.png")


RAMP = np.linspace(0, 1, 64).reshape(8, 8)


@pytest.mark.parametrize(("kind", "white"), [("<u2", 65535), (">u2", 65535)])
def test_deep_values_reach_white(tmp_path, kind, white):
    image = Image.fromarray((RAMP * white).round().astype(kind))
    image.save(tmp_path / "a.tif")
    for source in (image, tmp_path / "a.tif"):
        assert np.abs(np.asarray(open_image(source))[..., 0] - RAMP * 255).max() < 0.7


def test_a_stated_depth_is_believed(tmp_path):
    (tmp_path / "dim.tif").write_bytes(tiff_of_12_bits(np.full((8, 8), 803)))
    Image.new("I;16", (8, 8), 10 * 257).save(tmp_path / "night.png")
    assert [open_image(tmp_path / name).getpixel((0, 0))[0] for name in ("dim.tif", "night.png")] == [50, 10]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "WEBP"])
def test_each_orientation_is_as_pillow_turns_it(tmp_path, noise, kind, orientation):
    (tmp_path / "a").write_bytes(data := encoded(noise, kind, exif=exif_block(orientation)))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).tobytes()
    assert open_image(tmp_path / "a").tobytes() == open_image(open_image(tmp_path / "a")).tobytes() == expected


def test_an_image_in_memory_is_left_alone(noise):
    open_image(noise).thumbnail((8, 8))
    assert noise.size == (64, 48)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("kind", "tries"), [("JPEG", 1500), ("WEBP", 200), ("AVIF", 100)])
def test_malformed_exif_is_passed_over(tmp_path, noise, kind, tries):
    rng, data = random.Random(0), encoded(noise, kind, exif=(block := exif_block(6)))
    for _ in range(tries):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 4)):
            damaged[data.index(b"MM\0*") + rng.randrange(len(block) - 22)] = rng.choice([0, 1, 2, 3, 5, 7, 255])
        (tmp_path / "a").write_bytes(damaged)
        assert sorted(open_image(tmp_path / "a").size) == [48, 64]


def test_a_photo_is_turned_although_another_tag_is_malformed(tmp_path, noise):
    block = exif_block(6).replace(b"\x01\x1a\0\x05", b"\x01\x1a\0\x02")  # the resolution as a text
    noise.save(tmp_path / "a.jpg", exif=block)
    assert open_image(tmp_path / "a.jpg").size == (48, 64)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("restart", [0, 1])
def test_a_jpeg_may_lack_its_end_marker_and_nothing_else(tmp_path, noise, progressive, restart):
    data = encoded(noise.crop((0, 0, 32, 32)), "JPEG", progressive=progressive, restart_marker_blocks=restart)
    whole, read = Image.open(io.BytesIO(data)).tobytes(), []
    for lost in range(1, len(data)):
        (tmp_path / "a.jpg").write_bytes(data[:-lost])
        if image_problem(tmp_path / "a.jpg", decode=True) is None:
            assert open_image(tmp_path / "a.jpg").tobytes() == whole
            read.append(lost)
    assert read[:2] == [1, 2] and len(read) < 5


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory as Linux counts it")
def test_200_megapixels_are_read_within_a_gigabyte(tmp_path):
    (tmp_path / "a.jpg").write_bytes(flat_jpeg(16320, 12240, (200, 100, 50), exif=exif_block(6)))
    code = (
        "from hyplib.data.images import open_image; image = open_image('a.jpg'); "
        "print(*image.size, *image.getpixel((9, 9)), open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    printed = subprocess.run([sys.executable, "-W", "error", "-c", code], cwd=tmp_path, capture_output=True, check=True)
    *found, kilobytes = map(int, printed.stdout.split())
    assert found == pytest.approx([3060, 4080, 200, 100, 50], abs=2) and kilobytes < 1e6


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "I;16"])
def test_any_large_photo_is_read_at_a_quarter(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(images, "MAX_FULL_SIZE_PIXELS", 1000)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    Image.new(mode, (80, 40)).save(tmp_path / "a.tif")
    assert open_image(tmp_path / "a.tif").size == (20, 10) and Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.parametrize(("full_size", "scale"), [(10_000, 1), (1000, 4)])
def test_heic_is_read_upright(tmp_path, monkeypatch, full_size, scale):
    monkeypatch.setattr(images, "MAX_FULL_SIZE_PIXELS", full_size)
    photo = Image.new("RGB", (96, 64), (200, 40, 40))
    photo.paste((40, 40, 200), (0, 0, 48, 64))
    photo.save(tmp_path / "IMG_1.HEIC", exif=exif_block(6), quality=95)
    shown = open_image(tmp_path / "IMG_1.HEIC")
    assert shown.size == (64 // scale, 96 // scale) and shown.getpixel((8, 4)) == pytest.approx((40, 40, 200), abs=5)


def test_heic_without_the_plugin_says_what_to_install(tmp_path, noise):
    noise.save(tmp_path / "a.heic")
    code = "import sys; sys.modules['pillow_heif'] = None; import hyplib.data.images as x; "
    code += "print(x.image_problem('a.heic'))"
    assert b"pip install pillow-heif" in subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
