"""A join on unique keys, planned by Spark."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from ensemble_lib.engines.base import RepeatedKeyError
from ensemble_lib.engines.spark.spark_errors import unwrap_executor_errors
from ensemble_lib.engines.spark.spark_table import get_column

_LOOKUP_KEY, _ROW_INDEX = "__lookup_key", "__row_index"


def join_frames(
    frame: DataFrame, key: str, lookup: DataFrame | None, name: str, keep_order: bool
) -> DataFrame:
    """As `Engine.join_by_key`, but without the test for repeated keys."""
    if lookup is None:
        return frame.withColumn(name, sql.lit(None).cast("int"))
    lookup = lookup.toDF(_LOOKUP_KEY, name).withColumn(name, sql.nvl(sql.col(name), sql.lit(-1)))
    if keep_order:
        # The rows are computed again for the caller, after the lookup's files may be replaced.
        lookup = lookup.localCheckpoint()
        frame = frame.withColumn(_ROW_INDEX, sql.monotonically_increasing_id())
    joined = frame.join(lookup, get_column(key) == sql.col(_LOOKUP_KEY), "left")
    return (joined.orderBy(_ROW_INDEX) if keep_order else joined).drop(_LOOKUP_KEY, _ROW_INDEX)


def require_unique_keys(frame: DataFrame, key: str, is_lookup: bool) -> None:
    """Raise RepeatedKeyError if two rows of `frame` have the same non-null `key`."""
    counts = frame.select(get_column(key).alias("key")).where("key IS NOT NULL").groupBy("key")
    with unwrap_executor_errors():
        repeated = counts.count().where("count > 1").first()
    if repeated is not None:
        raise RepeatedKeyError(repeated["key"], is_lookup)
