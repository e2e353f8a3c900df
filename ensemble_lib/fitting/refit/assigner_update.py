"""Updating some of an assigner's clusters, while the other clusters keep their units."""

from dataclasses import replace
from typing import Any

import numpy as np

from ensemble_lib.clustering.consensus_functions.ensemble import Ensemble
from ensemble_lib.clustering.members.mixture import SHRINKAGE
from ensemble_lib.clustering.methods.method_result import MethodResult
from ensemble_lib.core.arrays import Bools, Floats, Ints
from ensemble_lib.core.numerics.groups import compute_cluster_means
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.numerics.quantization import GRID_STEP, quantize_values
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.fitting.assigner_building import (
    build_assigner,
    compress_supports,
    compute_core_threshold,
    fit_noise_radii,
    rebuild_regions,
)
from ensemble_lib.fitting.refit.change_tests import WeightedRows, has_mean_shifted
from ensemble_lib.fitting.refit.partition_edits import Partition
from ensemble_lib.model.assignment.assigner import OUTLIER_SCORE_THRESHOLD, Assigner
from ensemble_lib.model.assignment.gaussian_classifier import (
    GaussianClassifier,
    build_gaussian_classifier,
)
from ensemble_lib.preprocessing.sampling.coreset import Coreset
from ensemble_lib.preprocessing.sampling.sample_sizes import DEFAULT_UNITS, UNITS_PER_CLUSTER
from ensemble_lib.preprocessing.sampling.subsample import draw_priority_sample

MAX_TRACKING_STEPS = 6
_UNIT_FIELDS = ("points", "counts", "neighbour_counts", "isolation", "outlier_threshold")


def get_unit_labels(assigner: Assigner) -> Ints:
    """Return each unit's most supported cluster, in the method's cluster order."""
    return assigner.clusters[:, 0].astype(np.intp)


def reconstruct_result(assigner: Assigner) -> MethodResult:
    """Return a method result that corresponds to `assigner`; its labels replace the members."""
    units = Coreset.from_rows(assigner.points, assigner.counts)
    labels = np.unique(get_unit_labels(assigner), return_inverse=True)[1]
    ensemble = Ensemble(labels[:, None], units.weights)
    return MethodResult(
        units, _expand_supports(assigner), assigner.fusion, ensemble, {}, assigner.metric
    )


def shift_clusters(assigner: Assigner, shifts: Floats, seed: int) -> Assigner:
    """Translate each cluster's units and Gaussian by its row of `shifts`, keeping its shape."""
    shifts, gaussians = quantize_values(shifts), assigner.classifier
    if gaussians is not None:
        centres = quantize_values(gaussians.centres + (shifts[:, None] @ gaussians.whitening)[:, 0])
        gaussians = replace(gaussians, centres=centres)
    points = quantize_values(assigner.points + shifts[get_unit_labels(assigner)])
    if (offsets := assigner.size_offsets) is not None:
        offsets = replace(offsets, centres=quantize_values(offsets.centres + shifts))
    shifted = replace(assigner, points=points, classifier=gaussians, size_offsets=offsets)
    return rebuild_regions(shifted, seed)


def track_clusters(
    initial: Assigner,
    partition: Partition,
    previous_centres: Floats,
    seed: int,
    moves_all: bool = False,
) -> tuple[Assigner, Floats]:
    """Shift clusters to their rows' means and relabel `partition` in turn, as k-means does.

    `previous_centres` has NaN for an empty cluster. Returns the shifted assigner and each
    cluster's shift, which is 0 unless its mean has moved significantly or `moves_all` is set.
    """
    k, assigner, rows, labels = initial.k, initial, partition.rows, partition.labels
    shifts, moved = np.zeros_like(previous_centres), np.full(k, moves_all)
    movable = (labels >= 0) & (labels < k)
    non_empty = np.flatnonzero(~np.isnan(previous_centres[:, 0]))
    candidates = set(non_empty.tolist()) - partition.removed.keys()
    for _ in range(MAX_TRACKING_STEPS):
        for cluster in candidates:
            moved[cluster] |= has_mean_shifted(
                rows.take(labels == cluster), previous_centres[cluster]
            )
        if not moved.any():
            break
        centres = compute_cluster_means(*rows, np.where(movable, labels, -1), k)
        shifts[moved] = np.nan_to_num(centres - previous_centres)[moved]
        assigner = shift_clusters(initial, shifts, seed)
        predicted: Ints = (
            replace(assigner, drops_noise=False).assign(rows.points).assignments.cluster
        )
        relabelled = movable & (predicted != labels) & ~np.isin(predicted, list(partition.removed))
        labels[relabelled] = predicted[relabelled]
        if np.average(relabelled, weights=rows.weights) < 0.001:
            break
    return assigner, shifts


