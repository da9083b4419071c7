"""`hyplib fetch`, against a server on this machine that has small files in the publishers' layouts."""

import hashlib
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path
from threading import Thread
from types import SimpleNamespace
from urllib.parse import urlparse

import pytest
from folders import snapshot
from huggingface_hub import constants
from layouts import write_layouts
from PIL import Image
from test_published_files import cells, write_parquet

from hyplib import HyplibError
from hyplib.data.downloads import public_sets, subsets
from hyplib.data.readers import read_records
from hyplib.evaluation.benchmark import read_benchmark
from hyplib.parameters import load_config

SHARD = "test-00000-of-00001.parquet"
LOGIN_PAGE = b"<!DOCTYPE html><html><body>Please sign in, and accept the terms.</body></html>"


def archive(kind, folder, name):
    return Path(shutil.make_archive(folder / f"{name}-packed", kind, folder, name)).read_bytes()


@pytest.fixture
def publishers(tmp_path, monkeypatch):
    write_layouts(theirs := tmp_path / "theirs", 3)
    chains = theirs / "hierarcaps/hierarcaps_test.csv"
    for file in list((theirs / "coco/annotations").iterdir()):
        shutil.copy(file, file.with_name(file.name.replace("val", "train")))
    files = {
        "/zips/val2017.zip": archive("zip", theirs / "coco", "val2017"),
        "/annotations/annotations_trainval2017.zip": archive("zip", theirs / "coco", "annotations"),
        "/voc.tar": archive("tar", theirs, "VOCdevkit"),
        "/datasets/BeichenZhang/Urban1k/resolve/main/Urban1k.zip": archive("zip", theirs, "Urban1k"),
        "/datasets/jaisidhsingh/ccneg/resolve/main/ccneg_images.zip": archive("zip", theirs / "ccneg", "ccneg_images"),
        "/datasets/jaisidhsingh/ccneg/resolve/main/ccneg_preprocessed.pt": (
            theirs / "ccneg/ccneg_preprocessed.pt"
        ).read_bytes(),
        "/TAU-VAILab/hierarcaps/HEAD/data/hierarcaps_test.csv": chains.read_bytes().replace(b".org/", b".org/val2014/"),
    }
    files |= {f"/val2014/{photo.name}": data for photo, data in snapshot(theirs / "hierarcaps/test_imgs").items()}
    Image.new("RGB", (640, 480), "teal").save(large := theirs / "large.jpg")
    files |= {f"/train2017/{photo.name}": large.read_bytes() for photo in (theirs / "coco/val2017").iterdir()}
    files |= {f"/RAIVNLab/sugar-crepe/HEAD/data/{x.name}": data for x, data in snapshot(theirs / "sugarcrepe").items()}
    shard = write_parquet(theirs / SHARD, {"img": cells(0, 90, 250), "label": [0, 1, 0]}, label=["cat", "cra"])
    for name, folder in (("cifar10", "plain_text"), ("cifar100", "cifar100")):
        files[f"/datasets/uoft-cs/{name}/resolve/main/{folder}/{SHARD}"] = shard.read_bytes()
    state = SimpleNamespace(files=files, asked=[], faults={})  # faults: for (method, path), its next answers

    class Server(BaseHTTPRequestHandler):
        def answer(self):
            start = int(re.sub(r"\D", "", self.headers.get("Range", "0")))
            state.asked.append((self.command, self.path, start))
            faults = state.faults.get((self.command, self.path))
            fault = faults.pop(0) if faults else None
            if fault == "hang up":
                return
            if isinstance(fault, int):
                return self.send_error(fault)
            body = files.get(self.path, b"")[start:] if fault is None else fault
            self.send_response(404 if self.path not in files else 206 if start and fault is None else 200)
            self.send_header("Content-Length", len(body))
            if fault == LOGIN_PAGE:
                self.send_header("Content-Type", "text/html")
            if start and fault is None:
                self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{start + len(body)}")
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_GET = do_HEAD = answer

    drive = [SimpleNamespace(id=file, path=f"csvs/{file.name}") for file in (theirs / "negbench").iterdir()]
    drive.append(SimpleNamespace(id=None, path="models/large.pt"))
    monkeypatch.setattr(public_sets.gdown, "download_folder", lambda **_: drive)
    monkeypatch.setattr(public_sets.gdown, "download", lambda id, output, **_: output.write(id.read_bytes()))
    monkeypatch.setattr("tenacity.nap.time.sleep", lambda _: None)
    monkeypatch.setattr("hyplib.runs.fetch.load", lambda *_: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}"
        voc = {"url": f"{address}/voc.tar", "md5": hashlib.md5(files["/voc.tar"]).hexdigest()}
        monkeypatch.setitem(public_sets.DATASET_YEAR_DICT, "2007-test", voc)
        for module, name in ((subsets, "COCO"), (public_sets, "GITHUB"), (public_sets, "GOOGLE")):
            monkeypatch.setattr(module, name, address)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert all(download.url is None or download.url.startswith(address) for download in public_sets.downloads())
        yield state
        server.shutdown()


