"""The clusters that no hint covers. They get seeds of their own, called anchors."""

from collections.abc import Sequence

import numpy as np
from scipy.special import bdtr

from ensemble_lib.clustering.hints.seeds import Seeds
from ensemble_lib.clustering.members.ward import cluster_by_ward
from ensemble_lib.clustering.selection.validity_indices import compute_separation
from ensemble_lib.core.arrays import Floats, Ints, divide_or_default, sum_by_group
from ensemble_lib.core.numerics.contingency_scores import find_optimal_matching
from ensemble_lib.core.numerics.groups import compute_group_means
from ensemble_lib.core.numerics.links import Links
from ensemble_lib.preprocessing.sampling.subsample import draw_priority_sample
from ensemble_lib.preprocessing.sampling.weighted_points import WeightedPoints

MIN_RELATIVE_DENSITY = 0.25
"""A label covers a further cluster if its hints there are at least this dense, relative to the
cluster that holds most of them. A single hint never does, as it may be wrong."""
MIN_ANCHOR_COUNT = 10
MIN_GAIN = 0.8
"""To replace the unhinted clustering, a less separated partition must meet more hints by this
multiple of the square root of their number; the best of many meets some more by chance."""
PART_COUNT = 8
MAX_P_VALUE = 1e-5
"""A cluster is cut into `PART_COUNT` parts, and split if its hints avoid some this unlikely."""


def split_partly_covered_clusters(
    partition: Ints, view: WeightedPoints, hints: Seeds, rng: np.random.Generator
) -> Ints:
    """Return `partition` with a further cluster for each region of a cluster that hints avoid.

    Otherwise, hints from one corner of a large cluster would give their label to all of it.
    """
    refined, counts = partition.copy(), hints.count_by_group(partition)
    for cluster, is_main in enumerate(counts >= MIN_RELATIVE_DENSITY * counts.max(axis=0)):
        members = np.flatnonzero(partition == cluster)
        if not is_main.any() or len(members) < PART_COUNT:
            continue
        parts = np.full(len(partition), PART_COUNT)
        parts[members] = cluster_by_ward(
            view.points[members], view.weights[members], PART_COUNT, rng
        )
        shares = sum_by_group(parts[members], view.weights[members] / view.weights[members].sum())
        observed = hints.count_by_group(parts)[: len(shares), is_main]
        totals = observed.sum(axis=0)
        is_avoided = (observed < MIN_RELATIVE_DENSITY * np.outer(shares, totals)).all(axis=1)
        p_values = bdtr(observed[is_avoided].sum(axis=0), totals.astype(int), shares @ is_avoided)
        if p_values.max() < MAX_P_VALUE:
            refined[members[is_avoided[parts[members]]]] = refined.max() + 1
    return refined


def count_uncovered_clusters(partition: Ints, weights: Floats, hints: Seeds) -> int:
    """Return the number of clusters of `partition` that no label covers."""
    return int(np.count_nonzero(_find_covering_labels(partition, weights, hints)[0] < 0))


def add_anchors(
    hints: Seeds,
    k: int,
    partitions: Sequence[Ints],
    view: WeightedPoints,
    rng: np.random.Generator,
    links: Links | None = None,
) -> Seeds:
    """Return `hints` followed by anchors for up to `k - hints.k` further clusters.

    The anchors come from the first of `partitions`, the unhinted clustering, unless another one
    meets more hints; clearly more, if it cuts more of `links`. The result has fewer than `k`
    clusters only if points are too few.
    """
    if k == hints.k:
        return hints
    mapped = [_map_partition(partition, hints, k, view, rng) for partition in partitions]
    gains = _count_met_hints(mapped, view.weights, hints)
    gains -= gains[0]
    if links is not None:
        separations = np.array([compute_separation(each, links) for each in mapped])
        gains -= MIN_GAIN * np.sqrt(len(hints.indices)) * (separations < separations[0])
    gains[0] = 1 / 2
    is_free = ~np.isin(np.arange(len(view.points)), hints.indices)
    uncovered = [np.unique(each[is_free & (each >= hints.k)]) for each in mapped]
    best = np.lexsort((gains, list(map(len, uncovered))))[-1]

    indices, clusters = [hints.indices], [hints.clusters]
    anchor_count = max(MIN_ANCHOR_COUNT, len(hints.indices) // max(hints.k, k - hints.k))
    for number, cluster in enumerate(uncovered[best], hints.k):
        members = np.flatnonzero(is_free & (mapped[best] == cluster))
        drawn, _ = draw_priority_sample(view.weights[members], anchor_count, rng)
        indices.append(members[drawn])
        clusters.append(np.full(len(drawn), number))
    return Seeds(np.concatenate(indices), np.concatenate(clusters), hints.k + len(uncovered[best]))


def _find_covering_labels(partition: Ints, weights: Floats, hints: Seeds) -> tuple[Ints, Floats]:
    """Return the label that covers each cluster or -1, and the cluster's hints of that label.

    That count is infinite for a label's main cluster, of which it has at most one.
    """
    counts = hints.count_by_group(partition)
    densities = divide_or_default(counts, sum_by_group(partition, weights)[:, None])
    main_densities = densities[counts.argmax(axis=0), np.arange(hints.k)]
    claims = counts * ((counts > 1) & (densities >= MIN_RELATIVE_DENSITY * main_densities))
    claims[find_optimal_matching(counts) & (2 * counts >= counts.max(axis=0))] = np.inf
    return np.where(claims.any(axis=1), claims.argmax(axis=1), -1), claims.max(axis=1)


def _map_partition(
    partition: Ints, hints: Seeds, k: int, view: WeightedPoints, rng: np.random.Generator
) -> Ints:
    """Renumber `partition`: a covered cluster by its label, and the others from `hints.k` to `k`.

    If too few are uncovered, those with the fewest hints count as such; if too many, they merge.
    """
    labels, claims = _find_covering_labels(partition, view.weights, hints)
    order = np.argsort(claims, kind="stable")[: max(k - hints.k, np.count_nonzero(labels < 0))]
    uncovered = order[np.isfinite(claims[order])]
    groups: Ints = np.arange(len(uncovered))
    if len(uncovered) > k - hints.k:
        centres = compute_group_means(view.points, view.weights, partition)[uncovered]
        sizes = sum_by_group(partition, view.weights)[uncovered]
        groups = cluster_by_ward(centres, sizes, k - hints.k, rng)
    labels[uncovered] = hints.k + groups
    return labels[partition]


def _count_met_hints(partitions: list[Ints], weights: Floats, hints: Seeds) -> Floats:
    """Count the hints that each partition meets, less its gain from larger hinted clusters.

    The sizes are compared with those in the first partition.
    """
    sizes = np.array([sum_by_group(each, weights, hints.k)[: hints.k] for each in partitions])
    growth = (sizes - sizes[0]).clip(0) / weights.sum()
    met = np.count_nonzero([each[hints.indices] == hints.clusters for each in partitions], axis=1)
    return met - growth @ hints.counts
