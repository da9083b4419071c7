"""The text and image encoders, called towers, which wrap open_clip's and timm's modules.

A tower runs in three stages: the *stem* embeds tokens or patches, the transformer *blocks* follow, and the *head*
pools and projects. Since the stages are separate, a tower can start from cached hidden states.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hyplib.errors import HyplibError
from hyplib.models.blocks import Layout, SplitAttention, add_adapters, run_block
from hyplib.models.devices import to_device
from hyplib.models.inputs import ImageInput, ImageReader, TextInput, TextReader, Tokenizer

KEPT_POSITIONS = 20  # the first position embeddings, which stretching leaves as they are


class States(NamedTuple):
    """The hidden states of a batch, part of the way through a tower."""

    x: Tensor  # (tokens, width), packed
    layout: Layout
    depth: int = 0  # how many blocks it has passed


class Features(NamedTuple):
    """The output of a tower."""

    pooled: Tensor  # (n, d)
    tokens: Tensor | None = None  # (n, length, d), after the same norm and projection as `pooled`
    mask: Tensor | None = None  # (n, length): false for padding and for the pooled token


def stretch_positions(table: Tensor, factor: int, extrapolate: bool) -> Tensor:
    """Lengthen a table of position embeddings by linear interpolation.

    The first 20 rows are kept. Each later row becomes `factor` rows, on the line from it to the next.

    CLIP will `extrapolate` past the last row (77 -> 248 at factor 4). SigLIP pools its last position, so its table
    must end on the old last row (64 -> 107 at factor 2).
    """
    kept, rest = table[:KEPT_POSITIONS], table[KEPT_POSITIONS:]
    following = torch.cat([rest[1:], 2 * rest[-1:] - rest[-2:-1]])
    fraction = torch.arange(factor, device=table.device)[:, None] / factor
    rows = ((1 - fraction) * rest[:, None] + fraction * following[:, None]).flatten(0, 1)
    return torch.cat([kept, rows if extrapolate else rows[: len(rows) - factor + 1]])


class Tower(nn.Module):
    """The base class of the towers. `inner` is open_clip's module, and a subclass's `read` prepares its inputs."""

    causal = False
    pooled_position: int | None = None  # 0 or -1; None if the head pools over all tokens

    def __init__(self, inner: Any, blocks: nn.ModuleList, stem_names: tuple[str, ...], description: str) -> None:
        super().__init__()
        self.inner: Any = inner
        self.blocks: list[Any] = list(blocks)  # a plain list, since `inner` has registered them already
        for block in self.blocks:
            if {"ln_attn", "ln_1_kv"} & dict(block.named_children()).keys():
                raise HyplibError("Only towers of plain pre-norm blocks are supported, as in CLIP and SigLIP.")
            block.attn = SplitAttention(block.attn)
        self.stem_names = stem_names  # the prefixes of the stem's parameter names
        self.description = description  # the settings that affect its output, for cache keys and fingerprints
        self.checkpointing = False  # whether to use activation checkpointing
        self.run_block: Callable[..., Tensor] = run_block  # the trainer may swap in a compiled version

    def stem(self, items: Sequence[Any]) -> States:
        """Embed a batch of inputs, ready for the first block."""
        raise NotImplementedError

    def run_blocks(self, states: States, stop: int | None = None, output_rows: Tensor | None = None) -> States:
        """Run the blocks from `states.depth` up to `stop`. Given `output_rows`, the last computes only those rows."""
        blocks = self.blocks[states.depth : stop]
        run = self.run_block
        if self.checkpointing and torch.is_grad_enabled():
            run = partial(checkpoint, run, use_reentrant=False)
        x = states.x
        for block in blocks:
            x = run(block, x, states.layout, self.causal, output_rows if block is blocks[-1] else None)
        if not blocks and output_rows is not None:
            x = x[output_rows]
        return States(x, states.layout, states.depth + len(blocks))

    def head(self, x: Tensor) -> Tensor:
        """Pool and project: (n, length, width) -> (n, d). A sequence of one token gives that token's feature."""
        raise NotImplementedError

    def token_mask(self, items: Sequence[Any], length: int) -> Tensor:
        """The `mask` of `Features`, on the CPU: (n, length)."""
        raise NotImplementedError

    def forward(self, items: Sequence[Any], tokens: bool = False, start: States | None = None) -> Features:
        """Encode one batch. With `tokens`, each token gets a feature too. `start` skips to known hidden states."""
        start = start or self.stem(items)
        if not tokens:
            return Features(self._pooled(start))
        x = start.layout.pad(self.run_blocks(start).x)
        single_tokens = x.flatten(0, 1)[:, None]  # (n * length, 1, width)
        token_features = self.head(single_tokens).unflatten(0, x.shape[:2]).float()
        if self.pooled_position is None:
            pooled = self.head(x).float()
        elif start.depth == len(self.blocks) - 1:
            # With one block to run, a second pass for the pooled token is cheap, and a loss on that token then does
            # not backpropagate through the features of all the others.
            pooled = self._pooled(start)
        else:
            pooled = token_features[:, self.pooled_position]
        return Features(pooled, token_features, to_device(self.token_mask(items, x.shape[1]), self.device))

    def _pooled(self, start: States) -> Tensor:
        """The pooled features alone: (n, d). If the head reads one token, the last block computes no others."""
        if self.pooled_position is None:
            return self.head(start.layout.pad(self.run_blocks(start).x)).float()
        pooled_rows = start.layout.index[:, self.pooled_position]
        return self.head(self.run_blocks(start, output_rows=pooled_rows).x[:, None]).float()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.parameters())

    @property
    def batch_size(self) -> int:
        """How many items to encode at once. More would take more memory, and no less time."""
        return 8 if self.device.type == "cpu" else 128

    def parameters_below(self, depth: int) -> list[nn.Parameter]:
        """The parameters of the stem and of the first `depth` blocks."""
        stem = [value for name, value in self.inner.named_parameters() if name.startswith(self.stem_names)]
        return stem + [value for block in self.blocks[:depth] for value in block.parameters()]

    def adapt(self, layers: int | None, rank: int | None, scale: float | None = None, dropout: float = 0.0) -> None:
        """Make the top `layers` blocks trainable (None: all), by LoRA or, with no `rank`, in full.

        Full tuning also trains the head, and with `layers` None the stem.
        """
        if layers is not None and layers > len(self.blocks):
            fix = "Lower it, or set it to null for all."
            raise HyplibError(f"layers is {layers}, but the tower has {len(self.blocks)}. {fix}")
        first = 0 if layers is None else len(self.blocks) - layers
        if rank is not None:
            for block in self.blocks[first:]:
                add_adapters(block, rank, scale, dropout)
            return
        frozen = set() if layers is None else set(self.parameters_below(first))
        for module in self.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if parameter not in frozen:
                    # Train a copy, since other models may share these weights.
                    setattr(module, name, nn.Parameter(parameter.detach().clone()))


