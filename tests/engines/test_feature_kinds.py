"""Ordered answers, tags, times of day and free text give one result on both engines."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from explained import KMEANS, evaluate_in_duckdb
from kinds import cluster_quickly, get_clusters, measure_rule_agreement
from topics import SUBJECTS, make_texts

SETTINGS = {"ordinal": {"q*": ["low", "mid", "high"]}, "tags": ["labels"], "text": ["body"]}


def make_table():
    texts, truth = make_texts(SUBJECTS, 90)
    return pa.table(
        {
            "body": texts,
            "q1": np.array(["low", "mid", "high"])[np.roll(truth, 1)],
            "words": [text.split()[:2] if index else None for index, text in enumerate(texts)],
            "labels": ["; ".join(text.split()[2:]) for text in texts],
            "at": [f"{(8 * one + index % 3 - 1) % 24:02}:30" for index, one in enumerate(truth)],
        }
    )


def test_spark_and_pyspark_ml_match_the_local_engine(spark, tmp_path):
    from ensemble_lib.ml import EnsembleClustering

    pq.write_table(table := make_table(), path := tmp_path / "rows.parquet")
    frame = spark.read.parquet(str(path))
    settings = SETTINGS | {"k": 3, "features": table.column_names, "text_model": "tfidf"}
    local = cluster_quickly(table, **settings)
    expected = get_clusters(local).tolist()
    assigned = cluster_quickly(frame, **settings).assignments
    assert [row.cluster for row in assigned.collect()] == expected

    estimator = EnsembleClustering(k=3, method=KMEANS, textModel="tfidf", **SETTINGS)
    model = estimator.setFeaturesCols(table.column_names).fit(frame)
    assert [row.prediction for row in model.transform(frame).collect()] == expected
    assert estimator.copy().setFeaturesCols([])._get_feature_names(frame) == [
        "labels",
        "body",
        "q1",
    ]

    for name in ("words", "labels", "at"):
        run = cluster_quickly(table, k=3, features=[name], tags=[name] * (name == "labels"))
        in_spark = [row[0] for row in frame.selectExpr(run.rules_sql()).collect()]
        assert in_spark == evaluate_in_duckdb(run.rules_sql(), table)
        assert abs(measure_rule_agreement(run, table) - run.record["rules"]["agreement"]) < 0.05
