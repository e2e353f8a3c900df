"""Jobs that the speed benchmark runs besides the command, each in its own process.

python scripts/benchmarks/speed_jobs.py JOB INPUT OUTPUT KEEP SETTINGS_AS_JSON
"""

import json
import re
import sys
from pathlib import Path


def _select_feature_names(columns):
    return [name for name in columns if re.fullmatch(r"[fc]\d+|features|extra", name)]


def _select_kept_names(columns, keep):
    return list(columns) if keep == "all" else keep.split(",")


def _read_with_spark(source, memory):
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master("local[*]").config("spark.driver.memory", memory)
    builder.config("spark.driver.host", "127.0.0.1").config("spark.ui.enabled", "false")
    return builder.getOrCreate().read.parquet(source)


def run_mllib(source, output, keep, k):
    from pyspark.ml.clustering import KMeans

    frame = _read_with_spark(source, "8g")
    kept = _select_kept_names(frame.columns, keep)
    if "features" not in frame.columns:
        frame = _assemble_features(frame)
    labelled = KMeans(k=k, predictionCol="cluster").fit(frame).transform(frame)
    labelled.select(*kept, "cluster").write.parquet(f"{output}/assignments")


def _assemble_features(frame):
    """Add the vector `features`; a table with categories is imputed, encoded and scaled."""
    from pyspark.ml import Pipeline, feature

    names = _select_feature_names(frame.columns)
    numbers, categories = ([name for name in names if name[0] == prefix] for prefix in "fc")
    if not categories:
        return feature.VectorAssembler(inputCols=numbers, outputCol="features").transform(frame)
    imputed = [f"{name}_imputed" for name in numbers]
    indexed, encoded = ([f"{name}_{step}" for name in categories] for step in ("index", "vector"))
    stages = [
        feature.Imputer(inputCols=numbers, outputCols=imputed),
        feature.VectorAssembler(inputCols=imputed, outputCol="numbers"),
        feature.StandardScaler(inputCol="numbers", outputCol="scaled"),
        feature.StringIndexer(inputCols=categories, outputCols=indexed, handleInvalid="keep"),
        feature.OneHotEncoder(inputCols=indexed, outputCols=encoded),
        feature.VectorAssembler(inputCols=["scaled", *encoded], outputCol="features"),
    ]
    return Pipeline(stages=stages).fit(frame).transform(frame)


def run_pipeline(source, output, keep, **settings):
    """Cluster through ensemble_lib.ml, on a Spark session that the library did not configure."""
    from ensemble_lib.ml import EnsembleClustering

    frame = _read_with_spark(source, "2g")
    features = _select_feature_names(frame.columns)
    estimator = EnsembleClustering(featuresCols=features, predictionCol="cluster", **settings)
    labelled = estimator.fit(frame).transform(frame)
    written = labelled.drop(*set(frame.columns) - set(_select_kept_names(frame.columns, keep)))
    written.write.parquet(f"{output}/assignments")


def run_api(source, output, keep, **settings):
    import ensemble_lib

    ensemble_lib.cluster(source, output, exclude="id,label", keep=keep, **settings)


def run_copy(source, output, keep, k):
    import pyarrow.parquet as pq

    table = pq.read_table(source)
    Path(output).mkdir()
    # As in the library: dictionary encoding of continuous columns would only slow the copy.
    pq.write_table(table, f"{output}/rows", use_dictionary=["label"])


def _encode_columns(table):
    """Return float32 points; a table with categories is imputed, encoded and scaled."""
    import numpy as np
    import pyarrow.compute as pc

    if all(name[0] == "f" for name in table.column_names):
        return np.column_stack([column.to_numpy() for column in table.columns])
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name[0] == "c":
            levels = column.unique()
            codes = pc.index_in(column, levels).to_numpy()
            columns += [codes == code for code in range(len(levels))]
        else:
            scaled = pc.divide(pc.subtract(column, pc.mean(column)), pc.stddev(column))
            columns.append(scaled.fill_null(0).to_numpy().astype(np.float32))
    return np.column_stack(columns)


def _wrap_with_arrow_io(cluster):
    """Turn `cluster(points, k)` into a job that reads and writes Parquet with PyArrow."""

    def run_job(source, output, keep, k):
        import pyarrow.parquet as pq

        table = pq.read_table(source)
        if "features" in table.column_names:
            points = table["features"].combine_chunks().values.to_numpy().reshape(len(table), -1)
        else:
            points = _encode_columns(table.select(_select_feature_names(table.column_names)))
        labelled = table.select(keep.split(",")).append_column("cluster", [cluster(points, k)])
        Path(output).mkdir()
        pq.write_table(labelled, f"{output}/assignments")

    return run_job


@_wrap_with_arrow_io
def run_kmeans(points, k):
    from sklearn.cluster import KMeans

    return KMeans(k).fit_predict(points)


@_wrap_with_arrow_io
def run_faiss_kmeans(points, k):
    import faiss

    model = faiss.Kmeans(points.shape[1], k)
    model.train(points)
    return model.index.search(points, 1)[1][:, 0]


@_wrap_with_arrow_io
def run_evoc(points, k):
    from evoc import EVoC

    return EVoC().fit_predict(points.copy())  # its compiled code refuses a read-only array


def _wrap_with_pandas_io(cluster):
    """Turn `cluster(features, **settings)` into a job that reads and writes with pandas."""

    def run_job(source, output, keep, **settings):
        import pandas as pd

        frame = pd.read_csv(source) if source.endswith(".csv") else pd.read_parquet(source)
        labels = cluster(frame[_select_feature_names(frame.columns)], **settings)
        Path(output).mkdir()
        frame[_select_kept_names(frame.columns, keep)].assign(cluster=labels).to_parquet(
            f"{output}/assignments"
        )

    return run_job


def _scale_and_encode(features):
    import pandas as pd
    from sklearn.preprocessing import scale

    numbers = features.select_dtypes("number")
    scaled = features.assign(**dict(zip(numbers, scale(numbers).T, strict=True)))
    return pd.get_dummies(scaled).fillna(0)


@_wrap_with_pandas_io
def run_estimator(features, k, **settings):
    from ensemble_lib import EnsembleClustering

    return EnsembleClustering(k, n_jobs=-1, **settings).fit_predict(features)


@_wrap_with_pandas_io
def run_pandas_kmeans(features, k):
    from sklearn.cluster import KMeans

    return KMeans(k).fit_predict(_scale_and_encode(features).to_numpy(float))


@_wrap_with_pandas_io
def run_silhouette(features, k):
    """Return the k-means labels with the best silhouette for k from 2 to 12."""
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score

    points = _scale_and_encode(features).to_numpy(float)
    candidates = (KMeans(count, n_init=10).fit_predict(points) for count in range(2, 13))
    return max(candidates, key=lambda labels: silhouette_score(points, labels))


if __name__ == "__main__":
    globals()[f"run_{sys.argv[1]}"](*sys.argv[2:5], **json.loads(sys.argv[5]))
