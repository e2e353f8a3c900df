"""A Connect client's program. It has its own process, which can hold only one session type."""

import json
import operator
import sys
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession
from pyspark.sql.connect.conf import RuntimeConf

import ensemble_lib as el
from ensemble_lib.cli.main import main
from ensemble_lib.core.settings.read_settings import ReadSettings
from ensemble_lib.engines.local.local_store import LocalLocation
from ensemble_lib.engines.spark.locations import check_shared_directory
from ensemble_lib.engines.spark.spark_engine import SparkEngine
from ensemble_lib.engines.spark.spark_tasks import SparkRunner
from ensemble_lib.io.reading.input_reader import read_source
from ensemble_lib.ml import EnsembleClusteringModel

POINTS = np.random.default_rng(0).normal(size=(90, 2)) + np.repeat(np.eye(3, 2) * 12, 30, axis=0)
ROWS = pd.DataFrame(POINTS.round(3), columns=["x", "y"]).assign(id=range(90), tag=["a", "b"] * 45)
FIT = {"k": 3, "features": ["x", "y"], "describe": ["tag"]}
OPTIONS = ["-k", "3", "--features", "x,y", "--describe", "tag"]


def hide_settings():
    """Make Spark settings unreadable to this library, as a serverless platform does."""

    def raise_unavailable(self, key, *_):
        raise AnalysisException(f"[CONFIG_NOT_AVAILABLE] Configuration {key} is not available.")

    def is_library_caller():
        return sys._getframe(2).f_globals["__name__"].startswith("ensemble_lib")

    get = RuntimeConf.get
    RuntimeConf.get = lambda *arguments: (
        raise_unavailable(*arguments) if is_library_caller() else get(*arguments)
    )
    RuntimeConf.set = RuntimeConf.unset = raise_unavailable


def run_command(*arguments):
    with redirect_stderr(StringIO()) as log:
        return main([str(argument) for argument in arguments]), log.getvalue()


def has_same_counts(record, local_run):
    return all(record[key] == local_run[key] for key in ("rows", "clusters", "belief"))


def check_command_opens_its_own_session(address, local_run):
    Path("store/rows").mkdir(parents=True)
    ROWS.to_csv("store/rows/all.csv.gz", index=False)
    code, log = run_command(
        "cluster", "viewfs://far/store/rows", "out", *OPTIONS, "--master", address
    )
    assert code == 0, log
    record = json.loads(Path("out/run.json").read_text())
    assert record["engine"] == "spark" and has_same_counts(record, local_run.record)
    assert SparkSession.getActiveSession() is None


def check_frame_is_clustered(spark, local_run):
    run = el.cluster(spark.createDataFrame(ROWS), **FIT)
    actual = run.assignments.toPandas().sort_values("id")
    assert actual.cluster.tolist() == local_run.assignments.cluster.tolist()
    assert has_same_counts(run.record, local_run.record)


def check_tasks_run_on_the_server(spark):
    assert SparkRunner(spark).map(operator.sub, range(3), 10, "test") == [10, 9, 8]


def check_daily_partitions_on_existing_session(spark, local_run):
    ROWS.assign(seen=pd.Timestamp("2026-01-31")).to_parquet("rows.parquet")
    for day in (1, 2):
        table = "--output-table", "daily", "--partition", f"day={day}", "--output-format", "csv"
        code, log = run_command("predict", "out", "rows.parquet", "day", "--overwrite", *table)
        assert code == 0, log
    assert dict(spark.table("daily").groupBy("day").count().collect()) == {"1": 90, "2": 90}
    written = pd.read_csv("day/assignments/assignments.csv")
    assert written.cluster.tolist() == local_run.assignments.cluster.tolist()
    assert written.seen[0].startswith("2026-01-31")


def check_input_error_messages(spark, local_run):
    for arguments, message in {
        ("rows.parquet", "viewfs://far/store/out"): "can read viewfs: but not publish there",
        ("viewfs://far/store/none", "new"): "There is no file or directory",
        ("rows.parquet", "new", "--where", "xx > 0"): "no column 'xx'",
    }.items():
        code, log = run_command("cluster", *arguments)
        assert code == 2 and message in log, log
    with pytest.raises(el.InputError, match="server does not see"):
        check_shared_directory(spark, LocalLocation.from_path("only/here"))


def check_partitioned_sink_without_plan_cache(spark):
    spark.sql("SET spark.connect.session.planCache.enabled=false").collect()
    directory = Path("store/sink/store=007/city=M%C3%BCnchen")
    directory.mkdir(parents=True)
    for name in ("committed", "uncommitted"):
        ROWS.to_parquet(directory / f"{name}.parquet")
    uri = f"viewfs://far/{directory}/committed.parquet".replace("%", "%25")
    entry = {"path": uri, "size": 1, "isDir": False, "modificationTime": 1, "action": "add"}
    entry |= {"blockReplication": 1, "blockSize": 1}
    Path("store/sink/_spark_metadata").mkdir()
    Path("store/sink/_spark_metadata/0").write_text(f"v1\n{json.dumps(entry)}")
    for path in ("store/sink", "viewfs://far/store/sink"):
        source = read_source(SparkEngine(spark), path, ReadSettings(where="city = 'München'"))
        assert [row.store for row in source.rows.frame.collect()] == ["007"] * 90
        source.check_unchanged()
    spark.sql("RESET spark.connect.session.planCache.enabled").collect()


def check_command_model_loads(spark, local_run):
    assert len(EnsembleClusteringModel.load(str(Path("out").resolve()))._model.numbers) == 3


if __name__ == "__main__":
    local_run = el.cluster(ROWS, **FIT)
    check_command_opens_its_own_session(sys.argv[1], local_run)
    spark = SparkSession.builder.remote(sys.argv[1]).getOrCreate()
    hide_settings()
    check_frame_is_clustered(spark, local_run)
    check_tasks_run_on_the_server(spark)
    check_daily_partitions_on_existing_session(spark, local_run)
    check_input_error_messages(spark, local_run)
    check_partitioned_sink_without_plan_cache(spark)
    check_command_model_loads(spark, local_run)
    print("all checks passed")
