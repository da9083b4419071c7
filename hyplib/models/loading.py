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
from hyplib.models.backbones import find_folder, read_backbone
from hyplib.models.borrowed import BorrowedModel
from hyplib.models.checkpoint import DESCRIPTION, EXPORTED_LIFT, EXPORTED_LIFT_WEIGHTS, TRAIN_AGAIN, TRAINED_ON, WEIGHTS
from hyplib.models.devices import pick_device
from hyplib.models.hubs import MODALITY_INDEX, Bank
from hyplib.models.inputs import ImageReader, Tokenizer
from hyplib.models.lift import Lift
from hyplib.models.model import Model
from hyplib.models.names import is_model_folder, split_open_clip_name, weights_file
from hyplib.models.weight_files import read_weights
from hyplib.models.weight_hashes import State, format1_hash


def _load_lift(folder: Path, description: dict[str, Any], width: int, state: State, custom_lift: Any) -> Lift:
    """Build the lift that `description` specifies, with the weights `state`. `custom_lift` is the user's class."""
    class_name = description.get("own_lift")
    if class_name and custom_lift is None:
        raise HyplibError(
            f"{folder} has a lift of its author's own. Load it with hyplib.load(folder, lift={class_name})."
        )
    lift = Lift(
        description["lift"], width, dimension=description.get("dimension"), own=custom_lift if class_name else None
    )
    if "bank.images" in state:
        lift.bank = Bank(state["bank.images"], state["bank.texts"], neighbours=1)
        lift.corrects_hubs = True
    try:
        lift.load_state_dict(state)
    except RuntimeError as error:
        raise HyplibError(
            f"{folder} was trained with the lift {class_name or lift.kind}, not this one. {error}"
        ) from None
    return lift


def _load_checkpoint(folder: Path, custom_lift: Any, share_weights: bool) -> Model:
    """Load a folder that `checkpoint.save` wrote."""
    description = read_json(folder / DESCRIPTION)
    verify(folder / WEIGHTS, description, TRAIN_AGAIN)
    state = read_weights(folder / WEIGHTS)
    lift_state = {key.removeprefix("lift."): value for key, value in state.items() if key.startswith("lift.")}
    state = {key: value for key, value in state.items() if not key.startswith("lift.")}
    origin = description["backbone"]
    config = description["open_clip_config"]
    if origin["downloadable"]:  # the checkpoint holds only the tensors that training changed
        backbone, pretrained_state = read_backbone(origin["name"], origin.get("commit"), share_weights)
        weights_hash = format1_hash(pretrained_state) if description["format"] == 1 else json_hash(backbone.hashes)
        if origin["digest"] != weights_hash:
            raise HyplibError(f"{origin['name']} now has other weights than {folder} was trained on. Restore them.")
        state = pretrained_state | state
    else:
        if description["tokenizer"] != "clip" and not (folder / "tokenizer").is_dir():
            raise HyplibError(f"{folder / 'tokenizer'} is missing. Copy the model's whole folder.")
        options = config["text_cfg"].get("tokenizer_kwargs") or {}
        tokenizer = Tokenizer.load(description["tokenizer"], str(folder / "tokenizer"), **options)
        reader = ImageReader(**description["image_reader"])
        backbone = Backbone(origin["name"], config, tokenizer, reader, downloadable=False)
    model = Model(backbone, state)
    model.lift = _load_lift(folder, description, model.width, lift_state, custom_lift)
    model.history = description["history"]
    return model


