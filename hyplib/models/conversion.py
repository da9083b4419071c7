"""Other publishers' weight files as open_clip state dicts, and back again for transformers."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from open_clip.model import convert_to_custom_text_state_dict
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hyplib.errors import HyplibError
from hyplib.models.towers import KEPT_POSITIONS, ImageTower, TextTower, Tower
from hyplib.models.weight_hashes import State

_BLOCK = {
    "layer_norm1": "ln_1",
    "layer_norm2": "ln_2",
    "self_attn.out_proj": "attn.out_proj",
    "self_attn.qkv.": "attn.in_proj_",
    "mlp.fc1": "mlp.c_fc",
    "mlp.fc2": "mlp.c_proj",
}
_TIMM_BLOCK = {
    "layer_norm1": "norm1",
    "layer_norm2": "norm2",
    "self_attn.out_proj": "attn.proj",
    "self_attn.qkv.": "attn.qkv.",
    "mlp": "mlp",
}
_TEXT = {
    "text_model.embeddings.token_embedding": "text.token_embedding",
    "text_model.embeddings.position_embedding.weight": "text.positional_embedding",
    "text_model.final_layer_norm": "text.ln_final",
    **{
        f"text_model.encoder.layers.#.{theirs}": f"text.transformer.resblocks.#.{ours}"
        for theirs, ours in _BLOCK.items()
    },
    "logit_": "logit_",
}
# The start of a transformers name -> the start of open_clip's. # is a layer number.
NAMES = {
    "clip": {
        **_TEXT,
        "text_projection.weight": "text.text_projection",
        "visual_projection.weight": "visual.proj",
        "vision_model.embeddings.class_embedding": "visual.class_embedding",
        "vision_model.embeddings.patch_embedding": "visual.conv1",
        "vision_model.embeddings.position_embedding.weight": "visual.positional_embedding",
        "vision_model.pre_layrnorm": "visual.ln_pre",
        "vision_model.post_layernorm": "visual.ln_post",
        **{f"vision_model.encoder.layers.#.{a}": f"visual.transformer.resblocks.#.{b}" for a, b in _BLOCK.items()},
    },
    "siglip": {
        **_TEXT,
        "text_model.head": "text.text_projection",
        "vision_model.embeddings.patch_embedding": "visual.trunk.patch_embed.proj",
        "vision_model.embeddings.position_embedding.weight": "visual.trunk.pos_embed",
        "vision_model.post_layernorm": "visual.trunk.norm",
        "vision_model.head.probe": "visual.trunk.attn_pool.latent",
        "vision_model.head.attention.in_proj_": "visual.trunk.attn_pool.qkv.",
        "vision_model.head.attention.out_proj": "visual.trunk.attn_pool.proj",
        "vision_model.head.layernorm": "visual.trunk.attn_pool.norm",
        "vision_model.head.mlp": "visual.trunk.attn_pool.mlp",
        **{f"vision_model.encoder.layers.#.{a}": f"visual.trunk.blocks.#.{b}" for a, b in _TIMM_BLOCK.items()},
    },
}
TRANSPOSED = ("text.text_projection", "visual.proj")
POOL = "visual.trunk.attn_pool."
# What training scripts save beside the weights: their arguments, and scores or random states.
_NOTES = (
    *("argparse.Namespace", "types.SimpleNamespace", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{kind}Path" for module in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
)


class _Note:
    """Is built in place of each of those. Nothing reads them, so not even their own constructors need run."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def read_weights(path: Path) -> Any:
    """A file's contents, without running any code that it names."""
    if not path.is_file():
        raise HyplibError(f"There is no weights file {path}. Download it, or correct the path.")
    try:
        if path.suffix.lower() == ".safetensors":
            with safe_open(path, "pt", backend="pread") as file:  # a mapped file would be in memory beside its copy
                return {key: file.get_tensor(key).clone() for key in list(file.keys())}
        with torch.serialization.safe_globals([(_Note, name) for name in _NOTES]):
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, KeyError, IndexError, OSError) as error:
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        raise HyplibError(
            f"{path} is damaged, or holds more than tensors{f' (it names {named[1]})' if named else ''}, and code is "
            "never unpickled. Download it again, or save its state dict alone, as safetensors."
        ) from error
    for key in [key for key in contents if isinstance(contents[key], _Note)] if isinstance(contents, dict) else ():
        del contents[key]
    return contents


