"""Makes a loaded model ready to train: its context, what in it learns, and its lift."""

import torch

from hyplib.config import Recipe
from hyplib.geometry.scores import similarity
from hyplib.models.adapters import adapt
from hyplib.models.lift import Lift
from hyplib.models.model import Model
from hyplib.training.batches import Batches

CALIBRATION_ROWS = 128


def prepare_towers(model: Model, settings: Recipe, seed: int) -> None:
    torch.manual_seed(seed)
    model.text.stretch(settings.stretch)
    rank = settings.lora_rank if settings.tuning == "lora" else None
    for name, tower in (("text", model.text), ("vision", model.image)):
        if settings.towers in (name, "both"):
            adapt(tower, settings.layers, rank, settings.lora_scale, settings.lora_dropout)


@torch.no_grad()
def prepare_lift(model: Model, settings: Recipe, batches: Batches) -> None:
    """Give the model its lift, measuring on the first rows what the lift needs. A hyperbolic model keeps its own."""
    lift, control = model.lift, settings.geometry == "euclidean"
    fresh = lift.curvature is None
    if fresh:
        lift = Lift(settings.lift, model.width, settings.radius, settings.curvature).to(model.device)
    if batches.steps if control else fresh and settings.lift == "lossless":
        sample = batches.load(list(range(min(CALIBRATION_ROWS, len(batches.recipe.records)))), variant=0)
        images = model.encode_batches(model.image, sample.images)[:, 0]
        texts = model.encode_batches(model.text, sample.texts[batches.recipe.main_role])[:, 0]
        if fresh and settings.lift == "lossless":
            lift.typical_norm.copy_(torch.stack([images.norm(dim=-1).mean(), texts.norm(dim=-1).mean()]))
        if control:
            cosine = similarity(images, texts, None)
            # The local slope of -distance on cosine. A regression across pairs would mistake radius for angle.
            a, b = (
                x.norm(dim=-1) * lift.log_curvature.exp().sqrt() for x in (lift(images, "image"), lift(texts, "text"))
            )
            cosh = a.cosh()[:, None] * b.cosh() - a.sinh()[:, None] * b.sinh() * cosine
            slopes = a.sinh()[:, None] * b.sinh() / (cosh.square() - 1).sqrt() / lift.log_curvature.exp().sqrt()
            lift.slope.copy_(slopes.nanmedian())
    if control:
        lift.kind = "euclidean"
    elif settings.lift != "fixed":
        lift.unfreeze()
    model.lift = lift
