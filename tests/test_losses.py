"""Each loss against a plain loop over its formula, in Python floats and textbook hyperboloid coordinates."""

import math

import pytest
import torch

from hyplib.losses import absence, hanclip, hyfl
from hyplib.losses.contrastive import info_nce

K = 0.7


def sample(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) / 2


def dot(a, b):
    return sum(float(x) * float(y) for x, y in zip(a, b, strict=True))


def cosine(a, b):
    return dot(a, b) / math.sqrt(dot(a, a) * dot(b, b))


def point(u):
    norm = math.sqrt(dot(u, u))
    radius = math.sqrt(K) * norm
    return [math.cosh(radius), *(math.sinh(radius) * float(x) / norm for x in u)]


def cosh_distance(x, y):
    return x[0] * y[0] - dot(x[1:], y[1:])


def score(u, v, curvature):
    return cosine(u, v) if curvature is None else -math.acosh(cosh_distance(point(u), point(v))) / math.sqrt(K)


def softmax(values):
    powers = [math.exp(value - max(values)) for value in values]
    return [power / sum(powers) for power in powers]


def cross_entropy(queries, candidates, curvature, temperature, right=lambda i: [i]):
    total = 0
    for i, query in enumerate(queries):
        shares = softmax([score(query, candidate, curvature) / temperature for candidate in candidates])
        total -= sum(math.log(shares[j]) for j in right(i)) / len(right(i))
    return total / len(queries)


@pytest.mark.parametrize("curvature", [K, None])
@pytest.mark.parametrize("groups", [[0, 1, 2, 3, 4], [0, 0, 1, 2, 0]])
def test_info_nce(curvature, groups):
    images, texts = sample(2, 5, 6)
    ids = torch.tensor(groups)

    def right(i):
        return [j for j, group in enumerate(groups) if group == groups[i]]

    expected = sum(cross_entropy(a, b, curvature, 0.07, right) for a, b in ((images, texts), (texts, images))) / 2
    assert info_nce(images, texts, curvature, 0.07, ids[:, None] == ids).item() == pytest.approx(expected)


@pytest.mark.parametrize("curvature", [K, None])
def test_distillation(curvature):
    texts, images, teacher_texts, teacher_images = sample(4, 5, 6)
    expected = 0
    for text, teacher_text in zip(texts, teacher_texts, strict=True):
        p = softmax([cosine(teacher_text, image) / 0.05 for image in teacher_images])
        q = softmax([score(text, image, curvature) / 0.03 for image in images])
        expected += sum(a * math.log(a / b) for a, b in zip(p, q, strict=True)) / 5
    found = hyfl.distillation(texts, images, teacher_texts, teacher_images, curvature, 0.03, 0.05)
    assert found.item() == pytest.approx(expected)


@pytest.mark.parametrize("cone_constant", [1.0, 0.1])
def test_entailment(cone_constant):
    tokens, (own, other) = sample(5, 4, 6), sample(2, 5, 6, seed=1)
    lengths = [4, 3, 2, 4, 1]
    found = hyfl.entailment(tokens, torch.arange(4) < torch.tensor(lengths)[:, None], own, other, K, 0.5, cone_constant)
    for i, length in enumerate(lengths):
        weights = softmax([score(token, other[i], K) / 0.5 for token in tokens[i, :length]])
        total = [dot(weights, column) for column in zip(*map(point, tokens[i, :length]), strict=True)]
        parent, child = [x / math.sqrt(cosh_distance(total, total)) for x in total], point(own[i])
        between, sinh_radius = cosh_distance(parent, child), math.sqrt(dot(parent[1:], parent[1:]))
        angle = math.acos((child[0] - parent[0] * between) / (sinh_radius * math.sqrt(between**2 - 1)))
        aperture = math.asin(min(1, 2 * cone_constant / sinh_radius))
        assert found.penalty[i].item() == pytest.approx(max(0, angle - 1.2 * aperture), abs=1e-9)
        assert found.saturated[i] == (2 * cone_constant >= sinh_radius)
    assert found.penalty.any()


def test_radius_entropy():
    texts = sample(7, 6)
    shares = softmax([math.sqrt(dot(text, text)) for text in texts])
    assert hyfl.radius_entropy(texts).item() == pytest.approx(sum(share * math.log(share) for share in shares))


@pytest.mark.parametrize("curvature", [K, None])
def test_hanclip_contrastive_terms(curvature):
    images, positive, wrapped, negative = sample(4, 5, 6)
    found = hanclip.contrastive_terms(images, positive, wrapped, negative, curvature, 0.1)
    assert {name: term.item() for name, term in found.items()} == pytest.approx({
        "text_to_image": cross_entropy(wrapped, images, curvature, 0.1),
        "image_to_text": cross_entropy(images, [*wrapped, *negative], curvature, 0.1),
        "text_to_text": cross_entropy(wrapped, [*positive, *negative], curvature, 0.1),
    })  # fmt: skip


def test_angular():
    triplets = sample(3, 5, 6)
    expected = 0
    for row in triplets.unbind(1):
        p, w, n = (x / math.sqrt(dot(x, x)) for x in row)
        expected += (1 - cosine(p - n, w - n) + cosine(n - w, p - w)) / 5
    assert hanclip.angular(*triplets).item() == pytest.approx(expected)


def test_angular_loss_of_equal_captions_has_a_finite_gradient():
    same = sample(5, 6).float().requires_grad_()
    hanclip.angular(same, same * 1, same * 1).backward()
    assert same.grad.isfinite().all()


@pytest.mark.parametrize("curvature", [K, None])
def test_absence_choice(curvature):
    images, options, targets = sample(3, 6), sample(5, 4, 6, seed=1), sample(5, 4, 6, seed=2) / 30
    expected = 0
    for image in images:
        for own, taught in zip(options, targets, strict=True):
            odds = [math.exp(dot(image, target) / math.sqrt(dot(image, image)) / 0.02) for target in taught]
            for i, share in enumerate(
                x / sum(odds) for x in odds
            ):  # the cross-entropy of option i, as if it stood first
                expected += share * (math.log(share) + cross_entropy([image], own.roll(-i, 0), curvature, 0.1)) / 15
    assert absence.choice(images, options, targets, curvature, 0.1).item() == pytest.approx(expected)


def test_absence_score_drift():
    texts, targets, images = sample(3, 5, 6)
    changes = [
        cosine(text, image) - dot(target, image) / math.sqrt(dot(image, image))
        for text, target in zip(texts, targets, strict=True)
        for image in images
    ]
    assert absence.score_drift(texts, targets, images).item() == pytest.approx(dot(changes, changes) / 25)
