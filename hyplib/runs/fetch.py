"""`hyplib fetch`: the public data and the weights that a parameter file needs."""

from pathlib import Path

from hyplib.config import Config
from hyplib.data.downloads.public_sets import downloads_for, fetch, provides
from hyplib.data.readers import protocol_of
from hyplib.models.loading import load
from hyplib.runs.preflight import missing_weights, needs, sources_of
from hyplib.runs.run import Run


def fetch_inputs(config: Config, sizes_only: bool = False) -> None:
    """Name what must be got by hand, and download the rest."""
    run = Run(config)
    jobs, benchmarks, backbones = needs(run, everything=True)
    publishers: dict[Path, str] = {}
    for source in sources_of(run, jobs, benchmarks):
        paths = [*source.paths().values(), *(source.also or ())]
        publishers |= dict.fromkeys(map(Path, paths), protocol_of(source).publisher)
    chosen = downloads_for(run.data.root, publishers)
    for path, publisher in publishers.items():
        if not path.exists() and not any(provides(download, run.data.root, path) for download in chosen):
            print(f"By hand: {path}" + (f", from {publisher}" if publisher else ""))
    for name in dict.fromkeys([config.backbone, *backbones]):
        if lacking := missing_weights(name):
            print(f"By hand: {lacking}")
        elif not sizes_only:
            load(name, "cpu")
            print(f"{name} is ready")
    fetch(run.data.root, chosen, sizes_only)
