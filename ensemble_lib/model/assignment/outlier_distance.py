"""The distances from the units beyond which a row is an outlier or background noise."""

from typing import NamedTuple

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints
from ensemble_lib.core.numerics.distances import compute_squared_norms
from ensemble_lib.core.numerics.neighbours import Neighbours, find_nearest
from ensemble_lib.core.numerics.quantization import GRID_STEP
from ensemble_lib.preprocessing.sampling.coreset import Coreset
from ensemble_lib.preprocessing.sampling.subsample import draw_priority_sample

MIN_NEIGHBOURS = 3
"""The sampled rows that a neighbourhood must hold, so that an outlier unit counts as isolated."""
MIN_THRESHOLD_ROWS = 10
"""A cluster with fewer sampled rows uses the outlier threshold of all rows."""
MAX_NOISE_SAMPLE_ROWS = 4_000
"""Rows drawn from the noise, and from the rest, to fit the noise radii."""
POOLED_ERROR_WEIGHT = 0.02
"""Weight of the mean error over all clusters in choosing one cluster's noise radius."""


class OutlierDistances(NamedTuple):
    isolation: Floats
    outlier_threshold: Floats


def compute_outlier_distances(
    units: Coreset, neighbours: Neighbours, labels: Ints
) -> OutlierDistances:
    """Return each unit's isolation distance and its cluster's outlier threshold."""
    base_weight = float(np.quantile(units.row_weights, 0.1, method="lower"))
    # If every row has many duplicates, one distinct row fills a neighbourhood.
    sampled_rows = units.weights / (min(base_weight, 1) if units.is_exact else base_weight)
    has_enough_rows = np.cumsum(sampled_rows[neighbours.index], axis=1) >= MIN_NEIGHBOURS - 1e-6
    has_enough_rows[:, -1] = True
    isolation = np.sqrt(neighbours.squared[np.arange(len(units)), has_enough_rows.argmax(axis=1)])

    to_next = np.sqrt(neighbours.squared[:, min(1, neighbours.squared.shape[1] - 1)])
    offsets = np.sqrt(compute_squared_norms(units.rows - units.points[units.unit_index]))
    if units.has_landmarks:  # a mean's own rows are nearer to it than new rows will be
        unit_sizes = np.bincount(units.unit_index)[units.unit_index]
        degrees_of_freedom = np.maximum(unit_sizes - 1, 1)
        offsets *= unit_sizes / degrees_of_freedom
    elif not units.is_exact:  # a row that is a unit is as far from the others as a new row would be
        offsets = np.where(offsets > 0, offsets, to_next[units.unit_index])
    row_isolation = isolation[units.unit_index]
    distances = np.maximum(offsets, row_isolation)
    if units.is_exact:
        # A unit's copies fill its neighbourhood at distance 0, but new rows fall between units.
        nearest = slice(MIN_NEIGHBOURS)
        is_same_cluster = labels[neighbours.index[:, nearest]] == labels[:, None]
        spans = np.sqrt((neighbours.squared[:, nearest] * is_same_cluster).max(axis=1))
        distances = np.maximum(distances, spans[units.unit_index])

    spacing = float(np.median(to_next))
    thresholds = np.full(labels.max() + 1, compute_tukey_fence(distances))
    row_labels = labels[units.unit_index]
    for cluster in np.flatnonzero(np.bincount(row_labels) >= MIN_THRESHOLD_ROWS):
        thresholds[cluster] = compute_tukey_fence(distances[row_labels == cluster])
    min_threshold = max(spacing / 2, GRID_STEP)
    unit_thresholds = thresholds[labels]
    return OutlierDistances(isolation, np.maximum(unit_thresholds, min_threshold))


def compute_tukey_fence(distances: Floats) -> float:
    """Return Tukey's outer fence, but at least 1.5 times the upper quartile."""
    lower, upper = np.quantile(distances, [0.25, 0.75])
    return float(max(upper + 3 * (upper - lower), 1.5 * upper))


def compute_noise_radii(
    units: Coreset, labels: Ints, points: Floats, weights: Floats, noise: Bools
) -> Floats:
    """Return each unit's noise radius: the distance that best separates its cluster from noise."""
    rng = np.random.default_rng(0)
    samples = [
        (np.flatnonzero(group), *draw_priority_sample(weights[group], MAX_NOISE_SAMPLE_ROWS, rng))
        for group in (noise, ~noise)
    ]
    rows = np.concatenate([group[drawn] for group, drawn, _ in samples])
    weights = np.concatenate([drawn_weights for *_, drawn_weights in samples])
    index, squared = find_nearest(points[rows], units.points, 2)
    # A row that is a unit has distance 0: use its next unit, at half weight, as for a new row.
    is_new_point = squared[:, 0] > 0
    weights = np.where(is_new_point, weights, weights / 2)
    to_first = squared[:, 0]
    to_last = squared[:, -1]
    to_others = np.where(is_new_point, to_first, to_last)
    log_distances: Floats = np.log(to_others.clip(GRID_STEP**2)) / 2
    log_radii = np.linspace(np.quantile(log_distances, 0.25), log_distances.max(), 96)
    # A soft error count finds the middle of a density valley, and is more stable without one.
    signs: Floats = np.where(noise[rows], -4.0, 4.0)
    excess: Floats = log_distances[:, None] - log_radii
    soft_errors = 1 + np.tanh(signs[:, None] * excess)
    errors = np.zeros((labels.max() + 1, len(log_radii)))
    nearest_labels = labels[index[:, 0]]
    weighted_errors = soft_errors * weights[:, None]
    np.add.at(errors, nearest_labels, weighted_errors)
    best: Ints = (errors + POOLED_ERROR_WEIGHT * errors.mean(axis=0)).argmin(axis=1)
    best_log_radii = log_radii[best]
    return np.exp(best_log_radii)[labels]
