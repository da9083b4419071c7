"""What identifies a model, and how a stored model differs from a wanted one."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from hyplib.files import FORMAT, json_hash

# A key holds what these settings resolve to: the number of steps, and the hashes of the data.
RESOLVED = ("epochs", "steps", "rows", "sample_rows", "templates")
FirstStep = dict[str, list[float]]


@dataclass
class TrainingRecord:
    """A model's training.json. The fields up to `first_step` make its key."""

    recipe: str
    settings: dict[str, Any]  # as they were asked for, by the names of `--set`, such as hyfl.lr
    backbone: str  # the hash of its weights, architecture and vocabulary
    data: dict[str, str]
    parents: list[str] | None  # the hashes of their weights; None while they are not known
    code: dict[str, str]
    steps: int | None = None  # None in a half-trained model of formats 1 and 2
    first_step: FirstStep | None = None  # of custom code, see training/first_step.py; None if it was not computed

    source: dict[str, Any] | None = None  # where the data lay
    validation: str | None = None  # the hash of the data behind the log's validation scores
    trainer: dict[str, Any] = field(default_factory=dict)
    bf16: bool | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    started: float = 0.0  # when training last started or resumed
    kept: list[dict[str, Any]] = field(default_factory=list)  # the versions of the code that `keep` has accepted
    first_format: int = FORMAT  # that of the release which began to train the model
    format1: dict[str, Any] | None = None  # the file as format 1 wrote it

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None and (name != "kept" or value)}

    def key(self, with_code: bool = True) -> str:
        """RECIPE-HASH. `first_step` is left out, since it is compared within a tolerance."""
        parts = [_computing(self.recipe, self.settings), self.steps, self.backbone, self.data, self.parents]
        return f"{self.recipe}-{json_hash([*parts, self.code if with_code else None])[:10]}"


def _computing(recipe: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that are part of a key: the seed, and those of the recipe's own section."""
    own_section = (f"{recipe}.", f"recipes.{recipe}.")
    return {
        name: value
        for name, value in settings.items()
        if name == "seed" or (name.startswith(own_section) and name.rpartition(".")[2] not in RESOLVED)
    }


def _is_close(stored: FirstStep | None, wanted: FirstStep | None) -> bool:
    """Whether two first steps are equal but for the rounding of another machine."""
    if wanted is None:
        return True
    if stored is None or stored.keys() != wanted.keys():
        return False
    pairs = [pair for term in wanted for pair in zip(stored[term], wanted[term], strict=True)]
    return all(math.isclose(old, new, rel_tol=1e-4, abs_tol=1e-7) for old, new in pairs)


@dataclass
class Wanted:
    """A model that is asked for."""

    record: TrainingRecord
    defaults: dict[str, Any]  # stand in for the settings that an older record lacks
    # Gives a record of format 1 today's hashes, where its old ones stand for the wanted backbone and data.
    rehash_format1: Callable[[TrainingRecord], None]

    def has_same_parameters(self, stored: TrainingRecord) -> bool:
        """Whether `stored` was asked for in the same words, whatever has happened to its files and code since."""
        old = self.defaults | stored.settings
        if stored.backbone == self.record.backbone:  # the same weights, perhaps in another place
            del old["backbone"]
        return all(old.get(name, value) == value for name, value in self.record.settings.items())

    def differences(self, stored: TrainingRecord) -> dict[str, str]:
        """The parts of the key in which a stored model of the same recipe differs, each with a phrase for messages."""
        wanted = self.record
        differences = {}
        old_settings = self.defaults | stored.settings
        if any(old_settings.get(name) != value for name, value in _computing(wanted.recipe, wanted.settings).items()):
            differences["settings"] = "its settings changed"
        if stored.backbone != wanted.backbone:
            differences["backbone"] = "the backbone's weights changed"
        if parts := [part for part in wanted.data | stored.data if stored.data.get(part) != wanted.data.get(part)]:
            path = (wanted.source or {}).get("path")
            differences["data"] = f"its data changed (the {' and the '.join(parts)} of {path})"
        elif stored.steps != wanted.steps and not (stored.steps is None and self.has_same_parameters(stored)):
            differences["steps"] = f"its number of steps changed, from {stored.steps} to {wanted.steps}"
        if wanted.parents not in (None, stored.parents):
            differences["parents"] = "the model that it continues changed"
        if wanted.trainer["precision"] != "auto" and stored.bf16 not in (None, wanted.bf16):
            differences["precision"] = "trainer.precision changed"
        if change := self._code_change(stored, explained=bool(differences)):
            differences["code"] = change
        return differences

    def _code_change(self, stored: TrainingRecord, explained: bool) -> str | None:
        """`explained`: whether other data or settings would account for another first step."""
        wanted = self.record
        versions = [(stored.code, stored.first_step), *((kept["code"], kept.get("first_step")) for kept in stored.kept)]
        first_steps = [first_step for code, first_step in versions if code == wanted.code]
        if not first_steps:
            files = [name for name in stored.code | wanted.code if stored.code.get(name) != wanted.code.get(name)]
            more = f" and {len(files) - 3} more" if len(files) > 3 else ""
            return f"its code changed ({', '.join(files[:3])}{more})"
        if explained or any(_is_close(first_step, wanted.first_step) for first_step in first_steps):
            return None
        return "its code changed (your code gives other loss terms on the first batch)"
