"""Stored models, found by one key: the digest of their settings, backbone, data, parents and code.

RUN/RECIPE holds a recipe's *main* model, and RUN/cells/RECIPE-KEY every other. No model is ever overwritten: one that
has to make room is renamed into cells/. Each has a training.json, its *record*, with the parts of its key.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import Timeout

from hyplib.code_hashes import package_code
from hyplib.config import RECIPE_NAMES, Config, RecipeSettings, is_custom, with_settings
from hyplib.errors import HyplibError, unknown
from hyplib.files import FORMAT, checksum, json_hash, read_json, say, write_json, writing
from hyplib.models.checkpoint import DESCRIPTION, RESUME, WEIGHTS, read_resume
from hyplib.parameters import plain_errors
from hyplib.runs import format1
from hyplib.runs.data import KEEP_OR_FORCE, recipe_named
from hyplib.runs.folder import RunFolder, run_folder
from hyplib.training.custom import code_of, load_custom_lift
from hyplib.training.recipes import Contrastive

RECORD = "training.json"
NOT_SETTINGS = {"data", "micro_batch_size"}  # the data has digests of its own, and the other only bounds memory
Record = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """One model to train."""

    recipe: str
    settings: RecipeSettings
    seed: int
    backbone: str
    config: Config = field(compare=False, repr=False)

    @staticmethod
    def of(config: Config, recipe: str, seed: int | None = None, backbone: str | None = None, **settings: Any) -> "Job":
        """A recipe as the parameters have it, with `settings` laid over them."""
        kind = recipe_named(recipe, config)
        section = dict(config.recipes.get(recipe) or getattr(config, recipe))
        section.pop("definition", None)
        with plain_errors(recipe):
            chosen = kind.Settings.model_validate(with_settings(section, settings))
        if chosen.start_from not in (None, *RECIPE_NAMES):
            raise unknown("start_from", str(chosen.start_from), RECIPE_NAMES)
        return Job(recipe, chosen, config.seed if seed is None else seed, backbone or config.backbone, config)

    @property
    def kind(self) -> type[Contrastive]:
        return recipe_named(self.recipe, self.config)

    @property
    def is_main(self) -> bool:
        return self == Job.of(self.config, self.recipe)

    @property
    def parents(self) -> list["Job"]:
        """The job whose model this one continues. A Euclidean control continues a control, and needs its twin too."""
        if (name := self.settings.start_from) is None:
            return []
        twin = Job.of(self.config, name, self.seed, self.backbone)
        if self.settings.geometry != "euclidean" or twin.settings.geometry == "euclidean":
            return [twin]
        control = Job.of(self.config, name, self.seed, self.backbone, geometry="euclidean")
        return [control] if self.settings.steps == 0 else [control, twin]

    @property
    def lineage(self) -> list["Job"]:
        """This job, its parent, and that one's."""
        return [self, *(self.parents[0].lineage if self.parents else ())]

    def own_lift(self) -> Any:
        """The class that loading its model needs, if any."""
        return next((load_custom_lift(job.settings.lift) for job in self.lineage if is_custom(job.settings.lift)), None)

    def own_code(self) -> dict[str, Any]:
        roles: dict[str, Any] = {f"your loss {name}": loss.function for name, loss in self.settings.losses.items()}
        roles["your lift"] = self.settings.lift
        roles["your recipe"] = getattr(self.config.recipes.get(self.recipe), "definition", None)
        return {role: code for role, code in roles.items() if is_custom(code)}

    def code(self) -> dict[str, str]:
        """A digest for each file that training runs, be it hyplib's or the user's."""
        found = package_code(["hyplib.training.loop", *(base.__module__ for base in self.kind.__mro__)])
        for role, code in self.own_code().items():
            found |= code_of(code, role)
        return found

    def named_settings(self, defaults: bool = False) -> dict[str, Any]:
        """All that the parameters say of its model, or their `defaults`, by the names of `--set`, such as hyfl.lr."""
        shared = Config() if defaults else self
        found = {"backbone": shared.backbone, "seed": shared.seed}
        if self.config.data.root is None:
            found["data.scenes.train"] = self.config.data.scenes.train
        for job in [self, *(Job.of(self.config, ancestor.recipe) for ancestor in self.lineage[1:])]:
            settings = job.kind.Settings.model_construct() if defaults else job.settings
            section, values = job.recipe, settings.model_dump(mode="json", exclude=NOT_SETTINGS)
            if section in self.config.recipes:
                values |= self.config.recipes[section].model_dump(mode="json", include={"definition"})
                section = f"recipes.{section}"
            found |= {f"{section}.{name}": value for name, value in values.items()}
        return found


