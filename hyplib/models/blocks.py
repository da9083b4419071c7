"""Runs open_clip's and timm's transformer blocks on packed tokens, so that no work is spent on padding."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyplib.errors import HyplibError
from hyplib.models.devices import send

_CPU = Path("/proc/cpuinfo")
_AMD_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and _CPU.exists() and b"AMD" in _CPU.read_bytes()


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
        first = spots.new_zeros(int(index.max()) + 1).scatter_reduce(
            0, index.flatten(), spots, "amin", include_self=False
        )
        self.index, self.first, self.valid = (send(x, device) for x in (index, first, steps < sizes))

    def pad(self, x: Tensor) -> Tensor:
        """(tokens, width) -> (n, longest, width)"""
        return (x if self.dense else x.index_select(0, self.index.flatten())).unflatten(0, self.index.shape)

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1) if self.dense else x.flatten(0, 1).index_select(0, self.first)


class Linear(nn.Linear):
    """A large product as a 1 x 1 convolution. That goes to oneDNN, which unlike MKL uses AVX-512 on AMD too."""

    def forward(self, input: Tensor) -> Tensor:
        if not (_AMD_AVX512 and input.is_cpu and input.ndim == 2 and min(input.shape) >= 256):
            return super().forward(input)
        column = input[None, :, None].movedim(3, 1)  # (1, width, tokens, 1), with nothing copied
        return F.conv2d(column, self.weight[..., None, None], self.bias).movedim(1, 3).flatten(0, 2)


def _weight(layer: Any) -> Tensor:
    return layer.weight + layer.get_delta_weight("default") if hasattr(layer, "lora_A") else layer.weight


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
        self.drops = False  # whether its adapters have dropout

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

    def _for_one_query(self, x: Tensor, query: Tensor, layout: Layout) -> Tensor:
        """No keys or values are made: q . (K x) is (q K) . x, and a mean of the V x is V times the mean of the x."""
        query = query.unflatten(-1, (self.heads, -1))  # (n, heads, e), and x is (n, length, width)
        keys, values = (_weight(layer).unflatten(0, (self.heads, -1)) for layer in (self.k, self.v))
        offset = (query * self.k.bias.view_as(query[0])).sum(-1, keepdim=True)
        scores = (torch.einsum("nhe,hew->nhw", query, keys) @ x.mT + offset) * query.shape[-1] ** -0.5
        mean = scores.masked_fill(~layout.valid[:, None], -torch.inf).softmax(-1) @ x
        return torch.einsum("nhw,hew->nhe", mean, values).flatten(1) + self.v.bias

    def forward(self, x: Tensor, layout: Layout, causal: bool, only: Tensor | None) -> Tensor:
        def by_head(t: Tensor) -> Tensor:
            return t.unflatten(-1, (self.heads, -1)).transpose(1, 2)

        if only is not None and not (self.training and self.drops):
            query = self.q(x[only])
            with torch.autocast(x.device.type, enabled=False):  # bf16 would round a small adapter out of its weight
                mixed = self._for_one_query(layout.pad(x).float(), query.float(), layout)
            return self.out(mixed)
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
