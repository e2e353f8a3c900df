"""The transformer, which maps encoded values to the points that are clustered."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.density_valleys import MIN_GROUP_VALUES
from ensemble_lib.core.numerics.distances import split_row_blocks
from ensemble_lib.core.numerics.quantization import (
    GRID_LIMIT,
    GRID_STEP,
    apply_quantized_map,
    quantize_values,
)
from ensemble_lib.core.numerics.sphere import project_to_sphere
from ensemble_lib.core.serialization import stored
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.preprocessing.features.coders import Block
from ensemble_lib.preprocessing.features.geography import GeographicProjection
from ensemble_lib.preprocessing.features.imputation import (
    MixtureImputer,
    MixtureParameters,
    fit_imputer,
)
from ensemble_lib.preprocessing.features.projection import fit_projection, is_embedding
from ensemble_lib.preprocessing.features.rescaling import Rescaling, has_imputer, rescale_points
from ensemble_lib.preprocessing.features.scaling import SPAN, Scaling, fit_scaling

_MAX_ROUNDING_ERROR = 64 * GRID_STEP
_CACHE_CELLS = 1 << 18
"""Smaller blocks fit the CPU cache better, but increase contention for the GIL."""


class TransformedRows(NamedTuple):
    points: Floats
    """rows × dimensions, quantised, never NaN."""
    present_share: Floats
    """The weighted share of each row's values that are present. At 0 its point is meaningless."""
    extreme: Bools
    """True if a value is far outside its column's range, which scaling or projection may hide."""


@stored(
    "space",
    column_weights="stretch",
    geography="globe",
    imputer_means="anchors",
    imputer_parameters="spread",
    presence_weights="worth",
)
@dataclass(frozen=True)
class FeatureTransformer:
    """Scales, imputes, weights and projects encoded rows, each independently of the others."""

    cosine: bool
    scaling: Scaling
    """Of each encoded column."""
    imputer_means: Floats
    """The component means of the `MixtureImputer`, components × scaled columns."""
    presence_weights: Floats
    """Each column's weight in `present_share`: the share of the fit's rows in which it is present.
    """
    bounds: Floats
    """For each column, the scaled magnitude above which a value is extreme."""
    projection: Floats | None
    imputer_parameters: MixtureParameters | None = None
    column_weights: Floats | None = None
    """The factor of each encoded column; None if all are 1. Columns of weight 0 are dropped."""
    geography: GeographicProjection | None = None
    """For the haversine distance; it is applied instead of `scaling`."""
    origin: Floats | None = None
    """For embeddings, the mean projected point, around which points are normalised to a sphere."""
    rescaling: Rescaling | None = None
    """Applied to the finished points, if the clusters are a segmentation."""

    def transform(self, values: Floats, order: Literal["C", "F"] = "C") -> TransformedRows:
        """Transform `values`, rows × encoded columns, imputing NaNs by their expected values.

        It works in cache-sized blocks; `order` is the memory layout of the points.
        """
        n_rows, width = len(values), len(self.presence_weights)
        dimensions = width if self.projection is None else self.projection.shape[1]
        points = np.empty((n_rows, dimensions), order=order)
        present_share, extreme = np.ones(n_rows), np.zeros(n_rows, bool)
        for rows in split_row_blocks(n_rows, width, max(_CACHE_CELLS, 256 * width)):
            block = self._scale_values(values[rows])
            max_magnitude = max(block.max(), -block.min())
            if not max_magnitude <= self._min_bound:
                extreme[rows] = (np.abs(block) > self.bounds).any(axis=1)
            if math.isnan(max_magnitude):
                missing = np.isnan(block)
                present_share[rows] -= missing @ self.presence_weights / self.presence_weights.sum()
                if not has_imputer(self.rescaling):
                    self.imputer.impute_expected_values(block, missing)
            projected = self._project_points(self._apply_column_weights(block))
            points[rows] = rescale_points(projected, self.rescaling)
        return TransformedRows(points, present_share, extreme)

    def transform_with_sampled_imputation(
        self, values: Floats, weights: Floats, blocks: Sequence[Block], rng: np.random.Generator
    ) -> Floats:
        """Return points for fitting: NaNs are drawn from similar rows; `rescaling` is omitted."""
        points = self._scale_values(values)
        if np.isnan(points).any():
            self.imputer.impute_sampled_values(points, weights, _list_feature_slices(blocks), rng)
        return self._project_points(self._apply_column_weights(points))

    def transform_without_imputation(self, values: Floats) -> Floats:
        """Return the scaled and weighted columns, with NaN for missing values."""
        return self._apply_column_weights(self._scale_values(values))

    def flag_outliers(self, values: Floats) -> Bools:
        """Return the mask of the rows with a value that scaling compresses as an outlier."""
        limits = np.minimum(self._threshold + GRID_STEP, GRID_LIMIT)
        magnitudes = np.abs(self._scale_values(values))
        return (magnitudes >= limits).sum(axis=1) > 0

    def widen_bounds(self, values: Floats) -> "FeatureTransformer":
        """Return a copy whose `bounds` also include the clusters among the encoded `values`."""
        bounds = _compute_bounds(self._scale_values(values), self._threshold)
        return replace(self, bounds=np.maximum(self.bounds, bounds))

    @cached_property
    def _min_bound(self) -> float:
        return float(self.bounds.min())

    @cached_property
    def imputer(self) -> MixtureImputer:
        return MixtureImputer(self.imputer_means, self.imputer_parameters)

    @property
    def _threshold(self) -> Floats:
        """The scaling's outlier threshold for each column of non-zero weight."""
        threshold = (self.geography or self).scaling.threshold
        return threshold if self.column_weights is None else threshold[self.column_weights > 0]

    def _scale_values(self, values: Floats) -> Floats:
        """Return the scaled, quantised values without the columns of weight 0; NaN stays NaN."""
        if self.geography is not None:
            return quantize_values(self.geography.transform(values))
        if self.cosine:
            values = _normalise_rows(values, self.column_weights)
        scaled = self.scaling.apply(values)
        return quantize_values(
            scaled if self.column_weights is None else scaled[:, self.column_weights > 0]
        )

    def _apply_column_weights(self, points: Floats) -> Floats:
        """Return scaled `points` weighted and quantised; cosine points are already weighted."""
        if self.column_weights is None or self.cosine:
            return points
        return quantize_values(points * self.column_weights[self.column_weights > 0])

    def _project_points(self, points: Floats) -> Floats:
        """Apply `projection`, then normalise to a sphere around `origin`; each only if set."""
        if self.projection is not None:
            points = apply_quantized_map(points, self.projection)
        if self.origin is None:
            return points
        return quantize_values(project_to_sphere(points - self.origin))


