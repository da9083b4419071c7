"""Runs one of open_clip's or timm's transformer blocks on packed tokens, and adds or merges its LoRA adapters."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from open_clip.transformer import QuickGELU
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hyplib.errors import HyplibError
from hyplib.models.devices import to_device

QUICK_GELU_SLOPE = 1.702
# cuDNN's is left out. It takes about a second to plan for each new shape, and nearly every batch of texts has one.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Layout:
    """Maps n sequences between packed form, (tokens, width), and padded form, (n, longest, width).

    Only attention needs the padded form, so no other layer spends time on padding.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device, rows: Sequence[int] | None = None) -> None:
        """`rows` is for sequences that share a prefix. It lists each token's packed row, sequence after sequence."""
        self.lengths = list(lengths)
        self.dense = rows is None and min(lengths) == max(lengths)  # if so, padding and packing only reshape
        sizes = torch.tensor(self.lengths)[:, None]
        starts = torch.tensor([0, *accumulate(lengths)][:-1])[:, None]
        positions = torch.arange(max(lengths))

        # (n, longest): the packed row of each padded slot. Padding repeats a sequence's last token.
        index = starts + positions.minimum(sizes - 1)
        if rows is not None:
            index = torch.tensor(rows)[index]
        # (tokens,): the first padded slot, counted over the whole batch, of each packed row.
        slots = torch.arange(index.numel())
        first_slot = slots.new_zeros(int(index.max()) + 1)
        first_slot.scatter_reduce_(0, index.flatten(), slots, "amin", include_self=False)
        valid = positions < sizes  # (n, longest): false for padding
        self.index, self.first_slot, self.valid = (to_device(x, device) for x in (index, first_slot, valid))

    def pad(self, x: Tensor) -> Tensor:
        """(tokens, width) -> (n, longest, width)"""
        if not self.dense:
            x = x.index_select(0, self.index.flatten())
        return x.unflatten(0, self.index.shape)

    def pack(self, x: Tensor) -> Tensor:
        """(n, longest, width) -> (tokens, width)"""
        x = x.flatten(0, 1)
        return x if self.dense else x.index_select(0, self.first_slot)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    with sdpa_kernel(ATTENTION_KERNELS) if q.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)


def _run_together(layers: Sequence[Any], x: Tensor) -> Tensor:
    """The concatenated outputs of linear layers, and of their adapters if they have any, in few operations."""
    weight = torch.cat([layer.weight for layer in layers])
    bias = torch.cat([layer.bias for layer in layers])
    outputs = F.linear(x, weight, bias)
    if isinstance(layers[0], nn.Linear):
        return outputs
    down = torch.stack([layer.lora_A["default"].weight for layer in layers])  # (layers, rank, width)
    up = torch.stack([layer.lora_B["default"].weight for layer in layers])  # (layers, width, rank)
    inputs = layers[0].lora_dropout["default"](x.expand(len(layers), -1, -1))  # each adapter has its own mask
    updates = (inputs @ down.mT @ up.mT).transpose(0, 1).flatten(1)
    return outputs.add(updates, alpha=layers[0].scaling["default"])


