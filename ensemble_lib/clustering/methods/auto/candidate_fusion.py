"""The result from the ensemble: fused candidates, with a metric and a classifier for other rows."""

from typing import get_args

import numpy as np

from ensemble_lib.clustering.consensus_functions.ensemble import Ensemble
from ensemble_lib.clustering.consensus_functions.label_matching import match_labels
from ensemble_lib.clustering.consensus_functions.support import normalise_rows
from ensemble_lib.clustering.members.mixture import CovarianceType, compute_whitening, fit_mixture
from ensemble_lib.clustering.methods.auto.candidates import EnsembleFit
from ensemble_lib.clustering.methods.auto.support import (
    COHESION_PENALTY,
    NEGLIGIBLE,
    discount_support_by_disagreement,
)
from ensemble_lib.clustering.methods.method_result import MethodResult
from ensemble_lib.clustering.selection.validity_indices import compute_separation
from ensemble_lib.core.arrays import Bools, Floats, Ints, sum_by_group
from ensemble_lib.core.numerics.dempster import combine_masses
from ensemble_lib.core.numerics.links import Links
from ensemble_lib.core.numerics.quantization import quantize_values
from ensemble_lib.model.assignment.gaussian_classifier import (
    GaussianClassifier,
    build_gaussian_classifier,
)
from ensemble_lib.preprocessing.sampling.coreset import Coreset
from ensemble_lib.preprocessing.sampling.subsample import build_subsample_coreset
from ensemble_lib.preprocessing.sampling.weighted_points import WeightedPoints

MAX_CLASSIFIER_ERROR = 0.15
"""The Gaussian classifier is discarded above this balanced error rate."""
CLASSIFIER_WEIGHT = 0.8
"""The classifier's fusion weight, where the kNN vote has 1. It is halved if every row is a unit, as
every row then has its own support."""
MAX_COORDINATE = 32
"""Bound on mapped coordinates; well below `GRID_LIMIT`, for rows beyond the sample's range."""


def build_ensemble_result(
    fit: EnsembleFit,
    fused: Floats,
    subsample: tuple[Floats, Floats],
    units: Coreset,
    rng: np.random.Generator,
) -> MethodResult:
    """Return the result for the `fused` support of `subsample`, which was drawn from `units`.

    Rows are assigned in the metric of the round that separates the clusters best.
    """
    labels, first = fused.argmax(axis=1), fit.rounds[0]
    best = max(fit.rounds, key=lambda round_: compute_separation(labels, round_.inputs.links))
    # Like the second metric, the first must give the clusters a variance of about 1.
    view_metric = compute_whitening(first.inputs.view, labels, 1) if best is first else best.metric
    metric = build_row_metric(fit.view.points, fit.columns.matrix @ view_metric)
    result_units = build_subsample_coreset(*subsample, units, metric, rng)
    classifier, result_weights = fit_row_classifier(
        fit.view, result_units, metric, labels, best.inputs.links
    )

    member_labels = np.hstack([round_.members.ensemble.labels for round_ in fit.rounds])
    members = Ensemble(member_labels, result_units.weights)
    record = {
        "members": [record for round_ in fit.rounds for record in round_.members.records],
        "uninformative": np.flatnonzero(fit.columns.uninformative).tolist(),
    }
    supports = [discount_support_by_disagreement(fused, members)]
    return MethodResult(
        result_units, supports, "votes", members, record, metric, classifier, result_weights
    )


def fuse_candidates(candidates: Ints, odds: Floats, weights: Floats) -> Floats:
    """Return points × k support by Dempster's rule on points × candidates labels.

    Each candidate is discounted by its `odds`. If the fusion would lose a cluster, the best
    candidate is returned alone, one-hot.
    """
    best = candidates[:, odds.argmax()]
    k, included = best.max() + 1, np.flatnonzero(odds > NEGLIGIBLE)
    matched = np.array(
        [match_labels(candidates[:, index], best, weights, k, "greedy") for index in included]
    )
    reliability = -np.expm1(-odds[included] / odds[included].sum())
    belief = combine_masses(np.eye(k)[matched] * reliability[:, None, None])
    loses_cluster = len(np.unique(belief.argmax(axis=1))) < k
    return np.eye(k)[best] if loses_cluster else normalise_rows(belief)


