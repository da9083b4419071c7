"""The recipes, one a file. `contrastive.py` is the plainest, and the others inherit from it."""

from hyplib.training.recipes.absence import Absence
from hyplib.training.recipes.contrastive import Contrastive
from hyplib.training.recipes.hanclip import HANCLIP
from hyplib.training.recipes.hierarchy import Hierarchy
from hyplib.training.recipes.hyfl import HyFL
from hyplib.training.recipes.meru import MERU

RECIPES: dict[str, type[Contrastive]] = {
    "contrastive": Contrastive,
    "meru": MERU,
    "hyfl": HyFL,
    "hanclip": HANCLIP,
    "absence": Absence,
    "hierarchy": Hierarchy,
}
