"""Dempster's rule for masses on single clusters and on ignorance (the set of all clusters)."""

import numpy as np

from ensemble_lib.core.arrays import Floats

MIN_IGNORANCE = 1e-12
"""Lower bound on a result's ignorance: two certain results that disagree would give 0/0."""


def combine_masses(masses: Floats, copies: Floats | None = None) -> Floats:
    """Return each cluster's belief by Dempster's rule, for results × rows × clusters `masses`.

    It is computed in closed form and log space. The mass that a result puts on no cluster is its
    ignorance. `copies` gives, for each column, the number of clusters with identical masses that it
    represents.
    """
    copies = np.ones(masses.shape[-1]) if copies is None else copies
    committed = (masses * copies).sum(axis=-1, keepdims=True)
    ignorance = np.maximum(1 - committed, MIN_IGNORANCE)
    # Up to a common factor, a cluster's fused mass is Π(1 + mass/ignorance) − 1, and the fused
    # ignorance is 1.
    log_odds = np.log1p(masses / ignorance).sum(axis=0)
    max_log_odds = log_odds.max(axis=-1, keepdims=True)
    fused_ignorance = np.exp(-max_log_odds)
    fused_masses = -np.exp(log_odds - max_log_odds) * np.expm1(-log_odds)
    total = (fused_masses * copies).sum(axis=-1, keepdims=True) + fused_ignorance
    return fused_masses / total
