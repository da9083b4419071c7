"""The tasks. Each takes a scorer, the benchmark's items and its settings, and returns a `Result`."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from statistics import median

import numpy as np
import torch
from torch import Tensor

from hyplib.config import Benchmark
from hyplib.data.denials import negative_caption
from hyplib.data.readers import ignored_data_hint, protocol_of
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
    tie_threshold,
)
from hyplib.evaluation.ratios import Ratios, Values, weighted_sum
from hyplib.evaluation.scorers import Scorer, plain_scores
from hyplib.evaluation.statistics import Result, by_image, relative_drop
from hyplib.evaluation.taxonomy import Classifier
from hyplib.text.captions import PERTURBATIONS, is_placeholder, normalised, perturb
from hyplib.text.negation import HELD_OUT_TEMPLATES, negated_positive

SHUFFLES = 10  # how often multiple choice is repeated with wrong images
LONG_CAPTION_WORDS = 20  # captions count as long if their median has this many


def _caption_field(records: Sequence[Record], benchmark: Benchmark) -> str:
    """The field of the records that holds the task's captions. Data with only one kind serves both retrieval tasks."""
    if benchmark.task in ("long-retrieval", "originals"):
        return "long_captions" if any(record.long_captions for record in records) else "captions"
    return "captions" if any(record.captions for record in records) else "long_captions"


def _incomplete_records(records: Sequence[Record], benchmark: Benchmark) -> tuple[str, list[Record]]:
    """The name of what the task needs of every record, and the records that lack it."""
    field = _caption_field(records, benchmark)
    match benchmark.task:
        case "text-retrieval":
            return "second caption", [r for r in records if not getattr(r, field)[1 : benchmark.captions]]
        case "negation-pairs":
            return "short caption", [r for r in records if not r.captions]
        case "classification":
            return "label", [r for r in records if not r.label]
        case "hierarchy":
            return "chain", [r for r in records if not r.chains]
        case "taxonomy":
            return "chain or label", [r for r in records if not (r.chains or r.label)]
        case _:
            return "caption", [r for r in records if not getattr(r, field)]


def _require_complete(records: Sequence[Record], benchmark: Benchmark) -> None:
    """Refuse records that lack what the task needs, since leaving them out would shrink the test."""
    needed, incomplete = _incomplete_records(records, benchmark)
    if not incomplete:
        return
    first = incomplete[0]
    row = f" (row {first.row})" if first.row else ""
    advice = "Give each one, or remove them."
    if len(incomplete) == len(records):  # the data may have it under a name that was not read
        advice = ignored_data_hint(benchmark.path) or advice
    raise HyplibError(
        f"{benchmark.path}: {len(incomplete)} of {len(records)} images have no {needed}, which the task "
        f"{benchmark.task} needs. The first is {first.image}{row}. {advice}"
    )


def _require_long_captions(records: Sequence[Record], benchmark: Benchmark) -> None:
    if benchmark.protocol or _caption_field(records, benchmark) == "long_captions":
        return
    captions = [text for record in records for text in record.captions]
    words = median(len(text.split()) for text in captions)
    characters = median(len(text) for text in captions)  # Chinese has no spaces
    if words < LONG_CAPTION_WORDS and characters < 6 * LONG_CAPTION_WORDS:
        cause = f"it has no long_caption, and its captions are short (a median of {words:g} words)"
        raise HyplibError(f"{benchmark.path}: {cause}. Use the task retrieval.")


def _require_named_labels(records: Sequence[Record], benchmark: Benchmark) -> None:
    labels = sorted({str(record.label) for record in records})
    numeric = [label for label in labels if re.fullmatch(r"(?:class|label)?[\W\d_]+", label, re.IGNORECASE)]
    if 2 * len(numeric) > len(labels):
        cause = f"its labels are numbers ({quoted_names(labels, 3)}), and a model finds a class by its name"
        raise HyplibError(f"{benchmark.path}: {cause}. Write the names, such as `cat` or `digit seven`.")