def test_what_is_fetched_can_be_scored_and_the_rest_is_named(command, publishers):
    status, printed = command("fetch", "published")
    by_hand = re.findall(r"By hand: data/(\w+)", printed)
    assert status == 0 and set(by_hand) == {"imagenet", "flickr30k", "sharegpt4v", "docci", "dci"}
    for name, benchmark in load_config("published").benchmarks.items():
        assert benchmark.path.split("/")[0] in by_hand or len(read_benchmark(benchmark.under(Path("data")))) == 3, name
    publishers.asked.clear()
    assert (
        command("fetch", "published")[0] == 0 and not publishers.asked and not any(Path("data/.downloads").glob("*/"))
    )


def test_the_papers_files_get_their_sets_and_are_told_of_their_weights(command, publishers):
    assert "By hand: weights/longclip-B.pt is missing" in command("fetch", "paper/hyfl_b16")[1]
    assert command("fetch", "paper/hanclip_clip_b32")[0] == 0
    assert len(snapshot(Path("data/sugarcrepe"))) == 3 and len(snapshot(Path("data/ccneg"))) == 1 + 9


def test_the_two_cuts_of_coco_are_built_and_go_on_after_a_lost_photo(command, publishers, monkeypatch):
    monkeypatch.setattr(subsets, "CAPTIONED", 2)
    *_, last = photos = sorted(address for address in publishers.files if address.startswith("/train2017"))
    lost = publishers.files.pop(last)
    assert "coco_captioned could not be got" in command("fetch", "coco")[0] and not Path("data/coco_captioned").exists()
    publishers.files[last] = lost
    assert command("fetch", "coco")[0] == 0
    assert sum(address in photos[:-1] for _, address, _ in publishers.asked) <= 2 + 2  # once for each cut

    theirs = {Path(record.image).name: record for record in read_records("data/coco/annotations/captions_val2017.json")}
    captioned, labelled = (read_records(f"data/coco_{cut}/train.jsonl") for cut in ("captioned", "labelled"))
    assert (len(captioned), len(labelled)) == (2, 3)
    for row in captioned:
        assert row.captions == theirs[Path(row.image).name].captions[:1] and Image.open(row.image).size == (320, 240)
    for row in labelled:
        assert row.objects == theirs[Path(row.image).name].objects and not row.captions
        assert Image.open(row.image).size == (256, 256)


def test_long_captions_are_built_for_the_listed_photos(command, publishers, monkeypatch):
    ids = sorted(int(Path(address).stem) for address in publishers.files if address.startswith("/train2017"))
    listed = {name: ids[:2] if name.endswith("train") else ids[2:] for name in subsets.photo_ids()}
    monkeypatch.setattr(subsets, "photo_ids", lambda: listed)
    spoken = [{"image_id": str(id), "caption": f"{text} {id}"} for text in ("we can see", "see") for id in ids]
    served = {
        "coco_val_captions.jsonl": "\n".join(map(json.dumps, spoken)),
        "GPT-4o.json": json.dumps({f"{id:012}.jpg": f"Written {id}." for id in ids}),
        "gt-gpt4v-prefer.json": json.dumps({f"{id:012}": [f"Detailed {id}."] for id in ids}),
    }
    for download in public_sets.downloads():
        if (name := Path(download.url or "").name) in served:
            publishers.files[urlparse(download.url).path] = served[name].encode()
    status, printed = command("fetch", "long_captions")
    assert status == 0 and "By hand" not in printed

    def described(path):
        return {int(Path(record.image).stem): record.long_captions[0] for record in read_records(f"data/{path}.jsonl")}

    assert described("coco/narratives_train") == {id: f"we can see {id}" for id in ids[:2]}
    assert described("coco/comprecap_test") == {ids[2]: f"Written {ids[2]}."}
    assert described("did_bench/long_test") == {id: f"Detailed {id}." for id in ids}
    assert read_records("data/coco/narratives_test.jsonl")[0].captions


def test_no_listed_photo_both_trains_and_tests():
    ids = subsets.photo_ids()
    assert not {*ids["narratives_train"], *ids["comprecap_train"]} & {*ids["narratives_test"], *ids["comprecap_test"]}


def test_sizes_come_first_and_a_dry_run_downloads_nothing(command, publishers):
    publishers.files["/zips/val2017.zip"] += bytes(2_500_000)
    assert "data/coco/val2017: 2.5 MB" in command("fetch", "published", "--dry-run")[1]
    assert {method for method, _, _ in publishers.asked} == {"HEAD"} and not Path("data").exists()


def test_a_download_goes_on_from_its_last_byte_and_leaves_the_users_copy(command, publishers):
    Path("data/.downloads/coco-val2017").mkdir(parents=True)
    Path("data/.downloads/coco-val2017/val2017.zip").write_bytes(publishers.files["/zips/val2017.zip"][:100])
    Path("data/cifar10/test/cat").mkdir(parents=True)
    assert command("fetch", "published")[0] == 0
    assert ("GET", "/zips/val2017.zip", 100) in publishers.asked and len(snapshot(Path("data/coco/val2017"))) == 3
    assert not snapshot(Path("data/cifar10"))