def _renamed(state: State, names: dict[str, str]) -> State:
    def rename(key: str) -> str:
        layer = re.search(r"\.(\d+)\.", key)
        general = key.replace(layer[0], ".#.", 1) if layer else key
        old = next((old for old in names if general.startswith(old)), None)
        return key if old is None else (names[old] + general[len(old) :]).replace("#", layer[1] if layer else "#")

    return {rename(key): value for key, value in state.items()}


def _unwrapped(state: dict[Any, Any]) -> dict[str, Any]:
    """Without what DistributedDataParallel and torch.compile add to the names."""
    return {str(key).replace("_orig_mod.", "").removeprefix("module."): value for key, value in state.items()}


def from_transformers(state: State, kind: str) -> State:
    state = {key: value for key, value in _unwrapped(state).items() if not key.endswith("position_ids")}
    for key in [key for key in state if ".q_proj." in key]:
        parts = [key.replace("q_proj", f"{part}_proj") for part in "qkv"]
        if missing := [part for part in parts if part not in state]:
            raise HyplibError(f"The weights lack {missing[0]}. Download them again.")
        state[key.replace("q_proj", "qkv")] = torch.cat([state.pop(part) for part in parts])
    state = _renamed(state, NAMES[kind])
    for key, value in list(state.items()):
        if key in TRANSPOSED:
            state[key] = value.T.contiguous()
        elif key.startswith("logit_"):
            state[key] = value.reshape(())
        elif key == "visual.trunk.pos_embed":
            state[key] = value[None]
        elif key.startswith(POOL + "qkv."):
            third = len(state.pop(key)) // 3
            state[key.replace("qkv", "q")], state[key.replace("qkv", "kv")] = value[:third], value[third:]
    return state


def to_transformers(state: State, kind: str) -> State:
    state = {key: value.T if key in TRANSPOSED else value for key, value in state.items()}
    if kind == "siglip":
        state |= {key: value.reshape(1) for key, value in state.items() if key.startswith("logit_")}
        state["visual.trunk.pos_embed"] = state["visual.trunk.pos_embed"][0]
        for part in ("weight", "bias"):
            state[f"{POOL}qkv.{part}"] = torch.cat([state.pop(f"{POOL}q.{part}"), state.pop(f"{POOL}kv.{part}")])
    state = _renamed(state, {ours: theirs for theirs, ours in NAMES[kind].items()})
    for key in [key for key in state if ".qkv." in key]:
        state |= {key.replace("qkv", f"{part}_proj"): x for part, x in zip("qkv", state.pop(key).chunk(3), strict=True)}
    return {key: value.contiguous() for key, value in state.items()}


