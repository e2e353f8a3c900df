"""The last pass of a fit in parts, which refines the centres and measures every cluster."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ensemble_lib.clustering.methods.method_result import ResampledFits
from ensemble_lib.core.arrays import Bools, Floats, Ints, iter_group_indices, sum_by_group
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.centre_resizing import grow_clusters, merge_by_ward
from ensemble_lib.core.numerics.distances import compute_squared_norms
from ensemble_lib.core.numerics.groups import compute_cluster_means, compute_group_means
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.numerics.quantization import quantize_values
from ensemble_lib.core.settings.fit_settings import MAX_ENSEMBLE_K
from ensemble_lib.fitting.large_k.assigner_fitting import build_centroid_assigner
from ensemble_lib.fitting.large_k.centre_search import create_router
from ensemble_lib.fitting.large_k.parts import PartReader, PartRows, group_into_parts
from ensemble_lib.fitting.large_k.summaries import ClusterSummaries
from ensemble_lib.fitting.refit.change_tests import (
    WeightedRows,
    has_mean_shifted,
    has_spread_changed,
    is_significantly_larger,
)
from ensemble_lib.fitting.stability import compute_mean_jaccard
from ensemble_lib.model.assignment.assigner import OUTLIER_SCORE_THRESHOLD
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.monitoring.border_contrast import measure_contrast
from ensemble_lib.preprocessing.features.coders import Block
from ensemble_lib.preprocessing.features.transformer import FeatureTransformer
from ensemble_lib.preprocessing.sampling.subsample import RESAMPLE_SHARE

ROWS_PER_CLUSTER = 80
RESAMPLE_ROWS_PER_CLUSTER = 32
CONTRAST_PARTS = 3
"""The verdict rests on the border contrast within so many parts."""
EXAMPLE_ROWS, EXAMPLE_CLUSTERS = 40, 2 * MAX_ENSEMBLE_K
"""The rows that each of the largest clusters returns for its explanation. The count has a margin,
as the ranking changes in this pass."""


class ClusterStatistics(NamedTuple):
    """One entry for each cluster in each array; 0 or NaN for a cluster without rows."""

    centres: Floats
    weights: Floats
    errors: Floats
    point_counts: Floats
    spreads: Floats
    value_means: Floats
    """clusters × encoded features."""
    stability: Floats
    has_changed: Bools
    """Whether the rows differ significantly from the previous model's cluster."""
    outlier_counts: Floats
    """The effective count of the rows that are outliers to that cluster."""


class Measurement(NamedTuple):
    statistics: ClusterStatistics
    example_values: Floats
    example_clusters: Ints
    example_weights: Floats
    contrasts: list[float]
    row_count: float
    """The effective count of the measured rows."""


def measure_clusters(
    reader: PartReader,
    clusters: ClusterSummaries,
    context: FitContext,
    previous: Model | None = None,
) -> Measurement:
    """Move the movable `clusters` to the means of a larger sample, and measure all on it.

    If `clusters` are those of a `previous` model, each is also tested for a change.
    """
    rng, centres = context.create_rng("measurement"), quantize_values(clusters.centres)
    parts = group_into_parts(centres, rng)
    needs_examples = np.zeros(clusters.k, bool)
    if not reader.sample.complete:
        needs_examples[np.argsort(-clusters.weights, kind="stable")[:EXAMPLE_CLUSTERS]] = True
    task = _PartMeasurer(
        centres,
        parts,
        clusters.is_movable,
        needs_examples,
        _Reference.from_model(previous) if previous else None,
        reader.encoder.blocks,
        reader.transformer,
        context.create_seeds("measurement", 1)[0],
    )
    router = create_router(centres, parts, rng)
    measured = reader.map_parts(ROWS_PER_CLUSTER * clusters.k, router, task.measure_part)

    k, width = clusters.k, reader.encoder.blocks[-1].stop
    statistics = ClusterStatistics(
        centres.copy(),
        np.zeros(k),
        np.zeros(k),
        np.zeros(k),
        np.zeros(k),
        np.full((k, width), np.nan),
        np.full(k, np.nan),
        np.zeros(k, bool),
        np.zeros(k),
    )
    for part, result in measured.items():
        for values, part_values in zip(statistics, result.statistics, strict=True):
            values[parts == part] = part_values
    results = measured.values()
    return Measurement(
        statistics,
        np.concatenate([result.example_values for result in results]),
        np.concatenate([result.example_clusters for result in results]),
        np.concatenate([result.example_weights for result in results]),
        [contrast for result in results for contrast in result.contrasts],
        sum(result.row_count for result in results),
    )


