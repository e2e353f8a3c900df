"""Editing the new sample's labels in a warm start: add, remove, split and merge clusters.

The edits decide which units the assigner needs. They report no events: `lineage.py` does that.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse

from ensemble_lib.clustering.members.ward import compute_ward_costs
from ensemble_lib.clustering.methods.method_result import Method
from ensemble_lib.core.arrays import Bools, Floats, Ints, sum_by_group
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.distances import compute_squared_distances, compute_squared_norms
from ensemble_lib.core.numerics.groups import compute_cluster_means
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.numerics.sparse_graphs import find_components
from ensemble_lib.core.progress import Progress
from ensemble_lib.fitting.minimum_size import compute_unit_labels
from ensemble_lib.fitting.refit.change_tests import (
    DEPLETION_RATIO,
    MIN_MERGE_DENSITY,
    DensityValley,
    WeightedRows,
    compute_min_cluster_weight,
    has_significant_share_drop,
    measure_valley,
)
from ensemble_lib.fitting.sample_clustering import run_method
from ensemble_lib.model.assignment.assigner import apply_metric_unquantized
from ensemble_lib.model.assignment.row_assignments import sum_by_cluster
from ensemble_lib.model.monitoring.border_density import MIN_CLUSTER_ROWS, find_neighbour_indices
from ensemble_lib.preprocessing.sampling.coreset import build_coreset
from ensemble_lib.preprocessing.sampling.sample_sizes import DEFAULT_UNITS
from ensemble_lib.preprocessing.sampling.subsample import draw_priority_sample

MAX_MERGE_DISTANCE_RATIO = 0.7
"""Two clusters merge only below this fraction of their original centre distance, because the
segments of one unimodal distribution never had a valley between them."""
MAX_OUTLIER_ROWS = 4_000
REFINEMENT_STEPS = 4
MAX_DENSE_DISTANCE_RATIO = 0.4
"""A row is denser than background noise below this fraction of the noise's kNN distance."""
ADJACENT_CLUSTERS = 3
"""A cluster is tested against this many clusters with the nearest centres."""


@dataclass
class Partition:
    """The sample's mutable labels. Previous clusters keep their indices; new ones are appended."""

    rows: WeightedRows
    jittered_rows: WeightedRows
    """For density tests, so that the steps of a discrete column are not taken for valleys."""
    labels: Ints
    """-1 for background noise."""
    parents: list[int]
    """For each cluster, the previous cluster that it is or was split from; otherwise -1."""
    min_weight: float
    """The `min_cluster_size` setting, in effective rows."""
    changed: set[int] = field(default_factory=set)
    """The clusters that need new units."""
    removed: dict[int, int] = field(default_factory=dict)
    """Maps each removed cluster to the cluster that took its rows."""

    @property
    def active_clusters(self) -> list[int]:
        """The indices of the clusters that were not removed, including empty ones."""
        return [cluster for cluster in range(len(self.parents)) if cluster not in self.removed]

    @property
    def sizes(self) -> Floats:
        """The weight of each cluster, removed ones included, without background noise."""
        return sum_by_cluster(self.labels, self.rows.weights, len(self.parents))

    @property
    def centres(self) -> Floats:
        """The weighted mean of each cluster, removed ones included; NaN for an empty one."""
        return compute_cluster_means(*self.rows, self.labels, len(self.parents))

    def is_large_enough(self, mask: Bools) -> bool:
        """Return whether the rows in `mask` have the weight that a new cluster needs."""
        weights = self.rows.weights
        min_weight = max(self.min_weight, compute_min_cluster_weight(float(weights.sum())))
        return bool(weights @ mask >= min_weight)

    def is_depleted(self, cluster: int, baseline_share: float) -> bool:
        """Return whether `cluster` lost most of its `baseline_share` or is below `min_weight`."""
        total, size = float(self.rows.weights.sum()), self.rows.weights @ (self.labels == cluster)
        return has_significant_share_drop(size, baseline_share, total) or size < self.min_weight

    def add_cluster(self, mask: Bools, parent: int) -> int:
        """Move the rows in `mask` to a new cluster, and return its index."""
        cluster = len(self.parents)
        self.labels[mask] = cluster
        self.parents.append(parent)
        self.changed.add(cluster)
        return cluster

    def remove_cluster(self, cluster: int, successor: int) -> None:
        """Remove `cluster`, and move its remaining rows to `successor`."""
        self.labels[self.labels == cluster] = successor
        self.removed = {key: successor if to == cluster else to for key, to in self.removed.items()}
        self.removed[cluster] = successor
        self.changed.discard(cluster)

    def merge_clusters(self, first: int, second: int) -> None:
        """Merge the smaller of the two clusters into the larger."""
        smaller, larger = sorted((first, second), key=lambda cluster: self.sizes[cluster])
        self.remove_cluster(smaller, larger)
        self.changed.add(larger)

    def measure_valley(self, first: Bools, second: Bools) -> DensityValley:
        """Estimate how far the density drops between the rows of two masks."""
        return measure_valley(self.jittered_rows.take(first), self.jittered_rows.take(second))


