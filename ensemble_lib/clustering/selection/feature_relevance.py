"""Measuring how informative each column is about clusters."""

from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, divide_or_default
from ensemble_lib.core.numerics.density_valleys import find_density_valleys
from ensemble_lib.preprocessing.sampling.weighted_points import WeightedPoints

MAX_UNFILTERED_COLUMNS = 3
"""Up to this many continuous columns are all kept, as a shape in them need not show in any test;
unless a wide density valley has compressed the clusters of one."""
MIN_VALLEY_ROWS = 100
"""With fewer rows, the absence of a density valley is no evidence."""
MIN_EVIDENCE_RATIO = 3
"""A column is excluded only if the evidence for another is this many times stronger."""
Z_SCORE_THRESHOLD = 5.5
"""A z-score that no test reaches on a column of pure noise."""
MIN_STRENGTH = 0.2


class ColumnRelevance(NamedTuple):
    weights: Floats
    """The factor of each column in the members' distances; 0 for an excluded column."""
    uninformative: Bools
    """The excluded columns that are not constant."""
    structured: bool
    """Whether any column depends on another or has several modes."""

    @property
    def matrix(self) -> Floats:
        """columns × dimensions: the map to the weighted columns that are not excluded."""
        return np.diag(self.weights)[:, self.weights > 0]


def compute_column_relevance(view: WeightedPoints) -> ColumnRelevance:
    """Weight the columns by their evidence of clusters: dependence, several modes or a long tail.

    A column with none of these only adds noise, or splits every cluster at its discrete steps. If
    the evidence is weak in all columns, none is excluded for lacking it.
    """
    n, ranges = len(view.points), np.ptp(view.points, axis=0)
    valleys, tails = (
        np.array(
            list(map(_compute_valley_and_tail_scores, view.points.T, view.jittered_points.T))
        ).T
        / Z_SCORE_THRESHOLD
    )
    discreteness = divide_or_default(np.sqrt(12 * view.jitter_covariance.diagonal()), ranges)
    correlation = (
        _compute_rank_dependence(view) * ~_find_exclusive_flags(view.points, discreteness)
    ).max(axis=1)
    has_valley = np.array(
        [len(find_density_valleys(values, values.std())) > 0 for values in view.jittered_points.T]
    )
    correlation_evidence = correlation * np.sqrt(n) / (Z_SCORE_THRESHOLD - 1)
    evidence = np.maximum(correlation_evidence, valleys) + MIN_EVIDENCE_RATIO * has_valley
    varies = ranges > 0
    continuous = (discreteness < 1 / MAX_UNFILTERED_COLUMNS) & varies
    kept = (continuous & (tails > 1)) | (evidence >= min(1, evidence.max() / MIN_EVIDENCE_RATIO))
    if continuous.sum() <= MAX_UNFILTERED_COLUMNS and (
        n < MIN_VALLEY_ROWS or not has_valley[continuous].any()
    ):
        kept |= continuous
    excess_r2 = (correlation**2 - (Z_SCORE_THRESHOLD / 2) ** 2 / n).clip(0)
    distinct = np.array([len(np.unique(column)) / n for column in view.points.T])
    strengths = np.sqrt(excess_r2 + distinct * (valleys - 1).clip(0) + MIN_STRENGTH**2).clip(max=1)
    uninformative = ~kept & varies
    kept &= varies
    # One split explains all of a flag's variance, so its weight depends on other columns' support.
    weights = kept * strengths**discreteness / (1 + discreteness)
    return ColumnRelevance(weights, uninformative, structured=bool(evidence.max() > 1))


def _find_exclusive_flags(points: Floats, discreteness: Floats) -> Bools:
    """Return a columns × columns mask of flags that are never both set, as in a one-hot code."""
    flags = discreteness > 1 / 2
    is_set = (2 * points > points.min(axis=0) + points.max(axis=0)).astype(np.float32)
    return (is_set.T @ is_set == 0) & flags & flags[:, None]


def _compute_rank_dependence(view: WeightedPoints) -> Floats:
    """Return columns × columns: the largest |correlation| among ranks and squared ranks.

    The squares also detect a ring or a cross. The diagonal is 0.
    """
    points = view.points
    width = view.points.shape[1]
    shares = view.weights / view.weights.sum()
    ranks = np.column_stack([_compute_centred_ranks(column) for column in points.T])
    terms = np.hstack([ranks, ranks**2])
    terms = (terms - shares @ terms) * np.sqrt(shares)[:, None]
    terms /= np.maximum(np.linalg.norm(terms, axis=0), 1e-9)
    strongest = np.abs(terms.T @ terms).reshape(2, width, 2, width).max(axis=(0, 2))
    return strongest * ~np.eye(width, dtype=bool)


def _compute_centred_ranks(column: Floats) -> Floats:
    """Return the values' mid-ranks, scaled to the range from -1 to 1."""
    _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
    return ((2 * counts.cumsum() - counts) / len(column) - 1)[inverse]


def _compute_valley_and_tail_scores(column: Floats, jittered: Floats) -> tuple[float, float]:
    """Return two z-scores: the deepest density valley, and the skew or the most extreme value.

    The minimum and maximum are dropped, as clipped values form no mode. The jitter is doubled to
    smooth the steps of integers.
    """
    values = np.sort((2 * jittered - column)[(column.min() < column) & (column < column.max())])
    if (n := len(values)) <= 2 or values[0] == values[-1]:
        return 0, 0
    window = int(n**0.6)
    widths = np.log(values[window:] - values[:-window] + 1e-9)[:: max(window // 2, 1)]
    left_minima = np.minimum.accumulate(widths)
    reversed_widths = widths[::-1]
    right_minima = np.minimum.accumulate(reversed_widths)[::-1]
    sides = np.maximum(left_minima, right_minima)
    scores = (values - values.mean()) / values.std()
    skew = np.mean(scores**2 * scores) / np.sqrt(6 / n)
    return (widths - sides).max() * np.sqrt(window), float(max(abs(skew), np.abs(scores).max()))
