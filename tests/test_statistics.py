"""Intervals of scores and of paired differences, against a plain loop and by simulation."""

import json
from functools import cache
from itertools import product

import numpy as np
import pytest
from scipy.stats import binomtest, multinomial

from hyplib.evaluation.comparison import compared
from hyplib.evaluation.ratios import Ratios
from hyplib.evaluation.statistics import Result, by_image, difference_interval, interval, relative_drop, verdict


def paired(after, before, owners, images):
    ours, theirs = ([Result({"subset": by_image(outcomes, owners, images)}, {})] for outcomes in (after, before))
    return next(compared(ours, theirs, ["subset"]))


def test_three_gains_in_21_questions_are_no_clear_difference():
    before, rng = np.arange(21) % 2 * (np.arange(21) > 2), np.random.default_rng(1)
    gains = np.arange(21) < 3
    line = paired(before + gains, before, range(21), 64)
    resamples = [drawn[drawn < 21] for drawn in rng.integers(64, size=(20_000, 64))]
    expected = np.percentile([100 * gains[asked].mean() for asked in resamples], [2.5, 97.5])
    assert interval(by_image(gains, range(21), 64)) == pytest.approx(expected, abs=1.5)
    assert line["difference_low"] < 0 and line["verdict"] == "no clear difference"
    assert line["difference"] == pytest.approx(100 * 3 / 21)


@pytest.mark.parametrize(("gain", "loss"), [(0.3, 0.1), (0.15, 0.15), (0.08, 0.02)])
def test_a_subsets_interval_covers_the_true_difference(gain, loss):
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        owners = np.repeat(np.arange(64), rng.choice([0, 1, 2], 64, p=[0.5, 0.3, 0.2]))
        change = rng.choice([1, -1, 0], 64, p=[gain, loss, 1 - gain - loss])[owners]  # an image's questions agree
        line = paired(change > 0, change < 0, owners, 64)
        covered.append(line["difference_low"] <= 100 * (gain - loss) <= line["difference_high"])
    assert np.mean(covered) >= 0.95


@cache
def with_discordant(wins, losses, images):
    change = np.repeat([1, -1, 0], [wins, losses, images - wins - losses])
    return difference_interval("top1", 100.0 * change)


@pytest.mark.parametrize("images", [5, 20, 100])
def test_a_verdict_needs_the_sign_test(images):
    for wins, losses in product(range(14), range(4)):
        if 0 < wins + losses <= images:
            said = verdict(*with_discordant(wins, losses, images))
            p_value = binomtest(wins, wins + losses).pvalue
            assert said == "no clear difference" if p_value > 0.05 else said == "higher" or p_value > 0.03


@pytest.mark.parametrize("images", [20, 100])
def test_a_paired_interval_holds_95_percent_with_few_discordant_images(images):
    counts = [(wins, losses, images - wins - losses) for wins in range(15) for losses in range(6)]
    low, high = np.array([with_discordant(wins, losses, images) for wins, losses, _ in counts]).T
    for wins, losses in [(0.5, 0), (1, 0), (2, 0), (4, 0), (6, 0), (1, 1), (3, 1), (5, 1)]:  # as expected
        truth = 100 * (wins - losses) / images
        chances = multinomial.pmf(counts, images, np.array([wins, losses, images - wins - losses]) / images)
        assert chances[(low <= truth) & (truth <= high)].sum() >= 0.95


@pytest.mark.parametrize(("captions", "seeds"), [(1, 1), (5, 1), (1, 3)])
def test_four_of_a_hundred_images_are_no_clear_difference_whatever_their_captions_or_the_seeds(captions, seeds):
    owners = np.repeat(np.arange(100), captions)
    ours, theirs = (Result({"r1": by_image(owners < right, owners, 100)}, {}) for right in (54, 50))
    assert next(compared([ours] * seeds, [theirs], ["r1"]))["verdict"] == "no clear difference"


def test_many_discordant_images_get_the_usual_interval():
    margin = 196 * np.sqrt((0.2 - 0.04**2) / 5000)
    assert with_discordant(600, 400, 5000) == pytest.approx((4 - margin, 4 + margin), abs=0.1)


def result(right, total):
    return Result({"top1": 100.0 * (np.arange(total) < right)}, {})


