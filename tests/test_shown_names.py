"""A program that follows the user docs or the notebooks keeps working."""

from importlib import import_module
from operator import attrgetter
from pathlib import Path

from hyplib.notebook import start


def test_every_shown_name_is_there(parameters):
    run = start(parameters)
    objects = {"run": run, "lesson": run.lesson("hanclip"), "model": run.pretrained()}
    for line in Path(__file__).with_name("shown_names.txt").read_text().splitlines()[1:]:
        owner, *names = line.split()
        assert attrgetter(*names)(objects.get(owner) or import_module(owner)) is not None
