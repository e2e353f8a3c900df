"""Tables that stream through this process, a few batches at a time."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from ensemble_lib.core.arrow_values import is_repetitive
from ensemble_lib.core.shuffle import Shuffle
from ensemble_lib.core.tables import Summary, rebatch_rows, summarise_in_threads
from ensemble_lib.core.tasks import ThreadRunner
from ensemble_lib.engines.file_listing import FileListing
from ensemble_lib.engines.local.columnar import ColumnarFiles
from ensemble_lib.engines.local.local_shuffle import run_local_shuffle
from ensemble_lib.engines.local.spark_schema import attach_spark_schema
from ensemble_lib.engines.rows import Batches, EngineRows
from ensemble_lib.engines.store import Location

PART_FILE_NAME = "part-00000.parquet"
_BUFFER_BYTES = 4 << 20


@dataclass(frozen=True)
class LocalRows(EngineRows):
    table_schema: pa.Schema
    read: Callable[[Sequence[str]], Iterable[pa.RecordBatch]]
    """Starts a pass over the given columns."""
    runner: ThreadRunner
    n_rows: int | None = None
    """The row count, if it is known without a pass."""

    @classmethod
    def from_table(cls, table: pa.Table, runner: ThreadRunner) -> Self:
        def read(columns: Sequence[str]) -> Batches:
            return rebatch_rows(table.select(list(columns)).to_batches())

        return cls(table.schema, read, runner, table.num_rows)

    @classmethod
    def from_files(cls, files: FileListing, file_format: str, runner: ThreadRunner) -> Self:
        """Read the footers of Parquet or ORC `files`, and return a lazy table of their rows."""
        columnar = ColumnarFiles.open(files, file_format)
        return cls(
            columnar.schema,
            lambda columns: rebatch_rows(columnar.read(columns)),
            runner,
            columnar.n_rows,
        )

    @property
    def schema(self) -> pa.Schema:
        return self.table_schema

    def count(self) -> int:
        return super().count() if self.n_rows is None else self.n_rows

    def summarise(
        self,
        columns: Sequence[str],
        summarise: Callable[[Batches], Summary],
        merge: Callable[[Summary, Summary], Summary],
    ) -> Summary | None:
        return summarise_in_threads(self.read(columns), summarise, merge, self.runner.workers)

    def run_shuffle(self, shuffle: Shuffle) -> dict[Any, Any]:
        return run_local_shuffle(self, shuffle, self.runner)

    def map(
        self,
        columns: Sequence[str],
        function: Callable[[pa.RecordBatch], Iterable[pa.RecordBatch]],
        schema: pa.Schema,
    ) -> EngineRows:
        """Return a lazy table of the non-empty batches that `function` yields, run on threads."""

        def read(requested: Sequence[str]) -> Batches:
            stream = self.runner.stream_results(
                lambda batch: list(function(batch)), self.read(columns)
            )
            with closing(stream) as results:
                yield from (
                    output.select(list(requested))
                    for batches in results
                    for output in batches
                    if len(output)
                )

        return replace(self, table_schema=schema, read=read, n_rows=None)

    def iter_batches(self) -> Batches:
        return iter(self.read(self.schema.names))

    def write_parquet(self, directory: Location) -> EngineRows:
        """Write all rows to `PART_FILE_NAME` in `directory`; return a table that reads it."""
        schema = attach_spark_schema(self.schema)
        batches = self.iter_batches()
        first = list(islice(batches, 1))
        with (
            (directory / PART_FILE_NAME).create() as file,
            # Unbuffered, the writer would wait for the GIL twice at each page.
            pa.output_stream(file, compression=None, buffer_size=_BUFFER_BYTES) as buffered,
            pq.ParquetWriter(
                buffered, schema, use_dictionary=_select_dictionary_columns(first)
            ) as writer,
        ):
            for batch in chain(first, batches):
                writer.write_batch(pa.record_batch(batch.columns, schema))
        return self.from_files(
            FileListing.from_location(directory / PART_FILE_NAME), "parquet", self.runner
        )

    def detach_from_job(self) -> EngineRows:
        """Compute all rows now, and return them as an in-memory table."""
        batches = [pa.record_batch(batch.columns, self.schema) for batch in self.iter_batches()]
        return self.from_table(pa.Table.from_batches(batches, self.schema), self.runner)


def _select_dictionary_columns(batches: list[pa.RecordBatch]) -> list[str]:
    """Return the names of the columns to dictionary-encode.

    Trying a dictionary on ids or measurements costs several times as much as writing them.
    """
    return [
        field.name
        for batch in batches
        for field, values in zip(batch.schema, batch.columns, strict=True)
        if not pa.types.is_floating(field.type)
        and (not pa.types.is_integer(field.type) or is_repetitive(values))
    ]
