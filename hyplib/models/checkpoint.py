"""Saving and loading. A checkpoint is a folder: `hyplib.json` describes the model, `model.safetensors` holds it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from hyplib import __version__
from hyplib.errors import HyplibError
from hyplib.files import atomic, checksum, read_json, verify, write_json
from hyplib.models.adapters import merge_adapters
from hyplib.models.backbones import Backbone, read_backbone, tensor_checksum
from hyplib.models.devices import pick_device
from hyplib.models.inputs import ImageReader, Tokenizer
from hyplib.models.lift import Lift
from hyplib.models.model import Model
from hyplib.models.weights import read_weights

DESCRIPTION, WEIGHTS = "hyplib.json", "model.safetensors"


def save(model: Model, folder: Path) -> None:
    """Merge the model's adapters, in place, and write it.

    Of a backbone that can be downloaded only the changed tensors are written. Any other is written whole, with
    its tokenizer, so that the folder works on another machine.
    """
    merge_adapters(model)
    backbone, state = model.backbone, model.open_clip_state()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        checksums = dict(zip(state, pool.map(tensor_checksum, state.values()), strict=True))
    state = {key: value for key, value in state.items() if checksums[key] != backbone.checksums.get(key)}
    state |= {f"lift.{key}": value.cpu() for key, value in model.lift.state_dict().items()}
    description = {
        "hyplib": __version__,
        "backbone": {"name": backbone.name, "digest": backbone.digest, "downloadable": backbone.downloadable},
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
        if not backbone.downloadable and backbone.tokenizer.kind != "clip":
            backbone.tokenizer.inner.save_pretrained(folder / "tokenizer")
        (folder / DESCRIPTION).unlink(missing_ok=True)  # or a kill could leave new weights under an old description


def _stored_lift(folder: Path, description: dict[str, Any], width: int, state: dict[str, Any], own: Any) -> Lift:
    if (name := description.get("own_lift")) and own is None:
        raise HyplibError(f"{folder} has a lift of its author's own. Load it with hyplib.load(folder, lift={name}).")
    lift = Lift(description["lift"], width, dimension=description.get("dimension"), own=own if name else None)
    try:
        lift.load_state_dict(state)
    except RuntimeError as error:
        raise HyplibError(f"{folder} was trained with the lift {name or lift.kind}, not this one. {error}") from None
    return lift


def _load_checkpoint(folder: Path, own: Any, read: Callable[[str], Any]) -> Model:
    verify(folder / WEIGHTS, description := read_json(folder / DESCRIPTION), "train it again (`hyplib train --force`)")
    state = read_weights(folder / WEIGHTS)
    lift = {key.removeprefix("lift."): state.pop(key) for key in list(state) if key.startswith("lift.")}
    origin, config = description["backbone"], description["open_clip_config"]
    if origin["downloadable"]:
        backbone, original = read(origin["name"])
        if backbone.digest != origin["digest"]:
            raise HyplibError(f"{origin['name']} now has other weights than {folder} was trained on. Restore them.")
        state = original | state
    else:
        if description["tokenizer"] != "clip" and not (folder / "tokenizer").is_dir():
            raise HyplibError(f"{folder / 'tokenizer'} is missing. Copy the model's whole folder.")
        options = config["text_cfg"].get("tokenizer_kwargs") or {}
        tokenizer = Tokenizer.load(description["tokenizer"], str(folder / "tokenizer"), **options)
        reader = ImageReader(**description["image_reader"])
        backbone = Backbone(origin["name"], config, tokenizer, reader, False, origin["digest"])
    model = Model(backbone, state)
    model.lift = _stored_lift(folder, description, model.width, lift, own)
    model.history = description["history"]
    return model


def load(name: str | Path, device: str = "auto", lift: type[torch.nn.Module] | None = None) -> Model:
    """A trained model's folder, a transformers CLIP or SigLIP (hub id or folder), or ARCH:TAG, ARCH:FILE, ARCH:random.

    A backbone that was not trained here loads as what it is: Euclidean, at its own context length. A model with a
    `lift` of the user's needs that class, since a checkpoint holds only its name and weights.
    """
    return load_with(read_backbone, name, device, lift)


@torch.inference_mode(False)
def load_with(read: Callable[[str], Any], name: str | Path, device: str, lift: Any) -> Model:
    """`load`, with `read` in the place of `read_backbone`."""
    target, folder = pick_device(device), Path(name)
    if (folder / DESCRIPTION).is_file():
        try:
            return _load_checkpoint(folder, lift, read).to(target)
        except KeyError as error:
            raise HyplibError(f"{folder / DESCRIPTION} is damaged: it lacks {error}. Restore it.") from error
    if folder.is_dir() and not (folder / "config.json").is_file():
        inside = sorted(str(path.parent) for path in folder.glob(f"*/{DESCRIPTION}"))
        fix = (
            f"Choose one inside it: {', '.join(inside)}." if inside else "If its training was stopped, run that again."
        )
        raise HyplibError(f"{folder} holds no finished model. {fix}")
    return Model(*read(str(name))).to(target)
