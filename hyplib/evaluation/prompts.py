"""Zero-shot classifiers from prompt ensembles."""

import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from open_clip import IMAGENET_CLASSNAMES, OPENAI_IMAGENET_TEMPLATES
from timm.data import ImageNetInfo
from torch import Tensor

from hyplib.errors import HyplibError
from hyplib.models.model import Model


def class_names(labels: Sequence[str]) -> list[str]:
    """Labels as words: underscores become spaces, and ImageNet's WordNet ids become open_clip's class names."""
    imagenet_names = {}
    if any(re.fullmatch(r"n\d{8}", label) for label in labels):
        imagenet_names = dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))
    return [imagenet_names.get(label, label.replace("_", " ")) for label in labels]


@torch.no_grad()
def class_embeddings(model: Model, names: Sequence[str], templates: Sequence[str] | None) -> tuple[Tensor, list[str]]:
    """One embedding for each class, and all the prompts. The default templates are OpenAI's for ImageNet.

    The features of a class's prompts are averaged before the lift: the mean direction, at the mean norm.
    """
    templates = templates or [template("{}") for template in OPENAI_IMAGENET_TEMPLATES]
    if invalid := [template for template in templates if "{}" not in template]:
        raise HyplibError(f"The prompt {invalid[0]!r} needs {{}} where the class name goes.")
    prompts = [template.replace("{}", name) for name in names for template in templates]
    features = model.text_features(prompts).unflatten(0, (len(names), len(templates)))
    direction = F.normalize(F.normalize(features, dim=-1).mean(1), dim=-1)
    norm = features.norm(dim=-1).mean(1, keepdim=True)
    return model.lift(direction * norm, "text"), prompts
