"""Running a method on the sample without its background noise, and assigning the sample."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from ensemble_lib.clustering.consensus_functions.ensemble import Ensemble, get_trivial_labels
from ensemble_lib.clustering.methods.method_registry import needs_landmarks
from ensemble_lib.clustering.methods.method_result import Method, MethodResult
from ensemble_lib.core.arrays import Bools, Floats, Ints
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.density_valleys import MIN_GROUP_VALUES
from ensemble_lib.core.settings.fit_settings import FitSettings, format_min_size_warning
from ensemble_lib.fitting.assigner_building import (
    build_assigner,
    fit_noise_radii,
    rank_clusters_by_size,
)
from ensemble_lib.fitting.hinted_clustering import fit_with_hints
from ensemble_lib.fitting.minimum_size import find_isolated_clusters, grow_clusters, merge_cluster
from ensemble_lib.model.assignment.assigner import Assigner
from ensemble_lib.model.assignment.row_assignments import Assignments, sum_by_cluster
from ensemble_lib.preprocessing.features.rescaling import has_imputer, rescale_points
from ensemble_lib.preprocessing.features.transformer import FeatureTransformer, TransformedRows
from ensemble_lib.preprocessing.sampling.coreset import Coreset, build_coreset
from ensemble_lib.preprocessing.sampling.sample_sizes import compute_sample_sizes

MAX_RERUNS = 6
"""How often a method may run again without the rows of undersized clusters."""
MAX_EXCLUDED_SHARE = 0.25
"""Undersized clusters that hold more of the rows than this are merged instead of excluded."""
MAX_GROWTH_ATTEMPTS = 6


class SampleRows(NamedTuple):
    """The sample's distinct rows, prepared for a method."""

    transformed: TransformedRows
    imputed_points: Floats
    """The points to fit on: missing values are sampled, not replaced by their expectation."""
    weights: Floats
    background: Bools
    incomplete_points: Floats | None = None
    """The points with NaN for missing values, if there are any and a method may rescale them."""

    @property
    def is_excluded(self) -> Bools:
        """The background noise, and the entry errors if they are enough to take a cluster."""
        extreme = self.transformed.extreme
        return self.background | (extreme & (MIN_GROUP_VALUES <= extreme.sum() < len(extreme)))


class SampleClustering(NamedTuple):
    result: MethodResult
    assigner: Assigner
    assignments: Assignments
    is_outlier: Bools


def cluster_sample(method: Method, rows: SampleRows, context: FitContext) -> SampleClustering:
    """Run `method` on the rows that are not excluded, and enforce `min_cluster_size`.

    An undersized cluster that is isolated is excluded like noise, and the method runs again.
    One that borders on others grows if k is given, and is otherwise merged.
    """
    settings, included = context.settings, ~rows.is_excluded
    min_share, k = settings.compute_min_cluster_share(float(rows.weights.sum())), settings.k
    if k != "auto" and k * min_share > 1:
        k = int(1 / min_share)
    min_included = float(np.average(included, weights=rows.weights)) * (1 - MAX_EXCLUDED_SHARE)
    min_included = max(min_included, 0 if k == "auto" else k * min_share)
    for reruns_left in range(MAX_RERUNS, -1, -1):
        with context.progress.time_stage("prepare"):
            points, weights = rows.imputed_points[included], rows.weights[included]
            units = build_units(method, points, weights, k, context)
        units = add_incomplete_sample(units, rows.incomplete_points, included, weights)
        result = run_method(method, units, k, context)
        with context.progress.time_stage("calibrate"):
            clustering = _assign_sample(result, rows, settings)
            undersized = _compute_shares(clustering, rows) < min_share
            isolated = find_isolated_clusters(result, clustering.assigner, undersized)
            isolated_ranks = clustering.assigner.ranks[isolated]
            excluded = included & np.isin(clustering.assignments.cluster, isolated_ranks)
            remaining_share = np.average(included & ~excluded, weights=rows.weights)
            if not (reruns_left and excluded.any()) or remaining_share < min_included:
                clustering = _enforce_min_share(clustering, rows, min_share, settings)
                break
        included = included & ~excluded
    if min_share and settings.k != "auto" and clustering.assigner.k < settings.k:
        context.progress.warn(format_min_size_warning(clustering.assigner.k, settings.k))
    return clustering


