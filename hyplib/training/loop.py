"""The one training loop, from a laptop's CPU to several nodes.

    model = hyplib.load("ViT-B-32-quickgelu:openai")
    train(model, HANCLIP(HANCLIPSettings(epochs=2), read_records("train.csv")), Path("my_model"))

A *recipe* (see recipes/) says which captions a row has, and which loss terms a batch has. All else happens here.
"""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from tqdm import tqdm

from hyplib.config import RecipeSettings, Trainer
from hyplib.data.hashes import all_image_hashes
from hyplib.errors import HyplibError
from hyplib.files import remarks, say
from hyplib.models import checkpoint
from hyplib.models.devices import device_name, seed_random, to_device, uses_bf16
from hyplib.models.encoder import DualEncoder
from hyplib.models.lift import Lift
from hyplib.training.bank import fill_bank, keeps_bank
from hyplib.training.batches import Batches, MicroBatch, stable_id
from hyplib.training.processes import barrier, make_accelerator, sum_gradients
from hyplib.training.progress import Progress
from hyplib.training.recipes.contrastive import Contrastive, Outputs
from hyplib.training.student import prepare_lift, prepare_towers, training_mode
from hyplib.training.tracking import start_tracker

Numbers = dict[str, float]


def train(
    model: DualEncoder,
    recipe: Contrastive,
    folder: Path | None,
    trainer: Trainer | None = None,
    seed: int = 0,
    validate: Callable[[], Numbers] | None = None,
    name: str = "training",
) -> None:
    """Train `model` in place and save it in `folder`. If a stopped call left its state there, go on from that.

    Without a folder nothing is stored. Under a launcher, every process calls this.
    """
    settings = recipe.settings
    trainer = trainer or Trainer()
    accelerator = make_accelerator(model.device, trainer.tracker, folder)
    main = accelerator.is_main_process
    bf16 = uses_bf16(trainer.precision, model.device)

    # 1. Prepare. The teacher is the model as it was: some recipes hold the student close to it.
    teacher = model.frozen_copy()
    prepare_towers(model, settings, seed)
    batches = Batches(recipe, model, teacher, seed, accelerator.process_index, accelerator.num_processes)
    prepare_lift(model, batches)
    if batches.batch_size < settings.batch_size:
        say(f"There are only {batches.samples} rows, so a batch holds {batches.batch_size}, not {settings.batch_size}.")
    trained_on = model.trained_on
    if main and (batches.steps or keeps_bank(model, recipe)):  # now, so that reading every image delays no save
        trained_on = np.union1d(trained_on, all_image_hashes(recipe.all_records))

    # 2. The optimiser. Gains, biases and the lift's few numbers do not decay.
    learners = learning_modules(model, recipe.learned.to(model.device))
    trainable = [parameter for parameter in learners.parameters() if parameter.requires_grad]
    if batches.steps and not trainable:
        raise HyplibError("Nothing in this model can learn. Set towers to text, or give it a dimension.")
    groups = [
        {"params": [p for p in trainable if p.ndim >= 2], "weight_decay": settings.weight_decay},
        {"params": [p for p in trainable if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(groups, betas=settings.betas, fused=model.device.type in ("cpu", "cuda"))

    # 3. Resume. The seed and the step fix the schedule, the rows and the dropout, so none of those is stored.
    progress = Progress()
    if folder and (folder / checkpoint.RESUME).is_file():
        progress = Progress(**checkpoint.resume(folder / checkpoint.RESUME, learners, optimiser))

    # 4. The steps.
    used = settings.model_dump(mode="json", exclude={"data"}) | {"lr": settings.peak_lr(batches.steps)}
    description = {"recipe": recipe.name, "settings": used, "seed": seed}
    if main and trainer.tracker and folder:
        start_tracker(accelerator, trainer.tracker, folder, progress.step, name, description)
    quiet: dict[str, Any] = {} if main else {"disable": True}
    bar = tqdm(desc=name, total=batches.steps, initial=progress.step, mininterval=2, file=remarks(), **quiet)
    with training_mode(model, batches, trainer, accelerator), bar:
        stream = batches.stream(model, progress.step, trainer.workers, bf16)
        barrier()
        for step in range(progress.step, batches.steps):
            started = time.perf_counter()
            parts = next(stream)
            optimiser.zero_grad()
            logged = backward(model, teacher, recipe, parts, f"{seed} {step}", accelerator, bf16)
            require_finite(logged, f"At step {step + 1}")
            logged["lr"] = learning_rate(settings, step, batches.steps)
            for group in optimiser.param_groups:
                group["lr"] = logged["lr"]
            if settings.max_gradient_norm:
                torch.nn.utils.clip_grad_norm_(trainable, settings.max_gradient_norm)
            optimiser.step()
            recipe.after_step(model.lift)
            progress.advance(parts, model.context_length, time.perf_counter() - started)

            last = progress.step == batches.steps
            if last:  # no later step will notice an overflow
                require_finite(largest_values(model, recipe, parts[0], bf16), "After the last step")
            validates = validate is not None and (last or progress.step % trainer.validate_every == 0)
            if main and validate and validates:
                logged |= validation_scores(model, recipe, validate, bf16)
            if validates:  # the other processes wait here, since NCCL would time out on a long validation
                barrier()
            progress.log.append({"step": progress.step, **logged})
            accelerator.log(logged, step=progress.step)
            if not last and progress.step % trainer.save_every == 0:
                progress.collect()
                if main and folder:
                    checkpoint.save_resume(folder / checkpoint.RESUME, learners, optimiser, asdict(progress))
                barrier()
            bar.set_postfix(loss=f"{logged['loss']:.3f}", refresh=False)
            bar.update()
        fill_bank(model, recipe, bf16)

    # 5. Save.
    progress.collect()
    machine = {"device": device_name(model.device), "processes": accelerator.num_processes, "bf16": bf16}
    earlier = {"started_from": model.history} if model.history else {}
    model.history = description | progress.summary(recipe, model.context_length) | machine | earlier
    model.trained_on = trained_on
    if settings.learn_temperature:
        model.logit_terms["logit_scale"] = -torch.as_tensor(recipe.temperature(model.lift)).detach().log()
    if main and folder:
        checkpoint.save(model, folder)
    barrier()


def learning_modules(model: DualEncoder, recipe_modules: nn.Module) -> nn.ModuleDict:
    """Everything that may learn, under the names that the resume file uses."""
    return nn.ModuleDict({**dict(model.named_children()), "recipe": recipe_modules})


def learning_rate(settings: RecipeSettings, step: int, steps: int) -> float:
    """Linear warm-up, then a cosine towards zero."""
    peak = settings.peak_lr(steps)
    if step < settings.warmup_steps:
        return peak * (step + 1) / settings.warmup_steps
    return peak * (1 + math.cos(math.pi * (step - settings.warmup_steps) / (steps - settings.warmup_steps))) / 2


def backward(
    model: DualEncoder,
    teacher: DualEncoder,
    recipe: Contrastive,
    parts: list[MicroBatch],
    seed: str,
    accelerator: Accelerator,
    bf16: bool = False,
) -> Numbers:
    """Leave the whole batch's exact gradient on the parameters, and return what there is to log.

    A contrastive loss compares every row with every other, so it cannot be summed over the micro-batches `parts`.
    Gradient caching (Gao et al., 2021) needs the memory of only one of them at a time.
    """
    rank = accelerator.process_index
    seeds = [f"{seed} {rank} {index}" for index in range(len(parts))]
    # Listed once, since walking the modules takes as long as a small layer does on a GPU.
    parameters = [*model.parameters(), *recipe.learned.parameters()]

    # First pass: embed every row, without a graph. The last part keeps its graph, which spares its second pass.
    pieces = []
    for part, part_seed in zip(parts, seeds, strict=True):
        fixed = constants(teacher, recipe, part, bf16)
        with torch.set_grad_enabled(part is parts[-1]):
            outputs = embed(model, recipe, part, part_seed, bf16)
        pieces.append({key: value.detach() for key, value in outputs.items()} | fixed)
    batch = accelerator.gather(concatenated(pieces))

    # The loss of the whole batch, and its gradient with respect to the embeddings.
    for key, value in outputs.items():
        batch[key].requires_grad_(value.requires_grad)
    terms, weights = loss_terms(recipe, batch, model.lift)
    loss = torch.stack([weights[key] * term for key, term in terms.items()]).sum()
    loss.backward()
    # Parameters inside the loss, such as the curvature, now have their whole gradient in every process.
    for gradient in gradients(parameters):
        gradient /= accelerator.num_processes

    # Second pass: embed each part again, with the same dropout, and pass its rows' share of that gradient back.
    end = (rank + 1) * sum(len(part.images) for part in parts)
    for part, part_seed in zip(reversed(parts), reversed(seeds), strict=True):
        if part is not parts[-1]:
            outputs = embed(model, recipe, part, part_seed, bf16)
        start = end - len(part.images)
        used = [key for key in outputs if batch[key].grad is not None]
        torch.autograd.backward([outputs[key] for key in used], [batch[key].grad[start:end] for key in used])
        end = start
    sum_gradients(gradients(parameters), accelerator)

    logged = terms | {"loss": loss, "gradient_norm": torch.nn.utils.get_total_norm(gradients(parameters))}
    logged |= recipe.diagnostics(batch, model.lift)
    return dict(zip(logged, torch.stack(list(logged.values())).tolist(), strict=True))  # the step's one wait for a GPU


def loss_terms(recipe: Contrastive, batch: Outputs, lift: Lift) -> tuple[Outputs, Numbers]:
    """The whole batch's loss terms, the recipe's and then the custom ones, and the weight of each."""
    batch["text"] = batch[recipe.main_role]
    terms = recipe.terms(batch, lift)
    weights = dict(recipe.weights())
    for name, (custom_loss, weight) in recipe.custom_losses.items():
        terms[name] = custom_loss(batch, lift.curvature)
        weights[name] = weight
    return terms, weights


def embed(model: DualEncoder, recipe: Contrastive, part: MicroBatch, seed: str, bf16: bool = False) -> Outputs:
    """The student's outputs for a micro-batch. The same seed draws the same dropout masks."""
    seed_random(stable_id(seed), model.device)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
        return recipe.outputs(model, part.images, part.texts)


@torch.no_grad()
def constants(teacher: DualEncoder, recipe: Contrastive, part: MicroBatch, bf16: bool = False) -> Outputs:
    """What does not depend on the student: the teacher's features, and the ids that say which rows match."""
    features = {}
    with torch.autocast(teacher.device.type, torch.bfloat16, enabled=bf16):
        for role, texts in part.teacher_texts.items():
            features[f"teacher_{role}"] = teacher.cached_text(texts).pooled
        if "image" in recipe.teacher_roles:
            features["teacher_image"] = teacher.cached_image(part.images).pooled
    return features | {key: to_device(tensor, teacher.device) for key, tensor in part.constants.items()}


def concatenated(pieces: list[Outputs]) -> Outputs:
    return {key: torch.cat([piece[key] for piece in pieces]) for key in pieces[0]}


def gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def largest_values(model: DualEncoder, recipe: Contrastive, part: MicroBatch, bf16: bool) -> Numbers:
    """The largest weight, and the largest score among a micro-batch's rows."""
    with model.inference():
        outputs = embed(model, recipe, part, "", bf16)
        scores = model.similarity(outputs["image"], outputs[recipe.main_role])
        parameters = [*model.parameters(), *recipe.learned.parameters()]
        weights = torch.stack([weight.abs().max() for weight in parameters if weight.requires_grad])
    return {"a weight": weights.max().item(), "a score": scores.abs().max().item()}


def validation_scores(model: DualEncoder, recipe: Contrastive, validate: Callable[[], Numbers], bf16: bool) -> Numbers:
    """The scores of the model as it would be if training ended now."""
    fill_bank(model, recipe, bf16)
    with model.inference():
        scores = validate()
    model.lift.bank = None
    return {f"validation_{metric}": value for metric, value in scores.items()}


def require_finite(numbers: Numbers, when: str) -> None:
    for key, value in numbers.items():
        if not math.isfinite(value):
            raise HyplibError(f"{when}, {key} is {value}. Lower lr, or raise temperature.")
