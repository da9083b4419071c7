"""Zero-shot classifiers from prompt ensembles."""

import re
from collections import Counter
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from open_clip import IMAGENET_CLASSNAMES, OPENAI_IMAGENET_TEMPLATES
from timm.data import ImageNetInfo
from torch import Tensor

from hyplib.errors import HyplibError
from hyplib.models.model import Model
from hyplib.text.captions import normalised

NEUTRAL_NAME = "something"  # fits every image a little, so it wins where no class fits
_INDEX_LABEL = re.compile(r"[A-Za-z]|[\W\d_]+")  # a level that only sorts, as the "a" of "a > abbey" or a year does


def class_names(labels: Sequence[str]) -> list[str]:
    """Labels as words: underscores become spaces, and ImageNet's WordNet ids become open_clip's class names."""
    imagenet_names = {}
    if any(re.fullmatch(r"n\d{8}", label) for label in labels):
        imagenet_names = dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))
    return [imagenet_names.get(label, label.replace("_", " ")) for label in labels]


def node_names(paths: Sequence[Sequence[str]]) -> list[str]:
    """The name under which the model reads each node of a tree. The paths of all their ancestors must be among them.

    A node is read with its parent, since "Red" means little without "Cars", and with as many more ancestors as tell it
    from the other nodes. The root is NEUTRAL_NAME.
    """
    labels = list({label for path in paths for label in path})
    words = dict(zip(labels, class_names(labels), strict=True))
    lineages = []  # each node's name, and then those of its ancestors
    for path in paths:
        ancestors = [words[label] for label in reversed(path[:-1]) if not _INDEX_LABEL.fullmatch(label)]
        lineages.append((words[path[-1]], *ancestors) if path else (NEUTRAL_NAME,))
    keys = [tuple(map(normalised, lineage)) for lineage in lineages]
    counts = Counter(key[:length] for key in keys for length in range(2, len(key) + 1))
    names = []
    for lineage, key in zip(lineages, keys, strict=True):
        length = next((length for length in range(2, len(key)) if counts[key[:length]] == 1), len(key))
        name, *ancestors = lineage[:length]
        names.append(f"{name}, a type of {' '.join(reversed(ancestors))}" if ancestors else name)
    return names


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
    return model.lift(direction * norm, "text", hubness=False), prompts
