"""One batch's gradient, for the tests. As a script under torchrun it saves that of several processes."""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

import hyplib
from hyplib.config import Config
from hyplib.data.readers import read_records
from hyplib.training import loop
from hyplib.training.batches import Batches
from hyplib.training.processes import make_accelerator
from hyplib.training.recipes import RECIPES
from hyplib.training.student import prepare_lift, prepare_towers

OWN_LOSS = {"spread": {"function": f"{Path(__file__).parents[1] / 'docs' / 'own_loss.py'}:uniformity", "weight": 0.5}}
CASES = {
    "hyfl": {"tuning": "full", "lift": "paper", "cone_constant": 0.1, "losses": OWN_LOSS, "perturb": ["drop50"]},
    "hanclip": {},
    "absence": {"layers": 1},
}


def prepared(backbone, scenes, name, **changes):
    shared = {"batch_size": 8, "towers": "both", "layers": None, "temperature": 0.07}
    settings = Config().recipe(name, shared | CASES[name] | changes)
    model, teacher = hyplib.load(backbone, "cpu"), hyplib.load(backbone, "cpu")
    accelerator = make_accelerator(model.device)
    recipe = RECIPES[name](settings, read_records(Path(scenes) / "train.jsonl"))
    prepare_towers(model, settings, seed=0)
    batches = Batches(recipe, model, teacher, 0, accelerator.process_index, accelerator.num_processes)
    prepare_lift(model, batches)
    for key, parameter in model.named_parameters():
        if "lora_B" in key:  # at zero it would hide the other matrix's gradient
            torch.nn.init.normal_(parameter, std=0.05)
    model.train()
    parts = [batches[i] for i in range(batches.per_step)]
    return SimpleNamespace(model=model, teacher=teacher, recipe=recipe, parts=parts, accelerator=accelerator)


def collected(model):
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters() if parameter.requires_grad}


def cached_backward(step, bf16=False):
    step.model.zero_grad()
    loop.backward(**vars(step), seed="0 0", bf16=bf16)
    return collected(step.model)


def gradients(*arguments, **changes):
    return cached_backward(prepared(*arguments, **changes))


if __name__ == "__main__":
    backbone, scenes, folder = sys.argv[1:]
    for case in CASES:
        found = gradients(backbone, scenes, case, micro_batch_size=3)
        save_file(found, Path(folder) / f"{case}{torch.distributed.get_rank()}.safetensors")
    torch.distributed.destroy_process_group()
