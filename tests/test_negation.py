"""Clause scoring and the absence recipe, on a model whose vectors are known."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from photos import album

import hyplib
from hyplib.config import AbsenceSettings, Benchmark
from hyplib.data.records import Question, Record
from hyplib.evaluation.benchmark import evaluate
from hyplib.evaluation.scorers import Scorer
from hyplib.models.lift import Lift
from hyplib.models.model import Model
from hyplib.training.recipes.absence import Absence, fit_probes

THINGS = ("dog", "cat", "bench", "person", "something")
EVERYTHING = slice(None)


class BagOfWords(Model):
    """As CLIP does, it sees the things that a text names and overlooks "no". A photo's name lists what it shows."""

    context_length, trained_on = 77, ()

    def __init__(self, kind):
        torch.nn.Module.__init__(self)
        self.image, self.lift = SimpleNamespace(read=SimpleNamespace()), Lift(kind, 8, curvature=0.5)

    def text_features(self, texts):
        rows = [[thing in text for thing in THINGS] + [3, 0, 0] for text in texts]
        return torch.tensor(rows, dtype=torch.float).view(-1, 8)

    def image_features(self, names):
        return torch.tensor([[name.count(thing) for thing in THINGS[:-1]] + [0.6, 1, 9, 0] for name in names])

    def encode_text(self, texts, overflow=None, hubness=True):
        return self.lift(self.text_features(texts), "text")

    def token_lengths(self, texts):
        return [len(text.split()) for text in texts]


@pytest.fixture(params=["euclidean", "lossless", "fixed"])
def model(request):
    return BagOfWords(request.param)


def best(model, query, photos, scorer="clauses"):
    return photos[(model.index_vectors(photos) @ model.query_vectors(query, scorer=scorer)[0]).argmax()]


@pytest.mark.parametrize(
    "query",
    ["a dog without a cat", "dog –cat", "a dog that runs over the grass, but no cat", "a dog, no cats or people"],
)
def test_one_vector_finds_what_is_affirmed_and_not_what_is_denied(model, query):
    photos = ["dog cat", "cat", "dog", "lawn"]
    assert best(model, query, photos) == "dog" and best(model, query, photos, "plain") == "dog cat"


@pytest.mark.parametrize("query", ["a photo without people", "nobody", "no humans", "-people"])
def test_a_bare_denial_puts_the_thing_last(model, query):
    assert best(model, query, ["person", "person bench", "lawn", "person person"]) == "lawn"


@pytest.mark.parametrize(
    "captions",
    [
        {"person": "a photo with a person", "lawn": "a photo without a person"},
        {"dog": "a dog without a cat", "dog cat": "a dog and a cat"},
        {"dog": "dog -person", "cat": "a cat", "bench": "a bench, but no dog"},
        {"dog": "a dog that runs over the grass, but no cat", "dog cat": "a dog that runs over the grass with a cat"},
    ],
)
def test_vectors_of_plain_and_negated_texts_can_be_compared(model, captions):
    queries = torch.cat([model.query_vectors(text) for text in captions.values()])
    assert (model.index_vectors(list(captions)) @ queries.T).argmax(1).tolist() == list(range(len(captions)))


def test_a_benchmark_ranks_images_as_search_does(model):
    texts = ["a dog without a cat", "no person", "a dog that runs over the grass, but no cat"]
    photos = ["dog", "cat person", "dog dog cat bench", "person person", "dog cat cat person"]
    scores = Scorer(model, "clauses").ranking(texts, photos).block(EVERYTHING, EVERYTHING)
    assert torch.equal(scores.argsort(), (model.query_vectors(texts) @ model.index_vectors(photos).T).argsort())


def test_a_text_without_negation_keeps_its_vector_and_its_scores(model):
    texts, photos = ["a dog and a cat", "a dog without a cat"], ["dog", "cat", "dog cat"]
    assert torch.equal(model.query_vectors(texts)[0], model.query_vectors(texts, scorer="plain")[0])
    ours, plain = (Scorer(model, name).ranking(texts, photos) for name in ("clauses", "plain"))
    torch.testing.assert_close(ours.block(EVERYTHING, EVERYTHING)[0], plain.block(EVERYTHING, EVERYTHING)[0])


