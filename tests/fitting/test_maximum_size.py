"""`max_cluster_size`: splits, offsets, weights, refits and limits that cannot be met."""

import numpy as np
import pandas as pd
import pytest
from fit_helpers import assign_points, build_table, fit_points
from local_runs import QUICK_RECIPE
from sklearn.datasets import make_blobs

import ensemble_lib as el
from ensemble_lib.preprocessing.sampling import sample_sizes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CENTRES = [[0, 0], [6, 0], [0, 9]]
POINTS, TRUTH = make_blobs([360, 150, 90], centers=CENTRES, random_state=0)
ROWS = pd.DataFrame(POINTS, columns=["x", "y"])


def cluster_rows(rows=ROWS, **settings):
    return el.cluster(rows, method=QUICK_RECIPE, scaling="none", **settings)


def get_sizes(run, key="rows"):
    return [entry[key] for entry in run.record["clusters"]]


@pytest.fixture(scope="module")
def equal_run():
    return cluster_rows(k=3, max_cluster_size=200)


def test_equal_sizes_are_exact(equal_run):
    assert get_sizes(equal_run) == [200, 200, 200]


def test_only_the_rows_with_the_smallest_margins_move_and_become_fringe():
    run = cluster_rows(k=3, max_cluster_size=0.55)
    free = cluster_rows(k=3).assignments["cluster"]
    moved = run.assignments[run.assignments["cluster"] != free]
    assert get_sizes(run)[0] == 330
    assert len(moved) == (free == 0).sum() - 330
    assert moved["x"].min() > ROWS["x"][free == 0].quantile(0.8)
    assert not moved["core"].any()
    assert {tuple(fringe) for fringe in moved["fringe"]} == {(1, 0)}


def test_a_row_does_not_depend_on_its_batch_and_has_most_support_for_its_cluster():
    model = fit_points(POINTS, recipe=QUICK_RECIPE, k=3, max_cluster_size=200).model
    assigned = assign_points(model, POINTS)
    alone = [assign_points(model, POINTS[[row]])["cluster"][0] for row in range(0, 600, 15)]
    support = model.compute_support(build_table(POINTS).to_batches()[0])
    assert alone == assigned["cluster"][::15].tolist()
    assert np.array_equal(support.argmax(axis=1), assigned["cluster"])
    assert np.allclose(support.max(axis=1), assigned["belief"])


def test_without_k_only_the_large_cluster_is_split():
    run = cluster_rows(min_k=3, max_k=4, max_cluster_size=0.4, min_cluster_size=80)
    counts = pd.crosstab(run.assignments["cluster"], TRUTH)
    assert get_sizes(run) == sorted(get_sizes(run), reverse=True)
    assert 80 <= min(get_sizes(run)) <= max(get_sizes(run)) <= 240
    assert (counts > 5).sum().tolist() == [2, 1, 1]


def test_weights_count():
    weights = np.where(TRUTH == 2, 8, 1)
    run = cluster_rows(ROWS.assign(w=weights), k=3, row_weight="w", max_cluster_size=500)
    assert 492 < max(get_sizes(run, "weight")) <= 500


def test_a_refit_of_the_same_rows_keeps_the_model(equal_run):
    run = cluster_rows(previous=equal_run)
    assert run.record["refit"] == "kept"
    assert run.assignments["cluster"].equals(equal_run.assignments["cluster"])


def test_a_refit_moves_the_offsets_when_a_cluster_outgrows_the_limit():
    first = cluster_rows(k=3, max_cluster_size=300)
    second = cluster_rows(pd.concat([ROWS, ROWS[TRUTH == 0][:20] + 0.01]), previous=first)
    assert second.record["refit"] == "adjusted"
    assert second.record["lineage"]["kept"] == [0, 1, 2]
    assert second.record["lineage"]["changed_share"] < 0.05
    assert get_sizes(second)[0] == 300


def test_a_refit_meets_a_new_limit_and_drops_offsets_that_became_needless():
    limited = cluster_rows(previous=cluster_rows(k=3), k=3, max_cluster_size=240)
    halved = cluster_rows(ROWS[::2], previous=limited)
    assert (limited.record["refit"], get_sizes(limited)[0]) == ("adjusted", 240)
    assert np.mean(halved.assignments["cluster"] == TRUTH[::2]) > 0.98


def test_a_limit_does_not_change_a_model_that_is_kept_for_a_broken_column(equal_run):
    run = cluster_rows(ROWS.assign(x=0.0), previous=equal_run, max_drift=1)
    assert run.record["refit"] == "kept"
    assert any("above --max-cluster-size" in w for w in run.record["warnings"])


def test_stability_is_that_of_the_limited_clusters():
    run = el.cluster(ROWS[::3], k=3, max_cluster_size=67)
    assert min(get_sizes(run, "stability")) < 0.75


def test_a_limit_holds_beyond_the_sample(monkeypatch):
    monkeypatch.setattr(sample_sizes, "SAMPLE_ROWS", 3_000)
    points = make_blobs([36_000, 15_000, 9_000], centers=CENTRES, random_state=0)[0]
    run = cluster_rows(pd.DataFrame(points, columns=["x", "y"]), k=3, max_cluster_size=20_000)
    assert not run.record["sample"]["complete"]
    assert max(get_sizes(run)) <= 20_000 * 1.002


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"k": 3, "max_cluster_size": 0.3}, "a cluster has at least 200 rows"),
        ({"max_k": 5, "max_cluster_size": 100}, "a cluster has at least 120 rows"),
        ({"max_cluster_size": 0.4, "min_cluster_size": 0.35}, "needs 3 clusters"),
        ({"k": 2, "noise": True, "max_cluster_size": 0.3}, "2 clusters of 30.0% cannot hold"),
        ({"max_cluster_size": 0.0001}, "cannot be met"),
    ],
)
def test_a_limit_that_cannot_be_met_is_refused(settings, message):
    with pytest.raises(el.InputError, match=message):
        cluster_rows(**settings)


def test_equal_rows_above_the_limit_are_refused():
    with pytest.raises(el.InputError, match="one such group has 301 rows"):
        cluster_rows(pd.concat([ROWS, ROWS.iloc[[0] * 300]]), k=4, max_cluster_size=250)
