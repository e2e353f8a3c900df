"""SQLite, DuckDB and PostgreSQL as INPUT."""

import json
import socket
import sqlite3
import sys
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from decimal import Decimal
from typing import NamedTuple
from urllib.parse import urlsplit

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from postgres_server import create_database

import ensemble_lib as el
from ensemble_lib.cli.main import main
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.read_settings import ReadSettings
from ensemble_lib.engines.local.local_engine import LocalEngine
from ensemble_lib.engines.spark.spark_engine import SparkEngine
from ensemble_lib.io.reading.databases.connection import FETCH_ROWS
from ensemble_lib.io.reading.input_reader import read_source

ROW_COUNT = 60
CUSTOMERS = "CREATE TABLE customers (id INTEGER, spend FLOAT8, visits INTEGER, plan TEXT); " + (
    "INSERT INTO customers VALUES "
    + ", ".join(
        f"({i}, {i % 2 * 100 + i * 7 % 11}.5, {i % 2 * 30 + i % 7}, '{'ab'[i % 2]}')"
        for i in range(ROW_COUNT)
    )
)
FIT_FLAGS = ["-k", "2", "--exclude", "id"]


class Database(NamedTuple):
    address: str
    execute: Callable[[str], object]


@pytest.fixture(params=["sqlite", "duckdb", "postgres"])
def database(request, tmp_path):
    """A database with the one table `customers`. The files' names do not tell their format."""
    path = tmp_path / "shop #1?.db"
    if request.param == "postgres":
        with create_database() as (url, cursor):
            cursor.executescript(CUSTOMERS)
            yield Database(url, cursor.executescript)
        return

    def execute_script(script):
        driver = sqlite3 if request.param == "sqlite" else duckdb
        with closing(driver.connect(str(path))) as connection:
            getattr(connection, "executescript", connection.execute)(script)

    execute_script(CUSTOMERS)
    yield Database(str(path), execute_script)


def select_databases(*names):
    return pytest.mark.parametrize("database", names, indirect=True)


def open_rows(address, query=None, engine=None):
    return read_source(engine or LocalEngine(1), address, ReadSettings(query=query)).rows


def collect_rows(rows):
    return pa.Table.from_batches(list(rows.to_engine_rows().iter_batches()), rows.schema)


def read_table(address, query=None):
    return collect_rows(open_rows(address, query))


@pytest.fixture
def run_failing_job(tmp_path, capsys):
    """Run `cluster`; check that it fails in one line and publishes nothing, and return the line."""

    def run_job(exit_code, address, *flags):
        assert main(["cluster", address, str(tmp_path / "out"), *flags]) == exit_code
        (message,) = [line for line in capsys.readouterr().err.splitlines() if line.endswith(".")]
        assert not (tmp_path / "out").exists()
        return message

    return run_job


def test_all_commands_read_a_database(database, tmp_path, capsys):
    fit, scored = str(tmp_path / "fit"), str(tmp_path / "scored")
    assert main(["cluster", database.address, fit, *FIT_FLAGS]) == 0
    rows = pq.read_table(tmp_path / "fit" / "assignments").to_pylist()
    assert len(rows) == ROW_COUNT
    assert len({(row["plan"], row["cluster"]) for row in rows}) == 2

    query = "SELECT * FROM customers WHERE id < 20; /* done */ -- Ann's rows"
    run = el.predict(fit, database.address, scored, query=query)
    assert run.assignments["cluster"].tolist() == [row["cluster"] for row in rows[:20]]
    assert run.record["settings"]["query"] == query and run.record["engine"] == "local"
    assert el.evaluate(scored)["rows"] == 20

    labels = "SELECT plan, id % 2 AS parity FROM customers"
    merged = str(tmp_path / "merged")
    capsys.readouterr()
    assert main(["consensus", database.address, merged, "--query", labels, "--json"]) == 0
    assert [entry["rows"] for entry in json.loads(capsys.readouterr().out)["clusters"]] == [30, 30]


def test_every_pass_reads_the_same_rows(database):
    rows = open_rows(database.address, "SELECT id, random() AS noise FROM customers -- all")
    first_pass = collect_rows(rows)
    database.execute("DELETE FROM customers")
    assert len(first_pass) == ROW_COUNT and collect_rows(rows) == first_pass


@select_databases("sqlite")
def test_spark_gets_the_same_rows(database, spark):
    rows = collect_rows(open_rows(database.address, engine=SparkEngine(spark)))
    assert rows.sort_by("id").to_pylist() == read_table(database.address).to_pylist()


