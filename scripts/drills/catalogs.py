"""Nightly refits from and into Iceberg, Delta and Hive tables, while another session reads them.

Usage: scripts/catalogs [KIND...]    of iceberg, delta and hive; that script brings Spark and jars.
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pyspark
from harness import check_condition, make_blobs, read_assignments, run_cli

from ensemble_lib.core.settings.read_settings import ReadSettings
from ensemble_lib.engines.spark.session import start_spark
from ensemble_lib.engines.spark.spark_engine import SparkEngine
from ensemble_lib.io.reading.input_reader import read_source

CENTRES = {"a": (0, 0), "b": (12, 0), "c": (0, 12)}
ROWS = 300
DATABASES = {"iceberg": "ice.lake", "delta": "spark_catalog.shop", "hive": "spark_catalog.shop"}
INPUT_TABLE_OPTIONS = {
    "iceberg": "TBLPROPERTIES ('format-version' = '2', 'write.delete.mode' = 'merge-on-read')",
    "delta": "TBLPROPERTIES ('delta.enableDeletionVectors' = 'true')",
    "hive": "OPTIONS (fileFormat 'orc')",
}
"""With these options, deleted rows remain in the data files."""
HISTORY_QUERIES = {"iceberg": "SELECT * FROM {}.history", "delta": "DESCRIBE HISTORY {}"}

# Hive's own server listens on every address, so this gives its handler a socket on loopback.
METASTORE_SOURCE = """
import java.net.InetSocketAddress;
import org.apache.hadoop.hive.conf.HiveConf;
import org.apache.hadoop.hive.metastore.*;
import org.apache.thrift.server.TThreadPoolServer;
import org.apache.thrift.transport.TServerSocket;

public class Metastore {
    public static void main(String[] port) throws Exception {
        var conf = new HiveConf();
        var handler = RetryingHMSHandler.getProxy(
            conf, new HiveMetaStore.HMSHandler("drill", conf, false), false);
        var socket = new TServerSocket(
            new InetSocketAddress("127.0.0.1", Integer.parseInt(port[0])));
        var processor = new TSetIpAddressProcessor<>(handler);
        new TThreadPoolServer(new TThreadPoolServer.Args(socket).processor(processor)).serve();
    }
}
"""


@contextmanager
def start_metastore(directory):
    """Run a Hive metastore from Spark's jars in a subprocess, and yield its Thrift URI."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (directory / "Metastore.java").write_text(METASTORE_SOURCE)
    settings = {
        "hive.metastore.warehouse.dir": directory / "warehouse",
        "hive.metastore.schema.verification": "false",
        "datanucleus.schema.autoCreateAll": "true",
    }
    java = Path(os.environ["JAVA_HOME"], "bin", "java")
    command = [java, "-Xmx512m", "-XX:TieredStopAtLevel=1", "--class-path"]
    command += [f"{pyspark.__path__[0]}/jars/*", *(f"-D{k}={v}" for k, v in settings.items())]
    with open(directory / "metastore.log", "w") as log:
        server = subprocess.Popen(
            [*command, "Metastore.java", str(port)], cwd=directory, stdout=log, stderr=log
        )
    try:
        while True:
            check_condition(
                server.poll() is None, (directory / "metastore.log").read_text()[-2000:]
            )
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.5)
        yield f"thrift://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


def start_catalog_session(kind, jars, directory, address):
    iceberg = "spark.sql.catalog.ice"
    connectors = {
        "iceberg": {
            "spark.sql.extensions": "org.apache.iceberg.spark.extensions."
            "IcebergSparkSessionExtensions",
            iceberg: "org.apache.iceberg.spark.SparkCatalog",
            f"{iceberg}.uri": address,
            f"{iceberg}.cache-enabled": "false",
            # Hive's tables for locks come with its schema tool, which Spark does not ship.
            "spark.hadoop.iceberg.engine.hive.lock-enabled": "false",
        },
        "delta": {
            "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
            "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
            "spark.databricks.delta.dynamicPartitionOverwrite.enabled": "false",
            "spark.databricks.delta.snapshotPartitions": "1",
        },
    }
    conf = {
        "spark.jars": jars,
        "spark.hadoop.hive.metastore.uris": address,
        "spark.sql.warehouse.dir": str(directory / "warehouse"),
        "spark.sql.shuffle.partitions": "1",
    }
    return start_spark("local[2]", conf | connectors.get(kind, {}), catalog=True, small=True)


