import numpy as np
import pyarrow.parquet as pq
import pytest
from ml_checks import CHECKS, FAST_RECIPE, TRUE_LABELS, X, collect_labels, fit_model, make_points
from pyspark.ml.evaluation import ClusteringEvaluator
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from pyspark.sql import functions as sql

import ensemble_lib
from ensemble_lib import InputError
from ensemble_lib.engines.spark.context import override_conf
from ensemble_lib.ml import EnsembleClustering, EnsembleClusteringModel

pytestmark = pytest.mark.smoke


@pytest.fixture(scope="module")
def frame(spark):
    return make_points(spark)


@pytest.fixture(scope="module")
def model(frame):
    return fit_model(frame)


@pytest.mark.parametrize("check", CHECKS)
def test_check_passes_on_a_classic_session(check, frame, model, tmp_path):
    check(frame, model, tmp_path)


def test_transform_keeps_the_frames_columns_and_takes_null_vectors(spark, frame, model):
    assert model.transform(frame).select(frame.n, "prediction").where(frame.n < 5).count() == 5
    vectors = [Vectors.dense(X[0]), None, Vectors.sparse(X.shape[1], dict(enumerate(X[0])))]
    rows = spark.createDataFrame([(vector,) for vector in vectors], ["features"]).coalesce(1)
    predictions = [row.prediction for row in model.transform(rows).collect()]
    assert predictions == [TRUE_LABELS[0], None, TRUE_LABELS[0]]


def test_transform_keeps_the_order_of_a_sorted_frame(spark, frame, model):
    partitions = {"spark.sql.shuffle.partitions": "8"}
    with override_conf(
        spark, partitions | {"spark.sql.adaptive.coalescePartitions.enabled": "false"}
    ):
        rows = model.transform(frame.repartition(2).orderBy("n")).collect()
    assert [row.n for row in rows] == list(range(len(X)))


def test_a_vector_that_is_not_a_feature_passes_through_from_parquet(spark, frame, tmp_path):
    frame.write.parquet(f"{tmp_path}/rows")
    stored = spark.read.parquet(f"{tmp_path}/rows")
    model = EnsembleClustering(k=3, method=FAST_RECIPE, featuresCols=["a", "b"]).fit(stored)
    rows = sorted(model.transform(stored).collect())
    assert [(row.features[0], row.prediction) for row in rows] == list(
        zip(X[:, 0], TRUE_LABELS, strict=True)
    )


def test_stored_vectors_can_be_filtered_by_their_results(spark, frame, model, tmp_path):
    frame.write.parquet(f"{tmp_path}/rows")
    labelled = model.transform(spark.read.parquet(f"{tmp_path}/rows"))
    assert sorted(row.n for row in labelled.where("prediction = 2").collect()) == [*range(50, 60)]


def test_later_filters_and_pruning_reach_the_source(spark, frame, model, tmp_path, capsys):
    frame.write.parquet(f"{tmp_path}/rows")
    labelled = model.transform(spark.read.parquet(f"{tmp_path}/rows"))
    labelled.where("n > 5").select("prediction").explain("formatted")
    plan = capsys.readouterr().out
    assert "GreaterThan(n,5)" in plan and "ReadSchema: struct<n:bigint,features:" in plan


def test_a_user_udf_runs_once_per_row(spark, frame, model):
    calls = spark.sparkContext.accumulator(0)
    paired = sql.udf(lambda a, b: calls.add(1) or [a, b], "array<double>")
    rows = model.transform(frame.select("n", paired("a", "b").alias("features"))).collect()
    assert calls.value == len(rows) == len(X)


def test_params_are_checked_as_declared():
    clustering = EnsembleClustering(k=4).setCoreBelief(0.9).setDistanceMeasure("cosine")
    assert (clustering.getK(), clustering.getCoreBelief(), clustering.getSeed()) == (4, 0.9, 0)
    assert "Number of clusters" in clustering.explainParam("k")
    with pytest.raises(InputError, match="coreBelief must be a number from 0.5 to 1"):
        clustering.setCoreBelief(2)
    with pytest.raises(InputError, match="did you mean 'featuresCol'"):
        EnsembleClustering(featureCol="x")


