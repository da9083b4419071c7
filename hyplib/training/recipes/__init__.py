"""The recipes. Each recipe's section in `Config` has a file of its name here."""

from importlib import import_module

from hyplib.config import RECIPE_NAMES
from hyplib.training.recipes.contrastive import Contrastive, Outputs, matches

__all__ = ["RECIPES", "Contrastive", "Outputs", "matches"]
RECIPES: dict[str, type[Contrastive]] = {
    name: import_module(f"{__name__}.{name}").RECIPE
    for name in ("contrastive", *RECIPE_NAMES)  # the plainest first
}