class _Reference(NamedTuple):
    """What a refit tests the clusters of the previous model against."""

    spreads: Floats
    outlier_distances: Floats
    outlier_share: float

    @classmethod
    def from_model(cls, model: Model) -> "_Reference":
        assert model.baseline.spreads is not None
        distances = OUTLIER_SCORE_THRESHOLD * model.assigner.outlier_threshold
        return cls(model.baseline.spreads, distances, model.baseline.outlier_share)

    def has_changed(
        self, cluster: int, centre: Floats, rows: WeightedRows, outlier_count: float
    ) -> bool:
        """Test the mean, the spread and the outlier share of the cluster's new `rows`."""
        row_count = float(rows.weights.sum())
        return (
            is_significantly_larger(outlier_count / row_count, self.outlier_share, row_count)
            or has_mean_shifted(rows, centre)
            or has_spread_changed(rows, self.spreads[cluster])
        )


@dataclass(frozen=True)
class _PartMeasurer:
    """The task of each part. Its arrays cover the clusters of all parts."""

    centres: Floats
    parts: Ints
    is_movable: Bools
    needs_examples: Bools
    reference: _Reference | None
    blocks: list[Block]
    transformer: FeatureTransformer
    seed: int

    def measure_part(self, part: int, rows: PartRows) -> Measurement:
        """Return the statistics of the part's clusters; examples have indices among all."""
        members, rng = np.flatnonzero(self.parts == part), np.random.default_rng([self.seed, part])
        centres, labels = _refine_centres(rows, self.centres[members], self.is_movable[members])
        k, weights = len(members), rows.weights
        squared = compute_squared_norms(rows.points - centres[labels])
        outlier_counts: Floats = np.zeros(k)
        if self.reference:
            is_outlier = squared > self.reference.outlier_distances[members[labels]] ** 2
            outlier_counts = sum_by_group(labels, rows.row_counts * is_outlier, k)
        has_changed = np.zeros(k, bool)
        examples: list[Ints] = [np.empty(0, np.intp)]
        for label, indices in iter_group_indices(labels, k):
            if self.reference:
                own_rows = WeightedRows(rows.points[indices], rows.row_counts[indices])
                has_changed[label] = self.reference.has_changed(
                    int(members[label]), centres[label], own_rows, outlier_counts[label]
                )
            if self.needs_examples[members[label]]:
                examples.append(rng.permutation(indices)[:EXAMPLE_ROWS])
        statistics = ClusterStatistics(
            centres,
            sum_by_group(labels, weights, k),
            sum_by_group(labels, weights * squared, k),
            sum_by_group(labels, np.ones(len(labels)), k),
            compute_cluster_means(np.sqrt(squared)[:, None], weights, labels, k)[:, 0],
            compute_cluster_means(rows.values, weights, labels, k),
            _measure_stability(rows, labels, k, rng),
            has_changed,
            outlier_counts,
        )
        contrast = None
        if part < CONTRAST_PARTS:
            assigner = build_centroid_assigner(centres, rng)
            contrast = measure_contrast(
                self.blocks, self.transformer, assigner, rows.values, weights
            )
        drawn = np.concatenate(examples)
        return Measurement(
            statistics,
            rows.values[drawn],
            members[labels[drawn]],
            weights[drawn],
            [] if contrast is None else [contrast],
            float(rows.row_counts.sum()),
        )


def _refine_centres(rows: PartRows, centres: Floats, is_movable: Bools) -> tuple[Floats, Ints]:
    """Return the centres after a Lloyd step on the movable ones, and the rows' labels."""
    labels = find_nearest(rows.points, centres).index[:, 0]
    if is_movable.any():
        means = compute_cluster_means(rows.points, rows.weights, labels, len(centres))
        centres = np.where(is_movable[:, None] & ~np.isnan(means), quantize_values(means), centres)
        labels = find_nearest(rows.points, centres).index[:, 0]
    return centres, labels


def _measure_stability(rows: PartRows, labels: Ints, k: int, rng: np.random.Generator) -> Floats:
    """Return each cluster's Jaccard index with a fresh fit on a resample of the part's rows."""
    row_count = min(round(RESAMPLE_SHARE * len(labels)), RESAMPLE_ROWS_PER_CLUSTER * k)
    drawn, count = rng.permutation(len(labels))[:row_count], len(np.unique(labels))
    points, weights = rows.points[drawn], rows.weights[drawn]
    grown = grow_clusters(points, weights, points[:1], 2 * count, rng)
    clusters = ClusterSummaries.from_points(points, weights).merge_groups(grown)
    groups = merge_by_ward(clusters.centres, clusters.weights, count, rng)
    centres = compute_group_means(clusters.centres, clusters.weights, groups)
    resample = ResampledFits(find_nearest(rows.points, centres).index, np.ones(1))
    return compute_mean_jaccard(labels, resample, rows.weights, k)
