"""Ranks from a score matrix, computed block by block. A tie or a NaN always counts against the correct answer."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

# Equal vectors can score a few rounding errors apart at different positions of a matrix product, so near-ties are ties.
TIE = 1e-6


class Scores(Protocol):
    """A (queries, gallery) matrix of scores, higher for closer, that is computed on demand and never held whole."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def block(self, rows: slice, columns: slice) -> Tensor:
        """The submatrix `[rows, columns]`."""

    def pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The entries `[rows[i], columns[i]]`, as a vector."""


class Products:
    """`Scores` that are the inner products of (n, d) queries and an (m, d) gallery."""

    def __init__(self, queries: Tensor, gallery: Tensor) -> None:
        self.queries = queries
        self.gallery = gallery
        self.shape = (len(queries), len(gallery))

    def block(self, rows: slice, columns: slice) -> Tensor:
        return self.queries[rows] @ self.gallery[columns].T

    def pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        chunks = zip(rows.split(1024), columns.split(1024), strict=True)
        return torch.cat([(self.queries[i] * self.gallery[j]).sum(-1) for i, j in chunks])


class FirstCopyWins:
    """`Scores` with a text for each row, in which a repeated text scores just below its earlier copies.

    A benchmark's reference code sorts its scores, and so credits one of two equal texts. Other ties stay wrong.
    """

    def __init__(self, scores: Scores, texts: Sequence[str]) -> None:
        counts = Counter[str]()
        earlier_copies = []
        for text in texts:
            earlier_copies.append(counts[text])
            counts[text] += 1
        self.scores = scores
        self.shape = scores.shape
        self.earlier_copies = torch.tensor(earlier_copies)

    def _lowered(self, scores: Tensor, earlier_copies: Tensor) -> Tensor:
        return scores - 4 * TIE * earlier_copies.to(scores.device) * scores.abs().clamp_min(1)

    def block(self, rows: slice, columns: slice) -> Tensor:
        return self._lowered(self.scores.block(rows, columns), self.earlier_copies[rows, None])

    def pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self._lowered(self.scores.pairs(rows, columns), self.earlier_copies[rows.cpu()])


def tie_threshold(scores: Tensor) -> Tensor:
    """The lowest score that still ties with each of `scores`. A competitor loses only if it scores below that."""
    return scores - TIE * scores.abs().clamp_min(1)


def slices(count: int, size: int) -> Iterator[slice]:
    """Consecutive slices of `size` that cover `count` items."""
    return (slice(start, start + size) for start in range(0, count, size))


def _isin(ids: Tensor, wanted: Tensor, limit: int) -> Tensor:
    """`torch.isin` for ids below `limit`, by a lookup table, which avoids its sort."""
    is_wanted = ids.new_zeros(limit, dtype=torch.bool).index_fill_(0, wanted, True)
    return is_wanted.index_select(0, ids)


def _blocks_with_masks(
    shape: tuple[int, int], pair_rows: Tensor, pair_columns: Tensor, ids: tuple[Tensor, Tensor] | None
) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """The rows and columns of each block of the matrix, and the mask of its correct pairs, or None if it has none.

    The pairs and `ids` are as for `first_hit_ranks`.
    """
    device = pair_rows.device
    if ids is None:
        ids = torch.arange(shape[0]), torch.arange(shape[1])
    row_ids = ids[0].to(device)
    column_ids = ids[1].to(device)
    size = 1024 if device.type == "cpu" else 8192
    limit = int(torch.cat([pair_rows, pair_columns, row_ids, column_ids]).max()) + 1
    column_strips = [(columns, column_ids[columns].unique(return_inverse=True)) for columns in slices(shape[1], size)]

    for rows in slices(shape[0], size):
        distinct_rows, row_inverse = row_ids[rows].unique(return_inverse=True)
        # The correct pairs in these rows, each as an index into `distinct_rows` and a column's id.
        in_rows = _isin(pair_rows, distinct_rows, limit)
        local_rows = torch.searchsorted(distinct_rows, pair_rows[in_rows])
        local_columns = pair_columns[in_rows]
        correct_columns = _isin(column_ids, local_columns, limit).nonzero()[:, 0]
        strips_with_pairs = set((correct_columns // size).unique().tolist())

        for strip, (columns, (distinct_columns, column_inverse)) in enumerate(column_strips):
            if strip not in strips_with_pairs:
                yield rows, columns, None
                continue
            # The mask is built over the distinct ids, and then expanded to the block's rows and columns.
            in_block = torch.isin(local_columns, distinct_columns)
            mask = pair_rows.new_zeros(len(distinct_rows), len(distinct_columns), dtype=torch.bool)
            mask[local_rows[in_block], torch.searchsorted(distinct_columns, local_columns[in_block])] = True
            mask = mask.index_select(0, row_inverse)
            mask = mask.gather(1, column_inverse.expand(len(row_inverse), -1))
            yield rows, columns, mask


def first_hit_ranks(
    scores: Scores, pair_rows: Tensor, pair_columns: Tensor, ids: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Count the wrong items that rank ahead of the best correct one: for each query, and for each gallery item.

    So 0 is a hit at rank 1. The count is infinite where no correct item has a finite score.

    (`pair_rows[i]`, `pair_columns[i]`) is a correct pair of a query and a gallery item. If `ids` gives an id to each
    query and each gallery item, they are pairs of ids. A caption that n images share then takes n pairs, not n squared.
    """
    n, m = scores.shape
    sample = scores.block(slice(0, 1), slice(0, 1))  # for its device and dtype
    pair_rows = pair_rows.to(sample.device)
    pair_columns = pair_columns.to(sample.device)

    # First pass: the best correct score of each row and each column.
    row_best = sample.new_full((n,), -math.inf)
    column_best = sample.new_full((m,), -math.inf)
    for rows, columns, correct in _blocks_with_masks((n, m), pair_rows, pair_columns, ids):
        if correct is not None:
            # `scores.pairs` would be cheaper, but it rounds differently, so a copy of a correct item might not tie.
            block = scores.block(rows, columns).nan_to_num(nan=-math.inf, neginf=-math.inf).where(correct, -math.inf)
            row_best[rows] = row_best[rows].maximum(block.amax(1))
            column_best[columns] = column_best[columns].maximum(block.amax(0))
    row_thresholds = tie_threshold(row_best)
    column_thresholds = tie_threshold(column_best)

    # Second pass: subtract the correct items and those that clearly lose. All else, a NaN included, ranks ahead.
    row_ranks = pair_rows.new_full((n,), m)
    column_ranks = pair_rows.new_full((m,), n)
    loses = sample.new_empty(0)  # summing floats is several times faster than summing booleans
    for rows, columns, correct in _blocks_with_masks((n, m), pair_rows, pair_columns, ids):
        block = scores.block(rows, columns)
        if correct is not None:
            block.masked_fill_(correct, -math.inf)
        loses.resize_as_(block)
        row_ranks[rows] -= torch.lt(block, row_thresholds[rows, None], out=loses).sum(1).long()
        column_ranks[columns] -= torch.lt(block, column_thresholds[columns], out=loses).sum(0).long()

    row_ranks = row_ranks.float().where(row_thresholds.isfinite(), math.inf)
    column_ranks = column_ranks.float().where(column_thresholds.isfinite(), math.inf)
    return row_ranks.cpu(), column_ranks.cpu()


