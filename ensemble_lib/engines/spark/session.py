"""Starts Spark: embedded, on a master or Connect server, or under spark-submit."""

import logging
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress

import pyspark
from py4j.protocol import Py4JError
from pyspark.sql import SparkSession

from ensemble_lib.core.settings.engine_settings import is_submitted
from ensemble_lib.engines.spark.connect import connect_to_server, find_server_address
from ensemble_lib.engines.spark.context import is_local
from ensemble_lib.engines.spark.executors import get_worker_path_conf

Log = Callable[[str], None]

ALL_CORES = "local[*]"
LOOPBACK = "127.0.0.1"
_DEFAULTS = {
    "spark.ui.showConsoleProgress": "false",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    # Spark 3.5 would refuse to write a placeholder such as 0001-01-01.
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
}
_EMBEDDED_DEFAULTS = {
    "spark.driver.host": LOOPBACK,
    "spark.driver.bindAddress": LOOPBACK,
    "spark.ui.enabled": "false",
    # Spark counts each file as 4 MB more, which turns small files into many tasks for few cores.
    "spark.sql.files.openCostInBytes": "256k",
}
_OWN_JVM_DEFAULTS = {
    # Java 25's serial collector would let spent row groups pile up until they fill the heap.
    "spark.cleaner.periodicGC.interval": "10s",
    "spark.python.daemon.module": f"{__package__}.daemon",
}
# These print a failure's trace on top of raising it.
_ECHOING_LOGGERS = ("DataFrameQueryContextLogger", "SQLQueryContextLogger")


def get_running_session() -> SparkSession | None:
    """Return the active classic or Connect session, or None."""
    if remote := sys.modules.get("pyspark.sql.connect.session"):
        session_class = remote.SparkSession
        if spark := session_class.getActiveSession() or session_class._default_session:
            return spark
    context = getattr(pyspark, "SparkContext", None)  # the Connect client alone has none
    return SparkSession.builder.getOrCreate() if context and context._active_spark_context else None


def start_spark(
    master: str | None = None,
    conf: Mapping[str, str] | None = None,
    *,
    catalog: bool = False,
    small: bool = False,
    log: Log | None = None,
) -> SparkSession:
    """Return the running session, or start one. The user's settings override our defaults.

    `catalog` enables tables that outlive the session, and `small` tunes the JVM for small inputs.
    Without `log`, Spark's output is discarded. Starting one also changes this process's environment
    variables and logging filters.
    """
    if spark := get_running_session():
        return spark
    for name in _ECHOING_LOGGERS:
        logging.getLogger(name).disabled = True
    # Unlike `disabled`, a level also applies to the child loggers, such as py4j.clientserver.
    logging.getLogger("py4j").setLevel(logging.CRITICAL)
    conf = conf or {}
    if address := find_server_address(master, conf):
        return connect_to_server(address, conf)
    from pyspark import SparkConf, SparkContext

    from ensemble_lib.engines.spark.jvm import launch_jvm, select_launch_settings

    requested = {**conf, **({"spark.master": master} if master else {})}
    if submitted := is_submitted():
        SparkContext._ensure_initialized()
    elif SparkContext._gateway is None:
        if is_local(requested.setdefault("spark.master", ALL_CORES)):
            os.environ["SPARK_LOCAL_IP"] = LOOPBACK
        requested = {
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            **requested,
        }
        launch_jvm(requested, small, log)

    settings = SparkConf()
    if not submitted:
        # `conf` overrides spark-defaults.conf; the launcher has already applied its settings.
        settings.setAll(
            [pair for pair in requested.items() if pair[0] not in select_launch_settings(requested)]
        )
    # spark-submit fills in this master when it is given none.
    if settings.get("spark.master", ALL_CORES) == ALL_CORES:
        settings.setMaster(requested.get("spark.master", ALL_CORES))
    defaults = {**_DEFAULTS, "spark.log.level": "WARN" if log else "FATAL"}
    if is_local(settings.get("spark.master")):
        defaults |= _EMBEDDED_DEFAULTS | get_worker_path_conf() | _get_umask_conf()
        defaults |= {} if submitted else _OWN_JVM_DEFAULTS
    if catalog:
        defaults["spark.sql.catalogImplementation"] = "hive"
    for name, value in (defaults | requested).items():
        settings.setIfMissing(name, value)
    if settings.get("spark.app.name", "pyspark-shell") == "pyspark-shell":
        settings.setAppName("ensemble")
    logging.getLogger().addFilter(lambda record: "py4j" not in record.pathname)
    return SparkSession(SparkContext(conf=settings))


def stop_spark(spark: SparkSession) -> None:
    """Stop the session, ignoring the errors of a JVM that has already exited."""
    with suppress(Py4JError, OSError):  # a JVM that has died needs no stopping
        spark.stop()


def _get_umask_conf() -> dict[str, str]:
    """Return the setting that applies this process's umask; Hadoop's default is world-readable."""
    umask = os.umask(0o077)
    os.umask(umask)
    return {"spark.hadoop.fs.permissions.umask-mode": f"{umask | 0o022:03o}"}
