"""Finds a pretrained model by name and builds it, strictly, out of open_clip's modules."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import open_clip
import torch
from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from open_clip import pretrained
from tqdm import tqdm

from hyplib.errors import HyplibError, unknown
from hyplib.models.architecture import Backbone, construct_clip
from hyplib.models.conversion import config_from_transformers, from_clip_file, from_transformers, read_weights
from hyplib.models.inputs import ImageReader, Tokenizer
from hyplib.models.weight_hashes import State, state_hashes

WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
OPEN_CLIP_CONFIG = "open_clip_config.json"
VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "spiece.model", "tokenizer.model")
_SHARED: WeakValueDictionary[str, "Backbone"] = WeakValueDictionary()  # for as long as one of its models lives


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


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises a dozen kinds
        first: BaseException = error
        while earlier := first.__cause__ or first.__context__:  # a refusal is wrapped in an error about the connection
            first = earlier
        cause = str(first).partition("\n")[0]
        raise HyplibError(
            f"{name} is not on this machine and could not be downloaded ({cause}). Check "
            "the name. A gated model needs `hf auth login`, and a machine without a network needs `hyplib fetch`."
        ) from error


def _cached_commit(repository: str, file: str) -> str | None:
    """The commit that this machine has. The files of a named commit load without the network."""
    cached = try_to_load_from_cache(repository, file)
    return Path(cached).parent.name if isinstance(cached, str) else None


class _Silent(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, disable=True)


def _download_transformers(name: str, commit: str | None) -> Path:
    with _downloading(name):
        # A mirror may name a newer commit than it holds, so all files come from the one that gave the configuration.
        commit = commit or _cached_commit(name, "config.json") or Path(hf_hub_download(name, "config.json")).parent.name
        wanted = ["*.json", "*.txt", "*.model", "model*.safetensors"]
        bar = _Silent if _cached_commit(name, "model.safetensors") else None  # or each load would draw one
        folder = Path(snapshot_download(name, revision=commit, allow_patterns=wanted, tqdm_class=bar))
        if not any(folder.glob("model*.safetensors")):
            hf_hub_download(name, "pytorch_model.bin", revision=commit)
    return folder


def _download_open_clip(name: str, published: dict[str, Any], commit: str | None) -> Path:
    repository, _, file = published.get("hf_hub", "").rpartition("/")
    with _downloading(name):
        if not repository:
            return Path(pretrained.download_pretrained(published))
        commit = commit or _cached_commit(repository, "open_clip_model.safetensors")
        return Path(pretrained.download_pretrained_from_hf(repository, file, commit))


def _weight_files(folder: Path) -> list[Path]:
    """Those that transformers would read, whatever other weights lie beside them."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / shard for shard in sorted({*json.loads(index.read_bytes())["weight_map"].values()})]
    return [folder / "model.safetensors"]


def _from_transformers(name: str, commit: str | None) -> tuple[Backbone, State]:
    from transformers import AutoConfig

    # transformers warns of the default token ids in every SigLIP configuration, which SigLIP does not use.
    logging.getLogger("transformers.configuration_utils").setLevel(logging.ERROR)
    local = Path(name).is_dir()
    if not local and (name.count("/") != 1 or name.startswith(("/", ".", "runs/")) or name.endswith(WEIGHT_SUFFIXES)):
        raise HyplibError(f"There is no model {name}. Give a folder, a hub id (OWNER/NAME), ARCH:TAG or ARCH:FILE.")
    folder = Path(name) if local else _download_transformers(name, commit)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if config.model_type not in ("clip", "siglip"):
            raise ValueError(f"it is a {config.model_type}")
        if (folder / "adapter_config.json").is_file():
            raise ValueError("its adapter_config.json names an adapter, which must be merged into the weights first")
        if not any((folder / file).is_file() for file in VOCABULARY_FILES):  # or the tokenizer would be empty
            raise ValueError(f"it has none of {', '.join(VOCABULARY_FILES)}")
        tokenizer, reader = Tokenizer.load("transformers", str(folder)), _transformers_reader(folder, config)
    except (OSError, ValueError) as error:
        raise HyplibError(f"{name} is not a transformers CLIP or SigLIP with its tokenizer: {error}") from error
    files = _weight_files(folder)
    state = from_transformers({k: v for file in files for k, v in read_weights(file).items()}, config.model_type)
    commit = None if local else folder.name
    return Backbone(name, config_from_transformers(config), tokenizer, reader, not local, commit), state


