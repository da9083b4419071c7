"""Every way in, on a pretend GPU. The notebooks are in test_notebook_runs.py."""

import inspect
import json
import sqlite3
import textwrap
from pathlib import Path

import open_clip
import pytest
import torch
from folders import score
from pretend_gpu import pretend_gpu
from safetensors.torch import load_file
from tiny import tiny_siglip
from torch.utils._python_dispatch import TorchDispatchMode

import hyplib
from hyplib.data.readers import read_records
from hyplib.evaluation.catalogue import TASKS
from hyplib.models import blocks, cached_tower, checkpoint, towers
from hyplib.training import loop
from hyplib.training.recipes import RECIPES

SCENES = {"root": None, "scenes": {"train": 8, "test": 4}}


@pytest.fixture
def gpu(parameters, monkeypatch, tmp_path):
    monkeypatch.setenv("HYPLIB_CACHE", str(tmp_path / "cache"))
    parameters["device"] = "auto"
    with pretend_gpu() as mode:
        yield mode


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x, host: x + host,
        lambda x, host: torch.cat([x[:1], host]),
        lambda x, host: torch.stack([x.sum(), host.sum()]),
        lambda x, host: host[x.long()],
        lambda x, host: torch.nn.Linear(2, 2)(x),
        lambda x, host: torch.nn.Linear(2, 2).to("cuda")(host),
        lambda x, host: x + host.to("cuda:1"),
        lambda x, host: (x * 2).view(1, 2).numpy(),
    ],
)
def test_it_refuses_what_a_gpu_refuses(gpu, mistake):
    with pytest.raises((RuntimeError, TypeError), match=r"same device|to numpy"):
        mistake(torch.ones(2, device="cuda"), torch.ones(2))


def test_it_allows_what_a_gpu_allows(gpu):
    x, host = torch.ones(2).to("cuda"), torch.ones(2)
    assert (x[host.long()] * host.sum()).device == torch.device("cuda:0")
    assert (host.copy_(x) + x.cpu()).numpy().tolist() == [2, 2]


@pytest.mark.parametrize(
    ("module", "owner", "name", "copy", "forgotten"),
    [
        (blocks, "Layout", "__init__", "to_device(x, device)", "x"),
        (towers, "ImageTower", "stem", "to_device(torch.stack(pixels), self.device)", "torch.stack(pixels)"),
        (cached_tower, "CachedTower", "fetch", ".to(self.tower.device, torch.float32)", ""),
        (loop, "", "constants", "to_device(tensor, teacher.device)", "tensor"),
    ],
)
def test_it_catches_a_forgotten_copy(gpu, make_run, monkeypatch, module, owner, name, copy, forgotten):
    owner = getattr(module, owner, module)
    source, broken = textwrap.dedent(inspect.getsource(getattr(owner, name))), {}
    assert copy in source
    exec(source.replace(copy, forgotten), vars(module).copy(), broken)
    monkeypatch.setattr(owner, name, broken[name])
    with pytest.raises(RuntimeError, match="same device"):
        for _ in range(2):  # the second time, the photos' features come from the cache
            score(make_run(force=True), "hyfl", "short")


