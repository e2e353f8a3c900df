import datetime
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from explained import (
    KMEANS,
    build_labelling_recipe,
    evaluate_in_duckdb,
    fit_and_explain,
    make_customers,
)
from sklearn.datasets import make_blobs
from sklearn.tree import DecisionTreeClassifier

import ensemble_lib as el
from ensemble_lib.reporting.explanation import cluster_explanation
from ensemble_lib.reporting.explanation.records import build_case_expression

pytestmark = pytest.mark.slow

CONDITION = re.compile(r"` (?:<=|>|=|<>|IN|NOT IN) ")
GROUP = np.arange(240) % 3
JITTER = np.random.default_rng(0).random(240)
DAYS = np.datetime64("2024-01-01") + (200 * GROUP + 20 * JITTER).astype("m8[D]")
SPECIAL_LEVELS = ["it's; DROP TABLE t; --", 'a "b" \\ `c` ${env:HOME}', "new\nline é"]
COLUMNS_BY_NAME = {
    'le`vel"; --': pa.array(np.array(SPECIAL_LEVELS)[GROUP]),
    "select": pa.array(np.array([" a", "b", "c", "a ", "b", "c"])[np.arange(240) % 6]),
    "it's (k$)": pa.array(-1e-7 * (10 * GROUP + JITTER)),
    "single": pa.array(np.float32([0.1, 0.2, 0.3])[GROUP]),
    "day": pa.array(DAYS),
    "moment": pa.array(
        np.datetime64("2024-01-01", "us") + (GROUP * 300 + JITTER * 9).astype("m8[m]")
    ),
    "iso day": pa.array(DAYS.astype(str)),
    "numeric text": pa.array((10 * GROUP + JITTER).round(2).astype(str)),
    "wait": pa.array([datetime.timedelta(seconds=s) for s in 600 * GROUP + 9 * JITTER]),
}


def fit_comparable_tree(conditions, X, clusters):
    """Return the smallest tree whose leaves, written as rules, total `conditions` conditions."""
    for leaves in range(2, 99):
        tree = DecisionTreeClassifier(max_leaf_nodes=leaves, random_state=0).fit(X, clusters)
        depths = tree.tree_.compute_node_depths()[tree.tree_.children_left < 0] - 1
        if depths.sum() >= conditions:
            break
    return tree


def test_rules_are_short_round_and_hold_for_new_rows():
    record, clusters = fit_and_explain(make_customers()[0], 3)
    new, segment = make_customers(seed=1)
    assert evaluate_in_duckdb(build_case_expression(record), new) == segment.tolist()
    for cluster in record["clusters"]:
        assert (cluster["precision"], cluster["recall"]) == (1, 1)
        assert len(CONDITION.findall(cluster["rule"])) == 1 and "shoe" not in cluster["rule"]
    incomes, _ = fit_and_explain({"income": new["income"]}, 2)
    assert re.fullmatch(r"`income` <= [4-7]0000", incomes["clusters"][0]["rule"])


def test_rules_match_a_decision_tree_on_overlapping_clusters():
    X, _ = make_blobs(4_000, 6, centers=5, cluster_std=3.5, random_state=2)
    training, new = (
        {f"x{j}": column for j, column in enumerate(part.T)} for part in np.split(X, 2)
    )
    run = el.cluster(pa.table(training), k=5, method=KMEANS, units=300)
    predicted = el.predict(run, pa.table(new)).assignments
    truth, core = predicted["cluster"].to_numpy(), predicted["core"].to_numpy()
    is_correct = np.array(evaluate_in_duckdb(run.rules_sql(), new)) == truth
    for cluster in run.record["clusters"]:
        conjunctions = cluster["rule"].split(" OR ")
        assert len(conjunctions) <= 3 and max(len(CONDITION.findall(a)) for a in conjunctions) <= 4
    tree = fit_comparable_tree(
        len(CONDITION.findall(run.rules_sql())), X[:2_000], run.assignments["cluster"]
    )
    assert is_correct[core].mean() >= (tree.predict(X[2_000:]) == truth)[core].mean()
    assert run.record["rules"]["agreement"] == pytest.approx(is_correct.mean(), abs=0.03)


def test_precision_and_recall_are_measured_on_held_out_rows(monkeypatch):
    calls = []
    fit_rules = cluster_explanation.fit_rules
    monkeypatch.setattr(
        cluster_explanation, "fit_rules", lambda *a: calls.append(a) or fit_rules(*a)
    )
    points = np.random.default_rng(0).normal(size=(900, 3))
    record, _ = fit_and_explain(dict(zip("abc", points.T, strict=True)), 4, units=200)
    ((fit, _, training, held_out, *_),) = calls
    assert len(held_out.indices) == 225 and not set(held_out.indices) & set(training.indices)
    rows = dict(zip("abc", fit.labelled_sample.values[held_out.indices].T, strict=True))
    for cluster in record["clusters"]:
        matches, in_cluster = (
            np.array(evaluate_in_duckdb(cluster["rule"], rows)),
            held_out.clusters == cluster["cluster"],
        )
        assert cluster["precision"] == pytest.approx(in_cluster[matches].mean(), abs=0.001)
        assert cluster["recall"] == pytest.approx(matches[in_cluster].mean(), abs=0.001)


