"""One kernel for a run's notebooks, since a new one spends ten seconds on imports and on loading the weights."""

import gc
import json
from pathlib import Path
from typing import Any

from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync

from hyplib.files import digest

SHIPPED_CODE = "hyplib_code"  # the key in a notebook's metadata that `make notebooks` writes


def code_digest(notebook: dict[str, Any]) -> str:
    return digest(["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"])


def clear() -> None:
    """Runs in the kernel. It drops a notebook's variables, widgets and dtype, but keeps the backbone's weights."""
    import torch
    from IPython import get_ipython
    from ipywidgets import Widget

    from hyplib.models import sharing
    from hyplib.models.devices import release_memory

    sharing.keep()
    Widget.close_all()
    get_ipython().reset()
    torch.set_default_dtype(torch.float32)
    release_memory()
    if not gc.get_freeze_count():
        gc.freeze()  # or each collection walks all that torch and transformers have imported


class _Manager(AsyncKernelManager):
    """Remembers the client that Papermill opens, for Papermill closes only what it has started."""

    connected: Any = None

    def client(self, **options: Any) -> Any:
        self.connected = super().client(**options)
        return self.connected


class SharedKernel:
    def __init__(self) -> None:
        self.manager: _Manager | None = None

    def lend(self, source: Path) -> AsyncKernelManager | None:
        """The kernel, cleared. An edited notebook could change anything, so it gets none, and starts its own."""
        notebook = json.loads(source.read_bytes())
        as_shipped = notebook["metadata"].get(SHIPPED_CODE) == code_digest(notebook)
        if not (as_shipped and self._cleared()):
            self.close()
            self.manager = _Manager(kernel_name="python3") if as_shipped else None
        return self.manager

    def _cleared(self) -> bool:
        if not self.manager:
            return False
        self.manager.connected.stop_channels()
        client = self.manager.blocking_client()
        reply = client.execute(f"from {__name__} import clear; clear()", silent=True, reply=True, timeout=120)
        client.stop_channels()
        return reply["content"]["status"] == "ok"

    def close(self) -> None:
        if self.manager and self.manager.connected:
            self.manager.connected.stop_channels()
        if self.manager and self.manager.has_kernel:
            run_sync(self.manager.shutdown_kernel)()
