"""Prepares a loaded model for training: its context length, trainable layers, lift and training mode."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from accelerate import Accelerator
from torch import Tensor

from hyplib.config import RecipeSettings, Trainer
from hyplib.errors import HyplibError
from hyplib.geometry.scores import slope_on_cosine
from hyplib.models.blocks import run_block
from hyplib.models.encoder import DualEncoder
from hyplib.models.lift import LOSSLESS, Lift
from hyplib.training.batches import Batches

CALIBRATION_ROWS = 128


def prepare_towers(model: DualEncoder, settings: RecipeSettings, seed: int) -> None:
    """Stretch the text positions, and unfreeze or adapt the layers that will train."""
    torch.manual_seed(seed)
    model.text.stretch(settings.stretch)
    rank = settings.lora_rank if settings.tuning == "lora" else None
    for name, cached in (("text", model.cached_text), ("vision", model.cached_image)):
        if settings.towers in (name, "both"):
            cached.tower.adapt(settings.layers, rank, settings.lora_scale, settings.lora_dropout)
            if settings.layers:
                cached.depths = [*cached.depths, len(cached.tower.blocks) - settings.layers]


@torch.no_grad()
def prepare_lift(model: DualEncoder, batches: Batches) -> None:
    """Give the model its lift. A model that is already hyperbolic keeps its lift, unless the recipe needs another."""
    recipe = batches.recipe
    is_control = recipe.settings.geometry == "euclidean"
    reference = recipe.twin or model  # a control that continues a control is calibrated on its hyperbolic twin
    old = reference.lift
    new = recipe.new_lift(model.width).to(model.device).eval()
    # Radii that stand for depth suit only the settings that they were learned with.
    other_head = "depth" in (old.kind, new.kind) or new.own is not None or new.dimension not in (None, old.dimension)
    is_new = old.curvature is None or other_head
    lift = new if is_new else old
    if new.kind == "hubness" and lift.kind in ("lossless", "fixed"):  # their radii have no other job
        lift.kind = "hubness"
        lift.corrects_hubs = True
    lift.bank = None  # its features would go stale as the towers train

    needs_slope = is_control and batches.steps > 0 and lift.kind != "depth"
    needs_norms = lift.kind in LOSSLESS and not is_control
    if needs_slope or (is_new and (lift.projection or needs_norms)):
        _calibrate(lift, reference, batches, is_new, needs_slope)
    if is_control:
        lift.make_euclidean()
    if recipe.twin and not is_new:  # the twin gave the slope, but the head is that of the control's parent
        lift.projection = model.lift.projection
        lift.own = model.lift.own
    learns_radii = recipe.settings.lift not in ("fixed", "raw", "clipped")
    lift.unfreeze(learns_radii, recipe.settings.learn_curvature)
    model.lift = lift


def _calibrate(lift: Lift, model: DualEncoder, batches: Batches, is_new: bool, needs_slope: bool) -> None:
    """Initialise a new lift from the first rows' features, and measure the slope that sets a control's temperature."""
    rows = range(min(CALIBRATION_ROWS, len(batches.recipe.records)))
    sample = batches.load([(row, 0) for row in rows])
    images = model.encode_batches(model.cached_image, sample.images)

    def text_features(role: str) -> Tensor:
        return model.encode_batches(model.cached_text, sample.texts[role])

    texts = text_features(batches.recipe.main_role)
    if is_new and lift.projection:
        roles = torch.stack([text_features(role) for role in sample.texts])
        lift.projection.start_at_principal_axes(images, roles, sample.constants["group_id"].to(model.device) >= 0)
    if is_new and lift.kind in LOSSLESS:
        norms = [lift.head(images, "image").norm(dim=-1).mean(), lift.head(texts, "text").norm(dim=-1).mean()]
        lift.typical_norm.copy_(torch.stack(norms))
    if needs_slope:
        curvature = lift.log_curvature.exp()
        lift.slope.copy_(slope_on_cosine(lift(images, "image"), lift(texts, "text"), curvature).median())
        batches.recipe.match_temperatures(lambda role: lift(text_features(role), "text"), curvature)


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
            tower.checkpointing = trainer.activation_checkpointing
            tower.run_block = run
            undo.callback(setattr, tower, "run_block", run_block)
        model.lift.train()
        batches.recipe.learned.train()
        if not trainer.cache or batches.recipe.settings.min_crop < 1:  # a random crop is never seen again
            undo.callback(setattr, model.cache, "limit", model.cache.limit)
            model.cache.limit = 0
        try:
            yield
        except torch.OutOfMemoryError:
            fix = (
                f"Set {batches.recipe.name}.micro_batch_size below {len(batches.positions[0])}, which changes no result"
            )
            raise HyplibError(f"The GPU is out of memory. {fix}, or set trainer.activation_checkpointing.") from None