def generate_cases():
    """Yield (rows, record, clusters) for tables in which one column determines the cluster."""
    for name, column in COLUMNS_BY_NAME.items():
        is_category = column.type == pa.string() and name not in ("iso day", "numeric text")
        levels = [name] if is_category else []
        yield {name: column}, *fit_and_explain({name: column}, 3, categorical=levels)
    nested = {"home": pa.array([{"floor no": 9.0 * group} for group in GROUP])}
    yield nested, *fit_and_explain(nested, 3, features=["home.floor no"])
    flags = {"flag": GROUP == 0, "code": np.where(GROUP == 1, 7, 9)}
    yield flags, *fit_and_explain(flags, 3, categorical=["code"])
    # Missing values are imputed from the vector, which rules cannot use: they must test for null.
    vector = list(np.repeat(GROUP[:, None] * 9.0, 4, axis=1))
    is_missing = (GROUP == 0) & (JITTER < 0.8)
    for sentinels in ([None], [np.nan, -999.0, None]):
        values = [
            sentinels[i % 7 % len(sentinels)] if is_missing[i] else 9.0 * GROUP[i]
            for i in range(240)
        ]
        rows = {"v": vector, "x": pa.array(values, from_pandas=False)}
        yield rows, *fit_and_explain(rows, 3, missing=("-999",))
    levels = [("NA", None)[i % 2] if is_missing[i] else "abc"[GROUP[i]] for i in range(240)]
    rows = {"v": vector, "x": [f"rare {i}" if i in (1, 4, 7) else v for i, v in enumerate(levels)]}
    yield rows, *fit_and_explain(rows, 3, categorical=["x"])


@pytest.fixture(scope="module")
def edge_cases():
    return list(generate_cases())


def assert_rules_match_clusters(edge_cases, run_sql):
    for rows, record, clusters in edge_cases:
        sql = build_case_expression(record)
        assert "rare" not in sql and run_sql(sql, rows) == clusters, sql
        for cluster in record["clusters"]:
            matches = [bool(value) for value in run_sql(cluster["rule"], rows)]
            assert matches == [label == cluster["cluster"] for label in clusters], cluster["rule"]


def test_rules_run_in_duckdb(edge_cases):
    assert_rules_match_clusters(edge_cases, evaluate_in_duckdb)


def test_rules_run_in_spark(edge_cases, spark, tmp_path):
    def evaluate_in_spark(sql, rows):
        if not (path := tmp_path / f"{id(rows)}.parquet").exists():
            pq.write_table(pa.table(rows), path)
            frame = spark.read.parquet(str(path))
            if "wait" in rows:
                frame = frame.selectExpr("make_dt_interval(0, 0, 0, wait / 1e6) AS wait")
            frame.createOrReplaceTempView("explained_rows")
        return [row[0] for row in spark.sql(f"SELECT {sql} FROM explained_rows").collect()]

    assert_rules_match_clusters(edge_cases, evaluate_in_spark)


def test_a_cluster_without_a_rule_gets_a_reason():
    points = np.random.default_rng(0).random((1_200, 2))
    checkerboard = build_labelling_recipe(lambda p: (np.floor(1.5 * p).sum(axis=1) % 2).astype(int))
    record, _ = fit_and_explain({"x": points[:, 0], "y": points[:, 1]}, 2, checkerboard)
    assert {cluster["no_rule"] for cluster in record["clusters"]} == {"no short rule fits"}
    assert build_case_expression(record) is None
    record, _ = fit_and_explain({"embedding": list(make_blobs(90, 32, random_state=0)[0])}, 3)
    assert [cluster["name"] for cluster in record["clusters"]] == [
        "cluster 0",
        "cluster 1",
        "cluster 2",
    ]
    assert [cluster["rule"] for cluster in record["clusters"]] == [None] * 3


def test_a_tiny_cluster_is_undisclosed_and_gets_null_from_the_rules():
    values = np.append(10 * GROUP + JITTER, [77.7, 77.8])
    record, _ = fit_and_explain({"x": values}, 4, scaling="none")
    assert record["clusters"][3] == {
        "cluster": 3,
        "name": "cluster 3",
        "no_rule": "too few rows",
        **dict.fromkeys(("rule", "precision", "recall", "stability")),
    }
    assert evaluate_in_duckdb(build_case_expression(record), {"x": values})[-2:] == [None, None]


def test_noise_matches_no_rule():
    rng = np.random.default_rng(0)
    points = np.vstack(
        [
            make_blobs(900, centers=3, cluster_std=0.4, random_state=2)[0],
            rng.uniform(-14, 6, (200, 2)),
        ]
    )
    rows = {"x": points[:, 0], "y": points[:, 1]}
    record, clusters = fit_and_explain(rows, 3, noise=True, units=200)
    rule_clusters = evaluate_in_duckdb(build_case_expression(record), rows)
    assert clusters.count(None) > 150 and record["rules"]["else"] is None
    assert np.mean([a == b for a, b in zip(rule_clusters, clusters, strict=True)]) > 0.95
