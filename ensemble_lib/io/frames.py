"""pandas frames, and the named levels of their index, as Arrow tables."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ensemble_lib.core.arrays import Ints
from ensemble_lib.core.arrow_values import get_content_kind
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.io.arrow_frames import (
    get_pandas_index_columns,
    make_unique_name,
    normalize_table,
    read_arrow_frame,
)
from ensemble_lib.io.matrices import VECTOR_COLUMN, build_positional_names
from ensemble_lib.model.assignment.assigner import MAX_SMALL_BATCH_ROWS
from ensemble_lib.model.label_model import AnyModel
from ensemble_lib.model.record_assignment import assign_records
from ensemble_lib.preprocessing.features.candidate_columns import CATEGORY_KEY, select_columns
from ensemble_lib.preprocessing.features.coders import MAX_LEVELS

_KEY_PREFIX = "index_"
_CELL_TYPES = (str, int, float, date)


def has_column_names(data: Any) -> bool:
    """Return True for a pandas frame with a string column name; any other counts as a matrix."""
    return isinstance(data, pd.DataFrame) and any(isinstance(name, str) for name in data.columns)


def predict_small_frame(model: AnyModel, data: Any) -> Ints | None:
    """Return the clusters, -1 for none, of a pandas frame of few rows, by reading it as records.

    Returns None if `data` needs the conversion to Arrow, which costs more for each column than
    assigning a row does. That route also reports invalid input.
    """
    if not isinstance(data, pd.DataFrame) or not 0 < len(data) <= MAX_SMALL_BATCH_ROWS:
        return None
    names, columns = data.columns.tolist(), model.encoder.columns
    if not (data.columns.is_unique and set(columns) <= set(names)):
        return None
    # A Python float loses the precision at which a narrow float is formatted and compared.
    if any(
        dtype.kind == "f" and getattr(dtype, "itemsize", 0) != 8 for dtype in data.dtypes.tolist()
    ):
        return None
    records = [dict(zip(names, row, strict=True)) for row in data.to_numpy(object).tolist()]
    for name in columns:
        # A column of mixed types is read as text.
        cell_types = {type(record[name]) for record in records} - {type(None), type(pd.NA)}
        if len(cell_types) > 1 or not all(issubclass(kind, _CELL_TYPES) for kind in cell_types):
            return None
    try:
        clusters = [result["cluster"] for result in assign_records(model, records)]
    except InputError:
        return None
    return np.array([-1 if cluster is None else cluster for cluster in clusters], np.int32)


def read_named_table(data: Any) -> pa.Table | None:
    """Read a Polars frame or Arrow stream without a stored pandas index; else None."""
    if (table := read_arrow_frame(data)) is None:
        return None
    return table.drop_columns(get_pandas_index_columns(table.schema))


def convert_to_frame(data: Any) -> pd.DataFrame | None:
    """Return a column of vectors, or a matrix with non-numeric cells, as a frame; else None."""
    if isinstance(data, pd.Series) or (isinstance(data, np.ndarray) and data.ndim == 1):
        series = pd.Series(data)
        first = next(iter(series.dropna()), None)
        is_vector_text = isinstance(first, str) and first.lstrip().startswith("[")
        name = series.name if isinstance(series.name, str) else VECTOR_COLUMN
        return series.to_frame(name) if is_vector_text or contains_vectors(series) else None
    if isinstance(data, list | tuple) and len(data) and isinstance(data[0], list | tuple):
        data = np.array(data, object) if any(isinstance(cell, str) for cell in data[0]) else data
    if isinstance(data, np.ndarray) and data.ndim == 2 and data.dtype.kind in "OUTmM":
        data = pd.DataFrame(data)
    if not isinstance(data, pd.DataFrame) or not data.size:
        return None
    frame = data.infer_objects()
    if all(dtype.kind in "biufc" for dtype in frame.dtypes):
        return None
    # scikit-learn has its own error for a cell that is a dict.
    if any(isinstance(cell, dict) for cell in frame.iloc[0]):
        return None
    return frame.set_axis(build_positional_names(frame.shape[1]), axis=1)


def convert_pandas_frame(
    frame: pd.DataFrame, column_names: Sequence[str] | None = None
) -> pa.Table:
    """Return the columns in `column_names` (default: all) as an Arrow table, without the index.

    Categoricals with few levels are marked in their field metadata.
    """
    selected = [
        (str(label), series)
        for label, series in frame.items()
        if column_names is None or str(label) in column_names
    ]
    columns = [convert_series(series) for _, series in selected]
    fields = [
        pa.field(
            name,
            column.type,
            metadata={CATEGORY_KEY: ""} if _has_few_levels(series) else None,
        )
        for (name, series), column in zip(selected, columns, strict=True)
    ]
    return normalize_table(pa.table(columns, schema=pa.schema(fields)))


class KeyedTable(NamedTuple):
    """A converted frame whose named index levels have become key columns."""

    table: pa.Table
    key_columns: dict[int, str]
    """The column of each named index level, by level number."""


def convert_with_index(frame: pd.DataFrame) -> KeyedTable:
    """Convert the named index levels, then the columns; a level equal to its column only once."""
    table, key_columns, inserted_count = convert_pandas_frame(frame), {}, 0
    for level, name in enumerate(frame.index.names):
        if name is None:
            continue
        values = _convert_level(frame.index.get_level_values(level))
        duplicates = table.schema.get_all_field_indices(str(name))
        if any(table[index].equals(values) for index in duplicates):
            key_columns[level] = str(name)
            continue
        key_columns[level] = make_unique_name(str(name), table.column_names, _KEY_PREFIX)
        table = table.add_column(inserted_count, key_columns[level], values)
        inserted_count += 1
    return KeyedTable(table, key_columns)


def convert_pandas_on_spark(frame: Any) -> tuple[Any, dict[int, str]]:
    """Return a `pyspark.pandas` frame as a Spark DataFrame, and its key columns by index level."""
    used_names = list(map(str, frame.columns))
    level_columns: list[str] = []
    for name in frame.index.names:
        level_columns.append(make_unique_name(str(name), used_names + level_columns, _KEY_PREFIX))
    key_columns = {
        level: level_columns[level]
        for level, name in enumerate(frame.index.names)
        if name is not None
    }
    if not key_columns:
        return frame.to_spark(), {}
    unnamed = set(level_columns) - set(key_columns.values())
    return frame.to_spark(index_col=level_columns).drop(*unnamed), key_columns


def _convert_level(values: pd.Index) -> pa.ChunkedArray:
    """Return the values of one index level as an Arrow column; intervals become strings."""
    if isinstance(values.dtype, pd.IntervalDtype):  # only pandas reads its Arrow extension type
        values = values.astype("string")
    return convert_pandas_frame(pd.DataFrame({"level": values}))[0]


def add_declared_categories(settings: ColumnSettings, schema: pa.Schema) -> ColumnSettings:
    """Return `settings` with the unordered categories of numbers added to `categorical`."""
    selection = select_columns(schema, settings)
    declared = [
        name
        for name, source in selection.candidates.items()
        if pa.types.is_dictionary(source.type)
        and get_content_kind(source.type) == "number"
        and not (name in selection.roles or name in selection.orders)
    ]
    return replace(settings, categorical=(*settings.categorical, *declared))


def convert_series(series: pd.Series) -> pa.Array:
    """Return `series` as an Arrow array; values that Arrow cannot type become strings."""
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    elif isinstance(series.dtype, pd.CategoricalDtype):
        if series.cat.categories.inferred_type in ("interval", "period", "mixed", "mixed-integer"):
            names = list(dict.fromkeys(series.cat.categories.astype("string")))
            series = series.astype("string").astype(pd.CategoricalDtype(names, series.cat.ordered))
    elif isinstance(series.dtype, pd.PeriodDtype):
        series = series.dt.start_time
    elif contains_vectors(series):
        return _convert_vectors(series)
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # mixed objects are parsed later, like CSV text
        return pa.array(series.astype("string"), from_pandas=True)


def contains_vectors(series: pd.Series) -> bool:
    """Return True if the first non-null cell is a sequence of numbers or a Spark vector."""
    if series.dtype != object:
        return False
    first = next((cell for cell in series if not _is_null(cell)), None)
    if isinstance(first, list | tuple | np.ndarray):
        return all(isinstance(entry, Real) or entry is None for entry in first)
    return hasattr(first, "toArray")


def _convert_vectors(series: pd.Series) -> pa.Array:
    """Return a series of vectors as a list array, or as strings if a cell is not numeric."""
    try:
        return pa.array(series, from_pandas=True)
    except pa.ArrowException:  # cells of several types
        pass
    try:
        cells = (cell.toArray() if hasattr(cell, "toArray") else cell for cell in series)
        doubles = [None if _is_null(cell) else np.asarray(cell, float) for cell in cells]
        return pa.array(doubles, pa.large_list(pa.float64()))
    except (TypeError, ValueError):
        return pa.array(series.astype("string"), from_pandas=True)


def _is_null(cell: Any) -> bool:
    """Return True for a scalar missing value, and False for any sequence."""
    return pd.api.types.is_scalar(cell) and pd.isna(cell)


def _has_few_levels(series: pd.Series) -> bool:
    """Return True for a categorical with 2 to `MAX_LEVELS` levels, at most one per two rows.

    Text with more levels may have that dtype only to save memory, so its type is inferred.
    """
    if not isinstance(series.dtype, pd.CategoricalDtype):
        return False
    return 1 < series.nunique() <= min(MAX_LEVELS, len(series) / 2)
