"""Are WebDataset shards as quick to train from as files? python benchmarks/shards.py [--images 100000]

It writes the same small images both ways, and trains a small model on each in a new process with an empty cache.
Then it does so from a tenth of the shards, and kills a run from shards to see that it resumes to the same weights.
"""

import argparse
import io
import json
import multiprocessing
import os
import resource
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

SHARDS = 100
STEPS = 12
BATCH_SIZE = 256
FED_BATCHES = 20
BACKBONE = f"{Path(__file__).with_name('small_clip.json')}:random"


def write_images(folder, count):
    rng = np.random.default_rng(0)
    (folder / "files").mkdir()
    with (folder / "files.jsonl").open("w") as manifest:
        for shard, keys in enumerate(np.array_split(range(count), SHARDS)):
            with tarfile.open(folder / f"{shard:03}.tar", "w") as archive:
                for key in keys:
                    noise = Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8))
                    noise.resize((64, 64)).save(image := io.BytesIO(), "JPEG")
                    caption = f"pattern number {key}"
                    (folder / f"files/{key}.jpg").write_bytes(image.getvalue())
                    print(json.dumps({"image": f"files/{key}.jpg", "caption": caption}), file=manifest)
                    for name, data in {f"{key}.jpg": image.getvalue(), f"{key}.txt": caption.encode()}.items():
                        entry = tarfile.TarInfo(name)
                        entry.size = len(data)
                        archive.addfile(entry, io.BytesIO(data))


def train(data, out, killed_at=None):
    """Runs in a process of its own. Times are CPU seconds, since a shared machine's clock is noisy."""
    os.environ |= {"HYPLIB_CACHE": f"{out}-cache", "TQDM_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    import hyplib
    from hyplib.training import loop
    from hyplib.training.batches import Batches

    figures, stream, rate = {}, Batches.stream, loop.learning_rate

    def timed_stream(batches, *arguments):
        figures["seconds to the first step"] = time.process_time() - started
        feeding = time.process_time()
        for index in range(FED_BATCHES):
            batches.load(batches.picks(index))  # all that a worker does
        figures["images a second"] = FED_BATCHES * BATCH_SIZE / (time.process_time() - feeding)
        return stream(batches, *arguments)

    Batches.stream = timed_stream
    loop.learning_rate = lambda settings, step, steps: os._exit(9) if step == killed_at else rate(settings, step, steps)
    started = time.process_time()
    model = hyplib.train("meru", data, backbone=BACKBONE, out=out, steps=STEPS, batch_size=BATCH_SIZE, min_crop=1)
    written = [path for place in (out, f"{out}-cache") for path in Path(place).rglob("*") if path.is_file()]
    figures["peak GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    figures["files written"] = len(written)
    return {name: round(value, 2) for name, value in figures.items()}, model.fingerprint()


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train, *arguments).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_images(folder, parser.parse_args().images)
        sources = {"a tenth": "{000..009}.tar", "files": "files.jsonl", "shards": "{000..099}.tar"}

        def measure(name):
            figures, fingerprint = in_new_process(folder / sources[name], folder / f"run of {name}")
            print(f"{name}: {figures}", flush=True)
            return fingerprint

        with ThreadPoolExecutor(2) as pool:  # side by side, so that both meet the same load
            weights = set(pool.map(measure, ["files", "shards"]))
        measure("a tenth")
        with suppress(BrokenProcessPool):
            in_new_process(folder / sources["shards"], folder / "killed", STEPS - 1)
        assert list(folder.glob("killed/cells/*/resume.*")), "the killed run left nothing to resume"
        _, resumed = in_new_process(folder / sources["shards"], folder / "killed")
        print(f"The weights are the same from files, from shards and after a kill: {weights == {resumed}}")
