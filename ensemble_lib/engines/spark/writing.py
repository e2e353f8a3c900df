"""Writes and copies directories of part files in Spark tasks."""

import csv
import io

from pyspark.sql import DataFrame, DataFrameReader, DataFrameWriter

from ensemble_lib.engines.store import Location, is_hidden

_CSV_OPTIONS = {
    "header": "true",
    "escape": '"',
    "emptyValue": "",
    "ignoreLeadingWhiteSpace": "false",
    "ignoreTrailingWhiteSpace": "false",
}
_OBJECT_STORE_OPTIONS = {
    # Under Hadoop's classic committer each task then moves its own file, and not the driver all.
    "mapreduce.fileoutputcommitter.algorithm.version": "2",
    # We write the success marker ourselves, after the row count is verified.
    "mapreduce.fileoutputcommitter.marksuccessfuljobs": "false",
}
_MAX_HEADER_BYTES = 8 << 20


def write_parquet(frame: DataFrame, directory: Location) -> None:
    _create_writer(frame, directory).parquet(directory.uri)


def write_csv(frame: DataFrame, directory: Location) -> None:
    """Write `frame` as part files with a header each, keeping whitespace and doubling quotes."""
    _create_writer(frame, directory).options(**_CSV_OPTIONS).csv(directory.uri)


def copy_rows(reader: DataFrameReader, source: Location, target: Location) -> None:
    """Copy the output of `write_parquet` or `write_csv` to `target`.

    Raises OSError if the copy has another row count.
    """
    first = next(source / name for name in source.list_names() if not is_hidden(name))
    if first.name.endswith(".parquet"):
        rows = reader.format("parquet").load(source.uri)
        write_parquet(rows, target)
    else:
        names = _read_header(first)
        reader = reader.schema(", ".join(f"c{index} string" for index in range(len(names))))
        rows = (
            reader.format("csv")
            .options(**_CSV_OPTIONS, multiLine=True, lineSep="\n")
            .load(source.uri)
        )
        write_csv(rows.toDF(*names), target)
    if (copied := reader.load(target.uri).count()) != (expected := rows.count()):
        raise OSError(f"{target} holds {copied:,} rows after a copy of {expected:,}")


def _create_writer(frame: DataFrame, directory: Location) -> DataFrameWriter:
    """Return `frame`'s writer; on an object store it appends and writes no success marker."""
    if directory.has_directories:
        return frame.write
    return frame.write.options(**_OBJECT_STORE_OPTIONS).mode("append")  # an empty prefix may exist


def _read_header(file: Location) -> list[str]:
    """Return a CSV file's column names. Spark's reader would drop the byte order mark."""
    head = file.read_bytes(_MAX_HEADER_BYTES, decompress=True).decode(errors="replace")
    return next(csv.reader(io.StringIO(head, newline="")))
