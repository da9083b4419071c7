"""Chooses what trains: LoRA through peft, or the weights themselves, in all layers or the top ones."""

from torch import nn

from hyplib.errors import HyplibError
from hyplib.models.towers import Tower


def adapt(tower: Tower, layers: int | None, rank: int | None, scale: float | None = None, dropout: float = 0.0) -> None:
    """Make the top `layers` blocks trainable (None: all), by LoRA on q, k and v or, with no `rank`, in full.

    Full tuning also trains the head, and with `layers` None the stem. `scale` defaults to 1 / sqrt(rank).
    """
    depth = len(tower.blocks)
    if layers is not None and layers > depth:
        raise HyplibError(f"layers is {layers}, but the tower has {depth}. Lower it, or set it to null for all.")
    tower.kept_depth = 0 if layers is None else depth - layers
    if rank is None:
        tower.requires_grad_(True)
        below = [parameter for block in tower.blocks[: tower.kept_depth] for parameter in block.parameters()]
        for parameter in [] if layers is None else tower.stem_parameters() + below:
            parameter.requires_grad_(False)
        for module in tower.modules():  # other models may share these weights
            for name, parameter in module.named_parameters(recurse=False):
                if parameter.requires_grad:
                    setattr(module, name, nn.Parameter(parameter.detach().clone()))
        return

    from peft import LoraConfig, inject_adapter_in_model

    alpha = rank * (rank**-0.5 if scale is None else scale)
    settings = LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=["q", "k", "v"])
    for block in tower.blocks[tower.kept_depth :]:
        inject_adapter_in_model(settings, block.attn)
        block.attn.drops = dropout > 0


def merge_adapters(model: nn.Module) -> None:
    """Fold every adapter into its layer and freeze the model."""
    for module in list(model.modules()):
        for name, layer in list(module.named_children()):
            if hasattr(layer, "base_layer"):
                base = layer.get_base_layer()  # type: ignore[operator]
                base.weight = nn.Parameter(base.weight + layer.get_delta_weight("default"))  # type: ignore[operator]
                setattr(module, name, base)
                vars(module).pop("peft_config", None)
    model.requires_grad_(False).eval()
