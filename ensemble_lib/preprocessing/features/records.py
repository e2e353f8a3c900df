"""Reading of features from records: dicts of Python values, such as parsed JSON."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from ensemble_lib.core.arrow_values import get_content_kind
from ensemble_lib.core.errors import InputError
from ensemble_lib.preprocessing.features.candidate_columns import find_column, normalise_name
from ensemble_lib.preprocessing.features.coders import Coder, NumberCoder, VectorCoder

InputRecord = Mapping[Any, Any]
EncodedValue = tuple[Sequence[float], bool]
"""A feature's encoded columns, and whether the value is a level that the fit did not see."""

MAX_CACHED_VALUES = 2_048
"""For each feature."""
MAX_CACHED_LENGTH = 256
"""Characters of a cached value's `repr`."""
_SCALAR_TYPES = (str, int, float, Decimal, date, time, timedelta)
_CONVERSION_ERRORS = (ValueError, TypeError, OverflowError, pa.ArrowException)
_SCALAR_DESCRIPTION = "a string, a number or a boolean"
_EXPECTED_VALUES = {
    "tags": "a list of strings or a delimited string",
    "text": "a string",
    "cycle": "a time of day such as '13:45'",
}


class FeatureReader:
    """Encodes one feature of a record with its coder. It is thread-safe."""

    def __init__(self, coder: Coder) -> None:
        self._coder = coder
        self._missing_value: EncodedValue = (math.nan,) * len(coder.names), False
        self._encode_cached = lru_cache(MAX_CACHED_VALUES, typed=True)(
            # The text tells apart equal values that are different levels, such as 0.0 and -0.0.
            lambda value, _text: self._encode_value(value)
        )

    def __reduce__(self) -> tuple[type, tuple[Coder]]:
        """Omit the cache, which holds values of the records."""
        return FeatureReader, (self._coder,)

    def encode_record(self, record: InputRecord) -> EncodedValue:
        """Encode this feature of `record`; raise InputError if its value is invalid."""
        coder = self._coder
        value = get_record_value(record, coder.column, coder.path)
        if value is None:
            return self._missing_value
        try:
            if type(value) is not str and (encoded := coder.encode_python_value(value)) is not None:
                return encoded, False
            if isinstance(value, _SCALAR_TYPES) and len(text := repr(value)) <= MAX_CACHED_LENGTH:
                return self._encode_cached(value, text)
            return self._encode_value(value)
        except _CONVERSION_ERRORS:
            raise build_value_error(coder.name, _describe_expected_value(coder), value) from None

    def _encode_value(self, value: Any) -> EncodedValue:
        """Encode `value` directly if the coder can, and else as an Arrow column of one row."""
        coder = self._coder
        if (columns := coder.encode_python_value(value)) is not None:
            return columns, False
        column = _convert_value(value, coder.kind == "vector")
        if column.null_count:
            return self._missing_value
        if not coder.accepts_type(column.type):
            raise TypeError(f"{coder.name!r} does not accept {column.type}")
        encoded = np.empty((1, len(self._missing_value[0])))
        is_unseen = coder.encode_into(column, encoded)
        return encoded[0].tolist(), is_unseen is not None and bool(is_unseen[0])


def get_record_value(record: InputRecord, column: str, path: Sequence[str] = ()) -> Any:
    """Return the field `path` of `record[column]`, or None if a key is missing.

    Keys match as column names do. Raises InputError if they are ambiguous, or `path` leads into a
    value that is not a dict.
    """
    value = record[column] if column in record else _match_key(record, column)
    for key in path:
        if not isinstance(value, Mapping):
            if value is None or (isinstance(value, float) and math.isnan(value)):
                return None
            raise build_value_error(column, f"a dict with the field {'.'.join(path)!r}", value)
        value = value[key] if key in value else _match_key(value, key)
    return value


def convert_feature(record: InputRecord, coder: Coder) -> pa.Array:
    """Return the feature of `coder` in `record` as an array of one row, or raise InputError."""
    value = get_record_value(record, coder.column, coder.path)
    with suppress(*_CONVERSION_ERRORS):
        column = _convert_value(value, coder.kind == "vector")
        if coder.accepts_type(column.type):
            return column
    raise build_value_error(coder.name, _describe_expected_value(coder), value)


def _convert_value(value: Any, is_vector: bool = False) -> pa.Array:
    """Return `value` as an array of one row; NaN, NaT and `pandas.NA` become null.

    The entries of a list become floats if `is_vector`, and else strings if their types differ.
    """
    if hasattr(value, "toArray"):  # a Spark vector
        value = value.toArray()
    elif isinstance(value, np.datetime64):  # Arrow takes only some of its units
        value = value.astype("M8[us]").item()
    elif isinstance(value, Decimal) and not value.is_finite():
        value = None
    if isinstance(value, list | tuple | set | frozenset | np.ndarray):
        entries = value.tolist() if isinstance(value, np.ndarray) else list(value)
        if is_vector:
            # An array keeps its precision, at which it is compared with sentinels.
            is_typed = isinstance(value, np.ndarray) and value.dtype.kind == "f"
            return pa.array([value if is_typed else np.array(entries, np.float64)])
        if all(entry is None for entry in entries):
            return pa.array([entries], pa.list_(pa.string()))
        with suppress(pa.ArrowException, OverflowError):
            return pa.array([entries], from_pandas=True)
        if not all(entry is None or isinstance(entry, _SCALAR_TYPES) for entry in entries):
            raise TypeError("a list's entries must be scalars")
        return pa.array([[None if entry is None else str(entry) for entry in entries]])
    try:
        column = pa.array([value], from_pandas=True)
        return pa.nulls(1) if column.null_count else column
    except OverflowError:  # an integer of over 64 bits
        return pa.array([str(value)])


def convert_scalar(record: InputRecord, column: str) -> pa.Array:
    """Return `record[column]` as an array of one row; raise InputError unless it is a scalar."""
    value = get_record_value(record, column)
    with suppress(*_CONVERSION_ERRORS):
        if get_content_kind((array := _convert_value(value)).type) in ("number", "text", "empty"):
            return array
    raise build_value_error(column, _SCALAR_DESCRIPTION, value)


def build_value_error(name: str, expected: str, value: Any) -> InputError:
    """Build the error for an invalid `value` of the feature `name`."""
    found = reprlib.repr(value)
    if isinstance(value, list | tuple):
        found = f"a list of length {len(value):,}, {found}"
    return InputError(f"{name!r} must be {expected}, or null; got {' '.join(found.split())}.")


def _match_key(record: InputRecord, name: str) -> Any:
    """Return the value whose key differs from `name` in case or outer whitespace only, or None."""
    expected = normalise_name(name)
    keys = {str(key): key for key in record if normalise_name(str(key)) == expected}
    return record[keys[find_column(name, list(keys))]] if keys else None


def _describe_expected_value(coder: Coder) -> str:
    if isinstance(coder, VectorCoder):
        return f"a list of {coder.size:,} numbers"
    if not isinstance(coder, NumberCoder):
        return _EXPECTED_VALUES.get(coder.kind, _SCALAR_DESCRIPTION)
    if coder.dates:
        return "a date such as '2026-01-31'"
    return "a number of seconds or a duration such as 'PT1H30M'" if coder.durations else "a number"
