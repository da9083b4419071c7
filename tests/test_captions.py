import random
import runpy
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyplib import HyplibError
from hyplib.data import denials
from hyplib.data.questions import read_questions
from hyplib.data.readers import read_records
from hyplib.data.records import Record
from hyplib.data.scenes import write_scenes
from hyplib.models.inputs import Tokenizer
from hyplib.text import absence, negation
from hyplib.text.captions import PERTURBATIONS, later_windows, perturb, sentences, window_weights, windows
from hyplib.text.clauses import read_query

PARTS = ["Dr. Lee holds a 2.5 kg cat.", 'A sign reads "Stop!"', "Is it raining?", "The end"]
TEXT = " ".join(PARTS)


def test_sentences():
    assert sentences(TEXT) == PARTS


def test_perturbations():
    assert perturb(TEXT, "no_first") == " ".join(PARTS[1:])
    assert sorted(perturb(TEXT, "shuffle").split()) == sorted(TEXT.split())
    assert len({perturb(TEXT, "shuffle", seed) for seed in range(9)}) > 1
    for count in (2, 3):
        kept = sentences(perturb(TEXT, f"keep{count}"))
        assert len(kept) == count and kept == [part for part in PARTS if part in kept]
    for share in (30, 50):
        assert len(perturb("word " * 4000, f"drop{share}").split()) == pytest.approx(40 * (100 - share), abs=100)


@pytest.mark.parametrize("name", PERTURBATIONS)
def test_a_perturbation_is_repeatable_and_never_empty(name):
    assert perturb(TEXT, name, 3) == perturb(TEXT, name, 3)
    assert {perturb("cat", name, seed) for seed in range(9)} == {"cat"}


@settings(derandomize=True, deadline=None)
@given(st.text("ab .!\n", min_size=1), st.integers(1, 20))
def test_windows_fit_and_lose_nothing(text, size):
    pieces = windows(text, lambda piece: len(piece) <= size)
    assert all(len(piece) <= size for piece in pieces)
    assert "".join("".join(pieces).split()) == "".join(text.split())


SPOKEN = [
    "in this image a man is holding a red kite",
    "behind him two dogs run on the grass",
    "on the left we can see a bench and a lamp",
    "in the background there are trees",
]


@pytest.mark.parametrize("end", ["", "."])
def test_speech_has_sentences_too(end):
    text = " ".join(SPOKEN) + end
    assert sentences(text) == [*SPOKEN[:-1], SPOKEN[-1] + end]
    assert perturb(text, "no_first") == text.removeprefix(f"{SPOKEN[0]} ")
    assert all(len(perturb(text, "keep2", seed)) < 0.6 * len(text) for seed in range(5))
    assert len({perturb(text, "shuffle", seed) for seed in range(9)}) > 1
    assert [len(part.split()) for part in sentences("word " * 60)] == [25, 25, 10]
    assert sentences(f"Look. {text}") == ["Look.", text]  # someone who uses full stops is taken at their word


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab.", min_size=1, max_size=6), min_size=1, max_size=60), st.integers(8, 60))
def test_later_windows_fit_and_reach_the_end(words, size):
    text = " ".join(words)
    later = later_windows(text, lambda piece: len(piece) <= size)
    assert all(len(piece) <= size for piece in later) and bool(later) == (len(text) > size)
    assert not later or text.replace(" ", "").endswith(later[-1].replace(" ", ""))


def test_a_short_last_window_is_filled_out():
    assert later_windows("One two three four. Five.", lambda piece: len(piece) <= 19) == ["three four. Five."]


def test_the_later_windows_together_weigh_a_third_of_the_first():
    assert window_weights("A red bus. A wet road. A grey sky.", ["A wet road.", "A grey sky."]) == [1, 1 / 6, 1 / 6]


@pytest.mark.parametrize("size", range(120, 400, 35))
def test_boilerplate_weighs_little_wherever_the_windows_part_it(size):
    filler = "All rights are reserved by the agency. Prints come in three sizes. Ask us for a licence today. " * 12
    text = filler + "A snail sits beside a red car, and above them both hangs a very large watermelon."
    later = later_windows(text, lambda piece: len(piece) <= size)
    *boilerplate, news = window_weights(text, later)
    assert news > 3 * sum(boilerplate)


def test_windows_do_linear_work():
    def work(count):
        seen = []
        windows("A short sentence. " * count, lambda piece: seen.append(len(piece)) or len(piece) < 200)
        return sum(seen)

    assert work(1000) < 11 * work(100)


