"""On the two-worker cluster, both executors fit groups, and killing one changes no output."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import (
    check_condition,
    group_tasks_by_stage,
    make_blobs,
    read_assignments,
    run_cli,
    start_standalone_cluster,
)
from lost_executors import count_failed_tasks, find_executors, kill_executor

OPTIONS = "--group-by", "store", "-k", 3, "--features", "x0,x1,x2"
GROUP_COUNT = 40
FIT_STAGE = "fit strata"


def list_fitting_tasks(cluster, name):
    """Return the finished tasks of the job `name` that read a group's rows from the shuffle."""
    return [
        task
        for task in group_tasks_by_stage(cluster.read_events(name)).get(FIT_STAGE, ())
        if task.get("Task Metrics", {}).get("Shuffle Read Metrics", {}).get("Total Records Read")
    ]


def run_drill(cluster):
    source, local = cluster.directory / "rows", cluster.directory / "local-out"
    centres = dict(enumerate(4 * np.eye(3)))
    stores = [make_blobs(centres, 300 // (n + 1), n).assign(store=n) for n in range(GROUP_COUNT)]
    rows = pd.concat(stores, ignore_index=True).assign(id=lambda frame: frame.index)
    rows.assign(part=rows.id % 4).to_parquet(source, partition_cols="part")
    code, message = run_cli("cluster", source, local, *OPTIONS, "--engine", "local")
    check_condition(code == 0, message)

    name, output = "interrupted", cluster.directory / "interrupted-out"
    driver, executor_ids = cluster.submit_job(name, "cluster", source, output, *OPTIONS), set()
    while driver.poll() is None and len(executor_ids) < 2:
        time.sleep(0.1)
        tasks = list_fitting_tasks(cluster, name)
        executor_ids = {task["Task Info"]["Executor ID"] for task in tasks}
    if driver.poll() is None:
        kill_executor(next(find_executors(cluster)))
    cluster.wait_for_success(name, driver)
    check_condition(len(executor_ids) == 2, f"only the executors {executor_ids} fitted groups")
    lost_count = count_failed_tasks(group_tasks_by_stage(cluster.read_events(name))[FIT_STAGE])
    print(f"executors {sorted(executor_ids)} fitted groups; the kill cost {lost_count} tasks")
    check_condition(lost_count, "no task was lost")

    actual, expected = (read_assignments(path).explode("fringe") for path in (output, local))
    check_condition(
        actual.id.nunique() == len(rows) and actual.equals(expected), "the assignments differ"
    )
    for file in ("model/model.json", "model/arrays.npz", "rules.sql"):
        is_equal = (output / file).read_bytes() == (local / file).read_bytes()
        check_condition(is_equal, f"{file} differs")
    records = [json.loads((path / "run.json").read_text()) for path in (output, local)]
    for key in ("rows", "clusters", "groups"):
        check_condition(records[0][key] == records[1][key], f"the entry {key!r} differs")
    print("passed")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        start_standalone_cluster(Path(scratch)) as started,
    ):
        run_drill(started)
