"""A query's result in a temporary file, so that all passes of a job read the same rows."""

import mmap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import Self

import numpy as np
import pyarrow as pa

from ensemble_lib.core.nested import map_leaf_types
from ensemble_lib.core.tables import rebatch_rows
from ensemble_lib.engines.rows import Batches

_INTERVAL_LAYOUT = np.dtype([("months", "<i4"), ("days", "<i4"), ("nanoseconds", "<i8")])
_DAYS_PER_MONTH = 30
"""As DuckDB and PostgreSQL compare intervals."""


@dataclass(frozen=True)
class Snapshot:
    content: pa.Buffer
    """An Arrow IPC stream, mapped from an unlinked file, so that a killed job leaves none."""
    row_count: int

    @classmethod
    def from_batches(cls, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Self:
        """Stream `batches` to the file; memory holds one batch at a time."""
        row_count = 0
        with TemporaryFile() as file:
            with pa.ipc.new_stream(file, schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
                    row_count += batch.num_rows
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return cls(pa.py_buffer(mapped), row_count)

    def read_columns(self, schema: pa.Schema, columns: Sequence[str]) -> Batches:
        """Start a pass over `columns`; `schema` gives the name and type of every stored column."""
        indices = [schema.get_field_index(name) for name in columns]
        selected = pa.schema([schema[index] for index in indices])
        return rebatch_rows(
            pa.record_batch([_cast_column(batch[i], schema[i].type) for i in indices], selected)
            for batch in pa.ipc.open_stream(self.content)
        )


def simplify_schema(schema: pa.Schema) -> pa.Schema:
    """Return `schema` without the metadata and the types that Parquet or the features lack."""

    def simplify_leaf(leaf: pa.DataType) -> pa.DataType:
        return leaf.value_type if pa.types.is_dictionary(leaf) else leaf

    def simplify_type(data_type: pa.DataType) -> pa.DataType:
        if pa.types.is_interval(data_type):
            return pa.duration("us")
        if isinstance(data_type, pa.BaseExtensionType):
            return data_type.storage_type
        return map_leaf_types(data_type, simplify_leaf)

    return pa.schema([(field.name, simplify_type(field.type)) for field in schema])


def _cast_column(column: pa.Array, data_type: pa.DataType) -> pa.Array:
    if not pa.types.is_interval(column.type):
        return column.cast(data_type)
    parts = np.frombuffer(column.buffers()[1] or b"", _INTERVAL_LAYOUT, len(column))
    days = parts["months"].astype(np.int64) * _DAYS_PER_MONTH + parts["days"]
    microseconds = days * 86_400_000_000 + parts["nanoseconds"] // 1_000
    return pa.array(microseconds, data_type, mask=column.is_null().to_numpy(zero_copy_only=False))
