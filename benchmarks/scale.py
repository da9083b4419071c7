"""Peak memory by batch and data size, and the start on 1.2 million rows: python benchmarks/scale.py ROOT (Linux)."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hyplib.data.readers import read_records

# Small enough to be quick, with full-size images, so that pixels or states held in memory would show.
MODEL = {
    "embed_dim": 128,
    "vision_cfg": {"image_size": 224, "patch_size": 16, "width": 128, "layers": 4},
    "text_cfg": {"width": 128, "heads": 2, "layers": 4},
}


def write_manifest(folder, photos, captions, rows):
    with (folder / f"{rows}.jsonl").open("w") as file:
        for row in range(rows):
            name = f"images/{row // 10_000}/{row}.jpg"
            if not (folder / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(photos[row % len(photos)], folder / name)
            file.write(json.dumps({"image": name, "long_caption": captions[row % len(captions)]}) + "\n")
    return f"{rows}.jsonl"


def train(label, folder, manifest, **settings):
    """`hyplib train` in a process of its own, with a cold cache."""
    out = Path(tempfile.mkdtemp(dir=folder))
    values = {"backbone": f"{folder / 'small.json'}:random", "data.root": folder, "data.train": manifest}
    settings = {
        "towers": "both",
        "tuning": "full",
        "lr": 1e-5,
        "stretch": 4,
        "micro_batch_size": 16,
        "epochs": 1,
    } | settings
    values |= {f"hyfl.{key}": value for key, value in settings.items()}
    command = [
        sys.executable,
        "-m",
        "hyplib",
        "train",
        "quick",
        "hyfl",
        f"--out={out}",
        *(f"--set={k}={v}" for k, v in values.items()),
    ]
    started = time.perf_counter()
    process = subprocess.Popen(
        command,
        env=os.environ | {"HYPLIB_CACHE": str(out / "cache"), "OMP_NUM_THREADS": "1"},
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"This failed: {command}"
    print(f"| {label} | {usage.ru_maxrss / 1e6:.2f} GB | {time.perf_counter() - started:.0f} s |", flush=True)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    captions = [record.long_captions[0] for record in read_records(root / "coco/long_train.jsonl")]
    print("| Run | Peak memory | Whole command |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "small.json").write_text(json.dumps(MODEL))
        photos = sorted(shutil.copytree(root / "coco/val2017", folder / "photos").iterdir())
        small, large = (write_manifest(folder, photos, captions, rows) for rows in (128, 1280))
        train("batch 32, 128 rows", folder, small, batch_size=32)
        train("batch 32, 1,280 rows", folder, large, batch_size=32)
        train("batch 256, 1,280 rows, 2 steps", folder, large, batch_size=256, steps=2)
        train("batch 32, 1,200,000 rows, 1 step", folder, write_manifest(folder, photos, captions, 1_200_000), steps=1)
