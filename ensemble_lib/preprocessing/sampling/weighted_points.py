"""Weighted points under one metric, with the statistics that several members share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.numerics.distances import compute_pair_products

WEIGHT_CAP = 10
"""As a multiple of the 95th-percentile weight, so that one frequent row cannot mask clusters."""


@dataclass(frozen=True)
class WeightedPoints:
    points: Floats
    weights: Floats
    jittered_points: Floats
    """The points plus uniform noise of each column's resolution, so that the steps of a discrete
    column are not mistaken for density valleys between clusters."""
    jitter_covariance: Floats
    """dimensions × dimensions: the covariance of the jitter; a lower bound on a cluster's."""

    @cached_property
    def scatter(self) -> Floats:
        """dimensions × dimensions: the weighted sum of the points' outer products."""
        return (self.points.T * self.weights) @ self.points

    @cached_property
    def products(self) -> Floats:
        """pairs of dimensions × points; on these, each step of a mixture is one matrix product."""
        return compute_pair_products(np.ascontiguousarray(self.points.T))

    def __reduce__(self) -> tuple[type, tuple[Floats, ...]]:
        """Omit cached values: recomputing them is cheaper than sending them to an executor."""
        return WeightedPoints, (
            self.points,
            self.weights,
            self.jittered_points,
            self.jitter_covariance,
        )

    def apply_linear_map(self, matrix: Floats) -> "WeightedPoints":
        """Return a copy with the points, jittered points and jitter covariance under `matrix`."""
        covariance = matrix.T @ self.jitter_covariance @ matrix
        return WeightedPoints(
            self.points @ matrix, self.weights, self.jittered_points @ matrix, covariance
        )

    def select_rows(self, indices: Ints, weights: Floats) -> "WeightedPoints":
        """Return the rows at `indices` with new `weights`; `self` if all rows are selected."""
        if len(indices) == len(self.points):
            return self
        return WeightedPoints(
            self.points[indices], weights, self.jittered_points[indices], self.jitter_covariance
        )


def build_weighted_points(
    points: Floats, weights: Floats, rng: np.random.Generator, weight_cap: float = WEIGHT_CAP
) -> WeightedPoints:
    """Centre and jitter the points; cap the weights and normalise them to a mean of 1."""
    steps = np.array([_estimate_resolution(column) for column in points.T])
    weights = np.minimum(weights, weight_cap * np.quantile(weights, 0.95))
    centred = points - np.average(points, axis=0, weights=weights)
    jitter = rng.uniform(-0.5, 0.5, points.shape)
    jittered = centred + jitter[:, rank_columns(points)] * steps
    return WeightedPoints(centred, weights / weights.mean(), jittered, np.diag(steps**2 / 12))


def rank_columns(points: Floats) -> Ints:
    """Return each column's rank by its sum of magnitudes, which its position does not affect."""
    return np.argsort(np.argsort(np.abs(points).sum(axis=0), kind="stable"))


def _estimate_resolution(column: Floats) -> float:
    """Return the mean step from a repeated value to the next, times the share of repeats.

    A step skips rare values that have less than a tenth of the repeated value's count.
    """
    values, counts = np.unique(column, return_counts=True)
    if len(values) < 2:
        return 0.0
    n, ends = len(column), counts.cumsum()
    ordered = np.concatenate([np.full(n, -np.inf), values.repeat(counts), np.full(n, np.inf)])
    skipped = np.minimum(counts, n - counts) // 10
    below, above = ordered[n + ends - counts - skipped - 1], ordered[n + ends + skipped]
    step_down = values - below
    step_up = above - values
    min_steps = np.minimum(step_down, step_up)
    return float(min_steps @ (counts - 1) / n)
