"""Raising and lowering the number of k-means centres.

Adding centres where the error is, and then merging the cheapest pairs, moves centres over any
distance, which Lloyd's algorithm cannot (compare Fritzke's breathing k-means, 2020).
"""

import math

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints, sum_by_group
from ensemble_lib.core.numerics.centre_index import CentreIndex
from ensemble_lib.core.numerics.distances import compute_squared_norms, split_row_blocks
from ensemble_lib.core.numerics.groups import compute_group_means
from ensemble_lib.core.numerics.neighbours import CACHE_CELLS, append_ones, build_query_matrix

GROWTH_FACTOR = 2
LLOYD_ITERATIONS = 3
MERGE_NEIGHBOURS = 6
MERGE_PROBES = 2
MIN_REMAINING_SHARE = 0.7
"""The neighbours are searched again when merges have left less than this share of the centres."""


def grow_clusters(
    points: Floats, weights: Floats, centres: Floats, count: int, rng: np.random.Generator
) -> Ints:
    """Return k-means labels of about `count` clusters, starting from the fewer `centres`.

    Seeds are drawn by weight × squared distance, as in k-means++. Each lies halfway between its
    point and that point's centre, as in many dimensions a point is near to no other.
    """
    if count >= len(points):
        return np.arange(len(points))
    offset = points.mean(axis=0)
    points = points - offset
    augmented = append_ones(points).astype(np.float32)  # twice as fast, and centred for precision

    def find_labels(centres: Floats) -> Ints:
        queries = build_query_matrix(centres).astype(np.float32)
        blocks = split_row_blocks(len(points), len(centres), 2 * CACHE_CELLS)
        return np.concatenate([(augmented[rows] @ queries).argmin(axis=1) for rows in blocks])

    labels = find_labels(centres - offset)
    for _ in range(math.ceil(math.log(count / len(centres), GROWTH_FACTOR)) + 1):
        labels = np.unique(labels, return_inverse=True)[1]
        centres = compute_group_means(points, weights, labels)
        if (added_count := min(count, GROWTH_FACTOR * len(centres)) - len(centres)) <= 0:
            break
        errors = weights * compute_squared_norms(points - centres[labels])
        drawn = np.argsort(-errors / rng.exponential(size=len(points)), kind="stable")[:added_count]
        labels = find_labels(np.vstack([centres, (centres[labels[drawn]] + points[drawn]) / 2]))
        labels[drawn] = len(centres) + np.arange(added_count)
    for _ in range(LLOYD_ITERATIONS):
        labels = find_labels(compute_group_means(points, weights, labels))
    return np.unique(labels, return_inverse=True)[1]


def merge_by_ward(centres: Floats, weights: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Return the group of each centre under Ward's method, cut at `count` groups.

    Only near neighbours are compared, so memory is linear in the number of centres.
    """
    groups: Ints = np.arange(len(centres))
    while len(centres) > count:
        index = CentreIndex.from_centres(centres, rng)
        neighbours = index.search(centres, MERGE_NEIGHBOURS + 1, MERGE_PROBES).index
        edges = np.stack([np.arange(len(centres)).repeat(neighbours.shape[1]), neighbours.ravel()])
        merged = _merge_along_edges(centres.copy(), weights.copy(), edges, count)
        centres = compute_group_means(centres, weights, merged)
        weights, groups = sum_by_group(merged, weights), merged[groups]
    return groups


def _merge_along_edges(centres: Floats, weights: Floats, edges: Ints, count: int) -> Ints:
    """Merge reciprocal nearest neighbours in rounds, and return each centre's group.

    `edges` is 2 × pairs. `centres` and `weights` are overwritten.
    """
    node_count = remaining_count = len(centres)
    roots, is_changed = np.arange(node_count), np.ones(node_count, bool)
    costs = np.empty(edges.shape[1])
    while remaining_count > count and remaining_count >= MIN_REMAINING_SHARE * node_count:
        edges = np.sort(roots[edges], axis=0)
        distinct = np.unique(edges[0] * node_count + edges[1], return_index=True)[1]
        distinct = distinct[edges[0, distinct] != edges[1, distinct]]
        if not len(distinct):
            break
        edges, costs = edges[:, distinct], costs[distinct]
        is_outdated = is_changed[edges].any(axis=0)
        costs[is_outdated] = _compute_merge_costs(centres, weights, edges[:, is_outdated])
        kept, absorbed = _select_pairs(edges, costs, node_count, remaining_count - count)

        weights[kept] += weights[absorbed]
        absorbed_shares = weights[absorbed] / weights[kept]
        centres[kept] += absorbed_shares[:, None] * (centres[absorbed] - centres[kept])
        targets = np.arange(node_count)
        targets[absorbed] = kept
        roots, is_changed = targets[roots], np.isin(targets, kept)
        remaining_count -= len(kept)
    return np.unique(roots, return_inverse=True)[1]


def _compute_merge_costs(centres: Floats, weights: Floats, edges: Ints) -> Floats:
    """Return the increase in inertia from merging the two ends of each edge."""
    first, second = edges
    squared = np.empty(len(first))
    for block in split_row_blocks(len(first), centres.shape[1], CACHE_CELLS):
        squared[block] = compute_squared_norms(centres[first[block]] - centres[second[block]])
    return squared / (1 / weights[first] + 1 / weights[second])


def _select_pairs(edges: Ints, costs: Floats, node_count: int, merge_count: int) -> Ints:
    """Return the edges that are the cheapest of both their ends, among the next `merge_count`.

    A merge never lowers a node's lowest cost, so Ward's method merges each of these too.
    """
    edges = edges[:, np.argsort(costs, kind="stable")]
    ranks, best_ranks = np.arange(edges.shape[1]), np.full(node_count, edges.shape[1])
    for ends in edges:
        np.minimum.at(best_ranks, ends, ranks)
    max_rank = np.sort(best_ranks)[merge_count - 1]
    return edges[:, (best_ranks[edges] == ranks).all(axis=0) & (ranks <= max_rank)]
