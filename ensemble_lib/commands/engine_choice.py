"""Choosing and starting the engine of a job."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from ensemble_lib.core.dependencies import require_modules
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.engine_settings import SessionSettings, is_submitted
from ensemble_lib.core.settings.read_settings import CATALOG_PREFIX, POSTGRES_URL
from ensemble_lib.engines.base import Engine
from ensemble_lib.engines.file_listing import FileListing
from ensemble_lib.engines.local.local_engine import LocalEngine
from ensemble_lib.engines.local.local_store import LocalLocation
from ensemble_lib.engines.store import URI
from ensemble_lib.io.reading.formats import FILE_FORMATS, detect_format, normalise_format_name

MAX_SMALL_INPUT_BYTES = 8 << 20
"""Below this input size, Spark starts with its options for small jobs."""
_SPARK_SETTINGS = ("master", "conf", "where", "read_option", "output_table")
_HADOOP_CODECS = (".snappy", ".lz4", ".deflate")


def find_spark_requirement(
    given: Mapping[str, Any], source: str | None, paths: Iterable[object]
) -> str | None:
    """Describe the first part of a job that needs Spark, or return None if there is none.

    `source` is INPUT, and `paths` are the job's other path arguments.
    """
    for name in _SPARK_SETTINGS:
        if given.get(name):
            return f"--{name.replace('_', '-')}"
    if source and POSTGRES_URL.match(source):
        source = None
    for path in (source, *paths):
        if not isinstance(path, str):
            continue
        if path.startswith(CATALOG_PREFIX):
            return "a catalog table"
        if URI.match(path) and not path.startswith("file:"):
            return f"a path on {path.partition(':')[0]}"
    input_format = normalise_format_name(given.get("format"))
    if source is not None and (input_format is None or input_format in FILE_FORMATS):
        with suppress(InputError, OSError):  # the reader reports these
            files = FileListing.from_location(LocalLocation.from_path(source))
            input_format = files.find_table_format() or input_format or detect_format(files)
            if input_format in ("csv", "json") and next(files.iter_data_files()).name.endswith(
                _HADOOP_CODECS
            ):
                return "text under one of Hadoop's codecs"
    if input_format and input_format not in FILE_FORMATS - {"avro"}:
        return f"the format {input_format}"
    return None


@contextmanager
def open_engine(
    given: Mapping[str, Any],
    source: str | None,
    paths: Iterable[object],
    progress: Progress,
    log: Callable[[str], None] | None = None,
    stop: bool = True,
) -> Iterator[Engine]:
    """Yield the local engine, or Spark if the job needs it; see `find_spark_requirement`.

    With `stop`, a Spark session that was started here is stopped on exit. Raises InputError if the
    job needs Spark, but the engine is set to local or pyspark is missing.
    """
    settings = SessionSettings.from_mapping(given)
    if settings.engine == "spark" or (settings.engine == "auto" and is_submitted()):
        reason: str | None = "--engine spark"
    else:
        reason = find_spark_requirement(given, source, paths)
    if reason is None:
        yield LocalEngine()
        return
    if settings.engine == "local":
        raise InputError(
            f"The local engine cannot do this job, as {reason} needs Spark; leave --engine out."
        )
    if find_spec("pyspark") is None:
        raise InputError(
            f"This job needs Spark for {reason}, and pyspark is not installed; in a clone of "
            """ensemble-lib run pip install ".[spark]", or ".[java]" if there is no Java either."""
        )
    require_modules("pyspark")
    from ensemble_lib.engines.spark.session import get_running_session, start_spark, stop_spark
    from ensemble_lib.engines.spark.spark_engine import SparkEngine

    uses_catalog = bool(given.get("output_table")) or (source or "").startswith(CATALOG_PREFIX)
    is_small = (
        stop
        and source is not None
        and os.path.isfile(source)
        and os.path.getsize(source) < MAX_SMALL_INPUT_BYTES
    )
    with progress.time_stage("start"):
        active_session = get_running_session()
        verbose_log = log if settings.verbose else None
        spark = active_session or start_spark(
            settings.master, settings.conf, catalog=uses_catalog, small=is_small, log=verbose_log
        )
    try:
        yield SparkEngine(spark)
    finally:
        if stop and active_session is None:
            stop_spark(spark)