def _transformers_reader(folder: Path, config: Any) -> ImageReader:
    siglip = config.model_type == "siglip"
    stated: dict[str, Any] = {}
    for name in ("preprocessor_config.json", "processor_config.json"):
        if (folder / name).is_file():
            contents = json.loads((folder / name).read_text(encoding="utf-8"))
            stated |= contents.get("image_processor", contents)
    size = config.vision_config.image_size
    square = {"height": size, "width": size}
    resized = stated.get("size", size)
    resized = {key: x for key, x in resized.items() if x} if isinstance(resized, dict) else resized
    squashes = resized == square or (siglip and resized == size)
    crops = stated.get("do_center_crop", not siglip)
    supported = {
        "size": squashes or resized in (size, {"shortest_edge": size}),
        "do_center_crop": squashes or crops,
        "crop_size": not crops or stated.get("crop_size") in (None, size, square),
        "do_resize": stated.get("do_resize", True),
        "resample": stated.get("resample", 3) in (2, 3),
    }
    for key in supported:
        if not supported[key]:
            raise ValueError(
                f"its preprocessor_config.json sets {key} to {stated.get(key)}, which hyplib cannot follow"
            )
    mean = stated.get("image_mean", [0.5] * 3 if siglip else open_clip.OPENAI_DATASET_MEAN)
    std = stated.get("image_std", [0.5] * 3 if siglip else open_clip.OPENAI_DATASET_STD)
    if not stated.get("do_normalize", True):
        mean, std = [0.0] * 3, [1.0] * 3
    scale = round(255 * stated.get("rescale_factor", 1 / 255), 6) if stated.get("do_rescale", True) else 255
    mean, std = ([value / scale for value in values] for values in (mean, std))
    interpolation = "bilinear" if stated.get("resample") == 2 else "bicubic"
    return ImageReader(size, mean, std, "squash" if squashes else "shortest", interpolation, resize_tensor=True)


