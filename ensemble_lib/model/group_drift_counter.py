"""Counting new rows in the baseline bins of their own group's model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import pyarrow as pa

from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.model.drift_counter import (
    ColumnChanges,
    DriftCounter,
    DriftCounts,
    merge_drift_counts,
)
from ensemble_lib.model.grouped_model import UNSEEN_GROUP, GroupedModel
from ensemble_lib.preprocessing.features.preparation import RowObserver

GroupDriftCounts = dict[int, DriftCounts]
"""By group index, for the groups that have a model and rows."""


@dataclass(frozen=True)
class GroupDriftCounter:
    """The counterpart of `DriftCounter` for a `GroupedModel`."""

    model: GroupedModel
    has_reference: bool = True
    """False if only the drift since the fit is needed."""

    def create_empty(self) -> GroupDriftCounts:
        return {}

    @staticmethod
    def merge_counts(left: GroupDriftCounts, right: GroupDriftCounts) -> GroupDriftCounts:
        """Add `right` to `left`, in place unless `left` is empty, as it may have many groups."""
        merged = left or {}
        for index, counts in right.items():
            merged[index] = merge_drift_counts(merged[index], counts) if index in merged else counts
        return merged

    def create_observer(
        self, batch: pa.RecordBatch, weights: Floats | None, add: Callable[[GroupDriftCounts], None]
    ) -> Callable[[int, Ints, pa.RecordBatch], RowObserver | None]:
        """Return the `watch` of `GroupedModel.assign`, which counts `batch` for `add`."""

        def observe_group(index: int, indices: Ints, rows: pa.RecordBatch) -> RowObserver | None:
            if (counter := self._create_counter(index)) is None:
                return None
            row_weights = None if weights is None else weights[indices]
            return counter.create_observer(rows, row_weights, lambda counts: add({index: counts}))

        return observe_group

    def count_batch(self, batch: pa.RecordBatch, weights: Floats | None) -> GroupDriftCounts:
        return {
            index: counter.count_batch(rows, None if weights is None else weights[indices])
            for index, indices, rows in self.model.split_batch(batch)
            if (counter := self._create_counter(index))
        }

    def compare_group(
        self, index: int, counts: GroupDriftCounts, row_count_factor: float = 1
    ) -> ColumnChanges:
        """Return `DriftCounter.compare_counts` for one group."""
        counter = self._create_counter(index) if index in counts else None
        if counter is None:
            return ColumnChanges({})
        return counter.compare_counts(counts[index], row_count_factor)

    def _create_counter(self, index: int) -> DriftCounter | None:
        model = None if index == UNSEEN_GROUP else self.model.get_group_model(index)
        counter = DriftCounter.from_model(model) if model else None
        return replace(counter, reference=None) if counter and not self.has_reference else counter
