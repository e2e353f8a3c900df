"""Exact nearest neighbours by blocked matrix products."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.numerics.distances import compute_squared_norms, split_row_blocks

CACHE_CELLS = 1 << 17
"""A block of distances this large stays in the processor's cache."""
MAX_KD_TREE_DIMENSIONS = 6
"""Up to this many dimensions a k-d tree is faster than a brute-force search."""


class Neighbours(NamedTuple):
    """points × n, nearest first."""

    index: Ints  # type: ignore[assignment]
    squared: Floats

    def get_nearest(self) -> tuple[Ints, Floats]:
        """Return the index and the squared distance of each point's first neighbour."""
        return self.index[:, 0], self.squared[:, 0]


def append_ones(points: Floats) -> Floats:
    """Append a column of ones: `append_ones(x) @ build_query_matrix(t)` is |x - t|² - |x|²."""
    return np.column_stack([points, np.ones(len(points))])


def build_query_matrix(targets: Floats) -> Floats:
    """Return (dimensions + 1) × targets: -2 times each target, above its squared norm."""
    return np.vstack([-2 * targets.T, compute_squared_norms(targets)])


def iter_row_minima(distances: Floats) -> Iterator[tuple[Ints, Floats]]:
    """Yield the column and value of each row's smallest entry, then of the next smallest.

    Overwrites `distances`. For few neighbours, repeated minima are faster than a partial sort, and
    they break ties by index.
    """
    distances = np.ascontiguousarray(distances)
    cells = distances.reshape(-1)
    starts = np.arange(len(distances)) * distances.shape[1]
    for _ in range(distances.shape[1]):
        columns = distances.argmin(axis=1)
        flat_indices = starts + columns
        yield columns, cells[flat_indices]
        cells[flat_indices] = np.inf


def find_nearest(points: Floats, targets: Floats, n: int = 1) -> Neighbours:
    """Return the indices and squared distances of each point's `n` nearest targets (or all)."""
    return find_nearest_by_query_matrix(points, build_query_matrix(targets), n)


def find_nearest_by_query_matrix(points: Floats, query_matrix: Floats, n: int = 1) -> Neighbours:
    """Run `find_nearest` on a precomputed `build_query_matrix(targets)`, for repeated searches."""
    n_targets = query_matrix.shape[1]
    n = min(n, n_targets)
    index = np.empty((len(points), n), np.intp)
    squared = np.empty((len(points), n))
    for rows in split_row_blocks(len(points), n_targets, max(CACHE_CELLS, 64 * n_targets)):
        for rank, found in enumerate(
            islice(iter_row_minima(append_ones(points[rows]) @ query_matrix), n)
        ):
            index[rows, rank], squared[rows, rank] = found
    norms = compute_squared_norms(points)[:, None]
    unclipped = squared + norms
    return Neighbours(index, np.maximum(unclipped, 0))
