"""Writes a model that plain transformers or open_clip loads, with its lift and a model card beside it."""

import copy
import json
import re
import shutil
from pathlib import Path
from textwrap import indent
from typing import Any

import numpy as np
import torch
from jinja2 import Template
from safetensors.torch import save_file

from hyplib import __version__
from hyplib.errors import HyplibError, unknown
from hyplib.files import atomic, write_json, writing
from hyplib.models.architecture import misfits
from hyplib.models.blocks import merge_adapters
from hyplib.models.checkpoint import EXPORTED_LIFT, TRAINED_ON
from hyplib.models.conversion import config_to_transformers, to_transformers
from hyplib.models.lift import DEPTH_LEAK, SIDE
from hyplib.models.model import Model
from hyplib.models.weight_hashes import State

LOADING = {
    "transformers": """from transformers import AutoModel, AutoProcessor

model, processor = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
{adjust}ids = processor.tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt").input_ids
pixels = processor.image_processor(images, return_tensors="pt").pixel_values
text_features = model.get_text_features(input_ids=ids).pooler_output
image_features = model.get_image_features(pixel_values=pixels).pooler_output""",
    "open_clip": """import open_clip

model, preprocess = open_clip.create_model_from_pretrained(f"local-dir:{{folder}}")
tokenizer = open_clip.get_tokenizer(f"local-dir:{{folder}}")
{adjust}text_features = model.eval().encode_text(tokenizer(texts))
image_features = model.encode_image(torch.stack([preprocess(image) for image in images]))""",
}
CARD = (Path(__file__).parents[1] / "templates" / "model_card.md").read_text("utf-8")


def _save_weights(state: State, path: Path) -> None:
    # Cloned because safetensors refuses tensors that share memory, as the parts of a fused layer do.
    with atomic(path) as partial:
        save_file({key: value.clone() for key, value in state.items()}, partial, {"format": "pt"})


def _save_tokenizer(model: Model, folder: Path) -> None:
    from transformers import CLIPTokenizer

    tokenizer = model.backbone.tokenizer.inner
    if model.backbone.tokenizer.kind == "clip":
        names = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
        vocabulary = {names.get(word, word): index for word, index in tokenizer.encoder.items()}
        tokenizer = CLIPTokenizer(vocabulary, list(tokenizer.bpe_ranks))
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_text(encoding="utf-8")) | {"model_max_length": model.context_length}
    if not model.text.causal:  # SigLIP attends to its padding, so a mask would change its features
        settings["model_input_names"] = ["input_ids"]
    path.write_text(json.dumps(settings, indent=1), encoding="utf-8")


def _write_transformers(model: Model, folder: Path) -> None:
    from transformers import AutoModel, CLIPImageProcessor, SiglipImageProcessor

    config, reader = config_to_transformers(model.text, model.image, model.width), model.backbone.image_reader
    state = to_transformers(model.open_clip_state(), config.model_type)
    with torch.device("meta"):
        skeleton = AutoModel.from_config(config)
    if shown := misfits(skeleton, state):
        raise HyplibError(f"transformers cannot express this model: {shown}. Use the format open_clip.")
    config.architectures, config.dtype = [type(skeleton).__name__], "float32"
    config.save_pretrained(folder)
    _save_weights(state, folder / "model.safetensors")
    _save_tokenizer(model, folder)
    square, crop = {"height": reader.size, "width": reader.size}, reader.resize_mode != "squash"
    (CLIPImageProcessor if model.text.causal else SiglipImageProcessor)(
        size={"shortest_edge": reader.size} if crop else square,
        do_center_crop=crop,
        crop_size=square,
        resample=2 if reader.interpolation == "bilinear" else 3,
        image_mean=list(reader.mean),
        image_std=list(reader.std),
    ).save_pretrained(folder)


def _write_open_clip(model: Model, folder: Path) -> None:
    config, reader = copy.deepcopy(model.backbone.config), model.backbone.image_reader
    config["custom_text"] = True  # the weights are named as CustomTextCLIP names them
    config["text_cfg"]["context_length"] = model.context_length
    if model.backbone.tokenizer.kind != "clip":
        config["text_cfg"]["hf_tokenizer_name"] = "."  # given any name, open_clip reads the folder's own tokenizer
        _save_tokenizer(model, folder)
    preprocessing = {name: getattr(reader, name) for name in ("size", "mean", "std", "resize_mode", "interpolation")}
    contents = json.dumps({"model_cfg": config, "preprocess_cfg": preprocessing}, indent=1)
    (folder / "open_clip_config.json").write_text(contents, encoding="utf-8")
    _save_weights(model.open_clip_state(), folder / "open_clip_model.safetensors")


