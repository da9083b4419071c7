"""Finds a pretrained model by name and builds it, strictly, out of open_clip's modules."""

import copy
import hashlib
import json
import logging
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import open_clip
import torch
from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from open_clip.pretrained import download_pretrained, get_pretrained_cfg, list_pretrained_tags_by_model

from hyplib.errors import HyplibError, unknown
from hyplib.models.conversion import State, config_from_transformers, from_clip_file, from_transformers, misfits
from hyplib.models.inputs import ImageReader, Tokenizer
from hyplib.models.weights import read_weights

WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "spiece.model", "tokenizer.model")
_CHECKSUMS: dict[tuple[str, str], dict[str, int]] = {}  # a grid loads one backbone many times


@dataclass
class Backbone:
    name: str
    config: dict[str, Any]  # open_clip's model configuration
    tokenizer: Tokenizer
    image_reader: ImageReader
    downloadable: bool  # if so, a checkpoint need hold only the weights that training changed
    digest: str
    checksums: dict[str, int] = field(default_factory=dict)  # of a downloadable one's tensors

    def build(self, state: State) -> Any:
        config = copy.deepcopy(self.config)
        config["text_cfg"]["context_length"] = len(state.get("text.positional_embedding", range(77)))
        clip = copy.deepcopy(_skeleton(json.dumps(config)))
        if shown := misfits(clip, state):
            raise HyplibError(f"The weights of {self.name} do not fit: {shown}. Check the architecture and the file.")
        clip.load_state_dict({key: value.float() for key, value in state.items()}, assign=True)
        return clip


def _construct(config: dict[str, Any]) -> Any:
    try:
        return open_clip.CustomTextCLIP(**{key: value for key, value in config.items() if key != "custom_text"})
    except (TypeError, ValueError, AssertionError) as error:
        raise HyplibError(f"open_clip cannot build that configuration: {error}. Correct it.") from error


@lru_cache(maxsize=4)
def _skeleton(config: str) -> Any:
    """The modules without weights. Copying them is several times as fast as building them."""
    with torch.device("meta"):
        return _construct(json.loads(config))


def _supported(config: dict[str, Any]) -> bool:
    """Whether the towers are of the kinds that hyplib runs. Asked before any weights are downloaded."""
    vision, text = config.get("vision_cfg"), config.get("text_cfg")
    if not isinstance(vision, dict) or not isinstance(text, dict) or "multimodal_cfg" in config:
        return False
    trunk = vision.get("timm_model_name")
    return (
        (trunk is None or ("siglip" in trunk and "naflex" not in trunk))
        and all(isinstance(vision.get(key, 1), int) for key in ("layers", "image_size"))
        and not vision.get("attentional_pool")
        and text.get("text_arch", "clip") == "clip"
        and not any(text.get(key) for key in ("hf_model_name", "tokenizer_mode", "tokenizer_type"))
    )


