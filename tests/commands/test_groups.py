import json
import pickle
import re

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ensemble_lib as el
from ensemble_lib.cli.summary import format_run_summary
from ensemble_lib.commands.groups import grouped_fit
from ensemble_lib.core import strata
from ensemble_lib.core.errors import GateError, InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MARKUP_KEY = "<b>O'Neil</b>"


def create_group(key, row_count=60, scale=1.0, centres=(0, 8), seed=0):
    rng = np.random.default_rng([seed, row_count])
    values = rng.normal(size=(row_count, 2)) + np.resize(centres, row_count)[:, None]
    return pd.DataFrame({"store": key, "x": scale * values[:, 0], "y": values[:, 1]})


def combine_groups(*frames):
    return pd.concat(frames).sample(frac=1, random_state=0).reset_index(drop=True)


def get_groups(run):
    return {group["key"]["store"]: group for group in run.record["groups"]}


def get_numbers(run):
    return {key: group["clusters"] for key, group in get_groups(run).items()}


@pytest.fixture(scope="module")
def table():
    empty = create_group("empty", 25).assign(x=np.nan, y=np.nan)
    return combine_groups(
        create_group("7"), create_group(None, 50, scale=1e3), create_group(MARKUP_KEY, 3), empty
    )


@pytest.fixture(scope="module")
def run(table):
    return el.cluster(table, group_by=["store"], k=2)


@pytest.fixture(scope="module")
def separate_runs(table):
    masks = {"7": table.store == "7", None: table.store.isna()}
    return {key: el.cluster(table[mask].drop(columns="store"), k=2) for key, mask in masks.items()}


def test_each_group_equals_a_separate_run(run, separate_runs):
    assert get_numbers(run) == {"7": [0, 1], MARKUP_KEY: [2], "empty": [3], None: [4, 5]}
    for key, separate in separate_runs.items():
        group, expected = get_groups(run)[key], separate.assignments
        actual, first = run.assignments.loc[expected.index], group["clusters"][0]
        assert (actual.cluster - first).tolist() == expected.cluster.tolist()
        assert actual.belief.tolist() == expected.belief.tolist()
        assert [run.names[n] for n in group["clusters"]] == list(separate.names.values())
        assert group["verdict"] == separate.record["verdict"]
        assert group["rows"].items() <= separate.record["rows"].items()


def test_the_command_gives_the_same_rows_on_each_engine(run_command, table, run, tmp_path):
    table.rename_axis("id").reset_index().to_parquet(tmp_path / "in.parquet")
    arguments = tmp_path / "in.parquet", tmp_path / "out", "--group-by", "STORE", "-k", 2
    result = run_command("cluster", *arguments)
    assert result.code == 0, result.err
    assert re.search(r"60 +2 .* store=7\n", result.out)
    written = pq.read_table(tmp_path / "out/assignments").sort_by("id")
    assert written.column_names == ["id", *table, "cluster", "belief", "core", "fringe"]
    assert written["cluster"].to_pylist() == run.assignments.cluster.tolist()
    assert (tmp_path / "out/rules.sql").read_text() == run.rules_sql()


def test_a_group_that_is_sampled_before_the_shuffle_gets_the_same_model(table, run, monkeypatch):
    monkeypatch.setattr(strata, "MAX_WHOLE_ROWS", 22)
    assert el.cluster(table, group_by="store", k=2).record["groups"] == run.record["groups"]


def test_the_rules_give_each_row_its_cluster(table, run):
    rows = pa.table(combine_groups(table, create_group("unseen", 1)))  # noqa: F841
    query = f"SELECT {run.rules_sql(standard_quotes=True)} FROM rows"
    expected = el.predict(run, rows).assignments["cluster"].to_pylist()
    assert [number for (number,) in duckdb.sql(query).fetchall()] == expected


def test_the_report_lists_the_groups_as_text_in_sortable_rows(run, tmp_path):
    run.save_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<b>O'Neil" not in page and "<script" not in page
    rows = re.findall(r'<tr style="--c1:(\d);--c2:(\d);.*?<bdi>store=(.*?)</bdi>', page)
    assert rows[:3] == [("0", "0", "7"), ("3", "1", "(null)"), ("2", "2", "empty")]


def test_predict_matches_keys_of_another_type_and_counts_unseen_groups(run):
    rows = pd.concat([create_group(7, 40, seed=1), create_group(8, 5)])
    with pytest.warns(UserWarning, match="5 rows got no cluster"):
        predicted = el.predict(run, rows, extra_columns=["runner_up", "reasons"])
    assert predicted.record["rows"]["unseen_group"] == 5
    assigned = predicted.assignments
    assert assigned.cluster.isna().tolist() == [False] * 40 + [True] * 5
    assert (assigned.cluster + assigned.runner_up).dropna().tolist() == [1] * 40
    assert "5 rows of a group that" in "\n".join(format_run_summary(predicted.record, "out"))


