"""Density peaks clustering (DPC; Rodriguez and Laio, 2014) on any distance, in blocks."""

from dataclasses import dataclass

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints, compute_weighted_quantile, sum_by_group
from ensemble_lib.core.numerics.blocked_matrix import BlockedMatrix
from ensemble_lib.core.numerics.distances import Geometry

MIN_RADIUS_SAMPLE_CELLS = 1 << 16
MIN_RADIUS_SAMPLE_ROWS = 64
"""The radius is estimated from evenly spaced rows of the distance matrix: all of them, or enough to
reach both minimums."""


@dataclass(frozen=True)
class DensityPeaks:
    density: Floats
    """rho: the number of other rows within the radius."""
    separation: Floats
    """delta: the distance to the nearest denser unit; the densest has its largest distance."""
    parent: Ints
    """The index of that nearest denser unit; the densest unit is its own parent."""

    def assign_labels(self, k: int) -> Ints:
        """Return labels with the k units of largest rho·delta as centres.

        Any other unit inherits the label of its parent.
        """
        is_root = self.parent == np.arange(len(self.parent))
        centres = np.lexsort((-self.separation, -self.density * self.separation, ~is_root))[:k]
        ancestor = self.parent.copy()
        ancestor[centres] = centres
        while not np.array_equal(next_ancestor := ancestor[ancestor], ancestor):
            ancestor = next_ancestor
        return np.unique(ancestor, return_inverse=True)[1]

    def count_candidate_centres(self, weights: Floats) -> int:
        """Count the units whose rho and delta are both above their means."""
        dense = self.density > np.average(self.density, weights=weights)
        return int(np.sum(dense & (self.separation > self.separation.mean())))


def find_peaks(distances: BlockedMatrix, weights: Floats, quantile: float) -> DensityPeaks:
    """Compute each unit's rho, delta and parent in two passes over `distances`.

    The radius is the `quantile` of the distances. Ties in density go to the lower index.
    """
    radius = _estimate_radius(distances, weights, quantile)
    density = (
        distances.map_blocks(_sum_weights_within_radius, (radius, weights)) / min(1, weights.min())
        - 1
    )
    rank = np.argsort(np.argsort(-density.round(6), kind="stable")).astype(np.int32)
    parent, separation = distances.map_blocks(_find_nearest_denser, rank).T
    return DensityPeaks(density, separation, parent.astype(np.intp))


def find_euclidean_peaks(points: Floats, weights: Floats, quantile: float) -> DensityPeaks:
    """Run `find_peaks` on the Euclidean distances between `points`."""
    geometry = Geometry(points)
    return find_peaks(BlockedMatrix(geometry.get_distances, geometry.blocks), weights, quantile)


def cluster_by_density_peaks(
    points: Floats, weights: Floats, k: int, rng: np.random.Generator, quantile: float = 0.02
) -> Ints:
    """Return DPC labels on Euclidean distances. Time: points². Memory: one block."""
    return find_euclidean_peaks(points, weights, quantile).assign_labels(k)


def _estimate_radius(distances: BlockedMatrix, weights: Floats, quantile: float) -> float:
    """Return the weighted `quantile` of the non-zero distances, or 1 if there are none."""
    n = len(weights)
    rows = slice(None, None, max(1, n // max(MIN_RADIUS_SAMPLE_ROWS, MIN_RADIUS_SAMPLE_CELLS // n)))
    block = distances.get_rows(rows)
    nonzero = block > 0
    if not nonzero.any():
        return 1.0
    values, pair_weights = block[nonzero], np.outer(weights[rows], weights)[nonzero]
    # Sorting only the low end is much quicker, and enough unless the weights are very uneven.
    cut = min(len(values) - 1, int(3 * quantile * len(values)))
    low = values <= np.partition(values, cut)[cut]
    share = quantile * pair_weights.sum() / pair_weights[low].sum()
    if share < 1:
        values = values[low]
        pair_weights = pair_weights[low]
        quantile = share
    return float(compute_weighted_quantile(values, pair_weights, quantile))


def _sum_weights_within_radius(block: Floats, _: slice, shared: tuple[float, Floats]) -> Floats:
    """Return, for each row of `block`, the total weight of the units closer than the radius."""
    radius, weights = shared
    inside = np.flatnonzero(block < radius)
    rows, columns = np.divmod(inside, len(weights))
    return sum_by_group(rows, weights[columns], len(block))


def _find_nearest_denser(block: Floats, rows: slice, rank: Ints) -> Floats:
    """Return rows × 2: the index of each row's nearest denser unit, and the distance to it."""
    is_denser = rank < rank[rows, None]
    to_denser = np.where(is_denser, block, np.inf)
    parent = to_denser.argmin(axis=1)
    separation = block[np.arange(len(block)), parent]
    for densest in np.flatnonzero(rank[rows] == 0):
        parent[densest], separation[densest] = rows.start + densest, block[densest].max()
    return np.column_stack([parent, separation])
