"""Finds a pretrained model by name, downloads it if necessary, and reads it as a `Backbone` and a state dict.

Whichever library published the model, the result has open_clip's configuration and weight names. A setting that
hyplib cannot reproduce is an error.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import open_clip
from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from open_clip import pretrained
from tqdm import tqdm

from hyplib.data.downloads.transfer import http_status, is_server_busy, retrying
from hyplib.errors import HyplibError, unknown
from hyplib.models.architecture import Backbone, construct_clip
from hyplib.models.checkpoint import EXPORTED_LIFT_WEIGHTS, TRAINED_ON
from hyplib.models.conversion import config_from_transformers, from_clip_file, from_transformers
from hyplib.models.devices import forked_random
from hyplib.models.inputs import ImageReader, Tokenizer
from hyplib.models.meru_files import meru_state, read_meru
from hyplib.models.names import (
    CONFIG_FILES,
    OPEN_CLIP_CONFIG,
    OPEN_CLIP_WEIGHTS,
    hub_id,
    is_open_clip,
    local_folder,
    open_clip_weights,
    random_seed,
    split_open_clip_name,
    transformers_folder,
    weights_file,
)
from hyplib.models.weight_files import read_weights
from hyplib.models.weight_hashes import State, state_hashes

VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "spiece.model", "tokenizer.model")
# Backbones whose weights several models share, by name. An entry lasts as long as one of its models does.
_SHARED: WeakValueDictionary[str, "Backbone"] = WeakValueDictionary()


def _is_supported(config: dict[str, Any]) -> bool:
    """Whether hyplib can run the towers of an open_clip configuration. It is checked before weights are downloaded."""
    vision = config.get("vision_cfg")
    text = config.get("text_cfg")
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
def _download_errors(name: str) -> Iterator[None]:
    """Turn any failure to download `name` into one message that gives the root cause."""
    try:
        yield
    except HyplibError:
        raise
    except Exception as error:  # the hub's client raises a dozen exception types
        # The client wraps an HTTP status such as 403 in an error about the connection.
        root: BaseException = error
        while earlier := root.__cause__ or root.__context__:
            root = earlier
        cause = str(root).partition("\n")[0]
        raise HyplibError(
            f"{name} is not on this machine and could not be downloaded ({cause}). Check "
            "the name. A gated model needs `hf auth login`, and a machine without a network needs `hyplib fetch`."
        ) from error


def _cached_commit(repository: str, file: str) -> str | None:
    """The commit at which the local hub cache has `file`. Given a commit, cached files load without the network."""
    cached = try_to_load_from_cache(repository, file)
    return Path(cached).parent.name if isinstance(cached, str) else None


class _HiddenProgressBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, disable=True)


def _find_commit(repository: str) -> str:
    """The commit of the model's configuration file. A mirror may report a newer commit than it has."""
    for file in CONFIG_FILES:
        if commit := _cached_commit(repository, file):
            return commit
    refusals = []
    for file in CONFIG_FILES:
        try:
            return Path(hf_hub_download(repository, file)).parent.name
        except Exception as error:
            if http_status(error) != 404:
                raise
            refusals.append(error)
    raise refusals[0]


def _weight_patterns(name: str, folder: Path) -> list[str]:
    """Patterns for the weights of the model that is configured in `folder`, in order of preference."""
    if is_open_clip(name, folder):
        _read_architecture(str(folder / OPEN_CLIP_CONFIG))  # refuses an unsupported one before its weights come
        return list(OPEN_CLIP_WEIGHTS)
    subfolder = transformers_folder(name, folder).relative_to(folder)
    return [(subfolder / pattern).as_posix() for pattern in ("model*.safetensors", "pytorch_model*.bin")]


@retrying(is_server_busy)
def _download_repository(name: str, commit: str | None) -> Path:
    """Download a model's small files and one copy of its weights, and return its folder in the hub cache."""
    repository = hub_id(name)
    download = partial(snapshot_download, repository, revision=commit or _find_commit(repository))
    small_files = ["*.json", "*.txt", "*.model", TRAINED_ON, EXPORTED_LIFT_WEIGHTS]
    folder = Path(download(allow_patterns=small_files, tqdm_class=_HiddenProgressBar))
    patterns = _weight_patterns(name, folder)
    # The client draws a progress bar even when it has nothing to download.
    is_cached = any(any(folder.glob(pattern)) for pattern in patterns)
    for pattern in patterns:
        # The small files are named again, since the client skips them in silence if the hub did not list its files.
        download(allow_patterns=[*small_files, pattern], tqdm_class=_HiddenProgressBar if is_cached else None)
        if any(folder.glob(pattern)):
            return folder
    download(allow_patterns=patterns, dry_run=True, tqdm_class=_HiddenProgressBar)  # raises if that was the cause
    return folder


