"""`hyplib.load`: a model from a checkpoint, an export, or the name of a pretrained backbone."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hyplib.errors import HyplibError
from hyplib.files import json_hash, read_json, verify
from hyplib.models.architecture import Backbone
from hyplib.models.backbones import read_backbone, split_name
from hyplib.models.checkpoint import DESCRIPTION, EXPORTED_LIFT, TRAIN_AGAIN, TRAINED_ON, WEIGHTS
from hyplib.models.conversion import read_weights
from hyplib.models.devices import pick_device
from hyplib.models.inputs import ImageReader, Tokenizer
from hyplib.models.lift import Lift
from hyplib.models.model import Model
from hyplib.models.weight_hashes import format1_hash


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
        if origin["digest"] != (format1_hash(original) if description["format"] == 1 else json_hash(backbone.hashes)):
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
