"""One transformer block of open_clip's or timm's: its LoRA adapters, and its run on tokens without padding."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyplib.errors import HyplibError
from hyplib.models.devices import send


class Layout:
    """Where the tokens of n sequences lie in a packed (tokens, width) matrix. Only attention sees them padded."""

    def __init__(self, lengths: Sequence[int], device: torch.device, rows: Sequence[int] | None = None) -> None:
        """`rows` gives each token's packed row, sequence after sequence, when sequences share rows."""
        self.lengths = list(lengths)
        self.dense = rows is None and min(lengths) == max(lengths)
        sizes, steps = torch.tensor(self.lengths)[:, None], torch.arange(max(lengths))
        index = torch.tensor([0, *accumulate(lengths)][:-1])[:, None] + steps.minimum(sizes - 1)
        index = index if rows is None else torch.tensor(rows)[index]  # (n, longest)
        spots = torch.arange(index.numel())
        first = spots.new_zeros(int(index.max()) + 1)  # where each packed row first stands in the padded ones
        first.scatter_reduce_(0, index.flatten(), spots, "amin", include_self=False)
        self.index, self.first, self.valid = (send(x, device) for x in (index, first, steps < sizes))

    def pad(self, x: Tensor) -> Tensor:
        """(tokens, width) -> (n, longest, width)"""
        return (x if self.dense else x.index_select(0, self.index.flatten())).unflatten(0, self.index.shape)

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1) if self.dense else x.flatten(0, 1).index_select(0, self.first)


class SplitAttention(nn.Module):
    """Self-attention with q, k and v as three linear layers, since peft cannot adapt them while they are fused."""

    def __init__(self, fused: nn.Module) -> None:
        super().__init__()
        state = fused.state_dict()
        # timm's names, or open_clip's
        self.fused_prefix, self.out_name = ("qkv.", "proj") if "qkv.weight" in state else ("in_proj_", "out_proj")
        if len(state) != 4:
            raise HyplibError(f"Only plain self-attention is supported, and this model's holds {', '.join(state)}.")
        self.heads: int = fused.num_heads  # type: ignore[assignment]
        self.out: nn.Linear = getattr(fused, self.out_name)
        weights, biases = (state[self.fused_prefix + part].chunk(3) for part in ("weight", "bias"))
        self.q, self.k, self.v = map(self._linear, weights, biases)

    @staticmethod
    def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
        layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(bias)
        return layer

    def fused_state(self) -> dict[str, Tensor]:
        """The weights under the names and in the shapes of the module that this one replaced."""
        state = {}
        for part in ("weight", "bias"):
            state[self.fused_prefix + part] = torch.cat([getattr(layer, part) for layer in (self.q, self.k, self.v)])
            state[f"{self.out_name}.{part}"] = getattr(self.out, part)
        return state

    def forward(self, x: Tensor, layout: Layout, causal: bool, only: Tensor | None) -> Tensor:
        def by_head(t: Tensor) -> Tensor:
            return t.unflatten(-1, (self.heads, -1)).transpose(1, 2)

        k, v = by_head(layout.pad(self.k(x))), by_head(layout.pad(self.v(x)))
        if only is None:
            # Padding follows every real token, so the causal mask hides it. Other towers have none.
            mixed = F.scaled_dot_product_attention(by_head(layout.pad(self.q(x))), k, v, is_causal=causal)
            return self.out(layout.pack(mixed.transpose(1, 2).flatten(2)))
        mask = None if layout.dense else layout.valid[:, None, None]
        return self.out(F.scaled_dot_product_attention(by_head(self.q(x[only])[:, None]), k, v, mask).flatten(1))


def run_block(block: nn.Module, x: Tensor, layout: Layout, causal: bool, only: Tensor | None = None) -> Tensor:
    """One pre-norm block: (tokens, width) -> (tokens, width), or just the rows in `only`, one for each sequence."""
    names = ("ln_1", "ls_1", "ln_2", "ls_2") if hasattr(block, "ln_1") else ("norm1", "ls1", "norm2", "ls2")
    norm1, scale1, norm2, scale2, attention, mlp = (getattr(block, name) for name in (*names, "attn", "mlp"))
    x = (x if only is None else x[only]) + scale1(attention(norm1(x), layout, causal, only))
    return x + scale2(mlp(norm2(x)))


def add_adapters(block: nn.Module, rank: int, scale: float | None, dropout: float) -> None:
    """LoRA on q, k and v. `scale` defaults to 1 / sqrt(rank)."""
    from peft import LoraConfig, inject_adapter_in_model

    alpha = rank * (rank**-0.5 if scale is None else scale)
    settings = LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=["q", "k", "v"])
    inject_adapter_in_model(settings, block.attn)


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
