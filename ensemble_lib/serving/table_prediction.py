"""Assignment of a table of any library, with the results appended in that library's type."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ensemble_lib.api.table_conversion import InputData
from ensemble_lib.core.errors import InputError
from ensemble_lib.io.arrow_frames import is_from_library, make_unique_name
from ensemble_lib.preprocessing.features.candidate_columns import find_columns

if TYPE_CHECKING:
    from ensemble_lib.serving.loaded_model import LoadedModel

_RESULT_COLUMN = "__ensemble_result"


def predict_table(model: "LoadedModel", table: Any, schema: pa.Schema) -> Any:
    """Return `table` with the result columns of `schema`."""
    data = convert_table(table, model.columns)
    if data.table is None:
        return _predict_spark_frame(model, data.value, schema)
    columns = data.value.column_names if data.kind == "Arrow" else data.value.columns
    kept = _name_kept_columns(list(map(str, columns)), schema)
    renamed = {old: new for new, old in kept.items() if new != old}
    results = model._assign_table(data.table, schema)
    return data.append_results(results, kept, renamed)


def convert_table(table: Any, columns: Sequence[str]) -> InputData:
    """Wrap `table`, of which only `columns` need be converted; raise InputError for a non-table."""
    if isinstance(table, Mapping):
        raise InputError("`predict` takes a table or a list of dicts; `predict_one` takes a dict.")
    if isinstance(table, str | os.PathLike):
        raise InputError("`predict` takes a table, got a path; `ensemble_lib.predict` reads files.")
    if is_from_library(table, "pandas") and set(columns) <= set(getattr(table, "columns", ())):
        from ensemble_lib.io.frames import convert_pandas_frame

        return InputData("pandas", table, convert_pandas_frame(table, columns))
    return InputData.from_value(table)


def _name_kept_columns(names: Sequence[str], schema: pa.Schema) -> dict[str, str]:
    """Map output name to input name; a result's name gets the prefix `input_`, as in a job."""
    if len(set(names)) < len(names):
        find_columns(names, names)  # raises for the duplicate name
    kept: dict[str, str] = {}
    for name in names:
        reserved = [*schema.names, *names, *kept] if name.lower() in schema.names else []
        kept[make_unique_name(name, reserved, "input_")] = name
    return kept


def _predict_spark_frame(model: "LoadedModel", frame: Any, schema: pa.Schema) -> Any:
    """Append the result columns lazily, which also suits a stream."""
    from ensemble_lib.engines.spark.spark_table import SparkTable, get_column, select_columns
    from ensemble_lib.ml.batch_udf import append_struct_column

    inputs = find_columns(model.columns, frame.columns)
    model._model.encoder.resolve_columns(SparkTable(select_columns(frame, inputs)).schema)
    assign = partial(model._assign_batch, schema=schema)
    extended = append_struct_column(frame, _RESULT_COLUMN, inputs, assign, schema)
    for new, old in _name_kept_columns(frame.columns, schema).items():
        extended = extended if new == old else extended.withColumnRenamed(old, new)
    added = (get_column(_RESULT_COLUMN)[name].alias(name) for name in schema.names)
    return extended.select("*", *added).drop(_RESULT_COLUMN)
