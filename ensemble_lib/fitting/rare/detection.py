"""Finding compact, distant groups among sampled outliers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints
from ensemble_lib.core.numerics.distances import (
    compute_squared_distances,
    compute_squared_norms,
    split_row_blocks,
)
from ensemble_lib.core.numerics.groups import compute_cluster_means
from ensemble_lib.core.numerics.neighbours import CACHE_CELLS, find_nearest
from ensemble_lib.core.numerics.quantization import GRID_LIMIT
from ensemble_lib.model.assignment.outlier_distance import compute_tukey_fence
from ensemble_lib.model.feature_model import Model
from ensemble_lib.preprocessing.features.scaling import MAX_CLUSTER_SPREAD, Scaling
from ensemble_lib.preprocessing.features.transformer import FeatureTransformer

MIN_SAMPLED_ROWS, MIN_TABLE_ROWS = 10, 20
"""A group needs so many rows among the sampled outliers, and in the table."""
MIN_GAP = 2
"""From a group's centre to the nearest inlier, in radii of the group and of a typical cluster."""
MAX_SHELL_SHARE = 0.25
"""The outliers within twice a group's extent but outside it, as a share of its rows."""
MAX_PROBES, MAX_ATTEMPTS, MAX_GROWTH_STEPS = 3_000, 100, 20
SCREENING_ROWS = 1_000
MAX_CODE_VALUES, MAX_CODE_SHARE = 3, 0.01
"""A group with so few values in a feature, which so few inliers have, may be a code's rows."""
MIN_NON_CODE_COLUMNS = 3
"""Different constants in all of so many columns are a repeated record, and no sentinel."""
MAX_THRESHOLD = GRID_LIMIT / 8
"""Scaled values beyond this stay compressed, which leaves a learnt metric room to stretch them."""


