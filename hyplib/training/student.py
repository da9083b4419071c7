"""Makes a loaded model ready to train: its context, what in it learns, and its lift."""

import torch
from torch import Tensor

from hyplib import geometry
from hyplib.config import RecipeSettings
from hyplib.models.adapters import adapt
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
    lift, new = measured.lift, batches.recipe.new_lift(model.width).to(model.device)
    # Radii that stand for depth suit only the settings that they were learned with.
    other_head = "depth" in (lift.kind, new.kind) or new.own is not None or new.dimension not in (None, lift.dimension)
    lift = new if (fresh := lift.curvature is None or other_head) else lift
    needs_norms, sloped = fresh and lift.kind == "lossless", control and batches.steps > 0 and lift.kind != "depth"
    if (fresh and lift.projection) or sloped or (needs_norms and not control):
        sample = batches.load(list(range(min(CALIBRATION_ROWS, len(batches.recipe.records)))), variant=0)
        images = measured.encode_batches(measured.image, sample.images)[:, 0]
        texts = measured.encode_batches(measured.text, sample.texts[batches.recipe.main_role])[:, 0]
        if fresh and lift.projection:
            roles = torch.stack([measured.encode_batches(measured.text, x)[:, 0] for x in sample.texts.values()])
            lift.projection.start_at_principal_axes(images, roles, sample.constants["group_id"].to(model.device) >= 0)
        if needs_norms:
            norms = [lift.head(images, "image").norm(dim=-1).mean(), lift.head(texts, "text").norm(dim=-1).mean()]
            lift.typical_norm.copy_(torch.stack(norms))
        if sloped:
            lift.slope.copy_(slope_on_cosine(lift(images, "image"), lift(texts, "text"), lift.log_curvature.exp()))
    if control:
        lift.make_euclidean()
    if twin and not fresh:  # the twin gave the slope, but a control goes on with its own parent's head
        lift.projection, lift.own = model.lift.projection, model.lift.own
    lift.unfreeze(radii=settings.lift != "fixed")
    model.lift = lift
