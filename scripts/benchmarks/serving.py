"""Time one row and the loading of a model, beside a scikit-learn pipeline.

    python scripts/benchmarks/serving.py CSV_DIRECTORY WORK_DIRECTORY

Each table is fitted with k = 5, unless WORK_DIRECTORY has its output. The pipeline is a
StandardScaler and KMeans on the numeric columns alone. Times are CPU times. Loading is the minimum
over fresh processes, with bytecode cached, and includes the imports and the first prediction.
"""

import json
import os
import pickle
import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from sklearn.cluster import KMeans
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ensemble_lib as el

RESULT_NAMES = ["cluster", "belief", "core", "fringe"]
TIMED_ROWS, ROUNDS, LOAD_REPEATS, THREADS = 50, 5, 2, 8
LOAD_MODEL = (
    "import json, sys, ensemble_lib\n"
    "ensemble_lib.load_model(sys.argv[1]).predict_one(json.loads(sys.argv[2]))"
)
UNPICKLE = "import pickle, sys\npickle.load(open(sys.argv[1], 'rb'))"


def measure_calls(*cases: tuple[Callable[[Any], Any], Sequence[Any]]) -> list[float]:
    """Return each function's median time for one argument; the functions take turns."""
    seconds = np.empty((ROUNDS, len(cases)))
    for round_index in range(ROUNDS):
        for index, (function, arguments) in enumerate(cases):
            start = time.process_time()
            for argument in arguments:
                function(argument)
            seconds[round_index, index] = (time.process_time() - start) / len(arguments)
    return np.median(seconds, axis=0).tolist()


def measure_process(script: str, *arguments: object, cache_directory: Path) -> float:
    """Return the least CPU time of a Python process that runs `script`."""
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(cache_directory)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    seconds = []
    for _ in range(LOAD_REPEATS):
        start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = [sys.executable, "-c", script, *map(str, arguments)]
        subprocess.run(command, env=environment, check=True)
        seconds.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start)
    return min(seconds)


def measure_table(file: Path, work_directory: Path) -> str:
    """Return a Markdown row of the figures for one table."""
    output, pipeline_file = work_directory / file.stem, work_directory / f"{file.stem}.pkl"
    if not output.exists():
        el.cluster(file, output, k=5)
    assigned = pq.read_table(output / "assignments")
    inputs = assigned.drop_columns(RESULT_NAMES)
    records, frame = json.loads(json.dumps(inputs.to_pylist(), default=str)), inputs.to_pandas()
    numbers = frame.select_dtypes("number").fillna(0)
    pipeline = make_pipeline(StandardScaler(), KMeans(5, n_init=1, random_state=0)).fit(numbers)
    pipeline_file.write_bytes(pickle.dumps(pipeline))

    model, estimator = el.load_model(output), el.EnsembleClustering.load(output)
    with ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(model.predict_one, records))
    differing_count = sum(
        any(result[name] != expected[name] for name in RESULT_NAMES)
        for result, expected in zip(results, assigned.select(RESULT_NAMES).to_pylist(), strict=True)
    )
    rows = np.random.default_rng(0).choice(len(frame), TIMED_ROWS, replace=False).tolist()
    baseline, one, scikit = measure_calls(
        (pipeline.predict, [numbers[row : row + 1] for row in rows]),
        (model.predict_one, [records[row] for row in rows]),
        (estimator.predict, [frame[row : row + 1] for row in rows]),
    )
    cache = work_directory / "bytecode"
    loading = measure_process(LOAD_MODEL, output, json.dumps(records[0]), cache_directory=cache)
    unpickling = measure_process(UNPICKLE, pipeline_file, cache_directory=cache)
    return (
        f"| {file.stem} | {baseline * 1e3:.2f} | {one * 1e3:.2f} ({one / baseline:.2f}) "
        f"| {scikit * 1e3:.2f} ({scikit / baseline:.2f}) | {unpickling:.2f} "
        f"| {loading:.2f} ({loading / unpickling:.2f}) | {differing_count} of {len(records):,} |"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    csv_directory, work_directory = map(Path, sys.argv[1:])
    print(
        "| Table | Pipeline, ms | `predict_one`, ms | Estimator, ms | Unpickling, s | Loading, s "
        f"| Rows that differ, {THREADS} threads |\n{'|---' * 7}|"
    )
    for file in sorted(csv_directory.glob("*.csv")):
        if file.stem != "MANIFEST":
            print(measure_table(file, work_directory), flush=True)
