"""Adding rare clusters to a fit and removing emptied ones; the other clusters keep their units."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ensemble_lib.core.arrays import Bools, Floats, Ints
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.groups import compute_cluster_means
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.fitting.assigner_building import rank_clusters_by_size, rebuild_regions
from ensemble_lib.fitting.fit_result import Fit, LabelledSample, build_fit_record, compute_baseline
from ensemble_lib.fitting.rare.detection import MAX_THRESHOLD, raise_threshold
from ensemble_lib.fitting.refit.assigner_update import rebuild_assigner, reconstruct_result
from ensemble_lib.fitting.refit.change_tests import WeightedRows
from ensemble_lib.fitting.refit.partition_edits import Partition
from ensemble_lib.model.assignment.assigner import Assigner, apply_metric, apply_metric_unquantized
from ensemble_lib.model.feature_model import Model
from ensemble_lib.preprocessing.features.rescaling import invert_asinh
from ensemble_lib.preprocessing.features.scaling import Scaling
from ensemble_lib.preprocessing.features.transformer import FeatureTransformer
from ensemble_lib.preprocessing.sampling.priority_sample import SelectedRows, replace_sample_rows

_UNIT_FIELDS = (
    *("points", "counts", "clusters", "supports", "neighbour_counts"),
    *("isolation", "outlier_threshold", "noise_radius"),
)


def add_clusters(
    fit: Fit,
    outliers: SelectedRows,
    groups: Sequence[Bools],
    is_detached: Bools,
    context: FitContext,
) -> Fit:
    """Return `fit` with a cluster for each of `groups`, masks of the `outliers`.

    `is_detached` flags the units that are outliers; those among a group's rows are dropped.
    """
    model = fit.model
    is_member = np.any(groups, axis=0)
    members, group_labels = outliers.take(is_member), np.argmax(groups, axis=0)[is_member]
    outlier_values = model.encoder.encode_table(outliers.rows).values
    transformer, metric = model.transformer, model.assigner.metric
    for group in groups:
        transformer = _extend_range(transformer, outlier_values[group])

    def find_members(points: Floats) -> Bools:
        """Flag the outlying `points`, under the metric, whose nearest outlier is in a group."""
        return is_member[find_nearest(points, outlier_points).index[:, 0]]

    outlier_points = apply_metric(transformer.transform(outlier_values).points, metric)
    is_dropped = is_detached.copy()
    is_dropped[is_detached] = find_members(model.assigner.points[is_detached])
    assigner = _drop_units(model.assigner, is_dropped, context.settings.seed)
    partition = _create_partition(
        fit, outlier_points[is_member], members.weights, model.k + group_labels
    )
    for label in range(len(groups)):
        partition.add_cluster(partition.labels == model.k + label, parent=-1)
    assigner = _rebuild_assigner(assigner, partition, model.baseline.shares, context)

    model = replace(model, transformer=transformer, assigner=assigner)
    rows = transformer.transform(model.encoder.encode_table(fit.sample.rows).values)
    is_replaced = assigner.assign(*rows).assignments.cluster >= fit.model.k
    sample = replace_sample_rows(fit.sample, is_replaced, members)
    change = f"{len(groups)} rare {'clusters' if groups[1:] else 'cluster'} appeared."
    return _relabel_fit(replace(fit, sample=sample), model, np.arange(fit.model.k), change, context)


def remove_clusters(fit: Fit, indices: Ints, context: FitContext) -> Fit:
    """Return `fit` without the clusters `indices`, which have no rows."""
    model, order = fit.model, np.argsort(fit.model.assigner.ranks)
    no_points = np.empty((0, model.assigner.points.shape[1]))
    partition = _create_partition(fit, no_points, np.empty(0), np.empty(0, int))
    for cluster in order[indices].tolist():
        partition.remove_cluster(cluster, successor=int(partition.sizes.argmax()))
    assigner = _rebuild_assigner(model.assigner, partition, model.baseline.shares, context)
    change = f"{len(indices)} rare {'clusters' if len(indices) > 1 else 'cluster'} emptied."
    kept = np.array(partition.active_clusters)
    fit = _relabel_fit(fit, replace(model, assigner=assigner), kept, change, context)
    return replace(fit, result=reconstruct_result(fit.model.assigner))


def _extend_range(transformer: FeatureTransformer, values: Floats) -> FeatureTransformer:
    """Return `transformer` without compression up to a group's `values`, which keeps it apart."""
    if not transformer.cosine and transformer.geography is None:
        transformer = replace(transformer, scaling=_extend_scaling(transformer.scaling, values))
    if (rescaling := transformer.rescaling) is not None:
        points = replace(transformer, rescaling=None).transform(values).points
        scaling = _extend_scaling(rescaling.scaling, invert_asinh(points, rescaling.asinh_factors))
        transformer = replace(transformer, rescaling=replace(rescaling, scaling=scaling))
    return transformer.widen_bounds(values)


