"""The default method gives the same result for nearly the same input, and says where it won't."""

from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from fit_helpers import assign_points, fit_points, fit_table
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.datasets import load_wine, make_blobs
from sklearn.metrics import adjusted_rand_score, roc_auc_score

import ensemble_lib as el
from ensemble_lib.clustering.members.soft_kmeans import fit_soft_kmeans
from ensemble_lib.clustering.selection import cluster_count
from ensemble_lib.core.fit_context import ScaledColumns
from ensemble_lib.core.numerics.neighbours import find_nearest
from ensemble_lib.core.progress import Progress
from ensemble_lib.io.model_files import deserialize_feature_model, serialize_model
from ensemble_lib.preprocessing.features.rescaling import fit_rescaling, rescale_points

pytestmark = pytest.mark.slow


def make_skewed_table(seed, row_count=1_000):
    """Return amounts and counts from three latent factors, without clusters."""
    rng = np.random.default_rng(seed)
    latent = rng.normal(size=(row_count, 3)) * [1, 0.7, 0.5] @ rng.normal(size=(3, 8))
    latent += rng.normal(0, 0.6, latent.shape)
    points = np.exp(0.7 * latent / latent.std(axis=0))
    points[:, :3] = np.floor(2 * points[:, :3])
    return points


def draw_subsets(points, count=3):
    rng, size = np.random.default_rng(0), int(0.9 * len(points))
    return [rng.permutation(points)[:size] for _ in range(count)]


def fit_labels(points, **options):
    return assign_points(fit_points(points, **options).model, points)["cluster"].to_numpy()


def compute_mean_ari(clusterings):
    return np.mean([adjusted_rand_score(*pair) for pair in combinations(clusterings, 2)])


def test_subsets_of_skewed_tables_disagree_less_than_under_k_means():
    aris, kmeans_aris = [], []
    for seed in range(5):
        points = make_skewed_table(seed)
        subsets, mean, deviation = draw_subsets(points), points.mean(axis=0), points.std(axis=0)
        models = [fit_points(rows, k=5, seed=n).model for n, rows in enumerate(subsets)]
        aris.append(compute_mean_ari([assign_points(one, points)["cluster"] for one in models]))
        peers = [
            KMeans(5, n_init=10, random_state=n).fit((rows - mean) / deviation)
            for n, rows in enumerate(subsets)
        ]
        kmeans_aris.append(
            compute_mean_ari([one.predict((points - mean) / deviation) for one in peers])
        )
    assert np.mean(aris) > 0.8
    assert 1 - np.mean(aris) < 0.75 * (1 - np.mean(kmeans_aris))


def test_missing_values_leave_a_segmentation_reproducible():
    aris = []
    for seed in range(3):
        points = make_skewed_table(seed)
        points[:, 3:6][np.random.default_rng(seed).random((1_000, 3)) < 0.4] = np.nan
        subsets = draw_subsets(points)
        models = [fit_points(rows, k=5, seed=n).model for n, rows in enumerate(subsets)]
        aris.append(compute_mean_ari([assign_points(one, points)["cluster"] for one in models]))
    assert np.mean(aris) > 0.88


def test_a_kept_model_with_missing_values_keeps_its_stability():
    points = make_skewed_table(0, 400)
    points[np.random.default_rng(0).random(points.shape) < 0.3] = np.nan
    first = el.cluster(pd.DataFrame(points).add_prefix("x"), k=4)
    kept = el.cluster(pd.DataFrame(points).add_prefix("x"), previous=first)
    assert kept.record["refit"] == "kept"
    before, after = ([c["stability"] for c in run.record["clusters"]] for run in (first, kept))
    assert np.mean(after) == pytest.approx(np.mean(before), abs=0.1)


def test_stability_is_the_jaccard_index_of_whole_refits_and_belief_finds_the_rows_that_move():
    reported, measured, areas = [], [], []
    isotropic = np.random.default_rng(0).normal(size=(1_000, 6))
    for points in (make_skewed_table(0), make_skewed_table(1), isotropic):
        fitted = fit_points(points, k=5)
        own, indices, moved = assign_points(fitted.model, points), [], []
        for seed, rows in enumerate(draw_subsets(points, 4)):
            other = assign_points(fit_points(rows, k=5, seed=seed).model, points)["cluster"]
            shared = pd.crosstab(own["cluster"], other).to_numpy()
            jaccard = shared / (shared.sum(axis=0) + shared.sum(axis=1)[:, None] - shared)
            indices.append(jaccard.max(axis=1))
            moved.append(jaccard.argmax(axis=1)[own["cluster"]] != other)
        reported += list(fitted.stability)
        measured += list(np.mean(indices, axis=0))
        areas.append(roc_auc_score(np.concatenate(moved), np.tile(-own["belief"], 4)))
    assert np.corrcoef(reported, measured)[0, 1] > 0.8
    assert max(reported[-5:]) < 0.7
    assert np.mean(areas[:2]) > 0.85


