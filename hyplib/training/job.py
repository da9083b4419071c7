"""One model to train: what defines it, and the way from a starting model to a saved one."""

import math
import random
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from hyplib.config import Benchmark, Config, RecipeSettings, is_own
from hyplib.data.records import Record
from hyplib.data.splits import say_common_captions
from hyplib.errors import HyplibError, unknown
from hyplib.evaluation.benchmark import evaluate, read_benchmark
from hyplib.evaluation.tasks import TASKS
from hyplib.files import say
from hyplib.models.checkpoint import save
from hyplib.models.model import Model
from hyplib.training.batches import Batches
from hyplib.training.loop import RESUME, fit, uses_bf16
from hyplib.training.objective import Objective
from hyplib.training.own import load_own
from hyplib.training.processes import make_accelerator, meet
from hyplib.training.recipes import RECIPES, Contrastive
from hyplib.training.student import prepare_lift, prepare_towers

MOST_LISTED = 1000  # of the missing images, which may be half a million


@dataclass(frozen=True)
class Job:
    recipe: str
    settings: RecipeSettings
    seed: int
    backbone: str
    definition: Any = None  # of a recipe of the user's: its class, or FILE.py:CLASS

    def parent(self, config: Config, twin: bool = False) -> "Job | None":
        """The job whose model this one continues. A Euclidean control continues a control, and its `twin` does not."""
        if (name := self.settings.start_from) is None:
            return None
        control = {"geometry": "euclidean"} if self.settings.geometry == "euclidean" and not twin else {}
        return Job(name, config.recipe(name, control), self.seed, self.backbone)

    def parents(self, config: Config) -> list["Job"]:
        """Its parent and, if that is another, its twin's parent, on which a control measures its slope."""
        own, twins = self.parent(config), self.parent(config, twin=self.settings.steps != 0)
        return list(filter(None, [own] if own == twins else [own, twins]))

    def own_code(self) -> list[Any]:
        named = [*(loss.function for loss in self.settings.losses.values()), self.definition, self.settings.lift]
        return list(filter(is_own, named))

    def own_files(self) -> list[Path]:
        """The user's files that training depends on."""
        names = [code.rpartition(":")[0] for code in self.own_code() if isinstance(code, str)]
        return [Path(name) for name in (*names, getattr(self.settings, "templates", None)) if name]


def recipe_named(name: str, config: Config) -> type[Contrastive]:
    if name not in (*RECIPES, *config.recipes):
        raise unknown("recipe", name, [*RECIPES, *config.recipes])
    kind = RECIPES.get(name) or load_own(config.recipes[name].definition)
    if not (isinstance(kind, type) and issubclass(kind, Contrastive)):
        raise HyplibError(f"The recipe {name} must be a class that inherits hyplib.training.recipes.Contrastive.")
    return kind


def chosen_rows(rows: list[Record], settings: RecipeSettings) -> list[Record]:
    sampled = settings.sample_rows and (settings.rows or len(rows)) < len(rows)
    return random.Random(0).sample(rows, settings.rows or 0) if sampled else rows[: settings.rows]


def training_rows(
    recipe: str, settings: RecipeSettings, records: list[Record], path: str, kind: Any = None
) -> list[Record]:
    kind = kind or RECIPES[recipe]
    rows = kind.usable(records)
    if len(rows) < 2:
        raise HyplibError(f"{recipe} needs at least two images with {kind.needs}, and {path} has {len(rows)}.")
    if (left_out := len(records) - len({(row.image, row.row) for row in rows})) > 0:
        say(f"{recipe} leaves out {left_out} of {len(records)} images: it needs {kind.needs}.")
    rows = chosen_rows(rows, settings)
    first = rows[0]
    if all(row.image and (row.group or row.image) == (first.group or first.image) for row in rows) or all(
        (row.captions, row.long_captions, row.chains) == (first.captions, first.long_captions, first.chains)
        for row in rows
    ):
        raise HyplibError(f"{recipe} has nothing to contrast. Give it two or more rows, of other groups and captions.")
    say_common_captions(rows, path)
    return rows


