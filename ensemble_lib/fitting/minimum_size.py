"""Changing a method's result so that no cluster is smaller than `min_cluster_size`."""

from dataclasses import replace

import numpy as np

from ensemble_lib.clustering.methods.method_result import MethodResult
from ensemble_lib.core.arrays import Bools, Floats, Ints, sum_by_group
from ensemble_lib.core.numerics.distances import compute_squared_distances
from ensemble_lib.core.numerics.groups import compute_cluster_means
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.model.assignment.assigner import OUTLIER_SCORE_THRESHOLD, Assigner
from ensemble_lib.model.assignment.size_offsets import MOVED_SUPPORT

MAX_BIDS_PER_CLUSTER = 200
BID_INCREMENT = 0.005
"""As a fraction of the mean cost; ensures that the auction terminates."""


def find_isolated_clusters(result: MethodResult, assigner: Assigner, undersized: Bools) -> Bools:
    """Flag the `undersized` clusters whose units would be outliers to the other clusters."""
    points, labels = result.units.points, compute_unit_labels(result)
    isolated, inside = np.zeros(len(undersized), bool), undersized[labels]
    if inside.any() and not inside.all():
        index, squared = find_nearest(points[inside], points[~inside])
        relative_distances = (
            np.sqrt(squared[:, 0]) / assigner.outlier_threshold[~inside][index[:, 0]]
        )
        for cluster in np.unique(labels[inside]):
            isolated[cluster] = (
                np.quantile(relative_distances[labels[inside] == cluster], 0.1)
                > OUTLIER_SCORE_THRESHOLD
            )
    return isolated


def grow_clusters(result: MethodResult, min_shares: Floats) -> MethodResult:
    """Move units between clusters until each has its `min_shares` of the weight, if possible.

    In an auction, an undersized cluster bids for the units with the lowest added distance. Its
    price persists, so a neighbour that becomes undersized in turn takes other units first.
    """
    points, initial_labels = result.units.points, compute_unit_labels(result)
    shares = result.units.weights / result.units.weights.sum()
    unit_indices = np.arange(len(points))
    centres = compute_cluster_means(points, shares, initial_labels, len(min_shares))
    empty = np.isnan(centres[:, 0])
    centres[empty] = points[result.supports[0][:, empty].argmax(axis=0)]
    costs = compute_squared_distances(points, centres)
    costs[unit_indices, initial_labels] = costs.min(axis=1)
    labels, increment = (
        initial_labels.copy(),
        BID_INCREMENT * np.mean(costs[unit_indices, initial_labels]),
    )
    for _ in range(MAX_BIDS_PER_CLUSTER * len(min_shares)):
        deficits = min_shares - sum_by_group(labels, shares, len(min_shares))
        cluster = deficits.argmax()
        if deficits[cluster] <= 0:
            break
        others = np.flatnonzero(labels != cluster)
        prices = costs[others, cluster] - costs[others, labels[others]]
        order = np.argsort(prices, kind="stable")
        cumulative_shares = np.cumsum(shares[others[order]])
        taken = order[: np.searchsorted(cumulative_shares, deficits[cluster]) + 1]
        labels[others[taken]] = cluster
        costs[:, cluster] -= prices[taken].max(initial=0) + increment
    moved = np.flatnonzero(labels != initial_labels)
    supports = [support.copy() for support in result.supports]
    for support in supports:
        support[moved] = 0
        support[moved, initial_labels[moved]], support[moved, labels[moved]] = (
            1 - MOVED_SUPPORT,
            MOVED_SUPPORT,
        )
    return _replace_supports(result, supports)


def merge_cluster(result: MethodResult, cluster: int) -> MethodResult:
    """Merge `cluster` into the cluster that is nearest to most of its units."""
    points, labels = result.units.points, compute_unit_labels(result)
    inside, other = labels == cluster, 1 if cluster == 0 else 0
    if inside.any() and not inside.all():
        closest = labels[~inside][find_nearest(points[inside], points[~inside]).index[:, 0]]
        other = int(sum_by_group(closest, result.units.weights[inside]).argmax())
    supports = [support.copy() for support in result.supports]
    for support in supports:
        support[:, other] += support[:, cluster]
    return _replace_supports(result, [np.delete(each, cluster, axis=1) for each in supports])


def compute_unit_labels(result: MethodResult) -> Ints:
    """Return each unit's cluster with the highest support, summed over all results."""
    return np.sum(result.supports, axis=0).argmax(axis=1)


def _replace_supports(result: MethodResult, supports: list[Floats]) -> MethodResult:
    """Replace the supports and drop the classifier, which would vote for the previous borders."""
    fusion_weights = result.fusion_weights and result.fusion_weights[: len(supports)]
    return replace(result, supports=supports, classifier=None, fusion_weights=fusion_weights)
