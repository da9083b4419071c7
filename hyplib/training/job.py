"""One model to train: what defines it, and the way from a starting model to a saved one."""

import random
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from hyplib.config import Benchmark, Config, Recipe
from hyplib.data.records import Record
from hyplib.errors import HyplibError
from hyplib.evaluation.benchmark import evaluate, read_benchmark
from hyplib.evaluation.tasks import TASKS
from hyplib.files import say
from hyplib.models.checkpoint import save
from hyplib.models.model import Model
from hyplib.training.batches import Batches
from hyplib.training.loop import RESUME, fit, make_accelerator, uses_bf16
from hyplib.training.objective import Objective
from hyplib.training.recipes import RECIPES, Contrastive
from hyplib.training.student import prepare_lift, prepare_towers


@dataclass(frozen=True)
class Job:
    recipe: str
    settings: Recipe
    seed: int
    backbone: str

    def parent(self, config: Config) -> "Job | None":
        """The job whose model this one continues. A Euclidean control continues a Euclidean control."""
        if (name := self.settings.start_from) is None:
            return None
        control = {"geometry": "euclidean"} if self.settings.geometry == "euclidean" else {}
        return Job(name, config.recipe(name, control), self.seed, self.backbone)

    def own_files(self) -> list[Path]:
        """The user's files that training depends on."""
        names = [loss.function.rpartition(":")[0] for loss in self.settings.losses.values()]
        return [Path(name) for name in (*names, getattr(self.settings, "templates", None)) if name]


def training_rows(recipe: str, settings: Recipe, records: list[Record], path: str) -> list[Record]:
    usable = RECIPES[recipe].usable(records)
    if len(usable) < 2:
        raise HyplibError(
            f"{recipe} needs at least two images with {RECIPES[recipe].needs}, and {path} has {len(usable)}."
        )
    if len(usable) < len(records):
        say(
            f"{recipe} leaves out {len(records) - len(usable)} of {len(records)} images: "
            f"it needs {RECIPES[recipe].needs}."
        )
    if settings.sample_rows and (settings.rows or len(usable)) < len(usable):
        return random.Random(0).sample(usable, settings.rows or 0)
    return usable[: settings.rows]


def validator(benchmark: Benchmark) -> Callable[[Model], dict[str, float]]:
    items = read_benchmark(benchmark)

    def validate(model: Model) -> dict[str, float]:
        metrics = evaluate(model, benchmark, items).metrics
        return {name: metrics[name] for name in TASKS[benchmark.task].headline if name in metrics}

    return validate


def train(
    job: Job,
    model: Model,
    teacher: Model,
    recipe: Contrastive,
    config: Config,
    folder: Path,
    validation: Benchmark | None,
) -> None:
    """Train `model`, a fresh copy of `teacher`, and save it in `folder`. Every process calls this."""
    settings, trainer = job.settings, config.trainer
    accelerator = make_accelerator(model.device, trainer.tracker, folder)
    if accelerator.num_processes > 1:
        model, teacher = model.to(accelerator.device), teacher.to(accelerator.device)
    records = recipe.records
    prepare_towers(model, settings, job.seed)
    batches = Batches(
        recipe,
        model,
        teacher,
        job.seed,
        config.data.skip_unreadable,
        accelerator.process_index,
        accelerator.num_processes,
    )
    if batches.batch_size < settings.batch_size:
        say(f"There are only {len(records)} rows, so a batch holds {batches.batch_size}, not {settings.batch_size}.")
    prepare_lift(model, settings, batches)
    history: dict[str, Any] = {
        "recipe": job.recipe,
        "settings": settings.model_dump(),
        "seed": job.seed,
        "rows": len(records),
    }
    if batches.steps:
        objective = Objective(recipe, model, teacher, accelerator, uses_bf16(trainer, model.device))
        accelerator.init_trackers("hyplib")
        progress = fit(objective, batches, trainer, folder, validator(validation) if validation else None)
        for tracker in accelerator.trackers:
            tracker.finish()
        history |= asdict(progress) | {"processes": accelerator.num_processes, "bf16": objective.bf16}
        if progress.skipped_images:
            say(f"Unreadable images skipped: {len(progress.skipped_images)}. {folder / 'hyplib.json'} lists them.")
        if progress.truncated_texts:
            say(f"{progress.truncated_texts} of {progress.texts} texts were cut at {model.context_length} tokens.")
    if accelerator.is_main_process:
        device = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device.type
        model.history = history | {"device": device} | ({"started_from": model.history} if model.history else {})
        save(model, folder)
        for leftover in [folder / RESUME, *folder.glob(".*.partial")]:
            leftover.unlink(missing_ok=True)
    accelerator.wait_for_everyone()
