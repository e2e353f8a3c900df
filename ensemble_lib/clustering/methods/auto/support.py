"""The units' support, from which belief follows: lowered where members or resamples disagree."""

import numpy as np

from ensemble_lib.clustering.consensus_functions.ensemble import Ensemble
from ensemble_lib.clustering.consensus_functions.overlaps import sum_by_member
from ensemble_lib.clustering.consensus_functions.support import compute_contingency, normalise_rows
from ensemble_lib.clustering.methods.method_result import ResampledFits
from ensemble_lib.core.arrays import Floats, divide_or_default
from ensemble_lib.core.numerics.contingency import compute_jaccard_indices

MOVE_PENALTY = 0.9
"""The share of its support that a row loses if every resample moves it."""
MEMBER_VOTE_WEIGHT = 0.45
"""The members' share of the support; below 1/2, so they cannot overturn unanimous candidates."""
NEGLIGIBLE = 0.02
"""Smaller shares count as 0, so that undisputed regions are uniform and fast to label."""
COHESION_PENALTY = 0.25
"""Belief lost per unit by which a row's cohesion falls below the highest cluster mean. Cohesion is
the share of its cluster that the members group a row with."""


def drop_negligible_support(support: Floats, own_support: Floats) -> Floats:
    """Return normalised `support` without the entries that are negligible beside `own_support`."""
    return normalise_rows(support * (support >= NEGLIGIBLE * own_support[:, None]))


def discount_support_by_resamples(
    support: Floats, resamples: ResampledFits, weights: Floats
) -> Floats:
    """Return `support`, lowered for a row that leaves its cluster's best match in `resamples`."""
    labels, k = support.argmax(axis=1), support.shape[1]
    moved = [
        compute_jaccard_indices(labels, each, weights, k).argmax(axis=1)[labels] != each
        for each in resamples.labels.T
    ]
    moved_share = resamples.probabilities @ moved
    return support * (1 - MOVE_PENALTY * moved_share * (moved_share >= NEGLIGIBLE))[:, None]


def discount_support_by_disagreement(fused: Floats, members: Ensemble) -> Floats:
    """Return `fused` support, lowered where `members` disagree with it. A row sums to at most 1.

    A member that cuts across all clusters, as a mixture does on rings, gets no vote weight.
    """
    labels = fused.argmax(axis=1)
    n, k = fused.shape
    contingency = compute_contingency(members, labels, k)
    own = (np.arange(n), labels)
    sizes = contingency.sum(axis=0) / members.n_members
    chance_purity = sizes @ sizes / sizes.sum()
    shares = normalise_rows(contingency)
    purity = sum_by_member(members, (contingency * shares).sum(axis=1)) - chance_purity
    vote_weights = divide_or_default(purity.clip(0), purity.max(), default=1) ** 4
    votes = members.indicator * (vote_weights / vote_weights.sum())[members.owners]
    member_support = votes @ shares
    support = (1 - MEMBER_VOTE_WEIGHT) * fused + MEMBER_VOTE_WEIGHT * member_support
    support = drop_negligible_support(support, support[own])
    cohesion = (votes @ (contingency / sizes))[own]
    disagreement, mean_cohesion = (
        np.bincount(labels, members.weights * values) / sizes
        for values in (1 - member_support[own], cohesion)
    )
    # In a cluster that no member mixes with another, all rows are alike.
    is_undisputed = disagreement[labels] < NEGLIGIBLE
    cluster_cohesion = mean_cohesion[labels]
    cohesion = np.where(is_undisputed, cluster_cohesion, cohesion)
    return support * (1 - COHESION_PENALTY * (mean_cohesion.max() - cohesion).clip(0))[:, None]
