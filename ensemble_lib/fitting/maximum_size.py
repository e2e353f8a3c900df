"""Changing a fit so that no cluster is larger than `max_cluster_size`."""

import math
from dataclasses import replace

import numpy as np

from ensemble_lib.clustering.members.soft_kmeans import fit_soft_kmeans
from ensemble_lib.core.arrays import Floats, Ints, sum_by_group
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.numerics.distances import compute_squared_distances, compute_squared_norms
from ensemble_lib.core.numerics.groups import compute_cluster_means, find_distinct_rows
from ensemble_lib.core.numerics.quantization import GRID_STEP, quantize_values
from ensemble_lib.core.numerics.transport import solve_capacity_offsets
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.fit_settings import CLUSTER_SIZE_TOLERANCE
from ensemble_lib.core.tables import Table
from ensemble_lib.fitting.assigner_building import rank_clusters_by_size
from ensemble_lib.fitting.fit_result import Fit, build_fit_record, compute_baseline
from ensemble_lib.fitting.refit.assigner_update import rebuild_assigner, reconstruct_result
from ensemble_lib.fitting.refit.change_tests import WeightedRows
from ensemble_lib.fitting.refit.partition_edits import Partition
from ensemble_lib.fitting.size_limit import SizeLimit
from ensemble_lib.model.assignment.assigner import Assigner, apply_metric
from ensemble_lib.model.assignment.centre_scores import CentreScores
from ensemble_lib.model.assignment.row_assignments import sum_by_cluster
from ensemble_lib.model.assignment.size_offsets import SizeOffsets
from ensemble_lib.preprocessing.features.transformer import TransformedRows
from ensemble_lib.preprocessing.sampling.sample import draw_sample
from ensemble_lib.preprocessing.sampling.subsample import draw_priority_sample

MAX_MARGIN_CELLS = 1 << 24
"""Bounds rows × clusters of the second, larger sample."""
MAX_SPLIT_ROWS = 4_000
MIN_LINEAR_MARGIN = 0.02
"""As a fraction of the mean squared distance from a row to its cluster's centre."""
MIN_SHEDDING_FILL = 0.9
"""A refit lowers the offset of a cluster that has fallen below this fraction of the limit."""
NEGLIGIBLE_OFFSET = 0.1
"""As a fraction of `min_linear_margin`."""
CENTRE_JITTER = 8 * GRID_STEP
"""Breaks the ties between the margins of distinct rows that symmetric data would have."""


