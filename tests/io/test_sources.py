"""Reading every type of source, and the one-sentence error for each unreadable one."""

import datetime
import gzip
import json
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc

from ensemble_lib.commands.engine_choice import find_spark_requirement
from ensemble_lib.commands.failures import to_user_error
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.settings.read_settings import ReadSettings
from ensemble_lib.engines.local.local_engine import LocalEngine
from ensemble_lib.engines.spark.context import override_conf
from ensemble_lib.io.reading.input_reader import read_source
from ensemble_lib.preprocessing.features.candidate_columns import PARTITION_KEY, select_columns

TABLE = pa.table({"x": [1.5, 2.5], "y": ["é", "b"]})
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in TABLE.to_pylist())


ON_SPARK = pytest.mark.parametrize("engine", ["spark"], indirect=True)


@pytest.fixture
def read_sorted_rows(read_rows):
    return lambda path, **settings: read_rows(path, **settings).sort_by("x").to_pylist()


def write_file(path, content=TABLE):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, pa.Table):
        (orc if path.suffix == ".orc" else pq).write_table(content, path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


FILES = {
    "export [1] (copy)": TABLE,
    "t.orc": TABLE,
    "t.parquet.gz": TABLE,
    "at 02:30.parquet": TABLE,
    "objects.json": "".join(json.dumps(row, indent=1) for row in TABLE.to_pylist()),
    "t.jsonl.gz": gzip.compress(("\ufeff" + LINES).encode()),
    "wide.jsonl": LINES.replace("\n", "\r\n").encode("utf-16"),
    "array.json": json.dumps(TABLE.to_pylist(), indent=2),
}


@pytest.mark.smoke
@pytest.mark.parametrize("name", FILES)
def test_formats_are_recognised(read_sorted_rows, tmp_path, name):
    assert read_sorted_rows(write_file(tmp_path / name, FILES[name])) == TABLE.to_pylist()


def test_partitions_with_reordered_and_added_columns_are_matched_by_name(
    read_sorted_rows, tmp_path
):
    write_file(tmp_path / "day=1/a.parquet", pa.table({"x": [1], "y": [2]}))
    write_file(tmp_path / "day=2/b.parquet", pa.table({"z": [5], "y": [4], "x": [3]}))
    write_file(tmp_path / "_SUCCESS", "")
    assert read_sorted_rows(tmp_path.as_uri()) == [
        {"x": 1, "y": 2, "z": None, "day": 1},
        {"x": 3, "y": 4, "z": 5, "day": 2},
    ]


def test_a_glob_and_unpartitioned_subdirectories_are_read(read_sorted_rows, tmp_path):
    write_file(tmp_path / "2024/01/a.parquet")
    write_file(tmp_path / "2024/02/b.parquet")
    assert read_sorted_rows(tmp_path / "*/*/{a,c}.*") == TABLE.to_pylist()
    assert len(read_sorted_rows(tmp_path)) == 4


CONTENTS = {"csv": "x,y\n1.5,é\n2.5,b\n", "parquet": TABLE, "jsonl": LINES}


@pytest.mark.parametrize("kind", CONTENTS)
def test_data_files_of_a_directory_are_read_and_documentation_is_skipped(
    read_sorted_rows, tmp_path, kind
):
    for name in ("1", "late 5%/2", "readme_counts"):
        write_file(tmp_path / f"{name}.{kind}", CONTENTS[kind])
    for name in ("README.md", "late 5%/LICENSE.txt", f"_temporary/3.{kind}"):
        write_file(tmp_path / name, "notes about the data\n")
    assert read_sorted_rows(tmp_path) == [row for row in TABLE.to_pylist() for _ in range(3)]


@pytest.mark.parametrize("stray", ["old.parquet", "late/old.parquet", "day=1/old.parquet"])
def test_a_file_outside_the_partitions_is_refused_by_name(read_sorted_rows, tmp_path, stray):
    write_file(tmp_path / "day=1/store=007/a.parquet")
    write_file(tmp_path / stray)
    with pytest.raises(InputError, match=f"{stray} is not in directories day=…/store=…"):
        read_sorted_rows(tmp_path)


@pytest.mark.parametrize("kind", CONTENTS)
def test_partition_values_are_kept_and_prune(engine, tmp_path, kind):
    write_file(tmp_path / f"store=007/v=1.10/n=9/day=2024-02-29/a.{kind}", CONTENTS[kind])
    write_file(tmp_path / f"store=007/v=1.10/n=9/day=2024-02-29/late/b.{kind}", CONTENTS[kind])
    other = write_file(tmp_path / f"store=12/v=1.1/n=10/day=2024-03-01/a.{kind}", CONTENTS[kind])
    write_file(tmp_path / "README.md", "notes")
    where = "n < 10" if engine.name == "spark" else None
    rows = read_source(engine, str(tmp_path), ReadSettings(where=where)).rows
    if where:
        other.unlink()
    keys = (
        pa.Table.from_batches(rows.to_engine_rows().iter_batches())
        .drop_columns(["x", "y"])
        .to_pylist()
    )
    first = {"store": "007", "v": "1.10", "n": 9, "day": datetime.date(2024, 2, 29)}
    assert (keys.count(first), len(keys)) == (4, 4 if where else 6)
    left_out = select_columns(rows.schema, ColumnSettings()).left_out
    assert left_out == dict.fromkeys(first, "a partition key")


def test_a_column_of_ints_in_one_file_and_doubles_in_another_is_double(read_sorted_rows, tmp_path):
    for name, values in {"a": [1], "b": [2.5], "c": [3]}.items():
        write_file(tmp_path / f"day={name}/t.parquet", pa.table({"x": values}))
    assert read_sorted_rows(tmp_path) == [
        {"x": x, "day": day} for x, day in zip([1, 2.5, 3], "abc", strict=True)
    ]


@pytest.mark.parametrize("codec", ["zlib", "snappy", "zstd"])
def test_compressed_orc_needs_no_extension(read_sorted_rows, tmp_path, codec):
    orc.write_table(TABLE, tmp_path / "000000_0", compression=codec)
    assert read_sorted_rows(tmp_path / "000000_0") == TABLE.to_pylist()


def test_json_values_that_differ_in_type_lose_nothing(read_sorted_rows, tmp_path):
    text = '{"x": 1, "y": 2, "at": "2024-01-01", "r": {"b": [1]}}\n'
    text += '{"x": 2.5, "y": "n/a", "r": {"a": 1}}'
    assert read_sorted_rows(write_file(tmp_path / "t.jsonl", text)) == [
        {"at": "2024-01-01", "r": {"a": None, "b": [1]}, "x": 1, "y": "2"},
        {"at": None, "r": {"a": 1, "b": None}, "x": 2.5, "y": "n/a"},
    ]


@ON_SPARK
@pytest.mark.parametrize("kind", CONTENTS)
def test_a_condition_filters_rows(read_sorted_rows, tmp_path, kind):
    assert read_sorted_rows(write_file(tmp_path / f"t.{kind}", CONTENTS[kind]), where="X > 2") == [
        {"x": 2.5, "y": "b"}
    ]


def test_a_partition_key_is_a_feature_only_if_named():
    schema = pa.schema([("x", pa.int32()), pa.field("n", pa.int32(), metadata={PARTITION_KEY: ""})])
    assert select_columns(schema, ColumnSettings()).left_out == {"n": "a partition key"}
    assert list(select_columns(schema, ColumnSettings(features=("n",))).candidates) == ["n"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_arrays_by_line_and_by_file(read_sorted_rows, tmp_path, encoding):
    rows = TABLE.to_pylist()
    line, pretty = json.dumps(rows) + "\n", json.dumps(rows, indent=1)
    assert (
        len(read_sorted_rows(write_file(tmp_path / "lines.json", (line * 3).encode(encoding)))) == 6
    )
    write_file(tmp_path / "files/a.json", line.encode(encoding))
    write_file(tmp_path / "files/b.json", pretty.encode(encoding))
    assert len(read_sorted_rows(tmp_path / "files")) == 4


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [LINES + " \n", json.dumps(TABLE.to_pylist(), indent=1, ensure_ascii=False)],
    ids=range(2),
)
def test_json_in_any_encoding_keeps_its_partition_keys(read_sorted_rows, tmp_path, text, encoding):
    write_file(tmp_path / "day=7/a.json", text.encode(encoding))
    named = {"encoding": encoding} if encoding == "cp1252" else {}
    assert read_sorted_rows(tmp_path, **named) == [row | {"day": 7} for row in TABLE.to_pylist()]


def test_json_may_hold_nan_and_empty_lines(read_sorted_rows, tmp_path):
    assert (
        len(read_sorted_rows(write_file(tmp_path / "t.json", '{"x": 1, "y": NaN}\n\n{"x": 2}')))
        == 2
    )


def test_timestamps_as_pandas_writes_them(read_sorted_rows, tmp_path):
    moment = datetime.datetime(2024, 3, 31, 2, 30, 0, 123456)
    table = pa.table({"x": [1], "at.": pa.array([moment], pa.timestamp("ns"))})
    assert read_sorted_rows(write_file(tmp_path / "t.parquet", table)) == [{"x": 1, "at.": moment}]


@ON_SPARK
def test_another_format_with_reader_options(engine, tmp_path):
    path = write_file(tmp_path / "rows.txt", "0 1:1.5 3:2\n")
    settings = ReadSettings(format="libsvm", read_option={"numFeatures": "4"})
    frame = read_source(engine, str(path), settings).rows.frame
    assert list(frame.first().features) == [1.5, 0, 2, 0]


@ON_SPARK
def test_a_catalog_table(spark, read_sorted_rows):
    spark.sql("CREATE OR REPLACE GLOBAL TEMP VIEW visits AS SELECT id AS x FROM range(3)")
    assert read_sorted_rows("table:global_temp.visits", where="x > 1") == [{"x": 2}]
    with pytest.raises(InputError, match="did you mean 'visits'"):
        read_sorted_rows("table:global_temp.visit")
    with pytest.raises(InputError, match="no table 'nowhere.visits'"):
        read_sorted_rows("table:nowhere.visits")


@ON_SPARK
@pytest.mark.parametrize(
    ("marker", "kind"),
    [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")],
)
@pytest.mark.parametrize("path", ["t", "t/data", "t/data/a.parquet", "t/data/*.parquet", "*", ""])
def test_a_table_with_a_log_is_never_read_as_plain_parquet(
    read_sorted_rows, tmp_path, marker, kind, path
):
    write_file(tmp_path / "t/data/a.parquet")
    write_file(tmp_path / "t" / marker, "{}")
    with pytest.raises(InputError, match=f"{kind}.*deleted rows"):
        read_sorted_rows(tmp_path / path, format="parquet")


def write_invalid_workbook(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("[Content_Types].xml", "<Types/>")


def write_truncated_file(path):
    path.write_bytes(write_file(path).read_bytes()[:-20])


INVALID_INPUTS = {
    "absent.csv": (lambda path: None, "no file or directory"),
    "directory": (lambda path: path.mkdir(), "holds no data files"),
    "empty.csv": (lambda path: path.touch(), "is empty"),
    "header.csv": (lambda path: write_file(path, "x,y\n"), "has no rows"),
    "book.xlsx": (write_invalid_workbook, "damaged or is not a workbook"),
    "iris.arff": (lambda path: write_file(path, "% note\n\n@RELATION iris\n"), "ARFF"),
    "noise.csv": (lambda path: write_file(path, bytes(range(256)) * 9), "damaged"),
    "cut.csv.gz": (lambda path: write_file(path, gzip.compress(b"x\n1\n" * 99)[:-9]), "damaged"),
    "cut.parquet": (write_truncated_file, "cut.parquet is damaged"),
    "cut.orc": (write_truncated_file, "damaged"),
    "cut.jsonl": (
        lambda path: write_file(path, LINES[:-5]),
        "cut.jsonl is not valid JSON at .*2.5",
    ),
    "open.json": (lambda path: write_file(path, '[\n{"x": 1},\n'), "not valid JSON at 'its end'"),
    "late.jsonl": (
        lambda path: write_file(path, LINES * 600 + '{"x": 1} and'),
        "not valid JSON at 'and'",
    ),
    "wide.jsonl": (lambda path: write_file(path, "{}\n{}\n".encode("utf-16")), "has no rows"),
    "keys.jsonl": (lambda path: write_file(path, '{"x": 1}\n{"X": 2}\n'), "letter case"),
    "types": (
        lambda path: (
            write_file(path / "a.parquet"),
            write_file(path / "b.parquet", pa.table({"x": ["a"]})),
        ),
        "different types",
    ),
}


@pytest.mark.parametrize("name", INVALID_INPUTS)
def test_unreadable_input_raises_a_one_sentence_error(read_sorted_rows, tmp_path, name):
    create_input, cause = INVALID_INPUTS[name]
    create_input(tmp_path / name)
    with pytest.raises(InputError, match=cause) as caught:
        read_sorted_rows(tmp_path / name)
    assert "\n" not in str(caught.value) and ". " not in str(caught.value)


@ON_SPARK
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"where": "xx > 1"}, "did you mean 'x'"),
        ({"where": "x >"}, "--where is not a valid condition"),
        ({"format": "parket"}, "no reader for the format 'parket'"),
    ],
)
def test_bad_settings_get_one_sentence(read_sorted_rows, tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        read_sorted_rows(write_file(tmp_path / "t.parquet"), **settings)


def test_damage_found_in_a_later_pass_is_an_input_error(engine, tmp_path):
    path = write_file(tmp_path / "t.parquet", pa.table({"x": np.arange(5000.0)}))
    path.write_bytes(b"PAR1\x15" + b"\xff" * 2000 + path.read_bytes()[2005:])
    rows = read_source(engine, str(path), ReadSettings()).rows
    with pytest.raises(Exception, match="t.parquet") as caught:
        rows.summarise(["x"], list, list.__add__)
    error = to_user_error(caught.value, engine, {})
    assert isinstance(error, InputError) and "t.parquet is damaged" in str(error)


@ON_SPARK
def test_other_failures_are_not_input_errors(engine):
    with pytest.raises(Exception, match="unrelated") as caught:
        engine.spark.sql("SELECT raise_error('unrelated')").collect()
    error = to_user_error(caught.value, engine, {})
    assert (error.exit_code, "unrelated" in str(error)) == (1, True)


def test_json_keeps_long_ids_and_accepts_a_lone_surrogate(read_sorted_rows, tmp_path):
    text = f'{{"x": 1, "id": {2**63 + 1}}}\n{{"x": 2, "id": 7}}\n'
    assert [row["id"] for row in read_sorted_rows(write_file(tmp_path / "a.jsonl", text))] == [
        str(2**63 + 1),
        "7",
    ]
    assert read_sorted_rows(write_file(tmp_path / "b.jsonl", r'{"x": 1, "t": "a\ud83d"}')) == [
        {"x": 1, "t": "a?"}
    ]


@pytest.mark.smoke
def test_durations_from_spark_and_arrow_are_equal(read_sorted_rows, spark, tmp_path):
    wait = datetime.timedelta(days=2, seconds=1.5)
    spark.createDataFrame([(1, wait)], "x int, wait interval day to second").write.parquet(
        f"{tmp_path}/s"
    )
    table = pa.table({"x": [1], "wait": pa.array([wait], pa.duration("ms"))})
    assert (
        read_sorted_rows(tmp_path / "s")
        == read_sorted_rows(write_file(tmp_path / "t.parquet", table))
        == [{"x": 1, "wait": wait}]
    )


def test_the_local_engine_reads_dates_in_sparks_legacy_calendar(spark, tmp_path):
    with override_conf(spark, {"spark.sql.parquet.datetimeRebaseModeInWrite": "LEGACY"}):
        spark.sql("SELECT date'0001-01-01' AS day").write.parquet(f"{tmp_path}/t")
    assert find_spark_requirement({}, f"{tmp_path}/t", []) is None
    rows = read_source(LocalEngine(), f"{tmp_path}/t", ReadSettings()).rows
    table = pa.Table.from_batches(rows.to_engine_rows().iter_batches())
    assert table.to_pylist() == [{"day": datetime.date(1, 1, 1)}]
