"""Following the rare clusters of a previous model, of which a new sample may have no row."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Bools, Floats
from ensemble_lib.core.fit_context import FitContext
from ensemble_lib.core.tables import Table, rebatch_rows
from ensemble_lib.fitting.fit_result import Fit, LabelledSample
from ensemble_lib.fitting.rare.detection import MIN_SAMPLED_ROWS
from ensemble_lib.fitting.rare.model_update import remove_clusters
from ensemble_lib.fitting.rare.search import MAX_RARE_ROWS, create_sampler, scan_table
from ensemble_lib.model.assignment.row_assignments import sum_by_cluster
from ensemble_lib.model.feature_model import Model
from ensemble_lib.preprocessing.sampling.priority_sample import replace_sample_rows
from ensemble_lib.preprocessing.sampling.sample import Sample

MAX_RARE_SHARE = 0.005
"""Of all rare clusters together."""


def flag_rare_clusters(shares: Floats, sample: Sample) -> Bools:
    """Flag the non-empty clusters that have too small `shares` for `sample` to represent them."""
    is_small = shares * len(sample.weights) < MAX_RARE_ROWS
    # Where small clusters hold many of the rows, they are the method's own.
    are_few_rows = shares @ is_small < MAX_RARE_SHARE and not sample.complete
    return is_small & (shares > 0) & are_few_rows


def add_rare_rows(
    sample: Sample, previous: Model, table: Table, weight_column: str | None, context: FitContext
) -> Sample:
    """Return `sample` with the inliers of the rare clusters of `previous`, from one more pass."""
    numbers = previous.numbers[flag_rare_clusters(previous.baseline.shares, sample)]

    def compute_priorities(assigned: pa.RecordBatch) -> Floats:
        is_rare = np.isin(assigned["cluster"].fill_null(-1).to_numpy(), numbers)
        return 1.0 * (is_rare & ~np.asarray(assigned["far"]))

    sampler = create_sampler(previous, sample, context.settings.seed)
    with context.progress.time_stage("search"):
        part = scan_table(table, weight_column, previous, sampler, compute_priorities)
    if part is None:
        return sample
    assigned = map(previous.assign, rebatch_rows(sample.rows.to_batches()))
    is_replaced = np.concatenate(list(map(compute_priorities, assigned))) > 0
    return replace_sample_rows(sample, is_replaced, sampler.finish_sample(part))


def remove_empty_clusters(fit: Fit, context: FitContext) -> Fit:
    """Remove the rare clusters of a warm start that have no inlier, although some were expected."""
    model, labelled = fit.model, fit.labelled_sample
    shares = model.baseline.shares
    assignments, is_outlier, _ = model.assign_points(model.transformer.transform(labelled.values))
    is_empty = sum_by_cluster(assignments.cluster, 1.0 * ~is_outlier, model.k) == 0
    is_expected = (shares == 0) | (shares * fit.sample.n_rows >= MIN_SAMPLED_ROWS)
    emptied = np.flatnonzero(is_empty & is_expected)
    may_change = "refit" in fit.record and not fit.is_frozen and context.settings.k == "auto"
    if not may_change or not 0 < len(emptied) <= model.k - context.settings.min_k:
        return fit
    return remove_clusters(fit, emptied, context)


def omit_rare_clusters(fit: Fit) -> Fit:
    """Return a view of `fit` without the rows of its rare clusters, which no method would find."""
    baseline, labelled = fit.model.baseline, fit.labelled_sample
    is_rare = flag_rare_clusters(baseline.shares, fit.sample)
    if fit.result.resamples is not None or not is_rare.any():
        return fit
    is_kept = ~np.append(is_rare, False)[labelled.assignments.cluster]
    rows = fit.model.transformer.transform(labelled.values[is_kept])
    assignments = fit.model.assign_points(rows).assignments
    labelled = LabelledSample(
        labelled.values[is_kept], rows.points, labelled.weights[is_kept], assignments
    )
    model = replace(fit.model, baseline=replace(baseline, shares=baseline.shares * ~is_rare))
    return replace(fit, model=model, labelled_sample=labelled)
