"""Finds, from Parquet footers, the leaf columns that Spark reads as plain integers."""

import base64
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import chain, repeat
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from ensemble_lib.core.nested import iter_leaf_types
from ensemble_lib.engines.base import build_unsupported_type_error
from ensemble_lib.engines.spark.context import is_classic, override_conf
from ensemble_lib.engines.spark.hadoop_store import create_literal_path_reader, get_java_class
from ensemble_lib.engines.store import Location

_THREAD_COUNT = 16
_FILES_PER_CALL = 1_000
"""Bounds the footers that the driver holds at once."""
STATUS_TASKS_SETTING = "spark.sql.sources.parallelPartitionDiscovery.parallelism"
_JAVA_FOOTER = re.compile(
    r"Footer\{(.*?), ParquetMetaData\{FileMetaData\{schema: message[^\n]*\n(.*?)^\}\n, metadata: "
    r"\{(.*?)\}\}, blocks: \[\]\}\}",
    re.DOTALL | re.MULTILINE,
)
_JAVA_FIELD = re.compile(
    r"^( +)(?:required|optional|repeated) (\S+) (.*?)(?: \(([A-Z]\w*(?:\([\w,]*\))?)\))?"
    r"(?: = \d+)?(?:;| \{)$",
    re.DOTALL | re.MULTILINE,
)
_SCHEME_AND_AUTHORITY = re.compile(r"^[\w+.-]+:(//[^/]*)?")


class FooterColumn(NamedTuple):
    name: str
    leaves: tuple[tuple[str, pa.DataType | None], ...]
    """Each leaf's path, and its true type if Spark reads it as an integer."""


Footer = tuple[FooterColumn, ...]


def read_footers(spark: SparkSession, files: Sequence[Location]) -> list[Footer]:
    """Return each file's footer.

    It is empty for a remote file under Connect, and for an unreadable local one, which Spark
    reports later.
    """
    if files[0].scheme == "file":
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            return list(pool.map(_read_local_footer, files))
    if not is_classic(spark):  # a Connect client cannot open the server's files
        return [()] * len(files)
    return read_hadoop_footers(spark, files)


def read_hadoop_footers(spark: SparkSession, files: Sequence[Location]) -> list[Footer]:
    """Read footers with a constant number of JVM calls for each `_FILES_PER_CALL` files.

    Raises InputError for a column type that Arrow lacks.
    """
    texts = (
        text
        for start in range(0, len(files), _FILES_PER_CALL)
        for text in _fetch_footer_texts(spark, files[start : start + _FILES_PER_CALL])
    )
    footers = {}
    for uri, schema_text, metadata_text in texts:
        arrow_schema = re.search(r"ARROW:schema=([\w+/=]+)", metadata_text)
        try:
            footer = _parse_footer(schema_text, arrow_schema[1] if arrow_schema else None)
        except pa.ArrowNotImplementedError as error:
            raise build_unsupported_type_error(uri, error) from None
        footers[_SCHEME_AND_AUTHORITY.sub("", uri)] = footer
    # Spark lists no hidden file; loading one is refused later.
    return [footers.get(_SCHEME_AND_AUTHORITY.sub("", file.uri), ()) for file in files]


def _fetch_footer_texts(spark: SparkSession, files: Sequence[Location]) -> list[tuple[str, ...]]:
    """Read footers in the JVM; return each one's URI, schema and metadata as Java prints them."""
    # Py4J would send a list one item at a time.
    separator = get_java_class(spark, "java.util.regex.Pattern").compile("\0")
    uris = separator.split("\0".join(file.uri for file in files))
    listing = (
        create_literal_path_reader(spark, files)
        .format("binaryFile")
        .option("recursiveFileLookup", True)
    )
    with override_conf(spark, {STATUS_TASKS_SETTING: str(_THREAD_COUNT)}):  # not one task per file
        relation = listing._jreader.load(uris).queryExecution().analyzed().relation()
    statuses = get_java_class(spark, "scala.collection.JavaConverters").seqAsJavaList(
        relation.location().allFiles()
    )
    conf = spark._jsparkSession.sessionState().newHadoopConfWithOptions(relation.options())
    conf.setInt("parquet.metadata.read.parallelism", _THREAD_COUNT)
    reader = get_java_class(spark, "org.apache.parquet.hadoop.ParquetFileReader")
    return _JAVA_FOOTER.findall(reader.readAllFootersInParallel(conf, statuses, True).toString())


@lru_cache(maxsize=16)
def _parse_footer(schema_text: str, arrow_schema: str | None) -> Footer:
    """Parse a Parquet schema as Java prints it. The base64 `arrow_schema` identifies durations."""
    arrow_types: Iterator[pa.DataType | None] = repeat(None)
    if arrow_schema:
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(arrow_schema)))
        arrow_types = chain(iter_leaf_types(pa.struct(schema)), arrow_types)
    columns: list[tuple[str, list[tuple[str, pa.DataType | None]]]] = []
    path: list[str] = []
    for indent, physical_type, name, annotation in _JAVA_FIELD.findall(schema_text):
        path[len(indent) // 2 - 1 :] = [name]
        if len(path) == 1:
            columns.append((name, []))
        if physical_type == "group":
            continue
        leaf_type = next(arrow_types)
        if annotation.startswith("TIMESTAMP(NANOS"):
            leaf_type = pa.timestamp("ns", "UTC" if "true" in annotation else None)
        elif annotation == "UNKNOWN":
            leaf_type = pa.null()
        elif leaf_type is not None and not pa.types.is_duration(leaf_type):
            leaf_type = None
        columns[-1][1].append((".".join(path), leaf_type))
    return tuple(FooterColumn(name, tuple(leaves)) for name, leaves in columns)


def _read_local_footer(file: Location) -> Footer:
    """Return the footer; empty if the file is unreadable. Raise for a type that Arrow lacks."""
    try:
        with pa.OSFile(str(file)) as stream:
            reader = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
    except pa.ArrowNotImplementedError as error:
        raise build_unsupported_type_error(file, error) from None
    except (OSError, pa.ArrowException):
        return ()
    paths = (column.path for column in reader.schema)
    return tuple(
        FooterColumn(
            field.name,
            tuple((next(paths), _get_true_type(leaf)) for leaf in iter_leaf_types(field.type)),
        )
        for field in reader.schema_arrow
    )


def _get_true_type(leaf_type: pa.DataType) -> pa.DataType | None:
    """Return the type of a leaf that Spark reads as an integer; None for any other leaf.

    These are nanosecond timestamps, durations and the null type.
    """
    if pa.types.is_timestamp(leaf_type) and leaf_type.unit == "ns":
        return pa.timestamp("ns", leaf_type.tz and "UTC")
    return leaf_type if pa.types.is_duration(leaf_type) or pa.types.is_null(leaf_type) else None
