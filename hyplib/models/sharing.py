"""One copy of a backbone's weights for the many models that a run trains and scores."""

from weakref import ref

from hyplib.models.backbones import Backbone, read_backbone
from hyplib.models.conversion import State
from hyplib.models.towers import SHARED_DIGESTS

_HELD: dict[str, tuple["ref[Backbone]", State, list[int]]] = {}  # for as long as one of its models lives
_KEPT: list[Backbone | None] = []


def keep() -> None:
    """Hold the weights that are in use now until the next call, for models that are yet to be loaded."""
    _KEPT[:] = [held() for held, *_ in list(_HELD.values())]


def _versions(state: State) -> list[int]:
    return [tensor._version for tensor in state.values()]


def read_shared(name: str) -> tuple[Backbone, State]:
    """As `read_backbone`, but with the same tensors as last time, unless someone has written to them."""
    if name in _HELD:
        held, state, versions = _HELD[name]
        if (backbone := held()) and versions == _versions(state):
            return backbone, state
    backbone, state = read_backbone(name)
    if backbone.downloadable:  # a local file may be replaced at any time
        _HELD[name] = ref(backbone, lambda _: _HELD.pop(name, None)), state, _versions(state)
        SHARED_DIGESTS.update({tensor.untyped_storage(): {} for tensor in state.values()})  # each is hashed once
    return backbone, state
