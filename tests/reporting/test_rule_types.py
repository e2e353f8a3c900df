"""Rules give the fitted clusters for each stored type, in DuckDB and both Spark ANSI modes."""

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from explained import evaluate_in_duckdb, fit_and_explain

from ensemble_lib.reporting.explanation.records import (
    build_case_expression,
    convert_to_standard_quotes,
)
from ensemble_lib.reporting.explanation.sql_literals import format_literal

pytestmark = pytest.mark.slow

GROUP = np.arange(90) % 3
VALUES = 1 + 10 * GROUP + np.random.default_rng(0).random(90)


@pytest.fixture(params=["true", "false"], ids=["ansi", "legacy"])
def evaluate_in_spark(spark, request):
    previous = spark.conf.get("spark.sql.ansi.enabled")
    spark.conf.set("spark.sql.ansi.enabled", request.param)
    yield lambda sql, frame: [row[0] for row in frame.selectExpr(sql).collect()]
    spark.conf.set("spark.sql.ansi.enabled", previous)


def test_a_list_with_nan_compares_numbers(spark, evaluate_in_spark):
    values = [1.0, 0.1, 2.0, float("nan"), float("inf")]
    sql = f"`v` IN ({', '.join(map(format_literal, values[:2] + values[3:]))})"
    frame = spark.createDataFrame([(value,) for value in values], "v double")
    expected = [True, True, False, True, True]
    assert evaluate_in_spark(sql, frame) == evaluate_in_duckdb(sql, {"v": values}) == expected


@pytest.mark.parametrize("factor", [1e-17, -1e-30, 1e30])
def test_numeric_text_of_any_magnitude(spark, evaluate_in_spark, factor):
    cells = list(map(repr, (VALUES * factor).tolist()))
    record, expected = fit_and_explain({"v": cells}, 3)
    sql = build_case_expression(record)
    frame = spark.createDataFrame([(cell,) for cell in cells], "v string")
    assert evaluate_in_spark(sql, frame) == evaluate_in_duckdb(sql, {"v": cells}) == expected


def test_numeric_text_beyond_every_decimal_type_gets_no_rule():
    record, _ = fit_and_explain({"v": list(map(repr, (VALUES * 1e-45).tolist()))}, 3)
    assert build_case_expression(record) is None


def test_durations_as_intervals_and_as_integers(spark, evaluate_in_spark):
    ticks = ((VALUES - 15) * 1e10).astype(np.int64)
    rows = {"wait": ticks.astype("m8[us]")}
    record, expected = fit_and_explain(rows, 3)
    sql = build_case_expression(record)
    integers = spark.createDataFrame([(tick,) for tick in ticks.tolist()], "wait long")
    intervals = integers.selectExpr("wait * INTERVAL '0.000001' SECOND AS wait")
    assert evaluate_in_spark(sql, integers) == evaluate_in_spark(sql, intervals) == expected
    assert evaluate_in_duckdb(sql, {"wait": ticks}) == evaluate_in_duckdb(sql, rows) == expected


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_duration_rules_run_in_duckdb_on_the_assignments(run_command, tmp_path, unit):
    source, output = tmp_path / "in.parquet", tmp_path / "out"
    durations = (VALUES * 60).astype("m8[s]").astype(f"m8[{unit}]")
    pq.write_table(pa.table({"wait": durations}), source)
    result = run_command("cluster", source, output, "-k", 3)
    assert result.code == 0, result.err
    sql = convert_to_standard_quotes((output / "rules.sql").read_text())
    with duckdb.connect(config={"threads": 1}) as database:
        query = f"SELECT cluster, {sql} FROM '{output}/assignments/*.parquet'"
        assert set(database.sql(query).fetchall()) == {(0, 0), (1, 1), (2, 2)}
