"""Weighted subsamples of actual rows, as landmarks are means and hide a cluster's spread."""

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.numerics.distances import compute_squared_norms
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.numerics.quantization import apply_quantized_map, quantize_values
from ensemble_lib.preprocessing.sampling.coreset import Coreset
from ensemble_lib.preprocessing.sampling.weighted_points import rank_columns

OVERSAMPLING_THRESHOLD = 2.0
"""Rows beyond this multiple of the mean squared distance from the centroid are oversampled."""
ROWS_PER_UNIT = 3
CANDIDATE_RESAMPLE_SHARE = 0.9
"""The ensemble's resamples keep more rows, as thin shapes would become disconnected."""
RESAMPLE_SHARE = 0.8
"""A fit on this share of the rows differs from the whole fit as much as two fits on 90% differ."""


def draw_subsample(
    units: Coreset, count: int, rng: np.random.Generator, has_named_columns: bool = True
) -> tuple[Floats, Floats]:
    """Return at most `count` rows and their weights, oversampling small distant clusters.

    If the table `has_named_columns`, unlike an embedding, their order does not affect the result.
    """
    rows, weights = units.rows, units.row_weights
    if has_named_columns:
        coefficients = quantize_values(np.cos(rank_columns(rows) ** 2 + 1.0))
        order = np.argsort(rows @ coefficients, kind="stable")
        rows, weights = rows[order], weights[order]
    squared = compute_squared_norms(rows - np.average(rows, axis=0, weights=weights))
    boost = (
        np.maximum(squared / (OVERSAMPLING_THRESHOLD * np.average(squared, weights=weights)), 1)
        ** 2
    )
    drawn, drawn_weights = draw_priority_sample(weights, count, rng, boost)
    return rows[drawn], drawn_weights


def draw_kept_shares(
    row_counts: Floats, probability: float, min_points: int, rng: np.random.Generator
) -> Floats:
    """Return the share of each point's rows that a resample keeps, each with `probability`.

    If fewer than `min_points` points would be left, all rows are kept.
    """
    counts = np.rint(row_counts).clip(1, 1e9).astype(np.int64)
    shares = rng.binomial(counts, probability) / counts
    return shares if np.count_nonzero(shares) >= min_points else np.ones(len(shares))


def draw_priority_sample(
    weights: Floats, count: int, rng: np.random.Generator, boost: Floats | float = 1.0
) -> tuple[Ints, Floats]:
    """Return the sorted indices of at most `count` items, and unbiased weights for them.

    `boost` multiplies an item's priority (Duffield, Lund and Thorup, 2007).
    """
    if len(weights) <= count:
        return np.arange(len(weights)), weights
    priority = weights * boost / (1 - rng.random(len(weights)))
    order = np.argsort(-priority, kind="stable")
    drawn = np.sort(order[:count])
    threshold = priority[order[count]]
    min_weights = threshold / boost
    adjusted = np.maximum(weights, min_weights)
    return drawn, adjusted[drawn]


def build_subsample_coreset(
    points: Floats, weights: Floats, units: Coreset, metric: Floats, rng: np.random.Generator
) -> Coreset:
    """Build a coreset whose units are `points`, mapped by the quantised `metric`.

    Its underlying rows are a subsample of `units.rows`.
    """
    points = apply_quantized_map(points, metric)
    if len(points) == len(units.rows):
        return Coreset.from_rows(points, weights)
    drawn, row_weights = draw_priority_sample(units.row_weights, ROWS_PER_UNIT * len(points), rng)
    rows = apply_quantized_map(units.rows[drawn], metric)
    return Coreset(points, weights, rows, row_weights, find_nearest(rows, points).index[:, 0])
