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


def first_hit_ranks(scores: Scores, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """How many wrong items stand ahead of the best right one: for each query, and for each gallery item.

    (`rows`, `columns`) lists each right pair once. One pass over the matrix serves both directions.
    """
    n, m = scores.shape
    right = scores.pairs(rows, columns).nan_to_num(nan=-math.inf, neginf=-math.inf)
    rows, columns = rows.to(right.device), columns.to(right.device)
    row_bar, column_bar = (
        to_beat(right.new_full((size,), -math.inf).scatter_reduce(0, index, right, "amax"))
        for size, index in ((n, rows), (m, columns))
    )
    # Count the wrong items that clearly lose. Whatever else there is, a NaN included, stands ahead.
    row_ranks, column_ranks = m - rows.bincount(minlength=n), n - columns.bincount(minlength=m)
    size = 1024 if right.device.type == "cpu" else 8192
    for down in _spans(n, size):
        here = (rows >= down.start) & (rows < down.stop)
        local_rows, local_columns = rows[here] - down.start, columns[here]
        for across in _spans(m, size):
            block = scores.block(down, across)
            inside = (local_columns >= across.start) & (local_columns < across.stop)
            block[local_rows[inside], local_columns[inside] - across.start] = math.inf
            loses = torch.empty_like(block)  # summing floats is several times faster than summing booleans
            row_ranks[down] -= torch.lt(block, row_bar[down, None], out=loses).sum(1).long()
            column_ranks[across] -= torch.lt(block, column_bar[across], out=loses).sum(0).long()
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
