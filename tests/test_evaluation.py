"""Metrics against scikit-learn and plain loops. A stand-in model looks each embedding up by name."""

import math
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import average_precision_score, top_k_accuracy_score

import hyplib
from hyplib import HyplibError, geometry
from hyplib.config import Benchmark
from hyplib.data.records import GuidedQuery, GuidedSet, Question, Record
from hyplib.evaluation.benchmark import evaluate, read_benchmark
from hyplib.evaluation.prompts import class_embeddings, class_names
from hyplib.evaluation.ranking import Products, average_precision, first_hit_ranks, target_positions
from hyplib.evaluation.scorers import Scorer
from hyplib.evaluation.statistics import by_image, interval, relative_drop, score_interval, verdict
from hyplib.models.lift import Lift
from hyplib.models.model import Model
from hyplib.text.captions import perturb


class Lookup(Model):
    context_length, trained_on = 77, ()

    def __init__(self, vectors=(), kind="paper"):
        torch.nn.Module.__init__(self)
        self.image = SimpleNamespace(read=SimpleNamespace())
        self.lift, self.vectors, self.rng = (
            Lift(kind, 8, curvature=0.5).requires_grad_(False),
            dict(vectors),
            torch.Generator().manual_seed(0),
        )

    def text_features(self, names):
        return torch.stack([self.vectors.setdefault(name, torch.randn(8, generator=self.rng)) for name in names])

    image_features = text_features

    def encode_text(self, texts, overflow=None, hubness=True):
        return self.lift(self.text_features(texts), "text")

    def token_lengths(self, texts):
        return [len(text) for text in texts]

    def scores(self, images, texts):
        return self.similarity(self.encode_image(images), self.encode_text(texts)).numpy()


def exterior_angles(texts, images, curvature):
    model = SimpleNamespace(curvature=curvature, encode_text=lambda *_: texts, encode_image=lambda _: images)
    return Scorer(model, "entailment").ranking([], [])


def metrics(model, task, items, **settings):
    return evaluate(model, Benchmark(task=task, path="data", **settings), items).metrics


@pytest.mark.parametrize("distinct", [None, 3, 400])  # with few kinds most pairs are right
def test_ranks_across_blocks_equal_a_plain_count(distinct):
    torch.manual_seed(0)
    queries, gallery = torch.randint(-3, 4, (1100, 6)).float(), torch.randint(-3, 4, (1300, 6)).float()  # many ties
    right = (torch.rand(1100, 1300) < 0.003) | torch.eye(1100, 1300, dtype=torch.bool)
    right[0, 1100:] = True
    kinds = distinct and tuple(torch.randperm(count) % distinct for count in right.shape)
    found = first_hit_ranks(Products(queries, gallery), *right.nonzero().repeat(2, 1).T, kinds)
    right = right[kinds[0]][:, kinds[1]] if kinds else right
    scores = queries @ gallery.T
    for ranks, table, truth in zip(found, (scores, scores.T), (right, right.T), strict=True):
        assert ranks.tolist() == [
            (row[~mine] >= row[mine].max()).sum().item() for row, mine in zip(table, truth, strict=True)
        ]


@pytest.mark.parametrize("kind", ["paper", "euclidean"])
def test_retrieval_equals_scikit_learn(kind):
    model, records = (
        Lookup(kind=kind),
        [Record(f"i{i}", tuple(f"t{i}.{j}" for j in range(1 + i % 3))) for i in range(30)],
    )
    found = metrics(model, "retrieval", records)
    owners = np.array([i for i, record in enumerate(records) for _ in record.captions])
    scores = model.scores([r.image for r in records], [text for r in records for text in r.captions])
    for k in (1, 5, 10):
        assert found[f"t2i_r{k}"] == pytest.approx(100 * top_k_accuracy_score(owners, scores.T, k=k))
        assert found[f"i2t_r{k}"] == pytest.approx(
            100 * np.mean([i in owners[np.argsort(-row)[:k]] for i, row in enumerate(scores)])
        )
    assert found["rsum"] == pytest.approx(sum(found[f"{way}_r{k}"] for way in ("i2t", "t2i") for k in (1, 5, 10)))


