"""Sentences about a study's lines name each clear loss as they name each clear win."""

import pandas as pd
import pytest

from hyplib.evaluation.names import metric_name
from hyplib.evaluation.statistics import verdict
from hyplib.runs.verdicts import costs, headline, verdicts, where_geometry_wins


def study(*rows):
    """Each row is a model, its baseline, a benchmark, a metric, a score, and a difference that is sure to within 2."""
    lines = pd.DataFrame(rows, columns=["model", "against", "benchmark", "metric", "value", "difference"])
    lines = lines.assign(
        shown=True, gallery=1500, difference_low=lines.difference - 2, difference_high=lines.difference + 2
    )
    return lines.assign(verdict=[None if pd.isna(x) else verdict(x - 2, x + 2) for x in lines.difference])


LINES = study(
    ("pretrained", None, "mcq", "accuracy", 30, None),
    ("ours", "pretrained", "mcq", "accuracy", 55, 25),
    ("ours", "pretrained", "mcq", "shuffled_images", 35, 8),
    ("ours", "pretrained", "negated", "t2i_r1", 50, -7.8),
    ("ours", "pretrained", "short", "r1", 60, 1),
    ("control", "ours", "mcq", "accuracy", 64.4, 9.4),
    ("idle", "ours", "mcq", "accuracy", 56, 1),
)


def test_wins_losses_and_draws_are_all_said():
    assert verdicts(LINES) == [
        "Against “pretrained”, “ours” wins on multiple choice (accuracy +25.0 [+23.0, +27.0]). "
        "It loses on negated captions (text-to-image R@1 -7.8 [-9.8, -5.8]). "
        "It differs on multiple choice (with shuffled images +8.0 [+6.0, +10.0]). "
        "No other listed score on short captions clearly differs.",
        "Against “ours”, “control” wins on multiple choice (accuracy +9.4 [+7.4, +11.4]).",
        "Against “ours”, no listed score on multiple choice clearly differs for “idle”.",
    ]
    lost = "Against “pretrained”, it loses on negated captions (text-to-image R@1 -7.8 [-9.8, -5.8])."
    assert costs(LINES, "ours") == lost
    assert costs(LINES, "control") == costs(LINES, "ours", besides=[("negated", "t2i_r1")]) == ""


@pytest.mark.parametrize(("difference", "word"), [(5, "loses"), (-5, "wins")])
def test_a_larger_drop_is_a_loss(difference, word):
    (said,) = verdicts(study(("ours", "pretrained", "long", "drop50_relative_drop", 20, difference)))
    assert f"“ours” {word} on long captions (relative drop with half the words dropped" in said and "lower is" in said


def test_a_headline_has_the_size_the_controls_and_a_minus_sign_for_a_loss():
    assert headline(LINES, "ours", [("mcq", "accuracy")], ["control", "idle", "shuffled_images"]) == [
        "Multiple choice, accuracy (1,500 images; higher is better): “ours” has 55.0, beside 30.0 for “pretrained”, "
        "64.4 for “control”, 56.0 for “idle” and 35.0 with shuffled images. "
        "It is better than “pretrained”, by +25.0 [+23.0, +27.0]. "
        "It is worse than “control”, by -9.4 [-11.4, -7.4]. It is not clearly different from “idle”."
    ]


def test_only_clear_wins_of_a_space_are_named():
    leads = pd.DataFrame({"depth": [4, 6], "dimensions": [2, 16], "verdict": ["no clear difference", "lower"]})
    assert where_geometry_wins(leads, "A") == "A (2 trials), flat space clearly wins at depth 6 in 16 dimensions."
    assert "neither hyperbolic nor flat space clearly wins" in where_geometry_wins(leads[:1], "A")


def test_metrics_are_spelt_out():
    assert metric_name("i2t_r1") == "image-to-text R@1"
    assert metric_name("no_first_t2i_r10") == "text-to-image R@10 with first sentence dropped"
