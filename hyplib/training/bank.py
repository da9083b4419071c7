"""Fills the bank of the lift `hubness` with features of the training rows, from the towers as they now are."""

import random
from collections.abc import Iterable
from itertools import islice

import torch

from hyplib.data.images import image_problem
from hyplib.models.encoder import DualEncoder
from hyplib.models.hubs import Bank
from hyplib.training.recipes.contrastive import Contrastive


def keeps_bank(model: DualEncoder, recipe: Contrastive) -> bool:
    return model.lift.corrects_hubs and recipe.settings.hub_weight > 0


def _shuffled(items: Iterable[str], seed: str) -> list[str]:
    """The distinct items, in an order that does not depend on the run's seed, so that runs share cached features."""
    distinct = list(filter(None, dict.fromkeys(items)))
    random.Random(seed).shuffle(distinct)
    return distinct


def fill_bank(model: DualEncoder, recipe: Contrastive, bf16: bool = False) -> None:
    """Give the model's lift its bank, if it keeps one. A model that continues another draws on that one's rows too."""
    if not keeps_bank(model, recipe):
        return
    settings = recipe.settings
    records = [*recipe.all_records, *recipe.parent_records]
    paths = _shuffled((record.image for record in records), "images")
    readable = (path for path in paths if not (recipe.skip_unreadable and image_problem(path, decode=True)))
    images = list(islice(readable, settings.bank_size))
    texts = _shuffled((text for record in records for text in recipe.bank_texts(record)), "texts")[: settings.bank_size]
    if not (images and texts):  # such as rows that have only object labels
        return
    lift = model.lift
    with model.inference(), torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
        image_features = lift.head(model.image_features(images), "image")
        text_features = lift.head(model.text_features(texts), "text")
    lift.bank = Bank(image_features, text_features, settings.hub_neighbours).to(model.device)
    lift.bank.calibrate(settings.hub_weight, lift.log_scale.exp(), lift.curvature)
