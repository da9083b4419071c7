"""Converts other publishers' weights and configurations to open_clip's, and back again for export to transformers."""

import re
from typing import Any

import torch
from open_clip.model import convert_to_custom_text_state_dict
from torch import Tensor

from hyplib.errors import HyplibError, quoted_names
from hyplib.models.towers import KEPT_POSITIONS, ImageTower, TextTower, Tower
from hyplib.models.weight_hashes import State


def block_names(old_prefix: str, new_prefix: str, names: dict[str, str]) -> dict[str, str]:
    """Extend a mapping of the names within a block to full names, in which # stands for the block's number."""
    return {f"{old_prefix}.#.{old}": f"{new_prefix}.#.{new}" for old, new in names.items()}


# Each table maps the start of a transformers name to the start of open_clip's (or timm's, within a SigLIP).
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
    **block_names("text_model.encoder.layers", "text.transformer.resblocks", _BLOCK),
    "logit_": "logit_",
}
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
        **block_names("vision_model.encoder.layers", "visual.transformer.resblocks", _BLOCK),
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
        **block_names("vision_model.encoder.layers", "visual.trunk.blocks", _TIMM_BLOCK),
    },
}
TRANSPOSED = ("text.text_projection", "visual.proj")
ATTENTION_POOL = "visual.trunk.attn_pool."
# As CLIP, open_clip's CustomTextCLIP and transformers name it, after any prefix.
_TOKEN_EMBEDDING_KEY = re.compile(r"((?:\w+\.)*?)(?:text\.|text_model\.embeddings\.)?token_embedding\.weight")


def _rename_key(key: str, names: dict[str, str]) -> str:
    """Replace the start of `key` by the first entry of `names` that matches. Any other key stays as it is."""
    block_number = re.search(r"\.(\d+)\.", key)
    template = key.replace(block_number[0], ".#.", 1) if block_number else key
    for old, new in names.items():
        if template.startswith(old):
            renamed = new + template.removeprefix(old)
            return renamed.replace("#", block_number[1]) if block_number else renamed
    return key


def rename_keys(state: State, names: dict[str, str]) -> State:
    return {_rename_key(key, names): value for key, value in state.items()}


def _strip_wrapper_prefixes(state: dict[Any, Any]) -> dict[str, Any]:
    """Remove the prefixes that DistributedDataParallel, torch.compile and a module around the CLIP add to the keys.

    A LightningModule names that attribute as it likes, so the prefix is read from the key of the token embeddings.
    """
    state = {str(key).replace("_orig_mod.", "").removeprefix("module."): value for key, value in state.items()}
    prefixes = [match[1] for match in map(_TOKEN_EMBEDDING_KEY.fullmatch, state) if match]
    if len(prefixes) > 1:
        raise HyplibError(f"The weights hold several models, under {quoted_names(prefixes)}. Save one of them alone.")
    prefix = prefixes[0] if prefixes else ""
    if others := [key for key in state if not key.startswith(prefix)]:
        raise HyplibError(
            f"The weights hold {quoted_names(others, 5)} beside the model under {prefix!r}, which hyplib cannot "
            "apply. If the embeddings do not depend on them, save that model's state dict alone."
        )
    return {key.removeprefix(prefix): value for key, value in state.items()}


def from_transformers(state: State, kind: str) -> State:
    """Convert a transformers state dict to open_clip's names and shapes. `kind` is "clip" or "siglip"."""
    state = {key: value for key, value in _strip_wrapper_prefixes(state).items() if not key.endswith("position_ids")}
    q_keys = [key for key in state if ".q_proj." in key]
    for q_key in q_keys:
        qkv_keys = [q_key.replace("q_proj", f"{part}_proj") for part in "qkv"]
        if missing := [key for key in qkv_keys if key not in state]:
            raise HyplibError(f"The weights lack {missing[0]}. Download them again.")
        state[q_key.replace("q_proj", "qkv")] = torch.cat([state.pop(key) for key in qkv_keys])
    state = rename_keys(state, NAMES[kind])
    for key, value in list(state.items()):
        if key in TRANSPOSED:
            state[key] = value.T.contiguous()
        elif key.startswith("logit_"):
            state[key] = value.reshape(())
        elif key == "visual.trunk.pos_embed":
            state[key] = value[None]
        elif key.startswith(ATTENTION_POOL + "qkv."):  # timm's pooling has one layer for q, and one for k and v
            del state[key]
            third = len(value) // 3
            state[key.replace("qkv", "q")] = value[:third]
            state[key.replace("qkv", "kv")] = value[third:]
    return state


