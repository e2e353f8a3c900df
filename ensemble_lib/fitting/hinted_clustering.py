"""Running a method under hints: its unhinted result and members become the hints' candidates."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ensemble_lib.clustering.consensus_functions.ensemble import Ensemble
from ensemble_lib.clustering.consensus_functions.support import normalise_rows
from ensemble_lib.clustering.hints import steering
from ensemble_lib.clustering.hints.classifiers import compute_column_factors
from ensemble_lib.clustering.hints.coverage import (
    count_uncovered_clusters,
    split_partly_covered_clusters,
)
from ensemble_lib.clustering.hints.seeds import Seeds
from ensemble_lib.clustering.hints.steering import Metric, SteeredClustering, UnhintedEnsemble
from ensemble_lib.clustering.members.mixture import compute_whitening
from ensemble_lib.clustering.methods.auto import candidates
from ensemble_lib.clustering.methods.auto.candidate_fusion import (
    CLASSIFIER_WEIGHT,
    build_row_metric,
    fit_row_classifier,
)
from ensemble_lib.clustering.methods.auto.graph_ensemble import MAX_MIXTURE_CLUSTERS
from ensemble_lib.clustering.methods.auto.method import fit_auto
from ensemble_lib.clustering.methods.auto.support import (
    discount_support_by_resamples,
    drop_negligible_support,
)
from ensemble_lib.clustering.methods.method_result import Method, MethodResult, ResampledFits
from ensemble_lib.clustering.selection.validity_indices import compute_separation
from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.fit_context import FitContext, HintedPoints
from ensemble_lib.core.numerics.groups import renumber_labels
from ensemble_lib.core.numerics.links import link_neighbours
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.progress import Progress
from ensemble_lib.fitting.assigner_building import build_assigner
from ensemble_lib.model.assignment.assigner import apply_metric
from ensemble_lib.preprocessing.features.rescaling import fit_rescaling, rescale_points
from ensemble_lib.preprocessing.sampling.coreset import Coreset, build_coreset
from ensemble_lib.preprocessing.sampling.subsample import build_subsample_coreset, draw_subsample
from ensemble_lib.preprocessing.sampling.weighted_points import (
    WeightedPoints,
    build_weighted_points,
)


class _HintedSubsample(NamedTuple):
    """A subsample of the rows that includes every hinted one."""

    points: Floats
    weights: Floats
    view: WeightedPoints
    hints: Seeds
    rows: Coreset
    """All rows, of which it is a subsample."""


def fit_with_hints(
    method: Method, units: Coreset, k: int | None, context: FitContext
) -> MethodResult:
    """Run `method`, and steer its result by `context.hints` unless it already meets them.

    Without `k`, there is a cluster for each label, and for each of the method's clusters, or
    large part of one, that no label covers.
    """
    hints, settings = context.hints, context.settings
    assert hints is not None
    # The warnings of a search for k are deferred, as the hints may overrule it.
    progress = Progress() if k is None else context.progress
    with context.progress.time_stage("generate") if k is None else nullcontext():
        unhinted = method(units, k, replace(context, progress=progress))
    with context.progress.time_stage("select"):
        subsample = _draw_hinted_subsample(units, hints, len(unhinted.units), context)
        support = _compute_unhinted_support(unhinted, subsample.points, context)
        labels = support.argmax(axis=1)
        support, labels = support[:, np.unique(labels)], np.unique(labels, return_inverse=True)[1]
        label_count = subsample.hints.k
        if k is None:
            rng = context.create_rng("hinted parts")
            labels = split_partly_covered_clusters(labels, subsample.view, subsample.hints, rng)
            k = label_count + count_uncovered_clusters(labels, subsample.weights, subsample.hints)
            k = min(max(k, settings.min_k), settings.max_k)
        k = max(k, label_count)
        steered = steering.validate_partition(labels, subsample.hints, k, subsample.view, context)
    metadata = dict(unhinted.metadata)
    if k == metadata.get("k_choice", {}).get("k", k):
        for warning in list(progress.warnings):
            context.progress.warn(warning)
    else:
        del metadata["k_choice"]
    is_unsplit = bool(labels.max() < support.shape[1])
    is_same_count = is_unsplit and k == support.shape[1]
    if is_same_count and steering.meets_seeds(steered.support, steered.seeds):
        return replace(unhinted, metadata=metadata | _build_hint_entry(steered))

    with context.progress.time_stage("generate"):
        ensemble, records = _build_ensemble(method, unhinted, labels, subsample, k, context)
    with context.progress.time_stage("agree"):
        steered = steering.steer_clustering(ensemble, subsample.hints, k, context, is_unsplit)
        metadata |= _build_hint_entry(steered)
        if steered.is_unhinted and is_same_count:
            return replace(unhinted, metadata=metadata)
        if steered.is_unhinted:  # the clusters of one label are merged, and so is their support
            merging = normalise_rows(np.eye(support.shape[1])[labels].T @ steered.support)
            support = (support @ merging).clip(max=1)
        else:
            support = normalise_rows(steered.support**2)
        result = _build_result(ensemble, subsample, steered, support, context)
    natural_count = label_count + count_uncovered_clusters(
        steered.support.argmax(axis=1), subsample.weights, subsample.hints
    )
    if natural_count < k == settings.k:
        context.progress.warn(
            f"{k} clusters are more than the hints leave room for, so some labels' rows are in "
            f"several clusters; try -k {natural_count}, or omit it."
        )
    ranked = sorted(steered.validation.weights.items(), key=lambda item: -item[1])
    record = {key: value for key, value in metadata.items() if key in ("k_choice", "hints")}
    results = [{"name": name, "weight": round(weight, 4)} for name, weight in ranked]
    return replace(result, metadata=record | {"members": records, "results": results})


def _draw_hinted_subsample(
    units: Coreset, hints: HintedPoints, count: int, context: FitContext
) -> _HintedSubsample:
    """Draw `count` of the rows of `units`, and add the hinted points that are not among them."""
    rng, min_weight = context.create_rng("hinted rows"), units.row_weights.min()

    def add_hinted_points(points: Floats, weights: Floats) -> Coreset:
        """Return the distinct points; an absent hinted one gets the smallest weight of a row."""
        merged = np.vstack([points, hints.points])
        padded = np.append(weights, np.zeros(len(hints.points)))
        distinct = build_coreset(merged, padded, len(merged), rng)
        return Coreset.from_rows(distinct.points, np.maximum(distinct.weights, min_weight))

    drawn = add_hinted_points(*draw_subsample(units, count, rng, not context.embedded))
    points, weights = draw_subsample(drawn, len(drawn), rng, not context.embedded)  # only sorts
    # Copies of a hinted row count once, or a held-out copy would be met by the others.
    pairs = np.column_stack([hints.labels, find_nearest(hints.points, points).index[:, 0]])
    labels, indices = np.unique(pairs, axis=0).T
    seeds = Seeds(indices, renumber_labels(labels), len(np.unique(labels)))
    view = build_weighted_points(points, weights, rng)
    rows = add_hinted_points(units.rows, units.row_weights)
    return _HintedSubsample(points, weights, view, seeds, rows)


def _compute_unhinted_support(result: MethodResult, points: Floats, context: FitContext) -> Floats:
    """Return points × clusters: the support that a model of `result` would give."""
    assigner = build_assigner(result, replace(context.settings, noise=False))
    return assigner.compute_support(rescale_points(points, result.rescaling))


def _build_ensemble(
    method: Method,
    unhinted: MethodResult,
    labels: Ints,
    subsample: _HintedSubsample,
    k: int,
    context: FitContext,
) -> tuple[UnhintedEnsemble, list[dict[str, Any]]]:
    """Return the members, candidates and metrics on `subsample`, and the members' records.

    On tables the default method runs both of its rounds; otherwise its members are reused.
    """
    points, weights, view, *_ = subsample
    rng, rescaled_view = context.create_rng("hinted ensemble"), view
    if context.scaled_columns is not None:
        rescaling = fit_rescaling(points, weights, context.scaled_columns)
        rescaled_view = build_weighted_points(rescale_points(points, rescaling), weights, rng)
    is_table = not context.embedded and 1 < k <= MAX_MIXTURE_CLUSTERS and k < len(points)
    if method is fit_auto and is_table:
        first_round = candidates.run_first_round(view, k, rng, context)
        fit = candidates.run_second_round(first_round, k, rng, context)
        partitions = {name: renumber_labels(each) for name, each in fit.candidates.items()}
        members = np.hstack([round_.members.ensemble.labels for round_ in fit.rounds])
        records = [record for round_ in fit.rounds for record in round_.members.records]
        metrics = [Metric(fit.columns.matrix @ r.metric, r.inputs.links) for r in fit.rounds]
    else:
        mapped = apply_metric(rescale_points(points, unhinted.rescaling), unhinted.metric)
        members = unhinted.ensemble.labels[find_nearest(mapped, unhinted.units.points).index[:, 0]]
        partitions, records = {}, unhinted.metadata.get("members", [])
        has_metric = unhinted.metric is not None and unhinted.rescaling is None
        metrics = [_build_metric(view, unhinted.metric if has_metric else None)]
    members = np.column_stack([np.unique(each, return_inverse=True)[1] for each in members.T])
    return UnhintedEnsemble(view, rescaled_view, labels, partitions, members, metrics), records


def _build_metric(view: WeightedPoints, matrix: Floats | None) -> Metric:
    """Link the neighbours of `view` under `matrix`, or in its own coordinates."""
    matrix = np.eye(view.points.shape[1]) if matrix is None else matrix
    return Metric(matrix, link_neighbours(view.jittered_points @ matrix))


def _build_result(
    ensemble: UnhintedEnsemble,
    subsample: _HintedSubsample,
    steered: SteeredClustering,
    support: Floats,
    context: FitContext,
) -> MethodResult:
    """Return the result with `support`, in which each trusted hint is met.

    Rows are assigned in the metric that separates the clusters best.
    """
    points, weights, view, hints, rows = subsample
    fold_labels = steered.validation.fold_labels
    fold_count = fold_labels.shape[1]
    resamples = ResampledFits(fold_labels, np.full(fold_count, 1 / fold_count))
    support = drop_negligible_support(support, support.max(axis=1)) * support.sum(axis=1)[:, None]
    support = discount_support_by_resamples(support, resamples, weights)
    # An anchor is only a guess, which is imposed if its cluster would otherwise be empty.
    seeds = steered.seeds
    is_empty = ~np.isin(seeds.clusters, support.argmax(axis=1))
    imposed = seeds.select((seeds.clusters < hints.k) | is_empty)
    shares = normalise_rows(imposed.count_by_group(np.arange(len(points))))
    support[imposed.indices] = shares[imposed.indices]
    present, labels = np.unique(support.argmax(axis=1), return_inverse=True)
    support = support[:, present]

    metrics = list(ensemble.metrics)
    if not context.embedded:
        clustered = Seeds(np.arange(len(labels)), labels, len(present))
        metrics.append(_build_metric(view, np.diag(compute_column_factors(view, clustered))))
    matrix, links = max(metrics, key=lambda each: compute_separation(labels, each.links))
    matrix = matrix @ compute_whitening(view.apply_linear_map(matrix), labels, 1)
    metric = build_row_metric(view.points, matrix)
    units = build_subsample_coreset(points, weights, rows, metric, context.create_rng("hinted"))
    classifier, fusion_weights = fit_row_classifier(view, units, metric, labels, links)
    if classifier is not None and not units.is_exact:
        posteriors = classifier.predict_posteriors(
            units.points[imposed.indices], np.arange(len(present))
        )
        if np.any(posteriors.argmax(axis=1) != labels[imposed.indices]):
            fusion_weights = 1.0, CLASSIFIER_WEIGHT  # a hinted unit's own vote must win
    return MethodResult(
        units,
        [support],
        "votes",
        Ensemble(ensemble.members, weights),
        metric=metric,
        classifier=classifier,
        fusion_weights=fusion_weights,
        resamples=resamples,
    )


def _build_hint_entry(steered: SteeredClustering) -> dict[str, Any]:
    """Return the part of run.json's `hints` that only the fit knows."""
    share = steered.validation.met_share
    return {"hints": {"held_out_met": None if share is None else round(share, 4)}}