def check_records(records: Sequence[Record], benchmark: Benchmark) -> None:
    """Raise an error if the records cannot serve the benchmark's task."""
    _require_complete(records, benchmark)
    if benchmark.task == "long-retrieval":
        _require_long_captions(records, benchmark)
    elif benchmark.task == "taxonomy":
        read_tree(benchmark.tree or benchmark.path).truths(records)  # raises unless each label names one node
    elif benchmark.task == "classification":
        _require_named_labels(records, benchmark)


def _captions_and_owners(records: Sequence[Record], benchmark: Benchmark) -> tuple[list[str], list[int]]:
    """All captions in order, and the index of each one's image."""
    field = _caption_field(records, benchmark)
    texts: list[str] = []
    owners: list[int] = []
    for owner, record in enumerate(records):
        captions = getattr(record, field)[: benchmark.captions]
        texts += captions
        owners += [owner] * len(captions)
    return texts, owners


def _correct_pairs(
    records: Sequence[Record], texts: list[str], owners: list[int], strict: bool
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]:
    """The correct pairs of a text and an image, as the last three arguments of `first_hit_ranks`.

    A text matches its own image. Unless `strict`, it also matches the images of that image's group, and those that have
    an equal caption. A placeholder such as "N/A" equals no other caption.
    """
    if strict:
        return torch.arange(len(texts)), torch.tensor(owners), None
    captions = [normalised(text) for text in texts]
    placeholder_captions = placeholder_keys(records) | set(filter(is_placeholder, set(captions)))
    keys = (position if caption in placeholder_captions else caption for position, caption in enumerate(captions))
    ids: dict[str | int, int] = {}
    caption_ids = torch.tensor([ids.setdefault(key, len(ids)) for key in keys])
    group_ids = torch.tensor(match_ids(records))
    return caption_ids, group_ids[owners], (caption_ids, group_ids)


def _break_ties_as_published(scores: Scores, texts: Sequence[str], benchmark: Benchmark) -> Scores:
    """Under a published protocol, the first of several equal texts wins, as in the reference code."""
    return FirstCopyWins(scores, [normalised(text) for text in texts]) if benchmark.protocol else scores


def retrieval(scorer: Scorer, records: list[Record], benchmark: Benchmark) -> Result:
    """Image-to-text and text-to-image recall at 1, 5 and 10, and R@1 under each perturbation of the captions."""
    texts, owners = _captions_and_owners(records, benchmark)
    images = [record.image for record in records]
    correct_pairs = _correct_pairs(records, texts, owners, strict=benchmark.protocol is not None)

    def recalls(queries: list[str]) -> dict[str, Ratios]:
        scores = _break_ties_as_published(scorer.ranking(queries, images), queries, benchmark)
        t2i_ranks, i2t_ranks = first_hit_ranks(scores, *correct_pairs)
        values = {f"i2t_r{k}": by_image(i2t_ranks < k, range(len(images)), len(images)) for k in (1, 5, 10)}
        values |= {f"t2i_r{k}": by_image(t2i_ranks < k, owners, len(images)) for k in (1, 5, 10)}
        values["rsum"] = weighted_sum(list(values.values()), 1)
        values["r1"] = weighted_sum([values["i2t_r1"], values["t2i_r1"]], 0.5)
        return values

    values = recalls(texts)
    protocol = scorer.protocol(texts, images)
    if common := placeholders(records):
        protocol["common_captions"] = {entry["caption"]: entry["images"] for entry in common[:10]}
    for name in benchmark.perturbations:
        runs = [recalls([perturb(text, name, seed) for text in texts]) for seed in range(benchmark.perturbation_seeds)]
        for metric in ("i2t_r1", "t2i_r1", "r1"):
            values[f"{name}_{metric}"] = weighted_sum([run[metric] for run in runs], 1 / len(runs))
        if values["r1"].per_image.any():  # a drop from zero is undefined
            values[f"{name}_relative_drop"] = relative_drop(values["r1"], values[f"{name}_r1"])
        protocol["perturbation_seeds"] = benchmark.perturbation_seeds
    return Result(dict(values), protocol)


