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
    """Folder names as words, and ImageNet's WordNet ids as open_clip's names for them."""
    names = {}
    if any(re.fullmatch(r"n\d{8}", label) for label in labels):
        names = dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))
    return [names.get(label, label.replace("_", " ")) for label in labels]


@torch.no_grad()
def class_embeddings(model: Model, names: Sequence[str], forms: Sequence[str] | None) -> tuple[Tensor, list[str]]:
    """One embedding for each class, and the prompts behind them. Prompts are averaged before the lift."""
    forms = forms or [template("{}") for template in OPENAI_IMAGENET_TEMPLATES]
    if lacking := [form for form in forms if "{}" not in form]:
        raise HyplibError(f"The prompt {lacking[0]!r} needs {{}} where the class name goes.")
    prompts = [form.replace("{}", name) for name in names for form in forms]
    features = model.text_features(prompts).unflatten(0, (len(names), len(forms)))
    direction = F.normalize(F.normalize(features, dim=-1).mean(1), dim=-1)
    return model.lift(direction * features.norm(dim=-1).mean(1, keepdim=True), "text"), prompts
