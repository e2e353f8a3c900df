"""Column scaling, which maps each column to a range of about `SPAN` whatever its unit and tails."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints, compute_weighted_quantile, divide_or_default
from ensemble_lib.core.numerics.density_valleys import MIN_GROUP_VALUES, find_density_valleys
from ensemble_lib.core.numerics.distances import split_row_blocks
from ensemble_lib.core.serialization import stored
from ensemble_lib.preprocessing.features.coders import Block

SPAN = 4.0
"""The range of a scaled column without its outliers, which gives a standard deviation near 1."""
OUTLIER_FACTOR = 3.0
"""Magnitudes above this multiple of the 98th percentile do not affect the scale."""
KNEE = 2.0
"""The offset, in mean absolute deviations, at which the compression of a heavy tail begins."""
HEAVY_TAIL = 6.0
"""A column with values this many mean absolute deviations from the median is compressed."""
MAX_CLUSTER_SPREAD = 3.5
"""Distant values whose standard deviation exceeds this many mean absolute deviations of the inliers
are no cluster."""
VECTOR_COLUMNS = 16
"""A vector's total variance is at most that of this many scalar columns."""
TAG_RARITY_EXPONENT = 0.25
"""At 0 the commonest tags split their own clusters; at 0.5 the rarest add too much noise."""
_CACHE_CELLS = 1 << 15


@stored("scaling", asinh_columns="bent", asinh_factor="bent_factor", threshold="fence")
@dataclass(frozen=True)
class Scaling:
    """(x - centre) · factor for each column, with heavy tails and outliers compressed."""

    centre: Floats
    factor: Floats
    asinh_columns: Ints
    """The indices of the heavy-tailed columns, to which asinh and `asinh_factor` are then applied.
    """
    asinh_factor: Floats
    threshold: Floats
    """A larger scaled magnitude is an outlier: it keeps its order but exceeds this by < `SPAN`."""

    def apply(self, values: Floats) -> Floats:
        """Return the scaled `values`, rows × columns, as a new array; NaN stays NaN."""
        with np.errstate(over="ignore"):
            scaled = values - self.centre
            scaled *= self.factor
        if len(self.asinh_columns):
            self._compress_tails(scaled)
        if not max(scaled.max(initial=0), -scaled.min(initial=0)) <= self._min_threshold:
            self._compress_outliers(scaled)
        return scaled

    @cached_property
    def _min_threshold(self) -> float:
        return float(self.threshold.min())

    def _compress_tails(self, scaled: Floats) -> None:
        """Apply asinh and `asinh_factor` to the `asinh_columns` of `scaled`, in place."""
        count = len(self.asinh_columns)
        columns = slice(None) if count == scaled.shape[1] else self.asinh_columns
        for rows in split_row_blocks(len(scaled), count, _CACHE_CELLS):
            compressed = _compute_asinh(scaled[rows, columns])
            compressed *= self.asinh_factor
            scaled[rows, columns] = compressed

    def _compress_outliers(self, scaled: Floats) -> None:
        """Compress the entries of `scaled` that exceed `threshold`, in place."""
        beyond = np.abs(scaled) > self.threshold
        # NumPy finds flat indices many times faster than pairs of indices.
        if len(flat_indices := beyond.T.ravel().nonzero()[0]):
            columns, rows = np.divmod(flat_indices, len(scaled))
            extreme, threshold = scaled[rows, columns], self.threshold[columns]
            excess = SPAN - SPAN**2 / (SPAN + np.abs(extreme) - threshold)
            scaled[rows, columns] = np.copysign(threshold + excess, extreme)


def _compute_asinh(values: Floats) -> Floats:
    """Return asinh of `values`; several times faster than NumPy's, but less precise near 0."""
    magnitudes = np.abs(values)
    np.minimum(magnitudes, 1e150, out=magnitudes)
    roots = magnitudes * magnitudes
    roots += 1
    magnitudes += np.sqrt(roots, out=roots)
    return np.copysign(np.log(magnitudes, out=magnitudes), values, out=magnitudes)


class _ColumnScale(NamedTuple):
    """One column's part of a `Scaling`."""

    centre: float = 0.0
    factor: float = 1.0
    asinh_factor: float = 0.0
    threshold: float = np.finfo(float).max


