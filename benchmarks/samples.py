"""Training rows for the benchmarks: each with a file and a caption of its own, about as long as the papers' are."""

import io
import json
import random

import numpy as np
from PIL import Image

LONG_WORDS = 150  # ShareGPT4V's captions have about so many
THINGS = "dog cat bus kite boat chair horse clock table woman child street window tree plate bicycle".split()  # noqa: SIM905
QUALITIES = "red small wooden bright old striped quiet tall green round".split()  # noqa: SIM905
LINKS = ("stands beside", "is seen behind", "lies to the left of", "casts a shadow on", "can be made out above")


def _drawn(count=64):
    """Noise at three scales, which at 640 x 480 takes about as many bytes as a COCO photo."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        noise = (Image.fromarray(rng.integers(0, 256, (3 * n, 4 * n, 3), dtype=np.uint8)) for n in (2, 12, 100))
        coarse, middle, fine = (layer.resize((640, 480)) for layer in noise)
        Image.blend(Image.blend(coarse, middle, 0.4), fine, 0.3).save(file := io.BytesIO(), "JPEG", quality=92)
        yield file.getvalue()


def _sentence(rng):
    first, second = (f"{rng.choice(QUALITIES)} {thing}" for thing in rng.sample(THINGS, 2))
    return f"A {first} {rng.choice(LINKS)} the {second}."


def write_rows(folder, rows, root=None):
    """Write folder/train.jsonl. With the `root` of params/photos.yaml, photos and long captions are real."""
    rng = random.Random(0)
    if root:
        photos = [path.read_bytes() for path in sorted((root / "coco/val2017").glob("*.jpg"))[:rows]]
        lines = (root / "coco/long_train.jsonl").read_text("utf-8").splitlines()
        texts = [json.loads(line)["long_caption"] for line in lines]
    else:
        photos, texts = list(_drawn()), [" ".join(_sentence(rng) for _ in range(8)) for _ in range(rows)]
    with (folder / "train.jsonl").open("w") as file:
        for row in range(rows):
            (folder / f"{row}.jpg").write_bytes(photos[row % len(photos)] + str(row).encode())  # decoders stop before
            words = f"{row}: {' '.join(rng.choices(texts, k=4))}".split()[
                : rng.randint(LONG_WORDS - 50, LONG_WORDS + 50)
            ]
            caption = _sentence(rng)
            cells = {
                "caption": caption,
                "negative_caption": caption.replace(" the ", " no "),
                "long_caption": " ".join(words),
            }
            print(json.dumps({"image": f"{row}.jpg", **cells}), file=file)
