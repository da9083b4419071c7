"""From files to the towers: workers, missing rows, and what is not done twice."""

import json
import multiprocessing
import shutil
import subprocess
import sys
import threading
from collections import Counter

import numpy as np
import open_clip
import pytest
import torch
from gradients import prepared
from hypothesis import given, settings
from hypothesis import strategies as st
from open_clip.tokenizer import SimpleTokenizer
from PIL import ExifTags, Image, ImageCms
from test_users_files import profile_with_red_and_blue_swapped

import hyplib
from hyplib import HyplibError
from hyplib.models import inputs
from hyplib.parameters import load_config
from hyplib.training.batches import Batches

SPAWNED_RECIPE = """
from words import PREFIX
from hyplib.config import RecipeSettings
from hyplib.training.recipes import Contrastive

class Mine(Contrastive):
    class Settings(RecipeSettings):
        ending: str = "!"

    def texts(self, record, variant, rng):
        return {"caption": PREFIX + record.captions[0] + self.settings.ending}
"""


def many_rows(scenes, count, missing=()):
    """A manifest of `count` rows, each with a file of its own unless it is `missing`."""
    (scenes / "many").mkdir(exist_ok=True)
    for row in set(range(count)) - set(missing):
        (scenes / f"many/{row}.png").write_bytes((scenes / "images/train_0000.png").read_bytes() + b"%d" % row)
    rows = (
        {"image": f"{'sam' if row in missing else 'many'}/{row}.png", "caption": f"no. {row}"} for row in range(count)
    )
    (scenes / "many.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {"root": str(scenes), "train": "many.jsonl", "skip_unreadable": bool(missing)}


def train_with_the_usual_limit(run):
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    run.train(run.job("contrastive"))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("micro_batch_size", [128, 1])
def test_batch_1024_needs_few_file_descriptors(make_run, own_scenes, monkeypatch, micro_batch_size):
    monkeypatch.setenv("HYPLIB_CACHE_GB", "0")
    monkeypatch.setattr("hyplib.training.loop.backward", lambda *_: {"loss": 0, "gradient_norm": 0})
    big = {"batch_size": 1024, "micro_batch_size": micro_batch_size, "steps": 1, "lift": "paper"}
    run = make_run(data=many_rows(own_scenes, 1024), contrastive=big, trainer={"workers": 1})
    (child := multiprocessing.get_context("fork").Process(target=train_with_the_usual_limit, args=(run,))).start()
    child.join(300)
    assert child.exitcode == 0


def test_a_micro_batch_travels_as_one_tensor_which_the_loader_pins(backbone, scenes):
    from pretend_gpu import pretend_gpu
    from torch.utils.data._utils.pin_memory import pin_memory

    from hyplib.training.batches import PackedBatch

    (part,) = prepared(backbone, scenes, "hanclip").parts
    part.images[2].pixels = None  # as if its features were cached
    with pretend_gpu() as gpu:
        parcel = pin_memory(PackedBatch.of(part))
        assert gpu.places[parcel.pixels.untyped_storage()] == "pinned" and len(parcel.pixels) == 7
        found = parcel.unpack(torch.device("cuda"))
        assert not gpu.waits and found.images[0].pixels.is_cuda and found.images[2].pixels is None
        assert all(torch.equal(found.images[i].pixels.cpu(), part.images[i].pixels) for i in (0, 3, 7))
    torch.testing.assert_close(found.constants, part.constants)


def test_a_full_shared_memory_is_named(make_run, monkeypatch):
    def full(_):
        raise RuntimeError("unable to allocate shared memory(shm) for file </torch_1>: No space left on device (28)")

    monkeypatch.setattr("hyplib.training.batches.default_collate", full)
    with pytest.raises(HyplibError, match="shm-size"):
        make_run(trainer={"cache": False}).model("hyfl")


@pytest.mark.parametrize(("preset", "recipe"), [("hyfl_b16", "hyfl"), ("hanclip_clip_b32", "hanclip")])
def test_a_papers_preset_trains_without_the_cache(make_run, monkeypatch, tmp_path, preset, recipe):
    monkeypatch.setenv("HYPLIB_CACHE", str(tmp_path / "cache"))
    paper = load_config(f"paper/{preset}").model_dump()
    run = make_run(trainer=paper["trainer"] | {"workers": 0}, **{recipe: paper[recipe] | {"batch_size": 8, "steps": 2}})
    run.model(recipe)
    assert not (tmp_path / "cache/features-v1.sqlite").exists()
    run.pretrained().encode_text("The teacher has its cache back.")
    assert (tmp_path / "cache/features-v1.sqlite").exists()


@pytest.mark.parametrize("scorer", ["plain", "clauses", "entailment"])
def test_a_perturbed_benchmark_reads_each_photo_once(make_run, scenes, monkeypatch, scorer):
    model, read, digest = make_run().model("hyfl", steps=0), Counter(), inputs.hash_image
    monkeypatch.setattr(inputs, "hash_image", lambda path: read.update([path]) or digest(path))
    hyplib.evaluate(model, "long-retrieval", scenes / "test.jsonl", perturb="drop50,keep2", scorer=scorer)
    assert list(read.values()) == [1] * 9


def smooth_photo(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)).resize((width, height))


