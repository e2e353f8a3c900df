"""Polars frames and Arrow streams as Arrow tables, in types that both engines support."""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from ensemble_lib.core.arrow_values import get_content_kind, widen_decimal_type
from ensemble_lib.core.errors import InputError
from ensemble_lib.preprocessing.features.candidate_columns import ORDER_KEY
from ensemble_lib.preprocessing.features.coders import MAX_LEVELS, CategoryCoder, format_levels

_MAX_DECIMAL_DIGITS = 38


def is_from_library(data: Any, library: str) -> bool:
    """Return True if the class of `data` derives from one in `library`, without importing it."""
    return any(base.__module__.partition(".")[0] == library for base in type(data).__mro__)


def read_arrow_frame(data: Any) -> pa.Table | None:
    """Read a Polars frame or an Arrow PyCapsule stream of records; None for any other `data`.

    A stream may be readable only once.
    """
    if is_from_library(data, "polars") and hasattr(data, "lazy"):
        return convert_polars_frame(data.lazy().collect())
    if is_from_library(data, "pandas") or not hasattr(data, "__arrow_c_stream__"):
        return None
    try:
        reader = pa.RecordBatchReader.from_stream(data)
    except pa.ArrowInvalid:  # the stream of a single column
        return None
    return normalize_table(reader.read_all())


def convert_polars_frame(frame: Any) -> pa.Table:
    """Return `frame` as a normalised Arrow table; 128-bit integers become decimals or text.

    Raises InputError for a column type that Arrow lacks.
    """
    import polars

    columns = {}
    for series in frame.iter_columns():
        if str(series.dtype) in ("Int128", "UInt128"):  # Arrow has no 128-bit integer
            fits_decimal = max(series.max() or 0, -(series.min() or 0)) < 10**_MAX_DECIMAL_DIGITS
            series = series.cast(polars.String)
            if fits_decimal:
                series = series.cast(polars.Decimal(_MAX_DECIMAL_DIGITS, 0))
        try:
            columns[series.name] = series.to_arrow()
        except pa.ArrowException:
            raise InputError(
                f"Column {series.name!r} has the Polars type {series.dtype}, which Arrow does not "
                "support; cast or drop the column."
            ) from None
    return normalize_table(pa.table(columns))


def normalize_table(table: pa.Table) -> pa.Table:
    """Widen `decimal32`, `decimal64` and view types, which Spark and many Arrow kernels lack.

    An ordered category's levels go into its field's metadata, as a sample has no dictionaries.
    """
    for index, field in enumerate(table.schema):
        if (normalized := _normalize_field(field)).type != field.type:
            table = table.set_column(index, normalized, table[index].cast(normalized.type))
        if levels := _list_ordered_levels(table[index]):
            metadata = (field.metadata or {}) | {ORDER_KEY: json.dumps(levels)}
            table = table.set_column(index, normalized.with_metadata(metadata), table[index])
    return table


def get_pandas_index_columns(schema: pa.Schema) -> list[str]:
    """Return the columns in which `pa.Table.from_pandas` stored the index."""
    # A RangeIndex is recorded as a dict, and has no column.
    recorded = (schema.pandas_metadata or {}).get("index_columns", ())
    return [name for name in schema.names if name in recorded]


def make_unique_name(name: str, reserved: Iterable[str], prefix: str) -> str:
    """Prepend `prefix` until the column `name` is not in `reserved`, ignoring case like Spark."""
    lowercase = {other.lower() for other in reserved}
    while name.lower() in lowercase:
        name = prefix + name
    return name


def _list_ordered_levels(column: pa.ChunkedArray) -> list[str]:
    """Return the non-missing levels of an ordered dictionary; none above `MAX_LEVELS`."""
    is_ordered = pa.types.is_dictionary(column.type) and column.type.ordered and column.num_chunks
    if not is_ordered or get_content_kind(column.type) not in CategoryCoder.accepted_types:
        return []
    # A chunk's dictionary may lack the levels that the chunk does not use.
    dictionaries = sorted((chunk.dictionary for chunk in column.chunks), key=len, reverse=True)
    text, is_missing = format_levels(pa.chunked_array(dictionaries).unique(), ())
    return text.filter(~is_missing).unique().to_pylist() if len(text) <= MAX_LEVELS else []


def _normalize_field(field: pa.Field) -> pa.Field:
    return field.with_type(_normalize_type(field.type))


def _normalize_type(data_type: pa.DataType) -> pa.DataType:
    """Widen small decimal and view types, also inside dictionaries, structs and lists."""
    if pa.types.is_string_view(data_type):
        return pa.large_string()
    if pa.types.is_binary_view(data_type):
        return pa.large_binary()
    if pa.types.is_dictionary(data_type):
        value_type = _normalize_type(data_type.value_type)
        return pa.dictionary(data_type.index_type, value_type, data_type.ordered)
    if pa.types.is_struct(data_type):
        return pa.struct(map(_normalize_field, data_type))
    if pa.types.is_list(data_type):
        return pa.list_(_normalize_field(data_type.value_field))
    if pa.types.is_large_list(data_type):
        return pa.large_list(_normalize_field(data_type.value_field))
    if pa.types.is_fixed_size_list(data_type):
        return pa.list_(_normalize_field(data_type.value_field), data_type.list_size)
    return widen_decimal_type(data_type)