def weights_digest(state: State) -> str:
    """Tells models apart at a glance, from an even sample of each tensor."""
    digest = hashlib.sha256()
    for key in sorted(state):
        values = torch.as_tensor(state[key]).flatten()
        digest.update(key.encode() + values[:: max(1, len(values) // 64)].float().numpy().tobytes())
    return digest.hexdigest()[:32]


def tensor_checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.float().contiguous().numpy().data)


def _download_failed(name: str, error: BaseException) -> HyplibError:
    causes = [error]
    # The hub's client wraps a refusal in an error that speaks of the connection.
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    status = next(filter(None, (getattr(getattr(x, "response", None), "status_code", None) for x in causes)), None)
    log_in = "If it is private or gated, get access on its page and run `hf auth login`."
    advice = {
        401: f"the hub answered 401, as it does for a mistyped name too. {log_in}",
        403: f"the hub refuses it (403). {log_in}",
        404: "the hub does not have it (404). Check the name.",
        None: f"{type(causes[-1]).__name__}: {str(causes[-1]).partition('. ')[0].rstrip('.')}. Run the command again "
        "to go on. Without a network, run `hyplib fetch quick --set backbone=NAME` on a machine that shares HF_HOME.",
    }.get(status, f"the hub answered {status}. Try again later.")
    return HyplibError(f"{name} is not on this machine and could not be downloaded: {advice}")


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors")) or [folder / "pytorch_model.bin"]


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARY_FILES)


def _is_whole(folder: Path) -> bool:
    weights = _weight_files(folder)
    shards = re.search(r"-of-(\d+)", weights[0].name)
    settings = ("config.json", "tokenizer_config.json", "*processor_config.json")
    has_settings = all(any(map(Path.is_file, folder.glob(pattern))) for pattern in settings) and _has_vocabulary(folder)
    return has_settings and sum(map(Path.is_file, weights)) >= (int(shards[1]) if shards else 1)


def _download_transformers(name: str) -> Path:
    """The model's folder in the hub's cache. The network is asked only if that is missing or unfinished."""
    small = ["*.json", "*.txt", "*.model"]
    patterns = [*small, "model*.safetensors"]
    with suppress(OSError, ValueError):
        if _is_whole(folder := Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))):
            return folder
    try:
        folder = Path(hf_hub_download(name, "config.json")).parent
        for wanted in (small, patterns):  # the weights come last, so that they vouch for the rest
            snapshot_download(name, revision=folder.name, allow_patterns=wanted)  # all from one commit
        # Without a network those calls may return what there is. This one raises, unless the file is there.
        if not (weights := _weight_files(folder)[0]).is_file():
            hf_hub_download(name, weights.name, revision=folder.name)
    except Exception as error:  # the hub's client raises a dozen kinds
        raise _download_failed(name, error) from error
    return folder


def _download_open_clip(name: str, published: dict[str, Any]) -> str:
    repository, _, file = published.get("hf_hub", "").rpartition("/")
    for candidate in [file] if file else ["open_clip_model.safetensors", "open_clip_pytorch_model.bin"]:
        if repository and isinstance(path := try_to_load_from_cache(repository, candidate), str):
            return path
    try:
        return download_pretrained(published)
    except Exception as error:
        raise _download_failed(name, error) from error


def _from_transformers(name: str) -> tuple[Backbone, State]:
    from transformers import AutoConfig

    # transformers warns of the default token ids in every SigLIP configuration, which SigLIP does not use.
    logging.getLogger("transformers.configuration_utils").setLevel(logging.ERROR)
    local = Path(name).is_dir()
    if not local and (name.count("/") != 1 or name.startswith(("/", ".", "runs/")) or name.endswith(WEIGHT_SUFFIXES)):
        raise HyplibError(f"There is no model {name}. Give a folder, a hub id (OWNER/NAME), ARCH:TAG or ARCH:FILE.")
    folder = Path(name) if local else _download_transformers(name)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if config.model_type not in ("clip", "siglip"):
            raise ValueError(f"it is a {config.model_type}")
        if not _has_vocabulary(folder):  # transformers would make an empty tokenizer, without a word
            raise ValueError(f"it has none of {', '.join(VOCABULARY_FILES)}")
        tokenizer, reader = Tokenizer.load("transformers", str(folder)), _transformers_reader(folder, config)
    except (OSError, ValueError) as error:
        raise HyplibError(f"{name} is not a transformers CLIP or SigLIP with its tokenizer: {error}") from error
    files = _weight_files(folder)
    state = from_transformers({k: v for file in files for k, v in read_weights(file).items()}, config.model_type)
    return Backbone(name, config_from_transformers(config), tokenizer, reader, not local, weights_digest(state)), state


def _transformers_reader(folder: Path, config: Any) -> ImageReader:
    siglip = config.model_type == "siglip"
    stated: dict[str, Any] = {}
    for name in ("preprocessor_config.json", "processor_config.json"):
        if (folder / name).is_file():
            contents = json.loads((folder / name).read_text(encoding="utf-8"))
            stated |= contents.get("image_processor", contents)
    size = config.vision_config.image_size
    resized = stated.get("size", size)
    if any(side not in (size, None) for side in (resized.values() if isinstance(resized, dict) else [resized])):
        raise ValueError(f"it resizes images to {resized}, and hyplib only to the tower's own size, {size}")
    return ImageReader(
        size,
        list(stated.get("image_mean", [0.5] * 3 if siglip else open_clip.OPENAI_DATASET_MEAN)),
        list(stated.get("image_std", [0.5] * 3 if siglip else open_clip.OPENAI_DATASET_STD)),
        "squash" if siglip or stated.get("do_center_crop") is False else "shortest",
        "bilinear" if stated.get("resample") == 2 else "bicubic",
        resize_tensor=True,
    )


