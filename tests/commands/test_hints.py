"""`hints`: a few labelled rows steer the clusters, which take the labels as names."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from local_runs import QUICK_RECIPE
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

import ensemble_lib as el
from ensemble_lib.clustering.hints import classifiers
from ensemble_lib.commands.hint_column import HintColumn
from ensemble_lib.core import tables
from ensemble_lib.core.tables import MemoryTable
from ensemble_lib.preprocessing.sampling import hint_sample, sample_sizes
from ensemble_lib.preprocessing.sampling.sample import draw_sample

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CORNERS = np.array([[0, 0], [12, 0], [0, 12], [12, 12]])
LEFT_RIGHT = ["left", "right", "left", "right"]
BOTTOM_TOP = ["bottom", "bottom", "top", "top"]


def make_corners(labels, row_count=200, hint_count=16, seed=0):
    """Return four groups, and each row's group; the first rows have their group's label."""
    groups = np.arange(row_count) % 4
    points = CORNERS[groups] + np.random.default_rng(seed).normal(size=(row_count, 2))
    rows = pd.DataFrame(points.round(3), columns=["x", "y"])
    hints = [labels[group] for group in groups[:hint_count]]
    return rows.assign(known=hints + [None] * (row_count - hint_count)), groups


def get_row_names(run):
    return run.assignments["cluster"].map(run.names).tolist()


@pytest.fixture(scope="module", autouse=True)
def use_few_trees():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(classifiers, "TREE_COUNT", 8)
        yield


@pytest.fixture(scope="module")
def run():
    return el.cluster(make_corners(LEFT_RIGHT)[0], hints="known", max_k=6)


def test_hints_merge_groups_and_name_them(run):
    assert get_row_names(run) == LEFT_RIGHT * 50
    assert run.record["features"]["left_out"] == {"known": "the hints"}
    hints = run.record["hints"]
    assert (hints["rows"], hints["held_out_met"], hints["conflicts"]) == (16, 1, [])
    assert {one["cluster"]: one["label"] for one in hints["labels"]} == run.names


def test_predict_needs_no_hints_and_ignores_them(run):
    rows, _ = make_corners(BOTTOM_TOP, seed=1)
    for table in (rows, rows.drop(columns="known")):
        assert get_row_names(el.predict(run, table)) == LEFT_RIGHT * 50


def test_a_refit_keeps_the_model_until_the_hints_contradict_it(run):
    rows, _ = make_corners(LEFT_RIGHT, seed=1)
    kept = el.cluster(rows, previous=run)
    assert (kept.record["refit"], kept.names) == ("kept", run.names)
    assert kept.record["hints"] == run.record["hints"]
    assert min(cluster["stability"] for cluster in kept.record["clusters"]) > 0.9

    changed = el.cluster(make_corners(BOTTOM_TOP, seed=1)[0], previous=run, k=2)
    assert changed.record["refit"] == "afresh"
    assert get_row_names(changed) == BOTTOM_TOP * 50


@pytest.mark.parametrize("edit", [{"merge": [[0, 1]]}, {"split": [0]}], ids=["merge", "split"])
def test_hints_that_an_edit_overrules_are_no_conflicts(run, edit):
    edited = el.cluster(make_corners(LEFT_RIGHT)[0], previous=run, **edit)
    assert edited.record["k"] != run.record["k"] and edited.record["hints"]["conflicts"] == []
    assert not any("were not met" in warning for warning in edited.record["warnings"])


def test_a_refit_without_the_column_keeps_the_names_and_warns(run):
    refit = el.cluster(make_corners(LEFT_RIGHT, seed=1)[0].drop(columns="known"), previous=run)
    assert get_row_names(refit) == LEFT_RIGHT * 50
    assert "hints" not in refit.record
    assert any("not in this table" in warning for warning in refit.record["warnings"])
    assert refit.record["settings"]["hints"] == "known"


@pytest.mark.parametrize("change", ["empty column", "drifted and departed rows"])
def test_a_refit_keeps_the_model_although_it_misses_hints(run, change):
    rows, _ = make_corners(LEFT_RIGHT, seed=1)
    if change == "empty column":
        rows["x"] = np.nan
    else:
        rows.loc[0, "x"], rows.loc[1, "known"] = 12, None
    record = el.cluster(rows, previous=run, max_drift=1).record
    assert record["refit"] == "kept" and record["hints"]["conflicts"]


def test_a_k_that_leaves_no_room_for_the_hints_warns():
    rows, _ = make_corners(BOTTOM_TOP)
    run = el.cluster(rows, k=4, hints="known", method=QUICK_RECIPE)
    assert any("4 clusters are more than" in warning for warning in run.record["warnings"])


@pytest.mark.parametrize("k", ["auto", 3])
def test_groups_without_hints_are_still_found(k):
    rows, groups = make_corners(["ends", None, None, "ends"])
    fitted = el.EnsembleClustering(k, max_k=6, hints="known").fit(rows)
    assert adjusted_rand_score(groups % 3, fitted.labels_) == 1
    assert fitted.cluster_names_[fitted.labels_[0]] == "ends"


def test_hints_from_one_end_of_a_cluster_split_it():
    rows, groups = make_corners([None] * 4, 400)
    rows["x"] = 60 * (groups > 0) + 20 * np.random.default_rng(1).uniform(size=400) * (groups > 0)
    rows["y"] = rows["y"] % 1
    rows.loc[rows.index[rows["x"] > 75][:30], "known"] = "end"
    run = el.cluster(rows, max_k=3, hints="known", scaling="none")
    is_named = np.array(get_row_names(run)) == "end"
    assert is_named[rows["x"] > 76].all() and not is_named[rows["x"] < 70].any()


def test_a_wrong_hint_is_reported_and_moves_no_row():
    rows, groups = make_corners(list("abcd"), hint_count=20)
    rows.loc[0, "known"] = "b"
    run = el.cluster(rows, k=4, hints="known", method=QUICK_RECIPE)
    assert get_row_names(run) == list("abcd") * 50
    cluster = run.assignments["cluster"][0]
    assert run.record["hints"]["conflicts"] == [{"label": "b", "cluster": cluster, "rows": 1}]
    assert run.record["hints"]["held_out_met"] == 19 / 20


def test_hints_choose_the_column_that_matters():
    rng = np.random.default_rng(0)
    values = rng.uniform(size=(800, 4))
    values[:, 0] += 3 * (np.arange(800) % 2)  # two groups, which the hints ignore
    rows, is_high = pd.DataFrame(values, columns=list("abcd")), values[:, 3] > 0.5
    known = pd.Series(is_high[:40], dtype=object).reindex(range(400))
    fitted = el.EnsembleClustering(2, hints="known").fit(rows[:400].assign(known=known))
    assert adjusted_rand_score(is_high[:40], fitted.labels_[:40]) == 1
    assert adjusted_rand_score(is_high[400:], fitted.predict(rows[400:])) > 0.65


def test_hints_improve_on_the_unhinted_clusters_of_digits():
    values, digits = load_digits(return_X_y=True)
    is_included = np.isin(digits, (1, 3, 8, 9))
    values, digits = values[is_included], digits[is_included]
    hints = np.where(np.arange(len(digits)) % 25 == 0, digits, -1)
    unhinted = el.EnsembleClustering(4).fit(values, hints)  # y is ignored
    hinted = el.EnsembleClustering(4, hints="x0").fit(np.column_stack([hints, values]))
    scores = [
        adjusted_rand_score(digits[hints < 0], one.labels_[hints < 0]) for one in (unhinted, hinted)
    ]
    assert "hints" not in unhinted.summary_
    assert scores[1] > scores[0] + 0.05


def test_a_rare_label_gets_its_cluster_in_a_sampled_weighted_table(
    run_command, tmp_path, monkeypatch
):
    monkeypatch.setattr(sample_sizes, "SAMPLE_ROWS", 200)
    rows, _ = make_corners(["007", "=A1", "007", "=A1"], 3_000)
    rows["w"] = 2
    rows.loc[20:22, ["x", "y", "known"]] = [[30 + step, 30, "rare"] for step in (0, 0.5, 1)]
    rows.loc[23, ["known", "w"]] = "ignored", 0
    rows.to_csv(tmp_path / "rows.csv", index=False)
    options = "-k", "3", "--units", "100", "--hints", "KNOWN", "--row-weight", "w"
    run_command("cluster", str(tmp_path / "rows.csv"), str(tmp_path / "out"), *options)
    record = json.loads((tmp_path / "out" / "run.json").read_text())
    assert not record["sample"]["complete"]
    sizes = {cluster["name"]: cluster["rows"] for cluster in record["clusters"]}
    assert sizes == {"007": 1_498, "=A1": 1_499, "rare": 3}


def test_the_hint_sample_is_bounded_and_independent_of_batches(monkeypatch):
    monkeypatch.setattr(hint_sample, "MAX_HINTED_ROWS", 30)
    labels = ["many"] * 900 + ["few", "few", " few ", "", "NA", "-1", "unknown"] + [None] * 93
    rows = pa.table({"x": np.arange(1_000), "known": labels})
    reader = HintColumn("known", ("unknown",))
    expected = draw_sample(MemoryTable(rows), ["x"], 50, 0, hint_reader=reader)
    assert expected.hints.labels.to_pylist() == ["few"] * 3 + ["many"] * 15
    assert {900, 901, 902} <= set(expected.rows["x"].to_pylist())
    assert expected.base_weight == draw_sample(MemoryTable(rows), ["x"], 50, 0).base_weight
    monkeypatch.setattr(tables, "BATCH_ROWS", 70)
    actual = draw_sample(MemoryTable(rows[::-1]), ["x"], 50, 0, hint_reader=reader)
    assert (actual.rows, actual.hints.rows) == (expected.rows, expected.hints.rows)
    assert actual.weights.tolist() == expected.weights.tolist()


def test_a_column_without_hints_warns():
    run = el.cluster(make_corners(["NA", *[None] * 3])[0], k=4, hints="known", method=QUICK_RECIPE)
    assert any("'NA' in 'known' means no hint" in warning for warning in run.record["warnings"])
    assert any("holds no hints" in warning for warning in run.record["warnings"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hints": "nown"}, "named in `hints`"),
        ({"hints": "known", "k": 3}, "has 4 labels"),
        ({"hints": "known", "max_k": 3}, "`max_k` allows 3"),
        ({"hints": "known", "categorical": ["known"]}, "never a feature"),
        ({"hints": "id", "row_weight": "id"}, "both in `hints` and in `row_weight`"),
        ({"hints": "id"}, "over 500 labels"),
        ({"hints": "day"}, "needs text or numbers"),
    ],
)
def test_invalid_hints_are_rejected(settings, message):
    rows = make_corners(list("abcd"), 600)[0].assign(id=range(600), day=pd.Timestamp(2020, 1, 1))
    with pytest.raises(el.InputError, match=message):
        el.cluster(rows, **settings)
