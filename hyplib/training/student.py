"""Makes a loaded model ready to train: its context, what in it learns, and its lift."""

import torch
from torch import Tensor

from hyplib import geometry
from hyplib.config import RecipeSettings
from hyplib.models.adapters import adapt
from hyplib.models.lift import Lift
from hyplib.models.model import Model
from hyplib.training.batches import Batches

CALIBRATION_ROWS = 128


def prepare_towers(model: Model, settings: RecipeSettings, seed: int) -> None:
    torch.manual_seed(seed)
    model.text.stretch(settings.stretch)
    rank = settings.lora_rank if settings.tuning == "lora" else None
    for name, tower in (("text", model.text), ("vision", model.image)):
        if settings.towers in (name, "both"):
            adapt(tower, settings.layers, rank, settings.lora_scale, settings.lora_dropout)


def slope_on_cosine(images: Tensor, texts: Tensor, curvature: Tensor) -> Tensor:
    """The median, over all pairs, of how fast distance falls as the cosine rises at fixed radii."""
    root = curvature.sqrt()
    sinh_image, sinh_text = ((root * x.norm(dim=-1)).sinh() for x in (images, texts))
    sinh_distance = (root * geometry.pairwise_distance(images, texts, curvature)).sinh()
    return (sinh_image[:, None] * sinh_text / (root * sinh_distance)).median()


@torch.no_grad()
def prepare_lift(model: Model, settings: RecipeSettings, batches: Batches, twin: Model | None = None) -> None:
    """Give the model its lift, measuring on the first rows what the lift needs. A hyperbolic model keeps its own.

    A control is measured on `twin`, the model that its hyperbolic twin starts from, if that is another than its own.
    """
    measured, control = twin or model, settings.geometry == "euclidean"
    lift, fresh = measured.lift, measured.lift.curvature is None
    if fresh:
        lift = Lift(settings.lift, model.width, settings.radius, settings.curvature).to(model.device)
    needs_norms = fresh and settings.lift == "lossless"
    if batches.steps > 0 if control else needs_norms:
        sample = batches.load(list(range(min(CALIBRATION_ROWS, len(batches.recipe.records)))), variant=0)
        images = measured.encode_batches(measured.image, sample.images)[:, 0]
        texts = measured.encode_batches(measured.text, sample.texts[batches.recipe.main_role])[:, 0]
        if needs_norms:
            lift.typical_norm.copy_(torch.stack([images.norm(dim=-1).mean(), texts.norm(dim=-1).mean()]))
        if control:
            lift.slope.copy_(slope_on_cosine(lift(images, "image"), lift(texts, "text"), lift.log_curvature.exp()))
    if control:
        lift.kind = "euclidean"
    elif settings.lift != "fixed":
        lift.unfreeze()
    model.lift = lift