def key(record: Record, with_code: bool = True) -> str:
    settings = record["settings"] | {"backbone": record["backbone"]}  # its weights count, and not its name
    parts = [settings, record["data"], record["parents"], record["code"] if with_code else None]
    return f"{record['recipe']}-{json_hash(parts)[:10]}"


@dataclass
class Stored:
    folder: Path
    record: Record

    @property
    def finished(self) -> bool:
        return (self.folder / DESCRIPTION).is_file() and (self.folder / WEIGHTS).is_file()

    @property
    def half_trained(self) -> bool:
        return (self.folder / RESUME).is_file() and not self.finished

    def accept(self, code: dict[str, str]) -> None:
        """From now on, this code counts as its own."""
        self.record["accepted"] = [*self.record.get("accepted", ()), json_hash(code)]
        self.save()

    def save(self) -> None:
        self.record |= {"changed": time.time(), "format": FORMAT}
        write_json(self.folder / RECORD, self.record)


def weights_digest(folder: Path) -> str:
    return read_json(folder / DESCRIPTION).get("sha256") or checksum(folder / WEIGHTS)


@dataclass
class Wanted:
    """A model that is asked for, and how a stored one differs from it."""

    record: Record
    defaults: dict[str, Any]  # stand for the settings that an older record lacks
    is_main: bool  # whether it is the recipe just as the parameters have it
    recognise: Callable[[Record], None]  # gives a record of format 1 today's digests, where its own stand for the same

    def other_settings(self, stored: Record) -> list[str]:
        """Those in which `stored` differs. Two recipes share the seed, the backbone, and a parent's settings."""
        then, now = dict(stored["settings"]), self.record["settings"]
        if stored["recipe"] == self.record["recipe"]:
            then = self.defaults | then
        if stored["backbone"] == self.record["backbone"]:
            del then["backbone"]
        return [f"{x} was {then[x]!r} and is now {now[x]!r}" for x in now if x in then and then[x] != now[x]]

    def changes(self, stored: Record) -> dict[str, str]:
        """What else differs between a stored model of the same settings and this one, in words."""
        now, found = self.record, {}
        if stored["backbone"] != now["backbone"]:
            found["backbone"] = "the backbone's weights changed"
        if data := [part for part, value in now["data"].items() if stored["data"].get(part) != value]:
            found["data"] = f"its data changed (the {' and the '.join(data)} of {now['source']['path']})"
        if now["parents"] not in (None, stored["parents"]):
            found["parents"] = "the model that it continues changed"
        if now["trainer"]["precision"] != "auto" and stored.get("bf16") not in (None, now["bf16"]):
            found["precision"] = "trainer.precision changed"
        files = [name for name in stored["code"] | now["code"] if stored["code"].get(name) != now["code"].get(name)]
        if files and json_hash(now["code"]) not in stored.get("accepted", ()):
            more = f" and {len(files) - 3} more" if len(files) > 3 else ""
            found["code"] = f"its code changed ({', '.join(files[:3])}{more})"
        return found


