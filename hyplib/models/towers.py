"""One adapter for each kind of tower. Each reads as stem, blocks, head; what is frozen is encoded once."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hyplib.errors import HyplibError
from hyplib.models.blocks import Layout, Linear, SplitAttention, run_block
from hyplib.models.cache import FeatureCache
from hyplib.models.devices import send
from hyplib.models.inputs import ImageInput, ImageReader, TextInput, TextReader, Tokenizer

KEPT_POSITIONS = 20
SHARED_DIGESTS: WeakKeyDictionary[torch.UntypedStorage, dict[Any, Any]] = WeakKeyDictionary()  # see sharing.py


class Features(NamedTuple):
    pooled: Tensor  # (n, d)
    tokens: Tensor | None = None  # (n, length, d), through the same norm and projection
    mask: Tensor | None = None  # (n, length): false for padding and for the pooled token


def stretch_positions(table: Tensor, factor: int, extrapolate: bool) -> Tensor:
    """Keep 20 rows, then put `factor` rows on the line from each old row to the next.

    CLIP continues the last slope (77 -> 248 at factor 4). SigLIP pools its last position, so it must stop on
    the old last row (64 -> 107 at factor 2).
    """
    kept, rest = table[:KEPT_POSITIONS], table[KEPT_POSITIONS:]
    following = torch.cat([rest[1:], 2 * rest[-1:] - rest[-2:-1]])
    share = torch.arange(factor, device=table.device)[:, None] / factor
    rows = ((1 - share) * rest[:, None] + share * following[:, None]).flatten(0, 1)
    return torch.cat([kept, rows if extrapolate else rows[: len(rows) - factor + 1]])


class Tower(nn.Module):
    causal = False
    pooled_position: int | None = None  # 0 or -1; None where the head reads every token

    def __init__(self, inner: Any, blocks: nn.ModuleList, stem_names: tuple[str, ...], description: str) -> None:
        super().__init__()
        self.inner: Any = inner
        self.blocks: list[Any] = list(blocks)  # a plain list: `inner` owns them
        for block in self.blocks:
            if {"ln_attn", "ln_1_kv"} & dict(block.named_children()).keys():
                raise HyplibError("Only towers of plain pre-norm blocks are supported, as in CLIP and SigLIP.")
            block.attn = SplitAttention(block.attn)
            for layer in block.modules():
                if isinstance(layer, nn.Linear):
                    layer.__class__ = Linear
        self.stem_names, self.description = stem_names, description
        self.cache = FeatureCache()
        self.kept_depth = 0  # hidden states are cached after this many blocks, which must be frozen
        self.shared_depth = 0  # a lower depth, at which other models cache theirs: ours go on from there
        self.checkpointing = False
        self.run_block: Callable[..., Tensor] = run_block
        self._digests: dict[Any, tuple[Any, bytes]] = {}

    def stem(self, items: Sequence[Any]) -> tuple[Tensor, Layout]:
        raise NotImplementedError

    def head(self, x: Tensor) -> Tensor:
        """(n, length, width) -> (n, d). Given one token alone, it gives that token's feature."""
        raise NotImplementedError

    def token_mask(self, items: Sequence[Any], length: int) -> Tensor:
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.parameters())

    @property
    def caching(self) -> bool:
        """Whether frozen layers go through the cache. A GPU runs them faster than it could fetch their output."""
        return self.cache.limit > 0 and self.device.type != "cuda"

    @property
    def batch_size(self) -> int:
        """How many items to encode at once. More would take more memory, and no less time."""
        return 8 if self.device.type == "cpu" else 128

    def stem_parameters(self) -> list[nn.Parameter]:
        return [value for name, value in self.inner.named_parameters() if name.startswith(self.stem_names)]

    def _digest(self, tensor: Tensor) -> bytes:
        """Hashed again whenever the tensor may have changed: optimisers and edits in place must miss the cache."""
        stamp = (tensor.data_ptr(), tensor._version, tensor.requires_grad)
        shared = SHARED_DIGESTS.get(tensor.untyped_storage())
        known, key = (self._digests, tensor) if shared is None else (shared, stamp[0])
        if tensor.requires_grad or key not in known or known[key][0] != stamp:
            values = tensor.detach().float().cpu().contiguous().numpy()
            known[key] = stamp, hashlib.sha256(values.data).digest()
        return known[key][1]

    def _prefix(self, stage: str, parameters: Iterable[Tensor]) -> str:
        """The start of a cache key: all that a feature depends on, apart from the input itself."""
        device = self.device.type
        precision = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        described = f"{self.description} {stage} {device} {precision} {torch.backends.cuda.matmul.fp32_precision}"
        return hashlib.sha256(described.encode() + b"".join(map(self._digest, parameters))).hexdigest()[:32]

    def output_prefix(self, stage: str = "pooled") -> str:
        adapter_scales = [block.attn.q.scaling for block in self.blocks if hasattr(block.attn.q, "scaling")]
        return self._prefix(f"{stage} {adapter_scales}", self.parameters())

    def states_prefix(self, depth: int) -> str:
        below = [parameter for block in self.blocks[:depth] for parameter in block.parameters()]
        return self._prefix("states", self.stem_parameters() + below)

    def cached(
        self, prefix: str, items: Sequence[Any], compute: Callable[[list[Any]], Iterable[Tensor]]
    ) -> list[Tensor]:
        """A matrix for each item, computing only those that the cache lacks. An empty `prefix` passes it by."""
        unique, cache = {prefix + item.key: item for item in items}, self.cache if prefix else FeatureCache(limit=0)
        found = {key: x for key, x in zip(unique, cache.get(list(unique)), strict=True) if x is not None}
        if missing := [key for key in unique if key not in found]:
            with torch.no_grad():
                slices = (missing[start : start + self.batch_size] for start in range(0, len(missing), self.batch_size))
                rows = chain.from_iterable(compute([unique[key] for key in keys]) for keys in slices)
                fresh = dict(zip(missing, rows, strict=True))
            cache.put(fresh)
            found |= fresh
        return [found[prefix + item.key].to(self.device, torch.float32) for item in items]

    def _run(self, x: Tensor, layout: Layout, blocks: Sequence[nn.Module], only: Tensor | None = None) -> Tensor:
        run = self.run_block
        if self.checkpointing and torch.is_grad_enabled():
            run = partial(checkpoint, run, use_reentrant=False)
        for block in blocks:
            x = run(block, x, layout, self.causal, only if block is blocks[-1] else None)
        return x

    def _at_depth(self, items: Sequence[Any], depth: int) -> tuple[Tensor, Layout]:
        """The packed input of block `depth`. Above the stem it comes through the cache."""

        def compute(missing: list[Any]) -> list[Tensor]:
            start = self.shared_depth if self.shared_depth < depth else 0
            x, layout = self._at_depth(missing, start)
            padded = layout.pad(self._run(x, layout, self.blocks[start:depth]))
            return [row[:length] for row, length in zip(padded, layout.lengths, strict=True)]

        if depth == 0:
            return self.stem(items)
        states = self.cached(self.states_prefix(depth), items, compute)
        return torch.cat(states), Layout([len(state) for state in states], self.device)

    def hidden(self, items: Sequence[Any], pooled_only: bool = False) -> Tensor:
        """The last block's output: (n, length, width), or (n, 1, width) if the pooled token is all that is needed."""
        depth = self.kept_depth if self.caching else 0
        (x, layout), blocks = self._at_depth(items, depth), self.blocks[depth:]
        if not pooled_only or self.pooled_position is None:
            return layout.pad(self._run(x, layout, blocks))
        only = layout.index[:, self.pooled_position]
        return (self._run(x, layout, blocks, only) if blocks else x[only])[:, None]

    def pooled(self, items: Sequence[Any]) -> Tensor:
        return self.head(self.hidden(items, pooled_only=True)).float()

    def _pooled_and_tokens(self, items: Sequence[Any]) -> Tensor:
        x = self.hidden(items)
        tokens = self.head(x.flatten(0, 1)[:, None]).unflatten(0, x.shape[:2])
        pooled = self.head(x) if self.pooled_position is None else tokens[:, self.pooled_position]
        return torch.cat([pooled[:, None], tokens], dim=1).float()

    def forward(self, items: Sequence[Any], tokens: bool = False) -> Features:
        """Features of one batch, with gradients for whatever trains."""
        stored = self.caching and self.frozen
        if stored and not tokens:
            return Features(torch.cat(self.cached(self.output_prefix(), items, self.pooled_rows)))
        if not tokens:
            return Features(self.pooled(items))
        if stored and self.kept_depth and not self.causal:
            both = torch.stack(self.cached(self.output_prefix("tokens"), items, self._pooled_and_tokens))
        else:
            both = self._pooled_and_tokens(items)
        # With one block to run, the pooled token costs little alone. A loss on it alone then has little to pass back.
        alone = self.caching and not stored and self.kept_depth == len(self.blocks) - 1
        alone = alone and self.pooled_position is not None and not self.blocks[-1].attn.drops
        pooled = self.pooled(items) if alone else both[:, 0]
        return Features(pooled, both[:, 1:], send(self.token_mask(items, both.shape[1] - 1), self.device))

    def pooled_rows(self, items: Sequence[Any]) -> Tensor:
        return self.pooled(items)[:, None]