def fit_transformer(
    values: Floats,
    weights: Floats,
    blocks: list[Block],
    settings: FitSettings,
    rng: np.random.Generator,
    geography: GeographicProjection | None = None,
) -> FeatureTransformer:
    """Fit a transformer to weighted encoded rows, each of which has a value.

    The result is independent of the rows' order and the columns' units.
    """
    cosine, column_weights = settings.distance == "cosine", _compute_column_weights(blocks)
    scaled_blocks, to_scale = blocks, values
    if cosine:
        # Per-column scaling would distort the angles, so by default all columns form one vector.
        single_vector = [Block("direction", "vector", 0, values.shape[1])]
        scaled_blocks = single_vector if settings.scaling == "auto" else blocks
        to_scale = _normalise_rows(values, column_weights)
    scaling, unset = fit_scaling(to_scale, weights, scaled_blocks, settings.scaling), np.empty(0)
    transformer = FeatureTransformer(
        cosine,
        scaling,
        unset,
        unset,
        unset,
        None,
        column_weights=column_weights,
        geography=geography,
    )
    points = transformer._scale_values(values)
    # A fixed linear combination sorts the rows by content; it is exact on quantised values.
    fixed_rng = FitContext().create_rng("space")  # imputation must not depend on the seed
    coefficients = quantize_values(fixed_rng.random((points.shape[1],)))
    order = np.argsort(np.dot(np.nan_to_num(points), coefficients), kind="stable")
    points, weights = points[order], weights[order]

    present_totals = weights @ ~np.isnan(points)
    present_shares = present_totals / weights.sum()
    presence_weights = quantize_values(np.maximum(present_shares, GRID_STEP))
    for block, columns in zip(
        (b for b in blocks if b.weight), _list_feature_slices(blocks), strict=True
    ):
        if block.kind not in ("number", "vector"):  # its columns count as one value
            presence_weights[columns][1:] = 0
    threshold = transformer._threshold
    bounds = _compute_bounds(points[~_flag_entry_errors(points, threshold)], threshold)
    imputer = fit_imputer(points, weights, fixed_rng)
    transformer = replace(
        transformer,
        imputer_means=imputer.means,
        imputer_parameters=imputer.parameters,
        presence_weights=presence_weights,
        bounds=bounds,
    )

    for rows in split_row_blocks(len(points), max(imputer.means.shape)):
        imputer.impute_expected_values(points[rows], np.isnan(points[rows]))
    points = transformer._apply_column_weights(points)
    embedded = settings.scaling == "auto" and is_embedding(values, points, weights)
    k = None if settings.k == "auto" else settings.k
    if (projection := fit_projection(points, weights, k, rng, embedded)) is None:
        return transformer
    axes = _select_varying_axes(points, projection)
    origin = quantize_values(weights @ points / weights.sum() @ axes) if embedded else None
    return replace(transformer, projection=axes, origin=origin)


