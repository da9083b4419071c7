"""A checkpoint is a folder: `hyplib.json` describes the model and `model.safetensors` holds it.

Until its training has ended, the folder holds `resume.safetensors` in their place.
"""

import math
import shutil
import zlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from hyplib import __version__
from hyplib.errors import HyplibError
from hyplib.files import as_json, atomic, checksum, digest, read_json, verify, versioned, write_json
from hyplib.models.backbones import Backbone, format1_digest, read_backbone, split_name, state_digests
from hyplib.models.blocks import merge_adapters
from hyplib.models.conversion import State, read_weights
from hyplib.models.devices import pick_device
from hyplib.models.inputs import ImageReader, Tokenizer
from hyplib.models.lift import Lift
from hyplib.models.model import Model

DESCRIPTION, WEIGHTS, RESUME = "hyplib.json", "model.safetensors", "resume.safetensors"
TRAINED_ON, EXPORTED_LIFT = "trained_on.npy", "lift.json"
TRAIN_AGAIN = "train it again with `hyplib train --force` (in Python, force=True)"


def save(model: Model, folder: str | Path) -> None:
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
        state = {key: state[key] for key, now in state_digests(state).items() if now != backbone.digests.get(key)}
    state |= {f"lift.{key}": value.cpu() for key, value in model.lift.state_dict().items()}
    description = {
        "hyplib": __version__,
        "backbone": {
            "name": backbone.name,
            "downloadable": backbone.downloadable,
            "commit": backbone.commit,
            "digest": digest(backbone.digests) if backbone.downloadable else None,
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


def _stored_lift(folder: Path, description: dict[str, Any], width: int, state: dict[str, Any], own: Any) -> Lift:
    if (name := description.get("own_lift")) and own is None:
        raise HyplibError(f"{folder} has a lift of its author's own. Load it with hyplib.load(folder, lift={name}).")
    lift = Lift(description["lift"], width, dimension=description.get("dimension"), own=own if name else None)
    try:
        lift.load_state_dict(state)
    except RuntimeError as error:
        raise HyplibError(f"{folder} was trained with the lift {name or lift.kind}, not this one. {error}") from None
    return lift


def _load_checkpoint(folder: Path, own: Any, shared: bool) -> Model:
    description = read_json(folder / DESCRIPTION)
    verify(folder / WEIGHTS, description, TRAIN_AGAIN)
    state = read_weights(folder / WEIGHTS)
    lift = {key.removeprefix("lift."): state.pop(key) for key in list(state) if key.startswith("lift.")}
    origin, config = description["backbone"], description["open_clip_config"]
    if origin["downloadable"]:
        backbone, original = read_backbone(origin["name"], origin.get("commit"), shared)
        if origin["digest"] != (format1_digest(original) if description["format"] == 1 else digest(backbone.digests)):
            raise HyplibError(f"{origin['name']} now has other weights than {folder} was trained on. Restore them.")
        state = original | state
    else:
        if description["tokenizer"] != "clip" and not (folder / "tokenizer").is_dir():
            raise HyplibError(f"{folder / 'tokenizer'} is missing. Copy the model's whole folder.")
        options = config["text_cfg"].get("tokenizer_kwargs") or {}
        tokenizer = Tokenizer.load(description["tokenizer"], str(folder / "tokenizer"), **options)
        reader = ImageReader(**description["image_reader"])
        backbone = Backbone(origin["name"], config, tokenizer, reader, downloadable=False)
    model = Model(backbone, state)
    model.lift = _stored_lift(folder, description, model.width, lift, own)
    model.history = description["history"]
    return model


def _load_export(folder: Path) -> Model:
    """What `export` wrote: another library's folder, with the lift and the way to prepare inputs beside it."""
    backbone, state = read_backbone(str(folder))
    described = read_json(folder / EXPORTED_LIFT)
    if inputs := described.get("inputs"):
        backbone.config["text_cfg"]["tokenizer_kwargs"] = inputs["tokenizer_options"]
        backbone.tokenizer = Tokenizer.load(inputs["tokenizer"], str(folder), **inputs["tokenizer_options"])
        backbone.image_reader = replace(backbone.image_reader, resize_tensor=inputs["resize_tensor"])
    model = Model(backbone, state)
    if (folder / "lift.safetensors").is_file():
        weights = read_weights(folder / "lift.safetensors")
        dimension = len(weights.get("projection.weight", ())) or None
        model.lift = _stored_lift(
            folder, {"lift": described["kind"], "dimension": dimension}, model.width, weights, None
        )
    elif described["curvature"] is not None:
        model.lift = Lift(described["kind"], model.width, curvature=described["curvature"])
        for index, side in enumerate([described["image"], described["text"]]):
            model.lift.log_scale[index] = math.log(side["scale"])
            model.lift.exponent[index], model.lift.typical_norm[index] = side["exponent"], side["typical_norm"]
    return model


@torch.inference_mode(False)
def load(name: str | Path, device: str = "auto", lift: Any = None, *, share_weights: bool = False) -> Model:
    """A trained model's folder, a transformers CLIP or SigLIP (hub id or folder), or ARCH:TAG, ARCH:FILE, ARCH:random.

    A backbone that was not trained here loads as what it is: Euclidean, at its own context length. A model with a
    `lift` of the user's needs that class, since a checkpoint holds only its name and weights. With
    `share_weights` it uses the frozen weights that other such models hold, so it must not be edited.
    """
    target, folder = pick_device(device), Path(name)
    try:
        if (folder / DESCRIPTION).is_file():
            model = _load_checkpoint(folder, lift, share_weights)
        elif (folder / EXPORTED_LIFT).is_file():
            model = _load_export(folder)
        elif folder.is_dir() and not (folder / "config.json").is_file() and not split_name(str(name)):
            inside = ", ".join(sorted(str(path.parent) for path in folder.glob(f"*/{DESCRIPTION}")))
            fix = f"Choose one inside it: {inside}." if inside else "If its training was stopped, run that again."
            raise HyplibError(f"{folder} holds no finished model. {fix}")
        else:
            model = Model(*read_backbone(str(name), shared=share_weights))
    except KeyError as error:
        raise HyplibError(f"The description of {name} is damaged: it lacks {error}. Restore it.") from error
    if (folder / TRAINED_ON).is_file():
        model.trained_on = np.load(folder / TRAINED_ON, allow_pickle=False)
    return model.to(target)


def _crc(tensor: torch.Tensor) -> str:
    return str(zlib.crc32(tensor.float().numpy().data))


def save_resume(path: Path, model: Model, optimiser: torch.optim.Optimizer, progress: dict[str, Any]) -> None:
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
def resume(path: Path, model: Model, optimiser: torch.optim.Optimizer) -> dict[str, Any]:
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