@pytest.mark.parametrize("value", [1.0, math.nan])
def test_ties_and_nan_are_never_correct(value):
    names = [f"{kind}{i}" for kind in "it" for i in range(12)]
    model = Lookup({name: torch.full((8,), value) for name in names})
    assert metrics(model, "retrieval", [Record(f"i{i}", (f"t{i}",)) for i in range(12)])["rsum"] == 0
    assert metrics(model, "mcq", [Question(f"i{i}", ("t0", "t1", "t2")) for i in range(12)])["accuracy"] == 0


def test_a_copy_of_the_right_image_ties_although_the_score_magnifies_rounding():
    torch.manual_seed(0)
    images, own = torch.randn(64, 512) / 10, torch.arange(64)
    scores = exterior_angles(0.7 * images + torch.randn(64, 512) / 100, images.repeat(2, 1), 1.0)
    assert first_hit_ranks(scores, own, own)[0].tolist() == [1] * 64


def test_a_nan_rival_stands_ahead():
    scores = Products(torch.ones(1, 1), torch.tensor([[1.0], [math.nan], [0.0]]))
    assert first_hit_ranks(scores, torch.tensor([0]), torch.tensor([0]))[0].tolist() == [1]
    assert next(target_positions(scores, [[0]], [None])).tolist() == [2]
    assert average_precision(next(target_positions(scores, [[1]], [None]))) == 0


def test_groups_and_equal_captions_are_matches():
    axes = torch.eye(8)
    model = Lookup(
        {
            "a": axes[0],
            "b": axes[1],
            "c": axes[2],
            "d": axes[3],
            "x": axes[1],
            "y": axes[0],
            "Mug": axes[3],
            "mug": axes[2],
        }
    )
    records = [
        Record("a", ("x",), group="g"),
        Record("b", ("y",), group="g"),
        Record("c", ("Mug",)),
        Record("d", ("mug",)),
    ]
    assert metrics(model, "retrieval", records)["r1"] == 100
    assert metrics(model, "retrieval", records, protocol="coco")["r1"] == 0  # a published protocol knows no groups


def test_multiple_choice_by_type():
    model = Lookup()
    questions = [
        Question(f"i{i % 25}", tuple(f"t{i}.{j}" for j in range(4)), ("affirmed", "negated")[i % 2]) for i in range(60)
    ]
    found = metrics(model, "mcq", questions)
    right = np.array([model.scores([q.image], q.options).argmax() == 0 for q in questions])
    assert [found[name] for name in ("accuracy", "affirmed", "negated")] == pytest.approx(
        [100 * x.mean() for x in (right, right[::2], right[1::2])]
    )


def test_shuffled_images_are_other_images():
    model = Lookup({f"{kind}{i}": torch.eye(8)[i] for kind in "it" for i in range(8)})
    found = metrics(model, "mcq", [Question(f"i{i}", (f"t{i}", f"t{(i + 1) % 8}")) for i in range(8)])
    assert (found["accuracy"], found["shuffled_images"]) == (100, 0)


