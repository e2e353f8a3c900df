"""`load_model` gives the batch job's values, for every kind of model and of input."""

import json
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from customers import (
    BASIC_FEATURES,
    RESULT_NAMES,
    cluster_quickly,
    list_expected_results,
    make_customers,
    to_json_records,
)
from local_runs import QUICK_RECIPE

import ensemble_lib as el
from ensemble_lib.model.assignment.centroid_assigner import CentroidAssigner

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CUSTOMERS = make_customers()
RELEASED = Path(__file__).parents[1] / "released"
ALL_KINDS = {
    "features": [*CUSTOMERS.column_names[:-1], "address.lat"],
    "categorical": ["store"],
    "ordinal": {"rating": ["low", "mid", "high"]},
    "tags": ["genres"],
    "text": ["comment"],
    "text_model": "tfidf",
    "missing": ["-1", "unknown"],
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return cluster_quickly(CUSTOMERS, tmp_path_factory.mktemp("serving") / "segments")


@pytest.fixture(scope="module")
def model(run):
    return el.load_model(run.output)


@pytest.fixture(scope="module")
def rich_run():
    return cluster_quickly(CUSTOMERS, **ALL_KINDS)


@pytest.fixture(scope="module")
def rich_model(rich_run):
    return el.load_model(rich_run)


def assert_serves_the_job_results(run, first_row=-60):
    model, records = el.load_model(run), to_json_records(CUSTOMERS)
    expected = list_expected_results(run)
    with ThreadPoolExecutor(8) as pool:  # the model's caches are cold
        assert list(pool.map(model.predict_one, records[first_row:])) == expected[first_row:]
    assert model.predict(records[first_row:]) == expected[first_row:]
    assert model.predict(records[:3]) == expected[:3]
    for length in (1, 5, len(CUSTOMERS)):
        assert model.predict(CUSTOMERS[:length]).equals(run.assignments[:length])


def test_every_kind_of_feature_gives_the_job_results(rich_run):
    assert len(rich_run.record["features"]["used"]) == CUSTOMERS.num_columns
    assert_serves_the_job_results(rich_run, first_row=-20)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "auto", "k": 5},
        {"fusion": "paper"},
        {"k": 4, "levels": [2, 4]},
        {"max_cluster_size": 0.34},
        {"noise": True, "features": ["age", "spend"], "distance": "cosine"},
    ],
    ids=lambda settings: "-".join(settings) or "plain",
)
def test_every_kind_of_model_gives_the_job_results(settings):
    assert_serves_the_job_results(cluster_quickly(CUSTOMERS, **settings))


def test_an_edited_model_gives_the_job_results(run):
    edited = cluster_quickly(CUSTOMERS, previous=run, merge=[[0, 1]], split=[2], rename={0: "Core"})
    assert el.load_model(edited).names[0] == "Core"
    assert_serves_the_job_results(edited)


def test_a_grouped_model_gives_the_job_results():
    days = [datetime(2026, 1, 31, 8 + row % 2) for row in range(len(CUSTOMERS) - 20)]
    tiny_groups = [datetime(2026, 2, 1), None] * 10
    table = CUSTOMERS.append_column("day", [days + tiny_groups])
    run = cluster_quickly(table, group_by=["day"], levels=[2, 3])
    model, records = el.load_model(run), to_json_records(table[-40:])
    assert model.predict(records) == list_expected_results(run)[-40:]
    assert model.predict(table).equals(run.assignments)
    record = records[0] | {"day": "2026-01-31T09:00:00+01:00"}
    assert model.predict_one(record) == model.predict_one(records[0])
    expected = el.predict(run, table[-40:], extra_columns=["reasons"]).assignments["reasons"]
    results = model.predict(records, extra_columns="reasons")
    assert [result["reasons"] for result in results] == expected.to_pylist()
    unseen = model.predict_one(record | {"day": "2030-01-01"})
    assert unseen == dict.fromkeys(unseen) | {"belief": 0, "core": False, "fringe": []}
    for invalid in ({"day": [1]}, {"day": "\ud800"}, {"day": 7, "age": [{}, 1]}):
        with pytest.raises(el.InputError, match="must be a"):
            model.predict_one(invalid, extra_columns="reasons")


def test_a_model_of_many_clusters_gives_the_job_results():
    table = pa.table(list(np.random.default_rng(0).random((2, 2_000))), ["x", "y"])
    run = el.cluster(table, k=501)
    assert isinstance(run._model.assigner, CentroidAssigner)
    results = map(el.load_model(run).predict_one, table[:50].to_pylist())
    assert list(results) == list_expected_results(run)[:50]


