"""A bounded sample of selected rows, whose inclusion probabilities the caller scales."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrays import Bools, Floats
from ensemble_lib.preprocessing.sampling.hashing import hash_rows
from ensemble_lib.preprocessing.sampling.sample import (
    PartialSample,
    RowSampler,
    Sample,
    compute_sampling_keys,
    merge_samples,
)

MAX_ROWS, MIN_ROWS = 20_000, 3_000
"""The sample has fewer rows, down to the minimum, if they are wide."""
MIN_BELIEF = 0.02
"""Outliers are sampled in inverse proportion to their belief, down to this one."""


class SelectedRows(NamedTuple):
    rows: pa.Table
    """Distinct, in the order of their hashes."""
    weights: Floats
    """In the unit of the fit's sample."""
    distinct_counts: Floats
    """The number of distinct rows that each represents."""

    def take(self, selection: Bools) -> "SelectedRows":
        return SelectedRows(
            self.rows.filter(selection), self.weights[selection], self.distinct_counts[selection]
        )


@dataclass(frozen=True)
class PrioritySampler:
    """Samples batches into mergeable parts; the result is independent of the partitioning."""

    sampler: RowSampler
    weight_unit: float
    max_threshold: float = np.inf
    """A known bound on the final threshold, which keeps the parts small."""

    @classmethod
    def create(
        cls, columns: Sequence[str], documents: Collection[str], seed: int, weight_unit: float
    ) -> Self:
        weight_name = "_" * (1 + max(map(len, columns)))  # longer than any column's name
        sampler = RowSampler(
            columns=tuple(columns),
            max_rows=MAX_ROWS,
            min_rows=MIN_ROWS,
            preferred_rows=0,
            seed=seed + 1,  # independent of the fit's sample
            weight_column=weight_name,
            hasher=hash_rows,
            keep_full_text=False,
            document_columns=frozenset(documents),
            hint_reader=None,
        )
        return cls(sampler, weight_unit)

    @property
    def columns(self) -> list[str]:
        return list(self.sampler.columns)

    def sample_batch(
        self, batch: pa.RecordBatch, priorities: Floats, weights: Floats | None
    ) -> PartialSample | None:
        """Sample the rows of positive priority, which must depend on a row's values alone."""
        if not len(selected := np.flatnonzero(priorities)):
            return None
        rows = batch.select(self.columns).take(selected)
        weight_array = pa.array(np.ones(len(selected)) if weights is None else weights[selected])
        names = [*self.columns, self.sampler.weight_column]
        rows = pa.record_batch([*rows.columns, weight_array], names)
        return self.sampler.sample_batch(rows, self.max_threshold, priorities[selected])

    def finish_sample(self, part: PartialSample) -> SelectedRows:
        """Return the rows of the merged `part`, with weights that undo the sampling."""
        part = merge_samples(part)
        priorities = compute_sampling_keys(part.hashes) / part.keys
        counts = 1 / np.minimum(part.threshold * priorities, 1)
        return SelectedRows(part.rows, part.counts * counts / self.weight_unit, counts)


def compute_outlier_priorities(assigned: pa.RecordBatch | pa.Table) -> Floats:
    """Return 0 for each inlier of `assigned`; an outlier's priority grows with its distance."""
    return to_outlier_priorities(np.asarray(assigned["far"]), assigned["belief"].to_numpy())


def to_outlier_priorities(is_outlier: Bools, beliefs: Floats) -> Floats:
    priorities = np.zeros(len(beliefs))
    priorities[is_outlier] = 1 / np.maximum(beliefs[is_outlier], MIN_BELIEF)
    return priorities


def merge_optional_samples(
    first: PartialSample | None, second: PartialSample | None
) -> PartialSample | None:
    return merge_samples(first, second) if first and second else first or second


def replace_sample_rows(sample: Sample, is_replaced: Bools, added: SelectedRows) -> Sample:
    """Return `sample` with the `added` rows in place of some; columns that they lack are null."""
    is_kept = ~is_replaced
    rows = pa.concat_tables([sample.rows.filter(is_kept), added.rows], promote_options="permissive")
    kept_count = int(is_kept[len(is_kept) - sample.added_count :].sum())
    weights = np.append(sample.weights[is_kept], added.weights)
    return replace(sample, rows=rows, weights=weights, added_count=kept_count + len(added.weights))
