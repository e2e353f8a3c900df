"""Scores of a clustering that need no true labels. Lower is better."""

from collections.abc import Callable

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.numerics.distances import (
    compute_squared_distances,
    compute_squared_norms,
    split_row_blocks,
)
from ensemble_lib.core.numerics.groups import compute_group_means
from ensemble_lib.core.numerics.neighbours import find_nearest

Criterion = Callable[[Floats, Floats, Ints], float]
"""Maps points, their weights and their labels, numbered consecutively from 0, to a score."""

NEIGHBOUR_COUNT = 8


def compute_davies_bouldin(points: Floats, weights: Floats, labels: Ints) -> float:
    """Return the Davies–Bouldin index (DBI), which favours spherical clusters."""
    centres = compute_group_means(points, weights, labels)
    radii = np.sqrt(compute_squared_norms(points - centres[labels]))
    return compute_davies_bouldin_from_centres(
        centres, np.bincount(labels, weights * radii) / np.bincount(labels, weights)
    )


def compute_davies_bouldin_from_centres(centres: Floats, spreads: Floats) -> float:
    """Return the DBI from the clusters' centres and their rows' mean distances to them."""
    worst_ratios = np.empty(len(centres))
    for rows in split_row_blocks(len(centres), len(centres)):
        distances = np.maximum(np.sqrt(compute_squared_distances(centres[rows], centres)), 1e-12)
        np.fill_diagonal(distances[:, rows], np.inf)
        worst_ratios[rows] = ((spreads[rows, None] + spreads) / distances).max(axis=1)
    return float(worst_ratios.mean())


def compute_neighbour_cut(points: Floats, weights: Floats, labels: Ints) -> float:
    """Return the share of kNN links that leave a cluster, averaged over clusters of any shape."""
    neighbours = find_nearest(points, points, NEIGHBOUR_COUNT + 1).index[:, 1:]
    leaving = (labels[neighbours] != labels[:, None]).mean(axis=1)
    return float(np.mean(np.bincount(labels, weights * leaving) / np.bincount(labels, weights)))


CRITERIA: dict[str, Criterion] = {"dbi": compute_davies_bouldin, "cut": compute_neighbour_cut}