def text_retrieval(scorer: Scorer, records: list[Record], benchmark: Benchmark) -> Result:
    """Text-to-text retrieval. An image's first caption is the query, and its others are the targets among all texts."""
    texts, owners = _captions_and_owners(records, benchmark)
    boundaries = np.flatnonzero(np.diff([-1, *owners, -1])).tolist()  # where each image's captions start, and the end
    queries = boundaries[:-1]
    targets = [range(start + 1, stop) for start, stop in pairwise(boundaries)]
    embeddings = scorer.model.encode_text(texts, scorer.overflow, hubness=False)  # no image takes part
    scores = plain_scores(scorer.model.lift, embeddings[queries], embeddings)
    average_precisions = []
    r_precisions = []
    for positions in target_positions(scores, targets, excluded=queries):
        average_precisions.append(average_precision(positions))
        r_precisions.append((positions <= len(positions)).double().mean().item())
    values: dict[str, Values] = {
        "map": 100 * np.array(average_precisions),
        "precision_at_r": 100 * np.array(r_precisions),
    }
    return Result(values, scorer.protocol(texts, texts))


def find_originals(scorer: Scorer, records: list[Record], benchmark: Benchmark) -> Result:
    """The rank, from 1, at which a perturbed caption finds its original among all the whole captions.

    Its mean and variance are over all of the benchmark's perturbations, or by default over every kind.
    """
    texts, owners = _captions_and_owners(records, benchmark)
    ids = torch.tensor(np.unique([normalised(text) for text in texts], return_inverse=True)[1])  # equal texts are one
    encode = partial(scorer.model.encode_text, overflow=scorer.overflow, hubness=False)
    originals = encode(texts)
    seeds = range(benchmark.perturbation_seeds)

    def ranks_under(name: str, seed: int) -> np.ndarray:
        scores = scorer.between(encode([perturb(text, name, seed) for text in texts]), originals)
        return 1 + first_hit_ranks(scores, ids, ids, (ids, ids))[0].clamp_max(len(texts) - 1).numpy()

    def mean_of(outcomes: np.ndarray) -> Ratios:
        """`outcomes` is (draws, captions)."""
        return by_image(outcomes.mean(0), owners, len(records), scale=1)

    names = benchmark.perturbations or PERTURBATIONS
    ranks = {name: np.stack([ranks_under(name, seed) for seed in seeds]) for name in names}
    pooled = np.concatenate(list(ranks.values()))
    values: dict[str, Values] = {"mean_rank": mean_of(pooled), "rank_variance": mean_of((pooled - pooled.mean()) ** 2)}
    for name, draws in ranks.items():
        values[f"{name}_mean_rank"] = mean_of(draws)
        values[f"{name}_r1"] = mean_of(100 * (draws == 1))
    return Result(values, scorer.protocol(texts, texts) | {"perturbation_seeds": len(seeds)})


