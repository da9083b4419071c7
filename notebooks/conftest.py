"""Settings for `pytest --nbval notebooks`."""

import os
import tempfile

import pytest


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):  # a worker of pytest-xdist inherits these variables, and so shares the folder
        return
    # An empty folder for runs, so that every model is trained afresh.
    runs = tempfile.TemporaryDirectory(prefix="hyplib-nbval-")
    config.add_cleanup(runs.cleanup)
    os.environ.update(HYPLIB_RUNS=runs.name, HYPLIB_REMARKS="stderr")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # on a new machine they would be outputs that were never stored


def pytest_collectstart(collector: pytest.Collector) -> None:
    # A figure's numbers differ in their last digits between CPUs, and standard error holds progress bars.
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("application/vnd.plotly.v1+json", "stderr")
