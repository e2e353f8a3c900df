"""Imputation of missing values in scaled rows, by a Gaussian mixture of the present values.

The components share one diagonal covariance, so a row's posteriors take one exact matrix product
whichever values are missing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints, divide_or_default
from ensemble_lib.core.numerics.distances import split_row_blocks
from ensemble_lib.core.numerics.posteriors import compute_posteriors
from ensemble_lib.core.numerics.quantization import GRID_STEP, quantize_values
from ensemble_lib.core.serialization import stored

MAX_LANDMARKS = 256
_COMPONENT_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)
_MAX_TRIALS_WITHOUT_GAIN = 2
"""The search over `_COMPONENT_COUNTS` stops after this many in a row without a better BIC."""
_MAX_STARTS, _MAX_TOTAL_SEEDS = 3, 32
"""EM starts for one component count, and the bound on starts × components."""
_EM_ITERATIONS = 12
_MIN_VARIANCE_SHARE = 0.03
"""Of a column's variance. Narrower components would follow discrete values, and vary by fit."""
_MAX_ROWS = 3_000
_MAX_CELLS = 1 << 17
_MIN_VARIANCE = 2.0**-10
_MATCHING_SWEEPS, _DONORS_PER_SIDE, _MAX_MATCHING_WIDTH = 5, 3, 128
_MIN_OBSERVED_SHARE = 0.02
_MAX_INCOMPLETE_SHARE = 0.05
"""Up to this share of incomplete rows, the mixture is fitted to the complete rows alone."""


@stored("spread")
@dataclass(frozen=True)
class MixtureParameters:
    """The parameters of the mixture other than its means."""

    precisions: Floats
    """The inverse variance of each column."""
    log_shares: Floats


@dataclass(frozen=True)
class MixtureImputer:
    means: Floats
    """components × columns, quantised."""
    parameters: MixtureParameters | None
    """If None, each row belongs to the component with the nearest mean."""

    def compute_log_scores(self, zero_filled: Floats, present: Bools) -> Floats:
        """Return the log-densities, rows × components, up to a constant for each row."""
        scores = np.concatenate([zero_filled, present], axis=1) @ self.coefficients.T
        return scores if self.parameters is None else scores + self.parameters.log_shares

    @cached_property
    def coefficients(self) -> Floats:
        """components × (the factors of the values, then those of the presence flags)."""
        if self.parameters is None:
            squares = self.means**2
            return np.hstack([2 * self.means, -squares])
        linear_terms = self.means * self.parameters.precisions
        constant_terms = -linear_terms * self.means / 2
        terms = np.hstack([linear_terms, constant_terms])
        return np.rint(terms / GRID_STEP) * GRID_STEP

    def compute_odds(self, zero_filled: Floats, present: Bools) -> Floats:
        """Return the quantised posteriors, rows × components, scaled to a row maximum of 1."""
        scores = self.compute_log_scores(zero_filled, present)
        if self.parameters is None:
            return 1.0 * (np.arange(len(self.means)) == scores.argmax(axis=1)[:, None])
        log_odds = np.maximum(scores - scores.max(axis=1, keepdims=True), -30)
        return quantize_values(np.exp(log_odds))

    def impute_expected_values(self, points: Floats, missing: Bools) -> None:
        """Replace the `missing` entries of `points` by their expected values, in place."""
        if not len(rows := missing.any(axis=1).nonzero()[0]):
            return
        row_missing = missing[rows]
        zero_filled = np.where(row_missing, 0, points[rows])
        odds = self.compute_odds(zero_filled, ~row_missing)
        expected = quantize_values(odds @ self.means / odds.sum(axis=1, keepdims=True))
        points[rows] = np.where(row_missing, expected, zero_filled)

    def impute_sampled_values(
        self,
        points: Floats,
        weights: Floats,
        feature_slices: Sequence[slice],
        rng: np.random.Generator,
    ) -> None:
        """Replace the NaNs in `points` in place by hot-deck imputation within sampled components.

        Expected values have no variance, so rows with the same missing columns would form clusters
        of their own. Each of `feature_slices` is filled from one donor row.
        """
        missing = np.isnan(points)
        components = np.empty(len(points), np.intp)
        for rows in split_row_blocks(len(points), max(self.means.shape)):
            cumulative_odds = self.compute_odds(np.nan_to_num(points[rows]), ~missing[rows]).cumsum(
                axis=1
            )
            draws = rng.random((len(cumulative_odds), 1)) * cumulative_odds[:, -1:]
            components[rows] = (cumulative_odds <= draws).sum(axis=1)
        for columns in feature_slices:
            incomplete = missing[:, columns].any(axis=1)
            if incomplete.any() and not incomplete.all():
                recipients, donors = np.flatnonzero(incomplete), np.flatnonzero(~incomplete)
                drawn = _draw_donors(
                    components[recipients], components[donors], weights[donors], rng
                )
                recipients, donors = recipients[drawn >= 0], donors[drawn[drawn >= 0]]
                current = points[recipients, columns]
                donated = points[donors, columns]
                imputed = np.where(np.isnan(current), donated, current)
                points[recipients, columns] = imputed
        np.copyto(points, self.means[components], where=np.isnan(points))
        if points.shape[1] <= _MAX_MATCHING_WIDTH:
            scalar_columns = [
                columns.start for columns in feature_slices if columns.stop - columns.start == 1
            ]
            _match_predictions(points, missing, scalar_columns, self.means[components], rng)