def config_from_transformers(config: Any) -> dict[str, Any]:
    """open_clip's description of a transformers CLIP or SigLIP."""
    text, vision, siglip = config.text_config, config.vision_config, config.model_type == "siglip"
    activation = text.hidden_act
    if activation != vision.hidden_act or activation not in (
        "gelu",
        "gelu_pytorch_tanh",
        *["quick_gelu"] * (not siglip),
    ):
        raise HyplibError(f"The activations {activation} and {vision.hidden_act} are not supported together.")

    if siglip and vision.layer_norm_eps != 1e-6:
        raise HyplibError(f"A SigLIP image tower must have layer_norm_eps 1e-6, not {vision.layer_norm_eps}.")

    def shared(tower: Any) -> dict[str, Any]:
        ratio = tower.intermediate_size / tower.hidden_size
        if int(tower.hidden_size * ratio) != tower.intermediate_size:  # open_clip and timm round the product down
            ratio += 1e-9
        options = {"act_kwargs": {"approximate": "tanh"}} if activation == "gelu_pytorch_tanh" else {}
        sizes = {"width": tower.hidden_size, "layers": tower.num_hidden_layers, "mlp_ratio": ratio}
        return sizes | options | {"norm_kwargs": {"eps": tower.layer_norm_eps}}

    text_cfg = shared(text) | {
        "heads": text.num_attention_heads,
        "vocab_size": text.vocab_size,
        "context_length": text.max_position_embeddings,
    }
    if not siglip:
        # Old CLIP configurations name a wrong end token, 2, and transformers then pools at the largest id.
        text_cfg |= {} if text.eos_token_id == 2 else {"pool_type": "eos", "eos_id": text.eos_token_id}
        head_width = vision.hidden_size // vision.num_attention_heads
        vision_cfg = shared(vision) | {"head_width": head_width, "patch_size": vision.patch_size}
        top = {"embed_dim": config.projection_dim, "quick_gelu": activation == "quick_gelu"}
    else:
        text_cfg |= {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"}
        trunk = {
            "img_size": vision.image_size,
            "patch_size": vision.patch_size,
            "embed_dim": vision.hidden_size,
            "depth": vision.num_hidden_layers,
            "num_heads": vision.num_attention_heads,
            "mlp_ratio": shared(vision)["mlp_ratio"],
            "act_layer": "gelu" if activation == "gelu" else "gelu_tanh",
        }
        vision_cfg = {"timm_model_name": "vit_base_patch16_siglip_224", "timm_pool": "map", "timm_proj": "none"}
        vision_cfg |= {"timm_model_kwargs": trunk}
        top = {"embed_dim": vision.hidden_size, "init_logit_bias": -10}
    return top | {"text_cfg": text_cfg, "vision_cfg": vision_cfg | {"image_size": vision.image_size}}


def config_to_transformers(text: TextTower, image: ImageTower, width: int) -> Any:
    """transformers' description of two towers. It is read off the modules, as timm's names hide their sizes."""
    from transformers import CLIPConfig, SiglipConfig

    def shared(tower: Tower) -> dict[str, Any]:
        block = tower.blocks[0]
        widen, activation = list(block.mlp.children())[:2]
        kind = type(activation).__name__
        tanh = kind == "GELUTanh" or getattr(activation, "approximate", None) == "tanh"
        if kind not in ("GELU", "GELUTanh", "QuickGELU"):
            raise HyplibError(f"The activation {kind} does not export to transformers. Use the format open_clip.")
        return {
            "hidden_size": widen.in_features,
            "intermediate_size": widen.out_features,
            "num_hidden_layers": len(tower.blocks),
            "num_attention_heads": block.attn.heads,
            "hidden_act": "quick_gelu" if kind == "QuickGELU" else "gelu_pytorch_tanh" if tanh else "gelu",
            "layer_norm_eps": (block.ln_1 if hasattr(block, "ln_1") else block.norm1).eps,
        }

    siglip = hasattr(image.inner, "trunk")
    attention_pooled = siglip and image.inner.trunk.global_pool == "map"
    if not (image.pooled_position == 0 if text.causal else attention_pooled):
        raise HyplibError("transformers' CLIP and SigLIP cannot pool as this model does. Use the format open_clip.")
    tokenizer, patches = text.read.tokenizer, image.inner.trunk.patch_embed.proj if siglip else image.inner.conv1
    vision_config = shared(image) | {"image_size": image.read.size, "patch_size": patches.kernel_size[0]}
    text_config = shared(text) | {
        "vocab_size": text.inner.token_embedding.num_embeddings,
        "max_position_embeddings": text.read.context,
        **{name: getattr(tokenizer.inner, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")},
    }
    if siglip:
        return SiglipConfig(text_config=text_config | {"projection_size": width}, vision_config=vision_config)
    if text.read.end_id is None and text_config["eos_token_id"] != tokenizer.inner.vocab_size - 1:
        text_config["eos_token_id"] = 2  # how transformers is told to pool at the largest id
    size = {"projection_dim": width}
    return CLIPConfig(text_config=text_config | size, vision_config=vision_config | size, **size)


def from_clip_file(contents: Any, kind: str = "clip") -> State:
    """CLIP weights as people publish them: bare or wrapped, perhaps prefixed, perhaps with Long-CLIP's two tables."""
    for wrapper in ("state_dict", "model"):
        if isinstance(contents, dict) and isinstance(contents.get(wrapper), dict):
            contents = contents[wrapper]
    if not isinstance(contents, dict):
        raise HyplibError(f"Expected a state dict of CLIP weights, but the file holds a {type(contents).__name__}.")
    state = _unwrapped(contents)
    if any(key.startswith("text_model.") for key in state):
        return from_transformers(state, kind)
    # OpenAI's files note three sizes, and SmartCLIP's hold a mask network that retrieval does not use.
    unused = ("input_resolution", "context_length", "vocab_size", "mask_net.")
    state = {key: value for key, value in state.items() if not key.startswith(unused)}
    if strays := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise HyplibError(f"Expected CLIP weights, bare or under state_dict or model, but {strays[0]} is no tensor.")
    if "positional_embedding_res" in state and "positional_embedding" in state:
        # Despite its name the second table is no residual: it holds the positions from 20 on.
        tables = state["positional_embedding"][:KEPT_POSITIONS], state.pop("positional_embedding_res")[KEPT_POSITIONS:]
        state["positional_embedding"] = torch.cat(tables)
    return convert_to_custom_text_state_dict(state)
