"""Comparing a refit with the previous run: cluster numbers, lineage and drift."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.tables import Table, rebatch_rows
from ensemble_lib.fitting.refit.drift import measure_drift, warn_of_drift
from ensemble_lib.fitting.refit.lineage import (
    Lineage,
    PairedLabels,
    build_unchanged_lineage,
    trace_lineage,
    trace_lineage_by_size,
)
from ensemble_lib.fitting.refit.sparse_lineage import trace_sparse_lineage
from ensemble_lib.model.assignment.centroid_assigner import CentroidAssigner
from ensemble_lib.model.assignment.row_assignments import sum_by_cluster
from ensemble_lib.model.drift_counter import (
    ColumnChanges,
    DriftCounter,
    merge_drift_counts,
)
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.monitoring.drift_reference import list_absent_columns
from ensemble_lib.preprocessing.features.candidate_columns import find_column
from ensemble_lib.preprocessing.sampling.sample import Sample, draw_sample

if TYPE_CHECKING:
    from ensemble_lib.fitting.fit_result import Fit
    from ensemble_lib.fitting.labels.consensus_fit import LabelFit

MAX_UNREPORTED_CHANGE = 0.05
"""A refit warns if a larger share of the rows changes cluster."""
KEPT_REASON = "No cluster has changed significantly."
AFRESH_REASON = "A fresh fit was requested."
RELABELLED_REASON = "The members' labels have changed their meaning."


@dataclass(frozen=True)
class SampleComparison:
    """A sample with the columns of both models, as the previous model assigns it."""

    previous: Model
    sample: Sample
    assigned: pa.Table
    table: Table
    """The source of `sample`, which is read again to compare models that were fitted in parts."""

    @classmethod
    def from_sample(cls, previous: Model, sample: Sample, table: Table) -> Self:
        return cls(previous, sample, _assign_sample(previous, sample), table)

    def compare_model(
        self,
        model: Model,
        fit_record: dict[str, Any],
        previous_record: dict[str, Any],
        previous_name: str,
        progress: Progress,
    ) -> tuple[Ints, dict[str, Any]]:
        """Return the numbers of the clusters of `model`, and the refit's run.json entries.

        These are `refit`, `refit_reason`, `lineage`, `next_cluster` and `drift`.
        """
        previous, sample = self.previous, self.sample
        previous_labels = _to_cluster_indices(self.assigned, previous.numbers)
        next_number = _get_next_number(previous.numbers, previous_record)
        if fit_record.get("refit") == "kept":
            lineage = build_unchanged_lineage(previous.numbers, next_number)
        elif any(isinstance(each.assigner, CentroidAssigner) for each in (previous, model)):
            lineage = trace_sparse_lineage(previous, model, self.table, sample, next_number)
        else:
            labels = _to_cluster_indices(_assign_sample(model, sample), model.numbers)
            encoded = previous.encoder.encode_table(sample.rows)
            points = previous.transformer.transform(encoded.values).points
            is_outlier = self.assigned["far"].to_numpy()
            rows = PairedLabels(previous_labels, labels, is_outlier, points, sample.weights)
            lineage = trace_lineage(rows, previous.numbers, previous.baseline, model.k, next_number)
        drift = self._measure_drift(previous_labels)
        record = _build_refit_record(fit_record, previous_name, lineage, drift, progress)
        return lineage.numbers, record

    def measure_changed_share(self, model: Model) -> float:
        """Return the share of the rows that `model`, with its final numbers, assigns otherwise."""
        before, after = (
            assigned["cluster"].fill_null(-1).to_numpy()
            for assigned in (self.assigned, _assign_sample(model, self.sample))
        )
        return round(float(np.average(before != after, weights=self.sample.weights)), 6)

    def _measure_drift(self, labels: Ints) -> dict[str, Any]:
        """Return the `drift` entry; `labels` are the previous model's."""
        previous, assigned = self.previous, self.assigned
        counts = self.sample.weights / self.sample.base_weight
        changes = ColumnChanges({})
        if counter := DriftCounter.from_model(previous):
            batches = list(rebatch_rows(self.sample.rows.to_batches()))
            batch_counts = np.split(counts, np.cumsum([len(batch) for batch in batches])[:-1])
            parts = map(counter.count_batch, batches, batch_counts)
            changes = counter.compare_counts(reduce(merge_drift_counts, parts))
        weights = counts * (labels >= 0)
        return measure_drift(
            previous,
            sum_by_cluster(labels, weights, previous.k),
            _compute_mean(assigned["belief"].to_numpy(), weights),
            _compute_mean(
                assigned["far"].to_numpy(), weights + counts * assigned["noise"].to_numpy()
            ),
            changes,
            float(counts.sum()),
        )


