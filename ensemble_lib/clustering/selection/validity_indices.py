"""Validity indices: measures of a clustering that need no true labels."""

import numpy as np

from ensemble_lib.clustering.consensus_functions.ensemble import Ensemble
from ensemble_lib.clustering.consensus_functions.overlaps import sum_by_member
from ensemble_lib.clustering.consensus_functions.support import compute_contingency
from ensemble_lib.clustering.members.mixture import (
    LIGHT_SHRINKAGE,
    CovarianceType,
    fit_mixture,
)
from ensemble_lib.core.arrays import Amounts, Floats, Ints, divide_or_default
from ensemble_lib.core.numerics.contingency import count_cluster_links
from ensemble_lib.core.numerics.distances import compute_squared_norms
from ensemble_lib.core.numerics.groups import compute_group_means
from ensemble_lib.core.numerics.links import Links
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.numerics.posteriors import compute_posteriors
from ensemble_lib.preprocessing.sampling.weighted_points import WeightedPoints

MIN_CUT_RATIO = 0.002
"""A ratio of cut links to those expected by chance below this counts as no cut at all."""


def compute_separation(labels: Ints, links: Links) -> float:
    """Return -log of the ratio of cut mutual links to those that random labels would cut."""
    cut, expected = _count_cut_links(labels, links)
    return float(_compute_negative_log_ratio(cut.sum(), expected.sum()))


def compute_min_separation(labels: Ints, links: Links) -> float:
    """Return `compute_separation` of the least separated single cluster."""
    return float(_compute_negative_log_ratio(*_count_cut_links(labels, links)).min())


def compute_log_likelihood(
    labels: Ints, view: WeightedPoints, covariance_type: CovarianceType = "full"
) -> float:
    """Return the mean log-likelihood per row under a mixture of one Gaussian per cluster."""
    densities = fit_mixture(
        view, labels, covariance_type, 0, LIGHT_SHRINKAGE
    ).compute_log_densities(view)
    return float(np.average(compute_posteriors(densities)[1], weights=view.weights))


def compute_centroid_mismatch_rate(labels: Ints, view: WeightedPoints) -> float:
    """Return the share of rows nearest to another cluster's centroid, times the dimension discount.

    As a bonus, it offsets the members' bias towards convex clusters.
    """
    closest = find_nearest(
        view.points, compute_group_means(view.points, view.weights, labels)
    ).index[:, 0]
    return float(np.average(closest != labels, weights=view.weights)) * compute_dimension_discount(
        view
    )


def compute_dimension_discount(view: WeightedPoints) -> float:
    """Return min(1, 2 / dimensions): in many dimensions, non-convex shapes are mostly noise."""
    return 2 / max(view.points.shape[1], 2)


def compute_explained_variance(labels: Ints, points: Floats, weights: Floats) -> float:
    """Return the variance between the clusters' centroids, summed over the dimensions."""
    shares = np.bincount(np.unique(labels, return_inverse=True)[1], weights) / weights.sum()
    centroids = compute_group_means(points, weights, labels)
    return float(shares @ compute_squared_norms(centroids - shares @ centroids))


def compute_discreteness(view: WeightedPoints) -> float:
    """Return the root of the share of variance due to the columns' discrete steps.

    The empty intervals between such steps are no evidence of clusters.
    """
    step_variance = view.jitter_covariance.trace() * view.weights.sum()
    return float(np.sqrt(divide_or_default(step_variance, view.scatter.trace())))


def estimate_intrinsic_dimension(links: Links) -> float:
    """Estimate the dimension of the surface that the points lie on, from neighbour distances."""
    count = links.lengths.shape[1]
    near_rank = max(count // 4, 1)
    lengths = links.lengths + 1e-9
    growth = np.log(lengths[:, -1] / lengths[:, near_rank - 1]).mean()
    return float(divide_or_default(np.log(count / near_rank), growth, default=1))


def compute_top_quartile_ari(labels: Ints, members: Ensemble) -> float:
    """Return the mean ARI of `labels` with the quarter of the `members` that are most similar."""
    shared = compute_contingency(members, labels, labels.max() + 1) / members.weights.sum()
    joint_pairs = sum_by_member(members, (shared**2).sum(axis=1))
    member_pairs = sum_by_member(members, shared.sum(axis=1) ** 2)
    own_pairs = ((shared.sum(axis=0) / members.n_members) ** 2).sum()
    expected = own_pairs * member_pairs
    aris = divide_or_default(joint_pairs - expected, (own_pairs + member_pairs) / 2 - expected)
    return float(np.sort(aris)[-max(len(aris) // 4, 1) :].mean())


def _count_cut_links(labels: Ints, links: Links) -> tuple[Floats, Floats]:
    """Return, for each cluster, the mutual links that leave it and those expected by chance."""
    table = count_cluster_links(labels, links.neighbours, links.mutual)
    link_counts = table.sum(axis=1)
    expected = link_counts * (1 - link_counts / max(float(link_counts.sum()), 1))
    return link_counts - table.diagonal(), expected


def _compute_negative_log_ratio(cut: Amounts, expected: Amounts) -> Floats:
    """Return -log(`cut` / `expected`), with 1 added to both so that a singleton scores low."""
    cut_ratio = (cut + 1) / (expected + 1)
    return -np.log(cut_ratio + MIN_CUT_RATIO)


def compute_silhouette(labels: Ints, points: Floats, weights: Floats) -> float:
    """Return the centroid-based silhouette, from -1 to 1.

    A point is left out of its own cluster's centroid, or tiny clusters would score too well.
    """
    _, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return 0.0
    centres, counts = compute_group_means(points, weights, labels), counts[labels]
    to_centre = np.sqrt(compute_squared_norms(points - centres[labels]))
    own = to_centre * counts / np.maximum(counts - 1, 1)
    index, squared = find_nearest(points, centres, 2)
    own_is_nearest = index[:, 0] == labels
    to_second = squared[:, 1]
    to_first = squared[:, 0]
    to_other = np.where(own_is_nearest, to_second, to_first)
    other = np.sqrt(to_other)
    widths = divide_or_default(other - own, np.maximum(own, other)) * (counts > 1)
    return float(np.average(widths, weights=weights))