def _extend_scaling(scaling: Scaling, values: Floats) -> Scaling:
    """Return `scaling` with the threshold of each column beyond most `values` raised to them."""
    magnitudes = np.abs(np.nan_to_num(raise_threshold(scaling).apply(values)))
    is_outside = np.median(magnitudes, axis=0) > scaling.threshold
    raised = np.maximum(magnitudes.max(axis=0).clip(max=MAX_THRESHOLD), scaling.threshold)
    return replace(scaling, threshold=np.where(is_outside, raised, scaling.threshold))


def _drop_units(assigner: Assigner, is_dropped: Bools, seed: int) -> Assigner:
    if not is_dropped.any():
        return assigner
    arrays = {name: getattr(assigner, name) for name in _UNIT_FIELDS}
    kept = {name: values[~is_dropped] for name, values in arrays.items() if values is not None}
    return rebuild_regions(replace(assigner, **kept), seed)


def _create_partition(fit: Fit, points: Floats, weights: Floats, labels: Ints) -> Partition:
    """Return the fit's sample and further `points` under its metric, in the method's order."""
    labelled, assigner = fit.labelled_sample, fit.model.assigner
    rows = WeightedRows(
        np.vstack([apply_metric(labelled.points, assigner.metric), points]),
        np.append(labelled.weights, weights) / fit.sample.base_weight,
    )
    clusters = labelled.assignments.map_clusters(np.argsort(assigner.ranks)).cluster
    return Partition(rows, rows, np.append(clusters, labels), list(range(assigner.k)), 0)


def _rebuild_assigner(
    assigner: Assigner, partition: Partition, shares: Floats, context: FitContext
) -> Assigner:
    """Return the unranked assigner of `partition`; `shares` are those of the ranked `assigner`."""
    unranked = replace(assigner, metric=None, ranks=np.arange(assigner.k))
    no_background = np.zeros(len(partition.labels), bool)
    rebuilt = rebuild_assigner(
        unranked, partition, no_background, shares[assigner.ranks], context.settings
    )
    return replace(rebuilt, metric=assigner.metric)


def _relabel_fit(fit: Fit, model: Model, kept: Ints, change: str, context: FitContext) -> Fit:
    """Return `fit` with `model`, whose unranked assigner starts with the method's clusters `kept`.

    `change` is a sentence for the `refit_reason` of a warm start.
    """
    sample, previous = fit.sample, fit.model
    values = model.encoder.encode_table(sample.rows).values
    is_usable = model.transformer.transform(values).present_share > 0
    values, weights = values[is_usable], sample.weights[is_usable]
    rows = model.transformer.transform(values)
    assignments, is_outlier, _ = model.assigner.assign(*rows)
    assigner = rank_clusters_by_size(model.assigner, assignments, weights, keep_cores=False)
    labelled = LabelledSample(
        values, rows.points, weights, assignments.map_clusters(assigner.ranks)
    )
    baseline = compute_baseline(
        model.encoder, model.transformer, assigner, labelled, is_outlier, sample.base_weight
    )
    origins = None
    if previous.baseline.origins is not None:
        centres = compute_cluster_means(
            rows.points, weights, labelled.assignments.cluster, assigner.k
        )
        origins = apply_metric_unquantized(centres, assigner.metric)
        origins[assigner.ranks[: len(kept)]] = previous.baseline.origins[
            previous.assigner.ranks[kept]
        ]
    baseline = replace(
        baseline,
        origins=origins,
        is_k_guessed=previous.baseline.is_k_guessed,
        out_of_range_share=previous.baseline.out_of_range_share,
    )
    model = Model(
        model.encoder, model.transformer, assigner, np.arange(assigner.k), baseline, model.settings
    )
    background_share = fit.record["sample"]["background"]
    record = fit.record | build_fit_record(
        model, labelled, sample, background_share, context.progress
    )
    if outcome := record.get("refit"):
        reason = change if outcome == "kept" else f"{record['refit_reason']} {change}"
        record |= {"refit": "adjusted", "refit_reason": reason}
    return replace(fit, model=model, record=record, labelled_sample=labelled)
