"""Cluster stability: the mean Jaccard index with fits on resamples, as in Hennig's clusterboot."""

from dataclasses import replace

import numpy as np

from ensemble_lib.clustering.methods.auto.method import fit_auto
from ensemble_lib.clustering.methods.method_result import Method, MethodResult, ResampledFits
from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.errors import EnsembleError
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.contingency import compute_jaccard_indices
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.progress import Progress
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.fitting.minimum_size import compute_unit_labels
from ensemble_lib.fitting.sample_clustering import (
    add_incomplete_sample,
    build_units,
    get_incomplete_points,
    run_method,
)
from ensemble_lib.model.assignment.assigner import apply_metric
from ensemble_lib.preprocessing.features.rescaling import rescale_points
from ensemble_lib.preprocessing.sampling.subsample import (
    RESAMPLE_SHARE,
    draw_kept_shares,
    draw_priority_sample,
)

RERUN_COUNT = 2
MAX_COMPARED_ROWS = 5_000


def measure_stability(fit: Fit, method: Method, context: FitContext) -> Floats:
    """Return each cluster's stability, by cluster index; NaN for an empty or sole cluster.

    If `fit` holds no resampled fits, as after a refit or a recipe, `method` runs again.
    """
    result, assigner = fit.result, fit.model.assigner
    if fit.model.baseline.cluster_count < 2:
        return np.full(assigner.k, np.nan)
    if result.resamples is not None:
        clusters = assigner.ranks[compute_unit_labels(result)]
        return compute_mean_jaccard(clusters, result.resamples, result.units.weights, assigner.k)

    sample, rng = fit.labelled_sample, context.create_rng("stability")
    transformer = fit.model.transformer
    points = transformer.transform_with_sampled_imputation(
        sample.values, sample.weights, fit.model.encoder.blocks, rng
    )
    assignments, is_outlier, _ = assigner.assign(rescale_points(points, transformer.rescaling))
    assigned = np.flatnonzero(assignments.cluster >= 0)
    drawn, weights = draw_priority_sample(sample.weights[assigned], MAX_COMPARED_ROWS, rng)
    rows, inliers = assigned[drawn], np.flatnonzero(~is_outlier | is_outlier.all())
    try:
        resamples = _rerun_method(fit, method, points, inliers, rows, context)
    except EnsembleError as error:  # a user's members may need more rows than a resample has
        context.progress.warn(f"Stability is unknown, as a fit on a resample failed. {error}")
        return np.full(assigner.k, np.nan)
    return compute_mean_jaccard(assignments.cluster[rows], resamples, weights, assigner.k)


def compute_mean_jaccard(
    clusters: Ints, resamples: ResampledFits, weights: Floats, k: int
) -> Floats:
    """Return each cluster's Jaccard index with its best match, averaged over the `resamples`."""
    indices = [
        compute_jaccard_indices(clusters, labels, weights, k).max(axis=1)
        for labels in resamples.labels.T
    ]
    return np.where(np.isin(np.arange(k), clusters), resamples.probabilities @ indices, np.nan)


def _rerun_method(
    fit: Fit, method: Method, points: Floats, inliers: Ints, rows: Ints, context: FitContext
) -> ResampledFits:
    """Run `method` on resamples of the `inliers` of the sample's `points`; label its `rows`.

    The default method runs once on all inliers, as it resamples them itself.
    """
    sample, k, columns = fit.labelled_sample, fit.model.baseline.cluster_count, []
    incomplete = get_incomplete_points(fit.model.transformer, sample.values, context)
    probability = 1 if method is fit_auto else RESAMPLE_SHARE
    for seed in context.create_seeds("reruns", RERUN_COUNT):
        settings = replace(context.settings, seed=seed)
        rerun_context = replace(context, settings=settings, progress=Progress())
        row_counts, rng = sample.weights[inliers] / context.row_weight, np.random.default_rng(seed)
        weights = sample.weights[inliers] * draw_kept_shares(row_counts, probability, k, rng)
        kept = weights > 0
        units = build_units(method, points[inliers[kept]], weights[kept], k, rerun_context)
        units = add_incomplete_sample(units, incomplete, inliers[kept], weights[kept])
        result = run_method(method, units, k, rerun_context)
        nearest_units = _find_nearest_units(result, points[rows])
        if result.resamples is not None:
            return result.resamples._replace(labels=result.resamples.labels[nearest_units])
        columns.append(compute_unit_labels(result)[nearest_units])
    return ResampledFits(np.column_stack(columns), np.full(RERUN_COUNT, 1 / RERUN_COUNT))


def _find_nearest_units(result: MethodResult, points: Floats) -> Ints:
    """Return the index of the unit of `result` that is nearest to each of `points`."""
    mapped = apply_metric(rescale_points(points, result.rescaling), result.metric)
    return find_nearest(mapped, result.units.points).index[:, 0]
