"""Parquet timestamps, durations and all-null columns that Spark reads as plain integers."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.types import (
    ArrayType,
    DataType,
    IntegerType,
    LongType,
    MapType,
    StructField,
    StructType,
)

from ensemble_lib.engines.spark.context import try_set_conf
from ensemble_lib.engines.spark.parquet_footers import Footer, read_footers
from ensemble_lib.engines.spark.spark_table import get_column, select_columns, union_frames
from ensemble_lib.engines.store import Location

_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9}
_Converter = Callable[[Column], Column]


def load_parquet(
    spark: SparkSession, files: list[Location], load: Callable[[list[Location]], DataFrame]
) -> DataFrame:
    """Load `files` in groups of equal time units, convert them to microseconds and union them.

    If a file has nanosecond timestamps, this sets `nanosAsLong` for the rest of the session.
    """
    footers = read_footers(spark, files)
    groups: dict[Footer, list[Location]] = {}
    for file, footer in zip(files, footers, strict=True):
        misread = (entry for entry in footer if any(leaf is not None for _, leaf in entry.leaves))
        groups.setdefault(tuple(misread), []).append(file)
    leaf_types = (leaf for footer in groups for entry in footer for _, leaf in entry.leaves)
    if any(leaf is not None and pa.types.is_timestamp(leaf) for leaf in leaf_types):
        try_set_conf(spark, "spark.sql.legacy.parquet.nanosAsLong", "true")
    frames = [_convert_columns(load(group), footer) for footer, group in groups.items()]
    if len(frames) == 1:
        return _cast_void_to_integer(frames[0]) if any(groups) else frames[0]
    union = union_frames(frames)
    # The columns in the order in which the files introduce them, and then the partition keys.
    names = dict.fromkeys(entry.name.lower() for footer in footers for entry in footer)
    ranks = {name: rank for rank, name in enumerate(names)}
    ordered = sorted(union.columns, key=lambda name: ranks.get(name.lower(), len(ranks)))
    return _cast_void_to_integer(select_columns(union, ordered))


def _convert_columns(frame: DataFrame, footer: Footer) -> DataFrame:
    """Convert the integer leaves that `footer` lists to timestamps, intervals or untyped nulls."""
    if not footer:
        return frame
    leaves = {entry.name.lower(): (leaf for _, leaf in entry.leaves) for entry in footer}

    def convert_column(field: StructField) -> Column:
        convert = _build_converter(field.dataType, leaves.get(field.name.lower(), iter(())))
        value = get_column(field.name)
        return convert(value).alias(field.name, metadata=field.metadata) if convert else value

    return frame.select(*map(convert_column, frame.schema))


def _build_converter(
    spark_type: DataType, leaf_types: Iterator[pa.DataType | None]
) -> _Converter | None:
    """Return a function that converts a column of `spark_type`; None if no leaf needs it."""
    if isinstance(spark_type, ArrayType):
        convert = _build_converter(spark_type.elementType, leaf_types)
        return None if convert is None else partial(sql.transform, f=convert)
    if isinstance(spark_type, MapType):
        entry_type = StructType().add("key", spark_type.keyType).add("value", spark_type.valueType)
        convert = _build_converter(ArrayType(entry_type), leaf_types)
        return convert and (lambda value: sql.map_from_entries(convert(sql.map_entries(value))))
    if isinstance(spark_type, StructType):
        converters = {f.name: _build_converter(f.dataType, leaf_types) for f in spark_type}

        def convert_struct(struct: Column) -> Column:
            fields = (
                (convert(struct[name]) if convert else struct[name]).alias(name)
                for name, convert in converters.items()
            )
            return sql.when(struct.isNotNull(), sql.struct(*fields))

        return convert_struct if any(converters.values()) else None
    if (leaf_type := next(leaf_types, None)) is None:
        return None
    if pa.types.is_null(leaf_type):
        return (lambda _: sql.lit(None)) if spark_type == IntegerType() else None
    # A file with Spark's own schema in its footer has its durations typed already.
    return (lambda ticks: _convert_ticks(ticks, leaf_type)) if spark_type == LongType() else None


def _convert_ticks(ticks: Column, leaf_type: pa.DataType) -> Column:
    """Floor ticks of `leaf_type`'s unit to timestamps or intervals, in whole microseconds."""
    microseconds = ticks.cast("decimal(25, 0)") * _NANOSECONDS[leaf_type.unit] / 1000
    microseconds = sql.floor(microseconds).cast("long")
    interval = sql.expr("INTERVAL '0.000001' SECOND") * microseconds
    if pa.types.is_duration(leaf_type):
        return interval.cast("interval day to second")
    if leaf_type.tz:
        return sql.timestamp_micros(microseconds)
    return sql.expr("TIMESTAMP_NTZ '1970-01-01'") + interval


def _cast_void_to_integer(frame: DataFrame) -> DataFrame:
    """Cast columns that are untyped in all files back to integer, which Spark can write."""
    original = frame.schema
    typed = re.sub(r'(?<=ype":)"void"', '"integer"', original.json())
    fields = zip(original, StructType.fromJson(json.loads(typed)), strict=True)
    casts = {new.name: get_column(new.name).cast(new.dataType) for old, new in fields if old != new}
    return frame.withColumns(casts) if casts else frame