@pytest.mark.parametrize(("address", "path"), [("/voc.tar", "VOCdevkit"), ("/zips/val2017.zip", "coco/val2017")])
@pytest.mark.parametrize("fault", ["gone", "damaged"])
def test_one_that_fails_is_named_and_can_be_tried_again(command, publishers, address, path, fault):
    whole = publishers.files.pop(address)
    publishers.files |= {address: bytes(len(whole))} if fault == "damaged" else {}
    assert re.match(f"Error: {path}.* could not be got from", command("fetch", "published")[0])
    assert Path("data/Urban1k").is_dir() and not Path("data", path).exists()
    publishers.files[address] = whole
    assert command("fetch", "published")[0] == 0 and len(snapshot(Path("data", path))) == 3


def address_of(publishers, ending):
    return next(address for address in publishers.files if address.endswith(ending))


def fetch_only(ending, root):
    """Fetch the downloads whose first output ends so."""
    public_sets.fetch(root, [x for x in public_sets.downloads() if x.outputs[0].endswith(ending)])


@pytest.mark.parametrize("fault", [503, 429, "hang up"])
def test_passing_faults_are_retried(command, publishers, fault):
    publishers.faults = {(method, address): [fault] * 2 for method in ("HEAD", "GET") for address in publishers.files}
    assert command("fetch", "published")[0] == 0 and command("fetch", "coco")[0] == 0
    assert len(read_records("data/coco_captioned/train.jsonl")) == len(snapshot(Path("data/hierarcaps/test_imgs"))) == 3


def test_google_drive_is_asked_again(publishers, tmp_path, monkeypatch):
    faults, download = [ConnectionError("reset")], public_sets.gdown.download

    def flaky(**options):
        if faults:
            raise faults.pop()
        download(**options)

    monkeypatch.setattr(public_sets.gdown, "download", flaky)
    fetch_only("rephrased.csv", tmp_path / "data")
    assert len(snapshot(tmp_path / "data/negbench")) == 4


@pytest.mark.parametrize(("status", "requests"), [(503, 6), (404, 1)])
def test_a_lasting_fault_is_reported(publishers, tmp_path, status, requests):
    publishers.faults["GET", "/zips/val2017.zip"] = [status] * 100
    with pytest.raises(HyplibError, match=str(status)):
        fetch_only("coco/val2017", tmp_path / "data")
    assert publishers.asked.count(("GET", "/zips/val2017.zip", 0)) == requests


@pytest.mark.parametrize(
    ("ending", "output"),
    [
        (f"plain_text/{SHARD}", f"cifar10/test/{SHARD}"),
        ("ccneg_preprocessed.pt", "ccneg/ccneg_preprocessed.pt"),
        ("replace_att.json", "sugarcrepe/replace_att.json"),
        ("hierarcaps_test.csv", "hierarcaps/test_imgs"),
        (".jpg", "hierarcaps/test_imgs"),
    ],
)
def test_what_is_not_the_file_is_never_kept(publishers, tmp_path, ending, output):
    fetch_only(output, tmp_path / "expected")
    address = address_of(publishers, ending)
    answers = [LOGIN_PAGE, b'{"error": "sign in"}', b"Access denied, sorry", b""]
    for answer, methods in product(answers, [["HEAD", "GET"], ["GET"]]):
        publishers.faults = {(method, address): [answer] for method in methods}
        with pytest.raises(HyplibError, match="login page"):
            fetch_only(output, tmp_path / "data")
        assert not (tmp_path / "data" / output).exists()
    fetch_only(output, tmp_path / "data")
    assert sorted(snapshot(tmp_path / "data").values()) == sorted(snapshot(tmp_path / "expected").values())


def test_a_file_is_not_appended_to_a_login_page_or_mixed_with_a_killed_jobs_files(publishers, tmp_path):
    work = tmp_path / "data/.downloads"
    for file in (
        "ccneg-ccneg_preprocessed.pt/ccneg_preprocessed.pt",
        "hierarcaps-test_imgs/arrived/test_imgs/.a.partial/a",
    ):
        (work / file).parent.mkdir(parents=True)
        (work / file).write_bytes(LOGIN_PAGE)
    fetch_only((".pt", "test_imgs"), tmp_path / "data")
    expected = publishers.files[address_of(publishers, ".pt")]
    assert (tmp_path / "data/ccneg/ccneg_preprocessed.pt").read_bytes() == expected
    assert len(snapshot(tmp_path / "data/hierarcaps/test_imgs")) == 3


def test_two_fetches_take_turns(publishers, tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(fetch_only, [("Urban1k", "val2017", "test_imgs", ".pt")] * 2, [tmp_path / "data"] * 2))
    downloaded = [address for method, address, _ in publishers.asked if method == "GET"]
    assert len(downloaded) == len(set(downloaded)) and len(snapshot(tmp_path / "data/coco/val2017")) == 3
