"""A DataFrame as a table. Summarising and extending need only what Spark Connect offers too."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import chain
from typing import Any

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import StructType

from ensemble_lib.core.quoting import quote_identifier
from ensemble_lib.core.shuffle import Shuffle
from ensemble_lib.core.tables import BATCH_BYTES, BatchFunction, Summary, rebatch_rows
from ensemble_lib.engines.base import unify_schemas
from ensemble_lib.engines.rows import Batches, EngineRows
from ensemble_lib.engines.spark import writing
from ensemble_lib.engines.spark.connect import estimate_source_bytes
from ensemble_lib.engines.spark.context import (
    analyse_plan,
    get_conf,
    get_local_core_count,
    is_classic,
    override_conf,
    use_job_description,
)
from ensemble_lib.engines.spark.hadoop_store import create_literal_path_reader, get_file_metadata
from ensemble_lib.engines.spark.spark_errors import unwrap_executor_errors
from ensemble_lib.engines.spark.spark_shuffle import run_spark_shuffle
from ensemble_lib.engines.spark.spark_tasks import (
    PICKLE_SCHEMA,
    iter_unpickled,
    pickle_to_batch,
    unpickle_chunks,
)
from ensemble_lib.engines.spark.spark_types import (
    cast_columns,
    convert_to_arrow_type,
    is_fixed_width,
    replace_month_intervals,
    to_spark_schema,
)
from ensemble_lib.engines.store import Location

MAX_SUMMARY_TASKS = 2_048
"""Bounds the tasks of a pass; beyond it, one task summarises several partitions."""
MERGE_TASK_COUNTS = (32, 4)
"""The task count at each level of the merge tree. The driver merges the last level's results."""
SMALL_BYTES = 64 << 20
"""Input of up to this size is written as one CSV file, in input order."""
_BATCH_BYTES_SETTING = "spark.sql.execution.arrow.maxBytesPerBatch"


def get_column(name: str) -> Column:
    """Return the column of exactly this name, which may contain dots or backticks."""
    return sql.col(quote_identifier(name))


def select_columns(frame: DataFrame, names: Iterable[str]) -> DataFrame:
    """Select the columns of exactly these `names`, which may contain dots or backticks."""
    return frame.select(*map(get_column, names))


def union_frames(frames: Sequence[DataFrame]) -> DataFrame:
    """Union `frames` by column name; raise InputError if a column's types conflict."""
    if len(frames) > 1:
        unify_schemas([SparkTable(frame).schema for frame in frames])
    return reduce(lambda left, right: left.unionByName(right, allowMissingColumns=True), frames)


@contextmanager
def disable_batch_byte_limit(frame: DataFrame) -> Iterator[None]:
    """Stop Spark 4 from measuring a batch after each row, which doubles the cost of sending it.

    Applies only to small fixed-width rows, whose batches are bounded by the row count alone.
    """
    spark = frame.sparkSession
    has_fixed_width = all(map(is_fixed_width, SparkTable(frame).schema.types))
    max_batch_rows = int(get_conf(spark, "spark.sql.execution.arrow.maxRecordsPerBatch") or 0)
    is_small = 0 < 8 * len(frame.columns) * max_batch_rows <= 2 * BATCH_BYTES
    can_disable = (
        has_fixed_width
        and is_small
        and get_conf(spark, _BATCH_BYTES_SETTING, only_if_set=True) is None
    )
    with override_conf(spark, {_BATCH_BYTES_SETTING: str(2**31 - 1)} if can_disable else {}):
        yield