def multiple_choice(scorer: Scorer, questions: list[Question], benchmark: Benchmark) -> Result:
    """Accuracy, in all and by kind of question. The true option, which is the first, must beat every other.

    The control `shuffled_images` asks each question about wrong images, and so shows what wording alone gives away.
    """
    images = list(dict.fromkeys(question.image for question in questions))
    image_ids = {image: i for i, image in enumerate(images)}
    owners = torch.tensor([image_ids[question.image] for question in questions])
    option_counts = torch.tensor([len(question.options) for question in questions])
    question_of_option = torch.arange(len(questions)).repeat_interleave(option_counts)
    true_options = option_counts.cumsum(0) - option_counts
    scores = scorer.choices([question.options for question in questions], images)

    def answered_correctly(image_of_question: Tensor) -> np.ndarray:
        option_scores = scores.pairs(torch.arange(len(question_of_option)), image_of_question[question_of_option]).cpu()
        loses = option_scores < tie_threshold(option_scores[true_options])[question_of_option]
        losing_options = question_of_option[loses].bincount(minlength=len(questions))
        return (losing_options == option_counts - 1).numpy()

    correct = answered_correctly(owners)
    values: dict[str, Values] = {"accuracy": by_image(correct, owners, len(images))}
    for kind in sorted({question.kind for question in questions if question.kind}):
        of_kind = np.array([question.kind == kind for question in questions])
        values[kind] = by_image(correct[of_kind], owners[of_kind], len(images))
    if len(images) > 1:
        offsets = torch.randint(1, len(images), (SHUFFLES, len(owners)), generator=torch.Generator().manual_seed(0))
        shuffled = np.mean([answered_correctly((owners + offset) % len(images)) for offset in offsets], axis=0)
        values["shuffled_images"] = by_image(shuffled, owners, len(images))
        values["above_shuffled"] = values["accuracy"] - values["shuffled_images"]
    texts = [text for question in questions for text in question.options]
    return Result(values, scorer.protocol(texts, images) | {"questions": len(questions)})


def held_out_triplet(record: Record) -> tuple[str, str, str]:
    """HANCLIP's three texts for a test image: its caption P, a true negated caption P', and a false caption N.

    P' is in wording that training never uses.
    """
    caption = record.captions[0]
    rng = random.Random(caption)
    return caption, negated_positive(caption, rng, HELD_OUT_TEMPLATES), negative_caption(record, caption, rng)


def negation_pairs(scorer: Scorer, records: list[Record], benchmark: Benchmark) -> Result:
    """Multiple choice between the true P' and the false N of each image's `held_out_triplet`."""
    questions = [Question(record.image, held_out_triplet(record)[1:]) for record in records]
    return multiple_choice(scorer, questions, benchmark)


def _class_key(label: str) -> str:
    """The form in which two labels are one class, as "Oak tree" and "oak_tree" are."""
    return normalised(label.replace("_", " "))


def classification(scorer: Scorer, records: list[Record], benchmark: Benchmark) -> Result:
    """Zero-shot top-1 and top-5 accuracy."""
    spellings = {_class_key(label): label for label in sorted({str(record.label) for record in records})}
    class_ids = {key: i for i, key in enumerate(spellings)}
    labels = list(spellings.values())
    published_name = protocol_of(benchmark).class_name
    names = [published_name(label) for label in labels] if published_name else class_names(labels)
    classes, prompts = class_embeddings(scorer.model, names, benchmark.prompts)
    images = [record.image for record in records]
    scores = plain_scores(scorer.model.lift, classes, scorer.model.encode_image(images))
    # Two classes may have one name, as ImageNet's "missile" has. In a tie both would always be wrong.
    scores = FirstCopyWins(scores, [normalised(name) for name in names])
    true_classes = torch.tensor([class_ids[_class_key(str(record.label))] for record in records])
    _, ranks = first_hit_ranks(scores, true_classes, torch.arange(len(records)))
    values: dict[str, Values] = {f"top{k}": 100.0 * (ranks < k).double().numpy() for k in (1, 5)}
    return Result(values, scorer.protocol(prompts, images) | {"classes": len(labels)})


def _guided_outcomes(scorer: Scorer, guided: GuidedSet) -> dict[str, list[float]]:
    """Each metric's outcome for each query of one set."""
    model = scorer.model
    embeddings = model.encode_image([query.image for query in guided.queries])
    if any(query.text for query in guided.queries):
        modifiers = model.encode_text([query.text or "" for query in guided.queries], scorer.overflow)
        embeddings = model.join(torch.stack([embeddings, modifiers], dim=1))
    scores = plain_scores(model.lift, embeddings, model.encode_image(guided.gallery))
    targets = [query.targets for query in guided.queries]
    excluded = [query.excluded for query in guided.queries]
    outcomes = defaultdict(list)
    for positions in target_positions(scores, targets, excluded):
        outcomes["map"].append(average_precision(positions))
        for k in (1, 5, 10, 50):
            outcomes[f"r{k}"].append(float(positions[0] <= k))
            outcomes[f"map{k}"].append(average_precision(positions, k))
    return outcomes