def test_a_query_cannot_write(database, tmp_path):
    copy = tmp_path / "copy"
    for query in (
        "DELETE FROM customers",
        "DELETE FROM customers RETURNING *",
        "SELECT 1; DROP TABLE customers",
        "WITH gone AS (DELETE FROM customers RETURNING *) SELECT * FROM gone",
        "SELECT 1) AS q; COMMIT; DELETE FROM customers; SELECT * FROM (SELECT 1",
        f"COPY customers TO '{copy}'",
        f"VACUUM INTO '{copy}'",
    ):
        with pytest.raises(InputError, match="rejected the read-only SELECT"):
            read_table(database.address, query)
    assert len(read_table(database.address)) == ROW_COUNT and not copy.exists()


@select_databases("postgres")
def test_a_function_cannot_write(database):
    database.execute(
        "CREATE FUNCTION clear() RETURNS int AS 'DELETE FROM customers RETURNING 1' LANGUAGE sql"
    )
    with pytest.raises(InputError, match="read-only transaction"):
        read_table(database.address, "SELECT clear()")


@select_databases("duckdb")
def test_duckdb_reads_no_other_file(database, tmp_path):
    (tmp_path / "other.csv").write_text("x\n1\n")
    with pytest.raises(InputError, match="disabled by configuration"):
        read_table(database.address, f"FROM '{tmp_path / 'other.csv'}'")


@select_databases("duckdb")
def test_a_file_that_the_caller_has_open_is_read(database):
    with duckdb.connect(database.address, read_only=True):
        assert len(read_table(database.address, "PIVOT customers ON plan USING sum(spend)")) > 0


@select_databases("postgres")
def test_a_timeout_is_no_input_error(database, run_failing_job):
    url = f"{database.address}?application_name=a@b&options=-cstatement_timeout%3D1000"
    message = run_failing_job(1, url, "--query", "SELECT pg_sleep(60)")
    assert "aborted the query (canceling statement due to statement timeout)" in message


def test_several_tables_are_named(database, run_failing_job):
    database.execute('CREATE VIEW "Top Buyers" AS SELECT * FROM customers')
    message = run_failing_job(2, database.address)
    assert '2 tables ("Top Buyers", customers)' in message and "--query" in message


def test_a_wrong_query_gives_one_sentence(database, run_failing_job):
    message = run_failing_job(2, database.address, "--query", "SELECT salary FROM customers")
    assert "rejected the" in message and "salary" in message
    empty = run_failing_job(2, database.address, "--query", "SELECT * FROM customers WHERE id < 0")
    assert "no rows" in empty


