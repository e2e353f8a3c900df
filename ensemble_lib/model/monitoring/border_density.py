"""Cluster separation: whether density drops between two clusters, which belief does not show."""

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.numerics.contingency import count_cluster_links
from ensemble_lib.core.numerics.links import search_targets

MIN_CLUSTER_ROWS = 10
"""A smaller cluster's separation is not measured."""


def find_neighbour_indices(points: Floats, count: int) -> Ints:
    """Return each point's nearest other points, points × `count`."""
    return search_targets(points, points, count + 1)[1][:, 1:]


def _count_outgoing_links(clusters: Ints, neighbours: Ints) -> Floats:
    """Return the links from each cluster to each other one, k × (k + 1); column 0 is noise."""
    labels = clusters + 1
    # A row uses at most a third of its cluster's size, or a small cluster would run out of rows.
    is_used = np.arange(neighbours.shape[1]) < (np.bincount(labels)[labels] // 3)[:, None]
    links = count_cluster_links(labels, neighbours, is_used)
    np.fill_diagonal(links, 0)
    return links[1:]


def count_border_links(points: Floats, clusters: Ints, neighbours: Ints) -> tuple[Floats, Floats]:
    """Return for each cluster the links to its most linked neighbour, and across its own middle.

    Their ratio assumes nothing about shape or dimension. Both are NaN below `MIN_CLUSTER_ROWS`.
    """
    sizes = np.bincount(clusters[clusters >= 0])
    borders, middles = np.full((2, len(sizes)), np.nan)
    outgoing = _count_outgoing_links(clusters, neighbours)
    for cluster in np.flatnonzero(sizes >= MIN_CLUSTER_ROWS):
        inside, side = clusters == cluster, np.zeros(len(clusters), int)
        projections = _project_on_principal_axis(points[inside])
        is_above_median = projections > np.median(projections)
        side[inside] = np.where(is_above_median, 1, -1)
        ends = side[neighbours[inside, : sizes[cluster] // 3]]
        # A link across the middle is counted from both of its ends, one across the border from one.
        middles[cluster] = max(np.count_nonzero(ends == -side[inside, None]) / 2, 1)
        borders[cluster] = outgoing[cluster].max()
    return borders, middles


def measure_cluster_separation(
    points: Floats, clusters: Ints, neighbours: Ints, numbers: Ints
) -> dict[int, float]:
    """Return by cluster number: 1 if no link leaves it, down to 0 if its border is arbitrary.

    A border has two sides, so a cluster's separation is capped by that of any cluster whose most
    linked neighbour it is. Clusters below `MIN_CLUSTER_ROWS` are omitted, and fewer than two
    clusters give {}.
    """
    present = np.unique(clusters[clusters >= 0])
    if len(present) < 2:
        return {}
    # The table of links is clusters × clusters, so it omits those without a point.
    numbers, clusters = numbers[present], np.where(clusters < 0, -1, present.searchsorted(clusters))
    own_separation = (1 - np.divide(*count_border_links(points, clusters, neighbours))).clip(0)
    separation, measured = own_separation.copy(), np.flatnonzero(~np.isnan(own_separation))
    adjacent = _count_outgoing_links(clusters, neighbours).argmax(axis=1) - 1
    for cluster in measured[own_separation[measured] < 1]:
        if (beside := adjacent[cluster]) >= 0:
            separation[beside] = np.minimum(separation[beside], own_separation[cluster])
    return {int(numbers[cluster]): float(separation[cluster]) for cluster in measured}


def _project_on_principal_axis(points: Floats) -> Floats:
    """Return the points' scaled coordinates on their first principal axis, by power iteration."""
    centred = points - points.mean(axis=0)
    projections = centred @ centred[np.abs(centred).sum(axis=1).argmax()]
    for _ in range(8):
        projections = centred @ (projections @ centred)
        projections /= np.abs(projections).max() or 1
    return projections
