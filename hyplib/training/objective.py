"""The gradient of one whole batch, however many micro-batches and processes it is spread over."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import Tensor

from hyplib.errors import HyplibError
from hyplib.models.devices import seed_random, send
from hyplib.models.model import Model
from hyplib.training.batches import MicroBatch, stable_id
from hyplib.training.own import load_own_loss
from hyplib.training.recipes import Contrastive, Outputs


@dataclass
class Objective:
    recipe: Contrastive
    model: Model
    teacher: Model
    accelerator: Accelerator
    bf16: bool = False

    def __post_init__(self) -> None:
        own = self.recipe.settings.losses
        if taken := own.keys() & {*self.recipe.weights(), "loss", "step", "lr", "curvature"}:
            raise HyplibError(f"The name {taken.pop()!r} is taken. Give your loss another.")
        self.own_losses = {name: load_own_loss(loss) for name, loss in own.items()}
        self.weights = self.recipe.weights() | {name: loss.weight for name, loss in own.items()}
        self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        if not self.parameters:
            raise HyplibError("Nothing in this model can learn. Set towers to text, or give it a dimension.")

    @property
    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.bf16)

    def _constants(self, part: MicroBatch) -> Outputs:
        with torch.no_grad(), self.autocast():
            found = {f"teacher_{role}": self.teacher.text(items).pooled for role, items in part.teacher_texts.items()}
            if "image" in self.recipe.teacher_roles:
                found["teacher_image"] = self.teacher.image(part.images).pooled
        return found | {name: send(value, self.model.device) for name, value in part.constants.items()}

    def _outputs(self, part: MicroBatch, seed: str) -> Outputs:
        seed_random(stable_id(seed), self.model.device)  # the second pass, and a resumed run, draw the same masks
        self.model.lift.train()
        with self.autocast():
            return self.recipe.outputs(self.model, part.images, part.texts)

    def _terms(self, batch: Outputs) -> Outputs:
        terms, given = self.recipe.terms(batch, self.model.lift), batch | {"text": batch[self.recipe.main_role]}
        for name, function in self.own_losses.items():
            try:
                terms[name] = function(given.copy(), self.model.lift.curvature).reshape(())
            except Exception as error:
                raise HyplibError(
                    f"Your loss {name} failed ({type(error).__name__}: {error}). It must return a tensor of one "
                    f"number, and its batch holds: {', '.join(given)}."
                ) from error
        return terms

    def backward(self, parts: Sequence[MicroBatch], step: int, seed: int, only: str | None = None) -> dict[str, float]:
        """Leave the batch's exact gradient, or `only` one term's, on the parameters, and return what there is to log.

        This is gradient caching (Gao et al., 2021): embed every row without a graph, differentiate the loss
        with respect to the embeddings of all processes, then embed each micro-batch again and pass its share back.
        """
        rank, processes = self.accelerator.process_index, self.accelerator.num_processes
        seeds = [f"{seed} {step} {rank} {index}" for index in range(len(parts))]
        self.model.zero_grad()
        pieces = []
        for part, part_seed in zip(parts, seeds, strict=True):
            constants = self._constants(part)
            with torch.set_grad_enabled(part is parts[-1]):  # the last one's graph is kept, which spares its repeat
                outputs = self._outputs(part, part_seed)
            pieces.append({name: value.detach() for name, value in outputs.items()} | constants)
        batch = self.accelerator.gather({name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]})
        for name, value in outputs.items():
            batch[name].requires_grad_(value.requires_grad)

        terms = self._terms(batch)
        loss = torch.stack([self.weights[name] * (only in (None, name)) * term for name, term in terms.items()]).sum()
        loss.backward()
        for gradient in self.gradients:  # each process has the direct ones, as the curvature's, and all are summed
            gradient /= processes

        end = (rank + 1) * sum(len(part.images) for part in parts)
        for part, part_seed in zip(reversed(parts), reversed(seeds), strict=True):
            outputs = outputs if part is parts[-1] else self._outputs(part, part_seed)
            names = [name for name in outputs if batch[name].grad is not None]
            start = end - len(part.images)
            torch.autograd.backward([outputs[name] for name in names], [batch[name].grad[start:end] for name in names])
            end = start
        self._sum_gradients()
        self.model.lift.eval()
        found = terms | {"loss": loss} | self._diagnostics(batch)
        logged = dict(zip(found, torch.stack(list(found.values())).tolist(), strict=True))  # the step's one wait
        if broken := [name for name in (*terms, "loss") if not math.isfinite(logged[name])]:
            raise HyplibError(
                f"At step {step + 1} the loss term {broken[0]} is {logged[broken[0]]}. Lower lr, or raise temperature."
            )
        return logged

    def _sum_gradients(self) -> None:
        if self.accelerator.num_processes > 1:
            # Once a step and by hand: DistributedDataParallel expects one backward pass for each forward pass.
            gradients = self.gradients
            for start in range(0, len(gradients), 32):
                bucket = gradients[start : start + 32]
                total = self.accelerator.reduce(torch.cat([gradient.flatten() for gradient in bucket]), "sum")
                for gradient, summed in zip(bucket, total.split([g.numel() for g in bucket]), strict=True):
                    gradient.copy_(summed.view_as(gradient))

    def _diagnostics(self, batch: Outputs) -> Outputs:
        found = {"gradient_norm": torch.nn.utils.get_total_norm(self.gradients)}
        if self.model.lift.curvature is not None:
            found["curvature"] = self.model.lift.curvature
            found["image_radius"] = batch["image"].norm(dim=-1).mean()
            found["text_radius"] = batch[self.recipe.main_role].norm(dim=-1).mean()
        if "text_saturated" in batch:
            found["saturated_cones"] = (batch["text_saturated"] + batch["image_saturated"]).mean() / 2
        return found
