"""Loads a custom loss or lift, and checks its signature before anything trains."""

import inspect
from collections.abc import Callable

from torch import Tensor, nn

from hyplib.config import CustomLoss
from hyplib.custom_code import load_custom, with_line
from hyplib.errors import HyplibError


def load_custom_loss(name: str, loss: CustomLoss) -> Callable[[dict[str, Tensor], Tensor | None], Tensor]:
    function = load_custom(loss.function)
    try:
        inspect.signature(function).bind("batch", "curvature", **loss.settings)
    except TypeError as error:
        raise HyplibError(f"{loss.function} must take (batch, curvature) and its settings: {error}.") from error

    def term(batch: dict[str, Tensor], curvature: Tensor | None) -> Tensor:
        try:
            return function(batch, curvature, **loss.settings).reshape(())
        except Exception as error:
            raise HyplibError(
                f"Your loss {name} failed with {with_line(error)} It must return a tensor of one number, "
                f"and its batch holds: {', '.join(batch)}."
            ) from error

    return term


def load_custom_lift(lift: object) -> type[nn.Module]:
    kind = load_custom(lift)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise HyplibError("A lift of your own must be a class that inherits torch.nn.Module. Give the class itself.")
    try:
        inspect.signature(kind).bind("width")
        inspect.signature(kind.forward).bind("self", "features", "modality")
    except TypeError as error:
        raise HyplibError(f"A lift must take (features, modality), and be made from a width: {error}.") from None
    return kind
