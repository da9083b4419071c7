"""The tasks. Each takes a scorer, data and the benchmark's settings, and gives one value an image for each metric."""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median
from typing import Any

import numpy as np
import torch

from hyplib.config import Benchmark
from hyplib.data.denials import negative
from hyplib.data.readers import passed_over, protocol_of
from hyplib.data.records import GuidedSet, Question, Record, match_ids, placeholder_keys, placeholders
from hyplib.data.trees import read_tree
from hyplib.errors import HyplibError, quoted_names
from hyplib.evaluation.hierarchy import Landscape, chain_metrics, cone_metrics
from hyplib.evaluation.prompts import class_embeddings, class_names
from hyplib.evaluation.ranking import (
    FirstCopyWins,
    Scores,
    average_precision,
    first_hit_ranks,
    target_positions,
    to_beat,
)
from hyplib.evaluation.scorers import Scorer, plain_scores
from hyplib.evaluation.statistics import Result, by_image, relative_drop, weighted_sum
from hyplib.evaluation.taxonomy import Classifier
from hyplib.text.captions import is_placeholder, normalised, perturb
from hyplib.text.negation import HELD_OUT_TEMPLATES, negated_positive

SHUFFLES = 10
LONG = 20  # words: the least that the median of long captions has


def _caption_field(records: Sequence[Record], benchmark: Benchmark) -> str:
    """A file with one kind of caption serves either retrieval task."""
    kinds = ["long_captions", "captions"] if benchmark.task == "long-retrieval" else ["captions", "long_captions"]
    return kinds[0] if any(getattr(record, kinds[0]) for record in records) else kinds[1]


def check_records(records: Sequence[Record], benchmark: Benchmark) -> None:
    """Refuse records that lack what the task needs, since leaving them out would shrink the test."""
    field = _caption_field(records, benchmark)
    needs: dict[str, tuple[str, Callable[[Record], Any]]] = {
        "text-retrieval": ("second caption", lambda record: getattr(record, field)[1 : benchmark.captions]),
        "negation-pairs": ("short caption", lambda record: record.captions),
        "classification": ("label", lambda record: record.label),
        "hierarchy": ("chain", lambda record: record.chains),
        "taxonomy": ("chain or label", lambda record: record.chains or record.label),
    }
    what, has = needs.get(benchmark.task, ("caption", lambda record: getattr(record, field)))
    if lacking := [record for record in records if not has(record)]:
        raise HyplibError(
            f"{benchmark.path}: {len(lacking)} of {len(records)} images have no {what}, which the task "
            f"{benchmark.task} needs. The first is {lacking[0].image}"
            + f" (row {lacking[0].row})" * bool(lacking[0].row)
            + ". "
            + ((len(lacking) == len(records) and passed_over(benchmark.path)) or "Give each one, or remove them.")
        )
    if benchmark.task == "long-retrieval" and field == "captions" and not benchmark.protocol:
        words = median(len(text.split()) for record in records for text in record.captions)
        letters = median(len(text) for record in records for text in record.captions)  # Chinese has no spaces
        if words < LONG and letters < 6 * LONG:
            cause = f"it has no long_caption, and its captions are short (a median of {words:g} words)"
            raise HyplibError(f"{benchmark.path}: {cause}. Use the task retrieval.")
    if benchmark.task == "taxonomy":
        read_tree(benchmark.tree or benchmark.path).truths(records)
    labels = sorted({str(record.label) for record in records}) if benchmark.task == "classification" else []
    if 2 * sum(bool(re.fullmatch(r"(?:class|label)?[\W\d_]+", x, re.IGNORECASE)) for x in labels) > len(labels):
        cause = f"its labels are numbers ({quoted_names(labels, 3)}), and a model finds a class by its name"
        raise HyplibError(f"{benchmark.path}: {cause}. Write the names, such as `cat` or `digit seven`.")


def owned_captions(records: Sequence[Record], benchmark: Benchmark) -> tuple[list[str], list[int]]:
    """The texts and the index of each one's image."""
    field = _caption_field(records, benchmark)
    pairs = [(text, i) for i, record in enumerate(records) for text in getattr(record, field)[: benchmark.captions]]
    return [text for text, _ in pairs], [owner for _, owner in pairs]


def _right_pairs(records: Sequence[Record], texts: list[str], owners: list[int], strict: bool) -> tuple[Any, ...]:
    """For `first_hit_ranks`. Beside its own image a text matches those of its group and of an equal caption."""
    if strict:
        return torch.arange(len(texts)), torch.tensor(owners)
    numbers: dict[str | int, int] = {}
    keys = list(map(normalised, texts))
    meaningless = placeholder_keys(records) | set(filter(is_placeholder, set(keys)))
    own_keys = (position if key in meaningless else key for position, key in enumerate(keys))
    captions = torch.tensor([numbers.setdefault(key, len(numbers)) for key in own_keys])
    groups = torch.tensor(match_ids(records))
    return captions, groups[owners], (captions, groups)


