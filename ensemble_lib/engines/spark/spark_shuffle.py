"""The shuffle on Spark: the values go from executor to executor, and the results to the driver."""

from contextlib import ExitStack, suppress
from itertools import groupby
from operator import itemgetter
from typing import Any

from pyspark import StorageLevel
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from ensemble_lib.core.shuffle import Shuffle
from ensemble_lib.core.tables import rebatch_rows
from ensemble_lib.core.tasks import limit_to_one_thread
from ensemble_lib.engines.rows import Batches
from ensemble_lib.engines.spark.context import get_local_core_count, use_job_description
from ensemble_lib.engines.spark.spark_tasks import (
    PICKLE_SCHEMA,
    get_parallelism,
    iter_unpickled,
    pickle_to_batch,
    unpickle_chunks,
)

REDUCE_TASKS_PER_CORE = 4
"""Keys are hashed to tasks and differ in cost, so several tasks per core balance the load."""
MIN_CLUSTER_REDUCE_TASKS = 32
"""A cluster may still be allocating its executors."""


def run_spark_shuffle(frame: DataFrame, shuffle: Shuffle) -> dict[Any, Any]:
    """As `ShufflingTable.run_shuffle`; `frame` has the `shuffle.columns`, under any names."""
    names, spark = list(shuffle.columns), frame.sparkSession

    def emit_values(batches: Batches) -> Batches:
        with limit_to_one_thread():
            rows = rebatch_rows(batch.rename_columns(names) for batch in batches)
            for key, value in shuffle.emit(rows):
                yield pickle_to_batch((key, value)).append_column("key", [repr(key)])

    def reduce_values(batches: Batches) -> Batches:
        with limit_to_one_thread():
            for key, pairs in groupby(iter_unpickled(batches), itemgetter(0)):
                yield pickle_to_batch((key, shuffle.reduce(key, map(itemgetter(1), pairs))))

    task_count = REDUCE_TASKS_PER_CORE * get_parallelism(spark)
    if not get_local_core_count(spark):
        task_count = max(task_count, MIN_CLUSTER_REDUCE_TASKS)
    emitted = frame.mapInArrow(emit_values, f"{PICKLE_SCHEMA}, key string")
    with ExitStack() as stack:
        if shuffle.key_limit:
            # The cache saves a second pass over the input; serverless platforms refuse it.
            with suppress(PySparkException):
                stack.callback(emitted.persist(StorageLevel.DISK_ONLY).unpersist)
            with use_job_description(spark, "summarise"):
                shuffle.key_limit.check_count(emitted.select("key").distinct().count())
        grouped = emitted.repartition(task_count, "key").sortWithinPartitions("key")
        reduced = grouped.select(sql.explode("pickled")).mapInArrow(reduce_values, PICKLE_SCHEMA)
        with use_job_description(spark, "fit strata"):
            rows = reduced.collect()
    return dict(unpickle_chunks(row[0]) for row in rows)