def _match_predictions(
    points: Floats, missing: Bools, columns: list[int], means: Floats, rng: np.random.Generator
) -> None:
    """Redraw the imputed values of `columns` in place, by predictive mean matching.

    The components ignore correlations, so their draws would fragment an elongated cluster.
    """
    width, residuals = points.shape[1], points - means
    for _ in range(_MATCHING_SWEEPS):
        covariance = residuals.T @ residuals / len(points)
        ridge = width / len(points) * covariance.diagonal() + _MIN_VARIANCE
        precision = np.linalg.inv(covariance + np.diag(ridge))
        for column in columns:
            recipients, donors = (
                np.flatnonzero(missing[:, column]),
                np.flatnonzero(~missing[:, column]),
            )
            if not (len(recipients) and len(donors)):
                continue
            slopes = precision[column] / precision[column, column]
            predicted = quantize_values(points[:, column] - residuals @ slopes)
            donors = rng.permutation(donors)
            donors = donors[np.argsort(predicted[donors], kind="stable")]
            first, stop = (
                np.searchsorted(predicted[donors], predicted[recipients], side)
                for side in ("left", "right")
            )
            low = np.maximum(first - _DONORS_PER_SIDE, 0)
            high = np.minimum(stop + _DONORS_PER_SIDE, len(donors))
            drawn = donors[rng.integers(low, high)]
            points[recipients, column] = points[drawn, column]
            residuals[recipients, column] = points[recipients, column] - means[recipients, column]


def _draw_donors(
    recipient_components: Ints, donor_components: Ints, weights: Floats, rng: np.random.Generator
) -> Ints:
    """Draw for each recipient the index of a donor in its component, by `weights`; -1 if none."""
    order = np.argsort(donor_components, kind="stable")
    cumulative = np.append(0, np.cumsum(weights[order]))
    first, stop = (
        np.searchsorted(donor_components[order], recipient_components, side)
        for side in ("left", "right")
    )
    totals = cumulative[stop] - cumulative[first]
    draws = cumulative[first] + rng.random(len(recipient_components)) * totals
    ranks = np.searchsorted(cumulative, draws, "right") - 1
    ranks = np.clip(ranks, first, stop - 1)
    has_donor = first < stop
    donors = order[ranks]
    return np.where(has_donor, donors, -1)