def to_transformers(state: State, kind: str) -> State:
    """The inverse of `from_transformers`."""
    state = {key: value.T if key in TRANSPOSED else value for key, value in state.items()}
    if kind == "siglip":
        state |= {key: value.reshape(1) for key, value in state.items() if key.startswith("logit_")}
        state["visual.trunk.pos_embed"] = state["visual.trunk.pos_embed"][0]
        for part in ("weight", "bias"):
            q = state.pop(f"{ATTENTION_POOL}q.{part}")
            kv = state.pop(f"{ATTENTION_POOL}kv.{part}")
            state[f"{ATTENTION_POOL}qkv.{part}"] = torch.cat([q, kv])
    state = rename_keys(state, {new: old for old, new in NAMES[kind].items()})
    fused_keys = [key for key in state if ".qkv." in key]
    for key in fused_keys:
        for part, value in zip("qkv", state.pop(key).chunk(3), strict=True):
            state[key.replace("qkv", f"{part}_proj")] = value
    return {key: value.contiguous() for key, value in state.items()}


def _mlp_ratio(tower_config: Any) -> float:
    ratio = tower_config.intermediate_size / tower_config.hidden_size
    # open_clip and timm round the product down, so a ratio that is a hair too small would lose a unit.
    if int(tower_config.hidden_size * ratio) != tower_config.intermediate_size:
        ratio += 1e-9
    return ratio


def _tower_config_from_transformers(tower_config: Any) -> dict[str, Any]:
    """The settings that open_clip's text and vision configurations have in common."""
    settings = {
        "width": tower_config.hidden_size,
        "layers": tower_config.num_hidden_layers,
        "mlp_ratio": _mlp_ratio(tower_config),
    }
    if tower_config.hidden_act == "gelu_pytorch_tanh":
        settings["act_kwargs"] = {"approximate": "tanh"}
    settings["norm_kwargs"] = {"eps": tower_config.layer_norm_eps}
    return settings


