"""Proves the CUDA path on a GPU: python benchmarks/gpu.py

It needs no data and no download: weights are random, and photos and captions are generated. Each check has a process
of its own and prints as it goes, so one that crashes or runs out of time costs only its own result.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
from samples import write_rows

# Compiling takes longest, so it comes last.
CHECKS = ("machine", "gradients", "hyfl", "hanclip", "evaluation", "resume", "processes", "notebooks", "compiled")
NOT_APPLICABLE = 77  # a check's exit status where the machine lacks what it needs


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, nargs="?", help="real photos instead, laid out as for params/photos.yaml")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--arch", help="an open_clip architecture in place of each preset's")
    for option in ("--batch", "--micro-batch", "--workers"):
        parser.add_argument(option, type=int, help="in place of the preset's")
    parser.add_argument("--minutes", type=float, default=8, help="when to stop")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS)
    return parser.parse_args(arguments)


def run_check(name, options):
    import gpu_checks

    # A spawned process would also spawn its data workers, one by one, where a user's script forks them.
    multiprocessing.set_start_method(None, force=True)
    sys.stdout.reconfigure(line_buffering=True)
    getattr(gpu_checks, name)(options)


def outcome(name, options, deadline):
    if time.monotonic() >= deadline:
        return "not run"
    process = multiprocessing.get_context("spawn").Process(target=run_check, args=(name, options))
    process.start()
    process.join(deadline - time.monotonic())
    if process.exitcode is not None:
        return {0: "passed", NOT_APPLICABLE: "not applicable"}.get(process.exitcode, "FAILED")
    for one in [*psutil.Process(process.pid).children(recursive=True), process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            one.kill()
    process.join()
    return "stopped"


if __name__ == "__main__":
    options, started, outcomes = parse(), time.monotonic(), {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        os.environ |= {"HYPLIB_CACHE": f"{temporary}/cache", "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
        options.folder = Path(temporary)
        write_rows(options.folder, max(128, 2 * (options.batch or 1024)), options.root)
        for name in dict.fromkeys(["machine", *options.only]):
            outcomes[name] = outcome(name, options, started + 60 * options.minutes - 5)  # the rest is for tidying up
            if outcomes["machine"] == "FAILED":
                sys.exit(1)
    print(f"\nAfter {time.monotonic() - started:.0f} s: {', '.join(f'{name} {x}' for name, x in outcomes.items())}.")
    if unfinished := [name for name, x in outcomes.items() if x in ("stopped", "not run")]:
        print(f"For the rest, add: --only {' '.join(unfinished)}")
    sys.exit("FAILED" in outcomes.values())
