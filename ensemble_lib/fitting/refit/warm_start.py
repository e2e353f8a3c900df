"""The outline of a warm start: assign the new sample, and change only the clusters that changed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from ensemble_lib.clustering.methods.method_result import Method
from ensemble_lib.core.arrays import Bools, Floats, sum_by_group
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.fitting.assigner_building import rank_clusters_by_size
from ensemble_lib.fitting.background import detect_background_noise
from ensemble_lib.fitting.fit_result import Fit, LabelledSample, build_fit_record, compute_baseline
from ensemble_lib.fitting.point_description import describe_points
from ensemble_lib.fitting.refit import partition_edits as edits
from ensemble_lib.fitting.refit.assigner_update import (
    get_unit_labels,
    rebuild_assigner,
    reconstruct_result,
    track_clusters,
)
from ensemble_lib.fitting.refit.change_tests import (
    WeightedRows,
    has_mean_shifted,
    has_spread_changed,
    is_significantly_larger,
)
from ensemble_lib.fitting.refit.new_levels import ExtendedModel, learn_new_levels
from ensemble_lib.fitting.refit.partition_edits import Partition
from ensemble_lib.fitting.refit.refit_record import KEPT_REASON
from ensemble_lib.fitting.refit.restart import Restart, check_coverage, check_unseen_levels
from ensemble_lib.model.assignment.assigner import Assigner, apply_metric, apply_metric_unquantized
from ensemble_lib.model.feature_model import Baseline, Model
from ensemble_lib.model.monitoring.column_drift import find_degenerate_columns
from ensemble_lib.preprocessing.features.candidate_columns import select_columns
from ensemble_lib.preprocessing.features.encoding import EncodedRows, Encoder
from ensemble_lib.preprocessing.features.preparation import build_features_record
from ensemble_lib.preprocessing.features.transformer import FeatureTransformer
from ensemble_lib.preprocessing.sampling.sample import Sample
from ensemble_lib.preprocessing.sampling.weighted_points import build_weighted_points

UNASSIGNABLE_REASON = "The previous model can assign none of the rows."


class _ModelUpdate(NamedTuple):
    outcome: Literal["kept", "adjusted"]
    reason: str
    encoder: Encoder
    transformer: FeatureTransformer
    assigner: Assigner
    origins: Floats | None = None
    """As in `Baseline`, with NaN for a new cluster; None if the model was kept."""
    background_share: float = 0.0
    frozen: bool = False
    """Whether a column is broken, so that the baseline must not learn from the rows either."""


class _BaselineClusters(NamedTuple):
    """The previous clusters' statistics, in the method's cluster order and the model's metric."""

    shares: Floats
    centres: Floats
    spreads: Floats
    origins: Floats


def refit_model(
    previous: Model,
    sample: Sample,
    schema: pa.Schema,
    columns: ColumnSettings,
    method: Method,
    context: FitContext,
    fit_afresh: Callable[[FitContext], Fit],
) -> Fit:
    """Keep `previous`, adjust it to `sample`, or call `fit_afresh`; record which and why."""
    with context.progress.time_stage("refit"):
        encoded = previous.encoder.encode_table(sample.rows)
        # The refit's points are in the model's metric, so a method must not scale them again.
        described = describe_points(previous.transformer, previous.encoder.blocks, context)
        update = _update_model(
            previous, encoded, sample, method, replace(described, scaled_columns=None)
        )
        if isinstance(update, _ModelUpdate) and not update.frozen:
            extended = learn_new_levels(
                update.transformer, update.assigner, encoded, sample, schema, columns, context
            )
            if extended:
                update = _apply_extension(previous, update, extended)
                encoded = extended.encoder.encode_table(sample.rows)
        if isinstance(update, _ModelUpdate):
            left_out = select_columns(schema, columns).left_out
            if fit := _build_fit(previous, update, encoded, sample, left_out, context):
                return fit
            update = Restart(UNASSIGNABLE_REASON)
    settings = context.settings
    k = update.get_k(previous, settings) or settings.k
    fit = fit_afresh(replace(context, settings=replace(settings, k=k)))
    reason = update.format_reason(previous, settings)
    return replace(fit, record=fit.record | {"refit_reason": reason})


