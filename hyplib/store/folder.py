"""A run folder's locks and files. hyplib replaces only files that it wrote, which it knows by their checksums."""

import os
import platform
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import yaml

from hyplib import __version__
from hyplib.config import Config
from hyplib.errors import HyplibError
from hyplib.files import FORMAT, atomic, json_hash, locked, write_text
from hyplib.store import format1

PARAMS = "params.yaml"
ENVIRONMENT = "environment.json"
RESULTS = "results.json"
REPORT = "report.html"
CHECKSUMS = "hyplib-checksums.txt"
LIBRARIES = ("torch", "open_clip_torch", "transformers", "peft", "accelerate")


def run_folder(config: Config) -> Path:
    if config.out:
        return Path(config.out).expanduser()
    # JupyterLab starts a kernel in notebooks/, and should find the same runs as the command line does.
    here = Path("..") if Path.cwd().name == "notebooks" else Path()
    return Path(os.environ.get("HYPLIB_RUNS") or here / "runs") / config.name


def as_yaml(config: Config) -> str:
    values = {key: value for key, value in config.plain().items() if key not in ("out", "force", "keep")}
    return f"# hyplib parameters, format {FORMAT}\n{yaml.safe_dump(values, sort_keys=False)}"


def environment(device: str) -> dict[str, object]:
    versions = {"hyplib": __version__, "python": platform.python_version()}
    versions |= {library: version(library) for library in LIBRARIES}
    return {"device": device, "system": f"{platform.system()} on {platform.machine()}", "versions": versions}


def _checksum(path: Path) -> str:
    """The hash of a file's lines, so that git's change of line endings does not count. For a folder, its name."""
    return path.name if path.is_dir() else json_hash(path.read_text("utf-8", "surrogateescape").splitlines())


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def lock(self, name: str) -> AbstractContextManager[None]:
        return locked(self.path / ".locks" / f"{name}.lock")

    def _known_checksums(self) -> list[str]:
        if (self.path / CHECKSUMS).is_file():
            return (self.path / CHECKSUMS).read_text("utf-8").split()
        return list(map(_checksum, format1.written_files(self.path))) if (self.path / PARAMS).is_file() else []

    def require_replaceable(self, *names: str) -> None:
        """Refuse if any of these files exists, and is not as hyplib wrote it."""
        present = [self.path / name for name in names if (self.path / name).exists()]
        known = self._known_checksums() if present else []
        for path in present:
            if _checksum(path) not in known:
                cause = "hyplib would replace it, but did not write it, or it has been edited since"
                raise HyplibError(f"{path} is in the way: {cause}. Move it, or choose another run folder as `out`.")

    def _add_checksum(self, checksum: str) -> None:
        known = self._known_checksums()
        if checksum not in known or not (self.path / CHECKSUMS).is_file():
            write_text(self.path / CHECKSUMS, "\n".join([*known, checksum]) + "\n")

    def write(self, name: str, contents: str | bytes) -> None:
        data = contents.encode(errors="surrogateescape") if isinstance(contents, str) else contents
        checksum = json_hash(data.decode(errors="surrogateescape").splitlines())
        if not (self.path / name).is_file() or _checksum(self.path / name) != checksum:
            with self.lock("files"):
                self.require_replaceable(name)
                self._add_checksum(checksum)  # first, or a kill could leave a file that hyplib does not recognise
                with atomic(self.path / name) as partial:
                    partial.write_bytes(data)

    def subfolder(self, name: str) -> Path:
        """A folder of generated files, any of which may be replaced."""
        with self.lock("files"):
            self.require_replaceable(name)
            self._add_checksum(name)
        (self.path / name).mkdir(exist_ok=True)
        return self.path / name
