"""A backbone: an open_clip configuration with its tokenizer and image preprocessing, built from a state dict."""

import copy
import json
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import open_clip
import torch
from torch import nn

from hyplib.errors import HyplibError
from hyplib.models.inputs import ImageReader, Tokenizer
from hyplib.models.weight_hashes import State


def misfits(module: nn.Module, state: State) -> str:
    """Names the first few ways in which `state` is not exactly `module`'s. Empty if it is."""
    shapes = {key: value.shape for key, value in module.state_dict().items()}
    problems = [f"missing {key}" for key in shapes if key not in state]
    problems += [f"unexpected {key}" for key in state if key not in shapes]
    problems += [
        f"{key} has shape {list(state[key].shape)}, not {list(shape)}"
        for key, shape in shapes.items()
        if key in state and state[key].shape != shape
    ]
    return "; ".join(problems[:5]) + (f"; and {len(problems) - 5} more" if problems[5:] else "")


@dataclass
class Backbone:
    name: str
    config: dict[str, Any]  # open_clip's model configuration
    tokenizer: Tokenizer
    image_reader: ImageReader
    downloadable: bool  # if so, a checkpoint need hold only the weights that training changed
    commit: str | None = None  # of its repository on the hub
    hashes: dict[str, str] = field(default_factory=dict)  # of a downloadable one's tensors
    shared: State = field(default_factory=dict)  # those tensors, if several models use them

    def build(self, state: State) -> Any:
        config = copy.deepcopy(self.config)
        config["text_cfg"]["context_length"] = len(state.get("text.positional_embedding", range(77)))
        clip = copy.deepcopy(_skeleton(json.dumps(config)))
        if clip.logit_bias is None:  # CLIP that was tuned with a sigmoid loss has one, and no embedding depends on it
            state = {key: value for key, value in state.items() if key != "logit_bias"}
        if shown := misfits(clip, state):
            raise HyplibError(f"The weights of {self.name} do not fit: {shown}. Check the architecture and the file.")
        clip.load_state_dict({key: value.float() for key, value in state.items()}, assign=True)
        return clip


def construct_clip(config: dict[str, Any]) -> Any:
    try:
        return open_clip.CustomTextCLIP(**{key: value for key, value in config.items() if key != "custom_text"})
    except (TypeError, ValueError, AssertionError) as error:
        raise HyplibError(f"open_clip cannot build that configuration: {error}. Correct it.") from error


@lru_cache(maxsize=4)
def _skeleton(config: str) -> Any:
    """The modules without weights. Copying them is several times as fast as building them."""
    with torch.device("meta"):
        return construct_clip(json.loads(config))