def find_dense_outliers(rows: WeightedRows, is_outlier: Bools) -> Bools:
    """Flag the outliers that are denser than the background noise known to be among them."""
    indices, dense = np.flatnonzero(is_outlier), np.zeros(len(is_outlier), bool)
    if len(indices) >= MIN_CLUSTER_ROWS:
        neighbours = find_nearest(
            rows.points[indices], _subsample_points(rows, indices), MIN_CLUSTER_ROWS
        )
        distances = np.sqrt(neighbours.squared[:, -1])
        dense[indices] = distances < MAX_DENSE_DISTANCE_RATIO * np.quantile(distances, 0.9)
    return dense


def detect_new_clusters(
    partition: Partition, is_outlier: Bools, previous_units: WeightedRows
) -> Iterator[Bools]:
    """Yield a row mask for each separated group of outliers where `previous_units` are sparse."""
    if not partition.is_large_enough(is_outlier):
        return
    rows, indices = partition.jittered_rows, np.flatnonzero(is_outlier)
    subsample = _subsample_points(rows, indices)
    representatives = find_nearest(rows.points[indices], subsample).index[:, 0]
    groups = np.full(len(is_outlier), -1)
    groups[indices] = _find_knn_components(subsample)[representatives]
    previous_k = len(partition.parents)
    for group in np.argsort(-sum_by_group(groups[indices], rows.weights[indices]), kind="stable"):
        if not partition.is_large_enough(groups == group):
            break
        component = (groups == group) & (partition.labels < previous_k)
        if not partition.is_large_enough(component):
            continue
        for mask in _refine_group(partition, component), component:
            if (
                partition.is_large_enough(mask)
                and _is_novel(partition, mask, previous_units)
                and _is_separated(partition, mask)
            ):
                yield mask
                break


def remove_depleted_clusters(partition: Partition, baseline_shares: Floats) -> None:
    """Reassign the rows of each depleted cluster, unless valleys still separate it."""
    labels, points = partition.labels, partition.rows.points
    for cluster, share in enumerate(baseline_shares):
        if not partition.is_depleted(cluster, share):
            continue
        if not (adjacent := _find_adjacent_clusters(partition.centres, cluster)):
            continue
        inside = labels == cluster
        too_small = partition.sizes[cluster] < max(partition.min_weight, MIN_CLUSTER_ROWS)
        valleys = (partition.measure_valley(inside, labels == other) for other in adjacent)
        if too_small or not all(valley.is_separating for valley in valleys):
            others = np.flatnonzero(~inside & (labels >= 0))
            nearest_other = find_nearest(points[inside], points[others]).index[:, 0]
            labels[inside] = labels[others[nearest_other]]
            partition.remove_cluster(cluster, adjacent[0])