def _shared_prefix_rows(token_ids: list[int], positions: list[int]) -> list[int]:
    """Give each token of concatenated texts a packed row. Tokens share a row if their texts agree up to there."""
    row_by_prefix: dict[tuple[int, int, int], int] = {}
    rows: list[int] = []
    for token_id, position in zip(token_ids, positions, strict=True):
        previous_row = rows[-1] if position > 0 else -1  # it stands for all of the text before this token
        rows.append(row_by_prefix.setdefault((token_id, position, previous_row), len(row_by_prefix)))
    return rows


class TextTower(Tower):
    """open_clip's text transformer: causal and pooled at the end token (CLIP), or at its last position (SigLIP)."""

    pooled_position = -1

    def __init__(self, inner: Any, tokenizer: Tokenizer, description: str) -> None:
        super().__init__(inner, inner.transformer.resblocks, ("token_embedding", "positional_embedding"), description)
        self.causal = inner.attn_mask is not None
        supported_pool_types = ("argmax", "eos") if self.causal else ("last",)
        if inner.cls_emb is not None or inner.use_pad_mask or inner.pool_type not in supported_pool_types:
            raise HyplibError("Only text towers that pool as CLIP's or SigLIP's does are supported.")
        inner.attn_mask = None  # `run_block` applies its own causal mask, which fits any context length
        end_id = inner.eos_id if inner.pool_type == "eos" else None
        self.read = TextReader(tokenizer, len(inner.positional_embedding), self.causal, end_id)

    @property
    def batch_size(self) -> int:
        on_cpu, on_gpu = (128, 2048) if self.causal else (16, 512)
        return on_cpu if self.device.type == "cpu" else on_gpu

    def stretch(self, factor: int) -> None:
        """Lengthen the context, in place, with `stretch_positions`."""
        table = self.inner.positional_embedding
        if factor > 1:
            if len(table) < KEPT_POSITIONS + 2:
                raise HyplibError(f"A context of {len(table)} positions is too short to stretch. Set stretch to 1.")
            stretched = stretch_positions(table.detach(), factor, extrapolate=self.causal)
            self.inner.positional_embedding = nn.Parameter(stretched, table.requires_grad)
            self.read.context = len(stretched)

    def stem(self, items: Sequence[TextInput]) -> States:
        lengths = [len(item.ids) for item in items]
        ids = np.fromiter(chain.from_iterable(item.ids for item in items), np.int64, sum(lengths))
        tokens = np.stack([ids, np.concatenate([np.arange(length) for length in lengths])])  # ids and positions
        rows = None
        # Under a causal mask, texts with a common prefix have the same states there, so those are computed once.
        # On a GPU, finding the prefixes in Python would take longer than it saves.
        if self.causal and not self.training and self.device.type != "cuda":
            rows = _shared_prefix_rows(*tokens.tolist())
            _, first_occurrences = np.unique(rows, return_index=True)
            tokens = tokens[:, first_occurrences]
        token_ids, positions = to_device(torch.from_numpy(tokens), self.device)
        x = self.inner.token_embedding(token_ids) + self.inner.positional_embedding.index_select(0, positions)
        return States(x, Layout(lengths, self.device, rows))

    def head(self, x: Tensor) -> Tensor:
        x = self.inner.ln_final(x[:, -1])
        projection = self.inner.text_projection
        if projection is None:
            return x
        return projection(x) if isinstance(projection, nn.Linear) else x @ projection

    def token_mask(self, items: Sequence[TextInput], length: int) -> Tensor:
        counts = [min(item.length, len(item.ids) - 1) for item in items]  # the last position is the pooled token
        return torch.arange(length) < torch.tensor(counts)[:, None]


