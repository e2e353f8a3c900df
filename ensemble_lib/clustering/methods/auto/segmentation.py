"""The segmentation: the default method's result unless the ensemble finds reproducible clusters.

Every step is continuous in the rows, except for the choice among the splits of soft k-means, and
the random cells of a large sample.
"""

import math
from typing import NamedTuple

import numpy as np

from ensemble_lib.clustering.consensus_functions.ensemble import Ensemble
from ensemble_lib.clustering.members.mixture import MIN_VARIANCE
from ensemble_lib.clustering.members.soft_kmeans import MAX_SEARCHED_K, fit_soft_kmeans
from ensemble_lib.clustering.methods.auto.candidate_fusion import MAX_COORDINATE
from ensemble_lib.clustering.methods.auto.support import COHESION_PENALTY, drop_negligible_support
from ensemble_lib.clustering.methods.method_result import MethodResult
from ensemble_lib.core.arrays import Floats, Ints, divide_or_default, sum_by_group
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.groups import compute_group_means
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.numerics.quantization import quantize_values
from ensemble_lib.model.assignment.gaussian_classifier import build_gaussian_classifier
from ensemble_lib.preprocessing.features.imputation import fit_cluster_imputer
from ensemble_lib.preprocessing.features.rescaling import (
    Rescaling,
    add_imputer,
    fit_rescaling,
    has_imputer,
    rescale_points,
)
from ensemble_lib.preprocessing.sampling.coreset import Coreset
from ensemble_lib.preprocessing.sampling.subsample import (
    RESAMPLE_SHARE,
    build_subsample_coreset,
    draw_kept_shares,
    draw_subsample,
)

MIN_CELL_COUNT = 1_000
"""More rows are reduced to the means of cells, which adds far less noise than a subsample."""
MAX_WEIGHTED_K = 8
"""Beyond this k the components' weighting weakens, as more clusters need more dimensions."""
RESAMPLE_COUNT = 8
IMPUTATION_ROUNDS = 3


class Segmentation(NamedTuple):
    metric: Floats
    """Maps rescaled points to their principal components, weighted by standard deviation."""
    centres: Floats
    """Under `metric`."""

    def predict_labels(self, points: Floats) -> Ints:
        """Return the index of the centre nearest to each of the rescaled `points`."""
        return find_nearest(points @ self.metric, self.centres).index[:, 0]


class SegmentSample(NamedTuple):
    """The rescaled sample, and the points that segmentations are fitted on."""

    rescaling: Rescaling | None
    rows: Coreset
    points: Floats
    """The means of cells of the rows; or the rows with NaNs, if they have missing values."""
    weights: Floats
    cells: Ints
    """The cell of each point."""


def fit_sample_segments(
    units: Coreset, k: int, context: FitContext
) -> tuple[SegmentSample, Segmentation]:
    """Rescale the sample's rows if `context` allows it, reduce them to cells, and segment these."""
    rows, weights = units.incomplete_sample or (units.rows, units.row_weights)
    rescaling = None
    if context.scaled_columns is not None:
        rescaling = fit_rescaling(rows, weights, context.scaled_columns)
    points = rescale_points(rows, rescaling)
    cells = _assign_cells(_impute_points(points, weights), weights, k, context.create_rng("cells"))
    if rescaling is None or units.incomplete_sample is None:
        rescaled = Coreset.from_rows(points, weights)
        points, weights = compute_group_means(points, weights, cells), sum_by_group(cells, weights)
        sample = SegmentSample(rescaling, rescaled, points, weights, np.arange(len(points)))
        return sample, fit_segmentation(points, weights, k)
    segments, filled = _segment_cells(points, weights, cells, k)
    rescaling = add_imputer(rescaling, rows, weights, segments.predict_labels(filled))
    rescaled = Coreset.from_rows(rescale_points(units.rows, rescaling), units.row_weights)
    return SegmentSample(rescaling, rescaled, points, weights, cells), segments