def split_changed_clusters(
    partition: Partition,
    previous_units: WeightedRows,
    unit_labels: Ints,
    method: Method,
    context: FitContext,
) -> None:
    """Bisect each changed cluster that has a density valley which its previous units lack."""
    pending = sorted(partition.changed)
    while pending:
        cluster = pending.pop()
        inside, parent = partition.labels == cluster, partition.parents[cluster]
        part = _bisect_cluster(partition, cluster, method, context)
        rest = inside & ~part
        if not (partition.is_large_enough(part) and partition.is_large_enough(rest)):
            continue
        if not partition.measure_valley(part, rest).is_separating:
            continue
        units = previous_units.take(unit_labels == parent)
        sides = part[inside][find_nearest(units.points, partition.rows.points[inside]).index[:, 0]]
        if not measure_valley(units.take(sides), units.take(~sides)).is_separating:
            # A new cluster between two previous ones has rows in both.
            if _is_novel(partition, part, previous_units):
                part |= _refine_group(partition, part) & ~inside & (partition.labels >= 0)
            pending += [cluster, partition.add_cluster(part, parent)]


def merge_converged_clusters(partition: Partition, moved: Bools, origins: Floats) -> None:
    """Merge each moved or changed cluster with an adjacent one if no valley is between them.

    `origins` are the previous clusters' centres when they were first fitted.
    """
    labels, centres = partition.labels, partition.centres
    for cluster in sorted({*np.flatnonzero(moved).tolist(), *partition.changed}, reverse=True):
        if cluster in partition.removed:
            continue
        for other in _find_adjacent_clusters(centres, cluster):
            pair = [cluster, other]
            if max(pair) < len(origins):
                max_distance = MAX_MERGE_DISTANCE_RATIO * math.dist(*origins[pair])
                if not math.dist(*centres[pair]) < max_distance:
                    continue
            elif partition.sizes[other] < MIN_CLUSTER_ROWS:  # too rare to show a valley
                continue
            valley = partition.measure_valley(labels == cluster, labels == other)
            if valley.relative_density >= MIN_MERGE_DENSITY:
                partition.merge_clusters(cluster, other)
                centres = partition.centres
                break


def enforce_cluster_count(
    partition: Partition, k: int, method: Method, context: FitContext
) -> None:
    """Merge clusters by Ward's criterion, or bisect the one with the most inertia, to reach `k`."""
    while len(active := partition.active_clusters) > k:
        centres, sizes = np.nan_to_num(partition.centres[active]), partition.sizes[active] + 1e-9
        costs = compute_ward_costs(centres, sizes)
        first, second = divmod(int(costs.argmin()), len(active))
        partition.merge_clusters(active[first], active[second])
    for _ in range(k - len(partition.active_clusters)):
        assigned = partition.labels >= 0
        rows, labels = partition.rows.take(assigned), partition.labels[assigned]
        inertias = ((rows.points - partition.centres[labels]) ** 2).sum(axis=1) * rows.weights
        widest = int(sum_by_group(labels, inertias).argmax())
        part = _bisect_cluster(partition, widest, method, context)
        if partition.is_large_enough(part):
            partition.add_cluster(part, partition.parents[widest])
            partition.changed.add(widest)


def _subsample_points(rows: WeightedRows, indices: Ints) -> Floats:
    """Return the points of at most `MAX_OUTLIER_ROWS` of the rows at `indices`."""
    rng = np.random.default_rng(0)
    drawn, _ = draw_priority_sample(rows.weights[indices], MAX_OUTLIER_ROWS, rng)
    return rows.points[indices[drawn]]