def test_a_gate_fails_on_the_drift_of_one_group(table, run, tmp_path):
    drifted = table.assign(y=table.y + 100 * table.store.isna())
    with pytest.raises(GateError, match=r"drift is .* in the group 'store=\(null\)'"):
        el.predict(run, drifted, tmp_path / "out", max_drift=0.3)
    is_null = table.store.isna()
    emptied = table[is_null].assign(x=np.nan, y=np.nan)
    for rows in (drifted[is_null][:15], emptied):
        with pytest.raises(GateError, match=r"in the group 'store=\(null\)'"):
            el.cluster(combine_groups(table[~is_null], rows), previous=run)


def test_keys_in_a_new_format_fail_the_drift_gate(table, run):
    renamed = table.assign(store=table.store.fillna("") + "x")
    with pytest.raises(GateError, match="100% of the rows have new group keys"):
        el.predict(run, renamed, max_drift=0.1)
    with pytest.raises(GateError, match="100% of the rows have new group keys"):
        el.cluster(renamed.groupby("store").head(3), previous=run)


def test_an_exclusion_reaches_a_group_that_was_absent(table, run):
    second = el.cluster(
        table[table.store == "7"].drop(columns="y"), previous=run, features=["x"], max_drift=1
    )
    assert second.record["lineage"]["gone"] == [5]
    third = el.cluster(table, previous=second)
    assert get_groups(third)[None]["features"]["used"] == ["x"]


def test_numbers_in_category_levels_are_not_renumbered():
    gates = pd.DataFrame({"store": "b", "gate": ["Gate #0", "Gate #1"] * 15})
    run = el.cluster(pd.concat([gates[:1].assign(store="a"), gates]), group_by="store", k=2)
    assert sorted(run.names.values()) == ["all rows", "gate: Gate #0", "gate: Gate #1"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["1", "12345678901234567891"], ["1", "12345678901234567891"]),
        (["1.5", "7.0"], [1.5, 7]),
    ],
)
def test_csv_keys_stay_text_if_parsing_loses_digits(tmp_path, cells, expected):
    (tmp_path / "in.csv").write_text("store,x\n" + "".join(f"{cell},1\n" for cell in cells))
    run = el.cluster(tmp_path / "in.csv", group_by="store")
    assert list(get_groups(run)) == expected
    assert el.predict(run, tmp_path / "in.csv").assignments.cluster.tolist() == [0, 1]


def test_small_groups_pass_the_share_gate_and_an_absent_group_fails_another(table, run):
    el.predict(
        run, combine_groups(table[table.store != "7"], create_group("7", 1)), max_cluster_share=0.6
    )
    with pytest.raises(GateError, match="number of rows is 1 in the group 'store=7'"):
        el.predict(run, table[table.store != "7"], max_row_change=0.6)


def test_refits_keep_numbers_while_groups_are_absent_new_or_larger(table, run):
    grown = create_group(MARKUP_KEY, 40)
    today = combine_groups(table[table.store.isna()], create_group("10", 30), grown)
    second = el.cluster(today, previous=run, rename={3: "Blank"})
    expected = {"7": [0, 1], "10": [6, 7], MARKUP_KEY: [2, 8], "empty": [3], None: [4, 5]}
    assert get_numbers(second) == expected
    assert second.record["refit_reason"] == "Groups: 1 kept, 1 afresh, 1 new, 2 absent."
    assert second.record["lineage"]["born"] == [6, 7, 8]

    third = el.cluster(table, previous=pickle.loads(pickle.dumps(second)))
    assert get_numbers(third) == expected and get_groups(third)["7"]["refit"] == "kept"
    is_fitted = table.store != MARKUP_KEY
    assert third.assignments.cluster[is_fitted].equals(run.assignments.cluster[is_fitted])
    assert third.names[3] == "Blank" and third.names[0] == run.names[0]


def test_edits_reach_their_groups_and_new_numbers_stay_unique(table, run, tmp_path):
    edited = el.cluster(table, previous=run, split=[0, 4], rename={5: "Top"})
    assert get_numbers(edited) == get_numbers(run) | {"7": [0, 1, 6], None: [4, 5, 7]}
    assert [split["into"] for split in edited.record["edits"]["split"]] == [[0, 6], [4, 7]]
    assert set(edited.assignments.cluster[table.store.isna()]) == {4, 5, 7}
    merged = el.cluster(table, tmp_path / "out", previous=edited, merge=[[4, 7]])
    assert "5 named Top" in (tmp_path / "out/report.html").read_text()
    assert get_numbers(merged) == get_numbers(run) | {"7": [0, 1, 6]}
    assert merged.names[5] == "Top" and merged.record["next_cluster"] == 8