class SplitAttention(nn.Module):
    """Self-attention with q, k and v as three linear layers, since peft cannot adapt them while they are fused."""

    def __init__(self, fused: nn.Module) -> None:
        super().__init__()
        state = fused.state_dict()
        if len(state) != 4:
            raise HyplibError(f"Only plain self-attention is supported, and this model's holds {', '.join(state)}.")
        is_timm = "qkv.weight" in state  # or else it is open_clip's
        self.fused_prefix = "qkv." if is_timm else "in_proj_"
        self.out_name = "proj" if is_timm else "out_proj"
        self.heads: int = fused.num_heads  # type: ignore[assignment]
        self.out: nn.Linear = getattr(fused, self.out_name)
        weights = state[self.fused_prefix + "weight"].chunk(3)
        biases = state[self.fused_prefix + "bias"].chunk(3)
        self.q, self.k, self.v = map(self._linear, weights, biases)

    @staticmethod
    def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
        layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        layer.weight = nn.Parameter(weight)
        layer.bias = nn.Parameter(bias)
        return layer

    def fused_state(self) -> dict[str, Tensor]:
        """The weights under the names and in the shapes of the module that this one replaced."""
        state = {}
        for part in ("weight", "bias"):
            state[self.fused_prefix + part] = torch.cat([getattr(layer, part) for layer in (self.q, self.k, self.v)])
            state[f"{self.out_name}.{part}"] = getattr(self.out, part)
        return state

    def _padded_kvq(self, x: Tensor, layout: Layout) -> Sequence[Tensor]:
        layers = self.k, self.v, self.q  # in another order, a seed would give adapters other dropout masks
        if x.is_cuda:  # a GPU is limited by how fast Python launches its kernels
            return layout.pad(_run_together(layers, x)).chunk(3, dim=-1)
        return [layout.pad(layer(x)) for layer in layers]

    def forward(self, x: Tensor, layout: Layout, causal: bool, output_rows: Tensor | None) -> Tensor:
        """The arguments and shapes are those of `run_block`."""

        def split_heads(padded: Tensor) -> Tensor:
            """(n, length, width) -> (n, heads, length, width / heads)"""
            return padded.unflatten(-1, (self.heads, -1)).transpose(1, 2)

        if output_rows is None:
            k, v, q = map(split_heads, self._padded_kvq(x, layout))
            # Padding comes after the real tokens, so the causal mask hides it. Other towers' inputs have one length.
            attended = _attend(q, k, v, causal=causal)
            return self.out(layout.pack(attended.transpose(1, 2).flatten(2)))
        # A causal tower pools its last token, which attends to the whole sequence, so only padding is masked.
        mask = None if layout.dense else layout.valid[:, None, None]
        k = split_heads(layout.pad(self.k(x)))
        v = split_heads(layout.pad(self.v(x)))
        q = split_heads(self.q(x[output_rows])[:, None])
        return self.out(_attend(q, k, v, mask).flatten(1))


def _run_norm(norm: Any, x: Tensor) -> Tensor:
    """`norm(x)`. CUDA's autocast would copy a bf16 input to float32 and back, though the kernel sums in float32."""
    if not (x.is_cuda and x.dtype == torch.bfloat16 and isinstance(norm, nn.LayerNorm)):
        return norm(x)
    with torch.autocast("cuda", enabled=False):
        return F.layer_norm(x, norm.normalized_shape, norm.weight.bfloat16(), norm.bias.bfloat16(), norm.eps)


def _run_mlp(mlp: Any, x: Tensor) -> Tensor:
    """`mlp(x)`, with QuickGELU as one operation in place of three: x sigmoid(s x) = silu(s x) / s."""
    if not isinstance(getattr(mlp, "gelu", None), QuickGELU):
        return mlp(x)
    hidden = torch.addmm(QUICK_GELU_SLOPE * mlp.c_fc.bias, x, mlp.c_fc.weight.T, alpha=QUICK_GELU_SLOPE)
    return torch.addmm(mlp.c_proj.bias, F.silu(hidden), mlp.c_proj.weight.T, alpha=1 / QUICK_GELU_SLOPE)


def run_block(block: nn.Module, x: Tensor, layout: Layout, causal: bool, output_rows: Tensor | None = None) -> Tensor:
    """Run one pre-norm block on packed tokens: (tokens, width) -> (tokens, width).

    With `output_rows`, which holds the packed row of each sequence's pooled token, it computes just those: (n, width).
    """
    is_open_clip = hasattr(block, "ln_1")  # or else it is timm's
    names = ("ln_1", "ls_1", "ln_2", "ls_2") if is_open_clip else ("norm1", "ls1", "norm2", "ls2")
    norm1, scale1, norm2, scale2, attention, mlp = (getattr(block, name) for name in (*names, "attn", "mlp"))
    residual = x if output_rows is None else x[output_rows]
    x = residual + scale1(attention(_run_norm(norm1, x), layout, causal, output_rows))
    return x + scale2(_run_mlp(mlp, _run_norm(norm2, x)))


def add_adapters(block: nn.Module, rank: int, scale: float | None, dropout: float) -> None:
    """Add LoRA adapters to the block's q, k and v. `scale` defaults to 1 / sqrt(rank)."""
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
