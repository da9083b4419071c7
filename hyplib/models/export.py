"""Writes a model that plain transformers or open_clip loads, with its lift and a model card beside it."""

import copy
import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from hyplib.errors import HyplibError, unknown
from hyplib.files import atomic, locked, write_json, writing
from hyplib.models.architecture import describe_mismatches
from hyplib.models.blocks import merge_adapters
from hyplib.models.borrowed import BorrowedModel
from hyplib.models.checkpoint import EXPORTED_LIFT, EXPORTED_LIFT_WEIGHTS, LOCK, TRAINED_ON
from hyplib.models.conversion import config_to_transformers, to_transformers
from hyplib.models.hubs import MODALITY_INDEX
from hyplib.models.lift import CLIP_NORM
from hyplib.models.model import Model
from hyplib.models.model_card import model_card
from hyplib.models.weight_hashes import State

# Files are written into a staging folder and then moved out. The manifest lists them before the first move, so that
# a retry can tell the leftovers of a killed export from the user's files.
STAGING = ".hyplib-partial"
MANIFEST = f"{STAGING}/.files"


def _save_weights(state: State, path: Path) -> None:
    # Cloned because safetensors refuses tensors that share memory, as the parts of a fused layer do.
    with atomic(path) as partial:
        save_file({key: value.clone() for key, value in state.items()}, partial, {"format": "pt"})


def _save_tokenizer(model: Model, folder: Path) -> None:
    """Write the tokenizer in transformers' files, set to the model's context length."""
    from transformers import CLIPTokenizer

    tokenizer = model.backbone.tokenizer.inner
    if model.backbone.tokenizer.kind == "clip":
        special_tokens = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
        vocabulary = {special_tokens.get(token, token): index for token, index in tokenizer.encoder.items()}
        tokenizer = CLIPTokenizer(vocabulary, list(tokenizer.bpe_ranks))
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_text(encoding="utf-8")) | {"model_max_length": model.context_length}
    if not model.text.causal:  # SigLIP attends to its padding, so a mask would change its features
        settings["model_input_names"] = ["input_ids"]
    path.write_text(json.dumps(settings, indent=1), encoding="utf-8")


def _write_transformers(model: Model, folder: Path) -> None:
    from transformers import AutoModel, CLIPImageProcessor, SiglipImageProcessor

    config = config_to_transformers(model.text, model.image, model.width)
    state = to_transformers(model.open_clip_state(), config.model_type)
    with torch.device("meta"):
        meta_model = AutoModel.from_config(config)
    if mismatches := describe_mismatches(meta_model, state):
        raise HyplibError(f"transformers cannot express this model: {mismatches}. Use the format open_clip.")
    config.architectures = [type(meta_model).__name__]
    config.dtype = "float32"
    config.save_pretrained(folder)
    _save_weights(state, folder / "model.safetensors")
    _save_tokenizer(model, folder)

    reader = model.backbone.image_reader
    square = {"height": reader.size, "width": reader.size}
    crops = reader.resize_mode != "squash"
    processor_class = CLIPImageProcessor if model.text.causal else SiglipImageProcessor
    processor = processor_class(
        size={"shortest_edge": reader.size} if crops else square,
        do_center_crop=crops,
        crop_size=square,
        resample=2 if reader.interpolation == "bilinear" else 3,  # Pillow's bilinear and bicubic
        image_mean=list(reader.mean),
        image_std=list(reader.std),
    )
    processor.save_pretrained(folder)


def _write_open_clip(model: Model, folder: Path) -> None:
    config = copy.deepcopy(model.backbone.config)
    config["custom_text"] = True  # the weights are named as CustomTextCLIP names them
    config["text_cfg"]["context_length"] = model.context_length
    if model.backbone.tokenizer.kind != "clip":
        config["text_cfg"]["hf_tokenizer_name"] = "."  # given any name, open_clip reads the folder's own tokenizer
        _save_tokenizer(model, folder)
    reader = model.backbone.image_reader
    preprocessing = {name: getattr(reader, name) for name in ("size", "mean", "std", "resize_mode", "interpolation")}
    contents = json.dumps({"model_cfg": config, "preprocess_cfg": preprocessing}, indent=1)
    (folder / "open_clip_config.json").write_text(contents, encoding="utf-8")
    _save_weights(model.open_clip_state(), folder / "open_clip_model.safetensors")