@retrying(is_server_busy)
def _download_open_clip(pretrained_config: dict[str, Any], commit: str | None) -> Path:
    """Download the weights of one of open_clip's tags, and return their file."""
    repository, _, file = pretrained_config.get("hf_hub", "").rpartition("/")
    if not repository:
        return Path(pretrained.download_pretrained(pretrained_config))
    commit = commit or _cached_commit(repository, "open_clip_model.safetensors")
    return Path(pretrained.download_pretrained_from_hf(repository, file, commit))


def find_folder(name: str, commit: str | None = None) -> Path:
    """The folder of a model that is not named as ARCH:TAG. One that is on the hub is downloaded if necessary."""
    with _download_errors(name):
        return local_folder(name) or _download_repository(name, commit)


def _transformers_weight_files(folder: Path) -> list[Path]:
    """The weight files that transformers would read from `folder`, which may contain others too."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.is_file():
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return [folder / shard for shard in sorted(shards)]
    return [folder / "model.safetensors"]  # reading it will report that it is missing


def _read_transformers(name: str, folder: Path) -> tuple[Backbone, State]:
    """Read a transformers CLIP or SigLIP."""
    from transformers import AutoConfig

    # transformers warns of the default token ids in every SigLIP configuration, which SigLIP does not use.
    logging.getLogger("transformers.configuration_utils").setLevel(logging.ERROR)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if config.model_type not in ("clip", "siglip"):
            raise ValueError(f"it is a {config.model_type}")
        if (folder / "adapter_config.json").is_file():
            raise ValueError("its adapter_config.json names an adapter, which must be merged into the weights first")
        # Without a vocabulary file, transformers would build an empty tokenizer.
        if not any((folder / file).is_file() for file in VOCABULARY_FILES):
            raise ValueError(f"it has none of {', '.join(VOCABULARY_FILES)}")
        tokenizer = Tokenizer.load("transformers", str(folder))
        reader = transformers_image_reader(folder, config)
    except (OSError, ValueError) as error:
        raise HyplibError(f"{name} is not a transformers CLIP or SigLIP with its tokenizer: {error}") from error
    state: State = {}
    for file in _transformers_weight_files(folder):
        state.update(read_weights(file).items())
    state = from_transformers(state, config.model_type)
    return Backbone(name, config_from_transformers(config), tokenizer, reader, downloadable=False), state


def _default_mean_and_std(siglip: bool) -> tuple[Any, Any]:
    if siglip:
        return [0.5] * 3, [0.5] * 3
    return open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD


def transformers_image_reader(folder: Path | None, config: Any) -> ImageReader:
    """The image preprocessing that a transformers folder specifies. An unsupported setting raises ValueError."""
    siglip = config.model_type == "siglip"
    settings: dict[str, Any] = {}
    for name in ("preprocessor_config.json", "processor_config.json"):
        if folder and (folder / name).is_file():
            contents = json.loads((folder / name).read_text(encoding="utf-8"))
            settings |= contents.get("image_processor", contents)

    size = config.vision_config.image_size
    square = {"height": size, "width": size}
    resize_to = settings.get("size", size)
    if isinstance(resize_to, dict):
        resize_to = {key: value for key, value in resize_to.items() if value}
    squashes = resize_to == square or (siglip and resize_to == size)
    crops = settings.get("do_center_crop", not siglip)
    supported = {
        "size": squashes or resize_to in (size, {"shortest_edge": size}),
        "do_center_crop": squashes or crops,
        "crop_size": not crops or settings.get("crop_size") in (None, size, square),
        "do_resize": settings.get("do_resize", True),
        "resample": settings.get("resample", 3) in (2, 3),  # Pillow's bilinear and bicubic
    }
    for key, is_supported in supported.items():
        if not is_supported:
            raise ValueError(
                f"its preprocessor_config.json sets {key} to {settings.get(key)}, which hyplib cannot follow"
            )

    default_mean, default_std = _default_mean_and_std(siglip)
    mean = settings.get("image_mean", default_mean)
    std = settings.get("image_std", default_std)
    if not settings.get("do_normalize", True):
        mean = [0.0] * 3
        std = [1.0] * 3
    # `ImageReader` always divides by 255, so any other rescaling is folded into the mean and the deviation.
    scale = round(255 * settings.get("rescale_factor", 1 / 255), 6) if settings.get("do_rescale", True) else 255
    return ImageReader(
        size,
        mean=[value / scale for value in mean],
        std=[value / scale for value in std],
        resize_mode="squash" if squashes else "shortest",
        interpolation="bilinear" if settings.get("resample") == 2 else "bicubic",
        resize_tensor=True,
    )


def _read_architecture(arch: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model configuration of an open_clip name or JSON file, and the file's preprocessing settings, if any."""
    preprocessing: dict[str, Any] = {}
    if arch.endswith(".json"):
        try:
            contents = json.loads(Path(arch).expanduser().read_text(encoding="utf-8-sig"))
            config = contents.get("model_cfg", contents)
            preprocessing = contents.get("preprocess_cfg") or {}
        except (OSError, ValueError, AttributeError) as error:
            raise HyplibError(f"Cannot read the open_clip configuration {arch}: {error}") from error
    elif arch.removesuffix("-gelu") in open_clip.list_models():
        config = open_clip.get_model_config(arch.removesuffix("-gelu"))
    else:
        raise unknown("architecture", arch, [name for name in open_clip.list_models() if name.startswith("ViT-")])
    if not _is_supported(config):
        raise HyplibError(f"The architecture {arch} is not supported. Choose a ViT CLIP or SigLIP, such as ViT-B-16.")
    return {key: value for key, value in config.items() if key != "preprocess_cfg"}, preprocessing