def test_several_columns_with_weights_and_categories(frame):
    rows = frame.withColumns(
        {"w": sql.expr("if(n >= 50, 9, 1)"), "kind.of": sql.expr("if(n < 30, 'x', 'y')")}
    )
    columns = {"featuresCols": ["A", "b"], "categoricalCols": ["kind.of"], "weightCol": "w"}
    model = EnsembleClustering(k=3, method=FAST_RECIPE, predictionCol="c", fringeCol="", **columns)
    fitted = model.setDescribeCols(["w"]).fit(rows)
    weights = np.where(np.arange(len(TRUE_LABELS)) >= 50, 9, 1)
    assert fitted.summary.clusterWeights == np.bincount((TRUE_LABELS + 1) % 3, weights).tolist()
    mean = fitted.summary.facts["described"]["w"]["mean"]
    assert mean == pytest.approx(np.average(weights, weights=weights))
    result = fitted.transform(rows.drop("w"))
    assert result.columns[-3:] == ["c", "belief", "core"]
    assert collect_labels(result, "c") == ((TRUE_LABELS + 1) % 3).tolist()


def test_a_weight_column_that_is_also_a_feature_keeps_its_name(frame):
    rows = frame.withColumn("w", sql.expr("1 + n % 2"))
    clustering = EnsembleClustering(k=3, method=FAST_RECIPE, featuresCols=["a", "w"], weightCol="w")
    facts = clustering.fit(rows).summary.facts
    assert facts["settings"]["row_weight"] == "w"
    assert (facts["features"]["used"], facts["features"]["left_out"]) == (["a", "w"], {})


def test_hints_name_the_clusters(frame):
    rows = frame.withColumn("known", sql.expr("if(n < 4, 'first', null)"))
    fitted = EnsembleClustering(k=3, method=FAST_RECIPE, hints="KNOWN").fit(rows)
    assert fitted.summary.clusterNames[collect_labels(fitted.transform(frame))[0]] == "first"


def test_arrays_sparse_vectors_and_nulls(spark, frame, model):
    arrays = frame.withColumn("features", sql.array("a", "b").cast("array<float>"))
    assert collect_labels(model.transform(arrays)) == TRUE_LABELS.tolist()
    rows = [(0, Vectors.sparse(2, {0: 9.5})), (1, None)]
    assert collect_labels(model.transform(spark.createDataFrame(rows, ["n", "features"]))) == [
        1,
        None,
    ]


def test_wrong_columns_are_rejected_before_any_row_is_read(frame, model):
    with pytest.raises(InputError, match="'belief' already exists.*beliefCol"):
        model.transform(frame.withColumn("Belief", sql.lit(1)))
    with pytest.raises(InputError, match="'prediction' already exists"):
        fit_model(model.transform(frame))
    with pytest.raises(InputError, match="no column 'features'"):
        model.transform(frame.drop("features"))
    with pytest.raises(InputError, match="needs a vector"):
        model.transform(frame.withColumn("features", sql.lit("text")))
    with pytest.raises(InputError, match="Both featuresCol and featuresCols"):
        EnsembleClustering(featuresCol="features", featuresCols=["a"]).fit(frame)
    with pytest.raises(InputError, match="weightCol 'features'"):
        EnsembleClustering(weightCol="features").fit(frame)


def test_cross_validation_picks_k(frame):
    clustering = EnsembleClustering(method=FAST_RECIPE)
    grid = ParamGridBuilder().addGrid(clustering.k, [2, 3]).build()
    search = CrossValidator(
        estimator=clustering,
        estimatorParamMaps=grid,
        evaluator=ClusteringEvaluator(),
        numFolds=2,
        seed=0,
    )
    assert search.fit(frame).bestModel.getK() == 3


