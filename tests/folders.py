"""Ways to disturb a run folder, and to see what it holds."""

import json
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from hyplib.training.objective import Objective


class Killed(BaseException):
    pass


@contextmanager
def killed_at(stop):
    """Training dies as it reaches step `stop`, counted from 0."""
    backward = Objective.backward

    def doomed(self, parts, step, *rest):
        if step == stop:
            raise Killed
        return backward(self, parts, step, *rest)

    with patch.object(Objective, "backward", doomed):
        yield


def stop_training(train, step):
    with killed_at(step), pytest.raises(Killed):
        train()


@contextmanager
def steps_taken():
    """Yields a list that gains the number of each step that trains."""
    backward, steps = Objective.backward, []

    def counted(self, parts, step, seed, only=None):
        steps.extend([] if only else [step])
        return backward(self, parts, step, seed, only)

    with patch.object(Objective, "backward", counted):
        yield steps


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".locks" not in path.parts}


def zero_some_bytes(path):
    contents = path.read_bytes()
    assert any(contents[-200:-100])
    path.write_bytes(contents[:-200] + bytes(100) + contents[-100:])


def edit_rows(path, change):
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    path.write_text("".join(json.dumps(row | change(i, row)) + "\n" for i, row in enumerate(rows)), "utf-8")
