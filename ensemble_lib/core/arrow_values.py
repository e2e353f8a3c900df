"""Conversion of Arrow columns of any type to floats, text or vectors."""

from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from ensemble_lib.core.arrays import Floats, Ints

ContentKind = Literal["number", "text", "vector", "date", "duration", "empty", "other"]
MAX_TEXT_LENGTH = 256
"""Characters of a text value that features are derived from."""
MAX_DOCUMENT_LENGTH = 2_048
"""The same for free text and for delimited tags."""
_REPETITION_PROBE_ROWS = 8_192
_LIST_START = r"^\s*[\[({]\s*(?i:[-+.\d]|nan|null|none|inf)"
_MICROSECONDS_PER_UNIT = {"s": 10**6, "ms": 10**3, "us": 1}
_VECTOR_FIELDS = ["type", "size", "indices", "values"]


def get_content_kind(data_type: pa.DataType) -> ContentKind:
    """Classify an Arrow type by its content. Booleans and decimals are numbers."""
    if types.is_dictionary(data_type):
        return get_content_kind(data_type.value_type)
    if types.is_integer(data_type) or types.is_floating(data_type):
        return "number"
    if types.is_decimal(data_type) or types.is_boolean(data_type):
        return "number"
    if (
        types.is_string(data_type)
        or types.is_large_string(data_type)
        or types.is_string_view(data_type)
    ):
        return "text"
    if is_list_type(data_type):
        return "vector" if get_content_kind(data_type.value_type) == "number" else "other"
    if types.is_struct(data_type) and [field.name for field in data_type] == _VECTOR_FIELDS:
        return "vector"
    if types.is_duration(data_type):
        return "duration"
    if types.is_timestamp(data_type) or types.is_date(data_type) or types.is_time(data_type):
        return "date"
    return "empty" if types.is_null(data_type) else "other"


def is_list_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a list of any layout."""
    return (
        types.is_list(data_type)
        or types.is_large_list(data_type)
        or types.is_fixed_size_list(data_type)
    )


def is_text_list(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a list of strings, whose content kind is "other"."""
    return is_list_type(data_type) and get_content_kind(data_type.value_type) == "text"


