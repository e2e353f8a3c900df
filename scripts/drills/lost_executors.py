"""On the two-worker cluster, an executor is killed in each stage; the output must not change."""

import contextlib
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from harness import (
    check_condition,
    group_tasks_by_stage,
    make_blobs,
    read_assignments,
    start_standalone_cluster,
)

OPTIONS = "-k", 4, "--method", "bcesf-dc", "--n-members", 10, "--features", "x0,x1,x2,x3"
STAGES = ("summarise", "generate", "select", "assign")


def count_failed_tasks(tasks):
    return sum(task["Task End Reason"]["Reason"] != "Success" for task in tasks)


def find_executors(cluster):
    """Yield the executor processes, skipping the workers' defunct start-up shells."""
    for worker in cluster.list_workers():
        for child in worker.children():
            with contextlib.suppress(psutil.Error):
                if any(word.endswith("ExecutorBackend") for word in child.cmdline()):
                    yield child


def kill_executor(executor):
    """Kill the process `executor` and its Python workers."""
    for process in (executor, *executor.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def kill_in_each_stage(cluster, name, driver, target_stages):
    """Kill the oldest executor and its Python workers when each of `target_stages` begins."""
    interrupted_stages = set()
    while driver.poll() is None:
        time.sleep(0.02)
        latest = set(list(group_tasks_by_stage(cluster.read_events(name)))[-1:])
        if latest & (target_stages - interrupted_stages) and (
            running := list(find_executors(cluster))
        ):
            interrupted_stages |= latest
            kill_executor(min(running, key=psutil.Process.create_time))


def run_drill(cluster):
    source = cluster.directory / "rows"
    baseline = cluster.directory / "baseline-out"
    rows = make_blobs(dict(enumerate(5 * np.eye(4))), 100_000, seed=0)
    rows.assign(part=rows.id % 8).to_parquet(source, partition_cols="part")
    cluster.wait_for_success(
        "baseline", cluster.submit_job("baseline", "cluster", source, baseline, *OPTIONS)
    )
    # A short stage can end before the executor is killed; it is then retried in another run.
    target_stages = set(STAGES)
    for name in (f"interrupted{attempt}" for attempt in range(4)):
        output = cluster.directory / f"{name}-out"
        driver = cluster.submit_job(name, "cluster", source, output, *OPTIONS)
        kill_in_each_stage(cluster, name, driver, target_stages)
        cluster.wait_for_success(name, driver)
        losses = {
            stage: count_failed_tasks(tasks)
            for stage, tasks in group_tasks_by_stage(cluster.read_events(name)).items()
        }
        print(f"{name}: tasks lost {losses}", flush=True)
        actual, expected = (
            read_assignments(directory).explode("fringe") for directory in (output, baseline)
        )
        check_condition(
            actual.id.nunique() == len(rows) and actual.equals(expected), "the assignments differ"
        )
        for file in ("model/model.json", "model/arrays.npz"):
            check_condition(
                (output / file).read_bytes() == (baseline / file).read_bytes(), f"{file} differs"
            )
        records = [
            json.loads((directory / "run.json").read_text()) for directory in (output, baseline)
        ]
        for key in ("rows", "clusters", "belief"):
            check_condition(records[0][key] == records[1][key], f"the counts under {key!r} differ")
        target_stages -= {stage for stage, count in losses.items() if count}
        if not target_stages:
            break
    check_condition(not target_stages, f"no task was lost in {target_stages}")
    print("passed")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        start_standalone_cluster(Path(scratch)) as started,
    ):
        run_drill(started)
