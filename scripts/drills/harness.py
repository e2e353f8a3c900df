"""Shared drill utilities: generated rows, a standalone cluster, and Spark event log parsing."""

import contextlib
import io
import json
import os
import secrets
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pyspark

from ensemble_lib.cli.main import main
from ensemble_lib.commands.previous_assignments import ASSIGNMENTS
from ensemble_lib.commands.previous_run import PreviousRun
from ensemble_lib.engines.local.local_store import LocalLocation
from ensemble_lib.engines.spark.hadoop_store import resolve_hadoop_location
from ensemble_lib.engines.spark.java import ensure_java
from ensemble_lib.engines.store import Location, is_hidden

ROOT = Path(__file__).resolve().parents[2]


def make_blobs(centres, sizes, seed):
    """Return unit Gaussians in the columns x0…, with an `id` and each row's true `group`."""
    groups = np.repeat(list(centres), sizes)
    points = np.repeat(list(centres.values()), sizes, axis=0)
    points = points + np.random.default_rng(seed).normal(size=points.shape)
    return pd.DataFrame(points).add_prefix("x").assign(id=range(len(groups)), group=groups)


def read_assignments(output):
    """Return the assignments under `output`, a Path or a Location, sorted by id."""
    directory = (
        output if isinstance(output, Location) else LocalLocation.from_path(str(output))
    ) / ASSIGNMENTS
    files = [
        (directory / name).read_bytes() for name in directory.list_names() if not is_hidden(name)
    ]
    rows = pa.concat_tables(pq.read_table(pa.BufferReader(file)) for file in files)
    return rows.to_pandas().sort_values("id", ignore_index=True)


def list_entries(directory):
    """Return the names in `directory`, except those of empty subdirectories."""
    return {name for name in directory.list_names() if not (directory / name).is_empty_prefix()}


def verify_run(output, n_rows):
    """Exit unless `output` holds a complete run of `n_rows` rows; return its run id."""
    record = json.loads((output / "run.json").read_bytes())
    check_condition(
        list_entries(output) == {*record["files"], "_SUCCESS"},
        f"OUTPUT holds {list_entries(output)}",
    )
    check_condition((output / ASSIGNMENTS / "_SUCCESS").exists(), "assignments/_SUCCESS is missing")
    PreviousRun.load(output)  # it checks the model's checksum
    rows = read_assignments(output)
    check_condition(rows.id.tolist() == list(range(n_rows)), "row ids are missing or duplicated")
    sizes = {cluster["cluster"]: cluster["rows"] for cluster in record["clusters"]}
    check_condition(
        rows.cluster.value_counts().to_dict() == sizes, "cluster sizes differ from run.json"
    )
    return record["run_id"]


def write_rows(rows, directory, n_files=4):
    """Write `rows` as `n_files` Parquet files in `directory`, and return `directory`."""
    for index in range(n_files):
        (directory / f"{index}.parquet").write_bytes(rows[index::n_files].to_parquet(index=False))
    return directory


@contextlib.contextmanager
def create_scratch_directory(spark, uri):
    """Yield a temporary directory under `uri`, which must be local if `spark` is None."""
    directory = (
        resolve_hadoop_location(spark, uri) if spark else LocalLocation.from_path(uri)
    ) / f"drill-{secrets.token_hex(4)}"
    try:
        yield directory
    finally:
        directory.delete()


def run_cli(*arguments):
    """Run a command in this process; return its exit code and its last log line."""
    log = io.StringIO()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(log):
        code = main([str(argument) for argument in arguments])
    return code, log.getvalue().splitlines()[-1]


def check_condition(condition, message):
    """Exit with `message` unless `condition` holds."""
    if not condition:
        sys.exit(f"FAILED: {message}")


@dataclass
class Cluster:
    url: str
    directory: Path

    def submit_job(self, name, job, *arguments, spark_options=()):
        """Start jobs/JOB.py and return its process; its logs go to the subdirectory `name`."""
        (log_directory := self.directory / name).mkdir()
        conf = {
            "spark.driver.host": "127.0.0.1",
            "spark.ui.enabled": "false",
            "spark.scheduler.minRegisteredResourcesRatio": "1",
            "spark.cores.max": "2",
            "spark.eventLog.enabled": "true",
            "spark.eventLog.dir": log_directory,
            "spark.eventLog.compress": "false",
            "spark.eventLog.rolling.enabled": "false",
        }
        spark_home = pyspark.__path__[0]
        command = [f"{spark_home}/bin/spark-submit", "--master", self.url, *spark_options]
        command += [
            argument for pair in conf.items() for argument in ("--conf", "{}={}".format(*pair))
        ]
        command += [ROOT / "jobs" / f"{job}.py", *arguments]
        python = {"PYSPARK_PYTHON": sys.executable, "SPARK_HOME": spark_home}
        with open(log_directory / "log", "w") as log:
            return psutil.Popen(
                list(map(str, command)),
                stdout=log,
                stderr=log,
                env=python | dict(os.environ) | {"SPARK_LOCAL_IP": "127.0.0.1"},
            )

    def wait_for_success(self, name, process):
        check_condition(process.wait() == 0, (self.directory / name / "log").read_text()[-2000:])

    def list_workers(self):
        return [
            psutil.Process(int(file.read_text())) for file in self.directory.glob("worker*.pid")
        ]

    def read_events(self, name):
        """Return the complete records in the Spark event log of the job `name`."""
        text = "".join(file.read_text() for file in (self.directory / name).glob("app-*"))
        return [json.loads(line) for line in text.splitlines(keepends=True) if line[-1] == "\n"]


@contextlib.contextmanager
def start_standalone_cluster(directory):
    ensure_java()
    script = ROOT / "scripts" / "standalone"
    environment = os.environ | {"PYTHON": sys.executable}
    url = subprocess.check_output([script, "start", directory], env=environment, text=True)
    try:
        yield Cluster(url.strip(), directory)
    finally:
        subprocess.run([script, "stop", directory], check=True)


def group_tasks_by_stage(events):
    """Return the task-end events of each of the library's stages, in order of stage start."""
    names, tasks = {}, defaultdict(list)
    for event in events:
        if event["Event"] == "SparkListenerJobStart":
            name = event["Properties"].get("spark.job.description", "")
            if name.startswith("ensemble: "):
                name = name.removeprefix("ensemble: ")
                names |= dict.fromkeys(event["Stage IDs"], name)
                tasks.setdefault(name, [])
        elif event["Event"] == "SparkListenerTaskEnd" and event["Stage ID"] in names:
            tasks[names[event["Stage ID"]]].append(event)
    return tasks