def _segment_cells(
    points: Floats, weights: Floats, cells: Ints, k: int
) -> tuple[Segmentation, Floats]:
    """Fit the segmentation on the means of the `cells` of `points`; also return these, imputed.

    NaNs start at their column's mean, and then follow the segments. Sampled values, or those of a
    separate mixture, would change from fit to fit and move the borders.
    """
    cell_weights, segments, filled = sum_by_group(cells, weights), None, points
    for _ in range(IMPUTATION_ROUNDS if np.isnan(points).any() else 1):
        labels = None if segments is None else segments.predict_labels(filled)
        filled = _impute_points(points, weights, labels)
        segments = fit_segmentation(compute_group_means(filled, weights, cells), cell_weights, k)
    assert segments is not None
    return segments, filled


def _impute_points(points: Floats, weights: Floats, labels: Ints | None = None) -> Floats:
    """Return `points` with each NaN replaced by its expected value under the clusters `labels`."""
    if not (missing := np.isnan(points)).any():
        return points
    filled, labels = points.copy(), np.zeros(len(points), np.intp) if labels is None else labels
    fit_cluster_imputer(points, weights, labels).impute_expected_values(filled, missing)
    return filled


def _assign_cells(points: Floats, weights: Floats, k: int, rng: np.random.Generator) -> Ints:
    """Return each point's cell: that of the nearest of some random points, in canonical order."""
    cell_count = max(MIN_CELL_COUNT, 10 * math.isqrt(len(points)))
    seeds, _ = draw_subsample(Coreset.from_rows(points, weights), cell_count, rng)
    metric = _weight_components(points, weights, 1)[0][:, -max(MAX_SEARCHED_K, k) :]
    nearest_seeds = find_nearest(points @ metric, seeds @ metric).index[:, 0]
    return np.unique(nearest_seeds, return_inverse=True)[1]


def fit_segmentation(points: Floats, weights: Floats, k: int) -> Segmentation:
    """Fit soft k-means on the leading weighted components of the rescaled `points`."""
    metric, mean = _weight_components(points, weights, min(1, MAX_WEIGHTED_K / k))
    selector = np.eye(len(metric))[:, -max(MAX_SEARCHED_K, k) :]
    centres = fit_soft_kmeans((points - mean) @ metric @ selector, weights, k)
    return Segmentation(metric, centres @ selector.T + mean @ metric)


def fit_resampled_segmentations(
    sample: SegmentSample, k: int, context: FitContext
) -> list[Segmentation]:
    """Fit the segmentation on each of `RESAMPLE_COUNT` resamples, as parallel tasks."""
    seeds = context.create_seeds("segment resamples", RESAMPLE_COUNT)
    numbers = np.arange(0) if sample.rescaling is None else sample.rescaling.scaling.asinh_columns
    shared = sample.points, sample.weights, sample.cells, context.row_weight, numbers, k
    return context.runner.map(_fit_resample, seeds, shared, "generate")


def build_segment_result(
    segmentation: Segmentation,
    sample: SegmentSample,
    subsample: tuple[Floats, Floats],
    member_labels: Ints,
    rng: np.random.Generator,
) -> MethodResult:
    """Return the result in which spherical Gaussians at the segments' centres label the rows.

    `subsample` is rescaled, and `member_labels` are its labels in the resampled fits.
    """
    points, weights = subsample
    row_metric, centres = _restore_minor_axes(segmentation, np.average(points, 0, weights))
    mapped = points @ row_metric
    spread = _compute_boundary_spread(mapped, weights, centres)
    scale = max(spread, np.abs(mapped).max() / MAX_COORDINATE)
    metric = quantize_values(row_metric / scale)
    covariance = np.eye(len(metric))[None] * (spread / scale) ** 2
    classifier = build_gaussian_classifier(np.ones(len(centres)), centres / scale, covariance)
    result_units = build_subsample_coreset(points, weights, sample.rows, metric, rng)
    support = classifier.predict_posteriors(result_units.points, np.arange(len(centres)))
    members = Ensemble(member_labels, weights)
    records = [
        {"name": "soft k-means", "clusters": int(count), "kept": True}
        for count in np.diff(members.offsets)
    ]
    # Only where every row is a unit is its own support known, and not estimated from neighbours.
    is_exact = result_units.is_exact and not has_imputer(sample.rescaling)
    fusion_weights = 1.0 if is_exact else COHESION_PENALTY, 1.0
    return MethodResult(
        result_units,
        [drop_negligible_support(support, support.max(axis=1))],
        "votes",
        members,
        {"members": records},
        metric,
        classifier,
        fusion_weights,
        rescaling=sample.rescaling,
    )


