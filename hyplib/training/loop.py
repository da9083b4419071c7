"""The one training loop, from a laptop's processor to several nodes."""

import json
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from tqdm import tqdm

from hyplib.config import RecipeSettings, Trainer
from hyplib.errors import HyplibError
from hyplib.files import FORMAT, atomic, versioned
from hyplib.models.backbones import tensor_checksum
from hyplib.models.blocks import run_block
from hyplib.models.cache import FeatureCache
from hyplib.models.model import Model
from hyplib.training.batches import Batches, MicroBatch
from hyplib.training.objective import Objective
from hyplib.training.processes import meet
from hyplib.training.tracking import tracked

RESUME = "resume.safetensors"
# In so many first steps, a loss of the user's should reach this share of the whole gradient.
WATCHED_STEPS, NEGLIGIBLE = 8, 1e-4


@dataclass
class Progress:
    """With the weights and the optimiser, all that resuming needs: the step fixes schedule, data and random state."""

    step: int = 0
    seconds: float = 0.0
    log: list[dict[str, float]] = field(default_factory=list)
    skipped_images: list[str] = field(default_factory=list)
    texts: int = 0
    truncated_texts: int = 0


def learning_rate(settings: RecipeSettings, step: int, steps: int) -> float:
    """Linear warm-up, then a cosine towards zero."""
    if step < settings.warmup_steps:
        return settings.lr * (step + 1) / settings.warmup_steps
    return settings.lr * (1 + math.cos(math.pi * (step - settings.warmup_steps) / (steps - settings.warmup_steps))) / 2


