"""Members on a kNN graph. Each is built once and can then be cut at any number of clusters."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ensemble_lib.clustering.members.communities import (
    build_shared_neighbour_graph,
    merge_communities_to_k,
    run_louvain_sweep,
)
from ensemble_lib.clustering.members.density_tree import (
    DensityTree,
    build_density_tree,
)
from ensemble_lib.clustering.members.ward import (
    MICROCLUSTERS_PER_CLUSTER,
    MIN_MICROCLUSTERS,
    merge_by_ward,
)
from ensemble_lib.core.arrays import Floats, Ints, sum_by_group
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.groups import compute_group_means, find_distinct_rows
from ensemble_lib.core.numerics.kmeans import run_lloyd
from ensemble_lib.core.numerics.links import Links, build_links, search_neighbours
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.numerics.sphere import project_to_sphere
from ensemble_lib.preprocessing.sampling.coreset import build_coreset

GRAPH_VARIANTS = (
    (slice(0, None, 2), 40),
    (slice(1, None, 2), 40),
    (slice(None), 32),
    (slice(None), 24),
    (slice(None), 40),
)
"""For each graph: its slice of the shuffled rows, and its neighbour count among all rows. The first
two graphs share no row, so that their agreement is not an artefact of the sample."""
MIN_ROWS_PER_CLUSTER = 3
"""If half of the rows give fewer per cluster, all graphs use all rows."""
MIN_RESOLUTION = 0.02
SMOOTHING_STEPS = 2
LLOYD_ITERATIONS = 3
RESOLUTION_RATIO = 1.5
"""The ratio of one resolution to the next."""


@dataclass(frozen=True)
class SmoothedHierarchy:
    """Ward's hierarchy of a subset of the points (the nodes), each averaged with its neighbours."""

    representative_index: Ints
    """For each of all points, the index of the node that represents it."""
    points: Floats
    weights: Floats
    ward_levels: list[Ints]
    """Nested clusterings, coarsest first."""
    rng: np.random.Generator
    """The generator that built it; the sweep on these nodes continues its stream."""

    def cluster_by_kmeans(self, k: int) -> Ints:
        """Return labels of at most k clusters for all points, by k-means from Ward's clusters.

        Smoothing contracts each cluster, so a large one is not split merely for its size.
        """
        level = bisect_left(self.ward_levels, k - 1, key=np.max)
        finer = self.ward_levels[min(level, len(self.ward_levels) - 1)]
        labels = _merge_clusters(self.points, self.weights, finer, k)
        _, labels = run_lloyd(self.points, self.weights, labels, LLOYD_ITERATIONS)
        return labels[self.representative_index]


@dataclass(frozen=True)
class ResolutionSweep(SmoothedHierarchy):
    """A `SmoothedHierarchy` with the Louvain communities of its nodes at many resolutions."""

    graph: sparse.csr_array
    partitions: list[tuple[float, Ints]]
    """Resolutions with their communities, coarsest first."""

    def cluster_by_communities(self, k: int) -> Ints:
        """Return labels of at most k communities; they have any shape and tend to equal sizes."""
        fine_enough = (partition for partition in self.partitions if partition[1].max() + 1 >= k)
        resolution, labels = next(fine_enough, self.partitions[-1])
        return merge_communities_to_k(self.graph, labels, resolution, k)[self.representative_index]


class _SweepPlan(NamedTuple):
    rows: Ints
    neighbour_count: int
    min_k: int
    max_k: int
    rng: np.random.Generator
    hierarchy: SmoothedHierarchy | None = None
    """The plan's hierarchy, if `smooth_halves` has built it already."""


@dataclass(frozen=True)
class KnnGraph:
    """Weighted points with their nearest neighbours, which all sweeps share."""

    points: Floats
    weights: Floats
    distances: Floats
    neighbours: Ints
    spherical: bool
    """Whether the points lie on a sphere, onto which their means are projected."""

    @cached_property
    def links(self) -> Links:
        return build_links(self.distances, self.neighbours)

    @cached_property
    def tree(self) -> DensityTree:
        """The density tree, which finds separated clusters of any shape and size."""
        return build_density_tree(self.points, self.links, self.weights)

    def project_if_spherical(self, points: Floats) -> Floats:
        return project_to_sphere(points) if self.spherical else points


def build_knn_graph(points: Floats, weights: Floats, spherical: bool) -> KnnGraph:
    """Search as many neighbours of each point as the largest of `GRAPH_VARIANTS` needs."""
    count = min(max(neighbour_count for _, neighbour_count in GRAPH_VARIANTS), len(points) - 1)
    return KnnGraph(points, weights, *search_neighbours(points, count), spherical)


def build_sweeps(
    knn_graph: KnnGraph,
    min_k: int,
    max_k: int,
    context: FitContext,
    variants: Iterable[int] = range(len(GRAPH_VARIANTS)),
    halves: Sequence[SmoothedHierarchy] = (),
) -> list[ResolutionSweep]:
    """Build a sweep for `min_k` to `max_k` clusters for each index into `GRAPH_VARIANTS`.

    `halves` from `smooth_halves`, for the same counts, are reused; this advances their generators.
    """
    return context.runner.map(
        _build_sweep,
        _plan_sweeps(knn_graph, min_k, max_k, context, variants, halves),
        knn_graph,
        "generate",
    )