def test_text_retrieval_equals_scikit_learn():
    model, records = Lookup(), [Record(f"i{i}", tuple(f"t{i}.{j}" for j in range(4))) for i in range(10)]
    found = metrics(model, "text-retrieval", records)
    embedded = model.encode_text([text for record in records for text in record.captions])
    expected = []
    for i, row in enumerate(model.similarity(embedded[::4], embedded).numpy()):
        truth, row = np.delete(np.arange(40) // 4 == i, 4 * i), np.delete(row, 4 * i)
        expected.append([average_precision_score(truth, row), truth[np.argsort(-row)[:3]].mean()])
    assert [found["map"], found["precision_at_r"]] == pytest.approx(100 * np.mean(expected, 0))


def test_guided_retrieval_averages_its_sets():
    model, gallery = Lookup(), [f"g{i}" for i in range(30)]
    sets = [
        GuidedSet(name, [GuidedQuery(gallery[i], None, (i + 1, i + 5, i + 9), i) for i in span], gallery)
        for name, span in (("a", range(3)), ("b", range(3, 12)))
    ]
    found, expected = metrics(model, "sketch", sets), []
    embedded = model.encode_image(gallery)
    for one in sets:
        outcomes = []
        for query in one.queries:
            row = np.delete(model.similarity(embedded, embedded)[query.excluded].numpy(), query.excluded)
            truth = np.delete(np.isin(range(30), query.targets), query.excluded)
            hits = truth[np.argsort(-row)[:10]]
            outcomes.append(
                [average_precision_score(truth, row), hits.any(), (hits * hits.cumsum() / np.arange(1, 11)).sum() / 3]
            )
        expected.append(np.mean(outcomes, 0))
    assert [found["map"], found["r10"], found["map10"]] == pytest.approx(100 * np.mean(expected, 0))


def test_classification_equals_scikit_learn():
    model, labels = Lookup(), list("abcdefg")
    records = [Record(f"i{i}", label=labels[i % 7]) for i in range(50)]
    found = metrics(model, "classification", records, prompts=["a {}", "the {}"])
    classes, prompts = class_embeddings(model, class_names(labels), ["a {}", "the {}"])
    scores = model.similarity(model.encode_image([record.image for record in records]), classes)
    for k in (1, 5):
        assert found[f"top{k}"] == pytest.approx(100 * top_k_accuracy_score(np.arange(50) % 7, scores, k=k))
    direction = sum(model.vectors[prompt] / model.vectors[prompt].norm() for prompt in prompts[:2])
    assert torch.cosine_similarity(direction, classes[0], dim=0) == pytest.approx(1)
    assert class_names(["n01440764", "pickup_truck"]) == ["tench", "pickup truck"]


@pytest.mark.parametrize(
    ("labels", "name", "top1"),
    [
        (["n03773504", "n04008634"], "missile", 50),
        (["n04355933", "n04356056"], "sunglasses", 50),
        (["n01440764", "tench"], "tench", 50),
        (["oak_tree", "oak tree"], "oak tree", 100),  # one class, in two spellings
    ],
)
def test_of_two_classes_with_one_name_one_is_credited(labels, name, top1):
    model = Lookup(dict.fromkeys([name, "i0", "i1"], torch.ones(8)))
    records = [Record(f"i{i}", label=label) for i, label in enumerate(labels)]
    assert metrics(model, "classification", records, prompts=["{}"])["top1"] == top1


def test_entailment_scores_are_exterior_angles():
    texts, images = torch.randn(2, 9, 8, generator=torch.Generator().manual_seed(0))
    expected, scores = -geometry.exterior_angle(texts[:, None], images, 0.5), exterior_angles(texts, images, 0.5)
    assert torch.allclose(scores.block(slice(None), slice(None)), expected, atol=1e-4)
    assert torch.allclose(scores.pairs(torch.arange(9), torch.arange(9)), expected.diag(), atol=1e-4)
    with pytest.raises(HyplibError, match="Euclidean"):
        Scorer(Lookup(kind="euclidean"), "entailment")


def test_intervals_agree_with_a_bootstrap_over_images():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 6, 300)
    owners = np.repeat(np.arange(300), sizes)
    outcomes = rng.random(len(owners)) < rng.random(300)[owners]
    hits = np.bincount(owners, outcomes)
    reference = stats.bootstrap(
        (hits, sizes), lambda h, n: 100 * h.sum() / n.sum(), paired=True, method="percentile", n_resamples=2000, rng=1
    )
    values = by_image(outcomes, owners, 300)
    assert values.mean() == pytest.approx(100 * outcomes.mean())
    assert interval(values) == pytest.approx(reference.confidence_interval, abs=0.5)
    assert score_interval("above_shuffled", -values)[1] < 0
    assert relative_drop(values, 0.8 * values).mean() == pytest.approx(20)
    assert [verdict(*ends) for ends in ((1, 2), (-1, 2), (-2, -1), (0, 0))] == [
        "higher",
        "no clear difference",
        "lower",
        "no clear difference",
    ]