@pytest.mark.parametrize("size", [(640, 480), (333, 500), (641, 480), (40, 30)])
@pytest.mark.parametrize("kind", ["plain", "turned", "sRGB", "swapped", "grey"])
def test_the_quick_resize_keeps_the_crop_the_orientation_and_the_colours(tmp_path, size, kind):
    stored, exif, path = smooth_photo(*size), Image.Exif(), tmp_path / "photo.jpg"
    exif[ExifTags.Base.Orientation] = 6 if kind == "turned" else 1
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = {"sRGB": srgb, "swapped": profile_with_red_and_blue_swapped()}.get(kind)
    stored.convert("L" if kind == "grey" else "RGB").save(path, exif=exif, icc_profile=profile)

    shown = Image.open(path).convert("RGB").rotate(-90 * (kind == "turned"), expand=True)
    expected = (255 * open_clip.image_transform(224, False, mean=(0,) * 3, std=(1,) * 3)(shown)).round()
    expected = expected.flip(0) if kind == "swapped" else expected
    read = inputs.ImageReader(224, [0] * 3, [1] * 3)
    assert (read(path) - expected).abs().max() <= (kind == "swapped")
    assert (read(path, quick=True) - expected).abs().max() <= 2


@pytest.mark.parametrize(("workers", "cache", "quick"), [(1, False, True), (1, True, False), (0, False, False)])
def test_only_a_worker_resizes_quickly_and_never_for_the_cache(make_run, tmp_path, monkeypatch, workers, cache, quick):
    monkeypatch.setenv("HYPLIB_CACHE", str(tmp_path / "cache"))
    for name in "ab":
        smooth_photo(300 + ord(name), 200).save(tmp_path / f"{name}.png")
    (tmp_path / "train.csv").write_text("image,caption\na.png,a dog\nb.png,a cat")
    run = make_run(data={"root": str(tmp_path), "train": "train.csv"})
    model = run.pretrained()
    model.cache.limit *= cache
    (part,) = next(Batches(run.recipe(run.job("contrastive")), model, model, 0).stream(model, 0, workers, False))
    for image in part.images:
        assert [torch.equal(image.pixels, model.image.read(image.source, x)) for x in (True, False)] == [
            quick,
            not quick,
        ]


def test_the_next_photos_are_decoded_while_the_tower_works_and_cached_ones_never(
    backbone, scenes, monkeypatch, tmp_path
):
    monkeypatch.setenv("HYPLIB_CACHE", str(tmp_path))
    model, photos = hyplib.load(backbone, "cpu"), sorted(scenes.glob("images/*.png"))
    opened, ahead, open_image = [], threading.Event(), inputs.open_image

    def watched(path, *options):
        opened.append(path)
        if path == photos[model.image.batch_size]:
            ahead.set()
        return open_image(path, *options)

    def wait(*_):
        assert ahead.wait(60)

    monkeypatch.setattr(inputs, "open_image", watched)
    model.image.register_forward_hook(wait)
    assert torch.equal(model.encode_image(photos), model.encode_image(photos))
    assert sorted(opened) == photos