@pytest.mark.parametrize("points", [make_skewed_table(2), load_wine().data], ids=["skewed", "wine"])
@pytest.mark.parametrize("k", [4, "auto"])
def test_the_order_of_the_columns_changes_nothing(points, k):
    shuffled = np.random.default_rng(0).permutation(points, axis=1)
    first, second = (
        assign_points(fit_points(rows, k=k).model, rows) for rows in (points, shuffled)
    )
    assert adjusted_rand_score(first["cluster"], second["cluster"]) > 0.99
    assert np.mean(np.abs(first["belief"] - second["belief"]) < 0.01) > 0.97


@pytest.mark.parametrize("is_clustered", [False, True])
def test_a_feature_weight_acts_smoothly(is_clustered):
    points = make_skewed_table(3)
    if is_clustered:
        points = make_blobs(600, 7, centers=4, random_state=0)[0]
    points[:, 0] = np.random.default_rng(0).normal(size=len(points))
    table = pa.table({f"x{index}": column for index, column in enumerate(points.T)})

    def fit_weighted(weight):
        model = fit_table(table, columns={"feature_weight": {"x0": weight}}, k=4).model
        return model.assign(table.to_batches()[0])["cluster"].to_numpy()

    assert adjusted_rand_score(fit_weighted(1), fit_weighted(1.01)) > 0.97
    column = pd.Series(points[:, 0])
    assert column.groupby(fit_weighted(10)).transform("mean").var() > 0.8 * column.var()


def test_the_seed_drives_the_resamples_but_not_the_segmentation():
    points = make_skewed_table(0)
    first, again, second = (
        assign_points(fit_points(points, k=5, seed=seed).model, points) for seed in (1, 1, 2)
    )
    assert first["belief"].equals(again["belief"])
    assert not first["belief"].equals(second["belief"])
    assert adjusted_rand_score(first["cluster"], second["cluster"]) > 0.995


def test_subsets_of_a_table_without_clusters_get_nearly_the_same_k():
    counts = [fit_points(rows).model.k for rows in draw_subsets(make_skewed_table(4))]
    assert np.ptp(counts) <= 1


def test_a_count_that_resamples_dispute_is_not_clear_and_its_alternatives_are_named(monkeypatch):
    search_resample = cluster_count._search_resample

    def prefer_seven_on_the_last_resample(units, task):
        search = search_resample(units, task)
        if task[0] < cluster_count.SEARCH_COUNT - 1:
            return search
        best = search.candidates[0]
        rival = best._replace(k=7, index_values=1.1 * best.index_values)
        return search._replace(candidates=[rival, *search.candidates])

    points = make_blobs(300, centers=[[0, 0], [12, 0], [0, 12]], random_state=0)[0]
    assert fit_points(points).record["verdict"]["word"] == "clear"
    monkeypatch.setattr(cluster_count, "_search_resample", prefer_seven_on_the_last_resample)
    progress = Progress()
    record = fit_points(points, progress=progress).record
    assert (record["k"], record["k_choice"]["alternatives"]) == (3, [7])
    assert record["verdict"]["word"] == "overlapping"
    assert any("preferred 7" in warning for warning in progress.warnings)


def test_a_distant_group_of_one_row_in_a_thousand_gets_a_cluster():
    centres = np.vstack([6 * np.eye(3, 8), np.full(8, 12)])
    points, truth = make_blobs([6_000, 4_000, 2_000, 12], centers=centres, random_state=0)
    labels = fit_labels(points)
    assert np.array_equal(labels == 3, truth == 3)


@pytest.mark.parametrize("distinct_count", [1, 3])
def test_a_distant_group_of_few_distinct_rows_merges_no_other_clusters(distinct_count):
    points, truth = make_blobs(240, centers=8 * np.eye(4, 8), random_state=0)
    copies = np.random.default_rng(0).normal(-6, 0.5, (distinct_count, 8)).repeat(60, axis=0)
    labels = fit_labels(np.vstack([points, copies]))
    assert adjusted_rand_score(np.append(truth, [4] * len(copies)), labels) == 1


def test_separate_clusters_along_a_curve_are_counted():
    rng = np.random.default_rng(0)
    truth = rng.integers(70, size=9_000)
    points = np.column_stack([7.0 * truth, 25 * np.sin(truth / 5)]) + rng.normal(size=(9_000, 2))
    assert adjusted_rand_score(truth, fit_labels(points)) > 0.97