@dataclass(frozen=True)
class ClusterDetector:
    """Compares outliers with the inliers of the fit's sample.

    Extreme values are compressed only beyond `MAX_THRESHOLD`, as in a model with rare clusters.
    """

    model: Model
    transformer: FeatureTransformer
    inlier_values: Floats
    inlier_points: Floats
    typical_radius: float

    @classmethod
    def from_inliers(cls, model: Model, values: Floats, clusters: Ints) -> Self:
        """Create a detector from the encoded `values` of inliers, and their cluster indices."""
        original = model.transformer
        transformer = replace(
            original, scaling=raise_threshold(original.scaling, MAX_THRESHOLD), rescaling=None
        )
        points = transformer.transform(values).points
        centres = compute_cluster_means(points, np.ones(len(points)), clusters, model.k)
        radius = float(np.sqrt(np.median(compute_squared_norms(points - centres[clusters]))))
        return cls(model, transformer, values, points, radius)

    def iter_groups(
        self, values: Floats, copies: Floats, sampling_weights: Floats
    ) -> Iterator[Bools]:
        """Yield disjoint masks of the groups among the encoded outliers, which are in random order.

        Each outlier has so many `copies`, and represents `sampling_weights` distinct rows.
        """
        rows = np.arange(len(values)).repeat(np.rint(copies).clip(1, MIN_SAMPLED_ROWS).astype(int))
        if len(rows) < MIN_SAMPLED_ROWS:
            return
        # The imputer would send a group's missing values to several clusters, which splits it.
        means = np.ma.masked_invalid(self.inlier_values[:SCREENING_ROWS]).mean(axis=0).filled(0)
        points = self.transformer.transform(np.where(np.isnan(values), means, values)).points[rows]
        is_visited, is_taken = np.zeros(len(points), bool), np.zeros(len(values), bool)
        seeds = (seed for seed in self._rank_seeds(points) if not is_visited[seed[0]])
        for seed, gap in islice(seeds, MAX_ATTEMPTS):
            ball, is_isolated = _grow_ball(points, seed, gap / MIN_GAP)
            is_visited |= ball
            group = np.bincount(rows[ball], minlength=len(values)) > 0
            if (
                is_isolated
                and not (group & is_taken).any()
                and ball.sum() >= MIN_SAMPLED_ROWS
                and (copies.clip(1) * sampling_weights) @ group >= MIN_TABLE_ROWS
                and self._is_distant(values[group])
                and self._is_distant(self._mask_errors(values[group]))
            ):
                is_taken |= group
                yield group

    def _rank_seeds(self, points: Floats) -> list[tuple[int, float]]:
        """Return the outliers that are nearer to many others than to an inlier, with that gap.

        The best come first.
        """
        probes = points[:MAX_PROBES]
        step = max(len(self.inlier_points) // SCREENING_ROWS, 1)
        gaps = np.sqrt(find_nearest(probes, self.inlier_points[::step]).squared[:, 0])
        radii, rank = np.empty(len(probes)), MIN_SAMPLED_ROWS - 1
        centred = (points - np.median(probes, axis=0)).astype(np.float32)
        for rows in split_row_blocks(len(probes), len(points), 8 * CACHE_CELLS):
            squared = compute_squared_distances(centred[rows], centred)
            squared.partition(rank, axis=1)
            radii[rows] = np.sqrt(squared[:, rank])
        is_candidate = (radii < gaps) & (gaps >= MIN_GAP * self.typical_radius / 2)
        seeds = np.flatnonzero(is_candidate)
        seeds = seeds[np.argsort(radii[seeds] / gaps[seeds], kind="stable")]
        return list(zip(seeds.tolist(), gaps[seeds].tolist(), strict=True))

    def _is_distant(self, values: Floats) -> bool:
        """Return whether the group of `values` keeps `MIN_GAP` from every inlier."""
        rows = self.transformer.transform(values)
        if np.median(rows.present_share) <= 0:
            return False
        centre = np.median(rows.points, axis=0)
        radius = float(np.sqrt(np.median(compute_squared_norms(rows.points - centre))))
        gap = np.sqrt(compute_squared_norms(self.inlier_points - centre).min())
        return bool(gap > MIN_GAP * max(radius, self.typical_radius))

    def _mask_errors(self, values: Floats) -> Floats:
        """Return a group's `values` with NaN in the features that hold codes or entry errors."""
        masked, is_scattered = values.copy(), self._flag_scattered_columns(values)
        for block in self.model.encoder.blocks:
            width = 1 if block.kind == "vector" else block.stop - block.start
            for start in range(block.start, block.stop, width):
                columns = slice(start, start + width)
                if is_scattered[columns].any() or self._holds_codes(values[:, columns], columns):
                    masked[:, columns] = np.nan
        is_record = np.isnan(masked).all() and not is_scattered.any()
        if is_record and len(np.unique(np.nan_to_num(values[0]))) >= MIN_NON_CODE_COLUMNS:
            return values
        return masked

    def _holds_codes(self, values: Floats, columns: slice) -> bool:
        """Return whether a group's `values` in `columns` are a sentinel or a rare category."""
        codes = np.unique(values[~np.isnan(values).any(axis=1)], axis=0)
        if len(codes) > MAX_CODE_VALUES:
            return False
        matches = sum((self.inlier_values[:, columns] == code).all(axis=1).sum() for code in codes)
        return bool(matches < MAX_CODE_SHARE * len(self.inlier_values))

    def _flag_scattered_columns(self, values: Floats) -> Bools:
        """Flag the columns in which a group's `values` are out of range, and too spread out."""
        original, scaling = self.model.transformer, raise_threshold(self.transformer.scaling)
        if original.cosine or original.geography is not None:
            return np.zeros(values.shape[1], bool)
        ordered, third = np.sort(np.nan_to_num(scaling.apply(values)), axis=0), -(-len(values) // 3)
        is_outside = np.median(np.abs(ordered), axis=0) > original.scaling.threshold
        # The shortest third is 0.86 standard deviations long, and ignores a second group.
        lengths = ordered[third - 1 :] / 2 - ordered[: len(ordered) - third + 1] / 2
        spreads = lengths.min(axis=0) / 0.43
        inliers = np.nan_to_num(scaling.apply(self.inlier_values[:SCREENING_ROWS]))
        limits = MAX_CLUSTER_SPREAD * np.abs(inliers - np.median(inliers, axis=0)).mean(axis=0)
        return is_outside & (spreads > limits)


def raise_threshold(scaling: Scaling, threshold: float = np.finfo(float).max) -> Scaling:
    """Return `scaling` without compression up to `threshold`."""
    return replace(scaling, threshold=np.maximum(scaling.threshold, threshold))


def _grow_ball(points: Floats, seed: int, max_radius: float) -> tuple[Bools, bool]:
    """Grow a ball around `seed` until its points thin out; also return whether they did."""
    distances = np.sqrt(compute_squared_norms(points - points[seed]))
    ball = distances <= np.partition(distances, MIN_SAMPLED_ROWS - 1)[MIN_SAMPLED_ROWS - 1]
    for _ in range(MAX_GROWTH_STEPS):
        distances = np.sqrt(compute_squared_norms(points - np.median(points[ball], axis=0)))
        extent = compute_tukey_fence(distances[ball])
        if np.median(distances[ball]) > max_radius:
            break
        previous, ball = ball, ball | (distances <= extent)
        if np.array_equal(previous, ball):
            shell = ~ball & (distances <= 2 * extent)
            if shell.sum() <= MAX_SHELL_SHARE * ball.sum():
                return distances <= extent, True
            ball = ball | shell
    return ball, False
