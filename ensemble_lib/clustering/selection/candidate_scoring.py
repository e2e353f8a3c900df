"""Ranking candidate clusterings, and comparing the best with the segmentation, without labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ensemble_lib.clustering.members.density_tree import build_density_tree
from ensemble_lib.clustering.members.families import MemberInputs
from ensemble_lib.clustering.selection import validity_indices as indices
from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.numerics.contingency_scores import compute_ari
from ensemble_lib.core.numerics.groups import renumber_labels

INDEX_WEIGHTS = {
    "reproducibility": (0, 20),
    "agreement": (18, 0),
    "mean agreement": (0, 16),
    "separation": (5.5, 0),
    "likelihood": (55, 0),
    "no gain": (0, -16),
    "centroid mismatch": (40, 26),
    "smallest cluster": (10, 0),
    "explained variance": (8, 0),
    "discreteness": (0, -10),
    "intrinsic dimension": (0, 13),
}
"""Each index's coefficient in a candidate's log-odds of being the best candidate, and in those of
beating the segmentation. scripts/fit_weights.py fits them, and `MARGIN_OFFSET`."""
MARGIN_OFFSET = -1.4
FEATURE_WEIGHT_PENALTY = 200
"""Log-odds lost per unit of `weight_spread` and of log-variance that a candidate misses."""
MIN_VARIANCE_RATIO = 2 / 3
"""A lower explained variance, relative to the segmentation's, counts as this."""


class Baseline(NamedTuple):
    """The segmentation, on the same points as the candidates."""

    labels: Ints
    points: Floats
    """In the segmentation's scaling, which includes the feature weights."""
    weight_spread: float
    """As in `FitContext`."""


class CandidateScores(NamedTuple):
    index_values: Floats
    """candidates × `INDEX_WEIGHTS`."""
    odds: Floats
    """Each candidate's odds against the best; 0 if it has fewer clusters than another."""
    margins: Floats
    """Each candidate's log-odds of beating the segmentation."""

    @property
    def margin(self) -> float:
        """The mean of the margins, weighted by the odds."""
        return float(np.average(self.margins, weights=self.odds))


def score_candidates(
    fits: Sequence[Ints], rounds: Sequence[MemberInputs], baseline: Baseline
) -> CandidateScores:
    """Score the candidates of all `fits`, each points × candidates, in that order.

    The first fit is that of all points, and `rounds` are its inputs; the others are of resamples.
    """
    candidates = [renumber_labels(labels) for fit in fits for labels in fit.T]
    distinct = {labels.tobytes(): labels for labels in candidates}
    reference = _measure_fit(renumber_labels(baseline.labels), rounds, baseline.points)
    measured = {
        key: _measure_fit(labels, rounds, baseline.points) for key, labels in distinct.items()
    }
    measures = _FitMeasures(*np.transpose([measured[labels.tobytes()] for labels in candidates]))
    view, counts = rounds[0].view, np.array([labels.max() for labels in candidates])
    best_aris, mean_distances, mean_ari = _compare_candidates(candidates, fits[0].shape[1])
    gains = (measures.separation - reference.separation).clip(0)
    gains += 4 * (measures.likelihood - reference.likelihood).clip(0)
    # The steps of discrete columns give some gain, and some valleys, without any clusters.
    discreteness = indices.compute_discreteness(view)
    gains = (gains - discreteness).clip(0)
    if view.points.shape[1] == 1:  # every chance gap separates, so the clusters must be tighter too
        explained = [
            indices.compute_explained_variance(labels, view.points, view.weights)
            for labels in (baseline.labels, *candidates)
        ]
        gains *= np.greater(explained[1:], explained[0])
    # The density tree sees valleys that the segmentation follows too, or too thin for the links.
    drop = _measure_prominence_drop(rounds[0], int(counts.max()) + 1)
    gains += max(drop - np.sqrt(discreteness), 0) ** 2
    # Rows along a curve, as in a time series, can be cut anywhere by a few links, whereas in many
    # dimensions even real classes have vague borders. In two columns, curves are the clusters.
    dimension = np.clip(indices.estimate_intrinsic_dimension(rounds[0].links), 1, 8)
    discount = indices.compute_dimension_discount(view)
    ratios = measures.explained_variance / (reference.explained_variance + 1e-9)
    log_ratios = np.log(ratios.clip(MIN_VARIANCE_RATIO, 1))
    values = {
        "reproducibility": -np.sqrt(1 - best_aris),
        "agreement": -mean_distances,
        "mean agreement": mean_ari,
        "separation": measures.separation,
        "likelihood": measures.likelihood,
        "no gain": np.exp(-5 * gains),
        "centroid mismatch": measures.centroid_mismatch,
        "smallest cluster": measures.smallest_cluster,
        "explained variance": log_ratios * (1 - discount),
        "discreteness": np.sqrt(discreteness),
        "intrinsic dimension": np.log(dimension / 4.5) * (1 - discount),
    }
    index_values = np.column_stack(np.broadcast_arrays(*map(values.__getitem__, INDEX_WEIGHTS)))
    scores, margins = (index_values.round(8) @ np.array(list(INDEX_WEIGHTS.values()))).T
    scores[counts < counts.max()] = -np.inf
    # A learnt metric ignores the feature weights, so they act through the segmentation's space.
    penalties = FEATURE_WEIGHT_PENALTY * baseline.weight_spread * log_ratios
    scores += penalties
    odds = np.exp(scores - scores.max())
    return CandidateScores(index_values, odds, margins + MARGIN_OFFSET + penalties)


