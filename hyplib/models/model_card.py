"""The README of an export: how the model was trained, and code that runs it without hyplib."""

import json
import re
from pathlib import Path
from textwrap import indent
from typing import Any

from jinja2 import Template

from hyplib import __version__
from hyplib.config import is_custom
from hyplib.models.lift import DEPTH_LEAK
from hyplib.models.model import Model

# For each format. {adjust} stands for the result of `_preprocessing_code`.
LOADING_CODE = {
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
# The entries of a history whose texts are a recipe's name, a choice among hyplib's, or the kind of device.
PUBLIC_TEXTS = ("recipe", "start_from", "geometry", "lift", "towers", "tuning", "short_caption", "perturb", "device")
TEMPLATE = (Path(__file__).parents[1] / "templates" / "model_card.md").read_text("utf-8")


def _open_clip_cleaning_code(model: Model) -> list[str]:
    """Lines of code that clean `texts` as the model's open_clip tokenizer does."""
    default = "lower" if model.backbone.tokenizer.kind == "clip" else "whitespace"
    tokenizer_options = model.backbone.config["text_cfg"].get("tokenizer_kwargs") or {}
    clean = tokenizer_options.get("clean", default)
    lines = [
        "import ftfy, html, string",
        "texts = [html.unescape(html.unescape(ftfy.fix_text(x))) for x in texts]",
    ]
    if clean in ("canonicalize", "whitespace_underscore"):
        lines.append('texts = [x.replace("_", " ") for x in texts]')
    if clean == "canonicalize":
        lines.append('texts = [x.translate(str.maketrans("", "", string.punctuation)) for x in texts]')
    lower = ".lower()" if clean in ("lower", "canonicalize") else ""
    lines.append(f'texts = [" ".join(x.split()){lower} for x in texts]')
    return lines


def _preprocessing_code(model: Model, format: str) -> str:
    """Code that prepares inputs as the backbone's library does, for a model that is exported to the other library.

    transformers and open_clip clean text and round pixels differently, and neither has a setting for it.
    """
    tokenizer = model.backbone.tokenizer
    lowercasing = "texts = [x.lower() for x in texts]\n" if tokenizer.lowercases else ""
    source_library = "transformers" if tokenizer.kind == "transformers" else "open_clip"
    if source_library == format:
        return lowercasing
    reader = model.backbone.image_reader
    side = reader.size
    size = [side, side] if reader.resize_mode == "squash" else [side]
    resize_arguments = f"{size}, transforms.InterpolationMode.{reader.interpolation.upper()}"
    lines = [
        "\n# Prepare inputs exactly as the base model's library does.",
        "from torchvision.transforms import v2 as transforms",
        "from torchvision.transforms.v2 import functional as F",
    ]
    if source_library == "transformers":
        corner = f"(x.shape[1] - {side}) // 2, (x.shape[2] - {side}) // 2"
        lines += [
            "tokenizer.clean_fn = str",
            f"images = [F.resize(F.pil_to_tensor(x), {resize_arguments}) for x in images]",
            f"images = [F.to_pil_image(F.crop(x, {corner}, {side}, {side})) for x in images]",
        ]
    else:
        lines += _open_clip_cleaning_code(model)
        lines.append(f"images = [F.center_crop(F.resize(x, {resize_arguments}), {side}) for x in images]")
    return lowercasing + "\n".join(lines) + "\n\n"


def _without_folders(name: str) -> str:
    """The last part of a path, after the ARCH: that may come before it."""
    arch = re.match(r"[\w.-]{2,}:", name)
    *folders, last = re.split(r"[/\\]", name.rstrip("/\\"))
    return arch[0] + last if arch and folders else last


def _redact(value: Any, key: str = "") -> Any:
    """The part of a history that is fit to publish: numbers, hyplib's own choices, and the names of custom code.

    Any other text could be a path, an image's name or a token, so it is withheld.
    """
    if isinstance(value, dict) and all(re.fullmatch(r"[\w+-]+", str(name)) for name in value):
        return {name: _redact(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple) and len(value) <= 8 and key != "skipped_images":
        return [_redact(item, key) for item in value]
    if isinstance(value, dict | list | tuple):
        return f"{len(value)} entries"
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str) and (key in PUBLIC_TEXTS or is_custom(value)):
        return _without_folders(value)
    return "withheld"


def model_card(model: Model, format: str) -> str:
    """The Markdown text of the card for an export to the library `format`."""
    backbone = model.backbone
    lift = model.lift
    facts = {
        "base_model": backbone.name if backbone.downloadable else _without_folders(backbone.name),
        "lift": lift.kind,
        "training": _redact(model.history) or "none",
    }
    return Template(TEMPLATE, trim_blocks=True, keep_trailing_newline=True).render(
        depth=lift.kind == "depth",
        projection=lift.dimension,
        bank=lift.bank is not None,
        leak=DEPTH_LEAK,
        format=format,
        space="hyperbolic" if model.curvature else "Euclidean",
        version=__version__,
        context=model.context_length,
        width=lift.dimension or model.width,
        # Unlike a fenced block, an indented one cannot be closed from inside, so no text is read as Markdown or HTML.
        facts=indent(json.dumps(facts, indent=1, ensure_ascii=False), "    "),
        loading=LOADING_CODE[format].format(adjust=_preprocessing_code(model, format)),
    )
