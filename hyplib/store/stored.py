"""One model's folder: its checkpoint or resume file, and its training.json."""

from dataclasses import dataclass, fields
from pathlib import Path

from hyplib.errors import HyplibError
from hyplib.files import checksum, read_json, write_json
from hyplib.models.checkpoint import DESCRIPTION, RESUME, WEIGHTS
from hyplib.store import format1
from hyplib.store.keys import TrainingRecord

RECORD = "training.json"


def weights_hash(folder: Path) -> str:
    return read_json(folder / DESCRIPTION).get("sha256") or checksum(folder / WEIGHTS)  # format 1 may have none


def is_finished(folder: Path) -> bool:
    return (folder / DESCRIPTION).is_file() and (folder / WEIGHTS).is_file()


@dataclass
class StoredModel:
    folder: Path
    record: TrainingRecord

    @staticmethod
    def read(folder: Path, run_folder: Path) -> "StoredModel":
        """Reads every format. The file itself is upgraded only when it is next saved."""
        contents = read_json(folder / RECORD)
        contents.setdefault("first_format", contents["format"])
        if contents["format"] == 1:
            contents = format1.migrated(contents, run_folder)
        if contents.get("settings", {}).get("hanclip.lift") == "paper":  # its name in formats 1 and 2
            contents["settings"]["hanclip.lift"] = "scaled"
        if "steps" not in contents and is_finished(folder):
            contents["steps"] = read_json(folder / DESCRIPTION)["history"].get("step")
        known = {field.name for field in fields(TrainingRecord)}
        try:
            return StoredModel(folder, TrainingRecord(**{name: contents[name] for name in known & contents.keys()}))
        except TypeError as error:
            raise HyplibError(f"{folder / RECORD} is damaged. Restore or delete it.") from error

    @property
    def finished(self) -> bool:
        return is_finished(self.folder)

    @property
    def half_trained(self) -> bool:
        return (self.folder / RESUME).is_file() and not self.finished

    @property
    def has_weights(self) -> bool:
        return self.finished or self.half_trained

    def save(self) -> None:
        write_json(self.folder / RECORD, self.record.as_json())
