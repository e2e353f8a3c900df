"""A function of Arrow batches as a Spark column.

Unlike `mapInArrow`, a column leaves the rest of a user's DataFrame unchanged: references such as
`frame.x`, watermarks, and the pruning of columns and partitions all keep working.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import UserDefinedType

from ensemble_lib.core.arrow_values import get_content_kind
from ensemble_lib.core.tables import BatchFunction, rebatch_rows
from ensemble_lib.engines.spark.spark_table import SparkTable, get_column, select_columns

_BARRIER_COLUMN = "__ensemble_once"


def append_struct_column(
    frame: DataFrame,
    name: str,
    inputs: Sequence[str],
    function: BatchFunction,
    result_schema: pa.Schema,
) -> DataFrame:
    """Append the struct `name`: the `result_schema` columns of `function` applied to `inputs`."""
    # Spark 4.3 feeds a UDF directly from a columnar scan, which is slower and fails on vectors.
    # An argument exploded from a one-element array separates the two, and keeps the row order.
    separated = frame.withColumn(_BARRIER_COLUMN, sql.explode(sql.array(sql.lit(True))))
    features = select_columns(frame, inputs)
    result = _build_udf_column(features, function, result_schema)
    return separated.withColumn(name, result).drop(_BARRIER_COLUMN)


def _build_udf_column(
    features: DataFrame, function: BatchFunction, result_schema: pa.Schema
) -> Column:
    """Return a UDF call on the columns of `features`, with `_BARRIER_COLUMN` as last argument."""
    schema, result_type = SparkTable(features).schema, from_arrow_type(pa.struct(result_schema))
    arguments = [
        sql.unwrap_udt(get_column(field.name))
        if isinstance(field.dataType, UserDefinedType)
        else get_column(field.name)
        for field in features.schema
    ]
    arguments.append(get_column(_BARRIER_COLUMN))

    def apply_function(
        chunks: Iterator[Any], to_arrow: Callable[[Any, pa.DataType], pa.Array]
    ) -> Iterator[Any]:
        batches = (
            pa.record_batch(list(map(to_arrow, chunk[:-1], schema.types)), schema.names)
            for chunk in chunks
        )
        return (function(batch).select(result_schema.names) for batch in rebatch_rows(batches))

    def map_arrow_chunks(chunks: Iterator[tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
        for batch in apply_function(chunks, lambda values, _: values):
            yield batch.to_struct_array()

    def map_pandas_chunks(chunks: Iterator[tuple[pd.Series, ...]]) -> Iterator[pd.DataFrame]:
        for batch in apply_function(chunks, _convert_to_arrow):
            yield batch.to_pandas()

    if hasattr(sql, "arrow_udf"):  # since pyspark 4.1
        udf = sql.arrow_udf(map_arrow_chunks, result_type)  # type: ignore[call-overload]
    else:
        udf = sql.pandas_udf(map_pandas_chunks, result_type)  # type: ignore[call-overload]
    return udf(*arguments)


def _convert_to_arrow(values: pd.Series | pd.DataFrame, data_type: pa.DataType) -> pa.Array:
    """Convert one argument of a pandas UDF, which passes a struct column as a DataFrame."""
    if isinstance(values, pd.DataFrame):
        fields = {
            field.name: _convert_to_arrow(values[field.name], field.type) for field in data_type
        }
        # A vector's `type` is null only if the vector is null; other structs need no mask.
        mask = fields["type"].is_null() if get_content_kind(data_type) == "vector" else None
        return pa.StructArray.from_arrays(fields.values(), list(fields), mask=mask)
    return pa.array(values, data_type, from_pandas=True, safe=False)
