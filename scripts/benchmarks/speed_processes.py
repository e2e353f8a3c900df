"""Running one workload of the speed benchmark as a process, and measuring it."""

import contextlib
import json
import os
import shutil
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow.dataset as ds
import pyspark
from sklearn.metrics import adjusted_rand_score
from speed_rows import FITTED, Workload

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
MAX_SCORED_ROWS = 1_000_000


class Result(NamedTuple):
    seconds: float
    gigabytes: float
    ari: float | None


def run_workload(workload: Workload, directory: Path, name: str = "output") -> Result:
    """Run `workload` in a subprocess that writes to `directory / name`, and measure it."""
    output, log_path = directory / name, directory / "log"
    command = [str(argument) for argument in build_command(workload, output)]
    if workload.cores:
        command = ["taskset", "-c", f"0-{workload.cores - 1}", *command]
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    environment = {
        "SPARK_LOCAL_IP": "127.0.0.1",
        "PYSPARK_PYTHON": sys.executable,
        "SPARK_HOME": pyspark.__path__[0],
    }
    with open(log_path, "w") as log:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, measure_memory(process))
                process.wait(0.05)
        seconds = time.perf_counter() - started
    if process.returncode or not output.exists():
        sys.exit(f"{' '.join(command)} failed:\n{log_path.read_text()[-3000:]}")
    ari = compute_ari(output / "assignments") if workload.data.has_true_labels else None
    return Result(seconds, peak / 1e9, ari)


def build_command(workload: Workload, output: Path) -> list[object]:
    """Return the command line of `workload`, first fitting a model if it needs one."""
    source = workload.data.get_or_create_path(output.parent)
    settings = {"k": workload.data.k, **dict(workload.settings)}
    if workload.job == "predict" or settings.get("previous") == FITTED:
        run_workload(Workload("cluster", workload.data), output.parent, "fitted")
        settings["previous"] = str(output.parent / "fitted")
    common_options = ["--engine", workload.engine]
    if workload.keep != "all":
        common_options += ["--keep", workload.keep]
    ensemble = [sys.executable, "-m", "ensemble_lib"]
    if workload.job == "predict":
        return [*ensemble, "predict", settings["previous"], source, output, *common_options]
    arguments = [source, output, "--exclude", "id,label", *common_options]
    for name, value in settings.items():
        option = "-k" if name == "k" else f"--{name.replace('_', '-')}"
        arguments += [option] if value is True else [option, value]
    if workload.job == "cluster":
        return [*ensemble, "cluster", *arguments]
    if workload.job == "submit":
        submit = [f"{pyspark.__path__[0]}/bin/spark-submit", "--driver-memory", "2g"]
        return [*submit, SCRIPT_DIRECTORY.parents[1] / "jobs" / "cluster.py", *arguments]
    jobs = [sys.executable, SCRIPT_DIRECTORY / "speed_jobs.py", workload.job]
    return [*jobs, source, output, workload.keep, json.dumps(settings)]


def measure_memory(process: psutil.Process) -> int:
    """Return the resident bytes of `process` and its Python and Java descendants.

    Others are excluded: between fork and exec, a JVM's child reports all the JVM's memory.
    """
    children = (
        child for child in process.children(True) if child.name().startswith(("python", "java"))
    )
    return sum(child.memory_info().rss for child in (process, *children))


def compute_ari(assignments: Path) -> float | None:
    """Return the ARI of the first MAX_SCORED_ROWS assignments, or None if there is no Parquet."""
    if not assignments.exists() or any(assignments.glob("*.xlsx")):
        return None
    rows = ds.dataset(assignments).head(MAX_SCORED_ROWS, columns=["label", "cluster"])
    return adjusted_rand_score(rows["label"].to_numpy(), rows["cluster"].fill_null(-1).to_numpy())
