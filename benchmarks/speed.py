"""Times hyplib beside the baseline: python benchmarks/speed.py ROOT, with ROOT laid out as for params/photos.yaml."""

import argparse
import os
import resource
import tempfile
from pathlib import Path

import baseline
import torch
import torch.nn.functional as F
from steps import our_step, paper_recipe, seconds, stock_step

import hyplib
from hyplib import geometry
from hyplib.data.readers import read_records
from hyplib.evaluation.ranking import Products, first_hit_ranks
from hyplib.models.lift import Lift


def row(work, theirs, ours):
    print(f"| {work} | {theirs:.3g} s | {ours:.3g} s | {theirs / ours:.2f} |", flush=True)


def recall(root, repeats):
    lift, count = Lift("lossless", 512), 31_783
    images, texts = (
        lift.ranking_vectors(lift(torch.randn(n, 512), "text"), query)
        for n, query in ((count, False), (5 * count, True))
    )
    owners, peak = torch.arange(5 * count) // 5, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    now = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1024
    ours = seconds(lambda: first_hit_ranks(Products(texts, images), torch.arange(5 * count), owners), 1, warm_up=0)
    extra = (max(peak, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) - now) / 1e6
    texts, images, product = (
        texts[:, :512].contiguous(),
        images[:, :512].contiguous(),
        torch.empty(5 * count // 185, count),
    )
    bare = seconds(lambda: [torch.mm(part, images.T, out=product) for part in texts.chunk(185)] and None, 1, warm_up=0)
    row(f"Recall, 31,783 x 158,915, against the bare product (at most {extra:.2f} GB more)", bare, ours)


def distance(root, repeats):
    u, v = (torch.randn(1024, 512).div(512**0.5).requires_grad_() for _ in range(2))
    k = torch.tensor(1.0, requires_grad=True)

    works = (
        lambda: geometry.pairwise_distance(u, v, k),
        lambda: baseline.pairwise(baseline.exp_map(u, k), baseline.exp_map(v, k), k),
        lambda: F.normalize(u) @ F.normalize(v).T,
    )
    # In turns, so that a busy moment of the machine slows all three alike.
    rounds = [[seconds(lambda f=f: f().sum().backward(), 3) for f in works] for _ in range(30 * repeats)]
    ours, textbook, cosine = torch.tensor(rounds).median(0).values.tolist()
    row("`pairwise_distance` with backward, against the textbook form", textbook, ours)
    row("the same, against cosine", cosine, ours)


def text(root, repeats):
    records = read_records(root / "coco/annotations/captions_test.json", root / "coco")
    captions = [caption for record in records for caption in record.captions][:1000]
    stock, model = baseline.Stock("ViT-B-32", "cpu"), hyplib.load("ViT-B-32:random", "cpu")
    stock.model.eval()
    stock.encode_text(captions[:8])
    times = (seconds(lambda m=m: m.encode_text(captions), 1, warm_up=0) for m in (stock, model))
    row("`encode_text`, B/32, 1,000 COCO captions, cold cache", *times)


def hanclip(root, repeats):
    records = [record for record in read_records(root / "coco/objects_train.csv", root / "coco") if record.objects]
    records = records[: 64 * (repeats + 1)]
    recipe = paper_recipe("hanclip", records)
    theirs = seconds(stock_step(recipe, "ViT-B-32", "cpu"), repeats)
    row("HANCLIP step, B/32, text LoRA, batch 64", theirs, seconds(our_step(recipe, "ViT-B-32", "cpu"), repeats))
    cached = seconds(our_step(recipe, "ViT-B-32", "cpu", cached_images=True), repeats)
    row("the same with images cached", theirs, cached)
    control = our_step(paper_recipe("hanclip", records, geometry="euclidean"), "ViT-B-32", "cpu", cached_images=True)
    row("the same, against its Euclidean control", seconds(control, repeats), cached)


def hyfl(root, repeats):
    records = read_records(root / "coco/long_train.jsonl")

    def timed(make, **changes):
        return seconds(make(paper_recipe("hyfl", records, batch_size=8, **changes), "ViT-B-16", "cpu"), repeats)

    ours, control = timed(our_step), timed(our_step, geometry="euclidean")
    row("HyFL step, B/16, both towers, 248 positions, batch 8", timed(stock_step), ours)
    row("the same, against its Euclidean control", control, ours)
    row("its hyperbolic twin, against the control", control, timed(our_step, entailment_weight=0, entropy_weight=0))


if __name__ == "__main__":
    works = {work.__name__: work for work in (recall, distance, text, hanclip, hyfl)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--only", nargs="+", choices=works, default=list(works))
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    print(
        f"torch {torch.__version__}, {torch.get_num_threads()} threads\n\n"
        "| Work | Reference | hyplib | Speed-up |\n|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as os.environ["HYPLIB_CACHE"]:
        for name in arguments.only:
            works[name](arguments.root, arguments.repeats)
