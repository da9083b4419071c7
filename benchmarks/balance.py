"""Each loss term's share of the towers' gradient, in a study's rows: python benchmarks/balance.py PARAMS STUDY

Further arguments change parameters, as --set does. Each row is measured before its training and after it.
"""

import sys

import pandas as pd

from hyplib.parameters import load_config
from hyplib.runs.work import Work
from hyplib.training.batches import Batches
from hyplib.training.first_step import term_shares

BATCHES = 4


def mean_shares(model, teacher, recipe):
    """In percent, over the first few batches. Every weight of a tower that trains counts."""
    model.text.requires_grad_(recipe.settings.towers in ("text", "both"))
    model.image.requires_grad_(recipe.settings.towers in ("vision", "both"))
    batches = Batches(recipe, model, teacher, seed=0)
    return 100 * pd.DataFrame(term_shares(model, teacher, batches, index) for index in range(BATCHES)).mean()


if __name__ == "__main__":
    run = Work(load_config(sys.argv[1], sys.argv[3:]))
    table = {}
    for label, row in run.config.ablations.studies[sys.argv[2]].rows().items():
        if row.recipe != "pretrained":
            recipe = run.recipe(run.job(row.recipe, **row.settings))
            for when, changes in {"before": {"steps": 0}, "after": {}}.items():
                model = run.model(row.recipe, **row.settings | changes)
                table[label, when] = mean_shares(model, run.pretrained(), recipe)
    print(pd.DataFrame(table).T.round(2).to_string())
