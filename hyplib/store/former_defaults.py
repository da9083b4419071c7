"""The defaults of earlier releases. A job that began under one goes on with it, so that an upgrade restarts nothing."""

from typing import Any

from hyplib.config import RECIPE_NAMES, Config
from hyplib.store.keys import TrainingRecord

Defaults = dict[str, dict[str, Any]]  # by recipe. A custom recipe has those of `contrastive`

_FORMAT2: Defaults = {
    "contrastive": {"lift": "lossless"},
    "hyfl": {"lift": "lossless", "layers": 1, "lr": 1e-2},
    "hanclip": {"alpha": 1, "layers": 1, "epochs": 4, "lr": 5e-3},
}
# Where format 1's differ from format 2's.
_FORMAT1: Defaults = {
    "contrastive": {"variants": 1, "tuning": "lora", "layers": 2, "batch_size": 32, "epochs": 4, "lr": 5e-3},
    "hyfl": {"variants": 1},
    "hanclip": {"variants": 1},
    "hierarchy": {"variants": 1, "text_radii": [0.7, 1.1]},
    "absence": {
        "variants": 1,
        "rows": 64,
        "epochs": 12,
        "tuning": "full",
        "layers": 1,
        "lora_rank": 8,
        "lr": 4e-4,
        "batch_size": 32,
        "weight_decay": 0.05,
        "temperature": 0.01,
        "score_weight": 0,
    },
}


def with_former_defaults(config: Config, old: TrainingRecord) -> Config:
    """`config`, with each setting that it leaves out at its former default, if the `old` model has that."""
    recipe = old.recipe
    is_custom = recipe not in RECIPE_NAMES
    section = config.recipes.get(recipe) if is_custom else getattr(config, recipe)
    if section is None:
        return config
    releases = [_FORMAT2, _FORMAT1] if old.first_format == 1 else [_FORMAT2]
    prefix = f"recipes.{recipe}" if is_custom else recipe
    values = {
        name: default
        for defaults in releases
        for name, default in defaults.get("contrastive" if is_custom else recipe, {}).items()
        if old.settings.get(f"{prefix}.{name}") == default
    }
    values |= {name: getattr(section, name) for name in section.model_fields_set}
    section = type(section).model_validate(values)
    return config.model_copy(update={"recipes": config.recipes | {recipe: section}} if is_custom else {recipe: section})
