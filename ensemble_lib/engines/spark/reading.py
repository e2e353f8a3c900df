"""Reads columnar files, text, catalog tables and connector sources with Spark's readers."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as sql

from ensemble_lib.core.errors import InputError, build_unknown_name_error
from ensemble_lib.core.quoting import quote_identifier
from ensemble_lib.core.tables import rebatch_rows
from ensemble_lib.engines.base import BLOCK_SCHEMA, BlockSplitter, to_block_batches
from ensemble_lib.engines.file_listing import FileListing
from ensemble_lib.engines.rows import Batches, Rows
from ensemble_lib.engines.spark.context import analyse_plan, override_conf, try_set_conf
from ensemble_lib.engines.spark.hadoop_store import (
    create_literal_path_reader,
    decode_uri,
    get_file_metadata,
)
from ensemble_lib.engines.spark.parquet_footers import STATUS_TASKS_SETTING
from ensemble_lib.engines.spark.parquet_times import load_parquet
from ensemble_lib.engines.spark.partition_keys import (
    add_directory_values,
    group_by_depth,
    resolve_partition_keys,
)
from ensemble_lib.engines.spark.spark_errors import get_first_sentence, to_input_error
from ensemble_lib.engines.spark.spark_table import SparkTable, union_frames
from ensemble_lib.engines.spark.spark_types import to_spark_schema
from ensemble_lib.engines.store import Location, is_hidden

_FILES_PER_STATUS_TASK = 100

_QUOTED_TEXT_OR_CLOCK = re.compile(
    r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`[^`]*`|(?<![\w.])(?P<clock>"""
    r"(?:current_timestamp|current_date|now|curdate|localtimestamp|unix_timestamp)\s*\(\s*\)"
    r"|current_(?:timestamp|date)\b)",
    re.I,
)


@contextmanager
def translate_read_errors(source: object) -> Iterator[None]:
    """Convert Spark failures that the input causes to InputError."""
    try:
        yield
    except (Py4JJavaError, PySparkException) as error:
        if input_error := to_input_error(error):
            raise input_error from None
        if isinstance(error, AnalysisException):
            raise InputError(f"Cannot read {source}: {get_first_sentence(error)}.") from None
        raise


def read_files(
    spark: SparkSession, files: FileListing, file_format: str, options: Mapping[str, str]
) -> DataFrame:
    """Read files of one format, matching columns by name, with typed and marked partition keys."""
    data_files = list(files.iter_data_files())
    # Spark 3.5 would refuse a date such as 0001-01-01 in a file that it did not write.
    defaults = {
        "mergeSchema": "true",
        "datetimeRebaseMode": "CORRECTED",
        "int96RebaseMode": "CORRECTED",
    }
    reader = (
        create_literal_path_reader(spark, data_files)
        .format(file_format)
        .options(**defaults)
        .options(**options)
    )
    partitions = files.partitions

    def load_group(group: Sequence[Location]) -> DataFrame:
        return add_directory_values(_load_files(spark, reader, group), partitions, group)

    def load(subset: list[Location]) -> DataFrame:
        frames = [_load_merged(load_group, group) for group in group_by_depth(partitions, subset)]
        return resolve_partition_keys(union_frames(frames), partitions)

    with translate_read_errors(files.location):
        return (
            load_parquet(spark, data_files, load) if file_format == "parquet" else load(data_files)
        )