class _FitMeasures(NamedTuple):
    """How well a clustering fits the points; each is a number, or an array over clusterings."""

    separation: Floats
    likelihood: Floats
    explained_variance: Floats
    centroid_mismatch: Floats
    smallest_cluster: Floats
    """Its weight, relative to the mean cluster's."""


def _measure_fit(labels: Ints, rounds: Sequence[MemberInputs], points: Floats) -> _FitMeasures:
    """Measure `labels` in the metrics of `rounds`, and their explained variance in `points`."""
    view, reduced = rounds[0].view, rounds[-1].reduced_view
    sizes = np.bincount(labels, view.weights)
    measures = [
        np.mean([indices.compute_separation(labels, inputs.links) for inputs in rounds]),
        indices.compute_log_likelihood(labels, reduced) / reduced.points.shape[1],
        indices.compute_explained_variance(labels, points, view.weights),
        indices.compute_centroid_mismatch_rate(labels, view),
        sizes.min() / sizes.mean(),
    ]
    return _FitMeasures(*np.array(measures))


def _measure_prominence_drop(inputs: MemberInputs, k: int) -> float:
    """Return the log-ratio of the prominence of the density tree's k-th branch to the next's."""
    view = inputs.view
    tree = build_density_tree(view.jittered_points, inputs.links, view.weights)
    prominence = np.pad(tree.prominence / len(view.points), (0, 2)) + indices.MIN_CUT_RATIO
    return float(np.log(prominence[k - 2] / prominence[k - 1]))


def _compare_candidates(candidates: list[Ints], fit_size: int) -> tuple[Floats, Floats, float]:
    """Compare each candidate with those of the other fits; a sole fit's with each other.

    Returns each one's highest ARI within a fit, averaged over the fits; its mean √(1 - ARI), as the
    root stretches the last few per cent; and the mean of all ARIs.
    """
    count = len(candidates)
    fit_index = np.arange(count) // (fit_size if count > fit_size else 1)
    is_compared = fit_index[:, None] != fit_index
    aris = np.zeros((count, count))
    for first, second in zip(*np.nonzero(np.triu(is_compared)), strict=True):
        aris[first, second] = compute_ari(candidates[first], candidates[second])
    aris = (aris + aris.T).clip(max=1)
    best_sums = aris.reshape(count, -1, fit_size).max(axis=2).sum(axis=1)
    return (
        best_sums / max(count // fit_size - 1, 1),
        np.mean(np.sqrt(1 - aris), axis=1, where=is_compared),
        float(aris[is_compared].mean()),
    )