def open_clip_image_reader(arch: str, config: dict[str, Any], settings: dict[str, Any]) -> ImageReader:
    """The image preprocessing that open_clip's `settings` specify."""
    size = config["vision_cfg"].get("image_size", 224)
    supported = {
        "size": (size, [size, size], (size, size)),
        "mode": ("RGB",),
        "resize_mode": ("shortest", "squash"),
        "interpolation": ("bicubic", "bilinear"),
    }
    for key, values in supported.items():
        if key in settings and settings[key] not in values:
            raise HyplibError(f"{arch} sets the preprocessing's {key} to {settings[key]}, which hyplib cannot follow.")
    # Where a file has only some of the settings, open_clip takes CLIP's defaults for the rest, even for a SigLIP.
    file_has_settings = arch.endswith(".json") and bool(settings)
    siglip_defaults = "timm_model_name" in config["vision_cfg"] and not file_has_settings
    default_mean, default_std = _default_mean_and_std(siglip_defaults)
    return ImageReader(
        size,
        mean=list(settings.get("mean", default_mean)),
        std=list(settings.get("std", default_std)),
        resize_mode=settings.get("resize_mode", "squash" if siglip_defaults else "shortest"),
        interpolation=settings.get("interpolation", "bicubic"),
    )


def _reject_unknown_tag(arch: str, tag: str) -> None:
    """Raise an error if `tag`, which open_clip does not know, does not look like a file either."""
    if not Path(tag).suffix and not Path(tag).expanduser().exists():
        raise unknown(f"tag of {arch}", tag, ["random", *pretrained.list_pretrained_tags_by_model(arch)])


def _random_weights(config: dict[str, Any], seed: int) -> State:
    with forked_random(seed):
        return dict(construct_clip(config).state_dict())


def _reject_ambiguous_file(arch: str, file: Path) -> None:
    """Raise an error if `arch` might be the wrong model for `file`, since weights do not record all of its settings."""
    config_file = file.with_name(OPEN_CLIP_CONFIG)
    if file.name.startswith("open_clip_") and config_file.is_file() and not arch.endswith(".json"):
        raise HyplibError(f"{config_file} defines the model in {file.name}. Load their folder, {file.parent}.")
    if f"{arch}-quickgelu" in open_clip.list_models() and file.is_file():
        raise HyplibError(
            f"{file} does not record its activation. Load {arch}-quickgelu:{file} if it was tuned from OpenAI's or "
            f"MetaCLIP's weights with theirs, or else {arch}-gelu:{file}."
        )