def _as_published(scores: Scores, texts: Sequence[str], benchmark: Benchmark) -> Scores:
    return FirstCopyWins(scores, list(map(normalised, texts))) if benchmark.protocol else scores


def retrieval(scorer: Scorer, records: list[Record], benchmark: Benchmark) -> Result:
    texts, owners = owned_captions(records, benchmark)
    images = [record.image for record in records]
    right = _right_pairs(records, texts, owners, strict=benchmark.protocol is not None)

    def recalls(queries: list[str]) -> dict[str, Any]:
        t2i, i2t = first_hit_ranks(_as_published(scorer.ranking(queries, images), queries, benchmark), *right)
        values = {f"i2t_r{k}": by_image(i2t < k, range(len(images)), len(images)) for k in (1, 5, 10)}
        values |= {f"t2i_r{k}": by_image(t2i < k, owners, len(images)) for k in (1, 5, 10)}
        both = weighted_sum([values["i2t_r1"], values["t2i_r1"]], 0.5)
        return values | {"rsum": weighted_sum(list(values.values()), 1), "r1": both}

    values, protocol = recalls(texts), scorer.protocol(texts, images)
    if found := placeholders(records):
        protocol["common_captions"] = {one["caption"]: one["images"] for one in found[:10]}
    for name in benchmark.perturbations:
        runs = [recalls([perturb(text, name, seed) for text in texts]) for seed in range(benchmark.perturbation_seeds)]
        for metric in ("i2t_r1", "t2i_r1", "r1"):
            values[f"{name}_{metric}"] = weighted_sum([run[metric] for run in runs], 1 / len(runs))
        if values["r1"].any():
            values[f"{name}_relative_drop"] = relative_drop(values["r1"], values[f"{name}_r1"])
        protocol["perturbation_seeds"] = benchmark.perturbation_seeds
    return Result(values, protocol)


def text_retrieval(scorer: Scorer, records: list[Record], benchmark: Benchmark) -> Result:
    """An image's first caption is the query, and its others are the right answers among all the texts."""
    texts, owners = owned_captions(records, benchmark)
    starts = np.flatnonzero(np.diff([-1, *owners, -1])).tolist()
    embedded = scorer.model.encode_text(texts, scorer.overflow)
    scores = plain_scores(scorer.model.lift, embedded[starts[:-1]], embedded)
    targets = [range(start + 1, stop) for start, stop in pairwise(starts)]
    positions = list(target_positions(scores, targets, starts[:-1]))
    values = {
        "map": 100 * np.array([average_precision(found) for found in positions]),
        "precision_at_r": 100 * np.array([(found <= len(found)).double().mean().item() for found in positions]),
    }
    return Result(values, scorer.protocol(texts, texts))


def multiple_choice(scorer: Scorer, questions: list[Question], benchmark: Benchmark) -> Result:
    """The true option must beat every other. With shuffled images the score shows what wording alone gives away."""
    index = {image: i for i, image in enumerate(dict.fromkeys(question.image for question in questions))}
    owners = torch.tensor([index[question.image] for question in questions])
    sizes = torch.tensor([len(question.options) for question in questions])
    asked, first = torch.arange(len(questions)).repeat_interleave(sizes), sizes.cumsum(0) - sizes
    scores = scorer.choices([question.options for question in questions], list(index))

    def correct(shown: torch.Tensor) -> np.ndarray:
        score = scores.pairs(torch.arange(len(asked)), shown[asked]).cpu()
        return (asked[score < to_beat(score[first])[asked]].bincount(minlength=len(sizes)) == sizes - 1).numpy()

    right = correct(owners)
    values = {"accuracy": by_image(right, owners, len(index))}
    for kind in sorted({question.kind for question in questions if question.kind}):
        chosen = np.array([question.kind == kind for question in questions])
        values[kind] = by_image(right[chosen], owners[chosen], len(index))
    if len(index) > 1:
        offsets = torch.randint(1, len(index), (SHUFFLES, len(owners)), generator=torch.Generator().manual_seed(0))
        shuffled = np.mean([correct((owners + offset) % len(index)) for offset in offsets], axis=0)
        values["shuffled_images"] = by_image(shuffled, owners, len(index))
        values["above_shuffled"] = values["accuracy"] - values["shuffled_images"]
    texts = [text for question in questions for text in question.options]
    return Result(values, scorer.protocol(texts, list(index)) | {"questions": len(questions)})


def held_out_triplet(record: Record) -> tuple[str, str, str]:
    """P, P' and N for a test image. P' is in wording that training never uses."""
    caption = record.captions[0]
    rng = random.Random(caption)
    return caption, negated_positive(caption, rng, HELD_OUT_TEMPLATES), negative(record, caption, rng)


def negation_pairs(scorer: Scorer, records: list[Record], benchmark: Benchmark) -> Result:
    """How often the true P' outranks the false N."""
    return multiple_choice(scorer, [Question(r.image, held_out_triplet(r)[1:]) for r in records], benchmark)


