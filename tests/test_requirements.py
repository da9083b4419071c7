"""Installing hyplib on Colab must leave what its kernel needs, and replace what hyplib cannot use."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
REQUIREMENTS = {x.name.replace("_", "-"): x.specifier for x in map(Requirement, PROJECT["dependencies"])}
# From pip-freeze.txt in github.com/googlecolab/backend-info, of August 2026.
COLAB = {
    # The package google-colab pins these.
    "google-auth": "2.49.0",
    "ipykernel": "6.17.1",
    "ipyparallel": "8.8.0",
    "ipython": "7.34.0",
    "jupyter-server": "2.20.0",
    "pandas": "2.2.3",
    "portpicker": "1.5.2",
    "requests": "2.32.4",
    "tornado": "6.5.7",
    # Its kernel and its widgets run on these.
    "ipywidgets": "7.7.1",
    "jupyter-client": "7.4.9",
    "traitlets": "5.7.1",
    # Its other packages are built against these.
    "numpy": "2.1.3",
    "pillow": "11.3.0",
    "protobuf": "5.29.6",
    "pyarrow": "18.1.0",
    "torch": "2.11.0",
    "torchao": "0.10.0",
    "torchvision": "0.26.0",
}


def test_colabs_versions_are_accepted():
    assert not [name for name, version in COLAB.items() if version not in REQUIREMENTS.get(name, [version])]


def test_colabs_peft_is_replaced():
    assert "0.20.0" not in REQUIREMENTS["peft"]  # beside Colab's torchao, it raises as soon as it adapts a layer
