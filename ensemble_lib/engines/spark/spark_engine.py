"""The Spark engine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark import AccumulatorParam
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from ensemble_lib.core.errors import EnsembleError, UnexpectedError
from ensemble_lib.core.redaction import collect_secrets
from ensemble_lib.core.settings.output_settings import AssignmentSettings
from ensemble_lib.core.settings.read_settings import CATALOG_PREFIX
from ensemble_lib.core.tables import rebatch_rows
from ensemble_lib.engines.base import Accumulator, BlockSplitter, Engine, JoinOptions, Value
from ensemble_lib.engines.file_listing import FileListing
from ensemble_lib.engines.rows import Batches, Rows
from ensemble_lib.engines.spark import reading, spark_errors
from ensemble_lib.engines.spark.catalog import CatalogTable
from ensemble_lib.engines.spark.catalog_entry import list_table_directories
from ensemble_lib.engines.spark.context import (
    analyse_plan,
    is_classic,
    is_local,
    use_job_description,
)
from ensemble_lib.engines.spark.executors import check_executors
from ensemble_lib.engines.spark.key_join import join_frames, require_unique_keys
from ensemble_lib.engines.spark.locations import check_shared_directory, resolve_location
from ensemble_lib.engines.spark.spark_table import (
    SparkTable,
    disable_batch_byte_limit,
    select_columns,
)
from ensemble_lib.engines.spark.spark_tasks import create_task_runner
from ensemble_lib.engines.store import Location

MIN_ROWS_PER_TASK = 5_000
"""Bounds the task count when a single partition is repartitioned."""


class SparkEngine(Engine):
    name = "spark"
    is_distributed = True

    def __init__(self, spark: SparkSession) -> None:
        self.spark, self.runner = spark, create_task_runner(spark)

    def resolve_location(self, path: str) -> Location:
        return resolve_location(self.spark, path)

    def from_frame(self, frame: DataFrame) -> SparkTable:
        return SparkTable(frame)

    def to_frame(self, rows: Rows) -> DataFrame:
        table = rows.to_engine_rows()
        assert isinstance(table, SparkTable)
        return table.frame

    def from_arrow(self, table: pa.Table) -> Rows:
        """Return `table` as Spark rows, sent as Arrow IPC streams so that all types survive."""

        def deserialise_batches(batch: pa.RecordBatch, columns: Sequence[str]) -> Batches:
            for stream in batch[0].to_pylist():
                yield from (stored.select(list(columns)) for stored in pa.ipc.open_stream(stream))

        streams = [(_serialise_batch(batch),) for batch in rebatch_rows(table.to_batches())]
        frame = self.spark.createDataFrame(streams, "batch binary")
        return SparkTable(frame).derive(table.schema, deserialise_batches)

    def create_task_indices(self, count: int) -> SparkTable:
        return SparkTable(self.spark.range(count, numPartitions=count))

    def read_columnar(
        self, files: FileListing, file_format: str, options: Mapping[str, str]
    ) -> SparkTable:
        return SparkTable(reading.read_files(self.spark, files, file_format, options))

    def read_blocks(
        self, files: Sequence[Location], split: BlockSplitter, ordered: bool
    ) -> SparkTable:
        return SparkTable(reading.read_blocks(self.spark, files, split, ordered))

    def read_cells(self, files: FileListing, width: int, options: Mapping[str, str]) -> Rows:
        """Parse CSV with Spark's reader; return each row's file URI and `width` string cells."""
        return reading.read_cells(self.spark, files, width, options)

    def read_source(
        self, source: str, file_format: str | None, options: Mapping[str, str]
    ) -> SparkTable:
        """Read a catalog table, or load `source` with the connector `file_format`."""
        with reading.translate_read_errors(source):
            if source.startswith(CATALOG_PREFIX):
                name = source.removeprefix(CATALOG_PREFIX)
                return SparkTable(reading.read_catalog(self.spark, name, options))
            return SparkTable(
                analyse_plan(self.spark.read.options(**options).load(source, file_format))
            )

    def read_table_format(
        self, directory: Location, file_format: str, options: Mapping[str, str]
    ) -> SparkTable:
        """Read a Delta, Iceberg or Hudi table."""
        with reading.translate_read_errors(directory.uri):
            return SparkTable(
                reading.read_table_format(self.spark, directory, file_format, options)
            )

    def filter_rows(self, rows: Rows, condition: str) -> SparkTable:
        """Return the rows that meet the SQL `condition`; raise InputError now if it is invalid."""
        return SparkTable(reading.filter_rows(self.to_frame(rows), condition))

    def list_table_directories(self, source: str) -> list[Location]:
        """Return the directories that hold the files of the catalog table or view `source`."""
        return list_table_directories(self.spark, source.removeprefix(CATALOG_PREFIX))

    def get_output_table(self, settings: AssignmentSettings, source: str) -> CatalogTable | None:
        """Return the --output-table, or None if none is set. Raise if it is the input `source`."""
        return CatalogTable.from_settings(self.spark, settings, source)

    def create_accumulator(
        self, zero: Value, merge: Callable[[Value, Value], Value]
    ) -> Accumulator[Value] | None:
        if not is_classic(self.spark):
            return None
        # In a job's last stage Spark applies each task's update once, even after retries.
        return self.spark.sparkContext.accumulator(zero, _MergeParam(zero, merge))

    def join_by_key(
        self, rows: Rows, key: str, lookup: Rows | None, name: str, options: JoinOptions
    ) -> SparkTable:
        lookup_frame = None if lookup is None else self.to_frame(lookup)
        with use_job_description(self.spark, "match ids"):
            require_unique_keys(self.to_frame(rows.select({key: key})), key, is_lookup=False)
            if lookup_frame is not None and not options.is_lookup_unique:
                require_unique_keys(lookup_frame, lookup_frame.columns[0], is_lookup=True)
            joined = join_frames(self.to_frame(rows), key, lookup_frame, name, options.keep_order)
        return SparkTable(joined)

    def prepare_workers(self, directory: Location | None = None) -> list[str]:
        """Check remote workers' libraries, send them this package if needed, and return warnings.

        Raises EnsembleError if they cannot run the job, or a Connect server does not see
        `directory`.
        """
        if directory:
            check_shared_directory(self.spark, directory)
        remote = self._has_executors or not is_classic(self.spark)
        return check_executors(self.spark) if remote else []

    @contextmanager
    def configure_assignment_pass(self, rows: Rows, columns: Sequence[str]) -> Iterator[None]:
        """Label the pass's jobs, and disable the batch byte limit if `columns` allow it."""
        with ExitStack() as stack:
            stack.enter_context(use_job_description(self.spark, "assign"))
            if isinstance(rows, SparkTable):
                stack.enter_context(
                    disable_batch_byte_limit(select_columns(rows.frame, set(columns)))
                )
            yield

    def rebalance_rows(self, rows: Rows, n_rows: int) -> Rows:
        """On a cluster, repartition `rows` if they are one partition, such as a gzip file."""
        if not self._has_executors:
            return rows
        frame = self.to_frame(rows)
        task_count = min(self.spark.sparkContext.defaultParallelism, n_rows // MIN_ROWS_PER_TASK)
        is_single_partition = task_count > 1 and frame.rdd.getNumPartitions() == 1
        return SparkTable(frame.repartition(task_count)) if is_single_partition else rows

    def cancel_tasks(self) -> None:
        """Cancel all jobs of the SparkContext, or all operations of the Connect session."""
        if is_classic(self.spark):
            with suppress(Py4JError):
                self.spark.sparkContext.cancelAllJobs()
        else:
            with suppress(PySparkException):
                self.spark.interruptAll()

    def translate_error(self, error: BaseException) -> EnsembleError | None:
        """Return the user-facing error for a Spark failure; None if `error` is not from Spark."""
        if "OutOfMemoryError" in str(error):
            return EnsembleError(
                "Spark ran out of memory; raise spark.driver.memory or spark.executor.memory "
                "with --conf."
            )
        if "spark.driver.maxResultSize" in str(error):
            return EnsembleError(
                "The tasks' results, such as the models of --group-by, exceed what the driver "
                "accepts; raise spark.driver.maxResultSize and spark.driver.memory with --conf."
            )
        cause = spark_errors.find_root_cause(error)
        return spark_errors.to_input_error(error) or (UnexpectedError(cause) if cause else None)

    def collect_secrets(self) -> set[str]:
        with suppress(Py4JError, OSError):  # the JVM may be what failed
            if is_classic(self.spark):
                pairs = self.spark._jsparkSession.conf().getAll().mkString("\0").split("\0")
                return collect_secrets(dict(pair.split(" -> ", 1) for pair in pairs))
        return set()

    def get_versions(self) -> dict[str, str]:
        return {"spark": self.spark.version}

    def hides_exit_code(self) -> bool:
        if not is_classic(self.spark):  # the server's deploy mode is not this process's
            return False
        with suppress(Py4JError):
            in_pod = self.spark.conf.get("spark.kubernetes.submitInDriver", "false") == "true"
            return in_pod or self.spark.conf.get("spark.submit.deployMode", "client") == "cluster"
        return False

    @property
    def _has_executors(self) -> bool:
        """Whether this is a classic session on a cluster; false for Spark Connect."""
        return is_classic(self.spark) and not is_local(self.spark.sparkContext.master)


class _MergeParam(AccumulatorParam[Any]):
    def __init__(self, zero: Any, merge: Callable[[Any, Any], Any]) -> None:
        self._zero, self._merge = zero, merge

    def zero(self, value: Any) -> Any:
        return self._zero

    def addInPlace(self, value1: Any, value2: Any) -> Any:
        return self._merge(value1, value2)


def _serialise_batch(batch: pa.RecordBatch) -> bytes:
    """Return `batch` as an Arrow IPC stream, with its schema."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()
