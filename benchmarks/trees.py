"""Time and peak memory of a map on a tree as large as Google's product taxonomy (Linux).

    python benchmarks/trees.py MODEL PHOTOS

The first 5,000 photos of the folder are used once, and then ten times each. The times leave out the model's work.
"""

import random
import resource
import sys
import time

from open_clip import IMAGENET_CLASSNAMES

import hyplib
from hyplib.data.paths import list_images
from hyplib.data.trees import Tree
from hyplib.evaluation.taxonomy import Classifier
from hyplib.plots.photo_map import PhotoMap

NODES, TOPS, LEVELS, PHOTOS = 5595, 21, 7, 5000

rng, paths = random.Random(0), [(name,) for name in IMAGENET_CLASSNAMES[:TOPS]]
while len(paths) < NODES:
    if len(parent := rng.choice(paths[: max(TOPS, len(paths) // 6)])) < LEVELS:
        paths.append((*parent, f"{rng.choice(IMAGENET_CLASSNAMES)} {len(paths)}"))

model, photos = hyplib.load(sys.argv[1]), list_images(sys.argv[2])[:PHOTOS]
classifier, vectors = Classifier(model, tree := Tree(paths)), model.index_vectors(photos)
print(f"{len(tree.paths) - 1:,} nodes, of which {len(tree.leaves):,} are leaves")
for times in (1, 10):
    started = time.process_time()
    page = PhotoMap(tree, photos * times, classifier.probabilities(vectors.repeat(times, 1)), 0.7).page
    seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{len(photos) * times:,} photos: {seconds:.0f} s, a peak of {peak:.2f} GB, a page of {len(page) / 1e6:.0f} MB"
    )
