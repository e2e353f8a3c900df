"""Fusion rules, which turn the vote shares of a row's neighbours into its support.

Each takes `shares`, results × rows × clusters, and returns rows × clusters. Only the clusters
near the rows have columns; the rest of the k have no votes and share one extra column.
"""

from collections.abc import Callable

import numpy as np

from ensemble_lib.core.arrays import Floats
from ensemble_lib.core.numerics.dempster import combine_masses

FusionRule = Callable[[Floats, Floats, int, Floats], Floats]
"""Maps shares, each row's voter count, k and each result's weight to the support."""

RELIABILITY = 0.99
"""α: the discount factor that keeps every result's mass below 1."""


def fuse_discounted(shares: Floats, voter_counts: Floats, k: int, weights: Floats) -> Floats:
    """Combine by Dempster's rule, discounting each result by its indecision at the row."""
    shares, multiplicities = _append_rest_column(shares, k)
    masses = (voter_counts[:, None] * shares + 1 / k) / (voter_counts[:, None] + 1)
    decisiveness = (
        _compute_decisiveness(masses, multiplicities, k) / np.sqrt(1 - 1 / k) if k > 1 else 1
    )
    return combine_masses(
        RELIABILITY * weights[:, None, None] * decisiveness * masses, multiplicities
    )[:, :-1]


def fuse_bcesf(shares: Floats, voter_counts: Floats, k: int, weights: Floats) -> Floats:
    """Combine by the BCESF paper's rule; an undecided result gets a tiny weight in place of 0/0."""
    shares, multiplicities = _append_rest_column(shares, k)
    masses = (voter_counts[:, None] * shares + 1) / (voter_counts[:, None] + k)
    decisiveness = np.maximum(_compute_decisiveness(masses, multiplicities, k), 1e-12)
    relative_decisiveness = decisiveness / decisiveness.sum(axis=0)
    weighted_masses = relative_decisiveness * masses
    log_products = np.log(weighted_masses).sum(axis=0)
    products = np.minimum(np.exp(log_products), 1 - 1e-12)
    log_odds = log_products - np.log1p(-products)
    odds = np.exp(log_odds - log_odds.max(axis=-1, keepdims=True))
    return (odds / (odds * multiplicities).sum(axis=-1, keepdims=True))[:, :-1]


def average_votes(shares: Floats, voter_counts: Floats, k: int, weights: Floats) -> Floats:
    """Return the weighted mean of the results' shares."""
    return (shares * (weights / weights.sum())[:, None, None]).sum(axis=0)


FUSION_RULES: dict[str, FusionRule] = {
    "discounted": fuse_discounted,
    "paper": fuse_bcesf,
    "votes": average_votes,
}


def _append_rest_column(shares: Floats, k: int) -> tuple[Floats, Floats]:
    """Return `shares` with a zero column for all other clusters, and each column's multiplicity."""
    n_columns = shares.shape[-1]
    padded = np.concatenate([shares, np.zeros((*shares.shape[:-1], 1))], axis=-1)
    return padded, np.append(np.ones(n_columns), k - n_columns)


def _compute_decisiveness(masses: Floats, multiplicities: Floats, k: int) -> Floats:
    """Return U, the Euclidean distance of the masses from the uniform distribution."""
    return np.sqrt(((masses - 1 / k) ** 2 * multiplicities).sum(axis=-1, keepdims=True))
