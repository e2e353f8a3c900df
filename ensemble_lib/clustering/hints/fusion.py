"""Weighting classifiers by the held-out hints that they meet, and fusing their results."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ensemble_lib.clustering.consensus_functions.support import normalise_rows
from ensemble_lib.clustering.hints.classifiers import Classifier
from ensemble_lib.clustering.hints.seeds import FOLD_COUNT, Seeds
from ensemble_lib.core.arrays import Bools, Floats, Ints, sum_by_group
from ensemble_lib.core.tasks import TaskRunner

LOG_ODDS_PER_HINT = 0.6
"""The gain in a classifier's log weight for each held-out hint that it meets."""
MAX_EFFECTIVE_HINTS = 100
"""More hints count as this many, as an average of good classifiers beats the best one."""
MIN_WEIGHT = 0.005
"""A classifier with a smaller share of the weight is not run on all seeds."""
MIN_CONTRADICTION = 0.8
"""A hint looks wrong if, held out, it has this probability for another cluster."""


class Candidate(NamedTuple):
    classify: Classifier
    prior: float


class CrossValidation(NamedTuple):
    weights: dict[str, float]
    """Each candidate's share in the fusion."""
    met_share: float | None
    """Of the held-out hints; None if no label has two."""
    is_trusted: Bools
    """For each seed; False for a hint that looks wrong."""
    fold_labels: Ints
    """points × folds: the vote of a bootstrap of the candidates, without each fold's seeds."""


class _FoldResults(NamedTuple):
    probabilities: Floats
    """seeds × k, each from the fit that held it out."""
    labels: Ints
    """folds × points."""


def cross_validate(
    candidates: Mapping[str, Candidate],
    seeds: Seeds,
    hint_count: int,
    weights: Floats,
    runner: TaskRunner,
) -> CrossValidation:
    """Weight `candidates` on the first `hint_count` of `seeds`; the others are anchors.

    A hint that is met counts less the share of the `weights` in its cluster, so that a candidate
    gains nothing by making the hinted clusters larger.
    """
    classifiers = [candidate.classify for candidate in candidates.values()]
    results = runner.map(_run_folds, range(len(classifiers)), (classifiers, seeds), "generate")
    folds = seeds.assign_folds()
    held_out = np.flatnonzero(folds[:hint_count] >= 0)
    expected = seeds.clusters[held_out]
    probabilities = np.array([result.probabilities[held_out] for result in results])
    shares = np.array(
        [[sum_by_group(each, weights, seeds.k) for each in result.labels] for result in results]
    )
    gains = probabilities.argmax(axis=2) == expected
    gains = gains - shares[:, folds[held_out], expected] / weights.sum()
    gains *= LOG_ODDS_PER_HINT * MAX_EFFECTIVE_HINTS / max(len(held_out), MAX_EFFECTIVE_HINTS)
    log_weights = np.log([candidate.prior for candidate in candidates.values()]) + gains.sum(axis=1)

    # Each hint is judged under weights to which it did not contribute.
    fused = np.einsum("ch,chk->hk", softmax(log_weights[:, None] - gains, axis=0), probabilities)
    is_met = fused.argmax(axis=1) == expected
    is_trusted = np.ones(len(folds), bool)
    is_trusted[held_out[~is_met & (fused.max(axis=1) >= MIN_CONTRADICTION)]] = False
    # A label's hints define it, so that only a minority of them can be wrong.
    is_trusted |= (2 * seeds.select(is_trusted).counts <= seeds.counts)[seeds.clusters]
    candidate_weights = softmax(log_weights)
    return CrossValidation(
        dict(zip(candidates, candidate_weights.tolist(), strict=True)),
        float(is_met.mean()) if len(held_out) else None,
        is_trusted,
        _vote_by_fold(np.array([result.labels for result in results]), candidate_weights, seeds.k),
    )


def fuse_classifiers(
    candidates: Mapping[str, Candidate], weights: Mapping[str, float], seeds: Seeds
) -> Floats:
    """Return the weighted mean of the candidates' points × k probabilities."""
    total = sum(
        weight * candidates[name].classify(seeds)
        for name, weight in weights.items()
        if weight >= MIN_WEIGHT
    )
    return normalise_rows(np.asarray(total) + 1e-9)


def _run_folds(shared: tuple[list[Classifier], Seeds], index: int) -> _FoldResults:
    """Run one classifier without each fold's seeds in turn."""
    classifiers, seeds = shared
    folds, labels = seeds.assign_folds(), []
    held_out = np.zeros((len(folds), seeds.k), np.float32)
    for fold in range(FOLD_COUNT):
        probabilities = classifiers[index](seeds.select(folds != fold))
        held_out[folds == fold] = probabilities[seeds.indices[folds == fold]]
        labels.append(probabilities.argmax(axis=1).astype(np.int16))
    return _FoldResults(held_out, np.array(labels))


def _vote_by_fold(labels: Ints, weights: Floats, k: int) -> Ints:
    """Return points × folds: the weighted plurality of candidates × folds × points `labels`.

    Each fold draws a Bayesian bootstrap of the `weights`, so that folds differ where the
    candidates disagree, even if no hint can be held out.
    """
    winners, rows = [], np.arange(labels.shape[2])
    rng = np.random.default_rng(0)
    for fold_labels in labels.swapaxes(0, 1):
        resampled = weights * rng.exponential(size=len(weights))
        votes = np.zeros((len(rows), k), np.float32)
        for each, weight in zip(fold_labels, resampled, strict=True):
            votes[rows, each] += weight
        winners.append(votes.argmax(axis=1))
    return np.column_stack(winners)