def config_from_transformers(config: Any) -> dict[str, Any]:
    """Convert the configuration of a transformers CLIP or SigLIP to open_clip's."""
    text = config.text_config
    vision = config.vision_config
    siglip = config.model_type == "siglip"
    activation = text.hidden_act
    supported_activations = ["gelu", "gelu_pytorch_tanh"]
    if not siglip:
        supported_activations.append("quick_gelu")
    if activation != vision.hidden_act or activation not in supported_activations:
        raise HyplibError(f"The activations {activation} and {vision.hidden_act} are not supported together.")
    if siglip and vision.layer_norm_eps != 1e-6:
        raise HyplibError(f"A SigLIP image tower must have layer_norm_eps 1e-6, not {vision.layer_norm_eps}.")

    text_cfg = _tower_config_from_transformers(text) | {
        "heads": text.num_attention_heads,
        "vocab_size": text.vocab_size,
        "context_length": text.max_position_embeddings,
    }
    vision_cfg: dict[str, Any]
    if siglip:
        text_cfg |= {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"}
        vision_cfg = {
            "timm_model_name": "vit_base_patch16_siglip_224",
            "timm_pool": "map",
            "timm_proj": "none",
            "timm_model_kwargs": {
                "img_size": vision.image_size,
                "patch_size": vision.patch_size,
                "embed_dim": vision.hidden_size,
                "depth": vision.num_hidden_layers,
                "num_heads": vision.num_attention_heads,
                "mlp_ratio": _mlp_ratio(vision),
                "act_layer": "gelu" if activation == "gelu" else "gelu_tanh",
            },
        }
        model_cfg = {"embed_dim": vision.hidden_size, "init_logit_bias": -10}
    else:
        # Old CLIP configurations name a wrong end token, 2, and transformers then pools at the largest id.
        if text.eos_token_id != 2:
            text_cfg |= {"pool_type": "eos", "eos_id": text.eos_token_id}
        vision_cfg = _tower_config_from_transformers(vision) | {
            "head_width": vision.hidden_size // vision.num_attention_heads,
            "patch_size": vision.patch_size,
        }
        model_cfg = {"embed_dim": config.projection_dim, "quick_gelu": activation == "quick_gelu"}
    vision_cfg["image_size"] = vision.image_size
    return model_cfg | {"text_cfg": text_cfg, "vision_cfg": vision_cfg}


def _activation_name(activation: Any) -> str:
    """The name that transformers has for an activation module."""
    class_name = type(activation).__name__
    if class_name not in ("GELU", "GELUTanh", "QuickGELU"):
        raise HyplibError(f"The activation {class_name} does not export to transformers. Use the format open_clip.")
    if class_name == "QuickGELU":
        return "quick_gelu"
    if class_name == "GELUTanh" or getattr(activation, "approximate", None) == "tanh":
        return "gelu_pytorch_tanh"
    return "gelu"


def _tower_config_to_transformers(tower: Tower) -> dict[str, Any]:
    """The settings that transformers' text and vision configurations have in common."""
    block = tower.blocks[0]
    first_linear, activation = list(block.mlp.children())[:2]
    norm = block.ln_1 if hasattr(block, "ln_1") else block.norm1
    return {
        "hidden_size": first_linear.in_features,
        "intermediate_size": first_linear.out_features,
        "num_hidden_layers": len(tower.blocks),
        "num_attention_heads": block.attn.heads,
        "hidden_act": _activation_name(activation),
        "layer_norm_eps": norm.eps,
    }


def config_to_transformers(text: TextTower, image: ImageTower, width: int) -> Any:
    """The transformers configuration of two towers.

    Sizes are read from the modules, because open_clip's configuration may give only the name of a timm model.
    """
    from transformers import CLIPConfig, SiglipConfig

    siglip = hasattr(image.inner, "trunk")
    pools_like_clip = text.causal and image.pooled_position == 0
    pools_like_siglip = not text.causal and siglip and image.inner.trunk.global_pool == "map"
    if not (pools_like_clip or pools_like_siglip):
        raise HyplibError("transformers' CLIP and SigLIP cannot pool as this model does. Use the format open_clip.")
    patch_embedding = image.inner.trunk.patch_embed.proj if siglip else image.inner.conv1
    vision_config = _tower_config_to_transformers(image) | {
        "image_size": image.read.size,
        "patch_size": patch_embedding.kernel_size[0],
    }
    tokenizer = text.read.tokenizer.inner
    text_config = _tower_config_to_transformers(text) | {
        "vocab_size": text.inner.token_embedding.num_embeddings,
        "max_position_embeddings": text.read.context,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    if siglip:
        return SiglipConfig(text_config=text_config | {"projection_size": width}, vision_config=vision_config)
    if text.read.end_id is None and text_config["eos_token_id"] != tokenizer.vocab_size - 1:
        text_config["eos_token_id"] = 2  # this value tells transformers to pool at the largest id
    projection = {"projection_dim": width}
    return CLIPConfig(text_config=text_config | projection, vision_config=vision_config | projection, **projection)


def from_clip_file(contents: Any, kind: str = "clip") -> State:
    """Convert the contents of a published CLIP checkpoint to an open_clip state dict.

    The weights may be nested under "state_dict" or "model", have prefixed keys or transformers' names, or have
    Long-CLIP's two position tables.
    """
    for wrapper in ("state_dict", "model"):
        if isinstance(contents, dict) and isinstance(contents.get(wrapper), dict):
            contents = contents[wrapper]
    if not isinstance(contents, dict):
        raise HyplibError(f"Expected a state dict of CLIP weights, but the file holds a {type(contents).__name__}.")
    state = _strip_wrapper_prefixes(contents)
    if any(key.startswith("text_model.") for key in state):
        return from_transformers(state, kind)
    # OpenAI's files record three sizes, and SmartCLIP's hold a mask network that retrieval does not use.
    unused = ("input_resolution", "context_length", "vocab_size", "mask_net.")
    state = {key: value for key, value in state.items() if not key.startswith(unused)}
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise HyplibError(f"Expected CLIP weights, bare or under state_dict or model, but {key} is no tensor.")
    if "positional_embedding_res" in state and "positional_embedding" in state:
        # Despite its name, Long-CLIP's second table is not a residual: it holds the positions from 20 on.
        early_positions = state["positional_embedding"][:KEPT_POSITIONS]
        late_positions = state.pop("positional_embedding_res")[KEPT_POSITIONS:]
        state["positional_embedding"] = torch.cat([early_positions, late_positions])
    return convert_to_custom_text_state_dict(state)
