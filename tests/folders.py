"""Ways to disturb a run folder, and to see what it holds."""

import json
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from hyplib.config import StudyRow
from hyplib.runs.scoring import score_row
from hyplib.training import loop


class Killed(BaseException):
    pass


@contextmanager
def before_each_step(action):
    """Calls `action` with the number of each step that trains, counted from 0."""
    backward = loop.backward

    def watched(model, teacher, recipe, parts, seed, *rest):
        action(int(seed.split()[1]))
        return backward(model, teacher, recipe, parts, seed, *rest)

    with patch.object(loop, "backward", watched):
        yield


def killed_at(stop):
    def die(step):
        if step == stop:
            raise Killed

    return before_each_step(die)


def stop_training(train, step):
    with killed_at(step), pytest.raises(Killed):
        train()


@contextmanager
def steps_taken():
    """Yields a list that gains the number of each step that trains."""
    steps = []
    with before_each_step(steps.append):
        yield steps


def score(run, recipe, benchmark, **settings):
    return score_row(run, StudyRow(recipe=recipe, **settings), 0, [benchmark])[benchmark]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".locks" not in path.parts}


def zero_some_bytes(path):
    contents = path.read_bytes()
    assert any(contents[-200:-100])
    path.write_bytes(contents[:-200] + bytes(100) + contents[-100:])


def edit_rows(path, change):
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    path.write_text("".join(json.dumps(row | change(i, row)) + "\n" for i, row in enumerate(rows)), "utf-8")
