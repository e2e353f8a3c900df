"""Runs tasks on Spark's executors, and transfers Python values as DataFrame rows."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pyarrow as pa
from pyspark import cloudpickle
from pyspark.sql import SparkSession

from ensemble_lib.core.settings.engine_settings import is_submitted
from ensemble_lib.core.tasks import (
    Result,
    Shared,
    Task,
    TaskRunner,
    ThreadRunner,
    limit_to_one_thread,
)
from ensemble_lib.engines.rows import Batches
from ensemble_lib.engines.spark.context import get_local_core_count, is_classic, use_job_description

DEFAULT_CONNECT_CORES = 8
"""The assumed parallelism under Spark Connect, which does not report it."""
PICKLE_SCHEMA = "pickled array<binary>"
_CHUNK_BYTES = 4_096
"""Spark may batch rows by their count alone, so a large value is sent as many small rows."""


def pickle_to_batch(value: Any) -> pa.RecordBatch:
    """Return one row with the chunks of the pickled `value`, ended by an empty chunk."""
    pickled = cloudpickle.dumps(value)
    starts = range(0, len(pickled) + _CHUNK_BYTES, _CHUNK_BYTES)
    return pa.record_batch(
        {"pickled": [[pickled[start : start + _CHUNK_BYTES] for start in starts]]}
    )


def unpickle_chunks(chunks: Iterable[bytes]) -> Any:
    return pickle.loads(b"".join(chunks))


def iter_unpickled(batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
    """Yield the values whose chunks were exploded into the rows of `batches`."""
    chunks = (chunk for batch in batches for chunk in batch[0].to_pylist())
    return (unpickle_chunks(run) for is_data, run in groupby(chunks, bool) if is_data)


def get_parallelism(spark: SparkSession) -> int:
    """Return the number of tasks that the session runs at once."""
    return spark.sparkContext.defaultParallelism if is_classic(spark) else DEFAULT_CONNECT_CORES


@dataclass(frozen=True)
class SparkRunner:
    """Distributes tasks round-robin over as many partitions as the cluster has cores."""

    spark: SparkSession

    def map(
        self,
        function: Callable[[Shared, Task], Result],
        tasks: Sequence[Task],
        shared: Shared,
        stage: str,
    ) -> list[Result]:
        """Return `function(shared, task)` for each task, in order; a single task runs locally."""
        if len(tasks) < 2:
            return [function(shared, task) for task in tasks]
        partition_count = min(len(tasks), get_parallelism(self.spark))

        # Spark broadcasts a large closure by itself, `shared` with it.
        def run_partitions(batches: Batches) -> Batches:
            with limit_to_one_thread():
                for partition in (value for batch in batches for value in batch[0].to_pylist()):
                    results = [function(shared, task) for task in tasks[partition::partition_count]]
                    yield pickle_to_batch((partition, results))

        with use_job_description(self.spark, stage):
            rows = (
                self.spark.range(partition_count, numPartitions=partition_count)
                .mapInArrow(run_partitions, PICKLE_SCHEMA)
                .collect()
            )
        results = dict(unpickle_chunks(row[0]) for row in rows)
        return [
            results[index % partition_count][index // partition_count]
            for index in range(len(tasks))
        ]


def create_task_runner(spark: SparkSession) -> TaskRunner:
    """Return a `SparkRunner`, or a `ThreadRunner` for embedded Spark.

    Threads use the same cores as embedded Spark and start seconds sooner.
    """
    core_count = None if is_submitted() else get_local_core_count(spark)
    return ThreadRunner(core_count) if core_count else SparkRunner(spark)