def smooth_halves(
    knn_graph: KnnGraph, min_k: int, max_k: int, context: FitContext
) -> list[SmoothedHierarchy]:
    """Build the hierarchies of the two disjoint halves, without the slow community detection."""
    return context.runner.map(
        _build_smoothed_hierarchy,
        _plan_sweeps(knn_graph, min_k, max_k, context, range(2)),
        knn_graph,
        "generate",
    )


def _plan_sweeps(
    knn_graph: KnnGraph,
    min_k: int,
    max_k: int,
    context: FitContext,
    variants: Iterable[int],
    halves: Sequence[SmoothedHierarchy] = (),
) -> list[_SweepPlan]:
    """Choose the rows, neighbour count and generator of each of the `variants`."""
    n, plans = len(knn_graph.points), []
    shuffled = context.create_rng("halves").permutation(n)
    for variant in variants:
        row_slice, neighbour_count = GRAPH_VARIANTS[variant]
        rows = (
            np.sort(shuffled[row_slice]) if n >= 2 * MIN_ROWS_PER_CLUSTER * min_k else np.arange(n)
        )
        # A graph that links a good part of all points has no communities.
        neighbour_count = min(neighbour_count, max(n // 4, 2))
        rng = context.create_rng("ladder", variant)
        hierarchy = halves[variant] if variant < len(halves) else None
        plans.append(_SweepPlan(rows, neighbour_count, min_k, max_k, rng, hierarchy))
    return plans


def _index_neighbourhoods(knn_graph: KnnGraph, plan: _SweepPlan) -> Ints:
    """Return, for all points, the point and its neighbours as indices into `plan.rows`, or -1."""
    point_indices = np.arange(len(knn_graph.points))
    node_index = np.full(len(point_indices), -1)
    node_index[plan.rows] = np.arange(len(plan.rows))
    nearest_neighbours = knn_graph.neighbours[:, : plan.neighbour_count]
    return node_index[np.column_stack([point_indices, nearest_neighbours])]


def _build_smoothed_hierarchy(
    knn_graph: KnnGraph, plan: _SweepPlan, neighbourhoods: Ints | None = None
) -> SmoothedHierarchy:
    """Average the plan's rows with their neighbours, and build nested Ward clusterings of them.

    A point outside those rows is represented by its nearest node.
    """
    rows, neighbour_count, min_k, max_k, rng, _ = plan
    if neighbourhoods is None:
        neighbourhoods = _index_neighbourhoods(knn_graph, plan)
    first_node = (neighbourhoods >= 0).argmax(axis=1)
    representative_index = neighbourhoods[np.arange(len(neighbourhoods)), first_node]
    unmatched = representative_index < 0
    nearest_node = find_nearest(knn_graph.points[unmatched], knn_graph.points[rows]).index[:, 0]
    representative_index[unmatched] = nearest_node

    # Far neighbours connect a community, but would shift a small cluster towards the next one.
    walk = build_shared_neighbour_graph(neighbourhoods[rows, : neighbour_count // 2 + 1])
    walk += sparse.diags_array(1.0 * (walk.sum(axis=1) == 0))
    smoothed, weights = knn_graph.points[rows], knn_graph.weights[rows]
    for _ in range(SMOOTHING_STEPS):
        smoothed = knn_graph.project_if_spherical(walk @ smoothed / walk.sum(axis=1)[:, None])
    count = max(MIN_MICROCLUSTERS, MICROCLUSTERS_PER_CLUSTER * max_k)
    ward_levels = [_split_into_microclusters(smoothed, weights, count, rng)]
    while (count := (ward_levels[0].max() + 1) // 2) >= min_k:
        ward_levels.insert(0, _merge_clusters(smoothed, weights, ward_levels[0], count))
    return SmoothedHierarchy(representative_index, smoothed, weights, ward_levels, rng)


def _build_sweep(knn_graph: KnnGraph, plan: _SweepPlan) -> ResolutionSweep:
    """Build the smoothed hierarchy, and communities at falling resolutions down to `plan.min_k`."""
    rows, _, min_k, max_k, _, hierarchy = plan
    neighbourhoods = _index_neighbourhoods(knn_graph, plan)
    smoothed = hierarchy or _build_smoothed_hierarchy(knn_graph, plan, neighbourhoods)
    graph = build_shared_neighbour_graph(neighbourhoods[rows])
    partitions: list[tuple[float, Ints]] = []
    step_count = np.log(max_k / MIN_RESOLUTION) / np.log(RESOLUTION_RATIO)
    resolutions = max_k / RESOLUTION_RATIO ** np.arange(step_count)
    sweep = run_louvain_sweep(graph, resolutions, smoothed.rng)
    for resolution, labels in zip(resolutions, sweep, strict=True):
        partitions.insert(0, (float(resolution), labels))
        if labels.max() < min_k:
            break
    return ResolutionSweep(**vars(smoothed), graph=graph, partitions=partitions)


def _split_into_microclusters(
    points: Floats, weights: Floats, count: int, rng: np.random.Generator
) -> Ints:
    """Return each point's unit index in a coreset of at most `count` units."""
    units = build_coreset(points, weights, count, rng)
    return units.unit_index[find_distinct_rows(points)[1]]


def _merge_clusters(points: Floats, weights: Floats, labels: Ints, k: int) -> Ints:
    """Merge the clusters of `labels` into k by Ward's linkage; return the points' new labels."""
    centres = compute_group_means(points, weights, labels)
    return merge_by_ward(centres, sum_by_group(labels, weights), k)[labels]