def test_five_of_five_have_an_interval_with_width():
    low, high = result(5, 5).summary()["intervals"]["top1"]
    assert low == pytest.approx(100 * 0.025 ** (1 / 5), abs=5) and high == 100  # Clopper and Pearson's is exact
    for before, difference in ((0, 100), (5, 0)):
        line = next(compared([result(5, 5)], [result(before, 5)], ["top1"]))
        assert line["difference_low"] < difference - 30 and line["difference_high"] >= difference


@pytest.mark.parametrize("total", [5, 20, 100])
def test_intervals_cover_a_true_score_near_0_and_100(total):
    intervals = np.array([result(right, total).summary()["intervals"]["top1"] for right in range(total + 1)])
    for truth in (0.5, 1, 2, 5, 10, 90, 95, 98, 99, 99.5):
        low, high = intervals[np.random.default_rng(0).binomial(total, truth / 100, 20_000)].T
        assert np.mean((low <= truth) & (truth <= high)) > 0.91


@pytest.fixture
def two_metrics():
    """Two metrics of 30 images with different denominators. Some images have no outcome in one of them."""
    rng = np.random.default_rng(0)
    return [by_image(rng.random(count) < 0.6, rng.integers(30, size=count), 30) for count in (40, 90)]


def on_resample(ratios, images):
    numerators, denominators = ratios.parts[..., images].sum(-1).T
    return (numerators / denominators).sum()


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b, plain: (a + b) / 2,
        lambda a, b, plain: a - b,
        lambda a, b, plain: -a,
        lambda a, b, plain: 0.8 * a + b * 3,
        lambda a, b, plain: np.float64(2) * a,
        lambda a, b, plain: 100 - a,
        lambda a, b, plain: a - 5,
        lambda a, b, plain: sum([a, b]),
        lambda a, b, plain: a - plain,
        lambda a, b, plain: plain - a,
        lambda a, b, plain: plain + a,
    ],
)
def test_linear_arithmetic_keeps_the_numerators_and_denominators(two_metrics, formula):
    a, b = two_metrics
    plain = np.linspace(0, 100, 30)
    parts_before = a.parts.copy()
    combined = formula(a, b, plain)
    assert isinstance(combined, Ratios)
    assert combined.mean() == pytest.approx(formula(a.mean(), b.mean(), plain.mean()))
    for images in np.random.default_rng(1).integers(30, size=(5, 30)):
        expected = formula(on_resample(a, images), on_resample(b, images), plain[images].mean())
        assert on_resample(combined, images) == pytest.approx(expected)
    assert np.array_equal(a.parts, parts_before)


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: a * b,
        lambda a, b: a / b,
        lambda a, b: 1 / a,
        lambda a, b: a**2,
        lambda a, b: abs(a),
        lambda a, b: a[:10],
        lambda a, b: a * np.ones(30),
        lambda a, b: np.ones(30) * a,
        lambda a, b: np.subtract(a, b),
        lambda a, b: np.asarray(a),
        lambda a, b: np.stack([a, b]),
        lambda a, b: np.mean([a, b], axis=0),
    ],
)
def test_arithmetic_that_would_lose_them_is_refused(two_metrics, formula):
    with pytest.raises(TypeError):
        formula(*two_metrics)


def test_the_interval_of_a_scaled_metric_is_the_scaled_interval(two_metrics):
    a, _ = two_metrics
    low, high = interval(a)
    assert interval((a + a) / 4) == pytest.approx((low / 2, high / 2))
    assert interval(100 - a) == pytest.approx((100 - high, 100 - low))


def test_a_relative_drop_is_a_ratio_of_the_linearised_metrics(two_metrics):
    clean, perturbed = two_metrics
    drop = relative_drop(clean, perturbed)
    assert drop.mean() == pytest.approx(100 * (1 - perturbed.mean() / clean.mean()))
    assert np.allclose(drop.parts, [[100 * (clean.per_image - perturbed.per_image), clean.per_image]])


def test_the_stored_form_of_a_result():
    values = {"subset": by_image([1, 0, 1], [0, 0, 2], 3), "top1": np.array([100.0, 0.0, 0.0])}
    text = (
        '{"protocol": {"gallery": 3}, "parts": {"subset": [[[100.0, 0.0, 100.0], [2.0, 0.0, 1.0]]], '
        '"top1": [[[100.0, 0.0, 0.0], [1.0, 1.0, 1.0]]]}}'
    )
    assert json.dumps(Result(values, {"gallery": 3}).as_stored()) == text
    loaded = Result.from_stored(json.loads(text))
    assert loaded.metrics == pytest.approx({"subset": 200 / 3, "top1": 100 / 3})
    assert json.dumps(loaded.as_stored()) == text
