"""Gaussian mixtures with shrunk covariances, stable on few rows and on discrete columns."""

from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.numerics.kmeans import run_kmeans
from ensemble_lib.core.numerics.posteriors import compute_posteriors
from ensemble_lib.preprocessing.sampling.weighted_points import (
    WeightedPoints,
    build_weighted_points,
)

CovarianceType = Literal["tied", "full"]

SHRINKAGE = 0.1
"""The share of a covariance that is replaced by a spherical one of the same trace."""
LIGHT_SHRINKAGE = 0.01
"""The shrinkage of a mixture that is a candidate or scores one, and is not one member of many."""
MAX_FULL_DIMENSIONS = 20
"""Full covariances are fitted on this many principal components."""
TOLERANCE = 1e-3
MIN_VARIANCE = 1e-8


class Mixture(NamedTuple):
    sizes: Floats
    means: Floats
    covariances: Floats
    """clusters × dimensions × dimensions, or a single one that all share."""

    def predict_labels(self, view: WeightedPoints) -> Ints:
        """Return the index of each point's most probable component."""
        return self.compute_log_densities(view).argmax(axis=0)

    def compute_log_densities(self, view: WeightedPoints) -> Floats:
        """Return clusters × points joint log-densities (with mixing weights), up to a constant."""
        points, precisions = view.points, np.linalg.inv(self.covariances)
        linear_terms = (precisions @ self.means[:, :, None])[:, :, 0]
        if len(precisions) == 1:
            quadratic_terms = np.einsum("ij,ij->i", points @ precisions[0], points)
        else:
            first, second = _get_pair_indices(points.shape[1])
            is_diagonal = first == second
            multiplicity = np.where(is_diagonal, 1, 2)
            terms = precisions[:, first, second] * multiplicity
            quadratic_terms = terms @ view.products
        constant_terms = np.linalg.slogdet(self.covariances)[1] + (linear_terms * self.means).sum(
            axis=1
        )
        densities = linear_terms @ points.T
        densities -= quadratic_terms / 2
        densities += (np.log(self.sizes / self.sizes.sum()) - constant_terms / 2)[:, None]
        return densities


def cluster_by_mixture(points: Floats, weights: Floats, k: int, rng: np.random.Generator) -> Ints:
    """Return the labels of a full-covariance mixture started by k-means. Linear in the points."""
    view = reduce_dimensions(build_weighted_points(points, weights, rng))
    return fit_mixture(view, run_kmeans(points, weights, k, rng), "full").predict_labels(view)


def fit_mixture(
    view: WeightedPoints,
    labels: Ints,
    covariance_type: CovarianceType,
    steps: int = 10,
    shrinkage: float = SHRINKAGE,
) -> Mixture:
    """Run expectation-maximisation from `labels`; `steps=0` gives those clusters' own Gaussians."""
    responsibilities = (np.unique(labels)[:, None] == labels) * view.weights
    model = estimate_parameters(view, responsibilities, covariance_type, shrinkage)
    mean_likelihood = -np.inf
    for _ in range(steps):
        posteriors, likelihoods = compute_posteriors(model.compute_log_densities(view))
        model = estimate_parameters(view, posteriors * view.weights, covariance_type, shrinkage)
        previous = mean_likelihood
        mean_likelihood = float(likelihoods @ view.weights / view.weights.sum())
        if abs(mean_likelihood - previous) < TOLERANCE:
            break
    return model


def reduce_dimensions(view: WeightedPoints) -> WeightedPoints:
    """Project `view` onto its first `MAX_FULL_DIMENSIONS` principal components, if it has more."""
    if view.points.shape[1] <= MAX_FULL_DIMENSIONS:
        return view
    axes = np.linalg.eigh(view.scatter)[1]
    return view.apply_linear_map(axes[:, -MAX_FULL_DIMENSIONS:])