def _positions_in_row(row: Tensor, targets: Sequence[int], excluded: int | None) -> Tensor:
    """`target_positions` for one query's (gallery,) scores."""
    is_wrong = torch.ones(len(row), dtype=torch.bool)
    is_wrong[list(targets)] = False
    if excluded is not None:
        is_wrong[excluded] = False
    target_scores = row[list(targets)].nan_to_num(nan=-math.inf, neginf=-math.inf)
    thresholds = tie_threshold(target_scores).sort().values
    # Bucketing the wrong items by the few thresholds is cheaper than sorting the gallery.
    targets_beaten = torch.bucketize(row[is_wrong].nan_to_num(nan=math.inf), thresholds, right=True)
    wrong_ahead = targets_beaten.bincount(minlength=len(targets) + 1).flip(0).cumsum(0)[:-1]  # best target first
    positions = wrong_ahead + torch.arange(1, len(targets) + 1)
    return positions.double().where(thresholds.flip(0).isfinite(), math.inf)


def target_positions(
    scores: Scores, targets: Sequence[Sequence[int]], excluded: Sequence[int | None]
) -> Iterator[Tensor]:
    """The positions of each query's `targets` in its ranking of the gallery, from 1 and ascending.

    `excluded` names, for each query, a gallery item to leave out of the ranking, or None.
    """
    n, m = scores.shape
    for rows in slices(n, max(1, 2**24 // m)):
        block = scores.block(rows, slice(0, m)).cpu()
        for row, row_targets, row_excluded in zip(block, targets[rows], excluded[rows], strict=True):
            yield _positions_in_row(row, row_targets, row_excluded)


def average_precision(positions: Tensor, cutoff: int | None = None) -> float:
    """The mean precision at the targets' `positions`. With a `cutoff` k: the sum over the top k / min(k, targets)."""
    precisions = torch.arange(1, len(positions) + 1) / positions
    if cutoff is None:
        return precisions.mean().item()
    return precisions[positions <= cutoff].sum().item() / min(cutoff, len(positions))