def test_a_run_scores_in_its_precision_and_keeps_the_two_apart(make_run, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("HYPLIB_CACHE", str(tmp_path / "cache"))
    seen = []
    for precision in ("bf16", "fp32", "bf16"):
        run = make_run(trainer={"precision": precision})
        seen.append(kinds := set())
        for tower in (run.pretrained().image, run.pretrained().text):
            tower.blocks[0].attn.q.register_forward_hook(lambda _, __, output, kinds=kinds: kinds.add(output.dtype))
        run.compare("02_table", "", {"pretrained": {}}, ["short"])
        assert ("bf16" in capsys.readouterr().out) == (precision == "bf16") and not run.pretrained().bf16
    assert seen == [{torch.bfloat16}, {torch.float32}, set()]


OPEN_CLIP = SimpleTokenizer()
PIECES = [*map(chr, range(128)), "'s", "'ll", "&amp;", "<end_of_text>", "Dog", " a ", "\r\n", "Ã©", "é", "\x1b[1m"]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES)).map("".join) | st.text(st.characters(min_codepoint=32, max_codepoint=126)))
def test_the_fast_way_to_tokenise_gives_open_clips_ids(text):
    assert inputs.Tokenizer.load("clip")([text]) == [OPEN_CLIP.encode(text, add_special_tokens=True)]


def test_a_missing_block_is_dropped_up_front_and_counted(make_run, own_scenes, capsys):
    history = make_run(data=many_rows(own_scenes, 1516, missing=range(8, 1508))).model("contrastive").history
    assert (history["rows"], history["missing_images"], len(history["skipped_images"])) == (16, 1500, 1000)
    assert "1,500 of 1,516 images are missing" in capsys.readouterr().err


def test_rows_are_drawn_from_those_that_are_there(make_run, own_scenes):
    run = make_run(data=many_rows(own_scenes, 40, missing=range(25)))
    for sample_rows in (False, True):
        rows = run.training_records("contrastive", rows=10, sample_rows=sample_rows)
        assert len(rows) == 10 and all(row.row > 25 for row in rows)


def test_no_photo_at_all_is_an_error(make_run, own_scenes):
    with pytest.raises(HyplibError, match="None of contrastive's images is there"):
        make_run(data=many_rows(own_scenes, 9, missing=range(9))).model("contrastive")


def test_photos_that_arrive_later_train_the_model_again(make_run, own_scenes):
    data = many_rows(own_scenes, 16, missing=range(4))
    assert make_run(data=data).model("contrastive").history["rows"] == 12
    (own_scenes / "sam").mkdir()
    for row in range(4):
        shutil.copy(own_scenes / f"images/train_000{row + 1}.png", own_scenes / f"sam/{row}.png")
    assert make_run(data=data).model("contrastive").history["rows"] == 16


@pytest.mark.parametrize("given_as", ["file", "class"])
def test_own_code_reaches_workers_that_are_spawned(backbone, scenes, tmp_path, given_as):
    (tmp_path / "words.py").write_text("PREFIX = 'look: '\n")
    (tmp_path / "mine.py").write_text(SPAWNED_RECIPE)
    settings = {"backbone": backbone, "out": str(tmp_path / "run"), "trainer": {"workers": 1}}
    script = f"""
import multiprocessing, runpy, hyplib
from hyplib.parameters import validated
from hyplib.runs.run import Run
multiprocessing.set_start_method("spawn")
own = "mine.py:Mine" if {given_as == "file"} else runpy.run_path("mine.py")["Mine"]
recipe = dict(definition=own, steps=1, losses=dict(short=lambda batch, _: batch["text"].square().mean()))
run = Run(validated({settings} | dict(data=dict(root={str(scenes)!r}), recipes=dict(mine=recipe))))
assert "short" in run.log("mine")[0]
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=600)
