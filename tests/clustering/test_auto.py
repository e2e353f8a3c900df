"""The default method on tables that each defeat some single algorithm."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from fit_helpers import assign_points, fit_points, is_majority_class, make_blob_points
from sklearn.datasets import load_wine, make_blobs, make_circles, make_moons
from sklearn.metrics import adjusted_rand_score, roc_auc_score

from ensemble_lib.clustering.members import families
from ensemble_lib.core.tasks import ThreadRunner

pytestmark = pytest.mark.slow

CASES = runpy.run_path(str(Path(__file__).parents[2] / "scripts/benchmarks/quality_cases.py"))


def make_case(name, n, **options):
    return CASES[f"make_{name}"](n, np.random.default_rng(0), **options)


def fit_and_assign(rows, **settings):
    return assign_points(fit_points(rows, **settings).model, rows)


@pytest.mark.parametrize(
    "name",
    ["rotated_rings", "one_informative_column", "unequal_sizes", "tight_inside_wide", "stretched"],
)
def test_hard_cases_are_recovered(name):
    rows, truth = make_case(name, 900)
    assignments = fit_and_assign(rows, k=int(truth.max()) + 1)
    assert adjusted_rand_score(truth, assignments["cluster"]) > 0.95
    assert assignments["core"].mean() > 0.8


def test_two_noisy_rings_in_ten_dimensions():
    rng = np.random.default_rng(0)
    rings, truth = make_circles(800, noise=0.04, factor=0.45, random_state=0)
    rows = rings @ np.linalg.qr(rng.normal(size=(10, 10)))[0][:2] + rng.normal(0, 0.02, (800, 10))
    assert adjusted_rand_score(truth, fit_and_assign(rows, k=2)["cluster"]) > 0.99


def test_crossing_clusters_are_separated():
    truth = np.arange(600) % 2
    rows = np.random.default_rng(0).normal(size=(600, 2)) * np.where(np.eye(2)[truth], 3, 0.15)
    assert adjusted_rand_score(truth, fit_and_assign(rows, k=2)["cluster"]) > 0.8


def test_a_column_that_only_small_clusters_leave_is_kept():
    centres = [[0, 0], [7, 0], [0, 7], [7, 7]]
    rows, truth = make_blobs([1800, 120, 60, 20], centers=centres, random_state=1)
    assert adjusted_rand_score(truth, fit_and_assign(rows, k=4)["cluster"]) > 0.98


def test_a_table_without_structure_gets_one_round_of_candidates():
    clustered = fit_points(load_wine().data, k=3)
    noise = fit_points(np.random.default_rng(0).normal(size=(500, 8)), k=5)
    assert len(clustered.record["results"]) - 1 == 2 * (len(noise.record["results"]) - 1)


def test_undisputed_clusters_of_a_large_table_get_one_round_and_are_stable():
    fitted = fit_points(make_blob_points(6_000, dimensions=8, spread=0.3)[0], k=3)
    assert not any(item["name"].endswith("2") for item in fitted.record["results"])
    assert fitted.record["clustered"] > 0.98
    assert fitted.stability.min() > 0.99


def test_a_tiny_distant_cluster_survives_sampling():
    rows, truth = make_case("distant_speck", 20_000)
    assignments = fit_and_assign(rows, k=4, units=1_000)["cluster"]
    assert np.array_equal(assignments == 3, truth == 3)


def test_many_clusters_in_wide_rows():
    rows, truth = make_case("embeddings", 1_400, k=70, width=200)
    assert adjusted_rand_score(truth, fit_and_assign(rows, k=70)["cluster"]) > 0.99


def test_units_of_columns_row_order_and_threads_change_nothing():
    rows, truth = load_wine(return_X_y=True)
    plain = fit_and_assign(rows, k=3)
    assert adjusted_rand_score(truth, plain["cluster"]) > 0.85
    other = rows * 1000.0 ** (np.arange(13) % 3) + 7
    model = fit_points(other[::-1], ThreadRunner(2), k=3).model
    assert assign_points(model, other)[["cluster", "belief"]].equals(plain[["cluster", "belief"]])


@pytest.mark.parametrize("dimensions", [2, 6])
def test_one_extreme_value_does_no_harm(dimensions):
    rows, truth = make_blob_points(300, dimensions=dimensions)
    rows[0, 0] = 1e12
    assignments = fit_and_assign(rows, k=3)
    assert adjusted_rand_score(truth[1:], assignments["cluster"][1:]) == 1
    assert assignments["belief"][0] < 0.2


def test_belief_is_low_between_clusters_and_far_from_them():
    rows, _ = make_blobs(600, centers=[[0, 0, 0, 0], [5, 0, 0, 0]], random_state=0)
    queries = np.array([[-0.5, 0, 0, 0], [2.5, 0, 0, 0], [-40, 0, 0, 0], [0, 0, 0, 90]])
    inside, between, far, far_in_an_uninformative_column = assign_points(
        fit_points(rows, k=2).model, queries
    )["belief"]
    assert inside > 0.9
    assert between < 0.8
    assert far < 0.2
    assert far_in_an_uninformative_column < 0.5


@pytest.mark.parametrize("k", [2, 12])
def test_belief_in_clean_clusters_is_high_whatever_k(k):
    rows, _ = make_blobs(40 * k, 6, centers=k, cluster_std=0.3, random_state=0)
    assert fit_and_assign(rows, k=k)["belief"].median() > 0.95


def test_belief_ranks_correct_rows_above_misassigned_ones():
    rows, truth = make_case("overlapping", 800)
    assignments = fit_and_assign(rows, k=5)
    assert assignments["cluster"].nunique() == 5
    assert (
        roc_auc_score(is_majority_class(assignments["cluster"], truth), assignments["belief"]) > 0.8
    )


@pytest.mark.parametrize(("n", "width", "k"), [(3, 1, 2), (4, 80, 3), (9, 3, 8), (12, 5, "auto")])
def test_tiny_tables_get_every_cluster(n, width, k):
    rows = np.random.default_rng(0).normal(size=(n, width))
    fitted = fit_points(rows, k=k)
    assert not any("error" in member for member in fitted.record["members"])
    assert assign_points(fitted.model, rows)["cluster"].nunique() == fitted.model.k >= 2
    assert k in ("auto", fitted.model.k)


@pytest.mark.parametrize("k", [3, "auto"])
def test_a_bug_in_a_built_in_member_ends_the_fit(monkeypatch, k):
    def raise_error(*_):
        raise FloatingPointError("singular")

    monkeypatch.setattr(families, "fit_mixture", raise_error)
    with pytest.raises(FloatingPointError):
        fit_points(make_blob_points()[0], k=k)


def test_the_tips_of_separate_moons_are_core():
    rows, _ = make_moons(600, noise=0.05, random_state=0)
    assert fit_and_assign(rows, k=2)["core"].mean() > 0.98


@pytest.mark.parametrize(
    ("sizes", "offsets"),
    [
        ([900, 60, 30, 10], [0, 30, 60, 90]),
        ([900, 60, 30, 10], [0, 10, 20, 30]),
        ([980, 10, 10], [0, 100, 200]),
    ],
)
def test_small_clusters_along_one_column_are_no_tail(sizes, offsets):
    truth = np.repeat(range(len(sizes)), sizes)
    rows = np.random.default_rng(0).normal(size=(1_000, 2))
    rows[:, 0] += np.repeat(offsets, sizes)
    assignments = fit_and_assign(rows, k=len(sizes))["cluster"]
    assert adjusted_rand_score(truth, assignments) > 0.999


def test_a_frequent_row_hides_no_cluster():
    rows, truth = make_blobs(300, centers=[[0, 0], [8, 0], [4, 7]], random_state=0)
    assignments = fit_and_assign(np.vstack([rows, rows[[0] * 3_000]]), k=3)["cluster"]
    assert adjusted_rand_score(truth, assignments[:300]) > 0.97


def test_a_few_repeated_rows_are_a_cluster_each():
    assert fit_points(np.eye(4).repeat(50, axis=0)).model.k == 4


@pytest.mark.parametrize("draw", [0, 2])
def test_frequent_addresses_neither_add_a_cluster_nor_distort_the_scaling(draw):
    rng = np.random.default_rng(draw)
    towns = np.mgrid[:5, :5].reshape(2, -1).T * [1.4, 1.3] + rng.uniform(-0.4, 0.4, (25, 2))
    truth = np.repeat(range(25), 5_263 // np.arange(1, 26))
    rows = towns[truth] + rng.normal(size=(len(truth), 2)) * 0.02
    spots = np.repeat(towns[0] + rng.normal(size=(6, 2)) * 1e-4, 1_500, axis=0)
    fitted = fit_points(np.vstack([rows, spots]), units=1_500)
    assert not len(fitted.model.transformer.scaling.asinh_columns)
    assert adjusted_rand_score(truth, assign_points(fitted.model, rows)["cluster"]) > 0.99
