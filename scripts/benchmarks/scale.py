"""CPU seconds and quality for a large k and for rare clusters; see docs/large-k.md.

python scripts/benchmarks/scale.py DIRECTORY [growth k5000 faiss k50000 spark rare no-rare]
"""

import contextlib
import json
import os
import sys
import time
from functools import partial, wraps
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pyspark
from sklearn.metrics import adjusted_rand_score

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
FILE_ROWS = 250_000
SEED = 41
RARE_ROWS = 100


def write_blobs(directory, row_count, width, k, spread, rare_count=0, outlier_share=0.0):
    """Write spherical Gaussians of log-normal sizes as a vector column; return their path.

    `rare_count` rows form one more cluster, with the label k. Uniform outliers have the label -1.
    """
    path = directory / f"{row_count}x{width}-k{k}-{spread}-{rare_count}-{outlier_share}"
    if path.exists():
        return path
    path.mkdir(parents=True)
    rng = np.random.default_rng(SEED)
    centres, shares = rng.normal(size=(k + 1, width)), rng.lognormal(0, 0.5, k)
    labels = rng.choice(k, row_count, p=shares / shares.sum())
    labels[rng.random(row_count) < outlier_share] = -1
    labels[rng.choice(row_count, rare_count, replace=False)] = k
    for start in range(0, row_count, FILE_ROWS):
        own = labels[start : start + FILE_ROWS]
        points = centres[own] + spread * rng.standard_normal((len(own), width), np.float32)
        points[own < 0] = rng.uniform(-6, 6, ((own < 0).sum(), width))
        vectors = pa.FixedSizeListArray.from_arrays(points.astype(np.float32).ravel(), width)
        rows = pa.table({"label": own, "features": vectors})
        pq.write_table(rows, path / f"{start:09}.parquet", row_group_size=50_000)
    return path


def run_process(command, log_path):
    """Run `command`; return its and its descendants' CPU seconds, and each program's peak GB."""
    environment = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    environment |= {"SPARK_HOME": pyspark.__path__[0], "OMP_NUM_THREADS": "1"}
    seconds, peaks = {}, {}
    with open(log_path, "w") as log:
        arguments = list(map(str, command))
        process = psutil.Popen(arguments, stdout=log, stderr=log, env=os.environ | environment)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                for each in (process, *process.children(recursive=True)):
                    seconds[each.pid] = sum(each.cpu_times()[:2])
                    name = "worker" if any("daemon" in a for a in each.cmdline()) else each.name()
                    peaks[name] = max(peaks.get(name, 0), round(each.memory_info().rss / 1e9, 1))
                process.wait(0.2)
    if process.returncode:
        sys.exit(log_path.read_text()[-3000:])
    return sum(seconds.values()), {name: peak for name, peak in peaks.items() if peak}


def measure_large_k(directory, row_count, width, k, spread, program="local"):
    source = write_blobs(directory, row_count, width, k, spread)
    output = directory / f"output-{program}-{k}"
    arguments = [source, output, "-k", k, "--features", "features", "--keep", "label"]
    submit = [f"{pyspark.__path__[0]}/bin/spark-submit", "--master", "local[2]"]
    submit += ["--driver-memory", "2g", "--conf", "spark.ui.enabled=false"]
    commands = {
        "local": [sys.executable, "-m", "ensemble_lib", "cluster", *arguments, "--overwrite"],
        "spark": [*submit, SCRIPT_DIRECTORY.parents[1] / "jobs/cluster.py", *arguments],
        "faiss": [sys.executable, SCRIPT_DIRECTORY / "speed_jobs.py", "faiss_kmeans", source],
    }
    commands["spark"].append("--overwrite")
    commands["faiss"] += [output, "label", json.dumps({"k": k})]
    seconds, peaks = run_process(commands[program], directory / "log")
    rows = pq.read_table(output / "assignments")
    ari = adjusted_rand_score(rows["label"].to_numpy(), rows["cluster"].to_numpy())
    print(
        f"{program}, {row_count:,} × {width}, k={k:,}: {seconds:.0f} CPU s, ARI {ari:.4f}, {peaks}"
    )


def measure_growth(directory):
    for k in (256, 257, 1_000, 4_000):
        measure_large_k(directory, 30 * max(k, 1_000), 8, k, 0.15)


def measure_rare(directory, rare_count):
    """Cluster 10M × 16 without k in this process, and time the search's own functions."""
    import ensemble_lib as el
    from ensemble_lib.commands import row_statistics
    from ensemble_lib.fitting.rare.search import RareClusterSearch
    from ensemble_lib.preprocessing.sampling.priority_sample import PrioritySampler

    search_seconds = []

    def time_function(owner, name):
        function = getattr(owner, name)

        @wraps(function)
        def run_timed(*arguments):
            started = time.thread_time()
            result = function(*arguments)
            search_seconds.append(time.thread_time() - started)
            return result

        setattr(owner, name, run_timed)

    outlier_share = 0.0 if rare_count else 0.001
    source = write_blobs(directory, 10_000_000, 16, 20, 0.25, rare_count, outlier_share)
    if not rare_count:
        for name in ("from_fit", "find_groups", "search_table"):
            time_function(RareClusterSearch, name)
        for name in ("compute_outlier_priorities", "merge_optional_samples"):
            time_function(row_statistics, name)
        time_function(PrioritySampler, "sample_batch")
    output, started = directory / "output-rare", time.process_time()
    el.cluster(source, output, features=["features"], keep=["label"], overwrite=True)
    seconds, rows = time.process_time() - started, pq.read_table(output / "assignments")
    clusters, is_rare = rows["cluster"].to_numpy(), rows["label"].to_numpy() == 20
    print(f"{rare_count} rare rows in 10M: {seconds:.1f} CPU s, k = {clusters.max() + 1}")
    if rare_count:
        is_found = clusters == np.bincount(clusters[is_rare]).argmax()
        print(f"  their cluster has {(is_found & is_rare).sum()} of them, in {is_found.sum()} rows")
    else:
        print(f"  of which the search takes {sum(search_seconds):.1f}")


WORKLOADS = {
    "growth": measure_growth,
    "k5000": lambda directory: measure_large_k(directory, 1_000_000, 64, 5_000, 0.7),
    "faiss": lambda directory: measure_large_k(directory, 1_000_000, 64, 5_000, 0.7, "faiss"),
    "k50000": lambda directory: measure_large_k(directory, 2_000_000, 64, 50_000, 0.5),
    "spark": lambda directory: measure_large_k(directory, 2_000_000, 64, 50_000, 0.5, "spark"),
    "rare": partial(measure_rare, rare_count=RARE_ROWS),
    "no-rare": partial(measure_rare, rare_count=0),
}

if __name__ == "__main__":
    for workload in sys.argv[2:] or WORKLOADS:
        WORKLOADS[workload](Path(sys.argv[1]))