def test_a_photo_chooses_rightly_between_plain_and_negated_captions(model):
    captions = {"dog": "a dog without a cat", "cat": "a cat", "bench": "a bench, but no dog", "person": "a person"}
    records = [Record(photo, (caption,)) for photo, caption in captions.items()]
    assert evaluate(model, Benchmark(task="retrieval", path="data", scorer="clauses"), records).metrics["r1"] == 100


def test_a_caption_that_lists_many_things_does_not_suit_every_photo(model):
    captions = {"dog cat": "a dog that sits beside a cat", "dog cat bench": "a dog, a cat and a bench, but no person"}
    captions["dog cat"] += ", but no person"
    scores = Scorer(model, "clauses").ranking(list(captions.values()), list(captions)).block(EVERYTHING, EVERYTHING)
    assert scores[:, 0].argmax() == 0
    assert model.query_vectors("a dog, a cat and a bench, but no person").norm() <= (
        model.query_vectors("a dog, but no person").norm()
    )


def test_clauses_answer_each_type_of_question(model):
    false = ("There is a cat.", "There is no dog.", "A cat, but no dog.")
    questions = [Question("dog", (x, *false)) for x in ("There is a dog.", "There isn't a cat.", "A dog, but no cat.")]
    questions.append(Question("lawn", ("No dog.", "A dog.")))
    for scorer, expected in (("clauses", 100), ("plain", 0)):
        assert (
            evaluate(model, Benchmark(task="mcq", path="data", scorer=scorer), questions).metrics["accuracy"]
            == expected
        )


def test_the_recipes_targets_choose_the_true_statement():
    teacher, things = BagOfWords("euclidean"), THINGS[:-1]
    records = [Record(f"{a} {b}", objects=(a, b)) for a in things for b in things if a != b] * 5
    recipe = Absence(AbsenceSettings(), records)
    recipe.prepare(teacher)
    for seed in range(60):
        texts = recipe.texts(records[seed], 0, random.Random(seed))
        true, shown = texts["true"], records[seed].objects
        assert set(true.affirmed) <= set(shown) and not set(true.denied) & set(shown)
        targets = recipe.constants({role: [text] for role, text in texts.items()})["option_targets"][0]
        assert (targets @ teacher.image_features([" ".join(shown)])[0]).argmax() == 0, texts


def test_labels_refine_a_things_vector_as_logistic_regression_does():
    rng = torch.Generator().manual_seed(0)
    photos, start = F.normalize(torch.randn(200, 6, generator=rng)), 1e-3 * torch.randn(1, 6, generator=rng)
    shown = photos[:, :1] + 0.3 * torch.randn(200, 1, generator=rng) > 0.4
    scale, labels = 2 / (photos @ start.T).std().item(), shown[:, 0].numpy()
    # At the minimum, the data's gradient balances the pull towards the start.
    found = fit_probes(start, photos, shown)
    weights = np.where(labels, 1, 2.5 * labels.sum() / (~labels).sum())
    errors = weights * ((scale * photos @ found[0]).sigmoid().numpy() - labels)
    assert -errors @ photos.numpy() == pytest.approx(2 * scale / 25 * (found - start)[0].numpy(), abs=0.02)


def test_rows_with_labels_and_no_caption_train_beside_rows_with_captions(backbone, tmp_path):
    photos = album(tmp_path, 12)
    rows = [{"image": str(photo), "objects": THINGS[i % 4]} for i, photo in enumerate(photos[:8])]
    captioned = [{"image": str(photo), "caption": f"a horse near a tree, {photo.stem}"} for photo in photos[8:]]
    for number, data in enumerate((rows, rows + captioned)):
        model = hyplib.train("absence", data, backbone=backbone, out=tmp_path / f"run{number}", steps=2)
        assert model.history["rows"] == 8 and model.history["step"] == 2