def _apply_extension(
    previous: Model, update: _ModelUpdate, extended: ExtendedModel
) -> _ModelUpdate | Restart:
    """Return `update` with the new levels, or a restart if they would move its clusters."""
    reason = f"{extended.learned_share:.0%} of the rows have a category level that is new."
    if not extended.preserves_labels:
        return Restart(reason, holds_k=update.assigner.k == previous.k)
    origins = update.origins
    if origins is None:
        origins = _get_baseline_clusters(previous).origins[np.argsort(previous.assigner.ranks)]
    return update._replace(
        outcome="adjusted",
        reason=reason if update.outcome == "kept" else f"{update.reason} {reason}",
        encoder=extended.encoder,
        transformer=extended.transformer,
        assigner=extended.assigner,
        origins=origins + extended.offset,
    )


def _build_fit(
    previous: Model,
    update: _ModelUpdate,
    encoded: EncodedRows,
    sample: Sample,
    left_out: dict[str, str],
    context: FitContext,
) -> Fit | None:
    """Return the fit of `update`, or None if it assigns no row.

    `left_out` maps the columns that are not features to the reasons, for run.json.
    """
    encoder, transformer, assigner = update.encoder, update.transformer, update.assigner
    usable = ~np.isnan(encoded.values).all(axis=1)
    transformed = transformer.transform(encoded.values[usable])
    assignments, is_outlier, _ = assigner.assign(*transformed)
    if not (assignments.cluster >= 0).any():
        return None
    labelled = LabelledSample(
        encoded.values[usable], transformed.points, sample.weights[usable], assignments
    )

    model = replace(previous, assigner=assigner)
    has_partial_baseline = previous.baseline.distributions is None and not update.frozen
    if update.origins is not None or has_partial_baseline:
        baseline = compute_baseline(
            encoder, transformer, assigner, labelled, is_outlier, sample.base_weight
        )
        if update.origins is not None:
            centres = _get_metric_centres(baseline, assigner)  # the origins of new clusters
            origins = np.where(np.isnan(update.origins), centres, update.origins)
            baseline, numbers = replace(baseline, origins=origins), np.arange(assigner.k)
            fitted_share = previous.baseline.out_of_range_share
            if encoder is previous.encoder and fitted_share is not None:  # the same scaling
                baseline = replace(baseline, out_of_range_share=fitted_share)
            model = Model(encoder, transformer, assigner, numbers, baseline, previous.settings)
        else:
            completed = replace(
                previous.baseline,
                spreads=baseline.spreads,
                distributions=baseline.distributions,
                contrast=baseline.contrast,
            )
            model = replace(model, baseline=completed)
    record = build_fit_record(model, labelled, sample, update.background_share, context.progress)
    record |= {
        "features": build_features_record(encoder, left_out, {}),
        "refit": update.outcome,
        "refit_reason": update.reason,
    }
    return Fit(
        model, record, sample, reconstruct_result(assigner), labelled, is_frozen=update.frozen
    )