def enforce_size_limit(
    fit: Fit, limit: SizeLimit, table: Table, weight_column: str | None, context: FitContext
) -> Fit:
    """Return `fit` with no cluster above `limit`: by splits if k is automatic, then by offsets.

    `table` is sampled again, in one more pass, if the fit's sample cannot measure the limit.
    """
    settings, sample, assigner = context.settings, fit.labelled_sample, fit.model.assigner
    sizes = sum_by_cluster(sample.assignments.cluster, sample.weights, assigner.k)
    max_weight = limit.share * (1 - limit.sampling_error) * limit.sample_weight
    if fit.is_frozen or _is_settled(assigner, sizes, max_weight):
        return fit
    # A refit of a model with offsets keeps its cluster count while that can meet the limit.
    keeps_k = assigner.size_offsets is not None and assigner.k * limit.share >= 1
    if settings.k == "auto" and not keeps_k:
        assigner = _split_oversized_clusters(fit, limit, context)

    rows, weights = fit.model.transformer.transform(sample.values), sample.weights
    row_count = min(limit.compute_required_rows(assigner.k), MAX_MARGIN_CELLS // assigner.k)
    if row_count > len(limit.sample.weights):
        columns = fit.model.encoder.columns
        larger = draw_sample(
            table,
            columns,
            row_count,
            settings.seed,
            weight_column,
            preferred_rows=row_count,
            document_columns=columns,
        )
        limit, weights = limit.with_sample(larger), larger.weights
        rows = fit.model.transformer.transform(fit.model.encoder.encode_table(larger.rows).values)
    assigner = _fit_offsets(assigner, rows, weights, limit, context)
    if assigner is not fit.model.assigner:
        fit = _replace_assigner(fit, assigner)
    _warn_of_unmet_limits(fit, limit, context)
    return fit


def _is_settled(assigner: Assigner, sizes: Floats, capacity: float) -> bool:
    """Return whether all `sizes` are within `capacity`, and no offset has become needless."""
    if (offsets := assigner.size_offsets) is not None:
        is_shedding = offsets.offsets > NEGLIGIBLE_OFFSET * offsets.min_linear_margin
        if np.any(is_shedding & (sizes[assigner.ranks] < MIN_SHEDDING_FILL * capacity)):
            return False
    return bool(sizes.max() <= capacity)


def _warn_of_unmet_limits(fit: Fit, limit: SizeLimit, context: FitContext) -> None:
    """Warn if a cluster of a complete sample is above the maximum or below the minimum size."""
    sample = fit.labelled_sample
    sizes = sum_by_cluster(sample.assignments.cluster, sample.weights, fit.model.k)
    shares = sizes / fit.sample.weights.sum()
    if fit.sample.complete and shares.max() > limit.share:
        context.progress.warn(
            f"The largest cluster is {shares.max() / limit.share - 1:.2%} above "
            "--max-cluster-size, because a row, or a group of equal rows, cannot be divided; "
            "raise the limit."
        )
    if shares.min() < context.settings.compute_min_cluster_share(limit.total_weight):
        context.progress.warn(
            "Meeting --max-cluster-size left a cluster below --min-cluster-size; widen the range "
            "between them, or give -k."
        )


def _split_oversized_clusters(fit: Fit, limit: SizeLimit, context: FitContext) -> Assigner:
    """Return the fit's assigner with each cluster above `limit` split, up to `max_k` clusters."""
    settings, sample, original = context.settings, fit.labelled_sample, fit.model.assigner
    assigner = replace(original, metric=None, ranks=np.arange(original.k), size_offsets=None)
    rows = WeightedRows(apply_metric(sample.points, original.metric), sample.weights)
    labels = assigner.assign(rows.points).assignments.cluster
    min_weight = settings.compute_min_cluster_share(limit.total_weight) * limit.sample_weight
    partition = Partition(rows, rows, labels, list(range(original.k)), min_weight)
    capacity, pending = limit.compute_capacity(settings.max_k), list(range(original.k))
    while pending:
        members = np.flatnonzero(labels == (cluster := pending.pop(0)))
        part_count = math.ceil(rows.weights[members].sum() / capacity)
        part_count = min(part_count, len(members), settings.max_k + 1 - len(partition.parents))
        if part_count < 2:
            continue
        parts = _split_rows(rows.take(members), part_count, min_weight, context)
        for part in np.unique(parts)[1:]:
            mask = np.zeros(len(labels), bool)
            mask[members[parts == part]] = True
            pending.append(partition.add_cluster(mask, partition.parents[cluster]))
        if parts.min() < parts.max():
            partition.changed.add(cluster)
            pending.append(cluster)
    if not partition.changed:
        return original
    shares = fit.model.baseline.shares[original.ranks]
    return replace(
        rebuild_assigner(assigner, partition, labels < 0, shares, settings), metric=original.metric
    )


def _split_rows(
    rows: WeightedRows, part_count: int, min_weight: float, context: FitContext
) -> Ints:
    """Label `rows` by soft k-means; in equal parts if one would be lighter than `min_weight`."""
    drawn, weights = draw_priority_sample(rows.weights, MAX_SPLIT_ROWS, context.create_rng("split"))
    centres = quantize_values(fit_soft_kmeans(rows.points[drawn], weights, part_count))
    costs = compute_squared_distances(rows.points, centres)
    if sum_by_group(costs.argmin(axis=1), rows.weights, part_count).min() < min_weight:
        equal_weight, tolerance = float(rows.weights.sum()) / part_count, float(rows.weights.max())
        costs += solve_capacity_offsets(costs, rows.weights, equal_weight, tolerance)
    return costs.argmin(axis=1)


def _fit_offsets(
    assigner: Assigner,
    rows: TransformedRows,
    weights: Floats,
    limit: SizeLimit,
    context: FitContext,
) -> Assigner:
    """Return `assigner` with offsets that meet `limit` on `rows`; itself if it meets the limit."""
    k, capacity = assigner.k, limit.compute_capacity(assigner.k)
    clusters = assigner.assign(*rows).assignments.cluster
    if _is_settled(assigner, sum_by_cluster(clusters, weights, k), capacity):
        return assigner
    if assigner.size_offsets is not None:
        clusters = replace(assigner, size_offsets=None).assign(*rows).assignments.cluster
    assigned = clusters >= 0
    points, weights, clusters = rows.points[assigned], weights[assigned], clusters[assigned]
    if weights.sum() > k * limit.share * limit.sample_weight:
        raise InputError(
            f"--max-cluster-size cannot be met: {k} clusters of {limit.share:.1%} cannot hold the "
            f"{weights.sum() / limit.sample_weight:.1%} of the rows that get a cluster; raise the "
            "limit or -k."
        )
    if assigner.size_offsets is not None:  # with the same centres, a refit moves few rows
        offsets = assigner.size_offsets.take(np.argsort(assigner.ranks))
    else:
        offsets = _create_zero_offsets(apply_metric(points, assigner.metric), weights, clusters, k)
    scores = CentreScores.from_centres(offsets.centres, assigner.metric).compute_scores(points)
    margins, tolerance = offsets.compute_margins(scores, clusters), 0.0
    if limit.sample.complete:  # rows that differ only in an ignored value cannot be separated
        margins, inverse = find_distinct_rows(margins)
        weights = sum_by_group(inverse, weights)
    else:
        tolerance = max(capacity * CLUSTER_SIZE_TOLERANCE / 10, float(np.median(weights)))
    capacity = max(capacity, float(weights.sum()) / k)
    solved = solve_capacity_offsets(margins, weights, capacity, tolerance)
    offsets = replace(offsets, offsets=solved).take(assigner.ranks)
    return replace(assigner, size_offsets=offsets if solved.any() else None)


def _create_zero_offsets(points: Floats, weights: Floats, clusters: Ints, k: int) -> SizeOffsets:
    """Return offsets of 0 around the clusters' means; an empty cluster is at the overall mean."""
    centres = compute_cluster_means(points, weights, clusters, k)
    centres[np.isnan(centres[:, 0])] = np.average(points, axis=0, weights=weights)
    variance = np.average(compute_squared_norms(points - centres[clusters]), weights=weights)
    centres += np.random.default_rng(0).uniform(-CENTRE_JITTER, CENTRE_JITTER, centres.shape)
    min_linear_margin = max(MIN_LINEAR_MARGIN * float(variance), GRID_STEP)
    return SizeOffsets(quantize_values(centres), np.zeros(k), min_linear_margin)


def _replace_assigner(fit: Fit, unranked: Assigner) -> Fit:
    """Return `fit` with its sample, baseline and record under `unranked`, ranked by size.

    The method's first clusters in `unranked` are those of the fit; splits follow them.
    """
    model, sample = fit.model, fit.labelled_sample
    unranked = replace(unranked, ranks=np.arange(unranked.k))
    assignments, is_outlier, _ = unranked.assign(*model.transformer.transform(sample.values))
    assigner = rank_clusters_by_size(unranked, assignments, sample.weights, keep_cores=False)
    sample = replace(sample, assignments=assignments.map_clusters(assigner.ranks))
    measured = compute_baseline(
        model.encoder, model.transformer, assigner, sample, is_outlier, fit.sample.base_weight
    )
    baseline = replace(
        model.baseline,
        shares=measured.shares,
        mean_belief=measured.mean_belief,
        centres=measured.centres,
        spreads=measured.spreads,
        contrast=measured.contrast,
        origins=None,
    )
    new_ranks = dict(zip(model.assigner.ranks.tolist(), assigner.ranks.tolist(), strict=False))
    names = {new_ranks[index]: name for index, name in enumerate(model.names)}
    model = replace(
        model, assigner=assigner, numbers=np.arange(assigner.k), baseline=baseline, levels=()
    ).with_given_names(names)
    # The warning of a weak verdict is that of the method's own clusters.
    background_share = fit.record["sample"]["background"]
    record = fit.record | build_fit_record(model, sample, fit.sample, background_share, Progress())
    if "refit" in record:
        reason = "The clusters were brought in line with max_cluster_size."
        if record["refit"] == "adjusted":
            reason = f"{record['refit_reason']} {reason}"
        record |= {"refit": "adjusted", "refit_reason": reason}
    result = fit.result
    if assigner.k != fit.model.k:
        result = reconstruct_result(assigner)
        record.pop("k_choice", None)
    else:  # stability must compare the resamples with the clusters as limited
        support = replace(unranked, metric=None, drops_noise=False).compute_support(
            result.units.points
        )
        result = replace(result, supports=[support] * len(result.supports))
    return replace(fit, model=model, record=record, result=result, labelled_sample=sample)