def read_blocks(
    spark: SparkSession, files: Sequence[Location], split: BlockSplitter, ordered: bool
) -> DataFrame:
    """Read text blocks. Spark only splits lines, which reach `split` as bytes in any encoding."""
    line_end = split.line_end
    reader = (
        create_literal_path_reader(spark, files).format("text").options(lineSep=line_end.decode())
    )
    text = _load_files(spark, reader, files)
    lines = text.select(
        get_file_metadata(text, "file_path").alias("file"),
        get_file_metadata(text, "file_block_start").alias("start"),
        sql.col("value").cast("binary"),
    )
    ordered = ordered and SparkTable(lines).fits_one_file()
    if ordered or not split.splittable:
        numbered = lines.withColumn("line", sql.monotonically_increasing_id())
        gathered = numbered.coalesce(1) if ordered else numbered.repartition("file")
        lines = gathered.sortWithinPartitions("file", "start", "line").select(
            "file", sql.lit(0).alias("start"), "value"
        )

    def to_blocks(batches: Batches) -> Batches:
        for (file, start), runs in groupby(_iter_line_runs(batches), lambda run: run[:2]):
            chunks = (_join_lines(values, line_end) for *_, values in runs)
            uri = decode_uri(file)
            yield from to_block_batches(uri, split(uri, chunks), start == 0)

    return lines.mapInArrow(to_blocks, to_spark_schema(BLOCK_SCHEMA))


def read_cells(
    spark: SparkSession, files: FileListing, width: int, options: Mapping[str, str]
) -> Rows:
    """Parse CSV with Spark's reader; return each row's file URI and `width` string cells.

    This enables `spark.sql.legacy.javaCharsets` for the rest of the session.
    """
    names = [f"__cell{index}" for index in range(width)]
    try_set_conf(spark, "spark.sql.legacy.javaCharsets", "true")
    data_files = list(files.iter_data_files())
    schema = ", ".join(f"{name} string" for name in names)
    reader = (
        create_literal_path_reader(spark, data_files)
        .format("csv")
        .options(**options)
        .schema(schema)
    )
    with translate_read_errors(files.location):
        frame = _load_files(spark, reader, data_files)
    cells = SparkTable(frame.select(get_file_metadata(frame, "file_path").alias("file"), *names))

    def decode_uris(batch: pa.RecordBatch, _: Sequence[str]) -> list[pa.RecordBatch]:
        encoded = batch[0].dictionary_encode()
        uris = pa.array(map(decode_uri, encoded.dictionary.to_pylist()), pa.string())
        return [batch.set_column(0, "file", uris.take(encoded.indices))]

    return cells.derive(cells.schema, decode_uris)


def read_catalog(spark: SparkSession, name: str, options: Mapping[str, str]) -> DataFrame:
    """Read the catalog table `name`; if it is missing, raise InputError with similar names."""
    try:
        frame = analyse_plan(spark.read.options(**options).table(name))
    except AnalysisException as error:
        if "TABLE_OR_VIEW_NOT_FOUND" not in str(error):
            raise
        database, _, table = name.rpartition(".")
        with suppress(AnalysisException):  # the database may be missing too
            listed = spark.sql(f"SHOW TABLES IN {database}" if database else "SHOW TABLES")
            if known := [row.tableName for row in listed.collect()]:
                raise build_unknown_name_error("table", table, known) from None
        raise InputError(f"Spark's catalog has no table {name!r}; check the name.") from None
    return _pin_delta_version(frame, name, options, lambda reader: reader.table(name))


def read_table_format(
    spark: SparkSession, directory: Location, table_format: str, options: Mapping[str, str]
) -> DataFrame:
    """Read a Delta, Iceberg or Hudi table by its directory.

    A Delta table is pinned to its current version. Raises InputError if the connector is missing,
    or only a catalog can open the table.
    """

    def load_table(reader: DataFrameReader) -> DataFrame:
        return reader.load(directory.uri, table_format)

    try:
        frame = analyse_plan(load_table(spark.read.options(**options)))
    except (Py4JJavaError, PySparkException) as error:
        description = f"{directory} is a table in the {table_format.title()} format"
        if re.search("DATA_SOURCE_NOT_FOUND|Failed to find (the )?data source", str(error)):
            raise InputError(
                f"{description}, whose files alone may hold deleted rows; add its connector to "
                "Spark with spark-submit --packages."
            ) from None
        if re.search("NoSuchTableException|TABLE_OR_VIEW_NOT_FOUND", str(error)):
            raise InputError(
                f"{description}, and only its catalog knows its current files; "
                "give it as table:db.name."
            ) from None
        raise
    return _pin_delta_version(
        frame, f"delta.{quote_identifier(directory.uri)}", options, load_table
    )


