"""A checkpoint is a folder: `hyplib.json` describes the model and `model.safetensors` holds it.

Until its training has ended, the folder holds `resume.safetensors` in their place.
"""

import shutil
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from hyplib import __version__
from hyplib.errors import HyplibError
from hyplib.files import as_json, atomic, checksum, json_hash, versioned, write_json
from hyplib.models.blocks import merge_adapters
from hyplib.models.encoder import DualEncoder
from hyplib.models.weight_hashes import State, state_hashes

DESCRIPTION, WEIGHTS, RESUME = "hyplib.json", "model.safetensors", "resume.safetensors"
TRAINED_ON, EXPORTED_LIFT = "trained_on.npy", "lift.json"
TRAIN_AGAIN = "train it again with `hyplib train --force` (in Python, force=True)"


def save(model: DualEncoder, folder: str | Path) -> None:
    """Merge the model's adapters, in place, and write it.

    Of a backbone that can be downloaded only the changed tensors are written. Any other is written whole, with
    its tokenizer, so that the folder works on another machine.
    """
    folder = Path(folder)
    if (folder / "config.json").is_file():
        raise HyplibError(f"{folder} holds another library's model, whose weights this would replace. Choose another.")
    merge_adapters(model)
    backbone, state = model.backbone, model.open_clip_state()
    if backbone.downloadable:
        state = {key: state[key] for key, now in state_hashes(state).items() if now != backbone.hashes.get(key)}
    state |= {f"lift.{key}": value.cpu() for key, value in model.lift.state_dict().items()}
    description = {
        "hyplib": __version__,
        "backbone": {
            "name": backbone.name,
            "downloadable": backbone.downloadable,
            "commit": backbone.commit,
            "digest": json_hash(backbone.hashes) if backbone.downloadable else None,
        },
        "open_clip_config": backbone.config,
        "tokenizer": backbone.tokenizer.kind,
        "image_reader": asdict(backbone.image_reader),
        "context_length": model.context_length,
        "lift": model.lift.kind,
        "dimension": model.lift.dimension,
        "own_lift": None if model.lift.own is None else type(model.lift.own).__name__,
        "curvature": model.curvature,
        "history": model.history,
    }
    # Nothing is replaced until both are written. The description comes last: it says that the model is whole.
    with atomic(folder / DESCRIPTION) as described, atomic(folder / WEIGHTS) as weights:
        save_file({key: value.clone() for key, value in state.items()}, weights)
        write_json(described, description | {"sha256": checksum(weights)})
        np.save(folder / TRAINED_ON, model.trained_on)
        if not backbone.downloadable and backbone.tokenizer.kind != "clip":
            backbone.tokenizer.inner.save_pretrained(folder / "tokenizer")
        (folder / DESCRIPTION).unlink(missing_ok=True)  # or a kill could leave new weights under an old description
    (folder / RESUME).unlink(missing_ok=True)
    for killed in folder.glob(".*.safetensors.*.partial"):
        shutil.rmtree(killed)


def _crc(tensor: torch.Tensor) -> str:
    return str(zlib.crc32(tensor.float().numpy().data))


def save_resume(path: Path, model: DualEncoder, optimiser: torch.optim.Optimizer, progress: dict[str, Any]) -> None:
    """What trains, the optimiser's state and the `progress`, in one file."""
    tensors: State = {f"weight/{name}": value for name, value in model.named_parameters() if value.requires_grad}
    tensors |= {f"weight/{name}": value for name, value in model.lift.named_buffers("lift")}  # an own lift's may change
    for index, state in optimiser.state_dict()["state"].items():
        tensors |= {f"{kind}/{index}": value for kind, value in state.items()}
    tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    checksums = {name: _crc(value) for name, value in tensors.items()}
    with atomic(path) as partial:
        save_file(tensors, partial, checksums | {"progress": as_json(progress, indent=None)})


def read_resume(path: Path) -> tuple[dict[str, Any], State]:
    try:
        with safe_open(path, "pt") as file:
            metadata, tensors = file.metadata(), {key: file.get_tensor(key) for key in list(file.keys())}
        if any(metadata.get(key) not in (None, _crc(value)) for key, value in tensors.items()):
            raise SafetensorError("a checksum has changed")
    except SafetensorError as error:
        raise HyplibError(f"{path} is damaged. Restore it, or {TRAIN_AGAIN}.") from error
    return {key: value for key, value in versioned(metadata["progress"], path).items() if key != "format"}, tensors


@torch.no_grad()
def resume(path: Path, model: DualEncoder, optimiser: torch.optim.Optimizer) -> dict[str, Any]:
    """Put back what `save_resume` wrote, and return the progress."""
    progress, tensors = read_resume(path)
    weights, stored = model.state_dict(), optimiser.state_dict()
    for key, value in tensors.items():
        kind, name = key.split("/")
        if kind == "weight":
            weights[name].copy_(value)
        else:
            stored["state"].setdefault(int(name), {})[kind] = value.clone()
    optimiser.load_state_dict(stored)
    return progress