@dataclass(frozen=True)
class SparkTable(EngineRows):
    """A DataFrame's rows."""

    frame: DataFrame

    @cached_property
    def schema(self) -> pa.Schema:
        """The Arrow schema, with each field's metadata keys, which mark partition keys."""
        return pa.schema(
            pa.field(
                f.name,
                convert_to_arrow_type(f.dataType),
                metadata=dict.fromkeys(f.metadata, "") or None,
            )
            for f in self.frame.schema
        )

    def summarise(
        self,
        columns: Sequence[str],
        summarise: Callable[[Iterator[pa.RecordBatch]], Summary],
        merge: Callable[[Summary, Summary], Summary],
    ) -> Summary | None:
        """Summarise `columns` in one Spark action, merging as a tree; None without rows."""
        names = list(columns)

        def summarise_partition(batches: Batches) -> Batches:
            rows = rebatch_rows(batch.rename_columns(names) for batch in batches)
            if (first := next(rows, None)) is not None:
                yield pickle_to_batch(summarise(chain([first], rows)))

        def merge_partition(batches: Batches) -> Batches:
            summaries = iter_unpickled(batches)
            if (first := next(summaries, None)) is not None:
                yield pickle_to_batch(reduce(merge, summaries, first))

        spark = self.frame.sparkSession
        selected = _select_by_position(self.frame, names)
        cores = get_local_core_count(spark)
        task_count = max(MERGE_TASK_COUNTS[-1] // cores, 1) * cores if cores else MAX_SUMMARY_TASKS
        summaries = selected.coalesce(task_count).mapInArrow(summarise_partition, PICKLE_SCHEMA)
        for merge_task_count in (count for count in MERGE_TASK_COUNTS if count < task_count):
            shuffled = summaries.repartition(merge_task_count).select(sql.explode("pickled"))
            summaries = shuffled.mapInArrow(merge_partition, PICKLE_SCHEMA)
        with (
            use_job_description(spark, "summarise"),
            unwrap_executor_errors(),
            disable_batch_byte_limit(selected),
        ):
            rows = summaries.collect()
        return reduce(merge, (unpickle_chunks(row[0]) for row in rows)) if rows else None

    def run_shuffle(self, shuffle: Shuffle) -> dict[Any, Any]:
        selected, spark = _select_by_position(self.frame, shuffle.columns), self.frame.sparkSession
        # Few, long map tasks emit few values for each key.
        cores = get_local_core_count(spark)
        with unwrap_executor_errors(), disable_batch_byte_limit(selected):
            return run_spark_shuffle(selected.coalesce(cores or MAX_SUMMARY_TASKS), shuffle)

    def count(self) -> int:
        return self.frame.count()

    def select(self, names: Mapping[str, str]) -> "SparkTable":
        return SparkTable(select_columns(self.frame, names.values()).toDF(*names))

    def extend(
        self,
        columns: Sequence[str],
        function: BatchFunction,
        schema: pa.Schema,
        keep: Mapping[str, str],
    ) -> "SparkTable":
        """As `Rows.extend`. Kept columns keep their exact types, even those that Arrow lacks."""
        kept_names = list(dict.fromkeys(keep.values()))  # Spark cannot read back two of one name
        sent_names = list(dict.fromkeys([*kept_names, *columns]))
        original, numbered = self._select_transferable(sent_names)
        input_indices, kept_indices = (
            [sent_names.index(name) for name in names] for names in (columns, kept_names)
        )
        fields = [*(numbered.schema[index] for index in kept_indices), *to_spark_schema(schema)]
        names, features = [field.name for field in fields], list(columns)

        def extend_batches(batches: Batches) -> Batches:
            for batch in rebatch_rows(batches):
                computed = function(batch.select(input_indices).rename_columns(features))
                yield pa.record_batch(batch.select(kept_indices).columns + computed.columns, names)

        extended = numbered.mapInArrow(extend_batches, StructType(fields))
        restored = cast_columns(extended, [original.schema[index] for index in kept_indices])
        source_names = {new: names[kept_names.index(old)] for new, old in keep.items()}
        return SparkTable(restored).select(source_names | {name: name for name in schema.names})

    def map(
        self,
        columns: Sequence[str],
        function: Callable[[pa.RecordBatch], Iterable[pa.RecordBatch]],
        schema: pa.Schema,
    ) -> "SparkTable":
        """Return a lazy table of the batches that `function` yields for batches of `columns`."""
        output_schema = to_spark_schema(
            pa.schema(f.with_name(f"c{i}") for i, f in enumerate(schema))
        )
        transfer_schema = pa.schema(
            (f.name, convert_to_arrow_type(f.dataType)) for f in output_schema
        )
        names = list(columns)

        def map_batches(batches: Batches) -> Batches:
            for batch in rebatch_rows(batches):
                for output in function(batch.rename_columns(names)):
                    yield output.rename_columns(transfer_schema.names).cast(
                        transfer_schema, safe=False
                    )

        return SparkTable(
            self._select_transferable(names)[1]
            .mapInArrow(map_batches, output_schema)
            .toDF(*schema.names)
        )

    def iter_batches(self) -> Batches:
        """Stream all rows to the driver in order, one partition at a time."""

        def pickle_batches(batches: Batches) -> Batches:
            return map(pickle_to_batch, rebatch_rows(batches))

        rows = (
            self._select_transferable(self.frame.columns)[1]
            .mapInArrow(pickle_batches, PICKLE_SCHEMA)
            .toLocalIterator()
        )
        return (unpickle_chunks(row[0]).rename_columns(self.frame.columns) for row in rows)

    def write_parquet(self, directory: Location) -> "SparkTable":
        writing.write_parquet(self.frame, directory)
        reader = create_literal_path_reader(self.frame.sparkSession).schema(self.frame.schema)
        return _ParquetTable(reader.parquet(directory.uri))

    def detach_from_job(self) -> "SparkTable":
        """Return this table, which stays lazy: it is valid for as long as the session."""
        return self

    def sort_by_input_order(self) -> "SparkTable":
        """Sort by file name and row position; Spark's own order takes the largest file first."""
        if not self.fits_one_file():
            return self
        # Unity Catalog refuses `input_file_name`; a union or a view has no file metadata.
        for get_path in (partial(get_file_metadata, self.frame, "file_path"), sql.input_file_name):
            with suppress(AnalysisException):
                keys = {"__file": get_path(), "__row": sql.monotonically_increasing_id()}
                keyed = analyse_plan(self.frame.withColumns(keys))
                return SparkTable(keyed.coalesce(1).sortWithinPartitions(*keys).drop(*keys))
        return self  # a row of a join has no one file, and a join has no order

    def fits_one_file(self) -> bool:
        """Compare Spark's size estimates of the sources with the limit, without running a job."""
        if not is_classic(self.frame.sparkSession):
            return estimate_source_bytes(self.frame) <= SMALL_BYTES
        sources = self.frame._jdf.queryExecution().optimizedPlan().collectLeaves()
        sizes = (sources.apply(index).stats().sizeInBytes() for index in range(sources.size()))
        return sum(int(str(size)) for size in sizes) <= SMALL_BYTES

    def write_csv(self, directory: Location) -> None:
        writing.write_csv(self.frame, directory)

    def _select_transferable(self, columns: Sequence[str]) -> tuple[DataFrame, DataFrame]:
        """Return `columns` as c0, c1, … twice: in their own types, and in types for Arrow."""
        original = _select_by_position(self.frame, columns)
        return original, cast_columns(original, replace_month_intervals(original.schema).fields)


class _ParquetTable(SparkTable):
    """A table that reads plain Parquet files."""

    def count(self) -> int:
        """Collect each task's count directly, which avoids a shuffle and its planning."""
        if not is_classic(self.frame.sparkSession):
            return super().count()
        return self.frame.select()._jdf.queryExecution().toRdd().count()


def _select_by_position(frame: DataFrame, names: Sequence[str]) -> DataFrame:
    """Select `names` as c0, c1, …: `mapInArrow` fails on dots, backticks and duplicate names."""
    selected = select_columns(frame, names)
    return selected.toDF(*(f"c{index}" for index in range(len(names))))
