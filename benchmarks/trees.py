"""Three measurements of `classify` and `map`.

    python benchmarks/trees.py outside MODEL CHOOSE.csv REPORT.csv IMAGES
    python benchmarks/trees.py specificity MODEL PHOTOS TREE
    python benchmarks/trees.py size MODEL PHOTOS

`outside` asks how often an image goes to the root of four small trees, with and without one of their classes in it.
The two manifests list COCO's `objects`. The first chooses the root's bias, and the second reports on hyplib's.
`specificity` compares `classify` with a softmax over the leaves' bare names, at equal accuracy, on labelled photos.
`size` gives the time and peak memory of a map on a tree as large as Google's product taxonomy (Linux). The first 5,000
photos of the folder are used once, and then ten times each. The times leave out the model's work.
"""

import random
import resource
import sys
import time

import numpy as np
import pandas as pd
import torch
from open_clip import IMAGENET_CLASSNAMES

import hyplib
from hyplib.config import CONFIDENCE
from hyplib.data.paths import list_images
from hyplib.data.readers import read_records
from hyplib.data.trees import Tree, read_tree
from hyplib.evaluation.prompts import class_embeddings, class_names
from hyplib.evaluation.taxonomy import LOGIT_SCALE, Classifier, answer, outcomes, root_bias
from hyplib.plots.photo_map import PhotoMap

# Four of COCO's supercategories, each with all its classes.
SMALL_TREES = {
    "animal": "bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe",
    "vehicle": "bicycle, car, motorcycle, airplane, bus, train, truck, boat",
    "food": "banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake",
    "sports": "frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, surfboard, "
    "tennis racket",
}
WANTED = pd.Series({"outside, at the root": 80, "inside, placed": 85})
NODES, TOPS, LEVELS, PHOTOS = 5595, 21, 7, 5000


def root_rates(classifiers, records, vectors, bias):
    """For each tree, the percentages of WANTED, and the number of images inside it."""
    rates = {}
    for top, classifier in classifiers.items():
        classifier.biases[0] = bias
        classes = set(SMALL_TREES[top].split(", "))
        inside = np.array([not classes.isdisjoint(record.objects) for record in records])
        placed = np.array([bool(path) for path, _ in classifier.paths(vectors, CONFIDENCE)])
        rates[top] = [100 * (~placed[~inside]).mean(), 100 * placed[inside].mean(), inside.sum()]
    table = pd.DataFrame(rates, [*WANTED.index, "images inside"]).T
    table.loc["mean"] = table.mean()
    return table


def outside(model, choosing_file, reporting_file, images):
    classifiers = {}
    for top, classes in SMALL_TREES.items():
        classifiers[top] = Classifier(model, Tree((top, name) for name in classes.split(", ")))

    records = read_records(choosing_file, images)
    vectors = model.index_vectors([record.image for record in records])
    means = {bias / 10: root_rates(classifiers, records, vectors, bias / 10).loc["mean"] for bias in range(-20, 31)}
    best = max(means, key=lambda bias: (means[bias] - WANTED).min())
    shipped = root_bias(model)
    print(f"On {len(records):,} images, a bias of {best} exceeds both aims by the most. hyplib's is {shipped}.")

    records = read_records(reporting_file, images)
    vectors = model.index_vectors([record.image for record in records])
    print(f"On {len(records):,} other images:", root_rates(classifiers, records, vectors, shipped).round(1), sep="\n")


def specificity(model, photos, tree_file):
    tree = read_tree(tree_file)
    records = read_records(photos)
    truths = tree.truths(records)
    vectors = model.index_vectors([record.image for record in records]).cpu()
    names, _ = class_embeddings(model, class_names([tree.paths[leaf][-1] for leaf in tree.leaves]), None)
    cosines = vectors @ model.lift.ranking_vectors(names, query=True).cpu().T
    methods = {
        "bare leaves": (LOGIT_SCALE * cosines.double()).softmax(1),
        "classify": torch.cat(list(Classifier(model, tree).probabilities(vectors))),
    }
    for method, probabilities in methods.items():
        curve = {}
        for confidence in np.arange(20) / 20:
            nodes, _ = answer(tree, probabilities, confidence)
            metrics = outcomes(tree, nodes.tolist(), truths)
            curve[confidence] = {name: metrics[name].mean() for name in ("right", "specificity")}
            curve[confidence]["not placed"] = 100 * (nodes == 0).double().mean().item()
        table = pd.DataFrame(curve)
        print(f"\n{method}, on {len(records):,} photos, by confidence:")
        print(table[[0, 0.5, 0.6, 0.7, 0.8, 0.9]].round(1))
        for right in (85, 90, 95, 97.5):
            found = np.interp(right, table.loc["right"], table.loc["specificity"])
            print(f"At {right}% right, the specificity is {found:.1f}.")


def size(model, folder):
    rng = random.Random(0)
    paths = [(name,) for name in IMAGENET_CLASSNAMES[:TOPS]]
    while len(paths) < NODES:
        if len(parent := rng.choice(paths[: max(TOPS, len(paths) // 6)])) < LEVELS:
            paths.append((*parent, f"{rng.choice(IMAGENET_CLASSNAMES)} {len(paths)}"))

    tree = Tree(paths)
    photos = list_images(folder)[:PHOTOS]
    classifier = Classifier(model, tree)
    vectors = model.index_vectors(photos)
    print(f"{len(tree.paths) - 1:,} nodes, of which {len(tree.leaves):,} are leaves")
    for times in (1, 10):
        started = time.process_time()
        page = PhotoMap(tree, photos * times, classifier.probabilities(vectors.repeat(times, 1)), CONFIDENCE).page
        seconds = time.process_time() - started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{len(photos) * times:,} photos: {seconds:.0f} s, a peak of {peak:.2f} GB, {len(page) / 1e6:.0f} MB")


if __name__ == "__main__":
    measurement = {"outside": outside, "specificity": specificity, "size": size}[sys.argv[1]]
    measurement(hyplib.load(sys.argv[2]), *sys.argv[3:])