def rebuild_assigner(
    previous: Assigner,
    partition: Partition,
    background: Bools,
    baseline_shares: Floats,
    settings: FitSettings,
) -> Assigner:
    """Return an assigner of the active clusters of `partition`; changed ones get new units.

    `previous` has no metric, and `baseline_shares` are its clusters' shares at their fit.
    """
    active = np.array(partition.active_clusters)
    new_indices = np.zeros(len(partition.parents), np.intp)
    new_indices[active] = np.arange(len(active))
    new_indices[list(partition.removed)] = new_indices[list(partition.removed.values())]
    transition = np.eye(len(active), dtype=np.float32)[new_indices[: previous.k]]

    kept = ~np.isin(get_unit_labels(previous), [*partition.changed, *partition.removed])
    supports: list[Floats] = [support[kept] @ transition for support in _expand_supports(previous)]
    fields = {name: values[kept] for name, values in _get_unit_fields(previous).items()}
    has_background = previous.noise_radius is not None
    if partition.changed:
        added = _build_partial_assigner(
            previous, partition, background, new_indices, transition, settings
        )
        has_background |= added.noise_radius is not None
        for name, values in _get_unit_fields(added).items():
            fields[name] = np.concatenate([fields[name], values])
        supports = list(map(np.vstack, zip(supports, _expand_supports(added), strict=True)))
    if not has_background:
        fields["noise_radius"] = None
    classifier = previous.classifier and _update_gaussians(
        previous.classifier, partition, baseline_shares
    )
    assigner = replace(
        previous,
        **fields | compress_supports(supports),
        ranks=np.arange(len(active)),
        classifier=classifier,
        size_offsets=None,
    )

    thresholds = np.full(len(active), compute_core_threshold(assigner, settings))
    unchanged = ~np.isin(active, list(partition.changed)) & (previous.fusion != "paper")
    thresholds[unchanged] = previous.core_thresholds[active[unchanged]]
    return rebuild_regions(replace(assigner, core_thresholds=thresholds), settings.seed)


def _expand_supports(assigner: Assigner) -> list[Floats]:
    """Return the assigner's sparse supports as one dense units × k array for each result."""
    n_units, n_results, _ = assigner.supports.shape
    supports = np.zeros((n_results, n_units, assigner.k), np.float32)
    supports[:, np.arange(n_units)[:, None], assigner.clusters] = assigner.supports.swapaxes(0, 1)
    return list(supports)


def _get_unit_fields(assigner: Assigner) -> dict[str, Any]:
    """Return the per-unit arrays by field name; the noise radius defaults to the outlier limit."""
    radii = assigner.noise_radius
    if radii is None:
        radii = OUTLIER_SCORE_THRESHOLD * assigner.outlier_threshold
    return {name: getattr(assigner, name) for name in _UNIT_FIELDS} | {"noise_radius": radii}


