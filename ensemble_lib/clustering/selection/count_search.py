"""Scoring small cluster counts on one subsample, by members with many different counts."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ensemble_lib.clustering.consensus_functions.graph_cuts import compute_lwgp_embedding
from ensemble_lib.clustering.members import families
from ensemble_lib.clustering.members.density_tree import build_density_tree
from ensemble_lib.clustering.members.mixture import (
    CovarianceType,
    compute_whitening,
    reduce_dimensions,
)
from ensemble_lib.clustering.selection import validity_indices as indices
from ensemble_lib.clustering.selection.feature_relevance import compute_column_relevance
from ensemble_lib.core.arrays import Bools, Floats, Ints, sum_by_group
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.groups import renumber_labels
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.numerics.normalized_cut import cluster_embedding
from ensemble_lib.core.numerics.sparse_graphs import build_neighbour_matrix, find_components
from ensemble_lib.preprocessing.sampling.coreset import Coreset
from ensemble_lib.preprocessing.sampling.subsample import draw_subsample
from ensemble_lib.preprocessing.sampling.weighted_points import (
    WeightedPoints,
    build_weighted_points,
)

MAX_SEARCH_K = 48
"""Larger counts are scored on the neighbour graph, whose cost is not quadratic in k."""
SEARCH_ROWS = 2_000
SHAPE_SEARCH_ROWS = 5_000
"""For up to three columns, where thin shapes need more rows and the neighbour search is fast."""
MEMBER_COUNT_STEPS = 8
MIN_GROUP_ROWS = 6
"""Fewer distant rows are outliers, not a cluster."""
MAX_EXHAUSTIVE_K = 12
"""Every k up to this is tried."""
MAX_EIGENGAP = 0.8
"""Cap on the eigengap; without it, groups of clusters would always beat the clusters."""
COUNT_INDEX_WEIGHTS = {
    "separation drop": 16.7,
    "eigengap": 8.3,
    "prominence drop": 6.3,
    "top-quartile ARI": 23.8,
    "centroid mismatch": 68.9,
}
"""Each index's coefficient in a candidate's log-odds; scripts/fit_weights.py fits them."""


class CountCandidate(NamedTuple):
    k: int
    labels: Ints
    index_values: Floats
    """In the order of `COUNT_INDEX_WEIGHTS`."""
    decisive: bool
    """Whether every candidate with k + 1 clusters cuts several times as many neighbour links."""

    @property
    def score(self) -> float:
        """The sum of `index_values` weighted by `COUNT_INDEX_WEIGHTS`; higher is better."""
        return round(float(self.index_values @ list(COUNT_INDEX_WEIGHTS.values())), 6)


class CountSearch(NamedTuple):
    candidates: list[CountCandidate]
    """Best first."""
    has_structure: bool
    """Whether the best candidate is decisive, or fits better than one Gaussian."""
    dimension_count: int
    missed_group_count: int
    """The number of small distant groups that the best candidate leaves in larger clusters."""


def search_cluster_counts(
    units: Coreset, rng: np.random.Generator, row_weight: float = 1
) -> CountSearch:
    """Fit members of up to `MAX_SEARCH_K` clusters on a subsample; return the scored candidates.

    `row_weight` is as in `FitContext`.
    """
    row_count = SHAPE_SEARCH_ROWS if units.rows.shape[1] <= 3 else SEARCH_ROWS
    points, weights = draw_subsample(units, row_count, rng)
    # Cap the weights, or a few frequent rows inside a cluster would count as one more.
    full_view, n = build_weighted_points(points, weights, rng, weight_cap=1), len(points)
    columns = compute_column_relevance(full_view)
    view = full_view.apply_linear_map(columns.matrix)
    max_k = min(MAX_SEARCH_K, max(MAX_EXHAUSTIVE_K // 2, math.isqrt(2 * n)), n - 1)
    inputs = families.build_member_inputs(view, max_k + 1)
    cluster_counts = np.geomspace(min(3, max_k), max_k, MEMBER_COUNT_STEPS)
    members = families.generate_family_members(inputs, cluster_counts, {}, rng, FitContext())
    candidates = _build_count_candidates(inputs, members, max_k, rng)
    candidates.sort(key=lambda candidate: -candidate.score)
    best = candidates[0]
    has_structure = best.decisive or (
        columns.structured and _has_better_bic_than_one_gaussian(best, view)
    )

    def count_rows(is_selected: Bools) -> float:
        """Count the selected points with their duplicates, which `weights` only estimate."""
        rows = find_nearest(points[is_selected], units.rows).index[:, 0]
        return float(np.rint(units.row_weights[rows] / row_weight).clip(1).sum())

    missed_count = _count_missed_groups(best.labels, inputs, count_rows)
    return CountSearch(candidates, has_structure, view.points.shape[1], missed_count)


def _count_missed_groups(
    labels: Ints, inputs: families.MemberInputs, count_rows: Callable[[Bools], float]
) -> int:
    """Count the compact groups that are a minority of their cluster and far from all other points.

    Far means farther than the points' root mean square distance from their mean and, in many
    dimensions, than their typical distance to a neighbour. The indices miss such a group, as they
    weigh a cluster by its distinct rows. `count_rows` takes a mask of the points.
    """
    view, squared_lengths = inputs.view, inputs.links.lengths**2
    total_variance = view.scatter.trace() / view.weights.sum()
    min_squared_gap = max(total_variance, 2 * np.median(squared_lengths[:, 0]))
    is_short = 1.0 * (squared_lengths <= min_squared_gap)
    graph = build_neighbour_matrix(inputs.links.neighbours.copy(), is_short, len(labels))
    graph.eliminate_zeros()
    groups, cluster_sizes, count = find_components(graph), np.bincount(labels), 0
    for group in range(groups.max() + 1):
        inside = groups == group
        points = view.jittered_points[inside]
        if 2 * len(points) < cluster_sizes[labels[inside]].min():
            squared_gap = find_nearest(points, view.jittered_points[~inside]).squared.min()
            is_far = squared_gap > max(min_squared_gap, 9 * points.var(axis=0).sum())
            count += bool(is_far and count_rows(inside) >= MIN_GROUP_ROWS)
    return count


def _build_count_candidates(
    inputs: families.MemberInputs,
    members: families.GeneratedMembers,
    max_k: int,
    rng: np.random.Generator,
) -> list[CountCandidate]:
    """Return three candidates for each promising k, with their indices.

    They are the cuts of the consensus of all members, of that of the mixtures, and of the tree.
    """
    view, links = inputs.view, inputs.links
    all_members = families.select_members_by_type(members)
    mixtures = families.select_members_by_type(members, families.MIXTURE_TYPES)
    tree = build_density_tree(view.jittered_points, links, view.weights)
    (eigenvalues, vectors), (_, mixture_vectors) = (
        compute_lwgp_embedding(item, max_k + 1) for item in (all_members, mixtures)
    )
    eigengaps = _compute_log_increments(1 - np.pad(eigenvalues, (0, max_k))[1 : max_k + 1])
    prominence_drops = -_compute_log_increments(
        np.pad(tree.prominence / len(view.points), (0, max_k))[:max_k]
    )
    # Of the larger counts, only those with the largest eigengaps and drops are tried.
    larger = (
        MAX_EXHAUSTIVE_K
        + 1
        + np.argsort(-(2 * eigengaps + prominence_drops)[MAX_EXHAUSTIVE_K - 1 :], kind="stable")[:4]
    )
    tried = sorted({*range(2, min(max_k, MAX_EXHAUSTIVE_K) + 1), *larger.tolist()})

    _, first, inverse = np.unique(
        all_members.labels, axis=0, return_index=True, return_inverse=True
    )
    weights = sum_by_group(inverse, view.weights)
    cuts = {}
    separations = {}
    for k in sorted({*tried, *(k + 1 for k in tried)}):
        consensus = [
            cluster_embedding(item[first, :k], weights, k, rng, 1)
            for item in (vectors, mixture_vectors)
        ]
        cuts[k] = [
            renumber_labels(labels)
            for labels in (*(item[inverse] for item in consensus), tree.cut_into(k))
        ]
        separations[k] = [indices.compute_min_separation(labels, links) for labels in cuts[k]]

    def build_candidate(k: int, labels: Ints, separation: float) -> CountCandidate:
        """Compute the `COUNT_INDEX_WEIGHTS` indices of `labels`, given their minimum separation."""
        separation_drop = separation - max(separations[k + 1])
        index_values = [
            separation_drop * indices.compute_dimension_discount(view),
            min(eigengaps[k - 2], MAX_EIGENGAP) * math.log(2 * k),
            prominence_drops[k - 2],
            indices.compute_top_quartile_ari(labels, mixtures),
            indices.compute_centroid_mismatch_rate(labels, view),
        ]
        return CountCandidate(k, labels, np.array(index_values), separation_drop > 1)

    return [
        build_candidate(k, *pair)
        for k in tried
        for pair in zip(cuts[k], separations[k], strict=True)
    ]


def _compute_log_increments(values: Floats) -> Floats:
    """Return the differences of the values' logarithms; an offset makes values near 0 equal."""
    return np.diff(np.log(values + 2 * indices.MIN_CUT_RATIO))


def _has_better_bic_than_one_gaussian(candidate: CountCandidate, view: WeightedPoints) -> bool:
    """Return whether the clusters, as tied or full Gaussians, beat one Gaussian by BIC."""
    whitened, labels = reduce_dimensions(view), candidate.labels
    one_cluster = np.zeros_like(labels)
    whitened = whitened.apply_linear_map(compute_whitening(whitened, one_cluster, shrinkage=0))
    n, width = whitened.points.shape
    parameters: dict[CovarianceType, int] = {
        "tied": width + 1,
        "full": (width + 1) * (width + 2) // 2,
    }
    return any(
        indices.compute_log_likelihood(labels, whitened, covariance_type)
        - indices.compute_log_likelihood(one_cluster, whitened, covariance_type)
        > (candidate.k - 1) * parameter_count * math.log(n) / (2 * n)
        for covariance_type, parameter_count in parameters.items()
    )