def _adjustments(model: Model, format: str) -> str:
    """Code for the card. The two libraries clean text and round pixels differently, and no setting says how."""
    reader, native = model.backbone.image_reader, model.backbone.tokenizer.kind == "transformers"
    lowered = "texts = [x.lower() for x in texts]\n" * model.backbone.tokenizer.lowers
    if native == (format == "transformers"):
        return lowered
    side, mode = reader.size, f"transforms.InterpolationMode.{reader.interpolation.upper()}"
    resize = f"{[side] * (2 if reader.resize_mode == 'squash' else 1)}, {mode}"
    lines = [
        "\n# Prepare inputs exactly as the base model's library does.",
        "from torchvision.transforms import v2 as transforms",
        "from torchvision.transforms.v2 import functional as F",
    ]
    if native:
        corner = f"(x.shape[1] - {side}) // 2, (x.shape[2] - {side}) // 2"
        lines += [
            "tokenizer.clean_fn = str",
            f"images = [F.resize(F.pil_to_tensor(x), {resize}) for x in images]",
            f"images = [F.to_pil_image(F.crop(x, {corner}, {side}, {side})) for x in images]",
        ]
    else:
        default = "lower" if model.backbone.tokenizer.kind == "clip" else "whitespace"
        clean = (model.backbone.config["text_cfg"].get("tokenizer_kwargs") or {}).get("clean", default)
        lines += [
            "import ftfy, html, string",
            "texts = [html.unescape(html.unescape(ftfy.fix_text(x))) for x in texts]",
        ]
        if clean in ("canonicalize", "whitespace_underscore"):
            lines += ['texts = [x.replace("_", " ") for x in texts]']
        if clean == "canonicalize":
            lines += ['texts = [x.translate(str.maketrans("", "", string.punctuation)) for x in texts]']
        lower = ".lower()" if clean in ("lower", "canonicalize") else ""
        lines += [f'texts = [" ".join(x.split()){lower} for x in texts]']
        lines += [f"images = [F.center_crop(F.resize(x, {resize}), {side}) for x in images]"]
    return lowered + "\n".join(lines) + "\n\n"


def _public(value: Any) -> Any:
    """`value` without the folders of any path, and with long lists, such as a log, reduced to their length."""
    if isinstance(value, dict):
        return {key: len(item) if key == "skipped_images" else _public(item) for key, item in value.items()}
    if isinstance(value, list):
        return f"{len(value)} entries" if len(value) > 8 else list(map(_public, value))
    is_line = isinstance(value, str) and "\n" not in value
    return re.sub(r"(?:\b[A-Za-z]:)?[^:]*[/\\]", "", value) if is_line else value


def _write_lift_and_card(model: Model, folder: Path, format: str) -> None:
    lift, flat = model.lift, model.curvature is None
    terms = {"scale": lift.log_scale.exp(), "typical_norm": lift.typical_norm, "exponent": lift.exponent}
    sides = {side: {name: 1.0 if flat else x[i].item() for name, x in terms.items()} for side, i in SIDE.items()}
    radius = "scale * (norm(features) / typical_norm) ** exponent"
    backbone = model.backbone
    inputs = {
        "tokenizer": backbone.tokenizer.kind,
        "tokenizer_options": backbone.config["text_cfg"].get("tokenizer_kwargs") or {},
        "resize_tensor": backbone.image_reader.resize_tensor,
    }
    described = {"kind": lift.kind, "curvature": model.curvature, "radius": radius, **sides, "inputs": inputs}
    write_json(folder / EXPORTED_LIFT, described)
    np.save(folder / TRAINED_ON, model.trained_on)
    base = backbone.name if backbone.downloadable else _public(backbone.name.rstrip("/\\"))
    facts = {"base_model": base, "lift": lift.kind, "training": _public(model.history) or "none"}
    if lift.kind == "depth" or lift.projection:
        _save_weights({key: value.cpu() for key, value in lift.state_dict().items()}, folder / "lift.safetensors")
    card = Template(CARD, trim_blocks=True, keep_trailing_newline=True).render(
        {"depth": lift.kind == "depth", "projection": lift.dimension, "leak": DEPTH_LEAK},
        format=format,
        space="hyperbolic" if model.curvature else "Euclidean",
        version=__version__,
        context=model.context_length,
        width=lift.dimension or model.width,
        # Nothing can end an indented block from inside, so users' text is never read as Markdown or HTML.
        facts=indent(json.dumps(facts, indent=1, ensure_ascii=False, default=str), "    "),
        loading=LOADING[format].format(adjust=_adjustments(model, format)),
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


WRITERS = {"transformers": _write_transformers, "open_clip": _write_open_clip}


def export(model: Model, folder: str | Path, format: str = "transformers") -> None:
    """Merge the model's adapters, in place, and write it into a new or empty folder for the library `format`."""
    if format not in WRITERS:
        raise unknown("format", format, WRITERS)
    folder = Path(folder).expanduser()
    # Until an export is whole it has this folder, with the list of the files that have left it.
    partial = folder / ".hyplib-partial"
    listing = partial / ".files"
    listed = listing.read_text("utf-8").splitlines() if listing.is_file() else []
    present = {path.name for path in folder.iterdir() if path != partial} if folder.is_dir() else set()
    if folder.exists() and not (folder.is_dir() and present.issubset(listed)):
        raise HyplibError(f"{folder} exists and is not an empty folder. Name a new one.")
    if model.lift.own is not None:
        raise HyplibError("A lift of your own is code, which an export cannot hold. Share the folder and the class.")
    merge_adapters(model)
    with writing(folder / "README.md"):
        for name in present:  # not `listed`, since a list from elsewhere could name any path
            (folder / name).unlink()
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        WRITERS[format](model, partial)
        _write_lift_and_card(model, partial, format)
        # The weights come last, so that the folder does not load before its lift is there.
        files = sorted(partial.iterdir(), key=lambda file: (file.name.endswith("model.safetensors"), file))
        listing.write_text("\n".join(file.name for file in files), "utf-8")
        for file in files:
            file.rename(folder / file.name)
        shutil.rmtree(partial)
