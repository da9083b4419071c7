"""Benchmarks and metrics in plain words, and which way each metric is better."""

import re

_BENCHMARKS = {
    "long": "long captions",
    "short": "short captions",
    "negated": "negated captions",
    "far": "very long captions",
    "pairs": "true against false caption",
    "mcq": "multiple choice",
    "hierarchy": "walks to the root",
    "taxonomy": "photos on a tree",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "imagenet": "ImageNet",
    "voc-mcq": "VOC multiple choice",
    "coco": "COCO",
    "flickr30k": "Flickr30k",
    "urban1k": "Urban1k",
}
_PERTURBATIONS = {
    "drop30": "30% of the words dropped",
    "drop50": "half the words dropped",
    "no_first": "first sentence dropped",
    "shuffle": "sentences shuffled",
    "keep2": "two sentences kept",
    "keep3": "three sentences kept",
}
_METRICS = {
    "affirmed": "answers that affirm",
    "negated": "answers that deny",
    "hybrid": "answers that do both",
    "shuffled_images": "with shuffled images",
    "above_shuffled": "lead over shuffled images",
    "mistake_distance": "edges from a mistake to the truth",
    "tau": "order of levels",
    "leaf_r1": "leaf R@1",
    "map": "mean average precision",
    "precision_at_r": "R-precision",
    "rsum": "sum of recalls",
    "top1": "accuracy",
    "top5": "top-5 accuracy",
}
_RECALL_PREFIXES = {"i2t_": "image-to-text ", "t2i_": "text-to-image ", "": ""}


def benchmark_name(benchmark: str) -> str:
    return _BENCHMARKS.get(benchmark, benchmark)


def metric_name(metric: str) -> str:
    for perturbation, description in _PERTURBATIONS.items():
        if metric.startswith(f"{perturbation}_"):
            unperturbed = metric.removeprefix(f"{perturbation}_")
            return f"{metric_name(unperturbed)} with {description}"
    if recall := re.fullmatch(r"(i2t_|t2i_|)r(\d+)", metric):
        return f"{_RECALL_PREFIXES[recall[1]]}R@{recall[2]}"
    return _METRICS.get(metric, metric.replace("_", " "))


def score_name(benchmark: str, metric: str) -> str:
    return f"{benchmark_name(benchmark)}, {metric_name(metric)}"


def is_percentage(metric: str) -> bool:
    return not metric.endswith(("mistake_distance", "mean_rank", "rank_variance"))


def direction(metric: str) -> int:
    """The sign of an improvement: 1 if higher is better, -1 if lower is, and 0 for a control, where neither is."""
    if metric == "shuffled_images":
        return 0
    return -1 if re.search("relative_drop|others_in_cone|half_spaces", metric) or not is_percentage(metric) else 1
