"""Reads the checkpoints of MERU's code, and of HyCoCLIP's and UNCHA's, which build on it.

Their image tower is timm's plain ViT and their text tower is CLIP's, so both map onto open_clip's modules.
"""

from typing import Any

import torch

from hyplib.errors import HyplibError
from hyplib.models.architecture import Backbone
from hyplib.models.conversion import block_names, rename_keys
from hyplib.models.inputs import ImageReader, Tokenizer
from hyplib.models.weight_hashes import State

_TIMM_BLOCK = {
    "norm1": "ln_1",
    "norm2": "ln_2",
    "attn.qkv.": "attn.in_proj_",
    "attn.proj": "attn.out_proj",
    "mlp.fc1": "mlp.c_fc",
    "mlp.fc2": "mlp.c_proj",
}
_NAMES = {
    "visual.patch_embed.proj": "visual.conv1",
    "visual.norm": "visual.ln_post",
    "textual.token_embed": "text.token_embedding",
    "textual.posit_embed": "text.positional_embedding",
    "textual.resblocks": "text.transformer.resblocks",
    "textual.ln_final": "text.ln_final",
    **block_names("visual.blocks", "visual.transformer.resblocks", _TIMM_BLOCK),
}
# A mask that hyplib makes itself, and what only UNCHA's loss reads.
_UNUSED = (
    "textual.attn_mask",
    "global_logit_scale",
    "global_local_logit_scale",
    "local_logit_scale",
    "textual.min_radius_head",
)
HEAD_WIDTH = 64
VIT_S_WIDTH = 384  # their ViT-S is MoCo v3's, whose heads are half as wide


def meru_state(contents: Any) -> State | None:
    """The state dict in a file's `contents`, bare or under "model", or None if MERU's code did not write it."""
    state = contents.get("model", contents) if isinstance(contents, dict) else None
    if not isinstance(state, dict):
        return None
    state = {str(key).removeprefix("module."): value for key, value in state.items()}
    return state if "textual.posit_embed" in state else None


def _config(state: State, heads_from: dict[str, Any] | None) -> dict[str, Any]:
    """open_clip's configuration for converted weights. They give every size but the number of heads."""
    width, _, patch_size, _ = state["visual.conv1.weight"].shape
    context_length, text_width = state["text.positional_embedding"].shape
    patches = len(state["visual.positional_embedding"]) - 1

    def layers(tower: str) -> int:
        return sum(key.startswith(tower) and key.endswith("ln_1.weight") for key in state)

    vision = {
        "image_size": round(patches**0.5) * patch_size,
        "patch_size": patch_size,
        "width": width,
        "layers": layers("visual."),
        "head_width": HEAD_WIDTH // 2 if width == VIT_S_WIDTH else HEAD_WIDTH,
        "mlp_ratio": len(state["visual.transformer.resblocks.0.mlp.c_fc.weight"]) / width,
        "no_ln_pre": True,
    }
    text = {
        "context_length": context_length,
        "vocab_size": len(state["text.token_embedding.weight"]),
        "width": text_width,
        "layers": layers("text."),
        "heads": text_width // HEAD_WIDTH,
    }
    if heads_from:
        vision["head_width"] = heads_from["vision_cfg"].get("head_width", HEAD_WIDTH)
        text["heads"] = heads_from["text_cfg"].get("heads", text["heads"])
    elif width % HEAD_WIDTH or text_width % HEAD_WIDTH:
        raise HyplibError(
            f"The weights do not record how many heads towers of the widths {width} and {text_width} have. Load "
            "CONFIG.json:FILE, with an open_clip configuration that gives `head_width` and `heads`."
        )
    return {"embed_dim": state["visual.proj"].shape[1], "vision_cfg": vision, "text_cfg": text}


def read_meru(name: str, state: State, heads_from: dict[str, Any] | None = None) -> tuple[Backbone, State]:
    """Convert a `meru_state`. `heads_from` is an open_clip configuration, for towers with other heads than theirs."""
    state = rename_keys({key: value for key, value in state.items() if not key.startswith(_UNUSED)}, _NAMES)
    state["visual.proj"] = state.pop("visual_proj.weight").T.contiguous()
    state["text.text_projection"] = state.pop("textual_proj.weight").T.contiguous()
    if "visual.cls_token" not in state:
        raise HyplibError(f"The image tower of {name} has no class token, and hyplib reads only those that have one.")
    state["visual.class_embedding"] = state.pop("visual.cls_token")[0, 0]
    # open_clip's patch embedding has no bias, so the patches' positions take it.
    positions = state.pop("visual.pos_embed")[0]
    state["visual.positional_embedding"] = torch.cat([positions[:1], positions[1:] + state.pop("visual.conv1.bias")])

    config = _config(state, heads_from)
    mean, std = (state.pop(key).flatten().tolist() for key in ("pixel_mean", "pixel_std"))
    reader = ImageReader(config["vision_cfg"]["image_size"], mean, std)
    backbone = Backbone(name, config, Tokenizer.load("clip"), reader, downloadable=False)
    if "curv" in state:  # their CLIP baselines have none
        log_scale = torch.stack([state.pop("visual_alpha"), state.pop("textual_alpha")])
        backbone.scaled_lift = {"log_scale": log_scale, "log_curvature": state.pop("curv")}
    return backbone, state