@pytest.mark.parametrize("geometry", ["hyperbolic", "euclidean"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_learns_what_it_learns_on_the_processor(make_run, tmp_path, recipe, geometry):
    settings = {"steps": 2, "batch_size": 4, "micro_batch_size": 3, "geometry": geometry, "lr": 1e-4}
    settings |= {"dimension": 2, "contrast_weight": 1, "cone_weight": 1} if recipe == "hierarchy" else {}
    shared = {"data": SCENES} if recipe == "hierarchy" else {}
    expected = make_run(**shared).log(recipe, **settings)
    with pretend_gpu():
        run = make_run(**shared, device="cuda", force=True, trainer={"precision": "fp32"})
        model = run.model(recipe, **settings)
        assert model.history["device"] == "Pretend GPU" and model.encode_text("a dog").is_cuda
    assert model.history["log"] == [pytest.approx(row, rel=2e-3, abs=1e-4) for row in expected]


def test_training_resumes_and_validates_in_bf16(gpu, make_run, monkeypatch, tmp_path):
    settings = {"data": {"validation": "test.jsonl"}, "hyfl": {"steps": 3, "towers": "both", "tuning": "full"}}
    settings["trainer"] = {"save_every": 1, "activation_checkpointing": True}
    alone, save = make_run(**settings, out=str(tmp_path / "alone")), checkpoint.save_resume
    assert alone.model("hyfl").history["bf16"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(checkpoint, "save_resume", lambda *arguments: save(*arguments) or 1 / 0)
        make_run(**settings).model("hyfl")
    assert "validation_t2i_r1" in make_run(**settings).log("hyfl")[-1]
    found, expected = (load_file(tmp_path / name / "hyfl/model.safetensors") for name in ("run", "alone"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_runs_bf16_features_are_not_served_as_float32(make_run, backbone, monkeypatch, tmp_path):
    monkeypatch.setenv("HYPLIB_CACHE", str(tmp_path / "cache"))
    photos = [record.image for record in make_run().items("short")]
    expected = hyplib.load(backbone, "cpu").image_features(photos)
    with pretend_gpu():
        run = make_run(device="auto")
        assert run.compare("02_table", "", {"pretrained": {}}, ["short"]).bf16.all()
        found = run.pretrained().image_features(photos).cpu()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


def test_every_task_scores_as_on_the_processor(make_run, backbone, scenes, tmp_path):
    from layouts import LAYOUTS, write_layouts

    write_layouts(root := tmp_path / "layouts", 3)
    run = make_run(data=SCENES, hierarchy={"steps": 1})
    hyfl, depth = (run.train(run.job(name)) for name in ("hyfl", "hierarchy"))
    test, chains = scenes / "test.jsonl", run.data.benchmark("hierarchy").path

    def published(name):
        return {"data" if key == "path" else key: str(root / path) for key, path in LAYOUTS[name].items() if path}

    cases = [
        *((hyfl, "retrieval", {"data": scenes / "negated.jsonl", "scorer": x}) for x in ("clauses", "entailment")),
        (depth, "retrieval", {"data": test}),
        (hyfl, "long-retrieval", {"data": test, "perturb": "drop50", "perturbation_seeds": 1}),
        (backbone, "long-retrieval", {"data": scenes / "far.jsonl", "overflow": "windows", "limit": 4}),
        (hyfl, "text-retrieval", published("coco")),
        *((hyfl, "originals", {"data": test, "perturb": "drop50", "scorer": x}) for x in ("cosine", "entailment")),
        (hyfl, "mcq", {"data": scenes / "mcq.csv"}),
        (tiny_siglip(tmp_path / "siglip"), "mcq", {"data": scenes / "mcq.csv", "scorer": "clauses"}),
        (hyfl, "hard-negatives", published("sugarcrepe-replace")),
        (hyfl, "negation-pairs", {"data": test}),
        (hyfl, "classification", published("cifar10") | {"prompts": ["a {}", "the {}"]}),
        (depth, "hierarchy", {"data": chains, "limit": 6}),
        *((backbone, "hierarchy", {"data": chains, "limit": 6, "scorer": x}) for x in ("words", "gromov")),
        (hyfl, "taxonomy", {"data": chains, "limit": 6, "prompts": ["{}"]}),
        (hyfl, "composed", published("fashioniq")),
        (hyfl, "sketch", published("sketchy")),
    ]
    assert {task for _, task, _ in cases} == set(TASKS)
    for model, task, options in cases:
        expected = hyplib.evaluate(model, task, device="cpu", **options).metrics
        with pretend_gpu() as gpu:
            found = hyplib.evaluate(model, task, **options).metrics
        assert found == pytest.approx(expected, abs=1e-3), (task, options)
        assert gpu.used == {0}


@pytest.mark.parametrize("recipe", ["hyfl", "hierarchy"])
def test_search_embed_and_traverse(gpu, make_run, command, scenes, recipe):
    run = make_run(data=SCENES, hierarchy={"steps": 1})
    model, photo = run.train(run.job(recipe)), scenes / "images/test_0001.png"
    assert not command("embed", model, scenes / "test.jsonl", "vectors")[0]
    for arguments in (
        ("search", model, scenes / "images", "a dog"),
        ("search", model, "vectors", "a dog without people"),
        ("search", model, "vectors", "but no cat", "--like", photo),
        ("traverse", model, photo, scenes / "test.jsonl"),
    ):
        found, expected = (json.loads(command(*arguments, "--json", "--device", x)[1]) for x in ("cuda", "cpu"))
        assert found["results"] == [pytest.approx(result, abs=1e-3) for result in expected["results"]]


@pytest.mark.parametrize("library", ["transformers", "open_clip"])
def test_export(gpu, make_run, tmp_path, library):
    from hyplib.models.export import export

    model = make_run().model("hyfl")
    export(model, tmp_path / "from_gpu", library)
    export(model.cpu(), tmp_path / "from_cpu", library)
    assert (files := list((tmp_path / "from_cpu").glob("*.safetensors")))
    assert all(file.read_bytes() == (tmp_path / "from_gpu" / file.name).read_bytes() for file in files)


@pytest.mark.parametrize("geometry", ["hyperbolic", "euclidean"])
@pytest.mark.parametrize(("preset", "recipe"), [("hyfl_b16", "hyfl"), ("hanclip_clip_b32", "hanclip")])
def test_a_papers_step_waits_for_the_device_once(gpu, make_run, monkeypatch, preset, recipe, geometry):
    from hyplib.parameters import load_config

    paper, marks, rate = load_config(f"paper/{preset}"), [], loop.learning_rate
    monkeypatch.setattr(loop, "learning_rate", lambda *arguments: marks.append(len(gpu.waits)) or rate(*arguments))
    small = {"batch_size": 4, "micro_batch_size": 2, "steps": 3, "geometry": geometry}
    make_run(**{recipe: getattr(paper, recipe).model_dump() | small}).model(recipe)
    assert gpu.waits[marks[-2] : marks[-1]] == ["backward"]


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_adapters_run_together_as_peft_runs_them_apart(dropout):
    torch.manual_seed(0)
    block = torch.nn.Module()
    block.attn = blocks.SplitAttention(torch.nn.MultiheadAttention(8, 2))
    blocks.add_adapters(block, rank=2, scale=0.3, dropout=dropout)
    layers = block.attn.q, block.attn.k, block.attn.v
    for layer in layers:
        torch.nn.init.normal_(layer.lora_B["default"].weight)
    x = torch.randn(1, 8).expand(20_000, 8)
    found, expected = blocks._run_together(layers, x), torch.cat([layer(x) for layer in layers], dim=1)
    tolerance = 0.03 if dropout else 1e-5
    torch.testing.assert_close(found.mean(0), expected.mean(0), atol=tolerance, rtol=0)
    # A mask that the three adapters shared would correlate their outputs.
    torch.testing.assert_close(found.T.cov(), expected.T.cov(), atol=tolerance, rtol=0)


def test_attention_leaves_cudnn_out(gpu, make_run, monkeypatch):
    attend, allowed = torch.nn.functional.scaled_dot_product_attention, []

    def noting(*arguments, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    make_run(trainer={"activation_checkpointing": True}).model("hyfl", towers="both", layers=None)
    assert allowed and not any(allowed) and torch.backends.cuda.cudnn_sdp_enabled()


class OperatorCount(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view  # a view launches no kernel
        return operator(*args, **(kwargs or {}))


def test_a_hanclip_step_has_no_more_operators_than_the_stock_loops(gpu, scenes, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import steps

    vision = {"image_size": 32, "patch_size": 16, "layers": 12, "width": 64}  # as deep as B/32, but thin
    config = {"embed_dim": 16, "quick_gelu": True, "vision_cfg": vision, "text_cfg": {"width": 16, "heads": 2}}
    (file := tmp_path / "thin.json").write_text(json.dumps(config))
    open_clip.add_model_config(file)
    recipe = steps.paper_recipe("hanclip", read_records(scenes / "train.jsonl"), batch_size=4)
    counts = []
    for step in steps.our_step(recipe, file, "cuda"), steps.stock_step(recipe, "thin", "cuda"):
        step()
        with OperatorCount() as counter:
            step()
        counts.append(counter.count)
    assert 1000 < counts[0] <= counts[1]


def test_a_process_touches_only_its_own_gpu(make_run, monkeypatch):
    make_run().model("contrastive", steps=0)  # Accelerate is set up, so that it does not look for other processes
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    for device in ("auto", "cuda", "cuda:0"):
        with pretend_gpu(count=4) as gpu:
            make_run(device=device, force=True).model("hyfl")
        assert gpu.used == {2}


def test_more_processes_than_gpus_are_refused(gpu, make_run):
    with pytest.raises(hyplib.HyplibError, match="processes is 2, but PyTorch sees 1 GPU"):
        make_run(trainer={"processes": 2}).model("hyfl")


def test_running_out_of_memory_names_the_setting(gpu, make_run, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(loop, "backward", full)
    with pytest.raises(hyplib.HyplibError, match=r"hyfl\.micro_batch_size below 8"):
        make_run().model("hyfl")


def test_a_gpu_caches_only_finished_features_of_photos(gpu, make_run, tmp_path):
    (run := make_run(hyfl={"lift": "paper"})).model("hyfl")
    assert not (tmp_path / "cache/features-v1.sqlite").exists()
    score(run, "hyfl", "long")
    with sqlite3.connect(tmp_path / "cache/features-v1.sqlite") as database:
        assert database.execute("SELECT count(*) FROM features").fetchone() == (len(run.items("long")),)
