"""Ranks from scores, a block at a time. A tie or a NaN always counts against the right answer."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

# Equal vectors can score a few roundings apart in different places of a matrix product, so near-ties are ties.
TIE = 1e-6


class Scores(Protocol):
    """A (queries, gallery) matrix, higher for closer, that is never held whole."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def block(self, rows: slice, columns: slice) -> Tensor: ...

    def pairs(self, rows: Tensor, columns: Tensor) -> Tensor: ...


def paired_products(left: Tensor, right: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    parts = zip(rows.split(1024), columns.split(1024), strict=True)
    return torch.cat([(left[i] * right[j]).sum(-1) for i, j in parts])


class Products:
    def __init__(self, queries: Tensor, gallery: Tensor) -> None:
        self.queries, self.gallery, self.shape = queries, gallery, (len(queries), len(gallery))

    def block(self, rows: slice, columns: slice) -> Tensor:
        return self.queries[rows] @ self.gallery[columns].T

    def pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        return paired_products(self.queries, self.gallery, rows, columns)


def to_beat(scores: Tensor) -> Tensor:
    """What a rival must score less than to lose to `scores`."""
    return scores - TIE * scores.abs().clamp_min(1)


def _spans(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


def _matches(numbers: Tensor, ascending: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """Each i and order[j] for which numbers[i] equals ascending[j]."""
    first, end = (torch.searchsorted(ascending, numbers, right=right) for right in (False, True))
    i = torch.repeat_interleave(counts := end - first)
    return i, order[torch.arange(len(i)) + (end - counts.cumsum(0))[i]]


def _blocks(
    shape: tuple[int, int], size: int, rows: Tensor, columns: Tensor, kinds: tuple[Tensor, Tensor] | None
) -> Iterator[tuple[slice, slice, tuple[Tensor, Tensor] | None]]:
    """Each block of the matrix with the places of its right pairs in it, or None if it has none."""
    row_kinds, column_kinds = (kind.cpu() for kind in kinds or map(torch.arange, shape))
    limit = int(max(columns.max(), column_kinds.max())) + 1
    pairs = (rows * limit + columns).cpu().unique()
    rows, columns = pairs // limit, pairs % limit
    strips = [(across, column_kinds[across].sort()) for across in _spans(shape[1], size)]
    for down in _spans(shape[0], size):
        distinct, in_order = row_kinds[down].unique(), row_kinds[down].sort()
        row, column = _matches(distinct, rows, columns)
        wanted = torch.zeros(limit, dtype=torch.bool).index_fill_(0, column, True).index_select(0, column_kinds)
        with_right = set((wanted.nonzero()[:, 0] // size).unique_consecutive().tolist())
        for number, (across, strip) in enumerate(strips):
            if number not in with_right:
                yield down, across, None
                continue
            pair, j = _matches(column, *strip)
            at, i = _matches(distinct[row[pair]], *in_order)
            yield down, across, (i, j[at])


def first_hit_ranks(
    scores: Scores, rows: Tensor, columns: Tensor, kinds: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """How many wrong items stand ahead of the best right one: for each query, and for each gallery item.

    (`rows`, `columns`) lists the right pairs. If `kinds` numbers the queries and the gallery's items, it lists the
    right pairs of those numbers, so that a caption which n photos share takes n pairs and not n squared.
    """
    n, m = scores.shape
    corner = scores.block(slice(0, 1), slice(0, 1))
    size = 1024 if corner.is_cpu else 8192
    row_best, column_best = corner.new_full((n,), -math.inf), corner.new_full((m,), -math.inf)
    for down, across, right in _blocks((n, m), size, rows, columns, kinds):
        if right is not None:
            # `scores.pairs` would be cheaper, but it rounds differently, so a copy of a right item might not tie.
            found = scores.block(down, across)[right].nan_to_num(nan=-math.inf, neginf=-math.inf)
            row_best[down].scatter_reduce_(0, right[0].to(corner.device), found, "amax")
            column_best[across].scatter_reduce_(0, right[1].to(corner.device), found, "amax")
    row_bar, column_bar = to_beat(row_best), to_beat(column_best)
    # Take away the right items and those that clearly lose. Whatever else there is, a NaN included, stands ahead.
    row_ranks, column_ranks = (corner.new_full((count,), most, dtype=torch.long) for count, most in ((n, m), (m, n)))
    loses = corner.new_empty(0)  # summing floats is several times faster than summing booleans
    for down, across, right in _blocks((n, m), size, rows, columns, kinds):
        block = scores.block(down, across)
        if right is not None:
            block[right] = -math.inf
        row_ranks[down] -= torch.lt(block, row_bar[down, None], out=loses.resize_as_(block)).sum(1).long()
        column_ranks[across] -= block.lt_(column_bar[across]).sum(0).long()
    by_row, by_column = (
        ranks.float().where(bar.isfinite(), math.inf).cpu()
        for ranks, bar in ((row_ranks, row_bar), (column_ranks, column_bar))
    )
    return by_row, by_column


def target_positions(
    scores: Scores, targets: Sequence[Sequence[int]], excluded: Sequence[int | None]
) -> Iterator[Tensor]:
    """For each query, where its right items stand in its ranking, from 1 and ascending."""
    n, m = scores.shape
    for down in _spans(n, max(1, 2**24 // m)):
        for row, right, left_out in zip(
            scores.block(down, slice(0, m)).cpu(), targets[down], excluded[down], strict=True
        ):
            wrong = torch.ones(m, dtype=torch.bool)
            wrong[[*right, *([] if left_out is None else [left_out])]] = False
            bars = to_beat(row[list(right)].nan_to_num(nan=-math.inf, neginf=-math.inf)).sort().values
            # Each rival is placed among the few bars, which is cheaper than sorting the gallery.
            reached = torch.bucketize(row[wrong].nan_to_num(nan=math.inf), bars, right=True)
            ahead = reached.bincount(minlength=len(bars) + 1).flip(0).cumsum(0)[:-1]
            yield (ahead + torch.arange(1, len(bars) + 1)).double().where(bars.flip(0).isfinite(), math.inf)


def average_precision(positions: Tensor, cutoff: int | None = None) -> float:
    """Mean precision at the right items. With a `cutoff` k the sum over the top k is divided by min(k, right items)."""
    precisions = torch.arange(1, len(positions) + 1) / positions
    if cutoff is None:
        return precisions.mean().item()
    return precisions[positions <= cutoff].sum().item() / min(cutoff, len(positions))