def make_optimiser(objective: Objective) -> torch.optim.AdamW:
    settings, parameters = objective.recipe.settings, objective.parameters.values()
    groups = [
        {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": settings.weight_decay},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},  # gains, biases and the lift
    ]
    return torch.optim.AdamW(groups, settings.lr, fused=objective.model.device.type in ("cpu", "cuda"))


def _save(path: Path, objective: Objective, optimiser: torch.optim.Optimizer, progress: Progress) -> None:
    weights = objective.parameters | dict(objective.model.lift.named_buffers("lift"))  # a user's lift may alter them
    tensors: dict[str, torch.Tensor] = {f"weight/{name}": value for name, value in weights.items()}
    for index, state in optimiser.state_dict()["state"].items():
        tensors |= {f"{key}/{index}": value for key, value in state.items()}
    tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    metadata = {name: str(tensor_checksum(value)) for name, value in tensors.items()}
    with atomic(path) as partial:
        save_file(tensors, partial, metadata | {"progress": json.dumps({"format": FORMAT, **asdict(progress)})})


def read_resume(path: Path) -> tuple[Progress, dict[str, torch.Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            metadata, tensors = file.metadata(), {key: file.get_tensor(key) for key in list(file.keys())}
        if any(metadata.get(key) not in (None, str(tensor_checksum(value))) for key, value in tensors.items()):
            raise SafetensorError("a checksum has changed")
    except SafetensorError as error:
        raise HyplibError(f"{path} is damaged. Restore it, or start again with --force.") from error
    return Progress(**versioned(metadata["progress"], path)), tensors


@torch.no_grad()
def _restore(path: Path, objective: Objective, optimiser: torch.optim.Optimizer) -> Progress:
    weights, stored, (progress, tensors) = objective.model.state_dict(), optimiser.state_dict(), read_resume(path)
    for key, value in tensors.items():
        kind, name = key.split("/")
        if kind == "weight":
            weights[name].copy_(value)
        else:
            stored["state"].setdefault(int(name), {})[kind] = value.clone()
    optimiser.load_state_dict(stored)
    return progress


def uses_bf16(trainer: Trainer, device: torch.device) -> bool:
    capable = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return trainer.precision == "bf16" or (trainer.precision == "auto" and capable)


@contextmanager
def training_mode(objective: Objective, trainer: Trainer) -> Iterator[None]:
    """Set the towers up as `trainer` says. The teacher is also used elsewhere, so it gets its cache back."""
    model, teacher, run = objective.model, objective.teacher, run_block
    with ExitStack() as undo:
        if trainer.compile:
            # The two passes are two graphs. With the ordinary dropout their masks agree, however each is compiled.
            run = torch.compile(run_block, dynamic=True, options={"fallback_random": True})
            # Each tower, pass and kind of layout is a graph of its own. Past the usual 8, none would be compiled.
            undo.enter_context(torch._dynamo.config.patch(recompile_limit=256))
        for tower in (model.text, model.image):
            tower.train(not tower.frozen)
            tower.checkpointing, tower.run_block = trainer.activation_checkpointing, run
        for tower in () if trainer.cache else (model.text, model.image, teacher.text, teacher.image):
            undo.callback(setattr, tower, "cache", tower.cache)
            tower.cache = FeatureCache(limit=0)
        yield


def stream(objective: Objective, batches: Batches, start: int, workers: int) -> Callable[[], list[MicroBatch]]:
    image = objective.model.image
    batches.cached_as = ""  # workers leave an image undecoded if its features are cached under this key
    if image.caching and (image.kept_depth or image.frozen):
        with objective.autocast():
            batches.cached_as = image.states_prefix(image.kept_depth) if image.kept_depth else image.output_prefix()
    parts = batches.delivered(start, workers, objective.model.device)
    return lambda: list(islice(parts, batches.per_step))


def _count_skips_and_cuts(progress: Progress, parts: list[MicroBatch], context: int) -> None:
    lengths = [item.length for part in parts for items in part.texts.values() for item in items]
    progress.skipped_images += [path for part in parts for path in part.skipped]
    progress.texts += len(lengths)
    progress.truncated_texts += sum(length > context for length in lengths)


def _add_counts(progress: Progress, own: Progress) -> None:
    """Those of all processes. Gathering them waits for the device, so it is not done at each step."""
    for counts in gather_object([own]):
        progress.skipped_images = sorted({*progress.skipped_images, *counts.skipped_images})
        progress.texts += counts.texts
        progress.truncated_texts += counts.truncated_texts


def fit(
    objective: Objective,
    batches: Batches,
    trainer: Trainer,
    folder: Path,
    validate: Callable[[Model], dict[str, float]] | None = None,
    described: dict[str, Any] | None = None,
) -> Progress:
    """Train, from the state saved in `folder` if there is one. `described` is the name and settings for a tracker."""
    model, accelerator, settings = objective.model, objective.accelerator, objective.recipe.settings
    main, optimiser, counts = accelerator.is_main_process, make_optimiser(objective), Progress()
    progress = _restore(folder / RESUME, objective, optimiser) if (folder / RESUME).is_file() else Progress()
    idle = [name for name in objective.own_losses if objective.weights[name] and progress.step == 0]
    quiet: dict[str, Any] = {} if main else {"disable": True}  # so that TQDM_DISABLE is heeded

    with (
        training_mode(objective, trainer),
        tracked(accelerator, trainer.tracker, folder / "logs", progress.step, described),
        tqdm(desc=folder.name, total=batches.steps, initial=progress.step, mininterval=2, **quiet) as bar,
    ):
        next_step = stream(objective, batches, progress.step, trainer.workers)
        meet(accelerator)
        for step in range(progress.step, batches.steps):
            started, parts = time.perf_counter(), next_step()
            alone = {name: objective.backward(parts, step, batches.seed, name)["gradient_norm"] for name in idle}
            logged = objective.backward(parts, step, batches.seed)
            if not math.isfinite(logged["gradient_norm"]):
                raise HyplibError(f"At step {step + 1} the gradient is not finite. Lower lr, or raise temperature.")
            idle = [name for name in idle if alone[name] <= NEGLIGIBLE * logged["gradient_norm"]]
            while idle and step + 1 == min(WATCHED_STEPS, batches.steps):
                warnings.warn(
                    f"Your loss {idle.pop()} teaches nothing: its gradient was negligible for {step + 1} steps. "
                    f"Raise its weight, or use embeddings of a tower that trains (towers is {settings.towers}).",
                    stacklevel=2,
                )
            for group in optimiser.param_groups:
                group["lr"] = logged["lr"] = learning_rate(settings, step, batches.steps)
            optimiser.step()
            model.lift.clamp_()

            _count_skips_and_cuts(counts, parts, model.context_length)
            progress.step, progress.seconds = step + 1, progress.seconds + time.perf_counter() - started
            last = progress.step == batches.steps
            validates = validate and (last or progress.step % trainer.validate_every == 0)
            if saves := last or progress.step % trainer.save_every == 0:
                _add_counts(progress, counts)
                counts = Progress()
            if main and validate and validates:
                logged |= {f"validation_{name}": value for name, value in validate(model).items()}
            progress.log.append({"step": progress.step, **logged})
            accelerator.log(logged, step=progress.step)
            if main and saves and not last:
                _save(folder / RESUME, objective, optimiser, progress)
            if validates or saves:
                meet(accelerator)
            bar.set_postfix(loss=f"{logged['loss']:.3f}", refresh=False)
            bar.update()
    return progress