def _load_export(name: str, folder: Path) -> Model:
    """Load a folder that `export` wrote: another library's model, plus the lift and the original preprocessing."""
    # Read as a local folder even if it came from the hub, so that what trains from it is saved whole, inputs and all.
    backbone, state = read_backbone(str(folder))
    backbone.name = name
    description = read_json(folder / EXPORTED_LIFT)
    if inputs := description.get("inputs"):
        backbone.config["text_cfg"]["tokenizer_kwargs"] = inputs["tokenizer_options"]
        backbone.tokenizer = Tokenizer.load(inputs["tokenizer"], str(folder), **inputs["tokenizer_options"])
        backbone.image_reader = replace(backbone.image_reader, resize_tensor=inputs["resize_tensor"])
    model = Model(backbone, state)
    has_layers = description["kind"] == "depth" or description.get("dimension")  # format 2 recorded no dimension
    if has_layers or "hubness" in description or (folder / EXPORTED_LIFT_WEIGHTS).is_file():
        lift_state = read_weights(folder / EXPORTED_LIFT_WEIGHTS)
        dimension = len(lift_state["projection.weight"]) if "projection.weight" in lift_state else None
        lift_description = {"lift": description["kind"], "dimension": dimension}
        model.lift = _load_lift(folder, lift_description, model.width, lift_state, custom_lift=None)
    elif description["curvature"] is not None:
        model.lift = Lift(description["kind"], model.width, curvature=description["curvature"]).requires_grad_(False)
        for modality, index in MODALITY_INDEX.items():
            terms = description[modality]
            model.lift.log_scale[index] = math.log(terms["scale"])
            model.lift.exponent[index] = terms["exponent"]
            model.lift.typical_norm[index] = terms["typical_norm"]
    return model


def _load_folder(name: str, custom_lift: Any, share_weights: bool) -> Model:
    """Load a checkpoint, an export or another library's model, from a folder or from the hub."""
    folder = find_folder(name)
    if (folder / DESCRIPTION).is_file():
        model = _load_checkpoint(folder, custom_lift, share_weights)
    elif (folder / EXPORTED_LIFT).is_file():
        model = _load_export(name, folder)
    elif is_model_folder(folder):
        model = Model(*read_backbone(name, shared=share_weights))
    else:
        inside = sorted(str(path) for path in folder.glob("[!.]*") if is_model_folder(path))
        fix = (
            f"Choose one inside it: {', '.join(inside)}." if inside else "If its training was stopped, run that again."
        )
        raise HyplibError(f"{folder} holds no finished model. {fix}")
    if (folder / TRAINED_ON).is_file():
        try:
            model.trained_on = np.load(folder / TRAINED_ON, allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise HyplibError(f"{folder / TRAINED_ON} is damaged. Restore it.") from error
    return model


@torch.inference_mode(False)
def load(
    name: str | Path | torch.nn.Module,
    device: str = "auto",
    lift: Any = None,
    *,
    share_weights: bool = False,
    tokenizer: Any = None,
) -> Model:
    """Load a trained or pretrained model.

    `name` is open_clip's ARCH:TAG, ARCH:FILE or ARCH:random, or else a folder or a hub id. That may hold a checkpoint,
    an export, or a CLIP or SigLIP of transformers, open_clip or sentence-transformers. A pretrained backbone loads as
    a Euclidean model, at its own context length. A .pth file of MERU, HyCoCLIP or UNCHA loads with its lift.

    `name` may also be an open_clip or transformers model in memory, which stays on its device. Then `lift` is a `Lift`
    to score with, and `tokenizer` is the model's, if that is neither CLIP's nor where the model was loaded from.

    A model with a custom lift needs that class as `lift`, since a checkpoint holds only its name and weights.

    With `share_weights`, the model shares a downloaded backbone's frozen weights with other models that were loaded
    this way, so it must not be edited in place.
    """
    if isinstance(name, torch.nn.Module):
        return BorrowedModel(name, lift, tokenizer)
    target_device = pick_device(device)
    try:
        if split_open_clip_name(str(name)) or weights_file(str(name)):
            model = Model(*read_backbone(str(name), shared=share_weights))
        else:
            model = _load_folder(str(name), lift, share_weights)
    except KeyError as error:
        raise HyplibError(f"The description of {name} is damaged: it lacks {error}. Restore it.") from error
    return model.requires_grad_(False).eval().to(target_device)
