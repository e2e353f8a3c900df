"""Both engines read the same files of a directory or a glob."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.read_settings import ReadSettings
from ensemble_lib.engines.file_listing import FileListing
from ensemble_lib.engines.local.local_store import LocalLocation
from ensemble_lib.engines.spark.locations import resolve_location
from ensemble_lib.engines.spark.spark_engine import SparkEngine
from ensemble_lib.io.reading.input_reader import read_source
from ensemble_lib.io.reading.source import ReadHints


def write_file(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".csv" in path.name:
        path.write_text(f"x,y\n{value},a\n")
    else:
        pq.write_table(pa.table({"x": [value]}), path)
    return path


def write_log(sink, name, files):
    lines = [json.dumps({"path": file.as_uri(), "size": 1, "action": "add"}) for file in files]
    (sink / "_spark_metadata").mkdir(exist_ok=True)
    (sink / "_spark_metadata" / name).write_text("\n".join(["v1", *lines]))


def write_sink(sink, extension="parquet"):
    """Files 1 to 3 are committed, and 4 and 5 are not."""
    files = {n: write_file(sink / f"day={n % 2} %25/{n}.{extension}", n) for n in range(1, 6)}
    write_log(sink, "8", [files[4]])  # superseded by the compact file
    write_log(sink, "9.compact", [files[1], files[2]])
    write_log(sink, "10", [files[3]])
    write_log(sink, ".11.tmp", [files[5]])


def list_names(path):
    files = FileListing.from_location(LocalLocation.from_path(str(path)))
    assert files.find_table_format() is None
    return sorted(file.name for file in files.iter_data_files())


@pytest.mark.parametrize("extension", ["parquet", "csv"])
def test_only_committed_files_of_a_streaming_sink_are_read(read_rows, tmp_path, extension):
    write_sink(tmp_path, extension)
    assert sorted(read_rows(tmp_path)["x"].to_pylist()) == [1, 2, 3]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("root", [1, 2, 3]),
        ("root/moved/*/*", [1, 2, 3]),
        ("root/moved/day=1 %25", [1, 3]),
        ("link", [1, 3]),
    ],
)
def test_the_log_applies_to_any_path_into_a_moved_sink(tmp_path, path, expected):
    write_sink(tmp_path / "root/sink")
    (tmp_path / "root/sink").rename(tmp_path / "root/moved")
    (tmp_path / "link").symlink_to(tmp_path / "root/moved/day=1 %25")
    assert list_names(tmp_path / path) == [f"{n}.parquet" for n in expected]


def test_a_log_does_not_apply_to_unrelated_subdirectories(tmp_path):
    write_sink(tmp_path)
    assert list_names(write_file(tmp_path / "other/a.csv", 1).parent) == ["a.csv"]


def test_a_log_with_a_missing_batch_is_refused(tmp_path):
    write_sink(tmp_path)
    write_log(tmp_path, "12", [])
    with pytest.raises(InputError, match="_spark_metadata/11 is missing"):
        list_names(tmp_path)


def test_a_sink_written_by_spark_on_a_hadoop_file_system(spark, tmp_path):
    write_file(tmp_path / "source/a.parquet", 1)
    stream = spark.readStream.schema("x long").parquet(str(tmp_path / "source"))
    writer = stream.writeStream.option("checkpointLocation", str(tmp_path / "checkpoint"))
    writer.trigger(availableNow=True).start(str(tmp_path / "sink")).awaitTermination()
    (committed,) = (tmp_path / "sink").glob("part-*")
    shutil.copy(committed, tmp_path / "sink/uncommitted.parquet")
    assert list_names(tmp_path / "sink") == [committed.name]

    mount = "fs.viewfs.mounttable.listing.link./data"
    spark.sparkContext._jsc.hadoopConfiguration().set(mount, tmp_path.as_uri())
    files = FileListing.from_location(resolve_location(spark, "viewfs://listing/data/sink"))
    assert [file.name for file in files.iter_data_files()] == [committed.name]
    assert files.find_changed_files() == []
    write_file(committed, 2)
    assert [file.name for file in files.find_changed_files()] == [committed.name]


@pytest.mark.parametrize(
    "directory",
    [
        "base_0000002",
        "day=1/base_0000002_v0000017",
        "delta_0000003_0000003_0000",
        "delete_delta_0000003_0000004",
    ],
)
def test_hive_transactional_tables_are_refused(tmp_path, directory):
    file = write_file(tmp_path / directory / "000000_0", 1)
    for path in (tmp_path, file.parent, file):
        with pytest.raises(InputError, match=f"{directory} belongs to a Hive transactional"):
            list_names(path)


def test_directories_named_by_date_are_not_hive_transactions(tmp_path):
    write_file(tmp_path / "base_20240101/a.csv", 1)
    write_file(tmp_path / "delta_20240102_20240103/b.csv", 2)
    assert list_names(tmp_path) == ["a.csv", "b.csv"]


@pytest.mark.parametrize("marker", ["_delta_log/0.json", ".hoodie/x", "metadata/1.metadata.json"])
@pytest.mark.parametrize(
    ("link", "target"),
    [("input", "day=1"), ("input/day=1", "day=1"), ("input/a.parquet", "day=1/a.parquet")],
)
def test_symbolic_links_into_a_table_with_a_log_are_refused(tmp_path, marker, link, target):
    write_file(tmp_path / "table/day=1/a.parquet", 1)
    write_file(tmp_path / "table" / marker, 0)
    (tmp_path / link).parent.mkdir(exist_ok=True)
    (tmp_path / link).symlink_to(tmp_path / "table" / target)
    with pytest.raises(InputError, match="deleted rows"):
        list_names(tmp_path / "input")


@pytest.mark.parametrize("extension", ["parquet", "csv"])
def test_markers_and_incomplete_transfers_are_skipped(read_rows, tmp_path, extension):
    write_file(tmp_path / f"day=0/a.{extension}", 1)
    for suffix in ("._COPYING_", ".tmp", ".crdownload"):
        write_file(tmp_path / f"day=0/b.{extension}{suffix}", 2)
    (tmp_path / "day=0_$folder$").touch()
    (tmp_path / "done").touch()
    assert read_rows(tmp_path).select(["x", "day"]).to_pylist() == [{"x": 1, "day": 0}]


@pytest.mark.parametrize(
    ("pattern", "column_names"), [("*", ["x", "store"]), ("*/*", ["x"]), ("*/*/*.parquet", ["x"])]
)
def test_a_glob_spans_partition_levels(read_rows, tmp_path, pattern, column_names):
    for value, directory in enumerate(["day=1/store=1", "day=2/store=2", "_temporary/store=1"]):
        write_file(tmp_path / directory / "a.parquet", value)
    rows = read_rows(tmp_path / pattern)
    assert (rows["x"].to_pylist(), rows.column_names) == ([0, 1], column_names)


def test_a_skipped_transfer_is_named_in_a_warning(engine, tmp_path):
    write_file(tmp_path / "a.csv", 1)
    (tmp_path / "b.partial").write_text("x\n2\n")
    (warning,) = read_source(engine, str(tmp_path), ReadSettings()).warnings
    assert "unfinished transfers: b.partial" in warning


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_files_are_read_where_input_file_name_is_refused(spark, monkeypatch, tmp_path, extension):
    for function_name in ("input_file_name", "input_file_block_start"):
        monkeypatch.setattr(f"pyspark.sql.functions.{function_name}", pytest.fail)
    for day in (1, 2):
        write_file(tmp_path / f"day={day}" / f"a.{extension}", day)
    source = read_source(SparkEngine(spark), str(tmp_path), ReadSettings(), ReadHints(ordered=True))
    rows = pa.Table.from_batches(list(source.rows.to_engine_rows().iter_batches()))
    assert rows["day"].to_pylist() == [1, 2]
