"""Lazy tables: each pass reads and computes the rows again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from operator import add
from typing import Any

import pyarrow as pa

from ensemble_lib.core.shuffle import Shuffle
from ensemble_lib.core.tables import BatchFunction, Summary
from ensemble_lib.engines.store import Location

Batches = Iterator[pa.RecordBatch]
BatchTransform = Callable[[pa.RecordBatch, Sequence[str]], Iterable[pa.RecordBatch]]
"""Maps a source batch and the requested output columns to output batches."""
ColumnDependencies = Callable[[Sequence[str]], Sequence[str]]
"""Maps the requested output columns to the source columns that they depend on."""


class Rows(ABC):
    """A lazy table. Callbacks may be pickled to other machines, so they must capture no table."""

    @property
    @abstractmethod
    def schema(self) -> pa.Schema: ...

    @abstractmethod
    def summarise(
        self,
        columns: Sequence[str],
        summarise: Callable[[Batches], Summary],
        merge: Callable[[Summary, Summary], Summary],
    ) -> Summary | None:
        """Summarise each partition of `columns` and merge the summaries; None without rows."""

    @abstractmethod
    def run_shuffle(self, shuffle: Shuffle) -> dict[Any, Any]:
        """Return the result for each key, in one pass; the values are never all in memory."""

    @abstractmethod
    def to_engine_rows(self) -> "EngineRows":
        """Return the same rows as the engine's own table type."""

    def count(self) -> int:
        """Return the row count, which may take a pass over the rows."""
        return self.summarise(self.schema.names[:1], lambda part: sum(map(len, part)), add) or 0

    def derive(
        self,
        schema: pa.Schema,
        transform: BatchTransform,
        get_inputs: ColumnDependencies | None = None,
    ) -> "Rows":
        """Return the table that `transform` computes; it gets all columns without `get_inputs`."""
        all_columns = self.schema.names
        return _DerivedRows(
            self.to_engine_rows(), schema, transform, get_inputs or (lambda _: all_columns)
        )

    def select(self, names: Mapping[str, str]) -> "Rows":
        """Select and rename columns; `names` maps each new name to an existing one."""

        def get_inputs(columns: Sequence[str]) -> list[str]:
            return list(dict.fromkeys(names[name] for name in columns))

        def transform(batch: pa.RecordBatch, columns: Sequence[str]) -> list[pa.RecordBatch]:
            return [pa.record_batch([batch[names[name]] for name in columns], list(columns))]

        return self.derive(self._select_schema(names), transform, get_inputs)

    def extend(
        self,
        columns: Sequence[str],
        function: BatchFunction,
        schema: pa.Schema,
        keep: Mapping[str, str],
    ) -> "Rows":
        """Return the columns `keep`, as in `select`, followed by those of `schema`.

        `function` computes the latter from each batch of `columns`.
        """

        def get_inputs(requested: Sequence[str]) -> list[str]:
            return list(
                dict.fromkeys([*(keep[name] for name in requested if name in keep), *columns])
            )

        def transform(batch: pa.RecordBatch, requested: Sequence[str]) -> list[pa.RecordBatch]:
            computed = function(batch.select(list(columns)))
            arrays = [batch[keep[name]] if name in keep else computed[name] for name in requested]
            return [pa.record_batch(arrays, list(requested))]

        return self.derive(pa.schema([*self._select_schema(keep), *schema]), transform, get_inputs)

    def _select_schema(self, names: Mapping[str, str]) -> pa.Schema:
        """Return the schema of `select(names)`."""
        schema = self.schema
        return pa.schema([schema.field(old).with_name(new) for new, old in names.items()])


class EngineRows(Rows):
    """The table operations that each engine implements."""

    def to_engine_rows(self) -> "EngineRows":
        return self

    @abstractmethod
    def map(
        self,
        columns: Sequence[str],
        function: Callable[[pa.RecordBatch], Iterable[pa.RecordBatch]],
        schema: pa.Schema,
    ) -> "EngineRows":
        """Return the batches that `function` yields for each batch of `columns`, in order."""

    @abstractmethod
    def iter_batches(self) -> Batches:
        """Stream all rows to this process, in order."""

    @abstractmethod
    def write_parquet(self, directory: Location) -> "EngineRows":
        """Write a new directory, and return a table that reads from it."""

    @abstractmethod
    def detach_from_job(self) -> "EngineRows":
        """Return the rows in a form that stays valid after a job that writes no OUTPUT."""

    def sort_by_input_order(self) -> "EngineRows":
        """Return the rows ordered by file name and position in the file, if `fits_one_file`."""
        return self

    def fits_one_file(self) -> bool:
        """Return whether this process should write all rows of a CSV output, as one file."""
        return True

    def write_csv(self, directory: Location) -> None:
        """Write string columns as several part files; used unless `fits_one_file`."""
        raise NotImplementedError


@dataclass(frozen=True)
class _DerivedRows(Rows):
    """A table that is computed per batch in the pass that reads it, for the requested columns."""

    source: EngineRows
    output_schema: pa.Schema
    transform: BatchTransform
    get_inputs: ColumnDependencies

    @property
    def schema(self) -> pa.Schema:
        return self.output_schema

    def summarise(
        self,
        columns: Sequence[str],
        summarise: Callable[[Batches], Summary],
        merge: Callable[[Summary, Summary], Summary],
    ) -> Summary | None:
        transform = self.transform

        # A partition may yield no rows, so each summary is wrapped in a list of length 0 or 1.
        def summarise_partition(batches: Batches) -> list[Summary]:
            derived = (
                out for batch in batches for out in transform(batch, columns) if out.num_rows
            )
            first = next(derived, None)
            return [] if first is None else [summarise(chain([first], derived))]

        def merge_optional(left: list[Summary], right: list[Summary]) -> list[Summary]:
            return [merge(left[0], right[0])] if left and right else left or right

        summaries = self.source.summarise(
            self.get_inputs(columns), summarise_partition, merge_optional
        )
        return summaries[0] if summaries else None

    def run_shuffle(self, shuffle: Shuffle) -> dict[Any, Any]:
        transform, columns = self.transform, shuffle.columns

        def emit_derived(batches: Batches) -> Iterator[tuple[Any, Any]]:
            derived = (out for batch in batches for out in transform(batch, columns))
            return shuffle.emit(batch for batch in derived if batch.num_rows)

        inputs = self.get_inputs(columns)
        return self.source.run_shuffle(replace(shuffle, columns=inputs, emit=emit_derived))

    def to_engine_rows(self) -> EngineRows:
        transform, names = self.transform, self.schema.names
        return self.source.map(
            self.get_inputs(names), lambda batch: transform(batch, names), self.schema
        )

    def derive(
        self,
        schema: pa.Schema,
        transform: BatchTransform,
        get_inputs: ColumnDependencies | None = None,
    ) -> Rows:
        """As `Rows.derive`, with both transforms composed so that they run in one pass."""
        first_transform, get_first_inputs = self.transform, self.get_inputs
        all_columns = self.schema.names
        get_middle_columns = get_inputs or (lambda _: all_columns)

        def transform_twice(batch: pa.RecordBatch, columns: Sequence[str]) -> Batches:
            for middle in first_transform(batch, get_middle_columns(columns)):
                yield from transform(middle, columns) if middle.num_rows else ()

        return _DerivedRows(
            self.source,
            schema,
            transform_twice,
            lambda columns: get_first_inputs(get_middle_columns(columns)),
        )
