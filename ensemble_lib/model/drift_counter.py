"""Counting new rows in the bins of a model's baseline, and of its drift reference."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple, Self

import pyarrow as pa

from ensemble_lib.core.arrays import Floats
from ensemble_lib.model.feature_model import Model
from ensemble_lib.model.monitoring.column_drift import ColumnChange, compare_columns
from ensemble_lib.model.monitoring.distributions import Distributions
from ensemble_lib.model.monitoring.drift_reference import DriftReference, list_absent_columns
from ensemble_lib.preprocessing.features.encoding import EncodedRows, Encoder
from ensemble_lib.preprocessing.features.preparation import RowObserver

DriftCounts = list[Distributions]
"""In the bins of the baseline, and then of the reference if there is one."""


class ColumnChanges(NamedTuple):
    since_fit: dict[str, ColumnChange]
    since_reference: dict[str, ColumnChange] | None = None


def merge_drift_counts(first: DriftCounts, second: DriftCounts) -> DriftCounts:
    return list(map(Distributions.merge, first, second))


@dataclass(frozen=True)
class DriftCounter:
    encoder: Encoder
    baseline: Distributions
    reference: DriftReference | None

    @classmethod
    def from_model(cls, model: Model) -> Self | None:
        """Return the counter of `model`; None if its format recorded no distributions."""
        if (baseline := model.baseline.distributions) is None:
            return None
        return cls(model.encoder, baseline, model.get_provenance().reference)

    def create_empty(self) -> DriftCounts:
        references = [self.reference.distributions] if self.reference else []
        return [distributions.with_zero_counts() for distributions in (self.baseline, *references)]

    merge_counts = staticmethod(merge_drift_counts)

    def create_observer(
        self, batch: pa.RecordBatch, weights: Floats | None, add: Callable[[DriftCounts], None]
    ) -> RowObserver:
        """Return a callback that counts the consecutive encoded blocks of `batch` for `add`."""
        start = 0

        def observe_block(encoded: EncodedRows) -> None:
            nonlocal start
            block = slice(start, start + len(encoded.values))
            start = block.stop
            block_weights = None if weights is None else weights[block]
            counts = [self.baseline.count_rows(encoded, block_weights)]
            if reference := self.reference:
                if reference.encoder:
                    encoded = _encode_present_columns(reference.encoder, batch[block])
                counts.append(reference.distributions.count_rows(encoded, block_weights))
            add(counts)

        return observe_block

    def count_batch(self, batch: pa.RecordBatch, weights: Floats | None) -> DriftCounts:
        parts = [self.create_empty()]
        observer = self.create_observer(batch, weights, parts.append)
        for encoded in self.encoder.encode_blocks(batch):
            observer(encoded)
        return reduce(merge_drift_counts, parts)

    def compare_counts(self, counts: DriftCounts, row_count_factor: float = 1) -> ColumnChanges:
        """Return the change of each feature; `row_count_factor` turns weights into row counts."""
        counts = [replace(each, n_rows=each.n_rows * row_count_factor) for each in counts]
        since_fit = compare_columns(self.encoder, self.baseline, counts[0])
        if (reference := self.reference) is None:
            return ColumnChanges(since_fit)
        encoder = reference.encoder or self.encoder
        changes = compare_columns(encoder, reference.distributions, counts[1])
        features = {name.casefold() for name in self.encoder.features}
        return ColumnChanges(
            since_fit, {name: changes[name] for name in changes if name.casefold() in features}
        )


def _encode_present_columns(encoder: Encoder, batch: pa.RecordBatch) -> EncodedRows:
    """Encode `batch` with nulls for the columns that the model has since dropped."""
    rows = pa.Table.from_batches([batch])
    for name in list_absent_columns(encoder.columns, batch.schema):
        rows = rows.append_column(name, pa.nulls(len(rows)))
    return encoder.encode(rows)