class TextTower(Tower):
    """open_clip's text transformer: causal and pooled at the end token (CLIP), or at its last position (SigLIP)."""

    pooled_position = -1

    def __init__(self, inner: Any, tokenizer: Tokenizer, description: str) -> None:
        super().__init__(inner, inner.transformer.resblocks, ("token_embedding", "positional_embedding"), description)
        self.causal = inner.attn_mask is not None
        if (
            inner.cls_emb is not None
            or inner.use_pad_mask
            or inner.pool_type not in (("argmax", "eos") if self.causal else ("last",))
        ):
            raise HyplibError("Only text towers that pool as CLIP's or SigLIP's does are supported.")
        inner.attn_mask = None  # `run_block` masks by itself, at any length
        end_id = inner.eos_id if inner.pool_type == "eos" else None
        self.read = TextReader(tokenizer, len(inner.positional_embedding), self.causal, end_id)

    @property
    def batch_size(self) -> int:
        on_cpu, on_gpu = (128, 2048) if self.causal else (16, 512)
        return on_cpu if self.device.type == "cpu" else on_gpu

    def stretch(self, factor: int) -> None:
        table = self.inner.positional_embedding
        if factor > 1:
            if len(table) < KEPT_POSITIONS + 2:
                raise HyplibError(f"A context of {len(table)} positions is too short to stretch. Set stretch to 1.")
            stretched = stretch_positions(table.detach(), factor, extrapolate=self.causal)
            self.inner.positional_embedding = nn.Parameter(stretched, table.requires_grad)
            self.read.context = len(stretched)

    def stem(self, items: Sequence[TextInput]) -> tuple[Tensor, Layout]:
        lengths, rows = [len(item.ids) for item in items], None
        ids = np.fromiter(chain.from_iterable(item.ids for item in items), np.int64, sum(lengths))
        tokens = np.stack([ids, np.concatenate([np.arange(length) for length in lengths])])
        if self.causal and not self.training and self.device.type != "cuda":
            # Texts that begin alike have the same states up to where they part, so those are computed once.
            # A GPU computes them sooner than Python finds them.
            rows, row, prefixes = [], -1, dict[tuple[int, int, int], int]()
            for token, position in zip(*tokens.tolist(), strict=True):
                row = prefixes.setdefault((token, position, row if position else -1), len(prefixes))
                rows.append(row)
            tokens = tokens[:, np.unique(rows, return_index=True)[1]]
        token_ids, positions = send(torch.from_numpy(tokens), self.device)
        x = self.inner.token_embedding(token_ids) + self.inner.positional_embedding.index_select(0, positions)
        return x, Layout(lengths, self.device, rows)

    def head(self, x: Tensor) -> Tensor:
        x, projection = self.inner.ln_final(x[:, -1]), self.inner.text_projection
        if projection is None:
            return x
        return projection(x) if isinstance(projection, nn.Linear) else x @ projection

    def token_mask(self, items: Sequence[TextInput], length: int) -> Tensor:
        return torch.arange(length) < torch.tensor([min(item.length, len(item.ids) - 1) for item in items])[:, None]