class PatchProjection(nn.Conv2d):
    """The patch embedding's convolution as a matrix product, since cuDNN would round float32 inputs to TF32."""

    def forward(self, pixels: Tensor) -> Tensor:
        """(n, 3, height, width) -> (n, channels, rows, columns)"""
        height, width = self.kernel_size
        patches = pixels.unfold(2, height, height).unfold(3, width, width)  # (n, 3, rows, columns, height, width)
        patches = patches.permute(0, 2, 3, 1, 4, 5).flatten(3)
        return F.linear(patches, self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


class ImageTower(Tower):
    """open_clip's vision transformer."""

    class_tokens = 1

    def __init__(self, inner: Any, read: ImageReader, description: str) -> None:
        stem_names: tuple[str, ...]
        if hasattr(inner, "trunk"):  # a timm model
            blocks = inner.trunk.blocks
            stem_names = ("trunk.patch_embed", "trunk.pos_embed", "trunk.norm_pre")
        else:
            blocks = inner.transformer.resblocks
            stem_names = ("conv1", "class_embedding", "positional_embedding", "ln_pre")
            self.pooled_position = 0 if inner.pool_type == "tok" else None
        super().__init__(inner, blocks, stem_names, f"{description} {read}")
        self.read = read
        for module in inner.modules():
            if type(module) is nn.Conv2d and module.stride == module.kernel_size and module.padding == (0, 0):
                module.__class__ = PatchProjection

    def embed_patches(self, pixels: Tensor) -> Tensor:
        return self.inner._embeds(pixels)

    def stem(self, items: Sequence[ImageInput]) -> States:
        pixels: list[Any] = [item.pixels for item in items]
        if any(item.pixels is None for item in items):
            pixels = [self.read(item.source) if item.pixels is None else item.pixels.cpu() for item in items]
        x = self.embed_patches(self.read.normalise(to_device(torch.stack(pixels), self.device)))
        return States(x.flatten(0, 1), Layout([x.shape[1]] * len(x), self.device))

    def head(self, x: Tensor) -> Tensor:
        pooled = self.inner.ln_post(x[:, 0]) if x.shape[1] == 1 else self.inner._pool(x)[0]
        return pooled @ self.inner.proj

    def token_mask(self, items: Sequence[ImageInput], length: int) -> Tensor:
        return (torch.arange(length) >= self.class_tokens).expand(len(items), -1)


class TimmImageTower(ImageTower):
    """timm's vision transformer with attention pooling, as in SigLIP."""

    class_tokens = 0

    def embed_patches(self, pixels: Tensor) -> Tensor:
        trunk = self.inner.trunk
        return trunk.norm_pre(trunk._pos_embed(trunk.patch_embed(pixels)))

    def head(self, x: Tensor) -> Tensor:
        return self.inner.head(self.inner.trunk.forward_head(self.inner.trunk.norm(x)))