@contextmanager
def poll_tables(spark, tables):
    """Read `tables` repeatedly in another session; yield counts by (table, row count or error)."""
    session = spark.newSession()
    read_counts = Counter()
    stop_event = threading.Event()

    def read_until_stopped():
        while not stop_event.wait(0.5):
            for table in tables:
                try:
                    session.catalog.refreshTable(table.partition(" ")[0])
                    read_counts[
                        table, len(session.sql(f"SELECT cluster FROM {table}").collect())
                    ] += 1
                except Exception as error:
                    read_counts[table, str(error)[:200]] += 1

    (thread := threading.Thread(target=read_until_stopped)).start()
    try:
        yield read_counts
    finally:
        stop_event.set()
        thread.join()


@contextmanager
def check_grant_survives(spark, table):
    """Grant SELECT on `table`, and check on exit that the grant still exists."""
    hive = spark._jvm.org.apache.hadoop.hive
    api, conf = hive.metastore.api, hive.conf.HiveConf()
    conf.set("hive.metastore.uris", spark.conf.get("spark.hadoop.hive.metastore.uris"))
    client, user = hive.metastore.HiveMetaStoreClient(conf), api.PrincipalType.USER
    subject = api.HiveObjectRef(api.HiveObjectType.TABLE, *table.split(".")[1:], None, None)
    privilege = api.PrivilegeGrantInfo("SELECT", 0, "owner", user, False)
    privileges = api.PrivilegeBag()
    privileges.addToPrivileges(api.HiveObjectPrivilege(subject, "analyst", user, privilege))
    client.grant_privileges(privileges)
    yield
    check_condition(
        len(client.list_privileges("analyst", user, subject)) == 1, f"{table} lost its grant"
    )
    client.close()