def test_a_protocol_checks_its_count_and_a_score_carries_its_conditions(backbone, scenes):
    model, given = (
        hyplib.load(backbone),
        {"task": "long-retrieval", "path": str(scenes / "far.jsonl"), "protocol": "urban1k"},
    )
    with pytest.raises(HyplibError, match=r"gives 9 rows.*expects 1,000"):
        evaluate(model, Benchmark(**given))
    protocol = evaluate(model, Benchmark(**given, count=9)).protocol
    assert [protocol[key] for key in ("gallery", "context_length", "truncated_percent", "published_protocol")] == [
        9,
        77,
        100,
        None,
    ]


@pytest.mark.parametrize(("task", "lack"), [("classification", "label"), ("text-retrieval", "second caption")])
def test_data_that_cannot_serve_a_task_is_refused_when_it_is_read(scenes, task, lack):
    with pytest.raises(HyplibError, match=f"9 of 9 images have no .*{lack}"):
        read_benchmark(Benchmark(task=task, path=str(scenes / "negated.jsonl")))


def test_a_protocol_credits_one_of_two_equal_texts_as_a_stable_sort_does():
    model, captions = Lookup(), [f"t{i % 7}" for i in range(30)]
    records = [Record(f"i{i}", (caption,)) for i, caption in enumerate(captions)]
    order = np.argsort(-model.scores([record.image for record in records], captions), axis=1, kind="stable")
    found = metrics(model, "retrieval", records, protocol="urban1k")
    for k in (1, 5, 10):
        assert found[f"i2t_r{k}"] == pytest.approx(100 * (order[:, :k] == np.arange(30)[:, None]).any(1).mean())
    assert found["i2t_r5"] > 0


def test_imagenets_two_missiles_share_one_credit_and_a_collapsed_model_gets_none():
    labels = {"n03773504": "missile", "n04008634": "missile", "n01440764": "tench"}
    vectors = {"missile": torch.eye(8)[0], "tench": torch.eye(8)[1]}
    records, options = (
        [Record(name, label=label) for label, name in labels.items()],
        {"protocol": "imagenet", "prompts": ["{}"]},
    )
    assert metrics(Lookup(vectors), "classification", records, **options)["top1"] == pytest.approx(200 / 3)
    assert metrics(Lookup(dict.fromkeys(vectors, torch.ones(8))), "classification", records, **options)["top1"] == 0


def test_a_protocol_spells_its_classes_as_its_reference_does():
    records = [Record(f"i{i}", label=label) for i, label in enumerate(["cra", "oak_tree", "Pine Tree"])]
    for protocol, expected in (
        ("cifar100", {"crab", "oak_tree", "pine_tree"}),
        (None, {"cra", "oak tree", "Pine Tree"}),
    ):
        metrics(model := Lookup(), "classification", records, protocol=protocol, prompts=["{}"])
        assert model.vectors.keys() - {record.image for record in records} == expected


@pytest.mark.parametrize("scorer", ["plain", "cosine", "entailment"])
def test_the_rank_of_an_original_equals_a_plain_count(scorer):
    model = Lookup()
    texts = [f"One {i}. Two {i} and more. Three {i} with others. Four {i} to end." for i in range(12)]
    records = [Record(f"{i}.png", long_captions=(text,)) for i, text in enumerate(texts)]
    score = {
        "plain": lambda u, v: -geometry.distance(u, v, 0.5),
        "cosine": lambda u, v: torch.cosine_similarity(u, v, dim=-1),
        "entailment": lambda u, v: -geometry.exterior_angle(u, v, 0.5),
    }[scorer]
    ranks = {"drop50": [], "no_first": []}
    for name, seed, (i, text) in product(ranks, range(2), enumerate(texts)):
        scores = score(model.encode_text([perturb(text, name, seed)]), model.encode_text(texts))
        ranks[name].append(int((scores >= scores[i]).sum()))
    found = metrics(model, "originals", records, scorer=scorer, perturbations=[*ranks], perturbation_seeds=2)
    assert found["mean_rank"] == pytest.approx(np.mean([*ranks.values()]))
    assert found["rank_variance"] == pytest.approx(np.var([*ranks.values()]))
    assert found["drop50_mean_rank"] == pytest.approx(np.mean(ranks["drop50"]))
    assert found["drop50_r1"] == pytest.approx(100 * np.mean(np.equal(ranks["drop50"], 1)))
