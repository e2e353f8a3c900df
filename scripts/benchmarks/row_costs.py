"""Measure the CPU time that a size limit and the join by `--id-column` add to a job.

    python scripts/benchmarks/row_costs.py DIRECTORY [--rows 10000000] [--only NAME]
    python scripts/benchmarks/row_costs.py DIRECTORY --only peer --peer-python PYTHON

DIRECTORY keeps the generated tables. PYTHON is an interpreter that has k-means-constrained.
"""

import argparse
import json
import resource
import subprocess
import sys
from pathlib import Path

from speed_data import TableSpec

PEER_ROWS, CLUSTER_COUNT = 20_000, 10
PEER_PROGRAM = """
import sys
import pandas as pd
from k_means_constrained import KMeansConstrained

rows, k = pd.read_parquet(sys.argv[1]).drop(columns=["id", "label"]), int(sys.argv[2])
points = ((rows - rows.mean()) / rows.std()).to_numpy(float)
KMeansConstrained(k, size_max=len(rows) // k, random_state=0).fit(points)
"""


def measure_cpu_seconds(*command):
    """Run `command`, and return the user and system time of its process."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def run_cluster(table, output, k, *options):
    """Cluster `table` locally; print the CPU time and the largest cluster's share."""
    settings = "-k", k, "--exclude", "id,label", "--engine", "local", "--overwrite"
    command = sys.executable, "-m", "ensemble_lib", "cluster", table, output, *settings, *options
    seconds = measure_cpu_seconds(*command)
    record = json.loads((output / "run.json").read_text())
    share = max(entry["rows"] for entry in record["clusters"]) / record["rows"]["total"]
    print(
        f"{seconds:6.1f} s  largest {share:.5f}  -k {k} {' '.join(map(str, options))}", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--only", choices=["limit", "join", "peer"])
    parser.add_argument("--peer-python", default=sys.executable)
    arguments = parser.parse_args()
    directory, only = arguments.directory, arguments.only
    first, second = directory / "first", directory / "second"
    if only == "peer":
        for form in ("business", "touching"):
            table = TableSpec(PEER_ROWS, 16, 7, form).get_or_create_path(directory)
            run_cluster(table, first, CLUSTER_COUNT, "--max-cluster-size", 1 / CLUSTER_COUNT)
            command = arguments.peer_python, "-c", PEER_PROGRAM, table, CLUSTER_COUNT
            print(f"{measure_cpu_seconds(*command):6.1f} s  k-means-constrained, {form}")
        return
    table = TableSpec(arguments.rows, 16, 20).get_or_create_path(directory)
    if only != "join":  # half as many clusters as the table has, so that their sizes differ
        run_cluster(table, first, CLUSTER_COUNT)
        for limit in (1.25 / CLUSTER_COUNT, 1 / CLUSTER_COUNT):
            run_cluster(table, second, CLUSTER_COUNT, "--max-cluster-size", limit)
    if only != "limit":
        run_cluster(table, first, 20)
        run_cluster(table, second, 20, "--previous", first)
        run_cluster(table, second, 20, "--previous", first, "--id-column", "id")


if __name__ == "__main__":
    main()
