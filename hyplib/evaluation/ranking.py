"""Ranks from scores, a block at a time. A tie or a NaN always counts against the right answer."""

import math
from collections import Counter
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


class Products:
    def __init__(self, queries: Tensor, gallery: Tensor) -> None:
        self.queries, self.gallery, self.shape = queries, gallery, (len(queries), len(gallery))

    def block(self, rows: slice, columns: slice) -> Tensor:
        return self.queries[rows] @ self.gallery[columns].T

    def pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        parts = zip(rows.split(1024), columns.split(1024), strict=True)
        return torch.cat([(self.queries[i] * self.gallery[j]).sum(-1) for i, j in parts])


class FirstCopyWins:
    """Scores in which a text loses narrowly to each earlier text that equals it.

    A benchmark's reference code sorts its scores, and so credits one of two equal texts. Other ties stay wrong.
    """

    def __init__(self, scores: Scores, texts: Sequence[str]) -> None:
        seen, copies = Counter[str](), []
        for text in texts:
            copies.append(seen[text])
            seen[text] += 1
        self.scores, self.shape, self.copies = scores, scores.shape, torch.tensor(copies)

    def _lowered(self, scores: Tensor, copies: Tensor) -> Tensor:
        return scores - 4 * TIE * copies.to(scores.device) * scores.abs().clamp_min(1)

    def block(self, rows: slice, columns: slice) -> Tensor:
        return self._lowered(self.scores.block(rows, columns), self.copies[rows, None])

    def pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self._lowered(self.scores.pairs(rows, columns), self.copies[rows.cpu()])


def to_beat(scores: Tensor) -> Tensor:
    """What a rival must score less than to lose to `scores`."""
    return scores - TIE * scores.abs().clamp_min(1)


def spans(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


def _among(numbers: Tensor, chosen: Tensor, limit: int) -> Tensor:
    """`torch.isin` for numbers below `limit`, without its sort."""
    return numbers.new_zeros(limit, dtype=torch.bool).index_fill_(0, chosen, True).index_select(0, numbers)


def _blocks(
    shape: tuple[int, int], rows: Tensor, columns: Tensor, kinds: tuple[Tensor, Tensor] | None
) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Each block of the matrix with the mask of its right pairs, or None if it has none."""
    row_kinds, column_kinds = (kind.to(rows.device) for kind in kinds or map(torch.arange, shape))
    size = 1024 if rows.device.type == "cpu" else 8192
    limit = int(torch.cat([rows, columns, row_kinds, column_kinds]).max()) + 1
    strips = [(across, column_kinds[across].unique(return_inverse=True)) for across in spans(shape[1], size)]
    for down in spans(shape[0], size):
        distinct_rows, row_of = row_kinds[down].unique(return_inverse=True)
        here = _among(rows, distinct_rows, limit)
        local_rows, local_columns = torch.searchsorted(distinct_rows, rows[here]), columns[here]
        with_right = set((_among(column_kinds, local_columns, limit).nonzero()[:, 0] // size).unique().tolist())
        for number, (across, (distinct, column_of)) in enumerate(strips):
            if number not in with_right:
                yield down, across, None
                continue
            inside = torch.isin(local_columns, distinct)
            right = rows.new_zeros(len(distinct_rows), len(distinct), dtype=torch.bool)
            right[local_rows[inside], torch.searchsorted(distinct, local_columns[inside])] = True
            yield down, across, right.index_select(0, row_of).gather(1, column_of.expand(len(row_of), -1))


def first_hit_ranks(
    scores: Scores, rows: Tensor, columns: Tensor, kinds: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """How many wrong items stand ahead of the best right one: for each query, and for each gallery item.

    (`rows`, `columns`) lists the right pairs. If `kinds` numbers the queries and the gallery's items, it lists the
    right pairs of those numbers, so that a caption which n photos share takes n pairs and not n squared.
    """
    n, m = scores.shape
    corner = scores.block(slice(0, 1), slice(0, 1))
    rows, columns = rows.to(corner.device), columns.to(corner.device)
    row_best, column_best = corner.new_full((n,), -math.inf), corner.new_full((m,), -math.inf)
    for down, across, right in _blocks((n, m), rows, columns, kinds):
        if right is not None:
            # `scores.pairs` would be cheaper, but it rounds differently, so a copy of a right item might not tie.
            block = scores.block(down, across).nan_to_num(nan=-math.inf, neginf=-math.inf).where(right, -math.inf)
            row_best[down] = row_best[down].maximum(block.amax(1))
            column_best[across] = column_best[across].maximum(block.amax(0))
    row_bar, column_bar = to_beat(row_best), to_beat(column_best)
    # Take away the right items and those that clearly lose. Whatever else there is, a NaN included, stands ahead.
    row_ranks, column_ranks = rows.new_full((n,), m), rows.new_full((m,), n)
    loses = corner.new_empty(0)  # summing floats is several times faster than summing booleans
    for down, across, right in _blocks((n, m), rows, columns, kinds):
        block = scores.block(down, across)
        block = block if right is None else block.masked_fill_(right, -math.inf)
        loses.resize_as_(block)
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
    for down in spans(n, max(1, 2**24 // m)):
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
