"""Intervals of scores and of paired differences, against a plain loop and by simulation."""

import numpy as np
import pytest

from hyplib.evaluation.comparison import compared
from hyplib.evaluation.statistics import Result, by_image


def paired(after, before, owners, images):
    ours, theirs = ([Result({"subset": by_image(outcomes, owners, images)}, {})] for outcomes in (after, before))
    return next(compared(ours, theirs, ["subset"]))


def test_three_gains_in_21_questions_are_no_clear_difference():
    before, rng = np.arange(21) % 2 * (np.arange(21) > 2), np.random.default_rng(1)
    gains = np.arange(21) < 3
    line = paired(before + gains, before, range(21), 64)
    resamples = [drawn[drawn < 21] for drawn in rng.integers(64, size=(20_000, 64))]
    expected = np.percentile([100 * gains[asked].mean() for asked in resamples], [2.5, 97.5])
    assert (line["difference_low"], line["difference_high"]) == pytest.approx(expected, abs=1.5)
    assert line["difference_low"] == 0 and line["verdict"] == "no clear difference"
    assert line["difference"] == pytest.approx(100 * 3 / 21)


@pytest.mark.parametrize(("gain", "loss"), [(0.3, 0.1), (0.15, 0.15)])
def test_a_subsets_interval_covers_the_true_difference(gain, loss):
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        owners = np.repeat(np.arange(64), rng.choice([0, 1, 2], 64, p=[0.5, 0.3, 0.2]))
        change = rng.choice([1, -1, 0], 64, p=[gain, loss, 1 - gain - loss])[owners]  # an image's questions agree
        line = paired(change > 0, change < 0, owners, 64)
        covered.append(line["difference_low"] <= 100 * (gain - loss) <= line["difference_high"])
    assert 0.9 <= np.mean(covered) < 0.99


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