def fit_scaling(values: Floats, weights: Floats, blocks: Sequence[Block], scaling: str) -> Scaling:
    """Fit the method named by `scaling` to `values`, rows × columns, ignoring NaNs."""
    if scaling == "none":
        scales = _fit_isotropic_scales(values, weights, values.shape[1])
    else:
        scales = [
            scale
            for block in blocks
            for scale in _fit_block_scales(
                values[:, block.start : block.stop], weights, block, scaling
            )
        ]
    centre, factor, asinh_factor, threshold = np.array(scales).T.copy()
    asinh_columns = np.flatnonzero(asinh_factor)
    return Scaling(centre, factor, asinh_columns, asinh_factor[asinh_columns], threshold)


def is_scaled_robustly(block: Block, scaling: str) -> bool:
    """Return whether the `scaling` setting selects the robust per-column rule for `block`."""
    if scaling == "robust":
        return block.kind != "cycle"
    return scaling == "auto" and block.kind in ("number", "category")


def _fit_block_scales(
    values: Floats, weights: Floats, block: Block, scaling: str
) -> list[_ColumnScale]:
    """Return the scale of each column of one feature; a constant number gets the factor 0."""
    width = values.shape[1]
    if block.kind == "category":
        # Two levels are as far apart as the minimum and maximum of a scaled number.
        return [_ColumnScale(factor=SPAN / np.sqrt(2))] * width
    if is_scaled_robustly(block, scaling):
        fit_scale = _fit_robust_scale
    elif scaling == "auto" and block.kind == "tags":
        return _fit_tag_scales(values, weights)
    elif scaling == "auto" and block.kind == "text":
        return _fit_text_scales(values, weights)
    elif scaling == "auto" or block.kind == "cycle":
        return _fit_isotropic_scales(values, weights, min(width, VECTOR_COLUMNS))
    else:
        fit_scale = _fit_minmax_scale if scaling == "minmax" else _fit_standard_scale
    scales = []
    for column in values.T:
        finite = np.isfinite(column)
        present = column[finite]
        varies = len(present) and present.min() < present.max()
        scales.append(fit_scale(present, weights[finite]) if varies else _ColumnScale(factor=0.0))
    return scales


def _fit_tag_scales(values: Floats, weights: Floats) -> list[_ColumnScale]:
    """Scale tag indicators as one vector, in which a rarer tag counts more, as under TF-IDF."""
    shares = weights @ (values == 1) / weights.sum()
    factors = divide_or_default(np.ones(len(shares)), shares**TAG_RARITY_EXPONENT, 1)
    scales = _fit_isotropic_scales(values * factors, weights, min(len(shares), VECTOR_COLUMNS))
    return [
        scale._replace(centre=scale.centre / factor, factor=scale.factor * factor)
        for scale, factor in zip(scales, factors, strict=True)
    ]


def _fit_text_scales(values: Floats, weights: Floats) -> list[_ColumnScale]:
    """Scale a text's components by one factor, so that its main axis varies as much as a flag.

    Its variance is spread thinly, so at a vector's total any category would outweigh its subjects.
    """
    present = ~np.isnan(values[:, 0])
    total_variance = 1.0
    if present.sum() > 1:
        covariance = np.cov(values[present].T, aweights=weights[present], ddof=0)
        variances = np.linalg.eigvalsh(np.atleast_2d(covariance))
        total_variance = float(divide_or_default(variances.sum(), variances[-1], 1))
    return _fit_isotropic_scales(values, weights, total_variance * (SPAN / 2) ** 2)


def _fit_minmax_scale(column: Floats, weights: Floats) -> _ColumnScale:
    """Centre `column` on its midrange and scale its range to `SPAN`; `weights` are ignored."""
    return _ColumnScale(float(column.min() / 2 + column.max() / 2), SPAN / float(np.ptp(column)))


def _fit_standard_scale(column: Floats, weights: Floats) -> _ColumnScale:
    """Scale `column` to a weighted mean of 0 and a weighted variance of 1."""
    mean, value_range = np.average(column, weights=weights), np.ptp(column)
    variance = np.average(((column - mean) / value_range) ** 2, weights=weights)
    return _ColumnScale(float(mean), float(1 / (value_range * np.sqrt(variance))))