def fit_imputer(points: Floats, weights: Floats, rng: np.random.Generator) -> MixtureImputer:
    """Fit the mixture to quantised `points`, rows × columns, with NaN for missing values.

    With few incomplete rows the means are landmarks, so that a rare cluster has one. Otherwise BIC
    selects the component count: surplus components would each model one pattern of missing values.
    """
    from ensemble_lib.preprocessing.sampling.coreset import build_coreset

    complete = ~np.isnan(points).any(axis=1)
    if complete.mean() >= 1 - _MAX_INCOMPLETE_SHARE:
        units = build_coreset(points[complete], weights[complete], MAX_LANDMARKS, rng)
        errors = units.row_weights @ (units.rows - units.points[units.unit_index]) ** 2
        return _build_imputer(units.points, units.weights, errors / units.weights.sum())
    rows = rng.permutation(len(points))[: np.clip(_MAX_CELLS // points.shape[1], 500, _MAX_ROWS)]
    # Weights are capped, so that one heavily repeated row does not shrink the variances.
    max_weight = np.quantile(weights, 0.95)
    points = points[rows]
    weights = np.minimum(weights[rows], max_weight)
    weights = weights / weights.mean()
    bic_penalty = (points.shape[1] + 1) * np.log(len(points)) / 2
    trials: list[tuple[float, MixtureImputer]] = []
    for component_count in _COMPONENT_COUNTS:
        start_count = np.clip(_MAX_TOTAL_SEEDS // component_count, 1, _MAX_STARTS)
        fits = [_run_em(points, weights, component_count, rng) for _ in range(start_count)]
        scores = [
            _compute_log_likelihood(imputer, points, weights) - bic_penalty * component_count
            for imputer in fits
        ]
        trials.append((max(scores), fits[np.argmax(scores)]))
        best = int(np.argmax([score for score, _ in trials]))
        if len(trials) - best > _MAX_TRIALS_WITHOUT_GAIN or component_count >= len(points):
            break
    return _fill_unobserved_means(trials[best][1], points, weights)


def _fill_unobserved_means(
    imputer: MixtureImputer, points: Floats, weights: Floats
) -> MixtureImputer:
    """Where a component has hardly any value of a column, take the nearest component's mean.

    The overall mean would set such rows apart from the cluster that their other values suggest.
    """
    assert imputer.parameters is not None
    present = ~np.isnan(points)
    odds = imputer.compute_odds(np.nan_to_num(points), present)
    odds *= (weights / odds.sum(axis=1))[:, None]
    is_observed = odds.T @ present > _MIN_OBSERVED_SHARE * odds.sum(axis=0)[:, None]
    means = imputer.means.copy()
    for component in np.flatnonzero(~is_observed.all(axis=1)):
        shared = is_observed & is_observed[component]
        squares = (imputer.means - means[component]) ** 2 * shared
        distances = divide_or_default(squares.sum(axis=1), shared.sum(axis=1), np.inf)
        donor_distances = np.where(is_observed, distances[:, None], np.inf)
        columns = np.flatnonzero(~is_observed[component] & np.isfinite(donor_distances).any(axis=0))
        means[component, columns] = imputer.means[donor_distances.argmin(axis=0)[columns], columns]
    return replace(imputer, means=means)


def _build_imputer(means: Floats, sizes: Floats, variances: Floats) -> MixtureImputer:
    """Build an imputer from the components' means and total weights and the columns' variances."""
    precisions = 1 / np.maximum(variances, _MIN_VARIANCE)
    shares = sizes / sizes.sum()
    log_shares = quantize_values(np.log(shares + 1e-12))
    return MixtureImputer(quantize_values(means), MixtureParameters(precisions, log_shares))


def _run_em(
    points: Floats, weights: Floats, component_count: int, rng: np.random.Generator
) -> MixtureImputer:
    """Fit the mixture by expectation-maximisation over the present values."""
    values = _summarise_present_values(points, weights)
    present, zero_filled = values.present, values.zero_filled
    filled = np.where(present, zero_filled, values.centre)
    means = _draw_initial_means(filled, present, weights, component_count, rng)
    imputer = _build_imputer(means, np.ones(component_count), values.variance / 2)
    for _ in range(_EM_ITERATIONS):
        odds = imputer.compute_odds(zero_filled, present)
        imputer = _estimate_components(values, odds * (weights / odds.sum(axis=1))[:, None])
    return imputer


def fit_cluster_imputer(points: Floats, weights: Floats, labels: Ints) -> MixtureImputer:
    """Return the mixture with one component for each cluster of `labels`."""
    weights = weights / weights.mean()
    memberships = (labels[:, None] == np.unique(labels)) * weights[:, None]
    return _estimate_components(_summarise_present_values(points, weights), memberships)


class _PresentValues(NamedTuple):
    """Rows with missing values, and each column's weighted statistics without them."""

    present: Bools
    zero_filled: Floats
    total_weight: Floats
    square_sum: Floats
    centre: Floats
    variance: Floats


def _summarise_present_values(points: Floats, weights: Floats) -> _PresentValues:
    present, zero_filled = ~np.isnan(points), np.nan_to_num(points)
    total_weight, square_sum = weights @ present, weights @ zero_filled**2
    centre = divide_or_default(weights @ zero_filled, total_weight)
    variance = np.maximum(divide_or_default(square_sum, total_weight) - centre**2, 0)
    return _PresentValues(present, zero_filled, total_weight, square_sum, centre, variance)


def _estimate_components(values: _PresentValues, memberships: Floats) -> MixtureImputer:
    """Run the maximisation step for the weighted `memberships`, rows × components."""
    present_weights, sums = memberships.T @ values.present, memberships.T @ values.zero_filled
    # Slight shrinkage to the overall mean keeps a component without rows defined.
    means = (sums + 1e-3 * values.centre) / (present_weights + 1e-3)
    fitted_sums = means * present_weights
    explained = means * (2 * sums - fitted_sums)
    errors = values.square_sum - explained.sum(axis=0)
    # Each mean uses one degree of freedom, which the total variance replaces.
    variances = (errors + len(means) * values.variance) / (values.total_weight + len(means))
    variances = variances.clip(_MIN_VARIANCE_SHARE * values.variance)
    return _build_imputer(means, memberships.sum(axis=0), variances)


def _draw_initial_means(
    filled: Floats, present: Bools, weights: Floats, component_count: int, rng: np.random.Generator
) -> Floats:
    """Draw rows as initial means by k-means++, with distances over the present values."""
    chosen, nearest = [], np.full(len(filled), 1e6)
    for _ in range(component_count):
        chosen.append(np.argmax(weights * nearest / rng.exponential(size=len(filled))))
        offsets = (filled - filled[chosen[-1]]) * present
        squared_distances = np.einsum("ij,ij->i", offsets, offsets)
        nearest = np.minimum(nearest, squared_distances)
    return filled[chosen]


def _compute_log_likelihood(imputer: MixtureImputer, points: Floats, weights: Floats) -> float:
    """Return the weighted log-likelihood of the present values, up to a constant."""
    assert imputer.parameters is not None
    present, zero_filled = ~np.isnan(points), np.nan_to_num(points)
    precisions = imputer.parameters.precisions
    squared_norms = zero_filled**2 @ precisions
    log_determinants = present @ np.log(precisions)
    row_terms = (log_determinants - squared_norms) / 2
    _, log_sums = compute_posteriors(imputer.compute_log_scores(zero_filled, present).T)
    return float(weights @ (log_sums + row_terms))
