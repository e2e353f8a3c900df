"""A job whose input changes between passes fails with exit code 1 and publishes nothing."""

import datetime
import decimal
import json
import time
from importlib import import_module

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ensemble_lib.core.errors import InputChangedError
from ensemble_lib.core.settings.read_settings import ReadSettings
from ensemble_lib.engines.local.local_engine import LocalEngine
from ensemble_lib.engines.spark.reading import filter_rows
from ensemble_lib.io.reading.consistency import ChecksummedRows
from ensemble_lib.io.reading.input_reader import read_source

ON_SPARK = pytest.mark.parametrize("engine", ["spark"], indirect=True)
LOCAL = pytest.mark.parametrize("engine", ["local"], indirect=True)
CLUSTER_OPTIONS = ("-k", 2, "--features", "x,y")


def write_rows(path, seed):
    """Write a Parquet file whose row count and size are the same for every seed."""
    random, labels = np.random.default_rng(seed), np.arange(40) % 2
    points = random.normal(size=(40, 2)) + 9 * labels[:, None]
    members = {name: random.permutation(labels) + seed for name in ("a", "b", "c")}
    frame = pd.DataFrame(points, columns=["x", "y"]).assign(id=range(40), **members)
    path.parent.mkdir(exist_ok=True)
    frame.to_parquet(path, compression=None, use_dictionary=False)
    return path


def run_before(monkeypatch, command, function_name, action):
    """Make `action` run before each call of `function_name` in the module of `command`."""
    module = import_module(f"ensemble_lib.commands.{command}")
    original = getattr(module, function_name)

    def call_after_action(*arguments, **keywords):
        action()
        return original(*arguments, **keywords)

    monkeypatch.setattr(module, function_name, call_after_action)


def assert_failed(outcome, output):
    assert (outcome.code, "The input changed during the job" in outcome.err) == (1, True), outcome
    assert not output.exists()


@pytest.mark.parametrize("change", ["replace", "delete", "truncate"])
def test_cluster_fails_if_a_file_changes(run_command, monkeypatch, tmp_path, change):
    path = write_rows(tmp_path / "rows.parquet", 0)
    actions = {
        "replace": lambda: write_rows(path, 1),
        "delete": path.unlink,
        "truncate": lambda: path.write_bytes(b"PAR1"),
    }
    run_before(monkeypatch, "cluster", "write_assignments", actions[change])
    output = tmp_path / "out"
    assert_failed(run_command("cluster", path, output, *CLUSTER_OPTIONS), output)


@LOCAL
@pytest.mark.parametrize(
    ("command", "function_name", "options"),
    [
        ("predict", "write_assignments", ()),
        ("consensus", "write_assignments", ("--members", "a,b,c")),
        ("coassociation", "_collect_label_matrix", ("--members", "a,b,c", "--id", "id")),
    ],
)
def test_other_commands_fail(run_command, monkeypatch, tmp_path, command, function_name, options):
    path, output = write_rows(tmp_path / "rows.parquet", 0), tmp_path / "out"
    fitted = [tmp_path / "fitted"] if command == "predict" else []
    if fitted:
        assert run_command("cluster", path, *fitted, *CLUSTER_OPTIONS).code == 0
    run_before(monkeypatch, command, function_name, lambda: write_rows(path, 1))
    assert_failed(run_command(command, *fitted, path, output, *options), output)


@LOCAL
def test_evaluate_fails_if_the_output_is_republished(run_command, monkeypatch, tmp_path):
    path, output = write_rows(tmp_path / "rows.parquet", 0), tmp_path / "out"
    arguments = "cluster", path, output, *CLUSTER_OPTIONS, "--overwrite"
    assert run_command(*arguments).code == 0
    run_before(monkeypatch, "evaluate", "_compute_davies_bouldin", lambda: run_command(*arguments))
    outcome = run_command("evaluate", output)
    assert (outcome.code, "another run published" in outcome.err) == (1, True)


def test_a_file_added_during_the_job_is_not_read(run_command, monkeypatch, tmp_path):
    directory, output = write_rows(tmp_path / "rows/a.parquet", 0).parent, tmp_path / "out"
    run_before(
        monkeypatch, "cluster", "write_assignments", lambda: write_rows(directory / "b.parquet", 1)
    )
    assert run_command("cluster", directory, output, *CLUSTER_OPTIONS).code == 0
    assert json.loads((output / "run.json").read_text())["rows"]["total"] == 40


@ON_SPARK
def test_partitions_that_where_excludes_may_change(engine, tmp_path):
    selected, excluded = (write_rows(tmp_path / f"day={day}/a.parquet", 0) for day in (1, 2))
    source = read_source(engine, str(tmp_path), ReadSettings(where="day = 1"))
    write_rows(excluded, 1)
    source.check_unchanged()
    write_rows(selected, 1)
    with pytest.raises(InputChangedError, match="day=1/a.parquet was modified"):
        source.check_unchanged()


@ON_SPARK
@pytest.mark.parametrize(
    ("command", "options", "change"),
    [
        ("cluster", CLUSTER_OPTIONS, "replace"),
        ("cluster", CLUSTER_OPTIONS, "delete"),
        ("consensus", ("--members", "a,b,c"), "replace"),
    ],
)
def test_a_catalog_table_changes(
    run_command, spark, monkeypatch, tmp_path, command, options, change
):
    path, output = write_rows(tmp_path / "rows/a.parquet", 0), tmp_path / "out"
    spark.read.parquet(str(path)).createOrReplaceTempView("changing")
    action = path.unlink if change == "delete" else lambda: write_rows(path, 1)
    run_before(monkeypatch, command, "write_assignments", action)
    assert_failed(run_command(command, "table:changing", output, *options), output)


@pytest.mark.parametrize(
    ("values", "other_value"),
    [
        ([0.1, 0.2, 0.3, -0.6, float("nan"), float("inf"), 1e308, 1e308], 0.2),
        ([1, 2**62 // 10**12], 2),
        ([True, False], False),
        (["a", "bc"], "b"),
        ([decimal.Decimal("1.5")], decimal.Decimal("2.5")),
        ([datetime.date(2024, 1, 1)], datetime.date(2024, 1, 2)),
        ([[1.0, 2.0], []], [1.0, 3.0]),
        ([{"values": [1.0]}], {"values": [2.0]}),
    ],
)
def test_checksums_depend_on_values_and_not_on_order(values, other_value):
    def summarise_values(column, expected):
        batches = pa.table({"x": column}).to_batches(max_chunksize=2)
        rows = ChecksummedRows(LocalEngine(1).from_arrow(pa.Table.from_batches(batches)), expected)
        return rows.summarise(["x"], lambda part: sum(map(len, part)), int.__add__)

    expected = {}
    assert summarise_values([*values, None], expected) == len(values) + 1
    summarise_values([None, *reversed(values)], expected)
    with pytest.raises(InputChangedError, match="column 'x'"):
        summarise_values([other_value, *values[1:], None], expected)


@pytest.mark.parametrize("clock", ["current_timestamp()", "CURRENT_TIMESTAMP", "now ( )"])
def test_the_clock_in_a_condition_is_read_once(spark, clock):
    start = int(time.time() * 1000)
    frame = spark.range(start, start + 60_000).selectExpr("id", "'now()' AS text")
    rows = filter_rows(frame, f"timestamp_millis(id) > {clock} AND text = 'now()'")
    assert 0 < rows.count() == rows.count() < 60_000
