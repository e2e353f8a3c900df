"""`ensemble demo`: cluster generated shapes, and score the result against the true labels."""

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from ensemble_lib.commands.cluster import build_recipe_record, cluster_source
from ensemble_lib.commands.evaluate import score_labels
from ensemble_lib.commands.job import CommandResult, Job
from ensemble_lib.core.settings.fit_settings import FitSettings
from ensemble_lib.io.reading.source import Source

ROWS_PER_SHAPE = 800


def generate_shapes(seed: int) -> pd.DataFrame:
    """Return the columns x, y and shape: a ring around a blob, and two interlocking moons."""
    rng = np.random.default_rng(seed)

    def sample_arc(x: float, y: float, radius: float, start: float, extent: float) -> np.ndarray:
        """Return points around (x, y); `start` and `extent` are multiples of π."""
        angles = np.pi * rng.uniform(start, start + extent, ROWS_PER_SHAPE)
        x_offsets, y_offsets = radius * np.cos(angles), radius * np.sin(angles)
        return np.column_stack([x + x_offsets, y + y_offsets])

    shapes = {
        "ring": sample_arc(0, 0, 2, 0, 2),
        "blob": rng.normal(0, 0.25, (ROWS_PER_SHAPE, 2)),
        "upper moon": sample_arc(5, -0.4, 1.6, 0, 1),
        "lower moon": sample_arc(6.6, 0.4, 1.6, 1, 1),
    }
    points = np.concatenate(list(shapes.values()))
    points += rng.normal(0, 0.1, points.shape)
    names = np.repeat(list(shapes), ROWS_PER_SHAPE)
    return pd.DataFrame({"x": points[:, 0], "y": points[:, 1], "shape": names})


def run_demo(job: Job) -> CommandResult:
    """Cluster the generated shapes, and add our ARI and that of k-means to the summary."""
    frame = generate_shapes(job.resolve_settings(FitSettings).seed)
    table = job.engine.from_arrow(pa.Table.from_pandas(frame, preserve_index=False))
    job.given = {"exclude": ("shape",), **job.given}
    record, model, fit = cluster_source(job, Source(table), job.request.recipe)
    record |= build_recipe_record(job.request.recipe)
    numbers = np.array([entry["cluster"] for entry in record["clusters"]])
    with job.progress.time_stage("compare"):
        assert job.assignments is not None
        scores = score_labels(job.assignments, numbers, "shape")
        kmeans = KMeans(frame["shape"].nunique(), n_init=10, random_state=0)
        kmeans_ari = adjusted_rand_score(frame["shape"], kmeans.fit_predict(frame[["x", "y"]]))
    summary = (
        f"Agreement with the true shapes (ARI): {scores['ari']:.2f}; k-means gets {kmeans_ari:.2f}"
    )
    return CommandResult(record | {"scores": scores, "summary": [summary]}, model, fit)
