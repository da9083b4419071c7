"""Several nodes, slow main processes, trackers, Slurm's scripts and the GPU benchmark."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from pretend_gpu import pretend_gpu
from safetensors.torch import load_file
from tiny import tiny_clip, tiny_siglip

import hyplib
from hyplib import HyplibError
from hyplib.files import read_json
from hyplib.models.checkpoint import RESUME, read_resume
from hyplib.models.devices import pick_device
from hyplib.parameters import validated
from hyplib.runs.run import Run
from hyplib.training import loop

ROOT = Path(__file__).parents[1]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
SCRIPTS = sorted((ROOT / "docs/slurm").glob("*.sbatch"))
ADDRESSES = ("10.213.0.1", "10.213.0.2")


@pytest.fixture
def two_hosts():
    """Two network namespaces, joined by a virtual cable and to nothing else."""
    names = [f"hyplib-{os.getpid()}-{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], check=False).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        commands = [f"netns add {names[1]}", f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}"]
        for name, address in zip(names, ADDRESSES, strict=True):
            commands += [
                f"-n {name} {x}" for x in (f"addr add {address}/24 dev cable", "link set cable up", "link set lo up")
            ]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def kill(processes):
    for one in [x for top in processes if top.poll() is None for x in (*psutil.Process(top.pid).children(True), top)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            one.kill()


def test_two_nodes_are_killed_resume_and_reach_the_weights_of_one_process(two_hosts, parameters, tmp_path):
    parameters["hyfl"] |= {"steps": 24, "micro_batch_size": 3, "towers": "both", "lr": 1e-3, "variants": None}
    parameters["trainer"] = {"save_every": 3, "cache": False}
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(parameters))
    resume_files = partial(tmp_path.glob, f"run/cells/*/{RESUME}")

    def start(rank):
        place = f"--nnodes=2 --node-rank={rank} --master-addr={ADDRESSES[0]} --local-addr={ADDRESSES[rank]}".split()
        command = [*TORCHRUN, *place, "-m", "hyplib", "train", tmp_path / "tiny.yaml", "hyfl"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
        return subprocess.Popen(["ip", "netns", "exec", two_hosts[rank], *command], env=environment)

    nodes, deadline = [start(0), start(1)], time.monotonic() + 600
    try:
        while not any(resume_files()) and time.monotonic() < deadline and all(node.poll() is None for node in nodes):
            time.sleep(0.01)
        kill(nodes)
        assert [node.wait() for node in nodes] == [-9, -9]
        (resume,) = resume_files()
        before = read_resume(resume)[0]["log"]
        nodes = [start(0), start(1)]
        assert [node.wait(600) for node in nodes] == [0, 0]
    finally:
        kill(nodes)
    history = read_json(tmp_path / "run/hyfl/hyplib.json")["history"]
    assert history["processes"] == 2 and 0 < len(before) < 24 and history["log"][: len(before)] == before
    alone = Run(validated(parameters | {"out": str(tmp_path / "alone")}))
    found, expected, untrained = (
        load_file(folder / "model.safetensors")
        for folder in (resume.parent, alone.train(alone.job("hyfl")), alone.train(alone.job("hyfl", steps=0)))
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert max((expected[key] - untrained[key]).abs().max() for key in expected) > 1e-2
    assert history["texts"] == alone.model("hyfl").history["texts"]


SLOW_MAIN = """
import datetime, sys, time
import torch
from hyplib import cli
from hyplib.evaluation import benchmark
from hyplib.models import checkpoint
from hyplib.store.models import Store

torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=PATIENCE))
# Only the main process calls these: with the lock, to validate, to save its state, and to save the model.
for module, name in ((Store, "claim"), (benchmark, "evaluate"), (checkpoint, "save_resume"), (checkpoint, "save")):
    pauses = iter([PATIENCE + 1])
    setattr(module, name, lambda *x, f=getattr(module, name), p=pauses: time.sleep(next(p, 0)) or f(*x))