def guided_retrieval(scorer: Scorer, sets: list[GuidedSet], benchmark: Benchmark) -> Result:
    """Zero-shot composed or sketch retrieval. A query is an image's embedding, joined with its text's if it has one.

    A metric is the mean over the sets, which count equally. Where there are several, each is also reported alone.
    """
    query_count = sum(len(guided.queries) for guided in sets)
    to_average: dict[str, list[Ratios]] = defaultdict(list)
    start = 0
    for guided in sets:
        stop = start + len(guided.queries)
        for metric, outcomes in _guided_outcomes(scorer, guided).items():
            set_values = by_image(outcomes, range(start, stop), query_count)
            to_average[metric].append(set_values)
            if len(sets) > 1:
                to_average[f"{guided.name}_{metric}"] = [set_values]
        start = stop
    values: dict[str, Values] = {metric: weighted_sum(terms, 1 / len(terms)) for metric, terms in to_average.items()}
    texts = [query.text for guided in sets for query in guided.queries if query.text]
    images = [image for guided in sets for image in guided.gallery]
    return Result(values, scorer.protocol(texts, images) | {"queries": query_count, "fusion": "zero-shot"})


def hierarchy(scorer: Scorer, records: list[Record], benchmark: Benchmark) -> Result:
    """HierarCaps' metrics, and ordinary retrieval on the leaves, which are the chains' most specific texts."""
    # Outside a published protocol, "Home" and "home" are one text. As two they would tie, and one never be picked.
    key = str if benchmark.protocol else normalised
    text_chains = [chain for record in records for chain in record.chains]
    owners = [i for i, record in enumerate(records) for _ in record.chains]
    spellings = {key(text): text for chain in text_chains for text in chain}
    texts = list(spellings.values())
    text_ids = {text_key: i for i, text_key in enumerate(spellings)}
    chains = [[text_ids[key(text)] for text in chain] for chain in text_chains]
    images = [record.image for record in records]
    landscape = Landscape.of(scorer, texts, scorer.model.encode_image(images))
    values = chain_metrics(landscape, chains, owners)

    leaves = [chain[-1] for chain in chains]
    leaf_texts = [texts[leaf] for leaf in leaves]
    scores = plain_scores(landscape.lift, landscape.texts[leaves], landscape.images)
    scores = _break_ties_as_published(scores, leaf_texts, benchmark)
    correct_pairs = _correct_pairs(records, leaf_texts, owners, strict=benchmark.protocol is not None)
    t2i_ranks, i2t_ranks = first_hit_ranks(scores, *correct_pairs)
    i2t_r1 = by_image(i2t_ranks < 1, range(len(images)), len(images))
    t2i_r1 = by_image(t2i_ranks < 1, owners, len(images))
    values |= {"leaf_r1": weighted_sum([i2t_r1, t2i_r1], 0.5), "leaf_i2t_r1": i2t_r1, "leaf_t2i_r1": t2i_r1}

    if scorer.model.lift.kind == "depth":
        values |= cone_metrics(landscape, chains, owners)
    return Result(values, scorer.protocol(texts, images))


def taxonomy(scorer: Scorer, records: list[Record], benchmark: Benchmark) -> Result:
    """The accuracy and specificity of the answers of `hyplib.classify`, and the accuracy of the best leaf."""
    classifier = Classifier(scorer.model, read_tree(benchmark.tree or benchmark.path), benchmark.prompts)
    at_confidence, best_leaf = classifier.outcomes(records, [benchmark.confidence, 0])
    protocol = scorer.protocol(classifier.prompts, [record.image for record in records])
    return Result(at_confidence | {"top1": best_leaf["right"]}, protocol | {"confidence": benchmark.confidence})