def _build_partial_assigner(
    previous: Assigner,
    partition: Partition,
    background: Bools,
    new_indices: Ints,
    transition: Floats,
    settings: FitSettings,
) -> Assigner:
    """Build an assigner of only the changed clusters, with units as dense as those of `previous`.

    `new_indices` maps the partition's clusters to the new assigner's; `transition` does the same
    for those of `previous`, as a one-hot matrix.
    """
    rng, rows = np.random.default_rng(settings.seed), partition.rows
    total_weight, unit_budget = rows.weights.sum(), max(len(previous.points), DEFAULT_UNITS)
    index_parts, weight_parts = [], []
    for cluster in sorted(partition.changed):
        members = np.flatnonzero(partition.labels == cluster)
        count = round(unit_budget * rows.weights[members].sum() / total_weight)
        drawn, weights = draw_priority_sample(
            rows.weights[members], max(count, UNITS_PER_CLUSTER), rng
        )
        index_parts.append(members[drawn])
        weight_parts.append(weights)
    indices = np.concatenate(index_parts)
    units = Coreset.from_rows(rows.points[indices], np.concatenate(weight_parts))
    in_changed = np.isin(partition.labels, list(partition.changed))
    if len(indices) < in_changed.sum():
        changed_rows = rows.take(in_changed)
        unit_index = find_nearest(changed_rows.points, units.points)[0][:, 0]
        units = Coreset(units.points, units.weights, *changed_rows, unit_index)

    # New units inherit the previous uncertainty between clusters, but no outlier discount.
    thresholds = previous.outlier_threshold * np.inf
    undiscounted = replace(previous, outlier_threshold=thresholds, noise_radius=None)
    support, labels = undiscounted.compute_support(units.points), partition.labels[indices]
    parents, each_unit = np.array(partition.parents)[labels], np.arange(len(indices))
    inherits = support.argmax(axis=1) == parents
    support[~inherits] = 0
    parent_support = support[each_unit, parents]
    own_support = np.where(inherits, parent_support, 1)
    support[each_unit, parents] = 0
    support = (support @ transition).astype(np.float32)
    support[each_unit, new_indices[labels]] += own_support

    ensemble = Ensemble(np.zeros((len(indices), 1), np.int32), units.weights)
    result = MethodResult(units, [support] * previous.supports.shape[1], previous.fusion, ensemble)
    relevant = in_changed | background
    assigner = fit_noise_radii(
        build_assigner(result, settings), result, *rows.take(relevant), background[relevant]
    )
    scale = np.median(units.weights) * previous.counts.sum() / total_weight
    scaled_counts = assigner.counts * scale * 256
    rounded_counts = np.rint(scaled_counts)
    count_steps = np.maximum(rounded_counts, 1)
    return replace(assigner, counts=count_steps / 256)


def _update_gaussians(
    previous: GaussianClassifier, partition: Partition, baseline_shares: Floats
) -> GaussianClassifier:
    """Refit the Gaussians of the changed clusters, and keep those of the other active ones."""
    total_weight, is_tied = partition.rows.weights.sum(), len(previous.whitening) == 1
    shares = partition.sizes / total_weight
    # Priors may be proportional to size or equal, so a changed cluster keeps its ratio of prior
    # to share, and a new one takes that of the largest.
    log_priors = previous.log_peaks - np.linalg.slogdet(previous.whitening)[1]
    floored_shares = np.maximum(baseline_shares, 1 / total_weight)
    log_shares = np.log(floored_shares)
    log_ratios = log_priors - log_shares
    parameters = []
    for cluster in partition.active_clusters:
        matrix = previous.whitening[0 if is_tied else min(cluster, len(previous.whitening) - 1)]
        if cluster not in partition.changed:
            parameters.append((matrix, previous.centres[cluster], previous.log_peaks[cluster]))
            continue
        rows = partition.rows.take(partition.labels == cluster)
        matrix = matrix if is_tied else _compute_whitening_map(rows)
        parent = partition.parents[cluster]
        log_ratio = log_ratios[baseline_shares.argmax() if parent < 0 else parent]
        log_peak = log_ratio + np.log(shares[cluster]) + np.linalg.slogdet(matrix)[1]
        parameters.append((matrix, quantize_values(rows.centre @ matrix), log_peak))
    matrices, centres, log_peaks = map(np.array, zip(*parameters, strict=True))
    return GaussianClassifier(previous.whitening if is_tied else matrices, centres, log_peaks)


def _compute_whitening_map(rows: WeightedRows) -> Floats:
    """Return the linear map that whitens the shrunk covariance of `rows`."""
    covariance, width = rows.compute_covariance(), rows.points.shape[1]
    spherical = (SHRINKAGE * np.trace(covariance) / width + GRID_STEP) * np.eye(width)
    covariance = (1 - SHRINKAGE) * covariance + spherical
    return build_gaussian_classifier(np.ones(1), rows.centre[None], covariance[None]).whitening[0]