def compute_whitening(
    view: WeightedPoints, labels: Ints, shrinkage: float = SHRINKAGE, shares: Floats | None = None
) -> Floats:
    """Return the linear map under which the pooled within-cluster covariance is the identity.

    For points × clusterings `labels`, the covariance is averaged over them, by `shares`.
    """
    covariances = [
        fit_mixture(view, clustering, "tied", 0, shrinkage).covariances
        for clustering in np.atleast_2d(labels.T)
    ]
    mean_covariance = np.average(covariances, axis=0, weights=shares)[0]
    variances, axes = np.linalg.eigh(mean_covariance)
    return axes / np.sqrt(variances)


def estimate_parameters(
    view: WeightedPoints,
    responsibilities: Floats,
    covariance_type: CovarianceType,
    shrinkage: float,
) -> Mixture:
    """Run the M-step on clusters × points `responsibilities`, which include the points' weights."""
    width = view.points.shape[1]
    sizes = responsibilities.sum(axis=1) + 1e-12
    means = responsibilities @ view.points / sizes[:, None]
    covariances = ((view.scatter - (means.T * sizes) @ means) / sizes.sum())[None]
    if covariance_type == "full":
        first, second = _get_pair_indices(width)
        scatters = np.empty((len(sizes), width, width))
        scatters[:, first, second] = scatters[:, second, first] = responsibilities @ view.products.T
        scatters -= sizes[:, None, None] * means[:, :, None] * means[:, None]
        # The pooled covariance counts for one row per dimension.
        covariances = (scatters + width * covariances) / (sizes + width)[:, None, None]
    spherical_variances = shrinkage * np.trace(covariances, axis1=1, axis2=2) / width + MIN_VARIANCE
    covariances = (
        (1 - shrinkage) * covariances
        + spherical_variances[:, None, None] * np.eye(width)
        + view.jitter_covariance
    )
    return Mixture(sizes, means, covariances)


@cache
def _get_pair_indices(width: int) -> tuple[Ints, Ints]:
    """Return the two dimensions of each row of `compute_pair_products`."""
    return np.tril_indices(width)


def merge_gaussians(components: Mixture, k: int) -> Ints:
    """Merge full-covariance `components` into k groups; return each component's group.

    Each step merges the pair that loses the least likelihood. Time: components² × dimensions³.
    """
    sizes, means, covariances = (part.copy() for part in components)
    groups = np.arange(len(sizes))
    costs = _compute_negative_log_likelihood(sizes, covariances)

    def compute_merge_losses(index: int) -> tuple[Floats, Mixture]:
        """Return the loss of merging `index` with each component (or inf), and the merges."""
        merged = _merge_with_each(Mixture(sizes, means, covariances), index)
        losses = (
            _compute_negative_log_likelihood(merged.sizes, merged.covariances)
            - costs
            - costs[index]
        )
        eligible = (groups == np.arange(len(groups))) & (groups != index)
        return np.where(eligible, losses, np.inf), merged

    loss_table = np.array([compute_merge_losses(index)[0] for index in range(len(sizes))])
    for _ in range(len(sizes) - k):
        kept, removed = divmod(int(loss_table.argmin()), len(loss_table))
        sizes[kept], means[kept], covariances[kept] = (
            part[removed] for part in compute_merge_losses(kept)[1]
        )
        costs[kept] = _compute_negative_log_likelihood(sizes[kept], covariances[kept])
        groups[groups == removed] = kept
        loss_table[kept] = loss_table[:, kept] = compute_merge_losses(kept)[0]
        loss_table[removed] = loss_table[:, removed] = np.inf
    return groups


def _merge_with_each(components: Mixture, index: int) -> Mixture:
    """Return, for each component, the Gaussian of its rows and those of component `index`."""
    sizes = components.sizes + components.sizes[index]
    share, offsets = (components.sizes / sizes)[:, None], components.means - components.means[index]
    between = (share * offsets)[:, :, None] * ((1 - share) * offsets)[:, None]
    within = components.covariances[index] + share[:, None] * (
        components.covariances - components.covariances[index]
    )
    return Mixture(sizes, components.means[index] + share * offsets, within + between)


def _compute_negative_log_likelihood(sizes: Floats, covariances: Floats) -> Floats:
    """Return the negative log-likelihood of each Gaussian's own rows, up to a constant."""
    return sizes * (np.linalg.slogdet(covariances)[1] / 2 - np.log(sizes))
