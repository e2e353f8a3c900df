"""The consensus functions in which members vote under matched labels; linear in the units."""

import numpy as np

from ensemble_lib.clustering.consensus_functions.ensemble import Ensemble
from ensemble_lib.clustering.consensus_functions.graph_cuts import run_hbgf
from ensemble_lib.clustering.consensus_functions.label_matching import Matching, match_labels
from ensemble_lib.clustering.consensus_functions.overlaps import compute_member_agreement
from ensemble_lib.clustering.consensus_functions.support import normalise_rows
from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.numerics.dempster import combine_masses
from ensemble_lib.core.numerics.distances import split_row_blocks
from ensemble_lib.core.tasks import SERIAL, TaskRunner

RELIABILITY_RANGE = (0.01, 0.99)
"""Bounds on a member's reliability, so that none is ignored and none is certain."""


def match_votes(
    ensemble: Ensemble, k: int, rng: np.random.Generator, matching: Matching = "optimal"
) -> Ints:
    """Return units × members: the cluster below k that each member votes for, or -1.

    The reference is the member with k clusters that agrees most with the others, or the HBGF
    consensus if no such member labels every unit.
    """
    eligible = (np.diff(ensemble.offsets) == k) & (ensemble.labels >= 0).all(axis=0)
    if eligible.any():
        reference = ensemble.labels[
            :, np.where(eligible, compute_member_agreement(ensemble), -1).argmax()
        ]
    else:
        reference = run_hbgf(ensemble, k, rng, SERIAL)
    return np.column_stack(
        [
            match_labels(member, reference, ensemble.weights, k, matching)
            for member in ensemble.labels.T
        ]
    )


def compute_vote_shares(votes: Ints, k: int) -> Floats:
    """Return units × k: each cluster's share of the votes cast."""
    cells = votes + (1 + (k + 1) * np.arange(len(votes)))[:, None]
    counts = np.bincount(cells.ravel(), minlength=len(votes) * (k + 1))
    return normalise_rows(counts.reshape(-1, k + 1)[:, 1:].astype(float))


def run_voting(ensemble: Ensemble, k: int, rng: np.random.Generator, runner: TaskRunner) -> Ints:
    """Return each unit's plurality label among the matched votes."""
    return compute_vote_shares(match_votes(ensemble, k, rng), k).argmax(axis=1)


def run_dempster_voting(
    ensemble: Ensemble, k: int, rng: np.random.Generator, runner: TaskRunner
) -> Ints:
    """Return each unit's label by Dempster's rule on the matched votes.

    A member puts its mean NMI with the others on its vote, and the rest on ignorance.
    """
    votes = match_votes(ensemble, k, rng).T
    reliability = compute_member_agreement(ensemble).clip(*RELIABILITY_RANGE)[:, None, None]
    blocks = split_row_blocks(len(ensemble), ensemble.n_members * k)
    masses = (reliability * (votes[:, rows, None] == np.arange(k)) for rows in blocks)
    return np.concatenate([combine_masses(block).argmax(axis=1) for block in masses])