def get_incomplete_points(
    transformer: FeatureTransformer, values: Floats, context: FitContext
) -> Floats | None:
    """Return `SampleRows.incomplete_points` for the encoded `values`."""
    if context.scaled_columns is None or not np.isnan(values).any():
        return None
    return transformer.transform_without_imputation(values)


def build_units(
    method: Method, points: Floats, weights: Floats, k: int | Literal["auto"], context: FitContext
) -> Coreset:
    """Return the distinct `points` as units, or landmarks if `method` needs fewer."""
    max_units = len(points)
    if k == 1 or needs_landmarks(method, context.settings):  # with k = 1 no method runs
        max_units = compute_sample_sizes(context.settings).max_units
    return build_coreset(points, weights, max_units, context.create_rng("units"))


def add_incomplete_sample(
    units: Coreset, incomplete_points: Floats | None, rows: Bools | Ints, weights: Floats
) -> Coreset:
    """Return `units` with the `rows` of `incomplete_points` that they were built from."""
    if incomplete_points is None:
        return units
    return replace(units, incomplete_sample=(incomplete_points[rows], weights))


def run_method(
    method: Method, units: Coreset, requested_k: int | Literal["auto"], context: FitContext
) -> MethodResult:
    """Run `method` with k capped at the unit count; skip it if only one clustering is possible."""
    k = None if requested_k == "auto" else min(requested_k, len(units))
    if k != requested_k and k is not None:
        kind = "distinct rows" if units.is_exact else "units"
        context.progress.warn(
            f"{requested_k} clusters were requested, but there are only {k} {kind}."
        )
    if (labels := get_trivial_labels(len(units), k)) is None:
        if context.hints is not None:
            return fit_with_hints(method, units, k, context)
        return method(units, k, context)
    support = (labels[:, None] == np.unique(labels)).astype(np.float32)
    return MethodResult(units, [support], "votes", Ensemble(labels[:, None], units.weights))


def _assign_sample(
    result: MethodResult, rows: SampleRows, settings: FitSettings
) -> SampleClustering:
    """Build an assigner from `result`, assign the sample with it, and rank its clusters by size."""
    unranked = build_assigner(result, settings)
    points = rows.transformed.points
    if rows.incomplete_points is not None and has_imputer(result.rescaling):
        points = rows.incomplete_points
    points = rescale_points(points, result.rescaling)
    transformed = rows.transformed._replace(points=points)
    unranked = fit_noise_radii(unranked, result, points, rows.weights, rows.background)
    assignments, is_outlier, _ = unranked.assign(*transformed)
    assigner = rank_clusters_by_size(unranked, assignments, rows.weights, result.keep_cores)
    assignments = assignments.map_clusters(assigner.ranks)
    if np.any(assigner.core_thresholds != unranked.core_thresholds):
        assignments = assigner.assign(*transformed).assignments
    return SampleClustering(result, assigner, assignments, is_outlier)


def _enforce_min_share(
    clustering: SampleClustering, rows: SampleRows, min_share: float, settings: FitSettings
) -> SampleClustering:
    """Grow or merge clusters until each has `min_share` of the rows.

    The assigner's borders differ slightly from the units', so each attempt is assigned anew.
    """
    while (shares := _compute_shares(clustering, rows)).min() < min_share and len(shares) > 1:
        targets = np.full(len(shares), min_share / shares.sum())
        can_grow = settings.k != "auto" and targets.sum() <= 1
        for _ in range(MAX_GROWTH_ATTEMPTS if can_grow else 0):
            attempt = _assign_sample(grow_clusters(clustering.result, targets), rows, settings)
            deficits = min_share - _compute_shares(attempt, rows)
            if deficits.max() <= 0:
                return attempt
            targets += 1.5 * deficits.clip(0)
        merged = merge_cluster(clustering.result, int(shares.argmin()))
        clustering = _assign_sample(merged, rows, settings)
    return clustering


def _compute_shares(clustering: SampleClustering, rows: SampleRows) -> Floats:
    """Return each cluster's share of all rows, in the method's cluster order."""
    assigner = clustering.assigner
    sizes = sum_by_cluster(clustering.assignments.cluster, rows.weights, assigner.k)
    return sizes[assigner.ranks] / rows.weights.sum()
