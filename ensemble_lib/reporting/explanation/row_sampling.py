"""Subsets of the fit's sample: training and held-out rows for rules, and rows for plots."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints, sum_by_group
from ensemble_lib.fitting.fit_result import Fit
from ensemble_lib.model.assignment.assigner import apply_metric
from ensemble_lib.reporting.explanation.records import MIN_DESCRIBED_ROWS

HELD_OUT_SHARE = 0.25


class RowSubset(NamedTuple):
    """Rows of `Fit.labelled_sample`, reweighted to represent all of it."""

    indices: Ints
    clusters: Ints
    """Cluster indices; k for a row without a cluster."""
    weights: Floats


def get_cluster_indices(fit: Fit) -> Ints:
    """Return the cluster index of each row of the labelled sample; k for a row without one."""
    clusters = fit.labelled_sample.assignments.cluster
    return np.where(clusters < 0, fit.model.k, clusters)


def compute_metric_points(fit: Fit, indices: Ints) -> Floats:
    """Return these rows of the labelled sample, mapped by the fit's metric if it has one."""
    return apply_metric(fit.labelled_sample.points[indices], fit.result.metric)


def to_row_counts(fit: Fit, weights: Floats) -> Floats:
    """Return a lower bound of the table rows behind each of `weights`; exact for duplicates."""
    if not fit.sample.complete:
        return np.ones(len(weights))
    return np.maximum(weights / fit.sample.max_row_weight, 1)


def find_describable_clusters(fit: Fit) -> Bools:
    """Return a mask of the clusters with at least `MIN_DESCRIBED_ROWS` rows in the sample."""
    k = fit.model.k
    row_counts = to_row_counts(fit, fit.labelled_sample.weights)
    return sum_by_group(get_cluster_indices(fit), row_counts, k)[:k] >= MIN_DESCRIBED_ROWS


def draw_stratified_subset(
    clusters: Ints, weights: Floats, max_rows: int | Ints, rng: np.random.Generator
) -> RowSubset:
    """Draw up to `max_rows` rows of each cluster by weight, keeping each cluster's total weight."""
    eligible = np.flatnonzero(weights > 0)
    keys = rng.exponential(size=len(eligible)) / weights[eligible]
    order = eligible[np.lexsort((keys, clusters[eligible]))]
    sorted_clusters, n_groups = clusters[order], clusters.max() + 1
    limits = np.broadcast_to(max_rows, n_groups)
    ranks = np.arange(len(order)) - np.searchsorted(sorted_clusters, sorted_clusters)
    indices = order[ranks < limits[sorted_clusters]]
    drawn_clusters, drawn_weights = clusters[indices], weights[indices]

    # Rows heavy enough to be drawn with certainty keep their weight; the others share the rest.
    totals = sum_by_group(clusters, weights)
    is_complete = np.bincount(sorted_clusters, minlength=n_groups) <= limits
    mean_weights = totals[drawn_clusters] / limits[drawn_clusters]
    is_certain = is_complete[drawn_clusters] | (drawn_weights >= mean_weights)
    remainders = totals - sum_by_group(drawn_clusters, drawn_weights * is_certain, n_groups)
    n_uncertain = sum_by_group(drawn_clusters, 1.0 * ~is_certain, n_groups)
    remainders /= np.maximum(n_uncertain, 1)
    subset_weights = np.where(is_certain, drawn_weights, remainders[drawn_clusters])
    return RowSubset(indices, drawn_clusters, subset_weights)


def split_weights(fit: Fit, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return each row's training weight and held-out weight, stratified by cluster.

    Duplicates count as separate rows, so they may fall on both sides.
    """
    weights = fit.labelled_sample.weights
    drawn_weights = weights[: len(weights) - fit.sample.added_count]
    single_row_weight = 1.0 if fit.sample.complete else float(drawn_weights.min())
    copies = np.rint(weights / single_row_weight).clip(1)
    order = np.lexsort((rng.random(len(weights)), get_cluster_indices(fit)))
    cumulative_copies = np.cumsum(copies[order])
    cumulative_held_out = np.floor(HELD_OUT_SHARE * cumulative_copies)
    held_out = np.empty(len(weights))
    held_out[order] = np.diff(cumulative_held_out, prepend=0)
    training_shares = 1 - held_out / copies
    return weights * training_shares, weights * held_out / copies


def draw_weighted_order(weights: Floats) -> Ints:
    """Return a permutation whose every prefix is a weighted sample. The seed is fixed."""
    keys = np.random.default_rng(0).exponential(size=len(weights)) / weights
    return np.argsort(keys)


def select_first_per_cluster(
    order: Ints, clusters: Ints, k: int, max_rows: int | Ints
) -> list[Ints]:
    """Return, for each cluster index below `k`, its first `max_rows` rows in `order`."""
    grouped = order[np.argsort(clusters[order], kind="stable")]
    bounds = np.searchsorted(clusters[grouped], np.arange(k + 1))
    limits = np.broadcast_to(max_rows, k)
    return [
        grouped[start:stop][:limit]
        for (start, stop), limit in zip(pairwise(bounds), limits, strict=True)
    ]
