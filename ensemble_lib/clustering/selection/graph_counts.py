"""Scoring cluster counts up to hundreds, by members on neighbour graphs.

Communities and k-means have different biases, so they agree only on real clusters.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from ensemble_lib.clustering.members.density_tree import build_density_tree
from ensemble_lib.clustering.members.mixture import compute_whitening
from ensemble_lib.clustering.members.resolution_sweep import (
    KnnGraph,
    ResolutionSweep,
    SmoothedHierarchy,
    smooth_halves,
)
from ensemble_lib.clustering.selection.sample_graph import SampleGraph
from ensemble_lib.clustering.selection.validity_indices import compute_silhouette
from ensemble_lib.core.arrays import Ints
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.contingency_scores import compute_ari
from ensemble_lib.core.numerics.links import MAX_KD_TREE_DIMENSIONS, link_neighbours

COUNT_RATIO = 1.3
"""The ratio between successive initial counts."""
SCORING_GRAPH_COUNT = 3
"""The number of graphs that score each count: both halves, and one of all rows."""
MIN_ROWS_PER_CLUSTER = 8
"""The minimum mean cluster size; a neighbour graph cannot resolve smaller clusters."""
MAX_COARSENING = 8
"""k-means is compared with partitions of up to this many times fewer communities."""
MIN_PEAK_RATIO = 1.1
"""A larger count is a peak if it scores this many times the lowest score before it."""
SILHOUETTE_TOLERANCE = 0.001
"""Of counts with silhouettes this close, the smallest is taken: larger ones split large
clusters."""
MIN_SEPARATED_AGREEMENT = 0.85
"""Partitions of uniform data agree at about 0.6, and separated clusters at more than this."""
MIN_PROMINENCE_DROP = 2
"""A count stands if its last branch of the density tree is this many times as prominent as the
next."""
MIN_OVERRIDE_AGREEMENT = 0.9
"""The agreement needed to override the search among small counts; partitions of a thin curve agree
at up to 0.85."""


class CountScore(NamedTuple):
    k: int
    agreement: float
    """The mean ARI between the graphs' communities and their k-means."""
    silhouette: float

    @property
    def score(self) -> float:
        """Agreement × silhouette; higher is better."""
        return round(self.agreement * self.silhouette, 6)


def score_counts(
    graph: SampleGraph, min_k: int, context: FitContext, halves: Sequence[SmoothedHierarchy] = ()
) -> list[CountScore]:
    """Score counts from `min_k` up, refining around the peaks; `halves` go to `build_sweeps`.

    The selected count comes first, and then the others by descending score.
    """
    knn_graph = graph.knn_graph
    counts, scores = _list_initial_counts(knn_graph, min_k, context), dict[int, CountScore]()
    sweeps = graph.get_sweeps(min_k, counts[-1], SCORING_GRAPH_COUNT, halves)
    previous_k = context.previous_k or 0
    if min_k <= previous_k <= counts[-1]:
        counts.append(previous_k)
    with context.progress.time_stage("select"):
        while new := sorted(set(counts) - set(scores)):
            found = context.runner.map(_score_count, new, (knn_graph, sweeps), "select")
            scores |= {item.k: item for item in found}
            ascending = [scores[k] for k in sorted(scores)]
            best = _select_best_count(ascending).k
            # A finer level may peak between two counts of the sweep.
            peaks = [best, *_find_finer_peaks(ascending, best)]
            counts = [
                (a.k + b.k) // 2 for a, b in pairwise(ascending) if a.k in peaks or b.k in peaks
            ]
    return sorted(scores.values(), key=lambda item: (item.k != best, -item.score, item.k))


def score_finer_counts(graph: SampleGraph, k: int, context: FitContext) -> list[CountScore]:
    """Return `score_counts` above k if the k clusters contain separated finer ones, else [].

    Cheap tests come first: a clear count of the density tree is returned alone, and otherwise
    k-means must agree between the two halves, which most tables fail.
    """
    knn_graph, min_k = graph.knn_graph, math.ceil(COUNT_RATIO * k)
    counts = _list_initial_counts(knn_graph, min_k, context)
    if tree_count := _count_tree_branches(graph, min_k, counts[-1]):
        return [CountScore(tree_count, 1, 1)]
    with context.progress.time_stage("generate"):
        halves = smooth_halves(knn_graph, min_k, counts[-1], context)
    shared = knn_graph, halves
    with context.progress.time_stage("select"):
        coarsest, *finer = context.runner.map(_score_count_on_halves, counts, shared, "select")
    if not any(
        item.agreement >= MIN_SEPARATED_AGREEMENT and item.score > coarsest.score for item in finer
    ):
        return []
    scores = score_counts(graph, min_k, context, halves)
    best = max(scores, key=lambda item: item.score)
    return scores if best.agreement >= MIN_OVERRIDE_AGREEMENT and best.k > min_k else []


