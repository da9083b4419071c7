"""Saves a trained model, and saves and restores the state of unfinished training.

A checkpoint is a folder: `hyplib.json` describes the model and `model.safetensors` holds its weights. Until training
has ended, the folder holds `resume.safetensors` instead. `loading` reads a checkpoint back.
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
from hyplib.files import as_json, atomic, checksum, json_hash, locked, scratch_folder, versioned, write_json
from hyplib.models.blocks import merge_adapters
from hyplib.models.encoder import DualEncoder
from hyplib.models.weight_hashes import State, state_hashes

DESCRIPTION = "hyplib.json"
WEIGHTS = "model.safetensors"
RESUME = "resume.safetensors"
TRAINED_ON = "trained_on.npy"
TOKENIZER = "tokenizer"
LOCK = ".hyplib.lock"  # held by whoever writes a checkpoint or an export into the folder
EXPORTED_LIFT = "lift.json"
EXPORTED_LIFT_WEIGHTS = "lift.safetensors"
TRAIN_AGAIN = "train it again with `hyplib train --force` (in Python, force=True)"


def _require_replaceable(folder: Path, with_tokenizer: bool) -> None:
    """Refuse a folder in which a checkpoint would replace files that are not an earlier checkpoint's."""
    if (folder / "config.json").is_file() or (folder / EXPORTED_LIFT).is_file():
        raise HyplibError(f"{folder} holds another library's model, whose files this would replace. Choose another.")
    was_saved_here = (folder / DESCRIPTION).exists() or any(folder.glob(".hyplib.*"))
    if with_tokenizer and (folder / TOKENIZER).exists() and not was_saved_here:
        raise HyplibError(
            f"{folder / TOKENIZER} is not a checkpoint's, and this would replace it. Choose another folder."
        )


def save(model: DualEncoder, folder: str | Path) -> None:
    """Merge the model's adapters, in place, and write it. Jobs that write one folder take turns.

    If the backbone can be downloaded, only the tensors that changed are written. Any other backbone is written in
    full, with its tokenizer, so that the folder works on another machine.
    """
    folder = Path(folder).expanduser()
    backbone = model.backbone
    with_tokenizer = not backbone.downloadable and backbone.tokenizer.kind != "clip"
    _require_replaceable(folder, with_tokenizer)  # before the lock's file is made
    merge_adapters(model)
    state = model.open_clip_state()
    if backbone.downloadable:
        hashes = state_hashes(state)
        state = {key: value for key, value in state.items() if hashes[key] != backbone.hashes.get(key)}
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
    with locked(folder / LOCK):
        _require_replaceable(folder, with_tokenizer)
        for name in (DESCRIPTION, WEIGHTS, TRAINED_ON, TOKENIZER, RESUME):
            for leftover in folder.glob(f".{name}.*.partial"):  # of a job that was killed
                shutil.rmtree(leftover, ignore_errors=True)
        # No file is replaced until all are written. The description is replaced last: it marks a complete model.
        with (
            atomic(folder / DESCRIPTION) as description_path,
            atomic(folder / TRAINED_ON) as trained_on_path,
            atomic(folder / WEIGHTS) as weights_path,
            scratch_folder(folder / TOKENIZER) as scratch,
        ):
            save_file({key: value.clone() for key, value in state.items()}, weights_path)
            write_json(description_path, description | {"sha256": checksum(weights_path)})
            np.save(trained_on_path, model.trained_on)
            if with_tokenizer:
                backbone.tokenizer.inner.save_pretrained(scratch / TOKENIZER)
            # Otherwise a killed process could leave new weights under an old description.
            (folder / DESCRIPTION).unlink(missing_ok=True)
            if with_tokenizer:
                if (folder / TOKENIZER).exists():  # transformers would read an old vocabulary file beside the new ones
                    (folder / TOKENIZER).rename(scratch / "old")
                (scratch / TOKENIZER).rename(folder / TOKENIZER)
        (folder / RESUME).unlink(missing_ok=True)


def _crc(tensor: torch.Tensor) -> str:
    return str(zlib.crc32(tensor.float().numpy().data))


def save_resume(path: Path, model: torch.nn.Module, optimiser: torch.optim.Optimizer, progress: dict[str, Any]) -> None:
    """Write the trainable weights, the optimiser's state and `progress` to one file."""
    tensors: State = {f"weight/{name}": value for name, value in model.named_parameters() if value.requires_grad}
    # A custom lift or recipe may update its buffers as it trains, as batch normalisation does.
    buffers = model.named_buffers()
    tensors |= {f"weight/{name}": value for name, value in buffers if name.startswith(("lift.", "recipe."))}
    for index, state in optimiser.state_dict()["state"].items():
        tensors |= {f"{kind}/{index}": value for kind, value in state.items()}
    tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    checksums = {name: _crc(value) for name, value in tensors.items()}
    with atomic(path) as partial:
        save_file(tensors, partial, checksums | {"progress": as_json(progress, indent=None)})


def read_resume(path: Path) -> tuple[dict[str, Any], State]:
    """Read the progress and the tensors that `save_resume` wrote, and verify their checksums."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            tensors = {key: file.get_tensor(key) for key in list(file.keys())}
        for key, value in tensors.items():
            if metadata.get(key) not in (None, _crc(value)):
                raise SafetensorError("a checksum has changed")
    except SafetensorError as error:
        raise HyplibError(f"{path} is damaged. Restore it, or {TRAIN_AGAIN}.") from error
    progress = versioned(metadata["progress"], path)
    del progress["format"]
    return progress, tensors


@torch.no_grad()
def resume(path: Path, model: torch.nn.Module, optimiser: torch.optim.Optimizer) -> dict[str, Any]:
    """Restore the weights and the optimiser's state that `save_resume` wrote, and return the progress."""
    progress, tensors = read_resume(path)
    weights = model.state_dict()
    optimiser_state = optimiser.state_dict()
    for key, value in tensors.items():
        kind, name = key.split("/")
        if kind == "weight":
            weights[name].copy_(value)
        else:  # such as "exp_avg/3", where the name is a parameter's index
            optimiser_state["state"].setdefault(int(name), {})[kind] = value.clone()
    optimiser.load_state_dict(optimiser_state)
    return progress