def compare_consensus(
    fit: "LabelFit",
    previous_record: dict[str, Any],
    previous_name: str,
    restart_reason: str | None,
    progress: Progress,
) -> tuple[Ints, dict[str, Any]]:
    """Return a consensus's cluster numbers and run.json entries, as `compare_model` does.

    `restart_reason` says why the settings ruled out a warm start, if they did.
    """
    predictions = fit.previous_predictions
    assert predictions is not None and fit.clusters is not None
    previous, previous_labels = predictions.model, predictions.clusters
    next_number = _get_next_number(previous.numbers, previous_record)
    reason = restart_reason or f"The setting k asks for another count than {previous.k}."
    if fit.record.get("refit") == "adjusted":
        reason = "The members, their labels or their agreement changed."
    if fit.record.get("refit") == "kept":
        reason, lineage = KEPT_REASON, build_unchanged_lineage(previous.numbers, next_number)
    elif predictions.has_relabelled_members():
        reason = RELABELLED_REASON
        progress.warn(
            "The members' labels have changed their meaning, so the clusters were matched with the "
            "previous ones by size alone; keep each member's labels stable between runs."
        )
        lineage = trace_lineage_by_size(
            previous.numbers, previous.baseline.shares, fit.model.baseline.shares, next_number
        )
    else:
        no_points = np.empty((len(previous_labels), 0))
        rows = PairedLabels(
            previous_labels, fit.clusters, previous_labels < 0, no_points, predictions.weights
        )
        lineage = trace_lineage(rows, previous.numbers, previous.baseline, fit.model.k, next_number)
    weights = predictions.weights * (previous_labels >= 0)
    sizes = sum_by_cluster(previous_labels, weights, previous.k)
    belief, row_count = _compute_mean(predictions.belief, weights), predictions.weights.sum()
    drift = measure_drift(previous, sizes, belief, 0, row_count=float(row_count))
    fit_record = fit.record | {"refit_reason": reason}
    return lineage.numbers, _build_refit_record(fit_record, previous_name, lineage, drift, progress)


def _build_refit_record(
    fit_record: dict[str, Any],
    previous_name: str,
    lineage: Lineage,
    drift: dict[str, Any],
    progress: Progress,
) -> dict[str, Any]:
    """Return a refit's run.json entries; warn of drift and of many reassigned rows."""
    warn_of_drift(drift, progress)
    if (share := lineage.record["changed_share"]) > MAX_UNREPORTED_CHANGE:
        progress.warn(
            f"{share:.0%} of today's rows changed cluster between the previous model and this "
            "one; --max-changed-share keeps such a result from being published."
        )
    return {
        "refit": fit_record.get("refit", "afresh"),
        "refit_reason": fit_record["refit_reason"],
        "lineage": {"previous": previous_name, **lineage.record},
        "next_cluster": lineage.next_number,
        "drift": drift,
    }


def _get_next_number(numbers: Ints, record: dict[str, Any]) -> int:
    """Return the lowest cluster number above all that previous runs have used."""
    return max(record.get("next_cluster", 0), int(numbers.max()) + 1)


def get_common_sample(fit: "Fit", table: Table, previous_columns: list[str]) -> Sample:
    """Return a sample with both models' columns; those that `table` no longer has are null.

    `table` is sampled again only if the sample of `fit` lacks one of `previous_columns`.
    """
    absent = list_absent_columns(previous_columns, table.schema)
    present = [find_column(n, table.schema.names) for n in previous_columns if n not in absent]
    sample = fit.sample
    if not set(present) <= set(sample.rows.column_names):
        columns = list(dict.fromkeys([*fit.model.encoder.columns, *present]))
        settings = fit.model.settings
        sample = draw_sample(
            table,
            columns,
            len(sample.weights),
            settings["seed"],
            settings.get("row_weight"),
            document_columns=columns,
        )
    rows = sample.rows
    for name in absent:
        rows = rows.append_column(name, pa.nulls(len(rows)))
    return replace(sample, rows=rows)


def _assign_sample(model: Model, sample: Sample) -> pa.Table:
    return pa.Table.from_batches(map(model.assign, rebatch_rows(sample.rows.to_batches())))


def _to_cluster_indices(assigned: pa.Table, numbers: Ints) -> Ints:
    """Convert the `cluster` column to indices into `numbers`; -1 for null."""
    return pc.index_in(assigned["cluster"], pa.array(numbers, pa.int32())).fill_null(-1).to_numpy()


def _compute_mean(values: Floats, weights: Floats) -> float:
    """Return the weighted mean, or 0 if all weights are 0."""
    return float(values @ weights / (weights.sum() or 1))