def _architecture(arch: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's configuration, and what its file says of preparing photos."""
    if arch.endswith(".json"):
        try:
            contents = json.loads(Path(arch).expanduser().read_text(encoding="utf-8-sig"))
            config, preprocessing = contents.get("model_cfg", contents), contents.get("preprocess_cfg") or {}
        except (OSError, ValueError, AttributeError) as error:
            raise HyplibError(f"Cannot read the open_clip configuration {arch}: {error}") from error
    elif arch.removesuffix("-gelu") in open_clip.list_models():
        config, preprocessing = open_clip.get_model_config(arch.removesuffix("-gelu")), {}
    else:
        raise unknown("architecture", arch, [name for name in open_clip.list_models() if name.startswith("ViT-")])
    if not _supported(config):
        raise HyplibError(f"The architecture {arch} is not supported. Choose a ViT CLIP or SigLIP, such as ViT-B-16.")
    return {key: value for key, value in config.items() if key != "preprocess_cfg"}, preprocessing


def _open_clip_reader(arch: str, config: dict[str, Any], stated: dict[str, Any]) -> ImageReader:
    siglip, size = "timm_model_name" in config["vision_cfg"], config["vision_cfg"].get("image_size", 224)
    supported = {
        "size": (size, [size, size]),
        "mode": ("RGB",),
        "resize_mode": ("shortest", "squash"),
        "interpolation": ("bicubic", "bilinear"),
    }
    for key, values in supported.items():
        if stated.get(key, values[0]) not in values:
            raise HyplibError(f"{arch} sets the preprocessing's {key} to {stated[key]}, which hyplib cannot follow.")
    siglip = siglip and not (arch.endswith(".json") and stated)  # open_clip fills a file's gaps as for CLIP
    return ImageReader(
        size,
        list(stated.get("mean", [0.5] * 3 if siglip else open_clip.OPENAI_DATASET_MEAN)),
        list(stated.get("std", [0.5] * 3 if siglip else open_clip.OPENAI_DATASET_STD)),
        stated.get("resize_mode", "squash" if siglip else "shortest"),
        stated.get("interpolation", "bicubic"),
    )


def _require_file(arch: str, tag: str) -> None:
    if not Path(tag).suffix and not Path(tag).exists():
        raise unknown(f"tag of {arch}", tag, ["random", *pretrained.list_pretrained_tags_by_model(arch)])


def _open_clip_weights(arch: str, tag: str, config: dict[str, Any]) -> State:
    """`tag` is random, or a file."""
    if tag == "random":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return dict(construct_clip(config).state_dict())
    _require_file(arch, tag)
    contents = read_weights(Path(tag).expanduser())
    return from_clip_file(contents, "siglip" if "timm_model_name" in config["vision_cfg"] else "clip")


def _require_stated(arch: str, file: Path) -> None:
    """A file of weights does not say all that defines its model."""
    beside = file.with_name(OPEN_CLIP_CONFIG)
    if file.name.startswith("open_clip_") and beside.is_file() and not arch.endswith(".json"):
        raise HyplibError(f"{beside} defines the model in {file.name}. Load their folder, {file.parent}.")
    if f"{arch}-quickgelu" in open_clip.list_models() and file.is_file():
        raise HyplibError(
            f"{file} does not record its activation. Load {arch}-quickgelu:{file} if it was tuned from OpenAI's or "
            f"MetaCLIP's weights with theirs, or else {arch}-gelu:{file}."
        )


def _from_open_clip(name: str, arch: str, tag: str, commit: str | None) -> tuple[Backbone, State]:
    config, preprocessing = _architecture(arch)
    if published := pretrained.get_pretrained_cfg(arch, tag):
        config["quick_gelu"] = config.get("quick_gelu") or published.get("quick_gelu", False)
        file = _download_open_clip(name, published, commit)
        tag, commit = str(file), file.parent.name if published.get("hf_hub") else None
    else:
        _require_stated(arch, Path(tag).expanduser())
    reader = _open_clip_reader(arch, config, published or preprocessing)
    state = _open_clip_weights(arch, tag, config)
    text, beside = config["text_cfg"], Path(arch).expanduser().parent
    source = text.get("hf_tokenizer_name")
    if source and arch.endswith(".json") and (beside / "tokenizer_config.json").is_file():
        source = str(beside)
    with _downloading(f"The tokenizer {source}"):
        tokenizer = Tokenizer.load("open_clip" if source else "clip", source, **text.get("tokenizer_kwargs") or {})
    return Backbone(name, config, tokenizer, reader, bool(published), commit), state


def check_name(name: str) -> None:
    """Refuse a name that cannot load, as far as that shows without a download."""
    if parts := split_name(name):
        arch, tag = parts
        _architecture(arch)
        if not pretrained.get_pretrained_cfg(arch, tag) and tag != "random":
            _require_file(arch, tag)
            _require_stated(arch, Path(tag).expanduser())


def split_name(name: str) -> tuple[str, str] | None:
    """(ARCH, TAG) of an open_clip name or folder. The search starts past a Windows drive letter."""
    folder = Path(name)
    for file in ("open_clip_model.safetensors", "open_clip_pytorch_model.bin"):
        if (folder / OPEN_CLIP_CONFIG).is_file() and (folder / file).is_file():
            return str(folder / OPEN_CLIP_CONFIG), str(folder / file)
    colon = name.find(":", 2)
    return None if colon < 0 or Path(name).is_dir() else (name[:colon], name[colon + 1 :])


def read_backbone(name: str, commit: str | None = None, shared: bool = False) -> tuple[Backbone, State]:
    """A transformers CLIP or SigLIP by hub id or folder, or open_clip's ARCH:TAG, ARCH:FILE or ARCH:random.

    A `shared` download gives the same tensors as last time, unless someone has written to them.
    """
    held = _SHARED.get(name) if shared else None
    if held and commit in (None, held.commit) and state_hashes(held.shared, remembered=True) == held.hashes:
        return held, held.shared
    parts = split_name(name)
    backbone, state = _from_transformers(name, commit) if parts is None else _from_open_clip(name, *parts, commit)
    if backbone.downloadable:
        backbone.hashes = state_hashes(state)
        if shared:
            backbone.shared, _SHARED[name] = state, backbone
    return backbone, state