class ImageTower(Tower):
    """open_clip's vision transformer."""

    class_tokens = 1

    def __init__(self, inner: Any, read: ImageReader, description: str) -> None:
        stem: tuple[str, ...]
        if hasattr(inner, "trunk"):
            blocks, stem = inner.trunk.blocks, ("trunk.patch_embed", "trunk.pos_embed", "trunk.norm_pre")
        else:
            blocks, stem = inner.transformer.resblocks, ("conv1", "class_embedding", "positional_embedding", "ln_pre")
            self.pooled_position = 0 if inner.pool_type == "tok" else None
        super().__init__(inner, blocks, stem, f"{description} {read}")
        self.read = read

    def embed_patches(self, pixels: Tensor) -> Tensor:
        return self.inner._embeds(pixels)

    def stem(self, items: Sequence[ImageInput]) -> tuple[Tensor, Layout]:
        pixels: list[Any] = [item.pixels for item in items]
        if any(one is None for one in pixels):
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                pixels = list(pool.map(lambda x: self.read(x.source) if x.pixels is None else x.pixels.cpu(), items))
        x = self.embed_patches(self.read.normalise(send(torch.stack(pixels), self.device)))
        return x.flatten(0, 1), Layout([x.shape[1]] * len(x), self.device)

    def head(self, x: Tensor) -> Tensor:
        return (self.inner.ln_post(x[:, 0]) if x.shape[1] == 1 else self.inner._pool(x)[0]) @ self.inner.proj

    def regions(self, items: Sequence[ImageInput]) -> Tensor:
        """(n, views, d), the whole image first. A class token cannot be aimed at a region, so here it is alone."""
        return self.pooled_rows(items)

    def token_mask(self, items: Sequence[ImageInput], length: int) -> Tensor:
        return (torch.arange(length) >= self.class_tokens).expand(len(items), -1)


class TimmImageTower(ImageTower):
    """timm's vision transformer with attention pooling, as SigLIP has it."""

    class_tokens = 0

    def embed_patches(self, pixels: Tensor) -> Tensor:
        trunk = self.inner.trunk
        return trunk.norm_pre(trunk._pos_embed(trunk.patch_embed(pixels)))

    def head(self, x: Tensor) -> Tensor:
        return self.inner.head(self.inner.trunk.forward_head(self.inner.trunk.norm(x)))

    def regions(self, items: Sequence[ImageInput]) -> Tensor:
        """The whole image, then the pooling head run on each square of a coarse grid and of a fine one."""
        x = self.hidden(items)
        side = math.isqrt(x.shape[1])
        grid, views = x.unflatten(1, (side, side)), [self.head(x)[:, None]]
        for size, stride in ((max(1, 3 * side // 7), max(1, 2 * side // 7)), (max(1, side // 7),) * 2):
            squares = grid.unfold(1, size, stride).unfold(2, size, stride).flatten(-2).flatten(0, 2).mT
            views.append(self.head(squares).unflatten(0, (len(x), -1)))
        return torch.cat(views, dim=1).float()