sys.argv = ["hyplib", "train", sys.argv[1], "hanclip"]
cli.main()
""".replace("PATIENCE", "5")


def test_no_collective_waits_for_a_slow_main_process(parameters, tmp_path):
    parameters["hanclip"]["steps"], parameters["data"]["validation"] = 4, "test.jsonl"
    parameters["trainer"] = {"validate_every": 2, "save_every": 2}  # so one step does both
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(parameters))
    (tmp_path / "slow.py").write_text(SLOW_MAIN)
    launcher = [*TORCHRUN, "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launcher, tmp_path / "slow.py", tmp_path / "tiny.yaml"], check=True, timeout=600)
    assert len(read_json(tmp_path / "run/hanclip/hyplib.json")["history"]["log"]) == 4


def program(folder, name, body):
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)


@pytest.mark.skipif(os.name != "posix" or torch.cuda.is_available(), reason="pretends to have an NVIDIA driver")
@pytest.mark.parametrize("has_driver", [False, True])
def test_an_unused_card_is_named_at_the_start(make_run, monkeypatch, capsys, tmp_path, has_driver):
    program(tmp_path, "nvidia-smi" if has_driver else "other", "")
    monkeypatch.setenv("PATH", str(tmp_path))
    hyplib.models.devices._warn_unused_gpu.cache_clear()
    make_run(device="cpu")
    assert not capsys.readouterr().err
    assert make_run(device="auto").device == make_run(device="auto").device == torch.device("cpu")
    assert capsys.readouterr().err.count("can use no GPU") == has_driver
    with pytest.raises(HyplibError, match="Use auto or cpu"):
        make_run(device="cuda")


@pytest.mark.parametrize("cause", ["no kernel image is available for execution on the device", "out of memory"])
def test_a_card_is_tried_before_it_is_used(monkeypatch, capsys, cause):
    def ones(*_, device):
        raise RuntimeError(f"CUDA error: {cause}\nMore words.")

    hyplib.models.devices._warn_unused_gpu.cache_clear()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    for name in ["cuda", "cuda:0", *(["auto"] if cause == "out of memory" else [])]:
        with pytest.raises(HyplibError, match=cause):
            pick_device(name)
    if cause != "out of memory":  # a V100 or a P100, under a build for sm_75 and later
        assert pick_device("auto").type == "cpu" and cause in capsys.readouterr().err


@pytest.mark.parametrize("tiny", [tiny_clip, tiny_siglip])
def test_no_convolution_runs_since_cudnn_would_use_tf32(tiny, scenes, tmp_path):
    model = hyplib.load(tiny(tmp_path))
    model.cache.limit = 0
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model.encode_image(scenes / "images/test_0000.png")
    operations = {event.name for event in profile.events()}
    assert "aten::linear" in operations and "aten::convolution" not in operations


def test_conda_is_not_left_to_choose_torchs_build():
    *conda, pip = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    assert {name.partition("=")[0] for name in conda} == {"python", "pip", "shellcheck"}  # no library of C++
    assert {"torch", "torchvision"} <= {name.partition("==")[0] for name in pip["pip"]}


def test_compiling_stays_within_the_limit_on_graphs(make_run, monkeypatch):
    compile_, graphs = torch.compile, []

    def without_inductor(function, options=None, **others):
        return compile_(function, backend=lambda graph, _: graphs.append(options) or graph, **others)

    monkeypatch.setattr(torch, "compile", without_inductor)
    monkeypatch.setattr(torch._dynamo.config, "fail_on_recompile_limit_hit", True)
    torch.compiler.reset()
    run = make_run(trainer={"compile": True, "cache": False}, data={"validation": "test.jsonl"})
    log = run.log("hyfl", towers="both", tuning="full", layers=None, micro_batch_size=4, steps=1)
    assert len(graphs) > torch._dynamo.config.recompile_limit and "validation_t2i_r1" in log[0]
    assert all(options["fallback_random"] for options in graphs)  # benchmarks/gpu.py shows what that is for


def stopped_and_resumed(make_run, monkeypatch, tracker):
    """It stops in step 4, so that step 3 is logged twice."""
    make = partial(make_run, trainer={"tracker": tracker, "save_every": 2}, hyfl={"steps": 5})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "learning_rate", lambda _, step, steps: 1e-3 / (3 - step))
        make().model("hyfl")
    return make, make().log("hyfl")


def test_tensorboard_has_one_described_run(make_run, monkeypatch, tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata

    _, log = stopped_and_resumed(make_run, monkeypatch, "tensorboard")
    (folder,) = {path.parent for path in tmp_path.rglob("*tfevents*")}
    (events := EventAccumulator(str(folder))).Reload()
    assert [event.step for event in events.Tensors("loss")] == [row["step"] for row in log] == [1, 2, 3, 4, 5]
    stored = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    described = metadata.parse_session_start_info_plugin_data(stored).hparams
    assert (described["name"].string_value, described["lr"].number_value) == ("run/hyfl", 0.001)


def test_wandb_has_one_described_run_until_it_is_forced(make_run, monkeypatch, tmp_path):
    for name, value in (("MODE", "offline"), ("ERROR_REPORTING", "false"), ("CONFIG_DIR", str(tmp_path))):
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    runs, finish = [], wandb.Run.finish

    def noted(run, *arguments, **options):
        runs.append((run.id, run.name, run.settings.resume, run.config["lr"], run.config["seed"]))
        finish(run, *arguments, **options)

    monkeypatch.setattr(wandb.Run, "finish", noted)
    make, _ = stopped_and_resumed(make_run, monkeypatch, "wandb")
    make(force=True).model("hyfl")
    wandb.teardown()
    assert runs[0][0] == runs[1][0] != runs[2][0]
    assert {run[1:] for run in runs} == {("run/hyfl", "allow", 0.001, 0)}


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shellcheck_passes_the_scripts():
    assert len(SCRIPTS) == 2
    subprocess.run(["shellcheck", *SCRIPTS, ROOT / ".ci/run"], check=True)


@pytest.mark.skipif(os.name != "posix", reason="needs bash")
def test_the_slurm_scripts_give_commands_that_work(command, tmp_path):
    from torch.distributed.run import parse_args

    program(tmp_path, "scontrol", "echo node1; echo node2")
    for name in ("srun", "hyplib"):
        program(tmp_path, name, "printf '%s\\n' \"$@\"")
    slurm = {"JOB_ID": 7, "JOB_NODELIST": "node[1-2]", "JOB_NUM_NODES": 2, "GPUS_ON_NODE": 4, "CPUS_PER_TASK": 8}
    environment = {f"SLURM_{key}": str(value) for key, value in (slurm | {"ARRAY_TASK_ID": 1}).items()}
    environment["PATH"] = f"{tmp_path}:{os.environ['PATH']}"

    def issued(script, *arguments):
        return subprocess.check_output(["bash", script, *arguments], env=environment, text=True).splitlines()

    cell = issued(SCRIPTS[0], "tiny.yaml", "--set", "name=a")
    assert "long" in json.loads(command(*cell)[1])
    words = issued(SCRIPTS[1], "tiny.yaml", "hyfl", "--out", "my run")
    launch = parse_args(words[words.index("torchrun") + 1 :])
    assert (launch.nnodes, launch.nproc_per_node, launch.rdzv_endpoint) == ("2", "4", "node1:20007")
    assert not command(*launch.training_script_args)[0] and (tmp_path / "my run/hyfl/hyplib.json").is_file()


def test_the_gpu_benchmark_stops_itself_with_what_it_has():
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--device=cpu", "--batch=2", "--minutes=0.1"]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "compiled not run" in printed and "For the rest, add: --only" in printed


def test_the_gpu_benchmarks_checks_run_on_a_pretend_gpu(backbone, monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import gpu
    import gpu_checks

    options = gpu.parse([f"--arch={backbone.removesuffix(':random')}", "--batch=4", "--micro-batch=2", "--workers=0"])
    gpu.write_rows(tmp_path, 16)
    options.folder = tmp_path
    monkeypatch.setattr(gpu_checks, "MOST_STEPS", 1)
    monkeypatch.setattr(gpu_checks, "WARM_UP", {"hyfl": 1, "hanclip": 1})
    for name in ("init", "reset_peak_memory_stats", "max_memory_allocated", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: 2e9)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # so that it is restored
    with pretend_gpu():
        for check in ("gradients", "hyfl", "hanclip", "evaluation"):
            getattr(gpu_checks, check)(options)
        printed = capsys.readouterr().out
        assert printed.count("peak 2.0 GB") == 4 and "photos a second" in printed
        monkeypatch.setattr("hyplib.training.loop.seed_random", lambda *_: None)
        with pytest.raises(AssertionError, match="with dropout"):
            gpu_checks.gradients(options)