def _refine_group(partition: Partition, mask: Bools) -> Bools:
    """Return the ball around the rows in `mask`: without their outliers, with rows they missed."""
    points, labels, initial = partition.rows.points, partition.labels, mask
    to_own_centre = np.where(
        labels < 0, np.inf, compute_squared_norms(points - partition.centres[labels])
    )
    for _ in range(REFINEMENT_STEPS):
        own_points = points[mask]
        median_point = np.median(own_points, axis=0)
        squared = compute_squared_norms(points - median_point)
        own_squared = squared[mask]
        quartiles = np.quantile(own_squared, [0.25, 0.75])
        lower, upper = np.sqrt(quartiles)
        within = np.sqrt(squared) <= upper + 2 * (upper - lower)
        mask = within & (initial | (squared < to_own_centre))
    return mask


def _is_novel(partition: Partition, mask: Bools, previous_units: WeightedRows) -> bool:
    """Return whether the region of `mask` held far less weight at the previous fit than now.

    This rejects a group of outliers that was already there.
    """
    points, weights = partition.rows
    nearby = np.unique(find_nearest(points[mask], previous_units.points).index)
    inside = nearby[mask[find_nearest(previous_units.points[nearby], points).index[:, 0]]]
    previous_share = previous_units.weights[inside].sum() / previous_units.weights.sum()
    return bool(previous_share < DEPLETION_RATIO * (weights @ mask) / weights.sum())


def _is_separated(partition: Partition, mask: Bools) -> bool:
    """Return whether a valley separates `mask` from the cluster nearest to most of its rows."""
    points, others = partition.jittered_rows.points, ~mask & (partition.labels >= 0)
    if others.any():
        probes = points[mask][:: math.ceil(mask.sum() / 200)]
        closest = partition.labels[others][find_nearest(probes, points[others]).index[:, 0]]
        others &= partition.labels == np.bincount(closest).argmax()
    # A few remaining rows, such as the group's own edge, are no evidence against it.
    if not partition.is_large_enough(others):
        return True
    return partition.measure_valley(mask, others).is_separating


def _bisect_cluster(
    partition: Partition, cluster: int, method: Method, context: FitContext
) -> Bools:
    """Run `method` with k = 2 on `cluster`, and return the row mask of the smaller part."""
    inside, part = partition.labels == cluster, np.zeros(len(partition.labels), bool)
    rows = partition.rows.take(inside)
    if len(rows.weights) < 2 or rows.weights.sum() < 2 * MIN_CLUSTER_ROWS:
        return part
    units = build_coreset(*rows, DEFAULT_UNITS, context.create_rng("halve"))
    result = run_method(method, units, 2, replace(context, progress=Progress()))
    points = apply_metric_unquantized(rows.points, result.metric)
    sides = compute_unit_labels(result) == 1
    second = sides[find_nearest(points, result.units.points).index[:, 0]]
    part[inside] = second if 2 * rows.weights @ second <= rows.weights.sum() else ~second
    return part


def _find_adjacent_clusters(centres: Floats, cluster: int) -> list[int]:
    """Return up to `ADJACENT_CLUSTERS` other non-empty clusters, by distance of their centres."""
    filled = np.nan_to_num(centres)
    squared = compute_squared_distances(filled[[cluster]], filled)[0]
    others = np.flatnonzero(~np.isnan(centres[:, 0]) & (np.arange(len(squared)) != cluster))
    return others[np.argsort(squared[others], kind="stable")][:ADJACENT_CLUSTERS].tolist()


def _find_knn_components(points: Floats) -> Ints:
    """Label the components of the kNN graph, without the long links of isolated points."""
    if len(points) < 2:
        return np.zeros(len(points), int)
    neighbours = find_neighbour_indices(points, MIN_CLUSTER_ROWS - 1)
    starts, ends = np.repeat(np.arange(len(points)), neighbours.shape[1]), neighbours.ravel()
    link_vectors = points[starts] - points[ends]
    lengths = np.linalg.norm(link_vectors, axis=1)
    radii = lengths.reshape(neighbours.shape).max(axis=1, initial=0)
    short = lengths <= 3 * radii[ends]
    graph = sparse.coo_array((short[short], (starts[short], ends[short])), (len(points),) * 2)
    return find_components(graph)