@pytest.mark.smoke
@pytest.mark.parametrize("version", ["format-1", "format-2"])
@pytest.mark.parametrize(("name", "source"), [("cluster", "rows.csv"), ("consensus", "labels.csv")])
def test_a_released_output_gives_its_stored_results(version, name, source):
    model = el.load_model(RELEASED / version / name)
    rows = pd.read_csv(RELEASED / version / source).sort_values("id")[:40]
    stored = pd.read_parquet(RELEASED / version / name / "assignments").sort_values("id")[:40]
    expected = pa.table(stored[RESULT_NAMES]).select(RESULT_NAMES).to_pylist()
    results = model.predict(rows.to_dict("records"))
    assert [{key: result[key] for key in RESULT_NAMES} for result in results] == expected
    assert pa.table(model.predict(rows)).select(RESULT_NAMES).to_pylist() == expected
    assert model.predict_one({})["cluster"] is None


@pytest.mark.parametrize(
    ("key", "canonical", "variants"),
    [
        ("age", 41, [41.0, "41", " 41 ", "+4.1e1", np.int16(41), np.float32(41)]),
        ("age", None, [np.nan, np.inf, "", "N/A", pd.NA, -1, "-1.0", "Unknown"]),
        ("plan", "gold", [" gold ", np.str_("gold")]),
        ("plan", None, ["platinum", 7, 10**30, np.nan, "unknown"]),
        ("is_member", True, [1, 1.0, "true", "TRUE", np.True_]),
        ("store", 30, ["30", 30.0, "30.0"]),
        ("rating", "high", ["HIGH"]),
        (
            "joined",
            "2021-02-03",
            ["2021-02-03T00:00:00Z", "3 Feb 2021", np.datetime64("2021-02-03")],
        ),
        ("joined", None, [pd.NaT, np.nan]),
        ("visit_time", "13:10", ["1:10 pm", "13:10:00", 47_400, "47400"]),
        ("genres", ["rock", "pop"], ["pop; rock", ("Rock", "pop", None), ["rock", 5, "pop"]]),
        ("genres", [], [[None], ["polka"]]),
        ("embedding", [0.0, 2.0, 1.0], [[0, 2, 1], ["0", "2", 1], "[0, 2, 1]", np.r_[0, 2, 1]]),
        ("embedding", None, [[]]),
        ("address", None, [{}, {"lat": None, "city": "Oslo"}]),
        ("address", {"lat": 1.0}, [{"LAT": "1"}]),
    ],
)
def test_equivalent_values_give_equal_results(rich_model, key, canonical, variants):
    base = {"spend": 3.0, "other": {"ignored": []}}
    expected = rich_model.predict_one(base | {key: canonical})
    assert (expected == rich_model.predict_one(base)) == (canonical is None)
    for variant in variants:
        assert rich_model.predict_one(base | {key: variant}) == expected, variant
    assert rich_model.predict_one(base | {f" {key.upper()}": canonical}) == expected


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"age": "old"}, "'age' must be a number, or null; got 'old'."),
        ({"age": [41]}, "'age' must be a number, or null; got a list of length 1, [41]."),
        ({"age": 10**400}, "'age' must be a number"),
        ({"plan": {"name": "gold"}}, "'plan' must be a string, a number or a boolean"),
        ({"plan": "\ud800"}, "'plan' must be a string"),
        ({"joined": "2021-02-30"}, "'joined' must be a date such as '2026-01-31'"),
        ({"joined": 20210203}, "'joined' must be a date"),
        ({"visit_time": "noon"}, "'visit_time' must be a time of day"),
        ({"genres": [["rock"]]}, "'genres' must be a list of strings"),
        ({"genres": ["rock", {}]}, "'genres' must be a list of strings"),
        ({"comment": ["late"]}, "'comment' must be a string"),
        ({"embedding": [1, 2]}, "a list of 3 numbers, or null; got a list of length 2"),
        ({"embedding": [[1], [2], [3]]}, "'embedding' must be a list of 3 numbers"),
        ({"address": "Oslo"}, "'address' must be a dict with the field 'lat'"),
        ({"Age": 1, "AGE": 2}, "2 columns are called 'age'"),
        ([41, 3.0], "A record must be a dict of values by column name, got list"),
    ],
)
def test_an_invalid_record_gets_one_sentence(rich_model, record, message):
    with pytest.raises(el.InputError, match=re.escape(message)):
        rich_model.predict_one(record)


def test_a_result_is_json_and_an_empty_record_gets_no_cluster(model):
    assert json.loads(json.dumps(model.predict_one({"age": 41})))["cluster"] in model.names
    assert model.predict_one({}) == {
        "cluster": None,
        "cluster_name": None,
        "belief": 0,
        "core": False,
        "fringe": [],
    }