def test_the_estimator_is_saved_with_its_params(spark, tmp_path):
    path = str(tmp_path / "saved")
    EnsembleClustering(k=7, featuresCols=["a", "b"]).save(path)
    with pytest.raises(InputError, match="Recipe"):
        EnsembleClustering(method=FAST_RECIPE).write().overwrite().save(path)
    loaded = EnsembleClustering.load(path)
    assert (loaded.getK(), loaded.getFeaturesCols()) == (7, ["a", "b"])
    with pytest.raises(InputError, match="holds a ensemble_lib.ml.EnsembleClustering;"):
        EnsembleClusteringModel.load(path)
    with pytest.raises(InputError, match="holds no model"):
        EnsembleClusteringModel.load(str(tmp_path / "absent"))


def test_spark_and_scikit_learn_read_each_others_models(frame, model, tmp_path):
    model.save(str(tmp_path / "spark"))
    assert np.array_equal(
        ensemble_lib.EnsembleClustering.load(tmp_path / "spark").predict(X), TRUE_LABELS
    )
    ensemble_lib.EnsembleClustering(3, method=FAST_RECIPE).fit(X).save(tmp_path / "local")
    loaded = EnsembleClusteringModel.load(str(tmp_path / "local"))
    assert collect_labels(loaded.transform(frame)) == TRUE_LABELS.tolist()


def test_the_command_shares_models_with_both(frame, model, tmp_path, run_command):
    def predict_clusters(saved):
        output = tmp_path / f"{saved}-predicted"
        assert run_command("predict", tmp_path / saved, tmp_path / "in", output).code == 0
        return pq.read_table(output / "assignments").sort_by("n")["cluster"].to_pylist()

    frame.write.parquet(str(tmp_path / "in"))
    model.save(str(tmp_path / "spark"))
    table = frame.select("a", "b").toPandas()
    ensemble_lib.EnsembleClustering(3, method=FAST_RECIPE).fit(table).save(tmp_path / "local")
    assert predict_clusters("spark") == predict_clusters("local") == TRUE_LABELS.tolist()

    options = ["-k", 3, "--features", "a,b"]
    assert run_command("cluster", tmp_path / "in", tmp_path / "out", *options).code == 0
    assert np.array_equal(
        ensemble_lib.EnsembleClustering.load(tmp_path / "out").predict(X), TRUE_LABELS
    )
    loaded = EnsembleClusteringModel.load(str(tmp_path / "out"))
    assert collect_labels(loaded.transform(frame.drop("features"))) == TRUE_LABELS.tolist()
    assert (
        collect_labels(loaded.setFeaturesCol("features").transform(frame)) == TRUE_LABELS.tolist()
    )


def test_fields_weights_and_sentinels_reach_the_fit_and_the_saved_model(spark, tmp_path):
    cells = [
        ((float(a), float(b), "town"), -7.0 if n % 9 else float(a + b), -999.0 if n % 7 else n / 99)
        for n, (a, b) in enumerate(X)
    ]
    rows = spark.createDataFrame(cells, "at struct<a:double,b:double,t:string>, c double, d double")
    estimator = EnsembleClustering(
        k=3, method=FAST_RECIPE, featuresCols=["at.a", "at.b", "c", "d"], featureWeight={"d": 0}
    )
    with pytest.warns(UserWarning, match="-999 .* `missing`"):
        model = estimator.setMissing([-7]).fit(rows)
    assert model.summary.facts["features"]["weights"] == {"d": 0}
    model.save(f"{tmp_path}/model")
    loaded = EnsembleClusteringModel.load(f"{tmp_path}/model")
    assert (loaded.getMissing(), loaded.getFeatureWeight()) == (["-7"], {"d": "0"})
    assert [row.prediction for row in loaded.transform(rows).collect()] == TRUE_LABELS.tolist()
    with pytest.raises(InputError, match="`distanceMeasure` haversine .* `featuresCols`"):
        estimator.setDistanceMeasure("haversine").fit(rows)


def test_levels_are_additional_columns(frame):
    model = EnsembleClustering(method=FAST_RECIPE, levels=[2, 3]).fit(frame)
    coarse, fine = np.array(model.transform(frame).orderBy("n")["level_1", "level_2"].collect()).T
    assert np.array_equal(fine, TRUE_LABELS)
    assert (len(set(coarse)), len(set(zip(coarse, fine, strict=True)))) == (2, 3)