def has_fields(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a struct other than Spark's vector."""
    return types.is_struct(data_type) and get_content_kind(data_type) != "vector"


def to_contiguous_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Combine the chunks, and cast string views and narrow decimals, which few kernels accept."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if types.is_dictionary(column.type):
        dictionary = to_contiguous_array(column.dictionary)
        if dictionary.type == column.type.value_type:
            return column
        return pa.DictionaryArray.from_arrays(column.indices, dictionary)
    if types.is_decimal(column.type):
        return column.cast(widen_decimal_type(column.type))
    return column.cast(pa.large_string()) if types.is_string_view(column.type) else column


def widen_decimal_type(data_type: pa.DataType) -> pa.DataType:
    """Map decimal32 and decimal64 to decimal128; return any other type unchanged."""
    if types.is_decimal(data_type) and data_type.bit_width < 128:
        return pa.decimal128(data_type.precision, data_type.scale)
    return data_type


def to_microsecond_type(data_type: pa.DataType) -> pa.DataType:
    """Map a nanosecond type to its microsecond equivalent; return any other type unchanged."""
    if getattr(data_type, "unit", None) != "ns":
        return data_type
    if types.is_timestamp(data_type):
        return pa.timestamp("us", data_type.tz)
    return pa.duration("us") if types.is_duration(data_type) else pa.time64("us")


def floor_nanoseconds(column: pa.Array) -> pa.Array:
    """Round nanosecond values down to whole microseconds, as Spark does, keeping the type."""
    if getattr(column.type, "unit", None) != "ns":
        return column
    ticks = column.view(pa.int64())
    return pc.subtract(ticks, pa.array(_to_int64(ticks, 0) % 1_000)).view(column.type)


def to_decoded_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the column as one contiguous array without dictionary encoding."""
    column = to_contiguous_array(column)
    return column.dictionary_decode() if types.is_dictionary(column.type) else column


def is_repetitive(column: pa.Array) -> bool:
    """Return whether the column is dictionary-encoded or its first rows are mostly duplicates."""
    head = to_contiguous_array(column[:_REPETITION_PROBE_ROWS])
    return types.is_dictionary(column.type) or 2 * len(head.unique()) < len(head)


def factorise_column(column: pa.Array) -> tuple[pa.Array, Ints]:
    """Return the distinct values followed by a null, and each row's index into them.

    This lets a slow conversion run once per distinct value.
    """
    column = to_contiguous_array(column)
    if not types.is_dictionary(column.type) or len(column.dictionary) > len(column):
        column = to_decoded_array(column)
        if types.is_float16(column.type):
            column = column.cast(pa.float32())
        column = column.dictionary_encode()
    values = column.dictionary
    indices = _to_int64(column.indices, len(values))
    return pa.concat_arrays([values, pa.nulls(1, values.type)]), indices


def truncate_text(column: pa.Array, max_length: int = MAX_TEXT_LENGTH) -> pa.Array:
    """Truncate strings to `max_length` characters; return any other column unchanged."""
    if not _has_long_text(column):
        return column
    return pc.utf8_slice_codeunits(column, 0, max_length)


def truncate_non_list_text(column: pa.Array, max_length: int = MAX_TEXT_LENGTH) -> pa.Array:
    """Apply `truncate_text`, except to strings that start like a list of numbers."""
    if not _has_long_text(column):
        return column
    is_list = pc.match_substring_regex(column, _LIST_START)
    return pc.if_else(is_list, column, truncate_text(column, max_length))


def measure_longest_list_text(column: pa.Array) -> int:
    """Return the byte length of the longest list-like string over `MAX_TEXT_LENGTH`, or 0."""
    if not _has_long_text(column):
        return 0
    lists = column.filter(pc.match_substring_regex(column, _LIST_START))
    return pc.max(pc.binary_length(lists)).as_py() if _has_long_text(lists) else 0


def _has_long_text(column: pa.Array) -> bool:
    """Return whether `column` holds a string of more than `MAX_TEXT_LENGTH` bytes."""
    if not (types.is_string(column.type) or types.is_large_string(column.type)):
        return False
    return (pc.max(pc.binary_length(column)).as_py() or 0) > MAX_TEXT_LENGTH


def to_microseconds(column: pa.Array) -> Floats:
    """Convert dates (since 1970), times (since midnight) or durations; null becomes NaN.

    Microseconds are Spark's finest resolution.
    """
    data_type = column.type
    ticks = column.view(pa.int32() if data_type.bit_width == 32 else pa.int64())
    counts = _to_int64(ticks, 0)
    if types.is_date32(data_type):
        values = counts * 86_400e6
    elif (unit := getattr(data_type, "unit", "ms")) == "ns":
        values = (counts // 1_000).astype(np.float64)
    else:
        values = counts * float(_MICROSECONDS_PER_UNIT[unit])
    if column.null_count:
        values[column.is_null().to_numpy(zero_copy_only=False)] = np.nan
    return values


def to_floats(column: pa.Array) -> Floats:
    """Convert a numeric column to a read-only float32 or float64 array, with NaN for null."""
    if types.is_decimal(column.type):
        # Arrow's direct cast can miss the nearest double; its parser never does.
        column = column.cast(pa.string())
    if types.is_integer(column.type) and not column.null_count:
        return column.to_numpy().astype(np.float64)  # Arrow's cast has a high fixed cost
    if column.type not in (pa.float32(), pa.float64()):
        column = column.cast(pa.float64(), safe=False)
    return column.to_numpy(zero_copy_only=False)


def replace_non_finite(values: Floats) -> None:
    """Replace infinities and all NaN bit patterns with the canonical NaN, in place."""
    finite = np.isfinite(values)
    if not finite.all():
        values[~finite] = np.nan


class CsrVectors(NamedTuple):
    """A column of dense or sparse vectors in compressed sparse row form."""

    sizes: Ints
    """Each vector's width; -1 for a null."""
    offsets: Ints
    """Row i holds the entries from `offsets[i]` up to `offsets[i + 1]`."""
    values: Floats
    indices: Ints | None
    """Each entry's index in its vector; None if all vectors are dense."""

    def get_dense_matrix(self) -> Floats | None:
        """Return a (rows, width) view if all vectors are dense and of equal width, else None."""
        if self.indices is None and len(self.sizes) and 0 < self.sizes.min() == self.sizes.max():
            return self.values.reshape(len(self.sizes), -1)
        return None

    def compute_entry_coordinates(self) -> tuple[Ints, Ints]:
        """Return the row index and the index within the vector of every stored entry."""
        rows = np.repeat(np.arange(len(self.sizes)), np.diff(self.offsets))
        if self.indices is not None:
            return rows, self.indices
        return rows, np.arange(len(rows)) - self.offsets[rows]


def to_csr_vectors(column: pa.Array) -> CsrVectors:
    """Convert a column of arrays or Spark vectors, in memory linear in the stored entries."""
    if not types.is_struct(column.type):
        sizes = _to_int64(pc.list_value_length(column), -1)
        entry_counts = np.maximum(sizes, 0)
        offsets = np.append(0, np.cumsum(entry_counts))
        return CsrVectors(sizes, offsets, to_floats(column.flatten()), None)
    vector_type, size, indices, entries = column.flatten()
    dense = to_csr_vectors(entries)
    if not (is_sparse := _to_int64(vector_type, 1) == 0).any():
        return dense
    entry_indices = _to_int64(indices.filter(is_sparse).flatten(), 0)
    if not is_sparse.all():
        sparse_indices, entry_indices = entry_indices, dense.compute_entry_coordinates()[1]
        entry_indices[np.repeat(is_sparse, np.diff(dense.offsets))] = sparse_indices
    return dense._replace(
        sizes=np.where(is_sparse, _to_int64(size, -1), dense.sizes), indices=entry_indices
    )


def _to_int64(column: pa.Array, null_value: int) -> Ints:
    """Convert to a NumPy int64 array, with `null_value` for null."""
    column = column.cast(pa.int64())
    return (column.fill_null(null_value) if column.null_count else column).to_numpy()
