"""Unfinished and refused downloads, with the hub's own client against a small hub on this machine."""

import hashlib
import json
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from safetensors import torch as safetensors
from tiny import tiny_siglip

from hyplib import load
from hyplib.errors import HyplibError
from hyplib.files import read_json
from hyplib.models.checkpoint import save

COMMIT = "0" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    tiny_siglip(tmp_path / "model")
    files = {file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()}
    cached = tmp_path / "cache" / "models--someone--siglip"
    state = SimpleNamespace(refused={}, asked=[], newest=COMMIT, cached=cached, snapshot=cached / "snapshots" / COMMIT)

    state.main, state.files = COMMIT, {COMMIT: files}

    class Hub(BaseHTTPRequestHandler):
        def answer(self):
            state.asked.append(self.path)
            commit = next((part for part in self.path.split("/") if len(part) == 40), state.main)
            files = state.files.get(commit, {})
            listing = [
                {"type": "file", "path": k, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
                for k, x in files.items()
            ]
            about = listing if "/tree/" in self.path else {"id": "someone/siglip", "sha": state.newest}
            body = json.dumps(about).encode() if self.path.startswith("/api") else files.get(self.path.split("/")[-1])
            status = next((status for part, status in state.refused.items() if part in self.path), 200 if body else 404)
            body = body if status == 200 else b""
            self.send_response(status)
            for header in {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit}.items():
                self.send_header(*header)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_GET = do_HEAD = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield state
        server.shutdown()


@pytest.mark.parametrize(
    "lost", ["config.json", "tokenizer_config.json", "preprocessor_config.json", "model.safetensors"]
)
def test_an_unfinished_download_resumes(hub, lost):
    fingerprint = load("someone/siglip").fingerprint()
    (hub.snapshot / lost).resolve().unlink()
    (hub.snapshot / lost).unlink(missing_ok=True)
    shutil.rmtree(hub.cached / "trees", ignore_errors=True)  # older clients keep no list of what is due
    hub.asked.clear()
    assert load("someone/siglip").fingerprint() == fingerprint
    assert {path.split("/")[-1] for path in hub.asked if "/resolve/" in path} == {lost}
    hub.asked.clear()
    assert load("someone/siglip").backbone.downloadable and not hub.asked


def test_all_files_come_from_the_commit_of_the_configuration(hub):
    hub.newest = "1" * 40
    hub.refused = {hub.newest: 404}  # a mirror that knows of a commit, and does not hold it
    assert load("someone/siglip").backbone.downloadable
    assert [folder.name for folder in hub.snapshot.parent.iterdir()] == [COMMIT]


@pytest.mark.parametrize("status", [401, 403, 404])
@pytest.mark.parametrize("part", ["someone", "config.json", "model.safetensors"])
def test_a_refusal_is_named_and_does_not_last(hub, status, part):
    hub.refused = {part: status}
    with pytest.raises(HyplibError, match=f"someone/siglip .*{status}"):
        load("someone/siglip")
    hub.refused = {}
    assert load("someone/siglip").backbone.downloadable


def test_a_refusal_is_named_for_open_clip_too(hub):
    hub.refused = {"/": 403}
    with pytest.raises(HyplibError, match=r"ViT-B-32:laion2b_s34b_b79k .*403"):
        load("ViT-B-32:laion2b_s34b_b79k")
    assert hub.asked


def test_a_checkpoint_loads_by_its_backbones_commit(hub, tmp_path):
    model = load("someone/siglip")
    save(model, tmp_path / "saved")
    assert read_json(tmp_path / "saved/hyplib.json")["backbone"]["commit"] == COMMIT
    newer = {key: value + 1 for key, value in safetensors.load(hub.files[COMMIT]["model.safetensors"]).items()}
    hub.main = hub.newest = "2" * 40
    hub.files[hub.main] = hub.files[COMMIT] | {"model.safetensors": safetensors.save(newer)}
    shutil.rmtree(hub.cached)  # as on another machine, after the hub's model has changed
    assert load("someone/siglip").fingerprint() != model.fingerprint() == load(tmp_path / "saved").fingerprint()
