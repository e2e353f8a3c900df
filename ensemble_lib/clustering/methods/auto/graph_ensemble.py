"""The default method on the neighbour graph: for embeddings, and for many clusters.

Mixtures and spectral cuts cost k² for each row, and assume more than an embedding holds. These
members are communities, k-means on smoothed points, and the density tree.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ensemble_lib.clustering.consensus_functions.ensemble import Ensemble
from ensemble_lib.clustering.members.mixture import compute_whitening
from ensemble_lib.clustering.members.resolution_sweep import (
    KnnGraph,
    ResolutionSweep,
    build_knn_graph,
    build_sweeps,
)
from ensemble_lib.clustering.members.ward import run_kmeans_from_ward
from ensemble_lib.clustering.methods.auto.candidate_fusion import compute_metric_divisor
from ensemble_lib.clustering.methods.auto.support import discount_support_by_disagreement
from ensemble_lib.clustering.methods.method_result import MethodResult, ResampledFits
from ensemble_lib.clustering.selection.sample_graph import SampleGraph
from ensemble_lib.clustering.selection.validity_indices import (
    compute_explained_variance,
    compute_min_separation,
    compute_separation,
    compute_silhouette,
)
from ensemble_lib.core.arrays import Floats, Ints, divide_or_default
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.contingency_scores import compute_ari
from ensemble_lib.core.numerics.groups import compute_group_means, renumber_labels
from ensemble_lib.core.numerics.links import LINK_COUNT, search_neighbours
from ensemble_lib.core.numerics.quantization import quantize_values
from ensemble_lib.preprocessing.sampling.subsample import build_subsample_coreset
from ensemble_lib.preprocessing.sampling.weighted_points import WeightedPoints

MAX_MIXTURE_CLUSTERS = 64
"""Above this k, the default method uses the graph ensemble."""
MAX_METRIC_DIMENSIONS = 16
"""In more dimensions there is only one round, as a learnt metric would amplify noise."""
MIN_UNDISPUTED_ARI = 0.995
"""From this ARI between the consensus and the density tree, one round is enough."""
LOCAL_WHITENING_STEPS = 4
WEIGHT_SHARPNESS = 10
"""A member that scores a tenth below the best gets 1/e of its weight."""
MIN_SEPARATION_GAIN = 1.0
"""The gain in separation that a candidate needs to replace the first consensus."""


class _Round(NamedTuple):
    metric: Floats
    knn_graph: KnnGraph
    members: Ensemble
    records: list[dict[str, Any]]


class _Candidate(NamedTuple):
    name: str
    labels: Ints
    separation: float
    """The separation of all its clusters, plus that of the least separated one."""
    origin: _Round


def fit_graph_ensemble(graph: SampleGraph, k: int, context: FitContext) -> MethodResult:
    """Cluster the subsample of `graph` into k clusters, by the best-separated candidate.

    If the candidates of a low-dimensional table disagree, two more rounds try learnt metrics.
    """
    view, metric = graph.view_and_metric
    candidates = _generate_round_candidates(
        metric, graph.knn_graph, graph.get_sweeps(k, k), 1, k, context
    )
    consensus, tree = (item.labels for item in candidates)
    if (
        1 < metric.shape[1] <= MAX_METRIC_DIMENSIONS
        and compute_ari(consensus, tree) < MIN_UNDISPUTED_ARI
    ):
        candidates += _generate_candidates_under_metric(
            view, _whiten_neighbour_offsets(view, metric), 2, k, context
        )
        whitening = compute_whitening(
            view.apply_linear_map(metric), max(candidates[2:], key=_get_sort_key).labels, 0
        )
        candidates += _generate_candidates_under_metric(view, metric @ whitening, 3, k, context)
    with context.progress.time_stage("agree"):
        first = candidates[0]._replace(separation=candidates[0].separation + MIN_SEPARATION_GAIN)
        best = max([first, *candidates[1:]], key=_get_sort_key)
        metric, knn_graph, members, records = best.origin
        metric = quantize_values(metric / compute_metric_divisor(view.points, metric))
        result_units = build_subsample_coreset(
            *graph.subsample, graph.units, metric, context.create_rng("many")
        )
        members = Ensemble(members.labels, result_units.weights)
        support = discount_support_by_disagreement(
            np.eye(best.labels.max() + 1, dtype=np.float32)[best.labels], members
        )
        if context.embedded:
            support *= _compute_typicality(knn_graph)[:, None]
    results = [{"name": item.name, "weight": float(item.name == best.name)} for item in candidates]
    results.sort(key=lambda item: item["weight"] == 0)
    record = {"members": records, "results": results}
    resamples = _select_half_sample_fits(members, best.labels)
    return MethodResult(
        result_units, [support], "votes", members, record, metric, resamples=resamples
    )


def _select_half_sample_fits(members: Ensemble, labels: Ints) -> ResampledFits:
    """Return, of the two members on each disjoint half of the rows, the one nearer to `labels`."""
    halves = members.labels.T[:4].reshape(2, 2, -1)
    nearest = [max(pair, key=partial(compute_ari, labels)) for pair in halves]
    return ResampledFits(np.column_stack(nearest), np.full(2, 1 / 2))


def _get_sort_key(candidate: _Candidate) -> tuple[int, float]:
    """Order candidates by cluster count, then by separation."""
    return int(candidate.labels.max()), candidate.separation


def _whiten_neighbour_offsets(view: WeightedPoints, metric: Floats) -> Floats:
    """Return the metric that makes nearest-neighbour offsets isotropic; separates thin sheets."""
    for _ in range(LOCAL_WHITENING_STEPS):
        points = view.jittered_points @ metric
        offsets = (points - points[search_neighbours(points, 2)[1].T]).reshape(-1, points.shape[1])
        variances, axes = np.linalg.eigh(offsets.T @ offsets)
        metric = metric @ axes / np.sqrt(divide_or_default(variances, variances[-1:], 1).clip(1e-4))
    return metric


def _generate_candidates_under_metric(
    view: WeightedPoints, metric: Floats, round_number: int, k: int, context: FitContext
) -> list[_Candidate]:
    """Build the kNN graph and its sweeps under `metric`, and return that round's candidates."""
    with context.progress.time_stage("generate"):
        knn_graph = build_knn_graph(view.jittered_points @ metric, view.weights, context.embedded)
        sweeps = build_sweeps(knn_graph, k, k, context)
    return _generate_round_candidates(metric, knn_graph, sweeps, round_number, k, context)


