"""The k-nearest-neighbour links among a set of points."""

import math
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from ensemble_lib.core.arrays import Bools, Floats, Ints
from ensemble_lib.core.numerics.distances import compute_squared_norms, split_row_blocks
from ensemble_lib.core.numerics.neighbours import (
    CACHE_CELLS,
    MAX_KD_TREE_DIMENSIONS,
    append_ones,
    build_query_matrix,
    find_nearest,
)

LINK_COUNT = 12
"""The number of neighbours that each point is linked to."""
SEARCH_COUNT = 30
"""The number of nearest neighbours from which `Links.scaled_neighbours` are selected."""


class Links(NamedTuple):
    """points × neighbours, nearest first; no point is its own neighbour."""

    neighbours: Ints
    lengths: Floats
    mutual: Bools
    """Whether the point is also among the neighbour's nearest."""
    scaled_neighbours: Ints
    """The nearest neighbours under local scaling (Zelnik-Manor and Perona, 2004). In many
    dimensions a few hubs are near to every point, and would connect all clusters."""


def link_neighbours(points: Floats) -> Links:
    """Search each point's nearest neighbours and return them as `Links`."""
    return build_links(*search_neighbours(points, min(SEARCH_COUNT, len(points) - 1)))


def build_links(distances: Floats, indices: Ints) -> Links:
    """Build `Links` from the points × count distances and indices of a neighbour search."""
    neighbours, lengths = indices[:, :LINK_COUNT], distances[:, :LINK_COUNT]
    scales = lengths.mean(axis=1) + 1e-9
    scaled_distances = distances**2 / scales[indices]
    order = np.argsort(scaled_distances, axis=1, kind="stable")[:, :LINK_COUNT]
    mutual = lengths <= lengths[neighbours, -1] * (1 + 1e-9)
    return Links(neighbours, lengths, mutual, np.take_along_axis(indices, order, axis=1))


def search_targets(points: Floats, targets: Floats, count: int) -> tuple[Floats, Ints]:
    """Return the distances to each point's `count` nearest targets (or all), and their indices."""
    if points.shape[1] <= MAX_KD_TREE_DIMENSIONS:
        return KDTree(targets).query(points, min(count, len(targets)))
    indices, squared = find_nearest(points, targets, count)
    return np.sqrt(squared), indices


def search_neighbours(points: Floats, count: int) -> tuple[Floats, Ints]:
    """Return the distances to each point's `count` nearest other points, and their indices."""
    n = len(points)
    if points.shape[1] <= MAX_KD_TREE_DIMENSIONS:
        distances, indices = search_targets(points, points, count + 1)
    else:
        distances, indices = _search_brute_force(points, count + 1)
    # Among copies of a point, the point itself need not come first, or at all.
    order = np.argsort(indices == np.arange(n)[:, None], axis=1, kind="stable")[:, :count]
    return np.take_along_axis(distances, order, axis=1), np.take_along_axis(indices, order, axis=1)


def _search_brute_force(points: Floats, count: int) -> tuple[Floats, Ints]:
    """Return the distances to each point's `count` nearest points, itself included, and indices.

    Only the `count` groups of targets with the smallest minima are sorted: they hold the nearest.
    """
    n, points = len(points), points - points.mean(axis=0)
    group_size = max(math.isqrt(n // count) // 2, 1)
    group_count = -(-n // group_size)
    query_matrix = np.pad(build_query_matrix(points), [(0, 0), (0, group_size * group_count - n)])
    query_matrix[-1, n:] = np.finfo(float).max
    augmented, group_offsets = append_ones(points), group_count * np.arange(group_size)
    squared, indices = np.empty((n, count)), np.empty((n, count), np.intp)
    for rows in split_row_blocks(n, n, max(CACHE_CELLS, 32 * n)):
        block = augmented[rows] @ query_matrix
        best_groups = _find_smallest_columns(
            block.reshape(len(block), group_size, group_count).min(axis=1), count
        )
        columns = (best_groups[:, :, None] + group_offsets).reshape(len(block), -1)
        block_rows = np.arange(len(block))[:, None]
        indices[rows] = columns = columns[
            block_rows, _find_smallest_columns(block[block_rows, columns], count)
        ]
        squared[rows] = block[block_rows, columns]
    norms = compute_squared_norms(points)[:, None]
    unclipped = squared + norms
    clipped = np.maximum(unclipped, 0)
    return np.sqrt(clipped), indices


def _find_smallest_columns(values: Floats, count: int) -> Ints:
    """Return the columns of each row's `count` smallest values, in ascending order of value.

    Each value carries its column in its low bits, as `sort` is much faster than `argsort`.
    """
    index_mask = (1 << values.shape[1].bit_length()) - 1
    keys = ((values.view(np.int64) & ~index_mask) | np.arange(values.shape[1])).view(np.float64)
    keys.partition(count - 1)
    return np.sort(keys[:, :count]).view(np.int64) & index_mask
