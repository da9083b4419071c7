"""An image or a group is known by what it is, however it is stored or spelt."""

import hashlib
import shutil
from itertools import product

import numpy as np
import pytest
from photos import encoded, exif_block, table
from PIL import Image, ImageCms, ImageDraw, ImageOps, PngImagePlugin

import hyplib
from hyplib import HyplibError
from hyplib.data import hashes
from hyplib.data.readers import read_records
from hyplib.data.records import Record
from hyplib.data.scenes import BACKGROUNDS, EMOJI, Scene, emoji_font
from hyplib.data.splits import shared_images, split_records
from hyplib.runs.check import check


def picture(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((320, 240))


def with_segment(path, marker, payload):
    """A JPEG with one more segment of metadata and the same compressed pixels, as exiftool writes it."""
    data = path.read_bytes()
    return data[:2] + bytes([0xFF, marker]) + (len(payload) + 2).to_bytes(2) + payload + data[2:]


def png_with_keywords(path):
    keywords = PngImagePlugin.PngInfo()
    keywords.add_text("Keywords", "holiday")
    return encoded(Image.open(path), "PNG", pnginfo=keywords)


def with_other_colours(path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    return with_segment(path, 0xE2, b"ICC_PROFILE\0\1\1" + swapped)


COPIES = {
    "comment.jpg": lambda path: with_segment(path, 0xFE, b"five stars"),
    "exif.jpg": lambda path: with_segment(path, 0xE1, exif_block(1)),
    "turned by its tag.jpg": lambda path: with_segment(path, 0xE1, exif_block(6)),
    "profile.jpg": with_other_colours,
    "keywords.png": png_with_keywords,
    "lossless.webp": lambda path: encoded(Image.open(path).convert("RGBA"), "WEBP", lossless=True),
    "half.jpg": lambda path: encoded(Image.open(path).resize((160, 120)), "JPEG", quality=90),
    "square.png": lambda path: encoded(Image.open(path).resize((224, 224)), "PNG"),
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(8):
        picture(number).save(folder / f"{number}.jpg")
    return [folder / f"{number}.jpg" for number in range(8)]


def captioned(images, groups=()):
    rows = [{"image": str(image), "caption": f"thing {i}"} for i, image in enumerate(images)]
    for row, group in zip(rows, groups, strict=False):
        row["group"] = group
    return rows


@pytest.fixture(scope="module")
def model(photos, backbone, tmp_path_factory):
    rows = captioned(photos[:4], ["Blue  Mug", "007", "1.10", "café"])
    return hyplib.train("contrastive", rows, backbone=backbone, out=tmp_path_factory.mktemp("run"), steps=1)


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_is_known_everywhere(model, photos, tmp_path, name):
    copy = tmp_path / name
    copy.write_bytes(COPIES[name](photos[0]))
    with pytest.raises(HyplibError, match=f"trained on 1 of its 5 photos.*{name}"):
        hyplib.evaluate(model, "retrieval", captioned([*photos[4:], copy]))
    rows = captioned([*photos, copy])
    assert [problem["file"] for problem in check(rows)["repeated"]] == [str(copy)]
    records = read_records(rows)
    assert shared_images(records[:4], records[4:]) == [str(copy)]
    for seed in range(8):
        _, test = split_records(records, 0.5, seed)
        assert (records[0] in test) == (records[-1] in test)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_turned_photo_is_known_without_its_tag_and_upright(photos, tmp_path, orientation):
    tagged = tmp_path / "tagged.jpg"
    tagged.write_bytes(with_segment(photos[0], 0xE1, exif_block(orientation)))
    ImageOps.exif_transpose(Image.open(tagged)).save(tmp_path / "upright.png")
    copies = [str(photos[0]), str(tmp_path / "upright.png")]
    assert shared_images([Record(str(tagged))], map(Record, copies)) == copies


def test_products_that_differ_in_a_detail_are_no_copies(tmp_path):
    font = emoji_font(90)
    for thing, colour in product(("key", "hammer"), BACKGROUNDS):
        Scene({"dog": "top left", thing: "bottom right"}, colour, ()).draw(font).save(tmp_path / f"{thing}{colour}.png")
    for thing in list(EMOJI)[:10]:
        shirt = picture(0)
        ImageDraw.Draw(shirt).text((100, 100), EMOJI[thing], font=emoji_font(12), embedded_color=True)
        shirt.save(tmp_path / f"{thing}.png")
    for shade in range(3):
        Image.new("RGB", (8 + shade, 8), (shade, 0, 0)).save(tmp_path / f"blank{shade}.png")
    for seed in range(1, 20):
        picture(seed).resize((100 + seed, 80)).save(tmp_path / f"{seed}.png")
    assert not check(tmp_path)["repeated"]
    records = read_records(tmp_path)
    assert not shared_images(records[::2], records[1::2])


@pytest.mark.parametrize("group", ["blue mug", "BLUE MUG", "7", "7.0", 7.0, "cafe\u0301"])
def test_a_model_knows_a_group_in_another_spelling(model, photos, group):
    with pytest.raises(HyplibError, match="trained on 1 of its 4 photos"):
        hyplib.evaluate(model, "retrieval", captioned(photos[4:], [group]))


def test_groups_that_may_differ_stay_apart(model, photos):
    rows = captioned(photos[4:], ["1.1", "70", "blue-mug", "cafe"])
    assert hyplib.evaluate(model, "retrieval", rows).protocol["shared_with_training"] == 0


def test_a_group_in_two_spellings_is_one_in_a_manifest(photos, tmp_path):
    rows = captioned(photos, ["Mug", "mug", "007", "7.0"])
    assert check(rows)["groups"] == 2
    splits = ["train", "test", *["train"] * 6]
    with pytest.raises(HyplibError, match="the group 'mug' is in test"):
        read_records([row | {"split": split} for row, split in zip(rows, splits, strict=True)], use="train")
    again = table(tmp_path / "again.csv", captioned(photos, ["MUG", "MUG", "7", "7"]))
    assert len(read_records(rows, also=[again])) == 8


def test_the_hashes_that_format_2_stored_still_catch(backbone, photos, tmp_path):
    model = hyplib.load(backbone)
    stored = [hashlib.sha256(data).hexdigest()[:16] for data in (photos[0].read_bytes(), b"Mug 007")]
    model.trained_on = np.array([int(digits, 16) for digits in stored], np.uint64)
    rows = captioned([photos[1], photos[2], shutil.copy(photos[0], tmp_path)], ["Mug 007"])
    with pytest.raises(HyplibError, match="trained on 2 of its 3 photos"):
        hyplib.evaluate(model, "retrieval", rows)


def test_the_hashes_that_models_store_do_not_change(tmp_path):
    rows, columns = np.indices((48, 64))
    pixels = np.dstack([rows * columns % 251, 5 * rows, (columns - 20) ** 2 // 8]).astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    stored = set(hashes.all_image_hashes([Record(str(tmp_path / "a.png"), group="7")]).tolist())
    assert stored >= {0x0F49C545859581C7, 0x7902699BE42C8A8E, 0x8B44B5B14F2075E8, 0xBE6AD4CA9DA6097F}


def test_an_image_is_decoded_once_wherever_it_lies(tmp_path, monkeypatch):
    picture(100).save(tmp_path / "a.png")
    (tmp_path / "broken.png").write_bytes(b"no image")
    first = hashes.all_image_hashes(read_records(tmp_path))
    (tmp_path / "a.png").rename(tmp_path / "moved.png")
    opened = []
    decode = hashes.fingerprint
    monkeypatch.setattr(hashes, "fingerprint", lambda path, digest: opened.append(path) or decode(path, digest))
    assert np.array_equal(hashes.all_image_hashes(read_records(tmp_path)), first)
    assert opened == [str(tmp_path / "broken.png")]  # a plugin that is installed later may read it
