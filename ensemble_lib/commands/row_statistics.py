"""What a pass over the assigned rows measures: counts, weights, profiles and repeated ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa

from ensemble_lib.commands.assignment_counts import AssignmentCounts
from ensemble_lib.commands.group_counts import GroupCounter
from ensemble_lib.commands.migration import JOINED_COLUMN, MigrationCounts
from ensemble_lib.commands.repeated_ids import (
    IdSketch,
    IdSketches,
    build_repeated_id_record,
    merge_sketches,
    sketch_ids,
)
from ensemble_lib.commands.row_weights import WeightColumn
from ensemble_lib.core.arrays import Floats, Ints
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.tables import BatchFunction, Table
from ensemble_lib.preprocessing.sampling.priority_sample import (
    PrioritySampler,
    compute_outlier_priorities,
    merge_optional_samples,
)
from ensemble_lib.preprocessing.sampling.sample import PartialSample

if TYPE_CHECKING:
    from ensemble_lib.reporting.explanation.profiles import Profiler, Profiles


@dataclass(frozen=True)
class RowStatistics:
    """The mergeable statistics of some rows."""

    counts: AssignmentCounts
    id_sketches: IdSketches
    profiles: "Profiles | None" = None
    migration: MigrationCounts | None = None
    group_sums: Floats | float = 0.0
    outliers: PartialSample | None = None

    def merge(self, other: Self) -> Self:
        profiles = self.profiles or other.profiles
        if self.profiles and other.profiles:
            profiles = self.profiles.merge(other.profiles)
        id_sketches = merge_sketches(self.id_sketches, other.id_sketches)
        migration = self.migration or other.migration
        if self.migration and other.migration:
            migration = self.migration.merge(other.migration)
        counts, group_sums = self.counts.merge(other.counts), self.group_sums + other.group_sums
        outliers = merge_optional_samples(self.outliers, other.outliers)
        return type(self)(counts, id_sketches, profiles, migration, group_sums, outliers)


@dataclass(frozen=True)
class StatisticsCollector:
    """Computes `RowStatistics` from batches of input rows and their assignments."""

    numbers: Ints
    """The cluster numbers, ascending."""
    profiler: "Profiler | None" = None
    weight_column: WeightColumn | None = None
    id_columns: Sequence[str] = ()
    counts_migration: bool = False
    """Whether the rows have the `JOINED_COLUMN`."""
    group_counter: GroupCounter | None = None
    outlier_sampler: PrioritySampler | None = None

    @property
    def columns(self) -> list[str]:
        """The input columns that the collector reads."""
        described = self.profiler.columns if self.profiler else []
        weights = [self.weight_column.name] if self.weight_column else []
        joined = [JOINED_COLUMN] if self.counts_migration else []
        keys = self.group_counter.columns if self.group_counter else []
        features = self.outlier_sampler.columns if self.outlier_sampler else []
        return list(
            dict.fromkeys([*described, *weights, *self.id_columns, *joined, *keys, *features])
        )

    def create_empty(self) -> RowStatistics:
        id_sketches = (IdSketch(),) * len(self.id_columns)
        return RowStatistics(AssignmentCounts.create_empty(self.numbers), id_sketches)

    def summarise_batch(self, batch: pa.RecordBatch, assigned: pa.RecordBatch) -> RowStatistics:
        """Summarise `batch`, whose rows have the `ASSIGNMENT_SCHEMA` columns in `assigned`."""
        weights = self.weight_column.read(batch) if self.weight_column else None
        migration = None
        if self.counts_migration:
            previous, current = batch[JOINED_COLUMN], assigned["cluster"]
            migration = MigrationCounts.from_columns(previous, current, weights)
        outliers = None
        if self.outlier_sampler and assigned["far"].true_count:
            priorities = compute_outlier_priorities(assigned)
            outliers = self.outlier_sampler.sample_batch(batch, priorities, weights)
        return RowStatistics(
            AssignmentCounts.from_batch(self.numbers, assigned, weights),
            sketch_ids(batch, self.id_columns),
            self.profiler.summarise_batch(batch, assigned, weights) if self.profiler else None,
            migration,
            self.group_counter.count_batch(batch, assigned, weights) if self.group_counter else 0.0,
            outliers,
        )

    def summarise_table(
        self, table: Table, columns: Sequence[str], assign: BatchFunction
    ) -> RowStatistics:
        """Summarise `table` in one pass; `assign` gets each batch's `columns`."""

        def summarise_partition(batches: Iterator[pa.RecordBatch]) -> RowStatistics:
            parts = (
                self.summarise_batch(batch, assign(batch.select(list(columns))))
                for batch in batches
            )
            return reduce(RowStatistics.merge, parts)

        required = list(dict.fromkeys([*columns, *self.columns]))
        statistics = table.summarise(required, summarise_partition, RowStatistics.merge)
        return statistics or self.create_empty()

    def build_record(self, statistics: RowStatistics) -> Record:
        """Return the run.json entries but for profiles; InputError without rows or weight."""
        counts = statistics.counts
        if not counts.row_count:
            raise InputError("The input has no rows.")
        record = counts.to_record()
        if self.weight_column and counts.weights:
            counts.weights.summary.require_positive_total(self.weight_column.name)
            record["weights"] = {"column": self.weight_column.name} | record["weights"]
        if self.group_counter:
            record |= self.group_counter.build_record(np.asarray(statistics.group_sums))
        sketches = statistics.id_sketches
        return record | build_repeated_id_record(self.id_columns, sketches, counts.row_count)

    def build_profile_record(self, statistics: RowStatistics) -> Record:
        """Return the run.json entries of the described columns; {} if there are none."""
        if not (self.profiler and statistics.profiles):
            return {}
        weights = statistics.counts.weights
        return self.profiler.build_record(
            statistics.profiles, weights.summary.unit if weights else 1.0
        )
