"""Makes a loaded model ready to train: its context, what in it learns, its lift, and how its towers run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from accelerate import Accelerator
from torch import Tensor

from hyplib.config import RecipeSettings, Trainer
from hyplib.errors import HyplibError
from hyplib.geometry.kernels import pairwise_distance
from hyplib.models.blocks import run_block
from hyplib.models.encoder import DualEncoder
from hyplib.models.lift import Lift
from hyplib.training.batches import Batches

CALIBRATION_ROWS = 128


def prepare_towers(model: DualEncoder, settings: RecipeSettings, seed: int) -> None:
    torch.manual_seed(seed)
    model.text.stretch(settings.stretch)
    rank = settings.lora_rank if settings.tuning == "lora" else None
    for name, cached in (("text", model.cached_text), ("vision", model.cached_image)):
        if settings.towers in (name, "both"):
            cached.tower.adapt(settings.layers, rank, settings.lora_scale, settings.lora_dropout)
            if settings.layers:
                cached.depths = [*cached.depths, len(cached.tower.blocks) - settings.layers]


def slope_on_cosine(images: Tensor, texts: Tensor, curvature: Tensor) -> Tensor:
    """The median, over all pairs, of how fast distance falls as the cosine rises at fixed radii."""
    root = curvature.sqrt()
    sinh_image, sinh_text = ((root * x.norm(dim=-1)).sinh() for x in (images, texts))
    sinh_distance = (root * pairwise_distance(images, texts, curvature)).sinh()
    return (sinh_image[:, None] * sinh_text / (root * sinh_distance)).median()


@torch.no_grad()
def prepare_lift(model: DualEncoder, batches: Batches) -> None:
    """Give the model its lift. A model that is hyperbolic already keeps its own, unless the recipe needs another."""
    recipe = batches.recipe
    control = recipe.settings.geometry == "euclidean"
    measured = recipe.twin or model
    old, new = measured.lift, recipe.new_lift(model.width).to(model.device)
    # Radii that stand for depth suit only the settings that they were learned with.
    other_head = "depth" in (old.kind, new.kind) or new.own is not None or new.dimension not in (None, old.dimension)
    fresh = old.curvature is None or other_head
    lift = new if fresh else old

    needs_slope = control and batches.steps > 0 and lift.kind != "depth"
    needs_norms = lift.kind == "lossless" and not control
    if needs_slope or (fresh and (lift.projection or needs_norms)):
        _calibrate(lift, measured, batches, fresh, needs_slope)
    if control:
        lift.make_euclidean()
    if recipe.twin and not fresh:  # the twin gave the slope, but a control goes on with its own parent's head
        lift.projection, lift.own = model.lift.projection, model.lift.own
    lift.unfreeze(radii=recipe.settings.lift != "fixed")
    model.lift = lift


def _calibrate(lift: Lift, model: DualEncoder, batches: Batches, fresh: bool, needs_slope: bool) -> None:
    """Measure on the first rows where a fresh lift starts, and the slope that sets a control's temperature."""
    sample = batches.load([(row, 0) for row in range(min(CALIBRATION_ROWS, len(batches.recipe.records)))])
    images = model.encode_batches(model.cached_image, sample.images)
    texts = model.encode_batches(model.cached_text, sample.texts[batches.recipe.main_role])
    if fresh and lift.projection:
        roles = torch.stack([model.encode_batches(model.cached_text, items) for items in sample.texts.values()])
        lift.projection.start_at_principal_axes(images, roles, sample.ids["group_id"].to(model.device) >= 0)
    if fresh and lift.kind == "lossless":
        norms = [lift.head(images, "image").norm(dim=-1).mean(), lift.head(texts, "text").norm(dim=-1).mean()]
        lift.typical_norm.copy_(torch.stack(norms))
    if needs_slope:
        lift.slope.copy_(slope_on_cosine(lift(images, "image"), lift(texts, "text"), lift.log_curvature.exp()))


@contextmanager
def training_mode(model: DualEncoder, batches: Batches, trainer: Trainer, accelerator: Accelerator) -> Iterator[None]:
    """Run the towers as `trainer` says until the block ends, and then close its tracker."""
    with ExitStack() as undo:
        undo.callback(model.eval)
        for tracker in accelerator.trackers:
            undo.callback(tracker.finish)
        run = run_block
        if trainer.compile:
            # The two passes are two graphs. With the ordinary dropout their masks agree, however each is compiled.
            run = torch.compile(run_block, dynamic=True, options={"fallback_random": True})
            # Each tower, pass and kind of layout is a graph of its own. Past the usual 8, none would be compiled.
            undo.enter_context(torch._dynamo.config.patch(recompile_limit=256))
        for tower in (model.text, model.image):
            tower.train(not tower.frozen)
            tower.checkpointing, tower.run_block = trainer.activation_checkpointing, run
            undo.callback(setattr, tower, "run_block", run_block)
        model.lift.train()
        if not trainer.cache:
            undo.callback(setattr, model.cache, "limit", model.cache.limit)
            model.cache.limit = 0
        try:
            yield
        except torch.OutOfMemoryError:
            fix = f"Set {batches.recipe.name}.micro_batch_size below {len(batches.spots[0])}, which changes no result"
            raise HyplibError(f"The GPU is out of memory. {fix}, or set trainer.activation_checkpointing.") from None