def _update_model(
    previous: Model, encoded: EncodedRows, sample: Sample, method: Method, context: FitContext
) -> _ModelUpdate | Restart:
    """Return the transformer and assigner for the `encoded` sample, unless too much changed."""
    settings, baseline, encoder = context.settings, previous.baseline, previous.encoder
    weights = sample.weights / sample.base_weight
    assigner = _apply_belief_settings(previous, settings)
    kept = _ModelUpdate("kept", KEPT_REASON, encoder, previous.transformer, assigner)
    same_k = settings.k in ("auto", previous.k, previous.settings.get("k"))
    new_k = Restart(f"The setting k asks for {settings.k} clusters instead of {previous.k}.")

    # Check that the encoder, the scaling and the metric still apply.
    if restart := check_unseen_levels(encoded, weights):
        return restart
    if reason := warn_of_broken_columns(previous, encoded, weights, context.progress):
        return kept._replace(reason=reason, frozen=True) if same_k else new_k
    transformed = previous.transformer.transform(encoded.values)
    if not (usable := transformed.present_share > 0).any():
        return Restart(UNASSIGNABLE_REASON)
    points, known = transformed.points[usable], transformed.present_share[usable]
    values, weights, metric = encoded.values[usable], weights[usable], assigner.metric
    rows = WeightedRows(apply_metric(points, metric), weights)
    assigner = replace(assigner, metric=None, ranks=np.arange(previous.k))
    output = assigner.assign(rows.points, known, transformed.extreme[usable])
    assignments, is_outlier, _ = output
    ranked = output._replace(assignments=assignments.map_clusters(previous.assigner.ranks))
    usable_rows = EncodedRows(values, encoded.unseen[usable])
    if restart := check_coverage(previous, usable_rows, ranked, weights):
        return restart
    row_count = float(weights.sum())
    outlier_share = float(np.average(is_outlier, weights=weights))

    # Keep the model if no test detects a change.
    jittered = build_weighted_points(points, weights, context.create_rng("blur")).jittered_points
    partition = Partition(
        rows=rows,
        jittered_rows=WeightedRows(apply_metric_unquantized(jittered, metric), weights),
        labels=assignments.cluster.copy(),
        parents=list(range(previous.k)),
        min_weight=settings.compute_min_cluster_share(float(sample.weights[usable].sum()))
        * row_count,
    )
    clusters, units = _get_baseline_clusters(previous), _get_units(assigner)
    if had_background := assigner.noise_radius is not None:
        is_outlier = edits.find_dense_outliers(partition.jittered_rows, is_outlier)
    if (
        same_k
        and not is_significantly_larger(outlier_share, baseline.outlier_share, row_count)
        and not _has_any_cluster_changed(partition, clusters)
        and next(edits.detect_new_clusters(partition, is_outlier, units), None) is None
    ):
        return kept

    # Edit the labels.
    transformer = previous.transformer.widen_bounds(values)
    background = detect_background_noise(
        values, weights, transformer.transform(values).extreme, transformer, settings.noise
    )
    seeds = is_outlier if had_background else is_outlier & ~background
    for mask in edits.detect_new_clusters(partition, seeds, units):
        partition.add_cluster(mask, parent=-1)
    edits.remove_depleted_clusters(partition, clusters.shares)
    assigner, shifts = track_clusters(assigner, partition, clusters.centres, settings.seed)
    moved = shifts.any(axis=1)
    partition.changed |= _find_reshaped(
        partition, assigner, clusters, background, baseline.outlier_share
    )
    # Noise rows enter the tests above, as they do the baseline, but cannot seed clusters.
    background &= partition.labels < previous.k
    partition.labels[background] = -1
    partition.changed &= set(np.unique(partition.labels).tolist())
    edits.split_changed_clusters(
        partition, _get_units(assigner), get_unit_labels(assigner), method, context
    )
    edits.merge_converged_clusters(partition, moved, clusters.origins)
    if same_k:
        _apply_cluster_count_settings(partition, previous.k, method, context)
    elif len(partition.active_clusters) != settings.k:
        return new_k

    # Bring the assigner in line with the labels.
    if partition.changed or partition.removed:
        assigner = rebuild_assigner(assigner, partition, background, clusters.shares, settings)
    elif not moved.any():
        return kept
    assignments = assigner.assign(rows.points, known).assignments
    assigner = replace(
        rank_clusters_by_size(assigner, assignments, weights, keep_cores=False), metric=metric
    )
    origins = np.full((assigner.k, rows.points.shape[1]), np.nan)
    for rank, cluster in zip(assigner.ranks, partition.active_clusters, strict=True):
        if cluster < previous.k and partition.parents.count(cluster) == 1:
            origins[rank] = clusters.origins[cluster]
    background_share = float(np.average(background, weights=weights))
    reason = _describe_adjustment(partition, moved)
    return _ModelUpdate(
        "adjusted", reason, encoder, transformer, assigner, origins, background_share
    )


def _describe_adjustment(partition: Partition, moved: Bools) -> str:
    """Return a sentence that counts the clusters of each kind of change."""
    previous_k, active = len(moved), set(partition.active_clusters)
    new = [cluster for cluster in active if cluster >= previous_k]
    counts = {
        "moved": len(active.intersection(np.flatnonzero(moved).tolist())),
        "changed in shape": len(partition.changed.difference(new)),
        "split off": sum(partition.parents[cluster] >= 0 for cluster in new),
        "appeared": sum(partition.parents[cluster] < 0 for cluster in new),
        "emptied or joined another": previous_k - len(active) + len(new),
    }
    changes = [
        f"{count} {'cluster' if count == 1 else 'clusters'} {change}"
        for change, count in counts.items()
        if count
    ]
    return f"{', '.join(changes)}."


def _apply_belief_settings(model: Model, settings: FitSettings) -> Assigner:
    """Return the assigner with the new `fringe_floor`, and thresholds scaled to `core_belief`."""
    scale = settings.core_belief / model.settings.get("core_belief", settings.core_belief)
    thresholds = model.assigner.core_thresholds * scale
    return replace(model.assigner, core_thresholds=thresholds, fringe_floor=settings.fringe_floor)