def _pin_delta_version(
    frame: DataFrame,
    table_name: str,
    options: Mapping[str, str],
    load_table: Callable[[DataFrameReader], DataFrame],
) -> DataFrame:
    """Load a Delta table at its current version, as Delta would refresh it for each pass.

    Return `frame` for any other table, and if `options` or a policy rule out `versionAsOf`.
    """
    spark = frame.sparkSession
    if not any(option.lower() in ("versionasof", "timestampasof") for option in options):
        with suppress(Py4JJavaError, PySparkException):
            (commit,) = spark.sql(f"DESCRIBE HISTORY {table_name} LIMIT 1").collect()
            reader = spark.read.options(**options).option("versionAsOf", commit.version)
            return analyse_plan(load_table(reader))
    return frame


def filter_rows(frame: DataFrame, condition: str) -> DataFrame:
    """Apply `condition` with its clock functions evaluated now, so that all passes agree.

    An invalid condition raises InputError at once.
    """

    def evaluate_clock(match: re.Match[str]) -> str:
        if not (call := match["clock"]):
            return match[0]
        query = f"SELECT CAST({call} AS STRING), typeof({call})"
        ((value, data_type),) = frame.sparkSession.sql(query).collect()
        return f"CAST('{value}' AS {data_type})"

    try:
        return analyse_plan(frame.where(_QUOTED_TEXT_OR_CLOCK.sub(evaluate_clock, condition)))
    except AnalysisException as error:
        if name := re.search(r"UNRESOLVED_COLUMN.*?with name `(.*?)` cannot", str(error)):
            raise build_unknown_name_error("column", name[1], frame.columns) from None
        raise InputError(
            f"--where is not a valid condition: {get_first_sentence(error)}."
        ) from None


def _load_files(
    spark: SparkSession, reader: DataFrameReader, files: Sequence[Location]
) -> DataFrame:
    """Load exactly `files`: given no directory, Spark neither lists one nor infers partitions.

    Raises InputError for a file name that Spark would skip.
    """
    for file in files:
        if is_hidden(file.name) or file.name.endswith("._COPYING_"):
            raise InputError(
                "Spark skips files whose names start with '_' or '.', or end with '._COPYING_'; "
                f"rename {file}."
            )
    # By default Spark starts one task for the status of each file.
    task_count = len(files) // _FILES_PER_STATUS_TASK + 1
    with override_conf(spark, {STATUS_TASKS_SETTING: str(task_count)}):
        return analyse_plan(reader.load([file.uri for file in files]))


def _load_merged(
    load: Callable[[Sequence[Location]], DataFrame], files: Sequence[Location]
) -> DataFrame:
    """Return `load(files)`; if Spark cannot merge their schemas, load each half and union them.

    Spark's reader merges no int with a double, but a union does.
    """
    try:
        return load(files)
    except (Py4JJavaError, PySparkException) as error:
        if len(files) < 2 or not re.search("CANNOT_MERGE|Failed to merge", str(error)):
            raise
    middle = len(files) // 2
    return union_frames([_load_merged(load, half) for half in (files[:middle], files[middle:])])


def _iter_line_runs(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[str, int, pa.Array]]:
    """Yield (file, split start, lines) for each run of consecutive lines from one file split."""
    for batch in rebatch_rows(batches):
        files, starts, lines = batch.columns
        changed = pc.or_(pc.not_equal(files[1:], files[:-1]), pc.not_equal(starts[1:], starts[:-1]))
        last_rows = np.flatnonzero(changed.to_numpy(zero_copy_only=False))
        for first, stop in pairwise([0, *(last_rows + 1).tolist(), len(batch)]):
            yield files[first].as_py(), starts[first].as_py(), lines[first:stop]


def _join_lines(lines: pa.Array, line_end: bytes) -> bytes:
    """Concatenate `lines`, with `line_end` after each one, including the last."""
    line_list = pa.ListArray.from_arrays([0, len(lines)], lines.cast(pa.binary()))
    return pc.binary_join(line_list, pa.scalar(line_end))[0].as_py() + line_end