def _count_tree_branches(graph: SampleGraph, min_k: int, max_k: int) -> int | None:
    """Return the count of separated clusters of any shape, if the density tree shows one clearly.

    In few dimensions the tree is built again in the metric that makes its branches spherical.
    """
    (view, metric), tree = graph.view_and_metric, graph.knn_graph.tree
    if metric.shape[1] <= MAX_KD_TREE_DIMENSIONS:
        view = view.apply_linear_map(metric)
        points = view.jittered_points @ compute_whitening(view, tree.cut_into(max_k // 4 + 1), 0)
        tree = build_density_tree(points, link_neighbours(points), view.weights)
    prominence = tree.prominence[min_k - 2 : max_k] + 1
    drops = prominence[:-1] / prominence[1:]
    k = min_k + int(drops.argmax())
    if drops.max() < MIN_PROMINENCE_DROP:
        return None
    return k if np.bincount(tree.cut_into(k)).min() >= MIN_ROWS_PER_CLUSTER else None


def _select_best_count(ascending: list[CountScore]) -> CountScore:
    """Return the highest-scoring count, or a larger one whose clusters are also separated."""
    best = max(ascending, key=lambda item: item.score)
    if best.agreement < MIN_SEPARATED_AGREEMENT:
        return best
    finer = [item for item in ascending if item.k >= best.k]
    minima = np.minimum.accumulate([item.score for item in finer])
    for item, minimum in zip(finer, minima, strict=True):
        if (
            item.agreement >= MIN_SEPARATED_AGREEMENT
            and item.k >= COUNT_RATIO * best.k
            and item.score > MIN_PEAK_RATIO * minimum
        ):
            return _select_best_count([later for later in finer if later.k >= item.k])
    # The graphs on half of the rows miss the smallest clusters, which the silhouette still sees.
    near = [item for item in finer if item.k < COUNT_RATIO * best.k]
    max_silhouette = max(item.silhouette for item in near)
    return next(item for item in near if item.silhouette >= max_silhouette - SILHOUETTE_TOLERANCE)


def _find_finer_peaks(ascending: list[CountScore], k: int) -> list[int]:
    """Return the best peak above k as a one-item list if k's clusters are separated, else []."""
    best, *finer = (item for item in ascending if item.k >= k)
    minima = np.minimum.accumulate([item.score for item in finer])
    peaks = [
        item
        for item, minimum in zip(finer, minima, strict=True)
        if item.score > MIN_PEAK_RATIO * minimum
    ]
    return (
        [max(peaks, key=lambda item: item.score).k]
        if peaks and best.agreement >= MIN_SEPARATED_AGREEMENT
        else []
    )


def _list_initial_counts(knn_graph: KnnGraph, min_k: int, context: FitContext) -> list[int]:
    """Return geometrically spaced counts from `min_k` to the largest that the rows allow."""
    max_k = max(min(context.settings.max_k, len(knn_graph.points) // MIN_ROWS_PER_CLUSTER), min_k)
    steps = 1 + math.ceil(math.log(max_k / min_k, COUNT_RATIO))
    return np.unique(np.geomspace(min_k, max_k, steps).round()).astype(int).tolist()


def _score_count(shared: tuple[KnnGraph, list[ResolutionSweep]], k: int) -> CountScore:
    """Score k by the agreement of k-means with communities across the sweeps."""
    knn_graph, sweeps = shared
    kmeans_labels = [sweep.cluster_by_kmeans(k) for sweep in sweeps]
    communities = [
        _find_closest_communities(sweep, own, k)
        for sweep, own in zip(sweeps, kmeans_labels, strict=True)
    ]
    agreement = np.mean([compute_ari(*pair) for pair in product(kmeans_labels, communities)])
    silhouette = compute_silhouette(kmeans_labels[-1], knn_graph.points, knn_graph.weights)
    return CountScore(k, max(float(agreement), 0), silhouette)


def _score_count_on_halves(shared: tuple[KnnGraph, list[SmoothedHierarchy]], k: int) -> CountScore:
    """Score k by the agreement of k-means between the two halves of the rows."""
    knn_graph, halves = shared
    first, second = (half.cluster_by_kmeans(k) for half in halves)
    silhouette = compute_silhouette(first, knn_graph.points, knn_graph.weights)
    return CountScore(k, max(compute_ari(first, second), 0), silhouette)


def _find_closest_communities(sweep: ResolutionSweep, labels: Ints, k: int) -> Ints:
    """Return the partition of at most k communities with the highest ARI against `labels`.

    Coarser partitions count too, as community detection splits large clusters before small ones.
    """
    coarser = [
        item[sweep.representative_index]
        for _, item in sweep.partitions
        if k / MAX_COARSENING <= item.max() + 1 < k
    ]
    return max([sweep.cluster_by_communities(k), *coarser], key=partial(compute_ari, labels))