def test_an_output_is_drilled_down_by_its_cluster_with_levels_and_weights(tmp_path):
    frames = [create_group(n, 48, centres=(0, 9, 60, 69)) for n in (0, 1)]
    earlier = combine_groups(*frames, create_group(2, 2)).rename(columns={"store": "cluster"})
    earlier.assign(belief=0.9, w=2).to_csv(tmp_path / "in.csv", index=False)
    settings = {"group_by": "cluster", "levels": [2, 4], "row_weight": "w"}
    run = el.cluster(tmp_path / "in.csv", tmp_path / "out", **settings)
    assert "<th>level_1" in (tmp_path / "out/report.html").read_text()
    rows = run.assignments
    assert rows.groupby("input_cluster").cluster.nunique().tolist() == [4, 4, 1]
    assert rows.groupby("level_1").input_cluster.nunique().tolist() == [1] * 5
    assert rows.level_2.equals(rows.cluster)
    record = json.loads((tmp_path / "out/run.json").read_text())
    totals = [(group["key"], group["weights"]["total"]) for group in record["groups"]]
    assert totals == [({"cluster": 0}, 96), ({"cluster": 1}, 96), ({"cluster": 2}, 4)]
    deeper = el.cluster(tmp_path / "out", group_by="cluster", k=30)
    assert [group["rows"]["total"] for group in deeper.record["groups"]] == [12] * 8 + [2]
    refit = el.cluster(tmp_path / "in.csv", previous=tmp_path / "out")
    assert refit.assignments.level_1.tolist() == rows.level_1.tolist()


def test_the_estimator_equals_the_function_and_is_saved(table, run, tmp_path):
    estimator = el.EnsembleClustering(2, group_by=["store"]).fit(table)
    expected = run.assignments.cluster.tolist()
    assert estimator.labels_.tolist() == expected and estimator.rules_sql_ == run.rules_sql()
    means = table[estimator.labels_ == 5][["x", "y"]].mean()
    np.testing.assert_allclose(estimator.cluster_centers_[5], means)
    assert not estimator.predict_proba(table[table.store == "7"])[:, 2:].any()
    estimator.save(tmp_path / "saved")
    loaded = el.EnsembleClustering.load(tmp_path / "saved")
    assert loaded.predict(table).tolist() == expected
    with pytest.warns(UserWarning, match="drifted since the fit: in the group 'store=7'"):
        loaded.predict(table.assign(x=table.x + 50 * (table.store == "7")))
    refit = el.cluster(table[table.store != "7"], previous=tmp_path / "saved")
    assert get_numbers(refit) == get_numbers(run)


def test_the_spark_estimator_equals_the_function(spark, table, run):
    from ensemble_lib.ml import EnsembleClustering

    rows = table.astype(object).where(table.notna(), None).itertuples(name=None)
    frame = spark.createDataFrame(list(rows), "id long, store string, x double, y double")
    model = EnsembleClustering(k=2, featuresCols=["x", "y"], groupBy=["store"]).fit(frame)
    predictions = dict(model.transform(frame).select("id", "prediction").collect())
    assert predictions == run.assignments.cluster.to_dict()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group_by": "shop"}, "no column 'shop'.*`group_by`"),
        ({"group_by": "store", "features": ["store", "x"]}, "group keys are never a feature"),
        ({"group_by": "store", "hints": "store"}, "both in `group_by` and in `hints`"),
        ({"group_by": "x"}, "more than 5 groups"),
        ({"group_by": "store", "row_weight": "y"}, "In the group 'store=.*Column 'y' has"),
        ({"group_by": "store", "min_cluster_size": 99}, "No group can be fitted"),
    ],
)
def test_bad_settings_are_refused(table, monkeypatch, settings, message):
    monkeypatch.setattr(grouped_fit, "MAX_GROUPS", 5)
    with pytest.raises(InputError, match=message):
        el.cluster(table, **settings)


def test_a_refit_refuses_another_grouping_and_edits_across_groups(table, run, separate_runs):
    for previous, settings, message in [
        (run, {"group_by": "x"}, "fitted with `group_by` store"),
        (separate_runs["7"], {"group_by": "store"}, "fitted without `group_by`"),
        (run, {"merge": [[0, 4]]}, "clusters of different groups"),
        (run, {"split": [99]}, "cluster 99, which does not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            el.cluster(table, previous=previous, **settings)