@select_databases("duckdb", "postgres")
def test_a_missing_extra_gives_one_sentence(database, run_failing_job, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    monkeypatch.setitem(sys.modules, "adbc_driver_postgresql.dbapi", None)
    assert 'pip install ".[sql]"' in run_failing_job(1, database.address)


@select_databases("sqlite", "duckdb")
def test_a_damaged_file_gives_one_sentence(database, run_failing_job):
    with open(database.address, "r+b") as file:
        file.seek(20)
        file.write(b"\xff" * 5_000)
    assert run_failing_job(2, database.address).startswith(f"Cannot open {database.address} (")


def test_text_that_is_not_utf8_is_refused_and_not_altered(tmp_path, run_failing_job):
    with closing(sqlite3.connect(tmp_path / "towns.sqlite")) as connection:
        connection.execute(
            "CREATE TABLE towns AS SELECT 1 AS size, CAST(x'4bf66c6e' AS TEXT) AS name"
        )
    assert "Could not decode to UTF-8" in run_failing_job(2, str(tmp_path / "towns.sqlite"))


def test_a_query_needs_a_database(tmp_path, run_failing_job):
    (tmp_path / "rows.csv").write_text("x\n1\n")
    message = run_failing_job(2, str(tmp_path / "rows.csv"), "--query", "SELECT 1")
    assert message.startswith("--query needs a SQLite file")
    with pytest.raises(InputError, match="`query` needs"):
        el.cluster(pa.table({"x": [1]}), query="SELECT 1")


@select_databases("postgres")
def test_a_connection_lost_while_streaming_gives_one_sentence(database, run_failing_job):
    query = (
        "SELECT i, CASE WHEN i = 50000 THEN pg_terminate_backend(pg_backend_pid()) END AS ended "
        "FROM generate_series(1, 90000) i"
    )
    message = run_failing_job(1, database.address, "--query", query)
    assert message.startswith("The connection to postgresql://ensemble:***@") and "lost" in message


@pytest.mark.parametrize("password", ["hunter2", "hun@ter2/x y", "12/hun?ter2", "hunter2%zz"])
def test_a_refused_connection_hides_the_password(password, run_failing_job, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}/shop"
        message = run_failing_job(1, f"postgresql+psycopg://ann:{password}@{address}")
    assert message.startswith(f"Cannot connect to postgresql+psycopg://ann:***@{address} (")
    assert "refused" in message and "ter2" not in message
    (failure_file,) = tmp_path.glob("*.json")
    assert "ter2" not in failure_file.read_text()


@select_databases("postgres")
@pytest.mark.parametrize(
    "template", ["{user}:{password}@{host}", "{user}@{host}?password={password}"]
)
def test_no_output_holds_the_password(database, template, tmp_path, capsys):
    parts, password = urlsplit(database.address), "s3cr@t/;w0rd"
    user, host = f"reader_{parts.path[1:]}", f"127.0.0.1:{parts.port}{parts.path}"
    database.execute(
        f"CREATE USER {user} PASSWORD '{password}'; GRANT SELECT ON customers TO {user}"
    )
    url = "postgres://" + template.format(user=user, password=password, host=host)
    assert main(["cluster", url, str(tmp_path / "out"), *FIT_FLAGS, "--verbose"]) == 0
    assert main(["cluster", url.replace("w0rd", "w0rds"), str(tmp_path / "no"), "--verbose"]) == 1
    log = "".join(capsys.readouterr())
    assert "password authentication failed" in log and "w0rd" not in log
    assert not [path for path in tmp_path.rglob("*.*") if b"w0rd" in path.read_bytes()]


@select_databases("sqlite")
def test_sqlite_columns_get_a_type_that_fits_all_cells(database):
    database.execute(
        "CREATE TABLE mixed (late, widened, marked, coded, raw); "
        f"WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < {FETCH_ROWS}) "
        "INSERT INTO mixed SELECT NULL, 1, 1, 1, 'a' FROM n; "
        "INSERT INTO mixed VALUES ('x', 2.5, '', 'A7', x'00'), (NULL, NULL, 'NA', 2.5, NULL)"
    )
    assert read_table(database.address, "SELECT * FROM mixed")[FETCH_ROWS:].to_pydict() == {
        "late": [None, "x", None],
        "widened": [1.0, 2.5, None],
        "marked": [1, None, None],
        "coded": ["1", "A7", "2.5"],
        "raw": [b"a", b"\0", None],
    }


@select_databases("duckdb", "postgres")
def test_types_that_parquet_lacks_are_converted(database):
    database.execute("CREATE TYPE mood AS ENUM ('sad', 'glad')")
    key = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
    table = read_table(
        database.address,
        f"SELECT '{key}'::uuid AS key, '[1]'::json AS document, 'glad'::mood AS mood, "
        "INTERVAL '1 month 2 hours' AS wait, ARRAY['a', 'b'] AS tags, "
        "'infinity'::date AS day, '-infinity'::timestamp AS start, "
        "ARRAY[INTERVAL '1 day'] AS waits",
    )
    expected = [key, "[1]", "glad", timedelta(days=30, hours=2), ["a", "b"], None, None]
    assert list(table.to_pylist()[0].values())[:-1] == expected
    pq.write_table(table, pa.BufferOutputStream())


@select_databases("postgres")
def test_postgres_numerics_are_numbers_and_keep_long_ids(database):
    table = read_table(
        database.address,
        "SELECT 12.50 AS price, 'Infinity'::numeric AS ratio, 9007199254740993::numeric AS id, "
        "1e20::numeric + 1 AS long_id, ARRAY[1.5, 2] AS vector, 3.25::money AS fee, "
        "'127.0.0.1'::inet AS host, '{}'::jsonb AS document, NULL::numeric AS unknown",
    )
    assert table.to_pylist() == [
        {
            "price": 12.5,
            "ratio": float("inf"),
            "id": 2**53 + 1,
            "long_id": Decimal(10**20 + 1),
            "vector": [1.5, 2.0],
            "fee": 3.25,
            "host": "127.0.0.1/32",
            "document": "{}",
            "unknown": None,
        }
    ]
