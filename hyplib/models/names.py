"""What a model's name stands for: a folder, a repository on the hub, or open_clip's ARCH:TAG. Nothing is downloaded."""

import json
import re
from pathlib import Path
from typing import Any

import open_clip

from hyplib.errors import HyplibError

# open_clip's prefixes for a repository on the hub and for a folder.
HF_HUB = "hf-hub:"
LOCAL_DIR = "local-dir:"
OPEN_CLIP_CONFIG = "open_clip_config.json"
OPEN_CLIP_WEIGHTS = (
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.safetensors",
    "open_clip_pytorch_model.bin",
)
SENTENCE_TRANSFORMERS_MODULES = "modules.json"
# A model's folder has one of these: transformers', open_clip's, sentence-transformers' or hyplib's.
CONFIG_FILES = ("config.json", OPEN_CLIP_CONFIG, SENTENCE_TRANSFORMERS_MODULES, "hyplib.json")
WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")


def _as_path(name: str) -> Path:
    return Path(name.removeprefix(LOCAL_DIR)).expanduser()


def local_folder(name: str) -> Path | None:
    """The folder on this machine that `name` names, if there is one."""
    return _as_path(name) if _as_path(name).is_dir() else None


def weights_file(name: str) -> Path | None:
    """The PyTorch file that `name` names, if there is one and it is no part of a model's folder."""
    path = _as_path(name)
    return path if path.suffix == ".pth" and path.is_file() and not is_model_folder(path.parent) else None


def random_seed(tag: str) -> int | None:
    """The seed of the tag "random", which is 0, or of one such as "random7". Any other tag gives None."""
    match = re.fullmatch(r"random(\d*)", tag)
    return int(match[1] or 0) if match else None


def is_model_folder(folder: Path) -> bool:
    return any((folder / file).is_file() for file in CONFIG_FILES)


def split_open_clip_name(name: str) -> tuple[str, str] | None:
    """Split ARCH:TAG, ARCH:FILE or ARCH:random at its colon, or return None for any other name."""
    colon = name.find(":", 2)  # skips the colon of a Windows drive letter
    if colon < 0 or name.startswith((HF_HUB, LOCAL_DIR, "http://", "https://")) or local_folder(name):
        return None
    return name[:colon], name[colon + 1 :]


def hub_id(name: str) -> str:
    """OWNER/NAME, from a name that is neither a folder nor ARCH:TAG. A name that is no hub id is an error."""
    path = _as_path(name)
    if path.is_file() and is_model_folder(path.parent):
        raise HyplibError(f"{name} is one file of a model. Name its folder, {path.parent}.")
    if path.is_file():
        raise HyplibError(
            f"{name} is a file, and weights do not record their architecture. Name both, as in ViT-B-16-gelu:{name}."
        )
    if name.startswith(("http://", "https://")):
        raise HyplibError(f"{name} is an address. Give its hub id (OWNER/NAME), or download it and give ARCH:FILE.")
    arch = name.replace("/", "-")  # OpenAI writes ViT-B/32
    if arch in open_clip.list_models():
        tags = ", ".join([*open_clip.list_pretrained_tags_by_model(arch), "random"])
        raise HyplibError(f"{name} is an architecture without weights. Give {arch}:TAG, with one of: {tags}.")
    repository = name.removeprefix(HF_HUB)
    is_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository)
    if not is_id or name.startswith("runs/") or name.endswith(WEIGHT_SUFFIXES):
        raise HyplibError(f"There is no model {name}. Give a folder, a hub id (OWNER/NAME), ARCH:TAG or ARCH:FILE.")
    return repository


def _read_config(file: Path, default: Any) -> Any:
    """Another library's JSON file, which must hold the type of `default`. An absent file gives `default`."""
    try:
        contents = json.loads(file.read_bytes()) if file.is_file() else default
    except ValueError:
        contents = None
    if not isinstance(contents, type(default)):
        raise HyplibError(f"{file} is damaged. Restore it.")
    return contents


def open_clip_weights(folder: Path) -> Path:
    """The weights file of an open_clip folder. If there is none, reading the result will report that."""
    files = [folder / name for name in OPEN_CLIP_WEIGHTS]
    return next(filter(Path.is_file, files), files[0])


def is_open_clip(name: str, folder: Path) -> bool:
    """Whether to read open_clip's files from `folder`, which holds the model `name`.

    LAION's repositories hold transformers' files too. A bare hub id means those, as it does to transformers.
    """
    if not (folder / OPEN_CLIP_CONFIG).is_file():
        return False
    if name.startswith(HF_HUB) or (local_folder(name) and open_clip_weights(folder).is_file()):
        return True
    return "model_type" not in _read_config(folder / "config.json", {})  # timm's config.json has none


def transformers_folder(name: str, folder: Path) -> Path:
    """The folder of transformers' files: `folder` itself, or the one that sentence-transformers lists in it."""
    modules = _read_config(folder / SENTENCE_TRANSFORMERS_MODULES, [])
    if not modules:
        return folder
    first, *later = (module["type"].rpartition(".")[2] for module in modules)
    # Normalize changes no cosine. Any other module, prompt or truncation changes the embeddings.
    unsupported = [f"the module {kind}" for kind in later if kind != "Normalize"]
    if first not in ("CLIPModel", "Transformer"):
        unsupported.insert(0, f"the module {first}")
    settings = _read_config(folder / "config_sentence_transformers.json", {})
    if (settings.get("prompts") or {}).get(settings.get("default_prompt_name")):
        unsupported.append("a default prompt")
    if settings.get("truncate_dim"):
        unsupported.append("a truncate_dim")
    if unsupported:
        raise HyplibError(
            f"{name} is a sentence-transformers model with {' and '.join(unsupported)}, which hyplib cannot follow. "
            "Choose one that is only a CLIP or SigLIP, such as sentence-transformers/clip-ViT-B-32."
        )
    return folder / modules[0]["path"]
