"""Checks of ensemble_lib.ml for any session. As a script, this runs them under Spark Connect."""

import os
import socket
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import ClusteringEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import ParamGridBuilder
from pyspark.sql import functions as sql

from ensemble_lib import InputError, Members, Recipe
from ensemble_lib.ml import EnsembleClustering, EnsembleClusteringModel

TRUE_LABELS = np.repeat([0, 1, 2], [30, 20, 10])
X = np.array([[0, 0], [9, 1], [2, 8]])[TRUE_LABELS] + np.random.default_rng(0).random((60, 2))
FAST_RECIPE = Recipe([Members("kmeans", 3, "k")])


def make_points(spark):
    rows = [(n, *row, Vectors.dense(row)) for n, row in enumerate(X.tolist())]
    return spark.createDataFrame(rows, ["n", "a", "b", "features"])


def collect_labels(frame, name="prediction"):
    return [label for _, label in sorted(frame.select("n", name).collect())]


def fit_model(frame):
    return EnsembleClustering(k=3, method=FAST_RECIPE, seed=1).fit(frame)


def check_labels_and_summary(frame, model, directory):
    result = model.transform(frame)
    added = [("prediction", "int"), ("belief", "float"), ("core", "boolean")]
    assert result.dtypes == [*frame.dtypes, *added, ("fringe", "array<int>")]
    assert collect_labels(result) == TRUE_LABELS.tolist()
    assert (model.summary.k, model.summary.clusterSizes) == (3, [30, 20, 10])
    assert model.summary.coreSizes[0] > 25 and model.summary.meanBelief > 0.9
    assert np.allclose(model.clusterCenters()[1], X[TRUE_LABELS == 1].mean(axis=0))
    assert model.predict(Vectors.dense(2.5, 8.5)) == 2


def check_lazy_transform(frame, model, directory):
    result = model.transform(frame.where(sql.raise_error(sql.lit("was read")).isNull()))
    with pytest.raises(Exception, match="was read"):
        result.collect()


def check_stream_transform(frame, model, directory):
    frame.write.parquet(f"{directory}/in")
    stream = frame.sparkSession.readStream.schema(frame.schema).parquet(f"{directory}/in")
    writer = model.transform(stream).writeStream.option("checkpointLocation", f"{directory}/state")
    writer.trigger(availableNow=True).start(f"{directory}/out").awaitTermination()
    assert (
        collect_labels(frame.sparkSession.read.parquet(f"{directory}/out")) == TRUE_LABELS.tolist()
    )
    with pytest.raises(InputError, match="stream cannot be fitted"):
        fit_model(stream)


def check_large_save_and_overwrite(frame, model, directory):
    padding = np.random.default_rng(0).random(4_000_000)
    large = model.copy()
    large._model = replace(model._model, settings=model._model.settings | {"padding": padding})
    (directory / "stale").write_text("")
    with pytest.raises(InputError, match=r"overwrite\(\)"):
        large.save(str(directory))
    large.write().overwrite().save(str(directory))
    assert not (directory / "stale").exists()
    loaded = EnsembleClusteringModel.load(str(directory))
    assert np.array_equal(loaded._model.settings["padding"], padding)
    assert (loaded.uid, loaded.getSeed(), loaded.hasSummary) == (model.uid, 1, False)


def check_pipeline_grid_and_evaluator(frame, model, directory):
    columns, clustering = frame.drop("features"), EnsembleClustering(method=FAST_RECIPE)
    assembler = VectorAssembler(inputCols=["a", "b"], outputCol="features")
    grid = ParamGridBuilder().addGrid(clustering.k, [2, 3]).build()
    two, three = Pipeline(stages=[assembler, clustering]).fit(columns, grid)
    assert two.stages[1].numClusters == 2
    three.write().overwrite().save(str(directory))
    result = PipelineModel.load(str(directory)).transform(columns)
    assert collect_labels(result) == TRUE_LABELS.tolist()
    assert ClusteringEvaluator().evaluate(result) > 0.95


CHECKS = [
    check_labels_and_summary,
    check_lazy_transform,
    check_stream_transform,
    check_large_save_and_overwrite,
    check_pipeline_grid_and_evaluator,
]


def run_checks_under_connect(root):
    from pyspark.sql.connect.session import SparkSession as ConnectSession

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": str(port),
        "spark.driver.host": "127.0.0.1",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
        "spark.python.daemon.module": "ensemble_lib.engines.spark.daemon",
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": "2",
    }
    # The builder can start a server too, but then connects to the default port.
    ConnectSession._start_connect_server("local[1]", settings)
    os.environ["SPARK_CONNECT_MODE_ENABLED"] = "1"
    spark = ConnectSession.builder.remote(f"sc://localhost:{port}").getOrCreate()
    try:
        frame = make_points(spark)
        model = fit_model(frame)
        for check in CHECKS:
            (directory := root / check.__name__).mkdir()
            check(frame, model, directory)
            print("passed:", check.__name__)
    finally:
        spark.stop()


if __name__ == "__main__":
    run_checks_under_connect(Path(sys.argv[1]))