def _generate_round_candidates(
    metric: Floats,
    knn_graph: KnnGraph,
    sweeps: list[ResolutionSweep],
    round_number: int,
    k: int,
    context: FitContext,
) -> list[_Candidate]:
    """Return one round's two candidates: the members' consensus and the density tree."""
    with context.progress.time_stage("generate"):
        links, cuts = knn_graph.links, []
        for sweep in sweeps:
            cuts += [
                ("smoothed k-means", sweep.cluster_by_kmeans(k)),
                ("communities", sweep.cluster_by_communities(k)),
            ]
        tree = renumber_labels(knn_graph.tree.cut_into(k))
        members = Ensemble(
            np.column_stack([*(renumber_labels(labels) for _, labels in cuts), tree]),
            knn_graph.weights,
        )
    with context.progress.time_stage("agree"):
        consensus, member_weights = _compute_centroid_consensus(
            members, knn_graph, k, context.create_rng("agree", round_number)
        )
    records = [
        {"name": name, "clusters": int(count), "kept": True, "weight": round(float(weight), 4)}
        for name, count, weight in zip(
            [*(name for name, _ in cuts), "density tree"],
            np.diff(members.offsets),
            member_weights,
            strict=True,
        )
    ]
    origin = _Round(metric, knn_graph, members, records)
    return [
        _Candidate(
            f"{name} {round_number}",
            labels,
            compute_separation(labels, links) + compute_min_separation(labels, links),
            origin,
        )
        for name, labels in {"graph consensus": consensus, "density tree": tree}.items()
    ]


def _compute_centroid_consensus(
    members: Ensemble, knn_graph: KnnGraph, k: int, rng: np.random.Generator
) -> tuple[Ints, Floats]:
    """Return consensus labels and the members' weights.

    Each point moves to the weighted mean of its base clusters' centroids, so that points which the
    members group together coincide; k-means then clusters the moved points.
    """
    points, weights = knn_graph.points, knn_graph.weights
    scores = np.array([_score_member(labels, points, weights) for labels in members.labels.T])
    member_weights = np.exp(
        WEIGHT_SHARPNESS * (scores - scores.max()) / max(abs(scores.max()), 1e-9)
    )
    member_weights /= member_weights.sum()
    centres = np.vstack(
        [compute_group_means(points, weights, labels) for labels in members.labels.T]
    )
    moved = members.indicator @ (
        knn_graph.project_if_spherical(centres) * member_weights[members.owners, None]
    )
    if knn_graph.spherical:  # texts on no topic should take no cluster from the topics
        weights = weights * _compute_typicality(knn_graph) ** 4
    return run_kmeans_from_ward(
        knn_graph.project_if_spherical(moved), weights, k, rng
    ), member_weights


def _score_member(labels: Ints, points: Floats, weights: Floats) -> float:
    """Return explained variance × silhouette; the silhouette alone favours tiny tight clusters."""
    explained = compute_explained_variance(labels, points, weights)
    return explained * compute_silhouette(labels, points, weights)


def _compute_typicality(knn_graph: KnnGraph) -> Floats:
    """Return the median neighbour distance over each row's own, clipped to [0.01, 1].

    It is low for an isolated row, such as a text on no topic.
    """
    distances = knn_graph.distances[:, :LINK_COUNT].mean(axis=1)
    return divide_or_default(np.median(distances), distances, default=1).clip(0.01, 1)
