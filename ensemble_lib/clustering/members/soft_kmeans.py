"""Soft k-means, grown from one centre by deterministic splitting.

Hard k-means has many local optima a few rows apart, and the seed selects among them. Soft borders
merge these optima, and a path without random starts moves little when the rows change a little.
"""

import numpy as np
from scipy.spatial.distance import pdist

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.numerics.neighbours import append_ones
from ensemble_lib.core.numerics.posteriors import compute_posteriors

TEMPERATURE = 0.6
"""The Gaussians' variance is this share of the largest principal variance divided by k, and at most
half this share of the variance along the best split, as centres would otherwise coincide."""
TRIED_SPLITS = 4
"""Each step tries this many clusters, those with the largest sum of squares along one axis."""
MAX_SEARCHED_K = 12
"""Beyond this count a step splits all of those clusters at once, which bounds the time."""
ITERATIONS = 25
OVER_RELAXATION = 1.6
"""EM steps are lengthened by this factor, which nearly halves their number."""
MAX_COOLING_STEPS = 4
"""The variance is halved while centres coincide, as they do on a value that many rows share."""


def fit_soft_kmeans(points: Floats, weights: Floats, k: int) -> Floats:
    """Return k × dimensions centres, grown from the mean.

    Each step splits clusters along their principal axes, relaxes each alternative, and keeps the
    likeliest.
    """
    shares = weights / weights.sum()
    augmented = append_ones(points).astype(np.float32)
    transposed = np.ascontiguousarray(augmented.T)
    weighted = augmented * shares[:, None].astype(np.float32)
    centres = (shares @ points)[None]
    posteriors: Floats = np.ones((1, len(points)), np.float32)
    top_variance = 0.0
    while len(centres) < k:
        moments = np.array([(transposed * row) @ weighted for row in posteriors], np.float64)
        sizes = moments[:, -1, -1]
        covariances = moments[:, :-1, :-1] / sizes[:, None, None]
        covariances -= centres[:, :, None] * centres[:, None]
        variances, axes = np.linalg.eigh(covariances)
        variances = variances[:, -1].clip(1e-7)
        steps = axes[:, :, -1] * np.sqrt(variances / 2)[:, None]
        tried = np.argsort(-sizes * variances, kind="stable")[:TRIED_SPLITS]
        top_variance = top_variance or variances[0]
        variance = TEMPERATURE * min(top_variance / (len(centres) + 1), variances[tried[0]] / 2)
        splits = tried[:, None] if len(centres) < MAX_SEARCHED_K else [tried[: k - len(centres)]]
        starts = np.array([_split_centres(centres, split, steps[split]) for split in splits])
        for _ in range(MAX_COOLING_STEPS):
            centres, posteriors, is_distinct = _relax_best_start(
                transposed, weighted, starts, variance
            )
            if is_distinct:
                break
            variance /= 2
    return centres


def _split_centres(centres: Floats, indices: Ints, steps: Floats) -> Floats:
    """Return `centres` with each of `indices` replaced by two, its step away on either side."""
    split = centres[indices]
    return np.vstack([np.delete(centres, indices, 0), split + steps, split - steps])


def _relax_best_start(
    transposed: Floats, weighted: Floats, centres: Floats, variance: float
) -> tuple[Floats, Floats, bool]:
    """Run EM for equal spherical Gaussians from starts × k × dimensions `centres`.

    Returns the centres and the k × points posteriors of the likeliest start, and whether all its
    centres are a standard deviation apart. Starts for which they are take precedence.
    """
    start_count, k, _ = centres.shape
    for iteration in range(ITERATIONS):
        offsets = -np.square(centres).sum(axis=2, keepdims=True) / 2
        coefficients = np.concatenate([centres, offsets], axis=2) / variance
        log_densities = coefficients.reshape(start_count * k, -1).astype(np.float32) @ transposed
        posteriors, likelihoods = compute_posteriors(
            log_densities.reshape(start_count, k, -1), floor=-30
        )
        sums = (posteriors.reshape(start_count * k, -1) @ weighted).reshape(start_count, k, -1)
        steps = sums[:, :, :-1] / sums[:, :, -1:] - centres
        # The last step is exact, as the next split takes the centres for the posteriors' means.
        is_last = iteration == ITERATIONS - 1 or np.square(steps).max() < 1e-5 * variance
        centres = centres + steps * (1 if is_last or iteration < 2 else OVER_RELAXATION)
        if is_last:
            break
    is_distinct = np.array([pdist(start, "sqeuclidean").min() > variance for start in centres])
    best = np.lexsort((likelihoods.astype(np.float64) @ weighted[:, -1], is_distinct))[-1]
    return centres[best], posteriors[best], is_distinct[best]