def test_the_datas_own_negative_comes_first():
    assert (
        denials.negative_caption(Record("a", negative_captions=("no cat",)), "A dog in a park.", random.Random())
        == "no cat"
    )


@pytest.mark.parametrize(
    ("caption", "edits"),
    [
        ("a table with a vase", {"a table without a vase"}),
        ("A man rides a horse.", {"A man does not ride a horse."}),
        ("a bus by a kerb, in a city", {"a bus, not by a kerb, in a city", "a bus by a kerb, not in a city"}),
        ("Two dogs are sitting on a bed", {"Two dogs are not sitting on a bed"}),
        ("The cake has candles", {"The cake does not have candles"}),
        ("a girl wearing red boots", {"a girl not wearing red boots"}),
        ("a bowl filled with soup", {"a bowl not filled with soup"}),
        ("a tall building with a clock", {"a tall building without a clock"}),
        ("a small dining room with chairs", {"a small dining room without chairs"}),
        ("There is a cat on the sofa", {"There is a cat, not on the sofa"}),
        ("a street with no cars at night", {"a street with no cars, not at night"}),
        ("a cat and a dog", {"a cat and no dog"}),
        ("red mug", {"not red mug"}),
    ],
)
def test_one_phrase_is_negated_in_place(caption, edits):
    assert {denials.negative_caption(Record("a"), caption, random.Random(seed)) for seed in range(20)} == edits


def test_templates_from_a_file(tmp_path):
    (path := tmp_path / "templates.txt").write_text("\ufeffNot {not} {caption}!\r\n\r\n", encoding="utf-8")
    assert (
        negation.negated_positive("A {0} cat.", random.Random(), negation.read_templates(path))
        == "Not {not} a {0} cat!"
    )
    path.write_text("{caption}\nnothing here\n")
    with pytest.raises(HyplibError, match="line 2"):
        negation.read_templates(path)


def test_only_the_first_absence_statement_is_true():
    def said(text):  # the clause reader is an independent witness
        reading = read_query(text)
        sides = (" ".join(side) for side in (reading.affirmed, reading.denied))
        return tuple([noun for noun in ("dog", "chair") if noun in side] for side in sides)

    rng = random.Random(0)
    questions = [absence.choices("dog", "chair", rng) for _ in range(200)]
    meant = [[(" ".join(x.affirmed), " ".join(x.denied)) for x in options] for options in questions]
    assert {options[0] for options in meant} == {("dog", ""), ("", "chair"), ("dog", "chair")}
    assert all(options[1:] == [("chair", ""), ("", "dog"), ("chair", "dog")] for options in meant)
    # The wordings go beyond what the reader knows, so it cannot agree with all.
    assert sum(said(x) == (x.affirmed, x.denied) for options in questions for x in options) > 0.9 * 800


def test_the_wordings_kept_for_testing_are_never_trained_on():
    unseen = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/wordings.py"))
    rng = random.Random(0)
    trained = {x.lower().rstrip(".") for _ in range(20_000) for x in absence.choices("dog", "dog", rng)}
    for form in (*unseen["AFFIRMED"], *unseen["DENIED"], *unseen["BOTH"]):
        assert form.format(a="a dog", b="a dog", noun="dog").lower().rstrip(".") not in trained
    assert not [text for text in trained if "devoid" in text or "omit" in text]


def test_things_come_from_captions_when_there_are_no_labels():
    kitchen = Record("a", ("A tall man standing in a kitchen.", "The man with an apron"))
    assert denials.objects_in(kitchen) == ("man", "kitchen", "apron")


def test_scenes_are_seeded_and_tested_in_other_words(scenes, tmp_path):
    write_scenes(tmp_path, train=16, test=9)
    for name in ("train.jsonl", "mcq.csv", "images/test_0003.png"):
        assert (tmp_path / name).read_bytes() == (scenes / name).read_bytes()
    train, test = (read_records(scenes / f"{name}.jsonl") for name in ("train", "test"))
    said = [{part for r in side for part in (*r.captions, *sentences(r.long_captions[0]))} for side in (train, test)]
    assert not said[0] & said[1]
    assert all(name in r.long_captions[0] for r in train + test for name in r.objects)
    assert {question.kind for question in read_questions(scenes / "mcq.csv")} == {"affirmed", "negated", "hybrid"}


def test_far_captions_name_their_objects_after_token_300(scenes):
    far, test = (read_records(scenes / f"{name}.jsonl") for name in ("far", "test"))
    for record, known in zip(far, test, strict=True):
        text = record.long_captions[0]
        assert Tokenizer.load("clip").lengths([text[: min(text.index(f" {name}.") for name in known.objects)]])[0] > 300