def _architecture(arch: str) -> dict[str, Any]:
    if arch.endswith(".json"):
        try:
            config = json.loads(Path(arch).expanduser().read_text(encoding="utf-8-sig"))
            config = config.get("model_cfg", config)
        except (OSError, ValueError, AttributeError) as error:
            raise HyplibError(f"Cannot read the open_clip configuration {arch}: {error}") from error
    elif arch in open_clip.list_models():
        config = open_clip.get_model_config(arch)
    else:
        raise unknown("architecture", arch, [name for name in open_clip.list_models() if name.startswith("ViT-")])
    if not _supported(config):
        raise HyplibError(f"The architecture {arch} is not supported. Choose a ViT CLIP or SigLIP, such as ViT-B-16.")
    return config


def _open_clip_weights(name: str, arch: str, tag: str, config: dict[str, Any]) -> State:
    """The weights that `tag` names. Where they are known to need QuickGELU, `config` is corrected."""
    if tag == "random":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return dict(_construct(config).state_dict())
    if published := get_pretrained_cfg(arch, tag):
        config["quick_gelu"] = config.get("quick_gelu") or published.get("quick_gelu", False)
        tag = _download_open_clip(name, published)
    elif not Path(tag).suffix and not Path(tag).exists():
        raise unknown(f"tag of {arch}", tag, ["random", *list_pretrained_tags_by_model(arch)])
    contents = read_weights(Path(tag).expanduser())
    state = from_clip_file(contents, "siglip" if "timm_model_name" in config["vision_cfg"] else "clip")
    if len(state.get("text.positional_embedding", ())) == 248 and arch in ("ViT-B-16", "ViT-B-32", "ViT-L-14"):
        fix = f"load {arch}-quickgelu:{tag}"
        raise HyplibError(f"{tag} has Long-CLIP's 248 positions, and such models use QuickGELU: {fix}.")
    return state


def _from_open_clip(name: str, arch: str, tag: str) -> tuple[Backbone, State]:
    config = _architecture(arch)
    state = _open_clip_weights(name, arch, tag, config)
    text, published = config["text_cfg"], get_pretrained_cfg(arch, tag)
    source = text.get("hf_tokenizer_name")
    try:
        tokenizer = Tokenizer.load("open_clip" if source else "clip", source, **text.get("tokenizer_kwargs") or {})
    except (OSError, ValueError) as error:
        raise _download_failed(f"The tokenizer {source}", error) from error
    siglip = "timm_model_name" in config["vision_cfg"]
    reader = ImageReader(
        config["vision_cfg"].get("image_size", 224),
        list(published.get("mean", [0.5] * 3 if siglip else open_clip.OPENAI_DATASET_MEAN)),
        list(published.get("std", [0.5] * 3 if siglip else open_clip.OPENAI_DATASET_STD)),
        published.get("resize_mode", "squash" if siglip else "shortest"),
        published.get("interpolation", "bicubic"),
    )
    return Backbone(name, config, tokenizer, reader, bool(published), weights_digest(state)), state


def split_name(name: str) -> tuple[str, str] | None:
    """(ARCH, TAG) of an open_clip name. The search starts past a Windows drive letter."""
    colon = name.find(":", 2)
    return None if colon < 0 or Path(name).is_dir() else (name[:colon], name[colon + 1 :])


def read_backbone(name: str) -> tuple[Backbone, State]:
    """A transformers CLIP or SigLIP by hub id or folder, or open_clip's ARCH:TAG, ARCH:FILE or ARCH:random."""
    parts = split_name(name)
    backbone, state = _from_transformers(name) if parts is None else _from_open_clip(name, *parts)
    if backbone.downloadable:
        known = _CHECKSUMS.get((name, backbone.digest)) or {key: tensor_checksum(x) for key, x in state.items()}
        backbone.checksums = _CHECKSUMS[name, backbone.digest] = known
    return backbone, state
