"""Models by their hub ids, and unfinished and refused downloads, with the hub's own client against a local hub."""

import hashlib
import json
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors import torch as safetensors
from test_named_model import edit_json, scores
from tiny import as_sentence_transformers, nudge, tiny_clip, tiny_open_clip_siglip, tiny_siglip

import hyplib
from hyplib import load
from hyplib.errors import HyplibError
from hyplib.files import read_json
from hyplib.models.checkpoint import save
from hyplib.models.lift import Lift

COMMIT = "0" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    tiny_siglip(tmp_path / "model")
    files = {file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()}
    cached = tmp_path / "cache" / "models--someone--siglip"
    state = SimpleNamespace(refused={}, asked=[], newest=COMMIT, cached=cached, snapshot=cached / "snapshots" / COMMIT)

    state.main, state.files = COMMIT, {COMMIT: files}
    state.busy = []  # files, or "tree" for their listing. Each entry answers one GET with a 503

    def upload(*folders):
        state.files[COMMIT] = {
            file.relative_to(folder).as_posix(): file.read_bytes() for folder in folders for file in folder.rglob("*.*")
        }

    state.upload = upload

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
            file = self.path.split("/", 5)[-1]
            body = json.dumps(about).encode() if self.path.startswith("/api") else files.get(file)
            status = next(
                (status for part, status in state.refused.items() if part in self.path), 404 if body is None else 200
            )
            wanted = "tree" if "/tree/" in self.path else file
            if self.command == "GET" and wanted in state.busy:
                state.busy.remove(wanted)
                status = 503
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
        monkeypatch.setattr("tenacity.nap.time.sleep", lambda _: None)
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


@pytest.mark.parametrize("busy", [["config.json", "lift.json", "model.safetensors"], ["tree"], ["tree"] * 4])
def test_a_busy_hub_is_asked_again(hub, tmp_path, busy):
    model = load(tmp_path / "model")
    model.lift = Lift("paper", model.width)
    hyplib.export(model, tmp_path / "mine")
    hub.upload(tmp_path / "mine")
    hub.busy = list(busy)
    assert load("me/mine").curvature == 1 and not hub.busy


def downloaded(hub):
    return {path.split("/", 5)[-1] for path in hub.asked if "/resolve/" in path} & hub.files[COMMIT].keys()


def published(model, folder, format):
    """The model as its library would publish it, with none of hyplib's files."""
    hyplib.export(model, folder, format)
    (folder / "lift.json").unlink()
    (folder / "trained_on.npy").unlink()
    return folder


@pytest.mark.parametrize(
    ("name", "formats", "weights"),
    [
        ("hf-hub:someone/clip", ["open_clip"], "open_clip_model.safetensors"),
        ("someone/clip", ["open_clip"], "open_clip_model.safetensors"),
        ("hf-hub:someone/clip", ["transformers"], "model.safetensors"),
        ("hf-hub:someone/clip", ["open_clip", "transformers"], "open_clip_model.safetensors"),  # as LAION's are
        ("someone/clip", ["open_clip", "transformers"], "model.safetensors"),
    ],
)
def test_a_repository_loads_from_one_copy_of_its_weights(hub, backbone, tmp_path, name, formats, weights):
    model = load(backbone)
    hub.upload(*(published(model, tmp_path / format, format) for format in formats))
    torch.testing.assert_close(load(name).encode_text("a dog"), model.encode_text("a dog"))
    assert {file for file in downloaded(hub) if "safetensors" in file} == {weights}
    hub.asked.clear()
    assert load(name).backbone.commit == COMMIT and not hub.asked


def test_timms_configuration_beside_open_clips_is_passed_over(hub, backbone, tmp_path):
    hub.upload(published(load(backbone), tmp_path / "timm", "open_clip"))
    hub.files[COMMIT]["config.json"] = b'{"architecture": "vit_base_patch32_clip_224"}'
    assert torch.equal(scores(load("timm/clip")), scores(load(backbone)))


def test_an_unsupported_architecture_is_refused_before_its_weights_come(hub, backbone, tmp_path):
    folder = published(load(backbone), tmp_path / "coca", "open_clip")
    edit_json(folder / "open_clip_config.json", model_cfg={"multimodal_cfg": {}})
    hub.upload(folder)
    with pytest.raises(HyplibError, match="is not supported"):
        load("hf-hub:someone/coca")
    assert "open_clip_model.safetensors" not in downloaded(hub)


def test_sentence_transformers_by_hub_id(hub, tmp_path):
    as_sentence_transformers(folder := tmp_path / "st")
    expected = scores(load(folder / "0_CLIPModel"))
    weights = folder / "0_CLIPModel/model.safetensors"
    torch.save(safetensors.load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    hub.upload(folder)
    assert torch.equal(scores(load("sentence-transformers/clip")), expected)


def test_an_hf_hub_backbone_is_checked_trained_and_loaded_again(hub, backbone, command, tmp_path):
    hub.upload(published(load(backbone), tmp_path / "clip", "open_clip"))
    name = "backbone=hf-hub:someone/clip_224.openai"
    assert "No file is missing" in command("run", "tiny.yaml", "--only", "02", "--set", name, "--dry-run")[1]
    assert command("train", "tiny.yaml", "contrastive", "--set", name)[0] == 0
    assert "text.token_embedding.weight" not in safetensors.load_file(tmp_path / "run/contrastive/model.safetensors")
    assert command("export", "run/contrastive", "out")[0] == 0


@pytest.mark.parametrize(
    ("make", "kind", "dimension", "format", "name"),
    [
        (tiny_clip, "paper", None, "transformers", "me/mine"),
        (tiny_open_clip_siglip, "depth", None, "transformers", "me/mine"),
        (tiny_siglip, "lossless", 4, "open_clip", "me/mine"),
        (tiny_siglip, "lossless", None, "open_clip", "hf-hub:me/mine"),
        (tiny_siglip, "paper", None, "checkpoint", "me/mine"),
    ],
)
def test_a_trained_model_by_its_hub_id_is_the_model_that_it_was(hub, tmp_path, make, kind, dimension, format, name):
    model = load(make(tmp_path / "backbone"))
    model.lift = Lift(kind, model.width, curvature=0.5, dimension=dimension)
    model.lift.unfreeze()
    nudge(model)
    model.trained_on = np.array([3, 5], np.uint64)
    if format == "checkpoint":
        save(model, tmp_path / "mine")
    else:
        hyplib.export(model, tmp_path / "mine", format)
    hub.upload(tmp_path / "mine")
    save(load(name), tmp_path / "child")
    for again in (load(name), load(tmp_path / "child")):
        torch.testing.assert_close(scores(again), scores(model), atol=1e-5, rtol=0)
        assert again.trained_on.tolist() == [3, 5]