def _write_lift(model: Model, folder: Path) -> None:
    """Write the lift's description, with how hyplib prepares inputs, and the weights of any layers that it has."""
    lift = model.lift
    description: dict[str, Any] = {
        "kind": lift.kind,
        "curvature": model.curvature,
        "dimension": lift.dimension,
        "radius": "scale * (norm(features) / typical_norm) ** exponent",
    }
    if lift.kind == "clipped":
        description["radius"] = "scale * min(norm(features), max_norm)"
        description["max_norm"] = CLIP_NORM
    if lift.bank:
        description["hubness"] = "adds gain * max(0, mean cosine with the nearest neighbours in the bank - floor)"
    terms = {"scale": lift.log_scale.exp(), "typical_norm": lift.typical_norm, "exponent": lift.exponent}
    for modality, index in MODALITY_INDEX.items():
        if model.curvature is None:  # with ones, the formula leaves a feature as it is
            description[modality] = dict.fromkeys(terms, 1.0)
        else:
            description[modality] = {name: values[index].item() for name, values in terms.items()}
    description["inputs"] = {
        "tokenizer": model.backbone.tokenizer.kind,
        "tokenizer_options": model.backbone.config["text_cfg"].get("tokenizer_kwargs") or {},
        "resize_tensor": model.backbone.image_reader.resize_tensor,
    }
    write_json(folder / EXPORTED_LIFT, description)
    if lift.kind == "depth" or lift.projection or lift.bank:
        _save_weights({key: value.cpu() for key, value in lift.state_dict().items()}, folder / EXPORTED_LIFT_WEIGHTS)


WRITERS = {"transformers": _write_transformers, "open_clip": _write_open_clip}


def _leftovers(folder: Path) -> list[Path]:
    """The files that a killed export left in `folder`. If it holds anything else, that is an error."""
    listed_names = (folder / MANIFEST).read_text("utf-8").splitlines() if (folder / MANIFEST).is_file() else []
    # Taken from the folder, since a manifest from elsewhere could name any path. A lock's file may have another suffix.
    files = [path for path in folder.glob("*") if path.stem not in (STAGING, Path(LOCK).stem)]
    if folder.is_file() or any(file.name not in listed_names for file in files):
        raise HyplibError(f"{folder} exists and is not an empty folder. Name a new one.")
    return files


def export(model: Model, folder: str | Path, format: str = "transformers") -> None:
    """Merge the model's adapters, in place, and write it into a new or empty folder for the library `format`."""
    if format not in WRITERS:
        raise unknown("format", format, WRITERS)
    if isinstance(model, BorrowedModel):
        raise HyplibError("A model in memory is its own library's already. Save it with that.")
    folder = Path(folder).expanduser()
    _leftovers(folder)  # refuses the user's folder before the lock's file is made in it
    if model.lift.own is not None:
        raise HyplibError("A lift of your own is code, which an export cannot hold. Share the folder and the class.")
    merge_adapters(model)
    staging = folder / STAGING
    with writing(folder / "README.md"), locked(folder / LOCK):
        for file in _leftovers(folder):
            file.unlink()
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        WRITERS[format](model, staging)
        _write_lift(model, staging)
        np.save(staging / TRAINED_ON, model.trained_on)
        (staging / "README.md").write_text(model_card(model, format), encoding="utf-8")
        # The weights move last, so that the folder does not load before its lift is there.
        files = sorted(staging.iterdir(), key=lambda file: (file.name.endswith("model.safetensors"), file))
        (folder / MANIFEST).write_text("\n".join(file.name for file in files), "utf-8")
        for file in files:
            file.rename(folder / file.name)
        shutil.rmtree(staging)
    with suppress(OSError):  # the lock guards nothing now, since any other job will refuse a full folder
        (folder / LOCK).unlink()