def _restore_minor_axes(segmentation: Segmentation, mean: Floats) -> Segmentation:
    """Return a segmentation with the same labels, unweighted along the axes that no border uses.

    A row that breaks the correlations between columns is then an outlier.
    """
    metric, centres = segmentation
    _, lengths, axes = np.linalg.svd(centres - centres[0], full_matrices=False)
    border_axes = axes[lengths > 1e-6].T
    border_metric = metric @ border_axes
    other_axes = np.linalg.svd(border_metric)[0][:, border_axes.shape[1] :]
    other_metric = other_axes * np.linalg.norm(metric, 2)
    other_centres = np.tile(mean @ other_metric, (len(centres), 1))
    return Segmentation(
        np.hstack([border_metric, other_metric]), np.hstack([centres @ border_axes, other_centres])
    )


def _compute_boundary_spread(points: Floats, weights: Floats, centres: Floats) -> float:
    """Return the within-cluster standard deviation along the directions between the `centres`."""
    offsets = points - centres[find_nearest(points, centres).index[:, 0]]
    within, _ = _compute_covariance(offsets, weights)
    between, _ = _compute_covariance(centres, np.ones(len(centres)))
    variance = divide_or_default((within * between).sum(), between.trace())
    return float(np.sqrt(variance + MIN_VARIANCE))


def _fit_resample(shared: tuple[Floats, Floats, Ints, float, Ints, int], seed: int) -> Segmentation:
    """Fit the segmentation on a resample, which is standardised and imputed anew as in a refit."""
    (points, weights, cells, row_weight, numbers, k), rng = shared, np.random.default_rng(seed)
    kept_weights = weights * draw_kept_shares(weights / row_weight, RESAMPLE_SHARE, k + 1, rng)
    filled = np.nan_to_num(points[:, numbers])
    squares = np.square(filled - np.average(filled, 0, weights)) + MIN_VARIANCE
    factors, kept = np.ones(points.shape[1]), kept_weights > 0
    variance_ratios = np.average(squares, 0, weights) / np.average(squares, 0, kept_weights)
    factors[numbers] = np.sqrt(variance_ratios)
    kept_cells = np.unique(cells[kept], return_inverse=True)[1]
    (metric, centres), _ = _segment_cells(points[kept] * factors, kept_weights[kept], kept_cells, k)
    return Segmentation(factors[:, None] * metric, centres)


def _weight_components(points: Floats, weights: Floats, power: float) -> tuple[Floats, Floats]:
    """Return the map to principal components times relative deviation^`power`, and the mean.

    The strongest component is last and gets the variance 1. The weighting favours what several
    columns share, and widens the gaps between the variances that decide the splits.
    """
    covariance, mean = _compute_covariance(points, weights)
    variances, axes = np.linalg.eigh(covariance)
    top = max(variances[-1], MIN_VARIANCE)
    return axes * np.sqrt((variances.clip(0) / top) ** power / top), mean


def _compute_covariance(points: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return the weighted covariance matrix and mean."""
    shares = weights / weights.sum()
    mean = shares @ points
    offsets = points - mean
    return (offsets.T * shares) @ offsets, mean