def _apply_cluster_count_settings(
    partition: Partition, previous_k: int, method: Method, context: FitContext
) -> None:
    """Merge or split to `previous_k` clusters if k is fixed, else into `min_k` to `max_k`.

    Warns if the count differs from a fixed k or exceeds `max_k`.
    """
    settings, count = context.settings, len(partition.active_clusters)
    if settings.k != "auto":
        if count != previous_k:
            context.progress.warn(
                f"The rows now show {count} clusters, but -k fixes the cluster count at "
                f"{settings.k}; omit it to let the count change."
            )
            edits.enforce_cluster_count(partition, previous_k, method, context)
        return
    if count > settings.max_k:
        context.progress.warn(f"The rows now show {count} clusters; try a larger max_k.")
        edits.enforce_cluster_count(partition, settings.max_k, method, context)
    if settings.min_k > max(len(partition.active_clusters), FitSettings().min_k):
        edits.enforce_cluster_count(partition, settings.min_k, method, context)


def warn_of_broken_columns(
    model: Model, encoded: EncodedRows, weights: Floats, progress: Progress
) -> str | None:
    """Warn if features became empty or constant, and then return a `refit_reason`."""
    if not (broken := _find_broken_columns(model, encoded, weights)):
        return None
    cause = f"{', '.join(map(repr, broken))} became empty or constant"
    progress.warn(
        f"The model was kept unchanged, because {cause}; if that is permanent, refit with "
        "--exclude."
    )
    return f"{cause}."


def _find_broken_columns(model: Model, encoded: EncodedRows, weights: Floats) -> list[str]:
    """Return the features that became empty or constant, which indicates an upstream failure."""
    if (distributions := model.baseline.distributions) is not None:
        return find_degenerate_columns(distributions, distributions.count_rows(encoded, weights))
    empty = np.isnan(encoded.values).all(axis=0)
    blocks = [block for block in model.encoder.blocks if block.weight]
    return [block.name for block in blocks if empty[block.start : block.stop].all()]


def _get_units(assigner: Assigner) -> WeightedRows:
    """Return the assigner's units, with a median weight of 1."""
    return WeightedRows(assigner.points, assigner.counts / np.median(assigner.counts))


def _get_metric_centres(baseline: Baseline, assigner: Assigner) -> Floats:
    """Return the baseline's centres in the assigner's metric, with NaN for an empty cluster."""
    centres, metric = np.full((assigner.k, assigner.points.shape[1]), np.nan), assigner.metric
    centres[baseline.shares > 0] = apply_metric_unquantized(baseline.centres, metric)
    return centres


def _get_baseline_clusters(model: Model) -> _BaselineClusters:
    """Return the baseline's cluster statistics in the method's order and the model's metric."""
    baseline, assigner, ranks = model.baseline, model.assigner, model.assigner.ranks
    centres = _get_metric_centres(baseline, assigner)
    assert baseline.spreads is not None  # only a label model has none
    spreads = baseline.spreads[ranks]
    origins = centres if baseline.origins is None else baseline.origins
    return _BaselineClusters(baseline.shares[ranks], centres[ranks], spreads, origins[ranks])


def _has_any_cluster_changed(partition: Partition, baseline: _BaselineClusters) -> bool:
    """Test each cluster for depletion and for a change of mean or spread; size alone is none."""
    for cluster in np.flatnonzero(baseline.shares).tolist():
        rows = partition.rows.take(partition.labels == cluster)
        if (
            partition.is_depleted(cluster, baseline.shares[cluster])
            or has_mean_shifted(rows, baseline.centres[cluster])
            or has_spread_changed(rows, baseline.spreads[cluster])
        ):
            return True
    return False


def _find_reshaped(
    partition: Partition,
    assigner: Assigner,
    baseline: _BaselineClusters,
    background: Bools,
    baseline_outlier_share: float,
) -> set[int]:
    """Return the clusters whose spread changed, or whose units no longer cover their rows."""
    rows, labels, active = partition.rows, partition.labels, partition.active_clusters
    reshaped = {
        cluster
        for cluster in active
        if cluster < assigner.k
        and has_spread_changed(rows.take(labels == cluster), baseline.spreads[cluster])
    }
    uncovered = assigner.assign(rows.points).outlier & (labels >= 0) & (labels < assigner.k)
    uncovered &= ~background
    share = float(np.average(uncovered, weights=rows.weights))
    if is_significantly_larger(share, baseline_outlier_share, float(rows.weights.sum())):
        sizes = partition.sizes
        shares = sum_by_group(labels[uncovered], rows.weights[uncovered], len(sizes)) / sizes.clip(
            1
        )
        reshaped |= {
            cluster
            for cluster in active
            if is_significantly_larger(shares[cluster], baseline_outlier_share, sizes[cluster])
        }
    return reshaped