def fit_row_classifier(
    view: WeightedPoints, units: Coreset, metric: Floats, labels: Ints, links: Links
) -> tuple[GaussianClassifier | None, tuple[float, float] | None]:
    """Return a classifier of `units`, which are `view` under `metric`, and the fusion weights.

    Both are None if it is too inaccurate.
    """
    jitter_covariance = metric.T @ view.jitter_covariance @ metric
    mapped = WeightedPoints(units.points, view.weights, units.points, jitter_covariance)
    classifier, is_primary = _select_classifier(mapped, labels, links, not units.is_exact)
    if classifier is None:
        return None, None
    if is_primary:
        return classifier, (COHESION_PENALTY, 1.0)
    return classifier, (1.0, CLASSIFIER_WEIGHT / 2 if units.is_exact else CLASSIFIER_WEIGHT)


def compute_metric_divisor(points: Floats, metric: Floats) -> float:
    """Return the divisor of `metric`, at least 1, that maps `points` within `MAX_COORDINATE`."""
    return max(1.0, float(np.abs(points @ metric).max()) / MAX_COORDINATE)


def build_row_metric(points: Floats, view_metric: Floats) -> Floats:
    """Extend `view_metric` to the columns that it excludes, and bound the coordinates.

    Excluded columns share a small variance: too little to blur the clusters, but a row that is
    extreme in one of them is still an outlier.
    """
    excluded = ~view_metric.any(axis=1)
    scale = 1 / compute_metric_divisor(points, view_metric)
    variance = float(points[:, excluded].var(axis=0).sum())
    excluded_map = np.eye(len(excluded))[:, excluded] / (2 * np.sqrt(max(variance, 1)))
    return quantize_values(np.hstack([view_metric * scale, excluded_map]))


def _select_classifier(
    view: WeightedPoints, labels: Ints, links: Links, sampled: bool
) -> tuple[GaussianClassifier | None, bool]:
    """Return a Gaussian classifier, or None if it is too inaccurate, and whether it is primary.

    It is primary if it beats the kNN vote on held-out rows, which is tested only if `sampled`.
    """

    def fit_classifier(
        covariance_type: CovarianceType, rows: Bools | slice = slice(None)
    ) -> GaussianClassifier:
        """Fit one Gaussian to each cluster of `labels`, on `rows`."""
        subset = WeightedPoints(
            view.points[rows],
            view.weights[rows],
            view.jittered_points[rows],
            view.jitter_covariance,
        )
        return build_gaussian_classifier(*fit_mixture(subset, labels[rows], covariance_type, 0))

    def compute_error(gaussians: GaussianClassifier, rows: Bools | slice = slice(None)) -> float:
        """Return the balanced error rate of `gaussians` against `labels`, on `rows`."""
        posteriors = gaussians.predict_posteriors(view.points[rows], np.arange(labels.max() + 1))
        predicted = posteriors.argmax(axis=1)
        return _compute_balanced_error(predicted == labels[rows], labels[rows], view.weights[rows])

    knn_error = _compute_balanced_error(
        (labels[links.neighbours] == labels[:, None]).mean(1), labels, view.weights
    )
    if sampled and np.bincount(labels).min() > 1:
        held_out = _mask_every_third(labels)
        min_error, covariance_type = min(
            (compute_error(fit_classifier(covariance_type, ~held_out), held_out), covariance_type)
            for covariance_type in get_args(CovarianceType)
        )
        if min_error < min(knn_error / 2, MAX_CLASSIFIER_ERROR):
            return fit_classifier(covariance_type), True
    # A tied covariance is preferred if it is nearly as accurate: it is cheaper and more stable.
    options = []
    for rank, covariance_type in enumerate(get_args(CovarianceType)):
        classifier = fit_classifier(covariance_type)
        options.append((compute_error(classifier), rank * NEGLIGIBLE, classifier))
    min_error, _, gaussians = min(options, key=lambda option: option[0] + option[1])
    # On separated clusters the kNN vote makes no errors, and Gaussians would only lower belief.
    return gaussians if min_error <= min(2 * knn_error, MAX_CLASSIFIER_ERROR) else None, False


def _mask_every_third(labels: Ints) -> Bools:
    """Return a mask of every third point of each cluster, starting with its first."""
    order = np.argsort(labels, kind="stable")
    mask = np.empty(len(labels), bool)
    sorted_labels = labels[order]
    cluster_starts = np.searchsorted(sorted_labels, sorted_labels)
    mask[order] = (np.arange(len(order)) - cluster_starts) % 3 == 0
    return mask


def _compute_balanced_error(correct: Floats | Bools, labels: Ints, weights: Floats) -> float:
    """Return the weighted error rate of each cluster, averaged over the clusters."""
    recalls = sum_by_group(labels, correct * weights) / sum_by_group(labels, weights)
    return float(1 - recalls.mean())
