"""The default method's validity indices, its soft k-means partition, and its excluded columns."""

import subprocess
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from fit_helpers import assign_points, fit_points, fit_table, make_blob_points
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from ensemble_lib.clustering.methods.auto import method, segmentation
from ensemble_lib.clustering.selection import candidate_scoring, count_search
from ensemble_lib.clustering.selection import feature_relevance as relevance
from ensemble_lib.core.progress import Progress
from ensemble_lib.preprocessing.sampling.weighted_points import build_weighted_points

sys.path.append(str(Path(__file__).parents[2] / "scripts/benchmarks"))
import quality_generated as generated

pytestmark = pytest.mark.slow


def draw_table(family, draw):
    sets = [
        *generated.generate_labelled_sets(range(draw, draw + 1)),
        *generated.generate_mixed_sets(range(draw, draw + 1)),
    ]
    rows = next(rows for name, _, rows in sets if name.startswith(family))
    return pa.table(rows.drop(columns="label")), rows["label"].to_numpy()


def fit_clusters(rows, **settings):
    model = fit_table(rows, **settings).model
    return model.assign(rows.to_batches()[0])["cluster"].to_numpy(zero_copy_only=False)


def score_labelled_rows(truth, found):
    return adjusted_rand_score(truth[truth >= 0], found[truth >= 0])


def disable_index(monkeypatch, name):
    monkeypatch.setitem(candidate_scoring.INDEX_WEIGHTS, name, (0, 0))


@pytest.mark.parametrize(
    ("index", "family", "draw"),
    [
        ("mean agreement", "cigars", 0),
        ("smallest cluster", "spirals", 0),
        ("centroid mismatch", "crossing", 0),
    ],
)
def test_clusters_are_found_with_each_index_and_not_without(monkeypatch, index, family, draw):
    rows, truth = draw_table(family, draw)
    assert score_labelled_rows(truth, fit_clusters(rows, k=int(truth.max()) + 1)) > 0.9
    disable_index(monkeypatch, index)
    assert score_labelled_rows(truth, fit_clusters(rows, k=int(truth.max()) + 1)) < 0.8


@pytest.mark.parametrize("draw", [1, 6, 16, 20])
def test_small_clusters_beside_a_large_one_are_not_taken_for_unstructured_data(draw):
    _, _, rows = next(generated.generate_imbalanced_sets(range(draw, draw + 1)))
    truth = rows.pop("label").to_numpy()
    assert score_labelled_rows(truth, fit_clusters(pa.table(rows), k=int(truth.max()) + 1)) > 0.95


def test_balance_keeps_a_group_of_outliers_from_taking_one_of_two_clusters(monkeypatch):
    rng, truth = np.random.default_rng(1), np.arange(800) % 2
    points = rng.normal(size=(800, 16)) + 1.3 * truth[:, None]
    points[:30], truth[:30] = 0.3 * rng.normal(size=(30, 16)) + 1.5 * (-1) ** np.arange(16), -1
    assert (
        score_labelled_rows(
            truth, assign_points(fit_points(points, k=2).model, points)["cluster"].to_numpy()
        )
        > 0.9
    )
    disable_index(monkeypatch, "smallest cluster")
    assert (
        score_labelled_rows(
            truth, assign_points(fit_points(points, k=2).model, points)["cluster"].to_numpy()
        )
        < 0.8
    )


def test_the_middle_of_a_cross_goes_to_both_arms():
    truth = np.arange(600) % 2
    points = np.random.default_rng(0).normal(size=(600, 2)) * np.where(np.eye(2)[truth], 3, 0.15)
    assert (
        score_labelled_rows(truth, assign_points(fit_points(points, k=2).model, points)["cluster"])
        > 0.85
    )


def fit_unstructured_table(draw, k):
    rows = pa.table(next(generated.generate_unclustered_tables(range(draw, draw + 1))))
    return fit_table(rows, k=k).record


@pytest.mark.parametrize(("draw", "k"), [(3, 6), (29, 2), (5, 3)])
def test_an_unstructured_table_gets_soft_kmeans(draw, k):
    record = fit_unstructured_table(draw, k)
    assert record["results"][0] == {"name": "compact cut", "weight": 1}
    assert record["clustered"] < 0.5


def test_without_reproducibility_the_ensemble_wins_on_an_unstructured_table(monkeypatch):
    disable_index(monkeypatch, "reproducibility")
    assert fit_unstructured_table(3, 6)["results"][0]["name"] != "compact cut"


@pytest.mark.parametrize(
    ("index", "family", "draw"),
    [
        ("separation drop", "bridged_discs", 0),
        ("eigengap", "moons", 0),
        ("prominence drop", "moons", 1),
        ("top-quartile ARI", "uneven_blobs", 1),
        ("centroid mismatch", "face", 0),
    ],
)
def test_k_is_found_with_each_index_and_not_without(monkeypatch, index, family, draw):
    rows, truth = draw_table(family, draw)
    assert fit_table(rows).record["k"] == truth.max() + 1
    monkeypatch.setitem(count_search.COUNT_INDEX_WEIGHTS, index, 0)
    assert fit_table(rows).record["k"] != truth.max() + 1