@contextmanager
def one_attempt(config: Config, command: Any) -> Iterator[None]:
    """A forced command keeps the time of its first attempt until it has ended well, so a requeued job goes on."""
    if not config.force or os.environ.get("HYPLIB_STARTED"):
        yield
        return
    marker = run_folder(config) / ".locks" / f"forced-{json_hash([config.plain(), command])}.json"
    if not marker.is_file():
        write_json(marker, {"started": time.time()})
    os.environ["HYPLIB_STARTED"] = str(read_json(marker)["started"])
    try:
        yield
        marker.unlink(missing_ok=True)
    finally:
        del os.environ["HYPLIB_STARTED"]


class Store:
    def __init__(self, folder: RunFolder, force: bool = False, keep: bool = False) -> None:
        self.folder, self.force, self.keep = folder, force, keep
        # `force` trains each model that is older than this again, once, however many notebooks ask for it.
        self.started = float(os.environ.get("HYPLIB_STARTED") or time.time())

    def models(self, pattern: str, wanted: Wanted | None = None) -> list[Stored]:
        """Those whose folders match, the latest first."""
        found = []
        for path in self.folder.path.glob(f"{pattern}/{RECORD}"):
            with suppress(FileNotFoundError):  # another job may be moving it
                record = read_json(path)
                if record["format"] == 1:
                    record = format1.migrated(record, self.folder.path)
                    if wanted:
                        wanted.recognise(record)
                found.append(Stored(path.parent, record))
        return sorted(found, key=lambda stored: -stored.record["changed"])

    def mains(self, wanted: Wanted | None = None) -> list[Stored]:
        return [stored for stored in self.models("*", wanted) if stored.folder.name == stored.record["recipe"]]

    def _alike(self, wanted: Wanted) -> list[Stored]:
        """The models of the wanted settings."""
        recipe = wanted.record["recipe"]
        found = [stored for place in ("", "cells/") for stored in self.models(f"{place}{recipe}*", wanted)]
        found = [x for x in found if x.record["recipe"] == recipe and not wanted.other_settings(x.record)]
        return sorted(found, key=lambda stored: -stored.record["changed"])

    def _is_usable(self, stored: Stored) -> bool:
        if stored.finished:
            return not self.force or stored.record["started"] >= self.started
        if self.force and stored.half_trained:
            try:
                read_resume(stored.folder / RESUME)
            except HyplibError:
                return False
        return not (stored.folder / DESCRIPTION).exists()  # or it is a finished one that has lost its weights

    def find(self, wanted: Wanted) -> Stored | None:
        """The wanted model, finished or not. Rather than start again beside one that is half trained, this refuses."""
        main = self.folder.path / wanted.record["recipe"]
        if wanted.is_main and not (main / RECORD).is_file() and any(main.glob("[!.]*")):
            raise HyplibError(f"{main} holds files that hyplib did not train. Move them, or choose another `out`.")
        alike = self._alike(wanted)
        usable = list(filter(self._is_usable, alike))
        exact = [stored for stored in usable if not wanted.changes(stored.record)]
        kept = [stored for stored in usable if self.keep and wanted.changes(stored.record).keys() == {"code"}]
        finished = [stored for stored in exact if stored.finished]
        for stored in finished + exact + kept:
            if stored.finished or stored.half_trained:
                return stored
        latest = next((stored for stored in alike if stored.finished or stored.half_trained), None)
        if latest and latest.half_trained and not self.force:
            changes = wanted.changes(latest.record)
            if changes.keys() == {"code"}:
                raise HyplibError(f"{latest.folder} is half trained, and {changes['code']}. {KEEP_OR_FORCE}")
            if "data" not in changes or latest.record.get("source") in (None, wanted.record["source"]):
                fix = "Restore that, or start again with --force (in Python, force=True)."
                raise HyplibError(f"{latest.folder} is half trained, and {' and '.join(changes.values())}. {fix}")
        return exact[0] if exact else None

    def ready(self, wanted: Wanted) -> Stored | None:
        """The wanted model, if it is finished and nothing about it has to be written. That needs no lock."""
        stored = self.find(wanted)
        if not stored or not stored.finished or wanted.changes(stored.record):
            return None
        return None if self._rivals(stored, wanted, time.time()) is not None else stored

    @contextmanager
    def claim(self, wanted: Wanted) -> Iterator[Stored]:
        """The wanted model's folder, to train in unless it is finished. Other jobs that want the same one wait."""
        began = time.time()
        with self.folder.lock(key(wanted.record, with_code=False)):
            with self.folder.lock("store"):
                stored = self.find(wanted) or self._new(wanted)
                if changes := wanted.changes(stored.record):
                    self._accept(stored, wanted, changes["code"])
                if not stored.finished:  # what is said of the machine is said of the one that finishes it
                    stored.record |= {x: wanted.record[x] for x in ("trainer", "bf16", "environment")}
                    stored.record["started"] = time.time()
                    stored.save()
                self._promote(stored, wanted, began)
            yield stored
            with self.folder.lock("store"):
                self._promote(stored, wanted, began)

    def _new(self, wanted: Wanted) -> Stored:
        recipe = wanted.record["recipe"]
        if earlier := [stored for stored in self._alike(wanted) if stored.finished or stored.half_trained]:
            reasons = list(wanted.changes(earlier[0].record).values()) or ["that was asked for"]
            say(f"{recipe} trains again, because {' and '.join(reasons)}. The earlier model is kept.")
        elif wanted.is_main:
            for main in self.mains(wanted):
                if (main.finished or main.half_trained) and (others := wanted.other_settings(main.record)):
                    say(f"{recipe} trains beside {main.folder}, where {'; '.join(others)}.")
        return Stored(self._free_cell(wanted.record), dict(wanted.record))

    def _accept(self, stored: Stored, wanted: Wanted, change: str) -> None:
        say(f"Keeping {stored.folder}, although {change}.")
        note = {"change": change, "finished": stored.finished, "code": wanted.record["code"]}
        stored.record["kept"] = [*stored.record.get("kept", ()), note]
        stored.record |= {part: wanted.record[part] for part in ("settings", "source")}
        stored.accept(wanted.record["code"])

    def _free_cell(self, record: Record) -> Path:
        names = (key(record) + (f"-{count}" if count > 1 else "") for count in itertools.count(1))
        return next(folder for folder in map((self.folder.path / "cells").joinpath, names) if not folder.exists())

    def _is_training(self, stored: Stored) -> bool:
        try:
            with self.folder.lock(key(stored.record, with_code=False), timeout=0):
                return False
        except Timeout:
            return True

    def _rivals(self, stored: Stored, wanted: Wanted, began: float) -> list[Stored] | None:
        """The main models that must move for `stored` to become one, or None if it is to stay where it is.

        All main models fit one parameter file, so another recipe's is a rival too if its seed or backbone differs.
        """
        recipe = wanted.record["recipe"]
        if not wanted.is_main or stored.folder == self.folder.path / recipe:
            return None
        rivals = [x for x in self.mains(wanted) if x.folder.name == recipe or wanted.other_settings(x.record)]
        for rival in rivals:
            if (rival.finished or rival.half_trained) and not stored.finished:
                return None
            if rival.finished and wanted.other_settings(rival.record) and not self.force:
                return None
            if rival.finished and began < rival.record["changed"] < time.time():  # another job has just reported it
                return None
        return rivals

    def _promote(self, stored: Stored, wanted: Wanted, began: float) -> None:
        rivals, own = self._rivals(stored, wanted, began), key(wanted.record, with_code=False)
        if rivals is None or any(key(x.record, with_code=False) != own and self._is_training(x) for x in rivals):
            return
        for rival in rivals:
            with writing(cell := self._free_cell(rival.record)):
                rival.folder.rename(cell)
            say(f"What was in {rival.folder} is now in {cell}.")
        with writing(main := self.folder.path / wanted.record["recipe"]):
            stored.folder = stored.folder.replace(main)
        stored.save()
