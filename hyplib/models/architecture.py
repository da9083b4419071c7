"""`Backbone`: an open_clip configuration with its tokenizer and image preprocessing. It builds the CLIP model."""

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


def describe_mismatches(module: nn.Module, state: State) -> str:
    """Name the first few missing, unexpected or misshapen keys of `state`. The text is empty if it fits `module`."""
    shapes = {key: value.shape for key, value in module.state_dict().items()}
    problems = [f"missing {key}" for key in shapes if key not in state]
    problems += [f"unexpected {key}" for key in state if key not in shapes]
    for key, shape in shapes.items():
        if key in state and state[key].shape != shape:
            problems.append(f"{key} has shape {list(state[key].shape)}, not {list(shape)}")
    if len(problems) > 5:
        problems = [*problems[:5], f"and {len(problems) - 5} more"]
    return "; ".join(problems)


@dataclass
class Backbone:
    """A pretrained model's architecture, how to prepare its inputs, and where its weights come from."""

    name: str
    config: dict[str, Any]  # open_clip's model configuration
    tokenizer: Tokenizer
    image_reader: ImageReader
    downloadable: bool  # if so, a checkpoint stores only the weights that training changed
    commit: str | None = None  # of its repository on the Hugging Face hub
    hashes: dict[str, str] = field(default_factory=dict)  # of each pretrained tensor, if it is downloadable
    shared_state: State = field(default_factory=dict)  # the pretrained tensors, if several models share them
    scaled_lift: State = field(default_factory=dict)  # a hyperbolic backbone's `log_scale` and `log_curvature`

    def build(self, state: State) -> Any:
        """Build open_clip's `CustomTextCLIP` from `state`. Float32 tensors are used as they are, without a copy."""
        config = copy.deepcopy(self.config)
        positions = state.get("text.positional_embedding")  # it may have been stretched
        config["text_cfg"]["context_length"] = 77 if positions is None else len(positions)
        clip = copy.deepcopy(_meta_clip(json.dumps(config)))
        if clip.logit_bias is None:
            # A CLIP that was tuned with a sigmoid loss has a logit bias, but no embedding depends on it.
            state = {key: value for key, value in state.items() if key != "logit_bias"}
        if mismatches := describe_mismatches(clip, state):
            raise HyplibError(
                f"The weights of {self.name} do not fit: {mismatches}. Check the architecture and the file."
            )
        clip.load_state_dict({key: value.float() for key, value in state.items()}, assign=True)
        return clip


def construct_clip(config: dict[str, Any]) -> Any:
    """Build open_clip's `CustomTextCLIP` with random weights."""
    try:
        return open_clip.CustomTextCLIP(**{key: value for key, value in config.items() if key != "custom_text"})
    except (TypeError, ValueError, AssertionError) as error:
        raise HyplibError(f"open_clip cannot build that configuration: {error}. Correct it.") from error


@lru_cache(maxsize=4)
def _meta_clip(config_json: str) -> Any:
    """The model on the meta device, without weights. Copying it is several times as fast as building it again."""
    with torch.device("meta"):
        return construct_clip(json.loads(config_json))
