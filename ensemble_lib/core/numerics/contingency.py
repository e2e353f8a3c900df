"""Weighted contingency tables: of two labellings, and of the two ends of kNN links."""

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints, divide_or_default, sum_by_group


def cross_tabulate(
    row_labels: Ints, column_labels: Ints, weights: Floats | Bools, shape: tuple[int, int]
) -> Floats:
    """Sum `weights` for each pair of non-negative labels, into a table of the given `shape`."""
    cells = row_labels.astype(np.intp) * shape[1] + column_labels
    totals = sum_by_group(cells.ravel(), weights.ravel(), shape[0] * shape[1])
    return totals.reshape(shape)


def count_cluster_links(labels: Ints, neighbours: Ints, weights: Floats | Bools) -> Floats:
    """Return clusters × clusters: the weight of the links from each cluster to each cluster.

    `labels` are non-negative. `neighbours` and `weights` are points × neighbours.
    The entries off the diagonal are the links that cross a border.
    """
    cluster_count = int(labels.max()) + 1
    shape = (cluster_count, cluster_count)
    return cross_tabulate(labels[:, None], labels[neighbours], weights, shape)


def compute_jaccard_indices(clusters: Ints, others: Ints, weights: Floats, k: int) -> Floats:
    """Return the weighted Jaccard index of each of the k `clusters` with each of `others`."""
    shared = cross_tabulate(clusters, others, weights, (k, others.max() + 1))
    unions = shared.sum(axis=1, keepdims=True) + shared.sum(axis=0) - shared
    return divide_or_default(shared, unions)
