"""Fitting the border between the two sides of a split, and moving it with their rows."""

from dataclasses import replace

import numpy as np

from ensemble_lib.clustering.consensus_functions.ensemble import Ensemble
from ensemble_lib.clustering.methods.auto.candidate_fusion import compute_metric_divisor
from ensemble_lib.clustering.methods.method_result import Method, MethodResult
from ensemble_lib.core.arrays import Bools, Floats
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.groups import compute_cluster_means
from ensemble_lib.core.numerics.quantization import GRID_STEP, quantize_values
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.fitting.assigner_building import build_assigner
from ensemble_lib.fitting.refit.assigner_update import track_clusters
from ensemble_lib.fitting.refit.change_tests import WeightedRows, has_mean_shifted
from ensemble_lib.fitting.refit.partition_edits import Partition
from ensemble_lib.fitting.sample_clustering import SampleRows, cluster_sample
from ensemble_lib.model.assignment.assigner import Assigner, apply_metric
from ensemble_lib.model.regrouping import PartSplit
from ensemble_lib.preprocessing.features.transformer import TransformedRows
from ensemble_lib.preprocessing.sampling.coreset import Coreset
from ensemble_lib.preprocessing.sampling.subsample import draw_priority_sample

MAX_SPLIT_UNITS = 5_000
DISCRIMINANT_GAIN = 2
"""The discriminant's weight in the metric, relative to all other dimensions together."""


def fit_split(
    part: int, rows: WeightedRows, min_share: float, method: Method, context: FitContext
) -> PartSplit | None:
    """Split `rows` by `method`, with the larger side first; None if it finds only one side.

    `min_share` is the smallest side's least share of `rows`.
    """
    if min_share > 1 / 2:
        return None
    settings = replace(context.settings, k=2, levels=(), noise=False, min_cluster_size=min_share)
    context = replace(context, settings=settings, progress=Progress(), row_weight=1.0)
    no_rows = np.zeros(len(rows.weights), bool)
    transformed = TransformedRows(rows.points, np.ones(len(no_rows)), no_rows)
    sample = SampleRows(transformed, rows.points, rows.weights, no_rows)
    return _build_split(part, cluster_sample(method, sample, context).assigner, rows)


def fit_split_to_labels(
    part: int, rows: WeightedRows, is_second: Bools, settings: FitSettings
) -> PartSplit | None:
    """Learn a split that reproduces the mask `is_second` of side 1; None if a side is empty."""
    metric = _fit_discriminant_metric(rows, is_second)
    rng = np.random.default_rng(settings.seed)
    side_weights = np.bincount(is_second, rows.weights)[is_second.astype(int)]
    drawn, weights = draw_priority_sample(rows.weights, MAX_SPLIT_UNITS, rng, 1 / side_weights)
    units = Coreset.from_rows(apply_metric(rows.points[drawn], metric), weights)
    sides = is_second[drawn].astype(np.int32)
    support, ensemble = np.eye(2, dtype=np.float32)[sides], Ensemble(sides[:, None], weights)
    result = MethodResult(units, [support], "votes", ensemble, metric=metric)
    return _build_split(part, build_assigner(result, replace(settings, noise=False)), rows)


def track_split(split: PartSplit, part: int, rows: WeightedRows, seed: int) -> PartSplit | None:
    """Move the sides of `split` with the `rows` of `part`; None if a side has no rows left."""
    stored = split.assigner
    mapped = WeightedRows(apply_metric(rows.points, stored.metric), rows.weights)
    assigner = replace(stored, metric=None, ranks=np.arange(2))
    sides = assigner.assign(mapped.points).assignments.cluster.copy()
    partition = Partition(mapped, mapped, sides, parents=[0, 1], min_weight=0)
    # A shift across the border changes the sides' sizes more than their means.
    has_moved = has_mean_shifted(mapped, split.mean)
    assigner, shifts = track_clusters(assigner, partition, split.centres, seed, has_moved)
    if not partition.sizes.all():
        return None
    assigner = replace(assigner, metric=stored.metric, ranks=stored.ranks)
    return PartSplit(
        part, assigner, split.centres + shifts, mapped.centre if has_moved else split.mean
    )


def _build_split(part: int, assigner: Assigner, rows: WeightedRows) -> PartSplit | None:
    """Return the split by `assigner`, or None unless it gives `rows` two sides."""
    sides = assigner.assign(rows.points).assignments.cluster
    if assigner.k != 2 or not np.isin([0, 1], sides).all():
        return None
    mapped = apply_metric(rows.points, assigner.metric)
    centres = compute_cluster_means(mapped, rows.weights, sides, 2)
    return PartSplit(part, assigner, centres[assigner.ranks], np.average(mapped, 0, rows.weights))


def _fit_discriminant_metric(rows: WeightedRows, is_second: Bools) -> Floats:
    """Return a metric that adds the linear discriminant, in proportion to what it explains.

    In many dimensions kNN votes alone would blur a straight border.
    """
    covariance, shares = rows.compute_covariance(), rows.weights / rows.weights.sum()
    offsets, targets = rows.points - rows.centre, is_second - shares @ is_second
    total_variance = np.trace(covariance) + GRID_STEP**2
    identity = np.eye(len(covariance))
    ridge = identity * total_variance * GRID_STEP
    slopes = np.linalg.solve(covariance + ridge, (shares * targets) @ offsets)
    residual_variance = shares @ (targets - offsets @ slopes) ** 2 + GRID_STEP
    discriminant = DISCRIMINANT_GAIN * slopes / np.sqrt(residual_variance)
    metric = np.column_stack([discriminant, identity / np.sqrt(total_variance)])
    return quantize_values(metric / compute_metric_divisor(rows.points, metric))
