"""The one training loop, from a laptop's processor to several nodes."""

import json
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch.utils.data import DataLoader
from tqdm import tqdm

from hyplib.config import RecipeSettings, Trainer
from hyplib.errors import HyplibError
from hyplib.files import FORMAT, atomic, versioned
from hyplib.models.backbones import tensor_checksum
from hyplib.models.blocks import run_block
from hyplib.models.model import Model
from hyplib.training.batches import Batches, MicroBatch
from hyplib.training.objective import Objective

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


def make_accelerator(device: torch.device, tracker: str | None = None, folder: Path | None = None) -> Accelerator:
    return Accelerator(cpu=device.type == "cpu", log_with=tracker, project_dir=folder and folder / "logs")


def uses_bf16(trainer: Trainer, device: torch.device) -> bool:
    capable = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return trainer.precision == "bf16" or (trainer.precision == "auto" and capable)


def stream(objective: Objective, batches: Batches, start: int, workers: int) -> Callable[[], list[MicroBatch]]:
    image = objective.model.image
    with objective.autocast():  # workers leave an image undecoded if its features are cached under this key
        batches.cached_as = (
            image.states_prefix(image.kept_depth) if image.kept_depth else image.output_prefix() if image.frozen else ""
        )
    order = range(start * batches.per_step, len(batches))
    items = iter(DataLoader(batches, batch_size=None, sampler=order, num_workers=workers))

    def next_step() -> list[MicroBatch]:
        parts = [next(items) for _ in range(batches.per_step)]
        for part in parts:
            if isinstance(part, HyplibError):
                raise part
        return parts

    return next_step


def _count_skips_and_cuts(progress: Progress, parts: list[MicroBatch], context: int) -> None:
    lengths = [item.length for part in parts for items in part.texts.values() for item in items]
    own = [path for part in parts for path in part.skipped], len(lengths), sum(length > context for length in lengths)
    for skipped, texts, truncated in gather_object([own]):
        if skipped:
            progress.skipped_images = sorted({*progress.skipped_images, *skipped})
        progress.texts += texts
        progress.truncated_texts += truncated


def fit(
    objective: Objective,
    batches: Batches,
    trainer: Trainer,
    folder: Path,
    validate: Callable[[Model], dict[str, float]] | None = None,
) -> Progress:
    """Train, from the state saved in `folder` if there is one."""
    model, accelerator, settings = objective.model, objective.accelerator, objective.recipe.settings
    main = accelerator.is_main_process
    for tower in (model.text, model.image):
        tower.train(not tower.frozen)
        tower.checkpointing = trainer.activation_checkpointing
        tower.run_block = torch.compile(run_block, dynamic=True) if trainer.compile else run_block
    optimiser = make_optimiser(objective)
    progress = _restore(folder / RESUME, objective, optimiser) if (folder / RESUME).is_file() else Progress()
    next_step = stream(objective, batches, progress.step, trainer.workers)
    idle = [name for name in objective.own_losses if objective.weights[name] and progress.step == 0]
    bar = tqdm(desc=folder.name, total=batches.steps, initial=progress.step, disable=not main, mininterval=2)

    with bar:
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

            _count_skips_and_cuts(progress, parts, model.context_length)
            progress.step, progress.seconds = step + 1, progress.seconds + time.perf_counter() - started
            last = progress.step == batches.steps
            if main and validate and (last or progress.step % trainer.validate_every == 0):
                logged |= {f"validation_{name}": value for name, value in validate(model).items()}
            progress.log.append({"step": progress.step, **logged})
            accelerator.log(logged, step=progress.step)
            if main and not last and progress.step % trainer.save_every == 0:
                _save(folder / RESUME, objective, optimiser, progress)
            bar.set_postfix(loss=f"{logged['loss']:.3f}", refresh=False)
            bar.update()
    return progress