def test_subsets_of_unstructured_data_get_the_same_balanced_partition():
    rng = np.random.default_rng(0)
    points = np.exp(rng.normal(size=(1_500, 2)) @ rng.normal(size=(2, 7)) / 4)
    points += rng.normal(0, 0.1, points.shape)
    subsets = [points[rng.permutation(1_500)[:1_350]] for _ in range(3)]
    found = [
        assign_points(fit_points(s, k=5, seed=n).model, points)["cluster"]
        for n, s in enumerate(subsets)
    ]
    assert np.mean([adjusted_rand_score(*pair) for pair in combinations(found, 2)]) > 0.9
    assert np.bincount(found[0]).min() > 100


@pytest.mark.parametrize(("scaling", "same"), [("auto", True), ("minmax", False)])
def test_soft_kmeans_does_not_depend_on_a_columns_extreme_row(scaling, same):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(1_500, 3)) @ rng.normal(size=(3, 6)) + rng.normal(size=(1_500, 6))
    stretched = points.copy()
    stretched[0, :3] = 4.6 * points[:, :3].std(axis=0)
    stretched[1, :3] = -stretched[0, :3]
    found = [
        assign_points(fit_points(one, k=5, scaling=scaling).model, points)["cluster"]
        for one in (points, stretched)
    ]
    assert (adjusted_rand_score(*found) > 0.95) == same


def test_a_core_row_of_unstructured_data_stays_in_its_cluster_between_subsets():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(1_500, 3)) @ rng.normal(size=(3, 14))
    points += rng.normal(0, 0.3, points.shape)
    one, other = (assign_points(fit_points(points[part::2], k=5).model, points) for part in (0, 1))
    core = one["core"].to_numpy()
    on_all = adjusted_rand_score(one["cluster"], other["cluster"])
    on_core = adjusted_rand_score(one["cluster"][core], other["cluster"][core])
    assert 0.4 < core.mean() < 0.8 and on_core > on_all + 0.1


def test_soft_kmeans_on_a_large_sample_is_as_tight_as_k_means(monkeypatch):
    monkeypatch.setattr(method, "SUBSAMPLE_ROWS", 200)
    monkeypatch.setattr(segmentation, "MIN_CELL_COUNT", 200)
    points = np.random.default_rng(0).random((3_000, 2))
    fitted = fit_points(points, k=4)
    assert fitted.record["results"][0]["name"] == "compact cut"
    expected = KMeans(4, n_init=10, random_state=0).fit_predict(points)
    assert adjusted_rand_score(expected, assign_points(fitted.model, points)["cluster"]) > 0.95


def test_an_unrelated_flag_and_category_are_excluded_and_reported():
    rng, (points, truth) = np.random.default_rng(0), make_blob_points(450, spread=0.8)
    others = {"member": rng.integers(2, size=450), "home": rng.choice(list("pqrs"), 450)}
    rows, progress = pa.table({"a": points[:, 0], "b": points[:, 1], **others}), Progress()
    fitted = fit_table(rows, progress=progress, k=3)
    assert fitted.record["features"]["uninformative"] == ["member", "home"]
    assert any("member, home" in warning for warning in progress.warnings)
    assert (
        score_labelled_rows(truth, fitted.model.assign(rows.to_batches()[0])["cluster"].to_numpy())
        > 0.95
    )


def test_a_single_column_that_separates_the_rows_is_kept():
    rows, truth = draw_table("lone_column", 1)
    assert "x0" not in fit_table(rows, k=2).record["features"].get("uninformative", [])
    assert score_labelled_rows(truth, fit_clusters(rows, k=2)) > 0.85


def test_discrete_steps_and_clipped_values_are_no_modes():
    rng = np.random.default_rng(0)
    steps = rng.integers(1, 8, 2_000) + 0.1 * (rng.random(2_000) < 0.02)
    clipped, bimodal = rng.normal(size=2_000).clip(max=0.7), np.arange(2_000) % 2 * 6.0
    points = np.column_stack([steps, clipped, bimodal + rng.normal(size=2_000)])
    view = build_weighted_points(points, np.ones(2_000), rng)
    scores = map(relevance._compute_valley_and_tail_scores, view.points.T, view.jittered_points.T)
    assert [valley > relevance.Z_SCORE_THRESHOLD for valley, _ in scores] == [False, False, True]


@pytest.mark.parametrize("draw", [0, 6])
def test_uniform_integers_are_split_evenly(draw):
    age = np.random.default_rng(draw).integers(18, 70, (1_000, 1))
    assert np.bincount(assign_points(fit_points(age, k=3).model, age)["cluster"]).min() > 250


def test_a_default_fit_imports_no_slow_library():
    program = (
        "import sys, numpy as np, ensemble_lib as el, pyarrow as pa;"
        "rows = np.random.default_rng(0).random((4, 200));"
        "el.cluster(pa.table(dict(zip('abcd', rows))));"
        "print([name for name in ('sklearn', 'scipy.stats') if name in sys.modules])"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout.strip().endswith("[]"), run.stdout + run.stderr