def _fit_robust_scale(column: Floats, weights: Floats) -> _ColumnScale:
    """Fit min-max scaling to the inliers, with asinh compression if their tail is heavy."""
    median = compute_weighted_quantile(column, weights, 0.5)
    offsets = column - median
    magnitudes = np.abs(offsets)
    inliers = magnitudes <= _compute_outlier_limit(magnitudes, weights)
    deviation = np.average(magnitudes[inliers], weights=weights[inliers])
    valleys = find_density_valleys(offsets, deviation / 2)
    # Small distant clusters are neither outliers nor a tail. Entry errors are more scattered.
    if _compute_min_group_spread(offsets[~inliers], valleys) > MAX_CLUSTER_SPREAD * deviation:
        valleys = valleys[np.abs(valleys).max(axis=1) <= magnitudes[inliers].max()]
    inliers |= magnitudes <= 2 * np.abs(valleys).max(initial=0)
    extremes = np.array([offsets[inliers].min(), offsets[inliers].max()]) / deviation
    if len(valleys) or np.abs(extremes).max() < HEAVY_TAIL:
        factor = SPAN / np.ptp(extremes)
        return _ColumnScale(median, factor / deviation, 0.0, SPAN)
    # A very heavy tail inflates even the mean deviation, so the median offset bounds the knee.
    nonzero = offsets != 0
    median_offset = compute_weighted_quantile(magnitudes[nonzero], weights[nonzero], 0.5)
    knee = KNEE * min(deviation, 2 * median_offset * np.average(nonzero, weights=weights))
    return _ColumnScale(
        median, 1 / knee, SPAN / np.ptp(np.arcsinh(extremes * (deviation / knee))), SPAN
    )


def _compute_min_group_spread(values: Floats, valleys: Floats) -> float:
    """Return the least standard deviation among the groups of `values` between `valleys`, or 0."""
    groups = np.searchsorted(valleys[:, 0], values)
    sizable = np.flatnonzero(np.bincount(groups) >= MIN_GROUP_VALUES)
    scale = np.abs(values).max(initial=1)  # squares of the raw values might overflow
    return min((float((values[groups == one] / scale).std() * scale) for one in sizable), default=0)


def _fit_isotropic_scales(values: Floats, weights: Floats, variance: float) -> list[_ColumnScale]:
    """Fit one factor for all columns, which preserves the geometry and gives a total `variance`."""
    finite = np.isfinite(values)
    filled = values if finite.all() else np.where(finite, values, 0)
    magnitudes = np.maximum(filled.max(axis=1), -filled.min(axis=1))
    inliers = magnitudes <= _compute_outlier_limit(magnitudes, weights)
    inlier_weights = weights * inliers
    present_weights = np.einsum("i,ij->j", inlier_weights, finite)
    sums = inlier_weights @ filled
    centre = sums / np.maximum(present_weights, 1e-300)
    unit = magnitudes[inliers].max() or 1.0  # squares of the raw values might overflow
    offsets = (filled[inliers] - centre) / unit
    offsets *= finite[inliers]
    mean_square = np.average(np.einsum("ij,ij->i", offsets, offsets), weights=weights[inliers])
    factor = np.sqrt(variance / mean_square) / unit if mean_square else 1.0
    threshold = max(offsets.max(), -offsets.min()) * unit * factor + SPAN
    return [_ColumnScale(mean, factor, 0.0, threshold) for mean in centre]


def _compute_outlier_limit(magnitudes: Floats, weights: Floats) -> float:
    """Return the magnitude above which a value is an outlier.

    Zeros are ignored; otherwise every non-zero value of a mostly zero column would be an outlier.
    """
    magnitudes, weights = magnitudes[magnitudes > 0], weights[magnitudes > 0]
    if len(magnitudes) < 3:
        return np.inf
    return OUTLIER_FACTOR * min(
        compute_weighted_quantile(magnitudes, weights, 0.98), np.partition(magnitudes, -2)[-2]
    )
