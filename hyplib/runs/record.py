"""params.yaml and environment.json: the folder's record, which always describes the models that it holds."""

import copy
import platform
from importlib.metadata import version

import torch
import yaml

from hyplib import __version__
from hyplib.config import Config, Source
from hyplib.errors import HyplibError
from hyplib.files import FORMAT, digest, write_json, write_text
from hyplib.runs import reuse
from hyplib.runs.models import StoredModels

RECORD = "params.yaml"
LIBRARIES = ("torch", "open_clip_torch", "transformers", "peft", "accelerate")


def as_yaml(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json", exclude={"out", "force"}), sort_keys=False)


def _text(models: StoredModels) -> str:
    """A model that was trained on another source names it. What no parameter can say stands in a comment."""
    data, lines = copy.copy(models.data), [f"# hyplib parameters, format {FORMAT}"]
    data.config = config = models.described()
    recorded = StoredModels(data)
    for name, stored in sorted(models.held().items(), key=lambda item: str(item[1]["settings"]).count("start_from")):
        try:
            identity = recorded.identity(recorded.job(name))
            changed = {"data", "precision"} & {*reuse.changes(models.folder / name, identity)}
        except HyplibError:  # its data or code is not at hand
            identity, changed = {}, set()
        if ("data" in changed or not identity) and stored.get("source") not in (None, identity.get("source")):
            (config.recipes.get(name) or getattr(config, name)).data = Source(**stored["source"])  # type: ignore[union-attr]
            changed -= {"data"}
        if changed:
            lines.append(f"# {name}/ is out of date: it was trained with other {' and '.join(sorted(changed))}.")
    return "\n".join([*lines, as_yaml(config)])


def write_record(models: StoredModels) -> bool:
    """Write the record, and tell whether it changed. A model that it cannot describe becomes a variation."""
    folder, device = models.folder, models.device
    if models.interactive and not models.config.force and models.misfits():
        return False
    with models.data.lock("record"):
        for name in models.misfits():
            target = folder / "cells" / f"{name}-{digest(models.held()[name]['settings'])[:10]}"
            reuse.set_aside(folder / name, target, f"{name} had another seed, backbone or start than this run has.")
        text = _text(models)
        if changed := not (folder / RECORD).is_file() or (folder / RECORD).read_text("utf-8") != text:
            write_text(folder / RECORD, text)
    processor = f"{device.type} ({platform.machine()} processor, {torch.get_num_threads()} threads)"
    versions = {"hyplib": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in LIBRARIES}
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else processor
    write_json(folder / "environment.json", {"device": name, "system": platform.system(), "versions": versions})
    return changed