@pytest.mark.smoke
def test_a_pandas_frame_keeps_its_index_and_columns(run, model):
    frame = CUSTOMERS.select(BASIC_FEATURES).to_pandas().assign(Cluster="old")[::-1]
    pd.testing.assert_frame_equal(model.predict(frame), el.predict(run, frame).assignments)
    assert list(model.predict(frame[:0])) == [*BASIC_FEATURES, "input_Cluster", *RESULT_NAMES]
    assert (
        model.predict(frame.set_index("age")).cluster.tolist()[1:]
        == (model.predict(frame).cluster.tolist()[1:])
    )
    for row in (frame.iloc[-1], next(frame[-1:].itertuples())):
        assert model.predict_one(row) == list_expected_results(run)[0]


def test_a_column_without_values_may_have_any_type(rich_model):
    record = dict.fromkeys(rich_model.columns, np.nan) | {"age": 41}
    belief = rich_model.predict(pd.DataFrame([record])).belief[0]
    assert belief == rich_model.predict_one(record)["belief"] > 0


def test_a_polars_frame_stays_one(run, model):
    result = model.predict(pl.DataFrame(CUSTOMERS).lazy())
    assert result.equals(pl.DataFrame(run.assignments))


def test_extra_columns_equal_those_of_a_job(rich_run, rich_model):
    names, table = ["cluster_name", "runner_up", "reasons"], CUSTOMERS[-4:]
    expected = el.predict(rich_run, table, extra_columns=names).assignments
    assert rich_model.predict(table, extra_columns=names).equals(expected)
    results = rich_model.predict(table.to_pylist(), extra_columns=names)
    assert results == expected.select([*RESULT_NAMES, *names]).to_pylist()


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"age": 41}, {}, "`predict_one` takes a dict"),
        ("rows.csv", {}, "got a path"),
        (np.ones((2, 4)), {}, "ndarray"),
        (CUSTOMERS.drop_columns("plan"), {}, "There is no column 'plan'"),
        (CUSTOMERS, {"extra_columns": 5}, "must be a list of names"),
        (CUSTOMERS, {"extra_columns": ["reason"]}, "did you mean 'reasons'"),
    ],
)
def test_an_invalid_table_gets_one_sentence(model, table, options, message):
    with pytest.raises(el.InputError, match=message):
        model.predict(table, **options)


def test_an_invalid_source_gets_one_sentence(tmp_path):
    for source, message in [
        (tmp_path / "absent", "does not exist"),
        (tmp_path, "holds no model"),
        (el.EnsembleClustering(), "not fitted"),
        (None, "got NoneType"),
    ]:
        with pytest.raises(el.InputError, match=message):
            el.load_model(source)


def test_an_estimator_and_its_directory_load_with_names(tmp_path):
    frame = CUSTOMERS.select(BASIC_FEATURES).to_pandas()[:200]
    estimator = el.EnsembleClustering(3, method=QUICK_RECIPE).fit(frame)
    estimator.save(tmp_path / "saved")
    for model in map(el.load_model, (estimator, tmp_path / "saved")):
        assert list(model.names.values()) == estimator.cluster_names_
        assert model.predict(frame).cluster.tolist() == estimator.labels_.tolist()


def test_a_pickle_keeps_the_results_and_no_request_value(rich_run):
    model, record = el.load_model(rich_run), {"age": 41, "plan": "a private value"}
    expected = model.predict_one(record)
    assert pickle.loads(pickle.dumps(model)).predict_one(record) == expected
    assert b"a private value" not in pickle.dumps(rich_run._model)


def test_loading_and_a_plain_record_import_no_large_library(run):
    script = (
        "import sys, ensemble_lib\n"
        "record = {'age': '41', 'spend': 3.5, 'plan': 'gold', 'is_member': True}\n"
        "assert ensemble_lib.load_model(sys.argv[1]).predict_one(record)['belief'] > 0\n"
        "print([name for name in ('pandas', 'scipy', 'sklearn', 'pyspark') if name in sys.modules])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, run.output], text=True)
    assert printed.strip() == "[]"


def test_a_spark_frame_gives_the_job_results(spark, run, model):
    frame = spark.createDataFrame(CUSTOMERS.select(BASIC_FEATURES).to_pylist()).coalesce(1)
    result = model.predict(frame.withColumn("core", frame.age), extra_columns=["cluster_name"])
    assert result.columns == [*frame.columns, "input_core", *RESULT_NAMES, "cluster_name"]
    rows = result.select(*RESULT_NAMES, "cluster_name").collect()
    assert [row.asDict() for row in rows] == list_expected_results(run)