def run_drill(spark, kind, directory):
    users, full_table, daily = (
        f"{DATABASES[kind]}.{kind}_{n}" for n in ("users", "whole", "daily")
    )
    provider, output = "parquet" if kind == "hive" else kind, directory / kind
    if kind == "delta":
        spark.conf.set("spark.sql.sources.default", kind)
    rows = make_blobs(CENTRES, [ROWS // 3] * 3, 0).drop(columns="group")
    spark.createDataFrame(rows).coalesce(1).createOrReplaceTempView("fresh")
    spark.sql(
        f"CREATE TABLE {users} USING {kind} {INPUT_TABLE_OPTIONS[kind]} AS SELECT * FROM fresh"
    )

    def describe_table(table):
        return {row[0]: row[1] for row in spark.sql(f"DESCRIBE TABLE EXTENDED {table}").collect()}

    def run_cluster_job(*arguments, source=f"table:{users}"):
        common = "-k", 3, "--features", "x0,x1", "--overwrite", "--engine", "spark"
        return run_cli("cluster", source, output, *common, *arguments)

    def run_nightly_job(day, *keep):
        """Refit into the full table, predict into the partition `day`; return assignments."""
        refit = "--previous", output, "--run-id", day, "--output-table", full_table, *keep
        exit_code, message = run_cluster_job(*refit)
        check_condition(exit_code == 0, f"{kind}, {day}: {message}")
        predict_partition(day)
        return read_assignments(output)

    def predict_partition(day):
        table = "--output-table", daily, "--partition", f"day={day}", "--keep", "id"
        exit_code, message = run_cli(
            "predict", output, f"table:{users}", directory / f"{kind}-day", "--overwrite", *table
        )
        check_condition(exit_code == 0, f"{kind}, partition {day}: {message}")

    def delete_rows(condition):
        if kind == "hive":
            spark.sql(f"INSERT OVERWRITE {users} SELECT * FROM fresh WHERE NOT ({condition})")
        else:
            spark.sql(f"DELETE FROM {users} WHERE {condition}")

    if kind == "hive":  # Spark writes Hive SerDe tables through a separate code path
        columns = "id bigint, cluster int, belief float, core boolean, fringe array<int>"
        spark.sql(f"CREATE TABLE {daily} ({columns}) PARTITIONED BY (day string) STORED AS ORC")
    delete_rows("id % 10 = 0")
    first = run_nightly_job("d1", "--keep", "id")
    check_condition(
        len(first) == 270 and (first.id % 10 > 0).all(), f"{kind}: deleted rows were read"
    )
    spark.sql(f"ALTER TABLE {full_table} SET TBLPROPERTIES (team = 'growth')")
    with (
        check_grant_survives(spark, full_table),
        poll_tables(spark, [full_table, f"{daily} WHERE day = 'd1'"]) as read_counts,
    ):
        delete_rows("id % 10 < 2")
        second = run_nightly_job("d2", "--keep", "id")
        delete_rows("id % 10 < 3")
        third = run_nightly_job("d3", "--keep", "id,x0")
        predict_partition("d2")
    expected_reads = {
        (full_table, 270),
        (full_table, 240),
        (full_table, 210),
        (f"{daily} WHERE day = 'd1'", 270),
    }
    check_condition(read_counts.keys() == expected_reads, f"{kind}: the reader saw {read_counts}")
    joined = first.merge(third, on="id")
    check_condition(
        len(second) == 240 and joined.cluster_x.equals(joined.cluster_y),
        f"{kind}: cluster numbers changed",
    )
    written = sorted(map(tuple, spark.table(full_table).select("id", "x0", "cluster").collect()))
    check_condition(
        written == list(zip(third.id, third.x0, third.cluster, strict=True)), f"{kind}: rows"
    )
    days = dict(spark.table(daily).groupBy("day").count().collect())
    check_condition(
        days == {"d1": 270, "d2": 210, "d3": 210}, f"{kind}: the partitions hold {days}"
    )
    check_condition(
        describe_table(full_table)["Provider"] == provider, f"{kind}: the table changed its format"
    )
    check_condition(
        "team=growth" in describe_table(full_table)["Table Properties"], f"{kind}: a new table"
    )

    exit_code, message = run_cluster_job("--run-id", "d2", "--output-table", full_table)
    check_condition(
        exit_code == 0 and spark.table(full_table).count() == 210,
        f"{kind}, repeated run id: {message}",
    )
    if kind in HISTORY_QUERIES:
        # Delta lists the property and the new column too.
        commits = spark.sql(HISTORY_QUERIES[kind].format(full_table)).count()
        check_condition(commits == {"iceberg": 3, "delta": 5}[kind], f"{kind}: {commits} commits")

    # A Hive metastore rejects a change of column positions in an Iceberg table.
    exit_code, message = run_cluster_job("--keep", "id,x1", "--output-table", full_table)
    refused = kind == "iceberg" and exit_code == 2 and "catalog refuses" in message
    columns = spark.table(full_table).columns
    check_condition(
        refused or (exit_code == 0 and "x0" not in columns), f"{kind}, other columns: {message}"
    )
    print(f"{kind}: with a column fewer, {'refused before the fit' if refused else 'replaced'}")

    location = describe_table(users)["Location"].removeprefix("file:")
    refusals = {
        "differ in the column": (daily, "--partition", "day=d4"),
        "not written by ensemble-lib|is the input": (users,),
        "no database": (f"{DATABASES[kind]}_none.seg",),
    }
    for reason, table in refusals.items():
        exit_code, message = run_cluster_job("--output-table", *table)
        failure = json.loads((directory / f"{kind}.failed.json").read_text())
        check_condition(
            exit_code == 2 == failure["exit_code"] and re.search(reason, message),
            f"{kind}: {message}",
        )
    exit_code, message = run_cluster_job(source=location)
    if kind == "iceberg":
        check_condition(
            exit_code == 2 and "table:db.name" in message, f"{kind}, by its directory: {message}"
        )
    else:
        check_condition(
            exit_code == 0 and len(read_assignments(output)) == 210,
            f"{kind}, by its directory: {message}",
        )
    for source in (f"table:{users}", location) if kind == "delta" else ():
        opened_rows = read_source(SparkEngine(spark), source, ReadSettings()).rows
        row_count = opened_rows.count()
        spark.sql(f"INSERT INTO {users} SELECT * FROM fresh LIMIT 1")
        check_condition(opened_rows.count() == row_count, f"{source}: a later commit was read")
    n_tables = spark.sql(f"SHOW TABLES IN {DATABASES[kind]} LIKE '{kind}*'").count()
    check_condition(n_tables == 3, f"{kind}: {n_tables} tables are left")
    print(
        f"{kind}: {read_counts.total()} reads during two nights, each of a whole table", flush=True
    )


def main(kind, jars):
    with tempfile.TemporaryDirectory() as name, start_metastore(directory := Path(name)) as address:
        spark = start_catalog_session(kind, jars, directory, address)
        spark.sql(f"CREATE NAMESPACE {DATABASES[kind]}")
        run_drill(spark, kind, directory)
        print(f"{kind}: passed on Spark {spark.version}")
        spark.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