def unused_captions(recipe: Contrastive) -> str:
    """What training will not see of the captions, in words. Each epoch takes one for a photo, up to `variants`."""
    settings, records = recipe.settings, recipe.records
    per_epoch = math.ceil(len(records) / settings.batch_size)
    epochs = settings.epochs if settings.steps is None else math.ceil(settings.steps / per_epoch)
    draws = min(epochs, settings.variants or epochs)
    most = max(max(len(record.captions), len(record.long_captions)) for record in records)
    unused = [f"the first {draws} of a photo's {most} captions"] * (0 < draws < most)
    if draws < epochs and len({str(recipe.texts(records[0], 0, random.Random(seed))) for seed in range(8)}) > 1:
        unused.append(f"{draws} draw of each perturbation or rewording")
    fix = "Set variants to null for a fresh one each epoch." if draws < epochs else "Each epoch takes the next."
    return f"trains on only {' and '.join(unused)}. {fix}" if unused else ""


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
    twin: Model | None = None,
    missing: Sequence[str] = (),
) -> None:
    """Train `model`, a fresh copy of `teacher`, and save it in `folder`. Every process calls this.

    `missing` are the images whose rows were dropped beforehand.
    """
    settings, trainer = job.settings, config.trainer
    accelerator = make_accelerator(model.device, trainer.tracker, folder)
    if accelerator.num_processes > 1:
        model, teacher = model.to(accelerator.device), teacher.to(accelerator.device)
    records = recipe.records
    prepare_towers(model, settings, job.seed)
    share = accelerator.process_index, accelerator.num_processes
    batches = Batches(recipe, model, teacher, job.seed, config.data.skip_unreadable, *share)
    if batches.batch_size < settings.batch_size:
        say(f"There are only {len(records)} rows, so a batch holds {batches.batch_size}, not {settings.batch_size}.")
    if twin:
        twin.to(model.device).text.stretch(settings.stretch)
    prepare_lift(model, settings, batches, twin)
    written = settings.model_dump(mode="json", exclude={"data"})
    history: dict[str, Any] = {"recipe": job.recipe, "settings": written, "seed": job.seed, "rows": len(records)}
    if batches.steps:
        objective = Objective(recipe, model, teacher, accelerator, uses_bf16(trainer, model.device))
        name = "/".join(folder.absolute().parts[-3 if folder.parent.name == "cells" else -2 :])
        described = written | {"name": name, "recipe": job.recipe, "backbone": job.backbone, "seed": job.seed}
        validate = validator(validation) if validation else None
        try:
            progress = fit(objective, batches, trainer, folder, validate, described)
        except torch.OutOfMemoryError:
            fix = f"Set {job.recipe}.micro_batch_size below {len(batches.spots[0])}, which changes no result"
            raise HyplibError(f"The GPU is out of memory. {fix}, or set trainer.activation_checkpointing.") from None
        history |= asdict(progress) | {"processes": accelerator.num_processes, "bf16": objective.bf16}
        if progress.skipped_images:
            say(f"Unreadable images skipped: {len(progress.skipped_images)}. {folder / 'hyplib.json'} lists them.")
        if progress.truncated_texts:
            say(f"{progress.truncated_texts} of {progress.texts} texts were cut at {model.context_length} tokens.")
    if missing:
        listed = sorted({*history.get("skipped_images", ()), *missing[:MOST_LISTED]})
        history |= {"missing_images": len(missing), "skipped_images": listed}
    if accelerator.is_main_process:
        device = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device.type
        model.history = history | {"device": device} | ({"started_from": model.history} if model.history else {})
        save(model, folder)
        for leftover in [folder / RESUME, *folder.glob(".*.partial")]:
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)
    meet(accelerator)
