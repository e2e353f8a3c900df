"""Compare one job with --group-by against the fits of its groups alone: CPU, passes and clusters.

Usage: python scripts/benchmarks/groups.py [GROUPS]
The group of rank r has 10 × GROUPS / r rows, so half of the groups are too small to be fitted.
"""

import os
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import ensemble_lib as el
from ensemble_lib.commands.fit_job import FitJob
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.tables import MemoryTable
from ensemble_lib.core.tasks import SERIAL, limit_to_one_thread
from ensemble_lib.engines.local.columnar import ColumnarFiles
from ensemble_lib.reporting.explanation.cluster_explanation import explain_fit

K = 3
FEATURES = ["x0", "x1", "x2", "x3"]


def create_table(group_count):
    """Return shuffled rows, with K Gaussians of each group's own position and scale."""
    rng, parts = np.random.default_rng(0), []
    for index in range(group_count):
        row_count = 10 * group_count // (index + 1)
        centres = 3 * rng.normal(size=(K, len(FEATURES)))
        points = centres[np.arange(row_count) % K] + rng.normal(size=(row_count, len(FEATURES)))
        columns = dict(zip(FEATURES, (points * rng.lognormal()).T, strict=True))
        parts.append(pa.table(columns | {"store": np.full(row_count, index)}))
    table = pa.concat_tables(parts)
    return table.take(rng.permutation(len(table)))


def run_job(source, output, **settings):
    """Return the CPU seconds of a job, and its number of passes over `source`."""
    read = ColumnarFiles.read
    with mock.patch.object(ColumnarFiles, "read", autospec=True, side_effect=read) as reader:
        started = sum(os.times()[:4])  # worker processes included
        el.cluster(source, output, k=K, **settings)
        return sum(os.times()[:4]) - started, reader.call_count


def fit_separately(assignments, group_count):
    """Return the CPU seconds of the fits and their explanations, and the count of equal groups."""
    fit_seconds = explain_seconds = equal_count = 0
    for index in range(group_count // 2):
        rows = assignments.filter(pc.field("store") == index).combine_chunks()
        features = rows.select(FEATURES)
        started = time.process_time()
        fit = FitJob(MemoryTable(features), {"k": K}, SERIAL, Progress()).fit_model()
        fitted = time.process_time()
        explain_fit(fit)
        fit_seconds += fitted - started
        explain_seconds += time.process_time() - fitted
        expected, clusters = fit.model.assign(features.to_batches()[0]), rows["cluster"].to_numpy()
        equal_count += np.array_equal(
            clusters - clusters.min(), expected["cluster"]
        ) and np.array_equal(rows["belief"], expected["belief"])
    return fit_seconds, explain_seconds, equal_count


def main(directory, group_count):
    table, source = create_table(group_count), directory / "rows.parquet"
    pq.write_table(table[:200], directory / "few.parquet")
    _, single_passes = run_job(directory / "few.parquet", directory / "one", features=FEATURES)
    pq.write_table(table, source)
    seconds, passes = run_job(source, directory / "out", group_by="store")
    model_bytes = sum(file.stat().st_size for file in (directory / "out/model").iterdir())
    print(f"{group_count:,} groups, {len(table):,} rows, a model of {model_bytes / 1e6:.1f} MB")
    print(f"job: {seconds:.1f} CPU seconds, {passes} passes ({single_passes} without groups)")
    with limit_to_one_thread():
        assignments = pq.read_table(directory / "out/assignments")
        fit_seconds, explain_seconds, equal_count = fit_separately(assignments, group_count)
    print(f"alone: fits {fit_seconds:.1f} CPU seconds, names and rules {explain_seconds:.1f}")
    print(
        f"ratio: {seconds / (fit_seconds + explain_seconds):.2f} "
        f"({seconds / fit_seconds:.2f} against the fits without names and rules)"
    )
    print(f"equal clusters and beliefs: {equal_count:,} of {group_count // 2:,} fitted groups")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 1_000)