def _open_clip_tokenizer(arch: str, text_config: dict[str, Any]) -> Tokenizer:
    """The tokenizer that `text_config` names, or else CLIP's. One saved next to a JSON `arch` replaces a named one."""
    folder = Path(arch).expanduser().parent
    source: Any = text_config.get("hf_tokenizer_name")
    if source and arch.endswith(".json") and (folder / "tokenizer_config.json").is_file():
        source = str(folder)
    options = text_config.get("tokenizer_kwargs") or {}
    with _download_errors(f"The tokenizer {source}"):
        return Tokenizer.load("open_clip" if source else "clip", source, **options)


def _read_open_clip(name: str, arch: str, tag: str, commit: str | None) -> tuple[Backbone, State]:
    """Read ARCH:TAG, ARCH:FILE or ARCH:random."""
    config, preprocessing = _read_architecture(arch)
    if pretrained_config := pretrained.get_pretrained_cfg(arch, tag):
        config["quick_gelu"] = config.get("quick_gelu") or pretrained_config.get("quick_gelu", False)
        with _download_errors(name):
            file = _download_open_clip(pretrained_config, commit)
        tag = str(file)
        commit = file.parent.name if pretrained_config.get("hf_hub") else None
    else:
        _reject_ambiguous_file(arch, Path(tag).expanduser())
    reader = open_clip_image_reader(arch, config, pretrained_config or preprocessing)
    if (seed := random_seed(tag)) is not None:
        state = _random_weights(config, seed)
    else:
        _reject_unknown_tag(arch, tag)
        contents = read_weights(Path(tag).expanduser())
        if meru_weights := meru_state(contents):
            return read_meru(name, meru_weights, config if arch.endswith(".json") else None)
        state = from_clip_file(contents, "siglip" if "timm_model_name" in config["vision_cfg"] else "clip")
    tokenizer = _open_clip_tokenizer(arch, config["text_cfg"])
    return Backbone(name, config, tokenizer, reader, downloadable=bool(pretrained_config), commit=commit), state


def _read_folder(name: str, commit: str | None) -> tuple[Backbone, State]:
    """Read another library's folder, on this machine or on the hub."""
    folder = find_folder(name, commit)
    if is_open_clip(name, folder):
        backbone, state = _read_open_clip(name, str(folder / OPEN_CLIP_CONFIG), str(open_clip_weights(folder)), None)
    else:
        backbone, state = _read_transformers(name, transformers_folder(name, folder))
    if not local_folder(name):
        backbone.downloadable = True
        backbone.commit = folder.name
    return backbone, state


def _read_file(name: str, file: Path) -> tuple[Backbone, State]:
    """Read a file that is named without an architecture, which only MERU's kind can be."""
    if state := meru_state(read_weights(file)):
        return read_meru(name, state)
    raise HyplibError(f"{name} does not record its architecture. Name both, as in ViT-B-16-gelu:{name}.")


def check_name(name: str) -> None:
    """Raise an error for a model name that cannot load, as far as can be told without downloading anything."""
    if arch_and_tag := split_open_clip_name(name):
        arch, tag = arch_and_tag
        _read_architecture(arch)
        if not pretrained.get_pretrained_cfg(arch, tag) and random_seed(tag) is None:
            _reject_unknown_tag(arch, tag)
            _reject_ambiguous_file(arch, Path(tag).expanduser())
    elif folder := local_folder(name):
        _weight_patterns(name, folder)  # reads its configuration
    elif not weights_file(name):
        hub_id(name)


def read_backbone(name: str, commit: str | None = None, shared: bool = False) -> tuple[Backbone, State]:
    """Read another library's model by hub id, folder or file, or open_clip's ARCH:TAG, ARCH:FILE or ARCH:random.

    With `shared`, a downloadable backbone returns the same tensors as last time, unless they were edited in place.
    """
    previous = _SHARED.get(name) if shared else None
    if previous and commit in (None, previous.commit):
        unedited = state_hashes(previous.shared_state, use_cache=True) == previous.hashes
        if unedited:
            return previous, previous.shared_state
    if arch_and_tag := split_open_clip_name(name):
        backbone, state = _read_open_clip(name, *arch_and_tag, commit)
    elif file := weights_file(name):
        backbone, state = _read_file(name, file)
    else:
        backbone, state = _read_folder(name, commit)
    if backbone.downloadable:
        backbone.hashes = state_hashes(state)
        if shared:
            backbone.shared_state = state
            _SHARED[name] = backbone
    return backbone, state