def _compute_column_weights(blocks: Sequence[Block]) -> Floats | None:
    """Return each encoded column's factor, or None if all feature weights are 1.

    The non-zero weights are normalised to a root mean square of 1, so only their ratios matter.
    """
    if all(block.weight == 1 for block in blocks):
        return None
    weights = np.array([block.weight for block in blocks])
    weights /= np.sqrt(np.mean(weights[weights > 0] ** 2))
    return np.repeat(weights, [block.stop - block.start for block in blocks])


def _list_feature_slices(blocks: Sequence[Block]) -> list[slice]:
    """List the columns that each feature of non-zero weight occupies in a scaled row."""
    stops = np.cumsum([block.stop - block.start for block in blocks if block.weight]).tolist()
    return [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


def _select_varying_axes(points: Floats, projection: Floats) -> Floats:
    """Return the quantised axes along which the points vary beyond rounding, or else the first."""
    axes = quantize_values(projection)
    varies = np.ptp(apply_quantized_map(points, axes), axis=0) > _MAX_ROUNDING_ERROR
    return axes[:, varies] if varies.any() else axes[:, :1]


def _normalise_rows(values: Floats, column_weights: Floats | None) -> Floats:
    """Weight the columns, then scale each non-zero row to unit norm over its present values."""
    if column_weights is not None:
        values = np.where(column_weights > 0, values * column_weights, 0)
    # Row-major, so that a row's sum is taken in one order whatever the batch.
    squares = np.nan_to_num(np.square(values, order="C"), copy=False)
    norms = np.sqrt(squares.sum(axis=1, keepdims=True))
    return values / np.where(norms > 0, norms, 1)


def _flag_entry_errors(points: Floats, threshold: Floats) -> Bools:
    """Flag the rows with one outlying value, in a column with enough of them to show no cluster.

    The scaling would have taken that many values as inliers if they were a compact group.
    """
    is_outlying = np.abs(points) > threshold
    is_tested = [
        len(np.unique(column[rows])) >= MIN_GROUP_VALUES
        for column, rows in zip(points.T, is_outlying.T, strict=True)
    ]
    return (is_outlying.sum(axis=1) == 1) & is_outlying[:, is_tested].any(axis=1)


def _compute_bounds(points: Floats, threshold: Floats) -> Floats:
    """Return each column's bound for extreme values, with a margin beyond the outlier `threshold`.

    It also exceeds any magnitude that three rows reach, as they may be a cluster.
    """
    third_largest = max(len(points) - 3, 0)
    magnitudes = np.nan_to_num(np.abs(points))
    cluster_extent = np.partition(magnitudes, third_largest, axis=0)[third_largest]
    limits = np.minimum(threshold, GRID_LIMIT)
    bounds = np.maximum(cluster_extent, limits)
    return bounds + SPAN / 4