def test_a_few_entry_errors_take_no_cluster_and_are_not_core():
    centres = 10 + np.array([[0, 0, 0, 0], [4, 0, 3, 0], [2, 3.5, 0, 3]])
    points, truth = make_blobs(1_000, centers=centres, random_state=0)
    points[:10, 0] *= 10
    assignments = assign_points(fit_points(points, k=3).model, points)
    assert adjusted_rand_score(truth[10:], assignments["cluster"][10:]) > 0.9
    assert assignments["belief"][:10].max() < 0.5


def test_a_column_that_is_missing_in_part_of_a_cluster_does_not_split_it():
    rng = np.random.default_rng(1)
    truth = rng.choice(3, 900, p=[0.6, 0.2, 0.2])
    depths = np.where(truth == 0, rng.uniform(5, 24, 900), rng.uniform(24, 32, 900))
    points = rng.normal(np.array([[0, 0, 0, 0], [5, 2, -5, -5], [5, -2, -5, -5]])[truth])
    points[depths < 14, 3] = np.nan
    assert adjusted_rand_score(truth, fit_labels(np.column_stack([points, depths]), k=3)) > 0.93


def test_a_row_without_the_one_separating_column_is_not_core():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(600, 8))
    points[:60, 0] += 12
    model, probes = fit_points(points, k=2).model, np.zeros((3, 8))
    probes[1, 7] = probes[2, 0] = np.nan
    complete, without_noise, without_signal = assign_points(model, probes)["belief"]
    assert complete > without_noise > 0.8 and without_signal < 0.5


def test_incomplete_rows_of_many_tight_clusters_keep_their_cluster():
    points, truth = make_blobs(600, 4, centers=12, cluster_std=0.3, random_state=0)
    points[np.arange(200), np.arange(200) % 4] = np.nan
    assert adjusted_rand_score(truth[:200], fit_labels(points, k=12)[:200]) > 0.93


def test_one_column_without_valleys_gets_the_segmentation():
    column = np.random.default_rng(0).normal(size=(300, 1))
    assert all(fit_points(rows, k=4).record["clustered"] < 0.5 for rows in draw_subsets(column))


def test_a_correlated_integer_code_does_not_decide_the_clusters():
    rng = np.random.default_rng(1)
    codes = rng.choice(8, 900, p=[0.17, 0.16, 0.16, 0.02, 0.17, 0.16, 0.14, 0.02])
    truth = rng.random(900) < np.take([0.4, 0.05, 0.15, 0.3, 0.9, 0.85, 0.75, 0.95], codes)
    ratings = rng.normal(2.5 + truth[:, None], 1.1, (900, 16)).round().clip(1, 5)
    assert adjusted_rand_score(truth, fit_labels(np.column_stack([ratings, codes]), k=2)) > 0.8


def test_a_saved_segmentation_assigns_as_the_fit_did():
    points = make_skewed_table(0, 6_000)
    points[::7, 4] = np.nan
    fitted = fit_points(points, k=5)
    assert fitted.model.transformer.rescaling is not None
    assignments = assign_points(deserialize_feature_model(serialize_model(fitted.model)), points)
    assert assignments["belief"].equals(assign_points(fitted.model, points)["belief"])
    shares = np.bincount(assignments["cluster"]) / len(points)
    assert shares == pytest.approx(fitted.model.baseline.shares)


def test_resamples_keep_every_frequent_row():
    points = np.random.default_rng(0).normal(size=(14, 3)).repeat(500, axis=0)
    assert fit_points(points, k=3).stability.min() > 0.95


def test_a_value_that_half_of_the_rows_share_takes_one_centre():
    rng = np.random.default_rng(0)
    points = rng.exponential(size=(2_000, 5)) * (rng.random((2_000, 5)) < 0.15)
    assert len(set(fit_labels(points, k=6))) == 6


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 1_000), st.integers(1, 5), st.integers(2, 18))
def test_soft_kmeans_reaches_k_and_treats_a_weight_as_copies(seed, width, k):
    rng = np.random.default_rng(seed)
    points, copies = rng.lognormal(size=(120, width)), rng.integers(1, 4, 120)
    weighted = fit_soft_kmeans(points, copies.astype(float), k)
    repeated = fit_soft_kmeans(points.repeat(copies, axis=0), np.ones(copies.sum()), k)
    assert weighted.shape == (k, width)
    first, second = (find_nearest(points, each).index[:, 0] for each in (weighted, repeated))
    assert adjusted_rand_score(first, second) > 0.9


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 1_000), st.sampled_from([1, 2, 5, 100]))
def test_omitting_a_row_hardly_changes_the_segment_scaling(seed, levels):
    column = np.rint(np.random.default_rng(seed).exponential(levels, (1_000, 1)))
    linear = ScaledColumns(number_weights=np.ones(1), asinh_factors=np.zeros(1))
    whole, part = (
        rescale_points(column, fit_rescaling(rows, np.ones(len(rows)), linear))
        for rows in (column, column[1:])
    )
    assert np.abs(whole - part).max() < 0.05