def classification(scorer: Scorer, records: list[Record], benchmark: Benchmark) -> Result:
    spellings = {normalised(label): label for label in sorted({str(record.label) for record in records})}
    labels = {label: i for i, label in enumerate(spellings)}  # "Cat" and "cat" would tie, and both be wrong
    spelt = protocol_of(benchmark).class_name
    names = list(map(spelt, spellings.values())) if spelt else class_names(list(spellings.values()))
    embedded, prompts = class_embeddings(scorer.model, names, benchmark.prompts)
    images = [record.image for record in records]
    scores = _as_published(
        plain_scores(scorer.model.lift, embedded, scorer.model.encode_image(images)), names, benchmark
    )
    right = torch.tensor([labels[normalised(str(record.label))] for record in records])
    _, ranks = first_hit_ranks(scores, right, torch.arange(len(records)))
    values = {f"top{k}": 100.0 * (ranks < k).double().numpy() for k in (1, 5)}
    return Result(values, scorer.protocol(prompts, images) | {"classes": len(labels)})


def guided_retrieval(scorer: Scorer, sets: list[GuidedSet], benchmark: Benchmark) -> Result:
    """Zero-shot: the query is the image's embedding, joined with its text's if it has one. Sets count equally."""
    model, total, start = scorer.model, sum(len(one.queries) for one in sets), 0
    values: dict[str, list[Any]] = defaultdict(list)
    for one in sets:
        queries = model.encode_image([query.image for query in one.queries])
        if any(query.text for query in one.queries):
            modifiers = model.encode_text([query.text or "" for query in one.queries], scorer.overflow)
            queries = model.join(torch.stack([queries, modifiers], dim=1))
        scores = plain_scores(model.lift, queries, model.encode_image(one.gallery))
        outcomes = defaultdict(list)
        for found in target_positions(scores, [q.targets for q in one.queries], [q.excluded for q in one.queries]):
            outcomes["map"].append(average_precision(found))
            for k in (1, 5, 10, 50):
                outcomes[f"r{k}"].append(float(found[0] <= k))
                outcomes[f"map{k}"].append(average_precision(found, k))
        for metric, outcome in outcomes.items():
            share = by_image(outcome, range(start, start + len(outcome)), total)
            values[metric].append(share)
            if len(sets) > 1:
                values[f"{one.name}_{metric}"] = [share]
        start += len(one.queries)
    texts = [query.text for one in sets for query in one.queries if query.text]
    protocol = scorer.protocol(texts, [image for one in sets for image in one.gallery])
    means = {metric: weighted_sum(shares, 1 / len(shares)) for metric, shares in values.items()}
    return Result(means, protocol | {"queries": total, "fusion": "zero-shot"})


def hierarchy(scorer: Scorer, records: list[Record], benchmark: Benchmark) -> Result:
    """HierarCaps' metrics, and ordinary retrieval on the leaves, which are the chains' most specific texts."""
    key = str if benchmark.protocol else normalised  # "Home" and "home" would tie, and one never be picked
    texts = list({key(text): text for record in records for chain in record.chains for text in chain}.values())
    images, number = [record.image for record in records], {key(text): i for i, text in enumerate(texts)}
    landscape = Landscape.of(scorer, texts, scorer.model.encode_image(images))
    chains = [[number[key(text)] for text in chain] for record in records for chain in record.chains]
    owners = [i for i, record in enumerate(records) for _ in record.chains]
    leaves = [chain[-1] for chain in chains]
    worded, scores = [texts[i] for i in leaves], plain_scores(landscape.lift, landscape.texts[leaves], landscape.images)
    right = _right_pairs(records, worded, owners, strict=benchmark.protocol is not None)
    t2i, i2t = first_hit_ranks(_as_published(scores, worded, benchmark), *right)
    both = by_image(i2t < 1, range(len(images)), len(images)), by_image(t2i < 1, owners, len(images))
    values = {"leaf_r1": weighted_sum(both, 0.5), "leaf_i2t_r1": both[0], "leaf_t2i_r1": both[1]}
    values |= cone_metrics(landscape, chains, owners) if scorer.model.lift.kind == "depth" else {}
    return Result(chain_metrics(landscape, chains, owners) | values, scorer.protocol(texts, images))


def taxonomy(scorer: Scorer, records: list[Record], benchmark: Benchmark) -> Result:
    """How right and how specific the answers of `classify` are, beside the accuracy of the best leaf."""
    classifier = Classifier(scorer.model, read_tree(benchmark.tree or benchmark.path), benchmark.prompts)
    chosen, best = classifier.outcomes(records, [benchmark.confidence, 0])
    protocol = scorer.protocol(classifier.prompts, [record.image for record in records])
    return Result(chosen | {"top1": best["right"]}, protocol | {"confidence": benchmark.confidence})
